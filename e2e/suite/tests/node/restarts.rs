//! The kubelet, the node and the daemon coming back.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};

use e2e::manifest::{CLAIMS, PODS};
use e2e::{Node, Outcome, eventually};
use serde_json::{Value, json};
use vramshare_enforce::files::names_in;

use crate::{assert_undisturbed, set_daemon_present};

fn sockets(node: &Node) -> Vec<String> {
    let names = [node.plugin_file(""), node.path("/var/lib/kubelet/plugins_registry")].map(|it| names_in(&it).unwrap());
    names.concat().into_iter().filter(|name| name.ends_with(".sock")).collect()
}

#[test]
fn pods_keep_their_limits_through_a_kubelet_restart_and_a_reboot() {
    // With ResourceHealthStatus on, the 1.34 kubelet lists a device twice after it has prepared a claim again, and the
    // API server then refuses the pod's status.
    let node =
        Node::up_with(&["h100"], &[("VRAMSHARE_GATES", "DRAConsumableCapacity=true,MutatingAdmissionPolicy=true")]);
    node.run("survivor", json!({"request": "8Gi", "limit": "12Gi"}));
    let slice = node.slices()[0]["metadata"]["uid"].clone();
    node.service("stop", "kubelet");
    node.service("start", "kubelet");
    eventually("the deleted slice is back", || {
        node.slices().first().is_some_and(|new| new["metadata"]["uid"] != slice)
    });
    node.run("later", json!({"limit": "4Gi"}));
    assert_undisturbed(&node, "survivor");

    node.sh("kubectl get resourceslices -o json | sed 's/\"48\"/\"1\"/' | kubectl replace -f -");
    node.wait_for_device("/capacity/shares/value", "48");

    let stale = node.allocate_share("stale", &node.gpu(0), "60Gi");
    node.prepare(&stale).unwrap();
    let before = node.cgroup("survivor");
    Outcome::of(&mut node.cluster("reboot"), "").success();
    node.call("DELETE", &format!("{CLAIMS}/stale"), &Value::Null).unwrap();
    // The kubelet tries its pods before the daemon is back, and then waits a minute or more unless they change.
    eventually("the daemon is back", || node.daemon_page("/livez") == "ok\n");
    node.sh("kubectl annotate pods --all nudge=1");
    eventually("the pod is back", || node.cgroup("survivor").is_some_and(|cgroup| Some(cgroup) != before));
    node.wait_for_limits("survivor", "8Gi/12Gi");
    node.wait_for_limits("later", "4Gi/4Gi");
    node.run("successor", json!({"limit": "60Gi"}));
    assert_eq!(sockets(&node).len(), 2);
    node.end_all();

    set_daemon_present(&node, false);
    assert_eq!(sockets(&node), [""; 0], "a graceful stop removes the sockets");
}

#[test]
fn no_pod_is_placed_before_the_kubelet_knows_the_driver() {
    let node = Node::up("h100");
    set_daemon_present(&node, false);
    node.sh("kubectl delete resourceslices --all");
    node.submit("early", json!({"limit": "4Gi"}));
    node.service("freeze", "kubelet");
    node.service("start", "daemon");
    node.wait_for_device("/taints/0/key", vramshare_api::TAINT);
    std::thread::sleep(std::time::Duration::from_secs(2));
    assert_eq!(node.get(&format!("{PODS}/early"))["spec"]["nodeName"], Value::Null);

    node.service("thaw", "kubelet");
    node.wait_until_running("early");
    assert!(!node.events("early").iter().any(|event| event.contains("FailedPrepare")));
}

#[test]
fn an_upgrade_fails_no_pod_and_removes_no_file_in_use() {
    let node = Node::up("h100-r580");
    node.run("survivor", json!({"limit": "4Gi"}));
    // These stand for the files of an older release.
    let old_files = ["bin/vramshare-hook-old", "lib/libvramshare-old.so"].map(|name| node.plugin_file(name));
    old_files.iter().for_each(|path| fs::write(path, "").unwrap());

    let (is_done, overlapped) = (AtomicBool::new(false), AtomicBool::new(false));
    let churn = |lane: usize| {
        (0..).take_while(|_| !is_done.load(Ordering::Relaxed)).fold(0, |count, index| {
            let name = format!("churn-{lane}-{index}");
            node.run(&name, json!({"limit": "1Gi"}));
            assert!(!node.allocates(&name, "2Gi"));
            node.call("DELETE", &format!("{PODS}/{name}"), &Value::Null).unwrap();
            count + 1
        })
    };
    std::thread::scope(|scope| {
        let lanes = [scope.spawn(|| churn(0)), scope.spawn(|| churn(1))];
        let upgrades =
            scope.spawn(|| ["debug", "info"].map(|level| node.upgrade(&["--set", &format!("logLevel={level}")])));
        while !upgrades.is_finished() {
            overlapped.fetch_or(sockets(&node).len() == 4, Ordering::Relaxed);
            std::thread::sleep(std::time::Duration::from_millis(100));
        }
        is_done.store(true, Ordering::Relaxed);
        assert!(lanes.map(|lane| lane.join().unwrap()).iter().sum::<u32>() >= 4);
    });

    assert!(overlapped.into_inner());
    assert_eq!(
        node.list("/api/v1/namespaces/default/events?fieldSelector=type%3DWarning,involvedObject.kind%3DPod"),
        [Value::Null; 0]
    );
    assert_undisturbed(&node, "survivor");
    assert!(!node.allocates("survivor", "5Gi"));
    assert_eq!(sockets(&node).len(), 2);
    assert!(old_files.iter().all(|path| path.exists()), "a claim may still name them");
    node.end_all();
    eventually("the old files are gone", || old_files.iter().all(|path| !path.exists()));
}
