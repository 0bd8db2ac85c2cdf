//! A privileged pod is given every device of the node, and must still use only its claims' GPUs.

use e2e::manifest::{self, PODS};
use e2e::{Node, assert_contains};
use serde_json::json;

use crate::{assert_undisturbed, wait_until_stopped};

/// A runtime passes on no links, so this puts device nodes in their place.
fn node_with_device_nodes(profile: &str) -> Node {
    let node = Node::up(profile);
    node.sh("for link in /dev/nvidia*; do [ ! -e $link ] || cp -a --remove-destination $(readlink $link) $link; done");
    node
}

fn run_privileged(node: &Node, name: &str, claims: &[&str]) {
    let mut pod = manifest::pod(name, claims);
    pod["spec"]["containers"][0]["securityContext"] = json!({"privileged": true});
    node.create(PODS, &pod);
    node.wait_until_running(name);
}

#[test]
fn it_uses_its_own_gpus_and_cannot_keep_anothers_memory() {
    let node = node_with_device_nodes("h100x8");
    for (claim, gpu, memory) in [("owner", 0, "40Gi"), ("first", 5, "4Gi"), ("second", 6, "2Gi")] {
        node.allocate_share(claim, &node.gpu(gpu), memory);
    }
    node.create(PODS, &manifest::pod("owner", &["owner"]));
    run_privileged(&node, "privileged", &["first", "second"]);
    node.wait_until_running("owner");
    assert!(node.allocates("privileged", "4Gi") && !node.allocates("privileged", "70Gi"));
    assert!(node.allocates("privileged", &format!("2Gi --gpu {}", node.gpu(6))));
    assert_eq!(node.exec("privileged", &format!("gpu-alloc 1Gi --gpu {}", node.gpu(0))).code, 2);
    node.sh(&format!("gpu-alloc 1Gi --gpu {}", node.gpu(0)));

    node.exec("privileged", &format!("umount /dev/nvidia{}", node.machine().gpus[0].minor)).success();
    let trespasser = node.workload("privileged", &["--gpu", &node.gpu(0)]).holding("70Gi");
    assert_contains(&wait_until_stopped(&node, "privileged"), "None of its claims has this GPU");
    assert!(node.allocates("owner", "40Gi"));
    assert_undisturbed(&node, "owner");
    drop(trespasser);
    node.end_all();
}

#[test]
fn the_real_libraries_see_only_its_own_gpu_also_where_that_is_whole() {
    let node = node_with_device_nodes("real-r550");
    let result = manifest::share(
        "gpu",
        &node.gpu(1),
        &node.devices()[0]["capacity"]["memory"]["value"].to_string().replace('"', ""),
    );
    node.runtime.block_on(node.allocate("whole", manifest::devices(json!({})), json!([result])));
    run_privileged(&node, "privileged", &["whole"]);
    let listed = node.exec("privileged", "nvidia-smi --query-gpu=uuid --format=csv,noheader").success();
    assert_eq!(listed.trim(), node.gpu(1));
    let workload = node.workload("privileged", &["--cuda"]).holding("50Gi");
    node.sh(&format!("gpu-alloc 50Gi --gpu {} && ! gpu-alloc 50Gi --gpu {}", node.gpu(0), node.gpu(1)));
    drop(workload);
    node.exec("privileged", &format!("gpu-alloc 1Gi --cuda --gpu {}", node.gpu(0))).failure();
    node.end_all();
}
