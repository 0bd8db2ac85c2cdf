//! Puts what was applied into each claim's `status.devices`, some time after prepare has answered.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};
use vramshare_api::{DRIVER, device_name};
use vramshare_core::claims::Claims;
use vramshare_core::prepared::PreparedClaim;

use super::cdi_specs;
use crate::client::{WriteOutcome, retry_pause, write_api};
use crate::inputs::snapshot::{Inputs, Snapshot};

/// Keeps these writes away from the start of the pod, and spares them for claims that end at once.
const DELAY: Duration = Duration::from_secs(1);
/// The pause before a refused write is tried again doubles this often, to about four minutes.
const MAX_DOUBLINGS: u32 = 7;

pub struct StatusWriter {
    pub client: Client,
    pub node_name: String,
    pub inputs: Inputs,
    pub claims: watch::Receiver<Claims>,
}

/// What became of the last write for a claim.
enum LastWrite {
    Reported(Value),
    /// A refusal is not final: a right may be granted later, and a conflict may pass.
    Refused {
        times: u32,
        retry_at: Instant,
    },
}

impl StatusWriter {
    pub async fn run(mut self) -> Result<()> {
        let mut last_writes = HashMap::new();
        loop {
            let retry_at = self.write_all(&mut last_writes).await;
            tokio::select! {
                () = self.inputs.changed() => {}
                Ok(()) = self.claims.changed() => {}
                () = sleep_until(retry_at.unwrap_or_else(Instant::now)), if retry_at.is_some() => {}
            }
        }
    }

    /// `last_writes` are by UID. Gives when to try again, if any write is left.
    async fn write_all(&self, last_writes: &mut HashMap<String, LastWrite>) -> Option<Instant> {
        let claims = self.claims.borrow().to_vec();
        last_writes.retain(|uid, _| self.claims.borrow().get(uid).is_some());
        sleep(DELAY).await;
        let snapshot = self.inputs.snapshot();
        for claim in claims {
            tokio::task::consume_budget().await;
            if self.claims.borrow().get(&claim.uid).is_none() {
                continue;
            }
            let Some(devices) = self.devices(&claim, &snapshot) else { continue };
            let times_refused = match last_writes.get(&claim.uid) {
                Some(LastWrite::Reported(reported)) if *reported == devices => continue,
                Some(LastWrite::Refused { retry_at, .. }) if *retry_at > Instant::now() => continue,
                Some(LastWrite::Refused { times, .. }) => *times,
                _ => 0,
            };
            let last_write = match self.write(&claim, &devices).await {
                WriteOutcome::Unavailable => return Some(Instant::now() + retry_pause() * 5),
                WriteOutcome::Refused(refusal) if !refusal.is_not_found() => {
                    tracing::warn!(claim = claim.full_name(), "cannot write the claim's status: {}", refusal.message);
                    let pause = retry_pause() * (1 << times_refused.min(MAX_DOUBLINGS));
                    LastWrite::Refused { times: times_refused + 1, retry_at: Instant::now() + pause }
                }
                WriteOutcome::Accepted | WriteOutcome::Refused(_) => LastWrite::Reported(devices),
            };
            last_writes.insert(claim.uid.clone(), last_write);
        }
        let retries = last_writes.values().filter_map(|last_write| match last_write {
            LastWrite::Refused { retry_at, .. } => Some(*retry_at),
            LastWrite::Reported(_) => None,
        });
        retries.min()
    }

    /// `None` while one of its GPUs is unknown.
    fn devices(&self, claim: &PreparedClaim, snapshot: &Snapshot) -> Option<Value> {
        // The API allows one entry for a device and share, and admin access can repeat a device.
        let mut entries = BTreeMap::new();
        for device in &claim.devices {
            let data = cdi_specs::applied(device, snapshot.inventory.gpu(&device.gpu)?, &snapshot.policy);
            let name = device_name(&device.gpu);
            let mut entry = json!({"driver": DRIVER, "pool": self.node_name, "device": name, "data": data});
            if let Some(share) = &device.share_id {
                entry["shareID"] = json!(share);
            }
            entries.insert((&device.gpu, &device.share_id), entry);
        }
        Some(entries.into_values().collect())
    }

    async fn write(&self, claim: &PreparedClaim, devices: &Value) -> WriteOutcome {
        let patch = Patch::Apply(json!({
            "apiVersion": "resource.k8s.io/v1",
            "kind": "ResourceClaim",
            "metadata": {"uid": claim.uid},
            "status": {"devices": devices},
        }));
        let api = Api::<ResourceClaim>::namespaced(self.client.clone(), &claim.namespace);
        write_api(api.patch_status(&claim.name, &PatchParams::apply(DRIVER).force(), &patch)).await
    }
}
