//! What each container really uses, by NVML's list of processes and by what its mechanism has charged.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use anyhow::{Error, Result, anyhow};
use vramshare_api::Mib;
use vramshare_core::allotment::{ContainerId, Reading};

use crate::cgroup;
use crate::container::LimitedContainer;
use crate::mechanism::operations::{Listed, Use};
use crate::nvml::Nvml;

#[derive(Default)]
pub struct Usage {
    pub reading: Reading,
    /// By no container, managed memory included. `None` where the GPU does not report its use.
    pub unexplained: Option<Mib>,
    /// The part of each container's use that its mechanism does not know of.
    pub uncharged: BTreeMap<ContainerId, Mib>,
    /// How many processes each container has on the GPU.
    pub processes: BTreeMap<ContainerId, u64>,
    /// Processes that belong to no limited container, and that the previous reading did not list.
    pub new_unattributed_pids: Vec<u32>,
    /// The containers whose use is unknown or known only in part, each with the reason.
    pub failures: BTreeMap<ContainerId, Error>,
}

/// Reads usage, and remembers the cgroup of each process from one reading to the next.
#[derive(Default)]
pub struct Meter {
    cgroups: HashMap<u32, PathBuf>,
}

/// NVML's process list, sorted by container.
#[derive(Default)]
struct Attribution {
    by_container: HashMap<ContainerId, Processes>,
    all_bytes: u64,
    foreign_bytes: u64,
    new_unattributed_pids: Vec<u32>,
}

#[derive(Clone, Copy, Default)]
struct Processes {
    count: u64,
    bytes: u64,
    has_unknown_use: bool,
}

impl Meter {
    /// `size` is the GPU's usable memory. A process or container that cannot be measured does not spoil the rest.
    pub fn read(&mut self, nvml: &Nvml, gpu: &str, size: Mib, containers: &[LimitedContainer]) -> Result<Usage> {
        // Only under a ceiling that has dropped can pending memory be in another's way. It is read before the list, to
        // which it moves once it is granted.
        let lowered = containers.iter().filter(|container| container.allotment().has_been_lowered());
        let pending: HashMap<ContainerId, Mib> = lowered.map(|it| (it.id(), it.pending(nvml, gpu))).collect();

        let attribution = self.attribute(nvml.processes(gpu)?, size, containers);
        let all_listed = Mib::ceil(attribution.all_bytes);
        let on_the_gpu = nvml.memory(gpu)?.map(|memory| memory.used);
        let unlisted = on_the_gpu.unwrap_or(size) - all_listed;

        let mut usage = Usage { new_unattributed_pids: attribution.new_unattributed_pids, ..Usage::default() };
        usage.reading.total = all_listed;
        usage.reading.foreign = Mib::ceil(attribution.foreign_bytes);
        for container in containers {
            let id = container.id();
            let processes = attribution.by_container.get(&id).copied().unwrap_or_default();
            if processes.has_unknown_use && container.can_bypass_its_limit() {
                usage.failures.insert(id, anyhow!("NVML gives no figure for a process"));
            }
            let unlisted = unlisted + pending.get(&id).copied().unwrap_or_default();
            let listed = Listed { used: Mib::ceil(processes.bytes), processes: processes.count, unlisted };
            match container.measure(nvml, gpu, listed) {
                Ok(measured) => usage.add(id, listed, measured),
                Err(error) => drop(usage.failures.insert(id, error)),
            }
        }
        let explained: Mib = usage.reading.by_container.values().copied().sum();
        usage.unexplained = on_the_gpu.map(|used| used - explained);
        Ok(usage)
    }

    fn attribute(&mut self, processes: Vec<(u32, u64)>, size: Mib, containers: &[LimitedContainer]) -> Attribution {
        let ids: HashMap<&Path, ContainerId> =
            containers.iter().map(|container| (&*container.cgroup.path, container.id())).collect();
        let mut remembered = std::mem::take(&mut self.cgroups);
        let mut attribution = Attribution::default();
        for (pid, bytes) in processes {
            // NVML gives u64::MAX where it cannot tell. A little excess is memory that the driver counts as its own too.
            let is_known = Mib::ceil(bytes) <= size + Mib::gib(1);
            let bytes = if is_known { bytes } else { 0 };
            attribution.all_bytes = attribution.all_bytes.saturating_add(bytes);
            let known = remembered.remove(&pid);
            let is_new = known.is_none();
            // A process that has ended has no cgroup.
            let Some(cgroup) = known.or_else(|| cgroup::path_of(pid).ok()) else { continue };
            if let Some(&id) = cgroup.ancestors().find_map(|ancestor| ids.get(ancestor)) {
                let processes = attribution.by_container.entry(id).or_default();
                processes.count += 1;
                processes.bytes = processes.bytes.saturating_add(bytes);
                processes.has_unknown_use |= !is_known;
            } else {
                attribution.foreign_bytes = attribution.foreign_bytes.saturating_add(bytes);
                if is_new {
                    attribution.new_unattributed_pids.push(pid);
                }
            }
            self.cgroups.insert(pid, cgroup);
        }
        attribution
    }
}

impl Usage {
    fn add(&mut self, id: ContainerId, listed: Listed, measured: Use) {
        self.reading.total = self.reading.total + (measured.used - listed.used);
        self.reading.by_container.insert(id, measured.used);
        self.uncharged.insert(id, measured.uncharged);
        self.processes.insert(id, listed.processes);
    }
}
