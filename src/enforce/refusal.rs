//! Why the hook refused a container, left for the daemon to put in the pod's Events. crun discards a hook's output.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::container::ContainerName;
use crate::files::{self, Durability};

const DIRECTORY: &str = "refusals";
const SUFFIX: &str = ".v1.json";

#[derive(Serialize, Deserialize)]
pub struct Refusal {
    pub container: ContainerName,
    pub message: String,
}

/// A container has one, however often it is refused.
pub struct RefusalFile {
    pub run_directory: PathBuf,
    pub container: ContainerName,
}

impl RefusalFile {
    pub fn write(&self, message: &str) -> Result<()> {
        let name = files::digest(&serde_json::to_vec(&self.container)?) + SUFFIX;
        let json = serde_json::to_vec(&Refusal { container: self.container.clone(), message: message.into() })?;
        files::replace(&self.run_directory.join(DIRECTORY).join(name), &json, 0o600, Durability::UntilReboot).map(drop)
    }
}

/// Removes the files, and gives what they said.
pub fn take_all(run_directory: &Path) -> Result<Vec<Refusal>> {
    let directory = run_directory.join(DIRECTORY);
    let mut refusals = Vec::new();
    for name in files::names_in(&directory)?.iter().filter(|name| name.ends_with(SUFFIX)) {
        let path = directory.join(name);
        refusals.extend(serde_json::from_slice(&fs::read(&path)?).ok());
        files::remove(&path)?;
    }
    Ok(refusals)
}
