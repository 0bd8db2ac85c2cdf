//! Changes to a GPU's containers, under the GPU's lock. It carries out what `vramshare_core::rebalance` decides.

use std::collections::BTreeMap;
use std::fs::File;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use vramshare_api::Mib;
use vramshare_core::allotment::{Allotments, ContainerId, Limits, Reading};
use vramshare_core::gpu_config::GpuConfig;
use vramshare_core::rebalance::{self, Executor};

use crate::arrivals::Arrived;
use crate::cgroup::Cgroup;
use crate::container::{ConsumerShare, ContainerName, LimitedContainer};
use crate::gpu_state::{Containers, GpuStateDir};
use crate::mechanism::operations::Ended;
use crate::meter::{Meter, Usage};
use crate::nvml::Nvml;

pub struct LockedGpu<'a> {
    directory: &'a GpuStateDir,
    nvml: &'a Nvml,
    pub config: GpuConfig,
    pub containers: Containers,
    /// As the file has them.
    saved: Containers,
    arrived: Arrived,
    _lock: File,
}

impl<'a> LockedGpu<'a> {
    pub fn lock(directory: &'a GpuStateDir, nvml: &'a Nvml, timeout: Duration) -> Result<Self> {
        let lock = directory.lock(timeout)?;
        let (saved, arrived) = directory.listed_and_arrived()?;
        let containers = saved.clone().with(&arrived);
        Ok(Self { directory, nvml, config: directory.config()?, containers, saved, arrived, _lock: lock })
    }

    /// Gives a share to a container that ran without limits. What it took then is recalled with the usual grace.
    pub fn adopt(&mut self, name: &ContainerName, cgroup: &Cgroup, share: ConsumerShare) -> Result<()> {
        let has_uncharged = share.limiter.operations().is_some_and(|operations| operations.misses_earlier_memory());
        self.containers.retire_predecessors(&[&share]);
        let running = &mut self.containers.running;
        let known = running.extract_if(.., |container| container.cgroup == *cgroup).next();
        let container = running.push_mut(known.unwrap_or_else(|| LimitedContainer::new(name.clone(), cgroup.clone())));
        container.give(share);
        container.limits = None;
        container.grandfathered = Mib::MAX;
        if has_uncharged {
            container.uncharged = Some(Mib(0));
        }
        // Without a reading the watchdog still holds it to its ceiling.
        let changed = self.update_uncharged().unwrap_or_default();
        self.rebalance().and(self.set_again(&changed))
    }

    /// Stores the containers as they are, with those that have arrived.
    pub fn save_containers(&mut self) -> Result<()> {
        if self.containers != self.saved {
            self.directory.write_containers(&self.containers)?;
            self.saved = self.containers.clone();
        }
        std::mem::take(&mut self.arrived).remove()
    }

    /// Gives every container the amounts and the ceiling that the config calls for.
    pub fn rebalance(&mut self) -> Result<()> {
        self.containers.retire(|container| container.bounds().may_borrow() && !container.cgroup.is_alive());
        let resized = self.resize();
        self.decide(rebalance::rebalance)?;
        self.set_again(&resized)
    }

    /// The same with a fresh reading.
    pub fn follow_use(&mut self) -> Result<()> {
        let mut changed = self.resize();
        // A reading that fails here fails again below, where it is allowed for.
        changed.extend(self.update_uncharged().unwrap_or_default());
        self.decide(rebalance::follow_use)?;
        self.set_again(&changed)
    }

    /// Lends one container what no other has been lent.
    pub fn lend_spare(&mut self, id: ContainerId) -> Result<()> {
        self.decide(|config, allotments, executor| rebalance::lend_spare(config, allotments, id, executor))
    }

    /// How much can be reserved beside what borrowers hold or can take.
    pub fn room(&mut self) -> Result<Mib> {
        let is_incomplete = self.config.enforced && self.directory.needs_search();
        ensure!(!is_incomplete, "the containers on {} are still being looked for", self.directory.gpu);
        self.decide(rebalance::room)
    }

    /// A reading with nothing remembered from earlier ones.
    pub fn usage(&self) -> Result<Usage> {
        Meter::default().read(self.nvml, &self.directory.gpu, self.config.size, &self.containers.running)
    }

    /// Sets these containers' limits again as they are stored. One that fails does not hold up the rest.
    pub fn set_again(&mut self, containers: &[ContainerId]) -> Result<()> {
        let mut outcome = Ok(());
        for &id in containers {
            if let Some(limits) = self.containers.get(id).and_then(|container| container.limits) {
                outcome = outcome.and(self.set(id, limits).map(drop));
            }
        }
        outcome
    }

    /// Forgets the ended containers whose cgroups are gone, and gives the failures of cleaning up after them.
    pub fn clean_up(&mut self, pci_address: Option<&str>) -> Vec<anyhow::Error> {
        let Containers { running, ended, .. } = &mut self.containers;
        let mut failures = Vec::new();
        for container in ended.extract_if(.., |container| !container.cgroup.exists()) {
            for limiter in container.limiters() {
                let Some(operations) = limiter.operations() else { continue };
                let has_successor = running.iter().any(|other| other.limiters().contains(&limiter));
                if let Err(error) = operations.clean_up(Ended { cgroup: &container.cgroup, pci_address, has_successor })
                {
                    failures.push(error.context(format!("cannot clean up after {}", container.name)));
                }
            }
        }
        failures
    }

    fn decide<T>(&mut self, decision: impl FnOnce(&GpuConfig, &mut Allotments, &mut Self) -> T) -> T {
        decision(&self.config.clone(), &mut self.containers.allotments(), self)
    }

    /// Takes each share's amounts from the config. Gives the containers that it changed.
    fn resize(&mut self) -> Vec<ContainerId> {
        let mut resized = Vec::new();
        for container in self.containers.running.iter_mut().filter(|container| container.needs_resize(&self.config)) {
            for share in &mut container.shares {
                share.bounds = share.desired_bounds(&self.config);
            }
            resized.push(container.id());
        }
        resized
    }

    /// Follows the uncharged memory of containers that ran without limits. Gives the containers that it changed.
    ///
    /// A figure counts only if two readings agree on it, because an allocation or a free during a reading distorts it.
    fn update_uncharged(&mut self) -> Result<Vec<ContainerId>> {
        if self.containers.running.iter().all(|container| container.uncharged.is_none()) {
            return Ok(Vec::new());
        }
        let first = self.usage()?;
        let mut agreed = self.usage()?.uncharged;
        agreed.retain(|id, uncharged| first.uncharged.get(id) == Some(uncharged));
        Ok(apply_uncharged(&mut self.containers.running, &agreed))
    }
}

fn apply_uncharged(containers: &mut [LimitedContainer], found: &BTreeMap<ContainerId, Mib>) -> Vec<ContainerId> {
    let mut changed = Vec::new();
    for container in containers {
        let (Some(stored), Some(&found)) = (container.uncharged, found.get(&container.id())) else { continue };
        if found != stored {
            // Memory that comes to light was taken before any ceiling, so it is recalled and not punished.
            container.grandfathered = (container.grandfathered + (found - stored)).min(Mib::MAX);
            container.uncharged = Some(found);
            changed.push(container.id());
        }
    }
    changed
}

impl Executor for LockedGpu<'_> {
    fn set(&mut self, id: ContainerId, limits: Limits) -> Result<Option<Mib>> {
        let container = self.containers.running.iter_mut().find(|container| container.id() == id);
        let container = container.context("the container is unknown")?;
        // The next reading must know of a drop before that is saved, or it would miss an allocation in flight.
        container.limits = Some(limits);
        match container.set(self.nvml, &self.directory.gpu, limits, &self.config) {
            // A container that has ended needs no limit.
            Err(_) if !container.cgroup.is_alive() => Ok(limits.hard),
            outcome => outcome,
        }
    }

    fn read(&mut self) -> Result<Reading> {
        Ok(self.usage()?.reading)
    }

    fn save(&mut self, allotments: &Allotments) -> Result<()> {
        self.containers.set_allotments(allotments);
        self.save_containers()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn uncharged_memory_is_followed_both_ways_but_only_where_it_can_be_honest() {
        let container = |inode, uncharged| {
            let mut container = LimitedContainer::new(ContainerName::default(), Cgroup { path: "/".into(), inode });
            (container.uncharged, container.grandfathered) = (uncharged, Mib::gib(10));
            container
        };
        let mut containers = [container(1, Some(Mib(0))), container(2, Some(Mib::gib(6))), container(3, None)];
        let found = [1, 2, 3].map(|inode| (ContainerId(inode), Mib::gib(2))).into();

        assert_eq!(apply_uncharged(&mut containers, &found), [ContainerId(1), ContainerId(2)]);
        let after = containers.map(|container| (container.uncharged, container.grandfathered));
        assert_eq!(after, [(Some(Mib::gib(2)), Mib::gib(12)), (Some(Mib::gib(2)), Mib::gib(10)), (None, Mib::gib(10))]);
    }
}
