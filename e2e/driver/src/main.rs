//! `sim-driver serve PROFILE ROOT LIBRARY` lays out a driver root at ROOT and plays the kernel driver behind it.

mod dmem;
mod kernel;
mod profile;
mod root;

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader};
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
        // Tests call from outside the node, where processes have no ID that is valid here.
        let peer = rustix::net::sockopt::socket_peercred(stream);
        let (pid, is_root) = peer.map_or((0, true), |peer| (peer.pid.as_raw_pid() as u32, peer.uid.is_root()));
        self.kernel.lock().unwrap().connect(id, pid, is_root);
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
