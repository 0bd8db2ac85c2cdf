//! Why a pod waits for a quota or for the controller, or did not get the share that it asks for in one line.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use vramshare_api::quota::{GATE, WAITING};
use vramshare_api::shorthand::{LIMIT_NAME, TEMPLATE_PREFIX, TEMPLATE_REFUSED};

use super::facts::PodFacts;
use crate::cluster::Cluster;
use crate::finding::{Finding, Level};
use crate::quotas;

/// How the API server names the policy that keeps a claim without a grant from being allocated.
const DENIAL: &str = "ValidatingAdmissionPolicy 'vramshare-quota'";

/// For a pod that was created while admission did not convert.
pub fn unconverted(pod: &Pod) -> Option<Finding> {
    let spec = pod.spec.as_ref()?;
    let containers = spec.containers.iter().chain(spec.init_containers.iter().flatten());
    let mut limits =
        containers.filter_map(|it| it.resources.as_ref()?.limits.as_ref()).flat_map(|limits| limits.keys());
    let mut templates = spec.resource_claims.iter().flatten().filter_map(|it| it.resource_claim_template_name.as_ref());
    let is_converted = templates.any(|name| name.starts_with(TEMPLATE_PREFIX));
    let annotation = pod.annotations().keys().find(|name| !is_converted && name.starts_with(LIMIT_NAME));
    let name = limits.find(|name| name.starts_with(LIMIT_NAME)).or(annotation)?;
    let message =
        format!("It asks for {name}, which was not turned into a claim when it was created, so it has no share.");
    let fix = "Create it again once `kubectl vram doctor` says that the cluster converts pods, or give it a claim.";
    Some(Level::Fail.of("claim", message).fix(fix))
}

/// Empty unless the controller is what the pod waits for. The scheduler then has nothing to add.
pub async fn explain(cluster: &Cluster, pod: &PodFacts) -> Vec<Finding> {
    if !pod.claim_findings.is_empty() {
        let refusal = pod.event_message(TEMPLATE_REFUSED).map(|message| Level::Fail.of("claim", message));
        return refusal.map(|refusal| [pod.claim_findings.clone(), vec![refusal]].concat()).unwrap_or_default();
    }
    let gates = Vec::from_iter(pod.spec.scheduling_gates.iter().flatten().map(|gate| gate.name.as_str()));
    let scheduler_says = pod.condition("PodScheduled").and_then(|condition| condition.message.as_deref());
    let reason = match (&gates[..], pod.event_message(WAITING)) {
        ([], _) if !scheduler_says.is_some_and(|message| message.contains(DENIAL)) => return Vec::new(),
        ([] | [GATE], Some(message)) => Level::Fail.of("quota", message),
        ([GATE], None) => Level::Fail
            .of("quota", "It waits for room in its namespace's quota. No recent Event of the controller says why.")
            .fix("If there is room, run `kubectl vram doctor`."),
        ([], None) => Level::Fail.of("quota", "Its namespace has a quota, and the controller has not granted its claim.").fix(
            "Use a claim of the class gpu.vramshare.io, or of one in the chart's value admission.deviceClasses. If it \
             does, run `kubectl vram doctor`.",
        ),
        _ if gates.contains(&GATE) => {
            let others = Vec::from_iter(gates.into_iter().filter(|gate| *gate != GATE)).join(", ");
            Level::Fail.of("quota", format!("It is considered for the quota once its other gates have gone: {others}."))
        }
        _ => return Vec::new(),
    };
    let figures = match quotas::list(cluster, Some(&cluster.namespace)).await {
        Ok(budgets) => budgets.iter().map(|budget| Level::Note.of("quota", quotas::describe(budget))).collect(),
        Err(refusal) => vec![Level::Unknown.of("quota", format!("Not seen: {}.", refusal.of("list ResourceQuotas")))],
    };
    [vec![reason], figures].concat()
}
