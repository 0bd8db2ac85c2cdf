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
fn exports_only_ioctl_and_imports_only_errno() {
    let table = readelf("--dyn-syms");
    let rows = table.lines().filter(|row| row.contains("GLOBAL") || row.contains("WEAK"));
    let symbols: Vec<_> = rows.map(|row| (row.split(' ').next_back().unwrap(), row.contains(" UND "))).collect();
    assert_eq!(symbols, [("__errno_location", true), ("ioctl", false)]);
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
