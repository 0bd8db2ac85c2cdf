//! Finds the dynamic loaders of a container's programs, and the file in which each looks for libraries to preload.
//!
//! That file's path is compiled into glibc's loader, and distributions change it: NixOS to `/etc/ld-nix.so.preload`, and
//! Homebrew to one under its own prefix. The loaders of musl and gcompat have none.

use std::collections::BTreeSet;
use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use vramshare_interposer::LIBRARY;

use crate::container_root::ContainerRoot;
use crate::startup::Process;

/// A container's first program may run others that have these loaders.
const USUAL_LOADERS: [&str; 5] = [
    "/lib64/ld-linux-x86-64.so.2",
    "/lib/ld-linux-aarch64.so.1",
    "/usr/glibc-compat/lib/ld-linux-x86-64.so.2",
    "/usr/glibc-compat/lib/ld-linux-aarch64.so.1",
    "/home/linuxbrew/.linuxbrew/lib/ld.so",
];
/// Nix keeps its loaders under names that cannot be guessed.
const NIX_STORE: &str = "/nix/store";
const NIX_LIST: &str = "/etc/ld-nix.so.preload";
const USUAL_LIST: &str = "/etc/ld.so.preload";

const MOST_LOADER_BYTES: u64 = 4 << 20;
const MOST_PATH_BYTES: usize = 512;
/// The kernel follows no longer chain of `#!` lines.
const MOST_SCRIPTS: usize = 5;
const MOST_SEARCHED_DIRECTORIES: usize = 256;

/// The lists that must name the library. Fails where no list would get it into the container's programs.
pub fn preload_lists(root: &ContainerRoot, process: &Process) -> Result<BTreeSet<PathBuf>> {
    let mut lists = BTreeSet::new();
    let first_program = find_first_program(root, process);
    if let Some(program) = &first_program
        && let Some(loader) = loader_of(root, program)
    {
        let Some(list) = list_of(root, &loader) else {
            bail!("{program:?} runs under the loader {loader:?}, which cannot be made to load it from a file");
        };
        lists.insert(list);
    }
    let loaders = USUAL_LOADERS.map(PathBuf::from).into_iter().chain(loader_of(root, Path::new("/bin/sh")));
    lists.extend(loaders.filter_map(|loader| list_of(root, &loader)));
    lists.extend(root.find(Path::new(NIX_STORE)).is_ok().then(|| NIX_LIST.into()));
    // Without its program the container does not start anyway, and the runtime says why.
    if lists.is_empty() && first_program.is_some() {
        bail!("the image has no glibc, and static programs load no library");
    }
    // A volume may bring further programs, with the usual loader.
    lists.insert(USUAL_LIST.into());
    Ok(lists)
}

fn find_first_program(root: &ContainerRoot, process: &Process) -> Option<PathBuf> {
    let name = process.args.as_ref()?.first()?;
    let directories = if name.contains('/') { "" } else { process.variable("PATH")? };
    let mut candidates = directories.split(':').take(MOST_SEARCHED_DIRECTORIES);
    candidates.find_map(|directory| {
        let path = process.cwd.join(directory).join(name);
        root.find(&path).ok()?.metadata().ok()?.is_file().then_some(path)
    })
}

/// `None` for a static program, and for one that cannot be read.
fn loader_of(root: &ContainerRoot, program: &Path) -> Option<PathBuf> {
    let mut program = program.to_owned();
    for _ in 0..MOST_SCRIPTS {
        let file = root.open(&program).ok()?;
        let read = |offset: u64, length: usize| {
            let mut bytes = vec![0; length];
            file.read_at(&mut bytes, offset).ok().map(|_| bytes)
        };
        let Some(line) = read(0, MOST_PATH_BYTES)?.strip_prefix(b"#!").map(<[u8]>::to_vec) else {
            return elf_interpreter(read);
        };
        let is_separator = |byte: &u8| byte.is_ascii_whitespace() || *byte == 0;
        program = OsStr::from_bytes(line.split(is_separator).find(|word| !word.is_empty())?).into();
    }
    None
}

/// `read` gives as many bytes as are asked for, with zeros past the end. A file is never read whole, since its size is
/// the tenant's choice.
fn elf_interpreter(read: impl Fn(u64, usize) -> Option<Vec<u8>>) -> Option<PathBuf> {
    const PT_INTERP: u64 = 3;
    const MOST_SEGMENTS: u64 = 64;
    let number = |bytes: &[u8]| bytes.iter().rfold(0, |number, byte| number << 8 | u64::from(*byte));
    let header = read(0, 64)?;
    // Where the table of segments is and how many it has, then an entry's size and where it has its segment's offset.
    let (table, count, entry_size, offset_field) = match header[..5] {
        [0x7f, b'E', b'L', b'F', 1] => (&header[28..32], &header[44..46], 32, 4..8),
        [0x7f, b'E', b'L', b'F', 2] => (&header[32..40], &header[56..58], 56, 8..16),
        _ => return None,
    };
    let entries = read(number(table), number(count).min(MOST_SEGMENTS) as usize * entry_size)?;
    let entry = entries.chunks(entry_size).find(|entry| number(&entry[..4]) == PT_INTERP)?;
    let text = read(number(&entry[offset_field]), MOST_PATH_BYTES)?;
    Some(OsStr::from_bytes(CStr::from_bytes_until_nul(&text).ok()?.to_bytes()).into())
}

fn list_of(root: &ContainerRoot, loader: &Path) -> Option<PathBuf> {
    list_named_in(&root.read(loader, MOST_LOADER_BYTES).ok()?)
}

/// `None` also for a loader of another architecture than the library's.
fn list_named_in(loader: &[u8]) -> Option<PathBuf> {
    const SUFFIX: &[u8] = b".preload";
    // The format with its word size and byte order, and the machine.
    if [0..6, 18..20].into_iter().any(|field| loader.get(field.clone()) != LIBRARY.get(field)) {
        return None;
    }
    memchr::memmem::find_iter(loader, b".so.preload\0").find_map(|found| {
        let end = found + b".so".len() + SUFFIX.len();
        let text = loader[end.saturating_sub(MOST_PATH_BYTES)..end].rsplit(|byte| !byte.is_ascii_graphic()).next()?;
        let start = text.iter().position(|byte| *byte == b'/')?;
        Some(OsStr::from_bytes(&text[start..]).into())
    })
}

#[cfg(test)]
mod tests {
    use std::fs;

    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    const GLIBC: &str = "/lib64/ld-linux-x86-64.so.2";

    fn program(loader: &str) -> Vec<u8> {
        let mut file = LIBRARY[..64].to_vec();
        file[32..40].copy_from_slice(&64_u64.to_le_bytes());
        file[56..58].copy_from_slice(&[u8::from(!loader.is_empty()), 0]);
        file.extend([3_u64, 120, 0, 0, 0, 0, 0].map(u64::to_le_bytes).as_flattened());
        [&file, loader.as_bytes()].concat()
    }

    fn loader(list: &str) -> Vec<u8> {
        [&LIBRARY[..64], b"\0--preload\0", list.as_bytes(), b"\0"].concat()
    }

    /// The lists, or the refusal, for a container that runs `main`.
    fn lists_among(files: &[(&str, Vec<u8>)]) -> String {
        let directory = tempfile::tempdir().unwrap();
        for (path, content) in files {
            let path = directory.path().join(&path[1..]);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
        let process =
            serde_json::from_value(json!({"args": ["main"], "env": ["PATH=/sbin:/bin"], "cwd": "/"})).unwrap();
        match preload_lists(&ContainerRoot::at(directory.path()).unwrap(), &process) {
            Ok(lists) => lists.iter().map(|list| list.to_str().unwrap()).collect::<Vec<_>>().join(" "),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn this_machines_own_loader_names_the_usual_list() {
        let root = ContainerRoot::at(Path::new("/")).unwrap();
        let loader = loader_of(&root, &std::env::current_exe().unwrap()).unwrap();
        assert_eq!(list_of(&root, &loader), Some(USUAL_LIST.into()));
    }

    #[test]
    fn each_loader_gets_its_own_list() {
        let script = ("/bin/main", b"#! /brew/python -u\n".to_vec());
        let brewed = [script, ("/brew/python", program("/brew/ld.so")), ("/brew/ld.so", loader("/brew/ld.so.preload"))];
        assert_eq!(lists_among(&brewed), "/brew/ld.so.preload /etc/ld.so.preload");
        let is_static = ("/bin/main", program(""));
        assert_eq!(lists_among(&[is_static.clone(), (GLIBC, loader(USUAL_LIST))]), USUAL_LIST);
        assert_eq!(lists_among(&[is_static, ("/nix/store/x", Vec::new())]), format!("{NIX_LIST} {USUAL_LIST}"));
    }

    #[test]
    fn programs_that_no_list_reaches_are_refused() {
        let glibc = (GLIBC, loader(USUAL_LIST));
        let under = |content| [("/bin/main", program("/lib/other.so")), ("/lib/other.so", content), glibc.clone()];
        let mut of_32_bits = loader(USUAL_LIST);
        of_32_bits[4] = 1;
        for content in [loader(""), of_32_bits] {
            assert!(lists_among(&under(content)).starts_with(r#""/bin/main" runs under the loader "/lib/other.so""#));
        }
        assert!(lists_among(&[("/bin/main", program(""))]).contains("no glibc"));
        assert!(lists_among(&[("/bin/main", b"#!/bin/main".to_vec())]).contains("no glibc"));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_damage_to_a_program_or_loader_gives_a_bounded_answer(
            changes in prop::collection::vec((any::<bool>(), 0..200_usize, any::<u8>()), 0..12),
            length in 0..200_usize,
        ) {
            let (mut main, mut its_loader) = (program(GLIBC), loader(USUAL_LIST));
            for (is_in_main, at, byte) in changes {
                let file = if is_in_main { &mut main } else { &mut its_loader };
                let at = at % file.len();
                file[at] = byte;
            }
            main.truncate(length);
            let answer = lists_among(&[("/bin/main", main), (GLIBC, its_loader)]);
            prop_assert!(answer.len() < 8 * MOST_PATH_BYTES);
            prop_assert!(answer.contains(USUAL_LIST) || answer.contains("no glibc") || answer.contains("cannot be made"));
        }
    }
}
