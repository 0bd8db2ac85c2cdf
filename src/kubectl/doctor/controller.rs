//! Checks of the controller, and of the conversion of pods that ask for a share in one line.

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use serde_json::json;
use vramshare_api::quota::CONTROLLER;
use vramshare_api::shorthand::LIMIT_NAME;

use super::unseen::unseen;
use crate::cluster::{CORE, Cluster};
use crate::finding::{Finding, Level};
use crate::quotas;

const TOPIC: &str = "controller";
/// Many renewals, since this machine's clock may be off.
const STALE: SignedDuration = SignedDuration::from_mins(2);
/// How the API server names the policy that refuses a pod which was not converted.
const DENIAL: &str = "ValidatingAdmissionPolicy 'vramshare-pods'";

pub async fn check(cluster: &Cluster) -> Vec<Finding> {
    let query = format!("fieldSelector=metadata.name={CONTROLLER}");
    let deployments = match cluster.list::<Deployment>("/apis/apps/v1/deployments", &query).await {
        Ok(deployments) => deployments,
        Err(refusal) => return vec![unseen(TOPIC, "list Deployments", &refusal), check_conversion(cluster).await],
    };
    match deployments.first() {
        Some(deployment) => vec![check_leader(cluster, deployment).await, check_conversion(cluster).await],
        None => vec![check_absence(cluster).await],
    }
}

async fn check_absence(cluster: &Cluster) -> Finding {
    let finding = match quotas::list(cluster, None).await.unwrap_or_default().first() {
        Some(it) => Level::Fail
            .of(TOPIC, format!("It is not installed, so quota {}/{} bounds nothing.", it.namespace, it.quota)),
        None => Level::Note
            .of(TOPIC, format!("It is not installed, so there are no quotas, and pods cannot use {LIMIT_NAME}.")),
    };
    finding.fix("Run helm upgrade with controller.enabled=true.")
}

async fn check_leader(cluster: &Cluster, deployment: &Deployment) -> Finding {
    let namespace = deployment.namespace().unwrap_or_default();
    let path = format!("/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases/{CONTROLLER}");
    let lease = match cluster.get::<Lease>(&path).await {
        Err(refusal) if !refusal.is_not_found() => return unseen(TOPIC, "read the controller's Lease", &refusal),
        answer => answer.unwrap_or_default().spec.unwrap_or_default(),
    };
    let is_ready = deployment.status.as_ref().is_some_and(|status| status.ready_replicas > Some(0));
    let is_renewed = lease.renew_time.is_some_and(|time| Timestamp::now().duration_since(time.0) < STALE);
    match lease.holder_identity.filter(|_| is_ready && is_renewed) {
        Some(leader) => Level::Ok.of(TOPIC, format!("{leader} leads.")),
        None => Level::Fail
            .of(TOPIC, format!("None leads, so GPU pods under a quota wait, as may pods that use {LIMIT_NAME}."))
            .fix(format!("See kubectl describe and kubectl logs of -n {namespace} deployment/{CONTROLLER}.")),
    }
}

/// The pod of this dry run passes the strictest Pod Security Standard.
async fn check_conversion(cluster: &Cluster) -> Finding {
    let pod = json!({"metadata": {"generateName": "vramshare-doctor-"}, "spec": {"containers": [{
        "name": "trial",
        "image": "trial",
        "resources": {"limits": {LIMIT_NAME: "1Gi"}},
        "securityContext": {"runAsNonRoot": true, "allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"}},
    }]}});
    match cluster.dry_run(&cluster.namespaced(CORE, "pods"), &pod).await {
        Ok(stored) if stored["spec"]["resourceClaims"].is_array() => {
            Level::Ok.of("admission", format!("vramshare-convert turns a pod's {LIMIT_NAME} into a claim."))
        }
        Err(refusal) if !refusal.message.contains(DENIAL) => unseen("admission", "try a pod in a dry run", &refusal),
        _ => Level::Warn
            .of(
                "admission",
                format!("The cluster does not convert pods, so they cannot use {LIMIT_NAME}. Claims work."),
            )
            .fix("Before 1.36, switch on the MutatingAdmissionPolicy gate and its v1beta1 API. Then run helm upgrade."),
    }
}
