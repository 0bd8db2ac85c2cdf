//! `sim-driver serve PROFILE ROOT LIBRARIES` lays out a driver root at ROOT and plays the kernel driver behind it.
//! `sim-driver run ROOT COMMAND...` runs a command, and all that it starts, on that kernel.
//!
//! ```text
//! server     the socket, and faults that tests inject
//! syscalls   trapped system calls: opening devices (files), the driver's /proc (procfs), and ioctl
//! rm         the resource manager's objects; controls and hardware answer its queries
//! kernel     GPUs and their memory, the same for both ways in; memacct has the cgroup limits
//! ```
//!
//! A comment that names a file or function cites NVIDIA's open-gpu-kernel-modules: 615.71.09 for cgroup limits, and
//! 595.45.04 for the rest. What has no source there is marked as assumed.

mod caller;
mod controls;
mod dma_buf;
mod dmem;
mod files;
mod hardware;
mod kernel;
mod memacct;
mod procfs;
mod profile;
mod rm;
mod root;
mod server;
mod syscalls;

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail};
use sim_driver::SOCKET_NAME;

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    match &args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", profile, root, libraries] => {
            let machine = profile::named(profile, Path::new(libraries))?;
            server::serve(kernel::Kernel::new(machine, root::Root::new(Path::new(root), Path::new(libraries)))?)
        }
        ["run", root, program, arguments @ ..] => {
            sim_driver::attach(&Path::new(root).join(SOCKET_NAME)).context("cannot reach the simulated driver")?;
            Err(Command::new(program).args(arguments).exec()).with_context(|| format!("cannot run {program}"))
        }
        _ => bail!("usage: sim-driver serve PROFILE ROOT LIBRARIES | run ROOT COMMAND..."),
    }
}
