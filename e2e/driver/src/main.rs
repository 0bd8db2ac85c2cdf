//! `sim-driver serve PROFILE ROOT LIBRARY` lays out a driver root at ROOT and plays the kernel driver behind it.

mod dmem;
mod kernel;
mod profile;
mod root;

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use anyhow::{Result, bail};
use serde_json::Value;
use sim_driver::{Call, Code};

use kernel::Kernel;

struct Server {
    kernel: Mutex<Kernel>,
    /// Signalled when a test changes the machine or raises an Xid.
    changed: Condvar,
}

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let [_, profile, root, library] = &args[..] else { bail!("usage: sim-driver serve PROFILE ROOT LIBRARY") };
    let machine = profile::named(profile)?;
    let root = root::Root::new(Path::new(root), Path::new(library));
    root.lay_out(&machine)?;

    let socket = root.socket();
    let _ = fs::remove_file(&socket);
    let listener = UnixListener::bind(&socket)?;
    fs::set_permissions(&socket, Permissions::from_mode(0o666))?;
    let server = Arc::new(Server { kernel: Mutex::new(Kernel::new(machine, root)), changed: Condvar::new() });
    for (id, stream) in listener.incoming().enumerate() {
        let (server, stream) = (server.clone(), stream?);
        std::thread::spawn(move || {
            // An error means that the client has gone.
            let _ = server.serve(id, &stream);
            server.kernel.lock().unwrap().disconnect(id);
        });
    }
    Ok(())
}

impl Server {
    fn serve(&self, id: usize, stream: &UnixStream) -> Result<()> {
        let peer = peer_of(stream)?;
        self.kernel.lock().unwrap().connect(id, peer.pid as u32, peer.uid == 0);
        for line in BufReader::new(stream).lines() {
            sim_driver::send(stream, &self.answer(id, serde_json::from_str(&line?)?))?;
        }
        Ok(())
    }

    fn answer(&self, id: usize, message: Value) -> Result<Value, Code> {
        let fault = |kernel: &Kernel| {
            let mut faults = kernel.machine.faults.iter();
            faults
                .find(|fault| {
                    message["call"] == fault.call && fault.gpu.as_ref().is_none_or(|gpu| message["gpu"] == *gpu)
                })
                .map(|fault| fault.code)
        };
        let kernel = self.kernel.lock().unwrap();
        let mut kernel = self.changed.wait_while(kernel, |kernel| fault(kernel) == Some(None)).unwrap();
        if let Some(Some(code)) = fault(&kernel) {
            return Err(code);
        }
        let call: Call = serde_json::from_value(message).map_err(|_| Code::InvalidArgument)?;
        match call {
            Call::NextXid { timeout_ms } => {
                let timeout = Duration::from_millis(timeout_ms.into());
                kernel = self.changed.wait_timeout_while(kernel, timeout, |kernel| !kernel.has_xid(id)).unwrap().0;
            }
            Call::Configure { .. } | Call::RaiseXid { .. } => self.changed.notify_all(),
            _ => {}
        }
        kernel.answer(id, call)
    }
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
