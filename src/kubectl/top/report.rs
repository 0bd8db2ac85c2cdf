//! What `top` shows, and prints as JSON or YAML. A figure that cannot be known is `None`, never zero.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde::Serialize;
use vramshare_api::report::{ContainerUsage, GpuUsage, NodeUsage};
use vramshare_api::{Mib, Mode, device_uuid};

use crate::claims::{AllocatedDevice, Claim};
use crate::gpus::{ClusterGpus, PublishedGpu};
use crate::text::count;

#[derive(Serialize)]
pub struct TopReport {
    /// The namespace whose pods are listed, or `None` for all.
    pub namespace: Option<String>,
    pub gpus: Vec<GpuReport>,
    /// What is left out, and why.
    pub notes: Vec<String>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct GpuReport {
    pub node: String,
    pub uuid: String,
    pub product: Option<String>,
    pub mode: Option<Mode>,
    pub size: Option<Mib>,
    pub reserved: Option<Mib>,
    pub free: Option<Mib>,
    pub used: Option<Mib>,
    pub shares: Option<u64>,
    pub max_shares: Option<u64>,
    pub remarks: Vec<String>,
    pub holders: Vec<HolderReport>,
}

/// A container where the daemon could be asked, and otherwise a claim's share.
#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct HolderReport {
    pub namespace: String,
    pub claim: String,
    #[serde(skip)]
    claim_uid: String,
    pub pods: Vec<String>,
    pub container: Option<String>,
    pub whole_gpu: bool,
    pub request: Option<Mib>,
    pub limit: Option<Mib>,
    pub ceiling: Option<Mib>,
    pub used: Option<Mib>,
    pub problem: Option<String>,
}

impl TopReport {
    pub fn new(cluster_gpus: &ClusterGpus, namespace: Option<&str>, node: Option<&str>) -> Self {
        let published = cluster_gpus.gpus.as_deref().unwrap_or_default().iter();
        let mut gpus: BTreeMap<_, _> =
            published.map(|gpu| ((&gpu.node, &gpu.name), GpuReport::new(gpu, cluster_gpus.has_all_claims))).collect();
        let mut elsewhere = 0;
        for claim in cluster_gpus.claims.as_deref().unwrap_or_default() {
            if !claim.results().any(|result| node.is_none_or(|node| node == result.pool)) {
                continue;
            }
            if namespace.is_some_and(|namespace| namespace != claim.metadata.namespace) {
                elsewhere += 1;
                continue;
            }
            for share in claim.allocated_devices() {
                let gpu = gpus.entry((&share.result.pool, &share.result.device)).or_insert_with(|| GpuReport {
                    node: share.result.pool.clone(),
                    uuid: device_uuid(&share.result.device),
                    remarks: Vec::from_iter(cluster_gpus.gpus.is_ok().then(|| "no longer published".into())),
                    ..Default::default()
                });
                gpu.holders.push(HolderReport::new(claim, share));
            }
        }
        let mut gpus: Vec<GpuReport> = gpus.into_values().collect();
        for gpu in &mut gpus {
            gpu.holders.sort_by(|a, b| (&a.namespace, &a.pods, &a.claim).cmp(&(&b.namespace, &b.pods, &b.claim)));
        }
        let notes = notes(cluster_gpus, namespace.unwrap_or_default(), elsewhere, gpus.is_empty());
        Self { namespace: namespace.map(String::from), gpus, notes }
    }

    pub fn add_use(&mut self, by_node: &HashMap<String, NodeUsage>) {
        for gpu in &mut self.gpus {
            let mut usages = by_node.get(&gpu.node).into_iter().flat_map(|usage| &usage.gpus);
            if let Some(usage) = usages.find(|usage| usage.uuid.eq_ignore_ascii_case(&gpu.uuid)) {
                gpu.add_use(usage);
            }
        }
    }
}

fn notes(cluster_gpus: &ClusterGpus, namespace: &str, elsewhere: usize, is_empty: bool) -> Vec<String> {
    let mut notes = Vec::new();
    match (&cluster_gpus.gpus, is_empty) {
        (Ok(_), true) => notes.push("No GPU is published; `kubectl vram doctor` can say why.".into()),
        (Ok(_), false) => {}
        (Err(_), _) => notes.push("GPU sizes and other GPUs are left out: you may not list ResourceSlices.".into()),
    }
    if cluster_gpus.claims.is_err() {
        notes.push(format!("Pods and totals are left out: you may not list claims in namespace {namespace}."));
    } else if !cluster_gpus.has_all_claims {
        notes.push(format!("GPU totals are left out: you may list claims only in namespace {namespace}."));
        notes.extend(is_empty.then(|| format!("No claim in namespace {namespace} holds a GPU.")));
    }
    if elsewhere > 0 {
        notes.push(format!(
            "The totals include {} outside namespace {namespace}; -A lists all.",
            count(elsewhere, "claim")
        ));
    }
    notes
}

impl GpuReport {
    fn new(gpu: &PublishedGpu, has_totals: bool) -> Self {
        let remarks = [
            (!gpu.taints.is_empty()).then(|| format!("takes no new claims: tainted {}", gpu.taints.join(", "))),
            (!gpu.is_shared && !gpu.is_mig).then(|| "offered only whole".into()),
            (gpu.mode == Some(Mode::Off)).then(|| "limits are not enforced".into()),
            (has_totals && gpu.is_shared && !gpu.has_share_left()).then(|| "all its shares are taken".into()),
        ];
        Self {
            node: gpu.node.clone(),
            uuid: device_uuid(&gpu.name),
            product: gpu.product.clone(),
            mode: gpu.mode,
            size: gpu.size,
            reserved: if gpu.is_taken_whole { gpu.size } else { gpu.size.map(|_| gpu.reserved) }.filter(|_| has_totals),
            free: gpu.free().filter(|_| has_totals),
            shares: has_totals.then_some(gpu.shares),
            max_shares: Some(gpu.max_shares),
            remarks: remarks.into_iter().flatten().collect(),
            ..Default::default()
        }
    }

    /// Replaces each share by the containers that hold it, where any run.
    fn add_use(&mut self, usage: &GpuUsage) {
        self.used = usage.used;
        self.remarks.extend(usage.fault.clone());
        let mut by_claim: HashMap<&String, Vec<(usize, &ContainerUsage)>> = HashMap::new();
        for (index, container) in usage.containers.iter().enumerate() {
            container.claims.iter().for_each(|uid| by_claim.entry(uid).or_default().push((index, container)));
        }
        // A container with two shares of this GPU is listed once, with their sum.
        let mut listed = HashSet::new();
        for share in std::mem::take(&mut self.holders) {
            let Some(containers) = by_claim.get(&share.claim_uid) else {
                self.holders.push(HolderReport { used: usage.used.filter(|_| share.whole_gpu), ..share });
                continue;
            };
            self.holders.extend(containers.iter().filter(|(index, _)| listed.insert(*index)).map(|(_, it)| {
                HolderReport {
                    pods: vec![it.pod.clone()],
                    container: Some(it.container.clone()),
                    request: Some(it.bounds.request),
                    limit: it.bounds.limit,
                    ceiling: it.ceiling,
                    used: it.used,
                    ..share.clone()
                }
            }));
        }
    }
}

impl HolderReport {
    fn new(claim: &Claim, share: AllocatedDevice) -> Self {
        Self {
            namespace: claim.metadata.namespace.clone(),
            claim: claim.metadata.name.clone(),
            claim_uid: claim.metadata.uid.clone(),
            pods: claim.pods().into_iter().map(String::from).collect(),
            container: None,
            whole_gpu: share.is_whole,
            request: share.request,
            limit: share.limit,
            ceiling: None,
            used: None,
            problem: share.problem,
        }
    }
}
