//! Why the hook refused a container, left for the daemon to put in the pod's Events. crun discards a hook's output.

use std::ffi::CString;
use std::fs;
use std::io::IoSlice;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use rustix::fs::{Mode, OFlags};

use crate::container::ContainerName;
use crate::files;

fn directory(run_directory: &Path) -> PathBuf {
    run_directory.join("refusals")
}

/// Holds a container's name as a line of JSON, then the message and a line break. A container has one file, however often
/// it is refused.
pub struct RefusalFile {
    directory: CString,
    path: CString,
    first_line: Vec<u8>,
}

impl RefusalFile {
    pub fn new(run_directory: &Path, container: &ContainerName) -> Result<Self> {
        let mut first_line = serde_json::to_vec(container)?;
        first_line.push(b'\n');
        let for_c = |path: PathBuf| CString::new(path.into_os_string().into_vec());
        let path = for_c(directory(run_directory).join(files::digest(&first_line)))?;
        Ok(Self { directory: for_c(directory(run_directory))?, path, first_line })
    }

    /// A signal handler may call this. A failure is ignored, since the hook is failing already.
    pub fn write(&self, message: &str) {
        let _ = rustix::fs::mkdir(self.directory.as_c_str(), Mode::RWXU);
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC;
        if let Ok(file) = rustix::fs::open(self.path.as_c_str(), flags, Mode::RUSR | Mode::WUSR) {
            let _ = rustix::io::writev(file, &[&self.first_line[..], message.as_bytes(), b"\n"].map(IoSlice::new));
        }
    }
}

/// Removes the files that have been written, and gives what they said.
pub fn take_all(run_directory: &Path) -> Result<Vec<(ContainerName, String)>> {
    let directory = directory(run_directory);
    let mut refusals = Vec::new();
    for name in files::names_in(&directory)? {
        let path = directory.join(name);
        let text = fs::read_to_string(&path).unwrap_or_default();
        let Some((first_line, message)) = text.strip_suffix('\n').and_then(|text| text.split_once('\n')) else {
            continue;
        };
        files::remove(&path)?;
        refusals.extend(serde_json::from_str(first_line).ok().map(|container| (container, message.into())));
    }
    Ok(refusals)
}
