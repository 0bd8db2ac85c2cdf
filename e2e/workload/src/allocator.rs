//! The two ways to memory on one GPU: requests of our own, and libcuda.

use std::fs::File;

use anyhow::Result;
use gpu_alloc::client::{Client, open_device};
use gpu_alloc::gpu::{Gpu, failure, is_out_of_memory};
use vramshare_api::Mib;
use vramshare_verify::cuda::Cuda;

/// The driver's handle, or libcuda's.
pub type Handle = u64;

pub struct Allocator {
    /// Queries always go this way, since libcuda answers them only in a context.
    pub gpu: Gpu,
    cuda: Option<Cuda>,
}

impl Allocator {
    pub fn open(client: &Client, uuid: Option<&str>, uses_cuda: bool) -> Result<Self> {
        let gpu = Gpu::open(client, uuid)?;
        if uses_cuda {
            return Ok(Self { cuda: Some(Cuda::open(Some(&gpu.uuid))?), gpu });
        }
        gpu.appear_in_process_list(client).map_err(failure)?;
        Ok(Self { gpu, cuda: None })
    }

    /// `None` if it is refused.
    pub fn allocate(&self, client: &Client, size: Mib) -> Result<Option<Handle>> {
        if let Some(cuda) = &self.cuda {
            return cuda.create(size);
        }
        match client.memory(self.gpu.device, 0, size.bytes()) {
            Err(status) if is_out_of_memory(status) => Ok(None),
            outcome => Ok(Some(outcome.map_err(failure)?.into())),
        }
    }

    pub fn free(&self, client: &Client, handle: Handle) -> Result<()> {
        match &self.cuda {
            Some(cuda) => cuda.release(handle),
            None => client.free(handle.try_into()?).map_err(failure),
        }
    }

    pub fn export(&self, client: &Client, handle: Handle) -> Result<File> {
        if let Some(cuda) = &self.cuda {
            return Ok(cuda.export(handle)?.into());
        }
        let file = open_device("ctl")?;
        client.export(&file, self.gpu.device, 0, &[handle.try_into()?]).map_err(failure)?;
        Ok(file)
    }

    pub fn import(&self, client: &Client, exported: &File) -> Result<Handle> {
        match &self.cuda {
            Some(cuda) => cuda.import(exported),
            None => Ok(client.import(exported, 0, self.gpu.device).map_err(failure)?.into()),
        }
    }
}
