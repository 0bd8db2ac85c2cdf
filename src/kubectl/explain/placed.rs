//! What has become of a pod that has a node.

use k8s_openapi::api::core::v1::Event;
use kube::ResourceExt;
use vramshare_api::report::{EventDetails, Reason};
use vramshare_api::{Mode, device_uuid};

use super::containers;
use super::facts::PodFacts;
use crate::claims::AllocatedDevice;
use crate::finding::{Finding, Level};

pub fn state(pod: &PodFacts) -> &'static str {
    let containers = containers::all(&pod.status);
    match pod.status.phase.as_deref() {
        Some("Succeeded") => "has completed",
        _ if containers.iter().any(|container| containers::start_error(container).is_some()) => "failed to start",
        Some("Failed") if pod.event(Reason::GpuMemoryExceeded).is_some() => "was stopped",
        Some("Failed") => "has failed",
        Some("Running") if containers.iter().any(|container| containers::is_down(container)) => "has a container down",
        Some("Running") => "is running",
        _ => "has not started",
    }
}

pub fn explain(pod: &PodFacts) -> Vec<Finding> {
    let mut findings = claim_findings(pod);
    findings.extend(prepare_failure(pod));
    let stop = pod.event(Reason::GpuMemoryExceeded);
    if let Some(event) = stop {
        findings.push(watchdog_stop(event));
    }
    for reason in [Reason::WholeGpuReserved, Reason::RestartNeeded] {
        if let Some(message) = pod.event_message(reason) {
            findings.push(Level::Warn.of("gpu", message));
        }
    }
    let containers = containers::all(&pod.status);
    for container in &containers {
        findings.extend(containers::trouble(container, stop.is_some()));
    }
    findings.extend(containers.into_iter().find_map(containers::unhealthy_device));
    if let Err(refusal) = &pod.events {
        let why = refusal.of("list Events");
        findings.push(Level::Unknown.of("events", format!("Prepare errors and watchdog stops are hidden: {why}.")));
    }
    findings
}

fn has_ended(pod: &PodFacts) -> bool {
    matches!(pod.status.phase.as_deref(), Some("Succeeded" | "Failed"))
}

fn claim_findings(pod: &PodFacts) -> Vec<Finding> {
    let mut findings = Vec::new();
    for claim in &pod.claims {
        for device in claim.allocated_devices() {
            findings.push(describe_device(&claim.metadata.name, &device));
        }
    }
    // A missing claim is no fault once the pod has ended, since those from templates are then deleted.
    if !has_ended(pod) {
        findings.extend(pod.claim_findings.clone());
    }
    if findings.is_empty() {
        let message =
            if has_ended(pod) { "It has ended, and holds no GPU." } else { "It has no claim on a vramshare GPU." };
        findings.push(Level::Note.of("gpu", message));
    }
    findings
}

fn describe_device(claim: &str, device: &AllocatedDevice) -> Finding {
    if let Some(problem) = &device.problem {
        return Level::Fail.of("claim", format!("Claim {claim} is invalid: {problem}."));
    }
    let gpu = device_uuid(&device.name);
    if device.is_whole {
        return Level::Ok.of("gpu", format!("Claim {claim} has all of {gpu}, with no limit."));
    }
    let request = device.request.map_or("access to".into(), |request| format!("{request} of"));
    let limit = device.limit.map_or("no limit".into(), |limit| format!("a limit of {limit}"));
    let amounts = format!("Claim {claim} has {request} {gpu}, with {limit}");
    match device.mode {
        Some(Mode::Off) => Level::Warn.of("gpu", format!("{amounts}, but enforcement is off.")),
        Some(mode) if mode.enforces() => Level::Ok.of("gpu", format!("{amounts}, in {mode} mode.")),
        _ => Level::Ok.of("gpu", format!("{amounts}.")),
    }
}

/// A failure counts only until the pod has a sandbox, since the kubelet makes that after prepare has worked.
fn prepare_failure(pod: &PodFacts) -> Option<Finding> {
    let has_sandbox = pod.condition("PodReadyToStartContainers").is_some_and(|condition| condition.status == "True");
    if has_sandbox || has_ended(pod) {
        return None;
    }
    let message = pod.event_message("FailedPrepareDynamicResources")?;
    let fix = "The kubelet tries again about once a minute. If the message is about the node and not the claim, run \
               `kubectl vram doctor`.";
    Some(Level::Fail.of("prepare", message).fix(fix))
}

/// An Event without details is shown whole. It comes from an older daemon.
fn watchdog_stop(event: &Event) -> Finding {
    let details = EventDetails::from_annotations(event.annotations());
    let Some(cause) = details.cause else {
        return Level::Fail.of("watchdog", event.message.as_deref().unwrap_or_default());
    };
    let finding = Level::Fail.of("watchdog", format!("{cause}."));
    match details.fix {
        Some(fix) => finding.fix(format!("{fix}.")),
        None => finding,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn last_finding(state: Value, last_state: Value) -> String {
        let container = json!({"name": "main", "state": state, "lastState": last_state});
        let status = from_value(json!({"phase": "Running", "containerStatuses": [container]})).unwrap();
        let pod =
            PodFacts { spec: Default::default(), status, claims: vec![], claim_findings: vec![], events: Ok(vec![]) };
        explain(&pod).pop().unwrap().message
    }

    #[test]
    fn other_causes_are_not_laid_on_the_gpu() {
        let running = json!({"running": {}});
        let ended = |code, why| json!({"terminated": {"exitCode": code, "reason": why}});
        let no_image = json!({"waiting": {"reason": "ErrImagePull", "message": "no such image"}});
        for (state, last_state, expected) in [
            (no_image, json!({}), "The GPU is not why container main waits: no such image"),
            (running.clone(), ended(137, "OOMKilled"), "not the GPU's"),
            (running.clone(), ended(137, "Error"), "Events expire"),
            (running.clone(), ended(1, "Error"), "exited with code 1"),
            (running, ended(128, "StartError"), "It has no claim"),
        ] {
            let message = last_finding(state, last_state);
            assert!(message.contains(expected), "{message}");
        }
    }

    #[test]
    fn a_stop_is_split_only_by_its_annotations() {
        let mut event = Event { message: Some("It used 4Gi. Raise the limit.".into()), ..Default::default() };
        assert_eq!(watchdog_stop(&event), Level::Fail.of("watchdog", "It used 4Gi. Raise the limit."));

        let details = EventDetails { gpu: None, cause: Some("Too much".into()), fix: Some("Wait. Retry".into()) };
        event.metadata.annotations = Some(details.into_annotations());
        assert_eq!(watchdog_stop(&event), Level::Fail.of("watchdog", "Too much.").fix("Wait. Retry."));
    }
}
