//! The daemons' pods, and their pages.

use std::collections::HashMap;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use vramshare_api::report::{DAEMON_SELECTOR, HTTP_PORT_NAME, NodeUsage, USAGE_PATH};

use crate::cluster::{self, Answer, CORE, Cluster, Refusal};

pub struct DaemonPod(pub Pod);

/// By node.
pub async fn list(cluster: &Cluster, node: Option<&str>) -> Answer<HashMap<String, DaemonPod>> {
    let query = format!("labelSelector={DAEMON_SELECTOR}&{}", cluster::on_node("spec.nodeName", node));
    let pods: Vec<Pod> = cluster.list(&format!("{CORE}/pods"), &query).await?;
    // Any tenant can put the label on a pod, but not give it the host's processes.
    let is_daemon = |pod: &Pod| pod.spec.as_ref().is_some_and(|spec| spec.host_pid == Some(true));
    let mut daemons: Vec<DaemonPod> = pods.into_iter().filter(is_daemon).map(DaemonPod).collect();
    // During an upgrade a node has two. The older one does the work until it leaves, and the last here wins.
    daemons
        .sort_by_key(|it| (it.0.metadata.deletion_timestamp.is_none(), std::cmp::Reverse(it.0.creation_timestamp())));
    Ok(daemons.into_iter().filter_map(|daemon| Some((daemon.0.spec.as_ref()?.node_name.clone()?, daemon))).collect())
}

impl DaemonPod {
    pub fn is_ready(&self) -> bool {
        let mut conditions = self.0.status.iter().flat_map(|status| status.conditions.iter().flatten());
        conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
    }

    pub fn variable(&self, name: &str) -> Option<&str> {
        let mut variables = self.0.spec.iter().flat_map(|spec| &spec.containers).flat_map(|it| it.env.iter().flatten());
        variables.find(|variable| variable.name == name)?.value.as_deref()
    }

    pub async fn usage(&self, cluster: &Cluster) -> Answer<NodeUsage> {
        cluster::decode(&self.page(cluster, USAGE_PATH).await?)
    }

    pub async fn page(&self, cluster: &Cluster, path: &str) -> Answer<String> {
        let mut ports = self.0.spec.iter().flat_map(|spec| &spec.containers).flat_map(|it| it.ports.iter().flatten());
        let port = ports.find(|port| port.name.as_deref() == Some(HTTP_PORT_NAME));
        let port = port.ok_or(Refusal { code: None, message: "its pod has no HTTP port".into() })?.container_port;
        let (namespace, name) = (self.0.namespace().unwrap_or_default(), self.0.name_any());
        cluster.page(&format!("{CORE}/namespaces/{namespace}/pods/{name}:{port}/proxy{path}")).await
    }
}
