//! The Container Device Interface's spec, as far as we read and write it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Spec {
    cdi_version: String,
    kind: String,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
    pub devices: Vec<Device>,
    #[serde(default, skip_serializing_if = "Edits::is_empty")]
    pub container_edits: Edits,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Device {
    pub name: String,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
    pub container_edits: Edits,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Edits {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub env: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub device_nodes: Vec<DeviceNode>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub hooks: Vec<Hook>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub mounts: Vec<Mount>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub additional_gids: Vec<u32>,
}

/// Here and below, `rest` carries the toolkit's other fields through unchanged.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DeviceNode {
    pub path: PathBuf,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host_path: Option<PathBuf>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Hook {
    pub hook_name: String,
    pub path: PathBuf,
    #[serde(default)]
    pub args: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<u32>,
    #[serde(flatten)]
    pub rest: Map<String, Value>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Mount {
    pub host_path: PathBuf,
    pub container_path: String,
    #[serde(default)]
    options: Vec<String>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

impl Spec {
    /// With the lowest version that holds the content, for the sake of older runtimes.
    pub fn new(
        kind: String,
        annotations: BTreeMap<String, String>,
        mut devices: Vec<Device>,
        mut container_edits: Edits,
    ) -> Self {
        // The type is optional for a bind mount, but crun crashes without it when it joins a pod's user namespace.
        let edits = devices.iter_mut().map(|device| &mut device.container_edits).chain([&mut container_edits]);
        for mount in edits.flat_map(|edits| &mut edits.mounts) {
            mount.rest.entry("type").or_insert("bind".into());
        }
        let all_edits = || devices.iter().map(|device| &device.container_edits).chain([&container_edits]);
        let version = if all_edits().any(|edits| !edits.additional_gids.is_empty()) {
            "0.7.0"
        } else if !annotations.is_empty() {
            "0.6.0"
        } else {
            "0.5.0"
        };
        Self { cdi_version: version.into(), kind, annotations, devices, container_edits }
    }

    pub fn read(path: &Path) -> anyhow::Result<Self> {
        Ok(serde_json::from_slice(&std::fs::read(path)?)?)
    }

    /// Indented for people.
    pub fn to_json(&self) -> anyhow::Result<Vec<u8>> {
        let mut json = serde_json::to_vec_pretty(self)?;
        json.push(b'\n');
        Ok(json)
    }
}

impl Edits {
    fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl DeviceNode {
    pub fn on_host(&self) -> &Path {
        self.host_path.as_ref().unwrap_or(&self.path)
    }
}

impl Mount {
    /// Read-only. `exec` overrides a `noexec` of the host's file system.
    pub fn bind(host_path: &Path, container_path: impl AsRef<Path>) -> Self {
        Self::new(host_path, container_path.as_ref(), &["ro", "nosuid", "nodev", "exec", "bind"])
    }

    /// It belongs to one container, and ends with it.
    pub fn tmpfs(container_path: impl AsRef<Path>, options: &[&str]) -> Self {
        let options = [&["nosuid", "nodev", "noexec", "mode=755"], options].concat();
        let mut mount = Self::new(Path::new("tmpfs"), container_path.as_ref(), &options);
        mount.rest.insert("type".into(), "tmpfs".into());
        mount
    }

    fn new(host_path: &Path, container_path: &Path, options: &[&str]) -> Self {
        Self {
            host_path: host_path.into(),
            container_path: container_path.display().to_string(),
            options: options.iter().map(ToString::to_string).collect(),
            rest: Map::new(),
        }
    }
}
