//! Requests to the driver's resource manager, field for field as in the headers of open-gpu-kernel-modules 580.
//!
//! The simulated kernel and `gpu-alloc` use them. The interposer describes the same requests by offset and shares
//! nothing with this file, so that each checks the other.

pub type Handle = u32;
pub type Status = u32;

pub const OK: Status = 0;
pub const INVALID_ARGUMENT: Status = 0x1f;
pub const INVALID_CLIENT: Status = 0x23;
pub const INVALID_OBJECT_HANDLE: Status = 0x33;
pub const NO_MEMORY: Status = 0x51;
pub const NOT_SUPPORTED: Status = 0x56;
pub const STATE_IN_USE: Status = 0x63;
/// `NV_ERR_RESOURCE_ACCOUNTING_HARD_LIMIT_EXCEEDED`, from r615.
pub const HARD_LIMIT_EXCEEDED: Status = 0x8d;
pub const GENERIC_ERROR: Status = 0xffff;

pub const CLASS_VIDEO_MEMORY: u32 = 0x40;
pub const CLASS_CLIENT: u32 = 0x41;
pub const CLASS_DEVICE: u32 = 0x80;
pub const CLASS_SUBDEVICE: u32 = 0x2080;
pub const CLASS_ADDRESS_SPACE: u32 = 0x90f1;
/// `AMPERE_COMPUTE_A`, which a CUDA context makes. NVML lists only processes that have such an object.
pub const CLASS_COMPUTE: u32 = 0xc6c0;

pub const FLAG_VIRTUAL: u32 = 0x8_0000;
pub const ATTR_LOCATION: u32 = 3 << 25;
pub const ATTR_LOCATION_PCI: u32 = 1 << 25;
pub const ATTR_LOCATION_ANY: u32 = 3 << 25;

pub const HEAP_ALLOC_SIZE: u32 = 2;
pub const HEAP_FREE: u32 = 3;
pub const HEAP_INFO: u32 = 5;
pub const HEAP_ALLOC_TILED: u32 = 6;
pub const HEAP_ALLOC_RANGE: u32 = 14;

pub const FB_RAM_SIZE: u32 = 7;
pub const FB_TOTAL_RAM_SIZE: u32 = 8;
pub const FB_HEAP_SIZE: u32 = 9;
pub const FB_HEAP_FREE: u32 = 0x16;
pub const FB_USABLE_RAM_SIZE: u32 = 0x20;

pub const IOCTL_TYPE: u32 = b'F' as u32;
pub const NO_GPU: u32 = u32::MAX;

/// The requests of `/dev/nvidia-uvm`, whose numbers carry no type or size.
pub const UVM_FREE: u32 = 34;
pub const UVM_MIGRATE: u32 = 51;

/// A C structure.
///
/// # Safety
/// Any bytes must make a valid value.
pub unsafe trait Layout: Copy + Default {}

/// The argument of an `ioctl`.
pub trait Request: Layout {
    const ESCAPE: u32;
    /// `_IOWR('F', ESCAPE, Self)`.
    const NUMBER: u32 = 3 << 30 | (size_of::<Self>() as u32) << 16 | IOCTL_TYPE << 8 | Self::ESCAPE;
}

/// The parameters of a [`Control`].
pub trait Command: Layout {
    const CODE: u32;
}

macro_rules! layouts {
    ($($(#[$doc:meta])* $name:ident $(: $kind:ident::$key:ident = $value:literal)? { $($field:ident: $type:ty),* $(,)? })*) => {$(
        $(#[$doc])*
        #[repr(C)]
        #[derive(Clone, Copy)]
        pub struct $name { $(pub $field: $type),* }

        impl Default for $name {
            fn default() -> Self {
                // SAFETY: every field is made of integers.
                unsafe { std::mem::zeroed() }
            }
        }

        // SAFETY: every field is made of integers.
        unsafe impl Layout for $name {}

        $(impl $kind for $name { const $key: u32 = $value; })?
    )*};
}

layouts! {
    /// `NVOS64_PARAMETERS`
    Alloc: Request::ESCAPE = 0x2b {
        client: Handle, parent: Handle, handle: Handle, class: u32, params: u64, rights: u64, params_size: u32,
        flags: u32, status: Status,
    }
    /// `NVOS21_PARAMETERS`
    ShortAlloc: Request::ESCAPE = 0x2b {
        client: Handle, parent: Handle, handle: Handle, class: u32, params: u64, params_size: u32, status: Status,
    }
    /// `NVOS00_PARAMETERS`
    Free: Request::ESCAPE = 0x29 { client: Handle, parent: Handle, handle: Handle, status: Status }
    /// `NVOS55_PARAMETERS`
    Dup: Request::ESCAPE = 0x34 {
        client: Handle, parent: Handle, handle: Handle, source_client: Handle, source: Handle, flags: u32, status: Status,
    }
    /// `NVOS54_PARAMETERS`
    Control: Request::ESCAPE = 0x2a {
        client: Handle, object: Handle, command: u32, flags: u32, params: u64, params_size: u32, status: Status,
    }
    /// `NVOS32_PARAMETERS`. `data` is a union, which [`Heap::data`] reads.
    Heap: Request::ESCAPE = 0x4a {
        client: Handle, parent: Handle, function: u32, address_space: Handle, ivc_heap: i16, status: Status, total: u64,
        free: u64, data: [u64; 18],
    }
    /// `nv_ioctl_card_info_t` for each of 32 GPUs.
    CardInfo: Request::ESCAPE = 200 { cards: [Card; 32] }
    Card {
        is_valid: u8, domain: u32, bus: u8, slot: u8, function: u8, vendor: u16, device: u16, id: u32, interrupt: u16,
        ranges: [u64; 4], minor: u32, name: [u8; 10],
    }
    /// `nv_ioctl_xfer_t`, which wraps another request.
    Transfer: Request::ESCAPE = 211 { escape: u32, size: u32, argument: u64 }

    /// `nv_ioctl_export_to_dma_buf_fd_t` of r595. A descriptor of -1 asks for a new dma-buf.
    ExportDmaBuf: Request::ESCAPE = 217 {
        fd: i32, client: Handle, capacity: u32, count: u32, index: u32, total_size: u64, mapping_type: u8,
        allows_mmap: u8, handles: [Handle; 128], offsets: [u64; 128], sizes: [u64; 128], status: Status,
    }
    /// The same of r535 and r550.
    ShortExportDmaBuf: Request::ESCAPE = 217 {
        fd: i32, client: Handle, capacity: u32, count: u32, index: u32, total_size: u64, handles: [Handle; 128],
        offsets: [u64; 128], sizes: [u64; 128], status: Status,
    }

    /// `AllocSize`, up to the last field in use here.
    HeapAllocSize {
        owner: u32, handle: Handle, kind: u32, flags: u32, attr: u32, format: u32, compression: u32, zcull: u32,
        partition_stride: u32, width: u32, height: u32, size: u64,
    }
    /// `AllocTiledPitchHeight`, likewise.
    HeapAllocTiled {
        owner: u32, handle: Handle, kind: u32, flags: u32, height: u32, pitch: i32, attr: u32, width: u32, format: u32,
        compression: u32, zcull: u32, partition_stride: u32, size: u64,
    }
    /// `AllocSizeRange`, likewise.
    HeapAllocRange {
        owner: u32, handle: Handle, kind: u32, flags: u32, attr: u32, format: u32, compression: u32, zcull: u32,
        partition_stride: u32, size: u64,
    }
    /// `Free`
    HeapFree { owner: u32, handle: Handle, flags: u32 }

    /// `NV_MEMORY_ALLOCATION_PARAMS`
    MemoryParams {
        owner: u32, kind: u32, flags: u32, width: u32, height: u32, pitch: i32, attr: u32, attr2: u32, format: u32,
        compression: u32, zcull: u32, range_low: u64, range_high: u64, size: u64, alignment: u64, offset: u64, limit: u64,
        address: u64, ctag_offset: u32, address_space: Handle, internal_flags: u32, tag: u32, numa_node: i32,
    }
    /// `NV0080_ALLOC_PARAMETERS`
    DeviceParams {
        instance: u32, share: Handle, target_client: Handle, target_device: Handle, flags: u32, va_size: u64,
        va_start: u64, va_limit: u64, va_mode: u32,
    }

    /// `NV0000_CTRL_GPU_GET_ATTACHED_IDS_PARAMS`
    AttachedIds: Command::CODE = 0x201 { ids: [u32; 32] }
    /// `NV0000_CTRL_GPU_GET_ID_INFO_V2_PARAMS`
    IdInfo: Command::CODE = 0x205 {
        id: u32, flags: u32, device_instance: u32, subdevice_instance: u32, sli_status: u32, board: u32,
        gpu_instance: u32, numa_node: i32,
    }
    /// `NV0000_CTRL_GPU_GET_UUID_FROM_GPU_ID_PARAMS`
    UuidFromId: Command::CODE = 0x275 { id: u32, flags: u32, uuid: [u8; 256], length: u32 }
    /// `NV2080_CTRL_FB_INFO`. Sizes are in KiB.
    FbEntry { index: u32, value: u32 }
    /// `NV2080_CTRL_FB_GET_INFO_PARAMS`
    FbInfo: Command::CODE = 0x2080_1301 { count: u32, entries: u64 }
    /// `NV2080_CTRL_FB_GET_INFO_V2_PARAMS`
    FbInfoV2: Command::CODE = 0x2080_1303 { count: u32, entries: [FbEntry; 128] }

    /// `NV0000_CTRL_OS_UNIX_EXPORT_OBJECT_TO_FD_PARAMS`
    ExportOne: Command::CODE = 0x3d05 { kind: u32, device: Handle, parent: Handle, object: Handle, fd: i32, flags: u32 }
    /// `NV0000_CTRL_OS_UNIX_IMPORT_OBJECT_FROM_FD_PARAMS`
    ImportOne: Command::CODE = 0x3d06 { fd: i32, kind: u32, device: Handle, parent: Handle, object: Handle }
    /// `NV0000_CTRL_OS_UNIX_EXPORT_OBJECTS_TO_FD_PARAMS`
    ExportMany: Command::CODE = 0x3d0b {
        fd: i32, device: Handle, capacity: u16, metadata: [u8; 64], objects: [Handle; 512], count: u16, index: u16,
    }
    /// `NV0000_CTRL_OS_UNIX_IMPORT_OBJECTS_FROM_FD_PARAMS`
    ImportMany: Command::CODE = 0x3d0c {
        fd: i32, parent: Handle, objects: [Handle; 128], kinds: [u8; 128], count: u16, index: u16,
    }

    /// `NV0000_CTRL_OS_UNIX_MEMACCT_GET_LIMITS_PARAMS`, from r615. A descriptor of -1 names the caller's cgroup.
    GetLimits: Command::CODE = 0x3d0e { cgroup_fd: i32, count: u32, limits: [GpuLimits; 32] }
    GpuLimits { id: u32, soft: u64, hard: u64, used: u64 }

    /// The start of `UVM_MIGRATE_PARAMS`. That of `UVM_FREE_PARAMS` is its first field.
    Migrate { base: u64, length: u64, gpu: [u8; 16] }
}

/// What the three allocating functions of [`Heap`] have in common.
pub struct HeapAllocation<'a> {
    pub handle: &'a mut Handle,
    pub flags: &'a mut u32,
    pub attr: &'a mut u32,
    pub size: &'a mut u64,
}

impl Heap {
    fn data<T>(&mut self) -> &mut T {
        const { assert!(size_of::<T>() <= size_of::<[u64; 18]>()) };
        // SAFETY: the union's members are made of integers, and fit it in size and alignment.
        unsafe { &mut *self.data.as_mut_ptr().cast() }
    }

    pub fn as_free(&mut self) -> &mut HeapFree {
        self.data()
    }

    pub fn as_tiled(&mut self) -> &mut HeapAllocTiled {
        self.data()
    }

    pub fn as_allocation(&mut self) -> Option<HeapAllocation<'_>> {
        macro_rules! view {
            ($member:ident) => {{
                let $member { handle, flags, attr, size, .. } = self.data();
                Some(HeapAllocation { handle, flags, attr, size })
            }};
        }
        match self.function {
            HEAP_ALLOC_SIZE => view!(HeapAllocSize),
            HEAP_ALLOC_TILED => view!(HeapAllocTiled),
            HEAP_ALLOC_RANGE => view!(HeapAllocRange),
            _ => None,
        }
    }
}

impl HeapAllocation<'_> {
    pub fn is_video_memory(&self) -> bool {
        *self.flags & FLAG_VIRTUAL == 0 && *self.attr & ATTR_LOCATION == 0
    }
}

/// A pointer as requests carry it.
pub fn address<T>(value: &mut T) -> u64 {
    std::ptr::from_mut(value) as u64
}

/// The 16 bytes that a UUID such as `GPU-51000000-…` spells out.
pub fn binary_uuid(uuid: &str) -> [u8; 16] {
    u128::from_str_radix(&uuid["GPU-".len()..].replace('-', ""), 16).unwrap().to_be_bytes()
}
