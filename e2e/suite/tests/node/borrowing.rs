//! Use between request and limit, and the watchdog.

use std::fs;
use std::time::{Duration, Instant};

use e2e::manifest::{self, CLAIMS, PODS};
use e2e::{Node, assert_contains, eventually};
use serde_json::json;
use sim_driver::{Call, Code};

use crate::{assert_undisturbed, heal, inject, let_the_watchdog_look, set_daemon_present, wait_until_stopped};

#[test]
fn a_reservation_takes_memory_back_from_a_borrower_only_if_it_must() {
    let node = Node::up("h100");
    node.run("borrower", json!({"request": "10Gi"}));
    let mut borrower = node.workload("borrower", &[]).holding("20Gi").holding("30Gi");
    node.run("fits", json!({"limit": "30Gi"}));
    assert_eq!(node.limits("borrower"), "10Gi/50Gi");
    assert!(node.allocates("fits", "30Gi"));

    // A borrower that gives memory back in time is left alone.
    node.submit("needs-some", json!({"limit": "10Gi"}));
    node.wait_for_usage("/containers/0/ceiling", "40Gi");
    assert!(!node.is_running("needs-some"));
    assert_eq!(borrower.ask("free"), "freed");
    node.wait_until_running("needs-some");
    ["fits", "needs-some"].iter().for_each(|name| node.end(name));
    node.wait_for_limits("borrower", "10Gi/none");
    assert_undisturbed(&node, "borrower");

    // One that does not is stopped. Meanwhile the driver takes no limit below its use.
    let (_borrower, cgroup) = (borrower.holding("40Gi"), node.cgroup("borrower").unwrap());
    let (big, small) =
        (node.allocate_share("big", &node.gpu(0), "40Gi"), node.allocate_share("small", &node.gpu(0), "4Gi"));
    let (plugin, start) = (node.plugin(), Instant::now());
    let holds_memory =
        || fs::read_to_string(cgroup.join("cgroup.events")).is_ok_and(|events| events.contains("populated 1"));
    node.runtime.block_on(async {
        let meanwhile = async {
            tokio::time::sleep(Duration::from_secs(1)).await;
            plugin.prepare(&small).await.unwrap();
            assert!(holds_memory(), "a claim that fits does not wait for the recall");
            assert_eq!(node.cgroup_limits(&cgroup, 0), "10Gi/60Gi", "it cannot grow meanwhile");
        };
        tokio::join!(plugin.prepare(&big), meanwhile).0.unwrap();
    });
    assert!(start.elapsed() >= Duration::from_secs(10));
    assert_eq!(node.driver::<Vec<(u32, u64)>>(&Call::Processes { gpu: node.gpu(0) }).unwrap(), []);
    let event = wait_until_stopped(&node, "borrower");
    assert_contains(&event, "used 60Gi");
    assert_contains(&event, "request 10Gi and ceiling 36Gi");
    assert_contains(&event, "Raise the request");

    node.wait_for_limits("borrower", "10Gi/36Gi");
    set_daemon_present(&node, false);
    node.restart("borrower");
    assert_eq!(node.limits("borrower"), "10Gi/36Gi");
    set_daemon_present(&node, true);
    [big, small].iter().for_each(|claim| node.unprepare(claim).unwrap());
    node.end_all();
}

#[test]
fn a_recall_ends_with_the_ceiling_in_force_and_counts_only_charged_memory() {
    let node = Node::up("h100");
    node.configure(|machine| machine.uncharged_per_process = 200 << 20);
    node.run("borrower", json!({"request": "10Gi"}));
    let mut borrower = node.workload("borrower", &[]).holding("10Gi").holding("50Gi");
    let (rest, cgroup) = (node.allocate_share("rest", &node.gpu(0), "70Gi"), node.cgroup("borrower").unwrap());
    let plugin = node.plugin();
    let give_back = async {
        while node.cgroup_limits(&cgroup, 0) != "10Gi/60Gi" {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        assert_eq!(borrower.ask("free"), "freed");
    };
    let recall =
        async { tokio::time::timeout(e2e::PATIENCE, async { tokio::join!(plugin.prepare(&rest), give_back) }).await };
    node.runtime.block_on(recall).unwrap().0.unwrap();
    assert_eq!(borrower.ask("alloc 1Gi"), "out of memory");
    assert_undisturbed(&node, "borrower");
    drop(borrower);
    node.unprepare(&rest).unwrap();
    node.end_all();
}

#[test]
fn idle_memory_is_lent_and_taken_back_under_pressure() {
    let node = Node::up("h100");
    node.run("owner", json!({"limit": "40Gi"}));
    node.run("modest", json!({"request": "10Gi", "limit": "20Gi"}));
    node.run("greedy", json!({"request": "10Gi", "limit": "70Gi"}));
    assert_eq!([node.limits("modest"), node.limits("greedy")], ["10Gi/20Gi", "10Gi/20Gi"]);

    node.set_policy(json!({"borrowing": "Idle"}));
    node.wait_for_limits("greedy", "10Gi/70Gi");
    let borrowers = [node.workload("greedy", &[]).holding("55Gi"), node.workload("modest", &[]).holding("15Gi")];
    let_the_watchdog_look(&node);
    assert_undisturbed(&node, "greedy");

    let owner = node.workload("owner", &[]).holding("9Gi");
    assert_contains(&wait_until_stopped(&node, "greedy"), "when the GPU ran short");
    drop(owner.holding("31Gi"));
    ["owner", "modest"].iter().for_each(|pod| assert_undisturbed(&node, pod));
    drop(borrowers);
    node.end_all();
}

#[test]
fn the_watchdog_mends_drift_and_stops_only_on_sound_readings() {
    let node = Node::up("h100");
    node.run("honest", json!({"limit": "8Gi"}));
    node.create(CLAIMS, &manifest::claim("job", manifest::devices(json!({"limit": "8Gi"}))));
    let mut job = manifest::pod("job", &["job"]);
    job["spec"]["restartPolicy"] = "Never".into();
    node.create(PODS, &job);
    node.wait_until_running("job");
    let (gpu, cgroup) = (node.gpu(0), node.cgroup("job").unwrap());
    let lift = || {
        let cgroup = node.cgroup_for_driver(&cgroup);
        node.driver::<()>(&Call::SetLimits { gpu: gpu.clone(), cgroup, soft: 0, hard: u64::MAX }).unwrap();
    };
    set_daemon_present(&node, false);
    lift();
    let mismatches = node.try_sh("vramshare inspect --driver-root /run/nvidia/driver", "").failure();
    assert_contains(&mismatches, "1 mismatch");
    set_daemon_present(&node, true);
    node.wait_for_limits("job", "8Gi/8Gi");
    eventually("it is counted", || node.daemon_page("/metrics").contains(r#"{action="limit_reset"} 1"#));

    // Memory that NVML lists and the driver does not charge is no reason to stop a container at its limit.
    node.configure(|machine| machine.uncharged_per_process = 200 << 20);

    // A process outside all claims fills the GPU, and the job gets round its limit while readings fail.
    let honest = node.workload("honest", &[]).holding("8Gi");
    inject(&node, "Processes", None, Some(Code::Unknown));
    let mut cheat = node.workload("job", &[]);
    eventually("the job has got round its limit", || {
        lift();
        cheat.ask("alloc 20Gi") == "granted"
    });
    node.sh(&format!("setsid -f gpu-alloc 52Gi --hold --gpu {gpu} >/dev/null 2>&1"));
    let_the_watchdog_look(&node);
    assert_undisturbed(&node, "job");

    node.service("freeze", "apiserver");
    heal(&node);
    eventually("the job is stopped without the API server", || !cgroup.exists());
    node.service("thaw", "apiserver");
    assert_contains(&wait_until_stopped(&node, "job"), "It got round its limit");
    eventually("the job has failed", || node.pod("job")["status"]["phase"] == "Failed");
    let_the_watchdog_look(&node);
    assert_undisturbed(&node, "honest");
    drop(honest);
    node.end_all();
}

#[test]
fn pinned_memory_outside_all_claims_is_not_lent_and_managed_memory_is() {
    let node = Node::up("h100");
    node.sh("setsid -f gpu-alloc 20Gi --hold >/dev/null 2>&1");
    node.run("owner", json!({"limit": "10Gi"}));
    node.wait_for_usage("/unexplainedPinned", "20Gi");
    node.run("borrower", json!({"request": "10Gi"}));
    assert_eq!(node.limits("borrower"), "10Gi/50Gi");

    let mut owner = node.workload("owner", &[]);
    assert_eq!(owner.ask("managed 60Gi"), "granted");
    node.wait_for_usage("/unexplained", "80Gi");
    let metrics = node.daemon_page("/metrics");
    for (name, gib) in [("unexplained", 80_u64), ("unexplained_pinned", 20)] {
        assert_contains(&metrics, &format!("vramshare_gpu_{name}_bytes{{gpu=\"{}\"}} {}", node.gpu(0), gib << 30));
    }
    let borrower = node.workload("borrower", &[]).holding("50Gi");
    let owner = owner.holding("10Gi");
    let_the_watchdog_look(&node);
    ["owner", "borrower"].iter().for_each(|pod| assert_undisturbed(&node, pod));
    drop((owner, borrower));
    node.end_all();
}

/// No process list has it, so only the limit's own count shows that a recall has not been answered.
fn exported_memory_counts_as_borrowed(profile: &str) {
    let node = Node::up(profile);
    node.run("borrower", json!({"request": "10Gi"}));
    let mut borrower = node.workload("borrower", &[]).holding("60Gi");
    assert!(borrower.ask("export").starts_with("exported") && borrower.ask("free") == "freed");
    node.wait_for_usage("/containers/0/used", "60Gi");
    node.wait_for_usage("/unexplained", "0");

    node.submit("owner", json!({"limit": "40Gi"}));
    node.wait_for_usage("/containers/0/ceiling", "40Gi");
    assert!(!node.is_running("owner"));
    assert_eq!(borrower.ask("close"), "closed");
    node.wait_until_running("owner");
    assert!(node.allocates("owner", "39Gi"));
    assert_undisturbed(&node, "borrower");
    drop(borrower);
    node.end_all();
}

#[test]
fn exported_memory_counts_as_borrowed_with_cgroups() {
    exported_memory_counts_as_borrowed("h100");
}

#[test]
fn exported_memory_counts_as_borrowed_with_the_interposer() {
    exported_memory_counts_as_borrowed("h100-r580");
}
