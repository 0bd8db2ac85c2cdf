//! Under the kill switch no hook runs, so the daemon gives each new container's cgroup an entry without limits. Otherwise
//! it could inherit an ended container's, and the driver would not count its memory for when enforcement returns.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::Result;
use vramshare_api::policy::Enforcement;
use vramshare_enforce::account::Account;
use vramshare_enforce::cgroup::Cgroup;

use super::{TICK, marked};
use crate::daemon::{LOCK_PATIENCE, Node, blocking};

/// A container's cgroup, and a GPU.
type Cleared = HashSet<(Cgroup, String)>;

pub async fn clear_while_switched_off(node: Arc<Node>) {
    let (mut settings, mut cleared) = (node.settings.clone(), Cleared::new());
    while settings.wait_for(|settings| settings.policy.enforcement == Enforcement::Off).await.is_ok() {
        let (node, before) = (node.clone(), cleared.clone());
        match blocking(move || clear_new_containers(&node, &before)).await {
            Ok(now) => cleared = now,
            Err(error) => tracing::debug!("cannot look for inherited limits: {error:#}"),
        }
        tokio::time::sleep(TICK).await;
    }
}

/// Returns those of the running containers that are now known to be clear.
fn clear_new_containers(node: &Node, before: &Cleared) -> Result<Cleared> {
    let mut cleared = Cleared::new();
    let any_held = node.holds.borrow().keys().next().cloned();
    if !any_held.map_or(Ok(false), |gpu| node.nvml(&gpu).has_limit_calls())? {
        return Ok(cleared);
    }
    for container in marked::all(&node.config)? {
        let Ok(cgroup) = Cgroup::at(container.cgroup) else { continue };
        for (uid, index) in &container.shares {
            let gpu = node.book.blocking_lock().record(uid).and_then(|it| Some(it.grants.get(*index)?.gpu.clone()));
            let Some(pair) = gpu.map(|gpu| (cgroup.clone(), gpu)) else { continue };
            if before.contains(&pair) || clear(node, &cgroup, &pair.1).is_ok() {
                cleared.insert(pair);
            }
        }
    }
    Ok(cleared)
}

/// Under the GPU's lock, so that it cannot undo a limit that was set as enforcement returned.
fn clear(node: &Node, cgroup: &Cgroup, gpu: &str) -> Result<()> {
    let (account, nvml) = (Account::new(&node.config.run_dir, gpu), node.nvml(gpu));
    let locked = account.lock(&nvml, LOCK_PATIENCE)?;
    if locked.holders.running.iter().any(|holder| holder.cgroup == *cgroup && holder.is_limited_by_cgroup()) {
        return Ok(());
    }
    nvml.clear_limits(gpu, &cgroup.path)
}
