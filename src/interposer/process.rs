//! The process's one set of accounts. The child of a `fork` finds them empty and unlocked.

use core::cell::UnsafeCell;
use core::mem::MaybeUninit;
use core::ptr::null_mut;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicPtr, AtomicUsize};

use crate::accounts::Accounts;
use crate::sys::{self, Mapping};

/// Waiting ends after about ten seconds, in case a signal handler has jumped away with the lock.
const WAITS: u32 = 100_000;
const WAIT_MICROS: u16 = 50;

/// Valid when zeroed.
struct Process {
    /// The thread that has the lock, or zero.
    owner: AtomicUsize,
    /// Zero where a `fork` wipes this memory. Elsewhere, as under gVisor, the ID shows whose accounts these are.
    id: usize,
    is_ready: UnsafeCell<bool>,
    accounts: UnsafeCell<MaybeUninit<Accounts>>,
}

static PROCESS: AtomicPtr<Process> = AtomicPtr::new(null_mut());

/// Runs `work` under the lock, which is never held across a program's own request. Gives up rather than hang.
#[inline(always)]
pub fn with_accounts<T>(work: impl FnOnce(&mut Accounts) -> T) -> Option<T> {
    // SAFETY: the pointer is null or to a mapping that is never unmapped.
    let known = unsafe { PROCESS.load(Acquire).as_ref() };
    let process =
        known.filter(|process| process.id == 0 || process.id == sys::process_id()).or_else(|| create(known))?;
    let thread = sys::__errno_location() as usize;
    if !process.try_lock(thread) {
        process.wait_for_lock(thread)?;
    }
    // SAFETY: this thread has the lock, and the accounts are written before `is_ready` is.
    let result = work(unsafe {
        if !*process.is_ready.get() {
            start_afresh(&mut *process.accounts.get());
            *process.is_ready.get() = true;
        }
        (*process.accounts.get()).assume_init_mut()
    });
    process.owner.store(0, Release);
    Some(result)
}

/// Copies from a constant: built on the stack, the accounts could overflow a small one.
#[cold]
#[inline(never)]
fn start_afresh(accounts: &mut MaybeUninit<Accounts>) {
    *accounts = const { MaybeUninit::new(Accounts::new()) };
}

#[cold]
fn create(inherited: Option<&Process>) -> Option<&'static Process> {
    let mapping = Mapping::zeroed(size_of::<Process>()).ok()?;
    if mapping.wipe_on_fork().is_err() {
        // SAFETY: the mapping is this long, and no other thread knows it yet.
        unsafe { (*mapping.start::<Process>()).id = sys::process_id() };
    }
    let inherited = inherited.map_or(null_mut(), |process| core::ptr::from_ref(process).cast_mut());
    if PROCESS.compare_exchange(inherited, mapping.start(), AcqRel, Acquire).is_ok() {
        core::mem::forget(mapping);
    }
    // SAFETY: the pointer is to this mapping or to that of a faster thread, and neither is unmapped.
    unsafe { PROCESS.load(Acquire).as_ref() }
}

impl Process {
    fn try_lock(&self, thread: usize) -> bool {
        self.owner.compare_exchange(0, thread, Acquire, Relaxed).is_ok()
    }

    #[cold]
    fn wait_for_lock(&self, thread: usize) -> Option<()> {
        // A signal handler would wait for the code that it interrupted.
        if self.owner.load(Relaxed) == thread {
            return None;
        }
        (0..WAITS).find_map(|_| {
            sys::sleep_micros(WAIT_MICROS);
            self.try_lock(thread).then_some(())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_does_not_wait_for_itself() {
        assert_eq!(with_accounts(|_| with_accounts(|_| ())), Some(None));
        assert_eq!(with_accounts(|_| ()), Some(()));
    }
}
