//! Once a second, for one GPU: finds containers, reads their use, moves their ceilings, and has them judged.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Error, Result};
use vramshare_api::Mib;
use vramshare_core::gpu_config::GpuConfig;
use vramshare_core::rebalance::is_balanced;
use vramshare_core::verdict::Judge;
use vramshare_enforce::container::LimitedContainer;
use vramshare_enforce::files::Stamp;
use vramshare_enforce::gpu_state::Containers;
use vramshare_enforce::meter::{Meter, Usage};

use super::adopt;
use super::alarm::Alarm;
use super::drift::DriftRepair;
use super::handles::{Handles, Reporters, WatchedGpu, naming};
use super::stop::Stopper;
use crate::config::LOCK_TIMEOUT;
use crate::inputs::containers;

pub const TICK: Duration = Duration::from_secs(1);
/// After enforcement returns, containers may still start from the CDI files of before.
const SEARCHES_AFTER_SWITCHING_ON: u32 = 3;

pub struct Watchdog {
    gpu: WatchedGpu,
    meter: Meter,
    judge: Judge,
    drift: DriftRepair,
    stopper: Stopper,
    /// A copy of the files, which are read without the lock.
    containers: Arc<Containers>,
    containers_stamp: Option<Stamp>,
    was_enforced: Option<bool>,
    /// How many searches of all processes have worked since one was last called for.
    searches: u32,
    /// Processes on the GPU that belong to no limited container, and have not been looked at yet.
    unattributed_pids: Vec<u32>,
}

impl Watchdog {
    pub fn new(handles: Handles, reporters: Reporters, gpu: &str) -> Self {
        Self {
            gpu: WatchedGpu::new(handles, reporters, gpu),
            meter: Meter::default(),
            judge: Judge::default(),
            drift: DriftRepair::default(),
            stopper: Stopper::default(),
            containers: Arc::default(),
            containers_stamp: None,
            was_enforced: None,
            searches: 0,
            unattributed_pids: Vec::new(),
        }
    }

    /// Returns when no claim holds the GPU and nothing is left to clean up.
    pub fn run(mut self, alarm: Alarm) {
        let mut last_failures = Vec::new();
        for tick in 0_u64.. {
            let failures = self.tick().unwrap_or_else(|error| vec![error]);
            let failures: Vec<String> = failures.iter().map(|error| format!("{error:#}")).collect();
            // The only claim on a GPU that is held whole has no limit to be held to.
            alarm.report(failures.first().filter(|_| self.has_shares()).cloned());
            // On the first tick the config may not have been written yet.
            if tick > 0 {
                for failure in failures.iter().filter(|failure| !last_failures.contains(*failure)) {
                    tracing::warn!(gpu = self.gpu.uuid(), "watchdog: {failure}");
                }
                last_failures = failures;
            }
            if self.is_unused() && self.containers.ended.is_empty() {
                break;
            }
            std::thread::sleep(TICK);
        }
        self.gpu.reporters.readings.remove(self.gpu.uuid());
    }

    /// Gives the failures. Only a GPU's files that cannot be read keep the other steps from running.
    fn tick(&mut self) -> Result<Vec<Error>> {
        self.reload()?;
        let config = self.gpu.directory.config()?;
        let mut failures = Vec::from_iter(self.act_without_reading(&config).err());
        if self.is_unused() {
            return Ok(failures);
        }
        failures.extend(self.search(&config).err());

        let mut usage = self.read(&config);
        failures.extend(self.adopt_unattributed(&config).err());
        if !usage.as_ref().is_ok_and(|usage| self.is_up_to_date(&config, usage)) {
            failures.extend(self.clean_up_and_rebalance().err());
            usage = self.read(&config);
        }
        self.gpu.reporters.metrics.count_reading(usage.is_ok());
        let mut usage = usage.map_err(|error| failures.push(error)).ok();
        for (id, error) in usage.as_mut().map(|usage| std::mem::take(&mut usage.failures)).unwrap_or_default() {
            failures.extend(self.containers.get(id).map(|container| naming(container, error)));
        }
        let reading = usage.as_ref().map(|usage| &usage.reading);

        failures.extend(self.drift.run(&self.gpu, &self.containers.running, reading));
        let verdicts = self.judge.review(&config, &self.containers.allotments(), reading, Instant::now());
        failures.extend(self.stopper.run(&self.gpu, &self.containers, verdicts));
        self.gpu.reporters.readings.set(self.gpu.uuid(), self.containers.clone(), usage);
        Ok(failures)
    }

    /// Neither the kill switch nor clean-up waits for a reading, which may hang.
    fn act_without_reading(&mut self, config: &GpuConfig) -> Result<()> {
        let has_switched = self.was_enforced.replace(config.enforced) != Some(config.enforced);
        if has_switched || self.containers.ended.iter().any(is_gone) { self.clean_up_and_rebalance() } else { Ok(()) }
    }

    fn is_unused(&self) -> bool {
        !self.gpu.handles.claims.borrow().holds(self.gpu.uuid()) && self.containers.running.is_empty()
    }

    fn has_shares(&self) -> bool {
        let reservations = self.gpu.handles.claims.borrow().reservations(self.gpu.uuid());
        reservations.shared + reservations.exclusive > reservations.unlimited || !self.containers.running.is_empty()
    }

    fn reload(&mut self) -> Result<()> {
        let directory = &self.gpu.directory;
        let stamp = directory.containers_stamp();
        if stamp == self.containers_stamp && directory.arrivals().is_empty() {
            return Ok(());
        }
        let containers = directory.containers();
        if containers.is_err() || (stamp.is_none() && self.containers_stamp.is_some()) {
            directory.set_needs_search(true)?;
            directory.discard_unreadable_containers(LOCK_TIMEOUT)?;
            self.searches = 0;
        }
        self.containers = Arc::new(containers.unwrap_or_default());
        self.containers_stamp = stamp;
        Ok(())
    }

    /// Looks among all processes for containers to adopt: once at the start, and whenever some may be missing.
    fn search(&mut self, config: &GpuConfig) -> Result<()> {
        if !config.enforced {
            self.searches = 0;
            return self.gpu.directory.set_needs_search(true);
        }
        if self.searches > 0 && !self.gpu.directory.needs_search() {
            return Ok(());
        }
        // Processes that were passed over meanwhile are reported again.
        self.meter = Meter::default();
        adopt::consumers(&self.gpu, &containers::all(&self.gpu.handles.paths)?).and(self.reload())?;
        self.searches += 1;
        if self.searches >= SEARCHES_AFTER_SWITCHING_ON {
            self.gpu.directory.set_needs_search(false)?;
            self.searches = 1;
        }
        Ok(())
    }

    fn read(&mut self, config: &GpuConfig) -> Result<Usage> {
        let mut usage = self.meter.read(&self.gpu.nvml, self.gpu.uuid(), config.size, &self.containers.running)?;
        self.unattributed_pids.append(&mut usage.new_unattributed_pids);
        Ok(usage)
    }

    fn adopt_unattributed(&mut self, config: &GpuConfig) -> Result<()> {
        let pids = std::mem::take(&mut self.unattributed_pids);
        if pids.is_empty() || !config.enforced {
            return Ok(());
        }
        let found = containers::of_processes(&self.gpu.handles.paths, pids);
        let outcome = adopt::consumers(&self.gpu, &found).and(adopt::trespassers(&self.gpu, &found));
        if outcome.is_err() {
            // A new meter reports these processes again.
            self.meter = Meter::default();
        }
        outcome.and(self.reload())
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
        self.gpu.directory.arrivals().is_empty() && is_balanced(config, &self.containers.allotments(), &usage.reading)
    }

    fn clean_up_and_rebalance(&mut self) -> Result<()> {
        let mut outcome = self.clean_up_and_rebalance_once();
        // A borrower that started meanwhile found the lock taken, and should not wait a tick for its loan.
        if !self.gpu.directory.arrivals().is_empty() && outcome.is_ok() {
            outcome = self.clean_up_and_rebalance_once();
        }
        outcome.and(self.reload())
    }

    fn clean_up_and_rebalance_once(&self) -> Result<()> {
        let inventory = self.gpu.handles.inputs.snapshot().inventory;
        let mut locked = self.gpu.lock()?;
        locked.containers.retire(is_gone);
        if inventory.is_known {
            let pci_address = inventory.gpu(self.gpu.uuid()).and_then(|gpu| gpu.pci_address.as_deref());
            for failure in locked.clean_up(pci_address) {
                tracing::warn!("{failure:#}");
            }
        }
        let needs_reading = locked.config.enforced && !locked.containers.running.is_empty();
        if needs_reading { locked.follow_use() } else { locked.rebalance() }
    }
}

fn is_gone(container: &LimitedContainer) -> bool {
    !container.cgroup.exists()
}
