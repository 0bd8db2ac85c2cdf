//! A driver root as the GPU Operator lays it out, with the CDI spec that NVIDIA's toolkit would generate for it.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::Result;
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use serde_json::{Value, json};
use sim_driver::{Machine, SOCKET_NAME};

use crate::procfs;
use crate::syscalls::{CONTROL_MINOR, NVIDIA_MAJOR, UVM_MAJOR};

/// Where containers get the driver's libraries. The test images' loader looks here without a cache.
const CONTAINER_LIBRARIES: &str = "/usr/lib/x86_64-linux-gnu";

pub struct Root {
    path: PathBuf,
    /// Holds the stand-in libraries, or NVIDIA's own and `nvidia-smi`.
    libraries: PathBuf,
}

impl Root {
    pub fn new(path: &Path, libraries: &Path) -> Self {
        Self { path: path.into(), libraries: libraries.into() }
    }

    pub fn socket(&self) -> PathBuf {
        self.path.join(SOCKET_NAME)
    }

    /// Holds the files behind simulated devices, and those of /proc and /sys.
    pub fn kernel_files(&self) -> PathBuf {
        self.path.join("kernel")
    }

    pub fn lay_out(&self, machine: &Machine) -> Result<()> {
        procfs::lay_out(&self.kernel_files(), machine)?;
        let mounts = self.install_user_space(machine)?;
        let mut devices = Vec::new();
        for gpu in &machine.gpus {
            let node = self.device_node(&format!("nvidia{}", gpu.minor), NVIDIA_MAJOR, gpu.minor)?;
            // The toolkit's own memory hook is here so that tests can see it left out.
            let hook = json!({"hookName": "createRuntime", "path": "/bin/false",
                "args": ["nvidia-cdi-hook", "apply-cuda-memory-limits", "--gpu-id", gpu.uuid]});
            devices.push(json!({"name": gpu.uuid, "containerEdits": {"deviceNodes": [node], "hooks": [hook]}}));
            for (minor, uuid) in (12..).zip(gpu.mig.iter().flatten()) {
                let capability = self.device_node(&format!("nvidia-caps/nvidia-cap{minor}"), 511, minor)?;
                devices.push(json!({"name": uuid, "containerEdits": {"deviceNodes": [node, capability]}}));
            }
        }
        let common_nodes = [
            self.device_node("nvidiactl", NVIDIA_MAJOR, CONTROL_MINOR)?,
            self.device_node("nvidia-uvm", UVM_MAJOR, 0)?,
        ];
        let spec = json!({"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices, "containerEdits": {
            "env": ["NVIDIA_VISIBLE_DEVICES=void"],
            "deviceNodes": common_nodes,
            "hooks": [{"hookName": "createContainer", "path": "/bin/true", "args": ["nvidia-cdi-hook", "update-ldcache"]}],
            "mounts": mounts,
        }});
        let staged = self.path.join("cdi.tmp");
        fs::write(&staged, serde_json::to_vec_pretty(&spec)?)?;
        Ok(fs::rename(staged, self.path.join("cdi.json"))?)
    }

    /// Returns the mounts that give it to a container. The toolkit's hooks would make the links that programs look
    /// for, so here each library is mounted under that name too.
    fn install_user_space(&self, machine: &Machine) -> Result<Vec<Value>> {
        let mount = |source: &Path, target: &Path| json!({"hostPath": source, "containerPath": target, "options": ["ro", "nosuid", "nodev", "rbind", "rprivate"]});
        let mut mounts = Vec::new();
        for (name, stand_in) in [("libnvidia-ml.so", "libsim_nvml.so"), ("libcuda.so", "libsim_cuda.so")] {
            let source = if machine.has_real_libraries { format!("{name}.1") } else { stand_in.into() };
            // NVIDIA publishes some branches' libcuda without the rest.
            if self.libraries.join(&source).exists() {
                let library = self.install_library(name, &self.libraries.join(source), machine)?;
                mounts.push(mount(&library, &Path::new("/").join(library.strip_prefix(&self.path)?)));
                mounts.push(mount(&library, &Path::new(CONTAINER_LIBRARIES).join(format!("{name}.1"))));
            }
        }
        let (source, program) = (self.libraries.join("nvidia-smi"), self.path.join("usr/bin/nvidia-smi"));
        if machine.has_real_libraries && source.exists() {
            if !program.exists() {
                fs::create_dir_all(program.parent().unwrap())?;
                fs::copy(source, &program)?;
            }
            mounts.push(mount(&program, Path::new("/usr/bin/nvidia-smi")));
        }
        Ok(mounts)
    }

    fn install_library(&self, name: &str, source: &Path, machine: &Machine) -> Result<PathBuf> {
        let directory = self.path.join("usr/lib64");
        fs::create_dir_all(&directory)?;
        let versioned = format!("{name}.{}", machine.driver_version);
        let (library, link) = (directory.join(&versioned), directory.join(format!("{name}.1")));
        if !library.exists() {
            if let Ok(previous) = link.canonicalize() {
                fs::remove_file(previous)?;
                fs::remove_file(&link)?;
            }
            fs::copy(source, &library)?;
            if !machine.has_real_libraries && *machine.driver_version < *"615" {
                hide_limit_symbols(&library)?;
            }
            symlink(versioned, link)?;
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
fn hide_limit_symbols(library: &Path) -> std::io::Result<()> {
    const SUFFIX: &[u8] = b"etMemoryLimits_v1\0";
    let mut image = fs::read(library)?;
    let places: Vec<usize> =
        (0..image.len()).filter(|&at| image[at] == b'e' && image[at..].starts_with(SUFFIX)).collect();
    for at in places {
        image[at] = b'_';
    }
    fs::write(library, image)
}
