//! One GPU, used as libcuda uses it.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Error, Result, anyhow};
use sim_driver::abi::*;

use crate::client::{Client, open_device};

pub struct Gpu {
    pub uuid: String,
    id: u32,
    pub device: Handle,
    subdevice: Handle,
    /// Keeps the GPU open.
    _node: File,
    uvm: File,
}

pub fn failure(status: Status) -> Error {
    anyhow!("the driver answered with status {status:#x}")
}

pub fn is_out_of_memory(status: Status) -> bool {
    matches!(status, NO_MEMORY | HARD_LIMIT_EXCEEDED)
}

impl Gpu {
    /// The GPU with this UUID, or else the first. As libcuda does, it passes over those whose nodes it cannot open.
    pub fn open(client: &Client, wanted: Option<&str>) -> Result<Self> {
        // SAFETY: the request holds no pointer.
        let cards = unsafe { client.send(CardInfo::default()) }.map_err(failure)?.cards;
        for card in cards.iter().filter(|card| card.is_valid != 0) {
            let Ok(node) = open_device(&card.minor.to_string()) else { continue };
            let (mut name, mut info) =
                (UuidFromId { id: card.id, ..UuidFromId::default() }, IdInfo { id: card.id, ..IdInfo::default() });
            // SAFETY: the parameters hold no pointer.
            unsafe { client.control(client.handle, &mut name).and(client.control(client.handle, &mut info)) }
                .map_err(failure)?;
            let uuid = std::ffi::CStr::from_bytes_until_nul(&name.uuid)?.to_str()?;
            if wanted.is_none_or(|wanted| wanted == uuid) {
                let uvm = open_device("-uvm")?;
                let device = client.device(0, info.device_instance).map_err(failure)?;
                let subdevice = client.subdevice(device, 0).map_err(failure)?;
                client.address_space(device).map_err(failure)?;
                return Ok(Self { uuid: uuid.into(), id: card.id, device, subdevice, _node: node, uvm });
            }
        }
        None.with_context(|| format!("this container has no {}", wanted.unwrap_or("GPU")))
    }

    /// Makes the object by which NVML knows a process that has a context.
    pub fn appear_in_process_list(&self, client: &Client) -> Result<(), Status> {
        client.alloc(self.device, 0, CLASS_COMPUTE, &mut [0_u32; 4]).map(drop)
    }

    /// Total and free bytes. The kernel's figures ignore cgroup limits, so libcuda is assumed to apply them like this.
    pub fn memory(&self, client: &Client) -> Result<(u64, u64), Status> {
        let [total, free] = client.sizes(self.subdevice, [FB_HEAP_SIZE, FB_HEAP_FREE])?;
        let mut query = GetLimits { cgroup_fd: -1, ..GetLimits::default() };
        // SAFETY: the parameters hold no pointer.
        let count = unsafe { client.control(client.handle, &mut query) }.map_or(0, |()| query.count as usize);
        Ok(match query.limits[..count].iter().find(|limits| limits.id == self.id) {
            Some(limits) => (total.min(limits.hard), free.min(limits.hard - limits.used)),
            None => (total, free),
        })
    }

    /// Brings managed memory onto the GPU, and returns its address.
    pub fn page_in(&self, bytes: u64) -> Result<u64> {
        static NEXT: AtomicU64 = AtomicU64::new(1 << 40);
        let base = NEXT.fetch_add(bytes, Ordering::Relaxed);
        self.uvm_request(UVM_MIGRATE, Migrate { base, length: bytes, gpu: binary_uuid(&self.uuid) }).map(|()| base)
    }

    pub fn free_pages(&self, base: u64) -> Result<()> {
        self.uvm_request(UVM_FREE, Migrate { base, ..Migrate::default() })
    }

    fn uvm_request(&self, number: u32, mut range: Migrate) -> Result<()> {
        // SAFETY: the simulated driver reads no more of either request than this.
        let result = unsafe { libc::ioctl(self.uvm.as_raw_fd(), number.into(), &mut range) };
        if result == 0 { Ok(()) } else { Err(std::io::Error::last_os_error().into()) }
    }
}
