//! What each holder really uses, by NVML's list of processes.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use vramshare_api::Mib;

use crate::cgroup;
use crate::holder::Holder;
use crate::nvml::Nvml;

pub struct Usage {
    /// By all processes.
    pub total: Mib,
    /// In the order of the holders.
    pub by_holder: Vec<Mib>,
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
        let total = Mib::ceil(processes.iter().fold(0, |sum: u64, (_, bytes)| sum.saturating_add(*bytes)));
        // NVML gives u64::MAX where it cannot tell. A little excess is memory that the driver counts as its own too.
        ensure!(total <= size + Mib::gib(1), "NVML reports more use than {gpu} has memory");

        let positions: HashMap<&Path, usize> = holders.iter().map(|holder| &*holder.cgroup.path).zip(0..).collect();
        let (mut bytes_by_holder, mut new_strangers) = (vec![0; holders.len()], Vec::new());
        let mut counts = vec![0; holders.len()];
        let mut known = std::mem::take(&mut self.cgroups);
        for (pid, bytes) in processes {
            let is_new = !known.contains_key(&pid);
            let Some(cgroup) = known.remove(&pid).or_else(|| cgroup::path_of(pid).ok()) else { continue };
            match cgroup.ancestors().find_map(|cgroup| positions.get(cgroup)) {
                Some(&position) => {
                    bytes_by_holder[position] += bytes;
                    counts[position] += 1;
                }
                None if is_new => new_strangers.push(pid),
                None => {}
            }
            self.cgroups.insert(pid, cgroup);
        }
        let listed = holders.iter().zip(bytes_by_holder).zip(&counts);
        let charged = listed.map(|((holder, bytes), &count)| holder.charged(nvml, gpu, Mib::ceil(bytes), count));
        Ok(Usage { total, by_holder: charged.collect::<Result<_>>()?, processes: counts, new_strangers })
    }
}
