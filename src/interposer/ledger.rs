//! The bytes that each process of a container holds on one GPU, in a file that all of them map.
//!
//! A process owns a slot by holding a file lock on it, which the kernel drops however the process ends. It writes only
//! that slot, and no total is stored, so there is no instant at which its death leaves the file wrong or others waiting.

use core::sync::atomic::Ordering::{self, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicU64, AtomicUsize};

use crate::exports::Exports;
use crate::layout::{EXPORTS_SUFFIX, LEDGER_BYTES, SLOTS};
use crate::sys::{self, Access, File, FileId, Lock, Mapping};
use crate::text::Text;

/// How often a reservation is tried while others race for the same bytes.
const ATTEMPTS: usize = 16;

#[repr(C)]
struct Content {
    /// How many slots have ever been owned. The others need no adding up.
    high_water: AtomicUsize,
    slots: [AtomicU64; SLOTS],
}

#[derive(Debug, PartialEq)]
pub enum Fault {
    Broken,
    Full,
}

/// One process's place in a ledger.
pub struct Ledger {
    path: Text,
    id: FileId,
    /// Keeps the slot's lock, with no descriptor that the program could close.
    mapping: Mapping,
    slot: usize,
    charged: u64,
    pub exports: Option<Exports>,
}

impl Ledger {
    pub fn join(path: Text) -> Result<Self, Fault> {
        let file = File::open(path.as_c_str(), Access::ReadWrite).map_err(|_| Fault::Broken)?;
        let (mapping, id) = file.map_whole(LEDGER_BYTES, Access::ReadWrite).ok_or(Fault::Broken)?;
        let slot = (0..SLOTS).find(|&slot| file.lock_byte(slot, Lock::Exclusive).is_ok()).ok_or(Fault::Full)?;
        let exports = Exports::open(path.clone().then(EXPORTS_SUFFIX), slot);
        let ledger = Self { path, id, mapping, slot, charged: 0, exports };
        if ledger.content().high_water.fetch_max(slot + 1, SeqCst) > SLOTS {
            return Err(Fault::Broken);
        }
        ledger.clear(slot);
        Ok(ledger)
    }

    /// Charges `bytes` if the container then stays within `limit`.
    ///
    /// The limit is read again after the charge, so a node that lowers it either sees the charge or prevents it.
    pub fn reserve(&mut self, bytes: u64, limit: impl Fn() -> u64) -> bool {
        for attempt in 0..ATTEMPTS {
            // Looking first keeps a hopeless request from standing in the way of others.
            let fits = |used: u64| used.saturating_add(bytes) <= limit();
            if !fits(self.sum()) && !fits(self.used()) {
                return false;
            }
            // Of two racers, at least one sees the other's store. Both may, and then both try again.
            self.publish(self.charged.wrapping_add(bytes), SeqCst);
            if self.sum() <= limit() {
                return true;
            }
            self.exchange(bytes, 0);
            sys::sleep_micros(((self.slot + 1) * (attempt + 1) * 37 % 499) as u16);
        }
        false
    }

    /// Replaces a charge of `old` bytes by one of `new`, whatever the limit.
    pub fn exchange(&mut self, old: u64, new: u64) {
        self.publish(self.charged.wrapping_sub(old).wrapping_add(new), Release);
    }

    /// What the container's live processes hold, and what they have left to others.
    #[cold]
    fn used(&self) -> u64 {
        self.clear_dead_slots();
        if let Some(exports) = &self.exports {
            exports.forget_unused();
        }
        self.sum()
    }

    /// Like `used`, but among many exports it may still count one that was closed a moment ago.
    #[cold]
    pub fn used_lately(&mut self) -> u64 {
        self.clear_dead_slots();
        if let Some(exports) = &mut self.exports {
            exports.forget_unused_now_and_then();
        }
        self.sum()
    }

    #[inline(always)]
    fn publish(&mut self, charged: u64, ordering: Ordering) {
        self.charged = charged;
        if let Some(slot) = self.content().slots.get(self.slot) {
            slot.store(charged, ordering);
        }
    }

    /// A charge moves from a slot to the exports, so reading in the same order never misses it.
    fn sum(&self) -> u64 {
        let in_slots = self.slots().fold(0_u64, |sum, slot| sum.saturating_add(slot.load(SeqCst)));
        in_slots.saturating_add(self.exports.as_ref().map_or(0, Exports::unowned_bytes))
    }

    /// For a slot whose owner has ended.
    fn clear(&self, index: usize) {
        if let Some(exports) = &self.exports {
            exports.take_over_from(index);
        }
        if let Some(slot) = self.content().slots.get(index) {
            slot.store(0, SeqCst);
        }
    }

    fn clear_dead_slots(&self) {
        let Ok(file) = File::open(self.path.as_c_str(), Access::Read) else { return };
        // The locks of another file at this path would say nothing about ours.
        if !file.stat().is_ok_and(|stat| stat.id == self.id) {
            return;
        }
        for (index, slot) in self.slots().enumerate() {
            // A shared lock keeps a new owner out, yet a process stopped here keeps nobody from clearing the slot.
            if slot.load(Relaxed) != 0 && file.lock_byte(index, Lock::Shared).is_ok() {
                self.clear(index);
                let _ = file.lock_byte(index, Lock::Release);
            }
        }
    }

    fn slots(&self) -> impl Iterator<Item = &AtomicU64> {
        let content = self.content();
        content.slots.iter().take(content.high_water.load(SeqCst).max(self.slot + 1))
    }

    fn content(&self) -> &Content {
        // SAFETY: the mapping is as long as `Content`, whose fields are atomic and valid for any bits.
        unsafe { &*self.mapping.start() }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStrExt;
    use std::os::unix::fs::FileExt;

    use proptest::prelude::*;
    use tempfile::NamedTempFile;

    use super::*;

    fn new_file() -> NamedTempFile {
        let file = NamedTempFile::new().unwrap();
        file.as_file().set_len(LEDGER_BYTES as u64).unwrap();
        file
    }

    fn path(file: &NamedTempFile) -> Text {
        Text::new(file.path().as_os_str().as_bytes())
    }

    #[derive(Clone, Debug)]
    enum Step {
        Reserve { bytes: u64, limit: u64 },
        ReleaseLatest,
        Die,
        Look,
    }

    fn step() -> impl Strategy<Value = Step> {
        let limit = prop_oneof![8 => Just(100), 2 => 0..200_u64, 1 => Just(u64::MAX)];
        prop_oneof![
            4 => (0..60_u64, limit).prop_map(|(bytes, limit)| Step::Reserve { bytes, limit }),
            2 => Just(Step::ReleaseLatest),
            1 => Just(Step::Die),
            1 => Just(Step::Look),
        ]
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn agrees_with_a_list_of_what_each_process_holds(steps in prop::collection::vec((0..5_usize, step()), 0..100)) {
            let file = new_file();
            let mut ledgers: [Option<Ledger>; 5] = Default::default();
            let mut model: [Vec<u64>; 5] = Default::default();
            for (process, step) in steps {
                let used: u64 = model.iter().flatten().sum();
                let ledger = ledgers[process].get_or_insert_with(|| Ledger::join(path(&file)).unwrap());
                match step {
                    Step::Reserve { bytes, limit } => {
                        let fits = used + bytes <= limit;
                        prop_assert_eq!(ledger.reserve(bytes, || limit), fits);
                        model[process].extend(fits.then_some(bytes));
                    }
                    Step::ReleaseLatest => ledger.exchange(model[process].pop().unwrap_or(0), 0),
                    Step::Die => (ledgers[process], model[process]) = (None, Vec::new()),
                    Step::Look => prop_assert_eq!(ledger.used(), used),
                }
            }
        }
    }

    #[test]
    fn racers_never_hold_more_than_the_limit() {
        let (file, held, grants) = (new_file(), AtomicU64::new(0), AtomicU64::new(0));
        let race = || {
            let mut ledger = Ledger::join(path(&file)).unwrap();
            for _ in 0..20_000 {
                if ledger.reserve(60, || 100) {
                    assert_eq!(held.fetch_add(60, SeqCst), 0);
                    grants.fetch_add(1, SeqCst);
                    held.fetch_sub(60, SeqCst);
                    ledger.exchange(60, 0);
                }
            }
        };
        std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(race))));
        assert!(grants.into_inner() > 0);
    }

    #[test]
    fn a_process_stopped_while_clearing_a_slot_blocks_nobody() {
        let file = new_file();
        let mut survivor = Ledger::join(path(&file)).unwrap();
        assert!(Ledger::join(path(&file)).unwrap().reserve(100, || 100));
        let stopped = File::open(path(&file).as_c_str(), Access::Read).unwrap();
        stopped.lock_byte(1, Lock::Shared).unwrap();
        assert!(survivor.reserve(100, || 100));
        assert_eq!(Ledger::join(path(&file)).unwrap().slot, 2);
    }

    #[test]
    fn a_limit_that_drops_during_a_charge_refuses_it() {
        let file = new_file();
        let limit = core::cell::Cell::new(100);
        assert!(!Ledger::join(path(&file)).unwrap().reserve(70, || limit.replace(40)));
    }

    #[test]
    fn a_replaced_file_frees_nothing() {
        let file = new_file();
        let [mut holder, mut other] = [(); 2].map(|()| Ledger::join(path(&file)).unwrap());
        assert!(holder.reserve(100, || 100));
        new_file().persist(file.path()).unwrap();
        assert!(!other.reserve(1, || 100));
    }

    #[test]
    fn rubbish_in_unowned_slots_is_cleared() {
        let file = new_file();
        file.as_file().write_all_at(&[0xff; LEDGER_BYTES], 0).unwrap();
        file.as_file().write_all_at(&SLOTS.to_ne_bytes(), 0).unwrap();
        assert!(Ledger::join(path(&file)).unwrap().reserve(100, || 100));
    }

    #[test]
    fn a_full_ledger_admits_the_next_process_when_one_ends() {
        let file = new_file();
        let others = File::open(path(&file).as_c_str(), Access::ReadWrite).unwrap();
        (0..SLOTS - 1).for_each(|slot| others.lock_byte(slot, Lock::Exclusive).unwrap());
        let last = Ledger::join(path(&file)).unwrap();
        assert_eq!(Ledger::join(path(&file)).err(), Some(Fault::Full));
        drop(last);
        assert!(Ledger::join(path(&file)).is_ok());
    }
}
