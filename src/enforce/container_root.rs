//! A container's files, reached from outside. Its owner chose every link, so no path may lead out of its root.

use std::fs::{File, OpenOptions};
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use rustix::fs::{Mode, OFlags, ResolveFlags, fchmod, mkdirat, openat2};
use rustix::io::Errno;

/// The kernel gives up on a path with `..` in it when any mount changes meanwhile.
const ATTEMPTS: usize = 64;

pub struct ContainerRoot {
    directory: File,
    rules: ResolveFlags,
}

impl ContainerRoot {
    /// With that process's mounts.
    pub fn of_process(pid: u32) -> io::Result<Self> {
        Self::at(Path::new(&format!("/proc/{pid}/root")))
    }

    pub fn at(path: &Path) -> io::Result<Self> {
        let directory = OpenOptions::new().read(true).custom_flags(libc::O_PATH).open(path)?;
        Ok(Self { directory, rules: ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS })
    }

    /// Takes one of its directories for the root.
    pub fn below(&self, path: &Path) -> io::Result<Self> {
        Ok(Self { directory: self.find(path)?, rules: self.rules })
    }

    /// Finds only what needs no file system's answer. A running container can move its root to a volume and stall that.
    pub fn without_waiting(self) -> Self {
        Self { rules: self.rules | ResolveFlags::NO_SYMLINKS | ResolveFlags::CACHED, ..self }
    }

    /// Gives a descriptor that only names the file, since opening a pipe or a device could stall or do harm.
    pub fn find(&self, path: &Path) -> io::Result<File> {
        self.resolve(path, OFlags::PATH, Mode::empty())
    }

    /// The same for a link itself.
    pub fn find_without_following(&self, path: &Path) -> io::Result<File> {
        self.resolve(path, OFlags::PATH | OFlags::NOFOLLOW, Mode::empty())
    }

    /// Opens a regular file for reading.
    pub fn open(&self, path: &Path) -> io::Result<File> {
        let found = self.find(path)?;
        if !found.metadata()?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        // Without the flag, a lease that the container holds on the file would stall us.
        reopen(&found, OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK))
    }

    /// Fails for a file that is longer than `most_bytes`.
    pub fn read(&self, path: &Path, most_bytes: u64) -> io::Result<Vec<u8>> {
        let file = self.open(path)?;
        let length = file.metadata()?.len();
        if length > most_bytes {
            return Err(ErrorKind::FileTooLarge.into());
        }
        let mut content = Vec::with_capacity(length as usize);
        file.take(length).read_to_end(&mut content)?;
        Ok(content)
    }

    /// Makes a new file, and any directories above it, whatever the umask.
    pub fn create(&self, path: &Path, mode: u32) -> io::Result<File> {
        self.create_directory(path.parent().unwrap_or(path))?;
        let file = self.resolve(path, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL, Mode::from(mode))?;
        fchmod(&file, Mode::from(mode))?;
        Ok(file)
    }

    fn create_directory(&self, path: &Path) -> io::Result<()> {
        let (Err(_), Some(parent), Some(name)) = (self.find(path), path.parent(), path.file_name()) else {
            return Ok(());
        };
        self.create_directory(parent)?;
        let open_to_all = Mode::from(0o755);
        mkdirat(self.find(parent)?, name, open_to_all)?;
        Ok(fchmod(self.resolve(path, OFlags::DIRECTORY | OFlags::NOFOLLOW, Mode::empty())?, open_to_all)?)
    }

    fn resolve(&self, path: &Path, flags: OFlags, mode: Mode) -> io::Result<File> {
        let mut rules = self.rules;
        for _ in 0..ATTEMPTS {
            match openat2(&self.directory, path, flags | OFlags::CLOEXEC, mode, rules) {
                Err(Errno::AGAIN) => {}
                // Before Linux 5.12.
                Err(Errno::INVAL) if rules.contains(ResolveFlags::CACHED) => rules.remove(ResolveFlags::CACHED),
                outcome => return Ok(outcome?.into()),
            }
        }
        Err(Errno::AGAIN.into())
    }
}

/// Opens what [`ContainerRoot::find`] has found.
pub fn reopen(found: &File, options: &OpenOptions) -> io::Result<File> {
    options.open(format!("/proc/self/fd/{}", found.as_raw_fd()))
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn no_link_leads_out_and_only_short_regular_files_are_read() {
        let host = tempfile::tempdir().unwrap();
        let inside = host.path().join("root");
        fs::create_dir(&inside).unwrap();
        fs::write(host.path().join("file"), "the host's").unwrap();
        fs::write(inside.join("file"), "its own").unwrap();
        symlink("../file", inside.join("up")).unwrap();
        symlink(host.path(), inside.join("absolute")).unwrap();
        rustix::fs::mkfifoat(rustix::fs::CWD, inside.join("pipe"), Mode::RWXU).unwrap();
        let root = ContainerRoot::at(&inside).unwrap();

        assert_eq!(root.read(Path::new("/up"), 100).unwrap(), b"its own");
        assert!(root.read(Path::new("/absolute/file"), 100).is_err());
        assert!(root.create(Path::new("/absolute/new"), 0o644).is_err());
        assert!(root.open(Path::new("/pipe")).is_err());
        assert_eq!(root.read(Path::new("/file"), 3).unwrap_err().kind(), ErrorKind::FileTooLarge);
        root.create(Path::new("/a/b/new"), 0o666).unwrap();
        assert!(inside.join("a/b/new").is_file() && !host.path().join("new").exists());
    }
}
