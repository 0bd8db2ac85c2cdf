//! Preloaded ahead of `libvramshare.so`, appends to the file `$RM_TRACE` what a program asks of the driver.
//!
//! Each line is a command of `gpu-alloc --serve`, ` -> ` and the answer that the program got. Every allocating request,
//! whatever it makes, also leaves a line `# request`, to be counted against what the kernel saw.

use std::collections::HashSet;
use std::ffi::{c_int, c_ulong, c_void};
use std::fs::File;
use std::io::Write;
use std::sync::{LazyLock, Mutex};

use gpu_alloc::abi::*;
use gpu_alloc::client::Ioctl;

// SAFETY: the next `ioctl` is the interposer's or the C library's, and both have this type.
static NEXT: LazyLock<Ioctl> =
    LazyLock::new(|| unsafe { std::mem::transmute(libc::dlsym(libc::RTLD_NEXT, c"ioctl".as_ptr())) });

static TRACE: LazyLock<Mutex<Trace>> = LazyLock::new(|| {
    let path = std::env::var_os("RM_TRACE").expect("RM_TRACE names no file");
    let file = File::options().create(true).append(true).open(path).expect("cannot open RM_TRACE");
    Mutex::new(Trace { file, known: HashSet::new() })
});

struct Trace {
    file: File,
    /// The clients and handles that the trace has mentioned. A replay could not free the others.
    known: HashSet<(Handle, Handle)>,
}

/// # Safety
/// As for the C library's `ioctl`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ioctl(fd: c_int, number: c_ulong, argument: *mut c_void) -> c_int {
    let traced = [Alloc::NUMBER, ShortAlloc::NUMBER, Heap::NUMBER, Free::NUMBER, Dup::NUMBER, Control::NUMBER];
    // Holding the lock across the call makes the trace's order the driver's.
    let trace = traced.contains(&(number as u32)).then(|| TRACE.lock().unwrap());
    // SAFETY: the caller's promise.
    let result = unsafe { NEXT(fd, number, argument) };
    if let (Some(mut trace), 0) = (trace, result) {
        // SAFETY: the kernel has accepted the argument as the type that the number implies.
        unsafe { trace.record(number as u32, argument) };
    }
    result
}

impl Trace {
    unsafe fn record(&mut self, number: u32, argument: *mut c_void) {
        if [Alloc::NUMBER, ShortAlloc::NUMBER, Heap::NUMBER].contains(&number) {
            self.write("# request".into());
        }
        // SAFETY: the caller's promise, which covers the pointers in the request.
        unsafe {
            match number {
                Alloc::NUMBER => self.alloc(*argument.cast()),
                ShortAlloc::NUMBER => {
                    let ShortAlloc { client, parent, handle, class, params, status, .. } = *argument.cast();
                    self.alloc(Alloc { client, parent, handle, class, params, status, ..Alloc::default() });
                }
                Heap::NUMBER => self.heap(*argument.cast()),
                Dup::NUMBER => self.dup(*argument.cast()),
                Control::NUMBER => self.control(*argument.cast()),
                _ => {
                    let Free { client, handle, status, .. } = *argument.cast();
                    self.release(client, handle, status);
                }
            }
        }
    }

    unsafe fn alloc(&mut self, request: Alloc) {
        let Alloc { client, parent, handle, class, params, status, .. } = request;
        // SAFETY: the class implies the type of the parameters.
        unsafe {
            match (class, status) {
                (CLASS_VIDEO_MEMORY, OK | NO_MEMORY) => {
                    self.memory(client, parent, handle, pointee::<MemoryParams>(params).map_or(0, |p| p.size), status);
                }
                (0 | 1 | CLASS_CLIENT, OK) => self.made(handle, handle, format!("client {handle} -> ok")),
                (CLASS_DEVICE, OK) => {
                    let instance = pointee::<DeviceParams>(params).map_or(0, |params| params.instance);
                    self.made(client, handle, format!("device {client} {handle} {instance} -> ok"));
                }
                (CLASS_SUBDEVICE, OK) => {
                    self.made(client, handle, format!("subdevice {client} {parent} {handle} -> ok"))
                }
                (_, OK) => drop(self.known.remove(&(client, handle))),
                _ => {}
            }
        }
    }

    fn heap(&mut self, mut request: Heap) {
        let Heap { client, parent, function, status, .. } = request;
        if function == HEAP_FREE {
            return self.release(client, request.as_free().handle, status);
        }
        let Some(allocation) = request.as_allocation() else { return };
        if allocation.is_video_memory() {
            self.memory(client, parent, *allocation.handle, *allocation.size, status);
        } else if status == OK {
            self.known.remove(&(client, *allocation.handle));
        }
    }

    fn memory(&mut self, client: Handle, parent: Handle, handle: Handle, bytes: u64, status: Status) {
        let command = format!("memory {client} {parent} {handle} {bytes}");
        match status {
            OK => self.made(client, handle, format!("{command} -> granted")),
            NO_MEMORY => self.write(format!("{command} -> out of memory")),
            _ => {}
        }
    }

    fn dup(&mut self, request: Dup) {
        let Dup { client, parent, handle, source_client, source, status, .. } = request;
        if status == OK && self.known.contains(&(source_client, source)) && self.known.contains(&(client, parent)) {
            self.made(client, handle, format!("dup {client} {parent} {handle} {source_client} {source} -> ok"));
        }
    }

    fn release(&mut self, client: Handle, handle: Handle, status: Status) {
        if status == OK && self.known.remove(&(client, handle)) {
            self.write(format!("release {client} {handle} -> ok"));
        }
    }

    unsafe fn control(&mut self, request: Control) {
        let Control { client, object, command: FbInfoV2::CODE, params, status: OK, .. } = request else { return };
        // SAFETY: a count, then that many entries. The structure's full length differs by branch.
        let entries =
            unsafe { std::slice::from_raw_parts((params + 4) as *const FbEntry, *(params as *const u32) as usize) };
        if let Some(free) = entries.iter().find(|entry| entry.index == FB_HEAP_FREE) {
            self.write(format!("report {client} {object} -> free {}", u64::from(free.value) << 10));
        }
    }

    fn made(&mut self, client: Handle, handle: Handle, line: String) {
        self.known.insert((client, handle));
        self.write(line);
    }

    fn write(&mut self, line: String) {
        self.file.write_all((line + "\n").as_bytes()).expect("cannot write RM_TRACE");
    }
}
