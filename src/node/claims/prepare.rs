//! The kubelet's two calls, for one claim.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use k8s_openapi::api::resource::v1::{ResourceClaim, ResourceClaimConsumerReference};
use kube::Api;
use tokio::sync::{Semaphore, oneshot};
use tokio::time::{Instant, sleep, timeout_at};
use vramshare_api::kubelet::dra::Claim;
use vramshare_api::report::Reason;
use vramshare_api::{Mib, claim};
use vramshare_enforce::account::Account;
use vramshare_enforce::nvml::Nvml;

use super::book::Book;
use super::outputs::{self, World};
use super::plan::{self, NotYet};
use super::record::Record;
use super::spec;
use crate::client::{API_TIMEOUT, ask_api};
use crate::daemon::{LOCK_PATIENCE, Node, blocking};

/// The kubelet gives a call 45 seconds, and tries again only after a minute.
const WAIT_TO_FIT: Duration = Duration::from_secs(30);
const WAIT_IN_ALL: Duration = Duration::from_secs(42);
/// A claim that has a record can do without the API server.
const API_TIMEOUT_WITH_RECORD: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(200);

/// Each request in flight needs a connection, and a TLS handshake takes longer than waiting for one.
static FETCHES: Semaphore = Semaphore::const_new(8);

struct Admitted {
    record: Arc<Record>,
    is_new: bool,
    /// The GPUs on which borrowers may have to give memory back first.
    contested: Vec<Account>,
}

/// Fills in `pod_names` as soon as the API server has told them, so that a failure can name them too.
pub async fn prepare(node: &Arc<Node>, wanted: &Claim, pod_names: &mut Vec<String>) -> Result<Arc<Record>> {
    let start = Instant::now();
    ensure!(
        [&wanted.uid, &wanted.namespace, &wanted.name].into_iter().all(|it| is_name(it)),
        "the claim's name or UID is invalid"
    );
    let fetched = Arc::new(match fetch(node, wanted).await {
        Ok(claim) => Ok(claim.context("the claim has been deleted")?),
        Err(error) => Err(error),
    });
    pod_names.extend(fetched.iter().flat_map(pods).map(|pod| pod.name.clone()));

    let (mut holds, mut inventory) = (node.holds.clone(), node.inventory.clone());
    let admitted = loop {
        holds.mark_unchanged();
        inventory.mark_unchanged();
        let (uid, fetched) = (wanted.uid.clone(), fetched.clone());
        match node.with_book(move |book, world| admit(book, world, &uid, &fetched)).await {
            Err(error) if error.is::<NotYet>() && start.elapsed() < WAIT_TO_FIT => {
                tracing::debug!("waiting: {error:#}")
            }
            outcome => break outcome?,
        }
        tokio::select! { _ = holds.changed() => {}, _ = inventory.changed() => {}, () = sleep(POLL) => {} }
    };
    if let (true, Ok(claim)) = (admitted.is_new, &*fetched) {
        advise_on_reservation(node, claim);
    }
    if !admitted.contested.is_empty() {
        wait_for_borrowers(node, &wanted.uid, admitted.contested, start + WAIT_IN_ALL).await?;
    }
    Ok(admitted.record)
}

/// Needs neither the API server nor NVML, and succeeds for claims that it does not know.
pub async fn unprepare(node: &Arc<Node>, uid: String) -> Result<()> {
    let (removed, is_removed) = oneshot::channel();
    let work = node.with_book(move |book, world| {
        let record = book.remove(&uid)?;
        // The kubelet need not wait while the memory is offered to borrowers.
        let _ = removed.send(());
        lend_again(book, world, record);
        Ok(())
    });
    tokio::select! { Ok(()) = is_removed => Ok(()), outcome = work => outcome }
}

pub fn release(book: &mut Book, world: &World, uid: &str) -> Result<()> {
    book.remove(uid).map(|record| lend_again(book, world, record))
}

fn lend_again(book: &Book, world: &World, ended: Option<Arc<Record>>) {
    if let Some(record) = ended
        && let Err(error) = outputs::write_terms(book, world, &record)
    {
        tracing::warn!(claim = record.full_name(), "the claim's memory cannot be lent yet: {error:#}");
    }
}

/// Names go into paths and URLs.
fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c))
}

/// `None` if the claim is gone, even where another has taken its name.
async fn fetch(node: &Node, wanted: &Claim) -> Result<Option<ResourceClaim>> {
    let patience = if node.config.record_file(&wanted.uid).exists() { API_TIMEOUT_WITH_RECORD } else { API_TIMEOUT };
    fetch_by_uid(node, &wanted.namespace, &wanted.name, &wanted.uid, patience).await
}

pub async fn fetch_by_uid(
    node: &Node,
    namespace: &str,
    name: &str,
    uid: &str,
    patience: Duration,
) -> Result<Option<ResourceClaim>> {
    let api = Api::<ResourceClaim>::namespaced(node.client.clone(), namespace);
    let get = async {
        let _turn = FETCHES.acquire().await;
        api.get_opt(name).await
    };
    Ok(ask_api(patience, get).await?.filter(|claim| claim.metadata.uid.as_deref() == Some(uid)))
}

fn admit(book: &mut Book, world: &World, uid: &str, fetched: &Result<ResourceClaim>) -> Result<Admitted> {
    let known = book.record(uid).cloned();
    let plan = if known.is_some() || book.unreadable.contains_key(uid) { plan::plan_again } else { plan::plan };
    let planned = fetched.as_ref().map(|claim| plan(claim, &world.node.options.node_name, world.policy.min_request));
    let (record, is_new) = match (known, planned) {
        (Some(known), Err(_)) => (known, false),
        (Some(known), Ok(Ok(planned))) if known.has_allocation_of(&planned) => (known, false),
        (None, Err(error)) => bail!("cannot read the claim: {error:#}"),
        (known, Ok(planned)) => {
            let planned = planned?;
            if known.is_some() {
                release(book, world, uid)?;
            }
            check_fit(book, world, &planned)?;
            (Arc::new(planned), true)
        }
    };
    let spec = spec::claim_spec(&record, world)?;
    let edits = spec.devices.iter().map(|device| &device.container_edits).chain([&world.inventory.edits.common]);
    for node in edits.flat_map(|edits| &edits.device_nodes).map(|node| node.on_host()) {
        let exists = world.node.config.mounted(node).exists();
        ensure!(exists, "device node {} is missing; run nvidia-smi on the node to create it", node.display());
    }

    let was_unknown = is_new && !book.unreadable.contains_key(uid);
    if is_new {
        book.insert(record.clone())?;
    }
    if let Err(error) = outputs::write(book, world, &record, &spec) {
        if was_unknown {
            release(book, world, uid)?;
        }
        return Err(error);
    }
    let accounts = record.held_gpus().into_iter().map(|gpu| Account::new(&world.node.config.run_dir, gpu));
    let contested: Vec<Account> = accounts.filter(Account::may_have_borrowers).collect();
    if contested.is_empty() {
        book.waiting.remove(uid);
    } else if was_unknown {
        book.waiting.insert(uid.into());
    }
    Ok(Admitted { record, is_new, contested })
}

fn check_fit(book: &Book, world: &World, record: &Record) -> Result<()> {
    // A claim without a record may hold any GPU that its CDI file names, and without that file any at all.
    let may_share_a_gpu = |uid: &str| {
        let spec = std::fs::read_to_string(world.node.config.claim_cdi_file(uid)).unwrap_or_default();
        !spec.contains("GPU-") || record.held_gpus().iter().any(|gpu| spec.contains(gpu))
    };
    let outcome = match book.unreadable.keys().find(|uid| **uid != record.uid && may_share_a_gpu(uid)) {
        Some(other) => {
            Err(NotYet(format!("the record of claim {other} is being rebuilt, and it may hold this memory")).into())
        }
        None => plan::check_fit(record, &world.inventory, &world.policy, &book.holds()),
    };
    // What stands in the way may be the record of a claim that is long gone.
    outcome.inspect_err(|error| {
        if error.is::<NotYet>() {
            world.node.sweeps.request(record.held_gpus());
        }
    })
}

/// Lowers the borrowers' ceilings, and returns once they have left room. The watchdog stops those that do not.
async fn wait_for_borrowers(node: &Arc<Node>, uid: &str, accounts: Vec<Account>, deadline: Instant) -> Result<()> {
    let gpus: Arc<Vec<_>> = Arc::new(accounts.into_iter().map(|account| (node.nvml(&account.gpu), account)).collect());
    let mut obstacle = anyhow!("the NVIDIA driver does not answer");
    let wait = async {
        loop {
            let (gpus, uid) = (gpus.clone(), uid.to_owned());
            let check = async {
                let rooms = blocking(move || {
                    gpus.iter().map(|(nvml, account)| room(account, nvml)).collect::<Result<Vec<_>>>()
                })
                .await?;
                let mut book = node.book.lock().await;
                if let Some((gpu, _)) = rooms.iter().find(|(gpu, room)| book.promised(gpu, &uid) > *room) {
                    bail!("other containers on {gpu} still use it");
                }
                book.waiting.remove(&uid);
                Ok(())
            };
            match check.await {
                Ok(()) => return,
                Err(error) => obstacle = error,
            }
            sleep(POLL).await;
        }
    };
    let outcome = timeout_at(deadline, wait).await;
    tokio::task::spawn_blocking(move || drop(gpus));
    outcome.map_err(|_| obstacle.context("the claim's memory is reserved but has not been given back"))
}

fn room(account: &Account, nvml: &Nvml) -> Result<(String, Mib)> {
    let mut locked = account.lock(nvml, LOCK_PATIENCE)?;
    locked.settle()?;
    Ok((account.gpu.clone(), locked.room()?))
}

/// Without the chart's mutating policy, or with a limit from the class, the scheduler reserves the whole GPU.
fn advise_on_reservation(node: &Node, claim: &ResourceClaim) {
    let needless = claim::allocated(claim).into_iter().flatten().find_map(|it| {
        let (needed, reserved) = (it.config.request.or(it.config.limit)?, it.consumed?);
        (it.capacity.is_none() && needed < reserved).then(|| (it.result.request.clone(), needed, reserved))
    });
    let Some((request, needed, reserved)) = needless else { return };
    let (namespace, name) =
        (claim.metadata.namespace.as_deref().unwrap_or_default(), claim.metadata.name.as_deref().unwrap_or_default());
    let message = format!(
        "claim {name} reserves the whole GPU ({reserved}) but needs {needed}; to reserve less, set \
         capacity.requests.memory: {needed} in request {request}"
    );
    for pod in pods(claim) {
        node.events.on_pod(namespace, &pod.name, &pod.uid, Reason::WholeGpuReserved, message.clone());
    }
}

fn pods(claim: &ResourceClaim) -> impl Iterator<Item = &ResourceClaimConsumerReference> {
    claim.status.iter().flat_map(|status| status.reserved_for.iter().flatten()).filter(|it| it.resource == "pods")
}
