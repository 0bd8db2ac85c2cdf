//! What a node tells the outside: its `/usage` page, the data in a claim's status, and its Events.
//!
//! Programs decide by the typed fields. Text is only ever shown, so that rewording it changes no diagnosis.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Bounds, Mib, Mode};

/// The daemon's HTTP path that answers with [`NodeUsage`], and only from inside its pod.
pub const USAGE_PATH: &str = "/usage";
/// The name of that HTTP port in the daemon's pod.
pub const HTTP_PORT_NAME: &str = "http";
/// Selects the daemon's pods.
pub const DAEMON_SELECTOR: &str = "app.kubernetes.io/name=vramshare";
/// Begins the hook's message on standard error, which the runtime passes on inside its own.
pub const HOOK_PREFIX: &str = "vramshare: ";
/// Stands between the cause and the fix in that message.
pub const FIX_SEPARATOR: &str = ". Fix: ";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeUsage {
    pub gpus: Vec<GpuUsage>,
    /// Why the daemon is not ready.
    #[serde(default)]
    pub problems: Vec<Problem>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Problem {
    pub kind: ProblemKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ProblemKind {
    /// NVML is not under the driver root.
    NoDriver,
    /// NVML is there and does not start, as when the kernel's driver is not loaded or is of another version.
    DriverStart,
    /// The node is a WSL machine, whose GPUs are driven by Windows.
    Wsl,
    /// NVML starts, but hangs or reaches no GPU.
    Gpus,
    /// nvidia-ctk or the driver spec does not give the driver's mounts.
    Toolkit,
    /// The hooks are installed on a `noexec` mount.
    NoExec,
    /// For another reason, the hook does not run on the host or cannot start NVML there.
    Hook,
    /// The node or the policies have not been read.
    Policy,
    /// The kubelet has not accepted the daemon.
    Kubelet,
    /// The ResourceSlice is not published.
    Slice,
    /// The daemon's files on the node cannot be written.
    Files,
    /// The watchdog cannot see or act on a GPU.
    Watchdog,
    /// One that only a newer release knows.
    #[serde(other)]
    Other,
}

/// How many processes the NVIDIA driver lets compute on a GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum ComputeMode {
    /// Any number.
    #[default]
    Default,
    /// One.
    ExclusiveProcess,
    /// None.
    Prohibited,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct GpuUsage {
    pub uuid: String,
    #[serde(default)]
    pub compute_mode: ComputeMode,
    pub mode: Mode,
    /// Why the mode is not `cgroup`.
    pub mode_reason: Option<String>,
    /// Why it is offered only whole.
    pub whole_reason: Option<String>,
    /// Why the GPU takes no new claims.
    pub fault: Option<String>,
    /// Why the watchdog cannot see or act on it.
    pub watchdog_fault: Option<String>,
    pub capacity: Option<Mib>,
    pub reserved: Mib,
    pub shares: u32,
    pub max_shares: u32,
    /// By all processes. It is read only while a claim holds the GPU.
    pub used: Option<Mib>,
    /// In use, but by no container: managed memory, the driver's own, and that of processes outside all claims.
    pub unexplained: Option<Mib>,
    /// The last of those, which cannot be evicted and is never lent.
    pub unexplained_pinned: Option<Mib>,
    /// Those with a request or limit. A claim of a whole GPU has none.
    pub containers: Vec<ContainerUsage>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ContainerUsage {
    pub namespace: String,
    pub pod: String,
    pub container: String,
    /// The UIDs of the claims whose shares it holds.
    pub claims: Vec<String>,
    #[serde(flatten)]
    pub bounds: Bounds,
    /// The hard limit in force.
    pub ceiling: Option<Mib>,
    pub used: Option<Mib>,
}

/// The `data` of an entry in a claim's `status.devices`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Applied {
    pub request: Option<Mib>,
    pub limit: Option<Mib>,
    pub mode: Mode,
}

/// The reason of an Event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reason {
    /// On a node: GPUs are offered only whole.
    GpuNotShared,
    /// On a node: the administrator switched enforcement off.
    EnforcementOff,
    /// On a node: limits are enforced again.
    EnforcementOn,
    /// On a node: a GPU takes no new claims.
    GpuUnavailable,
    /// On a node: it takes them again.
    GpuRecovered,
    /// On a node: a policy is ignored.
    InvalidPolicy,
    /// On a node: a claim's record was damaged, or comes from a newer release.
    UnreadableRecord,
    /// On a pod: its claim has a limit and yet reserves the whole GPU.
    WholeGpuReserved,
    /// On a pod: the watchdog stopped one of its containers.
    GpuMemoryExceeded,
    /// On a pod: a container that started without enforcement cannot be limited until it restarts.
    RestartNeeded,
    /// On a pod: the hook refused to start one of its containers.
    GpuStartRefused,
    /// On a node: the watchdog cannot see or act on a GPU.
    WatchdogFailing,
}

impl std::fmt::Display for Reason {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        std::fmt::Debug::fmt(self, formatter)
    }
}

/// The parts of an Event's message, in the Event's annotations.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct EventDetails {
    /// The UUID of the GPU that it concerns.
    pub gpu: Option<String>,
    /// What happened or why, without the fix.
    pub cause: Option<String>,
    pub fix: Option<String>,
}

impl EventDetails {
    const GPU: &str = "vramshare.io/gpu";
    const CAUSE: &str = "vramshare.io/cause";
    const FIX: &str = "vramshare.io/fix";

    pub fn from_annotations(annotations: &BTreeMap<String, String>) -> Self {
        let value = |key| annotations.get(key).cloned();
        Self { gpu: value(Self::GPU), cause: value(Self::CAUSE), fix: value(Self::FIX) }
    }

    pub fn into_annotations(self) -> BTreeMap<String, String> {
        let entries = [(Self::GPU, self.gpu), (Self::CAUSE, self.cause), (Self::FIX, self.fix)];
        entries.into_iter().filter_map(|(key, value)| Some((key.into(), value?))).collect()
    }
}
