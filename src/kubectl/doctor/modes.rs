//! Checks how each of a node's GPUs is offered, and whether it takes claims.

use k8s_openapi::api::core::v1::Event;
use kube::ResourceExt;
use vramshare_api::report::{ComputeMode, EventDetails, GpuUsage, Reason};
use vramshare_api::{Mode, TAINT, device_name, device_uuid};

use super::daemon::fix_for;
use super::node::GpuNode;
use crate::finding::{Finding, Level};
use crate::gpus::PublishedGpu;
use crate::text::count;

const COMPUTE_MODE_FIX: &str = "Run `nvidia-smi -c DEFAULT` on the node, and stop what sets the mode, such as MPS.";

pub fn check(node: &GpuNode) -> Vec<Finding> {
    let has_ready_daemon = node.working_daemon().is_some_and(|facts| facts.daemon.is_ready());
    // Where taints are off, a GPU that takes no claims is not published at all.
    let is_withdrawn = |usage: &&GpuUsage| {
        node.gpus.as_ref().is_some_and(|gpus| !gpus.iter().any(|gpu| gpu.name == device_name(&usage.uuid)))
    };
    let all = node.usage().into_iter().flat_map(|usage| &usage.gpus);
    let mut findings = Vec::from_iter(all.filter(is_withdrawn).filter_map(|usage| {
        Some(unavailable(node, Some(usage), format!("{} takes no new claims: {}.", usage.uuid, usage.fault.as_ref()?)))
    }));
    if findings.is_empty() && has_ready_daemon && node.gpus.as_ref().is_some_and(Vec::is_empty) {
        let fix = "Check excludeGpus in the GpuSharingPolicy, and the node's Events for GpuUnavailable.";
        return vec![Level::Warn.of("gpus", "no GPU is published.").fix(fix)];
    }
    for gpu in node.published().iter().filter(|gpu| !gpu.is_mig) {
        findings.push(if gpu.is_shared { shared(node, gpu) } else { only_whole(node, gpu) });
    }
    let instances = node.published().iter().filter(|gpu| gpu.is_mig).count();
    if instances > 0 {
        findings.push(Level::Ok.of("gpus", format!("{}, offered whole.", count(instances, "MIG instance"))));
    }
    for gpu in node.published().iter().filter(|gpu| !gpu.taints.is_empty()) {
        findings.push(tainted(node, gpu));
    }
    findings
}

fn shared(node: &GpuNode, gpu: &PublishedGpu) -> Finding {
    let why = mode_reason(node, gpu);
    match gpu.mode {
        Some(Mode::Cgroup) => Level::Ok.of("gpus", "shared in cgroup mode: the NVIDIA driver enforces limits."),
        Some(Mode::Interposer) => Level::Ok.of("gpus", format!("shared in interposer mode: {why}.")),
        Some(Mode::Off) => Level::Warn
            .of("gpus", "shared with enforcement off, as the GpuSharingPolicy asks.")
            .fix("Set its enforcement to Auto."),
        Some(Mode::None) | None => Level::Fail
            .of("gpus", format!("shared, but no limit can be enforced: {why}."))
            .fix("Set enforcement to Auto in the GpuSharingPolicy, or restore the driver that was there."),
    }
}

fn only_whole(node: &GpuNode, gpu: &PublishedGpu) -> Finding {
    let served = usage(node, gpu).and_then(|usage| usage.whole_reason.clone());
    let why = if let Some(why) = served.or_else(|| announced_cause(node, Reason::GpuNotShared, gpu)) {
        without_uuid(&why, gpu)
    } else if let Some(message) = message_without_details(node, Reason::GpuNotShared) {
        format!("the node reported \"{message}\"")
    } else {
        mode_reason(node, gpu)
    };
    let fix = compute_mode_fix(usage(node, gpu))
        .unwrap_or("Sharing needs the gate, a known memory size, and a driver that one of the two modes supports.");
    Level::Warn.of("gpus", format!("offered only whole: {why}.")).fix(fix)
}

fn tainted(node: &GpuNode, gpu: &PublishedGpu) -> Finding {
    let uuid = device_uuid(&gpu.name);
    let served = usage(node, gpu).and_then(|usage| usage.fault.clone());
    let taints = gpu.taints.join(", ");
    let message = if let Some(fault) = served.or_else(|| announced_cause(node, Reason::GpuUnavailable, gpu)) {
        format!("{uuid} takes no new claims: {fault}.")
    } else if let Some(message) = message_without_details(node, Reason::GpuUnavailable) {
        format!("{uuid} is tainted with {taints}; the node reported \"{message}\".")
    } else {
        format!("{uuid} is tainted with {taints}.")
    };
    unavailable(node, usage(node, gpu), message)
}

fn unavailable(node: &GpuNode, usage: Option<&GpuUsage>, message: String) -> Finding {
    // A problem of the whole node comes first, since it takes GPUs away that are sound.
    let mut problems = node.working_daemon().into_iter().flat_map(|facts| facts.problems());
    let fix = match problems.find_map(|problem| fix_for(problem.kind, node)).or_else(|| compute_mode_fix(usage)) {
        Some(fix) => fix.into(),
        None => format!("Drain the node and reset the GPU. The daemon lifts {TAINT} once the GPU works."),
    };
    Level::Fail.of("gpus", message).fix(fix)
}

fn compute_mode_fix(usage: Option<&GpuUsage>) -> Option<&'static str> {
    (usage?.compute_mode != ComputeMode::Default).then_some(COMPUTE_MODE_FIX)
}

fn usage<'a>(node: &'a GpuNode, gpu: &PublishedGpu) -> Option<&'a GpuUsage> {
    node.usage()?.gpus.iter().find(|usage| device_name(&usage.uuid) == gpu.name)
}

fn mode_reason(node: &GpuNode, gpu: &PublishedGpu) -> String {
    match usage(node, gpu).and_then(|usage| usage.mode_reason.as_deref()) {
        Some(reason) => without_uuid(reason, gpu),
        None => "the reason cannot be seen".into(),
    }
}

/// Leaves the UUID out, so that GPUs with the same reason share a line.
fn without_uuid(reason: &str, gpu: &PublishedGpu) -> String {
    reason.replace(&device_uuid(&gpu.name), "the GPU")
}

/// The cause in the newest such Event about this GPU.
fn announced_cause(node: &GpuNode, reason: Reason, gpu: &PublishedGpu) -> Option<String> {
    let event = newest_event(node, reason, |details| details.gpu.is_some_and(|uuid| device_name(&uuid) == gpu.name))?;
    EventDetails::from_annotations(event.annotations()).cause
}

/// The newest such Event that has no details, as from an older daemon. It may concern any GPU of the node.
fn message_without_details<'a>(node: &'a GpuNode, reason: Reason) -> Option<&'a str> {
    newest_event(node, reason, |details| details == EventDetails::default())?.message.as_deref()
}

fn newest_event<'a>(node: &'a GpuNode, reason: Reason, is_wanted: impl Fn(EventDetails) -> bool) -> Option<&'a Event> {
    let reason = Some(reason.to_string());
    let with_reason = node.events.iter().copied().filter(|event| event.reason == reason);
    let wanted = with_reason.filter(|event| is_wanted(EventDetails::from_annotations(event.annotations())));
    wanted.max_by_key(|event| &event.event_time)
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Node;
    use vramshare_api::report::ProblemKind;

    use super::*;
    use crate::doctor::node::tests::{daemon_pod, gpu_node, troubled};
    use crate::gpus::tests::h100;

    fn event(reason: Reason, details: EventDetails) -> Event {
        let mut event =
            Event { reason: Some(reason.to_string()), message: Some("GPU-0: prose".into()), ..Default::default() };
        event.metadata.annotations = Some(details.into_annotations());
        event
    }

    #[test]
    fn an_event_gives_its_cause_or_is_quoted_whole() {
        let object = Node::default();
        let gpu = PublishedGpu { is_shared: false, ..h100("node-0", 0) };
        let about =
            |uuid: &str| EventDetails { gpu: Some(uuid.into()), cause: Some("GPU-0 is small".into()), fix: None };
        for (details, why) in [
            (about("GPU-0"), "the GPU is small"),
            (about("GPU-1"), "the reason cannot be seen"),
            (EventDetails::default(), "the node reported \"GPU-0: prose\""),
        ] {
            let event = event(Reason::GpuNotShared, details);
            let node = GpuNode { events: vec![&event], ..gpu_node(&object, &gpu, Vec::new()) };
            assert_eq!(check(&node)[0].message, format!("offered only whole: {why}."));
        }
    }

    #[test]
    fn a_problem_of_the_node_is_not_mended_by_a_reset() {
        let object = Node::default();
        let gpu = PublishedGpu { taints: vec![TAINT.into()], ..h100("node-0", 0) };
        let pod = daemon_pod("/", false);
        let fix = |kind| tainted(&gpu_node(&object, &gpu, vec![troubled(&pod, kind, "it failed")]), &gpu).fix.unwrap();
        assert!(fix(ProblemKind::Toolkit).contains("nvidia-ctk") && fix(ProblemKind::NoExec).contains("hookDir"));
        assert!(fix(ProblemKind::Gpus).contains("reset the GPU"));
    }
}
