//! Requests to the driver's resource manager, field for field as in the headers of open-gpu-kernel-modules 580.
//!
//! The interposer describes the same requests by offset and shares nothing with this file, so that each checks the other.

pub type Handle = u32;
pub type Status = u32;

pub const OK: Status = 0;
pub const INVALID_ARGUMENT: Status = 0x1f;
pub const INVALID_CLIENT: Status = 0x23;
pub const INVALID_OBJECT_HANDLE: Status = 0x33;
pub const NO_MEMORY: Status = 0x51;
pub const NOT_SUPPORTED: Status = 0x56;
pub const GENERIC_ERROR: Status = 0xffff;

pub const CLASS_VIDEO_MEMORY: u32 = 0x40;
pub const CLASS_CLIENT: u32 = 0x41;
pub const CLASS_DEVICE: u32 = 0x80;
pub const CLASS_SUBDEVICE: u32 = 0x2080;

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

/// The argument of an `ioctl`.
pub trait Request: Sized {
    const ESCAPE: u32;
    /// `_IOWR('F', ESCAPE, Self)`.
    const NUMBER: u32 = 3 << 30 | (size_of::<Self>() as u32) << 16 | IOCTL_TYPE << 8 | Self::ESCAPE;
}

/// The parameters of a [`Control`].
pub trait Command {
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
    /// `nv_ioctl_xfer_t`, which wraps another request.
    Transfer: Request::ESCAPE = 211 { escape: u32, size: u32, argument: u64 }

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

/// # Safety
/// `address` must be zero or point to a `T` that nothing else uses for `'a`.
pub unsafe fn pointee<'a, T>(address: u64) -> Result<&'a mut T, Status> {
    // SAFETY: the caller's promise.
    unsafe { (address as *mut T).as_mut() }.ok_or(INVALID_ARGUMENT)
}
