//! Why the scheduler has not placed a pod.

use vramshare_api::quantity::Quantity;

use super::controller;
use super::facts::PodFacts;
use super::fit::TOPIC;
use super::supply::{EXTENDED_RESOURCE, Supply};
use crate::cluster::Cluster;
use crate::finding::{Finding, Level};

/// The scheduler's words for a node on which it found no devices.
const NO_DEVICES: &str = "cannot allocate all claims";

pub async fn explain(cluster: &Cluster, pod: &PodFacts) -> Vec<Finding> {
    let of_controller = controller::explain(cluster, pod).await;
    if !of_controller.is_empty() {
        return of_controller;
    }
    let mut findings = pod.claim_findings.clone();
    // Among those findings, only a template that has given no claim yet is a warning.
    let awaits_claim = findings.iter().any(|finding| finding.level == Level::Warn);
    if awaits_claim && let Some(message) = pod.event_message("FailedResourceClaimCreation") {
        findings.push(Level::Fail.of("claim", message));
    }
    findings.extend(judge_unallocated(cluster, pod).await);
    for claim in &pod.claims {
        let Some(result) = claim.results().next() else { continue };
        let message = format!("Claim {} has its GPU, so the pod can run only on {}.", claim.metadata.name, result.pool);
        findings.push(Level::Ok.of(TOPIC, message));
    }
    findings.push(scheduler_finding(pod, &findings));
    findings
}

/// Judges what the pod asks for and has not been given.
async fn judge_unallocated(cluster: &Cluster, pod: &PodFacts) -> Vec<Finding> {
    let claims: Vec<_> = pod.claims.iter().filter(|claim| !claim.is_allocated()).collect();
    let extended_count = extended_resource_count(pod);
    if claims.is_empty() && extended_count == 0 {
        return Vec::new();
    }
    let supply = Supply::load(cluster, pod).await;
    let mut findings = Vec::new();
    for claim in claims {
        findings.extend(supply.judge_claim(claim));
    }
    if extended_count > 0 {
        findings.push(supply.judge_extended_resource(extended_count));
    }
    findings
}

/// Quotes the scheduler, as the reason for the wait if `findings` hold no other.
fn scheduler_finding(pod: &PodFacts, findings: &[Finding]) -> Finding {
    let Some(message) = pod.condition("PodScheduled").and_then(|condition| condition.message.as_deref()) else {
        return Level::Note.of("scheduler", "It has not reported on this pod.");
    };
    let said = without_preemption(message);
    let is_clear = findings.iter().all(|finding| matches!(finding.level, Level::Ok | Level::Note));
    if !is_clear {
        return Level::Note.of("scheduler", format!("It says: \"{said}\""));
    }
    let has_room = findings.iter().any(|finding| finding.level == Level::Ok);
    if has_room && said.contains(NO_DEVICES) {
        let fix = "All requests must fit on one node that the pod may use. Check the pod's affinity and tolerations, \
                   the claim's selectors and constraints, and any DeviceTaintRule, and run `kubectl vram doctor`.";
        return Level::Fail.of("scheduler", format!("It still found no devices: \"{said}\"")).fix(fix);
    }
    Level::Fail.of("scheduler", format!("A vramshare GPU is not the reason. It says: \"{said}\""))
}

/// Drops the scheduler's last sentence, on why evicting pods would not help, which is longer than its reason.
fn without_preemption(message: &str) -> &str {
    let Some((before, _)) = message.split_once("preemption: 0/") else { return message };
    match before.rfind(". ") {
        Some(full_stop) => &message[..=full_stop],
        None => message,
    }
}

/// How many GPUs the containers ask for in the old way, while no claim stands for them.
fn extended_resource_count(pod: &PodFacts) -> usize {
    if pod.status.extended_resource_claim_status.is_some() {
        return 0;
    }
    let mut total: u64 = 0;
    for resources in pod.spec.containers.iter().flat_map(|container| &container.resources) {
        let Some(limit) = resources.limits.as_ref().and_then(|limits| limits.get(EXTENDED_RESOURCE)) else { continue };
        let count = limit.0.parse().ok().and_then(Quantity::count);
        total = total.saturating_add(count.unwrap_or(0));
    }
    total as usize
}
