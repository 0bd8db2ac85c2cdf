//! Hosts that are laid out or locked down in other ways.

use std::fs;
use std::process::Command;

use e2e::manifest::{self, PODS};
use e2e::{Node, Outcome, Sandbox, eventually, programs};
use serde_json::{Value, json};

use crate::sick_gpus::{TAINT, wait_until_unready};
use crate::{ENFORCEMENT, MEMORY, set_daemon_present};

fn wait_until_ready(node: &Node) {
    eventually("the daemon is ready", || node.daemon_page("/readyz") == "ok\n");
}

/// Waits until `doctor` gives this fix for a warning or failure under a topic.
#[track_caller]
fn wait_for_fix(node: &Node, topic: &str, part: &str) {
    eventually(&format!("doctor's fix for {topic} has {part:?}"), || {
        let report: Value = node.sh("kubectl vram doctor -o json || true").parse().unwrap();
        let findings = report["findings"].as_array().unwrap().iter().filter(|finding| finding["topic"] == topic);
        findings
            .filter(|it| it["level"] == "fail" || it["level"] == "warn")
            .any(|it| it["fix"].to_string().contains(part))
    });
}

#[track_caller]
fn assert_limits_a_pod(node: &Node, name: &str) {
    node.run(name, json!({"limit": "4Gi"}));
    assert!(node.allocates(name, "3Gi") && !node.allocates(name, "4097Mi"));
}

#[test]
fn the_driver_is_found_where_the_hosts_loader_finds_it() {
    let node = Node::up("h100");
    // As on Bottlerocket, but behind absolute links, and with an empty file in the usual place.
    node.sh("cd /run/nvidia/driver; mkdir -p etc sys-root/tesla usr/lib; mv usr/lib64/* sys-root/tesla
        ln -s /sys-root usr/lib/nvidia; touch usr/lib64/libnvidia-ml.so.1
        sed -i 's|driver/usr/lib64|driver/sys-root/tesla|g' cdi.json; ln -s /run/nvidia/driver /run/linked");
    wait_until_unready(&node, "no libnvidia-ml.so.1 under");
    wait_for_fix(&node, "driver", "driverRoot");

    node.sh("touch /dev/dxg");
    wait_until_unready(&node, "under WSL");
    wait_for_fix(&node, "driver", "Use a Linux machine");

    // The stand-in has no soname, so ldconfig lists it under the name of its file, and never of a symbolic link.
    node.sh("rm /dev/dxg; cd /run/nvidia/driver; ln -f sys-root/tesla/libnvidia-ml.so.{615*,1}
        /sbin/ldconfig -r . /usr/lib/nvidia/tesla");
    node.upgrade(&["--set", "driverRoot=/var/run/linked", "--set", "driverSpec=/var/run/linked/cdi.json"]);
    assert_limits_a_pod(&node, "pod");
}

#[test]
fn a_node_that_cannot_run_the_hook_offers_nothing() {
    let node = Node::up("h100");
    let restart_after = |script: &str| {
        set_daemon_present(&node, false);
        node.sh(script);
        set_daemon_present(&node, true);
    };
    restart_after("mount -o remount,bind,noexec /var/lib/kubelet");
    wait_until_ready(&node);
    assert_limits_a_pod(&node, "in-run");
    node.set_policy(json!({"enforcement": "Interposer"}));
    node.wait_for_device(ENFORCEMENT, "interposer");
    assert_limits_a_pod(&node, "with-the-library");

    restart_after("mount --bind -o noexec /run/vramshare /run/vramshare");
    wait_until_unready(&node, "is on a noexec mount");
    node.wait_for_device(TAINT, "gpu.vramshare.io/unavailable");
    for topic in ["daemon", "hook", "gpus"] {
        wait_for_fix(&node, topic, "hookDir");
    }

    node.sh("mkdir /var/lib/programs; touch /var/lib/programs/the-hosts-own");
    node.end_all();
    node.upgrade(&["--set", "hookDir=/var/lib/programs"]);
    assert_limits_a_pod(&node, "in-hook-dir");
    assert!(node.path("/var/lib/programs/the-hosts-own").exists());

    let hook = node.sh("echo -n /var/lib/programs/gpu.vramshare.io/bin/vramshare-hook-*");
    fs::write(node.path(&hook), "").unwrap();
    eventually("a damaged hook is installed again", || node.path(&hook).metadata().unwrap().len() > 0);

    // Only the host sees this mount, so only a trial in its root can fail.
    node.sh(&format!("mount --bind /bin/false {hook}"));
    wait_until_unready(&node, "the host cannot run the hook: the hook failed: exit status: 1");
    wait_for_fix(&node, "hook", "glibc 2.28");
    node.set_policy(json!({"enforcement": "Off"}));
    wait_until_ready(&node);
}

#[test]
fn the_hook_needs_nothing_of_the_host_but_glibc() {
    let headers = Outcome::of(Command::new("objdump").arg("-p").arg(programs().join("vramshare-hook")), "").success();
    let needed: Vec<&str> =
        headers.lines().filter_map(|line| line.trim().strip_prefix("NEEDED")).map(str::trim).collect();
    let of_glibc = |name: &&str| ["libc.", "libdl.", "libpthread.", "ld-linux"].iter().any(|it| name.starts_with(it));
    assert!(!needed.is_empty() && needed.iter().all(of_glibc), "{needed:?}");
}

/// Scripts stand in for the toolkit's hooks: the host's fails as 1.20.0 does, and the image's leaves a mark.
#[test]
fn a_pod_in_a_user_namespace_may_have_a_read_only_etc_nvidia() {
    let node = Node::up_bare("h100");
    let spec_file = node.path("/run/nvidia/driver/cdi.json");
    let mut spec: Value = fs::read_to_string(&spec_file).unwrap().parse().unwrap();
    spec["containerEdits"]["hooks"] = json!([
        {"hookName": "createContainer", "path": "/bin/false", "args": ["nvidia-ctk", "hook", "update-application-profile"]},
        {"hookName": "createContainer", "path": "/run/missing", "args": ["nvidia-cdi-hook", "update-ldcache"]},
    ]);
    fs::write(spec_file, spec.to_string()).unwrap();
    let install = "install -D /dev/stdin /run/toolkit/nvidia-cdi-hook; install -m 666 /dev/null /run/ran";
    node.try_sh(install, "#!/bin/sh\necho \"$@\" >/run/ran").success();
    let path = format!("/run/toolkit:{}", std::env::var("PATH").unwrap());
    Outcome::of(node.cluster("service").args(["start", "daemon"]).env("PATH", path), "").success();
    eventually("the kubelet knows the daemon", || node.daemon_page("/livez") == "ok\n");
    wait_until_unready(&node, "names the hook /run/missing, which the host cannot run");
    node.sh("ln -s /bin/true /run/missing");
    wait_until_ready(&node);

    node.sh("kubectl create configmap settings");
    let mut pod =
        Sandbox::RUNC_USERNS.around(manifest::pod("pod", &[&node.allocate_share("pod", &node.gpu(0), "4Gi").name]));
    pod["spec"]["volumes"] = json!([{"name": "settings", "configMap": {"name": "settings"}}]);
    pod["spec"]["containers"][0]["volumeMounts"] = json!([{"name": "settings", "mountPath": "/etc/nvidia"}]);
    node.create(PODS, &pod);
    node.wait_until_running("pod");
    assert_eq!(node.sh("cat /run/ran"), "update-application-profile\n");
}

#[test]
fn a_gpu_is_shared_only_in_the_default_compute_mode() {
    const EXCLUSIVE_PROCESS: u32 = 3;
    const PROHIBITED: u32 = 2;
    let node = Node::up("h100");
    let set_mode = |mode| node.configure(|machine| machine.gpus[0].compute_mode = mode);
    let first = node.allocate_share("first", &node.gpu(0), "4Gi");
    node.prepare(&first).unwrap();

    set_mode(EXCLUSIVE_PROCESS);
    node.wait_for_device(TAINT, "gpu.vramshare.io/unavailable");
    wait_for_fix(&node, "gpus", "nvidia-smi -c DEFAULT");
    node.unprepare(&first).unwrap();
    node.end("first");
    node.wait_for_device(TAINT, Value::Null);
    node.wait_for_device("/allowMultipleAllocations", Value::Null);
    node.wait_for_event("gpu-node", "offered only whole: its compute mode is EXCLUSIVE_PROCESS");
    wait_for_fix(&node, "gpus", "nvidia-smi -c DEFAULT");

    set_mode(PROHIBITED);
    node.wait_for_event("gpu-node", "takes no new claims: its compute mode is PROHIBITED");
    node.wait_for_device(TAINT, "gpu.vramshare.io/unavailable");
    set_mode(0);
    node.wait_for_device(TAINT, Value::Null);
    node.wait_for_device(MEMORY, "80Gi");
}
