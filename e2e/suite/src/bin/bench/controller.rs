//! The controller, and the admission of pods.

use std::fs::read_to_string;
use std::time::Duration;

use e2e::manifest::{self, PODS};
use e2e::{Node, fleet};
use futures::{StreamExt, stream};
use serde_json::{Value, json};
use vramshare_api::quota::{GATE, WAITING};
use vramshare_api::shorthand::LIMIT_NAME;

use crate::report::Report;
use crate::{median, median_time, milliseconds, until};

pub fn at_work(report: &mut Report) {
    let node = &Node::up_with(&["h100", "--set=controller.enabled=true"], &[]);
    pod_starts(report, node);
    plain_pods(report, node);
    for count in [100, 1000] {
        decisions(report, node, count);
    }
}

fn add_team(node: &Node, name: &str, budget: &str) -> String {
    let path = format!("/api/v1/namespaces/{name}");
    let _ = node.call("POST", "/api/v1/namespaces", &json!({"metadata": {"name": name}}));
    until(|| !node.get(&format!("{path}/serviceaccounts/default")).is_null());
    node.create(
        &format!("{path}/resourcequotas"),
        &json!({"metadata": {"name": "gpus"}, "spec": {"hard": {LIMIT_NAME: budget}}}),
    );
    until(|| node.get(&format!("{path}/resourcequotas/gpus"))["status"]["used"][LIMIT_NAME].is_string());
    path
}

fn one_line(name: &str) -> Value {
    let mut pod = manifest::pod(name, &[]);
    pod["spec"]["containers"][0]["resources"] = json!({"limits": {LIMIT_NAME: "1Gi"}});
    pod
}

/// The cases take turns, so that a busy spell slows all alike. Each converted pod needs its template made.
fn pod_starts(report: &mut Report, node: &Node) {
    let spec = json!({"spec": {"devices": manifest::devices(json!({"limit": "1Gi"}))}});
    let templates = "/apis/resource.k8s.io/v1/namespaces/default/resourceclaimtemplates";
    node.create(templates, &json!({"metadata": {"name": "gpu"}, "spec": spec}));
    let mut plain = manifest::pod("timed", &["gpu"]);
    plain["spec"]["resourceClaims"] = json!([{"name": "gpu", "resourceClaimTemplateName": "gpu"}]);
    let under_quota = add_team(node, "starts", "8Gi") + "/pods";
    let start = |(pods, pod): &(&str, Value)| {
        let path = format!("{pods}/timed");
        let time = milliseconds(|| {
            node.create(pods, pod);
            until(|| node.get(&path)["status"]["phase"] == "Running");
        });
        node.call("DELETE", &path, &Value::Null).unwrap();
        until(|| node.get(&path).is_null() && node.list("/apis/resource.k8s.io/v1/resourceclaims").is_empty());
        time
    };
    let cases = [(PODS, plain), (PODS, one_line("timed")), (&*under_quota, one_line("timed"))];
    let rounds = Vec::from_iter((0..11).map(|_| cases.each_ref().map(start)));
    for (index, case) in [(1, "converted"), (2, "converted and gated")] {
        let delay = median(rounds.iter().map(|times| times[index] - times[0]));
        report.add(format!("Start of a pod past a plain claim's, {case}"), "ms", delay).under(100.0);
    }
}

/// The API server times each admission plugin itself, which is steadier than the time of a whole request.
fn plain_pods(report: &mut Report, node: &Node) {
    const RUNS: usize = 2000;
    let spent = || -> f64 {
        let page = node.sh("kubectl get --raw /metrics");
        let sums = page
            .lines()
            .filter(|line| line.starts_with("apiserver_admission_controller_admission_duration_seconds_sum"));
        let ours = sums.filter(|line| line.contains("AdmissionPolicy\"") && line.contains("CREATE"));
        ours.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    };
    for (namespace, case) in [("default", ""), ("starts", ", under a quota")] {
        let (before, path) = (spent(), format!("/api/v1/namespaces/{namespace}/pods?dryRun=All"));
        median_time(RUNS, || node.create(&path, &manifest::pod("plain", &[])));
        let each = (spent() - before) * 1000.0 / RUNS as f64;
        report.add(format!("Admission of a pod with nothing of ours{case}"), "ms", each).under(0.2);
    }
}

/// From the controller's start until half of the pods are released and the rest have their Event.
fn decisions(report: &mut Report, node: &Node, count: usize) {
    let team = add_team(node, &format!("gated-{count}"), &format!("{}Gi", count / 2));
    let (pods, events) = (format!("{team}/pods"), format!("{team}/events?fieldSelector=reason%3D{WAITING}"));
    let pod = |index| {
        let mut pod = one_line(&format!("pod-{index}"));
        pod["spec"]["schedulerName"] = "none".into();
        pod["spec"]["schedulingGates"] = json!([{"name": "example.com/hold"}]);
        pod
    };
    // This one stays behind its other gate, and has the template made.
    node.create(&pods, &pod(count));
    until(|| node.get(&format!("{pods}/pod-{count}"))["status"]["resourceClaimStatuses"].is_array());
    node.scale_controller(0);
    let create = async |index| {
        let mut pod = pod(index);
        pod["spec"]["schedulingGates"] = json!([{"name": GATE}]);
        node.request("POST", &pods, &pod).await.unwrap();
    };
    node.runtime.block_on(stream::iter(0..count).for_each_concurrent(16, create));
    // These lists are costly, and the controller shares the API server.
    let poll = |is_done: &dyn Fn() -> bool| {
        until(|| {
            std::thread::sleep(Duration::from_millis(100));
            is_done()
        });
    };
    poll(&|| node.list(&pods).iter().all(|pod| pod["status"]["resourceClaimStatuses"].is_array()));

    node.scale_controller(1);
    until(|| node.leader().is_some());
    // The quota's use is written last, and costs little to ask for.
    let time = milliseconds(|| {
        until(|| {
            node.get(&format!("{team}/resourcequotas/gpus"))["status"]["used"][LIMIT_NAME] == format!("{}Gi", count / 2)
        });
        poll(&|| node.list(&events).len() >= count / 2);
    });
    let released = node.list(&pods).iter().filter(|pod| pod["spec"]["schedulingGates"].is_null()).count();
    assert_eq!(released, count / 2);
    report.add(format!("Deciding {count} gated pods"), "ms", time).under(5000.0);
}

/// Each size is listed by a new controller, as after a restart, with a quota in every namespace.
pub fn at_rest(report: &mut Report) {
    let node = &Node::up_with(&["h100", "--set=controller.enabled=true"], &[]);
    for claims in [1000, 10_000] {
        node.scale_controller(0);
        // The fleet allocates its claims itself, which a quota forbids.
        node.sh("kubectl delete quota -A --field-selector metadata.name=gpus");
        fleet::populate(node, claims / 8);
        node.scale_controller(1);
        for team in 0..20 {
            add_team(node, &format!("team-{team}"), "100Ti");
        }
        std::thread::sleep(Duration::from_secs(2));
        let before = writes(node);
        std::thread::sleep(Duration::from_secs(30));
        report.add(format!("Writes in 30 idle seconds, {claims} claims"), "", writes(node) - before).under(1.0);
        let cgroup = node.controller_cgroup(&node.leader().unwrap()).unwrap();
        let status =
            read_to_string(format!("/proc/{}/status", read_to_string(cgroup.join("cgroup.procs")).unwrap().trim()))
                .unwrap();
        let peak =
            status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next()?.parse::<f64>().ok());
        report.add(format!("Controller's peak memory, {claims} claims"), "MiB", peak.unwrap() / 1024.0).under(64.0);
    }
}

/// By anyone, to the kinds that the controller writes, apart from its Lease.
fn writes(node: &Node) -> f64 {
    let page = node.sh("kubectl get --raw /metrics");
    let has = |line: &str, label: &str, values: &[&str]| {
        values.iter().any(|value| line.contains(&format!(",{label}=\"{value}\"")))
    };
    let kinds = ["pods", "resourceclaims", "resourceclaimtemplates", "resourcequotas", "events"];
    let counts = page.lines().filter(|line| line.starts_with("apiserver_request_total{"));
    let counts =
        counts.filter(|line| has(line, "resource", &kinds) && has(line, "verb", &["POST", "PATCH", "PUT", "DELETE"]));
    // The scheduler writes its own Events, and the kubelet the status of pods.
    let counts = counts.filter(|line| !(has(line, "resource", &["pods"]) && has(line, "subresource", &["status"])));
    counts.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
}
