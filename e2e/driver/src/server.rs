//! Answers [`Call`]s, each connection on a thread of its own.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::Result;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use serde_json::Value;
use sim_driver::{Call, Code};

use crate::kernel::Kernel;
use crate::syscalls;

pub struct Server {
    kernel: Mutex<Kernel>,
    /// Signalled when a test changes the machine or raises an Xid.
    changed: Condvar,
}

pub fn serve(kernel: Kernel) -> Result<()> {
    let (socket, staged) = (kernel.root.socket(), kernel.root.socket().with_extension("new"));
    // The socket gets its name only once it listens, so whoever sees it can connect.
    let listener = UnixListener::bind(&staged)?;
    fs::rename(staged, socket)?;
    let server = Arc::new(Server { kernel: Mutex::new(kernel), changed: Condvar::new() });
    for stream in listener.incoming() {
        let stream = stream?;
        let peer = peer_of(&stream)?;
        server.accept(stream, peer.pid as u32, peer.uid == 0);
    }
    Ok(())
}

impl Server {
    pub fn kernel(&self) -> MutexGuard<'_, Kernel> {
        self.kernel.lock().unwrap()
    }

    pub fn stalls_requests(&self) -> bool {
        stalls_requests(&self.kernel())
    }

    pub fn wait_out_stall(&self) {
        drop(self.changed.wait_while(self.kernel(), |kernel| stalls_requests(kernel)));
    }

    pub fn accept(self: &Arc<Self>, stream: UnixStream, pid: u32, is_root: bool) {
        let (server, id) = (self.clone(), self.kernel().connect(pid, is_root));
        std::thread::spawn(move || {
            // An error means that the client has gone.
            let _ = server.converse(id, pid, &stream);
            server.kernel().disconnect(id);
        });
    }

    fn converse(self: &Arc<Self>, id: usize, pid: u32, stream: &UnixStream) -> Result<()> {
        for line in BufReader::new(stream).lines() {
            sim_driver::send(stream, &self.answer(id, pid, serde_json::from_str(&line?)?))?;
        }
        Ok(())
    }

    fn answer(self: &Arc<Self>, id: usize, pid: u32, message: Value) -> Result<Value, Code> {
        let fault = |kernel: &Kernel| {
            let mut faults = kernel.machine.faults.iter();
            faults
                .find(|fault| {
                    message["call"] == fault.call && fault.gpu.as_ref().is_none_or(|gpu| message["gpu"] == *gpu)
                })
                .map(|fault| fault.code)
        };
        let mut kernel = self.changed.wait_while(self.kernel(), |kernel| fault(kernel) == Some(None)).unwrap();
        if let Some(Some(code)) = fault(&kernel) {
            return Err(code);
        }
        let call: Call = serde_json::from_value(message).map_err(|_| Code::InvalidArgument)?;
        match call {
            Call::Attach { listener } => self.attach(pid, listener).ok_or(Code::OperatingSystem)?,
            Call::NextXid { timeout_ms } => {
                let timeout = Duration::from_millis(timeout_ms.into());
                kernel = self.changed.wait_timeout_while(kernel, timeout, |kernel| !kernel.has_xid(id)).unwrap().0;
            }
            Call::Configure { .. } | Call::RaiseXid { .. } => self.changed.notify_all(),
            _ => {}
        }
        kernel.answer(id, call)
    }

    fn attach(self: &Arc<Self>, pid: u32, listener: i32) -> Option<()> {
        let process = pidfd_open(Pid::from_raw(pid as i32)?, PidfdFlags::empty()).ok()?;
        let listener = pidfd_getfd(process, listener, PidfdGetfdFlags::empty()).ok()?;
        let server = self.clone();
        std::thread::spawn(move || syscalls::supervise(&server, &listener));
        Some(())
    }
}

fn stalls_requests(kernel: &Kernel) -> bool {
    kernel.machine.faults.iter().any(|fault| fault.call == "Ioctl")
}

/// The process ID is 0 for a test that calls from outside the node, which rustix cannot represent.
fn peer_of(stream: &UnixStream) -> Result<libc::ucred> {
    let (mut peer, mut size) = (libc::ucred { pid: 0, uid: 0, gid: 0 }, size_of::<libc::ucred>() as libc::socklen_t);
    // SAFETY: the buffer and its size are those that SO_PEERCRED fills in.
    let status = unsafe {
        libc::getsockopt(stream.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut size)
    };
    if status == 0 { Ok(peer) } else { Err(std::io::Error::last_os_error().into()) }
}
