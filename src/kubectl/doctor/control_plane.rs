//! Checks of the version, the feature gates, the installation and admission.

use serde::de::IgnoredAny;
use serde_json::{Value, json};
use vramshare_api::parameters::GpuMemory;
use vramshare_api::{DRIVER, MEMORY, Mib, TAINT};

use super::survey::Survey;
use super::unseen;
use crate::claims::Claim;
use crate::cluster::{Answer, Cluster, DRA};
use crate::finding::{Finding, Level};

const ADMISSION: &str = "/apis/admissionregistration.k8s.io";
const RESERVE_POLICY: &str = "vramshare-reserve";
const UPGRADE: &str = "Upgrade to 1.36, or to 1.35 with the DRAConsumableCapacity gate on.";
pub const SHARING_GATE: &str = "DRAConsumableCapacity";
/// From this minor version the gates that sharing needs are on by default.
const GATES_ON_FROM: u32 = 36;

pub struct Setup {
    classes: Answer<Vec<String>>,
    /// A device that is shareable and tainted, as the server would store it.
    device: Answer<Value>,
    /// A request with a capacity and one with only a limit, as the server would store them.
    requests: Answer<Value>,
    /// The names of the policies, and of their bindings.
    validating: Answer<[Vec<String>; 2]>,
    /// The version in which MutatingAdmissionPolicy is served.
    mutating: Answer<Option<&'static str>>,
}

impl Setup {
    pub async fn load(cluster: &Cluster) -> Self {
        let names = async |path: String| cluster.names(&path, "").await;
        let validating = async {
            let of = |resource| names(format!("{ADMISSION}/v1/{resource}"));
            let both = tokio::try_join!(of("validatingadmissionpolicies"), of("validatingadmissionpolicybindings"));
            both.map(Into::into)
        };
        let classes = names(format!("{DRA}/deviceclasses"));
        let (classes, device, requests, validating, mutating) =
            tokio::join!(classes, try_slice(cluster), try_claim(cluster), validating, mutating_version(cluster));
        Self { classes, device, requests, validating, mutating }
    }

    fn has_capacity(&self, request: usize) -> Option<bool> {
        Some(self.requests.as_ref().ok()?[request]["exactly"].get("capacity").is_some())
    }

    pub fn is_installed(&self) -> Option<bool> {
        match &self.classes {
            Ok(classes) => Some(classes.iter().any(|class| class == DRIVER)),
            Err(refusal) => refusal.is_not_found().then_some(false),
        }
    }
}

/// The server drops the fields of a closed gate without a word.
async fn try_slice(cluster: &Cluster) -> Answer<Value> {
    let slice = json!({"metadata": {"generateName": "vramshare-doctor-"}, "spec": {
        "driver": DRIVER,
        "allNodes": true,
        "pool": {"name": "doctor", "generation": 1, "resourceSliceCount": 1},
        "devices": [
            {"name": "trial", "allowMultipleAllocations": true, "taints": [{"key": TAINT, "effect": "NoSchedule"}]},
        ],
    }});
    Ok(cluster.dry_run(&format!("{DRA}/resourceslices"), &slice).await?["spec"]["devices"][0].clone())
}

async fn try_claim(cluster: &Cluster) -> Answer<Value> {
    let parameters = GpuMemory { limit: Some(Mib::gib(1)), ..Default::default() }.to_json();
    let claim = json!({"metadata": {"generateName": "vramshare-doctor-"}, "spec": {"devices": {
        "requests": [
            {"name": "capacity", "exactly": {"deviceClassName": DRIVER, "capacity": {"requests": {MEMORY: "1Gi"}}}},
            {"name": "limit", "exactly": {"deviceClassName": DRIVER}},
        ],
        "config": [{"opaque": {"driver": DRIVER, "parameters": parameters}}],
    }}});
    let stored = cluster.dry_run(&cluster.namespaced(DRA, "resourceclaims"), &claim).await?;
    Ok(stored["spec"]["devices"]["requests"].clone())
}

async fn mutating_version(cluster: &Cluster) -> Answer<Option<&'static str>> {
    for version in ["v1", "v1beta1"] {
        match cluster.get::<IgnoredAny>(&format!("{ADMISSION}/{version}/mutatingadmissionpolicies?limit=1")).await {
            Err(refusal) if refusal.is_not_found() => {}
            answer => return answer.map(|_| Some(version)),
        }
    }
    Ok(None)
}

pub fn check(version: &str, setup: &Setup, survey: &Survey) -> Vec<Finding> {
    let minor = numbers(version).map(|(_, minor)| minor);
    let gpus = survey.cluster_gpus.gpus.as_deref().unwrap_or_default();
    let has_several =
        gpus.chunk_by(|a, b| a.node == b.node).any(|all| all.len() > 1 && all.iter().any(|it| it.is_shared));
    let mut findings = vec![check_version(version, minor, has_several)];
    if setup.classes.as_ref().is_err_and(|refusal| refusal.is_not_found()) {
        let fix = "Use Kubernetes 1.34 or later, and do not switch that API off with --runtime-config.";
        findings.push(Level::Fail.of("api", "The cluster does not serve resource.k8s.io/v1.").fix(fix));
        return findings;
    }
    findings.extend(check_gates(setup));
    if minor < Some(GATES_ON_FROM) {
        findings.push(check_scheduler(survey.cluster_gpus.claims.as_deref().unwrap_or_default()));
    }
    findings.push(check_installation(setup, !gpus.is_empty()));
    findings.push(check_reserving(setup));
    if setup.is_installed() != Some(false) {
        findings.extend(check_validation(&setup.validating));
    }
    findings
}

/// The first two numbers of a version such as `v1.34.3-gke.1`.
pub fn numbers(version: &str) -> Option<(u32, u32)> {
    let mut parts = version.trim_start_matches('v').split('.');
    Some((parts.next()?.parse().ok()?, parts.next()?.parse().ok()?))
}

fn check_version(version: &str, minor: Option<u32>, has_several_shared: bool) -> Finding {
    let say = |level: Level, rest| level.of("version", format!("Kubernetes {version}{rest}."));
    match minor {
        None => say(Level::Unknown, " is not a version that can be read").fix(UPGRADE),
        Some(..34) => say(Level::Fail, " cannot share GPUs").fix(UPGRADE),
        Some(34) => {
            let level = if has_several_shared { Level::Fail } else { Level::Warn };
            say(level, " has a scheduler that is unfit for nodes with several shareable GPUs").fix(UPGRADE)
        }
        Some(_) => say(Level::Ok, ""),
    }
}

fn check_gates(setup: &Setup) -> [Finding; 2] {
    let keeps = |field: &str| setup.device.as_ref().map(|device| device.get(field).is_some());
    // A tenant may write no slice, but a claim shows this gate too.
    let sharing = keeps("allowMultipleAllocations").or_else(|refusal| setup.has_capacity(0).ok_or(refusal));
    let gates = [
        (SHARING_GATE, sharing, Level::Fail, "GPUs are offered only whole"),
        ("DRADeviceTaints", keeps("taints"), Level::Warn, "a faulty GPU is withdrawn instead of tainted"),
    ];
    gates.map(|(gate, is_on, level, consequence)| match is_on {
        Ok(true) => Level::Ok.of("gates", format!("{gate} is on in the API server.")),
        Ok(false) => level
            .of("gates", format!("{gate} is off in the API server, so {consequence}."))
            .fix(format!("Add --feature-gates={gate}=true to the control plane and the kubelets.")),
        Err(refusal) => unseen("gates", &format!("dry-run a ResourceSlice to try {gate}"), refusal),
    })
}

/// The scheduler's flags cannot be read through the API, but its work can.
fn check_scheduler(claims: &[Claim]) -> Finding {
    match claims.iter().flat_map(Claim::results).any(|result| result.share_id.is_some()) {
        true => Level::Ok.of("gates", format!("{SHARING_GATE} is on in the scheduler, which has allocated shares.")),
        false => Level::Unknown
            .of("gates", format!("{SHARING_GATE} in the scheduler shows only once it has allocated a share."))
            .fix("Look at kube-scheduler's --feature-gates, or start a pod with a limit and check again."),
    }
}

fn check_installation(setup: &Setup, has_gpus: bool) -> Finding {
    match &setup.classes {
        Err(refusal) => unseen("install", "list DeviceClasses", refusal),
        Ok(_) if setup.is_installed() == Some(true) => Level::Ok.of("install", format!("DeviceClass {DRIVER} exists.")),
        Ok(_) if has_gpus => Level::Fail
            .of("install", format!("GPUs are published, but DeviceClass {DRIVER} is missing."))
            .fix("Run helm upgrade to restore it."),
        Ok(_) => Level::Note
            .of("install", "vramshare is not installed.")
            .fix("Mend any failure shown here, install the chart, and check again."),
    }
}

fn check_reserving(setup: &Setup) -> Finding {
    const CONSEQUENCE: &str = "so a claim with only a limit reserves a whole GPU";
    const SWITCH_ON: &str = "Before 1.36, switch on the MutatingAdmissionPolicy gate and \
                             admissionregistration.k8s.io/v1beta1. Claims from `kubectl vram template` need neither.";
    let say = |level: Level, message: &str| level.of("admission", message);
    let is_absent = setup.is_installed() == Some(false);
    match (setup.has_capacity(1), &setup.mutating) {
        (Some(true), _) => say(Level::Ok, &format!("{RESERVE_POLICY} turns a claim's limit into a reservation.")),
        (_, Ok(None)) => {
            say(Level::Warn, &format!("MutatingAdmissionPolicy is not served, {CONSEQUENCE}.")).fix(SWITCH_ON)
        }
        (_, Ok(Some("v1"))) if is_absent => say(Level::Ok, "MutatingAdmissionPolicy is served."),
        // The beta API is served even while its gate is off, and its policies then do nothing.
        (_, Ok(Some(_))) if is_absent => {
            say(Level::Unknown, "MutatingAdmissionPolicy is served, but its gate cannot be seen yet.")
                .fix("Check again after installing.")
        }
        (Some(false), _) if setup.has_capacity(0) == Some(true) => {
            say(Level::Warn, &format!("{RESERVE_POLICY} is not in force, {CONSEQUENCE}."))
                .fix(format!("Run helm upgrade with admission.reserve=true. {SWITCH_ON}"))
        }
        _ => say(Level::Unknown, &format!("{RESERVE_POLICY} shows only in a claim's dry run, with {SHARING_GATE} on."))
            .fix("With that gate on, name a namespace where you may create claims, with -n."),
    }
}

fn check_validation(validating: &Answer<[Vec<String>; 2]>) -> Vec<Finding> {
    let lists = match validating {
        Ok(lists) => lists,
        Err(refusal) => return vec![unseen("admission", "list ValidatingAdmissionPolicies", refusal)],
    };
    let policies = [
        ("vramshare-validate", "mistakes in claims show only when a pod starts", " with admission.validate=true"),
        ("vramshare-own-node", "one node's daemon could write another's slices", ""),
    ];
    let check = |(policy, consequence, values)| match lists
        .iter()
        .all(|names| names.iter().any(|name| name.starts_with(policy)))
    {
        true => Level::Ok.of("admission", format!("{policy} is installed and bound.")),
        false => Level::Warn
            .of("admission", format!("{policy} or its binding is missing, so {consequence}."))
            .fix(format!("Run helm upgrade{values}.")),
    };
    policies.map(check).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_judged_by_what_their_scheduler_can_do() {
        for (version, has_several, level) in [
            ("v1.33.9", false, Level::Fail),
            ("v1.34.3", false, Level::Warn),
            ("v1.34.3-gke.100", true, Level::Fail),
            ("v1.36.0+k3s1", true, Level::Ok),
            ("custom", false, Level::Unknown),
        ] {
            assert_eq!(check_version(version, numbers(version).map(|it| it.1), has_several).level, level, "{version}");
        }
    }
}
