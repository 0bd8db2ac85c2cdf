//! The files through which the node tells the library a container's limits.
//!
//! For each limited GPU a container has a small tmpfs at `ROOT/<GPU UUID>`. In it are the limit, which is a file of the
//! node's mounted read-only, and the ledger. Beside each lies a second file, named with a suffix.

pub const ROOT: &str = "/.vramshare";
pub const LIBRARY_PATH: &str = "/.vramshare/libvramshare.so";
pub const LIMIT: &str = "limit";
pub const LEDGER: &str = "ledger";

pub const BOUNDS_SUFFIX: &str = ".bounds";
pub const EXPORTS_SUFFIX: &str = ".exports";

/// A new ledger is this many zero bytes, which any user may write.
pub const LEDGER_BYTES: usize = 8192;
/// A ledger is a count and then a word for each of this many processes. A process locks the byte of its slot's number.
pub const SLOTS: usize = LEDGER_BYTES / 8 - 1;

/// A new table of exports is this many zero bytes, which any user may write. It starts with the count of entries.
pub const EXPORTS_BYTES: usize = ENTRIES_OFFSET + ENTRIES * ENTRY_BYTES;
/// Here is a word for each slot, with the bytes that its process is asking the driver for.
pub const PENDING_OFFSET: usize = 16;
pub const ENTRIES_OFFSET: usize = PENDING_OFFSET + SLOTS * (8 + 32);
pub const ENTRIES: usize = 16384;
/// An entry starts with three words: its lock, its bytes, and its payer's slot plus one.
pub const ENTRY_BYTES: usize = 40;
/// A piece of exported memory lives while anything has a lock in its range of this many bytes of [`CONTROL_DEVICE`].
pub const RANGE: u64 = 1 << 15;
pub const CONTROL_DEVICE: &core::ffi::CStr = c"/dev/nvidiactl";
/// Major 195, minor 255.
pub const CONTROL_DEVICE_NUMBER: u64 = 195 << 8 | 255;

/// Whether an entry with this lock stands for memory, and not for one reference to it.
pub fn is_start_of_range(lock: u64) -> bool {
    lock != 0 && lock.is_multiple_of(RANGE)
}

/// Charged to a process with its first allocation on a GPU, for the memory that the driver takes on its behalf unasked.
pub const PROCESS_OVERHEAD: u64 = 256 << 20;

pub const NO_CEILING: u64 = u64::MAX;

const LIMIT_MAGIC: [u8; 8] = *b"VRAMLIM1";

/// The content of a limit file. The node overwrites it in place when the ceiling moves; `u64::MAX` is no ceiling.
/// Processes map the file, so it must never be truncated or replaced.
pub fn encode_limit(bytes: u64) -> [u8; 16] {
    let mut file = [0; 16];
    file[..8].copy_from_slice(&LIMIT_MAGIC);
    file[8..].copy_from_slice(&bytes.to_le_bytes());
    file
}

pub fn decode_limit(file: &[u8]) -> Option<u64> {
    Some(u64::from_le_bytes(file.strip_prefix(&LIMIT_MAGIC)?.try_into().ok()?))
}

/// What the ceiling moves between, in bytes. It changes what queries show, and never what is granted.
#[derive(Clone, Copy, Default)]
pub struct Bounds {
    pub request: u64,
    pub limit: u64,
}

const BOUNDS_MAGIC: [u8; 8] = *b"VRAMBND1";

impl Bounds {
    /// Like a limit file, this one is overwritten in place.
    pub fn encode(self) -> [[u8; 8]; 3] {
        [BOUNDS_MAGIC, self.request.to_le_bytes(), self.limit.to_le_bytes()]
    }

    pub fn decode([magic, request, limit]: [[u8; 8]; 3]) -> Option<Self> {
        let is_known = u64::from_le_bytes(magic) == u64::from_le_bytes(BOUNDS_MAGIC);
        is_known.then_some(Self { request: u64::from_le_bytes(request), limit: u64::from_le_bytes(limit) })
    }
}
