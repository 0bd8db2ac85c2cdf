//! Files that others read while we write them, and locks that the kernel frees when their owner dies.

use std::fs::{self, File, Metadata, OpenOptions, Permissions, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

/// Ends the name of a file being written. Container runtimes load only `.json` and `.yaml`.
pub const STAGED_SUFFIX: &str = ".vramshare-tmp";

#[derive(Clone, Copy, PartialEq)]
pub enum Sync {
    /// For what must outlive a power cut.
    ToDisk,
    /// For what is made again after a reboot.
    No,
}

/// Replaces a file whole or not at all. The caller holds the lock that covers it.
pub fn replace(path: &Path, content: &[u8], mode: u32, sync: Sync) -> Result<Stamp> {
    replace_by(path, mode, sync, |file| file.write_all(content))
}

/// The same for a file of zeros, which takes no space until it is written.
pub fn replace_with_zeros(path: &Path, length: u64, mode: u32) -> Result<Stamp> {
    replace_by(path, mode, Sync::No, |file| file.set_len(length))
}

fn replace_by(path: &Path, mode: u32, sync: Sync, fill: impl FnOnce(&mut File) -> io::Result<()>) -> Result<Stamp> {
    let mut staged = path.as_os_str().to_owned();
    staged.push(STAGED_SUFFIX);
    let staged = Path::new(&staged);
    let write = || {
        // Exclusive creation follows no link, which matters where a container can write too.
        let mut file = File::create_new(staged).or_else(|error| {
            match error.kind() {
                ErrorKind::AlreadyExists => fs::remove_file(staged)?,
                ErrorKind::NotFound => fs::create_dir_all(path.parent().unwrap_or(path))?,
                _ => return Err(error),
            }
            File::create_new(staged)
        })?;
        file.set_permissions(Permissions::from_mode(mode))?;
        fill(&mut file)?;
        if sync == Sync::ToDisk {
            file.sync_data()?;
        }
        let stamp = Stamp::from(file.metadata()?);
        // A program that is still open for writing cannot be run.
        drop(file);
        fs::rename(staged, path).map(|()| stamp)
    };
    write().inspect_err(|_| drop(fs::remove_file(staged))).with_context(|| format!("cannot write {}", path.display()))
}

/// Turns "no such file" into `None`.
pub fn optional<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

pub fn remove(path: &Path) -> Result<()> {
    // A read-only file system refuses even to remove what is not there.
    let removed = optional(fs::remove_file(path)).map(drop);
    let removed = removed.or_else(|error| optional(path.symlink_metadata())?.map_or(Ok(()), |_| Err(error)));
    removed.with_context(|| format!("cannot remove {}", path.display()))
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

/// Takes the lock at `path`, which is held until the file is dropped.
pub fn lock(path: &Path, patience: Duration) -> Result<File> {
    let open = || OpenOptions::new().read(true).write(true).create(true).truncate(false).open(path);
    let file = open().or_else(|_| fs::create_dir_all(path.parent().unwrap_or(path)).and_then(|()| open()));
    let file = file.with_context(|| format!("cannot open {}", path.display()))?;
    let (start, mut pause) = (Instant::now(), Duration::from_micros(100));
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::WouldBlock) if start.elapsed() < patience => std::thread::sleep(pause),
            Err(TryLockError::WouldBlock) => bail!("another process has held {} for {patience:?}", path.display()),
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

        let stamp = replace(&target, b"new", 0o644, Sync::No).unwrap();

        assert_eq!(fs::read_to_string(bystander).unwrap(), "untouched");
        assert_eq!(fs::read_to_string(&target).unwrap(), "new");
        assert_eq!(Stamp::of(&target), Some(stamp));
    }
}
