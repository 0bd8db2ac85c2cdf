//! Judges a pending pod's requests against the DeviceClasses and GPUs that it may use.

use std::collections::HashSet;

use k8s_openapi::api::resource::v1::{DeviceClaim, DeviceClass};
use kube::ResourceExt;
use vramshare_api::claim::{self, Request};
use vramshare_api::{DRIVER, MIG_CLASS, Mib};

use super::facts::PodFacts;
use super::fit::{TOPIC, Want};
use crate::claims::Claim;
use crate::cluster::{Answer, CORE, Cluster, DRA};
use crate::finding::{Finding, Level};
use crate::gpus::{ClusterGpus, PublishedGpu};

pub const EXTENDED_RESOURCE: &str = "nvidia.com/gpu";

/// What the pod's claims could be given.
pub struct Supply {
    cluster_gpus: ClusterGpus,
    classes: Answer<Vec<DeviceClass>>,
    /// The nodes that the pod may use, where that is known to be not all.
    nodes: Option<HashSet<String>>,
}

impl Supply {
    pub async fn load(cluster: &Cluster, pod: &PodFacts) -> Self {
        let classes_path = format!("{DRA}/deviceclasses");
        let (cluster_gpus, classes, nodes) =
            tokio::join!(ClusterGpus::load(cluster, None), cluster.list(&classes_path, ""), usable_nodes(cluster, pod));
        Self { cluster_gpus, classes, nodes }
    }

    pub fn judge_claim(&self, claim: &Claim) -> Vec<Finding> {
        let name = &claim.metadata.name;
        let devices = match claim.devices() {
            Ok(devices) => devices,
            Err(error) => return vec![Level::Fail.of("claim", format!("Claim {name}: {error:#}."))],
        };
        let requests = claim::requests(&devices);
        let mut findings = Vec::new();
        for alternatives in requests.chunk_by(|first, next| claim::parent(&first.name) == claim::parent(&next.name)) {
            let mut judged = Vec::new();
            for request in alternatives {
                let subject = match requests.len() {
                    1 => format!("Claim {name}"),
                    _ => format!("Claim {name}, request {},", request.name),
                };
                judged.push(prefixed(&subject, self.judge_request(&devices, request)));
            }
            // One alternative that fits is enough.
            if judged.iter().any(|finding| finding.level == Level::Ok) {
                judged.retain(|finding| finding.level == Level::Ok);
            }
            findings.extend(judged);
        }
        findings
    }

    /// The message goes on from the claim's name.
    fn judge_request(&self, devices: &DeviceClaim, request: &Request) -> Finding {
        if let Some(obstacle) = self.obstacle_in_class(request.class) {
            return obstacle;
        }
        let (config, memory) = match claim::asked(devices, request) {
            Ok(asked) => asked,
            Err(error) => {
                let fix = "Correct the claim or its template, and create the pod again.";
                return Level::Fail.of("claim", format!("is invalid: {error:#}.")).fix(fix);
            }
        };
        let finding = self.judge_want(want(devices, &request.name, memory), request.class);
        if finding.level != Level::Ok
            && memory.is_none()
            && let Some(config) = config
            && let Some(meant) = config.request.or(config.limit)
        {
            return finding.fix(format!(
                "Without the vramshare-reserve admission policy a claim reserves the whole GPU. Add \
                 `capacity: {{requests: {{memory: {meant}}}}}` to its request."
            ));
        }
        finding
    }

    /// `None` if the class gives our GPUs. The chart's own classes are taken to exist where they cannot be listed.
    fn obstacle_in_class(&self, name: &str) -> Option<Finding> {
        let is_builtin = [DRIVER, MIG_CLASS].contains(&name);
        let classes = match &self.classes {
            Ok(classes) => classes,
            Err(_) if is_builtin => return None,
            Err(refusal) => {
                return Some(Level::Unknown.of("class", format!("uses {name}; {}.", refusal.of("list DeviceClasses"))));
            }
        };
        let Some(class) = classes.iter().find(|class| class.name_any() == name) else {
            let fix = if is_builtin { "Install vramshare.".into() } else { format!("Use {DRIVER}, or create it.") };
            return Some(Level::Fail.of("class", format!("names DeviceClass {name}, which does not exist.")).fix(fix));
        };
        if is_builtin || selects_our_gpus(class) {
            return None;
        }
        Some(Level::Note.of("class", format!("uses DeviceClass {name}, which is another driver's.")))
    }

    pub fn judge_extended_resource(&self, count: usize) -> Finding {
        let finding = match &self.classes {
            Ok(classes) => match classes.iter().find(|class| serves_extended_resource(class)) {
                Some(class) if selects_our_gpus(class) => {
                    self.judge_want(Want { memory: None, count, tolerates_taints: false }, &class.name_any())
                }
                _ => Level::Warn
                    .of(TOPIC, "is not served by vramshare.")
                    .fix("Use a claim from `kubectl vram template`, or set the chart's value extendedResource."),
            },
            Err(refusal) => {
                Level::Unknown.of(TOPIC, format!("may not be served; {}.", refusal.of("list DeviceClasses")))
            }
        };
        prefixed(&format!("Its limit {EXTENDED_RESOURCE}"), finding)
    }

    fn judge_want(&self, want: Want, class: &str) -> Finding {
        let finding = match &self.cluster_gpus.gpus {
            Ok(gpus) => {
                let candidates: Vec<&PublishedGpu> = gpus.iter().filter(|gpu| self.is_candidate(gpu, class)).collect();
                want.judge(&candidates, self.cluster_gpus.has_all_claims)
            }
            Err(refusal) => Level::Unknown
                .of(TOPIC, format!("what is free is hidden: {}.", refusal.of("list ResourceSlices")))
                .fix("An administrator who runs this command sees the figures."),
        };
        prefixed(&format!("wants {want};"), finding)
    }

    /// A class other than the chart's own is taken to allow any GPU, since its selectors are not evaluated.
    fn is_candidate(&self, gpu: &PublishedGpu, class: &str) -> bool {
        let is_in_class = match class {
            DRIVER => !gpu.is_mig,
            MIG_CLASS => gpu.is_mig,
            _ => true,
        };
        is_in_class && self.nodes.as_ref().is_none_or(|nodes| nodes.contains(&gpu.node))
    }
}

/// An allocated claim pins the pod to its node. Failing that, the pod's `nodeSelector` narrows the choice.
async fn usable_nodes(cluster: &Cluster, pod: &PodFacts) -> Option<HashSet<String>> {
    if let Some(result) = pod.claims.iter().flat_map(Claim::results).next() {
        return Some(HashSet::from([result.pool.clone()]));
    }
    let labels: Vec<_> = pod.spec.node_selector.iter().flatten().map(|(key, value)| format!("{key}={value}")).collect();
    if labels.is_empty() {
        return None;
    }
    let names = cluster.names(&format!("{CORE}/nodes"), &format!("labelSelector={}", labels.join(","))).await;
    names.ok().map(HashSet::from_iter)
}

fn prefixed(words: &str, finding: Finding) -> Finding {
    Finding { message: format!("{words} {}", finding.message), ..finding }
}

fn serves_extended_resource(class: &DeviceClass) -> bool {
    class.spec.as_ref().is_some_and(|spec| spec.extended_resource_name.as_deref() == Some(EXTENDED_RESOURCE))
}

fn selects_our_gpus(class: &DeviceClass) -> bool {
    let mut selectors = class.spec.iter().flat_map(|spec| spec.selectors.iter().flatten());
    selectors.any(|selector| selector.cel.as_ref().is_some_and(|cel| cel.expression.contains(DRIVER)))
}

/// `name` is `request` or `request/subrequest`.
fn want(devices: &DeviceClaim, name: &str, memory: Option<Mib>) -> Want {
    let with = |count: Option<i64>, tolerates_taints| Want {
        memory,
        count: count.unwrap_or(1).max(1) as usize,
        tolerates_taints,
    };
    for request in devices.requests.iter().flatten() {
        if let Some(exactly) = &request.exactly
            && name == request.name
        {
            return with(exactly.count, exactly.tolerations.is_some());
        }
        for alternative in request.first_available.iter().flatten() {
            if name == format!("{}/{}", request.name, alternative.name) {
                return with(alternative.count, alternative.tolerations.is_some());
            }
        }
    }
    with(None, false)
}
