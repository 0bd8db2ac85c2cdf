//! The few NVML calls that enforcement needs. nvml-wrapper lacks the limit calls and resolves hundreds of others.

mod library;
mod other_gpus;

use std::ffi::{CStr, CString, c_char, c_uint, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow, ensure};
use vramshare_api::Mib;
use vramshare_core::allotment::Limits;

use crate::cgroup;
use library::{Library, Source};

const NOT_SUPPORTED: c_uint = 3;
const NOT_FOUND: c_uint = 6;
const INSUFFICIENT_SIZE: c_uint = 7;

/// A GPU's memory, whoever holds it.
pub struct Memory {
    pub used: Mib,
    pub free: Mib,
}

/// `nvmlGetMemoryLimits_v1_t`. The structure for setting is the same without the last field.
#[repr(C)]
struct RawLimits {
    cgroup: *const c_char,
    soft: u64,
    hard: u64,
    used: u64,
}

/// `nvmlProcessInfo_v2_t`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct RawProcess {
    pid: c_uint,
    used: u64,
    instances: [c_uint; 2],
}

type Device = *mut c_void;

/// `nvmlMemory_v2_t`.
#[repr(C)]
#[derive(Default)]
struct RawMemory {
    version: c_uint,
    total: u64,
    reserved: u64,
    free: u64,
    used: u64,
}

const SET_LIMITS: &CStr = c"nvmlDeviceSetMemoryLimits_v1";

/// NVML, started on first use and let go when dropped.
pub struct Nvml {
    source: Source,
    library: OnceLock<Library>,
}

impl Nvml {
    /// For all GPUs.
    pub fn new(driver_root: &Path) -> Self {
        Self::from(Source::DriverRoot { root: driver_root.into(), gpus: None, is_copied: false })
    }

    /// Opens only these GPUs. A process has one NVML, so it must not use that in any other way.
    pub fn for_gpus(driver_root: &Path, gpus: Vec<String>) -> Self {
        Self::from(Source::DriverRoot { root: driver_root.into(), gpus: Some(gpus), is_copied: false })
    }

    /// Opens only this GPU, in a copy of NVML that shares no state with any other in the process.
    pub fn copy_for_gpu(driver_root: &Path, gpu: &str) -> Self {
        Self::from(Source::DriverRoot { root: driver_root.into(), gpus: Some(vec![gpu.into()]), is_copied: true })
    }

    /// A container's own NVML, bound past the interposer so that it reads the GPU's real figures.
    pub fn beneath_the_interposer() -> Self {
        Self::from(Source::BeneathPreloads)
    }

    fn from(source: Source) -> Self {
        Self { source, library: OnceLock::new() }
    }

    /// Starts NVML, and gives the path under which other bindings reach this same instance.
    pub fn path(&self) -> Result<&Path> {
        Ok(&self.library()?.path)
    }

    /// Whether the driver is r615 or newer.
    pub fn has_limit_calls(&self) -> Result<bool> {
        Ok(self.library()?.symbol::<extern "C" fn()>(SET_LIMITS).is_ok())
    }

    /// Sets limits that will be charged and that will last.
    pub fn set_limits(&self, gpu: &str, cgroup: &Path, limits: Limits) -> Result<()> {
        // Without persistence mode the driver forgets all limits when the GPU's last user closes it.
        if limits != Limits::default() && self.has_limit_calls()? && !self.is_persistent(gpu)? {
            let set: extern "C" fn(Device, c_uint) -> c_uint =
                self.library()?.symbol(c"nvmlDeviceSetPersistenceMode")?;
            let outcome = self.library()?.check(set(self.device(gpu)?, 1));
            outcome.with_context(|| {
                format!("cannot switch on persistence mode for {gpu}; run `nvidia-smi -pm 1` at boot")
            })?;
        }
        self.set_limits_for_now(gpu, cgroup, limits)
    }

    /// Sets limits that will be charged while the GPU stays open. They are read back, since the dmem controller
    /// accepts and ignores one below current use.
    pub fn set_limits_for_now(&self, gpu: &str, cgroup: &Path, limits: Limits) -> Result<()> {
        let device = self.device(gpu)?;
        if self.has_limit_calls()? {
            cgroup::check_is_charged(cgroup)?;
        }
        let code = self.call_with_limits(SET_LIMITS, device, cgroup, limits)?.0;
        ensure!(code != NOT_SUPPORTED, "cannot set {limits} on {gpu}: the driver's cgroup accounting is off");
        self.library()?.check(code).with_context(|| format!("cannot set {limits} on {gpu}"))?;
        let (found, _) = self.read_limits(device, cgroup).with_context(|| format!("cannot read limits on {gpu}"))?;
        ensure!(found == limits, "set {limits} on {gpu} but read back {found}");
        Ok(())
    }

    /// Makes sure that a new cgroup has no limits. The driver keeps them by kernel address and never removes any, so a
    /// cgroup or its ancestor can get those of one that is gone. An entry of its own hides both.
    pub fn clear_limits(&self, gpu: &str, cgroup: &Path) -> Result<()> {
        let device = self.device(gpu)?;
        if !self.has_limit_calls()? || cgroup::check_is_charged(cgroup).is_err() {
            return Ok(());
        }
        match self.call_with_limits(SET_LIMITS, device, cgroup, Limits::default())?.0 {
            NOT_SUPPORTED => Ok(()),
            code => self.library()?.check(code).with_context(|| format!("cannot clear the limits on {gpu}")),
        }
    }

    pub fn is_persistent(&self, gpu: &str) -> Result<bool> {
        let get: extern "C" fn(Device, &mut c_uint) -> c_uint =
            self.library()?.symbol(c"nvmlDeviceGetPersistenceMode")?;
        let mut mode = 0;
        self.library()?.check(get(self.device(gpu)?, &mut mode)).context("cannot read persistence mode")?;
        Ok(mode != 0)
    }

    /// Such as 12040. The `_v2` call would need libcuda on the loader's path.
    pub fn cuda_driver_version(&self) -> Result<i32> {
        let get: extern "C" fn(&mut i32) -> c_uint = self.library()?.symbol(c"nvmlSystemGetCudaDriverVersion")?;
        let mut version = 0;
        self.library()?.check(get(&mut version)).map(|()| version)
    }

    /// `None` where the GPU does not say.
    pub fn memory(&self, gpu: &str) -> Result<Option<Memory>> {
        let get: extern "C" fn(Device, &mut RawMemory) -> c_uint =
            self.library()?.symbol(c"nvmlDeviceGetMemoryInfo_v2")?;
        let mut memory = RawMemory { version: size_of::<RawMemory>() as c_uint | 2 << 24, ..RawMemory::default() };
        match get(self.device(gpu)?, &mut memory) {
            NOT_SUPPORTED => return Ok(None),
            code => self.library()?.check(code)?,
        }
        Ok(Some(Memory { used: Mib::ceil(memory.used), free: Mib::floor(memory.free) }))
    }

    /// Starts NVML and finds a GPU, which is slow the first time.
    pub fn warm_up(&self, gpu: &str) -> Result<()> {
        self.device(gpu).map(drop)
    }

    /// A cgroup's limits and its use.
    pub fn limits(&self, gpu: &str, cgroup: &Path) -> Result<(Limits, Mib)> {
        self.read_limits(self.device(gpu)?, cgroup)
    }

    /// Each process on a GPU, by ID, with its use in bytes.
    pub fn processes(&self, gpu: &str) -> Result<Vec<(u32, u64)>> {
        let (library, device) = (self.library()?, self.device(gpu)?);
        let mut all = Vec::new();
        // The `_v3` calls have a larger structure in early r535 drivers, and are missing from 535.98.
        for name in [c"nvmlDeviceGetComputeRunningProcesses_v2", c"nvmlDeviceGetGraphicsRunningProcesses_v2"] {
            let list: unsafe extern "C" fn(Device, *mut c_uint, *mut RawProcess) -> c_uint = library.symbol(name)?;
            let mut processes = vec![RawProcess::default(); 128];
            let count = loop {
                let mut count = processes.len() as c_uint;
                // SAFETY: NVML writes at most `count` entries, and the buffer has that many.
                match unsafe { list(device, &mut count, processes.as_mut_ptr()) } {
                    INSUFFICIENT_SIZE if processes.len() < 1 << 16 => {
                        processes.resize(processes.len() * 4, RawProcess::default())
                    }
                    code => break library.check(code).map(|()| count as usize),
                }
            };
            let count = count.with_context(|| format!("cannot list the processes on {gpu}"))?;
            all.extend(processes.iter().take(count).map(|process| (process.pid, process.used)));
        }
        // A process that does both kinds of work is in both lists, each time with all its memory.
        all.sort_unstable_by_key(|&(pid, used)| (pid, std::cmp::Reverse(used)));
        all.dedup_by_key(|(pid, _)| *pid);
        Ok(all)
    }

    fn read_limits(&self, device: Device, cgroup: &Path) -> Result<(Limits, Mib)> {
        let (code, raw) = self.call_with_limits(c"nvmlDeviceGetMemoryLimits_v1", device, cgroup, Limits::default())?;
        // For a cgroup without limits, `nvml.h` promises the first code and the kernel gives the second.
        if matches!(code, NOT_FOUND | NOT_SUPPORTED) {
            return Ok(Default::default());
        }
        self.library()?.check(code)?;
        Ok((Limits { soft: Mib::ceil(raw.soft), hard: Limits::hard_from_bytes(raw.hard) }, Mib::ceil(raw.used)))
    }

    /// Returns NVML's code, and the amounts as it left them.
    fn call_with_limits(
        &self,
        name: &CStr,
        device: Device,
        cgroup: &Path,
        limits: Limits,
    ) -> Result<(c_uint, RawLimits)> {
        let call: unsafe extern "C" fn(Device, *mut RawLimits) -> c_uint = self
            .library()?
            .symbol(name)
            .map_err(|_| anyhow!("this NVIDIA driver has no cgroup memory limits; they need r615 or newer"))?;
        let path = CString::new(cgroup.as_os_str().as_bytes())?;
        let mut raw =
            RawLimits { cgroup: path.as_ptr(), soft: limits.soft.bytes(), hard: limits.hard_bytes(), used: 0 };
        // SAFETY: the handle is NVML's own, and the path outlives the call.
        Ok((unsafe { call(device, &mut raw) }, raw))
    }

    fn device(&self, uuid: &str) -> Result<Device> {
        let library = self.library()?;
        let find: unsafe extern "C" fn(*const c_char, *mut Device) -> c_uint =
            library.symbol(c"nvmlDeviceGetHandleByUUID")?;
        let (text, mut device) = (CString::new(uuid)?, std::ptr::null_mut());
        // SAFETY: both pointers are valid for the call.
        let code = unsafe { find(text.as_ptr(), &mut device) };
        library.check(code).with_context(|| format!("cannot find GPU {uuid:?}"))?;
        Ok(device)
    }

    fn library(&self) -> Result<&Library> {
        if let Some(library) = self.library.get() {
            return Ok(library);
        }
        let started = Library::start(&self.source)?;
        Ok(self.library.get_or_init(|| started))
    }
}
