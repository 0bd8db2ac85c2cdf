//! The requests of the driver's resource manager (RM), by byte offset.
//!
//! The names in comments are those of NVIDIA's open-gpu-kernel-modules. Some structures differ in size between the
//! branches in [`knows_branch`](crate::knows_branch), but only [`DmaBufExport`] does in an offset used here.

use core::ffi::c_int;

use crate::layout::CONTROL_DEVICE_NUMBER;
use crate::sys::{self, Stat};

pub type Handle = u32;
/// `GPU-` and 36 characters.
pub type Uuid = [u8; 40];

pub const MAX_GPUS: usize = 32;

/// `NVOS64_PARAMETERS`
const ALLOC: u32 = 0xc030_462b;
/// `NVOS21_PARAMETERS`
const SHORT_ALLOC: u32 = 0xc020_462b;
/// `NVOS00_PARAMETERS`
const FREE: u32 = 0xc010_4629;
/// `NVOS55_PARAMETERS`
const DUP: u32 = 0xc01c_4634;
/// `NVOS54_PARAMETERS`
const CONTROL: u32 = 0xc020_462a;
/// `NVOS32_PARAMETERS`
const HEAP: u32 = 0xc0b8_464a;
/// `nv_ioctl_export_to_dma_buf_fd_t`. In the longer form, two bytes of options stand before the handles.
const SHORT_EXPORT_TO_DMA_BUF: u32 = 0xca28_46d9;
const EXPORT_TO_DMA_BUF: u32 = 0xca30_46d9;
/// `nv_ioctl_xfer_t`, which wraps any of the others.
const TRANSFER: u32 = 0xc010_46d3;

const GET_ATTACHED_IDS: u32 = 0x201;
const GET_ID_INFO_V2: u32 = 0x205;
const GET_UUID_FROM_GPU_ID: u32 = 0x275;
const EXPORT_OBJECT_TO_FD: u32 = 0x3d05;
const IMPORT_OBJECT_FROM_FD: u32 = 0x3d06;
const EXPORT_OBJECTS_TO_FD: u32 = 0x3d0b;
const IMPORT_OBJECTS_FROM_FD: u32 = 0x3d0c;
const GET_SURFACE_INFO: u32 = 0x41_0110;
const FB_GET_INFO: u32 = 0x2080_1301;
const FB_GET_INFO_V2: u32 = 0x2080_1303;

const OK: u32 = 0;
const INVALID_CLIENT: u32 = 0x23;
const INVALID_OBJECT_HANDLE: u32 = 0x33;
const NO_MEMORY: u32 = 0x51;

/// No GPU has this much, and sums of such sizes cannot overflow.
const MAX_SIZE: u64 = 1 << 52;

#[derive(Clone, Copy)]
pub struct Name {
    pub client: Handle,
    pub handle: Handle,
}

impl Name {
    pub fn sibling(self, handle: Handle) -> Self {
        Self { handle, ..self }
    }

    pub fn key(self) -> u64 {
        u64::from(self.client) << 32 | u64::from(self.handle)
    }

    pub fn from_key(key: u64) -> Self {
        Self { client: (key >> 32) as Handle, handle: key as Handle }
    }
}

/// What a memory query may show, in bytes.
#[derive(Clone, Copy)]
pub struct Report {
    pub total: u64,
    pub most_free: u64,
    /// The unused part of the request. The driver counts others' managed memory as used, but evicts it when asked.
    pub least_free: u64,
}

impl Report {
    fn free(self, by_the_driver: u64) -> u64 {
        by_the_driver.min(self.most_free).max(self.least_free)
    }
}

/// An integer in the program's request, which the driver may rewrite.
#[derive(Clone, Copy)]
pub struct Field<T>(*mut T);

impl<T: Copy + Ord> Field<T> {
    pub fn get(self) -> T {
        // SAFETY: fields come only from a `decode`, whose caller vouches for them.
        unsafe { self.0.read_unaligned() }
    }

    fn set(self, value: T) {
        // SAFETY: as in `get`. Only fields that the driver also writes are set.
        unsafe { self.0.write_unaligned(value) }
    }

    fn cap(self, most: T) {
        self.set(self.get().min(most));
    }
}

/// A structure in the program's request.
#[derive(Clone, Copy)]
pub struct Fields(usize);

impl Fields {
    fn at(address: usize) -> Option<Self> {
        (address != 0).then_some(Self(address))
    }

    fn u8(self, offset: usize) -> Field<u8> {
        Field((self.0 + offset) as *mut u8)
    }

    fn u32(self, offset: usize) -> Field<u32> {
        Field((self.0 + offset) as *mut u32)
    }

    fn u64(self, offset: usize) -> Field<u64> {
        Field((self.0 + offset) as *mut u64)
    }

    fn follow(self, offset: usize) -> Option<Self> {
        Self::at(self.u64(offset).get() as usize)
    }
}

pub struct Request {
    pub kind: Kind,
    client: Handle,
    /// The object that is made, freed or asked about. The driver may choose a new object's handle.
    handle: Field<Handle>,
    pub parent: Handle,
    status: Field<u32>,
}

#[derive(Clone, Copy)]
pub enum Kind {
    Client,
    Device { instance: u32 },
    Subdevice,
    AddressSpace,
    Memory { wanted: u64, granted: Field<u64> },
    Dup { source: Name },
    Free,
    Query(Query),
    Export(Batch),
    Import(Batch),
}

/// Objects that go into, or come out of, consecutive places of an open `/dev/nvidiactl`.
#[derive(Clone, Copy)]
pub struct Batch {
    pub fd: c_int,
    /// The objects' device or parent.
    pub parent: Handle,
    /// Whether the driver takes only a file that holds nothing yet.
    pub is_fresh: bool,
    handles: Fields,
    /// A byte for each object, in which an import of several leaves zero for an empty place.
    types: Option<Fields>,
    count: u16,
    first_place: u16,
}

impl Batch {
    /// Each place, with its object. Only for a request that the driver has accepted, which bounds the count.
    pub fn objects(self) -> impl Iterator<Item = (u32, Handle)> {
        let object =
            move |at: u16| (u32::from(self.first_place) + u32::from(at), self.handles.u32(4 * usize::from(at)).get());
        (0..self.count).map(object)
    }

    /// The objects that an import has made. For an empty place the driver leaves whatever handle it was offered.
    pub fn imported(self) -> impl Iterator<Item = (u32, Handle)> {
        let is_made = move |at| self.types.is_none_or(|types| types.u8(at).get() != 0);
        self.objects().enumerate().filter(move |(at, _)| is_made(*at)).map(|(_, object)| object)
    }
}

#[derive(Clone, Copy)]
pub enum Query {
    Heap(Fields),
    /// The parameters of `FB_GET_INFO`: a count and a pointer to the list.
    List(Fields),
    /// The parameters of `FB_GET_INFO_V2`: a count and the list.
    InlineList(Fields),
}

pub fn has_nvidia_type(number: u32) -> bool {
    (number >> 8) as u8 == b'F'
}

pub fn is_request(number: u32) -> bool {
    matches!(number, ALLOC | SHORT_ALLOC | FREE | DUP | CONTROL | HEAP | TRANSFER)
}

/// Whether this is `/dev/nvidiactl`, the only device that takes these requests.
pub fn is_control_device(fd: c_int) -> bool {
    Stat::of_descriptor(fd).is_ok_and(|stat| stat.character_device == Some(CONTROL_DEVICE_NUMBER))
}

impl Request {
    /// `None` for a request that has no bearing on video memory, or that the driver will reject.
    ///
    /// # Safety
    /// While the result lives, `argument` and the pointers in it must be null or what the driver expects for `number`.
    pub unsafe fn decode(number: u32, argument: usize) -> Option<Self> {
        let (number, fields) = unwrap_transfer(number, argument)?;
        let (kind, handle, status) = match number {
            ALLOC => (class(fields)?, 8, 40),
            SHORT_ALLOC => (class(fields)?, 8, 28),
            FREE => (Kind::Free, 8, 12),
            DUP => (Kind::Dup { source: Name { client: fields.u32(12).get(), handle: fields.u32(16).get() } }, 8, 24),
            CONTROL => (command(fields)?, 4, 28),
            HEAP => match heap_function(fields)? {
                query @ Kind::Query(_) => (query, 4, 20),
                other => (other, 44, 20),
            },
            _ => return None,
        };
        let (client, parent) = (fields.u32(0).get(), fields.u32(4).get());
        Some(Self { kind, client, handle: fields.u32(handle), parent, status: fields.u32(status) })
    }

    pub fn name(&self) -> Name {
        Name { client: self.client, handle: self.handle.get() }
    }

    pub fn has_succeeded(&self) -> bool {
        self.status.get() == OK
    }

    /// Answers as the driver does when a GPU is full.
    pub fn refuse(&self) {
        self.status.set(NO_MEMORY);
    }
}

/// The handles that a dma-buf has duplicated inside the kernel.
pub struct DmaBufExport {
    pub client: Handle,
    handles: Fields,
    count: u32,
}

impl DmaBufExport {
    /// `None` for any other request, or one that has failed.
    ///
    /// # Safety
    /// As for [`Request::decode`], and the `ioctl` must have returned without an error.
    pub unsafe fn decode(fd: c_int, number: u32, argument: usize) -> Option<Self> {
        if !matches!(number, EXPORT_TO_DMA_BUF | SHORT_EXPORT_TO_DMA_BUF | TRANSFER) || !is_nvidia_device(fd) {
            return None;
        }
        let (fields, handles, status) = match unwrap_transfer(number, argument)? {
            (EXPORT_TO_DMA_BUF, fields) => (fields, 36, 2600),
            (SHORT_EXPORT_TO_DMA_BUF, fields) => (fields, 32, 2592),
            _ => return None,
        };
        let (client, count) = (fields.u32(4).get(), fields.u32(12).get());
        (fields.u32(status).get() == OK).then_some(Self { client, handles: Fields(fields.0 + handles), count })
    }

    /// The driver has accepted the count, so it is within the array.
    pub fn handles(&self) -> impl Iterator<Item = Handle> {
        (0..self.count as usize).map(|at| self.handles.u32(4 * at).get())
    }
}

/// Whether this is a GPU's own node or `/dev/nvidiactl`, which share a major number.
fn is_nvidia_device(fd: c_int) -> bool {
    let major = |number: u64| number >> 8;
    Stat::of_descriptor(fd).is_ok_and(|stat| stat.character_device.map(major) == Some(major(CONTROL_DEVICE_NUMBER)))
}

/// The number and structure of a request, or of the one that it wraps.
#[inline(always)]
fn unwrap_transfer(number: u32, argument: usize) -> Option<(u32, Fields)> {
    let fields = Fields::at(argument)?;
    if number != TRANSFER {
        return Some((number, fields));
    }
    let (escape, size) = (fields.u32(0).get(), fields.u32(4).get());
    (escape <= 0xff && size <= 0x3fff).then_some(0xc000_4600 | size << 16 | escape).zip(fields.follow(8))
}

fn class(alloc: Fields) -> Option<Kind> {
    match alloc.u32(12).get() {
        // `NV01_ROOT`, `NV01_ROOT_NON_PRIV`, `NV01_ROOT_CLIENT`
        0 | 1 | 0x41 => Some(Kind::Client),
        // `NV01_DEVICE_0`
        0x80 => Some(Kind::Device { instance: alloc.follow(16).map_or(0, |params| params.u32(0).get()) }),
        // `NV20_SUBDEVICE_0`
        0x2080 => Some(Kind::Subdevice),
        // `FERMI_VASPACE_A`
        0x90f1 => Some(Kind::AddressSpace),
        // `NV01_MEMORY_LOCAL_USER`
        0x40 => {
            let size = alloc.follow(16)?.u64(64);
            Some(Kind::Memory { wanted: size.get().min(MAX_SIZE), granted: size })
        }
        _ => None,
    }
}

fn command(control: Fields) -> Option<Kind> {
    // The parameters of the last four are `NV0000_CTRL_OS_UNIX_*_PARAMS`. The driver refuses any other length.
    let params = |length: u32| control.follow(16).filter(|_| control.u32(24).get() == length);
    let batch = |params: Fields, fd: usize, parent: usize, handles: usize, count_and_place: u32| Batch {
        fd: params.u32(fd).get() as c_int,
        parent: params.u32(parent).get(),
        is_fresh: false,
        handles: Fields(params.0 + handles),
        types: None,
        count: count_and_place as u16,
        first_place: (count_and_place >> 16) as u16,
    };
    match control.u32(8).get() {
        FB_GET_INFO => control.follow(16).map(|params| Kind::Query(Query::List(params))),
        FB_GET_INFO_V2 => control.follow(16).map(|params| Kind::Query(Query::InlineList(params))),
        EXPORT_OBJECT_TO_FD => params(24).map(|it| Kind::Export(Batch { is_fresh: true, ..batch(it, 16, 4, 12, 1) })),
        IMPORT_OBJECT_FROM_FD => params(20).map(|it| Kind::Import(batch(it, 0, 12, 16, 1))),
        EXPORT_OBJECTS_TO_FD => params(2128).map(|it| Kind::Export(batch(it, 0, 4, 76, it.u32(2124).get()))),
        IMPORT_OBJECTS_FROM_FD => params(652)
            .map(|it| Kind::Import(Batch { types: Fields::at(it.0 + 520), ..batch(it, 0, 4, 8, it.u32(648).get()) })),
        _ => None,
    }
}

fn heap_function(heap: Fields) -> Option<Kind> {
    const FLAGS_VIRTUAL: u32 = 0x8_0000;
    /// Zero is video memory.
    const ATTR_LOCATION: u32 = 3 << 25;
    let (attr, size, wanted) = match heap.u32(8).get() {
        // `ALLOC_SIZE`
        2 => (56, 88, heap.u64(88).get()),
        // `ALLOC_TILED_PITCH_HEIGHT`, whose size the driver works out from height and pitch
        6 => (64, 88, u64::from(heap.u32(56).get()) * u64::from(heap.u32(60).get())),
        // `ALLOC_SIZE_RANGE`
        14 => (56, 80, heap.u64(80).get()),
        // `FREE`
        3 => return Some(Kind::Free),
        // `INFO`
        5 => return Some(Kind::Query(Query::Heap(heap))),
        _ => return None,
    };
    let is_video_memory = heap.u32(52).get() & FLAGS_VIRTUAL == 0 && heap.u32(attr).get() & ATTR_LOCATION == 0;
    is_video_memory.then_some(Kind::Memory { wanted: wanted.min(MAX_SIZE), granted: heap.u64(size) })
}

impl Query {
    /// Rewrites the figures of a query that the driver has answered, and so found well formed.
    pub fn rewrite(self, report: Report) {
        let (count, list) = match self {
            Self::Heap(heap) => {
                heap.u64(24).cap(report.total);
                heap.u64(32).set(report.free(heap.u64(32).get()));
                // The largest free block.
                return heap.u64(56).cap(report.most_free);
            }
            Self::List(params) => (params.u32(0).get(), params.follow(8)),
            Self::InlineList(params) => (params.u32(0).get(), Fields::at(params.0 + 4)),
        };
        let Some(list) = list else { return };
        for offset in (0..count as usize).map(|entry| entry * 8) {
            let kibibytes = list.u32(offset + 4);
            let found = u64::from(kibibytes.get()) << 10;
            let shown = match list.u32(offset).get() {
                // `RAM_SIZE`, `TOTAL_RAM_SIZE`, `HEAP_SIZE`, `MAPPABLE_HEAP_SIZE`, `USABLE_RAM_SIZE`
                7 | 8 | 9 | 0xa | 0x20 => found.min(report.total),
                // `LARGEST_FREE_REGION_SIZE_KB`
                0x12 => found.min(report.most_free),
                // `HEAP_FREE`
                0x16 => report.free(found),
                // `HEAP_RECLAIMABLE`, which would promise more than is free
                0x44 => 0,
                _ => continue,
            };
            kibibytes.set(u32::try_from(shown >> 10).unwrap_or(u32::MAX));
        }
    }
}

/// Asks the driver which GPU a device instance is.
pub fn uuid_of(fd: c_int, client: Handle, instance: u32) -> Option<Uuid> {
    let mut ids = [0; MAX_GPUS];
    ask(fd, client, GET_ATTACHED_IDS, &mut ids).filter(|&status| status == OK)?;
    let &id = ids.iter().take_while(|&&id| id != u32::MAX).find(|&&id| {
        let mut info = [id, 0, 0, 0, 0, 0, 0, 0];
        ask(fd, client, GET_ID_INFO_V2, &mut info) == Some(OK) && info[2] == instance
    })?;
    // The ID, flags that ask for text, 256 bytes of it, and its length.
    let mut query = [0; 67];
    query[0] = id;
    ask(fd, client, GET_UUID_FROM_GPU_ID, &mut query).filter(|&status| status == OK)?;
    let uuid: Uuid = *query.map(u32::to_ne_bytes).as_flattened().get(8..)?.first_chunk()?;
    // Anything else would name no directory, and pass for a GPU without a limit.
    (matches!(uuid, [b'G', b'P', b'U', b'-', ..]) && uuid.iter().all(u8::is_ascii_graphic)).then_some(uuid)
}

/// Asks the driver how large an object is. `None` unless it is video memory.
pub fn size_of_video_memory(fd: c_int, object: Name) -> Option<u64> {
    const ADDR_SPACE_TYPE: u32 = 9;
    const VIDMEM: u32 = 2;
    /// In pages of 4Ki.
    const PHYS_SIZE: u32 = 7;
    let mut list = [ADDR_SPACE_TYPE, 0, PHYS_SIZE, 0];
    let address = list.as_mut_ptr() as usize;
    ask_object(fd, object, GET_SURFACE_INFO, &mut [2, 0, address as u32, (address >> 32) as u32])
        .filter(|&status| status == OK && list[1] == VIDMEM)
        .map(|_| u64::from(list[3]) << 12)
}

pub fn free(fd: c_int, Name { client, handle }: Name, parent: Handle) {
    let mut request = [client, parent, handle, OK];
    // SAFETY: the request is as long as its number says, and holds no pointer.
    let _ = unsafe { sys::ioctl(fd, FREE, &raw mut request as usize) };
}

/// In doubt, true.
pub fn has_client(fd: c_int, client: Handle) -> bool {
    is_control_device(fd)
        && !matches!(
            ask(fd, client, GET_ATTACHED_IDS, &mut [0; MAX_GPUS]),
            Some(INVALID_CLIENT | INVALID_OBJECT_HANDLE)
        )
}

/// Sends a command to a client and returns its status.
fn ask(fd: c_int, client: Handle, command: u32, params: &mut [u32]) -> Option<u32> {
    ask_object(fd, Name { client, handle: client }, command, params)
}

fn ask_object(fd: c_int, Name { client, handle }: Name, command: u32, params: &mut [u32]) -> Option<u32> {
    let address = params.as_mut_ptr() as usize;
    let words = [client, handle, command, 0, address as u32, (address >> 32) as u32, size_of_val(params) as u32, OK];
    #[repr(align(8))]
    struct Control([u32; 8]);
    let mut control = Control(words);
    // SAFETY: the request gives the parameters' true length, and any list that they point to is as long as they say.
    unsafe { sys::ioctl(fd, CONTROL, &raw mut control as usize) }.ok().map(|_| control.0[7])
}
