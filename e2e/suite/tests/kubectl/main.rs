//! `kubectl vram`, run through kubectl. A cluster is slow to start, so each test takes one through several stages.

mod doctor;
mod explain;
mod shell;
mod top;

use e2e::{Node, Outcome, eventually};
use serde_json::Value;

#[test]
fn a_busy_gpu_is_shown_and_its_pods_are_explained() {
    let node = Node::up("h100");
    top::start_pods(&node);
    top::shows_live_use(&node);
    top::shows_a_tenant_its_own(&node);
    top::shows_use_only_with_the_documented_role(&node);
    shell::proxies_are_used_or_passed_by(&node);
    shell::pipes_terminals_and_completions_work(&node);
    explain::pending_pods(&node);
    explain::pods_with_a_node(&node);
    top::survives_a_malformed_claim(&node);
    top::covers_a_fleet(&node);
}

fn try_vram(node: &Node, arguments: &str) -> Outcome {
    node.try_sh(&format!("kubectl vram {arguments}"), "")
}

#[track_caller]
fn vram(node: &Node, arguments: &str) -> String {
    try_vram(node, arguments).success()
}

#[track_caller]
fn json(node: &Node, arguments: &str) -> Value {
    serde_json::from_str(&vram(node, &format!("{arguments} -o json"))).unwrap()
}

/// Waits until the output has all these parts, however it is aligned and wrapped, and checks its width.
#[track_caller]
fn says(node: &Node, arguments: &str, parts: &[&str]) -> Outcome {
    let mut last = None::<Outcome>;
    eventually(&format!("`{arguments}` says {parts:?}"), || {
        let outcome = try_vram(node, arguments);
        if last.as_ref().is_none_or(|last| last.text != outcome.text) {
            println!("$ kubectl vram {arguments}\n{}", outcome.text);
        }
        let words = last.insert(outcome).text.split_whitespace().collect::<Vec<_>>().join(" ");
        parts.iter().all(|part| words.contains(part))
    });
    let outcome = last.unwrap();
    assert!(arguments.contains("-o wide") || outcome.text.lines().all(|line| line.chars().count() <= 100));
    outcome
}

/// `doctor` fails on the test cluster's Kubernetes 1.34, however sound the rest is.
#[track_caller]
fn assert_only_the_version_fails(outcome: Outcome) -> String {
    let text = outcome.failure();
    let topics = text.lines().filter_map(|line| line.strip_prefix("fail")?.split_whitespace().next());
    assert_eq!(Vec::from_iter(topics), ["version"], "{text}");
    text
}
