//! System calls, made directly: the C library's wrappers may be versioned, interposed or cancellation points.

use core::arch::asm;
use core::ffi::{CStr, c_int};

#[cfg(target_arch = "x86_64")]
mod arch {
    pub const READ: usize = 0;
    pub const WRITE: usize = 1;
    pub const CLOSE: usize = 3;
    pub const MMAP: usize = 9;
    pub const MUNMAP: usize = 11;
    pub const IOCTL: usize = 16;
    pub const MADVISE: usize = 28;
    pub const NANOSLEEP: usize = 35;
    pub const GETPID: usize = 39;
    pub const FCNTL: usize = 72;
    pub const CLOCK_GETTIME: usize = 228;
    pub const OPENAT: usize = 257;
    pub const FSTATAT: usize = 262;
    #[cfg(shared_library)]
    pub const EXIT_GROUP: usize = 231;
    /// Indices into `struct stat`, as 64-bit words.
    pub const STAT_MODE: usize = 3;
    pub const STAT_RDEV: usize = 5;
}

#[cfg(target_arch = "aarch64")]
mod arch {
    pub const FCNTL: usize = 25;
    pub const IOCTL: usize = 29;
    pub const OPENAT: usize = 56;
    pub const CLOSE: usize = 57;
    pub const READ: usize = 63;
    pub const WRITE: usize = 64;
    pub const FSTATAT: usize = 79;
    pub const NANOSLEEP: usize = 101;
    pub const CLOCK_GETTIME: usize = 113;
    pub const GETPID: usize = 172;
    pub const MUNMAP: usize = 215;
    pub const MMAP: usize = 222;
    pub const MADVISE: usize = 233;
    #[cfg(shared_library)]
    pub const EXIT_GROUP: usize = 94;
    pub const STAT_MODE: usize = 2;
    pub const STAT_RDEV: usize = 4;
}

const AT_FDCWD: c_int = -100;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Errno(pub c_int);

pub const ENOENT: Errno = Errno(2);

pub type Result<T> = core::result::Result<T, Errno>;

unsafe extern "C" {
    /// The library's only import. Each thread gets an address of its own.
    pub safe fn __errno_location() -> *mut c_int;
}

// A program can have a loader and no C library, as Go's position-independent ones do. It must still start, and it
// never calls `ioctl`.
#[cfg(shared_library)]
core::arch::global_asm!(".weak __errno_location");

/// # Safety
/// The arguments must suit the call.
#[inline(always)]
unsafe fn call<const N: usize>(number: usize, arguments: [usize; N]) -> Result<usize> {
    let at = |index| arguments.get(index).copied().unwrap_or(0_usize);
    let result: isize;
    // SAFETY: the caller's promise; the kernel changes only the registers named.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("syscall", inlateout("rax") number => result, in("rdi") at(0), in("rsi") at(1), in("rdx") at(2),
            in("r10") at(3), in("r8") at(4), in("r9") at(5), lateout("rcx") _, lateout("r11") _, options(nostack));
        #[cfg(target_arch = "aarch64")]
        asm!("svc 0", in("x8") number, inlateout("x0") at(0) => result, in("x1") at(1), in("x2") at(2),
            in("x3") at(3), in("x4") at(4), in("x5") at(5), options(nostack));
    }
    if (-4095..0).contains(&result) { Err(Errno(-result as c_int)) } else { Ok(result as usize) }
}

/// # Safety
/// `argument` must suit the request.
#[inline(always)]
pub unsafe fn ioctl(fd: c_int, number: u32, argument: usize) -> Result<usize> {
    // SAFETY: the caller's promise.
    unsafe { call(arch::IOCTL, [fd as usize, number as usize, argument]) }
}

pub fn prefetch<T>(address: *const T) {
    // SAFETY: a prefetch never faults.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("prefetcht0 [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

pub fn write_to_stderr(line: &[u8]) {
    // SAFETY: the kernel reads the slice.
    let _ = unsafe { call(arch::WRITE, [2, line.as_ptr() as usize, line.len()]) };
}

pub fn sleep_micros(micros: u16) {
    let time = [0, u64::from(micros) * 1000];
    // SAFETY: the kernel reads a `timespec`.
    let _ = unsafe { call(arch::NANOSLEEP, [&raw const time as usize]) };
}

/// Since some moment in the past.
pub fn milliseconds() -> Result<u64> {
    const CLOCK_MONOTONIC: usize = 1;
    let mut time = [0_u64; 2];
    // SAFETY: the kernel writes a `timespec`.
    unsafe { call(arch::CLOCK_GETTIME, [CLOCK_MONOTONIC, &raw mut time as usize]) }?;
    Ok(time[0] * 1000 + time[1] / 1_000_000)
}

pub fn process_id() -> usize {
    // SAFETY: the call takes no argument.
    unsafe { call(arch::GETPID, []) }.unwrap_or_default()
}

#[cfg(shared_library)]
pub fn exit(code: usize) -> ! {
    loop {
        // SAFETY: the call takes no pointer.
        let _ = unsafe { call(arch::EXIT_GROUP, [code]) };
    }
}

#[derive(Clone, Copy, PartialEq)]
pub struct FileId {
    pub device: u64,
    pub inode: u64,
}

pub struct Stat {
    pub id: FileId,
    pub size: u64,
    /// The device's number, for a character device.
    pub character_device: Option<u64>,
}

impl Stat {
    pub fn of_path(path: &CStr) -> Result<Self> {
        Self::at(AT_FDCWD, path, 0)
    }

    pub fn of_descriptor(fd: c_int) -> Result<Self> {
        const AT_EMPTY_PATH: usize = 0x1000;
        Self::at(fd, c"", AT_EMPTY_PATH)
    }

    fn at(fd: c_int, path: &CStr, flags: usize) -> Result<Self> {
        const S_IFMT: u64 = 0o170_000;
        const S_IFCHR: u64 = 0o020_000;
        let mut stat = [0_u64; 18];
        // SAFETY: the kernel reads the path and writes a `struct stat`, which is at most this long.
        unsafe { call(arch::FSTATAT, [fd as usize, path.as_ptr() as usize, &raw mut stat as usize, flags]) }?;
        let character_device = (stat[arch::STAT_MODE] & S_IFMT == S_IFCHR).then_some(stat[arch::STAT_RDEV]);
        Ok(Self { id: FileId { device: stat[0], inode: stat[1] }, size: stat[6], character_device })
    }
}

#[derive(Clone, Copy)]
pub enum Access {
    Read,
    ReadWrite,
}

#[derive(Clone, Copy)]
pub enum Lock {
    Shared = 0,
    Exclusive = 1,
    Release = 2,
}

/// Never waits. The lock belongs to the open file, and lasts while a descriptor or a mapping refers to that.
pub fn lock_byte(fd: c_int, byte: u64, lock: Lock) -> Result<()> {
    const F_OFD_SETLK: usize = 37;
    lock_command(fd, F_OFD_SETLK, lock, byte, 1).map(drop)
}

/// Whether an open file other than that of `fd` has a lock in the range. In doubt, true.
pub fn is_locked_by_another(fd: c_int, start: u64, length: u64) -> bool {
    const F_OFD_GETLK: usize = 36;
    lock_command(fd, F_OFD_GETLK, Lock::Exclusive, start, length) != Ok(Lock::Release as u16)
}

/// Returns the type of lock that the kernel leaves in the request.
fn lock_command(fd: c_int, command: usize, lock: Lock, start: u64, length: u64) -> Result<u16> {
    let mut flock = [lock as u64, start, length, 0];
    // SAFETY: the kernel reads and writes a `struct flock`: type and whence, start, length, and process ID.
    unsafe { call(arch::FCNTL, [fd as usize, command, &raw mut flock as usize]) }.map(|_| flock[0] as u16)
}

pub struct File(c_int);

impl File {
    pub fn open(path: &CStr, access: Access) -> Result<Self> {
        // `O_CLOEXEC`, and `O_NONBLOCK` so that a FIFO in the file's place stalls nothing.
        let flags = 0o2_004_000 | if let Access::ReadWrite = access { 2 } else { 0 };
        // SAFETY: the kernel reads the path.
        unsafe { call(arch::OPENAT, [AT_FDCWD as usize, path.as_ptr() as usize, flags]) }.map(|fd| Self(fd as c_int))
    }

    pub fn stat(&self) -> Result<Stat> {
        Stat::of_descriptor(self.0)
    }

    /// Returns the part of the buffer that was filled.
    pub fn read<'a>(&self, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        // SAFETY: the kernel writes at most the slice.
        let length = unsafe { call(arch::READ, [self.0 as usize, buffer.as_mut_ptr() as usize, buffer.len()]) };
        buffer.get(..length.ok()?)
    }

    pub fn fd(&self) -> c_int {
        self.0
    }

    pub fn lock_byte(&self, byte: usize, lock: Lock) -> Result<()> {
        lock_byte(self.0, byte as u64, lock)
    }

    /// Maps the whole of a file that must have this length.
    pub fn map_whole(&self, length: usize, access: Access) -> Option<(Mapping, FileId)> {
        const MAP_SHARED: usize = 1;
        let stat = self.stat().ok().filter(|stat| stat.size == length as u64)?;
        Some((Mapping::new(length, access, MAP_SHARED, self.0).ok()?, stat.id))
    }
}

impl Drop for File {
    fn drop(&mut self) {
        // SAFETY: the descriptor is this value's own.
        let _ = unsafe { call(arch::CLOSE, [self.0 as usize]) };
    }
}

pub struct Mapping {
    address: usize,
    length: usize,
}

impl Mapping {
    pub fn zeroed(length: usize) -> Result<Self> {
        const MAP_PRIVATE_ANONYMOUS: usize = 0x22;
        Self::new(length, Access::ReadWrite, MAP_PRIVATE_ANONYMOUS, -1)
    }

    /// Makes a zeroed mapping zero again in the child of a `fork`.
    pub fn wipe_on_fork(&self) -> Result<()> {
        const MADV_WIPEONFORK: usize = 18;
        // SAFETY: the advice changes nothing in this process.
        unsafe { call(arch::MADVISE, [self.address, self.length, MADV_WIPEONFORK]) }.map(drop)
    }

    fn new(length: usize, access: Access, flags: usize, fd: c_int) -> Result<Self> {
        let protection = if let Access::ReadWrite = access { 3 } else { 1 };
        // SAFETY: the kernel chooses a range that is not in use.
        let address = unsafe { call(arch::MMAP, [0, length, protection, flags, fd as usize]) }?;
        Ok(Self { address, length })
    }

    pub fn start<T>(&self) -> *mut T {
        self.address as *mut T
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this value's own.
        let _ = unsafe { call(arch::MUNMAP, [self.address, self.length]) };
    }
}
