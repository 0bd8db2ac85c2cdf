//! A stand-in `libcuda.so.1` with the calls of `vramshare verify`, for one GPU.
//!
//! The real library cannot make a context without a GPU, and none is published for r615 alone. So this one is what runs
//! the checks of plain and managed memory, and those of cgroup mode. All that it does is assumed.
//!
//! Each function has the signature that `cuda.h` gives it.
#![allow(non_snake_case, clippy::missing_safety_doc)]

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::os::fd::IntoRawFd;
use std::sync::OnceLock;

use gpu_alloc::client::{Client, open_device, through_libc};
use gpu_alloc::gpu::{Gpu, is_out_of_memory};
use sim_driver::MIB;
use sim_driver::abi::{GENERIC_ERROR, Handle, Status};

const OUT_OF_MEMORY: c_int = 2;
const NOT_INITIALIZED: c_int = 3;
const NO_DEVICE: c_int = 100;
const UNKNOWN: c_int = 999;

/// What a context allocates for itself.
const CONTEXT_BYTES: u64 = 512 * MIB;

static SESSION: OnceLock<Option<(Client, Gpu)>> = OnceLock::new();

/// Turns the outcome of `work` into a `CUresult`.
fn with_gpu(work: impl FnOnce(&Client, &Gpu) -> Result<(), Status>) -> c_int {
    let Some(Some((client, gpu))) = SESSION.get() else { return NOT_INITIALIZED };
    work(client, gpu).map_or_else(|status| if is_out_of_memory(status) { OUT_OF_MEMORY } else { UNKNOWN }, |()| 0)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuInit(_flags: c_uint) -> c_int {
    let open = || {
        let client = Client::open(through_libc, 0).ok()?;
        Gpu::open(&client, None).ok().map(|gpu| (client, gpu))
    };
    if SESSION.get_or_init(open).is_some() { 0 } else { NO_DEVICE }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGetErrorName(code: c_int, name: &mut *const c_char) -> c_int {
    *name = match code {
        OUT_OF_MEMORY => c"CUDA_ERROR_OUT_OF_MEMORY",
        NO_DEVICE => c"CUDA_ERROR_NO_DEVICE",
        _ => c"CUDA_ERROR_UNKNOWN",
    }
    .as_ptr();
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDriverGetVersion(version: &mut c_int) -> c_int {
    *version = 13040;
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetName(name: &mut [u8; 14], _length: c_int, _device: c_int) -> c_int {
    *name = *b"Simulated GPU\0";
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetUuid(uuid: &mut [u8; 16], _device: c_int) -> c_int {
    with_gpu(|_, gpu| {
        *uuid = sim_driver::abi::binary_uuid(&gpu.uuid);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceTotalMem_v2(total: &mut u64, _device: c_int) -> c_int {
    cuMemGetInfo_v2(&mut 0, total)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemGetInfo_v2(free: &mut u64, total: &mut u64) -> c_int {
    with_gpu(|client, gpu| gpu.memory(client).map(|memory| (*total, *free) = memory))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDevicePrimaryCtxRetain(_context: *mut *mut c_void, _device: c_int) -> c_int {
    with_gpu(|client, gpu| client.memory(gpu.device, 0, CONTEXT_BYTES).and_then(|_| gpu.appear_in_process_list(client)))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxSetCurrent(_context: *mut c_void) -> c_int {
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxSynchronize() -> c_int {
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemsetD8_v2(_address: u64, _value: u8, _bytes: u64) -> c_int {
    0
}

/// The address is the memory's handle.
#[unsafe(no_mangle)]
pub extern "C" fn cuMemAlloc_v2(address: &mut u64, bytes: u64) -> c_int {
    with_gpu(|client, gpu| client.memory(gpu.device, 0, bytes).map(|handle| *address = handle.into()))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAllocManaged(address: &mut u64, bytes: u64, _flags: c_uint) -> c_int {
    with_gpu(|_, gpu| gpu.page_in(bytes).map(|base| *address = base).map_err(|_| GENERIC_ERROR))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemFree_v2(address: u64) -> c_int {
    with_gpu(|client, gpu| match Handle::try_from(address) {
        Ok(handle) => client.free(handle),
        Err(_) => gpu.free_pages(address).map_err(|_| GENERIC_ERROR),
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemCreate(handle: &mut u64, bytes: u64, _properties: *const c_void, _flags: u64) -> c_int {
    cuMemAlloc_v2(handle, bytes)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemRelease(handle: u64) -> c_int {
    cuMemFree_v2(handle)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemExportToShareableHandle(fd: &mut c_int, handle: u64, _kind: c_uint, _flags: u64) -> c_int {
    with_gpu(|client, gpu| {
        let file = open_device("ctl").map_err(|_| GENERIC_ERROR)?;
        client.export(&file, gpu.device, 0, &[handle as Handle]).map(|()| *fd = file.into_raw_fd())
    })
}
