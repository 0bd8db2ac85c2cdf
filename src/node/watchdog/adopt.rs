//! Makes holders of containers that no hook registered, such as those that started while enforcement was off.

use std::path::Path;

use anyhow::Result;
use vramshare_api::report::Reason;
use vramshare_api::{Mib, Mode};
use vramshare_enforce::account::Account;
use vramshare_enforce::cgroup::Cgroup;
use vramshare_enforce::files;
use vramshare_enforce::holder::{Container, Limiter, Part};
use vramshare_enforce::interposer_files::InterposerFiles;
use vramshare_enforce::nvml::Nvml;
use vramshare_enforce::share::{Share, claim_directory};

use super::marked::Marked;
use crate::claims::record::Record;
use crate::daemon::{LOCK_PATIENCE, Node};

pub fn adopt(node: &Node, account: &Account, nvml: &Nvml, containers: Vec<Marked>) -> Result<()> {
    for marked in &containers {
        for (uid, index) in &marked.shares {
            let Some(record) = node.book.blocking_lock().record(uid).cloned() else { continue };
            let share = record.grants.get(*index).and_then(|grant| grant.share(*index, Mode::Cgroup));
            if let Some(share) = share.filter(|share| share.gpu == account.gpu) {
                adopt_one(node, account, nvml, marked, &record, &share)?;
            }
        }
    }
    Ok(())
}

fn adopt_one(
    node: &Node,
    account: &Account,
    nvml: &Nvml,
    marked: &Marked,
    record: &Record,
    share: &Share,
) -> Result<()> {
    let Ok(cgroup) = Cgroup::at(marked.cgroup.clone()) else { return Ok(()) };
    let takes_cgroup_limits = node.inventory.borrow().gpu(&share.gpu).map(|gpu| gpu.cgroup_refusal.is_none());
    let files = || {
        let root = format!("/proc/{}/root", marked.pid);
        InterposerFiles::new(&claim_directory(&node.config.plugin_dir(), &record.uid), &share.gpu, Path::new(&root))
    };
    let limiter = match takes_cgroup_limits {
        _ if marked.has_library => Limiter::Interposer(files()?),
        Some(true) => Limiter::Cgroup,
        Some(false) => Limiter::Watchdog,
        None => anyhow::bail!("{} has not been discovered yet", share.gpu),
    };
    let mut part = Part::of(&record.uid, share, limiter);

    let mut locked = account.lock(nvml, LOCK_PATIENCE)?;
    let mut holders = locked.holders.running.iter().filter(|holder| holder.cgroup.path.starts_with(&cgroup.path));
    if holders.any(|holder| holder.parts.iter().any(|held| held.is_of_same_share(&part))) {
        return Ok(());
    }
    let complaint = if locked.fellow_consumers(&cgroup, &part).len() >= share.consumers as usize {
        // The share's reservation is spoken for, so this container can only borrow.
        part.request = Mib(0);
        Some("its claim allows no further consumer, so nothing is reserved for it. Give it a claim of its own")
    } else {
        (part.limiter == Limiter::Watchdog).then_some(
            "its allocations are not limited until it restarts, and it is stopped if it stays above its ceiling. Restart it",
        )
    };
    let container = identify(node, marked, &record.namespace);
    locked.admit_running(&container, &cgroup, part);
    locked.settle()?;
    tracing::info!(
        claim = record.full_name(),
        pod = format!("{}/{}", container.namespace, container.pod),
        "adopted {container}"
    );
    if let Some(complaint) = complaint {
        let message = format!("Container {:?} started while enforcement was off: {complaint}.", container.name);
        node.events.on_pod(&container.namespace, &container.pod, &container.pod_uid, Reason::RestartNeeded, message);
    }
    Ok(())
}

/// The kubelet names a pod's log directory `<namespace>_<name>_<UID>`, which spares us the right to read pods.
fn identify(node: &Node, marked: &Marked, namespace: &str) -> Container {
    let directories = files::names_in(&node.config.mounted(Path::new("/var/log/pods"))).unwrap_or_default();
    let suffix = format!("_{}", marked.pod_uid);
    let pod =
        directories.iter().find_map(|name| name.strip_prefix(namespace)?.strip_prefix('_')?.strip_suffix(&suffix));
    let pod = pod.unwrap_or(&marked.pod_uid).into();
    Container { namespace: namespace.into(), pod, pod_uid: marked.pod_uid.clone(), name: marked.name.clone() }
}
