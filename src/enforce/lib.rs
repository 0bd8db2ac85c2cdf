//! Puts the decisions of `vramshare-core` in force. The daemon and the hook share it.

pub mod cgroup;
pub mod container;
pub mod driver_root;
pub mod files;
pub mod gpu_state;
mod loader_cache;
pub mod locked_gpu;
pub mod mechanism;
pub mod meter;
pub mod nvml;
pub mod share;
