//! The measurements. Each runs in a process of its own, so that it starts from nothing and a hang costs only itself.

use std::os::fd::OwnedFd;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use vramshare_api::Mib;
use vramshare_enforce::nvml::Nvml;

use crate::cuda::{Address, Cuda, GRANULE, Handle};
use crate::memory::{steady, whole_gpu};

/// Half of any less would be too little managed memory to tell whether the limit counts it.
const LEAST_FREE_FOR_PAGING: Mib = Mib(128);

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Probe {
    /// Gives an [`Identity`].
    Identity,
    /// These three give a [`Filling`].
    Plain,
    Virtual,
    Exported,
    /// Gives a [`Paging`].
    Managed,
    /// These two give the memory that the GPU loses to it.
    Process,
    Context,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Identity {
    pub name: String,
    pub uuid: String,
    pub cuda_version: String,
    /// As CUDA shows it.
    pub total: Mib,
}

/// What was granted up to the first refusal, and again after all of that was freed.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Filling {
    pub first: Mib,
    pub second: Mib,
    /// What `cuMemGetInfo` showed beforehand, where there was a context to ask.
    pub free_and_total: Option<(Mib, Mib)>,
}

#[derive(Serialize, Deserialize)]
pub struct Paging {
    /// Zero if it was refused.
    pub size: Mib,
    /// How much plain memory was granted before it, beside it, and after it was freed.
    pub room: [Mib; 3],
}

enum Block {
    Plain(Address),
    Virtual(Handle),
    /// Its handle has been released, so only the descriptor keeps it.
    Exported(OwnedFd),
}

pub fn run(probe: Probe, gpu: Option<&str>, limit: Mib) -> Result<Value> {
    let open = || Cuda::open(gpu);
    Ok(match probe {
        Probe::Identity => {
            let cuda = open()?;
            json!(Identity {
                name: cuda.name()?,
                uuid: cuda.uuid()?,
                cuda_version: cuda.version()?,
                total: cuda.total()?
            })
        }
        Probe::Plain | Probe::Virtual | Probe::Exported => json!(fill_twice(&open()?, probe, limit)?),
        Probe::Managed => json!(page(gpu, limit)?),
        Probe::Process | Probe::Context => json!(real_cost(probe, gpu.context("this needs --gpu")?)?),
    })
}

fn fill_twice(cuda: &Cuda, kind: Probe, limit: Mib) -> Result<Filling> {
    let mut free_and_total = None;
    if kind == Probe::Plain {
        cuda.enter_context()?;
        free_and_total = Some(cuda.free_and_total()?);
    }
    let first = room(cuda, kind, limit)?;
    // The process ends with this memory, which the next one must get back.
    let (second, blocks) = fill(cuda, kind, limit)?;
    std::mem::forget(blocks);
    Ok(Filling { first, second, free_and_total })
}

fn page(gpu: Option<&str>, limit: Mib) -> Result<Paging> {
    // NVML is loaded first: were libcuda to load it, it would be bound to the interposer.
    let nvml = Nvml::beneath_the_interposer();
    nvml.path()?;
    let cuda = &Cuda::open(gpu)?;
    cuda.enter_context()?;
    let before = room(cuda, Probe::Plain, limit)?;
    // Never more than is really free, which would evict the pages of others. CUDA shows an unused request as free.
    let free = whole_gpu(&nvml, &cuda.uuid()?)?.free;
    ensure!(free >= LEAST_FREE_FOR_PAGING, "only {free} of the GPU are free");
    let size = Mib(cuda.free_and_total()?.0.min(free).0 / 2).clamp(Mib(1), Mib(512));
    let Some(address) = cuda.allocate_managed(size)? else { return Ok(Paging { size: Mib(0), room: [before; 3] }) };
    let beside = room(cuda, Probe::Plain, limit)?;
    cuda.free(address)?;
    Ok(Paging { size, room: [before, beside, room(cuda, Probe::Plain, limit)?] })
}

/// By NVML's figure for the whole GPU, so a neighbour that allocates meanwhile distorts it.
fn real_cost(probe: Probe, gpu: &str) -> Result<Mib> {
    let nvml = Nvml::beneath_the_interposer();
    let used = || Ok(whole_gpu(&nvml, gpu)?.used);
    let idle = steady(used)?;
    let cuda = Cuda::open(Some(gpu))?;
    cuda.create(GRANULE)?.context("the limit leaves no room")?;
    let started = used()?;
    if probe == Probe::Process {
        return Ok(started - idle - GRANULE);
    }
    cuda.enter_context()?;
    Ok(used()? - started)
}

/// How much can be allocated now. It is freed again.
fn room(cuda: &Cuda, kind: Probe, limit: Mib) -> Result<Mib> {
    let (granted, blocks) = fill(cuda, kind, limit)?;
    for block in blocks {
        match block {
            Block::Plain(address) => cuda.free(address)?,
            Block::Virtual(handle) => cuda.release(handle)?,
            Block::Exported(descriptor) => drop(descriptor),
        }
    }
    Ok(granted)
}

/// Halves the size at each refusal. It stops just past the limit, so one that does not hold harms no neighbour.
fn fill(cuda: &Cuda, kind: Probe, limit: Mib) -> Result<(Mib, Vec<Block>)> {
    let (mut granted, mut blocks) = (Mib(0), Vec::new());
    let mut size = Mib((limit.0 / 16).next_power_of_two()).max(GRANULE);
    while size >= GRANULE && granted <= limit {
        let would_overshoot = size > GRANULE && granted + size > limit;
        match if would_overshoot { None } else { allocate(cuda, kind, size)? } {
            Some(block) => {
                blocks.push(block);
                granted = granted + size;
            }
            None => size = Mib(size.0 / 2),
        }
    }
    Ok((granted, blocks))
}

fn allocate(cuda: &Cuda, kind: Probe, size: Mib) -> Result<Option<Block>> {
    if kind == Probe::Plain {
        return Ok(cuda.allocate(size)?.map(Block::Plain));
    }
    let Some(handle) = cuda.create(size)? else { return Ok(None) };
    if kind == Probe::Virtual {
        return Ok(Some(Block::Virtual(handle)));
    }
    let descriptor = cuda.export(handle)?;
    cuda.release(handle)?;
    Ok(Some(Block::Exported(descriptor)))
}
