//! The few calls of the CUDA driver API that the checks need, from whichever libcuda the loader finds.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use anyhow::{Context, Result, bail};
use libloading::Library;
use vramshare_api::Mib;

const OUT_OF_MEMORY: c_int = 2;
/// `CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR`
const AS_DESCRIPTOR: c_uint = 1;
/// `cuMemCreate` takes multiples of this.
pub const GRANULE: Mib = Mib(2);

/// `CUmemGenericAllocationHandle`
pub type Handle = u64;
/// `CUdeviceptr`
pub type Address = u64;

/// `CUmemAllocationProp`
#[repr(C)]
struct Properties {
    kind: c_uint,
    handle_types: c_uint,
    location_kind: c_uint,
    device: c_int,
    unused: [u64; 2],
}

/// Calls a function and returns its `CUresult`. Each argument names its type in `cuda.h`.
macro_rules! call {
    ($cuda:expr, $name:ident($($argument:expr => $type:ty),*)) => {{
        let name = stringify!($name);
        // SAFETY: the caller gives the function's true type, whose pointers are references here.
        let function = unsafe { $cuda.library.get::<extern "C" fn($($type),*) -> c_int>(name.as_bytes()) };
        Outcome { cuda: $cuda, name, code: function.with_context(|| format!("libcuda lacks {name}"))?($($argument),*) }
    }};
}

struct Outcome<'a> {
    cuda: &'a Cuda,
    name: &'static str,
    code: c_int,
}

impl Outcome<'_> {
    fn check(self) -> Result<()> {
        if self.code == 0 {
            return Ok(());
        }
        let mut text = c"an unknown error".as_ptr();
        if call!(self.cuda, cuGetErrorName(self.code => c_int, &mut text => &mut *const c_char)).code != 0 {
            bail!("{} failed with error {}", self.name, self.code);
        }
        // SAFETY: libcuda has given a static C string.
        bail!("{} failed with {}", self.name, unsafe { CStr::from_ptr(text) }.to_string_lossy())
    }

    /// False if the GPU, or the limit, has no room.
    fn was_granted(self) -> Result<bool> {
        if self.code == OUT_OF_MEMORY { Ok(false) } else { self.check().map(|()| true) }
    }
}

/// One GPU.
pub struct Cuda {
    /// It stays loaded, since libcuda has threads of its own.
    library: &'static Library,
    device: c_int,
}

impl Cuda {
    /// The GPU with this UUID, or else the first.
    pub fn open(uuid: Option<&str>) -> Result<Self> {
        // SAFETY: the library is the NVIDIA driver's, whose initialisers need nothing from us.
        let library = unsafe { Library::new("libcuda.so.1") }.context("run this in a container that has a GPU")?;
        let mut cuda = Self { library: Box::leak(Box::new(library)), device: 0 };
        call!(&cuda, cuInit(0 => c_uint)).check()?;
        let Some(wanted) = uuid else { return Ok(cuda) };
        for device in 0..64 {
            cuda.device = device;
            if cuda.uuid().is_ok_and(|uuid| uuid.eq_ignore_ascii_case(wanted)) {
                return Ok(cuda);
            }
        }
        bail!("CUDA sees no GPU {wanted:?}; `nvidia-smi -L` lists those that it can")
    }

    pub fn uuid(&self) -> Result<String> {
        let mut bytes = [0; 16];
        call!(self, cuDeviceGetUuid(&mut bytes => &mut [u8; 16], self.device => c_int)).check()?;
        let hex = format!("{:032x}", u128::from_be_bytes(bytes));
        Ok(format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]))
    }

    pub fn name(&self) -> Result<String> {
        let mut name = [0; 256];
        call!(self, cuDeviceGetName(&mut name => &mut [u8; 256], 256 => c_int, self.device => c_int)).check()?;
        Ok(CStr::from_bytes_until_nul(&name)?.to_string_lossy().into())
    }

    /// Such as `13.0`.
    pub fn version(&self) -> Result<String> {
        let mut version = 0;
        call!(self, cuDriverGetVersion(&mut version => &mut c_int)).check()?;
        Ok(format!("{}.{}", version / 1000, version % 1000 / 10))
    }

    pub fn total(&self) -> Result<Mib> {
        let mut bytes = 0;
        call!(self, cuDeviceTotalMem_v2(&mut bytes => &mut u64, self.device => c_int)).check()?;
        Ok(Mib::floor(bytes))
    }

    /// Physical memory, which needs no context. `None` if it is refused.
    pub fn create(&self, size: Mib) -> Result<Option<Handle>> {
        // Pinned memory on a device.
        let properties =
            Properties { kind: 1, handle_types: AS_DESCRIPTOR, location_kind: 1, device: self.device, unused: [0; 2] };
        let (mut handle, bytes) = (0, size.bytes().next_multiple_of(GRANULE.bytes()));
        let outcome =
            call!(self, cuMemCreate(&mut handle => &mut Handle, bytes => u64, &properties => &Properties, 0 => u64));
        Ok(outcome.was_granted()?.then_some(handle))
    }

    pub fn release(&self, handle: Handle) -> Result<()> {
        call!(self, cuMemRelease(handle => Handle)).check()
    }

    pub fn export(&self, handle: Handle) -> Result<OwnedFd> {
        let mut fd = -1;
        call!(self, cuMemExportToShareableHandle(&mut fd => &mut c_int, handle => Handle, AS_DESCRIPTOR => c_uint, 0 => u64))
            .check()?;
        // SAFETY: libcuda has just opened it for the caller.
        Ok(unsafe { OwnedFd::from_raw_fd(fd) })
    }

    pub fn import(&self, exported: &impl AsRawFd) -> Result<Handle> {
        let (mut handle, fd) = (0, exported.as_raw_fd() as usize);
        call!(self, cuMemImportFromShareableHandle(&mut handle => &mut Handle, fd => usize, AS_DESCRIPTOR => c_uint))
            .check()?;
        Ok(handle)
    }

    /// The calls below need this first.
    pub fn enter_context(&self) -> Result<()> {
        let mut context = std::ptr::null_mut();
        call!(self, cuDevicePrimaryCtxRetain(&mut context => &mut *mut c_void, self.device => c_int)).check()?;
        call!(self, cuCtxSetCurrent(context => *mut c_void)).check()
    }

    pub fn free_and_total(&self) -> Result<(Mib, Mib)> {
        let (mut free, mut total) = (0, 0);
        call!(self, cuMemGetInfo_v2(&mut free => &mut u64, &mut total => &mut u64)).check()?;
        Ok((Mib::floor(free), Mib::floor(total)))
    }

    /// `None` if it is refused.
    pub fn allocate(&self, size: Mib) -> Result<Option<Address>> {
        let mut address = 0;
        let outcome = call!(self, cuMemAlloc_v2(&mut address => &mut Address, size.bytes() => u64));
        Ok(outcome.was_granted()?.then_some(address))
    }

    /// Also brings it onto the GPU, by writing to it there. `None` if it is refused.
    pub fn allocate_managed(&self, size: Mib) -> Result<Option<Address>> {
        const ATTACH_GLOBAL: c_uint = 1;
        let (mut address, bytes) = (0, size.bytes());
        if !call!(self, cuMemAllocManaged(&mut address => &mut Address, bytes => u64, ATTACH_GLOBAL => c_uint))
            .was_granted()?
        {
            return Ok(None);
        }
        call!(self, cuMemsetD8_v2(address => Address, 1 => u8, bytes => u64)).check()?;
        call!(self, cuCtxSynchronize()).check()?;
        Ok(Some(address))
    }

    pub fn free(&self, address: Address) -> Result<()> {
        call!(self, cuMemFree_v2(address => Address)).check()
    }
}
