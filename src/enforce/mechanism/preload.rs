//! Gets the library into a starting container's programs, or refuses the container.

use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::fs::{AtFlags, StatVfsMountFlags, fstatvfs, unlinkat};
use vramshare_api::report::FIX_SEPARATOR;
use vramshare_interposer::layout::LIBRARY_PATH;

use super::loaders;
use crate::container_root::ContainerRoot;
use crate::startup::{DetachedMount, Inside, Startup};

const MOST_LIST_BYTES: u64 = 16 << 10;

/// A loader's list of libraries to preload, as it should be.
struct List {
    path: PathBuf,
    content: Vec<u8>,
}

/// `scratch` is a directory in the container that is ours and can be written.
pub fn arrange(startup: &Startup, scratch: &Path) -> Result<()> {
    let is_in_environment = startup.process.variable("LD_PRELOAD").is_some_and(|list| names_library(list.as_bytes()));
    match add_to_lists(startup, scratch) {
        Err(error) if !is_in_environment => Err(anyhow!(
            "the library that enforces its limit would not be loaded: {error:#}{FIX_SEPARATOR}Set the variable \
             LD_PRELOAD={LIBRARY_PATH} in the container, or use an image with glibc"
        )),
        _ => check_library(&startup.root),
    }
}

/// Whatever is read here is read as the container's user, who thus learns nothing that was closed to them.
fn add_to_lists(startup: &Startup, scratch: &Path) -> Result<()> {
    let root = &startup.root;
    let lists = startup.as_its_user(|| {
        let paths = loaders::preload_lists(root, &startup.process)?;
        paths.into_iter().filter_map(|path| extended_list(root, path).transpose()).collect::<Result<Vec<_>>>()
    })?;
    startup.inside(|inside| {
        for list in &lists {
            mount_list(startup, inside, list, scratch).with_context(|| format!("cannot mount {:?}", list.path))?;
        }
        Ok(())
    })?;
    // A loader passes over a list that it cannot read.
    startup.as_its_user(|| {
        for List { path, .. } in &lists {
            root.open(path).with_context(|| format!("the container's user cannot read {path:?}"))?;
        }
        Ok(())
    })
}

/// Ours and then the container's own. `None` if the list names ours already, as after another claim's hook.
fn extended_list(root: &ContainerRoot, path: PathBuf) -> Result<Option<List>> {
    let own = match root.read(&path, MOST_LIST_BYTES) {
        Err(error) if error.kind() == ErrorKind::FileTooLarge => return Err(anyhow!("{path:?} is too long")),
        own => own.unwrap_or_default(),
    };
    let ours = format!("{LIBRARY_PATH}\n").into_bytes();
    Ok((!own.starts_with(&ours)).then(|| List { path, content: [ours, own].concat() }))
}

/// It is mounted rather than written, so that it also covers a volume's file, and no program can overwrite it.
fn mount_list(startup: &Startup, inside: Inside, list: &List, scratch: &Path) -> Result<()> {
    const STAGED: &str = "preload";
    let root = &startup.root;
    let existing = root.find_without_following(&list.path);
    let is_missing = existing.is_err();
    let nearest = existing.ok().or_else(|| list.path.ancestors().find_map(|above| root.find(above).ok()));
    let nearest = nearest.context("the container has no root")?;
    ensure!(!startup.reaches_the_host(&nearest)?, "it lies in a volume whose mounts propagate to the host");
    if is_missing {
        let create = || Ok(root.create(&list.path, 0o644)?);
        // The image chooses the path, so in a volume we make nothing that the container could not.
        if startup.is_in_its_image(&nearest)? { create() } else { startup.as_its_user(create) }?;
    }
    let mut staged = root.create(&scratch.join(STAGED), 0o444)?;
    staged.write_all(&list.content)?;
    let outcome = inside.cover(&list.path, DetachedMount::of(&staged)?);
    unlinkat(root.find(scratch)?, STAGED, AtFlags::empty())?;
    outcome
}

fn check_library(root: &ContainerRoot) -> Result<()> {
    let library = root.open(Path::new(LIBRARY_PATH)).with_context(|| format!("cannot read {LIBRARY_PATH}"))?;
    let is_forbidden = fstatvfs(library)?.f_flag.contains(StatVfsMountFlags::NOEXEC);
    ensure!(!is_forbidden, "{LIBRARY_PATH} is mounted noexec{FIX_SEPARATOR}Mount the kubelet's directory with exec");
    Ok(())
}

/// Loaders separate the entries of `LD_PRELOAD` by colons or spaces.
fn names_library(list: &[u8]) -> bool {
    list.split(|byte| b": ".contains(byte)).any(|entry| entry == LIBRARY_PATH.as_bytes())
}
