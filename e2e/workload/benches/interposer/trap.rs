//! Drivers that grant every request, and so quickly that the library's own cost shows.

use std::ffi::{c_int, c_void};
use std::io;
use std::mem::offset_of;

use libc::{BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, seccomp_data, sock_filter};

use sim_driver::abi::IOCTL_TYPE;

/// Answers from a signal handler, for this thread and those it starts.
pub fn grant_from_a_handler() -> io::Result<()> {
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

extern "C" fn on_trap(_signal: c_int, _info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes the interrupted context to a handler with `SA_SIGINFO`.
    unsafe { (*context.cast::<libc::ucontext_t>()).uc_mcontext.gregs[libc::REG_RAX as usize] = 0 };
}
