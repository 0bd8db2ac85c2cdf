//! Finding GPUs and reading what they are.

use std::ffi::{CStr, c_char, c_int, c_uint};

use sim_driver::{Call, Code, Gpu};

use crate::{put, put_text, session, status};

/// `nvmlDevice_t`: the GPU's index plus one, and above the low byte a MIG instance's index plus one.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Device(usize);

impl Device {
    pub fn with_uuid(uuid: &str) -> Result<Self, Code> {
        session::machine()?
            .gpus
            .iter()
            .position(|gpu| gpu.uuid == uuid)
            .map(|index| Self(index + 1))
            .ok_or(Code::NotFound)
    }

    /// Of the physical GPU.
    pub fn uuid(self) -> Result<String, Code> {
        let index = (self.0 & 0xff).wrapping_sub(1);
        Ok(session::machine()?.gpus.get(index).ok_or(Code::InvalidArgument)?.uuid.clone())
    }

    pub fn instance(self) -> Option<usize> {
        (self.0 >> 8).checked_sub(1)
    }

    fn describe(self) -> Result<Gpu, Code> {
        session::call(&Call::Describe { gpu: self.uuid()? })
    }

    fn identity(self) -> Result<(String, String), Code> {
        let gpu = self.describe()?;
        let Some(instance) = self.instance() else { return Ok((gpu.uuid, gpu.name)) };
        let uuid = gpu.mig.unwrap_or_default().get(instance).ok_or(Code::NotFound)?.clone();
        Ok((uuid, format!("{} MIG 1g.10gb", gpu.name)))
    }
}

#[repr(C)]
pub struct PciInfo {
    legacy_bus_id: [u8; 16],
    domain: c_uint,
    bus: c_uint,
    device: c_uint,
    device_id: c_uint,
    subsystem_id: c_uint,
    bus_id: [u8; 32],
}

#[repr(C)]
pub struct FieldValue {
    id: c_uint,
    scope: c_uint,
    timestamp: i64,
    latency: i64,
    value_type: c_uint,
    status: c_uint,
    value: u64,
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetCount_v2(count: Option<&mut c_uint>) -> c_uint {
    put(count, session::machine().map(|machine| machine.gpus.len() as c_uint))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetHandleByIndex_v2(index: c_uint, output: Option<&mut Device>) -> c_uint {
    let device = Device(index as usize + 1);
    put(output, device.describe().map(|_| device))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetHandleByUUID(uuid: *const c_char, output: Option<&mut Device>) -> c_uint {
    // SAFETY: the caller passes a C string.
    put(output, Device::with_uuid(&unsafe { CStr::from_ptr(uuid) }.to_string_lossy()))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetUUID(device: Device, buffer: *mut c_char, length: c_uint) -> c_uint {
    // SAFETY: the caller vouches for the buffer.
    unsafe { put_text(buffer, length, device.identity().map(|(uuid, _)| uuid)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetName(device: Device, buffer: *mut c_char, length: c_uint) -> c_uint {
    // SAFETY: the caller vouches for the buffer.
    unsafe { put_text(buffer, length, device.identity().map(|(_, name)| name)) }
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetMinorNumber(device: Device, minor: Option<&mut c_uint>) -> c_uint {
    put(minor, device.describe().map(|gpu| gpu.minor))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetComputeMode(device: Device, mode: Option<&mut c_uint>) -> c_uint {
    put(mode, device.describe().map(|gpu| gpu.compute_mode))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetPersistenceMode(device: Device, mode: Option<&mut c_uint>) -> c_uint {
    put(mode, device.describe().map(|gpu| gpu.persistent.into()))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceSetPersistenceMode(device: Device, mode: c_uint) -> c_uint {
    status(device.uuid().and_then(|gpu| session::call(&Call::SetPersistence { gpu, persistent: mode != 0 })))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetPciInfo_v3(device: Device, output: Option<&mut PciInfo>) -> c_uint {
    fn padded<const N: usize>(text: String) -> [u8; N] {
        std::array::from_fn(|index| text.as_bytes().get(index).copied().unwrap_or(0))
    }
    let info = |Gpu { pci_bus: bus, .. }| PciInfo {
        legacy_bus_id: padded(format!("0000:{bus:02X}:00.0")),
        domain: 0,
        bus,
        device: 0,
        device_id: 0x2330_10de,
        subsystem_id: 0,
        bus_id: padded(format!("00000000:{bus:02X}:00.0")),
    };
    put(output, device.describe().map(info))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetArchitecture(device: Device, architecture: Option<&mut c_uint>) -> c_uint {
    const HOPPER: c_uint = 9;
    put(
        architecture,
        device.describe().and_then(|gpu| gpu.name.contains("H100").then_some(HOPPER).ok_or(Code::NotSupported)),
    )
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetBrand(device: Device, brand: Option<&mut c_uint>) -> c_uint {
    const NVIDIA: c_uint = 14;
    put(brand, device.uuid().map(|_| NVIDIA))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetCudaComputeCapability(device: Device, major: &mut c_int, minor: &mut c_int) -> c_uint {
    status(device.describe().map(|gpu| (*major, *minor) = if gpu.name.contains("H100") { (9, 0) } else { (12, 1) }))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetMigMode(device: Device, current: &mut c_uint, pending: &mut c_uint) -> c_uint {
    status(device.describe().map(|gpu| (*current, *pending) = (gpu.mig.is_some().into(), gpu.mig.is_some().into())))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetMaxMigDeviceCount(device: Device, count: Option<&mut c_uint>) -> c_uint {
    put(count, device.uuid().map(|_| 7))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetMigDeviceHandleByIndex(
    device: Device,
    index: c_uint,
    output: Option<&mut Device>,
) -> c_uint {
    let instance = Device(device.0 | (index as usize + 1) << 8);
    put(output, instance.identity().map(|_| instance))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetFieldValues(device: Device, count: c_int, fields: *mut FieldValue) -> c_uint {
    const RECOVERY_ACTION: c_uint = 230;
    const UNSIGNED_INT: c_uint = 1;
    // SAFETY: the caller passes `count` fields.
    let fields = unsafe { std::slice::from_raw_parts_mut(fields, count as usize) };
    status(device.describe().map(|gpu| {
        for field in fields {
            field.status = status((field.id == RECOVERY_ACTION).then_some(()).ok_or(Code::NotSupported));
            (field.value_type, field.value) = (UNSIGNED_INT, gpu.recovery_action.into());
        }
    }))
}
