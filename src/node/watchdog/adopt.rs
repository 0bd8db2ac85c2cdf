//! Limits containers that no hook registered on a GPU: those that started while enforcement was off, and privileged ones
//! that use a GPU which is not theirs.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use vramshare_api::Mib;
use vramshare_api::report::Reason;
use vramshare_core::prepared::{Access, PreparedClaim, PreparedDevice, Resources};
use vramshare_enforce::cgroup::Cgroup;
use vramshare_enforce::container::{ConsumerShare, ContainerName};
use vramshare_enforce::files;
use vramshare_enforce::locked_gpu::LockedGpu;
use vramshare_enforce::mechanism::{Limiter, Place};

use super::handles::WatchedGpu;
use crate::events::Notice;
use crate::inputs::containers::RunningContainer;

const NO_FURTHER_CONSUMER: &str =
    "its claim allows no further consumer, so nothing is reserved for it. Give it a claim of its own";
const NO_MECHANISM: &str =
    "its allocations are not limited until it restarts, and it is stopped if it stays above its ceiling. Restart it";

/// One of a claim's devices, in a container that runs.
struct Held<'a> {
    container: &'a RunningContainer,
    claim: Arc<PreparedClaim>,
    index: usize,
}

impl Held<'_> {
    fn device(&self) -> &PreparedDevice {
        &self.claim.devices[self.index]
    }
}

/// Registers those of the containers' shares of this GPU that are not registered yet. One failure spares no other.
pub fn consumers(gpu: &WatchedGpu, containers: &[RunningContainer]) -> Result<()> {
    let mut outcome = Ok(());
    for held in containers.iter().flat_map(|container| devices_of(gpu, container)) {
        if let Some(resources) = held.device().resources
            && held.device().gpu == gpu.uuid()
        {
            outcome = outcome.and(adopt_consumer(gpu, &held, resources));
        }
    }
    outcome
}

/// Of containers that use this GPU, gives a limit of zero to those whose claims have only other GPUs.
pub fn trespassers(gpu: &WatchedGpu, containers: &[RunningContainer]) -> Result<()> {
    let mut outcome = Ok(());
    for container in containers {
        let devices = devices_of(gpu, container);
        let is_elsewhere = |held: &Held| held.device().gpu != gpu.uuid() && held.device().access != Access::Admin;
        // A device whose claim is unknown could be this GPU.
        if devices.len() == container.shares.len() && devices.iter().all(is_elsewhere) {
            outcome = outcome.and(adopt_trespasser(gpu, &devices[0]));
        }
    }
    outcome
}

fn devices_of<'a>(gpu: &WatchedGpu, container: &'a RunningContainer) -> Vec<Held<'a>> {
    let held = |(uid, index): &(String, usize)| {
        let claim = gpu.handles.claim(uid).filter(|claim| *index < claim.devices.len())?;
        Some(Held { container, claim, index: *index })
    };
    container.shares.iter().filter_map(held).collect()
}

fn adopt_consumer(gpu: &WatchedGpu, held: &Held, resources: Resources) -> Result<()> {
    let Held { claim, index, .. } = held;
    let Some((mut locked, cgroup)) = lock_if_unregistered(gpu, held)? else { return Ok(()) };
    let inventory = gpu.handles.inputs.snapshot().inventory;
    let found = inventory.gpu(gpu.uuid()).with_context(|| format!("{} has not been discovered yet", gpu.uuid()))?;
    let plugin_directory = &gpu.handles.paths.plugin_dir();
    let claims = held.container.shares.iter().map(|(uid, _)| uid);
    let limiter =
        Limiter::detect(found, claims.map(|claim| Place { plugin_directory, claim, gpu: gpu.uuid(), cgroup: &cgroup }));
    let mut share = ConsumerShare::new(&claim.uid, *index, resources.per_consumer(), limiter);

    let others = locked.containers.other_consumers(&cgroup, &claim.uid, *index);
    let complaint = if others.len() >= resources.consumers as usize {
        // This container can only borrow, since the share's reservation is spoken for.
        share.bounds.request = Mib(0);
        Some(NO_FURTHER_CONSUMER)
    } else if share.limiter.mechanism().is_none() {
        Some(NO_MECHANISM)
    } else {
        None
    };
    let name = name_of(gpu, held);
    tracing::info!(claim = claim.full_name(), pod = format!("{}/{}", name.namespace, name.pod), "adopting {name}");
    locked.adopt(&name, &cgroup, share)?;
    if let Some(complaint) = complaint {
        let message = format!("Container {:?} started while enforcement was off: {complaint}.", name.container);
        let notice = Notice::new(Reason::RestartNeeded, message);
        gpu.reporters.events.on_pod(&name.namespace, &name.pod, &name.pod_uid, notice);
    }
    Ok(())
}

fn adopt_trespasser(gpu: &WatchedGpu, held: &Held) -> Result<()> {
    let Some((mut locked, cgroup)) = lock_if_unregistered(gpu, held)? else { return Ok(()) };
    let name = name_of(gpu, held);
    tracing::warn!(gpu = gpu.uuid(), "{name} uses this GPU, and none of its claims has it");
    locked.adopt(&name, &cgroup, ConsumerShare::of_trespasser(&held.claim.uid, held.index))
}

/// `None` also for a container that has ended since it was found.
fn lock_if_unregistered<'a>(gpu: &'a WatchedGpu, held: &Held) -> Result<Option<(LockedGpu<'a>, Cgroup)>> {
    let Ok(cgroup) = Cgroup::at(held.container.cgroup.clone()) else { return Ok(None) };
    let locked = gpu.lock()?;
    let mut within = locked.containers.running.iter().filter(|known| known.cgroup.path.starts_with(&cgroup.path));
    let is_registered = within.any(|known| known.holds(&held.claim.uid, held.index));
    Ok((!is_registered).then_some((locked, cgroup)))
}

/// The kubelet names a pod's log directory `<namespace>_<name>_<UID>`, which spares us the right to read pods.
fn name_of(gpu: &WatchedGpu, Held { container, claim, .. }: &Held) -> ContainerName {
    let directories = files::names_in(&gpu.handles.paths.mounted(Path::new("/var/log/pods"))).unwrap_or_default();
    let prefix = format!("{}_", claim.namespace);
    let suffix = format!("_{}", container.pod_uid);
    let pod = directories.iter().find_map(|name| name.strip_prefix(&prefix)?.strip_suffix(&suffix));
    ContainerName {
        namespace: claim.namespace.clone(),
        pod: pod.unwrap_or(&container.pod_uid).into(),
        pod_uid: container.pod_uid.clone(),
        container: container.name.clone(),
    }
}
