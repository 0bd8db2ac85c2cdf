//! What the runtime tells a hook about the container.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Deserialize;
use vramshare_enforce::container::ContainerName;
use vramshare_enforce::startup::{Process, Startup};

#[derive(Deserialize)]
pub struct State {
    pub pid: u32,
    bundle: PathBuf,
    annotations: Option<HashMap<String, String>>,
    #[serde(skip)]
    config: OnceCell<BundleConfig>,
    #[serde(skip)]
    startup: OnceCell<Startup>,
}

/// The parts of the bundle's `config.json` that matter here.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct BundleConfig {
    pub process: Process,
    root: Root,
    mounts: Vec<Mount>,
    linux: Linux,
}

#[derive(Default, Deserialize)]
struct Root {
    path: PathBuf,
}

#[derive(Deserialize)]
struct Mount {
    destination: String,
}

#[derive(Default, Deserialize)]
struct Linux {
    resources: Option<Resources>,
}

#[derive(Deserialize)]
struct Resources {
    devices: Option<Vec<DeviceRule>>,
}

/// A number that is missing or negative stands for all.
#[derive(Deserialize)]
pub struct DeviceRule {
    #[serde(default)]
    pub allow: bool,
    pub major: Option<i64>,
    pub minor: Option<i64>,
}

impl BundleConfig {
    pub fn device_rules(&self) -> &[DeviceRule] {
        self.linux.resources.as_ref().and_then(|resources| resources.devices.as_deref()).unwrap_or_default()
    }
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
        let path = self.bundle().join("config.json");
        let read = || anyhow::Ok(serde_json::from_slice(&std::fs::read(&path)?)?);
        let config = read().with_context(|| format!("cannot read {}", path.display()))?;
        Ok(self.config.get_or_init(|| config))
    }

    pub fn startup(&self) -> Result<&Startup> {
        if let Some(startup) = self.startup.get() {
            return Ok(startup);
        }
        let config = self.config()?;
        let startup = Startup::new(self.pid, &self.bundle().join(&config.root.path), config.process.clone())?;
        Ok(self.startup.get_or_init(|| startup))
    }

    /// With ID maps, crun says `/` (crun#2025). The container's process is still a fork of it, with its arguments.
    fn bundle(&self) -> PathBuf {
        let from_arguments = || bundle_argument(&std::fs::read(format!("/proc/{}/cmdline", self.pid)).ok()?);
        (self.bundle == Path::new("/")).then(from_arguments).flatten().unwrap_or_else(|| self.bundle.clone())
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

/// containerd and conmon both pass `--bundle PATH`.
fn bundle_argument(command_line: &[u8]) -> Option<PathBuf> {
    let mut from_the_option = command_line.split(|byte| *byte == 0).skip_while(|argument| *argument != b"--bundle");
    from_the_option.nth(1).map(|path| OsStr::from_bytes(path).into())
}
