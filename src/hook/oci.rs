//! What the runtime tells a hook about the container.

use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::Deserialize;
use vramshare_enforce::holder::Container;

#[derive(Deserialize)]
pub struct State {
    pub pid: u32,
    pub bundle: PathBuf,
    annotations: Option<HashMap<String, String>>,
}

/// The parts of the bundle's `config.json` that matter here.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Config {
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

    pub fn config(&self) -> Result<Config> {
        let path = self.bundle.join("config.json");
        let read = || anyhow::Ok(serde_json::from_slice(&std::fs::read(&path)?)?);
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    /// The namespace is the claim's: some runtimes let a pod add annotations of its own.
    pub fn container(&self, namespace: &str) -> Container {
        let annotation = |cri_o: &str, containerd: &str| {
            let value = self.annotations.as_ref().and_then(|all| all.get(cri_o).or_else(|| all.get(containerd)));
            value.map_or_else(String::new, |value| value.chars().take(253).collect())
        };
        Container {
            namespace: namespace.into(),
            pod: annotation("io.kubernetes.pod.name", "io.kubernetes.cri.sandbox-name"),
            pod_uid: annotation("io.kubernetes.pod.uid", "io.kubernetes.cri.sandbox-uid"),
            name: annotation("io.kubernetes.container.name", "io.kubernetes.cri.container-name"),
        }
    }
}
