//! Issues requests as libcuda and NVML do.

use std::ffi::{c_int, c_ulong, c_void};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use sim_driver::abi::*;

/// The way by which a request reaches the kernel.
pub type Ioctl = unsafe extern "C" fn(c_int, c_ulong, *mut c_void) -> c_int;

/// Goes through whichever `ioctl` the dynamic linker bound.
///
/// # Safety
/// As for `ioctl`.
pub unsafe extern "C" fn through_libc(fd: c_int, number: c_ulong, argument: *mut c_void) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { libc::ioctl(fd, number, argument) }
}

/// Goes past any preloaded library.
///
/// # Safety
/// As for `ioctl`.
pub unsafe extern "C" fn by_system_call(fd: c_int, number: c_ulong, argument: *mut c_void) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { libc::syscall(libc::SYS_ioctl, fd, number, argument) as c_int }
}

/// One client of the resource manager, on a descriptor of its own.
pub struct Client {
    pub handle: Handle,
    pub ioctl: Ioctl,
    file: File,
}

/// `name` follows `/dev/nvidia`.
pub fn open_device(name: &str) -> io::Result<File> {
    let opened = File::options().read(true).write(true).open(format!("/dev/nvidia{name}"));
    opened.map_err(|error| io::Error::other(format!("cannot open /dev/nvidia{name}: {error}")))
}

pub fn checked(status: Status) -> Result<(), Status> {
    if status == OK { Ok(()) } else { Err(status) }
}

impl Client {
    /// Here and below, a handle of zero lets the driver choose.
    pub fn open(ioctl: Ioctl, handle: Handle) -> io::Result<Self> {
        let mut client = Self { handle: 0, ioctl, file: open_device("ctl")? };
        let created = client.alloc(0, handle, CLASS_CLIENT, &mut 0_u32);
        client.handle = created.map_err(|status| io::Error::other(format!("no client: status {status:#x}")))?;
        Ok(client)
    }

    /// Returns the request as the driver left it.
    ///
    /// # Safety
    /// Pointers in the request must be null or point to what it implies.
    pub unsafe fn send<R: Request>(&self, mut request: R) -> Result<R, Status> {
        // SAFETY: the number gives the argument's size, and the caller vouches for the rest.
        let result = unsafe { (self.ioctl)(self.file.as_raw_fd(), R::NUMBER.into(), (&raw mut request).cast()) };
        if result == 0 { Ok(request) } else { Err(GENERIC_ERROR) }
    }

    /// `params` must be those of the class.
    pub(crate) fn alloc<P>(
        &self,
        parent: Handle,
        handle: Handle,
        class: u32,
        params: &mut P,
    ) -> Result<Handle, Status> {
        let (params, params_size) = (address(params), size_of::<P>() as u32);
        let request = Alloc { client: self.handle, parent, handle, class, params, params_size, ..Alloc::default() };
        // SAFETY: each caller passes its class's parameters.
        let answer = unsafe { self.send(request) }?;
        checked(answer.status).map(|()| answer.handle)
    }

    pub fn device(&self, handle: Handle, instance: u32) -> Result<Handle, Status> {
        self.alloc(self.handle, handle, CLASS_DEVICE, &mut DeviceParams { instance, ..DeviceParams::default() })
    }

    pub fn subdevice(&self, device: Handle, handle: Handle) -> Result<Handle, Status> {
        self.alloc(device, handle, CLASS_SUBDEVICE, &mut 0_u32)
    }

    pub fn address_space(&self, device: Handle) -> Result<Handle, Status> {
        self.alloc(device, 0, CLASS_ADDRESS_SPACE, &mut [0_u64; 7])
    }

    pub fn memory(&self, parent: Handle, handle: Handle, size: u64) -> Result<Handle, Status> {
        self.alloc(parent, handle, CLASS_VIDEO_MEMORY, &mut MemoryParams { size, ..MemoryParams::default() })
    }

    pub fn free(&self, handle: Handle) -> Result<(), Status> {
        // SAFETY: the request holds no pointer.
        checked(unsafe { self.send(Free { client: self.handle, handle, ..Free::default() }) }?.status)
    }

    pub fn dup(&self, parent: Handle, handle: Handle, source_client: Handle, source: Handle) -> Result<Handle, Status> {
        let request = Dup { client: self.handle, parent, handle, source_client, source, ..Dup::default() };
        // SAFETY: the request holds no pointer.
        let answer = unsafe { self.send(request) }?;
        checked(answer.status).map(|()| answer.handle)
    }

    pub fn heap(&self, request: Heap) -> Result<Heap, Status> {
        // SAFETY: the heap functions in `abi` take no pointer.
        let answer = unsafe { self.send(Heap { client: self.handle, ..request }) }?;
        checked(answer.status).map(|()| answer)
    }

    /// # Safety
    /// Pointers in the parameters must be null or point to what the command implies.
    pub unsafe fn control<C: Command>(&self, object: Handle, params: &mut C) -> Result<(), Status> {
        let (params, params_size) = (address(params), size_of::<C>() as u32);
        let request =
            Control { client: self.handle, object, command: C::CODE, params, params_size, ..Control::default() };
        // SAFETY: the parameters are the command's, and the caller vouches for the rest.
        checked(unsafe { self.send(request) }?.status)
    }

    /// Puts objects into an export file, from place `index` on. A handle of zero empties its place.
    pub fn export(&self, file: &File, device: Handle, index: u16, handles: &[Handle]) -> Result<(), Status> {
        const PLACES: u16 = 8;
        let count = handles.len() as u16;
        let mut params =
            ExportMany { fd: file.as_raw_fd(), device, capacity: PLACES, count, index, ..ExportMany::default() };
        params.objects[..handles.len()].copy_from_slice(handles);
        // SAFETY: the parameters hold no pointer.
        unsafe { self.control(self.handle, &mut params) }
    }

    pub fn import(&self, file: &File, index: u16, parent: Handle) -> Result<Handle, Status> {
        let mut params = ImportMany { fd: file.as_raw_fd(), parent, count: 1, index, ..ImportMany::default() };
        // SAFETY: the parameters hold no pointer.
        unsafe { self.control(self.handle, &mut params) }.map(|()| params.objects[0])
    }

    /// The sizes at these `FB_` indices, in bytes.
    pub fn sizes<const N: usize>(&self, subdevice: Handle, indices: [u32; N]) -> Result<[u64; N], Status> {
        let mut query = FbInfoV2 { count: N as u32, ..FbInfoV2::default() };
        query.entries[..N].copy_from_slice(&indices.map(|index| FbEntry { index, value: 0 }));
        // SAFETY: the parameters hold no pointer.
        unsafe { self.control(subdevice, &mut query) }?;
        Ok(std::array::from_fn(|at| u64::from(query.entries[at].value) << 10))
    }
}
