//! Cgroup limits, after `memacct.c` and, for the dmem back end, Linux's `kernel/cgroup/dmem.c`.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use sim_driver::{Accounting, Code, Limits, Machine};

pub const CGROUP_ROOT: &str = "/sys/fs/cgroup";

/// What a limit is kept under: a cgroup's kernel address with misc, and the cgroup itself with dmem.
pub type Key = u64;

#[derive(Default)]
pub struct Memacct {
    /// Soft and hard, by GPU. Entries go only with their GPU: `memacctRemoveGpu`.
    limits: HashMap<String, HashMap<Key, (u64, u64)>>,
    /// The cgroup that last had each address, by path and inode.
    addresses: Vec<(PathBuf, u64)>,
}

/// A cgroup and its ancestors, without the root.
pub fn lineage(cgroup: &Path) -> impl Iterator<Item = &Path> {
    cgroup.ancestors().take_while(|cgroup| cgroup.starts_with(CGROUP_ROOT) && *cgroup != Path::new(CGROUP_ROOT))
}

pub fn has_controller(machine: &Machine, cgroup: &Path) -> bool {
    machine.controller_ends_at.as_ref().is_none_or(|last| cgroup == last || !cgroup.starts_with(last))
}

/// The cgroup that pays for a process: the nearest one with the controller, as `task_cgroup` in `os_cgroup_for_pid`
/// finds it.
pub fn cgroup_of(machine: &Machine, pid: u32) -> Option<PathBuf> {
    let text = fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?;
    let own = Path::new(CGROUP_ROOT).join(text.lines().find_map(|line| line.strip_prefix("0::/"))?);
    lineage(&own).find(|cgroup| has_controller(machine, cgroup)).map(Path::to_owned)
}

fn inode_of(cgroup: &Path) -> Option<u64> {
    Some(cgroup.metadata().ok()?.ino())
}

impl Memacct {
    pub fn remove_gpu(&mut self, gpu: &str) {
        self.limits.remove(gpu);
    }

    /// The entries that an allocation in `cgroup` is charged to, with their soft and hard limits.
    pub fn entries(&mut self, machine: &Machine, gpu: &str, cgroup: &Path) -> Vec<(Key, u64, u64)> {
        let keys: Vec<Key> = lineage(cgroup).filter_map(|cgroup| self.key(machine, cgroup)).collect();
        let limits = self.limits.entry(gpu.into()).or_default();
        let entry = |key: &Key| limits.get(key).map(|&(soft, hard)| (*key, soft, hard));
        match machine.accounting {
            Accounting::Off => Vec::new(),
            // Only the nearest entry counts, and without one nothing is charged: `memacctLimitsForGroupLocked`.
            Accounting::Misc => keys.iter().find_map(entry).into_iter().collect(),
            // Every level is charged, whether it has a limit or not: `dmem_cgroup_try_charge`.
            Accounting::Dmem => keys.iter().map(|key| entry(key).unwrap_or((*key, 0, u64::MAX))).collect(),
        }
    }

    /// `used` gives what is charged to an entry.
    pub fn get(
        &mut self,
        machine: &Machine,
        gpu: &str,
        cgroup: &Path,
        used: impl Fn(Key) -> u64,
    ) -> Result<Limits, Code> {
        check_reachable(machine, cgroup)?;
        // Where there is no entry the answer is not "not found", as `nvml.h` has it: `memacctGetLimits`.
        let &(key, soft, hard) = self.entries(machine, gpu, cgroup).first().ok_or(Code::NotSupported)?;
        Ok(Limits { soft, hard, used: used(key) })
    }

    /// Returns the soft limit of before.
    pub fn set(
        &mut self,
        machine: &Machine,
        gpu: &str,
        cgroup: &Path,
        (soft, hard): (u64, u64),
        used: impl Fn(Key) -> u64,
    ) -> Result<u64, Code> {
        check_reachable(machine, cgroup)?;
        // The root takes no limits: `memacctSetLimits`.
        if machine.accounting == Accounting::Off || cgroup == Path::new(CGROUP_ROOT) {
            return Err(Code::NotSupported);
        }
        let key = self.key(machine, cgroup).ok_or(Code::OperatingSystem)?;
        let limits = self.limits.entry(gpu.into()).or_default();
        let (old_soft, old_hard) = limits.get(&key).copied().unwrap_or((0, u64::MAX));
        let hard = match machine.accounting {
            _ if hard >= used(key) => hard,
            // `set_resource_max` drops the error.
            Accounting::Dmem => old_hard,
            // `NV_ERR_INVALID_LIMIT` in `memacctSetLimits`. Which code NVML makes of it is assumed.
            _ => return Err(Code::Unknown),
        };
        limits.insert(key, (soft, hard));
        Ok(old_soft)
    }

    /// The driver keeps no reference to a cgroup (`cliresCtrlCmdOsUnixMemacctSetLimits`), so Linux may give its address
    /// to a later one. How soon is assumed: here it always does.
    fn key(&mut self, machine: &Machine, cgroup: &Path) -> Option<Key> {
        let inode = inode_of(cgroup)?;
        if machine.accounting != Accounting::Misc {
            return Some(inode);
        }
        if let Some(address) = self.addresses.iter().position(|(_, known)| *known == inode) {
            return Some(address as Key);
        }
        let is_free = |(path, earlier): &(PathBuf, u64)| *earlier < inode && inode_of(path) != Some(*earlier);
        let address = self.addresses.iter().rposition(is_free).unwrap_or(self.addresses.len());
        self.addresses.resize(self.addresses.len().max(address + 1), Default::default());
        self.addresses[address] = (cgroup.into(), inode);
        Some(address as Key)
    }
}

/// With dmem NVML can only use the cgroup's own files, since the driver's calls refuse that back end. The code that it
/// gives without them is assumed. With misc, any cgroup takes a limit, whether or not it is ever charged.
fn check_reachable(machine: &Machine, cgroup: &Path) -> Result<(), Code> {
    let lacks_files = machine.accounting == Accounting::Dmem && !has_controller(machine, cgroup);
    if lacks_files || !cgroup.is_dir() { Err(Code::OperatingSystem) } else { Ok(()) }
}
