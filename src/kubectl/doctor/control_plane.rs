//! Runs the checks that concern the whole cluster.

use vramshare_api::DRIVER;

use super::setup::Setup;
use super::unseen::unseen;
use super::{admission, gates, version};
use crate::finding::{Finding, Level};
use crate::gpus::ClusterGpus;

/// From this minor version the gates that sharing needs are on by default.
const GATES_ON_FROM: u32 = 36;

pub fn check(server_version: &str, setup: &Setup, cluster_gpus: &ClusterGpus) -> Vec<Finding> {
    let gpus = cluster_gpus.gpus.as_deref().unwrap_or_default();
    let mut findings = vec![version::check(server_version)];
    if setup.class_names.as_ref().is_err_and(|refusal| refusal.is_not_found()) {
        let fix = "Use Kubernetes 1.34 or later, and do not switch that API off with --runtime-config.";
        findings.push(Level::Fail.of("api", "The cluster does not serve resource.k8s.io/v1.").fix(fix));
        return findings;
    }
    findings.extend(gates::check_api_server(setup));
    if version::minor(server_version).is_none_or(|minor| minor < GATES_ON_FROM) {
        findings.push(gates::check_scheduler(cluster_gpus.claims.as_deref().unwrap_or_default()));
    }
    findings.push(check_installation(setup, !gpus.is_empty()));
    findings.push(admission::check_reserving(setup));
    if setup.is_installed() != Some(false) {
        findings.extend(admission::check_validation(setup));
        findings.extend(admission::check_counting(setup, version::minor(server_version)));
    }
    findings
}

fn check_installation(setup: &Setup, has_gpus: bool) -> Finding {
    match &setup.class_names {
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
