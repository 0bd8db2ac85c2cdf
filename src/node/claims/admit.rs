//! The part of prepare that runs under the node's lock: plan, check, record, and write the claim's files.

use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use k8s_openapi::api::resource::v1::ResourceClaim;
use vramshare_core::fit::{self, Refusal};
use vramshare_core::prepared::PreparedClaim;
use vramshare_core::{distinct, plan};
use vramshare_enforce::gpu_state::GpuStateDir;

use super::gc::GcRequests;
use super::node_lock::LockedNode;
use crate::cdi::Spec;
use crate::config::Paths;
use crate::inputs::snapshot::Snapshot;
use crate::outputs::slice;

/// One claim's attempt to be prepared.
pub struct Admission {
    pub paths: Arc<Paths>,
    pub gc_requests: Arc<GcRequests>,
    pub node_name: String,
    pub uid: String,
    /// The API server's answer. A claim that has a record can do without.
    pub fetched: Result<ResourceClaim>,
}

pub struct Admitted {
    pub claim: Arc<PreparedClaim>,
    pub is_new: bool,
    /// The GPUs on which borrowers may have to give memory back first.
    pub contested: Vec<GpuStateDir>,
}

enum Planned {
    AsRecorded(Arc<PreparedClaim>),
    Anew(PreparedClaim),
}

impl Admission {
    pub fn attempt(&self, locked: &mut LockedNode, snapshot: &Snapshot) -> Result<Admitted, Refusal> {
        let (claim, is_new) = match self.plan(locked, snapshot)? {
            Planned::AsRecorded(claim) => (claim, false),
            Planned::Anew(claim) => {
                // The record of an earlier allocation must not stand in the way of this one.
                if locked.store.get(&self.uid).is_some() {
                    locked.release(&self.uid, snapshot)?;
                }
                self.check_fit(&claim, locked, snapshot)?;
                if let Ok(fetched) = &self.fetched {
                    distinct::check(fetched, |gpu, name| slice::attribute(snapshot, gpu, name))?;
                }
                (Arc::new(claim), true)
            }
        };
        let spec = locked.files.spec(&claim, snapshot)?;
        self.check_device_nodes(&spec, snapshot)?;

        // A claim whose record was unreadable may have running containers, so it is neither undone nor made to wait.
        let is_first_prepare = is_new && !locked.store.unreadable().contains_key(&self.uid);
        if is_new {
            locked.store.insert(claim.clone())?;
        }
        if let Err(error) = locked.write_files(snapshot, |files, sources| files.write(&claim, &spec, sources)) {
            if is_first_prepare {
                locked.release(&self.uid, snapshot)?;
            }
            return Err(error.into());
        }

        let gpus = claim.held_gpus().into_iter().map(|gpu| GpuStateDir::new(&self.paths.run_dir, gpu));
        let contested: Vec<GpuStateDir> = gpus.filter(GpuStateDir::may_have_borrowers).collect();
        if contested.is_empty() {
            locked.waiting.remove(&self.uid);
        } else if is_first_prepare {
            locked.waiting.insert(self.uid.clone());
        }
        Ok(Admitted { claim, is_new, contested })
    }

    fn plan(&self, locked: &LockedNode, snapshot: &Snapshot) -> Result<Planned> {
        let min_request = snapshot.policy.min_request;
        if let Some(recorded) = locked.store.get(&self.uid) {
            let Ok(claim) = &self.fetched else { return Ok(Planned::AsRecorded(recorded)) };
            let changed = plan::replan(claim, &recorded, &self.node_name, min_request)?;
            return Ok(changed.map_or(Planned::AsRecorded(recorded), Planned::Anew));
        }
        let claim = self.fetched.as_ref().map_err(|error| anyhow!("cannot read the claim: {error:#}"))?;
        let plan = if locked.store.unreadable().contains_key(&self.uid) { plan::plan_again } else { plan::plan };
        plan(claim, &self.node_name, min_request).map(Planned::Anew)
    }

    fn check_fit(&self, claim: &PreparedClaim, locked: &LockedNode, snapshot: &Snapshot) -> Result<(), Refusal> {
        let outcome = self.check_unreadable_neighbours(claim, locked).and_then(|()| {
            fit::check(claim, &snapshot.policy, |uuid| {
                let (gpu, _) = snapshot.inventory.require(uuid)?;
                Ok((gpu, locked.store.claims().reservations(uuid)))
            })
        });
        // What stands in the way may be the record of a claim that is long gone.
        if matches!(outcome, Err(Refusal::NotYet(_))) {
            self.gc_requests.request(claim.held_gpus());
        }
        outcome
    }

    /// A claim without a record may hold any GPU that its CDI file names, and without that file any at all.
    fn check_unreadable_neighbours(&self, claim: &PreparedClaim, locked: &LockedNode) -> Result<(), Refusal> {
        for other in locked.store.unreadable().keys().filter(|other| **other != claim.uid) {
            let spec = std::fs::read_to_string(self.paths.claim_cdi_file(other)).unwrap_or_default();
            if !spec.contains("GPU-") || claim.held_gpus().iter().any(|gpu| spec.contains(gpu)) {
                let reason = format!("the record of claim {other} is being rebuilt, and it may hold this memory");
                return Err(Refusal::NotYet(reason));
            }
        }
        Ok(())
    }

    fn check_device_nodes(&self, spec: &Spec, snapshot: &Snapshot) -> Result<()> {
        let own = spec.devices.iter().flat_map(|device| &device.container_edits.device_nodes);
        for node in own.chain(&snapshot.inventory.edits.common.device_nodes) {
            let path = node.on_host();
            let exists = self.paths.mounted(path).exists();
            ensure!(exists, "device node {} is missing; run nvidia-smi on the node to create it", path.display());
        }
        Ok(())
    }
}
