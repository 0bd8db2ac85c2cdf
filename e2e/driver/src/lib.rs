//! The simulated NVIDIA kernel driver, as its users see it.
//!
//! `sim-driver serve` plays the kernel module. Programs reach it in two ways:
//!
//! - By system calls, once they or an ancestor have called [`attach`]. NVIDIA's real libraries and `gpu-alloc` do.
//! - By a [`Call`] over a Unix socket, one JSON line each way. Tests do, and so does the stand-in NVML.

pub mod abi;
mod filter;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use filter::attach;

/// The socket's name under a driver root.
pub const SOCKET_NAME: &str = "sim-driver.sock";
/// No such file exists. An attached process that opens it gets a connection, whatever its root directory.
pub const CONNECTION_PATH: &str = "/dev/nvidia-sim";
pub const MIB: u64 = 1 << 20;

/// NVML's return codes, which the simulated driver uses for all its answers.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Code {
    Uninitialized = 1,
    InvalidArgument = 2,
    NotSupported = 3,
    NoPermission = 4,
    NotFound = 6,
    InsufficientSize = 7,
    DriverNotLoaded = 9,
    Timeout = 10,
    GpuIsLost = 15,
    OperatingSystem = 17,
    InUse = 19,
    ArgumentVersionMismatch = 25,
    Unknown = 999,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Machine {
    pub driver_version: String,
    pub loaded: bool,
    /// Whether NVIDIA's real libraries run over it, in place of the stand-ins.
    pub has_real_libraries: bool,
    pub accounting: Accounting,
    /// Cgroups below this one lack the controller, as under a runtime that does not enable it.
    pub controller_ends_at: Option<PathBuf>,
    /// Bytes that NVML lists for each process beyond what it allocated. Assumed: no source shows such memory.
    pub uncharged_per_process: u64,
    /// Processes whose use NVML gives as `NVML_VALUE_NOT_AVAILABLE`, which `nvml.h` allows.
    pub unmeasured: Vec<u32>,
    pub gpus: Vec<Gpu>,
    pub faults: Vec<Fault>,
}

/// The back end of cgroup limits, which `osCgroupImplementation` in `os.c` chooses.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Accounting {
    /// A driver before r615, or `RmMemacctMode=0`.
    Off,
    /// The driver's own table, keyed by the cgroups of the `misc` controller.
    Misc,
    /// The kernel's controller, from Linux 6.14.
    Dmem,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Gpu {
    pub uuid: String,
    pub name: String,
    pub minor: u32,
    pub pci_bus: u32,
    pub total: u64,
    pub reserved: u64,
    pub reports_memory: bool,
    pub lost: bool,
    /// Persistence mode.
    pub persistent: bool,
    /// `nvmlComputeMode_t`, whose numbers are also those of `NV2080_CTRL_GPU_COMPUTE_MODE_RULES_*`: 0 is the default,
    /// 2 prohibited, and 3 exclusive to one process. It is only reported, not enforced.
    pub compute_mode: u32,
    /// NVML's `nvmlDeviceGpuRecoveryAction_t`; 0 is none.
    pub recovery_action: u32,
    /// The UUIDs of MIG instances; `None` outside MIG mode.
    pub mig: Option<Vec<String>>,
}

/// Makes calls of one name, such as `SetLimits`, fail or hang until the fault is removed. `Ioctl` makes programs'
/// requests hang.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fault {
    pub call: String,
    /// Only calls about this GPU; all when `None`.
    pub gpu: Option<String>,
    /// `None` hangs.
    pub code: Option<Code>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    pub soft: u64,
    pub hard: u64,
    pub used: u64,
}

/// As the caller's cgroup sees it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Memory {
    pub total: u64,
    pub reserved: u64,
    pub free: u64,
}

/// Each call's comment gives the type of its answer, where it has one.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "call")]
pub enum Call {
    /// Holds the driver and all its GPUs open, as `nvmlInit` does. [`Machine`].
    Open,
    /// [`Gpu`].
    Describe {
        gpu: String,
    },
    /// [`Memory`].
    Memory {
        gpu: String,
    },
    SetLimits {
        gpu: String,
        cgroup: PathBuf,
        soft: u64,
        hard: u64,
    },
    /// [`Limits`].
    GetLimits {
        gpu: String,
        cgroup: PathBuf,
    },
    /// `Vec<(u32, u64)>`: process ID and bytes.
    Processes {
        gpu: String,
    },
    WatchXids {
        gpu: String,
    },
    /// `(String, u64)`: GPU and Xid.
    NextXid {
        timeout_ms: u32,
    },
    SetPersistence {
        gpu: String,
        persistent: bool,
    },
    /// Hands the driver a seccomp listener, by its number in the calling process.
    Attach {
        listener: i32,
    },

    /// For tests. [`Machine`].
    Inspect,
    /// For tests. Unloading fails with [`Code::InUse`] while a client has the driver open.
    Configure {
        machine: Machine,
    },
    /// For tests. Fails with [`Code::InUse`] while anything holds the GPU open.
    Reset {
        gpu: String,
    },
    /// For tests.
    RaiseXid {
        gpu: String,
        xid: u64,
    },
}

pub struct Client(BufReader<UnixStream>);

impl Client {
    pub fn connect(socket: &Path) -> io::Result<Self> {
        Ok(Self(BufReader::new(UnixStream::connect(socket)?)))
    }

    /// For an attached process.
    pub fn open() -> io::Result<Self> {
        let file = File::options().read(true).write(true).open(CONNECTION_PATH)?;
        Ok(Self(BufReader::new(OwnedFd::from(file).into())))
    }

    pub fn call<T: DeserializeOwned>(&mut self, call: &Call) -> Result<T, Code> {
        self.exchange(call).unwrap_or(Err(Code::DriverNotLoaded))
    }

    fn exchange<T: DeserializeOwned>(&mut self, call: &Call) -> io::Result<T> {
        send(self.0.get_ref(), call)?;
        let mut line = String::new();
        self.0.read_line(&mut line)?;
        Ok(serde_json::from_str(&line)?)
    }
}

pub fn send(mut stream: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    stream.write_all(&line)
}
