//! Memory, its users and its limits.

use std::ffi::{CStr, OsStr, c_char, c_uint};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use sim_driver::{Call, Code, Limits, MIB, Memory};

use crate::devices::Device;
use crate::{put, session, status};

#[repr(C)]
pub struct MemoryInfo {
    version: c_uint,
    total: u64,
    reserved: u64,
    free: u64,
    used: u64,
}

#[repr(C)]
pub struct SetLimits {
    cgroup: *const c_char,
    soft: u64,
    hard: u64,
}

#[repr(C)]
pub struct GetLimits {
    limits: SetLimits,
    used: u64,
}

#[repr(C)]
pub struct Process {
    pid: c_uint,
    used: u64,
    instances: [c_uint; 2],
}

impl SetLimits {
    unsafe fn cgroup(&self) -> Result<PathBuf, Code> {
        if self.cgroup.is_null() {
            return Err(Code::InvalidArgument);
        }
        // SAFETY: the caller passes a C string.
        Ok(OsStr::from_bytes(unsafe { CStr::from_ptr(self.cgroup) }.to_bytes()).into())
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetMemoryInfo_v2(device: Device, info: &mut MemoryInfo) -> c_uint {
    const VERSION: c_uint = size_of::<MemoryInfo>() as c_uint | 2 << 24;
    let memory = match device.instance() {
        _ if info.version != VERSION => Err(Code::ArgumentVersionMismatch),
        Some(_) => Ok(Memory { total: 9984 * MIB, reserved: 0, free: 9984 * MIB }),
        None => device.uuid().and_then(|gpu| session::call(&Call::Memory { gpu })),
    };
    let convert = |Memory { total, reserved, free }| MemoryInfo {
        version: VERSION,
        total,
        reserved,
        free,
        used: total - reserved - free,
    };
    put(Some(info), memory.map(convert))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceSetMemoryLimits_v1(device: Device, limits: Option<&SetLimits>) -> c_uint {
    status(limits.ok_or(Code::InvalidArgument).and_then(|limits| {
        // SAFETY: the caller vouches for the path.
        let cgroup = unsafe { limits.cgroup() }?;
        session::call(&Call::SetLimits { gpu: device.uuid()?, cgroup, soft: limits.soft, hard: limits.hard })
    }))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetMemoryLimits_v1(device: Device, output: Option<&mut GetLimits>) -> c_uint {
    status(output.ok_or(Code::InvalidArgument).and_then(|output| {
        // SAFETY: the caller vouches for the path.
        let cgroup = unsafe { output.limits.cgroup() }?;
        let Limits { soft, hard, used } = session::call(&Call::GetLimits { gpu: device.uuid()?, cgroup })?;
        (output.limits.soft, output.limits.hard, output.used) = (soft, hard, used);
        Ok(())
    }))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetComputeRunningProcesses_v2(
    device: Device,
    count: &mut c_uint,
    output: *mut Process,
) -> c_uint {
    let processes = device.uuid().and_then(|gpu| session::call::<Vec<(u32, u64)>>(&Call::Processes { gpu }));
    status(processes.and_then(|processes| {
        if std::mem::replace(count, processes.len() as c_uint) < *count {
            return Err(Code::InsufficientSize);
        }
        for (index, (pid, used)) in processes.into_iter().enumerate() {
            // SAFETY: the caller's buffer has room for as many entries as it said, and these are no more.
            unsafe { output.add(index).write(Process { pid, used, instances: [c_uint::MAX; 2] }) };
        }
        Ok(())
    }))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetGraphicsRunningProcesses_v2(
    device: Device,
    count: Option<&mut c_uint>,
    _: *mut Process,
) -> c_uint {
    put(count, device.uuid().map(|_| 0))
}
