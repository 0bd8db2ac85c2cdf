//! Puts what was applied into each claim's `status.devices`, some time after prepare has answered.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use anyhow::Result;
use http::Request;
use http::header::{ACCEPT, CONTENT_TYPE};
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::client::Body;
use kube::core::Status;
use kube::{Client, Resource};
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};
use vramshare_api::{DRIVER, device_name};
use vramshare_core::claims::Claims;
use vramshare_core::prepared::PreparedClaim;

use super::cdi_specs;
use super::stored_claim::{self, Entry, RawExtension};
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
    Reported(Vec<Entry>),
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
            let last_write = match write_api(self.write(&claim, &devices)).await {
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
    fn devices(&self, claim: &PreparedClaim, snapshot: &Snapshot) -> Option<Vec<Entry>> {
        // The API allows one entry for a device and share, and admin access can repeat a device.
        let mut entries = BTreeMap::new();
        for device in &claim.devices {
            let data = cdi_specs::applied(device, snapshot.inventory.gpu(&device.gpu)?, &snapshot.policy);
            let entry = Entry {
                driver: DRIVER.into(),
                pool: self.node_name.clone(),
                device: device_name(&device.gpu),
                share_id: device.share_id.clone(),
                data: Some(RawExtension { json: json!(data).to_string().into() }),
            };
            entries.insert((&device.gpu, &device.share_id), entry);
        }
        Some(entries.into_values().collect())
    }

    /// The claim goes back with the version at which it was read, so the server refuses it if another writer came between.
    async fn write(&self, claim: &PreparedClaim, entries: &[Entry]) -> kube::Result<()> {
        let path = format!("{}/{}", ResourceClaim::url_path(&(), Some(&claim.namespace)), claim.name);
        let request = Request::get(&path).header(ACCEPT, stored_claim::CONTENT_TYPE).body(Body::empty());
        let response = self.client.send(request.map_err(kube::Error::HttpError)?).await?;
        let code = response.status();
        if !code.is_success() {
            return Err(kube::Error::Api(
                Status::failure(&format!("reading it: {code}"), "").with_code(code.as_u16()).boxed(),
            ));
        }
        let stored = response.into_body().collect_bytes().await?;

        let is_ours = |entry: &Entry| entry.driver == DRIVER && entry.pool == self.node_name;
        let changed = stored_claim::with_entries(&stored, &claim.uid, entries, is_ours)
            .map_err(|error| kube::Error::Api(Status::failure(&format!("reading it: {error:#}"), "").boxed()))?;
        let Some(changed) = changed else { return Ok(()) };
        let request = Request::put(format!("{path}/status?fieldManager={DRIVER}"));
        let request = request.header(CONTENT_TYPE, stored_claim::CONTENT_TYPE).header(ACCEPT, "application/json");
        self.client.request_text(request.body(changed).map_err(kube::Error::HttpError)?).await.map(drop)
    }
}
