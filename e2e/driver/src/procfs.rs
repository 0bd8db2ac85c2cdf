//! The files that the driver, and the cgroup controllers that it relies on, add to /proc and /sys.

use std::fs;
use std::io::{self, Seek, Write};
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{MemfdFlags, Mode, OFlags, memfd_create};
use rustix::io::Errno;
use sim_driver::{Accounting, Machine};

use crate::kernel::Kernel;
use crate::memacct::{self, CGROUP_ROOT};
use crate::syscalls::{NVIDIA_MAJOR, UVM_MAJOR};
use crate::{dmem, hardware};

const PREFIXES: [&str; 6] = [
    "/proc/driver/nvidia",
    "/proc/modules",
    "/proc/devices",
    "/sys/module/nvidia",
    "/sys/module/nvidia_uvm",
    "/sys/bus/pci/devices",
];

/// Writes the driver's files under `tree`, in the formats of `nv-procfs.c`.
pub fn lay_out(tree: &Path, machine: &Machine) -> io::Result<()> {
    let write = |path: &str, text: &str| {
        let path = tree.join(path);
        fs::create_dir_all(path.parent().unwrap())?;
        fs::write(path.with_extension("new"), text)?;
        fs::rename(path.with_extension("new"), path)
    };
    write("proc/modules", "nvidia_uvm 1 0 - Live 0x0\nnvidia 1 0 - Live 0x0\n")?;
    let devices = format!("{NVIDIA_MAJOR} nvidia\n{NVIDIA_MAJOR} nvidiactl\n{UVM_MAJOR} nvidia-uvm");
    write("proc/devices", &format!("Character devices:\n{devices}\n\nBlock devices:\n"))?;
    write(
        "proc/driver/nvidia/params",
        "ModifyDeviceFiles: 1\nDeviceFileUID: 0\nDeviceFileGID: 0\nDeviceFileMode: 438\n",
    )?;
    let banner = format!("NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  {}\n", machine.driver_version);
    write("proc/driver/nvidia/version", &banner)?;
    write("sys/module/nvidia/initstate", "live\n")?;
    write("sys/module/nvidia_uvm/initstate", "live\n")?;
    for gpu in &machine.gpus {
        let text = format!("Model: \t\t {}\nGPU UUID: \t {}\nDevice Minor: \t {}\n", gpu.name, gpu.uuid, gpu.minor);
        let address = format!("0000:{:02x}:00.0", gpu.pci_bus);
        write(&format!("proc/driver/nvidia/gpus/{address}/information"), &text)?;
        // Linux's own files for a PCI device, in which nvidia-smi looks it up.
        for (name, value) in hardware::PCI_IDENTITY {
            write(&format!("sys/bus/pci/devices/{address}/{name}"), &format!("{value:#x}\n"))?;
        }
        fs::write(tree.join(format!("sys/bus/pci/devices/{address}/config")), hardware::pci_configuration())?;
    }
    Ok(())
}

/// `None` for a file that is not simulated.
pub fn open(kernel: &mut Kernel, path: &Path, flags: OFlags) -> Option<Result<OwnedFd, Errno>> {
    if PREFIXES.iter().any(|prefix| path.starts_with(prefix)) {
        let simulated = kernel.root.kernel_files().join(path.strip_prefix("/").ok()?);
        return Some(rustix::fs::open(simulated, flags & (OFlags::DIRECTORY | OFlags::PATH), Mode::empty()));
    }
    let name = path.strip_prefix(CGROUP_ROOT).ok()?.file_name()?.to_str()?;
    let back_end = match name {
        "misc.max" => Accounting::Misc,
        "dmem.current" | "dmem.max" | "dmem.min" => Accounting::Dmem,
        _ => return None,
    };
    let cgroup = path.parent()?;
    // A kernel with dmem has misc too. One whose driver does not account has either, to no effect.
    let is_in_kernel = back_end == Accounting::Misc || kernel.machine.accounting == Accounting::Dmem;
    if !is_in_kernel || !cgroup.exists() || !memacct::has_controller(&kernel.machine, cgroup) {
        return Some(Err(Errno::NOENT));
    }
    Some(match name {
        "dmem.min" => rustix::fs::open(dmem::soft_limit_file(&kernel.root, cgroup), flags, Mode::empty()),
        // Only the names of the regions are simulated, not these files' amounts.
        _ => file_with(&kernel.machine.gpus.iter().map(|gpu| dmem::region(gpu) + " 0\n").collect::<String>()),
    })
}

fn file_with(text: &str) -> Result<OwnedFd, Errno> {
    let mut file = fs::File::from(memfd_create("simulated", MemfdFlags::empty())?);
    file.write_all(text.as_bytes()).and_then(|()| file.rewind()).map_err(|_| Errno::IO)?;
    Ok(file.into())
}
