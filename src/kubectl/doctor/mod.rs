//! `doctor`: checks the control plane and each GPU node. It changes nothing.

mod control_plane;
mod node;
mod survey;

use std::collections::HashMap;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use k8s_openapi::apimachinery::pkg::version::Info;
use serde_json::json;

use crate::cluster::{Cluster, Refusal};
use crate::finding::{self, Finding, Level};
use crate::output::{self, Output};
use crate::table::Cell;
use crate::terminal::{self, BOLD};
use crate::text::count;
use control_plane::Setup;
use survey::Survey;

pub async fn run(cluster: &Cluster, only_node: Option<&str>, output: Option<Output>) -> Result<ExitCode> {
    // Without this answer there is no cluster to check.
    let version: Info = cluster.get("/version").await?;
    let (setup, survey) = tokio::join!(Setup::load(cluster), Survey::load(cluster, only_node));
    if let Some(name) = only_node {
        ensure!(!survey.nodes.as_ref().is_ok_and(Vec::is_empty), "there is no node {name}");
    }
    let mut findings = control_plane::check(&version.git_version, &setup, &survey);
    findings.extend(survey.gaps());
    let nodes = survey.gpu_nodes(cluster, setup.is_installed(), only_node.is_some()).await;
    if nodes.is_empty() && survey.nodes.is_ok() {
        let fix = "Label them nvidia.com/gpu.present=true, or set the chart's value gpuNodeLabels.";
        findings.push(Level::Fail.of("nodes", "No node is known to have a GPU.").fix(fix));
    }
    findings.extend(merge(nodes.iter().flat_map(|node| node.check().into_iter().map(|finding| (node.name, finding)))));

    let number = |level| findings.iter().filter(|finding| finding.level == level).count();
    let [failures, warnings, unknown] = [Level::Fail, Level::Warn, Level::Unknown].map(number);
    let for_people = || {
        let summary = format!("{}, {}, {unknown} unknown.", count(failures, "failure"), count(warnings, "warning"));
        format!("{}\n{}\n", finding::render(&findings, output == Some(Output::Wide)), Cell::new(BOLD, &summary))
    };
    terminal::print(&output::format(output, &json!({"findings": findings}), for_people)?)?;
    Ok(if failures > 0 { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

/// For a request that was refused or not answered.
fn unseen(topic: &'static str, action: &str, refusal: &Refusal) -> Finding {
    let fix = if refusal.is_forbidden() { "Ask an administrator to run this command." } else { "Try again." };
    Level::Unknown.of(topic, format!("Not seen: {}.", refusal.of(action))).fix(fix)
}

/// Says once what is true of many nodes, and keeps each topic together.
fn merge<'a>(by_node: impl Iterator<Item = (&'a str, Finding)>) -> Vec<Finding> {
    let (mut merged, mut positions, mut topics) = (Vec::new(), HashMap::new(), HashMap::new());
    for (node, finding) in by_node {
        topics.entry(finding.topic).or_insert(merged.len());
        let position = *positions.entry(finding).or_insert_with_key(|finding| {
            merged.push(finding.clone());
            merged.len() - 1
        });
        merged[position].nodes.push(node.into());
    }
    for finding in &mut merged {
        finding.nodes.dedup();
    }
    merged.sort_by_key(|finding| topics[finding.topic]);
    merged
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_that_agree_share_a_line() {
        let (good, bad, other) = (Level::Ok.of("x", "good"), Level::Fail.of("x", "bad"), Level::Ok.of("y", "other"));
        let merged =
            merge([("a", good.clone()), ("a", good.clone()), ("a", other), ("b", bad), ("c", good)].into_iter());
        let lines: Vec<String> = merged.iter().map(|it| format!("{} {}", it.nodes.join("+"), it.message)).collect();
        assert_eq!(lines, ["a+c good", "b bad", "a other"]);
    }
}
