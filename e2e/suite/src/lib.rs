//! What the end-to-end tests and the benchmarks share. Each gets a real node of its own, and needs root.

mod api;
mod controller;
pub mod fleet;
mod gpu;
pub mod manifest;
mod node;
mod plugin;
mod pods;

use std::time::{Duration, Instant};

pub use gpu::Workload;
pub use node::{Node, Outcome, Sandbox, programs, repo};
pub use plugin::Plugin;

/// Far more than anything takes: tests share two cores, and speed is the benchmarks' business.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Polls until `probe` gives a value.
#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(start.elapsed() < PATIENCE, "timed out waiting until {what}");
        std::thread::sleep(Duration::from_millis(50));
    }
}

#[track_caller]
pub fn eventually(what: &str, mut is_true: impl FnMut() -> bool) {
    wait_for(what, || is_true().then_some(()));
}

#[track_caller]
pub fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}
