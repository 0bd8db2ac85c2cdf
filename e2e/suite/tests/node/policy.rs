//! The administrator's controls.

use e2e::{Node, assert_contains, eventually};
use serde_json::{Value, json};

use crate::{ENFORCEMENT, MEMORY, assert_undisturbed, cdi_text, let_the_watchdog_look, set_daemon_present};

const SHARES: &str = "/capacity/shares/value";

#[test]
fn the_policy_applies_live_and_harms_no_running_claim() {
    let node = Node::up_with(&["h100", "--set", "policy.maxSharesPerGpu=3,policy.maxLimitRatio=1.5"], &[]);
    node.wait_for_device(SHARES, "3");
    ["a", "b", "c"].iter().for_each(|name| node.run(name, json!({"request": "10Gi"})));
    assert_eq!(node.limits("a"), "10Gi/15Gi");
    node.submit("fourth", json!({"limit": "1Gi"}));
    node.wait_for_event("fourth", "cannot allocate all claims");
    node.end("c");
    node.wait_until_running("fourth");

    node.set_policy(json!({"maxSharesPerGpu": 1, "reservedMemory": "70Gi", "minRequest": "2Gi"}));
    node.wait_for_device(MEMORY, "21Gi");
    node.wait_for_device(SHARES, "3");
    node.wait_for_device("/capacity/memory/requestPolicy/validRange/min", "2Gi");
    node.wait_for_limits("a", "10Gi/10Gi");
    assert!(node.allocates("a", "10Gi"));
    assert_undisturbed(&node, "a");
    node.end_all();
    node.wait_for_device(MEMORY, "10Gi");
    node.wait_for_device(SHARES, "1");

    node.run("whole", json!({}));
    node.set_policy(json!({"reservedMemory": 0, "maxSharesPerGpu": 5}));
    node.wait_for_device(SHARES, "5");
    node.wait_for_device(MEMORY, "10Gi");
    node.end("whole");
    node.wait_for_device(MEMORY, "80Gi");

    let spec = json!({"priority": 1, "nodeSelector": {"pool": "quiet"}, "excludeGpus": ["00000000:1A:00.0"]});
    node.apply(&json!({"apiVersion": "vramshare.io/v1alpha1", "kind": "GpuSharingPolicy", "metadata": {"name": "quiet"}, "spec": spec}));
    node.wait_for_device(SHARES, "5");
    node.sh("kubectl label node gpu-node pool=quiet");
    eventually("the GPU is excluded", || node.devices().is_empty());
    node.sh("kubectl delete gpusharingpolicy quiet");
    node.wait_for_device(SHARES, "5");
    assert_eq!(node.list("/api/v1/namespaces/vramshare/pods")[0]["status"]["containerStatuses"][0]["restartCount"], 0);
}

#[test]
fn the_kill_switch_lifts_limits_and_switching_back_restores_them() {
    let node = Node::up("h100");
    node.run("before", json!({"limit": "4Gi"}));

    node.set_policy(json!({"enforcement": "Off"}));
    node.wait_for_device(ENFORCEMENT, "off");
    node.wait_for_event("gpu-node", "EnforcementOff");
    node.wait_for_limits("before", "unset");
    let mut over = node.workload("before", &[]).holding("40Gi");
    node.run("during", json!({"limit": "70Gi"}));
    assert!(!cdi_text(&node, "during").contains("hook") && !cdi_text(&node, "before").contains("hook"));
    node.submit("counted", json!({"limit": "10Gi"}));
    node.wait_for_event("counted", "cannot allocate all claims");
    let_the_watchdog_look(&node);
    assert_eq!(over.ask("free"), "freed");

    node.set_policy(json!({"enforcement": "Auto"}));
    node.wait_for_limits("before", "4Gi/4Gi");
    node.wait_for_limits("during", "70Gi/70Gi");
    node.wait_for_event("gpu-node", "EnforcementOn");
    eventually("the container is known by name", || {
        node.daemon_page("/usage").contains(r#""pod":"during","container":"main""#)
    });
    ["before", "during"].iter().for_each(|pod| assert_undisturbed(&node, pod));

    node.upgrade(&["--set", "extraEnv[0].name=CUDA_DISABLE_CONTROL_DP,extraEnv[0].value=true"]);
    node.wait_for_device(ENFORCEMENT, "off");
    node.wait_for_limits("during", "unset");
    drop(over);
    node.restart("before");
    assert_eq!(node.limits("before"), "unset");
    node.upgrade(&["--reset-values"]);
    node.wait_for_limits("before", "4Gi/4Gi");
    node.end_all();
}

#[test]
fn a_daemon_that_restarts_without_the_api_server_keeps_the_last_policy() {
    let node = Node::up("h100");
    node.run("pod", json!({"request": "8Gi"}));
    node.set_policy(json!({"maxLimitRatio": 2}));
    node.wait_for_limits("pod", "8Gi/16Gi");
    let (cgroup, spec) = (node.cgroup("pod").unwrap(), node.cdi_file(&node.uid("pod")));
    set_daemon_present(&node, false);
    node.service("stop", "apiserver");

    std::fs::remove_file(&spec).unwrap();
    node.service("start", "daemon");
    eventually("the CDI file is back", || spec.exists());
    let written: Value = std::fs::read_to_string(&spec).unwrap().parse().unwrap();
    assert_eq!(written["devices"][0]["annotations"]["vramshare.io/limit"], "16Gi");
    let_the_watchdog_look(&node);
    assert_eq!(node.cgroup_limits(&cgroup, 0), "8Gi/16Gi");
}

#[test]
fn where_no_limit_can_be_enforced_gpus_are_whole() {
    let node = Node::up("h100-r580");
    node.wait_for_device("/attributes/driverVersion/version", "580.159.4");
    node.run("sharing", json!({"limit": "4Gi"}));
    node.set_policy(json!({"enforcement": "Cgroup"}));
    node.wait_for_device("/taints/0/effect", "NoSchedule");
    node.wait_for_device("/allowMultipleAllocations", true);
    node.restart("sharing");
    assert!(!node.allocates("sharing", "5Gi"));
    node.end("sharing");

    node.set_policy(json!({"enforcement": "Auto"}));
    node.configure(|machine| machine.driver_version = "470.256.02".into());
    node.wait_for_device("/attributes/driverVersion/version", "470.256.2");
    let device = &node.devices()[0];
    assert!(device.pointer(ENFORCEMENT).unwrap() == "none" && device["capacity"].is_null(), "{device:#}");
    node.wait_for_event("gpu-node", "the interposer does not know driver 470.256.02");

    let claim = node.allocate_share("limited", &node.gpu(0), "4Gi");
    assert_contains(&node.prepare(&claim).unwrap_err(), "no limit can be enforced");
    node.end("limited");
    node.run("whole", json!({}));
    assert!(node.allocates("whole", "80Gi"));
    node.end_all();
}
