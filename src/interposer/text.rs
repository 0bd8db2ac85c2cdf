//! Paths and messages, built without an allocator.

use core::ffi::CStr;
use core::sync::atomic::{AtomicBool, Ordering};

use crate::sys;

const CAPACITY: usize = 191;

/// What does not fit is dropped.
#[derive(Clone)]
pub struct Text {
    /// Zero from `length` on.
    bytes: [u8; CAPACITY + 1],
    length: usize,
}

impl Text {
    pub fn new(start: impl AsRef<[u8]>) -> Self {
        Self { bytes: [0; CAPACITY + 1], length: 0 }.then(start)
    }

    pub fn then(mut self, more: impl AsRef<[u8]>) -> Self {
        self.append(more.as_ref());
        self
    }

    #[inline(never)]
    fn append(&mut self, more: &[u8]) {
        for (to, &byte) in self.bytes[..CAPACITY].iter_mut().skip(self.length).zip(more) {
            *to = byte;
            self.length += 1;
        }
    }

    pub fn then_number(self, number: u64) -> Self {
        let leading = if number >= 10 { self.then_number(number / 10) } else { self };
        leading.then([b'0' + (number % 10) as u8])
    }

    pub fn as_c_str(&self) -> &CStr {
        CStr::from_bytes_until_nul(&self.bytes).unwrap_or_default()
    }
}

impl AsRef<[u8]> for Text {
    fn as_ref(&self) -> &[u8] {
        self.bytes.get(..self.length).unwrap_or_default()
    }
}

/// Says why memory is refused for another reason than the limit. Programs retry, so a process says it once.
#[cold]
pub fn explain_refusal(subject: impl AsRef<[u8]>, fault: &str) {
    static EXPLAINED: AtomicBool = AtomicBool::new(false);
    if !EXPLAINED.swap(true, Ordering::Relaxed) {
        let line = Text::new("vramshare: refusing GPU memory: ").then(subject).then(" ").then(fault).then("\n");
        sys::write_to_stderr(line.as_ref());
    }
}
