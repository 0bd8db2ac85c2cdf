//! The hook runs on the host, which needs to have nothing but glibc 2.28 or newer.
//!
//! `VRAMSHARE_SYSROOT` names that glibc to link against.

use std::path::Path;

fn main() {
    println!("cargo::rerun-if-env-changed=VRAMSHARE_SYSROOT");
    if let Ok(sysroot) = std::env::var("VRAMSHARE_SYSROOT") {
        println!("cargo::rustc-link-arg-bins=--sysroot={sysroot}");
        println!("cargo::rustc-link-arg-bins=-B{sysroot}/usr/lib64");
        println!("cargo::rustc-link-arg-bins=-L{sysroot}/usr/lib64");
        // This machine's libgcc needs this machine's glibc, so its archive will not do, and its library is only named.
        println!("cargo::rustc-link-arg-bins=-Wl,--allow-shlib-undefined");
        if !Path::new(&sysroot).join("usr/lib64/libgcc_eh.a").exists() {
            println!("cargo::warning={sysroot} has no usr/lib64/libgcc_eh.a, so hosts will need libgcc_s");
            return;
        }
    }
    // With the unwinder built in, the linker drops libgcc_s.
    println!("cargo::rustc-link-lib=static:+whole-archive,-bundle=gcc_eh");
}
