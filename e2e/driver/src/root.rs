//! A driver root as the GPU Operator lays it out, with the CDI spec that NVIDIA's toolkit would generate for it.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::Result;
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use serde_json::{Value, json};
use sim_driver::{CONTAINER_SOCKET, Machine, SOCKET_NAME};

pub struct Root {
    path: PathBuf,
    library: PathBuf,
}

impl Root {
    pub fn new(path: &Path, library: &Path) -> Self {
        Self { path: path.into(), library: library.into() }
    }

    pub fn socket(&self) -> PathBuf {
        self.path.join("usr/lib64").join(SOCKET_NAME)
    }

    pub fn lay_out(&self, machine: &Machine) -> Result<()> {
        let library = self.install_library(&machine.driver_version)?;
        let mut devices = Vec::new();
        for gpu in &machine.gpus {
            let node = self.device_node(&format!("nvidia{}", gpu.minor), 195, gpu.minor)?;
            // The toolkit's own memory hook is here so that tests can see it left out.
            let hook = json!({"hookName": "createRuntime", "path": "/bin/false",
                "args": ["nvidia-cdi-hook", "apply-cuda-memory-limits", "--gpu-id", gpu.uuid]});
            devices.push(json!({"name": gpu.uuid, "containerEdits": {"deviceNodes": [node], "hooks": [hook]}}));
            for (minor, uuid) in (12..).zip(gpu.mig.iter().flatten()) {
                let capability = self.device_node(&format!("nvidia-caps/nvidia-cap{minor}"), 511, minor)?;
                devices.push(json!({"name": uuid, "containerEdits": {"deviceNodes": [node, capability]}}));
            }
        }
        let spec = json!({"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices, "containerEdits": {
            "env": ["NVIDIA_VISIBLE_DEVICES=void"],
            "deviceNodes": [self.device_node("nvidiactl", 195, 255)?, self.device_node("nvidia-uvm", 510, 0)?],
            "hooks": [{"hookName": "createContainer", "path": "/bin/true", "args": ["nvidia-cdi-hook", "update-ldcache"]}],
            "mounts": [
                {"hostPath": library, "containerPath": Path::new("/").join(library.strip_prefix(&self.path)?),
                    "options": ["ro", "nosuid", "nodev", "rbind", "rprivate"]},
                {"hostPath": self.socket(), "containerPath": CONTAINER_SOCKET, "options": ["nosuid", "nodev", "rbind"]},
            ],
        }});
        let staged = self.path.join("cdi.tmp");
        fs::write(&staged, serde_json::to_vec_pretty(&spec)?)?;
        Ok(fs::rename(staged, self.path.join("cdi.json"))?)
    }

    fn install_library(&self, version: &str) -> Result<PathBuf> {
        let directory = self.path.join("usr/lib64");
        fs::create_dir_all(&directory)?;
        let name = format!("libnvidia-ml.so.{version}");
        let (library, link) = (directory.join(&name), directory.join("libnvidia-ml.so.1"));
        if !library.exists() {
            if let Ok(previous) = link.canonicalize() {
                fs::remove_file(previous)?;
                fs::remove_file(&link)?;
            }
            let mut image = fs::read(&self.library)?;
            if version < "615" {
                hide_limit_symbols(&mut image);
            }
            fs::write(&library, image)?;
            symlink(name, link)?;
        }
        Ok(library)
    }

    fn device_node(&self, name: &str, major: u32, minor: u32) -> Result<Value> {
        let path = self.path.join("dev").join(name);
        if !path.exists() {
            fs::create_dir_all(path.parent().unwrap())?;
            mknodat(CWD, &path, FileType::CharacterDevice, Mode::empty(), makedev(major, minor))?;
            fs::set_permissions(&path, Permissions::from_mode(0o666))?;
        }
        Ok(json!({"path": format!("/dev/{name}"), "hostPath": path, "major": major, "minor": minor,
            "fileMode": 0o666, "permissions": "rwm"}))
    }
}

/// Libraries before r615 lack the two limit calls. Renaming them spares a second build.
fn hide_limit_symbols(image: &mut [u8]) {
    const SUFFIX: &[u8] = b"etMemoryLimits_v1\0";
    let places: Vec<usize> =
        (0..image.len()).filter(|&at| image[at] == b'e' && image[at..].starts_with(SUFFIX)).collect();
    for at in places {
        image[at] = b'_';
    }
}
