//! What has become of a pod that has a node.

use k8s_openapi::api::core::v1::ContainerStatus;
use vramshare_api::report::Reason;
use vramshare_api::{Mode, device_uuid};

use super::PodFacts;
use crate::claims::{AllocatedDevice, Claim};
use crate::finding::{Finding, Level};

/// How the hook's own words begin, within the runtime's.
const HOOK_PREFIX: &str = "stderr: vramshare: ";
/// The class of error, which containerd appends.
const CONTAINERD_SUFFIX: &str = ": unknown";
const KILLED: i32 = 137;

pub fn state(pod: &PodFacts) -> &'static str {
    let containers = containers(pod);
    match pod.status.phase.as_deref() {
        Some("Succeeded") => "has completed",
        _ if containers.iter().any(|container| start_error(container).is_some()) => "failed to start",
        Some("Failed") if pod.event(Reason::GpuMemoryExceeded).is_some() => "was stopped",
        Some("Failed") => "has failed",
        Some("Running") if containers.iter().any(|container| is_down(container)) => "has a container down",
        Some("Running") => "is running",
        _ => "has not started",
    }
}

pub fn explain(pod: &PodFacts) -> Vec<Finding> {
    let containers = containers(pod);
    let mut findings: Vec<Finding> = pod.claims.iter().flat_map(holdings).collect();
    let has_ended = matches!(pod.status.phase.as_deref(), Some("Succeeded" | "Failed"));
    // The claims of a pod that has ended are released, and those from templates are deleted.
    if !has_ended {
        findings.extend(pod.claim_findings.clone());
    }
    if findings.is_empty() {
        let message = if has_ended { "It has ended, and holds no GPU." } else { "It has no claim on a vramshare GPU." };
        findings.push(Level::Note.of("gpu", message));
    }

    // Prepare comes before the sandbox, so an older failure means nothing once there is one.
    let mut conditions = pod.status.conditions.iter().flatten();
    let has_sandbox = conditions.any(|it| it.type_ == "PodReadyToStartContainers" && it.status == "True");
    if let Some(message) = pod.event("FailedPrepareDynamicResources").filter(|_| !has_sandbox && !has_ended) {
        let fix = "The kubelet tries again about once a minute. If the message is about the node and not the claim, run \
                   `kubectl vram doctor`.";
        findings.push(Level::Fail.of("prepare", message).fix(fix));
    }
    findings.extend(pod.event(Reason::GpuMemoryExceeded).map(|message| advised(Level::Fail, "watchdog", message)));
    for reason in [Reason::WholeGpuReserved, Reason::RestartNeeded] {
        findings.extend(pod.event(reason).map(|message| Level::Warn.of("gpu", message)));
    }
    findings.extend(containers.iter().filter_map(|container| trouble(pod, container)));
    findings.extend(containers.iter().find_map(|container| ill_health(container)));
    if let Err(refusal) = &pod.events {
        let why = refusal.of("list Events");
        findings.push(Level::Unknown.of("events", format!("Prepare errors and watchdog stops are hidden: {why}.")));
    }
    findings
}

fn holdings(claim: &Claim) -> Vec<Finding> {
    let holding = |share: AllocatedDevice| {
        let (name, gpu) = (&claim.metadata.name, device_uuid(&share.name));
        if let Some(problem) = share.problem {
            return Level::Fail.of("claim", format!("Claim {name} is invalid: {problem}."));
        }
        if share.is_whole {
            return Level::Ok.of("gpu", format!("Claim {name} has all of {gpu}, with no limit."));
        }
        let request = share.request.map_or("access to".into(), |request| format!("{request} of"));
        let limit = share.limit.map_or("no limit".into(), |limit| format!("a limit of {limit}"));
        let (level, enforcement) = match share.mode {
            Some(Mode::Off) => (Level::Warn, ", but enforcement is off".into()),
            Some(mode) if mode.enforces() => (Level::Ok, format!(", in {mode} mode")),
            _ => (Level::Ok, String::new()),
        };
        level.of("gpu", format!("Claim {name} has {request} {gpu}, with {limit}{enforcement}."))
    };
    claim.allocated_devices().into_iter().map(holding).collect()
}

fn trouble(pod: &PodFacts, container: &ContainerStatus) -> Option<Finding> {
    let name = &container.name;
    if let Some(error) = start_error(container) {
        return Some(match error.split_once(HOOK_PREFIX) {
            Some((_, own)) => {
                let own = own.trim_end_matches(CONTAINERD_SUFFIX).trim();
                advised(Level::Fail, "start", &format!("Container {name} was refused: {own}"))
            }
            None if error.contains("CDI") => Level::Fail
                .of("start", format!("The runtime cannot give container {name} its GPU: {error}"))
                .fix("Run `kubectl vram doctor`; the daemon writes missing CDI files again."),
            None => Level::Fail.of("start", format!("The GPU is not why container {name} did not start: {error}")),
        });
    }
    let ends = [&container.state, &container.last_state].into_iter().flatten();
    let end = ends.filter_map(|state| state.terminated.as_ref()).next();
    if let Some(end) = end.filter(|end| end.exit_code != 0 && end.reason.as_deref() != Some("StartError")) {
        let code = end.exit_code;
        let message = match (code, end.reason.as_deref()) {
            (_, Some("OOMKilled")) => format!("Container {name} ran out of the node's memory, not the GPU's."),
            (KILLED, _) if pod.event(Reason::GpuMemoryExceeded).is_some() => return None,
            (KILLED, _) => format!("Container {name} was killed. No Event blames the watchdog, but Events expire."),
            _ => format!(
                "Container {name} exited with code {code}. If its log says that CUDA is out of memory, raise the limit."
            ),
        };
        return Some(Level::Warn.of("exit", message));
    }
    let (_, message) = waiting(container).filter(|(reason, _)| !reason.contains("Crash"))?;
    (!message.is_empty())
        .then(|| Level::Fail.of("start", format!("The GPU is not why container {name} waits: {message}")))
}

fn ill_health(container: &ContainerStatus) -> Option<Finding> {
    let mut devices =
        container.allocated_resources_status.iter().flatten().flat_map(|it| it.resources.iter().flatten());
    let device = devices.find(|device| device.health.as_deref() == Some("Unhealthy"))?;
    let fix = "Create the pod again to get another GPU; `kubectl vram doctor` names the fault.";
    Some(Level::Fail.of("health", format!("Device {} is unhealthy.", device.resource_id)).fix(fix))
}

/// The node's longer messages end in a sentence of advice.
fn advised(level: Level, topic: &'static str, message: &str) -> Finding {
    match message.rsplit_once(". ") {
        Some((fact, advice)) => level.of(topic, format!("{fact}.")).fix(format!("{}.", advice.trim_end_matches('.'))),
        None => level.of(topic, message),
    }
}

fn containers(pod: &PodFacts) -> Vec<&ContainerStatus> {
    [&pod.status.init_container_statuses, &pod.status.container_statuses].into_iter().flatten().flatten().collect()
}

fn is_down(container: &ContainerStatus) -> bool {
    let end = container.state.as_ref().and_then(|state| state.terminated.as_ref());
    waiting(container).is_some() || end.is_some_and(|end| end.exit_code != 0)
}

/// Reason and message.
fn waiting(container: &ContainerStatus) -> Option<(&str, &str)> {
    let waiting = container.state.as_ref()?.waiting.as_ref()?;
    Some((waiting.reason.as_deref()?, waiting.message.as_deref().unwrap_or_default()))
}

fn start_error(container: &ContainerStatus) -> Option<&str> {
    let end = match waiting(container) {
        Some(("RunContainerError" | "CreateContainerError", message)) => return Some(message),
        Some(_) => &container.last_state,
        None => &container.state,
    };
    end.as_ref()?.terminated.as_ref().filter(|end| end.reason.as_deref() == Some("StartError"))?.message.as_deref()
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
        let (running, ended) =
            (json!({"running": {}}), |code, why| json!({"terminated": {"exitCode": code, "reason": why}}));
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
}
