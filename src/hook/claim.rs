//! Under Kubernetes: registers the container with each of a claim's shares, and puts its ceilings in force.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use vramshare_api::report::FIX_SEPARATOR;
use vramshare_enforce::cgroup::Cgroup;
use vramshare_enforce::container::{ConsumerShare, ContainerName};
use vramshare_enforce::gpu_state::GpuStateDir;
use vramshare_enforce::locked_gpu::LockedGpu;
use vramshare_enforce::mechanism::{self, Limiter, Place};
use vramshare_enforce::nvml::Nvml;
use vramshare_enforce::share::{self, Share};

use crate::oci::State;

#[derive(Default)]
pub struct Claim {
    /// `namespace/name`.
    pub name: String,
    pub uid: String,
    pub run_directory: PathBuf,
    pub plugin_directory: PathBuf,
    pub shares: Vec<Share>,
    pub only_mounted: bool,
    /// The claim's GPUs on which the container could inherit the limit of an ended one.
    pub gpus_to_clear: Vec<String>,
}

impl Claim {
    pub fn gpus(&self) -> Vec<String> {
        self.shares.iter().map(|share| &share.gpu).chain(&self.gpus_to_clear).cloned().collect()
    }

    pub fn apply(&self, state: &State, nvml: &Nvml) -> Result<()> {
        let is_complete =
            !self.uid.is_empty() && self.run_directory.is_absolute() && self.plugin_directory.is_absolute();
        ensure!(is_complete, "--share and --clear-gpu need --claim-uid, --run-dir and --plugin-dir");
        let cgroup = Cgroup::of_process(state.pid)?;

        for gpu in &self.gpus_to_clear {
            // The hook of another of the container's claims may have set a limit a moment ago.
            let containers = GpuStateDir::new(&self.run_directory, gpu).containers()?;
            mechanism::clear_inherited_limits(nvml, gpu, &cgroup, &containers.limiters_of(&cgroup))?;
        }
        for share in &self.shares {
            if !self.only_mounted || state.has_mount_at(&share::marker(&self.uid, share.index))? {
                self.limit(share, state, &cgroup, nvml)?;
            }
        }
        Ok(())
    }

    fn limit(&self, share: &Share, state: &State, cgroup: &Cgroup, nvml: &Nvml) -> Result<()> {
        let place = Place { plugin_directory: &self.plugin_directory, claim: &self.uid, gpu: &share.gpu };
        let limiter = Limiter::attach(share.mechanism, place, || state.root())?;
        let own = ConsumerShare::new(&self.uid, share.index, share.resources.per_consumer(), limiter);
        let directory = GpuStateDir::new(&self.run_directory, &share.gpu);
        start_nvml_if_needed(&own, &directory, nvml)?;

        // The hook's own timeout ends the wait.
        let mut locked = LockedGpu::lock(&directory, nvml, None)?;
        check_consumers(share, &locked.other_consumers(cgroup, &own))?;
        if let Some(operations) = own.limiter.operations() {
            operations.create()?;
        }
        let namespace = self.name.split('/').next().unwrap_or_default();
        locked.register(&state.container_name(namespace), cgroup, own);
        locked.rebalance()
    }
}

/// NVML starts before the lock is taken, or containers that start together would wait for one another.
fn start_nvml_if_needed(own: &ConsumerShare, directory: &GpuStateDir, nvml: &Nvml) -> Result<()> {
    if own.limiter.operations().is_some_and(|operations| operations.needs_nvml()) {
        return nvml.warm_up(&directory.gpu);
    }
    if own.bounds.may_borrow() || directory.containers()?.running.iter().any(|other| other.bounds().may_borrow()) {
        // Ceilings can be divided without a reading of use, only less generously.
        let _ = nvml.warm_up(&directory.gpu);
    }
    Ok(())
}

fn check_consumers(share: &Share, others: &[ContainerName]) -> Result<()> {
    let consumers = share.resources.consumers;
    if others.len() < consumers as usize {
        return Ok(());
    }
    let names: Vec<String> = others.iter().take(3).map(ContainerName::to_string).collect();
    bail!(
        "its share of {} allows {consumers} container(s) at once and is held by {}{FIX_SEPARATOR}Give each pod its own \
         claim with a ResourceClaimTemplate, give a sidecar a request of its own, use `strategy: Recreate` in a \
         Deployment, or raise `consumers`",
        share.gpu,
        names.join(", ")
    )
}
