//! The replacement for `ioctl`.

use core::ffi::{c_int, c_ulong, c_void};
use core::hint::cold_path;
use core::sync::atomic::AtomicI32;
use core::sync::atomic::Ordering::Relaxed;

use crate::objects::Moment;
use crate::process::with_accounts;
use crate::rm::{self, DmaBufExport, Handle, Kind, Request};
use crate::sys::{self, Errno};
use crate::text::explain_refusal;

/// Does what the C library's `ioctl` does, but holds video memory to the container's limits.
///
/// # Safety
/// `argument` must be what the request expects.
#[inline(always)]
pub unsafe fn ioctl(fd: c_int, number: c_ulong, argument: *mut c_void) -> c_int {
    // The kernel reads 32 bits, and musl passes no more.
    let (number, argument) = (number as u32, argument as usize);
    if rm::has_nvidia_type(number) {
        // Not rare, but every other `ioctl` should run straight through.
        cold_path();
        // SAFETY: the caller's promise.
        return unsafe { intercept(fd, number, argument) };
    }
    // SAFETY: the caller's promise.
    to_c(unsafe { sys::ioctl(fd, number, argument) })
}

/// Kept apart, so that other requests pay for no stack frame.
#[inline(never)]
unsafe extern "C" fn intercept(fd: c_int, number: u32, argument: usize) -> c_int {
    // SAFETY: the promise of whoever called `ioctl`.
    to_c(unsafe { handle(fd, number, argument) })
}

fn to_c(result: sys::Result<usize>) -> c_int {
    result.map_or_else(fail, |value| value as c_int)
}

#[cold]
#[inline(never)]
fn fail(Errno(errno): Errno) -> c_int {
    // SAFETY: the C library keeps this place for the thread.
    unsafe { *sys::__errno_location() = errno };
    -1
}

unsafe fn handle(fd: c_int, number: u32, argument: usize) -> sys::Result<usize> {
    // SAFETY: the promise of whoever called `ioctl`.
    let forward = || unsafe { sys::ioctl(fd, number, argument) };
    if !rm::is_request(number) || !is_drivers(fd) {
        let result = forward()?;
        // SAFETY: the same promise, for a call that has succeeded.
        if let Some(export) = unsafe { DmaBufExport::decode(fd, number, argument) } {
            with_accounts(|accounts| accounts.export_to_dma_buf(&export));
        }
        return Ok(result);
    }
    // SAFETY: the same promise, for a descriptor that is the driver's.
    let Some(request) = (unsafe { Request::decode(number, argument) }) else { return forward() };
    if let Kind::Memory { wanted, granted } = request.kind {
        return allocate(fd, &request, wanted, || granted.get(), forward);
    }
    let before = Moment::now();
    let result = forward()?;
    if request.has_succeeded() {
        record(fd, &request, before);
    }
    Ok(result)
}

/// Asking the kernel each time would cost more than all the rest, so descriptors that passed are remembered.
fn is_drivers(fd: c_int) -> bool {
    static PASSED: [AtomicI32; 32] = [const { AtomicI32::new(-1) }; 32];
    let passed = &PASSED[fd as usize % PASSED.len()];
    let passes = fd >= 0 && (passed.load(Relaxed) == fd || rm::is_control_device(fd));
    if passes {
        passed.store(fd, Relaxed);
    }
    passes
}

/// The charge comes first, so that the container is not above its limit even for an instant.
fn allocate(
    fd: c_int,
    request: &Request,
    wanted: u64,
    granted: impl FnOnce() -> u64,
    forward: impl FnOnce() -> sys::Result<usize>,
) -> sys::Result<usize> {
    let reservation = with_accounts(|accounts| accounts.reserve(fd, request.name(), request.parent, wanted))
        .unwrap_or_else(|| {
            explain_refusal("this process", "cannot keep its accounts");
            None
        });
    let Some(reservation) = reservation else {
        request.refuse();
        return Ok(0);
    };
    let result = forward();
    with_accounts(|accounts| {
        if result.is_ok() && request.has_succeeded() {
            accounts.commit(fd, reservation, request.name(), request.parent, granted());
        } else {
            accounts.cancel(reservation);
        }
    });
    result
}

/// Follows a request, other than for memory, that the driver has carried out.
fn record(fd: c_int, request: &Request, before: Moment) -> Option<()> {
    let name = request.name();
    match request.kind {
        Kind::Client => with_accounts(|accounts| accounts.add_client(fd, name.handle)),
        Kind::Device { instance } => {
            let uuid = rm::uuid_of(fd, name.client, instance)?;
            with_accounts(|accounts| accounts.add_device(fd, name, uuid))
        }
        Kind::Subdevice => with_accounts(|accounts| accounts.add_subdevice(fd, name, request.parent)),
        Kind::Dup { source } => {
            let fits = with_accounts(|accounts| accounts.duplicate(fd, name, request.parent, source));
            (fits != Some(true)).then(|| undo(fd, request, request.parent, [name.handle].into_iter()))
        }
        Kind::Free => with_accounts(|accounts| accounts.free(fd, name, before)),
        Kind::Query(query) => with_accounts(|accounts| accounts.report(fd, name))?.map(|report| query.rewrite(report)),
        Kind::AddressSpace => with_accounts(|accounts| accounts.only_watches = false),
        Kind::Export(batch) => with_accounts(|accounts| accounts.export(name.client, batch)),
        Kind::Import(batch) => {
            let fits = with_accounts(|accounts| accounts.import(fd, name.client, batch));
            (fits != Some(true)).then(|| undo(fd, request, batch.parent, batch.imported().map(|(_, handle)| handle)))
        }
        Kind::Memory { .. } => None,
    }
}

/// Frees the handles that a request has made, and refuses it. Only a handle tells the size, so this cannot come first.
#[cold]
fn undo(fd: c_int, request: &Request, parent: Handle, handles: impl Iterator<Item = Handle>) {
    for name in handles.map(|handle| request.name().sibling(handle)) {
        let before = Moment::now();
        rm::free(fd, name, parent);
        with_accounts(|accounts| accounts.free(fd, name, before));
    }
    request.refuse();
}
