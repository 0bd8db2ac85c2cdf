//! Compiles this crate a second time, as `libvramshare.so`, with settings that no Cargo profile can change.

use std::env;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=.");
    println!("cargo::rustc-check-cfg=cfg(shared_library)");
    let variable = |name| env::var(name).unwrap_or_else(|_| panic!("Cargo sets {name}"));
    let mut rustc = Command::new(variable("RUSTC"));
    rustc.args(["lib.rs", "--edition=2024", "--cfg=shared_library", "--crate-type=cdylib", "--crate-name=vramshare"]);
    rustc.args(["--target", &variable("TARGET"), "--out-dir", &variable("OUT_DIR")]);
    rustc.args(["-Copt-level=3", "-Cpanic=abort", "-Clto", "-Ccodegen-units=1", "-Cstrip=symbols"]);
    // The library loads into programs built on any C library, so it is linked against none.
    rustc.args(["-Ctarget-feature=-crt-static", "-Clink-arg=-nostdlib"]);
    if variable("CARGO_CFG_TARGET_ARCH") == "aarch64" {
        // Outlined atomics would bring a constructor, which calls the C library.
        rustc.arg("-Ctarget-feature=-outline-atomics");
    }
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    assert!(rustc.status().expect("cannot run rustc").success(), "cannot build libvramshare.so");
}
