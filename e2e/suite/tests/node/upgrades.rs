//! One daemon taking over from another: a release's, a broken one, and one with a call in flight.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use e2e::manifest::CLAIMS;
use e2e::{Node, Outcome, assert_contains, eventually, programs};
use serde_json::{Value, json};
use vramshare_enforce::files::names_in;

use crate::{ENFORCEMENT, assert_undisturbed, cdi_text, let_the_watchdog_look, set_daemon_present};

/// The hook that a claim's CDI file runs.
fn hook_of(node: &Node, claim: &str) -> String {
    let spec: Value = cdi_text(node, claim).parse().unwrap();
    spec["containerEdits"]["hooks"][0]["path"].as_str().unwrap().rsplit('/').next().unwrap().into()
}

#[track_caller]
fn assert_restarts_with_its_limit(node: &Node, pod: &str) {
    node.restart(pod);
    assert!(node.allocates(pod, "3Gi") && !node.allocates(pod, "5Gi"), "{pod} lacks its limit of 4Gi");
}

fn upgrade_from_the_release_and_roll_back(profile: &str, mode: &str) {
    let released = programs().join("released");
    assert!(released.join("image.tar").exists(), "the release is not built; run `e2e/build released`");
    let node = Node::up_with(&[profile], &[("VRAMSHARE_CHART", "none")]);
    let helm = |arguments: &str| {
        node.sh(&format!("helm {arguments} -n vramshare"));
        node.wait_for_rollout();
    };
    // The release loses a cgroup limit if nothing holds the GPU open as its hook ends.
    node.configure(|machine| machine.gpus[0].persistent = true);
    node.sh(&format!("ctr -n k8s.io images import {}/image.tar", released.display()));
    let old_chart = released.join("source/deploy/helm/vramshare").display().to_string();
    // The release's schema lacks values that have come since.
    let values = "-f e2e/values.yaml --skip-schema-validation --set image.tag=released";
    helm(&format!("install vramshare {old_chart} --create-namespace {values}"));
    node.wait_for_device(ENFORCEMENT, mode);

    node.run("fixed", json!({"limit": "8Gi"}));
    node.run("borrower", json!({"request": "10Gi", "limit": "30Gi"}));
    node.run("old", json!({"limit": "4Gi"}));
    assert_eq!(hook_of(&node, "old"), "vramshare-hook");
    let mut fixed = node.workload("fixed", &[]).holding("4Gi");
    let mut borrower = node.workload("borrower", &[]).holding("20Gi");
    assert_eq!(fixed.ask("alloc 5Gi"), "out of memory", "the release has lost the limit before any upgrade");

    let upgrade_and_roll_back = || {
        node.sh("kubectl apply --server-side --force-conflicts -f crds/");
        helm(
            "upgrade vramshare deploy/helm/vramshare --reset-then-reuse-values --set image.tag=dev,controller.enabled=true",
        );
        eventually("the new daemon has taken the claim over", || hook_of(&node, "old") != "vramshare-hook");
        assert_restarts_with_its_limit(&node, "old");
        node.run("new", json!({"limit": "4Gi"}));
        let_the_watchdog_look(&node);
        assert_contains(&node.sh("vramshare inspect --driver-root /run/nvidia/driver"), "used 20Gi");

        helm("rollback vramshare");
        eventually("the old daemon has taken the claim back", || hook_of(&node, "new") == "vramshare-hook");
        ["old", "new"].iter().for_each(|pod| assert_restarts_with_its_limit(&node, pod));
        // The old watchdog lowers the borrower's ceiling, so it has read what the new one stored.
        node.run("last", json!({"limit": "40Gi"}));
        eventually("the borrower's ceiling has dropped", || node.daemon_page("/usage").contains(r#""ceiling":"24Gi""#));
    };
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let press_on_the_limits = scope.spawn(|| {
            let mut attempts = 0;
            while !is_done.load(Ordering::Relaxed) {
                assert_eq!([fixed.ask("alloc 5Gi"), borrower.ask("alloc 11Gi")], ["out of memory"; 2]);
                attempts += 1;
                std::thread::sleep(Duration::from_millis(50));
            }
            attempts
        });
        let outcome = scope.spawn(upgrade_and_roll_back).join();
        is_done.store(true, Ordering::Relaxed);
        outcome.unwrap();
        assert!(press_on_the_limits.join().unwrap() > 20);
    });

    drop((fixed.holding("3Gi"), borrower.holding("3Gi")));
    ["fixed", "borrower"].iter().for_each(|pod| assert_undisturbed(&node, pod));
    assert!(!node.events("gpu-node").iter().any(|event| event.contains("UnreadableRecord")));
    node.end_all();
}

/// The release knows cgroup limits only with the dmem controller.
#[test]
fn the_release_is_upgraded_and_rolled_back_with_cgroups() {
    upgrade_from_the_release_and_roll_back("h100-dmem", "cgroup");
}

#[test]
fn the_release_is_upgraded_and_rolled_back_with_the_interposer() {
    upgrade_from_the_release_and_roll_back("h100-r580", "interposer");
}

#[test]
fn a_broken_daemon_leaves_the_kubelet_and_its_files_to_the_working_one() {
    let node = Node::up("h100");
    // These stand for the files of the release that is arriving.
    let arriving = ["bin/vramshare-hook-next", "lib/libvramshare-next.so"].map(|name| node.plugin_file(name));
    for (pod, mistake, complaint) in [
        ("first", "driverRoot=/wrong", "no working NVIDIA driver under /wrong"),
        ("second", "driverSpec=/wrong.json", "cannot read the driver spec"),
    ] {
        Outcome::of(node.cluster("install").args(["--set", mistake]), "").success();
        eventually("doctor names the mistake", || {
            let outcome = node.try_sh("kubectl-vram doctor | tr -s ' \n' ' '", "");
            outcome.code != 0 && outcome.text.contains(complaint)
        });
        arriving.iter().for_each(|path| fs::write(path, "").unwrap());
        node.run(pod, json!({"limit": "4Gi"}));
        assert!(!node.events(pod).iter().any(|event| event.contains("FailedPrepare")));
        assert_eq!(names_in(&node.path("/var/lib/kubelet/plugins_registry")).unwrap().len(), 1);
        node.end(pod);
        assert!(arriving.iter().all(|path| path.exists()));
    }

    // Alone, the broken one registers and leads. It must make way when a working one comes back.
    let pods = node.list("/api/v1/namespaces/vramshare/pods");
    let working = pods.iter().find(|pod| pod["status"]["containerStatuses"][0]["ready"] == true).unwrap();
    node.sh(&format!("kubectl delete pod -n vramshare {}", working["metadata"]["name"]));
    node.wait_for_event("gpu-node", "no GPU takes new claims");
    node.service("start", "daemon");
    node.run("after-the-return", json!({"limit": "4Gi"}));
    node.service("stop", "daemon");

    node.upgrade(&["--set", "logLevel=debug"]);
    node.end_all();
    eventually("the files of other releases have gone", || arriving.iter().all(|path| !path.exists()));
}

#[test]
fn a_restart_does_not_cut_a_prepare_that_waits_for_a_borrower() {
    let node = Node::up("h100");
    node.run("borrower", json!({"request": "10Gi"}));
    let borrower = node.workload("borrower", &[]).holding("70Gi");
    node.submit("owner", json!({"limit": "40Gi"}));
    eventually("prepare has begun", || node.record_file(&node.uid("owner")).exists());

    let old_daemon = &node.list("/api/v1/namespaces/vramshare/pods")[0]["metadata"]["name"];
    let path = format!("/api/v1/namespaces/vramshare/pods/{}", old_daemon.as_str().unwrap());
    node.call("DELETE", &path, &Value::Null).unwrap();
    assert!(!node.is_running("owner"), "the borrower's grace ended before the restart began");
    node.wait_until_running("owner");
    eventually("the old daemon has gone", || node.get(&path).is_null());
    assert!(!node.events("owner").iter().any(|event| event.contains("FailedPrepare")));
    drop(borrower);
    node.end_all();
}

fn amounts_change_under_a_running_container(profile: &str) {
    let node = Node::up(profile);
    node.run("pod", json!({"request": "4Gi", "limit": "8Gi"}));
    let record = node.record_file(&node.uid("pod"));
    let set_limit = |from: &str, to: &str| {
        set_daemon_present(&node, false);
        let text = fs::read_to_string(&record).unwrap();
        fs::write(&record, text.replace(&format!("\"limit\": \"{from}\""), &format!("\"limit\": \"{to}\""))).unwrap();
        set_daemon_present(&node, true);
        node.wait_for_usage("/containers/0/ceiling", to);
        eventually("the CDI file shows it", || cdi_text(&node, "pod").contains(&format!("limit={to}")));
        let status = || node.get(&format!("{CLAIMS}/pod"))["status"]["devices"][0]["data"]["limit"].clone();
        eventually("the claim's status shows it", || status() == to);
    };
    let old_spec = cdi_text(&node, "pod");
    let mut running = node.workload("pod", &[]).holding("6Gi");
    assert_eq!(running.ask("alloc 6Gi"), "out of memory");

    set_limit("8Gi", "16Gi");
    drop(running.holding("6Gi"));
    set_limit("16Gi", "6Gi");
    assert!(node.allocates("pod", "5Gi") && !node.allocates("pod", "7Gi"));
    assert_undisturbed(&node, "pod");

    // Without the daemon, and from an outdated CDI file, it still restarts with the current amounts.
    set_daemon_present(&node, false);
    fs::write(node.cdi_file(&node.uid("pod")), old_spec).unwrap();
    node.restart("pod");
    assert!(node.allocates("pod", "5Gi") && !node.allocates("pod", "7Gi"));
}

#[test]
fn amounts_change_under_a_running_container_with_cgroups() {
    amounts_change_under_a_running_container("h100");
}

#[test]
fn amounts_change_under_a_running_container_with_the_interposer() {
    amounts_change_under_a_running_container("h100-r580");
}
