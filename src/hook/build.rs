//! The hook runs on the host, whose glibc may be as old as 2.28. `VRAMSHARE_SYSROOT` names that glibc to link against.

fn main() {
    println!("cargo::rerun-if-env-changed=VRAMSHARE_SYSROOT");
    let Ok(sysroot) = std::env::var("VRAMSHARE_SYSROOT") else { return };
    println!("cargo::rustc-link-arg-bins=--sysroot={sysroot}");
    println!("cargo::rustc-link-arg-bins=-B{sysroot}/usr/lib64");
    println!("cargo::rustc-link-arg-bins=-L{sysroot}/usr/lib64");
    // This machine's libgcc_s needs this machine's glibc, but the host brings its own.
    println!("cargo::rustc-link-arg-bins=-Wl,--allow-shlib-undefined");
}
