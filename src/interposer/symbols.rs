//! What only the shared library has: its symbols, and the runtime support that it takes from no one else.

use core::ffi::{c_char, c_int, c_ulong, c_void};

/// `ioctl` is variadic, but on both architectures its third argument arrives in the register of a fixed one.
#[unsafe(no_mangle)]
unsafe extern "C" fn ioctl(fd: c_int, number: c_ulong, argument: *mut c_void) -> c_int {
    // SAFETY: the caller of `ioctl` makes the same promise.
    unsafe { crate::ioctl(fd, number, argument) }
}

/// A program built with GCC's AddressSanitizer otherwise refuses to start beside any preloaded library.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}

/// Nothing calls this: a test checks that the optimiser has dropped the message.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    crate::sys::write_to_stderr(b"vramshare: panicked\n");
    crate::sys::exit(134)
}

// The compiler calls these two. The C library's are chosen by code that may not be relocated yet when a library
// without dependencies is. Volatile stores keep the loops from being compiled into calls to themselves.
core::arch::global_asm!(".hidden memcpy", ".hidden memset");

#[unsafe(no_mangle)]
unsafe extern "C" fn memcpy(to: *mut u8, from: *const u8, length: usize) -> *mut u8 {
    // SAFETY: the compiler passes two ranges of this length.
    (0..length).for_each(|at| unsafe { to.add(at).write_volatile(*from.add(at)) });
    to
}

#[unsafe(no_mangle)]
unsafe extern "C" fn memset(to: *mut u8, byte: c_int, length: usize) -> *mut u8 {
    // SAFETY: the compiler passes a range of this length.
    (0..length).for_each(|at| unsafe { to.add(at).write_volatile(byte as u8) });
    to
}
