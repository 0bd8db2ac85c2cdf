//! `vramshare-hook`, an OCI createRuntime hook. If it fails, the container does not start.
// Rust's own start-up reads /proc/self/maps, which is a noticeable part of so short a run.
#![cfg_attr(not(test), no_main)]

mod claim;
mod environment;
mod oci;
mod privileged;
mod timeout;

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use lexopt::prelude::*;
use vramshare_enforce::nvml::Nvml;

use claim::Claim;

const USAGE: &str = "\
Usage: vramshare-hook apply-cuda-memory-limits [OPTIONS] < container-state.json
       vramshare-hook check [--driver-root DIR]

Under Docker or Podman, limits come from NVIDIA_GPU_MEMORY_REQUEST and NVIDIA_GPU_MEMORY_LIMIT, in MiB:
  --gpu-id UUID        a GPU to limit; may be repeated
  --driver-root DIR    where the NVIDIA driver is installed [default: /]
  --timeout SECONDS    fail if it takes longer [default: 20]

In a claim's CDI file, limits come from the daemon's files, or else from --share:
  --claim NAMESPACE/NAME  --claim-uid UID  --run-dir DIR  --plugin-dir DIR
  --share index=N,gpu=UUID,request=SIZE,limit=SIZE|none,consumers=N,mode=cgroup|interposer
  --only-mounted       skip the shares of requests that the container does not name
  --clear-gpu UUID     remove any cgroup limit that an ended container left there; may be repeated
  --node-gpus N,N      the minor numbers of the node's GPUs; a privileged container keeps only its own";

// SAFETY: with `no_main`, nothing else has this name.
#[cfg_attr(not(test), unsafe(no_mangle))]
extern "C" fn main() -> libc::c_int {
    match run() {
        Ok(()) => 0,
        Err(error) => {
            timeout::report(&format!("{error:#}"));
            1
        }
    }
}

fn run() -> Result<()> {
    let (mut has_command, mut only_checks) = (false, false);
    let mut driver_root = PathBuf::from("/");
    let mut seconds = 20;
    let mut gpus = Vec::new();
    let mut claim = Claim::default();
    let mut parser = lexopt::Parser::from_env();
    while let Some(argument) = parser.next()? {
        match argument {
            Value(command) if command == "apply-cuda-memory-limits" => has_command = true,
            Value(command) if command == "check" => only_checks = true,
            Long("gpu-id") => gpus.extend(parser.value()?.string()?.split(',').map(String::from)),
            Long("driver-root") => driver_root = PathBuf::from("/").join(parser.value()?),
            Long("timeout") => seconds = parser.value()?.parse::<std::num::NonZero<u32>>()?.get(),
            Long("claim") => claim.name = parser.value()?.string()?,
            Long("claim-uid") => claim.uid = parser.value()?.string()?,
            Long("run-dir") => claim.run_directory = parser.value()?.into(),
            Long("plugin-dir") => claim.plugin_directory = parser.value()?.into(),
            Long("share") => claim.shares.push(parser.value()?.parse()?),
            Long("clear-gpu") => claim.gpus_to_clear.push(parser.value()?.string()?),
            Long("node-gpus") => {
                claim.node_gpus = parser.value()?.parse_with(|list| list.split(',').map(str::parse).collect())?;
            }
            Long("only-mounted") => claim.only_mounted = true,
            Long("help") | Short('h') => return print(USAGE),
            Long("version") => return print(concat!("vramshare-hook ", env!("CARGO_PKG_VERSION"))),
            _ => bail!("{}; see --help", argument.unexpected()),
        }
    }
    if only_checks {
        return print(&format!("{} starts", Nvml::new(&driver_root).path()?.display()));
    }
    ensure!(has_command, "the command apply-cuda-memory-limits is missing; see --help");
    ensure!(gpus.is_empty() == claim.has_work(), "give either --gpu-id or --share; see --help");
    timeout::start(seconds);

    let state = oci::State::from_stdin()?;
    // The kernel releases the driver at exit, sooner than NVML's own shutdown does.
    let nvml = std::mem::ManuallyDrop::new(Nvml::for_gpus(&driver_root, [claim.gpus(), gpus.clone()].concat()));
    if gpus.is_empty() {
        claim.apply(&state, &nvml).with_context(|| format!("claim {}", claim.name))
    } else {
        environment::apply(&gpus, &state, &nvml)
    }
}

fn print(text: &str) -> Result<()> {
    println!("{text}");
    Ok(())
}
