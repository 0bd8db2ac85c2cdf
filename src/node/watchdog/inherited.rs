//! Under the kill switch no hook runs, so the daemon gives each new container's cgroup an entry without limits. Otherwise
//! it could inherit an ended container's, and the driver would not count its memory for when enforcement returns.

use std::collections::HashSet;

use anyhow::Result;
use vramshare_api::policy::EnforcementSetting;
use vramshare_enforce::cgroup::Cgroup;
use vramshare_enforce::gpu_state::GpuStateDir;
use vramshare_enforce::locked_gpu::LockedGpu;
use vramshare_enforce::mechanism;

use super::gpu::TICK;
use super::handles::Handles;
use crate::config::LOCK_TIMEOUT;
use crate::inputs::containers;
use crate::tasks::blocking;

/// A container's cgroup, and a GPU.
type Cleared = HashSet<(Cgroup, String)>;

pub async fn run(mut handles: Handles) -> Result<()> {
    let mut cleared = Cleared::new();
    loop {
        handles.inputs.settings.wait_for(|settings| settings.policy.enforcement == EnforcementSetting::Off).await?;
        let handles = handles.clone();
        let before = cleared.clone();
        match blocking(move || clear_new_containers(&handles, &before)).await {
            Ok(now) => cleared = now,
            Err(error) => tracing::debug!("cannot look for inherited limits: {error:#}"),
        }
        tokio::time::sleep(TICK).await;
    }
}

/// Gives those of the running containers that are now known to be clear.
fn clear_new_containers(handles: &Handles, before: &Cleared) -> Result<Cleared> {
    let mut cleared = Cleared::new();
    let Some(any_gpu) = handles.claims.borrow().held_gpus().next().cloned() else { return Ok(cleared) };
    if !handles.nvml(&any_gpu).has_limit_calls()? {
        return Ok(cleared);
    }
    for container in containers::all(&handles.paths)? {
        let Ok(cgroup) = Cgroup::at(container.cgroup) else { continue };
        for (uid, index) in &container.shares {
            let Some(claim) = handles.claim(uid) else { continue };
            let Some(device) = claim.devices.get(*index) else { continue };
            let key = (cgroup.clone(), device.gpu.clone());
            if before.contains(&key) || clear(handles, &cgroup, &device.gpu).is_ok() {
                cleared.insert(key);
            }
        }
    }
    Ok(cleared)
}

/// It takes the GPU's lock, so that it cannot undo a limit that was set as enforcement returned.
fn clear(handles: &Handles, cgroup: &Cgroup, gpu: &str) -> Result<()> {
    let directory = GpuStateDir::new(&handles.paths.run_dir, gpu);
    let nvml = handles.nvml(gpu);
    let locked = LockedGpu::lock(&directory, &nvml, LOCK_TIMEOUT)?;
    mechanism::clear_inherited_limits(&nvml, gpu, cgroup, &locked.containers.limiters_of(cgroup))
}
