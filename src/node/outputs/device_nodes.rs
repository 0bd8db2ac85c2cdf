//! Gives the host's `/dev` the device nodes that exist only in a driver root, as under the GPU Operator.
//!
//! A runtime cannot make nodes in a user namespace. It mounts the host's node of the same path instead, and an OCI spec
//! has no way to name another.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, chown};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use rustix::fs::{CWD, FileType, Mode, mknodat};
use tokio::sync::watch;

use crate::cdi::DeviceNode;
use crate::config::Paths;
use crate::inputs::inventory::{DriverEdits, Inventory};
use crate::tasks::blocking;

const CHECK_EVERY: Duration = Duration::from_secs(30);

pub async fn run(paths: Arc<Paths>, mut inventory: watch::Receiver<Arc<Inventory>>) -> Result<()> {
    let mut reported = Vec::new();
    loop {
        let (paths, edits) = (paths.clone(), inventory.borrow_and_update().edits.clone());
        let failures = blocking(move || Ok(copy_all(&paths, &edits))).await?;
        // Only pods with `hostUsers: false` need them, so the node stays ready.
        for failure in failures.iter().filter(|failure| !reported.contains(*failure)) {
            tracing::warn!("GPU pods with `hostUsers: false` cannot start: {failure}");
        }
        reported = failures;
        if let Ok(changed) = tokio::time::timeout(CHECK_EVERY, inventory.changed()).await {
            changed?;
        }
    }
}

/// Gives what failed.
fn copy_all(paths: &Paths, edits: &DriverEdits) -> Vec<String> {
    let nodes = edits.by_gpu.values().chain([&edits.common]).flat_map(|edits| &edits.device_nodes);
    let copy = |node: &DeviceNode| {
        let error = copy_node(&paths.mounted(node.on_host()), &paths.mounted(&node.path)).err()?;
        Some(format!("cannot make {} on the host: {error}", node.path.display()))
    };
    nodes.filter(|node| is_under_another_root(node)).filter_map(copy).collect()
}

/// A spec that gives a device another name in containers must not change what that name means on the host.
fn is_under_another_root(node: &DeviceNode) -> bool {
    let is_same_name = |name| node.on_host().ends_with(Path::new("dev").join(name));
    node.on_host() != node.path && node.path.strip_prefix("/dev").is_ok_and(is_same_name)
}

fn copy_node(source: &Path, target: &Path) -> io::Result<()> {
    let device = |path: &Path| path.metadata().ok().filter(|found| found.file_type().is_char_device());
    // Prepare reports a node that is missing from the driver root.
    let Some(original) = device(source) else { return Ok(()) };
    match device(target) {
        Some(copy) if copy.rdev() == original.rdev() => return Ok(()),
        // A reloaded driver may have other numbers.
        Some(_) => fs::remove_file(target)?,
        None => target.parent().map_or(Ok(()), fs::create_dir_all)?,
    }
    mknodat(CWD, target, FileType::CharacterDevice, Mode::empty(), original.rdev())?;
    chown(target, Some(original.uid()), Some(original.gid()))?;
    fs::set_permissions(target, Permissions::from_mode(original.mode()))
}
