//! Puts the decisions of `vramshare-core` in force. The daemon and the hook share it.

pub mod arrivals;
pub mod cgroup;
pub mod container;
pub mod container_root;
pub mod driver_root;
pub mod files;
pub mod gpu_state;
mod loader_cache;
pub mod locked_gpu;
pub mod mechanism;
pub mod meter;
pub mod nvml;
pub mod refusal;
pub mod share;
pub mod startup;

/// Property tests run the same cases every time.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
