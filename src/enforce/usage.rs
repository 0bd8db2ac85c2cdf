//! What each holder really uses, by NVML's list of processes and by what its limit has charged.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use vramshare_api::Mib;

use crate::cgroup;
use crate::holder::{Holder, Use};
use crate::nvml::Nvml;

#[derive(Default)]
pub struct Usage {
    /// By all processes and holders. Managed memory is not in it.
    pub total: Mib,
    /// By processes that belong to no holder. It cannot be evicted, so it is not lent.
    pub foreign: Mib,
    /// By no holder, managed memory included. `None` where the GPU does not report its use.
    pub unexplained: Option<Mib>,
    /// In the order of the holders.
    pub by_holder: Vec<Mib>,
    /// The part of each holder's use that its cgroup limit does not know of.
    pub uncharged: Vec<Mib>,
    /// How many processes each holder has on the GPU.
    pub processes: Vec<u64>,
    /// Processes that belong to no holder and that the previous reading did not list.
    pub new_strangers: Vec<u32>,
}

/// Reads usage, remembering the cgroups of the processes in the last reading.
#[derive(Default)]
pub struct Meter {
    cgroups: HashMap<u32, PathBuf>,
}

impl Meter {
    /// Fails on a doubtful reading. `size` is the GPU's usable memory.
    pub fn read(&mut self, nvml: &Nvml, gpu: &str, size: Mib, holders: &[Holder]) -> Result<Usage> {
        let processes = nvml.processes(gpu)?;
        let listed = Mib::ceil(processes.iter().fold(0, |sum: u64, (_, bytes)| sum.saturating_add(*bytes)));
        // NVML gives u64::MAX where it cannot tell. A little excess is memory that the driver counts as its own too.
        ensure!(listed <= size + Mib::gib(1), "NVML reports more use than {gpu} has memory");

        let positions: HashMap<&Path, usize> = holders.iter().map(|holder| &*holder.cgroup.path).zip(0..).collect();
        let (mut bytes_by_holder, mut new_strangers) = (vec![0; holders.len()], Vec::new());
        let mut counts = vec![0; holders.len()];
        let mut foreign_bytes = 0;
        let mut known = std::mem::take(&mut self.cgroups);
        for (pid, bytes) in processes {
            let is_new = !known.contains_key(&pid);
            let Some(cgroup) = known.remove(&pid).or_else(|| cgroup::path_of(pid).ok()) else { continue };
            match cgroup.ancestors().find_map(|cgroup| positions.get(cgroup)) {
                Some(&position) => {
                    bytes_by_holder[position] += bytes;
                    counts[position] += 1;
                }
                None => {
                    foreign_bytes += bytes;
                    new_strangers.extend(is_new.then_some(pid));
                }
            }
            self.cgroups.insert(pid, cgroup);
        }

        let on_the_gpu = nvml.memory_used(gpu)?;
        let unlisted = on_the_gpu.unwrap_or(size) - listed;
        let mut usage = Usage { total: listed, foreign: Mib::ceil(foreign_bytes), new_strangers, ..Usage::default() };
        for ((holder, bytes), &count) in holders.iter().zip(bytes_by_holder).zip(&counts) {
            let Use { used, uncharged } = holder.measure(nvml, gpu, Mib::ceil(bytes), count, unlisted)?;
            usage.total = usage.total + (used - Mib::ceil(bytes));
            usage.by_holder.push(used);
            usage.uncharged.push(uncharged);
        }
        let explained: Mib = usage.by_holder.iter().copied().sum();
        Ok(Usage { processes: counts, unexplained: on_the_gpu.map(|used| used - explained), ..usage })
    }
}
