//! What every mechanism does for a container that it limits.

use std::path::PathBuf;

use anyhow::Result;
use vramshare_api::{Bounds, Mib};
use vramshare_core::allotment::Limits;

use crate::cgroup::Cgroup;
use crate::nvml::Nvml;

/// The driver's own memory is allowed for in no more of a container's processes, since the tenant chooses their number.
const MOST_PROCESSES_ALLOWED_FOR: u64 = 16;

pub fn allowance(for_each: Mib, processes: u64) -> Mib {
    Mib(for_each.0 * processes.min(MOST_PROCESSES_ALLOWED_FOR))
}

pub trait Operations {
    /// Whether memory that a container took before it was registered is never charged.
    fn misses_earlier_memory(&self) -> bool;

    /// Whether its count has all of a container's memory, so that NVML's list is not needed to see a bypass.
    fn cannot_be_bypassed(&self) -> bool;

    /// Puts limits in force, and gives the hard limit that then holds. `bounds` are what the ceiling moves between.
    fn set(&self, target: Target, limits: Limits, bounds: Bounds) -> Result<Option<Mib>>;

    /// The limits in force. What the mechanism does not store is taken from `expected`.
    fn read_back(&self, target: Target, expected: Limits) -> Result<Limits>;

    /// What it has let the container ask the driver for, and the driver has yet to grant.
    fn pending(&self, target: Target) -> Mib;

    /// Combines NVML's process list with what the mechanism has charged.
    fn measure(&self, target: Target, listed: Listed) -> Result<Use>;

    /// By how much a container with this many processes can pass a ceiling although it obeys.
    fn tolerance(&self, processes: u64) -> Mib;

    fn clean_up(&self, ended: Ended) -> Result<()>;
}

/// One container on one GPU.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub nvml: &'a Nvml,
    pub gpu: &'a str,
    pub cgroup: &'a Cgroup,
    /// What it took before it was limited, and the mechanism will never charge.
    pub uncharged: Mib,
}

/// What NVML's process list says of a container.
#[derive(Clone, Copy, Default)]
pub struct Listed {
    pub used: Mib,
    pub processes: u64,
    /// The memory that the list lacks, such as exported or pending memory. A charge can exceed `used` by no more.
    pub unlisted: Mib,
}

/// A container's use, as far as it counts against its ceiling.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Use {
    pub used: Mib,
    /// The part of it that the mechanism does not know of.
    pub uncharged: Mib,
}

#[derive(Clone, Copy)]
pub struct Ended<'a> {
    pub cgroup: &'a Cgroup,
    pub pci_address: Option<&'a str>,
    /// Whether a running container has a limiter equal to this one's.
    pub has_successor: bool,
}

/// What a mechanism is tried on.
#[derive(Clone, Copy)]
pub struct Probe<'a> {
    pub nvml: &'a Nvml,
    pub gpu: &'a str,
    pub usable: Option<Mib>,
    pub driver_version: &'a str,
    /// False where the daemon must not make the driver's limit calls.
    pub may_set_limits: bool,
}

/// A file that a mechanism needs on the host.
pub struct HostFile {
    pub path: PathBuf,
    pub content: &'static [u8],
    pub mode: u32,
}

/// A mount that a mechanism needs in a container.
pub struct Mount {
    pub source: Source,
    pub container_path: PathBuf,
}

pub enum Source {
    /// A file on the host, which the container can read and run.
    Library(PathBuf),
    /// A small tmpfs. Nothing else that we mount can be written, so a container leaves nothing behind on the node.
    Scratch,
}
