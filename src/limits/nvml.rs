//! The few NVML calls that enforcement needs. nvml-wrapper lacks the limit calls and resolves hundreds of others.

use std::ffi::{CStr, CString, c_char, c_uint, c_void};
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow, bail, ensure};
use libloading::Library;
use serde::{Deserialize, Serialize};
use vramshare_api::Mib;

const LIBRARY: &str = "libnvidia-ml.so.1";
/// Below a driver root: distributions and the GPU Operator, then GKE, then Talos.
const LIBRARY_DIRECTORIES: [&str; 9] = [
    "usr/lib64",
    "usr/lib/x86_64-linux-gnu",
    "usr/lib/aarch64-linux-gnu",
    "lib64",
    "lib/x86_64-linux-gnu",
    "lib/aarch64-linux-gnu",
    "usr/lib",
    "usr/local/lib",
    "usr/local/glibc/usr/lib",
];

const NOT_FOUND: c_uint = 6;
const INSUFFICIENT_SIZE: c_uint = 7;

/// A cgroup's limits on one GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    pub soft: Mib,
    pub hard: Option<Mib>,
}

impl Limits {
    pub fn hard_bytes(self) -> u64 {
        self.hard.map_or(u64::MAX, Mib::bytes)
    }

    pub fn hard_from_bytes(bytes: u64) -> Option<Mib> {
        (bytes != u64::MAX).then_some(Mib::ceil(bytes))
    }
}

impl fmt::Display for Limits {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "soft limit {} and ", self.soft)?;
        match self.hard {
            Some(hard) => write!(formatter, "hard limit {hard}"),
            None => write!(formatter, "no hard limit"),
        }
    }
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

/// The library's real path. Absolute links, such as Debian's alternatives, are followed within `driver_root`.
pub fn find_library(driver_root: &Path) -> Result<PathBuf> {
    let resolve = |directory: &&str| {
        let mut path = driver_root.join(directory).join(LIBRARY);
        for _ in 0..16 {
            let Ok(target) = path.read_link() else { break };
            path = target.strip_prefix("/").map_or_else(|_| path.with_file_name(&target), |it| driver_root.join(it));
        }
        path.is_file().then_some(path)
    };
    LIBRARY_DIRECTORIES.iter().find_map(resolve).with_context(|| {
        format!("no {LIBRARY} under {}; install the NVIDIA driver or set the driver root", driver_root.display())
    })
}

/// NVML, loaded on first use and let go when dropped.
pub struct Nvml {
    driver_root: PathBuf,
    library: OnceLock<Library>,
}

impl Nvml {
    pub fn new(driver_root: &Path) -> Self {
        Self { driver_root: driver_root.into(), library: OnceLock::new() }
    }

    /// Sets limits and reads them back, since a driver with accounting off accepts and ignores them.
    pub fn set_limits(&self, gpu: &str, cgroup: &Path, limits: Limits) -> Result<()> {
        let (device, cgroup_text) = (self.device(gpu)?, CString::new(cgroup.as_os_str().as_bytes())?);
        let mut raw =
            RawLimits { cgroup: cgroup_text.as_ptr(), soft: limits.soft.bytes(), hard: limits.hard_bytes(), used: 0 };
        let code = self.call_with_limits(c"nvmlDeviceSetMemoryLimits_v1", device, &mut raw)?;
        check(self.library()?, code).with_context(|| format!("cannot set {limits} on {gpu}"))?;
        let (found, _) =
            self.read_limits(device, &cgroup_text).with_context(|| format!("cannot read limits on {gpu}"))?;
        ensure!(found == limits, "set {limits} on {gpu} but read back {found}; is the driver's cgroup accounting off?");
        Ok(())
    }

    /// Starts NVML and finds a GPU, which is slow the first time.
    pub fn warm_up(&self, gpu: &str) -> Result<()> {
        self.device(gpu).map(drop)
    }

    /// A cgroup's limits and its use.
    pub fn limits(&self, gpu: &str, cgroup: &Path) -> Result<(Limits, Mib)> {
        self.read_limits(self.device(gpu)?, &CString::new(cgroup.as_os_str().as_bytes())?)
    }

    /// Each process on a GPU, by ID, with its use in bytes.
    pub fn processes(&self, gpu: &str) -> Result<Vec<(u32, u64)>> {
        let (library, device) = (self.library()?, self.device(gpu)?);
        let mut all = Vec::new();
        // The `_v3` calls have a larger structure in early r535 drivers, and are missing from 535.98.
        for name in [c"nvmlDeviceGetComputeRunningProcesses_v2", c"nvmlDeviceGetGraphicsRunningProcesses_v2"] {
            let list: unsafe extern "C" fn(Device, *mut c_uint, *mut RawProcess) -> c_uint = symbol(library, name)?;
            let mut processes = vec![RawProcess::default(); 128];
            let count = loop {
                let mut count = processes.len() as c_uint;
                // SAFETY: NVML writes at most `count` entries, and the buffer has that many.
                match unsafe { list(device, &mut count, processes.as_mut_ptr()) } {
                    INSUFFICIENT_SIZE if processes.len() < 1 << 16 => {
                        processes.resize(processes.len() * 4, RawProcess::default())
                    }
                    code => break check(library, code).map(|()| count as usize),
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

    fn read_limits(&self, device: Device, cgroup: &CStr) -> Result<(Limits, Mib)> {
        let mut raw = RawLimits { cgroup: cgroup.as_ptr(), soft: 0, hard: u64::MAX, used: 0 };
        match self.call_with_limits(c"nvmlDeviceGetMemoryLimits_v1", device, &mut raw)? {
            NOT_FOUND => return Ok(Default::default()),
            code => check(self.library()?, code)?,
        }
        Ok((Limits { soft: Mib::ceil(raw.soft), hard: Limits::hard_from_bytes(raw.hard) }, Mib::ceil(raw.used)))
    }

    fn call_with_limits(&self, name: &CStr, device: Device, raw: &mut RawLimits) -> Result<c_uint> {
        let call: unsafe extern "C" fn(Device, *mut RawLimits) -> c_uint = symbol(self.library()?, name)
            .map_err(|_| anyhow!("this NVIDIA driver has no cgroup memory limits; they need r615 or newer"))?;
        // SAFETY: the handle is NVML's own, and the callers keep the path in `raw` alive.
        Ok(unsafe { call(device, raw) })
    }

    fn device(&self, uuid: &str) -> Result<Device> {
        let library = self.library()?;
        let find: unsafe extern "C" fn(*const c_char, *mut Device) -> c_uint =
            symbol(library, c"nvmlDeviceGetHandleByUUID")?;
        let (text, mut device) = (CString::new(uuid)?, std::ptr::null_mut());
        // SAFETY: both pointers are valid for the call.
        check(library, unsafe { find(text.as_ptr(), &mut device) })
            .with_context(|| format!("cannot find GPU {uuid:?}"))?;
        Ok(device)
    }

    fn library(&self) -> Result<&Library> {
        if let Some(library) = self.library.get() {
            return Ok(library);
        }
        // SAFETY: the library is the administrator's NVIDIA driver, whose initialisers need nothing from us.
        let library = unsafe { Library::new(find_library(&self.driver_root)?) }?;
        call_plain(&library, c"nvmlInit_v2").context("cannot start NVML")?;
        if let Err(spare) = self.library.set(library) {
            call_plain(&spare, c"nvmlShutdown")?;
        }
        self.library()
    }
}

impl Drop for Nvml {
    fn drop(&mut self) {
        if let Some(library) = self.library.get() {
            let _ = call_plain(library, c"nvmlShutdown");
        }
    }
}

/// `F` is the function's type in `nvml.h`, and is used only while `library` is loaded.
fn symbol<F: Copy>(library: &Library, name: &CStr) -> Result<F> {
    // SAFETY: each caller in this file keeps to the rule above.
    Ok(*unsafe { library.get::<F>(name.to_bytes_with_nul()) }?)
}

fn call_plain(library: &Library, name: &CStr) -> Result<()> {
    let call: extern "C" fn() -> c_uint = symbol(library, name)?;
    check(library, call())
}

fn check(library: &Library, code: c_uint) -> Result<()> {
    if code == 0 {
        return Ok(());
    }
    let describe: extern "C" fn(c_uint) -> *const c_char = symbol(library, c"nvmlErrorString")?;
    // SAFETY: NVML returns a static C string for every code.
    bail!("NVML says: {}", unsafe { CStr::from_ptr(describe(code)) }.to_string_lossy())
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn the_library_is_found_on_gke_and_through_debians_alternatives() {
        let root = tempfile::tempdir().unwrap();
        let at = |path: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            path
        };
        assert!(find_library(root.path()).unwrap_err().to_string().contains("set the driver root"));

        fs::write(at("lib64/libnvidia-ml.so.580.1"), "").unwrap();
        symlink("libnvidia-ml.so.580.1", at("lib64/libnvidia-ml.so.1")).unwrap();
        assert_eq!(find_library(root.path()).unwrap(), at("lib64/libnvidia-ml.so.580.1"));

        fs::write(at("usr/lib/current/ml.so"), "").unwrap();
        symlink("/usr/lib/current/ml.so", at("etc/alternatives/ml")).unwrap();
        symlink("/etc/alternatives/ml", at("usr/lib/x86_64-linux-gnu/libnvidia-ml.so.1")).unwrap();
        assert_eq!(find_library(root.path()).unwrap(), at("usr/lib/current/ml.so"));
    }
}
