//! Open device files.
//!
//! Each is a real open file of one ordinary inode, so Linux itself decides how it is inherited, passed over sockets,
//! locked and closed. Its position is its ID here, and a lock on that byte shows that it is still open.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::caller::Caller;
use crate::kernel::Allocation;
use crate::rm::Object;

pub type FileId = u64;

#[derive(Clone, PartialEq)]
pub enum Device {
    Control,
    /// By UUID.
    Gpu(String),
    Uvm,
    DmaBuf,
}

/// `nv_file_private_t`. Closing the file drops all that it holds: `nvidia_ctl_close` in `nv.c`.
pub struct OpenFile {
    pub device: Device,
    pub device_number: u64,
    pub exports: Vec<Option<Object>>,
    pub export_metadata: [u8; 64],
    /// By address.
    pub managed: BTreeMap<u64, Arc<Allocation>>,
}

pub struct Files {
    path: PathBuf,
    probe: fs::File,
    last_id: FileId,
    pub open: BTreeMap<FileId, OpenFile>,
}

impl Files {
    pub fn new(path: &Path) -> io::Result<Self> {
        let probe = fs::File::create(path)?;
        // Programs map these files at any offset. The file is sparse.
        probe.set_len(1 << 47)?;
        Ok(Self { path: path.into(), probe, last_id: 0, open: BTreeMap::new() })
    }

    pub fn create(&mut self, device: Device, device_number: u64) -> io::Result<fs::File> {
        self.last_id += 1;
        let mut file = fs::File::options().read(true).write(true).open(&self.path)?;
        file.seek(SeekFrom::Start(self.last_id))?;
        lock(&file, libc::F_OFD_SETLK, self.last_id);
        let (exports, managed) = Default::default();
        self.open.insert(self.last_id, OpenFile { device, device_number, exports, export_metadata: [0; 64], managed });
        Ok(file)
    }

    /// A real one has an inode of its own, so nothing may rely on how its locks appear through a device node.
    pub fn create_dma_buf(&mut self, objects: Vec<Option<Object>>) -> io::Result<fs::File> {
        let file = self.create(Device::DmaBuf, 0)?;
        self.open.entry(self.last_id).and_modify(|file| file.exports = objects);
        Ok(file)
    }

    pub fn id_of(&self, caller: Caller, fd: i32) -> Option<FileId> {
        let (theirs, ours) = (caller.proc(&format!("fd/{fd}")).metadata().ok()?, self.probe.metadata().ok()?);
        if (theirs.dev(), theirs.ino()) != (ours.dev(), ours.ino()) {
            return None;
        }
        caller.number_in(&format!("fdinfo/{fd}"), "pos:").filter(|id| self.open.contains_key(id))
    }

    pub fn of_descriptor(&mut self, caller: Caller, fd: i32) -> Option<&mut OpenFile> {
        self.open.get_mut(&self.id_of(caller, fd)?)
    }

    /// Forgets the files that have been closed, and says whether there were any.
    pub fn forget_closed(&mut self) -> bool {
        let before = self.open.len();
        self.open.retain(|id, _| lock(&self.probe, libc::F_OFD_GETLK, *id) != libc::F_UNLCK);
        self.open.len() < before
    }
}

/// Sets or tests an exclusive lock on one byte, and returns the type that the kernel leaves.
fn lock(file: &fs::File, command: i32, byte: u64) -> i32 {
    let mut range = libc::flock { l_type: libc::F_WRLCK as i16, l_whence: 0, l_start: byte as i64, l_len: 1, l_pid: 0 };
    // SAFETY: both commands take a `flock`.
    assert_eq!(unsafe { libc::fcntl(file.as_raw_fd(), command, &mut range) }, 0);
    range.l_type.into()
}
