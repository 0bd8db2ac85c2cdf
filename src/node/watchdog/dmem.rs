//! With the kernel's dmem controller, the driver adds a soft limit to every ancestor cgroup, and there it stays after
//! the container's cgroup is gone.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::path::Path;

use anyhow::Result;
use vramshare_enforce::{cgroup, files};

/// Brings each ancestor of an ended cgroup back to the sum of its live children, on the GPU at `pci_address`.
pub fn settle(ended: &Path, pci_address: Option<&str>) -> Result<()> {
    let Some(pci_address) = pci_address else { return Ok(()) };
    for directory in ended.ancestors().skip(1).take_while(|ancestor| ancestor.starts_with(cgroup::ROOT)) {
        let Some((region, amount)) = soft_limit(directory, pci_address) else { continue };
        let children = files::names_in(directory)?;
        let sum: u64 =
            children.iter().filter_map(|child| soft_limit(&directory.join(child), pci_address)).map(|(_, it)| it).sum();
        if sum < amount {
            // The kernel takes each write as a change to the region that it names.
            OpenOptions::new()
                .append(true)
                .open(directory.join("dmem.min"))?
                .write_all(format!("{region} {sum}\n").as_bytes())?;
        }
    }
    Ok(())
}

/// From a line such as `nvidia/00000000:1b:00.0/vidmem 42949672960`.
fn soft_limit(cgroup: &Path, pci_address: &str) -> Option<(String, u64)> {
    let (text, suffix) = (fs::read_to_string(cgroup.join("dmem.min")).ok()?, format!("{pci_address}/vidmem"));
    let mut lines = text.lines().filter_map(|line| line.split_once(' '));
    let (region, amount) =
        lines.rfind(|(region, _)| region.starts_with("nvidia/") && region.to_ascii_lowercase().ends_with(&suffix))?;
    Some((region.into(), amount.parse().ok()?))
}
