//! A namespace with the quota `gpus`, and its tenant.

use e2e::{Node, Outcome, eventually};
use serde_json::{Value, json};
use vramshare_api::quota::GATE;

pub struct Team<'a> {
    pub node: &'a Node,
    pub name: &'a str,
}

impl<'a> Team<'a> {
    /// The user `tenant` may do anything there with pods and claims, and bind pods too.
    pub fn new(node: &'a Node, name: &'a str, hard: Value) -> Self {
        node.sh(&format!(
            "kubectl create namespace {name}
            kubectl -n {name} create role tenant --verb='*' \
                --resource=pods,pods/binding,resourceclaims,resourceclaimtemplates
            kubectl -n {name} create rolebinding tenant --role=tenant --user=tenant"
        ));
        let team = Self { node, name };
        eventually("pods can be made", || !node.get(&team.path("serviceaccounts/default")).is_null());
        node.create(&team.path("resourcequotas"), &json!({"metadata": {"name": "gpus"}, "spec": {"hard": hard}}));
        team.wait_for_use(hard.as_object().unwrap().keys().next().unwrap(), "0");
        team
    }

    pub fn path(&self, resource: &str) -> String {
        let group = if resource.starts_with("resourceclaim") { "apis/resource.k8s.io" } else { "api" };
        format!("/{group}/v1/namespaces/{}/{resource}", self.name)
    }

    /// Runs kubectl as the tenant.
    pub fn kubectl(&self, arguments: &str, input: &Value) -> Outcome {
        self.node.try_sh(&format!("kubectl --as=tenant -n {} {arguments}", self.name), &input.to_string())
    }

    #[track_caller]
    pub fn create(&self, object: &Value) {
        self.kubectl("create -f -", object).success();
    }

    #[track_caller]
    pub fn set_quota(&self, hard: Value) {
        self.node.call("PATCH", &self.path("resourcequotas/gpus"), &json!({"spec": {"hard": hard}})).unwrap();
    }

    #[track_caller]
    pub fn wait_for_use(&self, key: &str, amount: &str) {
        let used = || self.node.get(&self.path("resourcequotas/gpus"))["status"]["used"][key].clone();
        eventually(&format!("{} uses {amount} of {key}", self.name), || used() == amount);
    }

    /// The pods that have a node, by name.
    pub fn placed(&self) -> Vec<String> {
        self.pods(|spec| spec["nodeName"].is_string())
    }

    pub fn gated(&self) -> Vec<String> {
        self.pods(|spec| spec["schedulingGates"][0]["name"] == GATE)
    }

    #[track_caller]
    pub fn wait_until_placed(&self, names: &[&str]) {
        eventually(&format!("just {names:?} have a node"), || self.placed() == names);
    }

    fn pods(&self, is_wanted: impl Fn(&Value) -> bool) -> Vec<String> {
        let pods = self.node.list(&self.path("pods"));
        // The 1.34 scheduler sometimes refuses one of two pods that arrive together, and retries only on a change.
        if pods.iter().any(|pod| pod["status"]["conditions"][0]["reason"] == "Unschedulable") {
            self.node.sh("kubectl label --overwrite node gpu-node nudge=$RANDOM");
        }
        let wanted = pods.iter().filter(|pod| is_wanted(&pod["spec"]));
        wanted.map(|pod| pod["metadata"]["name"].as_str().unwrap().into()).collect()
    }

    /// Deletes its pods, and waits until nothing counts.
    #[track_caller]
    pub fn end_pods(&self) {
        self.node.call("DELETE", &self.path("pods"), &json!({"gracePeriodSeconds": 1})).unwrap();
        eventually("the pods have gone", || self.node.list(&self.path("pods")).is_empty());
        let used = || self.node.get(&self.path("resourcequotas/gpus"))["status"]["used"].clone();
        eventually("nothing counts", || used().as_object().unwrap().values().all(|amount| amount == "0"));
    }
}
