//! The driver's state: its GPUs, who has them open, and what memory is in use.

use std::collections::{HashMap, VecDeque};
use std::path::Path;
use std::sync::{Arc, Weak};

use anyhow::Result;
use serde_json::{Value, json};
use sim_driver::abi::*;
use sim_driver::{Accounting, Call, Code, Gpu, Limits, Machine, Memory};

use crate::caller::Caller;
use crate::dmem;
use crate::files::{Device, FileId, Files};
use crate::memacct::{self, Key, Memacct};
use crate::rm::Objects;
use crate::root::Root;

pub struct Kernel {
    pub machine: Machine,
    pub root: Root,
    pub files: Files,
    pub objects: Objects,
    memacct: Memacct,
    allocations: Vec<Weak<Allocation>>,
    connections: HashMap<usize, Connection>,
    last_connection: usize,
}

/// It lasts as long as any handle or export refers to it, and so does its charge: `vidmemCopyConstruct`.
pub struct Allocation {
    pub gpu: String,
    pub bytes: u64,
    /// Managed memory can be evicted, and is charged to no cgroup.
    is_managed: bool,
    charged_to: Vec<Key>,
}

#[derive(Default)]
struct Connection {
    pid: u32,
    is_root: bool,
    has_opened: bool,
    watched: Vec<String>,
    xids: VecDeque<(String, u64)>,
}

impl Kernel {
    pub fn new(machine: Machine, root: Root) -> Result<Self> {
        root.lay_out(&machine)?;
        let files = Files::new(&root.kernel_files().join("device"))?;
        let (objects, memacct, allocations, connections) = Default::default();
        Ok(Self { machine, root, files, objects, memacct, allocations, connections, last_connection: 0 })
    }

    pub fn connect(&mut self, pid: u32, is_root: bool) -> usize {
        self.last_connection += 1;
        self.connections.insert(self.last_connection, Connection { pid, is_root, ..Connection::default() });
        self.last_connection
    }

    pub fn disconnect(&mut self, id: usize) {
        self.connections.remove(&id);
        self.notice_closed_files();
    }

    pub fn has_xid(&self, id: usize) -> bool {
        !self.connections[&id].xids.is_empty()
    }

    /// Nothing tells us of a close, so this comes before every answer that one could change.
    pub fn notice_closed_files(&mut self) {
        if self.files.forget_closed() {
            self.objects.free_clients_unless(|file| self.files.open.contains_key(&file));
        }
        self.allocations.retain(|allocation| allocation.strong_count() > 0);
        // Outside persistence mode the last close shuts a GPU down (`nv_stop_device`), and its limits go with it
        // (`memmgrStateDestroy`).
        for gpu in &self.machine.gpus {
            if !gpu.persistent && !self.is_open(&gpu.uuid) {
                self.memacct.remove_gpu(&gpu.uuid);
            }
        }
    }

    pub fn answer(&mut self, id: usize, call: Call) -> Result<Value, Code> {
        self.notice_closed_files();
        let connection = self.connections.get_mut(&id).unwrap();
        let (pid, is_root) = (connection.pid, connection.is_root);
        match call {
            Call::Open if !self.machine.loaded => return Err(Code::DriverNotLoaded),
            Call::Open => {
                connection.has_opened = true;
                return Ok(json!(self.machine));
            }
            Call::NextXid { .. } => return Ok(json!(connection.xids.pop_front().ok_or(Code::Timeout)?)),
            Call::WatchXids { gpu } => connection.watched.push(gpu),
            Call::Inspect => return Ok(json!(self.machine)),
            Call::Describe { gpu } => return Ok(json!(self.gpu(&gpu)?)),
            Call::Memory { gpu } => return Ok(json!(self.memory_as_nvml_shows_it(pid, &gpu)?)),
            Call::GetLimits { gpu, cgroup } => return Ok(json!(self.limits(&gpu, &cgroup)?)),
            Call::Processes { gpu } => {
                self.gpu(&gpu)?;
                // The real NVML adds up the same two figures.
                let listed = self.objects.processes_with(CLASS_COMPUTE, &gpu).into_iter().map(|pid| {
                    let usage = self.objects.usage(pid, &gpu);
                    let bytes = usage.private + usage.shared_as_owner + self.machine.uncharged_per_process;
                    (pid, if self.machine.unmeasured.contains(&pid) { u64::MAX } else { bytes })
                });
                return Ok(json!(listed.collect::<Vec<_>>()));
            }
            Call::SetLimits { .. } | Call::SetPersistence { .. } if !is_root => return Err(Code::NoPermission),
            Call::SetLimits { gpu, cgroup, soft, hard } => self.set_limits(&gpu, &cgroup, soft, hard)?,
            Call::SetPersistence { gpu, persistent } => self.set_persistence(&gpu, persistent),
            Call::Configure { machine } => self.configure(machine)?,
            // Assumed from nvidia-smi's manual: any client of the GPU keeps it from being reset.
            Call::Reset { gpu } if self.is_open(&gpu) => return Err(Code::InUse),
            Call::Reset { gpu } => self.memacct.remove_gpu(&gpu),
            Call::RaiseXid { gpu, xid } => {
                for connection in self.connections.values_mut().filter(|it| it.watched.contains(&gpu)) {
                    connection.xids.push_back((gpu.clone(), xid));
                }
            }
            Call::Attach { .. } => {}
        }
        Ok(Value::Null)
    }

    pub fn gpu(&self, uuid: &str) -> Result<&Gpu, Code> {
        self.machine.gpus.iter().find(|gpu| gpu.uuid == uuid && !gpu.lost).ok_or(Code::GpuIsLost)
    }

    pub fn set_persistence(&mut self, uuid: &str, persistent: bool) {
        self.machine.gpus.iter_mut().filter(|gpu| gpu.uuid == uuid).for_each(|gpu| gpu.persistent = persistent);
    }

    /// The GPU's own figures. The kernel adjusts them for no cgroup (`_kmemsysGetFbInfos`), and counts managed pages
    /// as used (`pmaStatsUpdateState`).
    pub fn memory(&mut self, uuid: &str) -> Result<Memory, Code> {
        self.notice_closed_files();
        let &Gpu { total, reserved, .. } = self.gpu(uuid)?;
        Ok(Memory { total, reserved, free: (total - reserved).saturating_sub(self.sum(uuid, |_| true)) })
    }

    /// `vidmemConstruct` charges the cgroup first. It may evict managed pages, so only pinned ones stand in its way.
    pub fn allocate(&mut self, pid: u32, uuid: &str, bytes: u64) -> Result<Arc<Allocation>, Status> {
        self.notice_closed_files();
        let cgroup = memacct::cgroup_of(&self.machine, pid);
        let entries = cgroup.map(|cgroup| self.memacct.entries(&self.machine, uuid, &cgroup)).unwrap_or_default();
        if entries.iter().any(|&(key, _, hard)| bytes > hard.saturating_sub(charged(&self.allocations, uuid, key))) {
            return Err(HARD_LIMIT_EXCEEDED);
        }
        let gpu = self.gpu(uuid).map_err(|_| GENERIC_ERROR)?;
        if bytes > gpu.total - gpu.reserved - self.sum(uuid, |allocation| !allocation.is_managed) {
            return Err(NO_MEMORY);
        }
        let charged_to = entries.iter().map(|(key, ..)| *key).collect();
        Ok(self.keep(Allocation { gpu: uuid.into(), bytes, is_managed: false, charged_to }))
    }

    /// Managed memory comes straight from the page allocator (`nvUvmInterfacePmaAllocPages`), so it is in no process
    /// list. Here it gets to the GPU by migration only, and its evicted pages come back as soon as there is room.
    pub fn uvm_request(&mut self, caller: Caller, file: FileId, number: u32, argument: u64) -> Result<(), Status> {
        match number {
            UVM_MIGRATE => {
                let range = caller.edit(argument, size_of::<Migrate>(), |it| it.edit(|it: &mut Migrate| Ok(*it)))?;
                let gpu = self.machine.gpus.iter().find(|gpu| binary_uuid(&gpu.uuid) == range.gpu);
                let gpu = gpu.ok_or(INVALID_ARGUMENT)?.uuid.clone();
                let pages = self.keep(Allocation { gpu, bytes: range.length, is_managed: true, charged_to: vec![] });
                self.files.open.get_mut(&file).ok_or(INVALID_ARGUMENT)?.managed.insert(range.base, pages);
            }
            UVM_FREE => {
                let base = caller.edit(argument, 8, |params| Ok(params.u64(0)))?;
                self.files.open.get_mut(&file).ok_or(INVALID_ARGUMENT)?.managed.remove(&base);
            }
            // The real libraries are content when the others change nothing.
            _ => {}
        }
        Ok(())
    }

    /// The limits that apply to a process.
    pub fn limits_of_process(&mut self, pid: u32, uuid: &str) -> Option<Limits> {
        self.limits(uuid, &memacct::cgroup_of(&self.machine, pid)?).ok()
    }

    /// That NVML shows the caller's limit is from `nvml.h`. How it does so is assumed.
    fn memory_as_nvml_shows_it(&mut self, pid: u32, uuid: &str) -> Result<Memory, Code> {
        if !self.gpu(uuid)?.reports_memory {
            return Err(Code::NotSupported);
        }
        let memory = self.memory(uuid)?;
        Ok(match self.limits_of_process(pid, uuid).filter(|limits| limits.hard != u64::MAX) {
            Some(Limits { hard, used, .. }) => Memory { total: hard, reserved: 0, free: memory.free.min(hard - used) },
            None => memory,
        })
    }

    fn is_open(&self, uuid: &str) -> bool {
        self.connections.values().any(|connection| connection.has_opened)
            || self.files.open.values().any(|file| matches!(&file.device, Device::Gpu(open) if open == uuid))
            || self.sum(uuid, |_| true) > 0
    }

    fn configure(&mut self, machine: Machine) -> Result<(), Code> {
        if !machine.loaded {
            if self.connections.values().any(|connection| connection.has_opened) || !self.files.open.is_empty() {
                return Err(Code::InUse);
            }
            self.memacct = Memacct::default();
        }
        self.root.lay_out(&machine).map_err(|_| Code::OperatingSystem)?;
        self.machine = machine;
        Ok(())
    }

    fn keep(&mut self, allocation: Allocation) -> Arc<Allocation> {
        let allocation = Arc::new(allocation);
        self.allocations.push(Arc::downgrade(&allocation));
        allocation
    }

    fn sum(&self, uuid: &str, counts: impl Fn(&Allocation) -> bool) -> u64 {
        sum(&self.allocations, uuid, counts)
    }

    /// `vidmemConstruct` charges nothing in MIG mode.
    fn limitable(&self, uuid: &str) -> Result<Gpu, Code> {
        Some(self.gpu(uuid)?.clone()).filter(|gpu| gpu.mig.is_none()).ok_or(Code::NotSupported)
    }

    fn limits(&mut self, uuid: &str, cgroup: &Path) -> Result<Limits, Code> {
        self.limitable(uuid)?;
        self.memacct.get(&self.machine, uuid, cgroup, |key| charged(&self.allocations, uuid, key))
    }

    fn set_limits(&mut self, uuid: &str, cgroup: &Path, soft: u64, hard: u64) -> Result<(), Code> {
        let gpu = self.limitable(uuid)?;
        // These checks are NVML's, from `nvml.h`. The kernel makes none.
        if soft > hard || soft > gpu.total || (hard > gpu.total && hard != u64::MAX) {
            return Err(Code::InvalidArgument);
        }
        let used = |key| charged(&self.allocations, uuid, key);
        let old_soft = self.memacct.set(&self.machine, uuid, cgroup, (soft, hard), used)?;
        if self.machine.accounting == Accounting::Dmem {
            dmem::add_to_soft_limits(&self.root, cgroup, &gpu, i128::from(soft) - i128::from(old_soft));
        }
        Ok(())
    }
}

fn sum(allocations: &[Weak<Allocation>], uuid: &str, counts: impl Fn(&Allocation) -> bool) -> u64 {
    let live = allocations.iter().filter_map(Weak::upgrade);
    live.filter(|allocation| allocation.gpu == uuid && counts(allocation)).map(|allocation| allocation.bytes).sum()
}

fn charged(allocations: &[Weak<Allocation>], uuid: &str, key: Key) -> u64 {
    sum(allocations, uuid, |allocation| allocation.charged_to.contains(&key))
}
