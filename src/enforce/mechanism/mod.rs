//! The seam between the mechanisms and everything else. Only this file chooses among them.

mod cgroup;
mod interposer;
mod interposer_files;
pub mod operations;

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use vramshare_core::gpu::Gpu;
use vramshare_core::mechanism::Mechanism;

use crate::cgroup::Cgroup;
use crate::nvml::Nvml;
use cgroup::CgroupLimit;
use interposer_files::InterposerFiles;
use operations::{BindMount, HostFile, Operations, Probe};

/// What limits one container's part of a share. It is stored with the container.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Limiter {
    Cgroup,
    Interposer(InterposerFiles),
    /// The container started without any mechanism, so only the watchdog bounds it.
    Watchdog,
    /// A newer release's. It is kept as it is, and the watchdog bounds the container.
    #[serde(untagged, deserialize_with = "with_unknown_tag")]
    Unknown(Value),
}

/// A damaged entry of a known kind is an error, so that its container is found again instead of keeping a stale ceiling.
fn with_unknown_tag<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Value, D::Error> {
    let value = Value::deserialize(deserializer)?;
    if Mechanism::ALL.iter().any(|mechanism| value.get(mechanism.to_string()).is_some()) {
        return Err(serde::de::Error::custom("the limiter is damaged"));
    }
    Ok(value)
}

/// Where a share's files are on the host.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub plugin_directory: &'a Path,
    pub claim: &'a str,
    pub gpu: &'a str,
}

impl Limiter {
    /// For a container that is starting. `root` gives its root directory, and is called only if that is needed.
    pub fn attach(mechanism: Mechanism, place: Place, root: impl FnOnce() -> Result<PathBuf>) -> Result<Self> {
        Ok(match mechanism {
            Mechanism::Cgroup => Self::Cgroup,
            Mechanism::Interposer => Self::Interposer(InterposerFiles::new(&place.directory(), &root()?)?),
        })
    }

    /// For a container that is already running, with mounts at these paths.
    pub fn detect(gpu: &Gpu, place: Place, root: &Path, mount_points: &[String]) -> Result<Self> {
        let mechanism = if interposer::is_mounted(mount_points) {
            Mechanism::Interposer
        } else if gpu.supports(Mechanism::Cgroup) {
            Mechanism::Cgroup
        } else {
            return Ok(Self::Watchdog);
        };
        Self::attach(mechanism, place, || Ok(root.into()))
    }

    pub fn mechanism(&self) -> Option<Mechanism> {
        match self {
            Self::Cgroup => Some(Mechanism::Cgroup),
            Self::Interposer(_) => Some(Mechanism::Interposer),
            Self::Watchdog | Self::Unknown(_) => None,
        }
    }

    pub fn operations(&self) -> Option<&dyn Operations> {
        match self {
            Self::Cgroup => Some(&CgroupLimit),
            Self::Interposer(files) => Some(files),
            Self::Watchdog | Self::Unknown(_) => None,
        }
    }
}

impl Place<'_> {
    fn directory(self) -> PathBuf {
        crate::share::claim_directory(self.plugin_directory, self.claim).join(self.gpu)
    }
}

/// Fails with the reason if the mechanism cannot limit this GPU.
pub fn probe(mechanism: Mechanism, probe: Probe) -> Result<()> {
    match mechanism {
        Mechanism::Cgroup => cgroup::probe(probe),
        Mechanism::Interposer => interposer::probe(probe),
    }
}

/// The files of all mechanisms.
pub fn host_files(plugin_directory: &Path) -> Vec<HostFile> {
    interposer::host_files(plugin_directory).into()
}

pub fn mounts(mechanism: Mechanism, place: Place) -> Vec<BindMount> {
    match mechanism {
        Mechanism::Cgroup => Vec::new(),
        Mechanism::Interposer => interposer::mounts(place.plugin_directory, &place.directory(), place.gpu).into(),
    }
}

/// Whether a container on this GPU could inherit an ended one's limit. Its own mechanism may overwrite that.
pub fn can_inherit_limits(gpu: &Gpu, own: Option<Mechanism>) -> bool {
    gpu.supports(Mechanism::Cgroup) && own != Some(Mechanism::Cgroup)
}

/// Removes any limit that a cgroup has inherited. `own` are its container's limiters, whose limits must stay.
pub fn clear_inherited_limits(nvml: &Nvml, gpu: &str, cgroup: &Cgroup, own: &[&Limiter]) -> Result<()> {
    if own.contains(&&Limiter::Cgroup) { Ok(()) } else { nvml.clear_limits(gpu, &cgroup.path) }
}
