//! Cgroup limits, where the driver's source differs from its documents.

use e2e::manifest::{self, CLAIMS, PODS};
use e2e::{Node, assert_contains, eventually};
use serde_json::json;
use sim_driver::Call;
use vramshare_api::Mib;

use crate::{ENFORCEMENT, MEMORY, let_the_watchdog_look, set_daemon_present};

const CONTAINERS: &str = "/sys/fs/cgroup/services/containerd";

/// Leaves the driver an entry of 1Gi, whose address the next cgroup gets.
fn leave_a_dead_limit(node: &Node) {
    let cgroup = "/sys/fs/cgroup/dead";
    node.configure(|machine| machine.gpus[0].persistent = true);
    // One for each cgroup that the driver could see first: a pod's, its sandbox's, and those that are already free.
    let cgroups: Vec<String> = (0..8).map(|index| format!("{cgroup}-{index}")).collect();
    node.sh(&format!("mkdir {}", cgroups.join(" ")));
    for cgroup in &cgroups {
        node.driver::<()>(&Call::SetLimits { gpu: node.gpu(0), cgroup: cgroup.into(), soft: 0, hard: 1 << 30 })
            .unwrap();
    }
    node.sh(&format!("rmdir {}", cgroups.join(" ")));
}

#[test]
fn no_container_inherits_the_limit_of_an_ended_one() {
    let node = Node::up("h100");
    leave_a_dead_limit(&node);
    let outside = "mkdir /sys/fs/cgroup/outside; echo $$ >/sys/fs/cgroup/outside/cgroup.procs; gpu-alloc 2Gi";
    assert_contains(&node.try_sh(outside, "").failure(), "out of memory");

    node.run("whole", json!({}));
    assert!(node.allocates("whole", "80Gi"));
    node.end("whole");

    // The daemon would otherwise take its own limit for the GPU's size.
    set_daemon_present(&node, false);
    leave_a_dead_limit(&node);
    set_daemon_present(&node, true);
    node.set_policy(json!({"enforcement": "Interposer"}));
    node.wait_for_device(ENFORCEMENT, "interposer");
    node.wait_for_device(MEMORY, "80Gi");
    leave_a_dead_limit(&node);
    node.run("interposed", json!({"limit": "8Gi"}));
    assert!(node.allocates("interposed", "7Gi") && !node.allocates("interposed", "8Gi"));

    node.set_policy(json!({"enforcement": "Off"}));
    node.wait_for_device(ENFORCEMENT, "off");
    leave_a_dead_limit(&node);
    node.run("unenforced", json!({"limit": "8Gi"}));
    eventually("the daemon has cleared it", || node.allocates("unenforced", "20Gi"));
    node.end_all();
}

#[test]
fn a_claim_without_a_limit_does_not_lift_that_of_another() {
    let node = Node::up("h100");
    node.sh("kubectl label namespace default resource.kubernetes.io/admin-access=true");
    let mut admin = manifest::devices(json!({"capacity": "1Gi"}));
    admin["requests"][0]["exactly"]["adminAccess"] = true.into();
    for (name, claims) in [("first", ["first", "first-admin"]), ("last", ["last-admin", "last"])] {
        node.create(CLAIMS, &manifest::claim(&format!("{name}-admin"), admin.clone()));
        node.create(CLAIMS, &manifest::claim(name, manifest::devices(json!({"limit": "4Gi"}))));
        node.create(PODS, &manifest::pod(name, &claims));
        node.wait_until_running(name);
    }
    // Without the daemon, nothing would mend it.
    set_daemon_present(&node, false);
    for name in ["first", "last"] {
        node.restart(name);
        assert_eq!(node.limits(name), "4Gi/4Gi");
    }
}

fn a_limit_that_would_not_be_charged_is_not_used(profile: &str, controller: &str) {
    let node = Node::up(profile);
    node.wait_for_device(ENFORCEMENT, "cgroup");
    node.run("pod", json!({"limit": "4Gi"}));
    assert!(node.allocates("pod", "4Gi") && !node.allocates("pod", "4097Mi"));

    set_daemon_present(&node, false);
    node.configure(|machine| machine.controller_ends_at = Some(CONTAINERS.into()));
    std::fs::write(node.cgroup("pod").unwrap().join("cgroup.kill"), "1").unwrap();
    node.wait_for_event("pod", &format!("cgroup lacks the {controller} controller"));

    set_daemon_present(&node, true);
    node.wait_for_device(ENFORCEMENT, "interposer");
    eventually("it starts under the interposer", || {
        node.exec("pod", "gpu-alloc 3840Mi && ! gpu-alloc 3841Mi").code == 0
    });
    node.end_all();
}

#[test]
fn without_the_misc_controller_the_interposer_takes_over() {
    a_limit_that_would_not_be_charged_is_not_used("h100", "misc");
}

#[test]
fn without_the_dmem_controller_the_interposer_takes_over() {
    a_limit_that_would_not_be_charged_is_not_used("h100-dmem", "dmem");
}

#[test]
fn a_limit_outlasts_the_last_user_of_its_gpu() {
    let node = Node::up("h100");
    assert!(!node.machine().gpus[0].persistent, "the daemon's trial leaves it as it was");
    node.run("pod", json!({"limit": "4Gi"}));
    set_daemon_present(&node, false);
    node.configure(|machine| machine.gpus[0].persistent = false);
    eventually("the driver has forgotten the limit", || node.limits("pod") == "unset");
    node.restart("pod");
    assert!(node.machine().gpus[0].persistent);
    assert!(node.allocates("pod", "4Gi") && !node.allocates("pod", "5Gi"));
}

#[test]
fn memory_from_before_the_limit_is_taken_out_of_it() {
    let node = Node::up("h100");
    node.set_policy(json!({"enforcement": "Off"}));
    node.wait_for_device(ENFORCEMENT, "off");
    node.run("pod", json!({"limit": "10Gi"}));
    // While the daemon is away, nothing gives a new container an entry.
    set_daemon_present(&node, false);
    node.restart("pod");
    let mut early = node.workload("pod", &[]).holding("6Gi");
    node.set_policy(json!({"enforcement": "Auto"}));
    set_daemon_present(&node, true);

    node.wait_for_limits("pod", "4Gi/4Gi");
    assert!(node.allocates("pod", "4Gi") && !node.allocates("pod", "5Gi"));
    let_the_watchdog_look(&node);
    assert_contains(&node.sh("vramshare inspect --driver-root /run/nvidia/driver"), "used 6Gi");
    assert_eq!(early.ask("free"), "freed");
    node.wait_for_limits("pod", "10Gi/10Gi");
    assert!(node.daemon_page("/metrics").contains(r#"{action="limit_reset"} 0"#));
    drop(early);
    node.end_all();
}

#[test]
fn with_dmem_soft_limits_of_ended_containers_leave_their_ancestors() {
    let node = Node::up("h100-dmem");
    let ancestors_hold = |amount: Mib| {
        eventually(&format!("the ancestors hold {amount}"), || {
            let line = format!("nvidia/00000000:1A:00.0/vidmem {}\n", amount.bytes());
            node.sh(&format!("for cgroup in /sys/fs/cgroup/services {CONTAINERS}; do tail -n 1 $cgroup/dmem.min; done"))
                == line.repeat(2)
        });
    };
    node.run("a", json!({"limit": "8Gi"}));
    node.run("b", json!({"limit": "2Gi"}));
    ancestors_hold(Mib::gib(10));
    node.restart("a");
    ancestors_hold(Mib::gib(10));
    set_daemon_present(&node, false);
    node.restart("b");
    ancestors_hold(Mib::gib(12));
    set_daemon_present(&node, true);
    node.end("a");
    ancestors_hold(Mib::gib(2));
    node.end_all();
    ancestors_hold(Mib(0));
}
