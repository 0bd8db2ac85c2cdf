//! The files through which the node tells the library a container's limits.
//!
//! For each limited GPU a container has two mounts: `ROOT/<GPU UUID>/limits`, read-only, and `ROOT/<GPU UUID>/ledgers`.
//! They belong to a claim, which several containers may hold, so each container has a file of its own in both. The file
//! is named `<st_dev>-<st_ino>`, in decimal, after the container's root directory.

pub const ROOT: &str = "/opt/vramshare";
pub const LIBRARY_PATH: &str = "/opt/vramshare/libvramshare.so";
pub const LIMITS: &str = "limits";
pub const LEDGERS: &str = "ledgers";

/// A new ledger is this many zero bytes, which any user may write.
pub const LEDGER_BYTES: usize = 8192;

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
