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

    /// For a container that uses this GPU, although the claim's device is another.
    pub fn of_trespasser(claim: &str, index: usize) -> Self {
        Self::new(claim, index, Bounds::fixed(Mib(0)), Limiter::Watchdog)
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

    pub fn is_trespassing(&self) -> bool {
        self.bounds().limit == Some(Mib(0))
    }

    pub fn allotment(&self) -> Allotment {
        Allotment { bounds: self.bounds(), limits: self.limits, grandfathered: self.grandfathered }
    }

    pub fn ceiling(&self) -> Option<Mib> {
        self.limits?.hard
    }

    pub fn holds(&self, claim: &str, index: usize) -> bool {
        self.shares.iter().any(|own| own.claim == claim && own.index == index)
    }

    /// Beside any others that it has.
    pub fn give(&mut self, share: ConsumerShare) {
        self.shares.retain(|held| held.claim != share.claim || held.index != share.index);
        self.shares.push(share);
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

    /// Puts the limits of a container in force whose program has yet to run.
    pub fn start_with(&mut self, limits: Limits, nvml: &Nvml, gpu: &str, config: &GpuConfig) -> Result<()> {
        self.set(nvml, gpu, limits, config)?;
        self.limits = Some(limits);
        self.grandfathered = limits.hard.unwrap_or(Mib::MAX);
        Ok(())
    }

    /// The limits as its mechanism has them, or `None` if it has no mechanism.
    pub fn read_back(&self, nvml: &Nvml, gpu: &str) -> Result<Option<Limits>> {
        let Some(operations) = self.best_mechanism() else { return Ok(None) };
        operations.read_back(self.target(nvml, gpu), self.limits.unwrap_or_default()).map(Some)
    }

    /// It is the container's own word, so it counts only as far as the container could really take it.
    pub fn pending(&self, nvml: &Nvml, gpu: &str) -> Mib {
        let pending = self.best_mechanism().map(|operations| operations.pending(self.target(nvml, gpu)));
        pending.unwrap_or_default().min(self.grandfathered)
    }

    pub fn can_bypass_its_limit(&self) -> bool {
        !self.best_mechanism().is_some_and(Operations::cannot_be_bypassed)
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
