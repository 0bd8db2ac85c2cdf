//! A privileged container is given every device of the node. This leaves it only its own GPUs, as any other has.
//!
//! NVIDIA's libraries pass over a GPU whose node they cannot open. The container could undo the mounts, and the watchdog
//! stops it if it then takes another's memory.

use std::path::PathBuf;

use anyhow::{Context, Result};
use rustix::fs::{StatVfsMountFlags, fstatvfs};
use vramshare_enforce::startup::DetachedMount;

use crate::oci::{DeviceRule, State};

const NVIDIA_MAJOR: i64 = 195;

/// `minors` are those of all the GPUs that we manage on the node.
pub fn hide_other_gpus(minors: &[u32], state: &State) -> Result<()> {
    let hidden = minors_to_hide(minors, state.config()?.device_rules());
    if hidden.is_empty() {
        return Ok(());
    }
    let startup = state.startup()?;
    startup.inside(|inside| {
        for node in hidden.iter().map(|minor| PathBuf::from(format!("/dev/nvidia{minor}"))) {
            // Another claim's hook may have hidden it. And a volume may be the host's `/dev`, which must stay as it is.
            if let Ok(found) = startup.root.find_without_following(&node)
                && !fstatvfs(&found)?.f_flag.contains(StatVfsMountFlags::NODEV)
                && !startup.reaches_the_host(&found)?
            {
                let same_node = DetachedMount::of(&found)?;
                inside.cover(&node, same_node).with_context(|| format!("cannot hide {}", node.display()))?;
            }
        }
        Ok(())
    })
}

/// The runtime adds a rule for each GPU that a claim or a device plugin has given it, even beside one that allows all.
fn minors_to_hide(minors: &[u32], rules: &[DeviceRule]) -> Vec<u32> {
    let allowed = || rules.iter().filter(|rule| rule.allow);
    let is_privileged = allowed().any(|rule| rule.major.is_none_or(|major| major < 0));
    let is_own =
        |minor: u32| allowed().any(|rule| (rule.major, rule.minor) == (Some(NVIDIA_MAJOR), Some(minor.into())));
    minors.iter().copied().filter(|&minor| is_privileged && !is_own(minor)).collect()
}
