//! A borrower is stopped only for a need that still exists, and a request is honoured during every transition.

use std::time::{Duration, Instant};

use e2e::manifest::{CLAIMS, PODS};
use e2e::{Node, assert_contains, eventually};
use serde_json::{Value, json};
use vramshare_api::Mib;

use crate::{ENFORCEMENT, assert_undisturbed, heal, inject, let_the_watchdog_look, wait_until_stopped};

const CEILING: &str = "/containers/0/ceiling";

#[test]
fn a_second_recall_has_its_own_grace_and_a_withdrawn_one_stops_nobody() {
    let node = Node::up("h100");
    node.run("borrower", json!({"request": "10Gi"}));
    let mut borrower = node.workload("borrower", &[]).holding("70Gi").holding("10Gi");

    // A claim from a template stays until its pod has gone, as the second does here.
    for (name, collections) in [("withdrawn", &[PODS, CLAIMS][..]), ("pod-only", &[PODS])] {
        node.submit(name, json!({"limit": "40Gi"}));
        node.wait_for_usage(CEILING, "40Gi");
        for collection in collections {
            node.call("DELETE", &format!("{collection}/{name}"), &Value::Null).unwrap();
        }
        node.wait_for_limits("borrower", "10Gi/none");
        assert_undisturbed(&node, "borrower");
        eventually("the pod has gone", || node.pod(name).is_null());
        eventually("the recall is over", || !node.daemon_page("/usage").contains(r#""ceiling":"40Gi""#));
    }

    // It answers the first of two recalls, and is given the whole grace for the second.
    let [first, second] = ["first", "second"].map(|name| node.allocate_share(name, &node.gpu(0), "10Gi"));
    let plugin = node.plugin();
    let give_back = async {
        tokio::time::sleep(Duration::from_secs(1)).await;
        assert_eq!(borrower.ask("free"), "freed");
    };
    let recall_again = async {
        tokio::time::sleep(Duration::from_secs(3)).await;
        let start = Instant::now();
        tokio::join!(plugin.prepare(&second), give_back).0.unwrap();
        start
    };
    let (prepared, start) = node.runtime.block_on(async { tokio::join!(plugin.prepare(&first), recall_again) });
    prepared.unwrap();
    assert!(start.elapsed() >= Duration::from_secs(10), "the borrower was stopped after {:?}", start.elapsed());
    assert_contains(&wait_until_stopped(&node, "borrower"), "used 70Gi");
    [first, second].iter().for_each(|claim| node.unprepare(claim).unwrap());
    node.end_all();
}

fn a_claim_waits_for_what_was_taken_under_the_kill_switch(profile: &str) {
    let node = Node::up(profile);
    node.set_policy(json!({"enforcement": "Off"}));
    node.wait_for_device(ENFORCEMENT, "off");
    node.run("greedy", json!({"limit": "4Gi"}));
    let greedy = node.workload("greedy", &[]).holding("75Gi");

    node.set_policy(json!({"enforcement": "Auto"}));
    node.run("newcomer", json!({"limit": "20Gi"}));
    assert!(node.allocates("newcomer", "19Gi"));
    assert_contains(&wait_until_stopped(&node, "greedy"), "it kept the memory");
    drop(greedy);
    node.end_all();
}

#[test]
fn a_claim_waits_for_what_was_taken_under_the_kill_switch_with_cgroups() {
    a_claim_waits_for_what_was_taken_under_the_kill_switch("h100");
}

#[test]
fn a_claim_waits_for_what_was_taken_under_the_kill_switch_with_the_interposer() {
    a_claim_waits_for_what_was_taken_under_the_kill_switch("h100-r580");
}

#[test]
fn an_allocation_that_stalls_in_the_driver_counts_as_borrowed() {
    let node = Node::up("h100-r580");
    node.run("borrower", json!({"request": "10Gi"}));
    let mut borrower = node.workload("borrower", &[]).holding("1Gi");
    let ledger = || node.exec("borrower", "md5sum /.vramshare/GPU-*/ledger").success();
    let before = ledger();
    inject(&node, "Ioctl", None, None);
    borrower.send("alloc 70Gi");
    eventually("the library has charged it", || ledger() != before);

    // Another borrower is lent none of it, and a reservation waits for it.
    node.run("neighbour", json!({"request": "2Gi"}));
    let ceiling =
        || node.daemon_page("/usage").parse::<Value>().ok()?["gpus"][0].pointer(CEILING)?.as_str()?.parse().ok();
    eventually("the GPU has been divided", || ceiling().is_some());
    assert!(ceiling() >= Some(Mib::gib(71)), "{:?}", ceiling());
    node.end("neighbour");
    node.submit("owner", json!({"limit": "40Gi"}));
    node.wait_for_usage("/containers/0/used", "71Gi");
    node.wait_for_usage(CEILING, "40Gi");
    assert!(!node.is_running("owner"));
    heal(&node);
    assert_eq!([borrower.answer(), borrower.ask("free")], ["granted", "freed"]);
    node.wait_until_running("owner");
    assert!(node.allocates("owner", "39Gi"));
    let_the_watchdog_look(&node);
    assert_undisturbed(&node, "borrower");
    drop(borrower);
    node.end_all();
}
