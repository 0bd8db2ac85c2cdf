//! The protocol of the simulated NVIDIA kernel driver, and its client.
//!
//! `sim-driver serve` plays the kernel module. The stand-in NVML, `gpu-alloc` and tests reach it over a Unix socket, one
//! JSON line each way. As with a real device file, a client's memory is freed when its connection closes.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The socket's name, beside the stand-in library under a driver root.
pub const SOCKET_NAME: &str = "sim-driver.sock";
/// Where a container finds the socket.
pub const CONTAINER_SOCKET: &str = "/dev/sim-driver.sock";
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
    Memory = 20,
    ArgumentVersionMismatch = 25,
    Unknown = 999,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Machine {
    pub driver_version: String,
    pub loaded: bool,
    /// Off is the module option under which limits are accepted and forgotten.
    pub accounting: bool,
    /// Whether a hard limit below current use is an error. NVIDIA documents neither outcome.
    pub refuses_limit_below_use: bool,
    /// Bytes that NVML lists for each process beyond what it allocated, as for the driver's own structures.
    pub uncharged_per_process: u64,
    /// Where the `dmem` back end keeps its files; `None` selects the `misc` back end.
    pub dmem_tree: Option<PathBuf>,
    pub gpus: Vec<Gpu>,
    pub faults: Vec<Fault>,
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
    /// NVML's `nvmlDeviceGpuRecoveryAction_t`; 0 is none.
    pub recovery_action: u32,
    /// The UUIDs of MIG instances; `None` outside MIG mode.
    pub mig: Option<Vec<String>>,
}

/// Makes calls of one name, such as `SetLimits`, fail or hang until the fault is removed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fault {
    pub call: String,
    /// Only calls about this GPU; all when `None`.
    pub gpu: Option<String>,
    /// `None` hangs.
    pub code: Option<Code>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cgroup {
    pub path: PathBuf,
    pub inode: u64,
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
    /// Takes a reference on the driver, as opening `/dev/nvidiactl` does. [`Machine`].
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
        cgroup: Cgroup,
        soft: u64,
        hard: u64,
    },
    /// [`Limits`].
    GetLimits {
        gpu: String,
        cgroup: Cgroup,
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
    /// Fails with [`Code::Memory`] past the GPU's size or the caller's cgroup limit.
    Alloc {
        gpu: String,
        bytes: u64,
    },
    Free {
        gpu: String,
        bytes: u64,
    },

    /// For tests. [`Machine`].
    Inspect,
    /// For tests. Unloading fails with [`Code::InUse`] while a client has the driver open.
    Configure {
        machine: Machine,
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
