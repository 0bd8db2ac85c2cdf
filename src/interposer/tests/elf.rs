//! What lets the library load into any program, whatever its C library.

use std::process::Command;

use vramshare_interposer::LIBRARY;

fn readelf(option: &str) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, LIBRARY).unwrap();
    let output = Command::new("readelf").args(["--wide", option]).arg(file.path()).output().expect("needs readelf");
    assert!(output.status.success());
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn replaces_only_ioctl_and_imports_only_errno() {
    let table = readelf("--dyn-syms");
    let rows = table.lines().filter(|row| row.contains("GLOBAL") || row.contains("WEAK"));
    let mut symbols: Vec<_> = rows.map(|row| (row.split(' ').next_back().unwrap(), row.contains(" UND "))).collect();
    symbols.sort();
    assert_eq!(symbols, [("__asan_default_options", false), ("__errno_location", true), ("ioctl", false)]);
}

#[test]
fn needs_no_library_version_or_constructor() {
    let entries = readelf("--dynamic");
    assert!(entries.contains("(SYMTAB)"), "{entries}");
    // glibc reads `RELR` only from 2.36.
    for tag in ["NEEDED", "VERNEED", "INIT", "FINI", "TEXTREL", "RELR"] {
        assert!(!entries.contains(&format!("({tag}")), "{entries}");
    }
}

#[test]
fn is_harmless_without_a_c_library_and_under_the_address_sanitizer() {
    let without_libc = r#"void _start(void) { __asm__("syscall" : : "a"(60), "D"(7)); }"#;
    let plain = "int main(void) { return 7; }";
    for (flags, text) in [(["-nostdlib", "-pie"], without_libc), (["-fsanitize=address", "-no-pie"], plain)] {
        let directory = tempfile::tempdir().unwrap();
        let [source, program, library] = ["exit.c", "exit", "library.so"].map(|name| directory.path().join(name));
        std::fs::write(&source, text).unwrap();
        std::fs::write(&library, LIBRARY).unwrap();
        assert!(Command::new("cc").args(flags).arg("-o").args([&program, &source]).status().unwrap().success());
        let output = Command::new(program).env("LD_PRELOAD", library).output().unwrap();
        assert_eq!((output.status.code(), String::from_utf8(output.stderr).unwrap()), (Some(7), String::new()));
    }
}

#[test]
fn has_no_thread_local_storage_or_executable_stack() {
    let segments = readelf("--segments");
    assert!(!segments.contains(" TLS "), "{segments}");
    assert!(segments.lines().any(|line| line.contains("GNU_STACK") && line.contains(" RW ")), "{segments}");
}

#[test]
fn cannot_panic() {
    let has = |text: &str| LIBRARY.windows(text.len()).any(|window| window == text.as_bytes());
    assert!(has("vramshare: refusing"));
    assert!(!has("vramshare: panicked"), "some path reaches the panic handler");
}
