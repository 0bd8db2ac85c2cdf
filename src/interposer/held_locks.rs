//! The locks that one open file holds, from `/proc`.
//!
//! `fcntl` shows only other files' locks, one for each call, and every call walks all the locks of the inode.

use core::ffi::c_int;

use crate::sys::{Access, File};
use crate::text::Text;

/// The first answer that `visit` gives for the first and last byte of a lock.
pub fn find_map<T>(fd: c_int, mut visit: impl FnMut(u64, u64) -> Option<T>) -> Option<T> {
    let path = Text::new("/proc/thread-self/fdinfo/").then_number(fd as u64);
    let file = File::open(path.as_c_str(), Access::Read).ok()?;
    let (mut buffer, mut line) = ([0; 512], Line::default());
    loop {
        let text = file.read(&mut buffer).filter(|text| !text.is_empty())?;
        if let Some(found) = text.iter().filter_map(|&byte| line.push(byte)).find_map(|[from, to]| visit(from, to)) {
            return Some(found);
        }
    }
}

/// A lock's line is the only kind that starts with `l`, and ends like `00:05:712 4096 4097`.
#[derive(Default)]
struct Line {
    first_byte: Option<u8>,
    last_numbers: [u64; 2],
}

impl Line {
    /// Returns a lock's bytes as its line ends.
    fn push(&mut self, byte: u8) -> Option<[u64; 2]> {
        let is_lock = *self.first_byte.get_or_insert(byte) == b'l';
        let [_, last] = &mut self.last_numbers;
        match byte {
            b'0'..=b'9' => *last = last.wrapping_mul(10).wrapping_add(u64::from(byte - b'0')),
            b' ' => self.last_numbers = [*last, 0],
            b'\n' => return Some(core::mem::take(self).last_numbers).filter(|_| is_lock),
            _ => {}
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;

    use super::*;
    use crate::sys::{Lock, lock_byte};

    #[test]
    fn lists_the_files_own_locks_with_neighbours_merged() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let other = file.reopen().unwrap();
        lock_byte(other.as_raw_fd(), 7, Lock::Shared).unwrap();
        let expected: Vec<_> = (0..50).map(|at| (1 << 62) + 3 * at).map(|from| (from, from + 1)).collect();
        for byte in expected.iter().flat_map(|&(from, to)| from..=to) {
            lock_byte(file.as_raw_fd(), byte, Lock::Shared).unwrap();
        }
        let mut found = Vec::new();
        find_map(file.as_raw_fd(), |from, to| {
            found.push((from, to));
            None::<()>
        });
        found.sort();
        assert_eq!(found, expected);
    }
}
