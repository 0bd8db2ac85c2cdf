//! The chart's admission policies and the CRD, on a real API server. A cluster is slow to start, so checks share one.

mod cases;
mod chart;
mod count;
mod lifecycle;
mod own_node;
mod policy;
mod quantities;
mod table;

use e2e::manifest::{self, CLAIMS};
use e2e::{Node, assert_contains, eventually};
use serde_json::{Value, json};

const TEMPLATES: &str = "/apis/resource.k8s.io/v1/namespaces/default/resourceclaimtemplates";
const CLASSES: &str = "/apis/resource.k8s.io/v1/deviceclasses";
/// An administrator's class, named in the chart's values.
const EXTRA_CLASS: &str = "big.example.com";

#[test]
fn admission_and_the_node_read_claims_alike() {
    let node = Node::up_with(&["h100", &format!("--set=admission.deviceClasses={{{EXTRA_CLASS}}}")], &[]);
    wait_for_validation(&node);
    wait_for_reservation(&node);
    table::claims_and_templates(&node);
    table::classes(&node);
    quantities::are_read_alike(&node);
    count::what_is_admitted_does_not_crash_the_scheduler(&node);
    count::is_refused_where_the_scheduler_mishandles_it(&node);
}

#[test]
fn objects_old_and_new_live_on_under_the_policies() {
    let node = Node::up_with(&["h100", "--set=admission.reserve=false,admission.validate=false"], &[]);
    lifecycle::create_old_objects(&node);
    lifecycle::apply_manifests_as_released(&node);
    node.upgrade(&["--set=extendedResource=true"]);
    wait_for_validation(&node);
    wait_for_reservation(&node);
    lifecycle::old_objects_can_be_updated_and_deleted(&node);
    lifecycle::manifests_can_be_applied_again(&node);
    lifecycle::a_copy_with_a_higher_limit_never_becomes_a_loan(&node);
    lifecycle::claims_made_by_kubernetes_pass(&node);
}

#[test]
fn the_chart_guards_a_cluster_that_cannot_mutate() {
    let node = Node::up_with(&["h100"], &[("VRAMSHARE_GATES", "DRAConsumableCapacity=true")]);
    wait_for_validation(&node);
    node.run("whole", json!({"limit": "8Gi"}));
    assert_contains(&node.wait_for_event("whole", "WholeGpuReserved"), "capacity.requests.memory: 8Gi");
    node.exec("whole", "gpu-alloc 7Gi").success();
    assert_eq!(node.exec("whole", "gpu-alloc 9Gi").code, 1);

    own_node::the_daemon_writes_only_for_its_node(&node, "whole");
    policy::mistakes_are_refused(&node);
    policy::what_is_stored_can_be_read(&node);
    node.end("whole");
    policy::the_chart_survives_the_kill_switch(&node);
    policy::an_equal_slice_is_not_written_again(&node);
    policy::off_needs_no_quotes(&node);
}

fn dry_run(node: &Node, collection: &str, object: &Value) -> Result<Value, String> {
    node.call("POST", &format!("{collection}?dryRun=All"), object)
}

fn try_claim(node: &Node, fields: Value) -> Result<Value, String> {
    dry_run(node, CLAIMS, &manifest::claim("trial", manifest::devices(fields)))
}

/// The API server takes up a policy some time after it is stored.
fn wait_for_validation(node: &Node) {
    eventually("claims are validated", || {
        try_claim(node, json!({"limit": 1})).is_err_and(|refusal| refusal.contains("vramshare-validate"))
    });
}

fn wait_for_reservation(node: &Node) {
    eventually("claims get a reservation", || {
        try_claim(node, json!({"limit": "1Gi"})).is_ok_and(|claim| reservations(&claim["spec"]["devices"]) == "1Gi")
    });
}

/// The `capacity.requests.memory` of each request and subrequest, or `-`, with spaces between them.
fn reservations(devices: &Value) -> String {
    let devices = serde_json::from_value(devices.clone()).unwrap();
    let requests = vramshare_api::claim::requests(&devices);
    let amounts = requests.iter().map(|request| Some(request.capacity?.get("memory")?.0.as_str()));
    Vec::from_iter(amounts.map(|amount| amount.unwrap_or("-"))).join(" ")
}

fn template(name: &str, devices: Value) -> Value {
    json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate", "metadata": {"name": name},
        "spec": {"spec": {"devices": devices}}})
}

fn class(name: &str, config: &Value) -> Value {
    json!({"apiVersion": "resource.k8s.io/v1", "kind": "DeviceClass", "metadata": {"name": name},
        "spec": {"config": [{"opaque": config["opaque"]}]}})
}
