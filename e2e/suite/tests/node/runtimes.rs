//! The main job under each container runtime, and in user namespaces.

use e2e::{Node, Sandbox, assert_contains, eventually};
use serde_json::json;

use crate::{ENFORCEMENT, set_daemon_present};

/// In both modes, a pod in each sandbox sees its limit and is held to it, also after a restart.
fn limits_hold(node: &Node, sandboxes: &[(&str, Sandbox)]) {
    for (setting, mode) in [("Cgroup", "cgroup"), ("Interposer", "interposer")] {
        node.set_policy(json!({"enforcement": setting}));
        node.wait_for_device(ENFORCEMENT, mode);
        let pods: Vec<_> = sandboxes.iter().map(|(name, sandbox)| (format!("{name}-{mode}"), *sandbox)).collect();
        for (pod, sandbox) in &pods {
            node.submit_in(*sandbox, pod, json!({"limit": "4Gi"}));
        }
        for (pod, sandbox) in &pods {
            node.wait_until_running(pod);
            assert_runs_in(node, pod, *sandbox);
            assert_is_limited(node, pod);
            assert_eq!(node.limits(pod), if mode == "cgroup" { "4Gi/4Gi" } else { "unset" });
            std::fs::write(node.cgroup(pod).unwrap().join("cgroup.kill"), "1").unwrap();
        }
        for (pod, _) in &pods {
            eventually("it has restarted", || node.container_status(pod)["restartCount"] == 1 && node.is_running(pod));
            assert_is_limited(node, pod);
        }
    }
    node.end_all();
}

#[track_caller]
fn assert_runs_in(node: &Node, pod: &str, sandbox: Sandbox) {
    let id = node.cgroup(pod).unwrap().file_name().unwrap().to_owned();
    assert_eq!(node.path("/run/containerd/crun/k8s.io").join(id).exists(), sandbox.crun);
    let is_mapped = !node.exec(pod, "cat /proc/self/uid_map").success().contains("4294967295");
    assert_eq!(is_mapped, sandbox.user_namespace);
}

#[track_caller]
fn assert_is_limited(node: &Node, pod: &str) {
    let mut workload = node.workload(pod, &[]);
    assert_contains(&workload.ask("info"), "total 4096");
    assert_contains(&workload.ask("alloc 4097Mi"), "out of memory");
    assert_eq!(workload.ask("alloc 3Gi"), "granted");
}

fn runtime_version(node: &Node) -> String {
    node.get("/api/v1/nodes/gpu-node")["status"]["nodeInfo"]["containerRuntimeVersion"].as_str().unwrap().into()
}

#[test]
fn limits_hold_under_crun_and_in_user_namespaces() {
    let node = Node::up("h100");
    assert_contains(&runtime_version(&node), "containerd://2.");
    // Under the GPU Operator the device nodes are only in the driver root.
    set_daemon_present(&node, false);
    node.sh("rm /dev/nvidia*; mknod /dev/nvidia-uvm c 1 3");
    set_daemon_present(&node, true);
    eventually("the daemon is ready", || node.daemon_page("/readyz") == "ok\n");
    limits_hold(
        &node,
        &[("crun", Sandbox::CRUN), ("runc-userns", Sandbox::RUNC_USERNS), ("crun-userns", Sandbox::CRUN_USERNS)],
    );
    let uvm = |root: &str| node.sh(&format!("stat -c '%t %T %a' {root}/dev/nvidia-uvm"));
    assert_eq!(uvm(""), uvm("/run/nvidia/driver"), "the node of an earlier driver is replaced");
}

#[test]
fn limits_hold_under_containerd_1_7() {
    let node = Node::up_with(&["h100"], &[("VRAMSHARE_CONTAINERD", "1.7")]);
    assert_contains(&runtime_version(&node), "containerd://1.7.");
    limits_hold(&node, &[("runc", Sandbox::RUNC)]);
}
