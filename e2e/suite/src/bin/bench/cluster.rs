//! What users and the API server see, with the chart installed.

use std::time::Duration;

use e2e::manifest::{self, CLAIMS, PODS};
use e2e::{Node, fleet};
use serde_json::{Value, json};

use crate::report::Report;
use crate::{median, median_time, milliseconds, until};

pub fn pods(report: &mut Report) {
    let node = Node::up("h100");
    node.set_policy(json!({"maxSharesPerGpu": 64}));
    let template =
        json!({"metadata": {"name": "gpu"}, "spec": {"spec": {"devices": manifest::devices(json!({"limit": "1Gi"}))}}});
    node.create("/apis/resource.k8s.io/v1/namespaces/default/resourceclaimtemplates", &template);
    let requests = request_counter(&node);

    for (count, runs, case) in [(1, 9, "Pod creation to running"), (50, 1, "50 pods at once")] {
        for has_claim in [false, true] {
            let before = requests();
            let time = median((0..runs).map(|_| start_pods(&node, count, has_claim)));
            report.add(format!("{case}, {} a claim", if has_claim { "with" } else { "without" }), "ms", time);
            if has_claim && count > 1 {
                report.add("API requests by the daemon for each pod", "", (requests() - before) / count as f64);
            }
        }
    }
    reactions(report, &node);
    let before = requests();
    std::thread::sleep(Duration::from_secs(60));
    report.add("API requests in an idle minute, with one pod running", "", requests() - before);
    admission(report, &node);
}

fn start_pods(node: &Node, count: usize, has_claim: bool) -> f64 {
    let time = milliseconds(|| {
        for index in 0..count {
            let mut pod = manifest::pod(&format!("pod-{index}"), if has_claim { &["gpu"] } else { &[] });
            if has_claim {
                pod["spec"]["resourceClaims"] = json!([{"name": "gpu", "resourceClaimTemplateName": "gpu"}]);
            }
            node.create(PODS, &pod);
        }
        until(|| node.list(&format!("{PODS}?fieldSelector=status.phase%3DPending&limit=1")).is_empty());
    });
    // Long enough for the claims' status to be written.
    std::thread::sleep(Duration::from_secs(if count > 1 { 3 } else { 0 }));
    node.end_all();
    time
}

/// A FlowSchema of its own makes the API server count the daemon's requests apart.
fn request_counter(node: &Node) -> impl Fn() -> f64 {
    let rule = json!({
        "subjects": [{"kind": "ServiceAccount", "serviceAccount": {"name": "vramshare", "namespace": "vramshare"}}],
        "resourceRules": [{"verbs": ["*"], "apiGroups": ["*"], "resources": ["*"], "namespaces": ["*"], "clusterScope": true}],
    });
    let spec =
        json!({"matchingPrecedence": 100, "priorityLevelConfiguration": {"name": "workload-low"}, "rules": [rule]});
    node.create(
        "/apis/flowcontrol.apiserver.k8s.io/v1/flowschemas",
        &json!({"metadata": {"name": "vramshare"}, "spec": spec}),
    );
    || {
        let metrics = node.sh("kubectl get --raw /metrics");
        let line = metrics.lines().find(|line| {
            line.starts_with(r#"apiserver_flowcontrol_dispatched_requests_total{flow_schema="vramshare""#)
        });
        line.map_or(0.0, |line| line.rsplit(' ').next().unwrap().parse().unwrap())
    }
}

/// The slowest of five, since the promise is a bound.
fn reactions(report: &mut Report, node: &Node) {
    node.run("watched", json!({"limit": "4Gi"}));
    let mut slowest = |case: &str, action: &dyn Fn(usize)| {
        let time = (0..5).map(|run| milliseconds(|| action(run))).fold(0.0, f64::max);
        report.add(format!("{case}, slowest of 5"), "ms", time).under(2000.0);
    };
    slowest("Policy change to slice", &|run| {
        node.set_policy(json!({"maxSharesPerGpu": 10 + run}));
        until(|| node.devices()[0]["capacity"]["shares"]["value"] == json!((10 + run).to_string()));
    });
    slowest("Deleted slice to new slice", &|_| {
        node.call("DELETE", "/apis/resource.k8s.io/v1/resourceslices", &Value::Null).unwrap();
        until(|| !node.slices().is_empty());
    });
    slowest("Kill switch to limit lifted or restored", &|run| {
        let (enforcement, limits) = [("Off", "unset"), ("Auto", "4Gi/4Gi")][run % 2];
        node.set_policy(json!({"enforcement": enforcement}));
        until(|| node.limits("watched") == limits);
    });
    node.set_policy(json!({"enforcement": "Auto"}));
    std::thread::sleep(Duration::from_secs(5));
}

fn admission(report: &mut Report, node: &Node) {
    let time = |count: usize| {
        let requests: Vec<Value> = (0..count).map(|index| manifest::request(&format!("gpu-{index}"))).collect();
        let configs: Vec<Value> =
            (0..count).map(|index| manifest::config(json!({"limit": "1Gi"}), &[&format!("gpu-{index}")])).collect();
        let claim = manifest::claim("dry", json!({"requests": requests, "config": configs}));
        median_time(300, || node.create(&format!("{CLAIMS}?dryRun=All"), &claim))
    };
    let with_policies = [1, 10].map(time);
    node.sh("kubectl delete validatingadmissionpolicybindings,mutatingadmissionpolicybindings --all; sleep 3");
    for (count, with_policies) in [1, 10].into_iter().zip(with_policies) {
        report.add(format!("Admission's added time, claim of {count} request(s)"), "ms", with_policies - time(count));
    }
}

pub fn kubectl(report: &mut Report) {
    let node = Node::up("h100");
    for nodes in [100, 1000] {
        fleet::populate(&node, nodes);
        std::thread::sleep(Duration::from_secs(10));
        for command in ["top -A", "explain pending"] {
            let time = median_time(5, || node.sh(&format!("kubectl vram {command} >/dev/null")));
            report.add(format!("kubectl vram {command}, {nodes} nodes of 8 GPUs"), "ms", time).under(2000.0);
        }
    }
}
