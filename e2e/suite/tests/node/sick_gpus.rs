//! A driver that is missing, stuck or replaced, and GPUs that fail.

use std::fs;

use e2e::{Node, assert_contains, eventually};
use serde_json::{Value, json};
use sim_driver::Call;
use vramshare_api::kubelet::health::v1::{self, HealthStatus, NodeWatchResourcesRequest};
use vramshare_api::kubelet::health::v1alpha1;

use crate::{MEMORY, assert_undisturbed, heal, inject, let_the_watchdog_look, set_daemon_present};

pub const TAINT: &str = "/taints/0/key";

pub fn wait_until_unready(node: &Node, reason: &str) {
    eventually(&format!("the daemon is unready: {reason}"), || node.daemon_page("/readyz").contains(reason));
    assert_eq!(node.daemon_page("/livez"), "ok\n");
}

#[test]
fn the_daemon_outlasts_a_missing_or_stuck_driver() {
    let node = Node::up("h100");
    let [first, second, third] =
        ["first", "second", "third"].map(|name| node.allocate_share(name, &node.gpu(0), "1Gi"));
    [&first, &second, &third].iter().for_each(|claim| drop(node.prepare(claim).unwrap()));

    set_daemon_present(&node, false);
    node.configure(|machine| machine.loaded = false);
    set_daemon_present(&node, true);
    wait_until_unready(&node, "cannot start NVML");
    assert_contains(&node.wait_for_event("gpu-node", "no GPU takes new claims"), "cannot start NVML");
    eventually("nothing is offered", || node.devices().is_empty());
    node.unprepare(&first).unwrap();

    set_daemon_present(&node, false);
    inject(&node, "Open", None, None);
    node.configure(|machine| machine.loaded = true);
    set_daemon_present(&node, true);
    node.unprepare(&second).unwrap();
    wait_until_unready(&node, "has not returned");
    let has_hook = || fs::read_to_string(node.cdi_file(&third.uid)).unwrap().contains("vramshare-hook");
    assert!(has_hook());
    node.set_policy(json!({"enforcement": "Off"}));
    eventually("the kill switch works without NVML", || !has_hook());
    node.set_policy(json!({"enforcement": "Auto"}));
    eventually("and so does switching back", has_hook);
    heal(&node);
    node.wait_for_device(MEMORY, "80Gi");
    node.unprepare(&third).unwrap();
    eventually("the daemon is ready", || node.daemon_page("/readyz") == "ok\n");

    // With no claim left, the driver can be unloaded under the running daemon.
    node.configure(|machine| machine.loaded = false);
    eventually("nothing is offered", || node.devices().is_empty());
    node.configure(|machine| (machine.loaded, machine.driver_version) = (true, "620.10.01".into()));
    node.wait_for_device("/attributes/driverVersion/version", "620.10.1");
    node.run("upgraded", json!({"limit": "4Gi"}));
    node.exec("upgraded", "[ -s /usr/lib64/libnvidia-ml.so.620.10.01 ] && ! gpu-alloc 5Gi").success();

    fs::remove_file(node.path("/run/nvidia/driver/dev/nvidia2")).unwrap();
    assert_contains(&node.prepare(&first).unwrap_err(), "device node /run/nvidia/driver/dev/nvidia2 is missing");
    fs::write(
        node.path("/run/nvidia/driver/cdi.json"),
        r#"{"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": []}"#,
    )
    .unwrap();
    wait_until_unready(&node, "the driver spec has no device node");
    node.configure(|_| ());
    node.prepare(&first).unwrap();
    node.unprepare(&first).unwrap();
    assert_undisturbed(&node, "upgraded");
    node.end_all();
}

#[test]
fn a_call_that_hangs_on_one_gpu_holds_up_no_other() {
    let node = Node::up("h100x8");
    let [stuck, other] = [0, 1].map(|index| node.allocate_share(&format!("gpu-{index}"), &node.gpu(index), "4Gi"));
    node.prepare(&stuck).unwrap();
    inject(&node, "Processes", Some(node.gpu(0)), None);

    node.create(e2e::manifest::PODS, &e2e::manifest::pod("pod", &[&other.name]));
    node.wait_until_running("pod");
    let cgroup = node.cgroup("pod").unwrap();
    let lift = Call::SetLimits { gpu: node.gpu(1), cgroup: node.cgroup_for_driver(&cgroup), soft: 0, hard: u64::MAX };
    node.driver::<()>(&lift).unwrap();
    eventually("the watchdog mends the other GPU", || node.cgroup_limits(&cgroup, 1) == "4Gi/4Gi");
    node.unprepare(&stuck).unwrap();
    node.prepare(&stuck).unwrap();

    node.configure(|machine| machine.gpus[0].lost = true);
    node.wait_for_device(TAINT, "gpu.vramshare.io/unavailable");
    assert_eq!(node.devices().iter().filter(|device| device["taints"].is_null()).count(), 7);
    heal(&node);
    node.unprepare(&stuck).unwrap();
    node.end_all();
}

/// The chart's default, with a script in place of nvidia-ctk.
#[test]
fn without_a_spec_file_the_toolkit_runs_and_is_kept_from_a_lost_gpu() {
    let node = Node::up_bare("h100x8");
    node.configure(|machine| machine.gpus[3].lost = true);
    let toolkit = "#!/bin/sh\necho \"$@\" >/run/arguments; cat /run/nvidia/driver/cdi.json";
    let start = "install -D /dev/stdin /run/toolkit/nvidia-ctk; echo hook >/run/toolkit/nvidia-cdi-hook
        PATH=/run/toolkit:$PATH setsid -f vramshare run --node-name gpu-node --driver-root /run/nvidia/driver &>/dev/null";
    node.try_sh(start, toolkit).success();
    let arguments = || fs::read_to_string(node.path("/run/arguments")).unwrap();
    eventually("the other GPUs are published", || node.devices().len() == 7);
    assert_contains(&arguments(), "--driver-root /run/nvidia/driver --dev-root /run/nvidia/driver");
    assert_contains(&arguments(), "--library-search-path /run/nvidia/driver/usr/lib64");
    assert_eq!((arguments().matches("--device-id=GPU-").count(), arguments().contains(&node.gpu(3))), (7, false));

    node.configure(|machine| machine.gpus[3].lost = false);
    eventually("all are published", || node.devices().len() == 8);
    assert!(!arguments().contains("--device-id"));

    let hook = node.path("/run/vramshare/bin/nvidia-cdi-hook");
    fs::remove_file(&hook).unwrap();
    eventually("the toolkit's hook is back", || hook.exists());

    // A toolkit that hangs or fails keeps new claims away, and is not taken for a lost GPU.
    for (script, complaint) in [("exec sleep 600", "did not end within 30s"), ("echo no >&2; exit 1", "failed: no")] {
        node.try_sh("install /dev/stdin /run/toolkit/nvidia-ctk", &format!("#!/bin/sh\n{script}")).success();
        node.configure(|machine| machine.gpus[3].lost = true);
        wait_until_unready(&node, complaint);
    }
    node.wait_for_device(TAINT, "gpu.vramshare.io/unavailable");
    let usage: Value = node.daemon_page("/usage").parse().unwrap();
    assert_eq!(usage["problems"][0]["kind"], "Toolkit");
    assert_eq!(usage.to_string().matches("the GPU is lost").count(), 1);
}

#[test]
fn running_pods_stay_healthy_when_the_drivers_package_is_replaced() {
    let node = Node::up("h100");
    node.run("pod", json!({"limit": "4Gi"}));
    let_the_watchdog_look(&node);
    let rename = |from, to| node.sh(&format!("cd /run/nvidia/driver/usr/lib64; mv {from} {to}"));
    rename("libnvidia-ml.so.1", "gone");
    node.wait_for_event("gpu-node", "files cannot be given to new containers");
    node.wait_for_device(TAINT, "gpu.vramshare.io/unavailable");
    let_the_watchdog_look(&node);
    assert_eq!(node.container_status("pod")["allocatedResourcesStatus"][0]["resources"][0]["health"], "Healthy");

    rename("gone", "libnvidia-ml.so.1");
    node.wait_for_device(TAINT, Value::Null);
    assert_undisturbed(&node, "pod");
}

#[test]
fn a_sick_gpu_is_tainted_and_reported_until_it_recovers() {
    let node = Node::up("h100");
    node.run("pod", json!({"limit": "4Gi"}));
    let wait_for_health = |health: &str| {
        eventually(&format!("the pod's status says {health}"), || {
            node.container_status("pod")["allocatedResourcesStatus"][0]["resources"][0]["health"] == health
        });
    };
    let raise = |xid| node.driver::<()>(&Call::RaiseXid { gpu: node.gpu(0), xid }).unwrap();
    wait_for_health("Healthy");
    let_the_watchdog_look(&node);
    let slices = node.slices();
    [13, 31, 43].into_iter().for_each(raise);
    let_the_watchdog_look(&node);
    assert_eq!(node.slices(), slices, "an application's Xid changes nothing");

    raise(48);
    node.configure(|machine| machine.gpus[0].recovery_action = 1);
    node.wait_for_device(TAINT, "gpu.vramshare.io/unavailable");
    node.wait_for_event("gpu-node", "fatal Xid 48");
    wait_for_health("Unhealthy");
    let channel = node.plugin().0;
    let reports = node.runtime.block_on(async {
        let mut new = v1::dra_resource_health_client::DraResourceHealthClient::new(channel.clone());
        let mut old = v1alpha1::dra_resource_health_client::DraResourceHealthClient::new(channel);
        let streams = [
            new.node_watch_resources(NodeWatchResourcesRequest {}).await,
            old.node_watch_resources(NodeWatchResourcesRequest {}).await,
        ];
        futures::future::join_all(
            streams.map(|stream| async { stream.unwrap().into_inner().message().await.unwrap().unwrap() }),
        )
        .await
    });
    for report in reports {
        assert_eq!(
            (report.devices[0].health(), &*report.devices[0].message),
            (HealthStatus::Unhealthy, "the GPU reported fatal Xid 48")
        );
    }
    node.submit("kept-away", json!({"limit": "4Gi"}));
    node.wait_for_event("kept-away", "FailedScheduling");

    node.configure(|machine| machine.gpus[0].recovery_action = 0);
    node.wait_for_device(TAINT, Value::Null);
    wait_for_health("Healthy");
    node.wait_until_running("kept-away");

    node.configure(|machine| machine.gpus[0].lost = true);
    node.wait_for_event("gpu-node", "the GPU is lost");
    wait_for_health("Unhealthy");
    node.configure(|machine| machine.gpus[0].lost = false);
    node.wait_for_device(TAINT, Value::Null);
    assert_undisturbed(&node, "pod");
    assert_eq!(node.limits("pod"), "4Gi/4Gi");
    node.end_all();
}
