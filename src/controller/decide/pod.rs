//! The little that the controller keeps of a pod that has no node yet.

use k8s_openapi::api::core::v1::{Pod as Object, PodResourceClaim};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use vramshare_api::quantity::Quantity;
use vramshare_api::quota::GATE;
use vramshare_api::shorthand::TEMPLATE_PREFIX;
use vramshare_api::{DRIVER, MIG_CLASS};

/// The annotation whose change makes the controller manager look for a pod's templates again.
pub const WOKEN: &str = "controller.vramshare.io/templates-made";
/// The extended resources for which admission gates a pod, and the class of each.
const EXTENDED_RESOURCES: [(&str, &str); 3] = [
    ("nvidia.com/gpu", DRIVER),
    ("deviceclass.resource.kubernetes.io/gpu.vramshare.io", DRIVER),
    ("deviceclass.resource.kubernetes.io/mig.vramshare.io", MIG_CLASS),
];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pod {
    pub uid: String,
    pub priority: i32,
    pub created: Timestamp,
    pub is_deleted: bool,
    pub is_gated: bool,
    pub other_gates: Vec<String>,
    /// The names of its claims. `None` is one that its template has yet to give.
    pub claims: Vec<Option<String>>,
    /// The controller's templates that it names.
    pub templates: Vec<String>,
    pub extended: Vec<Extended>,
    pub woken: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Extended {
    pub resource: &'static str,
    pub class: &'static str,
    pub count: u64,
}

impl Pod {
    /// `None` for a pod that cannot get a GPU of ours.
    pub fn of(pod: &Object) -> Option<Self> {
        let spec = pod.spec.as_ref()?;
        let entries = spec.resource_claims.as_deref().unwrap_or_default();
        let gates = spec.scheduling_gates.iter().flatten().map(|gate| gate.name.clone());
        let (ours, other_gates): (Vec<_>, _) = gates.partition(|name| name == GATE);
        let templates = entries.iter().filter_map(|entry| entry.resource_claim_template_name.clone());
        let summary = Self {
            uid: pod.uid()?,
            priority: spec.priority.unwrap_or(0),
            created: pod.creation_timestamp()?.0,
            is_deleted: pod.metadata.deletion_timestamp.is_some(),
            is_gated: !ours.is_empty(),
            other_gates,
            claims: entries.iter().map(|entry| claim_name(pod, entry)).collect(),
            templates: templates.filter(|name| name.starts_with(TEMPLATE_PREFIX)).collect(),
            extended: extended(pod),
            woken: pod.annotations().get(WOKEN).cloned(),
        };
        (summary.is_gated || !summary.claims.is_empty() || !summary.extended.is_empty()).then_some(summary)
    }

    /// Whether the scheduler may make a claim for it at any moment. Such a claim needs no grant.
    pub fn may_get_extended(&self) -> bool {
        !self.is_gated && !self.extended.is_empty()
    }
}

fn claim_name(pod: &Object, entry: &PodResourceClaim) -> Option<String> {
    let made = pod.status.iter().flat_map(|status| status.resource_claim_statuses.iter().flatten());
    let made = made.filter(|made| made.name == entry.name).find_map(|made| made.resource_claim_name.clone());
    entry.resource_claim_name.clone().or(made)
}

/// Init containers count in full, since the 1.34 scheduler gives them devices of their own.
fn extended(pod: &Object) -> Vec<Extended> {
    let containers =
        pod.spec.iter().flat_map(|spec| spec.containers.iter().chain(spec.init_containers.iter().flatten()));
    let mut all = Vec::new();
    for requests in containers.filter_map(|container| container.resources.as_ref()?.requests.as_ref()) {
        for (resource, class) in EXTENDED_RESOURCES {
            let Some(text) = requests.get(resource) else { continue };
            let count = text.0.parse().ok().and_then(Quantity::count).unwrap_or(u64::MAX);
            all.extend((count > 0).then_some(Extended { resource, class, count }));
        }
    }
    all
}
