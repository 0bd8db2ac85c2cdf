//! The seam between the mechanisms and everything else. Only this file chooses among them.

mod cgroup;
mod interposer;
mod interposer_files;
mod ledger;
mod loaders;
pub mod operations;
mod preload;

use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use vramshare_core::gpu::Gpu;
use vramshare_core::mechanism::Mechanism;

use crate::cgroup::Cgroup;
use crate::nvml::Nvml;
use crate::share;
use crate::startup::Startup;
use cgroup::CgroupLimit;
use interposer_files::InterposerFiles;
use operations::{HostFile, Mount, Operations, Probe};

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

/// Where a container's files for a share are on the host.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub plugin_directory: &'a Path,
    pub claim: &'a str,
    pub gpu: &'a str,
    pub cgroup: &'a Cgroup,
}

impl Limiter {
    /// Makes what a starting container needs before its first limits. `own` are those of its other shares of the GPU.
    /// `startup` is called only if that is needed.
    pub fn attach<'a>(
        mechanism: Mechanism,
        place: Place,
        own: &[&Self],
        startup: impl FnOnce() -> Result<&'a Startup>,
    ) -> Result<Self> {
        if let Some(&limiter) = own.iter().find(|limiter| limiter.mechanism() == Some(mechanism)) {
            return Ok(limiter.clone());
        }
        match mechanism {
            Mechanism::Cgroup => Ok(Self::Cgroup),
            Mechanism::Interposer => {
                let files = place.interposer_files();
                interposer::attach(&files, place.gpu, startup()?)?;
                Ok(Self::Interposer(files))
            }
        }
    }

    /// For a container that is already running. Its files are in the place of whichever of its claims came first.
    pub fn detect<'a>(gpu: &Gpu, places: impl Iterator<Item = Place<'a>>) -> Self {
        if let Some(files) = places.map(Place::interposer_files).find(InterposerFiles::exist) {
            Self::Interposer(files)
        } else if gpu.supports(Mechanism::Cgroup) {
            Self::Cgroup
        } else {
            Self::Watchdog
        }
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
    fn interposer_files(self) -> InterposerFiles {
        InterposerFiles::new(&share::claim_directory(self.plugin_directory, self.claim).join(self.gpu), self.cgroup)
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
    vec![interposer::host_file(plugin_directory)]
}

pub fn mounts(mechanism: Mechanism, plugin_directory: &Path, gpu: &str) -> Vec<Mount> {
    match mechanism {
        Mechanism::Cgroup => Vec::new(),
        Mechanism::Interposer => interposer::mounts(plugin_directory, gpu).into(),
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
