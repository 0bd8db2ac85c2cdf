//! The interposer in real pods, on a driver without cgroup limits.

use std::fs;

use e2e::manifest::{self, CLAIMS, PODS, container};
use e2e::{Node, assert_contains, eventually};
use serde_json::json;

use crate::{ENFORCEMENT, assert_undisturbed, cdi_text, let_the_watchdog_look, set_daemon_present, wait_until_stopped};

fn total_seen(node: &Node, target: &str) -> String {
    node.exec(target, "gpu-alloc --info").text.split(' ').nth(1).unwrap_or_default().into()
}

#[test]
fn limits_hold_for_any_user_and_across_processes() {
    let node = Node::up("h100-r580");
    node.wait_for_device(ENFORCEMENT, "interposer");
    node.run("whole", json!({}));
    node.exec("whole", "[ ! -e /etc/ld.so.preload ] && gpu-alloc 80Gi").success();
    node.end("whole");

    let claims = [
        ("locked", json!({"limit": "4Gi"})),
        ("halves", json!({"limit": "8Gi", "consumers": 2})),
        ("extra", json!({"limit": "2Gi"})),
    ];
    claims
        .into_iter()
        .for_each(|(name, fields)| drop(node.create(CLAIMS, &manifest::claim(name, manifest::devices(fields)))));
    let mut pod = manifest::pod("locked", &["locked"]);
    pod["spec"]["containers"][0]["securityContext"] = json!({"runAsUser": 12345, "readOnlyRootFilesystem": true,
        "allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}});
    node.create(PODS, &pod);
    let mut pod = manifest::pod("halves", &["halves", "extra"]);
    pod["spec"]["containers"] = json!([container("main", &["halves", "extra"]), container("other", &["halves"])]);
    node.create(PODS, &pod);
    ["locked", "halves/main", "halves/other"].iter().for_each(|target| node.wait_until_running(target));
    node.sh("cdi-check /run/cdi/*.json");

    assert_eq!(
        ["locked", "halves/main", "halves/other"].map(|target| total_seen(&node, target)),
        ["4096", "6144", "4096"]
    );
    let script =
        "gpu-alloc 3840Mi && ! env -i CUDA_VISIBLE_DEVICES=1 NVIDIA_GPU_MEMORY_LIMIT=80000 /bin/gpu-alloc 3841Mi";
    node.exec("locked", script).success();
    let mut first = node.workload("halves", &[]).holding("4Gi");
    assert!(!node.allocates("halves/main", "2Gi") && node.allocates("halves/other", "3Gi"));
    assert_eq!(
        [first.ask("alloc 2Gi"), first.ask("free"), first.ask("alloc 5Gi")],
        ["out of memory", "freed", "granted"]
    );
    drop(first);

    assert_contains(&node.exec("halves", "cd /.vramshare/GPU-* && echo >limit").failure(), "Read-only");

    set_daemon_present(&node, false);
    node.restart("locked");
    node.exec("locked", script).success();
    set_daemon_present(&node, true);
    let limits = node.plugin_file(&format!("shares/{}/{}/limits", node.uid("locked"), node.gpu(0)));
    eventually("the ended container's files are removed", || fs::read_dir(&limits).unwrap().count() == 2);

    let bypass = node.workload("locked", &["--bypass"]).holding("10Gi");
    assert_contains(&wait_until_stopped(&node, "locked"), "It got round its limit");
    drop(bypass);
    assert_undisturbed(&node, "halves");
    node.end_all();
}

#[test]
fn borrowing_and_the_kill_switch_work_as_with_cgroups() {
    let node = Node::up("h100-r580");
    node.run("borrower", json!({"request": "10Gi"}));
    let mut borrower = node.workload("borrower", &[]).holding("60Gi");
    node.run("owner", json!({"limit": "40Gi"}));
    assert_contains(&wait_until_stopped(&node, "borrower"), "ceiling 40Gi");
    assert_eq!(borrower.ask("free"), "");
    eventually("it restarts under the current ceiling", || {
        node.exec("borrower", "gpu-alloc --info").text == "total 81920 free 40704\n"
    });

    let mut owner = node.workload("owner", &[]);
    assert_eq!(owner.ask("alloc 50Gi"), "out of memory");
    node.set_policy(json!({"enforcement": "Off"}));
    eventually("a running process's limit is lifted", || owner.ask("alloc 50Gi") == "granted");
    node.run("during", json!({"limit": "4Gi"}));
    assert!(!cdi_text(&node, "during").contains("libvramshare") && node.allocates("during", "20Gi"));
    assert_eq!(owner.ask("free"), "freed");

    node.set_policy(json!({"enforcement": "Auto"}));
    assert_contains(&node.wait_for_event("during", "RestartNeeded"), "not limited until it restarts");
    assert_eq!(owner.ask("alloc 50Gi"), "out of memory");
    let_the_watchdog_look(&node);
    assert_undisturbed(&node, "during");
    node.restart("during");
    assert!(!node.allocates("during", "20Gi"));

    node.set_policy(json!({"borrowing": "Idle"}));
    eventually("idle memory is lent", || node.allocates("borrower", "70Gi"));
    let borrower = node.workload("borrower", &[]).holding("70Gi");
    let owner = owner.holding("8Gi");
    node.wait_for_event("borrower", "when the GPU ran short");
    assert_eq!({ borrower }.ask("info"), "");
    drop(owner.holding("31Gi"));
    node.end_all();
}
