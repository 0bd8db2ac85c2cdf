//! The mounts, device nodes and hooks that make CUDA work in a container, as NVIDIA's toolkit gives them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use tokio::process::Command;
use vramshare_core::gpu::{Fault, Gpu};
use vramshare_enforce::driver_root::{self, NVML};
use vramshare_enforce::files::Stamp;

use super::inventory::{Discovery, DriverEdits};
use super::program;
use crate::cdi::{Edits, Mount, Spec};
use crate::config::{Paths, find_program};

/// The toolkit's hook of this name trusts the pod's environment, so it is left out.
pub const MEMORY_HOOK: &str = "apply-cuda-memory-limits";
/// The program that runs the toolkit's other hooks.
pub const TOOLKIT_HOOK: &str = "nvidia-cdi-hook";
const PROGRAM_DIRECTORIES: [&str; 3] = ["usr/bin", "usr/sbin", "usr/local/bin"];
const PROFILE_HOOK: &str = "update-application-profile";

pub struct Toolkit {
    paths: Arc<Paths>,
    /// On the host.
    spec_file: Option<PathBuf>,
    /// Where our copy of [`TOOLKIT_HOOK`] is installed, if the image has one.
    own_hook: PathBuf,
    /// Only ever a complete result.
    cached: Option<(CacheKey, Arc<DriverEdits>)>,
}

#[derive(PartialEq)]
struct CacheKey {
    driver_version: String,
    minors: Vec<(String, Option<u32>)>,
    spec_file: Option<Stamp>,
    /// A reloaded driver makes its device nodes anew, and `nvidia-uvm` may get another major number.
    device_numbers: Vec<Option<u64>>,
}

impl Toolkit {
    pub fn new(paths: Arc<Paths>, spec_file: Option<PathBuf>, own_hook: PathBuf) -> Self {
        Self { paths, spec_file, own_hook, cached: None }
    }

    pub fn forget(&mut self) {
        self.cached = None;
    }

    pub fn edits(&mut self, found: &Discovery) -> Result<Arc<DriverEdits>> {
        let key = self.cache_key(found);
        if let Some((cached_key, edits)) = &self.cached
            && *cached_key == key
            && self.check_files_exist(edits).is_ok()
        {
            return Ok(edits.clone());
        }
        let text = match &self.spec_file {
            Some(path) => std::fs::read(self.paths.mounted(path))
                .with_context(|| format!("cannot read the driver spec {}", path.display()))?,
            None => self.generate(found)?,
        };
        let mut spec: Spec = serde_saphyr::from_slice(&text).context("the driver spec is not a CDI spec")?;
        if self.spec_file.is_none() {
            add_missing_programs(&mut spec.container_edits, &self.paths.mounted_driver_root());
        } else if self.own_hook.exists() {
            use_own_profile_hook(&mut spec.container_edits, &self.own_hook);
        }
        let edits = Arc::new(extract(spec, &found.gpus, |path| self.paths.on_host(path))?);
        self.check_files_exist(&edits)?;
        self.cached = Some((key, edits.clone()));
        Ok(edits)
    }

    fn cache_key(&self, found: &Discovery) -> CacheKey {
        use std::os::unix::fs::MetadataExt;
        let number = |name| self.device_root().join("dev").join(name).metadata().ok().map(|node| node.rdev());
        let reachable = found.gpus.iter().filter(|gpu| gpu.fault != Some(Fault::Lost));
        CacheKey {
            driver_version: found.driver_version.clone(),
            minors: reachable.map(|gpu| (gpu.uuid.clone(), gpu.minor)).collect(),
            spec_file: self.spec_file.as_ref().and_then(|path| Stamp::of(&self.paths.mounted(path))),
            device_numbers: ["nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", "nvidia-modeset"].map(number).into(),
        }
    }

    /// The GPU Operator's driver root has a `dev` of its own, and GKE's has none.
    fn device_root(&self) -> PathBuf {
        let driver_root = self.paths.mounted_driver_root();
        if driver_root.join("dev").is_dir() { driver_root } else { self.paths.host_root.clone() }
    }

    fn check_files_exist(&self, edits: &DriverEdits) -> Result<()> {
        for mount in &edits.common.mounts {
            let exists = self.paths.mounted(&mount.host_path).exists();
            ensure!(exists, "the driver spec mounts {}, which is gone; generate it again", mount.host_path.display());
        }
        let hooks = edits.by_gpu.values().chain([&edits.common]).flat_map(|edits| &edits.hooks);
        for hook in hooks.filter(|hook| hook.path != self.own_hook) {
            let can_run = rustix::fs::access(self.paths.mounted(&hook.path), rustix::fs::Access::EXEC_OK).is_ok();
            ensure!(can_run, "the driver spec names the hook {}, which the host cannot run", hook.path.display());
        }
        Ok(())
    }

    fn generate(&self, found: &Discovery) -> Result<Vec<u8>> {
        // Left to find the GPUs by itself, the toolkit gives up on all of them when one is lost.
        let named = found.gpus.iter().filter(|gpu| found.unreachable > 0 && gpu.fault != Some(Fault::Lost));
        let program =
            find_program("nvidia-ctk").context("nvidia-ctk is not on the PATH; add it or name a driver spec")?;
        let mut command = Command::new(program);
        command
            .args(["cdi", "generate", "--format=json", "--device-name-strategy=uuid", "--disable-hook", MEMORY_HOOK])
            .args(["--feature-flag=disable-nvsandboxutils", "--driver-root"])
            .arg(self.paths.mounted_driver_root())
            .arg("--dev-root")
            .arg(self.device_root())
            .arg("--nvidia-cdi-hook-path")
            .arg(&self.own_hook)
            .args(named.map(|gpu| format!("--device-id={}", gpu.uuid)));
        point_to_libraries(&mut command, &self.paths.mounted_driver_root());
        program::output("nvidia-ctk cdi generate", &mut command)
    }
}

/// The toolkit's own search knows fewer places than ours, and stops at an empty file or an absolute link.
fn point_to_libraries(command: &mut Command, driver_root: &Path) {
    let mut directories = Vec::new();
    for name in [NVML, "libcuda.so.1"] {
        let Some(library) = driver_root::find_library(driver_root, name) else { continue };
        for directory in library.path.parent().map(Path::to_owned).into_iter().chain([library.listed_in]) {
            if !directories.contains(&directory) {
                command.arg("--library-search-path").arg(&directory);
                directories.push(directory);
            }
        }
        if name == NVML {
            // Where its search fails all the same, it asks the loader for NVML by name, and so gets this one.
            command.env("LD_PRELOAD", library.path);
        }
    }
}

/// Before 1.20.2, a host's own toolkit fails this hook in a container whose `/etc/nvidia` is read-only.
fn use_own_profile_hook(edits: &mut Edits, own: &Path) {
    for hook in &mut edits.hooks {
        if let Some(start) = hook.args.iter().position(|argument| argument == PROFILE_HOOK) {
            hook.args.splice(..start, [TOOLKIT_HOOK.into()]);
            hook.path = own.into();
        }
    }
}

/// Debian's packages install these programs as absolute links, which the toolkit cannot follow under a mounted root.
fn add_missing_programs(edits: &mut Edits, driver_root: &Path) {
    let find = |name| {
        let candidates =
            PROGRAM_DIRECTORIES.map(|directory| driver_root::resolve(driver_root, &Path::new(directory).join(name)));
        candidates.into_iter().find(|path| path.is_file())
    };
    for name in
        ["nvidia-smi", "nvidia-debugdump", "nvidia-persistenced", "nvidia-cuda-mps-control", "nvidia-cuda-mps-server"]
    {
        if !edits.mounts.iter().any(|mount| Path::new(&mount.container_path).ends_with(name))
            && let Some(program) = find(name)
        {
            edits.mounts.push(Mount::bind(&program, format!("/usr/bin/{name}")));
        }
    }
}

fn extract(spec: Spec, gpus: &[Gpu], on_host: impl Fn(&Path) -> PathBuf) -> Result<DriverEdits> {
    let adapt = |mut edits: Edits| {
        edits.hooks.retain(|hook| !hook.args.iter().any(|argument| argument == MEMORY_HOOK));
        edits.hooks.iter_mut().flat_map(|hook| &mut hook.args).for_each(move_link_to_dev);
        let nodes = edits.device_nodes.iter_mut().filter_map(|node| node.host_path.as_mut());
        nodes.chain(edits.mounts.iter_mut().map(|mount| &mut mount.host_path)).for_each(|path| *path = on_host(path));
        edits
    };
    let mut by_gpu = BTreeMap::new();
    for gpu in gpus {
        // In a spec that names GPUs by index, only the minor number tells which is which.
        let node = gpu.minor.filter(|_| gpu.parent.is_none()).map(|minor| PathBuf::from(format!("/dev/nvidia{minor}")));
        let has_node =
            |edits: &Edits| edits.device_nodes.iter().any(|it| node.as_ref().is_none_or(|node| it.path == *node));
        let by_uuid = spec.devices.iter().find(|device| device.name == gpu.uuid);
        let by_index = || spec.devices.iter().filter(|device| node.is_some() && device.name.parse::<u32>().is_ok());
        match by_uuid.into_iter().chain(by_index()).find(|device| has_node(&device.container_edits)) {
            Some(device) => {
                by_gpu.insert(gpu.uuid.clone(), adapt(device.container_edits.clone()));
            }
            None => ensure!(
                gpu.fault == Some(Fault::Lost),
                "the driver spec has no device node for {}; run nvidia-smi on the node to create it, and generate any \
                 spec file again",
                gpu.uuid
            ),
        }
    }
    let common = adapt(spec.container_edits);
    let has_node = |name| common.device_nodes.iter().any(|node| node.path.ends_with(name));
    ensure!(
        has_node("nvidiactl") && !common.mounts.is_empty(),
        "the driver spec lacks /dev/nvidiactl or the driver's libraries"
    );
    ensure!(
        has_node("nvidia-uvm"),
        "the driver spec lacks /dev/nvidia-uvm, which CUDA needs; run `nvidia-modprobe -u -c=0` on the node at boot, \
         and generate any spec file again"
    );
    Ok(DriverEdits { common, by_gpu })
}

/// The toolkit asks for a DRM node's link, `TARGET::LINK`, under its own device root, which no container has.
fn move_link_to_dev(argument: &mut String) {
    if let Some((target, link)) = argument.split_once("::")
        && let Some(start) = link.find("/dev/dri/by-path/")
    {
        *argument = format!("{target}::{}", &link[start..]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BY_INDEX: &str = "
cdiVersion: 0.5.0
kind: nvidia.com/gpu
devices:
- name: all
  containerEdits: {deviceNodes: [{path: /dev/nvidia0}, {path: /dev/nvidia1}]}
- name: '0'
  containerEdits:
    deviceNodes: [{path: /dev/nvidia1, hostPath: /host/dev/nvidia1, major: 195}]
    hooks: [{hookName: createRuntime, path: /hook, args: [nvidia-cdi-hook, apply-cuda-memory-limits]}]
- name: '1'
  containerEdits:
    deviceNodes: [{path: /dev/nvidia0}]
    hooks: [{hookName: createContainer, path: /hook, args: [--link, '../card1::/host/dev/dri/by-path/pci-0-card']}]
containerEdits:
  deviceNodes: [{path: /dev/nvidiactl}, {path: /dev/nvidia-uvm}]
  mounts: [{hostPath: /host/usr/lib64/libcuda.so.580, containerPath: /usr/lib64/libcuda.so.580}]
";

    fn extract_for(text: &str, minor: u32) -> Result<DriverEdits> {
        let gpu = Gpu { uuid: "GPU-a".into(), minor: Some(minor), ..Gpu::default() };
        extract(serde_saphyr::from_str(text)?, &[gpu], |path| Path::new("/").join(path.strip_prefix("/host").unwrap()))
    }

    #[test]
    fn a_gpu_gets_the_node_of_its_minor_number_and_not_the_toolkits_memory_hook() {
        let edits = extract_for(BY_INDEX, 1).unwrap();
        assert_eq!(
            serde_json::json!(edits.by_gpu["GPU-a"]),
            serde_json::json!({"deviceNodes": [{"path": "/dev/nvidia1", "hostPath": "/dev/nvidia1", "major": 195}]})
        );
        assert_eq!(edits.common.mounts[0].host_path, Path::new("/usr/lib64/libcuda.so.580"));
    }

    #[test]
    fn debians_nvidia_smi_is_mounted_once() {
        let root = tempfile::tempdir().unwrap();
        let program = root.path().join("usr/lib/nvidia/current/nvidia-smi");
        for directory in [program.parent().unwrap(), &root.path().join("usr/bin")] {
            std::fs::create_dir_all(directory).unwrap();
        }
        std::fs::write(&program, "").unwrap();
        std::os::unix::fs::symlink("/usr/lib/nvidia/current/nvidia-smi", root.path().join("usr/bin/nvidia-smi"))
            .unwrap();

        let mut edits = Edits::default();
        (0..2).for_each(|_| add_missing_programs(&mut edits, root.path()));
        assert_eq!(edits.mounts, [Mount::bind(&program, "/usr/bin/nvidia-smi")]);
    }

    #[test]
    fn only_the_profile_hook_of_a_hosts_spec_is_run_by_our_toolkit() {
        let hooks = |profile: &str| -> Edits {
            let text =
                format!("hooks: [{{hookName: createContainer, path: /old, args: [old, update-ldcache]}}, {profile}]");
            serde_saphyr::from_str(&text).unwrap()
        };
        let mut edits =
            hooks("{hookName: createContainer, path: /old, args: [nvidia-ctk, hook, update-application-profile]}");
        use_own_profile_hook(&mut edits, Path::new("/own"));
        assert_eq!(
            edits,
            hooks("{hookName: createContainer, path: /own, args: [nvidia-cdi-hook, update-application-profile]}")
        );
    }

    #[test]
    fn links_to_drm_nodes_are_made_in_the_containers_dev() {
        let edits = extract_for(BY_INDEX, 0).unwrap();
        assert_eq!(edits.by_gpu["GPU-a"].hooks[0].args, ["--link", "../card1::/dev/dri/by-path/pci-0-card"]);
    }

    #[test]
    fn a_spec_made_before_the_device_nodes_is_refused() {
        assert!(extract_for(BY_INDEX, 2).unwrap_err().to_string().contains("no device node for GPU-a"));
        for node in ["nvidiactl", "nvidia-uvm"] {
            assert!(extract_for(&BY_INDEX.replace(node, "null"), 1).unwrap_err().to_string().contains(node));
        }
    }
}
