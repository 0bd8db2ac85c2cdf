//! Whether a new claim fits beside those that are prepared, whatever the scheduler thought.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use vramshare_api::Mib;
use vramshare_api::policy::GpuSharingPolicySpec as Policy;

use crate::claims::Reservations;
use crate::gpu::Gpu;
use crate::mechanism::Enforcement;
use crate::offer::Offer;
use crate::prepared::{Access, PreparedClaim, PreparedDevice};

/// Why a claim cannot be prepared.
#[derive(Debug)]
pub enum Refusal {
    /// It may pass within seconds, so prepare waits instead of leaving it to the kubelet's retry.
    NotYet(String),
    Final(anyhow::Error),
}

impl From<anyhow::Error> for Refusal {
    fn from(error: anyhow::Error) -> Self {
        Self::Final(error)
    }
}

impl From<Refusal> for anyhow::Error {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::NotYet(reason) => anyhow!(reason),
            Refusal::Final(error) => error,
        }
    }
}

/// `find` gives a GPU by its UUID, with what the prepared claims have reserved on it.
pub fn check<'a>(
    claim: &PreparedClaim,
    policy: &Policy,
    find: impl Fn(&str) -> Result<(&'a Gpu, Reservations), Refusal>,
) -> Result<(), Refusal> {
    let mut with_this_claim = BTreeMap::new();
    for device in &claim.devices {
        let uuid = &device.gpu;
        let (gpu, by_others) = find(uuid)?;
        if let Some(fault) = gpu.fault.filter(|fault| fault.prevents_prepare()) {
            return Err(Refusal::NotYet(format!("{uuid} is unavailable: {fault}")));
        }
        let offer = Offer::new(gpu, policy, by_others);
        if offer.is_excluded {
            return Err(anyhow!("the GpuSharingPolicy excludes {uuid}; recreate the pod to get another GPU").into());
        }
        if device.access == Access::Admin {
            continue;
        }

        let subject = || format!("request {:?} on {uuid}", device.request_name);
        check_alone(device, &offer).with_context(subject)?;
        let reservations = with_this_claim.entry(uuid).or_insert(by_others);
        let is_taken = || gpu.why_exclusive().filter(|_| by_others.shared > 0);
        if let Some(obstacle) = obstacle(device, &offer, *reservations).or_else(is_taken) {
            let reason = format!("{}: it does not fit: {obstacle}; it will start when they end", subject());
            return Err(Refusal::NotYet(reason));
        }
        reservations.add(device);
    }
    Ok(())
}

/// Whether the GPU could serve the device if no other claim held it.
fn check_alone(device: &PreparedDevice, offer: &Offer) -> Result<()> {
    if let (Some(_), Enforcement::Impossible(reason)) = (device.resources, &offer.enforcement) {
        bail!("no limit can be enforced ({reason}); drop the request and limit to take the GPU whole");
    }
    let needed = needed(device);
    match offer.size {
        Some(size) => ensure!(needed <= size, "{needed} is more than the GPU's {size}"),
        None if device.access == Access::Exclusive => {}
        None => bail!("the GPU's size is unknown; set memoryOverride in the GpuSharingPolicy"),
    }
    Ok(())
}

/// What other claims put in its way.
fn obstacle(device: &PreparedDevice, offer: &Offer, others: Reservations) -> Option<String> {
    let shares = others.shared;
    // A claim that is alone fits, even if the policy has held memory back since the scheduler decided.
    if shares == 0 && others.exclusive == 0 {
        return None;
    }
    if others.exclusive > 0 || others.unlimited > 0 {
        return Some("another claim holds the whole GPU".into());
    }
    if device.resources.is_none() || device.access == Access::Exclusive {
        return Some(format!("it needs the whole GPU, and {shares} other share(s) hold it"));
    }
    if shares >= offer.max_shares {
        return Some(format!("all {shares} shares are taken"));
    }
    let needed = needed(device);
    let free = offer.capacity.unwrap_or_default() - others.reserved;
    (needed > free).then(|| format!("it needs {needed}, and other claims leave {free}"))
}

fn needed(device: &PreparedDevice) -> Mib {
    match (device.access, device.resources) {
        (Access::Shared { reserved }, _) => reserved,
        // On a GPU of its own, a limit alone is only a bound and may exceed the GPU.
        (Access::Exclusive, Some(resources)) if resources.memory.may_borrow() => resources.memory.request,
        (Access::Exclusive | Access::Admin, _) => Mib(0),
    }
}
