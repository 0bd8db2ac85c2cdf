//! The `vramshare.io` API, and the names that all programs of the project share.

pub mod bounds;
#[cfg(feature = "cluster")]
pub mod claim;
#[cfg(feature = "kubelet")]
pub mod kubelet;
#[cfg(feature = "cluster")]
pub mod parameters;
#[cfg(feature = "cluster")]
pub mod policy;
pub mod quantity;
#[cfg(feature = "cluster")]
pub mod quota;
pub mod report;
#[cfg(feature = "cluster")]
pub mod shorthand;

pub use bounds::Bounds;
pub use quantity::Mib;

use serde::{Deserialize, Serialize};

/// The driver's name, and that of the default DeviceClass.
pub const DRIVER: &str = "gpu.vramshare.io";
/// The DeviceClass of MIG instances.
pub const MIG_CLASS: &str = "mig.vramshare.io";
pub const API_VERSION: &str = "vramshare.io/v1alpha1";
/// The capacities of a shared GPU.
pub const MEMORY: &str = "memory";
pub const SHARES: &str = "shares";
/// The attribute with a device's usable memory. One that is offered only whole has no capacity to tell it by.
pub const SIZE: &str = "memoryMiB";
/// The taint of a GPU that takes no new claims.
pub const TAINT: &str = "gpu.vramshare.io/unavailable";

/// How limits are enforced on a GPU: its `enforcement` attribute.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    Cgroup,
    Interposer,
    /// The administrator's switch: shared and counted, with nothing enforced.
    Off,
    /// No limit can be enforced.
    None,
}

impl Mode {
    pub fn enforces(self) -> bool {
        matches!(self, Self::Cgroup | Self::Interposer)
    }
}

impl std::fmt::Display for Mode {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.serialize(formatter)
    }
}

/// Which memory a container may use between its request and its limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "cluster", derive(schemars::JsonSchema))]
pub enum Borrowing {
    /// Only memory that no claim has reserved.
    #[default]
    Unreserved,
    /// Any memory that is not in use. It is taken back under pressure.
    Idle,
}

/// A GPU's name in the ResourceSlice. It follows from the UUID alone, so it never changes.
pub fn device_name(uuid: &str) -> String {
    uuid.to_ascii_lowercase()
}

/// The reverse of [`device_name`].
pub fn device_uuid(name: &str) -> String {
    name.split_once('-').map_or_else(|| name.into(), |(kind, rest)| format!("{}-{rest}", kind.to_ascii_uppercase()))
}
