//! `doctor`: checks the control plane and each GPU node. It changes nothing.

mod admission;
mod control_plane;
mod controller;
mod daemon;
mod gates;
mod kubelet;
mod merge;
mod modes;
mod node;
mod plugins;
mod runtime;
mod setup;
mod survey;
mod unseen;
mod version;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use k8s_openapi::apimachinery::pkg::version::Info;
use serde_json::json;

use crate::cluster::Cluster;
use crate::finding::{self, Finding, Level};
use crate::output::{self, Output};
use crate::table::Cell;
use crate::terminal::{self, BOLD};
use crate::text::count;
use node::GpuNode;
use setup::Setup;
use survey::Survey;

pub async fn run(cluster: &Cluster, only_node: Option<&str>, output: Option<Output>) -> Result<ExitCode> {
    // Without this answer there is no cluster to check.
    let version: Info = cluster.get("/version").await?;
    let (setup, survey) = tokio::join!(Setup::load(cluster), Survey::load(cluster, only_node));
    if let Some(name) = only_node {
        ensure!(!survey.nodes.as_ref().is_ok_and(Vec::is_empty), "there is no node {name}");
    }
    let mut findings = control_plane::check(&version.git_version, &setup, &survey.cluster_gpus);
    if setup.is_installed() != Some(false) {
        findings.extend(controller::check(cluster).await);
    }
    findings.extend(survey.gaps());
    let nodes = survey.gpu_nodes(cluster, only_node.is_some()).await;
    if nodes.is_empty() && survey.nodes.is_ok() {
        let fix = "Label them nvidia.com/gpu.present=true, or set the chart's value gpuNodeLabels.";
        findings.push(Level::Fail.of("nodes", "No node is known to have a GPU.").fix(fix));
    }
    let mut node_findings = Vec::new();
    for node in &nodes {
        for finding in check_node(node, setup.is_installed() == Some(true)) {
            node_findings.push((node.name, finding));
        }
    }
    findings.extend(merge::across_nodes(node_findings));

    let for_people = || render(&findings, output == Some(Output::Wide));
    terminal::print(&output::format(output, &json!({"findings": findings}), for_people)?)?;
    let has_failure = findings.iter().any(|finding| finding.level == Level::Fail);
    Ok(if has_failure { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn check_node(node: &GpuNode, is_installed: bool) -> Vec<Finding> {
    let mut findings = vec![runtime::check(node)];
    findings.extend(kubelet::check(node));
    findings.extend(daemon::check_readiness(node, is_installed));
    findings.extend(daemon::check_driver(node));
    findings.extend(modes::check(node));
    findings.push(plugins::check(node));
    findings
}

fn render(findings: &[Finding], is_wide: bool) -> String {
    let number = |level| findings.iter().filter(|finding| finding.level == level).count();
    let failures = count(number(Level::Fail), "failure");
    let warnings = count(number(Level::Warn), "warning");
    let summary = format!("{failures}, {warnings}, {} unknown.", number(Level::Unknown));
    format!("{}\n{}\n", finding::render(findings, is_wide), Cell::new(BOLD, &summary))
}
