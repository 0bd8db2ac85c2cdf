//! The two sockets on which the kubelet finds and calls the daemon, and those of other daemons on the node.

use std::hash::{BuildHasher, RandomState};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::{Context, Result};
use tokio::net::UnixListener;
use vramshare_api::DRIVER;
use vramshare_enforce::files;

use crate::config::Paths;

#[derive(Clone)]
pub struct Sockets {
    pub dra: Socket,
    pub registration: Socket,
}

#[derive(Clone)]
pub struct Socket {
    directory: PathBuf,
    /// Begins the name of every daemon's socket of this kind.
    prefix: String,
    pub path: PathBuf,
}

impl Sockets {
    /// Each start has sockets of its own: two daemons overlap during an upgrade, and when a socket is replaced under
    /// the same name the kubelet drops the driver for a moment, which costs a starting pod a minute.
    pub fn new(paths: &Paths) -> Self {
        let id = RandomState::new().hash_one(()) as u32;
        let socket = |directory: PathBuf, prefix: String, suffix: &str| {
            let path = directory.join(format!("{prefix}{id:08x}{suffix}.sock"));
            Socket { directory, prefix, path }
        };
        Self {
            dra: socket(paths.plugin_dir(), "dra-".into(), ""),
            registration: socket(paths.kubelet_dir.join("plugins_registry"), format!("{DRIVER}-"), "-reg"),
        }
    }
}

impl Socket {
    /// Also removes the sockets that killed daemons left behind.
    pub fn listen(&self) -> Result<UnixListener> {
        std::fs::create_dir_all(&self.directory)
            .with_context(|| format!("cannot make {}", self.directory.display()))?;
        for other in self.others()? {
            if UnixStream::connect(&other).is_err() {
                files::remove(&other)?;
            }
        }
        UnixListener::bind(&self.path).with_context(|| format!("cannot listen on {}", self.path.display()))
    }

    pub fn another_daemon_listens(&self) -> Result<bool> {
        Ok(self.others()?.iter().any(|other| UnixStream::connect(other).is_ok()))
    }

    fn others(&self) -> Result<Vec<PathBuf>> {
        let mut names = files::names_in(&self.directory)?;
        names.retain(|name| name.starts_with(&self.prefix) && name.ends_with(".sock"));
        Ok(names.iter().map(|name| self.directory.join(name)).filter(|path| *path != self.path).collect())
    }
}
