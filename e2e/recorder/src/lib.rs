//! When preloaded, appends to the file `$RM_RECORDING` every request that a program makes of the NVIDIA kernel driver.
//!
//! Each is a line of JSON: `pid`, `device` (major and minor), `request`, `result`, and `areas`. An area is memory that
//! the request reaches:
//!
//! | Field | Is |
//! |---|---|
//! | `path` | the offsets of the pointers that lead to it from the argument, which itself has none |
//! | `sent` | its bytes beforehand, in hex, where the request says how long it is |
//! | `answer` | each run of bytes that the driver changed, as offset and hex |
//!
//! No list of structures is needed, so requests that nobody has described are recorded too. Of an area of unknown length
//! only the changes are kept, since what follows it may be private. What another thread writes there meanwhile
//! looks like an answer.

use std::ffi::{c_int, c_ulong, c_void};
use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::{LazyLock, Mutex};

use serde_json::{Value, json};
use sim_driver::abi::{Alloc, Control, IOCTL_TYPE, Request, ShortAlloc};

/// How far an area of unknown length is watched.
const WINDOW: usize = 16 * 1024;
/// How far an area of known length is watched.
const LONGEST: usize = 1 << 20;
/// Parameters that hold pointers are no longer than this.
const LONGEST_WITH_POINTERS: usize = 64;
/// The argument, its parameters, and what each word of those points to.
const MOST_AREAS: usize = 2 + LONGEST_WITH_POINTERS / 8;
/// For two copies of each area. Only the parameters can be longer than the window.
const SCRATCH_BYTES: usize = 2 * (LONGEST + (MOST_AREAS - 1) * WINDOW);
/// Where all three requests with parameters have their address, and `Control` its length.
const PARAMS_AT: usize = std::mem::offset_of!(Control, params);
const PARAMS_SIZE_AT: usize = std::mem::offset_of!(Control, params_size);

type Ioctl = unsafe extern "C" fn(c_int, c_ulong, *mut c_void) -> c_int;

// SAFETY: the next `ioctl` is the C library's, which has this type.
static NEXT: LazyLock<Ioctl> =
    LazyLock::new(|| unsafe { std::mem::transmute(libc::dlsym(libc::RTLD_NEXT, c"ioctl".as_ptr())) });

static RECORDING: LazyLock<Mutex<File>> = LazyLock::new(|| {
    let path = std::env::var_os("RM_RECORDING").expect("RM_RECORDING names no file");
    Mutex::new(File::options().create(true).append(true).open(path).expect("cannot open RM_RECORDING"))
});

/// # Safety
/// As for the C library's `ioctl`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ioctl(fd: c_int, number: c_ulong, argument: *mut c_void) -> c_int {
    let next = *NEXT;
    // SAFETY: the caller's promise.
    let forward = || unsafe { next(fd, number, argument) };
    let Some(device) = nvidia_device(fd) else { return forward() };
    let mut scratch = Scratch::new();
    let mut copier = Copier::new(scratch.bytes());

    // Nothing may use the heap from the first copy to the last, since a window can cover any part of it.
    let mut areas = areas_of(&mut copier, number as u32, argument as u64);
    let result = forward();
    let errno = std::io::Error::last_os_error().raw_os_error().unwrap_or(0);
    for area in areas.iter_mut().flatten() {
        area.after = copier.copy(area.address, area.before.len());
    }

    let areas: Vec<Value> = areas.iter().flatten().filter_map(Area::describe).collect();
    let line = json!({"pid": std::process::id(), "device": device, "request": format!("{:#x}", number as u32),
        "result": if result < 0 { -errno } else { result }, "areas": areas});
    RECORDING.lock().unwrap().write_all(format!("{line}\n").as_bytes()).expect("cannot write RM_RECORDING");
    // SAFETY: the C library keeps this place for the thread.
    unsafe { *libc::__errno_location() = errno };
    result
}

/// The major and minor number of the device, if it is one of the driver's.
fn nvidia_device(fd: c_int) -> Option<[u32; 2]> {
    let mut stat = std::mem::MaybeUninit::<libc::stat>::zeroed();
    // SAFETY: the call fills in the structure, which is valid when zeroed too.
    let number = unsafe {
        libc::syscall(libc::SYS_newfstatat, fd, c"".as_ptr(), stat.as_mut_ptr(), libc::AT_EMPTY_PATH);
        stat.assume_init().st_rdev
    };
    let is_uvm = || std::fs::metadata("/dev/nvidia-uvm").is_ok_and(|node| node.rdev() == number);
    (libc::major(number) == 195 || is_uvm()).then(|| [libc::major(number), libc::minor(number)])
}

/// Memory apart from the heap.
struct Scratch(*mut c_void);

impl Scratch {
    fn new() -> Self {
        let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: the kernel picks an unused address.
        let start = unsafe { libc::mmap(std::ptr::null_mut(), SCRATCH_BYTES, access, flags, -1, 0) };
        assert_ne!(start, libc::MAP_FAILED, "cannot map memory");
        Self(start)
    }

    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the mapping is this long, starts as zeros, and belongs to `self` alone.
        unsafe { std::slice::from_raw_parts_mut(self.0.cast(), SCRATCH_BYTES) }
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // SAFETY: no borrow of the mapping outlives `self`.
        unsafe { libc::munmap(self.0, SCRATCH_BYTES) };
    }
}

/// Copies the program's memory into a [`Scratch`].
struct Copier<'a> {
    memory: File,
    scratch: Range<u64>,
    spare: &'a mut [u8],
}

impl<'a> Copier<'a> {
    fn new(spare: &'a mut [u8]) -> Self {
        let memory = File::open("/proc/self/mem").expect("cannot open /proc/self/mem");
        let Range { start, end } = spare.as_ptr_range();
        Self { memory, scratch: start as u64..end as u64, spare }
    }

    /// As much of it as is mapped. It stops at the scratch memory, which may lie next to the program's.
    fn copy(&mut self, address: u64, length: usize) -> &'a [u8] {
        let room = if address < self.scratch.end { self.scratch.start.saturating_sub(address) } else { u64::MAX };
        let length = length.min(LONGEST).min(room as usize);
        let count = self.memory.read_at(&mut self.spare[..length], address).unwrap_or(0);
        self.spare.split_off_mut(..count).unwrap()
    }
}

#[derive(Clone, Copy)]
struct Area<'a> {
    path: [Option<usize>; 2],
    address: u64,
    is_length_known: bool,
    before: &'a [u8],
    after: &'a [u8],
}

fn areas_of<'a>(copier: &mut Copier<'a>, number: u32, argument: u64) -> [Option<Area<'a>>; MOST_AREAS] {
    let length = (number >> 8 & 0xff == IOCTL_TYPE).then_some((number >> 16 & 0x3fff) as usize);
    let request = Area::new(copier, [None; 2], argument, length);
    let params = match number {
        Control::NUMBER => {
            request.follow(copier, PARAMS_AT, request.word(PARAMS_SIZE_AT).map(|word| word as u32 as usize))
        }
        Alloc::NUMBER | ShortAlloc::NUMBER => request.follow(copier, PARAMS_AT, None),
        _ => None,
    };
    let with_pointers = params.filter(|params| params.before.len() <= LONGEST_WITH_POINTERS);
    std::array::from_fn(|index| match index {
        0 => Some(request),
        1 => params,
        _ => with_pointers?.follow(copier, (index - 2) * 8, None),
    })
}

impl<'a> Area<'a> {
    fn new(copier: &mut Copier<'a>, path: [Option<usize>; 2], address: u64, length: Option<usize>) -> Self {
        let before = copier.copy(address, length.unwrap_or(WINDOW));
        Self { path, address, is_length_known: length.is_some(), before, after: &[] }
    }

    fn word(&self, at: usize) -> Option<u64> {
        Some(u64::from_ne_bytes(*self.before.get(at..)?.first_chunk()?))
    }

    /// `None` unless the word at this offset points to memory.
    fn follow(&self, copier: &mut Copier<'a>, at: usize, length: Option<usize>) -> Option<Self> {
        let path = [self.path[1], Some(at)];
        Some(Self::new(copier, path, self.word(at)?, length)).filter(|area| !area.before.is_empty())
    }

    fn describe(&self) -> Option<Value> {
        let mut runs: Vec<(usize, Vec<u8>)> = Vec::new();
        for (at, &byte) in self.after.iter().enumerate().filter(|(at, byte)| self.before[*at] != **byte) {
            match runs.last_mut() {
                Some((start, bytes)) if *start + bytes.len() == at => bytes.push(byte),
                _ => runs.push((at, vec![byte])),
            }
        }
        let answer: Vec<Value> = runs.iter().map(|(at, bytes)| json!([at, hex(bytes)])).collect();
        let sent = self.is_length_known.then(|| hex(self.before));
        let path: Vec<usize> = self.path.into_iter().flatten().collect();
        (sent.is_some() || !answer.is_empty()).then(|| json!({"path": path, "sent": sent, "answer": answer}))
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
