//! One look at the GPUs through NVML.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use nvml_wrapper::enum_wrappers::device::ComputeMode as NvmlComputeMode;
use nvml_wrapper::enums::device::{DeviceArchitecture, SampleValue};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::sys_exports::field_id::NVML_FI_DEV_GET_GPU_RECOVERY_ACTION;
use nvml_wrapper::{Device, Nvml};
use vramshare_api::Mib;
use vramshare_api::report::ComputeMode;
use vramshare_core::gpu::Gpu;
use vramshare_core::mechanism::Mechanism;
use vramshare_core::offer::NO_LIMITS_ON_MIG;
use vramshare_enforce::cgroup::Cgroup;
use vramshare_enforce::driver_root::find_nvml;
use vramshare_enforce::mechanism::{self, operations::Probe};
use vramshare_enforce::nvml as limits;

use super::inventory::Discovery;

const PCI_DEVICES: &str = "/sys/bus/pci/devices";

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// The daemon's. Any limit on its own cgroup is left over from an ended container.
    Serve { may_set_limits: bool },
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
        let library = find_nvml(driver_root)?;
        let nvml = Nvml::builder().lib_path(library.as_os_str()).init().context("cannot start NVML")?;
        Ok(Self { nvml, limits: limits::Nvml::new(driver_root), purpose })
    }

    /// `known` are GPUs found before under this same driver. Of those that take the best mechanism, only the state is read.
    pub fn discover(&self, known: &[Gpu]) -> Result<Discovery> {
        let driver_version = self.nvml.sys_driver_version().context("cannot read the driver's version")?;
        let cuda_driver_version =
            self.limits.cuda_driver_version().ok().map(|number| (number / 1000, number % 1000 / 10));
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
        let uuid = device.uuid()?;
        let needs_recovery = needs_recovery(device);
        if device.mig_mode().is_ok_and(|mode| mode.current != 0) {
            return mig_instances(device, &Gpu { needs_recovery, ..describe(device)? });
        }
        let compute_mode = compute_mode(device)?;
        let known = known.iter().find(|gpu| gpu.uuid == uuid);
        if let Some(gpu) = known.filter(|gpu| gpu.supports(Mechanism::ALL[0])) {
            return Ok(vec![Gpu { compute_mode, needs_recovery, ..gpu.clone() }]);
        }
        if self.purpose != Purpose::Look && known.is_none() {
            // NVML shows the caller's limit as the GPU's size. Where this fails, so does the probe, with the reason.
            let _ = Cgroup::of_process(std::process::id())
                .and_then(|own| mechanism::clear_inherited_limits(&self.limits, &uuid, &own, &[]));
        }

        let mut gpu = Gpu { compute_mode, needs_recovery, ..describe(device)? };
        let may_set_limits = self.purpose != Purpose::Serve { may_set_limits: false };
        let probe = Probe { nvml: &self.limits, gpu: &uuid, usable: gpu.usable, driver_version, may_set_limits };
        for mechanism in Mechanism::ALL {
            if let Err(error) = mechanism::probe(mechanism, probe) {
                gpu.refusals.insert(mechanism, format!("{error:#}"));
            }
        }
        Ok(vec![gpu])
    }
}

fn describe(device: &Device) -> Result<Gpu> {
    let pci_address = device.pci_info().ok().map(|pci| {
        let function = pci.bus_id.rsplit('.').next().unwrap_or("0");
        format!("{:04x}:{:02x}:{:02x}.{function}", pci.domain, pci.bus, pci.device)
    });
    Ok(Gpu {
        minor: device.minor_number().ok(),
        brand: device.brand().ok().map(|brand| format!("{brand:?}")),
        architecture: device.architecture().ok().and_then(|architecture| match architecture {
            DeviceArchitecture::Unknown => None,
            DeviceArchitecture::Ada => Some("Ada Lovelace".into()),
            other => Some(other.to_string()),
        }),
        compute_capability: device.cuda_compute_capability().ok().map(|it| (it.major, it.minor)),
        pcie_root: pci_address.as_deref().and_then(pcie_root),
        numa_node: pci_address.as_deref().and_then(numa_node),
        pci_address,
        ..identify(device, Gpu::default())?
    })
}

fn pcie_root(pci_address: &str) -> Option<String> {
    let device = Path::new(PCI_DEVICES).join(pci_address).canonicalize().ok()?;
    let root = device.strip_prefix("/sys/devices").ok()?.iter().next()?.to_str()?;
    root.starts_with("pci").then(|| root.into())
}

fn numa_node(pci_address: &str) -> Option<i64> {
    let text = fs::read_to_string(Path::new(PCI_DEVICES).join(pci_address).join("numa_node")).ok()?;
    text.trim().parse().ok().filter(|node| *node >= 0)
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
    let refusals = Mechanism::ALL.map(|mechanism| (mechanism, NO_LIMITS_ON_MIG.to_owned())).into();
    let common = Gpu { parent: Some(gpu.uuid.clone()), refusals, ..gpu.clone() };
    let instances = (0..device.mig_device_count()?).filter_map(|index| device.mig_device_by_index(index).ok());
    instances.map(|instance| identify(&instance, common.clone())).collect()
}

fn compute_mode(device: &Device) -> Result<ComputeMode> {
    Ok(match device.compute_mode() {
        Err(NvmlError::NotSupported | NvmlError::FailedToLoadSymbol(_)) => ComputeMode::Default,
        mode => match mode? {
            NvmlComputeMode::Default => ComputeMode::Default,
            NvmlComputeMode::ExclusiveProcess | NvmlComputeMode::ExclusiveThread => ComputeMode::ExclusiveProcess,
            NvmlComputeMode::Prohibited => ComputeMode::Prohibited,
        },
    })
}

fn needs_recovery(device: &Device) -> Option<bool> {
    // nvmlDeviceGpuRecoveryAction_t: none, or actions that concern only links to other GPUs.
    const HARMLESS: [u32; 3] = [0, 3, 5];
    let mut samples = device.field_values_for(&[FieldId(NVML_FI_DEV_GET_GPU_RECOVERY_ACTION)]).ok()?;
    let sample = samples.pop()?.ok()?;
    match sample.value.ok()? {
        SampleValue::U32(action) => Some(!HARMLESS.contains(&action)),
        _ => None,
    }
}
