//! One odd process or container shields no other, a blind watchdog says so, and a start waits for no lock.

use std::fs::{self, File};

use e2e::{Node, assert_contains, eventually};
use serde_json::json;
use sim_driver::{Call, Code};

use crate::{assert_undisturbed, heal, inject, set_daemon_present, wait_until_stopped};

#[track_caller]
fn wait_for_alarm(node: &Node, is_on: bool) {
    let series = format!("vramshare_gpu_watchdog_failing{{gpu=\"{}\"}} {}", node.gpu(0), u8::from(is_on));
    eventually(&series, || node.daemon_page("/metrics").contains(&series));
    let page = if is_on { format!("the watchdog cannot see or act on {}\n", node.gpu(0)) } else { "ok\n".into() };
    eventually("readiness says the same", || node.daemon_page("/readyz") == page);
}

fn processes(node: &Node) -> Vec<u32> {
    let listed: Vec<(u32, u64)> = node.driver(&Call::Processes { gpu: node.gpu(0) }).unwrap();
    listed.into_iter().map(|(pid, _)| pid).collect()
}

#[test]
fn odd_figures_from_nvml_shield_no_borrower_and_failing_ones_raise_the_alarm() {
    let node = Node::up("h100");
    node.configure(|machine| machine.uncharged_per_process = 200 << 20);
    node.run("borrower", json!({"request": "10Gi"}));
    let workers: Vec<_> = (0..8).map(|_| node.workload("borrower", &[]).holding("10Gi")).collect();
    node.wait_for_usage("/containers/0/used", "80Gi");
    let odd = processes(&node)[0];
    node.configure(|machine| machine.unmeasured = vec![odd]);
    node.run("owner", json!({"limit": "40Gi"}));
    assert_contains(&wait_until_stopped(&node, "borrower"), "it kept the memory");
    assert!(node.allocates("owner", "40Gi"));
    drop(workers);
    wait_for_alarm(&node, false);

    inject(&node, "Processes", None, Some(Code::Unknown));
    wait_for_alarm(&node, true);
    assert_contains(&node.wait_for_event("gpu-node", "WatchdogFailing"), "cannot list the processes");
    heal(&node);
    wait_for_alarm(&node, false);
    assert_undisturbed(&node, "owner");
    node.end_all();
}

#[test]
fn a_limit_that_cannot_be_set_and_a_failing_toolkit_shield_no_cheat() {
    let node = Node::up("h100-r580");
    node.run("stuck", json!({"request": "10Gi"}));
    node.run("cheat", json!({"limit": "4Gi"}));
    let inode = std::os::unix::fs::MetadataExt::ino(&node.cgroup("stuck").unwrap().metadata().unwrap());
    let limit = node.plugin_file(&format!("shares/{}/{}/limits/{inode}", node.uid("stuck"), node.gpu(0)));
    fs::remove_file(&limit).and_then(|()| fs::create_dir(&limit)).unwrap();
    node.submit("waiting", json!({"limit": "20Gi"}));
    node.wait_for_usage("/containers/0/ceiling", "56Gi");

    let bypass = node.workload("cheat", &["--bypass"]).holding("10Gi");
    assert_contains(&wait_until_stopped(&node, "cheat"), "It got round its limit");
    drop(bypass);
    wait_for_alarm(&node, true);
    assert_contains(&node.wait_for_event("gpu-node", "WatchdogFailing"), "cannot write");
    assert!(!node.is_running("waiting"), "the borrower could still take its memory");
    node.end("stuck");
    node.wait_until_running("waiting");

    set_daemon_present(&node, false);
    node.sh("echo garbage >/run/nvidia/driver/cdi.json");
    node.service("start", "daemon");
    let mut bypass = node.workload("waiting", &["--bypass"]).holding("30Gi");
    assert_contains(&wait_until_stopped(&node, "waiting"), "It got round its limit");
    assert_eq!(bypass.ask("info"), "");
}

#[test]
fn a_container_restarts_with_its_request_while_the_gpus_lock_is_held() {
    let node = Node::up("h100");
    node.run("fixed", json!({"limit": "8Gi"}));
    node.run("borrower", json!({"request": "10Gi"}));
    let lock = File::open(node.path(&format!("/run/vramshare/gpus/{}/lock", node.gpu(0)))).unwrap();
    lock.lock().unwrap();
    for pod in ["fixed", "borrower", "fixed"] {
        node.restart(pod);
    }
    assert_eq!([node.limits("fixed"), node.limits("borrower")], ["8Gi/8Gi", "10Gi/10Gi"]);
    assert!(!node.events("fixed").iter().any(|event| event.starts_with("Failed:")));
    // A container that has only arrived counts as its share's consumer.
    node.create(e2e::manifest::PODS, &e2e::manifest::pod("second", &["fixed"]));
    node.wait_for_event("second", "allows 1 container(s) at once");

    lock.unlock().unwrap();
    node.wait_for_limits("borrower", "10Gi/72Gi");
    node.end_all();
}
