//! The NVIDIA driver's own limits on a cgroup, from r615.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::path::Path;

use anyhow::{Result, ensure};
use vramshare_api::{Bounds, Mib};
use vramshare_core::allotment::Limits;

use super::operations::{Ended, Listed, Operations, Probe, Target, Use, allowance};
use crate::cgroup::{self, Cgroup};
use crate::files;

/// NVML may list this much more for a process than the driver charges, as memory that the driver takes for itself.
const UNCHARGED_PER_PROCESS: Mib = Mib(256);

/// Sets a limit on the caller's own cgroup, which comes from the same runtime as the containers'.
///
/// The driver's version proves nothing: a module option can switch accounting off, and a runtime can leave out the
/// controller.
pub fn probe(Probe { nvml, gpu, usable, may_set_limits, .. }: Probe) -> Result<()> {
    ensure!(may_set_limits, "enforcement is off");
    let own = Cgroup::of_process(std::process::id())?.path;
    let (before, _) = nvml.limits(gpu, &own)?;
    // It is as high as can be, so that nothing else in this cgroup notices.
    let hard = before.hard.or(usable).unwrap_or(Mib::gib(1));
    let trial = nvml.set_limits_for_now(gpu, &own, Limits { soft: before.soft, hard: Some(hard) });
    let restored = nvml.set_limits_for_now(gpu, &own, before);
    trial.and(restored)?;
    // A limit lasts only in persistence mode, so the GPU must have one to switch on.
    nvml.is_persistent(gpu).map(drop)
}

pub struct CgroupLimit;

impl Operations for CgroupLimit {
    fn misses_earlier_memory(&self) -> bool {
        true
    }

    fn cannot_be_bypassed(&self) -> bool {
        true
    }

    fn set(&self, target: Target, limits: Limits, _: Bounds) -> Result<Option<Mib>> {
        let in_force = set_or_freeze(target, less_uncharged(limits, target.uncharged))?;
        Ok(in_force.map(|hard| hard + target.uncharged))
    }

    fn read_back(&self, target: Target, expected: Limits) -> Result<Limits> {
        let (found, _) = target.nvml.limits(target.gpu, &target.cgroup.path)?;
        Ok(if found == less_uncharged(expected, target.uncharged) { expected } else { found })
    }

    /// The driver charges as it grants, and takes no limit below its charge.
    fn pending(&self, _: Target) -> Mib {
        Mib(0)
    }

    fn measure(&self, target: Target, listed: Listed) -> Result<Use> {
        let charged = match target.nvml.limits(target.gpu, &target.cgroup.path) {
            Ok((_, charged)) => charged.min(listed.used + listed.unlisted),
            Err(error) if target.cgroup.is_alive() => return Err(error),
            Err(_) => listed.used,
        };
        let excess = listed.used - charged;
        let uncharged = if excess > allowance(UNCHARGED_PER_PROCESS, listed.processes) { excess } else { Mib(0) };
        Ok(Use { used: charged + uncharged, uncharged })
    }

    fn tolerance(&self, _: u64) -> Mib {
        Mib(0)
    }

    fn clean_up(&self, ended: Ended) -> Result<()> {
        ended.pci_address.map_or(Ok(()), |pci_address| reset_ancestors(&ended.cgroup.path, pci_address))
    }
}

fn less_uncharged(limits: Limits, uncharged: Mib) -> Limits {
    Limits { soft: limits.soft - uncharged, hard: limits.hard.map(|hard| hard - uncharged) }
}

/// The driver takes no limit below current use. Then this sets the limit to that use, which at least stops growth.
fn set_or_freeze(Target { nvml, gpu, cgroup, .. }: Target, limits: Limits) -> Result<Option<Mib>> {
    let Err(error) = nvml.set_limits(gpu, &cgroup.path, limits) else { return Ok(limits.hard) };
    let Ok((old, used)) = nvml.limits(gpu, &cgroup.path) else { return Err(error) };
    if limits.hard.is_none_or(|hard| used <= hard) {
        return Err(error);
    }
    match nvml.set_limits(gpu, &cgroup.path, Limits { hard: Some(used), ..limits }) {
        Ok(()) => Ok(Some(used)),
        Err(_) if old.hard.is_some_and(|hard| hard <= used) => Ok(old.hard),
        Err(error) => Err(error),
    }
}

/// Brings the soft limit of each ancestor of an ended cgroup back to the sum of its live children's.
///
/// With the kernel's dmem controller the driver adds a soft limit to every ancestor, and never takes it away.
fn reset_ancestors(ended: &Path, pci_address: &str) -> Result<()> {
    for ancestor in ended.ancestors().skip(1).take_while(|ancestor| ancestor.starts_with(cgroup::ROOT)) {
        let Some((region, amount)) = soft_limit(ancestor, pci_address) else { continue };
        let mut sum = 0;
        for child in files::names_in(ancestor)? {
            sum += soft_limit(&ancestor.join(child), pci_address).map_or(0, |(_, amount)| amount);
        }
        if sum < amount {
            // The kernel takes each write as a change to the region that it names.
            let mut file = OpenOptions::new().append(true).open(ancestor.join("dmem.min"))?;
            file.write_all(format!("{region} {sum}\n").as_bytes())?;
        }
    }
    Ok(())
}

/// The region and the amount, from a line such as `nvidia/00000000:1b:00.0/vidmem 42949672960`.
fn soft_limit(cgroup: &Path, pci_address: &str) -> Option<(String, u64)> {
    let text = fs::read_to_string(cgroup.join("dmem.min")).ok()?;
    let suffix = format!("{pci_address}/vidmem");
    let is_this_gpu = |region: &str| region.starts_with("nvidia/") && region.to_ascii_lowercase().ends_with(&suffix);
    let (region, amount) = text.lines().filter_map(|line| line.split_once(' ')).rfind(|line| is_this_gpu(line.0))?;
    Some((region.into(), amount.parse().ok()?))
}
