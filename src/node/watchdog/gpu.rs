//! Once a second, for one GPU: moves ceilings, sets drifted limits again, and stops containers that stay over.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use vramshare_api::Mib;
use vramshare_api::bounds::or_none;
use vramshare_api::report::{EventDetails, Reason};
use vramshare_core::allotment::{ContainerId, Reading};
use vramshare_core::gpu_config::GpuConfig;
use vramshare_core::rebalance::is_balanced;
use vramshare_core::verdict::{Cause, Judge};
use vramshare_enforce::container::{ContainerName, LimitedContainer};
use vramshare_enforce::files::Stamp;
use vramshare_enforce::gpu_state::{Containers, GpuStateDir};
use vramshare_enforce::locked_gpu::LockedGpu;
use vramshare_enforce::meter::{Meter, Usage};

use super::adopt::Adopter;
use super::handles::{Handles, Reporters};
use crate::config::LOCK_TIMEOUT;
use crate::events::Notice;
use crate::inputs::containers::{self, RunningContainer};
use crate::inputs::sessions::Session;
use crate::outputs::metrics::LIMIT_RESET;

pub const TICK: Duration = Duration::from_secs(1);
/// Each container's limits are read back once in this many ticks, and at once when it is over its ceiling.
const READ_BACK_EVERY: usize = 5;
/// After enforcement returns, containers may still start from the CDI files of before.
const SCANS_AFTER_SWITCHING_ON: u32 = 3;

pub struct Watchdog {
    handles: Handles,
    reporters: Reporters,
    directory: GpuStateDir,
    nvml: Arc<Session>,
    meter: Meter,
    judge: Judge,
    /// A copy of the file, which is read without the lock.
    containers: Arc<Containers>,
    containers_stamp: Option<Stamp>,
    was_enforced: Option<bool>,
    /// How many more ticks search all processes for containers to adopt.
    scans_due: u32,
    /// Processes on the GPU that belong to no limited container, and have not been looked at yet.
    unattributed_pids: Vec<u32>,
}

impl Watchdog {
    pub fn new(handles: Handles, reporters: Reporters, gpu: &str) -> Self {
        Self {
            directory: GpuStateDir::new(&handles.paths.run_dir, gpu),
            nvml: handles.nvml(gpu),
            meter: Meter::default(),
            judge: Judge::default(),
            containers: Arc::default(),
            containers_stamp: None,
            was_enforced: None,
            scans_due: 1,
            unattributed_pids: Vec::new(),
            handles,
            reporters,
        }
    }

    /// Returns when no claim holds the GPU and nothing is left to clean up.
    pub fn run(mut self) {
        let mut last_failures = Vec::new();
        for tick in 0.. {
            let failures = self.tick(tick).unwrap_or_else(|error| vec![error]);
            // On the first tick the config may not have been written yet.
            if tick > 0 {
                let failures: Vec<String> = failures.iter().map(|error| format!("{error:#}")).collect();
                for failure in failures.iter().filter(|failure| !last_failures.contains(*failure)) {
                    tracing::warn!(gpu = self.directory.gpu, "watchdog: {failure}");
                }
                last_failures = failures;
            }
            if self.is_unused() && self.containers.ended.is_empty() {
                break;
            }
            std::thread::sleep(TICK);
        }
        self.reporters.readings.remove(&self.directory.gpu);
    }

    /// An error ended the tick early. Otherwise it gives the failures that did not keep the other steps from running.
    fn tick(&mut self, tick: usize) -> Result<Vec<anyhow::Error>> {
        self.reload()?;
        let config = self.directory.config()?;
        self.act_without_reading(&config)?;
        if self.is_unused() {
            return Ok(Vec::new());
        }
        if self.scans_due > 0 && config.enforced {
            self.adopt(containers::all(&self.handles.paths)?)?;
            self.scans_due -= 1;
        }

        let mut failures = Vec::new();
        let mut usage = self.read(&config);
        failures.extend(self.adopt_unattributed(&config).err());
        if !usage.as_ref().is_ok_and(|usage| self.is_up_to_date(&config, usage)) {
            failures.extend(self.clean_up_and_rebalance().err());
            usage = self.read(&config);
        }
        self.reporters.metrics.count_reading(usage.is_ok());
        let usage = usage.map_err(|error| failures.push(error)).ok();
        let reading = usage.as_ref().map(|usage| &usage.reading);

        failures.extend(self.repair_drift(tick, reading).err());
        for (container, cause) in self.judge.review(&config, &self.containers.allotments(), reading, Instant::now()) {
            failures.extend(self.stop(container, cause).err());
        }
        self.reporters.readings.set(&self.directory.gpu, self.containers.clone(), usage);
        Ok(failures)
    }

    /// Neither the kill switch nor clean-up waits for a reading, which may hang.
    fn act_without_reading(&mut self, config: &GpuConfig) -> Result<()> {
        let was_enforced = self.was_enforced.replace(config.enforced);
        if was_enforced == Some(false) && config.enforced {
            self.scans_due = SCANS_AFTER_SWITCHING_ON;
        }
        if was_enforced != Some(config.enforced) || self.containers.ended.iter().any(is_gone) {
            self.clean_up_and_rebalance()?;
        }
        Ok(())
    }

    fn is_unused(&self) -> bool {
        !self.handles.claims.borrow().holds(&self.directory.gpu) && self.containers.running.is_empty()
    }

    fn reload(&mut self) -> Result<()> {
        let stamp = self.directory.containers_stamp();
        if stamp == self.containers_stamp {
            return Ok(());
        }
        let containers = self.directory.containers();
        if containers.is_err() || stamp.is_none() {
            self.directory.discard_unreadable_containers(LOCK_TIMEOUT)?;
            self.scans_due = self.scans_due.max(1);
        }
        self.containers = Arc::new(containers.unwrap_or_default());
        self.containers_stamp = stamp;
        Ok(())
    }

    fn lock(&self) -> Result<LockedGpu<'_>> {
        LockedGpu::lock(&self.directory, &self.nvml, Some(LOCK_TIMEOUT))
    }

    fn read(&mut self, config: &GpuConfig) -> Result<Usage> {
        let mut usage = self.meter.read(&self.nvml, &self.directory.gpu, config.size, &self.containers.running)?;
        self.unattributed_pids.append(&mut usage.new_unattributed_pids);
        Ok(usage)
    }

    fn adopt_unattributed(&mut self, config: &GpuConfig) -> Result<()> {
        let pids = std::mem::take(&mut self.unattributed_pids);
        if pids.is_empty() || !config.enforced {
            return Ok(());
        }
        let found = pids.into_iter().filter_map(|pid| containers::of_process(&self.handles.paths, pid)).collect();
        let outcome = self.adopt(found);
        // These processes are not reported again, so only a scan would find them.
        if outcome.is_err() {
            self.scans_due = 1;
        }
        outcome
    }

    fn adopt(&mut self, found: Vec<RunningContainer>) -> Result<()> {
        let adopter = Adopter {
            handles: &self.handles,
            events: &self.reporters.events,
            directory: &self.directory,
            nvml: &self.nvml,
        };
        found.iter().try_for_each(|container| adopter.adopt(container))?;
        self.reload()
    }

    /// Whether this reading calls for no change, so that the GPU's lock need not be taken.
    fn is_up_to_date(&self, config: &GpuConfig, usage: &Usage) -> bool {
        for container in &self.containers.running {
            let id = container.id();
            // One that was adopted a moment ago is not in the reading.
            let Some(used) = usage.reading.used_by(id) else { return false };
            let has_ended = used == Mib(0) && is_gone(container);
            let uncharged_has_moved = container.uncharged.is_some_and(|stored| usage.uncharged[&id] != stored);
            if has_ended || uncharged_has_moved || container.needs_resize(config) {
                return false;
            }
        }
        is_balanced(config, &self.containers.allotments(), &usage.reading)
    }

    fn clean_up_and_rebalance(&mut self) -> Result<()> {
        let inventory = self.handles.inputs.snapshot().inventory;
        let mut locked = self.lock()?;
        locked.containers.retire(is_gone);
        if inventory.is_known {
            let pci_address = inventory.gpu(&self.directory.gpu).and_then(|gpu| gpu.pci_address.as_deref());
            for failure in locked.clean_up(pci_address) {
                tracing::warn!("{failure:#}");
            }
        }
        let needs_reading = locked.config.enforced && !locked.containers.running.is_empty();
        let outcome = if needs_reading { locked.follow_use() } else { locked.rebalance() };
        drop(locked);
        self.reload()?;
        outcome
    }

    fn repair_drift(&self, tick: usize, reading: Option<&Reading>) -> Result<()> {
        // The containers take turns, which spreads the calls over the ticks.
        for (container, turn) in self.containers.running.iter().zip(tick..) {
            let used = reading.and_then(|reading| reading.used_by(container.id()));
            let is_over = used.zip(container.ceiling()).is_some_and(|(used, ceiling)| used > ceiling);
            if (is_over || turn.is_multiple_of(READ_BACK_EVERY)) && self.has_drifted(container) {
                self.set_limits_again(container.id())?;
            }
        }
        Ok(())
    }

    /// Looks once more under the lock, since a hook may have moved the ceiling meanwhile.
    fn set_limits_again(&self, id: ContainerId) -> Result<()> {
        let mut locked = self.lock()?;
        let Some(container) = locked.containers.get(id).cloned() else { return Ok(()) };
        if !container.cgroup.is_alive() || !self.has_drifted(&container) {
            return Ok(());
        }
        locked.set_again(&[id])?;
        if !self.has_drifted(&container) {
            self.reporters.metrics.count_action(LIMIT_RESET);
            tracing::warn!(gpu = self.directory.gpu, "the limits of {} had drifted and were set again", container.name);
        }
        Ok(())
    }

    fn has_drifted(&self, container: &LimitedContainer) -> bool {
        match container.read_back(&self.nvml, &self.directory.gpu) {
            Ok(Some(found)) => Some(found) != container.limits,
            Ok(None) => false,
            Err(_) => true,
        }
    }

    /// Looks once more, under the lock and with nothing remembered, since a stop cannot be undone.
    fn stop(&self, id: ContainerId, cause: Cause) -> Result<()> {
        let mut locked = self.lock()?;
        locked.follow_use()?;
        let usage = locked.usage()?;
        let (Some(container), Some(used)) = (locked.containers.get(id), usage.reading.used_by(id)) else {
            return Ok(());
        };
        if !cause.applies(&locked.config, &locked.containers.allotments(), &usage.reading, id) {
            return Ok(());
        }
        if cause == Cause::Bypass && container.has_obeyed(used, usage.processes[&id]) {
            return Ok(());
        }
        container.cgroup.kill()?;
        self.reporters.metrics.count_action(cause.label());
        let ContainerName { namespace, pod, pod_uid, .. } = &container.name;
        self.reporters.events.on_pod(
            namespace,
            pod,
            pod_uid,
            notice_of_stop(container, used, &self.directory.gpu, cause),
        );
        Ok(())
    }
}

fn notice_of_stop(container: &LimitedContainer, used: Mib, gpu: &str, cause: Cause) -> Notice {
    let what = format!(
        "Stopped container {:?}: it used {used} of {gpu}, with request {} and ceiling {}. {}",
        container.name.container,
        container.bounds().request,
        or_none(container.ceiling()),
        cause.explanation()
    );
    Notice {
        reason: Reason::GpuMemoryExceeded,
        message: format!("{what}. {}.", cause.fix()),
        details: EventDetails { gpu: Some(gpu.into()), cause: Some(what), fix: Some(cause.fix().into()) },
    }
}

fn is_gone(container: &LimitedContainer) -> bool {
    !container.cgroup.exists()
}
