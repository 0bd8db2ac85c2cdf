//! What the runtime tells a hook about the container.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::Deserialize;
use vramshare_enforce::container::ContainerName;

#[derive(Deserialize)]
pub struct State {
    pub pid: u32,
    pub bundle: PathBuf,
    annotations: Option<HashMap<String, String>>,
    #[serde(skip)]
    config: OnceCell<BundleConfig>,
}

/// The parts of the bundle's `config.json` that matter here.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct BundleConfig {
    pub process: Process,
    pub root: Root,
    pub mounts: Vec<Mount>,
}

#[derive(Default, Deserialize)]
pub struct Process {
    pub env: Option<Vec<String>>,
}

#[derive(Default, Deserialize)]
pub struct Root {
    pub path: PathBuf,
}

#[derive(Deserialize)]
pub struct Mount {
    pub destination: String,
}

impl State {
    pub fn from_stdin() -> Result<Self> {
        serde_json::from_str(&std::io::read_to_string(std::io::stdin())?)
            .context("standard input is not a container's OCI state; run this as a createRuntime hook")
    }

    /// It is read on first use, since most starts do without.
    pub fn config(&self) -> Result<&BundleConfig> {
        if let Some(config) = self.config.get() {
            return Ok(config);
        }
        let path = self.bundle.join("config.json");
        let read = || anyhow::Ok(serde_json::from_slice(&std::fs::read(&path)?)?);
        let config = read().with_context(|| format!("cannot read {}", path.display()))?;
        Ok(self.config.get_or_init(|| config))
    }

    pub fn root(&self) -> Result<PathBuf> {
        Ok(self.bundle.join(&self.config()?.root.path))
    }

    pub fn has_mount_at(&self, destination: &str) -> Result<bool> {
        Ok(self.config()?.mounts.iter().any(|mount| mount.destination == destination))
    }

    /// The namespace is the claim's: some runtimes let a pod add annotations of its own.
    pub fn container_name(&self, namespace: &str) -> ContainerName {
        let annotation = |cri_o: &str, containerd: &str| {
            let value = self.annotations.as_ref().and_then(|all| all.get(cri_o).or_else(|| all.get(containerd)));
            value.map_or_else(String::new, |value| value.chars().take(253).collect())
        };
        ContainerName {
            namespace: namespace.into(),
            pod: annotation("io.kubernetes.pod.name", "io.kubernetes.cri.sandbox-name"),
            pod_uid: annotation("io.kubernetes.pod.uid", "io.kubernetes.cri.sandbox-uid"),
            container: annotation("io.kubernetes.container.name", "io.kubernetes.cri.container-name"),
        }
    }
}
