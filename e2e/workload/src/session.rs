//! The commands of `gpu-alloc --serve`.
//!
//! | Line | Answer |
//! |---|---|
//! | `alloc SIZE [UUID]` | `granted` or `out of memory` |
//! | `free` | `freed`: the latest live handle |
//! | `info [UUID]` | `total MIB free MIB` |
//! | `managed SIZE` | `granted`: managed memory, resident on the GPU |
//! | `export` | `exported PID FD`: the latest handle's memory, in a new descriptor |
//! | `close` | `closed`: the latest such descriptor |
//! | `import PID FD` | `imported`: a handle for what a process has exported |
//! | `name` | `CLIENT HANDLE`, of the latest handle |
//! | `dup CLIENT HANDLE` | `duplicated`: a second handle for that memory |
//! | `fork` | `forked PID`: the child serves from here on, and the parent sleeps |
//! | `exec` | `restarted`, as the program starts afresh |

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result, bail};
use gpu_alloc::client::{Client, Ioctl};
use gpu_alloc::gpu::failure;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use vramshare_api::quantity::Mib;

use crate::allocator::{Allocator, Handle};

pub const GRANTED: &str = "granted";
pub const OUT_OF_MEMORY: &str = "out of memory";

pub struct Session {
    client: Client,
    default_gpu: Option<String>,
    uses_cuda: bool,
    /// By the UUID that was asked for.
    allocators: HashMap<Option<String>, Allocator>,
    handles: Vec<Handle>,
    exports: Vec<File>,
}

impl Session {
    pub fn open(ioctl: Ioctl, default_gpu: Option<String>, uses_cuda: bool) -> Result<Self> {
        let client = Client::open(ioctl, 0)?;
        Ok(Self {
            client,
            default_gpu,
            uses_cuda,
            allocators: HashMap::new(),
            handles: Vec::new(),
            exports: Vec::new(),
        })
    }

    pub fn answer(&mut self, line: &str) -> Result<String> {
        Ok(match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["alloc", size] => self.alloc(size, None)?.into(),
            ["alloc", size, uuid] => self.alloc(size, Some(uuid))?.into(),
            ["free"] => {
                let handle = self.handles.pop().context("nothing is allocated")?;
                let (client, allocator) = self.allocator(None)?;
                allocator.free(client, handle)?;
                "freed".into()
            }
            ["info"] => self.info(None)?,
            ["info", uuid] => self.info(Some(uuid))?,
            ["managed", size] => {
                self.allocator(None)?.1.gpu.page_in(Mib::parse_positive(size)?.bytes())?;
                GRANTED.into()
            }
            ["export"] => self.export()?,
            ["close"] => {
                self.exports.pop().context("nothing is exported")?;
                "closed".into()
            }
            ["import", pid, fd] => self.import(pid.parse()?, fd.parse()?)?,
            ["name"] => format!("{} {}", self.client.handle, self.latest()?),
            ["dup", source_client, source] => {
                let (client, allocator) = self.allocator(None)?;
                let handle = client.dup(allocator.gpu.device, 0, source_client.parse()?, source.parse()?);
                self.handles.push(handle.map_err(failure)?.into());
                "duplicated".into()
            }
            ["fork"] => self.fork()?,
            ["exec"] => {
                println!("restarted");
                bail!(Command::new(std::env::current_exe()?).args(std::env::args_os().skip(1)).exec())
            }
            _ => bail!("cannot do {line:?}"),
        })
    }

    pub fn alloc(&mut self, size: &str, uuid: Option<&str>) -> Result<&'static str> {
        let size = Mib::parse_positive(size)?;
        let (client, allocator) = self.allocator(uuid)?;
        let Some(handle) = allocator.allocate(client, size)? else { return Ok(OUT_OF_MEMORY) };
        self.handles.push(handle);
        Ok(GRANTED)
    }

    pub fn info(&mut self, uuid: Option<&str>) -> Result<String> {
        let (client, allocator) = self.allocator(uuid)?;
        let (total, free) = allocator.gpu.memory(client).map_err(failure)?;
        Ok(format!("total {} free {}", Mib::floor(total).0, Mib::floor(free).0))
    }

    fn latest(&self) -> Result<Handle> {
        self.handles.last().copied().context("nothing is allocated")
    }

    fn allocator(&mut self, uuid: Option<&str>) -> Result<(&Client, &Allocator)> {
        let wanted = uuid.map(String::from).or(self.default_gpu.clone());
        if !self.allocators.contains_key(&wanted) {
            self.allocators.insert(wanted.clone(), Allocator::open(&self.client, wanted.as_deref(), self.uses_cuda)?);
        }
        Ok((&self.client, &self.allocators[&wanted]))
    }

    fn export(&mut self) -> Result<String> {
        let handle = self.latest()?;
        let (client, allocator) = self.allocator(None)?;
        let file = allocator.export(client, handle)?;
        let answer = format!("exported {} {}", std::process::id(), file.as_raw_fd());
        self.exports.push(file);
        Ok(answer)
    }

    /// Gets the same open file as if it had been sent over a socket, and closes it again.
    fn import(&mut self, pid: i32, fd: i32) -> Result<String> {
        let exporter = pidfd_open(Pid::from_raw(pid).context("no such process")?, PidfdFlags::empty())?;
        let file = File::from(pidfd_getfd(exporter, fd, PidfdGetfdFlags::empty())?);
        let (client, allocator) = self.allocator(None)?;
        let handle = allocator.import(client, &file)?;
        self.handles.push(handle);
        Ok("imported".into())
    }

    fn fork(&mut self) -> Result<String> {
        // SAFETY: the program has one thread.
        match unsafe { libc::fork() } {
            -1 => bail!(std::io::Error::last_os_error()),
            0 => {
                let own = Self::open(self.client.ioctl, self.default_gpu.clone(), self.uses_cuda)?;
                // What the child inherited stays open, and remains the parent's to free.
                std::mem::forget(std::mem::replace(self, own));
                Ok(format!("forked {}", std::process::id()))
            }
            _ => crate::sleep_until_killed(),
        }
    }
}
