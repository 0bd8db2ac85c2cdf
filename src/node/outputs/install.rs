//! The files that the container runtime needs on the host. They outlive the daemon's pod.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::XattrFlags;
use vramshare_enforce::files::{self, Durability, Stamp};
use vramshare_enforce::mechanism::{self, operations::HostFile};

use crate::config::{Paths, find_program};
use crate::inputs::toolkit::TOOLKIT_HOOK;

const HOOK: &str = "vramshare-hook";

pub struct Installer {
    /// It is named after its content, so a CDI file always runs the hook of the release that wrote it.
    pub hook: PathBuf,
    /// Nothing is installed there if the image lacks the toolkit.
    pub toolkit_hook: PathBuf,
    /// The hook as it was installed.
    hook_stamp: Option<Stamp>,
    programs: Vec<Program>,
    mechanism_files: Vec<HostFile>,
    directories: Vec<PathBuf>,
}

struct Program {
    source: PathBuf,
    path: PathBuf,
}

impl Installer {
    pub fn new(paths: &Paths) -> Result<Self> {
        let source = find_program(HOOK);
        let source = source.with_context(|| format!("{HOOK} is neither beside this program nor on the PATH"))?;
        Self::with_hook(paths, source)
    }

    pub fn with_hook(paths: &Paths, source: PathBuf) -> Result<Self> {
        let mut directories = paths.bin_dirs();
        let executable = Vec::from_iter(directories.iter().filter(|directory| !paths.is_noexec(directory)));
        // The toolkit's hook runs in the container's user namespace, to which the kubelet's directory is closed.
        let [ours, toolkits] = [executable.first(), executable.last()].map(|it| it.copied().unwrap_or(&directories[0]));
        let toolkit_hook = toolkits.join(TOOLKIT_HOOK);
        let hook = ours.join(format!("{HOOK}-{}", files::digest(&fs::read(&source)?)));
        let mut programs = vec![Program { source, path: hook.clone() }];
        // The toolkit may be absent where a spec file stands in for it, since that file names its own hooks.
        if let Some(source) = find_program(TOOLKIT_HOOK) {
            programs.push(Program { source, path: toolkit_hook.clone() });
        }
        let mechanism_files = mechanism::host_files(&paths.plugin_dir());
        directories.push(paths.lib_dir());
        Ok(Self { hook, toolkit_hook, hook_stamp: None, programs, mechanism_files, directories })
    }

    /// The caller holds the node's lock, here and below.
    pub fn install(&mut self) -> Result<()> {
        for program in &self.programs {
            write_if_different(&program.path, &fs::read(&program.source)?, 0o755)?;
        }
        for file in &self.mechanism_files {
            write_if_different(&file.path, file.content, file.mode)?;
        }
        self.hook_stamp = Stamp::of(&self.hook);
        Ok(())
    }

    /// Only the hook is checked for changes, since a newer release may rightly have replaced files that share a name.
    pub fn install_if_incomplete(&mut self) -> Result<()> {
        if Stamp::of(&self.hook) == self.hook_stamp && self.paths().all(|path| path.exists()) {
            Ok(())
        } else {
            self.install()
        }
    }

    /// For when neither a claim nor another daemon can need them.
    pub fn remove_other_releases(&self) -> Result<()> {
        for directory in &self.directories {
            for name in files::names_in(directory)? {
                let path = directory.join(name);
                if !self.paths().any(|own| *own == path) {
                    files::remove(&path)?;
                }
            }
        }
        Ok(())
    }

    fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.programs.iter().map(|program| &program.path).chain(self.mechanism_files.iter().map(|file| &file.path))
    }
}

fn write_if_different(path: &Path, content: &[u8], mode: u32) -> Result<()> {
    let has_mode = path.metadata().is_ok_and(|found| found.mode() & 0o777 == mode);
    if !has_mode || fs::read(path).ok().as_deref() != Some(content) {
        files::replace(path, content, mode, Durability::OnDisk)?;
    }
    Ok(())
}

/// Under SELinux, lets containers read a path. Files that are made in a directory later inherit its label.
///
/// The loader ignores a preload file that it may not read, so without this a container would run without its limit.
pub fn open_to_containers(paths: &Paths, path: &Path) -> Result<()> {
    if fs::read(paths.mounted(Path::new("/sys/fs/selinux/enforce"))).is_ok() {
        rustix::fs::setxattr(path, "security.selinux", b"system_u:object_r:container_file_t:s0", XattrFlags::empty())
            .with_context(|| format!("cannot give {} the SELinux type container_file_t", path.display()))?;
    }
    Ok(())
}
