//! `libvramshare.so`, which limits GPU memory by intercepting `ioctl` calls to the NVIDIA kernel driver.
//!
//! ```text
//! intercept   decodes a request (rm), forwards it, and tells the accounts
//! accounts    one process's objects (objects, table) and its GPUs, behind a lock (process)
//! share       one GPU's limit file and ledger
//! ledger      what each of the container's processes holds
//! exports     what descriptors and other processes keep alive (held_locks)
//! ```
//!
//! The library runs inside every program of a container, so it has no constructor, thread or allocator, makes its own
//! system calls (sys), and cannot panic.
#![cfg_attr(not(test), no_std)]

mod accounts;
mod exports;
mod held_locks;
mod intercept;
pub mod layout;
mod ledger;
mod objects;
mod process;
mod rm;
mod share;
#[cfg(shared_library)]
mod symbols;
mod sys;
mod table;
mod text;

pub use intercept::ioctl;
pub use sys::is_locked_by_another;

/// The built library, which the daemon installs on the host.
#[cfg(not(shared_library))]
pub static LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libvramshare.so"));

/// Whether the kernel driver's request layouts are known for this branch, such as 580.
pub fn knows_branch(branch: u32) -> bool {
    matches!(branch, 535 | 545 | 550 | 555 | 560 | 565 | 570 | 575 | 580 | 590 | 595 | 610 | 615)
}

/// Property tests run the same cases every time.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
