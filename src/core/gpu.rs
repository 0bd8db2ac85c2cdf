//! A GPU as discovery found it.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Serialize, Serializer};
use vramshare_api::Mib;
use vramshare_api::report::ComputeMode;

use crate::mechanism::Mechanism;

/// A physical GPU or a MIG instance. `None` stands for what NVML cannot tell.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Gpu {
    pub uuid: String,
    /// The GPU that a MIG instance is part of.
    pub parent: Option<String>,
    pub minor: Option<u32>,
    pub product_name: Option<String>,
    pub brand: Option<String>,
    pub architecture: Option<String>,
    pub compute_capability: Option<(i32, i32)>,
    pub pci_address: Option<String>,
    pub pcie_root: Option<String>,
    pub numa_node: Option<i64>,
    pub total: Option<Mib>,
    /// The total less what the driver reserves.
    pub usable: Option<Mib>,
    /// The mechanisms that cannot limit it, each with the reason.
    #[serde(flatten, serialize_with = "one_field_each")]
    pub refusals: BTreeMap<Mechanism, String>,
    pub compute_mode: ComputeMode,
    /// Whether the driver asks for a reset or a reboot.
    pub needs_recovery: Option<bool>,
    pub fault: Option<Fault>,
}

impl Gpu {
    pub fn supports(&self, mechanism: Mechanism) -> bool {
        !self.refusals.contains_key(&mechanism)
    }

    /// Why it cannot serve two claims at once, whatever their memory.
    pub fn why_exclusive(&self) -> Option<String> {
        let reason = "its compute mode is EXCLUSIVE_PROCESS, which admits only one process";
        (self.compute_mode == ComputeMode::ExclusiveProcess).then(|| reason.into())
    }

    /// Its own, or that of the GPU that a MIG instance is part of.
    pub fn physical_uuid(&self) -> &str {
        self.parent.as_ref().unwrap_or(&self.uuid)
    }
}

/// Such as `"cgroupRefusal": null`.
fn one_field_each<S: Serializer>(refusals: &BTreeMap<Mechanism, String>, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(Mechanism::ALL.map(|mechanism| (format!("{mechanism}Refusal"), refusals.get(&mechanism))))
}

/// Why a GPU takes no new claims.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum Fault {
    Lost,
    Xid(u64),
    NeedsRecovery,
    DriverStuck,
    /// The GPU works, but a new container would not get libraries that fit the driver.
    DriverFiles,
    /// The GPU works, but the runtime could not run the hook that limits a new container.
    Hook,
    ComputeProhibited,
}

impl Fault {
    pub fn affects_running_containers(self) -> bool {
        !matches!(self, Self::DriverFiles | Self::Hook | Self::ComputeProhibited)
    }

    /// A claim that the scheduler has placed is still prepared on a GPU that is only suspect.
    pub fn prevents_prepare(self) -> bool {
        !matches!(self, Self::Xid(_) | Self::NeedsRecovery)
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Lost => write!(formatter, "the GPU is lost: NVML no longer reaches it"),
            Self::Xid(xid) => write!(formatter, "the GPU reported fatal Xid {xid}"),
            Self::NeedsRecovery => write!(formatter, "the NVIDIA driver asks for a GPU reset or a reboot"),
            Self::DriverStuck => write!(formatter, "the NVIDIA driver does not answer"),
            Self::DriverFiles => write!(formatter, "the NVIDIA driver's files cannot be given to new containers"),
            Self::Hook => write!(formatter, "the hook that limits new containers does not run on this node"),
            Self::ComputeProhibited => write!(formatter, "its compute mode is PROHIBITED, which admits no process"),
        }
    }
}
