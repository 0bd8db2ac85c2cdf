//! The daemons' pods, and their pages.

use std::collections::HashMap;

use k8s_openapi::api::core::v1::{Container, Pod};
use kube::ResourceExt;
use vramshare_api::report::{DAEMON_SELECTOR, HTTP_PORT_NAME, NodeUsage, USAGE_PATH};

use crate::cluster::{self, Answer, CORE, Cluster, Refusal};

pub struct DaemonPod {
    pub pod: Pod,
}

/// By node. During an upgrade a node has two, and the one that does the work comes first.
pub async fn list(cluster: &Cluster, node: Option<&str>) -> Answer<HashMap<String, Vec<DaemonPod>>> {
    let query = format!("labelSelector={DAEMON_SELECTOR}&{}", cluster::on_node("spec.nodeName", node));
    Ok(by_node(cluster.list(&format!("{CORE}/pods"), &query).await?))
}

fn by_node(mut pods: Vec<Pod>) -> HashMap<String, Vec<DaemonPod>> {
    // The oldest does the work until it is deleted.
    pods.sort_by_key(|pod| (pod.metadata.deletion_timestamp.is_some(), pod.creation_timestamp()));
    let mut daemons: HashMap<String, Vec<DaemonPod>> = HashMap::new();
    for pod in pods {
        let Some(spec) = &pod.spec else { continue };
        let Some(node) = spec.node_name.clone() else { continue };
        // Only a pod with the host's processes counts, since any tenant can put the label on a pod.
        if spec.host_pid == Some(true) {
            daemons.entry(node).or_default().push(DaemonPod { pod });
        }
    }
    daemons
}

impl DaemonPod {
    pub fn is_ready(&self) -> bool {
        let mut conditions = self.pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
        conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
    }

    /// The kubelet's reason for a container that does not run, such as `ImagePullBackOff`.
    pub fn waiting_reason(&self) -> Option<&str> {
        let containers = self.pod.status.as_ref()?.container_statuses.as_ref()?;
        containers.iter().find_map(|container| container.state.as_ref()?.waiting.as_ref()?.reason.as_deref())
    }

    pub fn driver_root(&self) -> Option<&str> {
        let mut variables = self.containers().flat_map(|container| container.env.iter().flatten());
        variables.find(|variable| variable.name == "VRAMSHARE_DRIVER_ROOT")?.value.as_deref()
    }

    pub async fn usage(&self, cluster: &Cluster) -> Answer<NodeUsage> {
        cluster::decode(&self.page(cluster, USAGE_PATH).await?)
    }

    pub async fn page(&self, cluster: &Cluster, path: &str) -> Answer<String> {
        let mut ports = self.containers().flat_map(|container| container.ports.iter().flatten());
        let Some(port) = ports.find(|port| port.name.as_deref() == Some(HTTP_PORT_NAME)) else {
            return Err(Refusal { code: None, message: "its pod has no HTTP port".into() });
        };
        cluster.page_inside(&self.pod, port.container_port as u16, path).await
    }

    fn containers(&self) -> impl Iterator<Item = &Container> {
        self.pod.spec.iter().flat_map(|spec| &spec.containers)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_node_keeps_all_its_daemons_with_the_working_one_first() {
        let pod = |name: &str, year: u32, deleted: Value, host_pid: bool| {
            let created = format!("{year}-01-01T00:00:00Z");
            let metadata = json!({"name": name, "creationTimestamp": created, "deletionTimestamp": deleted});
            let spec = json!({"nodeName": "node-0", "hostPID": host_pid, "containers": []});
            serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap()
        };
        let daemons = by_node(vec![
            pod("new", 2026, Value::Null, true),
            pod("leaving", 2024, json!("2026-01-01T00:00:00Z"), true),
            pod("working", 2025, Value::Null, true),
            pod("tenant", 2023, Value::Null, false),
        ]);
        let names: Vec<String> = daemons["node-0"].iter().map(|daemon| daemon.pod.name_any()).collect();
        assert_eq!(names, ["working", "new", "leaving"]);
    }
}
