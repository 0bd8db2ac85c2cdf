//! The kubelet's two calls, for one claim.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, ensure};
use k8s_openapi::api::resource::v1::{ResourceClaim, ResourceClaimConsumerReference};
use kube::ResourceExt;
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep, timeout_at};
use vramshare_api::kubelet::dra::Claim;
use vramshare_api::report::Reason;
use vramshare_api::{Mib, claim};
use vramshare_core::claims::Claims;
use vramshare_core::fit::Refusal;
use vramshare_core::plan;
use vramshare_core::prepared::PreparedClaim;
use vramshare_enforce::gpu_state::GpuStateDir;
use vramshare_enforce::locked_gpu::LockedGpu;

use super::admit::{Admission, Admitted};
use super::fetch::Fetcher;
use super::gc::GcRequests;
use super::node_lock::{LockedNode, NodeLock};
use crate::client::API_TIMEOUT;
use crate::config::{LOCK_TIMEOUT, Paths};
use crate::events::{Events, Notice};
use crate::inputs::sessions::{Session, Sessions};
use crate::inputs::snapshot::{Inputs, Snapshot};
use crate::tasks::blocking;

/// The kubelet gives a call 45 seconds, and tries again only after a minute.
pub const WAIT_IN_ALL: Duration = Duration::from_secs(42);
const WAIT_TO_FIT: Duration = Duration::from_secs(30);
/// A claim that has a record can do without the API server.
const API_TIMEOUT_WITH_RECORD: Duration = Duration::from_secs(2);
/// While it waits for borrowers, prepare asks this often whether the claim is still wanted.
const ASK_AGAIN_AFTER: Duration = Duration::from_millis(500);
const POLL: Duration = Duration::from_millis(200);

pub struct Preparer {
    pub paths: Arc<Paths>,
    pub node_name: String,
    pub node_lock: NodeLock,
    pub fetcher: Fetcher,
    pub inputs: Inputs,
    pub claims: watch::Receiver<Claims>,
    pub sessions: Arc<Sessions>,
    pub events: Events,
    pub gc_requests: Arc<GcRequests>,
}

/// A GPU on which borrowers may have to give memory back.
#[derive(Clone)]
struct Contested {
    directory: GpuStateDir,
    nvml: Arc<Session>,
}

impl Preparer {
    /// Fills in `pod_names` as soon as the API server has told them, so that a failure can name them too.
    pub async fn prepare(&self, wanted: &Claim, pod_names: &mut Vec<String>) -> Result<Arc<PreparedClaim>> {
        let start = Instant::now();
        let names = [&wanted.uid, &wanted.namespace, &wanted.name];
        ensure!(names.into_iter().all(|name| is_name(name)), "the claim's name or UID is invalid");
        let fetched = self.fetch(wanted).await.transpose().context("the claim has been deleted")?;
        pod_names.extend(fetched.iter().flat_map(pods).map(|pod| pod.name.clone()));

        let admission = Arc::new(Admission {
            paths: self.paths.clone(),
            gc_requests: self.gc_requests.clone(),
            node_name: self.node_name.clone(),
            uid: wanted.uid.clone(),
            fetched,
        });
        let admitted = self.admit(&admission, start + WAIT_TO_FIT).await?;
        if let (true, Ok(claim)) = (admitted.is_new, &admission.fetched) {
            self.advise_on_reservation(claim);
        }
        if !admitted.contested.is_empty() {
            self.wait_for_borrowers(wanted, admitted.contested, start + WAIT_IN_ALL).await?;
        }
        Ok(admitted.claim)
    }

    /// Needs neither the API server nor NVML, and succeeds for claims that it does not know.
    pub async fn unprepare(&self, uid: String) -> Result<()> {
        let (removed, is_removed) = oneshot::channel();
        let work = self.node_lock.run(move |locked, snapshot| {
            let claim = locked.remove(&uid)?;
            // The kubelet need not wait while the memory is offered to borrowers.
            let _ = removed.send(());
            if let Some(claim) = claim {
                locked.lend_again(&claim, snapshot);
            }
            Ok(())
        });
        tokio::select! {
            Ok(()) = is_removed => Ok(()),
            outcome = work => outcome,
        }
    }

    async fn fetch(&self, wanted: &Claim) -> Result<Option<ResourceClaim>> {
        let has_record = self.claims.borrow().get(&wanted.uid).is_some();
        let timeout = if has_record { API_TIMEOUT_WITH_RECORD } else { API_TIMEOUT };
        self.fetcher.get(&wanted.namespace, &wanted.name, &wanted.uid, timeout).await
    }

    /// Tries again, until the deadline, for as long as the refusal is one that may pass.
    async fn admit(&self, admission: &Arc<Admission>, deadline: Instant) -> Result<Admitted> {
        let mut claims = self.claims.clone();
        let mut inventory = self.inputs.inventory.clone();
        loop {
            claims.mark_unchanged();
            inventory.mark_unchanged();
            let admission = admission.clone();
            match self.node_lock.run(move |locked, snapshot| Ok(admission.attempt(locked, snapshot))).await? {
                Err(Refusal::NotYet(reason)) if Instant::now() < deadline => tracing::debug!("waiting: {reason}"),
                outcome => return Ok(outcome?),
            }
            tokio::select! {
                Ok(()) = claims.changed() => {}
                Ok(()) = inventory.changed() => {}
                () = sleep(POLL) => {}
            }
        }
    }

    /// Lowers the borrowers' ceilings, and returns once they have left room. The watchdog stops those that do not.
    async fn wait_for_borrowers(&self, wanted: &Claim, gpus: Vec<GpuStateDir>, deadline: Instant) -> Result<()> {
        let inventory = self.inputs.snapshot().inventory;
        let with_nvml = |directory: GpuStateDir| Contested {
            nvml: self.sessions.of(inventory.physical_uuid(&directory.gpu)),
            directory,
        };
        let gpus: Vec<Contested> = gpus.into_iter().map(with_nvml).collect();
        let mut obstacle = anyhow!("the NVIDIA driver does not answer");
        let wait = async {
            while let Err(error) = self.take_room(wanted.uid.clone(), gpus.clone()).await {
                obstacle = error;
                sleep(POLL).await;
            }
        };
        let outcome = tokio::select! {
            outcome = timeout_at(deadline, wait) => outcome,
            error = self.release_if_withdrawn(wanted) => return Err(error),
        };
        outcome.map_err(|_| obstacle.context("the claim's memory is reserved but has not been given back"))
    }

    /// Returns only if the claim is no longer wanted. The kubelet would say so only after this call has ended, and by then
    /// a borrower may have been stopped for it.
    async fn release_if_withdrawn(&self, wanted: &Claim) -> Error {
        loop {
            sleep(ASK_AGAIN_AFTER).await;
            if !self.is_withdrawn(wanted).await {
                continue;
            }
            let uid = wanted.uid.clone();
            // A claim that has been prepared before may have containers.
            let release = move |locked: &mut LockedNode, snapshot: &Snapshot| {
                ensure!(locked.waiting.contains(&uid));
                locked.release(&uid, snapshot)
            };
            if self.node_lock.run(release).await.is_ok() {
                return anyhow!("the claim was withdrawn while it waited for its memory");
            }
        }
    }

    async fn is_withdrawn(&self, wanted: &Claim) -> bool {
        let claim = match self.fetch(wanted).await {
            Ok(Some(claim)) => claim,
            outcome => return outcome.is_ok(),
        };
        if claim.metadata.deletion_timestamp.is_some() || !plan::is_allocated_here(&claim, &self.node_name) {
            return true;
        }
        // A pod that is being deleted keeps its claim until the kubelet has finished with it.
        for pod in pods(&claim) {
            if !self.fetcher.is_leaving(&wanted.namespace, &pod.name, &pod.uid).await {
                return false;
            }
        }
        pods(&claim).next().is_some()
    }

    /// Ends the claim's wait if every GPU has room for it.
    async fn take_room(&self, uid: String, gpus: Vec<Contested>) -> Result<()> {
        let rooms: Vec<(String, Mib)> = blocking(move || gpus.iter().map(Contested::make_room).collect()).await?;
        self.node_lock
            .run(move |locked, _| {
                for (gpu, room) in rooms {
                    ensure!(locked.promised(&gpu, &uid) <= room, "other containers on {gpu} still use it");
                }
                locked.waiting.remove(&uid);
                Ok(())
            })
            .await
    }

    /// Without the chart's mutating policy, or with a limit from the class, the scheduler reserves the whole GPU.
    fn advise_on_reservation(&self, claim: &ResourceClaim) {
        for allocated in claim::allocated(claim).unwrap_or_default() {
            let Some(needed) = allocated.config.request.or(allocated.config.limit) else { continue };
            let Some(reserved) = allocated.consumed else { continue };
            if allocated.capacity.is_some() || reserved <= needed {
                continue;
            }
            let message = format!(
                "claim {} reserves the whole GPU ({reserved}) but needs {needed}; to reserve less, set \
                 capacity.requests.memory: {needed} in request {}",
                claim.name_any(),
                allocated.result.request
            );
            let namespace = claim.namespace().unwrap_or_default();
            for pod in pods(claim) {
                self.events.on_pod(&namespace, &pod.name, &pod.uid, Notice::new(Reason::WholeGpuReserved, &message));
            }
            return;
        }
    }
}

impl Contested {
    /// Gives the GPU's UUID, and how much can be reserved on it.
    fn make_room(&self) -> Result<(String, Mib)> {
        let mut locked = LockedGpu::lock(&self.directory, &self.nvml, LOCK_TIMEOUT)?;
        // A limit that cannot be set is allowed for in the room, and the watchdog reports it.
        let _ = locked.rebalance();
        Ok((self.directory.gpu.clone(), locked.room()?))
    }
}

/// Names go into paths and URLs.
fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c))
}

fn pods(claim: &ResourceClaim) -> impl Iterator<Item = &ResourceClaimConsumerReference> {
    let consumers = claim.status.iter().flat_map(|status| status.reserved_for.iter().flatten());
    consumers.filter(|consumer| consumer.resource == "pods")
}
