//! The `dmem.min` files of the kernel's dmem controller, kept in a plain directory tree that mirrors the cgroups.

use std::fs;
use std::path::Path;

/// Adds `change` bytes to a cgroup's soft limit and to that of every ancestor but the root, as the driver does.
pub fn add(tree: &Path, cgroup: &Path, pci_bus: u32, change: i128) {
    let region = format!("nvidia/00000000:{pci_bus:02x}:00.0/vidmem ");
    for cgroup in cgroup.ancestors().filter(|cgroup| !cgroup.as_os_str().is_empty()) {
        let directory = tree.join(cgroup);
        fs::create_dir_all(&directory).unwrap();
        let file = directory.join("dmem.min");
        let text = fs::read_to_string(&file).unwrap_or_default();
        let (ours, others): (Vec<_>, Vec<_>) = text.lines().partition(|line| line.starts_with(&region));
        // Writing one line to the real file changes only that GPU, so here the last line for a GPU counts.
        let old: i128 = ours.last().map_or(0, |line| line[region.len()..].parse().unwrap());
        let others: String = others.iter().map(|line| format!("{line}\n")).collect();
        fs::write(file, format!("{others}{region}{}\n", (old + change).max(0))).unwrap();
    }
}

/// A removed cgroup takes its own files along and leaves its ancestors' amounts as they are.
pub fn remove(tree: &Path, cgroup: &Path) {
    let _ = fs::remove_dir_all(tree.join(cgroup));
}
