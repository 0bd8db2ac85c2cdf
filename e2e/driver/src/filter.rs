//! The seccomp filter that sends a process's system calls to the simulated kernel.

use std::io;
use std::mem::offset_of;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::path::Path;

use libc::{BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, seccomp_data, sock_filter};

use crate::abi::IOCTL_TYPE;
use crate::{Accounting, Call, Client, Machine};

/// A system call whose argument at `argument`, under `mask`, equals `value`.
struct Rule {
    call: libc::c_long,
    argument: u32,
    mask: u32,
    value: u32,
}

impl Rule {
    fn always(call: libc::c_long) -> Self {
        Self { call, argument: 0, mask: 0, value: 0 }
    }

    fn instructions(&self) -> [sock_filter; 6] {
        [
            instruction(BPF_LD | BPF_W | BPF_ABS, offset_of!(seccomp_data, nr) as u32, 0),
            instruction(BPF_JMP | BPF_JEQ, self.call as u32, 4),
            instruction(BPF_LD | BPF_W | BPF_ABS, offset_of!(seccomp_data, args) as u32 + 8 * self.argument, 0),
            instruction(BPF_ALU | BPF_AND, self.mask, 0),
            instruction(BPF_JMP | BPF_JEQ, self.value, 1),
            instruction(BPF_RET, libc::SECCOMP_RET_USER_NOTIF, 0),
        ]
    }
}

fn instruction(code: u32, k: u32, skip_if_false: u8) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: skip_if_false, k }
}

/// Puts this thread, and every thread and program that it starts, on the simulated kernel. It needs root.
pub fn attach(socket: &Path) -> io::Result<()> {
    let refused = |code| io::Error::other(format!("the simulated driver answers {code:?}"));
    let mut client = Client::connect(socket)?;
    let machine: Machine = client.call(&Call::Inspect).map_err(refused)?;
    let listener = install(&rules(&machine))?;
    client.call(&Call::Attach { listener: listener.as_raw_fd() }).map_err(refused)
}

fn rules(machine: &Machine) -> Vec<Rule> {
    let empty_path = libc::AT_EMPTY_PATH as u32;
    let mut rules = vec![
        Rule { call: libc::SYS_ioctl, argument: 1, mask: 0xff00, value: IOCTL_TYPE << 8 },
        // The requests of `/dev/nvidia-uvm` have no type.
        Rule { call: libc::SYS_ioctl, argument: 1, mask: 0xff00, value: 0 },
        Rule { call: libc::SYS_newfstatat, argument: 3, mask: empty_path, value: empty_path },
        Rule::always(libc::SYS_access),
    ];
    // Each trapped call costs time, so files that are only read are simulated only where something reads them.
    if machine.has_real_libraries || machine.accounting == Accounting::Dmem {
        rules.push(Rule::always(libc::SYS_openat));
    } else {
        let mask = (libc::O_ACCMODE | libc::O_CREAT) as u32;
        rules.push(Rule { call: libc::SYS_openat, argument: 2, mask, value: libc::O_RDWR as u32 });
    }
    rules
}

fn install(rules: &[Rule]) -> io::Result<OwnedFd> {
    let mut filter: Vec<sock_filter> = rules.iter().flat_map(Rule::instructions).collect();
    filter.push(instruction(BPF_RET, libc::SECCOMP_RET_ALLOW, 0));
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // Without the second flag, a signal could make a request run twice.
    let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
    // SAFETY: the program outlives the call.
    let listener = unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) };
    if listener < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the kernel has just made this descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(listener as i32) })
}
