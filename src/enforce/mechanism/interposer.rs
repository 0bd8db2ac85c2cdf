//! The preloaded library, which refuses allocations inside the container.

use std::path::Path;
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use vramshare_api::{Bounds, Mib};
use vramshare_core::allotment::Limits;
use vramshare_interposer::{LIBRARY, layout};

use super::interposer_files::InterposerFiles;
use super::ledger::{self, Ledger};
use super::operations::{Ended, HostFile, Listed, Mount, Operations, Probe, Source, Target, Use, allowance};
use super::preload;
use crate::cgroup::Cgroup;
use crate::container_root::ContainerRoot;
use crate::files;
use crate::startup::Startup;

static LIBRARY_FILE: LazyLock<String> = LazyLock::new(|| format!("lib/libvramshare-{}.so", files::digest(LIBRARY)));

pub fn probe(Probe { usable, driver_version, .. }: Probe) -> Result<()> {
    let branch = driver_version.split('.').next().and_then(|branch| branch.parse().ok());
    let is_known = branch.is_some_and(vramshare_interposer::knows_branch);
    ensure!(is_known, "the interposer does not know driver {driver_version}");
    ensure!(usable.is_some(), "the interposer counts only a GPU's own memory, and this one reports none");
    // Containers are told apart by their cgroups, so this too needs cgroup v2.
    Cgroup::of_process(std::process::id()).map(drop)
}

pub fn host_file(plugin_directory: &Path) -> HostFile {
    HostFile { path: plugin_directory.join(&*LIBRARY_FILE), content: LIBRARY, mode: 0o755 }
}

pub fn mounts(plugin_directory: &Path, gpu: &str) -> [Mount; 2] {
    [
        Mount {
            source: Source::Library(host_file(plugin_directory).path),
            container_path: layout::LIBRARY_PATH.into(),
        },
        Mount { source: Source::Scratch, container_path: ledger::directory(gpu) },
    ]
}

/// Gives a starting container the library and its files. Those on the host come last, so a refusal leaves nothing.
pub fn attach(files: &InterposerFiles, gpu: &str, startup: &Startup) -> Result<()> {
    let (root, directory) = (&startup.root, ledger::directory(gpu));
    preload::arrange(startup, &directory)?;
    let mounts = files.create_all()?;
    startup.inside(|inside| {
        for (mount, suffix) in mounts {
            let path = directory.join(format!("{}{suffix}", layout::LIMIT));
            root.create(&path, 0o444)?;
            inside.cover(&path, mount).with_context(|| format!("cannot mount {}", path.display()))?;
        }
        Ledger { root, gpu }.create()
    })
}

/// Zero where the container's files cannot be reached. Its limit file shows that the directory is the one that we mounted.
fn read_ledger(files: &InterposerFiles, target: Target, read: fn(&Ledger) -> Mib) -> Mib {
    let find_root = || {
        let root = ContainerRoot::of_process(target.cgroup.any_process()?).ok()?.without_waiting();
        let limit = root.find(&ledger::directory(target.gpu).join(layout::LIMIT)).ok()?;
        files.is_limit(&limit).then_some(root)
    };
    find_root().map_or(Mib(0), |root| read(&Ledger { root: &root, gpu: target.gpu }))
}

impl Operations for InterposerFiles {
    fn misses_earlier_memory(&self) -> bool {
        false
    }

    fn cannot_be_bypassed(&self) -> bool {
        false
    }

    fn set(&self, _: Target, limits: Limits, bounds: Bounds) -> Result<Option<Mib>> {
        self.set_ceiling(limits)?;
        self.set_bounds(bounds)?;
        Ok(limits.hard)
    }

    fn read_back(&self, _: Target, expected: Limits) -> Result<Limits> {
        Ok(Limits { hard: self.ceiling()?, ..expected })
    }

    fn pending(&self, target: Target) -> Mib {
        read_ledger(self, target, |ledger| ledger.pending())
    }

    fn measure(&self, target: Target, listed: Listed) -> Result<Use> {
        // The ledger is read only where it can add something.
        let charged =
            if listed.unlisted > Mib(0) { read_ledger(self, target, |ledger| ledger.charged()) } else { Mib(0) };
        Ok(Use { used: charged.clamp(listed.used, listed.used + listed.unlisted), uncharged: Mib(0) })
    }

    /// The library leaves room for the driver's own memory under the limit, but not under a ceiling that drops later.
    fn tolerance(&self, processes: u64) -> Mib {
        allowance(Mib::ceil(layout::PROCESS_OVERHEAD), processes)
    }

    fn clean_up(&self, ended: Ended) -> Result<()> {
        // Under the hook of release 0.1.0, a successor can have the same file names.
        if ended.has_successor { Ok(()) } else { self.remove_all() }
    }
}
