//! Gathers what can be seen of the GPU nodes.

use std::collections::{BTreeMap, HashMap};

use futures::future::join_all;
use k8s_openapi::api::core::v1::{Event, Node};
use vramshare_api::DRIVER;

use super::node::{DaemonFacts, GpuNode};
use super::plugins;
use super::unseen::unseen;
use crate::cluster::{self, Answer, CORE, Cluster, MAX_PROXIED_NODES};
use crate::daemons::{self, DaemonPod};
use crate::finding::Finding;
use crate::gpus::ClusterGpus;
use crate::slices::Slice;

pub struct Survey {
    pub nodes: Answer<Vec<Node>>,
    pub cluster_gpus: ClusterGpus,
    daemons: Answer<HashMap<String, Vec<DaemonPod>>>,
    other_slices: Answer<Vec<Slice>>,
    events: Answer<Vec<Event>>,
}

impl Survey {
    pub async fn load(cluster: &Cluster, node: Option<&str>) -> Self {
        let nodes_path = format!("{CORE}/nodes");
        let nodes_query = cluster::on_node("metadata.name", node);
        let other_drivers = format!("spec.driver!={DRIVER}");
        let events_path = format!("{CORE}/namespaces/default/events");
        let events_query = format!("fieldSelector=involvedObject.kind=Node,reportingComponent={DRIVER}");
        let (nodes, cluster_gpus, daemons, other_slices, events) = tokio::join!(
            cluster.list(&nodes_path, &nodes_query),
            ClusterGpus::load(cluster, node),
            daemons::list(cluster, node),
            Slice::list(cluster, &other_drivers),
            cluster.list(&events_path, &events_query),
        );
        Self { nodes, cluster_gpus, daemons, other_slices, events }
    }

    /// What could not be listed.
    pub fn gaps(&self) -> Vec<Finding> {
        let mut gaps = Vec::new();
        if let Err(refusal) = &self.nodes {
            gaps.push(unseen("nodes", "list nodes", refusal));
        }
        if let Err(refusal) = &self.cluster_gpus.gpus {
            gaps.push(unseen("gpus", "list ResourceSlices", refusal));
        }
        if let Err(refusal) = &self.daemons {
            gaps.push(unseen("daemon", "list the daemons' pods", refusal));
        }
        gaps
    }

    /// `keep_all` keeps nodes that show no sign of a GPU.
    pub async fn gpu_nodes(&self, cluster: &Cluster, keep_all: bool) -> Vec<GpuNode<'_>> {
        let mut nodes = self.all_nodes();
        nodes.retain(|node| keep_all || shows_sign_of_gpus(node));
        // Nodes with a daemon that is not ready come first, since only the first are asked.
        nodes.sort_by_key(|node| node.seen_daemons().iter().all(|facts| facts.daemon.is_ready()));
        join_all(nodes.iter_mut().take(MAX_PROXIED_NODES).map(|node| ask_node(cluster, node))).await;
        nodes
    }

    /// Each node with its part of the lists, in the order of their names.
    fn all_nodes(&self) -> Vec<GpuNode<'_>> {
        let mut by_name = BTreeMap::new();
        for object in self.nodes.iter().flatten() {
            let name = object.metadata.name.as_deref().unwrap_or_default();
            let node = GpuNode {
                name,
                object,
                daemons: self.daemons_on(name),
                gpus: self.cluster_gpus.gpus.is_ok().then(Vec::new),
                other_slices: self.other_slices.is_ok().then(Vec::new),
                events: Vec::new(),
                kubelet_metrics: None,
            };
            by_name.insert(name, node);
        }
        for gpu in self.cluster_gpus.gpus.iter().flatten() {
            if let Some(node) = by_name.get_mut(gpu.node.as_str()) {
                node.gpus.get_or_insert_default().push(gpu);
            }
        }
        for slice in self.other_slices.iter().flatten() {
            if let Some(node) = by_name.get_mut(slice.spec.node_name.as_deref().unwrap_or_default()) {
                node.other_slices.get_or_insert_default().push(&slice.spec);
            }
        }
        for event in self.events.iter().flatten() {
            if let Some(node) = by_name.get_mut(event.involved_object.name.as_deref().unwrap_or_default()) {
                node.events.push(event);
            }
        }
        by_name.into_values().collect()
    }

    fn daemons_on(&self, node: &str) -> Option<Vec<DaemonFacts<'_>>> {
        let Ok(by_node) = &self.daemons else { return None };
        let pods = by_node.get(node).into_iter().flatten();
        Some(pods.map(|daemon| DaemonFacts { daemon, readiness: None, usage: None }).collect())
    }
}

fn shows_sign_of_gpus(node: &GpuNode) -> bool {
    node.has_gpu_label()
        || !node.seen_daemons().is_empty()
        || !node.published().is_empty()
        || !plugins::rivals(node).is_empty()
}

/// Fills in the pages of its kubelet and its daemons.
async fn ask_node(cluster: &Cluster, node: &mut GpuNode<'_>) {
    let metrics_path = format!("{CORE}/nodes/{}/proxy/metrics", node.name);
    let ask_daemons = join_all(node.daemons.iter_mut().flatten().map(|facts| ask_daemon(cluster, facts)));
    let (metrics, _) = tokio::join!(cluster.page(&metrics_path), ask_daemons);
    node.kubelet_metrics = Some(metrics);
}

async fn ask_daemon(cluster: &Cluster, facts: &mut DaemonFacts<'_>) {
    let (readiness, usage) = tokio::join!(facts.daemon.page(cluster, "/readyz"), facts.daemon.usage(cluster));
    facts.readiness = Some(readiness);
    facts.usage = usage.ok();
}
