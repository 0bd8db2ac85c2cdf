//! Files that others read while we write them, and locks that the kernel frees when their owner dies.

use std::fs::{self, File, Metadata, OpenOptions, Permissions, TryLockError};
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

/// Ends the name of a file being written. Container runtimes load only `.json` and `.yaml`.
pub const STAGED_SUFFIX: &str = ".vramshare-tmp";

#[derive(Clone, Copy, PartialEq)]
pub enum Durability {
    /// The file and its name are on disk when the call returns.
    OnDisk,
    /// For what is made again after a reboot.
    UntilReboot,
}

/// Replaces a file whole or not at all. The caller holds the lock that covers it.
pub fn replace(path: &Path, content: &[u8], mode: u32, durability: Durability) -> Result<Stamp> {
    let mut staged = path.as_os_str().to_owned();
    staged.push(STAGED_SUFFIX);
    let staged = Path::new(&staged);
    let write = || {
        let mut file = create_staged(staged)?;
        file.set_permissions(Permissions::from_mode(mode))?;
        file.write_all(content)?;
        let stamp = Stamp::from(file.metadata()?);
        // A program that is still open for writing cannot be run.
        drop(file);
        match durability {
            Durability::OnDisk => rename_on_disk(staged, path)?,
            Durability::UntilReboot => fs::rename(staged, path)?,
        }
        io::Result::Ok(stamp)
    };
    write().inspect_err(|_| drop(fs::remove_file(staged))).with_context(|| format!("cannot write {}", path.display()))
}

/// Creation is exclusive, so it follows no link.
fn create_staged(staged: &Path) -> io::Result<File> {
    match File::create_new(staged) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => fs::remove_file(staged)?,
        Err(error) if error.kind() == ErrorKind::NotFound => fs::create_dir_all(directory_of(staged))?,
        outcome => return outcome,
    }
    File::create_new(staged)
}

/// Content that replaces a file is synced before the rename, so that a power cut leaves the old or the new.
///
/// A first file is synced after it, when one flush covers both its content and its name. A power cut before the call
/// returns can leave that file empty, which its readers take for damage and repair.
fn rename_on_disk(staged: &Path, path: &Path) -> io::Result<()> {
    let file = File::open(staged)?;
    if path.exists() {
        file.sync_data()?;
        fs::rename(staged, path)?;
    } else {
        fs::rename(staged, path)?;
        file.sync_data().inspect_err(|_| drop(fs::remove_file(path)))?;
    }
    File::open(directory_of(path))?.sync_all()
}

fn directory_of(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// For naming a file after its content, so that an upgrade puts the new one beside the one in use.
pub fn digest(content: &[u8]) -> String {
    format!("{:016x}", hash(content))
}

fn hash(content: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(content);
    hasher.finish()
}

/// Turns "no such file" into `None`.
pub fn optional<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

pub fn remove(path: &Path) -> Result<()> {
    let Err(error) = fs::remove_file(path) else { return Ok(()) };
    // A read-only file system refuses even to remove what is not there.
    if error.kind() == ErrorKind::NotFound || matches!(optional(path.symlink_metadata()), Ok(None)) {
        return Ok(());
    }
    Err(error).with_context(|| format!("cannot remove {}", path.display()))
}

/// The sorted names in a directory, which need not exist.
pub fn names_in(directory: &Path) -> Result<Vec<String>> {
    let list = || optional(fs::read_dir(directory))?.into_iter().flatten().collect::<io::Result<Vec<_>>>();
    let entries = list().with_context(|| format!("cannot list {}", directory.display()))?;
    let mut names: Vec<String> = entries.iter().filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    Ok(names)
}

/// Tells, without reading a file, whether it has changed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stamp {
    inode: u64,
    size: u64,
    modified: (i64, i64),
}

impl Stamp {
    pub fn of(path: &Path) -> Option<Self> {
        fs::metadata(path).ok().map(Self::from)
    }
}

impl From<Metadata> for Stamp {
    fn from(metadata: Metadata) -> Self {
        Self { inode: metadata.ino(), size: metadata.len(), modified: (metadata.mtime(), metadata.mtime_nsec()) }
    }
}

pub fn create_if_missing(path: &Path) -> Result<File> {
    let open = || OpenOptions::new().read(true).write(true).create(true).truncate(false).open(path);
    let file = open().or_else(|_| fs::create_dir_all(directory_of(path)).and_then(|()| open()));
    file.with_context(|| format!("cannot open {}", path.display()))
}

/// Waits for the lock of one name. Each name has a byte of the file, so no lock leaves anything to clean up.
pub fn lock_by_name(path: &Path, name: &str) -> Result<File> {
    let file = create_if_missing(path)?;
    let byte = (hash(name.as_bytes()) >> 2) as i64;
    let range = libc::flock { l_type: libc::F_WRLCK as i16, l_whence: 0, l_start: byte, l_len: 1, l_pid: 0 };
    // SAFETY: the command reads a `flock`.
    if unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLKW, &range) } != 0 {
        bail!("cannot lock {}: {}", path.display(), io::Error::last_os_error());
    }
    Ok(file)
}

/// Takes the lock at `path`, which is held until the file is dropped. Without a timeout it waits until that is free.
pub fn lock(path: &Path, timeout: Option<Duration>) -> Result<File> {
    let file = create_if_missing(path)?;
    let Some(timeout) = timeout else {
        file.lock().with_context(|| format!("cannot lock {}", path.display()))?;
        return Ok(file);
    };
    let start = Instant::now();
    let mut pause = Duration::from_micros(100);
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::WouldBlock) if start.elapsed() < timeout => std::thread::sleep(pause),
            Err(TryLockError::WouldBlock) => bail!("another process has held {} for {timeout:?}", path.display()),
            Err(TryLockError::Error(error)) => bail!("cannot lock {}: {error}", path.display()),
        }
        pause = (pause * 2).min(Duration::from_millis(5));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_planted_at_the_staging_name_is_not_followed() {
        let directory = tempfile::tempdir().unwrap();
        let (target, bystander) = (directory.path().join("ledger"), directory.path().join("bystander"));
        fs::write(&bystander, "untouched").unwrap();
        std::os::unix::fs::symlink(&bystander, directory.path().join(format!("ledger{STAGED_SUFFIX}"))).unwrap();

        let stamp = replace(&target, b"new", 0o644, Durability::OnDisk).unwrap();

        assert_eq!(fs::read_to_string(bystander).unwrap(), "untouched");
        assert_eq!(fs::read_to_string(&target).unwrap(), "new");
        assert_eq!(Stamp::of(&target), Some(stamp));
    }
}
