//! `doctor`, and the pending pods that `explain` refers to it.

use e2e::{Node, Outcome};
use serde_json::json;

use crate::{assert_only_the_version_fails, explain, says};

#[test]
fn the_doctor_follows_an_installation() {
    let node = Node::up_with(&["h100-r580"], &[("VRAMSHARE_CHART", "none")]);
    let before = ["fail version", "is on in the API server", "not installed", "ok runtime", "unknown driver"];
    assert_only_the_version_fails(says(&node, "doctor", &before));

    let install = |arguments: &[&str]| {
        Outcome::of(node.cluster("install").env_remove("VRAMSHARE_CHART").args(arguments), "").success();
    };
    install(&["--set", "driverRoot=/nowhere"]);
    says(&node, "doctor", &["fail daemon", "no working NVIDIA driver under /nowhere. fix: Set the chart's"]).failure();
    node.submit("early", json!({"limit": "1Gi", "capacity": "1Gi"}));
    says(&node, "explain early", &["wants 1Gi; no GPU is published"]);

    node.sh("kubectl delete -n vramshare daemonset/vramshare --cascade=foreground");
    node.end("early");
    install(&[]);
    says(&node, "doctor", &["ok daemon"]);
    node.run("first", json!({"limit": "1Gi"}));
    let after = [
        "is on in the scheduler",
        "ok admission vramshare-reserve",
        "ok admission vramshare-own-node",
        "ok admission vramshare-validate",
        "ok admission vramshare-count",
        "ok runtime",
        "ok cgroups",
        "ok daemon",
        "found under /run/nvidia/driver",
        "shared in interposer mode",
        "ok plugins",
    ];
    assert!(!assert_only_the_version_fails(says(&node, "doctor", &after)).contains("cannot be seen"));
    explain::a_pod_stopped_by_the_watchdog(&node);
    finds_other_plugins(&node);

    node.configure(|machine| machine.gpus[0].recovery_action = 1);
    says(&node, "doctor", &["fail gpus", "takes no new claims"]).failure();
    node.submit("late", json!({"limit": "1Gi"}));
    says(&node, "explain late", &["every GPU is tainted"]);
    says(&node, "top", &["! takes no new claims"]);

    node.sh("kubectl delete validatingadmissionpolicybinding vramshare-count");
    says(
        &node,
        "doctor",
        &["fail admission vramshare-count is not in force for this version, so a tenant can crash the scheduler"],
    );
}

fn finds_other_plugins(node: &Node) {
    let publish = |uuid: &str| {
        node.apply(&json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice", "metadata": {"name": "other"},
            "spec": {"driver": "gpu.nvidia.com", "nodeName": "gpu-node",
                "pool": {"name": "gpu-node", "generation": 1, "resourceSliceCount": 1},
                "devices": [{"name": "gpu-0", "attributes": {"uuid": {"string": uuid}}}]}}));
    };
    publish(&node.gpu(0));
    says(node, "doctor", &["the same GPUs are handed out by DRA driver gpu.nvidia.com"]).failure();
    publish("GPU-that-vramshare-does-not-publish");
    assert_only_the_version_fails(says(node, "doctor", &["ok plugins"]));

    let advertised = json!({"nvidia.com/gpu": "1"});
    let status = json!({"status": {"capacity": advertised, "allocatable": advertised}});
    node.call("PATCH", "/api/v1/nodes/gpu-node/status", &status).unwrap();
    says(node, "doctor", &["the same GPUs are handed out by a device plugin for nvidia.com/gpu"]).failure();
}

#[test]
fn the_doctor_finds_closed_gates() {
    let node = Node::up_with(&["h100"], &[("VRAMSHARE_CHART", "none"), ("VRAMSHARE_GATES", "")]);
    let closed = [
        "fail gates DRAConsumableCapacity is off in the API server",
        "--feature-gates=DRAConsumableCapacity=true",
        "DRADeviceTaints is off",
        "warn admission MutatingAdmissionPolicy is not served",
        "is off in the kubelet",
    ];
    says(&node, "doctor", &closed).failure();
    assert!(node.list(e2e::manifest::CLAIMS).is_empty());
}
