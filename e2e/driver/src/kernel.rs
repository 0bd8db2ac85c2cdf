//! The driver's state: who holds how much memory, and which cgroups have limits.

use std::collections::{HashMap, VecDeque};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use sim_driver::{Call, Cgroup, Code, Gpu, Limits, Machine, Memory};

use crate::dmem;
use crate::root::Root;

const CGROUP_ROOT: &str = "/sys/fs/cgroup";

pub struct Kernel {
    pub machine: Machine,
    root: Root,
    clients: HashMap<usize, Client>,
    /// By GPU and cgroup inode.
    limits: HashMap<(String, u64), Limit>,
}

#[derive(Default)]
struct Client {
    pid: u32,
    is_root: bool,
    has_opened: bool,
    /// Inodes of the client's cgroup and its ancestors, innermost first.
    cgroups: Vec<u64>,
    memory: HashMap<String, u64>,
    watched: Vec<String>,
    xids: VecDeque<(String, u64)>,
}

struct Limit {
    cgroup: PathBuf,
    soft: u64,
    hard: u64,
}

impl Kernel {
    pub fn new(machine: Machine, root: Root) -> Self {
        Self { machine, root, clients: HashMap::new(), limits: HashMap::new() }
    }

    pub fn connect(&mut self, id: usize, pid: u32, is_root: bool) {
        self.clients.insert(id, Client { pid, is_root, ..Client::default() });
        if let Some(tree) = &self.machine.dmem_tree {
            self.limits.retain(|_, limit| {
                let exists = Path::new(CGROUP_ROOT).join(&limit.cgroup).exists();
                if !exists {
                    dmem::remove(tree, &limit.cgroup);
                }
                exists
            });
        }
    }

    pub fn disconnect(&mut self, id: usize) {
        self.clients.remove(&id);
    }

    pub fn has_xid(&self, id: usize) -> bool {
        !self.clients[&id].xids.is_empty()
    }

    pub fn answer(&mut self, id: usize, call: Call) -> Result<Value, Code> {
        match call {
            Call::Open if !self.machine.loaded => return Err(Code::DriverNotLoaded),
            Call::Open => {
                self.client(id).has_opened = true;
                return Ok(json!(self.machine));
            }
            Call::Inspect => return Ok(json!(self.machine)),
            Call::Describe { gpu } => return Ok(json!(self.gpu(&gpu)?)),
            Call::Memory { gpu } if !self.gpu(&gpu)?.reports_memory => return Err(Code::NotSupported),
            Call::Memory { gpu } => return Ok(json!(self.memory(id, &gpu)?)),
            Call::GetLimits { gpu, cgroup } => return Ok(json!(self.get_limits(gpu, &cgroup)?)),
            Call::Processes { gpu } => {
                self.gpu(&gpu)?;
                let users = self.clients.values().filter_map(|client| {
                    Some((client.pid, client.memory.get(&gpu)? + self.machine.uncharged_per_process))
                });
                return Ok(json!(users.collect::<Vec<_>>()));
            }
            Call::NextXid { .. } => return Ok(json!(self.client(id).xids.pop_front().ok_or(Code::Timeout)?)),
            Call::SetLimits { .. } if !self.client(id).is_root => return Err(Code::NoPermission),
            Call::SetLimits { gpu, cgroup, soft, hard } => self.set_limits(gpu, &cgroup, soft, hard)?,
            Call::WatchXids { gpu } => self.client(id).watched.push(gpu),
            Call::Alloc { gpu, bytes } if bytes > self.memory(id, &gpu)?.free => return Err(Code::Memory),
            Call::Alloc { gpu, bytes } => *self.client(id).memory.entry(gpu).or_default() += bytes,
            Call::Free { gpu, bytes } => {
                let held = self.client(id).memory.get_mut(&gpu).ok_or(Code::InvalidArgument)?;
                *held = held.checked_sub(bytes).ok_or(Code::InvalidArgument)?;
            }
            Call::Configure { machine } => self.configure(machine)?,
            Call::RaiseXid { gpu, xid } => {
                for client in self.clients.values_mut().filter(|client| client.watched.contains(&gpu)) {
                    client.xids.push_back((gpu.clone(), xid));
                }
            }
        }
        Ok(Value::Null)
    }

    fn client(&mut self, id: usize) -> &mut Client {
        self.clients.get_mut(&id).unwrap()
    }

    fn gpu(&self, uuid: &str) -> Result<&Gpu, Code> {
        let gpu = self.machine.gpus.iter().find(|gpu| gpu.uuid == uuid).ok_or(Code::GpuIsLost)?;
        if gpu.lost { Err(Code::GpuIsLost) } else { Ok(gpu) }
    }

    fn configure(&mut self, machine: Machine) -> Result<(), Code> {
        if !machine.loaded {
            if self.clients.values().any(|client| client.has_opened) {
                return Err(Code::InUse);
            }
            self.limits.clear();
        }
        self.root.lay_out(&machine).map_err(|_| Code::OperatingSystem)?;
        self.machine = machine;
        Ok(())
    }

    fn used(&self, gpu: &str, cgroup: Option<u64>) -> u64 {
        let within = |client: &&Client| cgroup.is_none_or(|inode| client.cgroups.contains(&inode));
        self.clients.values().filter(within).filter_map(|client| client.memory.get(gpu)).sum()
    }

    fn memory(&mut self, id: usize, uuid: &str) -> Result<Memory, Code> {
        let client = self.client(id);
        client.cgroups = cgroups_of(client.pid).ok_or(Code::OperatingSystem)?;
        let gpu = self.gpu(uuid)?;
        let free = gpu.total - gpu.reserved - self.used(uuid, None);
        let mut memory = Memory { total: gpu.total, reserved: gpu.reserved, free };
        for (depth, &inode) in self.clients[&id].cgroups.iter().enumerate() {
            let Some(limit) = self.limits.get(&(uuid.into(), inode)) else { continue };
            memory.free = memory.free.min(limit.hard.saturating_sub(self.used(uuid, Some(inode))));
            if depth == 0 && limit.hard != u64::MAX {
                (memory.total, memory.reserved) = (limit.hard, 0);
            }
            // Without dmem, a parent's limit applies only to children that have none.
            if self.machine.dmem_tree.is_none() {
                break;
            }
        }
        Ok(memory)
    }

    fn limitable(&self, uuid: &str) -> Result<&Gpu, Code> {
        Some(self.gpu(uuid)?).filter(|gpu| gpu.mig.is_none()).ok_or(Code::NotSupported)
    }

    fn set_limits(&mut self, uuid: String, cgroup: &Cgroup, soft: u64, hard: u64) -> Result<(), Code> {
        let &Gpu { total, pci_bus, .. } = self.limitable(&uuid)?;
        if soft > hard || soft > total || (hard > total && hard != u64::MAX) {
            return Err(Code::InvalidArgument);
        }
        if self.machine.refuses_limit_below_use && hard < self.used(&uuid, Some(cgroup.inode)) {
            return Err(Code::InUse);
        }
        if !self.machine.accounting {
            return Ok(());
        }
        let key = (uuid, cgroup.inode);
        let cgroup = cgroup.path.strip_prefix(CGROUP_ROOT).map_err(|_| Code::OperatingSystem)?;
        let old_soft = self.limits.remove(&key).map_or(0, |limit| limit.soft);
        if let Some(tree) = &self.machine.dmem_tree {
            dmem::add(tree, cgroup, pci_bus, i128::from(soft) - i128::from(old_soft));
        }
        if (soft, hard) != (0, u64::MAX) {
            self.limits.insert(key, Limit { cgroup: cgroup.into(), soft, hard });
        }
        Ok(())
    }

    fn get_limits(&self, uuid: String, cgroup: &Cgroup) -> Result<Limits, Code> {
        self.limitable(&uuid)?;
        let used = self.used(&uuid, Some(cgroup.inode));
        let limit = self.limits.get(&(uuid, cgroup.inode)).ok_or(Code::NotFound)?;
        Ok(Limits { soft: limit.soft, hard: limit.hard, used })
    }
}

fn cgroups_of(pid: u32) -> Option<Vec<u64>> {
    let text = fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?;
    let path = Path::new(text.lines().find_map(|line| line.strip_prefix("0::/"))?);
    Some(path.ancestors().filter_map(|path| Some(Path::new(CGROUP_ROOT).join(path).metadata().ok()?.ino())).collect())
}
