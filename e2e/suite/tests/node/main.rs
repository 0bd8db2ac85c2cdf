//! The daemon and the hook on a real node. Every test starts a cluster of its own.

mod borrowing;
mod cgroups;
mod churn;
mod claims;
mod consumers;
mod crashes;
mod hook;
mod interposer;
mod policy;
mod real_libraries;
mod restarts;
mod sick_gpus;
mod verify;

use std::fs;

use e2e::{Node, eventually, wait_for};
use serde_json::{Value, json};
use sim_driver::{Code, Fault};

const ENFORCEMENT: &str = "/attributes/enforcement/string";
const MEMORY: &str = "/capacity/memory/value";

fn cdi_text(node: &Node, claim: &str) -> String {
    fs::read_to_string(node.cdi_file(&node.uid(claim))).unwrap_or_default()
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

/// Gives the watchdog time for more than three readings.
fn let_the_watchdog_look() {
    std::thread::sleep(std::time::Duration::from_secs(5));
}
