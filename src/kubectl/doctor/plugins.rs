//! Checks that nothing else hands out a node's GPUs.

use vramshare_api::device_name;

use super::node::GpuNode;
use crate::finding::{Finding, Level};
use crate::slices::{SliceDevice, SliceSpec};

const NVIDIA_DRA_DRIVER: &str = "gpu.nvidia.com";

pub fn check(node: &GpuNode) -> Finding {
    const FIX: &str = "Switch it off on these nodes (with the GPU Operator: devicePlugin.enabled=false), or keep \
                       vramshare off them with the chart's nodeSelector.";
    let rivals = rivals(node).join(" and ");
    if rivals.is_empty() {
        if node.other_slices.is_none() {
            return Level::Unknown
                .of("plugins", "other DRA drivers cannot be seen.")
                .fix("Run this with the right to list ResourceSlices.");
        }
        return Level::Ok.of("plugins", "no other plugin hands out the GPUs.");
    }
    if node.published().is_empty() {
        return Level::Warn.of("plugins", format!("the GPUs are handed out by {rivals}.")).fix(FIX);
    }
    Level::Fail.of("plugins", format!("the same GPUs are handed out by {rivals}, so no reservation holds.")).fix(FIX)
}

/// Who else hands out this node's GPUs.
pub fn rivals(node: &GpuNode) -> Vec<String> {
    let mut rivals = Vec::new();
    let allocatable = node.object.status.iter().flat_map(|status| status.allocatable.iter().flatten());
    for (resource, amount) in allocatable {
        if resource.starts_with("nvidia.com/") && amount.0 != "0" {
            rivals.push(format!("a device plugin for {resource}"));
        }
    }
    for slice in node.other_slices.iter().flatten() {
        if has_same_gpus(slice, node) {
            rivals.push(format!("DRA driver {}", slice.driver));
        }
    }
    rivals.dedup();
    rivals
}

/// Where vramshare publishes no GPU to compare with, any device of NVIDIA's driver counts.
fn has_same_gpus(slice: &SliceSpec, node: &GpuNode) -> bool {
    if node.published().is_empty() {
        return slice.driver == NVIDIA_DRA_DRIVER && !slice.devices.is_empty();
    }
    let mut uuids = slice.devices.iter().filter_map(SliceDevice::uuid);
    uuids.any(|uuid| node.published().iter().any(|gpu| gpu.name == device_name(uuid)))
}
