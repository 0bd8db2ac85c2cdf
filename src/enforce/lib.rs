//! What the daemon and the hook share: who holds each GPU, their ceilings, and how those are put in force.

pub mod account;
pub mod ceilings;
pub mod cgroup;
pub mod driver_root;
pub mod files;
pub mod holder;
pub mod interposer_files;
pub mod nvml;
pub mod share;
pub mod usage;
