//! Plays the driver's resource manager: keeps its tree of objects, and takes their memory from the simulated driver.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use serde::de::DeserializeOwned;
use sim_driver::{CONTAINER_SOCKET, Call, Code, Gpu, Machine, Memory};

use crate::abi::*;

const PAGE: u64 = 4096;
/// GPU IDs differ from device instances, as on real machines.
const FIRST_GPU_ID: u32 = 0x1a00;

static KERNEL: Mutex<Kernel> =
    Mutex::new(Kernel { files: BTreeMap::new(), objects: BTreeMap::new(), last_handle: 0xc1d0_0000 });

struct Kernel {
    files: BTreeMap<c_int, Arc<File>>,
    /// By client and handle. A client is an object of its own.
    objects: BTreeMap<(Handle, Handle), Object>,
    last_handle: Handle,
}

/// An open `/dev/nvidiactl`.
struct File {
    connection: Mutex<sim_driver::Client>,
    /// By device instance.
    gpus: Vec<Gpu>,
}

#[derive(Clone, Default)]
struct Object {
    fd: c_int,
    parent: Handle,
    gpu: Option<String>,
    _memory: Option<Arc<Allocation>>,
}

struct Allocation {
    file: Arc<File>,
    gpu: String,
    bytes: u64,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // A driver that has gone holds nothing.
        let _ = self.file.call::<()>(Call::Free { gpu: self.gpu.clone(), bytes: self.bytes });
    }
}

impl File {
    fn call<T: DeserializeOwned>(&self, call: Call) -> Result<T, Status> {
        self.connection.lock().unwrap().call(&call).map_err(|code| match code {
            Code::Memory => NO_MEMORY,
            Code::NotSupported => NOT_SUPPORTED,
            _ => GENERIC_ERROR,
        })
    }

    fn gpu(&self, instance: u32) -> Result<&Gpu, Status> {
        self.gpus.get(instance as usize).ok_or(INVALID_ARGUMENT)
    }
}

/// Stands for the driver's `open`. Returns the machine's GPUs, by device instance.
pub fn open(fd: c_int) -> io::Result<Vec<Gpu>> {
    let socket = std::env::var_os("SIM_DRIVER_SOCKET").map_or(CONTAINER_SOCKET.into(), PathBuf::from);
    let mut connection = sim_driver::Client::connect(&socket)
        .map_err(|error| io::Error::other(format!("cannot reach {}: {error}", socket.display())))?;
    let Machine { gpus, .. } = connection.call(&Call::Open).map_err(|code| io::Error::other(format!("{code:?}")))?;
    KERNEL.lock().unwrap().files.insert(fd, Arc::new(File { connection: Mutex::new(connection), gpus: gpus.clone() }));
    Ok(gpus)
}

/// Stands for the driver's `release`, which frees the descriptor's clients.
pub fn close(fd: c_int) {
    let mut kernel = KERNEL.lock().unwrap();
    kernel.objects.retain(|_, object| object.fd != fd);
    kernel.files.remove(&fd);
}

/// A [`Handler`](crate::trap::Handler).
///
/// # Safety
/// `argument`, and the pointers in it, must be null or what `number` implies.
pub unsafe fn ioctl(fd: c_int, number: u32, argument: u64) -> i64 {
    let mut kernel = KERNEL.lock().unwrap();
    if !kernel.files.contains_key(&fd) {
        return -i64::from(libc::ENOTTY);
    }
    if argument == 0 {
        return -i64::from(libc::EFAULT);
    }
    macro_rules! answer {
        ($request:ident: $layout:ty => $work:expr) => {{
            let $request = &mut *(argument as *mut $layout);
            $request.status = kernel.check_client(fd, $request.client).and_then(|()| $work).err().unwrap_or(OK);
        }};
    }
    // SAFETY: the caller's promise.
    unsafe {
        match number {
            Alloc::NUMBER => {
                answer!(r: Alloc => kernel.alloc(fd, r.client, r.parent, &mut r.handle, r.class, r.params))
            }
            ShortAlloc::NUMBER => {
                answer!(r: ShortAlloc => kernel.alloc(fd, r.client, r.parent, &mut r.handle, r.class, r.params))
            }
            Free::NUMBER => answer!(request: Free => kernel.free(request.client, request.handle)),
            Dup::NUMBER => answer!(request: Dup => kernel.dup(request)),
            Heap::NUMBER => answer!(request: Heap => kernel.heap(request)),
            Control::NUMBER => answer!(request: Control => kernel.control(request)),
            Transfer::NUMBER => {
                drop(kernel);
                let Transfer { escape, size, argument } = *(argument as *const Transfer);
                return ioctl(fd, 3 << 30 | size << 16 | IOCTL_TYPE << 8 | escape, argument);
            }
            _ => return -i64::from(libc::EINVAL),
        }
    }
    0
}

impl Kernel {
    /// A client answers only on the descriptor that made it. A request to make one names none.
    fn check_client(&self, fd: c_int, client: Handle) -> Result<(), Status> {
        let is_ours = client == 0 || self.object(client, client).is_ok_and(|client| client.fd == fd);
        if is_ours { Ok(()) } else { Err(INVALID_CLIENT) }
    }

    fn object(&self, client: Handle, handle: Handle) -> Result<&Object, Status> {
        self.objects.get(&(client, handle)).ok_or(INVALID_OBJECT_HANDLE)
    }

    fn child_of(&self, client: Handle, parent: Handle) -> Result<Object, Status> {
        Ok(Object { parent, _memory: None, ..self.object(client, parent)?.clone() })
    }

    /// A handle of zero asks the driver to choose one.
    fn insert(&mut self, client: Option<Handle>, handle: &mut Handle, object: Object) -> Result<(), Status> {
        if *handle == 0 {
            self.last_handle += 1;
            *handle = self.last_handle;
        }
        let key = (client.unwrap_or(*handle), *handle);
        if self.objects.contains_key(&key) {
            return Err(INVALID_OBJECT_HANDLE);
        }
        self.objects.insert(key, object);
        Ok(())
    }

    fn back(&self, object: &mut Object, size: &mut u64, alignment: u64) -> Result<(), Status> {
        let (file, gpu) = (self.files[&object.fd].clone(), object.gpu.clone().ok_or(INVALID_OBJECT_HANDLE)?);
        let bytes = size.checked_next_multiple_of(alignment.max(PAGE)).ok_or(NO_MEMORY)?;
        file.call::<()>(Call::Alloc { gpu: gpu.clone(), bytes })?;
        (object._memory, *size) = (Some(Arc::new(Allocation { file, gpu, bytes })), bytes);
        Ok(())
    }

    fn memory(&self, object: &Object) -> Result<Memory, Status> {
        self.files[&object.fd].call(Call::Memory { gpu: object.gpu.clone().ok_or(INVALID_OBJECT_HANDLE)? })
    }

    unsafe fn alloc(
        &mut self,
        fd: c_int,
        client: Handle,
        parent: Handle,
        handle: &mut Handle,
        class: u32,
        params: u64,
    ) -> Result<(), Status> {
        if class == CLASS_CLIENT {
            return self.insert(None, handle, Object { fd, ..Object::default() });
        }
        let mut object = self.child_of(client, parent)?;
        if class == CLASS_DEVICE {
            // SAFETY: the class implies the type.
            let params = unsafe { pointee::<DeviceParams>(params) }?;
            object.gpu = Some(self.files[&fd].gpu(params.instance)?.uuid.clone());
        } else if class == CLASS_VIDEO_MEMORY {
            // SAFETY: the class implies the type.
            let params = unsafe { pointee::<MemoryParams>(params) }?;
            self.back(&mut object, &mut params.size, params.alignment)?;
        }
        self.insert(Some(client), handle, object)
    }

    fn free(&mut self, client: Handle, handle: Handle) -> Result<(), Status> {
        self.objects.remove(&(client, handle)).ok_or(INVALID_OBJECT_HANDLE)?;
        let family = self.objects.range((client, 0)..=(client, Handle::MAX));
        let children: Vec<_> = family.filter(|(_, object)| object.parent == handle).map(|(key, _)| key.1).collect();
        children.into_iter().try_for_each(|child| self.free(client, child))
    }

    fn dup(&mut self, request: &mut Dup) -> Result<(), Status> {
        let _memory = self.object(request.source_client, request.source)?._memory.clone();
        let object = Object { _memory, ..self.child_of(request.client, request.parent)? };
        self.insert(Some(request.client), &mut request.handle, object)
    }

    fn heap(&mut self, request: &mut Heap) -> Result<(), Status> {
        let client = request.client;
        let mut object = self.child_of(client, request.parent)?;
        match request.function {
            HEAP_FREE => return self.free(client, request.as_free().handle),
            HEAP_INFO => {
                let memory = self.memory(&object)?;
                (request.total, request.free) = (memory.total - memory.reserved, memory.free);
                return Ok(());
            }
            HEAP_ALLOC_TILED => {
                let tiled = request.as_tiled();
                tiled.size = u64::from(tiled.height) * u64::from(tiled.pitch.cast_unsigned());
            }
            _ => {}
        }
        let allocation = request.as_allocation().ok_or(NOT_SUPPORTED)?;
        if allocation.is_video_memory() {
            self.back(&mut object, allocation.size, PAGE)?;
        }
        self.insert(Some(client), allocation.handle, object)
    }

    unsafe fn control(&self, request: &Control) -> Result<(), Status> {
        unsafe fn params<'a, T>(request: &Control) -> Result<&'a mut T, Status> {
            // SAFETY: the command implies the type.
            unsafe { pointee(if request.params_size as usize == size_of::<T>() { request.params } else { 0 }) }
        }
        let object = self.object(request.client, request.object)?;
        let file = &self.files[&object.fd];
        // SAFETY: each command is read as its own type, and a list is as long as its count says.
        unsafe {
            match request.command {
                AttachedIds::CODE => {
                    let id =
                        |instance| if instance < file.gpus.len() { FIRST_GPU_ID + instance as u32 } else { NO_GPU };
                    params::<AttachedIds>(request)?.ids = std::array::from_fn(id);
                }
                IdInfo::CODE => {
                    let info = params::<IdInfo>(request)?;
                    info.device_instance = info.id.wrapping_sub(FIRST_GPU_ID);
                    file.gpu(info.device_instance)?;
                }
                UuidFromId::CODE => {
                    let query = params::<UuidFromId>(request)?;
                    let uuid = file.gpu(query.id.wrapping_sub(FIRST_GPU_ID))?.uuid.as_bytes();
                    query.uuid = std::array::from_fn(|at| uuid.get(at).copied().unwrap_or(0));
                    query.length = uuid.len() as u32 + 1;
                }
                FbInfo::CODE => {
                    let FbInfo { count, entries } = *params(request)?;
                    fill(std::slice::from_raw_parts_mut(pointee(entries)?, count as usize), self.memory(object)?);
                }
                FbInfoV2::CODE => {
                    let FbInfoV2 { count, entries } = params(request)?;
                    fill(entries.get_mut(..*count as usize).ok_or(INVALID_ARGUMENT)?, self.memory(object)?);
                }
                _ => return Err(NOT_SUPPORTED),
            }
        }
        Ok(())
    }
}

fn fill(entries: &mut [FbEntry], memory: Memory) {
    for entry in entries {
        let bytes = match entry.index {
            FB_RAM_SIZE | FB_TOTAL_RAM_SIZE => memory.total,
            FB_HEAP_SIZE | FB_USABLE_RAM_SIZE => memory.total - memory.reserved,
            FB_HEAP_FREE => memory.free,
            _ => continue,
        };
        entry.value = (bytes >> 10) as u32;
    }
}
