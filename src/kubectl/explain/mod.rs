//! `explain`: why a pod is pending, failed to start or was stopped.

mod containers;
mod controller;
mod facts;
mod fit;
mod pending;
mod placed;
mod supply;

use anyhow::{Result, bail};
use serde_json::json;

use crate::cluster::{CORE, Cluster};
use crate::finding;
use crate::output::{self, Output};
use crate::table::Cell;
use crate::terminal::{self, BOLD};
use facts::PodFacts;

pub async fn run(cluster: &Cluster, name: &str, output: Option<Output>) -> Result<()> {
    let namespace = &cluster.namespace;
    let pod = match cluster.get(&cluster.namespaced(CORE, &format!("pods/{name}"))).await {
        Ok(pod) => pod,
        Err(refusal) if refusal.is_not_found() => bail!("namespace {namespace} has no pod {name}"),
        Err(refusal) => return Err(refusal.into()),
    };
    let unconverted = controller::unconverted(&pod);
    let pod = PodFacts::load(cluster, pod).await;
    let summary = match &pod.spec.node_name {
        None => format!("Pod {namespace}/{name} is pending."),
        Some(node) => format!("Pod {namespace}/{name} {} on {node}.", placed::state(&pod)),
    };
    let findings = match &pod.spec.node_name {
        _ if unconverted.is_some() => Vec::from_iter(unconverted),
        None => pending::explain(cluster, &pod).await,
        Some(_) => placed::explain(&pod),
    };
    let data = json!({"namespace": namespace, "pod": name, "summary": summary, "findings": findings});
    let for_people = || format!("{}\n\n{}", Cell::new(BOLD, &summary), finding::render(&findings, true));
    terminal::print(&output::format(output, &data, for_people)?)
}
