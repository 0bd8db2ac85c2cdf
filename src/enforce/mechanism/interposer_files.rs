//! The files through which the node tells the interposer a container's limits. The container can only read them.

use std::fs::{self, File, OpenOptions};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, CWD, Statx, StatxFlags, statx};
use serde::{Deserialize, Serialize};
use vramshare_api::{Bounds, Mib};
use vramshare_core::allotment::Limits;
use vramshare_interposer::layout;

use crate::cgroup::Cgroup;
use crate::files::{self, Durability};
use crate::startup::DetachedMount;

/// A container's files in a claim's directory for one GPU.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct InterposerFiles {
    directory: PathBuf,
    name: String,
}

impl InterposerFiles {
    /// No later container gets the same name, so the hook can make them while the daemon removes a predecessor's.
    pub fn new(directory: &Path, cgroup: &Cgroup) -> Self {
        Self { directory: directory.into(), name: cgroup.inode.to_string() }
    }

    pub fn exist(&self) -> bool {
        self.limit().exists()
    }

    /// Whether a file in a container is this limit file. Its file system is not asked.
    pub fn is_limit(&self, file: &File) -> bool {
        let identity = |stat: Statx| (stat.stx_dev_major, stat.stx_dev_minor, stat.stx_ino);
        let found = statx(file, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::INO).map(identity);
        found.is_ok() && found == statx(CWD, self.limit(), AtFlags::empty(), StatxFlags::INO).map(identity)
    }

    /// Makes them with a ceiling of zero. Gives each as a mount, with its suffix.
    pub fn create_all(&self) -> Result<[(DetachedMount, &'static str); 2]> {
        let create = |path: PathBuf, content: &[u8]| {
            files::replace(&path, content, 0o444, Durability::UntilReboot)?;
            anyhow::Ok(DetachedMount::of(&File::open(path)?)?)
        };
        let bounds = create(self.bounds(), layout::Bounds::default().encode().as_flattened())?;
        Ok([(bounds, layout::BOUNDS_SUFFIX), (create(self.limit(), &layout::encode_limit(0))?, "")])
    }

    pub fn remove_all(&self) -> Result<()> {
        files::remove(&self.bounds()).and(files::remove(&self.limit()))
    }

    pub fn set_ceiling(&self, limits: Limits) -> Result<()> {
        overwrite(&self.limit(), &layout::encode_limit(limits.hard_bytes()))
    }

    pub fn set_bounds(&self, bounds: Bounds) -> Result<()> {
        let limit = bounds.limit.map_or(layout::NO_CEILING, Mib::bytes);
        overwrite(&self.bounds(), layout::Bounds { request: bounds.request.bytes(), limit }.encode().as_flattened())
    }

    pub fn ceiling(&self) -> Result<Option<Mib>> {
        let path = self.limit();
        let bytes = fs::read(&path).ok().and_then(|file| layout::decode_limit(&file));
        Ok(Limits::hard_from_bytes(bytes.with_context(|| format!("{} is missing or broken", path.display()))?))
    }

    fn limit(&self) -> PathBuf {
        self.directory.join("limits").join(&self.name)
    }

    fn bounds(&self) -> PathBuf {
        self.directory.join("limits").join(format!("{}{}", self.name, layout::BOUNDS_SUFFIX))
    }
}

/// In place, since running processes have the file mapped.
fn overwrite(path: &Path, content: &[u8]) -> Result<()> {
    let written = OpenOptions::new().write(true).open(path).and_then(|file| file.write_all_at(content, 0));
    // Without its limit file the library refuses everything, which is no reason to fail a neighbour.
    files::optional(written).map(drop).with_context(|| format!("cannot write {}", path.display()))
}
