//! The commands of `gpu-alloc --serve`.
//!
//! | Line | Answer |
//! |---|---|
//! | `alloc SIZE [UUID]` | `granted` or `out of memory` |
//! | `free` | `freed`: the latest live allocation |
//! | `info [UUID]` | `total MIB free MIB` |
//! | `fork` | `forked PID`: the child serves from here on, and the parent sleeps |
//! | `exec` | `restarted`, as the program starts afresh |
//!
//! The lines of a request trace name their objects by handle, in decimal, and are answered `ok` unless noted:
//! `client C`, `device C HANDLE INSTANCE`, `subdevice C PARENT HANDLE`, `memory C PARENT HANDLE BYTES` (as `alloc`),
//! `dup C PARENT HANDLE FROM_C FROM_HANDLE`, `release C HANDLE`, and `report C SUBDEVICE` (`free BYTES`).

use std::collections::HashMap;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Error, Result, anyhow, bail};
use gpu_alloc::abi::{FB_HEAP_FREE, FB_HEAP_SIZE, Handle, NO_MEMORY, Status};
use gpu_alloc::client::{Client, Ioctl};
use vramshare_api::quantity::Mib;

pub const GRANTED: &str = "granted";
pub const OUT_OF_MEMORY: &str = "out of memory";

pub struct Session {
    client: Client,
    default_gpu: Option<String>,
    /// Device and subdevice, by device instance.
    devices: HashMap<u32, (Handle, Handle)>,
    allocations: Vec<Handle>,
    traced_clients: HashMap<Handle, Client>,
}

fn failure(status: Status) -> Error {
    anyhow!("the driver answered with status {status:#x}")
}

fn verdict(result: Result<Handle, Status>) -> Result<&'static str> {
    match result {
        Ok(_) => Ok(GRANTED),
        Err(NO_MEMORY) => Ok(OUT_OF_MEMORY),
        Err(status) => Err(failure(status)),
    }
}

impl Session {
    pub fn open(ioctl: Ioctl, default_gpu: Option<String>) -> Result<Self> {
        // A handle that the driver chose could be that of a client in a trace.
        let client = Client::open(ioctl, 0x5000_0000 | std::process::id())?;
        Ok(Self {
            client,
            default_gpu,
            devices: HashMap::new(),
            allocations: Vec::new(),
            traced_clients: HashMap::new(),
        })
    }

    pub fn answer(&mut self, line: &str) -> Result<String> {
        Ok(match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["alloc", size] => self.alloc(size, None)?.into(),
            ["alloc", size, uuid] => self.alloc(size, Some(uuid))?.into(),
            ["free"] => {
                self.client.free(self.allocations.pop().context("nothing is allocated")?).map_err(failure)?;
                "freed".into()
            }
            ["info"] => self.info(None)?,
            ["info", uuid] => self.info(Some(uuid))?,
            ["fork"] => self.fork()?,
            ["exec"] => {
                println!("restarted");
                bail!(Command::new(std::env::current_exe()?).args(std::env::args_os().skip(1)).exec())
            }
            [verb, ref numbers @ ..] => {
                let numbers: Result<Vec<u64>, _> = numbers.iter().map(|number| number.parse()).collect();
                self.replay(verb, &numbers.unwrap_or_default()).with_context(|| format!("cannot do {line:?}"))?
            }
            [] => bail!("the line is empty"),
        })
    }

    pub fn alloc(&mut self, size: &str, uuid: Option<&str>) -> Result<&'static str> {
        let bytes = Mib::parse_positive(size)?.bytes();
        let (device, _) = self.device(uuid)?;
        verdict(self.client.memory(device, 0, bytes).inspect(|&handle| self.allocations.push(handle)))
    }

    pub fn info(&mut self, uuid: Option<&str>) -> Result<String> {
        let (_, subdevice) = self.device(uuid)?;
        let [total, free] = self.client.sizes(subdevice, [FB_HEAP_SIZE, FB_HEAP_FREE]).map_err(failure)?;
        Ok(format!("total {} free {}", Mib::floor(total).0, Mib::floor(free).0))
    }

    fn device(&mut self, uuid: Option<&str>) -> Result<(Handle, Handle)> {
        let wanted = uuid.or(self.default_gpu.as_deref());
        let instance = self.client.gpus.iter().position(|gpu| {
            wanted.is_none_or(|uuid| uuid == gpu.uuid) && Path::new(&format!("/dev/nvidia{}", gpu.minor)).exists()
        });
        let instance = instance.with_context(|| format!("this container has no {}", wanted.unwrap_or("GPU")))? as u32;
        if !self.devices.contains_key(&instance) {
            let device = self.client.device(0, instance).map_err(failure)?;
            self.devices.insert(instance, (device, self.client.subdevice(device, 0).map_err(failure)?));
        }
        Ok(self.devices[&instance])
    }

    fn fork(&mut self) -> Result<String> {
        // SAFETY: the program has one thread.
        match unsafe { libc::fork() } {
            -1 => bail!(std::io::Error::last_os_error()),
            0 => {
                let own = Self::open(self.client.ioctl, self.default_gpu.clone())?;
                // What the child inherited stays open, and remains the parent's to free.
                std::mem::forget(std::mem::replace(self, own));
                Ok(format!("forked {}", std::process::id()))
            }
            _ => crate::sleep_until_killed(),
        }
    }

    fn replay(&mut self, verb: &str, numbers: &[u64]) -> Result<String> {
        let handles: Vec<Handle> = numbers.iter().map(|&number| number as Handle).collect();
        let (&handle, arguments) = handles.split_first().context("unknown command")?;
        if verb == "client" {
            self.traced_clients.remove(&handle);
            self.traced_clients.insert(handle, Client::open(self.client.ioctl, handle)?);
            return Ok("ok".into());
        }
        let client = self.traced_clients.get(&handle).context("unknown client")?;
        match (verb, arguments) {
            ("device", &[handle, instance]) => client.device(handle, instance).map(drop),
            ("subdevice", &[parent, handle]) => client.subdevice(parent, handle).map(drop),
            ("dup", &[parent, handle, from_client, from]) => client.dup(parent, handle, from_client, from).map(drop),
            ("release", &[handle]) => client.free(handle),
            ("memory", &[parent, handle, _]) => return Ok(verdict(client.memory(parent, handle, numbers[3]))?.into()),
            ("report", &[subdevice]) => {
                return Ok(format!("free {}", client.sizes(subdevice, [FB_HEAP_FREE]).map_err(failure)?[0]));
            }
            _ => bail!("unknown command"),
        }
        .map_err(failure)?;
        Ok("ok".into())
    }
}
