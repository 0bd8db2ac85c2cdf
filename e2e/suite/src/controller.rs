//! The controller's pods.

use std::path::PathBuf;

use serde_json::Value;
use vramshare_api::quota::CONTROLLER;

use crate::{Node, eventually};

impl Node {
    pub fn controllers(&self) -> Vec<Value> {
        self.list(&format!("/api/v1/namespaces/vramshare/pods?labelSelector=app.kubernetes.io/name%3D{CONTROLLER}"))
    }

    #[track_caller]
    pub fn scale_controller(&self, replicas: usize) {
        self.sh(&format!("kubectl scale -n vramshare deployment/{CONTROLLER} --replicas={replicas}"));
        eventually("the controllers have come or gone", || self.controllers().len() == replicas);
    }

    /// The name of the pod that holds the Lease.
    pub fn leader(&self) -> Option<String> {
        let lease = self.get(&format!("/apis/coordination.k8s.io/v1/namespaces/vramshare/leases/{CONTROLLER}"));
        lease["spec"]["holderIdentity"].as_str().map(String::from)
    }

    pub fn controller_status(&self, pod: &str) -> Value {
        self.get(&format!("/api/v1/namespaces/vramshare/pods/{pod}"))["status"].take()
    }

    /// Where the cgroup of its container is visible here, if it is running.
    pub fn controller_cgroup(&self, pod: &str) -> Option<PathBuf> {
        self.cgroup_of(&self.controller_status(pod)["containerStatuses"][0])
    }
}
