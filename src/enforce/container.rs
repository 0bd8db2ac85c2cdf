//! A container that holds shares of one GPU, as it is stored.
//!
//! Two releases rewrite these entries during an upgrade, so each keeps the fields of a container and of a share that it
//! does not know.

use std::fmt;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use vramshare_api::{Bounds, Mib};
use vramshare_core::allotment::{Allotment, ContainerId, Limits};
use vramshare_core::gpu_config::GpuConfig;
use vramshare_core::prepared::share_key;

use crate::cgroup::Cgroup;
use crate::mechanism::Limiter;
use crate::mechanism::operations::{Listed, Operations, Target, Use};
use crate::nvml::Nvml;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ContainerName {
    pub namespace: String,
    pub pod: String,
    pub pod_uid: String,
    #[serde(rename = "name")]
    pub container: String,
}

impl fmt::Display for ContainerName {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "container {:?} of pod {:?}", self.container, format!("{}/{}", self.namespace, self.pod))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LimitedContainer {
    #[serde(rename = "container")]
    pub name: ContainerName,
    pub cgroup: Cgroup,
    #[serde(rename = "parts")]
    pub shares: Vec<ConsumerShare>,
    /// This and the next are those of its [`Allotment`].
    pub limits: Option<Limits>,
    #[serde(rename = "allowed")]
    pub grandfathered: Mib,
    /// For a container that ran before it was limited: how much of its memory the mechanism does not charge.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub uncharged: Option<Mib>,
    #[serde(flatten)]
    unknown: Map<String, Value>,
}

/// One consumer's part of a share.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ConsumerShare {
    pub claim: String,
    pub index: usize,
    #[serde(flatten)]
    pub bounds: Bounds,
    pub limiter: Limiter,
    #[serde(flatten)]
    unknown: Map<String, Value>,
}

impl ConsumerShare {
    pub fn new(claim: &str, index: usize, bounds: Bounds, limiter: Limiter) -> Self {
        Self { claim: claim.into(), index, bounds, limiter, unknown: Map::new() }
    }

    pub fn is_of_same_share(&self, other: &Self) -> bool {
        self.claim == other.claim && self.index == other.index
    }

    /// What the GPU's config says that it should have.
    pub fn desired_bounds(&self, config: &GpuConfig) -> Bounds {
        let Some(resources) = config.shares.get(&share_key(&self.claim, self.index)) else { return self.bounds };
        let desired = resources.per_consumer();
        // A container beyond the share's consumers has no request, and never gets one.
        if self.bounds.request == Mib(0) { Bounds { request: Mib(0), ..desired } } else { desired }
    }
}

impl LimitedContainer {
    pub fn new(name: ContainerName, cgroup: Cgroup) -> Self {
        Self {
            name,
            cgroup,
            shares: Vec::new(),
            limits: None,
            grandfathered: Mib(0),
            uncharged: None,
            unknown: Map::new(),
        }
    }

    pub fn id(&self) -> ContainerId {
        ContainerId(self.cgroup.inode)
    }

    pub fn bounds(&self) -> Bounds {
        self.shares.iter().map(|share| share.bounds).sum()
    }

    pub fn allotment(&self) -> Allotment {
        Allotment { bounds: self.bounds(), limits: self.limits, grandfathered: self.grandfathered }
    }

    pub fn ceiling(&self) -> Option<Mib> {
        self.limits?.hard
    }

    pub fn holds(&self, share: &ConsumerShare) -> bool {
        self.shares.iter().any(|own| own.is_of_same_share(share))
    }

    pub fn needs_resize(&self, config: &GpuConfig) -> bool {
        self.shares.iter().any(|share| share.bounds != share.desired_bounds(config))
    }

    /// Each once, with the best mechanism last.
    pub fn limiters(&self) -> Vec<&Limiter> {
        let mut limiters: Vec<&Limiter> = self.shares.iter().map(|share| &share.limiter).collect();
        limiters.retain(|limiter| limiter.mechanism().is_some());
        limiters.sort_by_key(|limiter| std::cmp::Reverse(limiter.mechanism()));
        limiters.dedup();
        limiters
    }

    /// Puts limits in force through every limiter, and gives the hard limit that then holds.
    pub fn set(&self, nvml: &Nvml, gpu: &str, limits: Limits, config: &GpuConfig) -> Result<Option<Mib>> {
        let bounds = self.bounds().capped(config.max_limit_ratio);
        let mut in_force = limits.hard;
        for operations in self.limiters().into_iter().filter_map(Limiter::operations) {
            in_force = operations.set(self.target(nvml, gpu), limits, bounds)?;
        }
        Ok(in_force)
    }

    /// The limits as its mechanism has them, or `None` if it has no mechanism.
    pub fn read_back(&self, nvml: &Nvml, gpu: &str) -> Result<Option<Limits>> {
        let Some(operations) = self.best_mechanism() else { return Ok(None) };
        operations.read_back(self.target(nvml, gpu), self.limits.unwrap_or_default()).map(Some)
    }

    pub fn measure(&self, nvml: &Nvml, gpu: &str, listed: Listed) -> Result<Use> {
        match self.best_mechanism() {
            Some(operations) => operations.measure(self.target(nvml, gpu), listed),
            None => Ok(Use { used: listed.used, uncharged: Mib(0) }),
        }
    }

    /// Whether its mechanism's tolerance explains this use. Nothing excuses use above its limit.
    pub fn has_obeyed(&self, used: Mib, processes: u64) -> bool {
        let tolerance = self.best_mechanism().map_or(Mib(0), |operations| operations.tolerance(processes));
        used <= self.grandfathered + tolerance && self.bounds().limit.is_none_or(|limit| used <= limit)
    }

    fn best_mechanism(&self) -> Option<&dyn Operations> {
        self.limiters().pop()?.operations()
    }

    fn target<'a>(&'a self, nvml: &'a Nvml, gpu: &'a str) -> Target<'a> {
        Target { nvml, gpu, cgroup: &self.cgroup, uncharged: self.uncharged.unwrap_or_default() }
    }
}
