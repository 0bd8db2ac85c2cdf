//! What the kubelet reports of a pod's containers.

use k8s_openapi::api::core::v1::{
    ContainerState, ContainerStateTerminated, ContainerStateWaiting, ContainerStatus, PodStatus,
};
use vramshare_api::report::{FIX_SEPARATOR, HOOK_PREFIX};

use crate::finding::{Finding, Level};

/// What the runtime puts before a hook's own words.
const RUNTIME_PREFIX: &str = "stderr: ";
/// The class of error, which containerd appends.
const CONTAINERD_SUFFIX: &str = ": unknown";
const START_ERROR: &str = "StartError";
const KILLED: i32 = 137;

pub fn all(status: &PodStatus) -> Vec<&ContainerStatus> {
    let init_containers = status.init_container_statuses.iter().flatten();
    init_containers.chain(status.container_statuses.iter().flatten()).collect()
}

pub fn is_down(container: &ContainerStatus) -> bool {
    waiting(container).is_some() || terminated(&container.state).is_some_and(|end| end.exit_code != 0)
}

/// The runtime's message, if it could not start the container.
pub fn start_error(container: &ContainerStatus) -> Option<&str> {
    let mut last_attempt = &container.state;
    if let Some(waiting) = waiting(container) {
        if matches!(waiting.reason.as_deref(), Some("RunContainerError" | "CreateContainerError")) {
            return Some(waiting.message.as_deref().unwrap_or_default());
        }
        last_attempt = &container.last_state;
    }
    let end = terminated(last_attempt)?;
    if end.reason.as_deref() == Some(START_ERROR) { end.message.as_deref() } else { None }
}

/// `has_watchdog_event` says whether an Event already explains a kill.
pub fn trouble(container: &ContainerStatus, has_watchdog_event: bool) -> Option<Finding> {
    let name = &container.name;
    if let Some(error) = start_error(container) {
        return Some(failed_start(name, error));
    }
    if let Some(end) = terminated(&container.state).or(terminated(&container.last_state))
        && end.exit_code != 0
        && end.reason.as_deref() != Some(START_ERROR)
    {
        return failed_exit(name, end, has_watchdog_event);
    }
    let waiting = waiting(container)?;
    let is_backing_off = waiting.reason.as_ref().is_some_and(|reason| reason.contains("Crash"));
    let message = waiting.message.as_deref().unwrap_or_default();
    if is_backing_off || message.is_empty() {
        return None;
    }
    Some(Level::Fail.of("start", format!("The GPU is not why container {name} waits: {message}")))
}

fn failed_start(name: &str, error: &str) -> Finding {
    if let Some((_, hook_words)) = error.split_once(&format!("{RUNTIME_PREFIX}{HOOK_PREFIX}")) {
        let hook_words = hook_words.trim_end_matches(CONTAINERD_SUFFIX).trim();
        return match hook_words.split_once(FIX_SEPARATOR) {
            Some((cause, fix)) => Level::Fail
                .of("start", format!("Container {name} was refused: {cause}."))
                .fix(format!("{}.", fix.trim_end_matches('.'))),
            None => Level::Fail.of("start", format!("Container {name} was refused: {hook_words}")),
        };
    }
    if error.contains("CDI") {
        return Level::Fail
            .of("start", format!("The runtime cannot give container {name} its GPU: {error}"))
            .fix("Run `kubectl vram doctor`; the daemon writes missing CDI files again.");
    }
    Level::Fail.of("start", format!("The GPU is not why container {name} did not start: {error}"))
}

fn failed_exit(name: &str, end: &ContainerStateTerminated, has_watchdog_event: bool) -> Option<Finding> {
    let message = match end.exit_code {
        _ if end.reason.as_deref() == Some("OOMKilled") => {
            format!("Container {name} ran out of the node's memory, not the GPU's.")
        }
        KILLED if has_watchdog_event => return None,
        KILLED => format!("Container {name} was killed. No Event blames the watchdog, but Events expire."),
        code => format!(
            "Container {name} exited with code {code}. If its log says that CUDA is out of memory, raise the limit."
        ),
    };
    Some(Level::Warn.of("exit", message))
}

pub fn unhealthy_device(container: &ContainerStatus) -> Option<Finding> {
    let statuses = container.allocated_resources_status.iter().flatten();
    let mut devices = statuses.flat_map(|status| status.resources.iter().flatten());
    let device = devices.find(|device| device.health.as_deref() == Some("Unhealthy"))?;
    let fix = "Create the pod again to get another GPU; `kubectl vram doctor` names the fault.";
    Some(Level::Fail.of("health", format!("Device {} is unhealthy.", device.resource_id)).fix(fix))
}

/// Only a wait with a reason counts.
fn waiting(container: &ContainerStatus) -> Option<&ContainerStateWaiting> {
    container.state.as_ref()?.waiting.as_ref().filter(|waiting| waiting.reason.is_some())
}

fn terminated(state: &Option<ContainerState>) -> Option<&ContainerStateTerminated> {
    state.as_ref()?.terminated.as_ref()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_by_the_hook_is_split_only_at_the_separator() {
        let finding = |words: &str| failed_start("main", &format!("hook #0: stderr: {HOOK_PREFIX}{words}\n: unknown"));
        let refused = |cause: &str| Level::Fail.of("start", format!("Container main was refused: {cause}"));
        assert_eq!(
            finding(&format!("it is held{FIX_SEPARATOR}Wait. Retry")),
            refused("it is held.").fix("Wait. Retry.")
        );
        assert_eq!(finding("it is held. By another"), refused("it is held. By another"));
    }
}
