//! Diverts NVIDIA `ioctl` system calls to a function of this process, whoever makes them and however.

use std::ffi::{c_int, c_void};
use std::io;
use std::mem::offset_of;
use std::sync::OnceLock;

use libc::{BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, seccomp_data, sock_filter};

use crate::abi::IOCTL_TYPE;

/// Takes the descriptor, request number and argument, and returns zero or a negated `errno`.
pub type Handler = unsafe fn(c_int, u32, u64) -> i64;

static HANDLER: OnceLock<Handler> = OnceLock::new();

/// Covers this thread and those it starts. A process keeps the first handler it is given.
pub fn install(handler: Handler) -> io::Result<()> {
    HANDLER.get_or_init(|| handler);
    // SAFETY: zero is an empty `sigaction`, and the handler has the form that `SA_SIGINFO` asks for.
    let result = unsafe {
        let sa_sigaction = on_trap as *const () as usize;
        let action = libc::sigaction { sa_sigaction, sa_flags: libc::SA_SIGINFO, ..std::mem::zeroed() };
        libc::sigaction(libc::SIGSYS, &action, std::ptr::null_mut())
    };
    if result == 0 { filter_requests(libc::SECCOMP_RET_TRAP) } else { Err(io::Error::last_os_error()) }
}

/// Has the kernel take this seccomp action on every NVIDIA `ioctl` of this thread and those it starts.
pub fn filter_requests(action: u32) -> io::Result<()> {
    let step = |code: u32, k: u32, skip_if_false: u8| sock_filter { code: code as u16, jt: 0, jf: skip_if_false, k };
    let mut filter = [
        step(BPF_LD | BPF_W | BPF_ABS, offset_of!(seccomp_data, nr) as u32, 0),
        step(BPF_JMP | BPF_JEQ, libc::SYS_ioctl as u32, 4),
        step(BPF_LD | BPF_W | BPF_ABS, offset_of!(seccomp_data, args) as u32 + 8, 0),
        step(BPF_ALU | BPF_AND, 0xff00, 0),
        step(BPF_JMP | BPF_JEQ, IOCTL_TYPE << 8, 1),
        step(BPF_RET, action, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the program outlives the call.
    let failed = unsafe {
        libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1_u64, 0_u64, 0_u64, 0_u64) != 0
            || libc::prctl(libc::PR_SET_SECCOMP, u64::from(libc::SECCOMP_MODE_FILTER), &program) != 0
    };
    if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// The signal arrives only in place of an `ioctl`, never inside the allocator, so the handler may do anything.
extern "C" fn on_trap(_signal: c_int, _info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes the interrupted context to a handler with `SA_SIGINFO`.
    let machine = unsafe { &mut (*context.cast::<libc::ucontext_t>()).uc_mcontext };
    #[cfg(target_arch = "x86_64")]
    let (registers, [fd, number, argument, result]) =
        (&mut machine.gregs, [libc::REG_RDI, libc::REG_RSI, libc::REG_RDX, libc::REG_RAX].map(|name| name as usize));
    #[cfg(target_arch = "aarch64")]
    let (registers, [fd, number, argument, result]) = (&mut machine.regs, [0, 1, 2, 0]);
    // SAFETY: whoever made the system call vouches for its argument.
    registers[result] =
        unsafe { HANDLER.wait()(registers[fd] as _, registers[number] as _, registers[argument] as _) } as _;
}
