//! What a claim is given, from its allocation and its parameters. `docs/claims.md` has the rules as a table.

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::resource::v1::{DeviceRequestAllocationResult, ResourceClaim};
use vramshare_api::claim::{self, Allocated};
use vramshare_api::{Bounds, DRIVER, Mib, device_uuid};

use crate::prepared::{Access, PreparedClaim, PreparedDevice, Resources, VERSION};

pub fn plan(claim: &ResourceClaim, node: &str, min_request: Mib) -> Result<PreparedClaim> {
    let mut devices = Vec::new();
    for allocated in claim::allocated(claim)? {
        let device = device(&allocated, node, min_request);
        devices.push(device.with_context(|| format!("request {:?}", allocated.result.request))?);
    }
    ensure!(!devices.is_empty(), "the claim holds no device of {DRIVER}");
    Ok(PreparedClaim {
        version: VERSION,
        uid: claim.metadata.uid.clone().unwrap_or_default(),
        namespace: claim.metadata.namespace.clone().unwrap_or_default(),
        name: claim.metadata.name.clone().unwrap_or_default(),
        devices,
    })
}

/// For a claim that was accepted before, which a minimum that has risen since must not refuse.
pub fn plan_again(claim: &ResourceClaim, node: &str, min_request: Mib) -> Result<PreparedClaim> {
    plan(claim, node, min_request).or_else(|_| plan(claim, node, Mib(1)))
}

/// Plans a prepared claim again. Gives `None` if its allocation is the same, and its record therefore stands.
pub fn replan(
    claim: &ResourceClaim,
    prepared: &PreparedClaim,
    node: &str,
    min_request: Mib,
) -> Result<Option<PreparedClaim>> {
    match plan_again(claim, node, min_request) {
        Ok(planned) if prepared.has_allocation_of(&planned) => Ok(None),
        Ok(planned) => Ok(Some(planned)),
        // After a rollback, the claim may have parameters that only the release that prepared it can read.
        Err(_) if has_same_devices(claim, prepared, node) => Ok(None),
        Err(error) => Err(error),
    }
}

pub fn is_allocated_here(claim: &ResourceClaim, node: &str) -> bool {
    results_here(claim, node).next().is_some()
}

fn has_same_devices(claim: &ResourceClaim, prepared: &PreparedClaim, node: &str) -> bool {
    let allocated = results_here(claim, node).map(|result| (device_uuid(&result.device), &result.share_id));
    allocated.eq(prepared.devices.iter().map(|device| (device.gpu.clone(), &device.share_id)))
}

fn results_here<'a>(claim: &'a ResourceClaim, node: &str) -> impl Iterator<Item = &'a DeviceRequestAllocationResult> {
    let devices = claim.status.as_ref().and_then(|status| status.allocation.as_ref()?.devices.as_ref());
    let results = devices.into_iter().flat_map(|devices| devices.results.iter().flatten());
    results.filter(move |result| result.driver == DRIVER && result.pool == node)
}

fn device(allocated: &Allocated, node: &str, min_request: Mib) -> Result<PreparedDevice> {
    let result = allocated.result;
    ensure!(result.pool == node, "it is allocated on {:?}, not on this node", result.pool);
    let access = match allocated.consumed {
        _ if result.admin_access == Some(true) => Access::Admin,
        Some(reserved) => Access::Shared { reserved },
        None if result.share_id.is_some() => bail!("the scheduler gave it a share and reserved no memory"),
        None => Access::Exclusive,
    };
    // On a MIG instance a capacity sets no limit. It only picks the instance by its size.
    let is_plain_instance = result.device.starts_with("mig-") && allocated.config == Default::default();
    let is_whole = access == Access::Admin || allocated.is_whole() || is_plain_instance;
    Ok(PreparedDevice {
        request_name: claim::parent(&result.request).into(),
        gpu: device_uuid(&result.device),
        share_id: result.share_id.clone(),
        access,
        resources: if is_whole { None } else { Some(resources(allocated, min_request)?) },
    })
}

fn resources(allocated: &Allocated, min_request: Mib) -> Result<Resources> {
    let Allocated { consumed, config, capacity, .. } = *allocated;
    // The minimum never exceeds what the scheduler reserved, or a later policy would turn the claim into a borrower.
    let minimum = consumed.map_or(min_request, |consumed| consumed.min(min_request));
    let limit = allocated.limit().map(|limit| limit.max(minimum));

    // On a GPU that is offered only whole the scheduler reserves nothing, and the claim's own amounts stand in.
    let Some(reserved) = consumed.or(config.request).or(capacity).or(limit) else {
        bail!("consumers needs a limit on a GPU that is offered only whole");
    };
    let reserved = reserved.max(minimum);
    if let Some(request) = config.request {
        ensure!(
            request <= reserved,
            "request {request} is above the {reserved} that the scheduler reserved; set capacity.requests.memory to it"
        );
    }

    let request = limit.map_or(reserved, |limit| limit.min(reserved));
    let resources = Resources { memory: Bounds { request, limit }, consumers: config.consumers };
    let each = resources.per_consumer().request;
    ensure!(
        each >= minimum,
        "{request} among {} consumers gives each {each}, below the minimum of {minimum}; raise the request or lower \
         consumers",
        config.consumers
    );
    Ok(resources)
}
