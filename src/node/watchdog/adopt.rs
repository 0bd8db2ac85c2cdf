//! Limits containers that no hook registered, such as those that started while enforcement was off.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use vramshare_api::Mib;
use vramshare_api::report::Reason;
use vramshare_core::prepared::{PreparedClaim, Resources};
use vramshare_enforce::cgroup::Cgroup;
use vramshare_enforce::container::{ConsumerShare, ContainerName};
use vramshare_enforce::files;
use vramshare_enforce::gpu_state::GpuStateDir;
use vramshare_enforce::locked_gpu::LockedGpu;
use vramshare_enforce::mechanism::{Limiter, Place};
use vramshare_enforce::nvml::Nvml;

use super::handles::Handles;
use crate::config::LOCK_TIMEOUT;
use crate::events::{Events, Notice};
use crate::inputs::containers::RunningContainer;

const NO_FURTHER_CONSUMER: &str =
    "its claim allows no further consumer, so nothing is reserved for it. Give it a claim of its own";
const NO_MECHANISM: &str =
    "its allocations are not limited until it restarts, and it is stopped if it stays above its ceiling. Restart it";

/// For one GPU.
pub struct Adopter<'a> {
    pub handles: &'a Handles,
    pub events: &'a Events,
    pub directory: &'a GpuStateDir,
    pub nvml: &'a Nvml,
}

impl Adopter<'_> {
    /// Registers those of the container's shares of this GPU that are not registered yet.
    pub fn adopt(&self, container: &RunningContainer) -> Result<()> {
        for (uid, index) in &container.shares {
            let Some(claim) = self.handles.claim(uid) else { continue };
            let Some(device) = claim.devices.get(*index) else { continue };
            if let Some(resources) = device.resources
                && device.gpu == self.directory.gpu
            {
                self.adopt_share(container, &claim, *index, resources)?;
            }
        }
        Ok(())
    }

    fn adopt_share(
        &self,
        container: &RunningContainer,
        claim: &PreparedClaim,
        index: usize,
        resources: Resources,
    ) -> Result<()> {
        // It may have ended since it was found.
        let Ok(cgroup) = Cgroup::at(container.cgroup.clone()) else { return Ok(()) };
        let mut share =
            ConsumerShare::new(&claim.uid, index, resources.per_consumer(), self.limiter(container, claim)?);

        let mut locked = LockedGpu::lock(self.directory, self.nvml, Some(LOCK_TIMEOUT))?;
        let running = &locked.containers.running;
        if running.iter().any(|known| known.cgroup.path.starts_with(&cgroup.path) && known.holds(&share)) {
            return Ok(());
        }
        let complaint = if locked.other_consumers(&cgroup, &share).len() >= resources.consumers as usize {
            // This container can only borrow, since the share's reservation is spoken for.
            share.bounds.request = Mib(0);
            Some(NO_FURTHER_CONSUMER)
        } else if share.limiter.mechanism().is_none() {
            Some(NO_MECHANISM)
        } else {
            None
        };
        let name = self.name_of(container, &claim.namespace);
        locked.register_running(&name, &cgroup, share)?;
        locked.rebalance()?;

        tracing::info!(claim = claim.full_name(), pod = format!("{}/{}", name.namespace, name.pod), "adopted {name}");
        if let Some(complaint) = complaint {
            let message = format!("Container {:?} started while enforcement was off: {complaint}.", name.container);
            let notice = Notice::new(Reason::RestartNeeded, message);
            self.events.on_pod(&name.namespace, &name.pod, &name.pod_uid, notice);
        }
        Ok(())
    }

    fn limiter(&self, container: &RunningContainer, claim: &PreparedClaim) -> Result<Limiter> {
        let uuid = &self.directory.gpu;
        let inventory = self.handles.inputs.snapshot().inventory;
        let gpu = inventory.gpu(uuid).with_context(|| format!("{uuid} has not been discovered yet"))?;
        let place = Place { plugin_directory: &self.handles.paths.plugin_dir(), claim: &claim.uid, gpu: uuid };
        let root = PathBuf::from(format!("/proc/{}/root", container.pid));
        Limiter::detect(gpu, place, &root, &container.mount_points)
    }

    /// The kubelet names a pod's log directory `<namespace>_<name>_<UID>`, which spares us the right to read pods.
    fn name_of(&self, container: &RunningContainer, namespace: &str) -> ContainerName {
        let directories = files::names_in(&self.handles.paths.mounted(Path::new("/var/log/pods"))).unwrap_or_default();
        let prefix = format!("{namespace}_");
        let suffix = format!("_{}", container.pod_uid);
        let pod = directories.iter().find_map(|name| name.strip_prefix(&prefix)?.strip_suffix(&suffix));
        ContainerName {
            namespace: namespace.into(),
            pod: pod.unwrap_or(&container.pod_uid).into(),
            pod_uid: container.pod_uid.clone(),
            container: container.name.clone(),
        }
    }
}
