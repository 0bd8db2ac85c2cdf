//! A container's cgroup, which is its identity here.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};

use crate::files::optional;

/// NVIDIA's driver accepts no other mount point.
pub const ROOT: &str = "/sys/fs/cgroup";

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Cgroup {
    pub path: PathBuf,
    /// Tells it from a later cgroup at the same path.
    pub inode: u64,
}

/// The directory of a process's cgroup. The runtime's `cgroupsPath` would miss the level that crun adds.
pub fn path_of(pid: u32) -> Result<PathBuf> {
    let file = format!("/proc/{pid}/cgroup");
    let text = fs::read_to_string(&file).with_context(|| format!("cannot read {file}"))?;
    let path = text.lines().find_map(|line| line.strip_prefix("0::/"));
    let path = path.context("GPU memory limits need cgroup v2, and this host has only v1")?;
    ensure!(!path.starts_with("../"), "process {pid} is outside our cgroup namespace");
    Ok(Path::new(ROOT).join(path))
}

/// The driver charges the nearest cgroup that has its controller. On any other it may accept a limit, read it back,
/// and never apply it.
pub fn check_is_charged(cgroup: &Path) -> Result<()> {
    let regions = fs::read_to_string(Path::new(ROOT).join("dmem.current")).unwrap_or_default();
    let controller = if regions.lines().any(|region| region.starts_with("nvidia/")) { "dmem" } else { "misc" };
    ensure!(
        rustix::fs::access(cgroup.join(format!("{controller}.max")), rustix::fs::Access::EXISTS).is_ok(),
        "the container's cgroup lacks the {controller} controller, so the driver would charge nothing to it; use a \
         runtime that enables it, such as runc, or set the policy's enforcement to Interposer"
    );
    Ok(())
}

impl Cgroup {
    pub fn of_process(pid: u32) -> Result<Self> {
        Self::at(path_of(pid)?)
    }

    pub fn at(path: PathBuf) -> Result<Self> {
        ensure!(path != Path::new(ROOT), "the container has no cgroup of its own; GPU memory limits need cgroup v2");
        let is_v2 = path.join("cgroup.events").exists();
        ensure!(is_v2, "{} is no cgroup; GPU memory limits need cgroup v2 mounted at {ROOT}", path.display());
        Ok(Self { inode: fs::metadata(&path)?.ino(), path })
    }

    /// Cheaper than [`Self::is_alive`], and true a moment longer.
    pub fn exists(&self) -> bool {
        optional(fs::metadata(&self.path)).map_or(true, |found| found.is_some_and(|it| it.ino() == self.inode))
    }

    /// Whether it holds a process. In doubt it does, since a container that is forgotten keeps its memory.
    pub fn is_alive(&self) -> bool {
        self.exists() && !fs::read_to_string(self.path.join("cgroup.events")).is_ok_and(|it| it.contains("populated 0"))
    }

    pub fn any_process(&self) -> Option<u32> {
        BufReader::new(File::open(self.path.join("cgroup.procs")).ok()?).lines().next()?.ok()?.parse().ok()
    }

    /// Sends SIGKILL to all its processes, as the kernel's OOM killer does.
    pub fn kill(&self) -> Result<()> {
        ensure!(self.exists(), "the container has ended");
        let switch = self.path.join("cgroup.kill");
        // Kernels before 5.14 have no such file.
        if switch.exists() { fs::write(switch, "1").map_err(Into::into) } else { kill_each(&self.path) }
    }
}

fn kill_each(cgroup: &Path) -> Result<()> {
    let pids = fs::read_to_string(cgroup.join("cgroup.procs"))?;
    for pid in pids.lines().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)) {
        // It may have ended by itself.
        let _ = kill_process(pid, Signal::KILL);
    }
    fs::read_dir(cgroup)?.flatten().filter(|entry| entry.path().is_dir()).try_for_each(|child| kill_each(&child.path()))
}
