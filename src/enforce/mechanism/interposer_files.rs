//! The node's side of the files that the interposer reads and writes in a container.

use std::fs::{self, File, OpenOptions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use vramshare_api::{Bounds, Mib};
use vramshare_core::allotment::Limits;
use vramshare_interposer::layout;

use crate::cgroup::Cgroup;
use crate::files::{self, Durability};

/// A container's files in a claim's directory for one GPU.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct InterposerFiles {
    directory: PathBuf,
    name: String,
}

impl InterposerFiles {
    pub fn new(directory: &Path, container_root: &Path) -> Result<Self> {
        let root = fs::metadata(container_root).with_context(|| format!("cannot read {}", container_root.display()))?;
        Ok(Self { directory: directory.into(), name: format!("{}-{}", root.dev(), root.ino()) })
    }

    /// Makes them anew, with a ceiling of zero. An ended container may have had the same name.
    pub fn create_all(&self) -> Result<()> {
        files::replace(&self.ledger(), &[0; layout::LEDGER_BYTES], 0o666, Durability::UntilReboot)?;
        files::replace_with_zeros(&self.exports(), layout::EXPORTS_BYTES as u64, 0o666)?;
        files::replace(
            &self.bounds(),
            layout::Bounds::default().encode().as_flattened(),
            0o444,
            Durability::UntilReboot,
        )?;
        files::replace(&self.limit(), &layout::encode_limit(0), 0o444, Durability::UntilReboot).map(drop)
    }

    pub fn remove_all(&self) -> Result<()> {
        let paths = [self.ledger(), self.exports(), self.bounds(), self.limit()];
        paths.map(|path| files::remove(&path)).into_iter().collect()
    }

    pub fn set_ceiling(&self, limits: Limits) -> Result<()> {
        overwrite(&self.limit(), &layout::encode_limit(limits.hard_bytes()))
    }

    pub fn set_bounds(&self, bounds: Bounds) -> Result<()> {
        let limit = bounds.limit.map_or(layout::NO_CEILING, Mib::bytes);
        overwrite(&self.bounds(), layout::Bounds { request: bounds.request.bytes(), limit }.encode().as_flattened())
    }

    pub fn ceiling(&self) -> Result<Option<Mib>> {
        let path = self.limit();
        let bytes = fs::read(&path).ok().and_then(|file| layout::decode_limit(&file));
        Ok(Limits::hard_from_bytes(bytes.with_context(|| format!("{} is missing or broken", path.display()))?))
    }

    /// What the library has charged for allocations that are still alive. The container can write these files, so the
    /// figure may only ever count against it.
    pub fn charged(&self, cgroup: &Cgroup) -> Mib {
        let Some(ledger) = open_untrusted(&self.ledger()) else { return Mib(0) };
        let is_alive = |slot: u64| is_locked(&ledger, slot, 1);
        let mut bytes = self.left_to_others(cgroup, is_alive).unwrap_or(0);
        for (slot, charged) in (0..).zip(read_words(&ledger, 8, layout::SLOTS).unwrap_or_default()) {
            if charged != 0 && is_alive(slot) {
                bytes = bytes.saturating_add(charged.saturating_sub(layout::PROCESS_OVERHEAD));
            }
        }
        Mib::ceil(bytes)
    }

    /// The exported memory that is in no living process's slot.
    fn left_to_others(&self, cgroup: &Cgroup, is_alive: impl Fn(u64) -> bool) -> Option<u64> {
        const WORDS: usize = layout::ENTRY_BYTES / 8;
        let table = open_untrusted(&self.exports())?;
        let count = (read_words(&table, 0, 1)?[0] as usize).min(layout::ENTRIES);
        let words = read_words(&table, layout::ENTRIES_OFFSET, count * WORDS)?;
        let device = std::cell::LazyCell::new(|| open_control_device(cgroup));
        let mut total: u64 = 0;
        for &[lock, bytes, payer, ..] in words.as_chunks::<WORDS>().0 {
            let is_unowned = layout::is_start_of_range(lock) && !payer.checked_sub(1).is_some_and(&is_alive);
            if is_unowned && device.as_ref().is_none_or(|device| is_locked(device, lock, layout::RANGE)) {
                total = total.saturating_add(bytes);
            }
        }
        Some(total)
    }

    fn limit(&self) -> PathBuf {
        self.path(layout::LIMITS, "")
    }

    fn bounds(&self) -> PathBuf {
        self.path(layout::LIMITS, layout::BOUNDS_SUFFIX)
    }

    fn ledger(&self) -> PathBuf {
        self.path(layout::LEDGERS, "")
    }

    fn exports(&self) -> PathBuf {
        self.path(layout::LEDGERS, layout::EXPORTS_SUFFIX)
    }

    fn path(&self, kind: &str, suffix: &str) -> PathBuf {
        self.directory.join(kind).join(format!("{}{suffix}", self.name))
    }
}

/// In place, since running processes have the file mapped.
fn overwrite(path: &Path, content: &[u8]) -> Result<()> {
    let written = OpenOptions::new().write(true).open(path).and_then(|file| file.write_all_at(content, 0));
    // Without its limit file the library refuses everything, which is no reason to fail a neighbour.
    files::optional(written).map(drop).with_context(|| format!("cannot write {}", path.display()))
}

/// A container may have put a link, a pipe or a device in a file's place, so this looks before it opens.
fn open_if(path: &Path, is_expected: impl FnOnce(&fs::Metadata) -> bool, options: &OpenOptions) -> Option<File> {
    let found = OpenOptions::new().read(true).custom_flags(libc::O_PATH | libc::O_NOFOLLOW).open(path).ok()?;
    found.metadata().ok().filter(is_expected)?;
    options.open(format!("/proc/self/fd/{}", found.as_raw_fd())).ok()
}

fn open_untrusted(path: &Path) -> Option<File> {
    // Without the flag, a lease that the container holds on the file would stall us.
    open_if(path, fs::Metadata::is_file, OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK))
}

/// The container's own node, on which its locks are.
fn open_control_device(cgroup: &Cgroup) -> Option<File> {
    let path = format!("/proc/{}/root{}", cgroup.any_process()?, layout::CONTROL_DEVICE.to_str().ok()?);
    let is_drivers =
        |found: &fs::Metadata| found.file_type().is_char_device() && found.rdev() == layout::CONTROL_DEVICE_NUMBER;
    open_if(Path::new(&path), is_drivers, OpenOptions::new().read(true).write(true))
}

fn read_words(file: &File, offset: usize, count: usize) -> Option<Vec<u64>> {
    let mut words = vec![[0; 8]; count];
    file.read_exact_at(words.as_flattened_mut(), offset as u64).ok()?;
    Some(words.into_iter().map(u64::from_ne_bytes).collect())
}

fn is_locked(file: &File, start: u64, length: u64) -> bool {
    vramshare_interposer::is_locked_by_another(file.as_raw_fd(), start, length)
}
