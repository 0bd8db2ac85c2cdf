//! Gathers what can be seen of the GPU nodes.

use std::collections::{BTreeMap, HashMap};

use futures::future::join_all;
use k8s_openapi::api::core::v1::{Event, Node};
use vramshare_api::DRIVER;

use super::node::{GpuNode, Pages};
use super::unseen::unseen;
use crate::cluster::{self, Answer, CORE, Cluster, MAX_PROXIED_NODES};
use crate::daemons::{self, DaemonPod};
use crate::finding::Finding;
use crate::gpus::ClusterGpus;
use crate::slices::Slice;

pub struct Survey {
    pub nodes: Answer<Vec<Node>>,
    pub cluster_gpus: ClusterGpus,
    daemons: Answer<HashMap<String, DaemonPod>>,
    other_slices: Answer<Vec<Slice>>,
    events: Answer<Vec<Event>>,
}

impl Survey {
    pub async fn load(cluster: &Cluster, node: Option<&str>) -> Self {
        let (nodes, of_name) = (format!("{CORE}/nodes"), cluster::on_node("metadata.name", node));
        let others = format!("spec.driver!={DRIVER}");
        let events = format!("{CORE}/namespaces/default/events");
        let ours = format!("fieldSelector=involvedObject.kind=Node,reportingComponent={DRIVER}");
        let (nodes, cluster_gpus, daemons, other_slices, events) = tokio::join!(
            cluster.list(&nodes, &of_name),
            ClusterGpus::load(cluster, node),
            daemons::list(cluster, node),
            Slice::list(cluster, &others),
            cluster.list(&events, &ours),
        );
        Self { nodes, cluster_gpus, daemons, other_slices, events }
    }

    /// What could not be listed.
    pub fn gaps(&self) -> Vec<Finding> {
        let lists = [
            ("nodes", "list nodes", self.nodes.as_ref().err()),
            ("gpus", "list ResourceSlices", self.cluster_gpus.gpus.as_ref().err()),
            ("daemon", "list the daemons' pods", self.daemons.as_ref().err()),
        ];
        lists.into_iter().filter_map(|(topic, action, refusal)| Some(unseen(topic, action, refusal?))).collect()
    }

    /// `keep_all` keeps nodes that show no sign of a GPU.
    pub async fn gpu_nodes(&self, cluster: &Cluster, is_installed: Option<bool>, keep_all: bool) -> Vec<GpuNode<'_>> {
        let mut by_name = BTreeMap::new();
        for node in self.nodes.iter().flatten() {
            let name = node.metadata.name.as_deref().unwrap_or_default();
            let facts = GpuNode {
                name,
                node,
                is_installed: is_installed == Some(true),
                daemon: self.daemons.as_ref().ok().map(|daemons| daemons.get(name)),
                gpus: self.cluster_gpus.gpus.is_ok().then(Vec::new),
                other_slices: self.other_slices.is_ok().then(Vec::new),
                events: Vec::new(),
                pages: Pages::default(),
            };
            by_name.insert(name, facts);
        }
        for gpu in self.cluster_gpus.gpus.iter().flatten() {
            by_name.entry(&gpu.node).and_modify(|node| node.gpus.get_or_insert_default().push(gpu));
        }
        for slice in self.other_slices.iter().flatten() {
            let name = slice.spec.node_name.as_deref().unwrap_or_default();
            by_name.entry(name).and_modify(|node| node.other_slices.get_or_insert_default().push(&slice.spec));
        }
        for event in self.events.iter().flatten() {
            let name = event.involved_object.name.as_deref().unwrap_or_default();
            by_name.entry(name).and_modify(|node| node.events.push(event));
        }

        let mut nodes: Vec<GpuNode> = by_name.into_values().filter(|node| keep_all || node.has_gpus()).collect();
        // Only the first nodes are asked, so those in trouble come first.
        nodes.sort_by_key(|node| node.daemon.flatten().is_none_or(DaemonPod::is_ready));
        join_all(nodes.iter_mut().take(MAX_PROXIED_NODES).map(async |node| node.pages = pages(cluster, node).await))
            .await;
        nodes
    }
}

async fn pages(cluster: &Cluster, node: &GpuNode<'_>) -> Pages {
    let daemon = node.daemon.flatten();
    let metrics = format!("{CORE}/nodes/{}/proxy/metrics", node.name);
    let (kubelet_metrics, readiness, usage) =
        tokio::join!(cluster.page(&metrics), async { Some(daemon?.page(cluster, "/readyz").await) }, async {
            daemon?.usage(cluster).await.ok()
        },);
    Pages { kubelet_metrics: Some(kubelet_metrics), readiness, usage }
}
