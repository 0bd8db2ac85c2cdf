//! Memory that an exported descriptor or another process keeps alive, in a table that the container's processes map.
//!
//! No request tells us that a descriptor was closed or passed on, so the kernel does the counting. Each piece of such
//! memory has a range of bytes of `/dev/nvidiactl`, and every open file that keeps it alive locks one byte in that range.
//! A lock lasts exactly as long as its open file, in whichever process that is.
//!
//! The table has an entry for each piece and one for each lock. A piece stays in the slot of the process that allocated
//! it, its payer, until that frees it or ends. From then on the entry counts, until no lock is left. So it is charged once.

use core::ffi::c_int;
use core::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};

use crate::held_locks;
use crate::layout::{
    CONTROL_DEVICE, ENTRIES, ENTRIES_OFFSET, ENTRY_BYTES, EXPORTS_BYTES, PENDING_OFFSET, RANGE, SLOTS,
    is_start_of_range,
};
use crate::objects::Memory;
use crate::rm::{Handle, Name};
use crate::sys::{self, Access, File, Lock, Mapping};
use crate::text::Text;

/// Values of [`Entry::lock`] for an entry that is not in use, and for one that is being written.
const VACANT: u64 = 0;
const CLAIMED: u64 = 1;
const NO_PAYER: u64 = 0;
/// A process has one client for each of NVIDIA's libraries that it uses.
const CLIENTS_PER_PROCESS: usize = 8;
/// Up to this many entries, every query looks for unused ones. Beyond, a process's queries pause between looks.
const FEW_ENTRIES: usize = 128;
const PAUSE_MILLISECONDS: u64 = 1000;

#[repr(C)]
struct Content {
    /// How many entries have ever been used.
    high_water: AtomicUsize,
    ranges_given: AtomicU64,
    /// By slot. No list of the driver's shows this memory yet, and the node must not give it to another container.
    pending: [AtomicU64; SLOTS],
    /// By slot, the clients that have allocated. They tell whose memory another process has duplicated.
    clients: [[AtomicU32; CLIENTS_PER_PROCESS]; SLOTS],
    entries: [Entry; ENTRIES],
}

#[repr(C)]
struct Entry {
    /// The start of a piece's range, or the byte of one lock.
    lock: AtomicU64,
    /// This and `payer` are zero for a lock.
    bytes: AtomicU64,
    /// The payer's slot plus one.
    payer: AtomicU64,
    /// The handle, or the place in an exported file, by which another process may come to the memory.
    name: AtomicU64,
    /// The piece's ID in its payer, or zero until that has seen the entry.
    id: AtomicU64,
}

const _: () = assert!(
    size_of::<Content>() == EXPORTS_BYTES
        && size_of::<Entry>() == ENTRY_BYTES
        && core::mem::offset_of!(Content, pending) == PENDING_OFFSET
        && core::mem::offset_of!(Content, entries) == ENTRIES_OFFSET
);

#[derive(Clone, Copy, Default)]
struct Values {
    bytes: u64,
    payer: u64,
    name: u64,
    id: u64,
}

pub struct Exports {
    path: Text,
    mapping: Mapping,
    slot: usize,
    /// Keeps apart the ranges of different tables, since containers can share one device node.
    first_range: u64,
    clients_noted: usize,
    latest_client: Handle,
    /// By [`sys::milliseconds`].
    end_of_pause: u64,
}

/// No client has the handle zero.
fn name_of_place(place: u32) -> u64 {
    Name { client: 0, handle: place + 1 }.key()
}

fn range_of(lock: u64) -> u64 {
    lock - lock % RANGE
}

/// Keeps the piece of `lock` charged until the open file of `fd` is closed. This needs no room in the table.
pub fn keep_until_closed(fd: c_int, lock: u64) {
    let _ = sys::lock_byte(fd, range_of(lock) + RANGE - 1, Lock::Shared);
}

impl Exports {
    pub fn open(path: Text, slot: usize) -> Option<Self> {
        let file = File::open(path.as_c_str(), Access::ReadWrite).ok()?;
        let (mapping, id) = file.map_whole(EXPORTS_BYTES, Access::ReadWrite)?;
        let first_range = (id.device.rotate_left(32) ^ id.inode).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 18;
        Some(Self { path, mapping, slot, first_range, clients_noted: 0, latest_client: 0, end_of_pause: 0 })
    }

    /// The memory that is in no process's slot.
    #[inline(always)]
    pub fn unowned_bytes(&self) -> u64 {
        let unowned =
            self.entries().filter(|(lock, entry)| is_start_of_range(*lock) && entry.payer.load(SeqCst) == NO_PAYER);
        unowned.fold(0, |sum, (_, entry)| sum.saturating_add(entry.bytes.load(SeqCst)))
    }

    /// Replaces `old` pending bytes by `new` ones. Only this process writes its word.
    #[inline(always)]
    pub fn exchange_pending(&self, old: u64, new: u64) {
        if let Some(pending) = self.content().pending.get(self.slot) {
            pending.store(pending.load(Relaxed).wrapping_sub(old).wrapping_add(new), Release);
        }
    }

    #[inline(always)]
    pub fn note_own_client(&mut self, client: Handle) {
        if core::mem::replace(&mut self.latest_client, client) != client && self.slot_of(client) != Some(self.slot) {
            if let Some(clients) = self.content().clients.get(self.slot) {
                clients[self.clients_noted % CLIENTS_PER_PROCESS].store(client, SeqCst);
            }
            self.clients_noted += 1;
        }
    }

    /// This comes before the memory leaves the process's slot.
    #[inline(always)]
    pub fn own_handle_freed(&self, name: Name, id: u64, is_last: bool) {
        for (_, piece) in self.own_pieces(name, id) {
            piece.id.store(id, SeqCst);
            // The program may use the handle again, for other memory.
            let _ = piece.name.compare_exchange(name.key(), 0, SeqCst, SeqCst);
            if is_last {
                piece.payer.store(NO_PAYER, SeqCst);
            }
        }
    }

    /// This comes before the slot of a process that has ended is cleared.
    pub fn take_over_from(&self, slot: usize) {
        for (_, entry) in self.entries() {
            let _ = entry.payer.compare_exchange(slot as u64 + 1, NO_PAYER, SeqCst, SeqCst);
        }
        self.content().pending.get(slot).into_iter().for_each(|pending| pending.store(0, SeqCst));
        self.content().clients.get(slot).into_iter().flatten().for_each(|client| client.store(0, SeqCst));
    }

    /// Drops the entries that no open file stands behind. A piece with a payer stays, since that may export it again.
    pub fn forget_unused(&self) -> Option<()> {
        self.entries().next()?;
        // An open file without locks of its own sees all of them.
        let probe = File::open(CONTROL_DEVICE, Access::ReadWrite).ok()?;
        for (lock, entry) in self.entries().filter(|(_, entry)| entry.payer.load(SeqCst) == NO_PAYER) {
            if !sys::is_locked_by_another(probe.fd(), lock, if is_start_of_range(lock) { RANGE } else { 1 }) {
                entry.vacate(lock);
            }
        }
        Some(())
    }

    /// For queries, which programs repeat often: a look takes time in the square of the number of locks.
    pub fn forget_unused_now_and_then(&mut self) {
        let is_pausing = || sys::milliseconds().is_ok_and(|now| now < self.end_of_pause);
        if self.entries().nth(FEW_ENTRIES).is_none() || !is_pausing() {
            self.forget_unused();
            self.end_of_pause = sys::milliseconds().map_or(0, |now| now + PAUSE_MILLISECONDS);
        }
    }

    /// Notes that the open file of `fd` holds this process's memory `name` in one of its places.
    pub fn keep_export(&self, fd: c_int, place: u32, name: Name, memory: Memory) -> Option<u64> {
        let place = name_of_place(place);
        match memory {
            Memory::Kept { lock } => self.keep(fd, place, range_of(lock)),
            Memory::Own { id, bytes } => match self.own_pieces(name, id).next() {
                Some((range, _)) => self.keep(fd, place, range),
                None => self.keep(
                    fd,
                    place,
                    self.add_piece(Values { bytes, payer: self.own_payer(), name: name.key(), id })?,
                ),
            },
        }
    }

    pub fn empty_place(&self, fd: c_int, place: u32) {
        if let Some(lock) = self.lock_of_place(fd, place) {
            self.let_go(fd, lock);
        }
    }

    /// Notes that the handle `name`, of a client on `fd`, came from a place in the open file of `exported`.
    pub fn keep_import(&self, fd: c_int, name: Name, exported: c_int, place: u32) -> Option<u64> {
        self.keep(fd, name.key(), range_of(self.lock_of_place(exported, place)?))
    }

    /// Notes that the handle `name`, of a client on `fd`, is a duplicate of `source`, which this process did not allocate.
    pub fn keep_duplicate(
        &self,
        fd: c_int,
        name: Name,
        source: Name,
        size: impl FnOnce() -> Option<u64>,
    ) -> Option<u64> {
        let _turn = self.wait_for_turn();
        let range = match self.entries().find(|(_, entry)| entry.name.load(SeqCst) == source.key()) {
            Some((lock, _)) => range_of(lock),
            None => {
                let payer = self.slot_of(source.client).filter(|slot| *slot != self.slot)? as u64 + 1;
                self.add_piece(Values { bytes: size()?, payer, name: source.key(), id: 0 })?
            }
        };
        self.keep(fd, name.key(), range)
    }

    pub fn let_go(&self, fd: c_int, lock: u64) {
        let _ = sys::lock_byte(fd, lock, Lock::Release);
        if let Some(entry) = self.entry_of(lock) {
            entry.vacate(lock);
        }
    }

    /// Locks a byte of its own in a piece's range, and returns it.
    fn keep(&self, fd: c_int, name: u64, range: u64) -> Option<u64> {
        let Some((index, entry)) = self.claim() else {
            keep_until_closed(fd, range);
            return None;
        };
        let lock = range + 1 + index as u64;
        let is_locked = sys::lock_byte(fd, lock, Lock::Shared).is_ok();
        entry.publish(if is_locked { lock } else { VACANT }, Values { name, ..Values::default() });
        is_locked.then_some(lock)
    }

    /// Returns the start of the piece's range.
    fn add_piece(&self, values: Values) -> Option<u64> {
        // Far from the start of the file, and below the greatest offset.
        let number = self.first_range.wrapping_add(self.content().ranges_given.fetch_add(1, SeqCst)) % (1 << 46);
        let range = ((1 << 46) + number) * RANGE;
        self.claim()?.1.publish(range, values);
        Some(range)
    }

    fn claim(&self) -> Option<(usize, &Entry)> {
        let take = |entry: &Entry| {
            entry.lock.load(SeqCst) == VACANT && entry.lock.compare_exchange(VACANT, CLAIMED, SeqCst, SeqCst).is_ok()
        };
        let among = |count: usize| self.content().entries.iter().take(count).enumerate().find(|(_, entry)| take(entry));
        // Every allocation reads all the entries ever used, so before they grow past a round number, old ones are dropped.
        let ever_used = self.content().high_water.load(SeqCst);
        let (index, entry) = among(ever_used).or_else(|| {
            if ever_used.is_power_of_two() {
                self.forget_unused();
            }
            among(ENTRIES)
        })?;
        self.content().high_water.fetch_max(index + 1, SeqCst);
        Some((index, entry))
    }

    fn lock_of_place(&self, fd: c_int, place: u32) -> Option<u64> {
        let is_of_place = |&lock: &u64| {
            let entry = self.entry_of(lock).filter(|entry| entry.lock.load(SeqCst) == lock);
            entry.is_some_and(|entry| entry.name.load(SeqCst) == name_of_place(place))
        };
        // The program may have locks of its own, of any length.
        held_locks::find_map(fd, |from, to| (from..=to).take(ENTRIES).find(is_of_place))
    }

    /// Where the entry of a lock is, if it has one.
    fn entry_of(&self, lock: u64) -> Option<&Entry> {
        self.content().entries.get(((lock % RANGE) as usize).wrapping_sub(1))
    }

    /// Two processes that duplicate one handle at once would make two entries. One that is stopped delays us by 50 ms.
    fn wait_for_turn(&self) -> Option<File> {
        let file = File::open(self.path.as_c_str(), Access::ReadWrite).ok()?;
        (0..500).find(|_| file.lock_byte(0, Lock::Exclusive).inspect_err(|_| sys::sleep_micros(100)).is_ok())?;
        Some(file)
    }

    #[inline(always)]
    fn own_pieces(&self, name: Name, id: u64) -> impl Iterator<Item = (u64, &Entry)> {
        self.entries().filter(move |(_, entry)| {
            entry.payer.load(SeqCst) == self.own_payer()
                && (entry.id.load(SeqCst) == id || entry.name.load(SeqCst) == name.key())
        })
    }

    fn own_payer(&self) -> u64 {
        self.slot as u64 + 1
    }

    #[cold]
    fn slot_of(&self, client: Handle) -> Option<usize> {
        self.content().clients.iter().position(|clients| clients.iter().any(|known| known.load(SeqCst) == client))
    }

    /// The entries in use, each with its lock.
    #[inline(always)]
    fn entries(&self) -> impl Iterator<Item = (u64, &Entry)> {
        let ever_used = self.content().entries.iter().take(self.content().high_water.load(SeqCst));
        ever_used.map(|entry| (entry.lock.load(SeqCst), entry)).filter(|(lock, _)| *lock > CLAIMED)
    }

    fn content(&self) -> &Content {
        // SAFETY: the mapping is as long as `Content`, whose fields are atomic and valid for any bits.
        unsafe { &*self.mapping.start() }
    }
}

impl Entry {
    fn publish(&self, lock: u64, values: Values) {
        self.bytes.store(values.bytes, SeqCst);
        self.payer.store(values.payer, SeqCst);
        self.name.store(values.name, SeqCst);
        self.id.store(values.id, SeqCst);
        self.lock.store(lock, SeqCst);
    }

    /// Another process may have vacated it, and a third used it again.
    fn vacate(&self, lock: u64) {
        let _ = self.lock.compare_exchange(lock, VACANT, SeqCst, SeqCst);
    }
}
