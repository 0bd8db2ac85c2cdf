//! Asks the daemons how much memory is in use.

use std::collections::{BTreeSet, HashMap};

use futures::future::join_all;
use vramshare_api::report::NodeUsage;

use crate::cluster::{Cluster, MAX_PROXIED_NODES};
use crate::daemons::{self, DaemonPod};
use crate::text;

#[derive(Default)]
pub struct LiveUse {
    pub by_node: HashMap<String, NodeUsage>,
    /// Says why any node is missing.
    pub note: Option<String>,
}

impl LiveUse {
    pub async fn load(cluster: &Cluster, nodes: BTreeSet<&str>) -> Self {
        if nodes.is_empty() {
            return Self::default();
        }
        if nodes.len() > MAX_PROXIED_NODES {
            return Self::left_out(&format!("above {MAX_PROXIED_NODES} nodes; choose one with --node"));
        }
        let only_node = if nodes.len() == 1 { nodes.first().copied() } else { None };
        let daemons = match daemons::list(cluster, only_node).await {
            Ok(daemons) => daemons,
            Err(refusal) => return Self::left_out(&format!("because {}", refusal.of("list the daemons' pods"))),
        };
        let answers = join_all(nodes.iter().map(async |&node| (node, ask(cluster, &daemons, node).await))).await;

        let mut by_node = HashMap::new();
        let mut silent_nodes = Vec::new();
        let mut reasons = Vec::new();
        for (node, answer) in answers {
            match answer {
                Ok(usage) => {
                    by_node.insert(node.to_owned(), usage);
                }
                Err(reason) => {
                    silent_nodes.push(node);
                    reasons.push(reason);
                }
            }
        }
        let note = reasons.first().map(|why| format!("Use is left out for {}: {why}.", text::some_of(&silent_nodes)));
        Self { by_node, note }
    }

    fn left_out(why: &str) -> Self {
        Self { by_node: HashMap::new(), note: Some(format!("Use is left out {why}.")) }
    }
}

/// Asks the daemon that does the node's work.
async fn ask(cluster: &Cluster, daemons: &HashMap<String, Vec<DaemonPod>>, node: &str) -> Result<NodeUsage, String> {
    let Some(daemon) = daemons.get(node).and_then(|pods| pods.first()) else {
        return Err("no daemon runs there".into());
    };
    daemon.usage(cluster).await.map_err(|refusal| refusal.of("reach the daemon by pods/portforward"))
}
