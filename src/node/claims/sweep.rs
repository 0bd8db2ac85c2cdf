//! Checks records against the API server: rebuilds those that cannot be read, and removes those of claims that are gone.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until};

use super::record::Record;
use super::{plan, prepare};
use crate::client::{API_TIMEOUT, RETRY_PAUSE, ask_api};
use crate::daemon::{Node, blocking};
use crate::watchdog::marked;

const SWEEP_EVERY: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub struct Requests {
    gpus: Mutex<BTreeSet<String>>,
    arrived: Notify,
}

impl Requests {
    /// Asks for a look at the unreadable records, and at the claims on these GPUs.
    pub fn request<'a>(&self, gpus: impl IntoIterator<Item = &'a str>) {
        self.gpus.lock().unwrap().extend(gpus.into_iter().map(String::from));
        self.arrived.notify_one();
    }
}

pub async fn run(node: Arc<Node>) {
    let (mut next_full, mut backoff) = (Instant::now(), RETRY_PAUSE);
    loop {
        let gpus = tokio::select! {
            biased;
            () = sleep_until(next_full) => None,
            () = node.sweeps.arrived.notified() => Some(std::mem::take(&mut *node.sweeps.gpus.lock().unwrap())),
        };
        let outcome = sweep(&node, gpus.as_ref()).await;
        if let Err(error) = &outcome {
            tracing::warn!("cannot check the claims' records: {error:#}");
        }
        if gpus.is_none() {
            let is_done = matches!(outcome, Ok(true)) && node.book.lock().await.unreadable.is_empty();
            next_full = Instant::now() + if is_done { SWEEP_EVERY } else { backoff };
            backoff = if is_done { RETRY_PAUSE } else { (backoff * 2).min(SWEEP_EVERY / 12) };
        }
        sleep(RETRY_PAUSE).await;
    }
}

/// Says whether nothing is left to look at again.
async fn sweep(node: &Arc<Node>, gpus: Option<&BTreeSet<String>>) -> Result<bool> {
    let (unreadable, records) =
        node.with_book(|book, _| Ok((book.unreadable.clone(), book.records().cloned().collect::<Vec<_>>()))).await?;
    if gpus.is_none() && unreadable.is_empty() && records.is_empty() && node.inventory.borrow().is_known {
        node.with_book(|book, world| {
            book.records().next().map_or_else(|| world.node.installed.remove_other_libraries(), |_| Ok(()))
        })
        .await?;
    }
    let mut gone = Vec::new();
    let mut found =
        if unreadable.is_empty() { HashMap::new() } else { find(node, |uid| unreadable.contains_key(uid)).await? };
    for uid in unreadable.into_keys() {
        gone.extend(check(node, found.remove(&uid), uid, None).await);
    }
    for record in
        records.into_iter().filter(|it| gpus.is_none_or(|gpus| it.held_gpus().iter().any(|gpu| gpus.contains(*gpu))))
    {
        let claim = prepare::fetch_by_uid(node, &record.namespace, &record.name, &record.uid, API_TIMEOUT).await?;
        gone.extend(check(node, claim, record.uid.clone(), Some(record)).await);
    }
    if gone.is_empty() {
        return Ok(true);
    }

    // A pod that was deleted by force keeps running, and keeps its memory, after its claim is gone.
    let config = node.config.clone();
    let running = blocking(move || marked::all(&config)).await?;
    let count = gone.len();
    gone.retain(|(uid, _)| !running.iter().any(|container| container.shares.iter().any(|(claim, _)| claim == uid)));
    let is_done = gone.len() == count;
    for (uid, examined) in gone {
        tracing::info!(
            uid,
            claim = examined.as_ref().map(|record| record.full_name()),
            "removing a claim that is gone"
        );
        node.with_book(move |book, world| {
            if book.record(&uid) == examined.as_ref() { prepare::release(book, world, &uid) } else { Ok(()) }
        })
        .await?;
    }
    Ok(is_done)
}

/// Brings a record in line with its claim, or hands it back if the claim no longer holds anything here.
async fn check(
    node: &Arc<Node>,
    claim: Option<ResourceClaim>,
    uid: String,
    examined: Option<Arc<Record>>,
) -> Option<(String, Option<Arc<Record>>)> {
    let Some(claim) = claim.filter(|claim| plan::is_allocated_here(claim, &node.options.node_name)) else {
        return Some((uid, examined));
    };
    let min_request = node.settings.borrow().policy.min_request;
    let rebuilt = match (plan::plan_again(&claim, &node.options.node_name, min_request), examined) {
        (Ok(planned), examined) if examined.as_ref().is_none_or(|record| !record.has_allocation_of(&planned)) => {
            let uid = uid.clone();
            let rebuild = move |book: &mut super::book::Book, _: &_| {
                let is_as_examined = book.record(&uid) == examined.as_ref()
                    && (examined.is_some() || book.unreadable.contains_key(&uid));
                if is_as_examined { book.insert(Arc::new(planned)) } else { Ok(()) }
            };
            node.with_book(rebuild).await
        }
        (Err(error), None) => Err(error),
        _ => Ok(()),
    };
    if let Err(error) = rebuilt {
        tracing::warn!(uid, "cannot rebuild the claim's record: {error:#}");
    }
    None
}

/// An unreadable record leaves only the UID, by which claims cannot be selected. So this alone lists them all.
async fn find(node: &Node, is_wanted: impl Fn(&str) -> bool) -> Result<HashMap<String, ResourceClaim>> {
    let (api, mut page, mut found) =
        (Api::<ResourceClaim>::all(node.client.clone()), ListParams::default().limit(500), HashMap::new());
    loop {
        let list = ask_api(API_TIMEOUT, api.list(&page)).await?;
        found.extend(
            list.items.into_iter().filter_map(|claim| Some((claim.uid().filter(|uid| is_wanted(uid))?, claim))),
        );
        page.continue_token = list.metadata.continue_.filter(|token| !token.is_empty());
        if page.continue_token.is_none() {
            return Ok(found);
        }
    }
}
