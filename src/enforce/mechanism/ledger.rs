//! The files in which the library counts a container's memory.
//!
//! They lie in a small tmpfs that ends with the container, which may write anything there. So their figures only ever
//! count against that container, and reading them takes a bounded time.

use std::fs::{File, OpenOptions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use vramshare_api::Mib;
use vramshare_interposer::layout;

use crate::container_root::{ContainerRoot, reopen};

/// Asking for one lock makes the kernel walk all of a file's, and the container chooses how many those are. Past this
/// many questions, a process or an export counts as alive.
const MOST_LOCK_QUERIES: usize = 128;

pub struct Ledger<'a> {
    pub root: &'a ContainerRoot,
    pub gpu: &'a str,
}

/// The container's tmpfs for one GPU.
pub fn directory(gpu: &str) -> PathBuf {
    Path::new(layout::ROOT).join(gpu)
}

impl Ledger<'_> {
    pub fn create(&self) -> Result<()> {
        for (suffix, length) in [("", layout::LEDGER_BYTES), (layout::EXPORTS_SUFFIX, layout::EXPORTS_BYTES)] {
            let path = self.path(suffix);
            let made = self.root.create(&path, 0o666).and_then(|file| file.set_len(length as u64));
            made.with_context(|| format!("cannot make {} in the container", path.display()))?;
        }
        Ok(())
    }

    /// What the library has charged for allocations that are still alive.
    pub fn charged(&self) -> Mib {
        let Ok(ledger) = self.root.open(&self.path("")) else { return Mib(0) };
        let slots = live_amounts(&ledger, read_words(&ledger, 8, layout::SLOTS));
        let in_slots = slots.iter().map(|charged| charged.saturating_sub(layout::PROCESS_OVERHEAD));
        Mib::ceil(in_slots.fold(self.left_to_others(&slots).unwrap_or(0), u64::saturating_add))
    }

    /// The part of that which the driver has been asked for, and has yet to grant.
    pub fn pending(&self) -> Mib {
        let files = ["", layout::EXPORTS_SUFFIX].map(|suffix| self.root.open(&self.path(suffix)));
        let [Ok(ledger), Ok(table)] = files else { return Mib(0) };
        let slots = live_amounts(&ledger, read_words(&table, layout::PENDING_OFFSET, layout::SLOTS));
        Mib::ceil(slots.into_iter().fold(0, u64::saturating_add))
    }

    /// The exported memory that is in none of these slots.
    fn left_to_others(&self, live_slots: &[u64]) -> Option<u64> {
        const WORDS: usize = layout::ENTRY_BYTES / 8;
        let table = self.root.open(&self.path(layout::EXPORTS_SUFFIX)).ok()?;
        let count = (*read_words(&table, 0, 1).first()? as usize).min(layout::ENTRIES);
        let words = read_words(&table, layout::ENTRIES_OFFSET, count * WORDS);
        let is_paid_for =
            |payer: u64| live_slots.get(payer.wrapping_sub(1) as usize).is_some_and(|charge| *charge != 0);
        let entries = words.as_chunks::<WORDS>().0.iter();
        let unowned = entries.filter(|&&[lock, _, payer, ..]| layout::is_start_of_range(lock) && !is_paid_for(payer));

        let device = std::cell::LazyCell::new(|| self.control_device());
        let mut total: u64 = 0;
        for (asked, &[lock, bytes, ..]) in unowned.enumerate() {
            if asked >= MOST_LOCK_QUERIES || device.as_ref().is_none_or(|it| is_locked(it, lock, layout::RANGE)) {
                total = total.saturating_add(bytes);
            }
        }
        Some(total)
    }

    /// The container's own node, on which its locks are.
    fn control_device(&self) -> Option<File> {
        let found = self.root.find(Path::new(layout::CONTROL_DEVICE.to_str().ok()?)).ok()?;
        let metadata = found.metadata().ok()?;
        let is_drivers = metadata.file_type().is_char_device() && metadata.rdev() == layout::CONTROL_DEVICE_NUMBER;
        is_drivers.then(|| reopen(&found, OpenOptions::new().read(true).write(true)).ok())?
    }

    fn path(&self, suffix: &str) -> PathBuf {
        directory(self.gpu).join(format!("{}{suffix}", layout::LEDGER))
    }
}

/// Takes an amount for each slot, and sets those of ended processes to zero.
fn live_amounts(ledger: &File, mut amounts: Vec<u64>) -> Vec<u64> {
    let in_use = (0..).zip(&mut amounts).filter(|(_, amount)| **amount != 0);
    for (slot, amount) in in_use.take(MOST_LOCK_QUERIES) {
        if !is_locked(ledger, slot, 1) {
            *amount = 0;
        }
    }
    amounts
}

/// Empty if the file is too short.
fn read_words(file: &File, offset: usize, count: usize) -> Vec<u64> {
    let mut words = vec![[0; 8]; count];
    match file.read_exact_at(words.as_flattened_mut(), offset as u64) {
        Ok(()) => words.into_iter().map(u64::from_ne_bytes).collect(),
        Err(_) => Vec::new(),
    }
}

fn is_locked(file: &File, start: u64, length: u64) -> bool {
    vramshare_interposer::is_locked_by_another(file.as_raw_fd(), start, length)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn whatever_a_container_writes_gives_an_amount_that_can_be_added_up(
            filler in prop_oneof![Just(0), Just(u64::MAX), Just(layout::RANGE), any::<u64>()],
            words in prop::collection::vec((any::<bool>(), 0..layout::EXPORTS_BYTES as u64, any::<u64>()), 0..20),
            length in prop_oneof![Just(layout::EXPORTS_BYTES as u64), 0..1_u64 << 40],
        ) {
            let host = tempfile::tempdir().unwrap();
            let root = ContainerRoot::at(host.path()).unwrap();
            let ledger = Ledger { root: &root, gpu: "GPU-a" };
            ledger.create().unwrap();
            prop_assert_eq!((ledger.charged(), ledger.pending()), (Mib(0), Mib(0)));

            let open = |suffix| reopen(&root.find(&ledger.path(suffix)).unwrap(), OpenOptions::new().write(true)).unwrap();
            let files = ["", layout::EXPORTS_SUFFIX].map(open);
            for file in &files {
                file.write_all_at(&filler.to_ne_bytes().repeat(layout::ENTRIES_OFFSET / 4), 0).unwrap();
            }
            for (is_in_table, at, word) in words {
                files[usize::from(is_in_table)].write_all_at(&word.to_ne_bytes(), at).unwrap();
            }
            files[1].set_len(length).unwrap();
            prop_assert!(ledger.charged().max(ledger.pending()) <= Mib::ceil(u64::MAX));
        }
    }
}
