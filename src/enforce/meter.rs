//! What each container really uses, by NVML's list of processes and by what its mechanism has charged.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use vramshare_api::Mib;
use vramshare_core::allotment::{ContainerId, Reading};

use crate::cgroup;
use crate::container::LimitedContainer;
use crate::mechanism::operations::Listed;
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
    foreign_bytes: u64,
    new_unattributed_pids: Vec<u32>,
}

#[derive(Clone, Copy, Default)]
struct Processes {
    count: u64,
    bytes: u64,
}

impl Meter {
    /// Fails on an implausible reading. `size` is the GPU's usable memory.
    pub fn read(&mut self, nvml: &Nvml, gpu: &str, size: Mib, containers: &[LimitedContainer]) -> Result<Usage> {
        let processes = nvml.processes(gpu)?;
        let all_listed = Mib::ceil(processes.iter().fold(0, |sum: u64, (_, bytes)| sum.saturating_add(*bytes)));
        // NVML gives u64::MAX where it cannot tell. A little excess is memory that the driver counts as its own too.
        ensure!(all_listed <= size + Mib::gib(1), "NVML reports more use than {gpu} has memory");
        let attribution = self.attribute(processes, containers);
        let on_the_gpu = nvml.memory(gpu)?.map(|memory| memory.used);
        let unlisted = on_the_gpu.unwrap_or(size) - all_listed;

        let mut usage = Usage { new_unattributed_pids: attribution.new_unattributed_pids, ..Usage::default() };
        usage.reading.total = all_listed;
        usage.reading.foreign = Mib::ceil(attribution.foreign_bytes);
        for container in containers {
            let id = container.id();
            let processes = attribution.by_container.get(&id).copied().unwrap_or_default();
            let listed = Listed { used: Mib::ceil(processes.bytes), processes: processes.count, unlisted };
            let measured = container.measure(nvml, gpu, listed)?;
            usage.reading.total = usage.reading.total + (measured.used - listed.used);
            usage.reading.by_container.insert(id, measured.used);
            usage.uncharged.insert(id, measured.uncharged);
            usage.processes.insert(id, processes.count);
        }
        let explained: Mib = usage.reading.by_container.values().copied().sum();
        usage.unexplained = on_the_gpu.map(|used| used - explained);
        Ok(usage)
    }

    fn attribute(&mut self, processes: Vec<(u32, u64)>, containers: &[LimitedContainer]) -> Attribution {
        let ids: HashMap<&Path, ContainerId> =
            containers.iter().map(|container| (&*container.cgroup.path, container.id())).collect();
        let mut remembered = std::mem::take(&mut self.cgroups);
        let mut attribution = Attribution::default();
        for (pid, bytes) in processes {
            let known = remembered.remove(&pid);
            let is_new = known.is_none();
            // A process that has ended has no cgroup.
            let Some(cgroup) = known.or_else(|| cgroup::path_of(pid).ok()) else { continue };
            if let Some(&id) = cgroup.ancestors().find_map(|ancestor| ids.get(ancestor)) {
                let processes = attribution.by_container.entry(id).or_default();
                processes.count += 1;
                processes.bytes += bytes;
            } else {
                attribution.foreign_bytes += bytes;
                if is_new {
                    attribution.new_unattributed_pids.push(pid);
                }
            }
            self.cgroups.insert(pid, cgroup);
        }
        attribution
    }
}
