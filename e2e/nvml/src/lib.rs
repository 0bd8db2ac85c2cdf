//! A stand-in `libnvidia-ml.so.1`: NVML's C interface over the simulated kernel driver; no real one is published for r615.
//!
//! Each function has the signature, and makes the demands on its pointers, that `nvml.h` gives it. An output is an
//! `Option<&mut T>`, which C passes as a pointer that may be null.
#![allow(non_snake_case, clippy::missing_safety_doc)]

mod devices;
mod events;
mod memory;
mod session;

use std::ffi::{c_char, c_int, c_uint};

use sim_driver::Code;

/// Turns an outcome into `nvmlReturn_t`.
fn status(outcome: Result<(), Code>) -> c_uint {
    outcome.err().map_or(0, |code| code as c_uint)
}

fn put<T>(output: Option<&mut T>, value: Result<T, Code>) -> c_uint {
    status(value.and_then(|value| output.map(|output| *output = value).ok_or(Code::InvalidArgument)))
}

unsafe fn put_text(buffer: *mut c_char, length: c_uint, text: Result<String, Code>) -> c_uint {
    status(text.and_then(|text| {
        if text.len() >= length as usize {
            return Err(Code::InsufficientSize);
        }
        // SAFETY: the caller's buffer has `length` bytes, which is enough for the text and its terminator.
        unsafe { buffer.copy_from(format!("{text}\0").as_ptr().cast(), text.len() + 1) };
        Ok(())
    }))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlInit_v2() -> c_uint {
    status(session::open())
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlInitWithFlags(_flags: c_uint) -> c_uint {
    nvmlInit_v2()
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlShutdown() -> c_uint {
    status(session::close())
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlErrorString(code: c_uint) -> *const c_char {
    let texts = [
        (Code::Uninitialized, c"Uninitialized"),
        (Code::InvalidArgument, c"Invalid Argument"),
        (Code::NotSupported, c"Not Supported"),
        (Code::NoPermission, c"Insufficient Permissions"),
        (Code::NotFound, c"Not Found"),
        (Code::DriverNotLoaded, c"Driver Not Loaded"),
        (Code::GpuIsLost, c"GPU is lost"),
        (Code::OperatingSystem, c"The operating system has blocked the request"),
        (Code::InUse, c"In use by another client"),
    ];
    texts.iter().find(|(known, _)| *known as c_uint == code).map_or(c"Unknown Error", |(_, text)| text).as_ptr()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlSystemGetDriverVersion(buffer: *mut c_char, length: c_uint) -> c_uint {
    // SAFETY: the caller vouches for the buffer.
    unsafe { put_text(buffer, length, session::machine().map(|machine| machine.driver_version.clone())) }
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlSystemGetCudaDriverVersion(version: Option<&mut c_int>) -> c_uint {
    put(version, session::machine().map(|machine| if *machine.driver_version < *"615" { 13000 } else { 13040 }))
}
