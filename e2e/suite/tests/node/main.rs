//! The daemon and the hook on a real node. Every test starts a cluster of its own.

mod borrowing;
mod cgroups;
mod churn;
mod claims;
mod consumers;
mod crashes;
mod hook;
mod hosts;
mod images;
mod interposer;
mod other_clients;
mod policy;
mod privileged;
mod real_libraries;
mod recalls;
mod restarts;
mod runtimes;
mod sick_gpus;
mod upgrades;
mod verify;
mod watchdog;

use std::fs;

use e2e::{Node, eventually, wait_for};
use serde_json::{Value, json};
use sim_driver::{Code, Fault};

const ENFORCEMENT: &str = "/attributes/enforcement/string";
const MEMORY: &str = "/capacity/memory/value";

/// Waits for the file, so that a missing one cannot pass for one that lacks something.
#[track_caller]
fn cdi_text(node: &Node, claim: &str) -> String {
    wait_for("the CDI file can be read", || fs::read_to_string(node.cdi_file(&node.uid(claim))).ok())
}

/// Makes a call to the simulated driver fail with `code`, or hang.
fn inject(node: &Node, call: &str, gpu: Option<String>, code: Option<Code>) {
    node.configure(|machine| machine.faults.push(Fault { call: call.into(), gpu, code }));
}

fn heal(node: &Node) {
    node.configure(|machine| machine.faults.clear());
}

/// Takes the daemon's pod off the node, or lets it back and waits until it is ready.
fn set_daemon_present(node: &Node, is_present: bool) {
    node.assert_no_daemon_panicked();
    let selector = if is_present { Value::Null } else { json!({"nowhere": "true"}) };
    let patch = json!({"spec": {"template": {"spec": {"nodeSelector": selector}}}});
    node.call("PATCH", "/apis/apps/v1/namespaces/vramshare/daemonsets/vramshare", &patch).unwrap();
    eventually("the daemon has come or gone", || {
        if is_present {
            node.daemon_page("/livez") == "ok\n"
        } else {
            node.list("/api/v1/namespaces/vramshare/pods").is_empty()
        }
    });
}

/// Waits until the watchdog has stopped a pod's container, and returns the Event that says why.
fn wait_until_stopped(node: &Node, pod: &str) -> String {
    let exit_code = wait_for("the container has ended", || {
        let status = node.container_status(pod);
        ["state", "lastState"].iter().find_map(|state| status[state]["terminated"]["exitCode"].as_i64())
    });
    assert_eq!(exit_code, 137);
    node.wait_for_event(pod, "GpuMemoryExceeded")
}

#[track_caller]
fn assert_undisturbed(node: &Node, pod: &str) {
    assert!(
        node.is_running(pod) && node.container_status(pod)["restartCount"] == 0,
        "{:#}",
        node.container_status(pod)
    );
}

/// Waits for more readings than a stop takes, sound or not. The node must have one GPU in use.
#[track_caller]
fn let_the_watchdog_look(node: &Node) {
    let readings = || {
        let page = node.daemon_page("/metrics");
        let series = page.lines().filter(|line| line.starts_with("vramshare_watchdog_readings_total"));
        series.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).reduce(|sum, count| sum + count)
    };
    let before = wait_for("the daemon shows its readings", readings);
    eventually("the watchdog has taken five readings", || readings() >= Some(before + 5));
}
