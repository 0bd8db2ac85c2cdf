//! Why the scheduler has not placed a pod.

use std::collections::HashSet;

use k8s_openapi::api::resource::v1::{DeviceClaim, DeviceClass};
use kube::ResourceExt;
use vramshare_api::claim::{self, Request};
use vramshare_api::quantity::Quantity;
use vramshare_api::{DRIVER, Mib};

use super::PodFacts;
use super::fit::{TOPIC, Want};
use crate::claims::Claim;
use crate::cluster::{Answer, CORE, Cluster, DRA};
use crate::finding::{Finding, Level};
use crate::gpus::{ClusterGpus, PublishedGpu};

const MIG_CLASS: &str = "mig.vramshare.io";
const EXTENDED_RESOURCE: &str = "nvidia.com/gpu";
/// The scheduler's words for a node on which it found no devices.
const NO_DEVICES: &str = "cannot allocate all claims";

/// What the pod's claims could be given.
struct Supply {
    cluster_gpus: ClusterGpus,
    classes: Answer<Vec<DeviceClass>>,
    /// The nodes that the pod may use, where that is known to be not all.
    nodes: Option<HashSet<String>>,
}

pub async fn explain(cluster: &Cluster, pod: &PodFacts) -> Vec<Finding> {
    let mut findings = pod.claim_findings.clone();
    if let Some(message) = pod.event("FailedResourceClaimCreation")
        && findings.iter().any(|finding| finding.level == Level::Warn)
    {
        findings.push(Level::Fail.of("claim", message));
    }
    let extended = extended_resource(pod);
    if extended.is_some() || !pod.claims.iter().all(Claim::is_allocated) {
        let supply = Supply::load(cluster, pod).await;
        let waiting = pod.claims.iter().filter(|claim| !claim.is_allocated());
        findings.extend(waiting.flat_map(|claim| supply.judge_claim(claim)));
        findings.extend(extended.map(|count| supply.judge_extended_resource(count)));
    }
    for (claim, result) in pod.claims.iter().filter_map(|claim| Some((claim, claim.results().next()?))) {
        let (name, node) = (&claim.metadata.name, &result.pool);
        findings.push(Level::Ok.of(TOPIC, format!("Claim {name} has its GPU, so the pod can run only on {node}.")));
    }

    let condition = pod.status.conditions.iter().flatten().find(|condition| condition.type_ == "PodScheduled");
    let said = condition.and_then(|condition| condition.message.as_deref()).map(without_preemption);
    let is_clear = findings.iter().all(|finding| matches!(finding.level, Level::Ok | Level::Note));
    let has_room = findings.iter().any(|finding| finding.level == Level::Ok);
    findings.push(match said {
        None => Level::Note.of("scheduler", "It has not reported on this pod."),
        Some(said) if is_clear && has_room && said.contains(NO_DEVICES) => {
            Level::Fail.of("scheduler", format!("It still found no devices: \"{said}\"")).fix(
                "All requests must fit on one node that the pod may use. Check the pod's affinity and tolerations, the \
                 claim's selectors and constraints, and any DeviceTaintRule, and run `kubectl vram doctor`.",
            )
        }
        Some(said) if is_clear => {
            Level::Fail.of("scheduler", format!("A vramshare GPU is not the reason. It says: \"{said}\""))
        }
        Some(said) => Level::Note.of("scheduler", format!("It says: \"{said}\"")),
    });
    findings
}

/// The scheduler's last sentence, on why evicting pods would not help, is longer than its reason.
fn without_preemption(message: &str) -> &str {
    let before = message.split_once("preemption: 0/").and_then(|(before, _)| before.rfind(". "));
    before.map_or(message, |end| &message[..=end])
}

/// How many GPUs the containers ask for in the old way, while no claim stands for them.
fn extended_resource(pod: &PodFacts) -> Option<usize> {
    let limits = pod.spec.containers.iter().filter_map(|container| container.resources.as_ref()?.limits.as_ref());
    let counts = limits.filter_map(|limits| limits.get(EXTENDED_RESOURCE)?.0.parse::<Quantity>().ok()?.count());
    let count = counts.fold(0, u64::saturating_add) as usize;
    (count > 0 && pod.status.extended_resource_claim_status.is_none()).then_some(count)
}

impl Supply {
    async fn load(cluster: &Cluster, pod: &PodFacts) -> Self {
        let labels = pod.spec.node_selector.iter().flatten().map(|(key, value)| format!("{key}={value}"));
        let labels = labels.collect::<Vec<_>>().join(",");
        let selected = async {
            let query = (!labels.is_empty()).then(|| format!("labelSelector={labels}"))?;
            cluster.names(&format!("{CORE}/nodes"), &query).await.ok().map(HashSet::from_iter)
        };
        let path = format!("{DRA}/deviceclasses");
        let (cluster_gpus, classes, selected) =
            tokio::join!(ClusterGpus::load(cluster, None), cluster.list(&path, ""), selected);
        let pinned = pod.claims.iter().flat_map(Claim::results).next().map(|result| [result.pool.clone()].into());
        Self { cluster_gpus, classes, nodes: pinned.or(selected) }
    }

    fn judge_claim(&self, claim: &Claim) -> Vec<Finding> {
        let name = &claim.metadata.name;
        let devices = match claim.devices() {
            Ok(devices) => devices,
            Err(error) => return vec![Level::Fail.of("claim", format!("Claim {name}: {error:#}."))],
        };
        let requests = claim::requests(&devices);
        let mut findings = Vec::new();
        for alternatives in requests.chunk_by(|a, b| claim::parent(&a.name) == claim::parent(&b.name)) {
            let judge = |request: &Request| {
                let subject =
                    if requests.len() > 1 { format!("{name}, request {},", request.name) } else { name.clone() };
                let finding = self.judge_request(&devices, request);
                Finding { message: format!("Claim {subject} {}", finding.message), ..finding }
            };
            let mut judged: Vec<Finding> = alternatives.iter().map(judge).collect();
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
        let class = request.class;
        let is_builtin = [DRIVER, MIG_CLASS].contains(&class);
        match self.classes.as_ref().map(|classes| classes.iter().find(|it| it.name_any() == class)) {
            Ok(None) => {
                let fix = if is_builtin { "Install vramshare.".into() } else { format!("Use {DRIVER}, or create it.") };
                return Level::Fail.of("class", format!("names DeviceClass {class}, which does not exist.")).fix(fix);
            }
            Ok(Some(found)) if !is_builtin && !selects_our_gpus(found) => {
                return Level::Note.of("class", format!("uses DeviceClass {class}, which is another driver's."));
            }
            Err(refusal) if !is_builtin => {
                return Level::Unknown.of("class", format!("uses {class}; {}.", refusal.of("list DeviceClasses")));
            }
            _ => {}
        }
        let (config, memory) = match claim::asked(devices, request) {
            Ok(asked) => asked,
            Err(error) => {
                let fix = "Correct the claim or its template, and create the pod again.";
                return Level::Fail.of("claim", format!("is invalid: {error:#}.")).fix(fix);
            }
        };
        let finding = self.judge_want(want(devices, &request.name, memory), class);
        match config.and_then(|config| config.request.or(config.limit)) {
            Some(meant) if memory.is_none() && finding.level != Level::Ok => finding.fix(format!(
                "Without the vramshare-reserve admission policy a claim reserves the whole GPU. Add \
                 `capacity: {{requests: {{memory: {meant}}}}}` to its request."
            )),
            _ => finding,
        }
    }

    fn judge_extended_resource(&self, count: usize) -> Finding {
        let serves = |class: &&DeviceClass| {
            class.spec.as_ref().and_then(|spec| spec.extended_resource_name.as_deref()) == Some(EXTENDED_RESOURCE)
        };
        let finding = match self.classes.as_ref().map(|classes| classes.iter().find(serves)) {
            Ok(Some(class)) if selects_our_gpus(class) => {
                self.judge_want(Want { memory: None, count, tolerates_taints: false }, &class.name_any())
            }
            Ok(_) => Level::Warn
                .of(TOPIC, "is not served by vramshare.")
                .fix("Use a claim from `kubectl vram template`, or set the chart's value extendedResource."),
            Err(refusal) => {
                Level::Unknown.of(TOPIC, format!("may not be served; {}.", refusal.of("list DeviceClasses")))
            }
        };
        Finding { message: format!("Its limit {EXTENDED_RESOURCE} {}", finding.message), ..finding }
    }

    fn judge_want(&self, want: Want, class: &str) -> Finding {
        let is_candidate = |gpu: &&PublishedGpu| {
            class != if gpu.is_mig { DRIVER } else { MIG_CLASS }
                && self.nodes.as_ref().is_none_or(|nodes| nodes.contains(&gpu.node))
        };
        let finding = match &self.cluster_gpus.gpus {
            Ok(gpus) => want.judge(&Vec::from_iter(gpus.iter().filter(is_candidate)), self.cluster_gpus.has_all_claims),
            Err(refusal) => Level::Unknown
                .of(TOPIC, format!("what is free is hidden: {}.", refusal.of("list ResourceSlices")))
                .fix("An administrator who runs this command sees the figures."),
        };
        Finding { message: format!("wants {want}; {}", finding.message), ..finding }
    }
}

fn selects_our_gpus(class: &DeviceClass) -> bool {
    let mut selectors = class.spec.iter().flat_map(|spec| spec.selectors.iter().flatten());
    selectors.any(|selector| selector.cel.as_ref().is_some_and(|cel| cel.expression.contains(DRIVER)))
}

fn want(devices: &DeviceClaim, name: &str, memory: Option<Mib>) -> Want {
    let parent = devices.requests.iter().flatten().find(|request| request.name == claim::parent(name));
    let details = parent.and_then(|parent| match name.split_once('/') {
        None => parent.exactly.as_ref().map(|it| (it.count, &it.tolerations)),
        Some((_, own)) => {
            parent.first_available.iter().flatten().find(|it| it.name == own).map(|it| (it.count, &it.tolerations))
        }
    });
    let (count, tolerations) = details.unwrap_or((None, &None));
    Want { memory, count: count.unwrap_or(1).max(1) as usize, tolerates_taints: tolerations.is_some() }
}
