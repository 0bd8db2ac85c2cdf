//! One look at the GPUs through NVML.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nvml_wrapper::enums::device::{DeviceArchitecture, SampleValue};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::sys_exports::field_id::NVML_FI_DEV_GET_GPU_RECOVERY_ACTION;
use nvml_wrapper::{Device, Nvml};
use vramshare_api::Mib;
use vramshare_enforce::cgroup::Cgroup;
use vramshare_enforce::driver_root::find_library;
use vramshare_enforce::nvml::{self as limits, Limits};

use super::{Discovery, Gpu};

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// The daemon's. Any limit on its own cgroup is left over from an ended container.
    Serve { tries_limits: bool },
    /// A command's, which leaves its cgroup's limits as it found them.
    Look,
}

/// Holds the NVIDIA driver and all its GPUs open.
pub struct Driver {
    nvml: Nvml,
    limits: limits::Nvml,
    purpose: Purpose,
}

impl Driver {
    pub fn open(driver_root: &Path, purpose: Purpose) -> Result<Self> {
        let library = find_library(driver_root)?;
        let nvml = Nvml::builder().lib_path(library.as_os_str()).init().context("cannot start NVML")?;
        Ok(Self { nvml, limits: limits::Nvml::new(driver_root), purpose })
    }

    /// `known` are GPUs found before under this same driver. Of those that passed the trial, only the health is read again.
    pub fn discover(&self, known: &[Gpu]) -> Result<Discovery> {
        let driver_version = self.nvml.sys_driver_version().context("cannot read the driver's version")?;
        let cuda_driver_version = self.limits.cuda_driver_version().ok().map(|it| (it / 1000, it % 1000 / 10));
        let mut found = Discovery { driver_version, cuda_driver_version, gpus: Vec::new(), unreachable: 0 };
        for index in 0..self.nvml.device_count().context("cannot count the GPUs")? {
            let device = self.nvml.device_by_index(index).map_err(Into::into);
            match device.and_then(|device| self.examine(&device, &found.driver_version, known)) {
                Ok(gpus) => found.gpus.extend(gpus),
                Err(error) => {
                    tracing::debug!("GPU {index} cannot be read: {error:#}");
                    found.unreachable += 1;
                }
            }
        }
        found.gpus.sort_by(|a, b| (&a.pci_address, &a.uuid).cmp(&(&b.pci_address, &b.uuid)));
        Ok(found)
    }

    /// The GPU itself or, in MIG mode, its instances.
    fn examine(&self, device: &Device, driver_version: &str, known: &[Gpu]) -> Result<Vec<Gpu>> {
        let (uuid, needs_recovery) = (device.uuid()?, needs_recovery(device));
        if device.mig_mode().is_ok_and(|mode| mode.current != 0) {
            return mig_instances(device, &Gpu { needs_recovery, ..describe(device)? });
        }
        if let Some(gpu) = known.iter().find(|gpu| gpu.uuid == uuid && gpu.cgroup_refusal.is_none()) {
            return Ok(vec![Gpu { needs_recovery, fault: None, ..gpu.clone() }]);
        }
        if self.purpose != Purpose::Look {
            // NVML shows the caller's limit as the GPU's size. Where this fails, so does the trial, with the reason.
            let _ = Cgroup::of_process(std::process::id()).and_then(|own| self.limits.clear_limits(&uuid, &own.path));
        }
        let gpu = describe(device)?;
        let refusal = |trial: Result<()>| trial.err().map(|error| format!("{error:#}"));
        let cgroup_refusal = refusal(self.try_cgroup_limit(&gpu));
        let interposer_refusal = refusal(suits_interposer(&gpu, driver_version));
        Ok(vec![Gpu { needs_recovery, cgroup_refusal, interposer_refusal, ..gpu }])
    }

    /// The version proves nothing: a module option can switch accounting off, and a runtime can leave out the controller.
    /// The daemon's container comes from the same runtime as the others, so its own cgroup stands for theirs.
    fn try_cgroup_limit(&self, gpu: &Gpu) -> Result<()> {
        ensure!(self.purpose != Purpose::Serve { tries_limits: false }, "enforcement is off");
        let (nvml, own) = (&self.limits, Cgroup::of_process(std::process::id())?.path);
        let (before, _) = nvml.limits(&gpu.uuid, &own)?;
        // As high as can be, so that nothing else in this cgroup notices.
        let hard = before.hard.or(gpu.usable).unwrap_or(Mib::gib(1));
        let trial = nvml.set_limits_for_now(&gpu.uuid, &own, Limits { soft: before.soft, hard: Some(hard) });
        trial.and(nvml.set_limits_for_now(&gpu.uuid, &own, before))?;
        // A limit lasts only in persistence mode, so the GPU must have one to switch on.
        nvml.is_persistent(&gpu.uuid).map(drop)
    }
}

fn suits_interposer(gpu: &Gpu, driver_version: &str) -> Result<()> {
    let branch = driver_version.split('.').next().and_then(|branch| branch.parse().ok());
    ensure!(
        branch.is_some_and(vramshare_interposer::knows_branch),
        "the interposer does not know driver {driver_version}"
    );
    ensure!(gpu.usable.is_some(), "the interposer counts only a GPU's own memory, and this one reports none");
    Cgroup::of_process(std::process::id()).map(drop)
}

fn describe(device: &Device) -> Result<Gpu> {
    let pci_address = device.pci_info().ok().map(|pci| {
        let function = pci.bus_id.rsplit('.').next().unwrap_or("0");
        format!("{:04x}:{:02x}:{:02x}.{function}", pci.domain, pci.bus, pci.device)
    });
    let sysfs = pci_address.as_ref().and_then(|it| Path::new("/sys/bus/pci/devices").join(it).canonicalize().ok());
    let pcie_root = sysfs.as_ref().and_then(|path| path.strip_prefix("/sys/devices").ok()?.iter().next()?.to_str());
    let numa_node =
        sysfs.as_ref().and_then(|path| fs::read_to_string(path.join("numa_node")).ok()?.trim().parse().ok());
    Ok(Gpu {
        minor: device.minor_number().ok(),
        brand: device.brand().ok().map(|brand| format!("{brand:?}")),
        architecture: device.architecture().ok().and_then(|architecture| match architecture {
            DeviceArchitecture::Unknown => None,
            DeviceArchitecture::Ada => Some("Ada Lovelace".into()),
            other => Some(other.to_string()),
        }),
        compute_capability: device.cuda_compute_capability().ok().map(|it| (it.major, it.minor)),
        pcie_root: pcie_root.filter(|root| root.starts_with("pci")).map(String::from),
        numa_node: numa_node.filter(|node| *node >= 0),
        pci_address,
        ..identify(device, Gpu::default())?
    })
}

/// Fills in what a MIG instance does not share with its GPU.
fn identify(device: &Device, rest: Gpu) -> Result<Gpu> {
    let memory = match device.memory_info() {
        Err(NvmlError::NotSupported | NvmlError::NoPermission | NvmlError::FailedToLoadSymbol(_)) => None,
        // Any other error may pass, and must not be taken for a GPU of unknown size.
        memory => Some(memory?).filter(|memory| memory.total > memory.reserved),
    };
    Ok(Gpu {
        uuid: device.uuid()?,
        product_name: device.name().ok(),
        total: memory.as_ref().map(|memory| Mib::floor(memory.total)),
        usable: memory.map(|memory| Mib::floor(memory.total - memory.reserved)),
        ..rest
    })
}

fn mig_instances(device: &Device, gpu: &Gpu) -> Result<Vec<Gpu>> {
    let refusal = Some("a MIG instance takes no limits".to_owned());
    let common = Gpu {
        parent: Some(gpu.uuid.clone()),
        cgroup_refusal: refusal.clone(),
        interposer_refusal: refusal,
        ..gpu.clone()
    };
    let instances = (0..device.mig_device_count()?).filter_map(|index| device.mig_device_by_index(index).ok());
    instances.map(|instance| identify(&instance, common.clone())).collect()
}

fn needs_recovery(device: &Device) -> Option<bool> {
    // nvmlDeviceGpuRecoveryAction_t: none, or actions that concern only links to other GPUs.
    const HARMLESS: [u32; 3] = [0, 3, 5];
    match device.field_values_for(&[FieldId(NVML_FI_DEV_GET_GPU_RECOVERY_ACTION)]).ok()?.pop()?.ok()?.value.ok()? {
        SampleValue::U32(action) => Some(!HARMLESS.contains(&action)),
        _ => None,
    }
}
