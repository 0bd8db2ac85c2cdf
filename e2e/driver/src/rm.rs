//! The resource manager's tree of objects, and the requests that change it: `RmIoctl` in `escape.c`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rustix::io::Errno;
use sim_driver::abi::*;

use crate::caller::{Buffer, Caller};
use crate::dma_buf::NewFile;
use crate::files::FileId;
use crate::hardware;
use crate::kernel::{Allocation, Kernel};

const PAGE: u64 = 4096;

/// `NV_ESC_CHECK_VERSION_STR`
const CHECK_VERSION: u32 = 0xd2;
/// `NV_ESC_RM_MAP_MEMORY`
const MAP_MEMORY: u32 = 0x4e;

pub const CLASS_SYSTEM_MEMORY: u32 = 0x3e;
const CLASS_VIRTUAL_MEMORY: u32 = 0x50a0;
/// Channels and their groups. A CUDA context needs them, and answers that only a real GPU can give.
const UNSIMULATED_CLASSES: [u32; 2] = [0xa06c, 0xc56f];

#[derive(Clone, Default)]
pub struct Object {
    /// The open file through which its client was made.
    pub file: FileId,
    pub pid: u32,
    pub parent: Handle,
    pub class: u32,
    pub gpu: Option<String>,
    pub memory: Option<Arc<Allocation>>,
    pub is_duplicate: bool,
}

/// `NV2080_CTRL_GPU_PID_INFO_VIDEO_MEMORY_USAGE_DATA`
#[derive(Default)]
pub struct Usage {
    pub private: u64,
    pub shared_as_owner: u64,
    pub shared_as_duplicate: u64,
}

#[derive(Default)]
pub struct Objects {
    /// By client and handle. A client is an object of its own.
    by_name: BTreeMap<(Handle, Handle), Object>,
    handles_chosen: u32,
}

impl Objects {
    pub fn get(&self, client: Handle, handle: Handle) -> Result<&Object, Status> {
        self.by_name.get(&(client, handle)).ok_or(INVALID_OBJECT_HANDLE)
    }

    /// A second handle for what `source` is.
    pub fn duplicate(
        &mut self,
        client: Handle,
        parent: Handle,
        handle: &mut Handle,
        source: Object,
    ) -> Result<(), Status> {
        let Object { class, memory, .. } = source;
        let object = Object { class, memory, is_duplicate: true, ..self.child_of(client, parent)? };
        self.insert(Some(client), handle, object)
    }

    /// `RmFreeUnusedClients`.
    pub fn free_clients_unless(&mut self, is_open: impl Fn(FileId) -> bool) {
        self.by_name.retain(|_, object| is_open(object.file));
    }

    /// `gpuGetProcWithObject`.
    pub fn processes_with(&self, class: u32, gpu: &str) -> BTreeSet<u32> {
        let objects =
            self.by_name.values().filter(|object| object.class == class && object.gpu.as_deref() == Some(gpu));
        objects.map(|object| object.pid).collect()
    }

    /// `_gpuCollectMemInfo`. An export belongs to the driver's own client, and so to no process.
    pub fn usage(&self, pid: u32, gpu: &str) -> Usage {
        let mut usage = Usage::default();
        for object in self.by_name.values().filter(|object| object.pid == pid) {
            let Some(memory) = object.memory.as_ref().filter(|memory| memory.gpu == gpu) else { continue };
            match (Arc::strong_count(memory), object.is_duplicate) {
                (1, _) => usage.private += memory.bytes,
                (_, false) => usage.shared_as_owner += memory.bytes,
                (_, true) => usage.shared_as_duplicate += memory.bytes,
            }
        }
        usage
    }

    fn child_of(&self, client: Handle, parent: Handle) -> Result<Object, Status> {
        let Object { file, pid, gpu, .. } = self.get(client, parent)?;
        Ok(Object { file: *file, pid: *pid, parent, gpu: gpu.clone(), ..Object::default() })
    }

    /// A handle of zero asks the driver to choose one.
    fn insert(&mut self, client: Option<Handle>, handle: &mut Handle, object: Object) -> Result<(), Status> {
        if *handle == 0 {
            self.handles_chosen += 1;
            *handle = 0xc1d0_0000 + self.handles_chosen;
        }
        let key = (client.unwrap_or(*handle), *handle);
        if self.by_name.contains_key(&key) {
            return Err(INVALID_OBJECT_HANDLE);
        }
        self.by_name.insert(key, object);
        Ok(())
    }

    fn free(&mut self, client: Handle, handle: Handle) -> Result<(), Status> {
        self.by_name.remove(&(client, handle)).ok_or(INVALID_OBJECT_HANDLE)?;
        let family = self.by_name.range((client, 0)..=(client, Handle::MAX));
        let children: Vec<_> = family.filter(|(_, object)| object.parent == handle).map(|(key, _)| key.1).collect();
        children.into_iter().try_for_each(|child| self.free(client, child))
    }

    /// A client answers only through the file that made it: `rmclientValidate`. A request to make one names none.
    fn check_client(&self, file: FileId, client: Handle) -> Result<(), Status> {
        let is_ours = client == 0 || self.get(client, client).is_ok_and(|client| client.file == file);
        if is_ours { Ok(()) } else { Err(INVALID_CLIENT) }
    }
}

impl Kernel {
    pub fn rm_request(
        &mut self,
        caller: Caller,
        file: FileId,
        number: u32,
        argument: u64,
    ) -> Result<Option<NewFile>, Errno> {
        if number & 0xff == ExportDmaBuf::ESCAPE {
            return self.export_dma_buf(caller, file, number, argument);
        }
        let answered = caller.edit(argument, (number >> 16 & 0x3fff) as usize, |buffer| {
            if number != Transfer::NUMBER {
                return self.dispatch(caller, file, number, buffer).map(|()| None);
            }
            buffer.edit(|wrapped: &mut Transfer| Ok(Some(*wrapped)))
        });
        match answered.map_err(|_| Errno::FAULT)? {
            Some(Transfer { escape, size, argument }) => {
                self.rm_request(caller, file, 3 << 30 | size << 16 | IOCTL_TYPE << 8 | escape, argument)
            }
            None => Ok(None),
        }
    }

    fn dispatch(&mut self, caller: Caller, file: FileId, number: u32, buffer: &mut Buffer) -> Result<(), Status> {
        macro_rules! answer {
            ($request:ident: $layout:ty => $work:expr) => {
                buffer.edit(|$request: &mut $layout| {
                    let outcome = self.objects.check_client(file, $request.client).and_then(|()| $work);
                    $request.status = outcome.err().unwrap_or(OK);
                    Ok(())
                })?
            };
        }
        match number {
            Alloc::NUMBER => answer!(request: Alloc => self.alloc(caller, file, request)),
            ShortAlloc::NUMBER => answer!(short: ShortAlloc => {
                let ShortAlloc { client, parent, handle, class, params, .. } = *short;
                let mut request = Alloc { client, parent, handle, class, params, ..Alloc::default() };
                self.alloc(caller, file, &mut request).map(|()| short.handle = request.handle)
            }),
            Free::NUMBER => answer!(request: Free => self.objects.free(request.client, request.handle)),
            Dup::NUMBER => answer!(request: Dup => {
                let source = self.objects.get(request.source_client, request.source).cloned();
                source.and_then(|it| self.objects.duplicate(request.client, request.parent, &mut request.handle, it))
            }),
            Heap::NUMBER => answer!(request: Heap => self.heap(request)),
            Control::NUMBER => answer!(request: Control => {
                caller.edit(request.params, request.params_size as usize, |params| self.control(caller, request, params))
            }),
            CardInfo::NUMBER => buffer.edit(|info: &mut CardInfo| {
                info.cards = hardware::cards(&self.machine);
                Ok(())
            })?,
            // `nv_ioctl_rm_api_version_t`: the reply "recognised", and the kernel's version.
            _ if number & 0xff == CHECK_VERSION => {
                buffer.set(4, &[1]);
                buffer.set_text(8, &self.machine.driver_version);
            }
            // `NVOS33_PARAMETERS`: an address by which the program later names the mapping, and the status.
            _ if number & 0xff == MAP_MEMORY => buffer.set(32, &[0, buffer.u32(8) & 0xffff, OK]),
            // The real libraries are content when the others change nothing.
            _ => {}
        }
        Ok(())
    }

    fn alloc(&mut self, caller: Caller, file: FileId, request: &mut Alloc) -> Result<(), Status> {
        let Alloc { client, parent, class, params, .. } = *request;
        if matches!(class, 0 | 1 | CLASS_CLIENT) {
            let object = Object { file, pid: caller.pid(), class: CLASS_CLIENT, ..Object::default() };
            return self.objects.insert(None, &mut request.handle, object);
        }
        let mut object = Object { class, ..self.objects.child_of(client, parent)? };
        match class {
            CLASS_DEVICE => {
                let instance = caller.edit(params, 4, |params| Ok(params.u32(0)))?;
                object.gpu = Some(self.machine.gpus.get(instance as usize).ok_or(INVALID_ARGUMENT)?.uuid.clone());
            }
            CLASS_VIDEO_MEMORY => {
                // The structure is longer from r545 on, so only its common start is copied.
                let size_at = std::mem::offset_of!(MemoryParams, size);
                let alignment_at = std::mem::offset_of!(MemoryParams, alignment);
                caller.edit(params, alignment_at + 8, |params| {
                    let size = self.back(&mut object, params.u64(size_at), params.u64(alignment_at))?;
                    params.set_bytes(size_at, &size.to_le_bytes());
                    Ok(())
                })?;
            }
            _ if UNSIMULATED_CLASSES.contains(&class) => return Err(NOT_SUPPORTED),
            _ => {}
        }
        self.objects.insert(Some(client), &mut request.handle, object)
    }

    /// Gives an object its memory, and returns the size after rounding.
    fn back(&mut self, object: &mut Object, size: u64, alignment: u64) -> Result<u64, Status> {
        let bytes = size.checked_next_multiple_of(alignment.max(PAGE)).ok_or(NO_MEMORY)?;
        object.memory = Some(self.allocate(object.pid, object.gpu.as_ref().ok_or(INVALID_OBJECT_HANDLE)?, bytes)?);
        Ok(bytes)
    }

    /// `RmDeprecatedVidHeapControl`, which libcuda 535 allocates through.
    fn heap(&mut self, request: &mut Heap) -> Result<(), Status> {
        let client = request.client;
        let mut object = self.objects.child_of(client, request.parent)?;
        match request.function {
            HEAP_FREE => return self.objects.free(client, request.as_free().handle),
            HEAP_INFO => {
                let memory = self.memory(&object.gpu.ok_or(INVALID_OBJECT_HANDLE)?).map_err(|_| GENERIC_ERROR)?;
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
        object.class = if *allocation.flags & FLAG_VIRTUAL == 0 { CLASS_SYSTEM_MEMORY } else { CLASS_VIRTUAL_MEMORY };
        if allocation.is_video_memory() {
            object.class = CLASS_VIDEO_MEMORY;
            *allocation.size = self.back(&mut object, *allocation.size, PAGE)?;
        }
        self.objects.insert(Some(client), allocation.handle, object)
    }
}
