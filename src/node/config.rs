//! The command line, and the paths that follow from it.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use clap::builder::BoolishValueParser;
use rustix::fs::{StatVfsMountFlags, statvfs};
use vramshare_api::DRIVER;
use vramshare_enforce::driver_root::resolve;

/// How long the daemon waits for any lock that another process holds.
pub const LOCK_TIMEOUT: Duration = Duration::from_secs(10);

/// The kubelet, CDI, run and hook directories must have the same paths here as on the host.
#[derive(Args, Clone)]
pub struct Paths {
    /// Where the NVIDIA driver is installed on the host
    #[arg(long, global = true, env = "VRAMSHARE_DRIVER_ROOT", default_value = "/")]
    pub driver_root: PathBuf,
    /// Where the host's root directory is mounted
    #[arg(long, global = true, env = "VRAMSHARE_HOST_ROOT", default_value = "/")]
    pub host_root: PathBuf,
    /// The kubelet's root directory
    #[arg(long, global = true, env = "VRAMSHARE_KUBELET_DIR", default_value = "/var/lib/kubelet")]
    pub kubelet_dir: PathBuf,
    /// Where the container runtime reads CDI specs
    #[arg(long, global = true, env = "VRAMSHARE_CDI_DIR", default_value = "/var/run/cdi")]
    pub cdi_dir: PathBuf,
    /// Where to keep state that ends with a reboot
    #[arg(long, global = true, env = "VRAMSHARE_RUN_DIR", default_value = "/run/vramshare")]
    pub run_dir: PathBuf,
    /// Where to install the hooks [default: in the kubelet's directory or the run directory, whichever is not noexec]
    #[arg(long, global = true, env = "VRAMSHARE_HOOK_DIR")]
    pub hook_dir: Option<PathBuf>,
}

#[derive(Args, Clone)]
pub struct RunOptions {
    /// This node's name
    #[arg(long, env = "NODE_NAME")]
    pub node_name: String,
    /// A CDI spec on the host to take driver mounts from, instead of running nvidia-ctk
    #[arg(long, env = "VRAMSHARE_DRIVER_SPEC")]
    pub driver_spec: Option<PathBuf>,
    /// Switch enforcement off, whatever the policy says
    #[arg(long, env = "CUDA_DISABLE_CONTROL_DP", value_parser = BoolishValueParser::new())]
    pub enforcement_off: bool,
    #[command(flatten)]
    pub service: ServiceOptions,
}

/// What the daemon and the controller both take.
#[derive(Args, Clone)]
pub struct ServiceOptions {
    /// The port for probes, and for usage and metrics over loopback
    #[arg(long, env = "VRAMSHARE_HTTP_PORT", default_value_t = 9410)]
    pub http_port: u16,
    /// The port for metrics, with TLS and a token
    #[arg(long, env = "VRAMSHARE_METRICS_PORT", default_value_t = 9411)]
    pub metrics_port: u16,
    /// error, warn, info or debug
    #[arg(long, env = "VRAMSHARE_LOG_LEVEL", default_value = "info")]
    pub log_level: tracing::Level,
}

impl Paths {
    /// Where a host path is visible here, with its links followed as they are on the host.
    pub fn mounted(&self, host_path: &Path) -> PathBuf {
        resolve(&self.host_root, host_path)
    }

    pub fn mounted_driver_root(&self) -> PathBuf {
        self.mounted(&self.driver_root)
    }

    /// Whether the host forbids programs at a path, which need not exist yet.
    pub fn is_noexec(&self, host_path: &Path) -> bool {
        let mount = self.mounted(host_path).ancestors().find_map(|path| statvfs(path).ok());
        mount.is_some_and(|mount| mount.f_flag.contains(StatVfsMountFlags::NOEXEC))
    }

    /// The reverse of [`Self::mounted`]. Other paths stay as they are.
    pub fn on_host(&self, path: &Path) -> PathBuf {
        path.strip_prefix(&self.host_root).map_or_else(|_| path.into(), |rest| Path::new("/").join(rest))
    }

    pub fn plugin_dir(&self) -> PathBuf {
        self.kubelet_dir.join("plugins").join(DRIVER)
    }

    /// Where hooks may be installed. These are ours alone, since what we do not know in them is removed.
    pub fn bin_dirs(&self) -> Vec<PathBuf> {
        match &self.hook_dir {
            Some(directory) => vec![directory.join(DRIVER).join("bin")],
            None => vec![self.plugin_dir().join("bin"), self.run_dir.join("bin")],
        }
    }

    pub fn lib_dir(&self) -> PathBuf {
        self.plugin_dir().join("lib")
    }

    pub fn records_dir(&self) -> PathBuf {
        self.plugin_dir().join("claims")
    }

    pub fn record_file(&self, uid: &str) -> PathBuf {
        self.records_dir().join(format!("{uid}.json"))
    }

    pub fn set_aside_file(&self, uid: &str) -> PathBuf {
        self.plugin_dir().join("damaged").join(format!("{uid}.json"))
    }

    pub fn claim_cdi_file(&self, uid: &str) -> PathBuf {
        self.cdi_dir.join(format!("{DRIVER}-claim_{uid}.json"))
    }

    /// The claim whose CDI file has this name.
    pub fn claim_of_cdi_file(name: &str) -> Option<&str> {
        name.strip_prefix(DRIVER)?.strip_prefix("-claim_")?.strip_suffix(".json")
    }

    pub fn driver_cdi_file(&self) -> PathBuf {
        self.cdi_dir.join(format!("{DRIVER}-driver.json"))
    }

    /// The empty directory behind every [`vramshare_enforce::share::marker`].
    pub fn marker_dir(&self) -> PathBuf {
        self.run_dir.join("mark")
    }
}

/// Beside this program, or else on the PATH.
pub fn find_program(name: &str) -> Option<PathBuf> {
    let beside = std::env::current_exe().ok().map(|own| own.with_file_name(name));
    let path = std::env::var_os("PATH").unwrap_or_default();
    let on_path = std::env::split_paths(&path).map(|directory| directory.join(name));
    beside.into_iter().chain(on_path).find(|candidate| candidate.is_file())
}

#[cfg(test)]
impl Paths {
    /// With every directory below `root`.
    pub fn below(root: &Path) -> Self {
        Self {
            driver_root: "/".into(),
            host_root: "/".into(),
            kubelet_dir: root.join("kubelet"),
            cdi_dir: root.join("cdi"),
            run_dir: root.join("run"),
            hook_dir: None,
        }
    }
}
