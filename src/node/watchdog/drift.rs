//! Sets limits again that are not as they are stored.

use std::collections::BTreeSet;

use anyhow::{Error, Result};
use vramshare_core::allotment::{ContainerId, Reading};
use vramshare_enforce::container::LimitedContainer;

use super::handles::{WatchedGpu, naming};
use crate::outputs::metrics::LIMIT_RESET;

/// Each container's limits are read back once in this many ticks, and on every tick while something is amiss.
const READ_BACK_EVERY: usize = 5;

#[derive(Default)]
pub struct DriftRepair {
    tick: usize,
    failing: BTreeSet<ContainerId>,
}

impl DriftRepair {
    /// Gives the failures.
    pub fn run(&mut self, gpu: &WatchedGpu, containers: &[LimitedContainer], reading: Option<&Reading>) -> Vec<Error> {
        self.tick += 1;
        let failed_before = std::mem::take(&mut self.failing);
        let mut failures = Vec::new();
        // The containers take turns, which spreads the calls over the ticks.
        for (container, turn) in containers.iter().zip(self.tick - 1..) {
            let id = container.id();
            let used = reading.and_then(|reading| reading.used_by(id));
            let is_over = used.zip(container.ceiling()).is_some_and(|(used, ceiling)| used > ceiling);
            let is_due = is_over || failed_before.contains(&id) || turn.is_multiple_of(READ_BACK_EVERY);
            if is_due
                && has_drifted(gpu, container)
                && let Err(error) = set_limits_again(gpu, id)
            {
                self.failing.insert(id);
                failures.push(naming(container, error));
            }
        }
        failures
    }
}

/// Looks once more under the lock, since a hook may have moved the ceiling meanwhile.
fn set_limits_again(gpu: &WatchedGpu, id: ContainerId) -> Result<()> {
    let mut locked = gpu.lock()?;
    let Some(container) = locked.containers.get(id).cloned() else { return Ok(()) };
    if !container.cgroup.is_alive() || !has_drifted(gpu, &container) {
        return Ok(());
    }
    locked.set_again(&[id])?;
    if !has_drifted(gpu, &container) {
        gpu.reporters.metrics.count_action(LIMIT_RESET);
        tracing::warn!(gpu = gpu.uuid(), "the limits of {} had drifted and were set again", container.name);
    }
    Ok(())
}

fn has_drifted(gpu: &WatchedGpu, container: &LimitedContainer) -> bool {
    match container.read_back(&gpu.nvml, gpu.uuid()) {
        Ok(Some(found)) => Some(found) != container.limits,
        Ok(None) => false,
        Err(_) => true,
    }
}
