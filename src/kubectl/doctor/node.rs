//! What has been seen of one GPU node.

use k8s_openapi::api::core::v1::{Event, Node};
use kube::ResourceExt;
use vramshare_api::report::{NodeUsage, Problem};

use crate::cluster::Answer;
use crate::daemons::DaemonPod;
use crate::gpus::PublishedGpu;
use crate::slices::SliceSpec;

pub const GKE_LABEL: &str = "cloud.google.com/gke-accelerator";
/// The chart's default `gpuNodeLabels`.
const GPU_LABELS: [&str; 6] = [
    "nvidia.com/gpu.present",
    "feature.node.kubernetes.io/pci-10de.present",
    "feature.node.kubernetes.io/pci-0300_10de.present",
    "feature.node.kubernetes.io/pci-0302_10de.present",
    GKE_LABEL,
    "kubernetes.azure.com/accelerator",
];

/// A list that is `None` could not be seen.
pub struct GpuNode<'a> {
    pub name: &'a str,
    pub object: &'a Node,
    /// The one that does the work comes first.
    pub daemons: Option<Vec<DaemonFacts<'a>>>,
    pub gpus: Option<Vec<&'a PublishedGpu>>,
    pub other_slices: Option<Vec<&'a SliceSpec>>,
    pub events: Vec<&'a Event>,
    /// `None` if the node was not asked.
    pub kubelet_metrics: Option<Answer<String>>,
}

/// A daemon's pod with its pages.
pub struct DaemonFacts<'a> {
    pub daemon: &'a DaemonPod,
    /// `None` if it was not asked.
    pub readiness: Option<Answer<String>>,
    /// `None` if it was not asked, or did not answer.
    pub usage: Option<NodeUsage>,
}

impl GpuNode<'_> {
    pub fn has_gpu_label(&self) -> bool {
        GPU_LABELS.iter().any(|label| self.object.labels().get(*label).is_some_and(|value| value != "false"))
    }

    pub fn published(&self) -> &[&PublishedGpu] {
        self.gpus.as_deref().unwrap_or_default()
    }

    pub fn seen_daemons(&self) -> &[DaemonFacts<'_>] {
        self.daemons.as_deref().unwrap_or_default()
    }

    pub fn working_daemon(&self) -> Option<&DaemonFacts<'_>> {
        self.seen_daemons().first()
    }

    pub fn usage(&self) -> Option<&NodeUsage> {
        self.working_daemon()?.usage.as_ref()
    }
}

impl DaemonFacts<'_> {
    pub fn problems(&self) -> &[Problem] {
        self.usage.as_ref().map_or(&[], |usage| &usage.problems)
    }
}

#[cfg(test)]
pub mod tests {
    use serde_json::json;
    use vramshare_api::report::ProblemKind;

    use super::*;

    /// One whose probe has passed, or has not.
    pub fn daemon_pod(driver_root: &str, is_ready: bool) -> DaemonPod {
        let container = json!({"name": "daemon", "env": [{"name": "VRAMSHARE_DRIVER_ROOT", "value": driver_root}]});
        let condition = json!({"type": "Ready", "status": if is_ready { "True" } else { "False" }});
        let pod = json!({"spec": {"containers": [container]}, "status": {"conditions": [condition]}});
        DaemonPod { pod: serde_json::from_value(pod).unwrap() }
    }

    /// A daemon whose pages give this problem.
    pub fn troubled<'a>(daemon: &'a DaemonPod, kind: ProblemKind, message: &str) -> DaemonFacts<'a> {
        let refusal = crate::cluster::Refusal { code: Some(503), message: message.into() };
        let usage = NodeUsage { gpus: Vec::new(), problems: vec![Problem { kind, message: message.into() }] };
        DaemonFacts { daemon, readiness: Some(Err(refusal)), usage: Some(usage) }
    }

    pub fn gpu_node<'a>(object: &'a Node, gpu: &'a PublishedGpu, daemons: Vec<DaemonFacts<'a>>) -> GpuNode<'a> {
        GpuNode {
            name: "node-0",
            object,
            daemons: Some(daemons),
            gpus: Some(vec![gpu]),
            other_slices: None,
            events: Vec::new(),
            kubelet_metrics: None,
        }
    }
}
