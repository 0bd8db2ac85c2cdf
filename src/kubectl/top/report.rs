//! What `top` shows, and prints as JSON or YAML. A figure that cannot be known is `None`, never zero.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde::Serialize;
use vramshare_api::quota::Budget;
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
    pub quotas: Vec<Budget>,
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
        let mut gpus = BTreeMap::new();
        for gpu in cluster_gpus.gpus.iter().flatten() {
            gpus.insert((gpu.node.clone(), gpu.name.clone()), GpuReport::new(gpu, cluster_gpus.has_all_claims));
        }

        let mut claims_elsewhere = 0;
        for claim in cluster_gpus.claims.iter().flatten() {
            let is_on_shown_node = claim.results().any(|result| node.is_none_or(|node| node == result.pool));
            if !is_on_shown_node {
                continue;
            }
            if namespace.is_some_and(|namespace| namespace != claim.metadata.namespace) {
                claims_elsewhere += 1;
                continue;
            }
            for device in claim.allocated_devices() {
                let gpu = gpus
                    .entry((device.node.clone(), device.name.clone()))
                    .or_insert_with(|| GpuReport::known_from_claim(&device, cluster_gpus.gpus.is_ok()));
                gpu.holders.push(HolderReport::new(claim, device));
            }
        }

        let mut gpus: Vec<GpuReport> = gpus.into_values().collect();
        for gpu in &mut gpus {
            gpu.holders.sort_by(|first, second| first.sort_key().cmp(&second.sort_key()));
        }
        let notes = notes(cluster_gpus, namespace.unwrap_or_default(), claims_elsewhere, gpus.is_empty());
        Self { namespace: namespace.map(String::from), gpus, quotas: Vec::new(), notes }
    }

    pub fn add_use(&mut self, by_node: &HashMap<String, NodeUsage>) {
        for gpu in &mut self.gpus {
            let Some(node) = by_node.get(&gpu.node) else { continue };
            if let Some(usage) = node.gpus.iter().find(|usage| usage.uuid.eq_ignore_ascii_case(&gpu.uuid)) {
                gpu.add_use(usage);
            }
        }
    }
}

fn notes(cluster_gpus: &ClusterGpus, namespace: &str, claims_elsewhere: usize, is_empty: bool) -> Vec<String> {
    let mut notes = Vec::new();
    if cluster_gpus.gpus.is_err() {
        notes.push("GPU sizes and other GPUs are left out: you may not list ResourceSlices.".into());
    } else if is_empty {
        notes.push("No GPU is published; `kubectl vram doctor` can say why.".into());
    }
    if cluster_gpus.claims.is_err() {
        notes.push(format!("Pods and totals are left out: you may not list claims in namespace {namespace}."));
    } else if !cluster_gpus.has_all_claims {
        notes.push(format!("GPU totals are left out: you may list claims only in namespace {namespace}."));
        if is_empty {
            notes.push(format!("No claim in namespace {namespace} holds a GPU."));
        }
    }
    if claims_elsewhere > 0 {
        let claims = count(claims_elsewhere, "claim");
        notes.push(format!("The totals include {claims} outside namespace {namespace}; -A lists all."));
    }
    notes
}

impl GpuReport {
    fn new(gpu: &PublishedGpu, has_totals: bool) -> Self {
        let mut report = Self {
            node: gpu.node.clone(),
            uuid: device_uuid(&gpu.name),
            product: gpu.product.clone(),
            mode: gpu.mode,
            size: gpu.size,
            max_shares: Some(gpu.max_shares),
            remarks: remarks(gpu, has_totals),
            ..Default::default()
        };
        if has_totals {
            report.reserved = gpu.size.map(|size| if gpu.is_taken_whole { size } else { gpu.reserved });
            report.free = gpu.free();
            report.shares = Some(gpu.shares);
        }
        report
    }

    /// For a GPU that is in no slice that was seen.
    fn known_from_claim(device: &AllocatedDevice, has_seen_slices: bool) -> Self {
        let mut report = Self { node: device.node.clone(), uuid: device_uuid(&device.name), ..Default::default() };
        if has_seen_slices {
            report.remarks.push("no longer published".into());
        }
        report
    }

    /// Replaces each share by the containers that hold it, where any run.
    fn add_use(&mut self, usage: &GpuUsage) {
        self.used = usage.used;
        self.remarks.extend(usage.fault.clone());
        let mut listed_claims = HashSet::new();
        for mut share in std::mem::take(&mut self.holders) {
            let containers: Vec<&ContainerUsage> =
                usage.containers.iter().filter(|container| container.claims.contains(&share.claim_uid)).collect();
            if containers.is_empty() {
                if share.whole_gpu {
                    share.used = usage.used;
                }
                self.holders.push(share);
                continue;
            }
            for container in containers {
                // A container with two shares of this GPU is listed once, since its amounts are their sum.
                let is_listed = container.claims.iter().any(|uid| listed_claims.contains(uid));
                if !is_listed {
                    self.holders.push(share.held_by(container));
                }
            }
            listed_claims.insert(share.claim_uid);
        }
    }
}

fn remarks(gpu: &PublishedGpu, has_totals: bool) -> Vec<String> {
    let mut remarks = Vec::new();
    if !gpu.taints.is_empty() {
        remarks.push(format!("takes no new claims: tainted {}", gpu.taints.join(", ")));
    }
    if !gpu.is_shared && !gpu.is_mig {
        remarks.push("offered only whole".into());
    }
    if gpu.mode == Some(Mode::Off) {
        remarks.push("limits are not enforced".into());
    }
    if has_totals && gpu.is_shared && !gpu.has_share_left() {
        remarks.push("all its shares are taken".into());
    }
    remarks
}

impl HolderReport {
    fn new(claim: &Claim, device: AllocatedDevice) -> Self {
        Self {
            namespace: claim.metadata.namespace.clone(),
            claim: claim.metadata.name.clone(),
            claim_uid: claim.metadata.uid.clone(),
            pods: claim.pods(),
            container: None,
            whole_gpu: device.is_whole,
            request: device.request,
            limit: device.limit,
            ceiling: None,
            used: None,
            problem: device.problem,
        }
    }

    fn held_by(&self, container: &ContainerUsage) -> Self {
        Self {
            pods: vec![container.pod.clone()],
            container: Some(container.container.clone()),
            request: Some(container.bounds.request),
            limit: container.bounds.limit,
            ceiling: container.ceiling,
            used: container.used,
            ..self.clone()
        }
    }

    fn sort_key(&self) -> (&str, &[String], &str) {
        (&self.namespace, &self.pods, &self.claim)
    }
}
