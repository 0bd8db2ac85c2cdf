//! The thread whose system call is being answered, and copies of its memory.

use std::ffi::{CStr, OsStr};
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use sim_driver::abi::{INVALID_ARGUMENT, Layout, Status};

#[derive(Clone, Copy)]
pub struct Caller {
    pub thread: u32,
}

impl Caller {
    pub fn proc(self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.thread).into()
    }

    /// The first number after `key` in a file such as `status`.
    pub fn number_in(self, file: &str, key: &str) -> Option<u64> {
        let text = fs::read_to_string(self.proc(file)).ok()?;
        text.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().next()?.parse().ok()
    }

    pub fn pid(self) -> u32 {
        self.number_in("status", "Tgid:").unwrap_or(0) as u32
    }

    pub fn path_at(self, address: u64) -> Option<PathBuf> {
        let mut bytes = [0; 512];
        File::open(self.proc("mem")).ok()?.read_at(&mut bytes, address).ok()?;
        Some(OsStr::from_bytes(CStr::from_bytes_until_nul(&bytes).ok()?.to_bytes()).into())
    }

    pub fn write(self, address: u64, bytes: &[u8]) -> Result<(), Status> {
        let memory = File::options().write(true).open(self.proc("mem"));
        memory.and_then(|memory| memory.write_all_at(bytes, address)).map_err(|_| INVALID_ARGUMENT)
    }

    /// Copies a buffer in, lets `work` change it, and copies it back, as `rmapiParamsAcquire` and its pair do.
    pub fn edit<T>(
        self,
        address: u64,
        length: usize,
        work: impl FnOnce(&mut Buffer) -> Result<T, Status>,
    ) -> Result<T, Status> {
        if length > 1 << 20 {
            return Err(INVALID_ARGUMENT);
        }
        let mut buffer = Buffer(vec![0; length]);
        let memory = File::open(self.proc("mem"));
        memory.and_then(|memory| memory.read_exact_at(&mut buffer.0, address)).map_err(|_| INVALID_ARGUMENT)?;
        let before = buffer.0.clone();
        let outcome = work(&mut buffer);
        if buffer.0 != before {
            self.write(address, &buffer.0)?;
        }
        outcome
    }
}

/// A structure that is read by offset, since its length differs between driver branches.
pub struct Buffer(pub Vec<u8>);

impl Buffer {
    /// Zero past the end.
    pub fn u32(&self, at: usize) -> u32 {
        self.0.get(at..).and_then(<[u8]>::first_chunk).map_or(0, |bytes| u32::from_le_bytes(*bytes))
    }

    pub fn u64(&self, at: usize) -> u64 {
        u64::from(self.u32(at)) | u64::from(self.u32(at + 4)) << 32
    }

    /// What does not fit is dropped.
    pub fn set_bytes(&mut self, at: usize, bytes: &[u8]) {
        self.0.iter_mut().skip(at).zip(bytes).for_each(|(to, byte)| *to = *byte);
    }

    pub fn set(&mut self, at: usize, words: &[u32]) {
        self.set_bytes(at, &words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>());
    }

    pub fn set_text(&mut self, at: usize, text: &str) {
        self.set_bytes(at, format!("{text}\0").as_bytes());
    }

    /// Lets `work` change the structure with which the buffer starts.
    pub fn edit<L: Layout, T>(&mut self, work: impl FnOnce(&mut L) -> Result<T, Status>) -> Result<T, Status> {
        if self.0.len() < size_of::<L>() {
            return Err(INVALID_ARGUMENT);
        }
        let place = self.0.as_mut_ptr().cast::<L>();
        // SAFETY: the buffer is long enough, and any bytes make a `Layout`.
        let mut value = unsafe { place.read_unaligned() };
        let outcome = work(&mut value);
        // SAFETY: the buffer is long enough.
        unsafe { place.write_unaligned(value) };
        outcome
    }
}
