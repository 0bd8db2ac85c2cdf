//! Reads `ld.so.cache`, whose layout is in glibc's `sysdeps/generic/dl-cache.h`.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

const MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
const HEADER_SIZE: usize = 48;
const ENTRY_SIZE: usize = 24;
/// Before glibc 2.32, a table in an older format stands in front.
const OLD_MAGIC: &[u8] = b"ld.so-1.7.0\0";
const OLD_HEADER_SIZE: usize = 16;
const OLD_ENTRY_SIZE: usize = 12;

/// The paths listed for a library, in the loader's order, for all architectures. A damaged cache gives what can be read.
pub fn paths_of<'a>(cache: &'a [u8], name: &'a str) -> impl Iterator<Item = PathBuf> + 'a {
    let table = current_table(cache).unwrap_or_default();
    let entries = table.get(HEADER_SIZE..).unwrap_or_default().chunks_exact(ENTRY_SIZE);
    entries.take(number(table, MAGIC.len()).unwrap_or(0)).filter_map(move |entry| {
        // An entry starts with its flags, and then the offsets of its name and its path.
        let text = |field| Some(CStr::from_bytes_until_nul(table.get(number(entry, field)?..)?).ok()?.to_bytes());
        if text(4)? == name.as_bytes() { Some(OsStr::from_bytes(text(8)?).into()) } else { None }
    })
}

fn current_table(cache: &[u8]) -> Option<&[u8]> {
    let mut start = 0;
    if cache.starts_with(OLD_MAGIC) {
        start = (OLD_HEADER_SIZE + OLD_ENTRY_SIZE * number(cache, OLD_MAGIC.len())?).next_multiple_of(8);
    }
    cache.get(start..).filter(|table| table.starts_with(MAGIC))
}

fn number(bytes: &[u8], at: usize) -> Option<usize> {
    Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?) as usize)
}

#[cfg(test)]
pub mod tests {
    use std::fs;
    use std::process::Command;

    use super::*;

    /// A cache with these names and paths.
    pub fn cache(entries: &[(&str, &str)]) -> Vec<u8> {
        let mut table = [MAGIC, &(entries.len() as u32).to_ne_bytes()].concat();
        table.resize(HEADER_SIZE + ENTRY_SIZE * entries.len(), 0);
        for (index, (name, path)) in entries.iter().enumerate() {
            for (field, text) in [(4, name), (8, path)] {
                let offset = (table.len() as u32).to_ne_bytes();
                table[HEADER_SIZE + ENTRY_SIZE * index + field..][..4].copy_from_slice(&offset);
                table.extend(text.bytes().chain([0]));
            }
        }
        table
    }

    #[test]
    fn it_agrees_with_ldconfig_in_both_formats() {
        // In a root of its own, since ldconfig also writes to `/var/cache`.
        let root = tempfile::tempdir().unwrap();
        let file = root.path().join("cache");
        fs::create_dir(root.path().join("lib")).unwrap();
        fs::copy("/lib/x86_64-linux-gnu/libc.so.6", root.path().join("lib/libc.so.6")).unwrap();
        for format in ["new", "compat"] {
            let ldconfig = |flags: &[&str]| {
                Command::new("/sbin/ldconfig").arg("-r").arg(root.path()).args(["-C", "/cache"]).args(flags).output()
            };
            assert!(ldconfig(&["-X", "-i", "-c", format]).unwrap().status.success());
            let listing = String::from_utf8(ldconfig(&["-p"]).unwrap().stdout).unwrap();
            let lines = listing.lines().filter(|line| line.starts_with("\tlibc.so.6 "));
            let expected: Vec<PathBuf> = lines.map(|line| line.rsplit(" => ").next().unwrap().into()).collect();
            assert!(!expected.is_empty());
            assert_eq!(paths_of(&fs::read(&file).unwrap(), "libc.so.6").collect::<Vec<_>>(), expected);
        }
    }

    #[test]
    fn a_cache_that_is_cut_short_gives_no_wrong_path() {
        let whole = cache(&[("liba.so.10", "/other"), ("liba.so.1", "/lib/liba.so.1")]);
        assert_eq!(paths_of(&whole, "liba.so.1").collect::<Vec<_>>(), [PathBuf::from("/lib/liba.so.1")]);
        assert!((0..whole.len()).all(|length| paths_of(&whole[..length], "liba.so.1").next().is_none()));
    }
}
