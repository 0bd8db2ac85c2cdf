//! Quotas, as a team sees them.

use e2e::manifest::{self, PODS};
use e2e::{Node, assert_contains, eventually, wait_for};
use serde_json::{Value, json};
use vramshare_api::quota::WAITING;

use crate::team::Team;
use crate::{MEMORY, REQUEST, dry_run, pod};

const LIMITS: &str = "limits.vramshare.io/memory";
const HAMI: &str = "limits.nvidia.com/gpumem";

pub fn pods_wait_in_order(node: &Node) {
    let team = Team::new(node, "order", json!({MEMORY: "8Gi"}));
    node.sh("kubectl create priorityclass urgent --value=10");
    team.create(&manifest::claim("shared", manifest::devices(json!({"limit": "8Gi", "consumers": 2}))));
    ["first", "second"].iter().for_each(|name| team.create(&manifest::pod(name, &["shared"])));
    team.wait_until_placed(&["first", "second"]);
    team.wait_for_use(MEMORY, "8Gi");

    let mut urgent = pod("urgent", json!({MEMORY: "4Gi"}));
    urgent["spec"]["priorityClassName"] = "urgent".into();
    for pod in [pod("a-older", json!({MEMORY: "4Gi"})), pod("b-newer", json!({MEMORY: "4Gi"})), urgent] {
        team.create(&pod);
        assert_contains(&node.wait_for_event(pod["metadata"]["name"].as_str().unwrap(), WAITING), "8Gi of the 8Gi");
    }
    the_wait_is_reported(node);

    team.kubectl("delete pods first second", &Value::Null).success();
    team.wait_until_placed(&["a-older", "urgent"]);
    team.set_quota(json!({MEMORY: "0"}));
    node.wait_for_event("b-newer", "allows 0 in all");
    assert_eq!(team.placed(), ["a-older", "urgent"]);
    node.call("DELETE", &team.path("resourcequotas/gpus"), &Value::Null).unwrap();
    team.wait_until_placed(&["a-older", "b-newer", "urgent"]);
    team.kubectl("delete pods --all", &Value::Null).success();
}

/// The output has each of these parts, however it is wrapped.
#[track_caller]
pub fn says(node: &Node, command: &str, parts: &[&str]) {
    let start = std::time::Instant::now();
    loop {
        let words = Vec::from_iter(node.try_sh(command, "").text.split_whitespace()).join(" ");
        let Some(part) = parts.iter().find(|part| !words.contains(*part)) else { return };
        assert!(start.elapsed() < e2e::PATIENCE, "{part:?} is not in:\n{words}");
    }
}

fn the_wait_is_reported(node: &Node) {
    const USE: &str = "Quota order/gpus: 8Gi of 8Gi used (vramshare.io/memory).";
    says(node, "kubectl describe quota -n order", &["vramshare.io/memory 8Gi 8Gi"]);
    says(node, "kubectl vram explain -n order urgent", &["fail quota It could take 4Gi", USE]);
    says(node, "kubectl vram top -A", &[USE]);
    says(node, "kubectl vram doctor", &["ok controller", "ok admission vramshare-convert"]);
}

pub fn limits_and_whole_gpus_count(node: &Node) {
    let team = Team::new(node, "limits", json!({LIMITS: "20Gi", HAMI: 100_000}));
    team.create(&pod("borrower", json!({MEMORY: "16Gi", REQUEST: "1Gi"})));
    team.wait_until_placed(&["borrower"]);
    team.wait_for_use(HAMI, "16384");
    let gpu = node.devices()[0]["capacity"]["memory"]["value"].as_str().unwrap().to_owned();
    team.create(&pod("unlimited", json!({REQUEST: "1Gi"})));
    for name in ["whole-1", "whole-2"] {
        team.create(&pod(name, json!({"nvidia.com/gpu": 1})));
    }
    for name in ["unlimited", "whole-1", "whole-2"] {
        assert_contains(&node.wait_for_event(name, WAITING), &format!("could take {gpu} of {LIMITS}"));
    }

    team.kubectl("delete pods unlimited borrower", &Value::Null).success();
    team.set_quota(json!({LIMITS: "1Ti"}));
    team.wait_until_placed(&["whole-1"]);
    node.wait_for_event("whole-2", HAMI);
    team.wait_for_use(LIMITS, &gpu);
    assert_eq!(team.gated(), ["whole-2"]);
    team.end_pods();

    // A GPU that is offered only whole publishes no capacity.
    node.set_policy(json!({"minRequest": "1Ti"}));
    node.wait_for_device("/capacity", Value::Null);
    team.create(&pod("exclusive", json!({"nvidia.com/gpu": 1})));
    team.wait_until_placed(&["exclusive"]);
    team.wait_for_use(LIMITS, &gpu);
    team.end_pods();
    node.set_policy(json!({"minRequest": null}));
    node.wait_for_device("/capacity/memory/value", gpu);
}

pub fn only_pods_that_need_the_controller_wait_for_it(node: &Node) {
    let team = Team::new(node, "outage", json!({MEMORY: "8Gi"}));
    node.scale_controller(0);
    team.create(&pod("gated", json!({MEMORY: "2Gi"})));
    team.create(&pod("plain", json!({})));
    node.create(PODS, &pod("converted", json!({MEMORY: "3Gi"})));
    node.run("claimed", json!({"limit": "1Gi"}));
    assert!(dry_run(node, &pod("whole", json!({"nvidia.com/gpu": 1}))).unwrap()["spec"]["schedulingGates"].is_null());
    team.wait_until_placed(&["plain"]);
    assert_eq!(team.gated(), ["gated"]);
    says(node, "kubectl vram explain converted", &["The vramshare controller makes it"]);
    says(node, "kubectl vram doctor", &["fail controller None leads"]);

    node.scale_controller(2);
    team.wait_until_placed(&["gated", "plain"]);
    node.wait_for_limits("converted", "3Gi/3Gi");
    node.sh("kubectl delete pods --all --wait=false");
    team.end_pods();
}

fn leader(node: &Node, other_than: &str) -> String {
    wait_for("another controller leads", || node.leader().filter(|leader| leader != other_than))
}

fn write_cgroup(node: &Node, pod: &str, file: &str, value: &str) {
    let write = |cgroup: std::path::PathBuf| std::fs::write(cgroup.join(file), value).is_ok();
    eventually("the controller runs", || node.controller_cgroup(pod).is_some_and(write));
}

/// No node suits the pods, so each keeps what it was granted, and any grant too many would show at the end.
pub fn a_burst_is_exact_across_crashes_and_hand_overs(node: &Node) {
    let team = Team::new(node, "burst", json!({MEMORY: "0"}));
    let burst = |round: usize| {
        team.set_quota(json!({MEMORY: format!("{}Gi", round * 20)}));
        let create = |index| {
            let mut pod = pod(&format!("pod-{round}-{index}"), json!({MEMORY: "2Gi"}));
            pod["spec"]["nodeSelector"] = json!({"no": "node"});
            let path = team.path("pods");
            async move { node.request("POST", &path, &pod).await.unwrap() }
        };
        node.runtime.block_on(futures::future::join_all((0..25).map(create)));
    };
    let first = leader(node, "");
    burst(1);
    write_cgroup(node, &first, "cgroup.kill", "1");
    burst(2);
    node.sh(&format!("kubectl delete pod -n vramshare --wait=false {first}"));
    let second = leader(node, &first);
    burst(3);
    // It wakes with a view from before its successor's grants.
    write_cgroup(node, &second, "cgroup.freeze", "1");
    burst(4);
    leader(node, &second);
    team.wait_for_use(MEMORY, "80Gi");
    write_cgroup(node, &second, "cgroup.freeze", "0");
    eventually("the deposed leader has ended", || {
        node.controller_status(&second)["containerStatuses"][0]["restartCount"] != 0
    });

    let count =
        |kind: &str, part: &str| node.list(&team.path(kind)).iter().filter(|it| it.to_string().contains(part)).count();
    eventually("40 of the 100 pods are released", || count("pods", r#""schedulingGates":[{"#) == 60);
    assert_eq!(count("resourceclaims", r#""controller.vramshare.io/grant":"#), 40);
    assert!(count("resourceclaims", r#""controller.vramshare.io/fenced":"#) > 0, "its patches could still land");
}
