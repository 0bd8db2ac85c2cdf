//! The preloaded library, which refuses allocations inside the container.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use anyhow::{Result, ensure};
use vramshare_api::{Bounds, Mib};
use vramshare_core::allotment::Limits;
use vramshare_interposer::{LIBRARY, layout};

use super::interposer_files::InterposerFiles;
use super::operations::{BindMount, Ended, HostFile, Listed, Operations, Probe, Target, Use};
use crate::cgroup::Cgroup;
use crate::files;

static LIBRARY_FILE: LazyLock<String> = LazyLock::new(|| format!("lib/libvramshare-{}.so", files::digest(LIBRARY)));
static PRELOAD_LIST: LazyLock<String> = LazyLock::new(|| format!("{}\n", layout::LIBRARY_PATH));
const PRELOAD_FILE: &str = "ld.so.preload";

pub fn probe(Probe { usable, driver_version, .. }: Probe) -> Result<()> {
    let branch = driver_version.split('.').next().and_then(|branch| branch.parse().ok());
    let is_known = branch.is_some_and(vramshare_interposer::knows_branch);
    ensure!(is_known, "the interposer does not know driver {driver_version}");
    ensure!(usable.is_some(), "the interposer counts only a GPU's own memory, and this one reports none");
    // Containers are told apart by their cgroups, so this too needs cgroup v2.
    Cgroup::of_process(std::process::id()).map(drop)
}

pub fn host_files(plugin_directory: &Path) -> [HostFile; 2] {
    [
        HostFile { path: plugin_directory.join(&*LIBRARY_FILE), content: LIBRARY, mode: 0o755 },
        HostFile { path: plugin_directory.join(PRELOAD_FILE), content: PRELOAD_LIST.as_bytes(), mode: 0o644 },
    ]
}

pub fn mounts(plugin_directory: &Path, share_directory: &Path, gpu: &str) -> [BindMount; 4] {
    let mount = |host_path: PathBuf, container_path, is_writable| BindMount { host_path, container_path, is_writable };
    let in_container = |name| format!("{}/{gpu}/{name}", layout::ROOT);
    [
        mount(plugin_directory.join(&*LIBRARY_FILE), layout::LIBRARY_PATH.into(), false),
        mount(plugin_directory.join(PRELOAD_FILE), "/etc/ld.so.preload".into(), false),
        mount(share_directory.join(layout::LIMITS), in_container(layout::LIMITS), false),
        mount(share_directory.join(layout::LEDGERS), in_container(layout::LEDGERS), true),
    ]
}

pub fn is_mounted(mount_points: &[String]) -> bool {
    mount_points.iter().any(|path| path == layout::LIBRARY_PATH)
}

impl Operations for InterposerFiles {
    fn needs_nvml(&self) -> bool {
        false
    }

    fn misses_earlier_memory(&self) -> bool {
        false
    }

    fn create(&self) -> Result<()> {
        self.create_all()
    }

    fn set(&self, _: Target, limits: Limits, bounds: Bounds) -> Result<Option<Mib>> {
        self.set_ceiling(limits)?;
        self.set_bounds(bounds)?;
        Ok(limits.hard)
    }

    fn read_back(&self, _: Target, expected: Limits) -> Result<Limits> {
        Ok(Limits { hard: self.ceiling()?, ..expected })
    }

    fn measure(&self, target: Target, listed: Listed) -> Result<Use> {
        // The ledger is read only where it can add something.
        let charged = if listed.unlisted > Mib(0) { self.charged(target.cgroup) } else { Mib(0) };
        Ok(Use { used: charged.clamp(listed.used, listed.used + listed.unlisted), uncharged: Mib(0) })
    }

    /// The library leaves room for the driver's own memory under the limit, but not under a ceiling that drops later.
    fn tolerance(&self, processes: u64) -> Mib {
        Mib::ceil(layout::PROCESS_OVERHEAD * processes)
    }

    fn clean_up(&self, ended: Ended) -> Result<()> {
        // A successor can have the same file names.
        if ended.has_successor { Ok(()) } else { self.remove_all() }
    }
}
