//! The files that the container runtime needs on the host. They outlive the daemon's pod.

use std::fs;
use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::XattrFlags;
use vramshare_enforce::files::{self, Sync};
use vramshare_interposer::{LIBRARY, layout};

use crate::config::Config;

const HOOK: &str = "vramshare-hook";
const TOOLKIT_HOOK: &str = "nvidia-cdi-hook";

/// Their paths on the host.
#[derive(Clone)]
pub struct Installed {
    pub hook: PathBuf,
    pub toolkit_hook: PathBuf,
    /// Named after its content, so that an upgrade puts the new one beside the one in use.
    pub library: PathBuf,
    /// Mounted as `/etc/ld.so.preload`.
    pub preload: PathBuf,
}

impl Installed {
    pub fn paths(config: &Config) -> Self {
        let (directory, mut hash) = (config.plugin_dir(), DefaultHasher::new());
        hash.write(LIBRARY);
        Self {
            hook: directory.join("bin").join(HOOK),
            toolkit_hook: directory.join("bin").join(TOOLKIT_HOOK),
            library: directory.join(format!("lib/libvramshare-{:016x}.so", hash.finish())),
            preload: directory.join("ld.so.preload"),
        }
    }

    /// The caller holds the node's lock.
    pub fn install(&self) -> Result<()> {
        let hook =
            find_program(HOOK).with_context(|| format!("{HOOK} is neither beside this program nor on the PATH"))?;
        put(&self.hook, &fs::read(hook)?, 0o755)?;
        // Where a spec file stands in for the toolkit, that file names its own hooks.
        if let Some(toolkit_hook) = find_program(TOOLKIT_HOOK) {
            put(&self.toolkit_hook, &fs::read(toolkit_hook)?, 0o755)?;
        }
        put(&self.library, LIBRARY, 0o755)?;
        put(&self.preload, format!("{}\n", layout::LIBRARY_PATH).as_bytes(), 0o644)
    }

    pub fn is_complete(&self) -> bool {
        [&self.hook, &self.library, &self.preload].iter().all(|path| path.exists())
            && (self.toolkit_hook.exists() || find_program(TOOLKIT_HOOK).is_none())
    }

    /// For when no claim can name the library of another release.
    pub fn remove_other_libraries(&self) -> Result<()> {
        let libraries = fs::read_dir(self.library.with_file_name(""))?.flatten().map(|entry| entry.path());
        libraries.filter(|path| *path != self.library).try_for_each(|path| files::remove(&path))
    }
}

fn put(path: &Path, content: &[u8], mode: u32) -> Result<()> {
    if fs::read(path).ok().as_deref() != Some(content) {
        files::replace(path, content, mode, Sync::ToDisk)?;
    }
    Ok(())
}

pub fn find_program(name: &str) -> Option<PathBuf> {
    let beside = std::env::current_exe().ok().map(|own| own.with_file_name(name));
    let path = std::env::var_os("PATH").unwrap_or_default();
    beside.into_iter().chain(std::env::split_paths(&path).map(|directory| directory.join(name))).find(|it| it.is_file())
}

/// The loader ignores a preload file that it may not read, so under SELinux a container would run without its limit.
/// Files that are made in a directory later inherit its label.
pub fn open_to_containers(config: &Config, path: &Path) -> Result<()> {
    if fs::read(config.mounted(Path::new("/sys/fs/selinux/enforce"))).is_ok() {
        rustix::fs::setxattr(path, "security.selinux", b"system_u:object_r:container_file_t:s0", XattrFlags::empty())
            .with_context(|| format!("cannot give {} the SELinux type container_file_t", path.display()))?;
    }
    Ok(())
}
