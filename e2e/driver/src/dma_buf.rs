//! Exports to a dma-buf: `nv_dma_buf_export` in `nv-dmabuf.c`. Offsets and sizes are not checked.

use std::fs::File;

use rustix::io::Errno;
use sim_driver::abi::*;

use crate::caller::Caller;
use crate::files::{Device, FileId};
use crate::kernel::Kernel;

/// A file for the caller, who learns its descriptor from the integer at `address`.
pub struct NewFile {
    pub file: File,
    pub address: u64,
}

impl Kernel {
    /// Only a GPU's own node takes the request: `nvidia_ioctl` in `nv.c`. A real driver knows one of the two layouts.
    pub fn export_dma_buf(
        &mut self,
        caller: Caller,
        node: FileId,
        number: u32,
        address: u64,
    ) -> Result<Option<NewFile>, Errno> {
        let Some(Device::Gpu(gpu)) = self.files.open.get(&node).map(|file| file.device.clone()) else {
            return Err(Errno::INVAL);
        };
        macro_rules! answer {
            ($layout:ty) => {
                caller.edit(address, size_of::<$layout>(), |buffer| {
                    buffer.edit(|request: &mut $layout| {
                        let handles = request.handles.get(..request.count as usize).ok_or(INVALID_ARGUMENT);
                        let made = handles.and_then(|it| self.create_dma_buf(&gpu, request.fd, request.client, it));
                        request.status = made.as_ref().err().copied().unwrap_or(OK);
                        Ok(made.ok().map(|file| NewFile { file, address }))
                    })
                })
            };
        }
        match number {
            ExportDmaBuf::NUMBER => answer!(ExportDmaBuf).map_err(|_| Errno::FAULT),
            ShortExportDmaBuf::NUMBER => answer!(ShortExportDmaBuf).map_err(|_| Errno::FAULT),
            _ => Err(Errno::INVAL),
        }
    }

    /// The file holds a duplicate of each handle (`rm_dma_buf_dup_mem_handle`) until it is closed
    /// (`nv_dma_buf_release`). Each must be video memory of this GPU (`RmDmabufVerifyMemHandle`).
    fn create_dma_buf(&mut self, gpu: &str, fd: i32, client: Handle, handles: &[Handle]) -> Result<File, Status> {
        // Adding to an existing dma-buf is not simulated.
        if fd != -1 {
            return Err(NOT_SUPPORTED);
        }
        let duplicate = |&handle: &Handle| {
            let object = self.objects.get(client, handle)?;
            object.memory.as_ref().filter(|memory| memory.gpu == gpu).ok_or(INVALID_ARGUMENT)?;
            Ok(Some(object.clone()))
        };
        let duplicates = handles.iter().map(duplicate).collect::<Result<_, Status>>()?;
        self.files.create_dma_buf(duplicates).map_err(|_| GENERIC_ERROR)
    }
}
