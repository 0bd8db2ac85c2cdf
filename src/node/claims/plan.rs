//! What a claim is given, and whether that fits, as pure functions.

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::ResourceExt;
use vramshare_api::claim::{self, Allocated};
use vramshare_api::policy::GpuSharingPolicySpec as Policy;
use vramshare_api::{DRIVER, Mib, Mode, device_uuid};
use vramshare_enforce::share;

use super::record::{Access, Budget, Grant, Record, VERSION};
use super::{Hold, Holds};
use crate::gpus::{Fault, Inventory};
use crate::offer::Offer;

/// Marks a refusal that may pass within seconds, so that prepare waits instead of leaving it to the kubelet's retry.
#[derive(Debug)]
pub struct NotYet(pub String);

impl std::fmt::Display for NotYet {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.0.fmt(formatter)
    }
}

impl std::error::Error for NotYet {}

pub fn is_allocated_here(claim: &ResourceClaim, node: &str) -> bool {
    let results =
        claim.status.as_ref().and_then(|status| status.allocation.as_ref()?.devices.as_ref()?.results.as_ref());
    results.into_iter().flatten().any(|result| result.driver == DRIVER && result.pool == node)
}

/// The claim table.
pub fn plan(claim: &ResourceClaim, node: &str, min_request: Mib) -> Result<Record> {
    let grant = |allocated: &Allocated| {
        grant(allocated, node, min_request).with_context(|| format!("request {:?}", allocated.result.request))
    };
    let grants = claim::allocated(claim)?.iter().map(grant).collect::<Result<Vec<_>>>()?;
    ensure!(!grants.is_empty(), "the claim holds no device of {DRIVER}");
    let (uid, namespace) = (claim.uid().unwrap_or_default(), claim.namespace().unwrap_or_default());
    Ok(Record { version: VERSION, uid, namespace, name: claim.name_any(), grants })
}

/// For a claim that was accepted before: a minimum that has risen since must not refuse it now.
pub fn plan_again(claim: &ResourceClaim, node: &str, min_request: Mib) -> Result<Record> {
    plan(claim, node, min_request).or_else(|_| plan(claim, node, Mib(1)))
}

fn grant(allocated: &Allocated, node: &str, min_request: Mib) -> Result<Grant> {
    let result = allocated.result;
    ensure!(result.pool == node, "it is allocated on {:?}, not on this node", result.pool);
    let access = match allocated.consumed {
        _ if result.admin_access == Some(true) => Access::Admin,
        Some(reserved) => Access::Shared { reserved },
        None if result.share_id.is_some() => bail!("the scheduler gave it a share and reserved no memory"),
        None => Access::Exclusive,
    };
    // A capacity only picks a MIG instance by its size.
    let is_instance = result.device.starts_with("mig-") && allocated.config == Default::default();
    let has_budget = access != Access::Admin && !allocated.is_whole() && !is_instance;
    Ok(Grant {
        request_name: claim::parent(&result.request).into(),
        gpu: device_uuid(&result.device),
        share_id: result.share_id.clone(),
        access,
        budget: has_budget.then(|| budget(allocated, min_request)).transpose()?,
    })
}

fn budget(allocated: &Allocated, min_request: Mib) -> Result<Budget> {
    let Allocated { consumed, config, capacity, .. } = *allocated;
    // A policy that came after the allocation does not turn the claim into a borrower.
    let floor = consumed.map_or(min_request, |consumed| consumed.min(min_request));
    let limit = allocated.limit().map(|limit| limit.max(floor));
    let reserved = consumed.or(config.request).or(capacity).or(limit);
    let reserved = reserved.context("consumers needs a limit on a GPU that is offered only whole")?.max(floor);
    if let Some(request) = config.request.filter(|request| *request > reserved) {
        bail!(
            "request {request} is above the {reserved} that the scheduler reserved; set capacity.requests.memory to it"
        );
    }
    let request = reserved.min(limit.unwrap_or(reserved));
    let part = share::part(request, config.consumers);
    ensure!(
        part >= floor,
        "{request} among {} consumers gives each {part}, below the minimum of {floor}; raise the request or lower consumers",
        config.consumers
    );
    Ok(Budget { request, limit, consumers: config.consumers })
}

/// Checks a new record against the node's own account, whatever the scheduler thought.
pub fn check_fit(record: &Record, inventory: &Inventory, policy: &Policy, holds: &Holds) -> Result<()> {
    let mut with_record = Holds::new();
    for grant in &record.grants {
        let uuid = &grant.gpu;
        let Some(gpu) = inventory.gpu(uuid) else { return Err(absent(inventory, uuid)) };
        if let Some(fault @ (Fault::Lost | Fault::DriverStuck)) = gpu.fault {
            bail!(NotYet(format!("{uuid} is unavailable: {fault}")));
        }
        let before = holds.get(uuid).copied().unwrap_or_default();
        let offer = Offer::new(gpu, policy, before, true);
        ensure!(!offer.is_excluded, "the GpuSharingPolicy excludes {uuid}; recreate the pod to get another GPU");
        let hold = with_record.entry(uuid.clone()).or_insert(before);
        check_grant(grant, &offer, *hold).with_context(|| format!("request {:?} on {uuid}", grant.request_name))?;
        hold.add(grant);
    }
    Ok(())
}

pub fn absent(inventory: &Inventory, gpu: &str) -> anyhow::Error {
    match &inventory.problem {
        Some(problem) => NotYet(format!("the node's GPUs are unavailable: {problem}")).into(),
        None if !inventory.is_known => NotYet("the node's GPUs have not been discovered yet".into()).into(),
        None => anyhow::anyhow!("this node has no GPU {gpu:?}; recreate the pod to get another"),
    }
}

fn check_grant(grant: &Grant, offer: &Offer, hold: Hold) -> Result<()> {
    if grant.budget.is_some() && offer.mode == Mode::None {
        let reason = offer.mode_reason.as_deref().unwrap_or_default();
        bail!("no limit can be enforced ({reason}); drop the request and limit to take the GPU whole");
    }
    let wanted = match grant.access {
        Access::Admin => return Ok(()),
        Access::Shared { reserved } => reserved,
        Access::Exclusive => grant.budget.filter(|it| it.limit != Some(it.request)).map_or(Mib(0), |it| it.request),
    };
    let size = offer.size.or((grant.access == Access::Exclusive).then_some(Mib::MAX));
    let size = size.context("the GPU's size is unknown; set memoryOverride in the GpuSharingPolicy")?;
    ensure!(wanted <= size, "{wanted} is more than the GPU's {size}");

    let needs_all = grant.budget.is_none() || grant.access == Access::Exclusive;
    let free = offer.capacity.unwrap_or(size) - hold.reserved;
    let obstacle = match hold {
        // Even if the policy has held memory back since the scheduler decided.
        Hold { shared: 0, exclusive: 0, .. } => return Ok(()),
        Hold { exclusive: 1.., .. } | Hold { unlimited: 1.., .. } => "another claim holds the whole GPU".into(),
        Hold { shared, .. } if needs_all => format!("it needs the whole GPU, and {shared} other share(s) hold it"),
        Hold { shared, .. } if shared >= offer.max_shares => format!("all {shared} shares are taken"),
        _ if wanted > free => format!("it needs {wanted}, and other claims leave {free}"),
        _ => return Ok(()),
    };
    bail!(NotYet(format!("it does not fit: {obstacle}; it will start when they end")))
}

#[cfg(test)]
#[path = "plan_tests.rs"]
mod tests;
