//! Answers the system calls that the filter traps. Those that do not concern the driver go on to Linux.

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::fs::{FileType, Mode, OFlags, ResolveFlags, StatVfsMountFlags, fstat, fstatvfs, major, minor, openat2};
use rustix::io::Errno;
use serde_json::Value;
use sim_driver::CONNECTION_PATH;
use sim_driver::abi::IOCTL_TYPE;

use crate::caller::Caller;
use crate::dma_buf::NewFile;
use crate::files::Device;
use crate::procfs;
use crate::server::Server;

pub const NVIDIA_MAJOR: u32 = 195;
pub const CONTROL_MINOR: u32 = 255;
/// Assumed: Linux chooses it when the module loads.
pub const UVM_MAJOR: u32 = 510;

/// `NV_ESC_ALLOC_OS_EVENT`, after which the program waits for events on the descriptor.
const ALLOC_EVENT: u32 = 0xce;

enum Answer {
    /// Linux handles the call.
    NotOurs,
    Success,
    Opened(OwnedFd),
    /// Success, with another file under the caller's descriptor.
    Replaced(i32, OwnedFd),
    /// Success, with a new descriptor in the caller's request.
    Gave(Caller, NewFile),
}

/// Returns when the last process under the filter has ended.
pub fn supervise(server: &Arc<Server>, listener: &OwnedFd) {
    /// `SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP` makes answers quicker. Kernels before 6.6 refuse it.
    const SYNC_WAKE_UP: u64 = 1;
    // SAFETY: the request takes an integer.
    unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, SYNC_WAKE_UP) };
    loop {
        let mut waiting = [PollFd::new(listener, PollFlags::IN)];
        if poll(&mut waiting, None).is_ok() && waiting[0].revents().contains(PollFlags::HUP) {
            return;
        }
        // SAFETY: the structure is made of integers.
        let mut call: libc::seccomp_notif = unsafe { std::mem::zeroed() };
        // SAFETY: the request fills in this structure.
        if unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call) } != 0 {
            continue;
        }
        let serve = move |server: &Arc<Server>, listener: &OwnedFd| {
            respond(listener, call.id, answer(server, Caller { thread: call.pid }, &call.data));
        };
        let is_request =
            i64::from(call.data.nr) == libc::SYS_ioctl && call.data.args[1] as u32 >> 8 & 0xff == IOCTL_TYPE;
        if is_request && server.stalls_requests() {
            let (server, listener) = (server.clone(), listener.try_clone().unwrap());
            std::thread::spawn(move || {
                server.wait_out_stall();
                serve(&server, &listener);
            });
        } else {
            serve(server, listener);
        }
    }
}

/// Failures are ignored: they mean that the caller has been killed.
fn respond(listener: &OwnedFd, id: u64, answer: Result<Answer, Errno>) {
    let add = |file: &OwnedFd, flags: u64, at: i32| {
        let (srcfd, newfd_flags) = (file.as_raw_fd() as u32, libc::O_CLOEXEC as u32);
        let request = libc::seccomp_notif_addfd { id, flags: flags as u32, srcfd, newfd: at as u32, newfd_flags };
        // SAFETY: the request reads this structure.
        unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ADDFD, &request) }
    };
    let mut response = libc::seccomp_notif_resp { id, val: 0, error: 0, flags: 0 };
    match answer {
        Ok(Answer::NotOurs) => response.flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32,
        Ok(Answer::Success) => {}
        Ok(Answer::Opened(file)) if add(&file, libc::SECCOMP_ADDFD_FLAG_SEND, 0) >= 0 => return,
        Ok(Answer::Opened(_)) => response.error = -libc::EMFILE,
        Ok(Answer::Replaced(at, file)) => _ = add(&file, libc::SECCOMP_ADDFD_FLAG_SETFD, at),
        Ok(Answer::Gave(caller, new)) => _ = caller.write(new.address, &add(&new.file.into(), 0, 0).to_le_bytes()),
        Err(errno) => response.error = -errno.raw_os_error(),
    }
    // SAFETY: the request reads this structure.
    unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &response) };
}

fn answer(server: &Arc<Server>, caller: Caller, call: &libc::seccomp_data) -> Result<Answer, Errno> {
    let [first, second, third, ..] = call.args;
    match call.nr.into() {
        libc::SYS_ioctl => ioctl(server, caller, first as i32, second as u32, third),
        libc::SYS_newfstatat => stat(server, caller, first as i32, third),
        libc::SYS_openat => match caller.path_at(second) {
            Some(path) => open(server, caller, &path, OFlags::from_bits_retain(third as u32)),
            None => Ok(Answer::NotOurs),
        },
        _ => match caller.path_at(first).and_then(|path| procfs::open(&mut server.kernel(), &path, OFlags::RDONLY)) {
            Some(opened) => opened.map(|_| Answer::Success),
            None => Ok(Answer::NotOurs),
        },
    }
}

fn open(server: &Arc<Server>, caller: Caller, path: &Path, flags: OFlags) -> Result<Answer, Errno> {
    if path == Path::new(CONNECTION_PATH) {
        let (ours, theirs) = UnixStream::pair().map_err(|_| Errno::NFILE)?;
        server.accept(ours, caller.pid(), caller.number_in("status", "Uid:") == Some(0));
        return Ok(Answer::Opened(theirs.into()));
    }
    if path.to_string_lossy().starts_with("/dev/nvidia") && !flags.contains(OFlags::PATH) {
        return open_device(server, caller, path);
    }
    procfs::open(&mut server.kernel(), path, flags).map_or(Ok(Answer::NotOurs), |opened| opened.map(Answer::Opened))
}

/// The node must exist for the caller, on a mount that allows devices.
fn open_device(server: &Server, caller: Caller, path: &Path) -> Result<Answer, Errno> {
    let root = File::open(caller.proc("root")).map_err(|_| Errno::SRCH)?;
    let Ok(node) = openat2(root, path, OFlags::PATH, Mode::empty(), ResolveFlags::IN_ROOT) else {
        return Ok(Answer::NotOurs);
    };
    let stat = fstat(&node)?;
    let is_forbidden = fstatvfs(&node)?.f_flag.contains(StatVfsMountFlags::NODEV);
    if FileType::from_raw_mode(stat.st_mode) != FileType::CharacterDevice || is_forbidden {
        return Ok(Answer::NotOurs);
    }
    let mut kernel = server.kernel();
    kernel.notice_closed_files();
    let device = match (major(stat.st_rdev), minor(stat.st_rdev)) {
        _ if !kernel.machine.loaded => return Err(Errno::NXIO),
        (NVIDIA_MAJOR, CONTROL_MINOR) => Device::Control,
        (NVIDIA_MAJOR, minor) if !device_cgroup_allows(caller, minor) => return Err(Errno::PERM),
        (NVIDIA_MAJOR, minor) => {
            let gpu = kernel.machine.gpus.iter().find(|gpu| gpu.minor == minor).ok_or(Errno::NODEV)?;
            Device::Gpu(gpu.uuid.clone())
        }
        (UVM_MAJOR, _) => Device::Uvm,
        _ => return Ok(Answer::NotOurs),
    };
    Ok(Answer::Opened(kernel.files.create(device, stat.st_rdev).map_err(|_| Errno::NFILE)?.into()))
}

/// Linux checks this after the point where we answer, so the rules are read where `e2e/runtime` keeps them. They
/// matter because NVML, as root, makes the nodes of the GPUs that a container was not given.
fn device_cgroup_allows(caller: Caller, minor: u32) -> bool {
    let rules = || {
        let cgroups = std::fs::read_to_string(caller.proc("cgroup")).ok()?;
        let container = cgroups.lines().find_map(|line| line.strip_prefix("0::/services/containerd/"))?;
        let config = format!("/run/containerd/io.containerd.runtime.v2.task/k8s.io/{container}/asked.json");
        let mut config: Value = serde_json::from_slice(&std::fs::read(config).ok()?).ok()?;
        config["linux"]["resources"]["devices"].as_array_mut().map(std::mem::take)
    };
    let allows = |rule: &Value| {
        let is_for_all = rule["major"].is_null();
        rule["allow"] == true && (is_for_all || (rule["major"] == NVIDIA_MAJOR && rule["minor"] == minor))
    };
    rules().is_none_or(|rules| rules.iter().any(allows))
}

/// Shows a device where there is really an ordinary file.
fn stat(server: &Server, caller: Caller, fd: i32, output: u64) -> Result<Answer, Errno> {
    let Some(number) = server.kernel().files.of_descriptor(caller, fd).map(|file| file.device_number) else {
        return Ok(Answer::NotOurs);
    };
    let filled = caller.edit(output, size_of::<libc::stat>(), |stat| {
        stat.0.fill(0);
        stat.set(std::mem::offset_of!(libc::stat, st_mode), &[libc::S_IFCHR | 0o666]);
        stat.set_bytes(std::mem::offset_of!(libc::stat, st_rdev), &number.to_le_bytes());
        Ok(Answer::Success)
    });
    filled.map_err(|_| Errno::FAULT)
}

fn ioctl(server: &Server, caller: Caller, fd: i32, number: u32, argument: u64) -> Result<Answer, Errno> {
    let mut kernel = server.kernel();
    let Some(file) = kernel.files.id_of(caller, fd) else { return Ok(Answer::NotOurs) };
    if number >> 8 & 0xff != IOCTL_TYPE {
        return kernel.uvm_request(caller, file, number, argument).map(|()| Answer::Success).map_err(|_| Errno::INVAL);
    }
    if let Some(new) = kernel.rm_request(caller, file, number, argument)? {
        return Ok(Answer::Gave(caller, new));
    }
    // An ordinary file is always readable, so a program that waits on one would spin.
    if number & 0xff == ALLOC_EVENT {
        return Ok(Answer::Replaced(fd, eventfd(0, EventfdFlags::empty())?));
    }
    Ok(Answer::Success)
}
