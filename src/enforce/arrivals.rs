//! Containers that have started, and that a GPU's list of containers may still lack.
//!
//! The hook leaves a file here without the GPU's lock, so that a start waits for no neighbour and no daemon. Whoever
//! next saves the list under that lock removes the file.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::container::{ConsumerShare, LimitedContainer};
use crate::files::{self, Durability};

const SUFFIX: &str = ".v1.json";

pub struct Arrivals {
    directory: PathBuf,
    turns: PathBuf,
}

/// The arrivals at one moment.
#[derive(Default)]
pub struct Arrived {
    pub containers: Vec<LimitedContainer>,
    files: Vec<PathBuf>,
}

impl Arrivals {
    pub(crate) fn new(gpu_directory: &Path) -> Self {
        Self { directory: gpu_directory.join("arrivals"), turns: gpu_directory.join("arrivals.lock") }
    }

    /// Keeps the share's other consumers from arriving, until the file is dropped.
    pub fn take_turn(&self, share_key: &str) -> Result<File> {
        files::lock_by_name(&self.turns, share_key)
    }

    /// `share` is the one that it has just been given.
    pub fn add(&self, container: &LimitedContainer, share: &ConsumerShare) -> Result<()> {
        let name = format!("{}.{}.{}{SUFFIX}", container.id().0, share.claim, share.index);
        let json = serde_json::to_vec(container)?;
        files::replace(&self.directory.join(name), &json, 0o600, Durability::UntilReboot).map(drop)
    }

    pub fn is_empty(&self) -> bool {
        self.files().is_ok_and(|files| files.is_empty())
    }

    /// A damaged one is passed over. Its container keeps its limit, and the watchdog finds it by its processes.
    pub(crate) fn read(&self) -> Result<Arrived> {
        let files = self.files()?;
        let mut containers = Vec::new();
        for file in &files {
            let json = files::optional(fs::read(file))?;
            containers.extend(json.and_then(|json| serde_json::from_slice::<LimitedContainer>(&json).ok()));
        }
        Ok(Arrived { containers, files })
    }

    fn files(&self) -> Result<Vec<PathBuf>> {
        let names = files::names_in(&self.directory)?;
        Ok(names.iter().filter(|name| name.ends_with(SUFFIX)).map(|name| self.directory.join(name)).collect())
    }
}

impl Arrived {
    /// For when the list has been saved with them.
    pub(crate) fn remove(self) -> Result<()> {
        self.files.iter().try_for_each(|file| files::remove(file))
    }
}
