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
//! only the changes are kept, since what follows it may be private.

use std::ffi::{c_int, c_ulong, c_void};
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::{LazyLock, Mutex};

use serde_json::{Value, json};
use sim_driver::abi::{Alloc, Control, IOCTL_TYPE, Request, ShortAlloc};

/// How far an area of unknown length is watched.
const WINDOW: usize = 16 * 1024;
/// Parameters that hold pointers are no longer than this.
const LONGEST_WITH_POINTERS: usize = 64;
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
    // SAFETY: the caller's promise.
    let forward = || unsafe { NEXT(fd, number, argument) };
    let Some(device) = nvidia_device(fd) else { return forward() };
    let areas = areas_of(number as u32, argument as u64);
    let result = forward();
    let errno = std::io::Error::last_os_error().raw_os_error().unwrap_or(0);

    let areas: Vec<Value> = areas.iter().filter_map(Area::describe).collect();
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

struct Area {
    path: Vec<usize>,
    address: u64,
    is_length_known: bool,
    before: Vec<u8>,
}

fn areas_of(number: u32, argument: u64) -> Vec<Area> {
    let length = (number >> 8 & 0xff == IOCTL_TYPE).then_some((number >> 16 & 0x3fff) as usize);
    let request = Area::new(Vec::new(), argument, length);
    let params = match number {
        Control::NUMBER => request.follow(PARAMS_AT, request.word(PARAMS_SIZE_AT).map(|word| word as u32 as usize)),
        Alloc::NUMBER | ShortAlloc::NUMBER => request.follow(PARAMS_AT, None),
        _ => None,
    };
    let may_have_pointers = params.iter().filter(|params| params.before.len() <= LONGEST_WITH_POINTERS);
    let lists = may_have_pointers.flat_map(|it| (0..it.before.len()).step_by(8).filter_map(|at| it.follow(at, None)));
    let lists: Vec<Area> = lists.collect();
    [request].into_iter().chain(params).chain(lists).collect()
}

impl Area {
    fn new(path: Vec<usize>, address: u64, length: Option<usize>) -> Self {
        Self { path, address, is_length_known: length.is_some(), before: read(address, length.unwrap_or(WINDOW)) }
    }

    fn word(&self, at: usize) -> Option<u64> {
        Some(u64::from_ne_bytes(*self.before.get(at..)?.first_chunk()?))
    }

    /// `None` unless the word at this offset points to memory.
    fn follow(&self, at: usize, length: Option<usize>) -> Option<Self> {
        Some(Self::new([&self.path[..], &[at]].concat(), self.word(at)?, length)).filter(|area| !area.before.is_empty())
    }

    fn describe(&self) -> Option<Value> {
        let after = read(self.address, self.before.len());
        let mut runs: Vec<(usize, Vec<u8>)> = Vec::new();
        for (at, &byte) in after.iter().enumerate().filter(|(at, byte)| self.before[*at] != **byte) {
            match runs.last_mut() {
                Some((start, bytes)) if *start + bytes.len() == at => bytes.push(byte),
                _ => runs.push((at, vec![byte])),
            }
        }
        let answer: Vec<Value> = runs.iter().map(|(at, bytes)| json!([at, hex(bytes)])).collect();
        let sent = self.is_length_known.then(|| hex(&self.before));
        (sent.is_some() || !answer.is_empty()).then(|| json!({"path": self.path, "sent": sent, "answer": answer}))
    }
}

/// As much of it as is mapped.
fn read(address: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length.min(1 << 20)];
    let count = File::open("/proc/self/mem").and_then(|memory| memory.read_at(&mut bytes, address)).unwrap_or(0);
    bytes.truncate(count);
    bytes
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
