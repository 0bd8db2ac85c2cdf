//! The control commands that concern memory, processes and exports. Those that describe a GPU are in `hardware`.

use sim_driver::abi::*;
use sim_driver::{Accounting, Memory};

use crate::caller::{Buffer, Caller};
use crate::files::{Device, OpenFile};
use crate::hardware;
use crate::kernel::Kernel;
use crate::rm::{CLASS_SYSTEM_MEMORY, Object};

const CLIENT_GET_ADDR_SPACE_TYPE: u32 = 0xd01;
const GET_EXPORT_OBJECT_INFO: u32 = 0x3d08;
const GET_SURFACE_INFO: u32 = 0x41_0110;
const MODIFY_SW_STATE_PERSISTENCE: u32 = 0x80_0287;
const GPU_GET_PIDS: u32 = 0x2080_018d;
const GPU_GET_PID_INFO: u32 = 0x2080_018e;

impl Kernel {
    pub fn control(&mut self, caller: Caller, request: &Control, params: &mut Buffer) -> Result<(), Status> {
        let client = request.client;
        let object = self.objects.get(client, request.object)?.clone();
        let gpu = object.gpu.as_deref().ok_or(INVALID_OBJECT_HANDLE);
        match request.command {
            FbInfo::CODE => {
                let memory = self.memory(gpu?).map_err(|_| GENERIC_ERROR)?;
                hardware::answer_list(caller, params, |index| memory_figure(index, memory))?;
            }
            FbInfoV2::CODE => {
                let memory = self.memory(gpu?).map_err(|_| GENERIC_ERROR)?;
                hardware::answer_inline_list(params, |index| memory_figure(index, memory))?;
            }
            GetLimits::CODE => params.edit(|params| self.get_limits(object.pid, params))?,
            GPU_GET_PIDS => {
                self.notice_closed_files();
                let pids = self.objects.processes_with(params.u32(4), gpu?);
                let pids: Vec<u32> = pids.into_iter().filter_map(|pid| as_seen_by(caller, pid)).collect();
                params.set(8, &[pids.len() as u32]);
                params.set(12, &pids);
            }
            GPU_GET_PID_INFO => self.describe_processes(caller, gpu?, params),
            // Zero switches it on.
            MODIFY_SW_STATE_PERSISTENCE => self.set_persistence(gpu?, params.u32(0) == 0),
            CLIENT_GET_ADDR_SPACE_TYPE => params.set(8, &[address_space(self.objects.get(client, params.u32(0))?)]),
            GET_SURFACE_INFO => hardware::answer_list(caller, params, |index| surface_figure(index, &object))?,

            ExportOne::CODE => params.edit(|params: &mut ExportOne| {
                let exported = self.objects.get(client, params.object)?.clone();
                let file = self.control_file(caller, params.fd)?;
                // `_initializeExportObjectFd` takes a file only once.
                if !file.exports.is_empty() {
                    return Err(STATE_IN_USE);
                }
                file.exports = vec![Some(exported)];
                Ok(())
            })?,
            ExportMany::CODE => params.edit(|params| self.export_many(caller, client, params))?,
            ImportOne::CODE => params.edit(|params: &mut ImportOne| {
                let source = self.control_file(caller, params.fd)?.exports.first().cloned().flatten();
                self.objects.duplicate(client, params.parent, &mut params.object, source.ok_or(INVALID_ARGUMENT)?)
            })?,
            ImportMany::CODE => params.edit(|params| self.import_many(caller, client, params))?,
            GET_EXPORT_OBJECT_INFO => self.describe_export(caller, params)?,
            command => hardware::describe(&self.machine, object.gpu.as_deref(), caller, command, params)?,
        }
        Ok(())
    }

    /// `cliresCtrlCmdOsUnixMemacctGetLimits`, for the caller's own cgroup.
    fn get_limits(&mut self, pid: u32, params: &mut GetLimits) -> Result<(), Status> {
        params.count = 0;
        for (instance, gpu) in self.machine.gpus.clone().iter().enumerate() {
            let limits = self.limits_of_process(pid, &gpu.uuid).filter(|_| self.machine.accounting == Accounting::Misc);
            if let Some(sim_driver::Limits { soft, hard, used }) = limits {
                params.limits[params.count as usize] = GpuLimits { id: hardware::gpu_id(instance), soft, hard, used };
                params.count += 1;
            }
        }
        if params.count == 0 { Err(NOT_SUPPORTED) } else { Ok(()) }
    }

    /// `NV2080_CTRL_GPU_GET_PID_INFO_PARAMS`: a count, and from byte 8 entries of 72 bytes.
    fn describe_processes(&self, caller: Caller, gpu: &str, params: &mut Buffer) {
        let pids = self.objects.processes_with(CLASS_COMPUTE, gpu);
        for entry in (0..params.u32(0) as usize).map(|index| 8 + 72 * index) {
            let pid = pids.iter().find(|pid| as_seen_by(caller, **pid) == Some(params.u32(entry)));
            let usage = pid.map(|pid| self.objects.usage(*pid, gpu)).unwrap_or_default();
            let figures = [usage.private, usage.shared_as_owner, usage.shared_as_duplicate];
            params.set(entry + 8, &[OK]);
            params.set_bytes(entry + 16, figures.map(u64::to_le_bytes).as_flattened());
        }
    }

    fn control_file(&mut self, caller: Caller, fd: i32) -> Result<&mut OpenFile, Status> {
        self.files.of_descriptor(caller, fd).filter(|file| file.device == Device::Control).ok_or(INVALID_ARGUMENT)
    }

    /// `cliresCtrlCmdOsUnixExportObjectsToFd`. Each object replaces what was in its place, and zero empties it.
    fn export_many(&mut self, caller: Caller, client: Handle, params: &mut ExportMany) -> Result<(), Status> {
        let handles = params.objects.get(..params.count.into()).ok_or(INVALID_ARGUMENT)?;
        let exported = |&handle: &Handle| (handle != 0).then(|| self.objects.get(client, handle).cloned()).transpose();
        let objects: Vec<Option<Object>> = handles.iter().map(exported).collect::<Result<_, _>>()?;
        let file = self.control_file(caller, params.fd)?;
        if file.exports.is_empty() {
            (file.exports, file.export_metadata) = (vec![None; params.capacity.into()], params.metadata);
        }
        let start = usize::from(params.index);
        file.exports.get_mut(start..start + objects.len()).ok_or(INVALID_ARGUMENT)?.clone_from_slice(&objects);
        Ok(())
    }

    /// `cliresCtrlCmdOsUnixImportObjectsFromFd`. An empty place is skipped.
    fn import_many(&mut self, caller: Caller, client: Handle, params: &mut ImportMany) -> Result<(), Status> {
        let places = usize::from(params.index)..usize::from(params.index) + usize::from(params.count);
        let sources = self.control_file(caller, params.fd)?.exports.get(places).ok_or(INVALID_ARGUMENT)?.to_vec();
        for ((source, handle), kind) in sources.into_iter().zip(&mut params.objects).zip(&mut params.kinds) {
            *kind = source.as_ref().map_or(0, |source| if source.memory.is_some() { 1 } else { 2 });
            if let Some(source) = source {
                self.objects.duplicate(client, params.parent, handle, source)?;
            }
        }
        Ok(())
    }

    /// `cliresCtrlCmdOsUnixGetExportObjectInfo`. After r535 a MIG instance stands before the count and the metadata.
    fn describe_export(&mut self, caller: Caller, params: &mut Buffer) -> Result<(), Status> {
        let file = self.control_file(caller, params.u32(0) as i32)?;
        let (capacity, metadata) = (file.exports.len() as u16, file.export_metadata);
        let gpu = file.exports.iter().flatten().find_map(|object| object.gpu.clone()).ok_or(INVALID_ARGUMENT)?;
        let instance = self.machine.gpus.iter().position(|it| it.uuid == gpu).ok_or(INVALID_ARGUMENT)?;
        params.set(4, &[instance as u32, u32::MAX]);
        params.set_bytes(params.0.len() - 68, &[&capacity.to_le_bytes()[..], &metadata].concat());
        Ok(())
    }
}

/// The sizes of `NV2080_CTRL_FB_INFO`, in KiB.
fn memory_figure(index: u32, memory: Memory) -> Option<u32> {
    let bytes = match index {
        FB_RAM_SIZE | FB_TOTAL_RAM_SIZE => memory.total,
        // The second is `MAPPABLE_HEAP_SIZE`.
        FB_HEAP_SIZE | 0xa | FB_USABLE_RAM_SIZE => memory.total - memory.reserved,
        // The second is `LARGEST_FREE_REGION_SIZE_KB`.
        FB_HEAP_FREE | 0x12 => memory.free,
        _ => return hardware::memory_geometry(index),
    };
    Some((bytes >> 10) as u32)
}

/// `memCtrlCmdGetSurfaceInfoLvm`.
fn surface_figure(index: u32, object: &Object) -> Option<u32> {
    let bytes = object.memory.as_ref().map_or(0, |memory| memory.bytes);
    Some(match index {
        2 => bytes as u32,
        3 => (bytes >> 32) as u32,
        7 => (bytes >> 12) as u32,
        // `PHYS_ATTR`. Assumed: pages of 2Mi.
        8 => 3 << 23,
        9 => address_space(object),
        _ => 0,
    })
}

/// System memory, video memory, or else registers.
fn address_space(object: &Object) -> u32 {
    match object.class {
        CLASS_SYSTEM_MEMORY | 0x71 => 1,
        CLASS_VIDEO_MEMORY => 2,
        _ => 3,
    }
}

/// A process's ID in the caller's namespace; one outside it is not shown: `_gpuConvertPid`.
fn as_seen_by(caller: Caller, pid: u32) -> Option<u32> {
    let namespace = |process: Caller| std::fs::read_link(process.proc("ns/pid")).ok();
    let process = Caller { thread: pid };
    if namespace(caller) == namespace(Caller { thread: std::process::id() }) {
        return Some(pid);
    }
    let status =
        std::fs::read_to_string(process.proc("status")).ok().filter(|_| namespace(process) == namespace(caller))?;
    status.lines().find(|line| line.starts_with("NSpid:"))?.split_whitespace().next_back()?.parse().ok()
}
