//! A container as the hook finds it: its mounts are made, and its program has yet to run.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{AtFlags, Gid, StatxFlags, Uid, statx};
use rustix::mount::{
    MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, mount_change, mount_remount, move_mount,
    open_tree,
};
use rustix::thread::{self, CapabilitySet, CapabilitySets, LinkNameSpaceType, UnshareFlags};
use serde::Deserialize;

use crate::container_root::ContainerRoot;

/// The parts of the OCI `process` that matter here.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Process {
    pub args: Option<Vec<String>>,
    pub env: Option<Vec<String>>,
    pub cwd: PathBuf,
    user: User,
    capabilities: Option<Capabilities>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct User {
    uid: u32,
    gid: u32,
    additional_gids: Option<Vec<u32>>,
}

#[derive(Clone, Deserialize)]
struct Capabilities {
    effective: Option<Vec<String>>,
}

impl Process {
    /// Of several values the last counts, as it does for the program.
    pub fn variable(&self, name: &str) -> Option<&str> {
        self.env.iter().flatten().rev().find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
    }

    fn may_open_any_file(&self) -> bool {
        let mut effective = self.capabilities.iter().flat_map(|sets| sets.effective.iter().flatten());
        self.user.uid == 0 && effective.any(|name| name == "CAP_DAC_OVERRIDE")
    }
}

pub struct Startup {
    pub root: ContainerRoot,
    pub process: Process,
    pid: u32,
    users: IdMap,
    groups: IdMap,
}

impl Startup {
    /// `root` is the container's root directory on the host.
    pub fn new(pid: u32, root: &Path, process: Process) -> Result<Self> {
        let found = ContainerRoot::of_process(pid).and_then(|host| host.below(root));
        let root = found.with_context(|| format!("cannot open {} in process {pid}", root.display()))?;
        Ok(Self { root, process, pid, users: IdMap::of(pid, "uid_map")?, groups: IdMap::of(pid, "gid_map")? })
    }

    /// Runs `work` with no more rights to files than the container's program has.
    pub fn as_its_user<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let User { uid, gid, additional_gids } = &self.process.user;
        let (uid, gid) = (Uid::from_raw(self.users.on_host(*uid)?), Gid::from_raw(self.groups.on_host(*gid)?));
        if uid.is_root() && self.process.may_open_any_file() {
            return work();
        }
        let on_host = |gid: &u32| self.groups.on_host(*gid).map(Gid::from_raw);
        let groups: Vec<Gid> = additional_gids.iter().flatten().map(on_host).collect::<Result<_>>()?;
        on_own_thread(|| {
            thread::set_thread_groups(&groups)?;
            thread::set_thread_res_gid(gid, gid, gid)?;
            thread::set_thread_res_uid(uid, uid, uid)?;
            let none = CapabilitySet::empty();
            thread::set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?;
            work()
        })
    }

    /// Runs `work` among the container's mounts. The files that it makes belong to the container's root user.
    pub fn inside<T: Send>(&self, work: impl FnOnce(Inside) -> Result<T> + Send) -> Result<T> {
        let (uid, gid) = (self.users.on_host(0)?, self.groups.on_host(0)?);
        let mounts = File::open(format!("/proc/{}/ns/mnt", self.pid))?;
        on_own_thread(|| {
            // SAFETY: the thread keeps sharing its descriptors.
            unsafe { thread::unshare_unsafe(UnshareFlags::FS) }?;
            thread::move_into_link_name_space(mounts.as_fd(), Some(LinkNameSpaceType::Mount))?;
            // SAFETY: neither call takes a pointer, and both concern this thread alone.
            unsafe {
                libc::setfsgid(gid);
                libc::setfsuid(uid);
            }
            work(Inside(self))
        })
    }

    /// Whether a file lies in the container's own file system, and in no volume.
    pub fn is_in_its_image(&self, file: &File) -> Result<bool> {
        Ok(mount_of(file)? == mount_of(&self.root.find(Path::new("/"))?)?)
    }

    /// Whether a mount at this file would appear outside the container too.
    pub fn reaches_the_host(&self, file: &File) -> Result<bool> {
        if self.is_in_its_image(file)? {
            return Ok(false);
        }
        let (table, start) = (fs::read(format!("/proc/{}/mountinfo", self.pid))?, format!("{} ", mount_of(file)?));
        let table = String::from_utf8_lossy(&table);
        Ok(table.lines().find(|line| line.starts_with(&start)).is_none_or(|line| line.contains(" shared:")))
    }
}

fn mount_of(file: &File) -> Result<u64> {
    let stat = statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID)?;
    ensure!(stat.stx_mask & StatxFlags::MNT_ID.bits() != 0, "this needs Linux 5.8 or newer");
    Ok(stat.stx_mnt_id)
}

/// Only a thread that has joined the container's mounts has one.
#[derive(Clone, Copy)]
pub struct Inside<'a>(&'a Startup);

impl Inside<'_> {
    /// Mounts a file over the one at `target`, read-only and unusable as a device.
    pub fn cover(self, target: &Path, source: DetachedMount) -> Result<()> {
        let root = &self.0.root;
        let (directory, name) = target.parent().zip(target.file_name()).context("it is no file")?;
        let by_descriptors = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
        move_mount(source.0, "", root.find_without_following(target)?, "", by_descriptors)?;
        rustix::process::fchdir(root.find(directory)?)?;
        mount_change(name, MountPropagationFlags::PRIVATE)?;
        let flags = MountFlags::BIND | MountFlags::RDONLY | MountFlags::NODEV | MountFlags::NOSUID | MountFlags::NOEXEC;
        Ok(mount_remount(name, flags, "")?)
    }
}

/// A bind mount that has no place yet.
pub struct DetachedMount(OwnedFd);

impl DetachedMount {
    /// The file must be among the calling thread's mounts.
    pub fn of(file: &File) -> io::Result<Self> {
        let copy = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_EMPTY_PATH;
        Ok(Self(open_tree(file, "", copy)?))
    }
}

/// A thread's user and mounts are its own, so what `work` changes of them ends with it.
pub(crate) fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(work).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Ranges of IDs: the first in the container, the first on the host, and how many.
struct IdMap(Vec<[u32; 3]>);

impl IdMap {
    fn of(pid: u32, file: &str) -> Result<Self> {
        let text = fs::read_to_string(format!("/proc/{pid}/{file}"))?;
        let numbers: Vec<u32> = text.split_whitespace().map(str::parse).collect::<Result<_, _>>()?;
        Ok(Self(numbers.as_chunks().0.to_vec()))
    }

    fn on_host(&self, id: u32) -> Result<u32> {
        let in_range = |&[inside, outside, count]: &[u32; 3]| {
            id.checked_sub(inside).filter(|offset| *offset < count).map(|offset| outside + offset)
        };
        self.0.iter().find_map(in_range).with_context(|| format!("the container's user namespace lacks the ID {id}"))
    }
}
