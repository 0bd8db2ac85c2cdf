//! Keeps NVML away from the GPUs that we have no business with.
//!
//! `nvmlInit` opens every GPU and holds it until `nvmlShutdown`. That can take seconds for each idle one, and no open GPU
//! can be reset. NVML has no way to choose, but it leaves out the GPUs that it may not open, as in a container.

use std::fs;
use std::path::PathBuf;

use rustix::mount::{MountFlags, MountPropagationFlags, mount_bind, mount_change, mount_remount};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use crate::startup::on_own_thread;

/// Runs `start` on a thread that can open no GPU but these. Where that cannot be arranged, it can open all.
pub fn hidden_from<T: Send>(gpus: &[String], start: impl FnOnce() -> T + Send) -> T {
    let others = other_device_nodes(gpus).unwrap_or_default();
    if others.is_empty() {
        return start();
    }
    on_own_thread(|| {
        let _ = forbid(&others);
        start()
    })
}

/// `None` unless the driver lists all of `gpus`, since any node could then be one of theirs.
fn other_device_nodes(gpus: &[String]) -> Option<Vec<PathBuf>> {
    let (mut others, mut not_found) = (Vec::new(), gpus.to_vec());
    for directory in fs::read_dir("/proc/driver/nvidia/gpus").ok()? {
        let text = fs::read_to_string(directory.ok()?.path().join("information")).ok()?;
        let field = |name| text.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
        match field("GPU UUID:").filter(|uuid| gpus.iter().any(|gpu| gpu == uuid)) {
            Some(uuid) => not_found.retain(|gpu| gpu != uuid),
            None => others.push(format!("/dev/nvidia{}", field("Device Minor:")?).into()),
        }
    }
    not_found.is_empty().then_some(others)
}

/// Gives the thread mounts of its own, in which these nodes are there but cannot be opened.
fn forbid(nodes: &[PathBuf]) -> rustix::io::Result<()> {
    // SAFETY: the thread keeps sharing its descriptors.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }?;
    // Otherwise the mounts below would show on the host.
    mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    for node in nodes.iter().filter(|node| node.exists()) {
        mount_bind(node, node)?;
        mount_remount(node, MountFlags::BIND | MountFlags::NODEV, "")?;
    }
    Ok(())
}
