//! Loading and starting `libnvidia-ml.so.1`.

use std::ffi::{CStr, c_char, c_uint};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use libloading::os::unix::{self, RTLD_LAZY};
use rustix::fs::{MemfdFlags, memfd_create};

use super::other_gpus;
use crate::driver_root::{NVML, find_nvml};

pub enum Source {
    DriverRoot {
        root: PathBuf,
        /// The only GPUs to open.
        gpus: Option<Vec<String>>,
        is_copied: bool,
    },
    /// Wherever the loader finds it, with its calls bound to the C library's own.
    BeneathPreloads,
}

/// NVML between `nvmlInit` and `nvmlShutdown`.
pub struct Library {
    pub path: PathBuf,
    loaded: unix::Library,
    is_started: bool,
    /// The loader knows a library by its path, so a copy's descriptor stays taken while that is loaded.
    _copy: Option<File>,
}

impl Library {
    pub fn start(source: &Source) -> Result<Self> {
        let (mut library, gpus) = match source {
            Source::BeneathPreloads => (Self::load(NVML.into(), libc::RTLD_DEEPBIND, None)?, None),
            Source::DriverRoot { root, gpus, is_copied: false } => {
                (Self::load(find_nvml(root)?, 0, None)?, gpus.as_ref())
            }
            Source::DriverRoot { root, gpus, is_copied: true } => (Self::load_copy(&find_nvml(root)?)?, gpus.as_ref()),
        };
        let init: extern "C" fn() -> c_uint = library.symbol(c"nvmlInit_v2")?;
        let code = match gpus {
            Some(gpus) => other_gpus::hidden_from(gpus, || init()),
            None => init(),
        };
        library.check(code).context("cannot start NVML")?;
        library.is_started = true;
        Ok(library)
    }

    fn load_copy(original: &Path) -> Result<Self> {
        let mut copy = File::from(memfd_create(NVML, MemfdFlags::CLOEXEC)?);
        std::io::copy(&mut File::open(original)?, &mut copy)?;
        Self::load(format!("/proc/self/fd/{}", copy.as_raw_fd()).into(), 0, Some(copy))
    }

    fn load(path: PathBuf, flags: i32, copy: Option<File>) -> Result<Self> {
        // SAFETY: the library is the administrator's NVIDIA driver, whose initialisers need nothing from us.
        let loaded = unsafe { unix::Library::open(Some(&path), RTLD_LAZY | flags) }?;
        Ok(Self { path, loaded, is_started: false, _copy: copy })
    }

    /// `F` is the function's type in `nvml.h`, and is used only while the library is loaded.
    pub fn symbol<F: Copy>(&self, name: &CStr) -> Result<F> {
        // SAFETY: each caller in this module keeps to the rule above.
        Ok(*unsafe { self.loaded.get::<F>(name.to_bytes_with_nul()) }?)
    }

    pub fn check(&self, code: c_uint) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        let describe: extern "C" fn(c_uint) -> *const c_char = self.symbol(c"nvmlErrorString")?;
        // SAFETY: NVML returns a static C string for every code.
        bail!("NVML says: {}", unsafe { CStr::from_ptr(describe(code)) }.to_string_lossy())
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        if let (true, Ok(shut_down)) = (self.is_started, self.symbol::<extern "C" fn() -> c_uint>(c"nvmlShutdown")) {
            shut_down();
        }
    }
}
