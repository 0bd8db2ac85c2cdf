//! Gathers what the API server shows of its gates, of admission and of the installation.

use serde::de::IgnoredAny;
use serde_json::{Value, json};
use vramshare_api::parameters::GpuMemory;
use vramshare_api::{DRIVER, MEMORY, Mib, TAINT};

use crate::cluster::{Answer, Cluster, DRA};

const ADMISSION: &str = "/apis/admissionregistration.k8s.io";
pub const COUNT_POLICY: &str = "vramshare-count";

pub struct Setup {
    pub class_names: Answer<Vec<String>>,
    pub slice_trial: Answer<SliceTrial>,
    pub claim_trial: Answer<ClaimTrial>,
    /// The minor version whose rules for a `count` of shares are in force.
    pub count_rules: Answer<u32>,
    pub validating: Answer<ValidatingNames>,
    /// The version in which MutatingAdmissionPolicy is served, if in any.
    pub mutating_version: Answer<Option<&'static str>>,
}

/// What a dry run keeps of a device that is shareable and tainted. The server drops the fields of a closed gate.
pub struct SliceTrial {
    pub keeps_sharing: bool,
    pub keeps_taints: bool,
}

/// What a dry run makes of a claim.
pub struct ClaimTrial {
    /// A request with a capacity still has it.
    pub keeps_capacity: bool,
    /// A request with only a limit has been given a capacity.
    pub adds_capacity: bool,
}

pub struct ValidatingNames {
    pub policies: Vec<String>,
    pub bindings: Vec<String>,
}

impl Setup {
    pub async fn load(cluster: &Cluster) -> Self {
        let classes_path = format!("{DRA}/deviceclasses");
        let (class_names, slice_trial, claim_trial, count_rules, validating, mutating_version) = tokio::join!(
            cluster.names(&classes_path, ""),
            try_slice(cluster),
            try_claim(cluster),
            count_rules(cluster),
            validating_names(cluster),
            mutating_version(cluster),
        );
        Self { class_names, slice_trial, claim_trial, count_rules, validating, mutating_version }
    }

    /// `None` if it cannot be seen.
    pub fn is_installed(&self) -> Option<bool> {
        match &self.class_names {
            Ok(names) => Some(names.iter().any(|name| name == DRIVER)),
            Err(refusal) if refusal.is_not_found() => Some(false),
            Err(_) => None,
        }
    }
}

async fn try_slice(cluster: &Cluster) -> Answer<SliceTrial> {
    let slice = json!({"metadata": {"generateName": "vramshare-doctor-"}, "spec": {
        "driver": DRIVER,
        "allNodes": true,
        "pool": {"name": "doctor", "generation": 1, "resourceSliceCount": 1},
        "devices": [
            {"name": "trial", "allowMultipleAllocations": true, "taints": [{"key": TAINT, "effect": "NoSchedule"}]},
        ],
    }});
    let stored = cluster.dry_run(&format!("{DRA}/resourceslices"), &slice).await?;
    let keeps = |field: &str| stored["spec"]["devices"][0].get(field).is_some();
    Ok(SliceTrial { keeps_sharing: keeps("allowMultipleAllocations"), keeps_taints: keeps("taints") })
}

async fn try_claim(cluster: &Cluster) -> Answer<ClaimTrial> {
    let parameters = GpuMemory { limit: Some(Mib::gib(1)), ..Default::default() }.to_json();
    let claim = json!({"metadata": {"generateName": "vramshare-doctor-"}, "spec": {"devices": {
        "requests": [
            {"name": "capacity", "exactly": {"deviceClassName": DRIVER, "capacity": {"requests": {MEMORY: "1Gi"}}}},
            {"name": "limit", "exactly": {"deviceClassName": DRIVER}},
        ],
        "config": [{"opaque": {"driver": DRIVER, "parameters": parameters}}],
    }}});
    let stored = cluster.dry_run(&cluster.namespaced(DRA, "resourceclaims"), &claim).await?;
    Ok(ClaimTrial { keeps_capacity: has_capacity(&stored, "capacity"), adds_capacity: has_capacity(&stored, "limit") })
}

/// 36 stands for any later version too, and for no rules at all.
async fn count_rules(cluster: &Cluster) -> Answer<u32> {
    let exactly = json!({"deviceClassName": DRIVER, "count": 2, "capacity": {"requests": {MEMORY: "1Gi"}}});
    let distinct = json!([{"distinctAttribute": format!("{DRIVER}/uuid")}]);
    for (minor, constraints) in [(34, distinct), (35, json!([]))] {
        let devices = json!({"requests": [{"name": "gpu", "exactly": exactly}], "constraints": constraints});
        let claim = json!({"metadata": {"generateName": "vramshare-doctor-"}, "spec": {"devices": devices}});
        match cluster.dry_run(&cluster.namespaced(DRA, "resourceclaims"), &claim).await {
            Ok(_) => {}
            Err(refusal) if refusal.message.contains(COUNT_POLICY) => return Ok(minor),
            Err(refusal) => return Err(refusal),
        }
    }
    Ok(36)
}

fn has_capacity(claim: &Value, request_name: &str) -> bool {
    let Some(requests) = claim["spec"]["devices"]["requests"].as_array() else { return false };
    requests.iter().any(|request| request["name"] == request_name && request["exactly"].get("capacity").is_some())
}

async fn validating_names(cluster: &Cluster) -> Answer<ValidatingNames> {
    let policies_path = format!("{ADMISSION}/v1/validatingadmissionpolicies");
    let bindings_path = format!("{ADMISSION}/v1/validatingadmissionpolicybindings");
    let (policies, bindings) = tokio::try_join!(cluster.names(&policies_path, ""), cluster.names(&bindings_path, ""))?;
    Ok(ValidatingNames { policies, bindings })
}

async fn mutating_version(cluster: &Cluster) -> Answer<Option<&'static str>> {
    for version in ["v1", "v1beta1"] {
        match cluster.get::<IgnoredAny>(&format!("{ADMISSION}/{version}/mutatingadmissionpolicies?limit=1")).await {
            Ok(_) => return Ok(Some(version)),
            Err(refusal) if refusal.is_not_found() => continue,
            Err(refusal) => return Err(refusal),
        }
    }
    Ok(None)
}
