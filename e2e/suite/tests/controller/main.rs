//! Shares in one line, and quotas. A cluster is slow to start, so checks share one.

mod admission;
mod evasion;
mod examples;
mod quotas;
mod team;
mod without_mutation;
mod workloads;

use e2e::manifest::{self, PODS};
use e2e::{Node, eventually};
use serde_json::{Value, json};

const MEMORY: &str = "vramshare.io/memory";
const REQUEST: &str = "vramshare.io/memory-request";

fn start() -> Node {
    let node = Node::up_with(&["h100", "--set=controller.enabled=true,hami=true,extendedResource=true"], &[]);
    eventually("pods are converted", || {
        dry_run(&node, &pod("probe", json!({MEMORY: "1Gi"}))).is_ok_and(|it| is_converted(&it))
    });
    eventually("pods are checked", || dry_run(&node, &pod("probe", json!({MEMORY: "1"}))).is_err());
    node
}

/// A pod whose container has these limits.
fn pod(name: &str, limits: Value) -> Value {
    let mut pod = manifest::pod(name, &[]);
    pod["spec"].as_object_mut().unwrap().remove("resourceClaims");
    pod["spec"]["containers"][0]["resources"] = json!({"limits": limits});
    pod
}

fn annotated(mut pod: Value, annotations: Value) -> Value {
    pod["metadata"]["annotations"] = annotations;
    pod
}

fn dry_run(node: &Node, pod: &Value) -> Result<Value, String> {
    node.call("POST", &format!("{PODS}?dryRun=All"), pod)
}

fn is_converted(pod: &Value) -> bool {
    pod["spec"]["resourceClaims"].is_array()
}

#[test]
fn a_pod_gets_a_share_with_one_line() {
    let node = &start();
    admission::shares_become_claims(node);
    admission::a_converted_pod_is_gated_in_any_order_of_policies(node);
    admission::other_pods_stay_as_they_are(node);
    admission::mistakes_are_refused_in_every_kind(node);
    admission::quotas_that_would_count_nothing_are_refused(node);
    workloads::containers_get_their_own_shares_and_can_be_applied_again(node);
    workloads::a_new_amount_is_a_rollout(node);
    examples::run(node);
    workloads::nothing_is_left(node);
    without_mutation::shares_are_refused_and_quotas_hold(node);
}

#[test]
fn a_quota_holds() {
    let node = &start();
    quotas::pods_wait_in_order(node);
    quotas::limits_and_whole_gpus_count(node);
    evasion::nothing_gets_a_tenant_more(node);
    quotas::only_pods_that_need_the_controller_wait_for_it(node);
    quotas::a_burst_is_exact_across_crashes_and_hand_overs(node);
}
