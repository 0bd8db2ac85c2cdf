//! Xid events. An event set is a connection of its own.

use std::ffi::c_uint;

use sim_driver::{Call, Client};

use crate::devices::Device;
use crate::{put, session, status};

#[repr(C)]
pub struct Event {
    device: Device,
    kind: u64,
    xid: u64,
    instances: [c_uint; 2],
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlEventSetCreate(set: Option<&mut *mut Client>) -> c_uint {
    put(set, session::connect().map(|client| Box::into_raw(Box::new(client))))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlEventSetFree(_set: Option<Box<Client>>) -> c_uint {
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceRegisterEvents(device: Device, _kinds: u64, set: &mut Client) -> c_uint {
    status(device.uuid().and_then(|gpu| set.call(&Call::WatchXids { gpu })))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlEventSetWait_v2(set: &mut Client, output: Option<&mut Event>, timeout_ms: c_uint) -> c_uint {
    const XID_CRITICAL_ERROR: u64 = 8;
    let event = set.call::<(String, u64)>(&Call::NextXid { timeout_ms }).and_then(|(gpu, xid)| {
        Ok(Event { device: Device::with_uuid(&gpu)?, kind: XID_CRITICAL_ERROR, xid, instances: [c_uint::MAX; 2] })
    });
    put(output, event)
}
