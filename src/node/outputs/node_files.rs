//! Writes the files that follow from the prepared claims: CDI specs, and each GPU's config.

use std::collections::HashMap;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use vramshare_api::Mib;
use vramshare_api::policy::EnforcementSetting;
use vramshare_core::claims::Claims;
use vramshare_core::fit::Refusal;
use vramshare_core::gpu_config::GpuConfig;
use vramshare_core::mechanism::Enforcement;
use vramshare_core::offer::Offer;
use vramshare_core::prepared::PreparedClaim;
use vramshare_enforce::files::{self, Durability, Stamp};
use vramshare_enforce::gpu_state::GpuStateDir;
use vramshare_enforce::share::claim_directory;

use super::cdi_specs::{self, ClaimSpecs};
use super::install::{Installer, open_to_containers};
use crate::cdi::Spec;
use crate::config::Paths;
use crate::inputs::inventory::DriverEdits;
use crate::inputs::snapshot::Snapshot;

/// The caller holds the node's lock.
pub struct NodeFiles {
    paths: Arc<Paths>,
    pub installer: Installer,
    /// The CDI files that are known to be right, so that checking them costs one `stat` each.
    claim_specs: HashMap<String, Written<PreparedClaim>>,
    driver_spec: Option<Written<DriverEdits>>,
    /// What the claims' specs were last checked against.
    checked: Snapshot,
}

/// A file, and what it was made from.
struct Written<T> {
    source: Arc<T>,
    stamp: Stamp,
}

impl<T> Written<T> {
    fn is_current(&self, source: &Arc<T>, path: &Path) -> bool {
        Arc::ptr_eq(&self.source, source) && Stamp::of(path) == Some(self.stamp)
    }
}

/// What the files are made from.
#[derive(Clone, Copy)]
pub struct Sources<'a> {
    pub snapshot: &'a Snapshot,
    pub claims: &'a Claims,
    /// Whether further claims exist whose records cannot be read.
    pub is_incomplete: bool,
}

impl NodeFiles {
    pub fn new(paths: Arc<Paths>, installer: Installer) -> Self {
        Self { paths, installer, claim_specs: HashMap::new(), driver_spec: None, checked: Snapshot::default() }
    }

    pub fn spec(&self, claim: &PreparedClaim, snapshot: &Snapshot) -> Result<Spec, Refusal> {
        self.specs(snapshot).of(claim)
    }

    /// Writes all that a claim's containers need. The configs come first, since the spec's hook reads them.
    pub fn write(&mut self, claim: &Arc<PreparedClaim>, spec: &Spec, sources: Sources) -> Result<()> {
        self.write_gpu_configs(claim, sources)?;
        self.write_driver_spec(&sources.snapshot.inventory.edits)?;
        self.write_claim_spec(claim, spec)
    }

    /// Those of the GPUs that a claim holds, or held.
    pub fn write_gpu_configs(&self, claim: &PreparedClaim, sources: Sources) -> Result<()> {
        for gpu in claim.held_gpus() {
            let directory = GpuStateDir::new(&self.paths.run_dir, gpu);
            if let Some(config) = gpu_config(&directory, sources) {
                directory.write_config(&config)?;
            }
        }
        Ok(())
    }

    pub fn forget(&mut self, uid: &str) {
        self.claim_specs.remove(uid);
    }

    /// Rewrites every file that is not as it should be. One failure does not keep the rest from being repaired.
    pub fn repair(&mut self, sources: Sources) -> Result<()> {
        let Sources { snapshot, claims, .. } = sources;
        let mut outcomes = vec![self.installer.install_if_incomplete()];
        for gpu in claims.held_gpus() {
            let directory = GpuStateDir::new(&self.paths.run_dir, gpu);
            let Some(config) = gpu_config(&directory, sources) else { continue };
            if directory.config().ok().as_ref() != Some(&config) {
                outcomes.push(directory.write_config(&config));
            }
        }
        if !snapshot.inventory.edits.by_gpu.is_empty() {
            outcomes.push(self.write_driver_spec(&snapshot.inventory.edits));
        }
        if self.checked != *snapshot {
            self.claim_specs.clear();
            self.checked = snapshot.clone();
        }
        self.claim_specs.retain(|uid, _| claims.get(uid).is_some());
        for claim in claims.to_vec() {
            outcomes.push(self.repair_claim_spec(&claim, snapshot));
        }
        outcomes.into_iter().collect()
    }

    fn repair_claim_spec(&mut self, claim: &Arc<PreparedClaim>, snapshot: &Snapshot) -> Result<()> {
        let path = self.paths.claim_cdi_file(&claim.uid);
        if self.claim_specs.get(&claim.uid).is_some_and(|written| written.is_current(claim, &path)) {
            return Ok(());
        }
        let specs = self.specs(snapshot);
        let spec = match specs.of(claim) {
            Ok(spec) => Some(spec),
            Err(_) => Spec::read(&path).ok().and_then(|existing| specs.apply_kill_switch(claim, existing)),
        };
        spec.map_or(Ok(()), |spec| self.write_claim_spec(claim, &spec))
    }

    fn specs<'a>(&'a self, snapshot: &'a Snapshot) -> ClaimSpecs<'a> {
        ClaimSpecs { paths: &self.paths, hook: &self.installer.hook, snapshot }
    }

    fn write_driver_spec(&mut self, edits: &Arc<DriverEdits>) -> Result<()> {
        let marker = self.paths.marker_dir();
        if !marker.is_dir() {
            fs::create_dir_all(&marker).with_context(|| format!("cannot make {}", marker.display()))?;
        }
        let path = self.paths.driver_cdi_file();
        if !self.driver_spec.as_ref().is_some_and(|written| written.is_current(edits, &path)) {
            let stamp = write_if_different(&path, &cdi_specs::driver_spec(&edits.common))?;
            self.driver_spec = Some(Written { source: edits.clone(), stamp });
        }
        Ok(())
    }

    fn write_claim_spec(&mut self, claim: &Arc<PreparedClaim>, spec: &Spec) -> Result<()> {
        let plugin_dir = self.paths.plugin_dir();
        let mounts = spec.devices.iter().flat_map(|device| &device.container_edits.mounts);
        for mount in mounts.filter(|mount| mount.host_path.starts_with(&plugin_dir)) {
            open_to_containers(&self.paths, &mount.host_path)?;
            self.make_claim_directory(&claim.uid)?;
        }
        let stamp = write_if_different(&self.paths.claim_cdi_file(&claim.uid), spec)?;
        self.claim_specs.insert(claim.uid.clone(), Written { source: claim.clone(), stamp });
        Ok(())
    }

    /// The hook mounts files from there, which inherit its SELinux label.
    fn make_claim_directory(&self, uid: &str) -> Result<()> {
        let path = claim_directory(&self.paths.plugin_dir(), uid);
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&path);
        made.with_context(|| format!("cannot make {}", path.display()))?;
        open_to_containers(&self.paths, &path)
    }
}

/// `None` for a GPU that is unknown and has never had a config.
fn gpu_config(directory: &GpuStateDir, Sources { snapshot, claims, is_incomplete }: Sources) -> Option<GpuConfig> {
    let policy = &snapshot.policy;
    let reservations = claims.reservations(&directory.gpu);
    let shares = claims.shares(&directory.gpu);
    let mut reserved = reservations.reserved;
    // Nothing is lent that a claim with an unreadable record may have reserved.
    if is_incomplete && let Ok(previous) = directory.config() {
        reserved = reserved.max(previous.reserved);
    }
    let Some(gpu) = snapshot.inventory.gpu(&directory.gpu) else {
        let enforced = policy.enforcement != EnforcementSetting::Off;
        return Some(GpuConfig { enforced, reserved, shares, ..directory.config().ok()? });
    };

    let offer = Offer::new(gpu, policy, reservations);
    let mut size = offer.size.unwrap_or(Mib::MAX).max(reserved);
    let capacity = offer.capacity.unwrap_or(size);
    // A lowered `memoryOverride` shrinks the capacity, but takes nothing from running containers.
    if gpu.usable.is_none()
        && directory.containers().is_ok_and(|containers| !containers.running.is_empty())
        && let Ok(previous) = directory.config()
    {
        size = size.max(previous.size);
    }
    Some(GpuConfig {
        enforced: offer.enforcement != Enforcement::Off,
        borrowing: policy.borrowing,
        max_limit_ratio: policy.max_limit_ratio,
        size,
        capacity,
        reserved,
        shares,
    })
}

/// A file that is already right is left alone, since every write makes the runtime read all specs again.
fn write_if_different(path: &Path, spec: &Spec) -> Result<Stamp> {
    let json = spec.to_json()?;
    if let Some(stamp) = Stamp::of(path)
        && fs::read(path).is_ok_and(|found| found == json)
    {
        return Ok(stamp);
    }
    files::replace(path, &json, 0o644, Durability::UntilReboot)
}
