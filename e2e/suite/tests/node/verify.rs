//! `vramshare verify`, through each of the ways to run it.

use e2e::{Node, assert_contains, eventually};
use serde_json::{Value, json};

use crate::ENFORCEMENT;

fn words(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

fn wait_until_cleaned_up(node: &Node) {
    eventually("the pod, its template and its claim have gone", || {
        !node.sh("kubectl get pods,resourceclaimtemplates,resourceclaims -A").contains("vramshare-verify-")
    });
}

#[test]
fn it_passes_in_both_modes_and_fails_where_nothing_is_enforced() {
    let node = Node::up("h100");
    let report: Value = node.sh("kubectl vram verify --node gpu-node -o json").parse().unwrap();
    let results: Vec<&Value> = report["checks"].as_array().unwrap().iter().map(|check| &check["result"]).collect();
    assert_eq!(results, [&json!("passed"); 8], "{report:#}");
    assert_eq!([&report["process"]["charged"], &report["context"]["charged"]], ["0", "512Mi"]);

    node.set_policy(json!({"enforcement": "Interposer"}));
    node.wait_for_device(ENFORCEMENT, "interposer");
    node.sh("kubectl label namespace default pod-security.kubernetes.io/enforce=restricted");
    let text = words(&node.sh("kubectl vram verify -n default --limit 2Gi"));
    for finding in [
        "limit 2Gi, with the interposer",
        "ok plain memory refused after 1280Mi",
        "ok managed memory 512Mi were allowed and not counted",
        "ok cost of a context 512Mi of the GPU, and 512Mi of the limit",
    ] {
        assert_contains(&text, finding);
    }

    let not_run = |arguments: &str| {
        let outcome = node.try_sh(&format!("kubectl vram verify {arguments}"), "");
        assert_eq!(outcome.code, 2, "{}", outcome.text);
        words(&outcome.text)
    };
    assert_contains(&not_run("--node elsewhere"), "vramshare does not run on node elsewhere");
    assert_contains(&not_run("--limit 100Gi --timeout 3s"), "100Gi");
    assert_contains(&node.try_sh("vramshare verify", "").failure(), "this container has no limit");
    wait_until_cleaned_up(&node);

    assert_contains(&node.sh("helm test -n vramshare vramshare --logs"), "The limit is seen, holds and is given back.");
    node.set_policy(json!({"enforcement": "Off"}));
    node.wait_for_device(ENFORCEMENT, "off");
    let failed = node.try_sh("kubectl vram verify", "");
    assert_eq!(failed.code, 1, "{}", failed.text);
    assert_contains(&words(&failed.text), "FAILED exported memory 4098Mi were granted under a limit of 4Gi");
    node.try_sh("helm test -n vramshare vramshare", "").failure();
}

#[test]
fn on_the_real_libraries_it_runs_all_that_needs_no_context() {
    let node = Node::up("real-r550");
    let outcome = node.try_sh("kubectl vram verify", "");
    assert_eq!(outcome.code, 2, "{}", outcome.text);
    for finding in [
        "NVIDIA driver 550.",
        "ok limit is seen CUDA shows a GPU of 4Gi",
        "ok virtual memory refused after 3840Mi",
        "ok exported memory refused after 3840Mi",
        "ok end of a process",
        "ok cost of a process 0 of the GPU, and 256Mi of the limit",
        "NOT RUN plain memory cuDevicePrimaryCtxRetain failed with CUDA_ERROR_NOT_SUPPORTED",
    ] {
        assert_contains(&words(&outcome.text), finding);
    }
    wait_until_cleaned_up(&node);
}

/// No real libraries of r615 can be had, so this half of the rehearsal runs on the stand-ins.
#[test]
fn gpu_check_passes_its_node_half_with_cgroup_limits() {
    let node = Node::up_bare("h100");
    let script = "install -D /dev/stdin /run/bin/nvidia-smi; e2e/gpu-check/pack /run/pack
        PATH=/run/bin:$PATH OUT=/run/out /run/pack/run --only node --eviction";
    let printed = node.try_sh(script, "#!/bin/sh\nexec python3 e2e/nvml/nvidia_smi.py \"$@\"").text;
    for finding in [
        "ok discovery: 1 GPUs agree with nvidia-smi",
        "ok process list: 4608Mi listed, 4608Mi in use",
        "ok cgroup limit: a process with its context takes 512Mi of the GPU and is charged 512Mi",
        "ok managed memory makes way",
    ] {
        assert_contains(&words(&printed), finding);
    }
}
