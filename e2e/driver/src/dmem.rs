//! The `dmem.min` files of the kernel's dmem controller, each kept under the inode of its cgroup.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use sim_driver::Gpu;

use crate::memacct::lineage;
use crate::root::Root;

/// As `osCgroupRegisterRegion` in `os.c` names it.
pub fn region(gpu: &Gpu) -> String {
    format!("nvidia/00000000:{:02X}:00.0/vidmem", gpu.pci_bus)
}

/// Writing a line to the real file changes only that region, so in this one the last line for a region counts.
pub fn soft_limit_file(root: &Root, cgroup: &Path) -> PathBuf {
    root.kernel_files().join(format!("dmem.min.{}", cgroup.metadata().map_or(0, |metadata| metadata.ino())))
}

/// Adds `change` bytes to a cgroup's soft limit and to that of every ancestor, where it stays when the cgroup goes.
/// NVML does this, not the kernel; the source is NVIDIA's page "MPS v3 Memory Partitioning".
pub fn add_to_soft_limits(root: &Root, cgroup: &Path, gpu: &Gpu, change: i128) {
    let region = region(gpu);
    for file in lineage(cgroup).map(|cgroup| soft_limit_file(root, cgroup)) {
        let text = fs::read_to_string(&file).unwrap_or_default();
        let old = text.lines().filter_map(|line| line.strip_prefix(&region)).next_back();
        let old: i128 = old.map_or(0, |amount| amount.trim().parse().unwrap());
        fs::write(file, format!("{text}{region} {}\n", (old + change).max(0))).unwrap();
    }
}
