//! Checks records against the API server: rebuilds those that cannot be read, and removes those of claims that are gone.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::resource::v1::ResourceClaim;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until};
use vramshare_api::Mib;
use vramshare_core::plan;
use vramshare_core::prepared::PreparedClaim;

use super::fetch::Fetcher;
use super::node_lock::{LockedNode, NodeLock};
use crate::client::{API_TIMEOUT, RETRY_PAUSE};
use crate::config::Paths;
use crate::inputs::containers;
use crate::inputs::snapshot::Snapshot;
use crate::tasks::blocking;

const CHECK_ALL_EVERY: Duration = Duration::from_secs(3600);
const LONGEST_BACKOFF: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct GcRequests {
    gpus: Mutex<BTreeSet<String>>,
    arrived: Notify,
}

impl GcRequests {
    /// Asks for a look at the unreadable records, and at the claims on these GPUs.
    pub fn request<'a>(&self, gpus: impl IntoIterator<Item = &'a str>) {
        self.gpus.lock().unwrap().extend(gpus.into_iter().map(String::from));
        self.arrived.notify_one();
    }

    async fn next(&self) -> BTreeSet<String> {
        self.arrived.notified().await;
        std::mem::take(&mut *self.gpus.lock().unwrap())
    }
}

pub struct Collector {
    pub paths: Arc<Paths>,
    pub node_name: String,
    pub node_lock: NodeLock,
    pub fetcher: Fetcher,
    pub requests: Arc<GcRequests>,
}

/// A claim as the store had it when the check began. It is changed only if it is still so.
pub struct Examined {
    pub uid: String,
    /// `None` if its record is unreadable.
    pub recorded: Option<Arc<PreparedClaim>>,
}

impl Collector {
    pub async fn run(self) -> Result<()> {
        let mut next_full_check = Instant::now();
        let mut backoff = RETRY_PAUSE;
        loop {
            let only_gpus = tokio::select! {
                biased;
                () = sleep_until(next_full_check) => None,
                gpus = self.requests.next() => Some(gpus),
            };
            let is_done = self.check(only_gpus.as_ref()).await.unwrap_or_else(|error| {
                tracing::warn!("cannot check the claims' records: {error:#}");
                false
            });
            if only_gpus.is_none() && is_done {
                next_full_check = Instant::now() + CHECK_ALL_EVERY;
                backoff = RETRY_PAUSE;
            } else if only_gpus.is_none() {
                next_full_check = Instant::now() + backoff;
                backoff = (backoff * 2).min(LONGEST_BACKOFF);
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    /// Says whether nothing is left to look at again.
    async fn check(&self, only_gpus: Option<&BTreeSet<String>>) -> Result<bool> {
        let mut gone = Vec::new();
        let mut is_done = true;

        let unreadable: BTreeSet<String> =
            self.node_lock.run(|locked, _| Ok(locked.store.unreadable().keys().cloned().collect())).await?;
        if !unreadable.is_empty() {
            let mut found = self.fetcher.find(&unreadable).await?;
            for uid in unreadable {
                match found.remove(&uid).filter(|claim| plan::is_allocated_here(claim, &self.node_name)) {
                    Some(claim) => is_done &= self.rebuild(uid, claim).await,
                    None => gone.push(Examined { uid, recorded: None }),
                }
            }
        }

        let mut recorded = self.node_lock.run(|locked, _| Ok(locked.store.claims().to_vec())).await?;
        if let Some(gpus) = only_gpus {
            recorded.retain(|claim| claim.held_gpus().into_iter().any(|gpu| gpus.contains(gpu)));
        }
        for prepared in recorded {
            let claim = self.fetcher.get(&prepared.namespace, &prepared.name, &prepared.uid, API_TIMEOUT).await?;
            if is_over(&prepared, claim.as_ref(), &self.node_name, only_gpus.is_some()) {
                gone.push(Examined { uid: prepared.uid.clone(), recorded: Some(prepared) });
            }
        }
        Ok(self.remove(gone).await? && is_done)
    }

    /// Says whether that worked.
    async fn rebuild(&self, uid: String, claim: ResourceClaim) -> bool {
        let (examined, node_name) = (Examined { uid: uid.clone(), recorded: None }, self.node_name.clone());
        let outcome =
            self.node_lock.run(move |locked, snapshot| examined.rebuild(&claim, &node_name, locked, snapshot));
        outcome.await.inspect_err(|error| tracing::warn!(uid, "cannot rebuild the claim's record: {error:#}")).is_ok()
    }

    /// Says whether all could be removed.
    async fn remove(&self, gone: Vec<Examined>) -> Result<bool> {
        if gone.is_empty() {
            return Ok(true);
        }
        let paths = self.paths.clone();
        let running = blocking(move || containers::all(&paths)).await?;
        let in_use: BTreeSet<String> =
            running.into_iter().flat_map(|container| container.shares).map(|(uid, _)| uid).collect();
        let mut is_done = true;
        for examined in gone {
            // A pod that was deleted by force keeps running, and keeps its memory, after its claim is gone.
            if in_use.contains(&examined.uid) {
                is_done = false;
                continue;
            }
            let name = examined.recorded.as_ref().map(|claim| claim.full_name());
            tracing::info!(uid = examined.uid, claim = name, "removing a claim that is gone");
            self.node_lock.run(move |locked, snapshot| examined.release(locked, snapshot)).await?;
        }
        Ok(is_done)
    }
}

/// Whether a record is of an allocation that has ended.
///
/// Only prepare accepts a new allocation, since only it checks for room. A kubelet that missed the unprepare may not call
/// it again, and then starts containers on the old one, so that record stays unless it is in another claim's way.
pub fn is_over(recorded: &PreparedClaim, claim: Option<&ResourceClaim>, node: &str, is_in_the_way: bool) -> bool {
    let Some(claim) = claim.filter(|claim| plan::is_allocated_here(claim, node)) else { return true };
    is_in_the_way && !matches!(plan::replan(claim, recorded, node, Mib(1)), Ok(None))
}

impl Examined {
    pub fn rebuild(
        &self,
        claim: &ResourceClaim,
        node: &str,
        locked: &mut LockedNode,
        snapshot: &Snapshot,
    ) -> Result<()> {
        if !self.is_unchanged(locked) {
            return Ok(());
        }
        locked.store.insert(Arc::new(plan::plan_again(claim, node, snapshot.policy.min_request)?))
    }

    pub fn release(&self, locked: &mut LockedNode, snapshot: &Snapshot) -> Result<()> {
        if self.is_unchanged(locked) { locked.release(&self.uid, snapshot) } else { Ok(()) }
    }

    fn is_unchanged(&self, locked: &LockedNode) -> bool {
        match &self.recorded {
            Some(recorded) => locked.store.get(&self.uid).as_ref() == Some(recorded),
            None => locked.store.unreadable().contains_key(&self.uid),
        }
    }
}
