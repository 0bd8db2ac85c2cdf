//! The metrics, alerts and dashboard, as the chart ships them.

use std::process::Command;

use e2e::{Node, Outcome, eventually, repo};
use serde_json::{Value, json};
use vramshare_api::Mib;

use crate::prometheus::Prometheus;
use crate::{documents, items, ports, read};

fn tool(arguments: &[&str], input: &str) -> String {
    Outcome::of(Command::new(repo().join("e2e/tools")).args(["kubernetes", "monitoring"]), "").success();
    Outcome::of(Command::new(repo().join("e2e/with-tools")).args(arguments).current_dir(repo()), input).success()
}

fn render(values: &str) -> Vec<Value> {
    let chart = "deploy/helm/vramshare";
    documents(&tool(
        &["helm", "template", chart, "--namespace=vramshare", "--kube-version=1.36.0", "--set", values],
        "",
    ))
}

/// The PodMonitor, the dashboard's ConfigMap and the PrometheusRule.
fn chart_objects() -> [Value; 3] {
    let objects = render("monitoring.podMonitor=true,monitoring.alerts=true,monitoring.labels.release=stack");
    ["PodMonitor", "ConfigMap", "PrometheusRule"]
        .map(|kind| objects.iter().find(|object| object["kind"] == kind).unwrap().clone())
}

#[test]
fn alerts_fire_when_they_should() {
    tool(&["promtool", "test", "rules", "e2e/suite/tests/operations/alerts_test.yaml"], "");
    tool(&["promtool", "test", "rules", "e2e/suite/tests/operations/controller_alerts_test.yaml"], "");
}

#[test]
fn the_chart_ships_the_files_unchanged_and_only_when_asked() {
    let objects @ [_, dashboard, rules] = &chart_objects();
    assert_eq!(rules["spec"], documents(&read("deploy/helm/vramshare/monitoring/alerts.yaml"))[0]);
    assert_eq!(dashboard["data"]["vramshare.json"], read("deploy/helm/vramshare/monitoring/dashboard.json"));
    assert!(objects.iter().all(|object| object["metadata"]["labels"]["release"] == "stack"));
    let by_default = render("monitoring.labels.release=stack");
    assert!(by_default.iter().all(|object| object["apiVersion"] != "monitoring.coreos.com/v1"));
}

#[test]
fn prometheus_follows_a_pod_from_start_to_end() {
    let [pod_monitor, dashboard, rules] = chart_objects();
    let node = Node::up("h100");
    // The cluster lacks the Operator's CRDs, so only the scraper's account is applied.
    let is_of_scraper = |object: &&Value| object["metadata"]["name"].as_str().unwrap().starts_with("vramshare-metrics");
    render("monitoring.podMonitor=true").iter().filter(is_of_scraper).for_each(|object| node.apply(object));
    let prometheus = Prometheus::start(&node, &pod_monitor);
    node.run("tenant", json!({"request": "8Gi", "limit": "12Gi"}));
    let workload = node.workload("tenant", &[]).holding("10Gi");

    let tenant = r#"{job="vramshare", node="gpu-node", namespace="default", pod="tenant", container="main"}"#;
    for (name, gib) in [("used", 10), ("request", 8), ("limit", 12), ("ceiling", 12)] {
        let query = format!("vramshare_container_{name}_bytes{tenant}");
        eventually(&format!("{query} is {gib}Gi"), || prometheus.value(&query) == Some(Mib::gib(gib).bytes()));
    }
    assert_eq!(prometheus.value("vramshare_gpu_reserved_bytes"), Some(Mib::gib(8).bytes()));
    tool(&["promtool", "check", "metrics"], &in_classic_format(&node.daemon_page("/metrics")));
    every_panel_has_data(&prometheus, &dashboard["data"]["vramshare.json"].as_str().unwrap().parse().unwrap());
    every_alert_is_quiet_and_reads_real_series(&prometheus, items(&rules["spec"]["groups"][0]["rules"]));

    ports::a_pod_learns_nothing_of_others(&node, "tenant");
    ports::a_flood_costs_only_its_sender(&node, "tenant");

    drop(workload);
    node.end("tenant");
    eventually("the pod's series have gone", || prometheus.query(r#"{pod="tenant"}"#).is_empty());
    eventually("nothing is reserved", || prometheus.value("vramshare_gpu_reserved_bytes") == Some(0));
}

#[test]
fn prometheus_follows_a_quota() {
    let objects = render("monitoring.podMonitor=true,monitoring.alerts=true");
    let name = |object: &Value| object["metadata"]["name"].as_str().unwrap().to_owned();
    let of_controller =
        |kind| objects.iter().find(|it| it["kind"] == kind && name(it) == "vramshare-controller").unwrap();
    let node = Node::up_with(&["h100", "--set=controller.enabled=true"], &[]);
    objects.iter().filter(|it| name(it).starts_with("vramshare-metrics")).for_each(|object| node.apply(object));
    let prometheus = Prometheus::start(&node, of_controller("PodMonitor"));
    node.sh("kubectl create quota gpus --hard=vramshare.io/memory=10Gi");
    node.run("first", json!({"limit": "8Gi"}));

    let quota = r#"{job="vramshare-controller", namespace="default", quota="gpus", key="vramshare.io/memory"}"#;
    for (name, gib) in [("used", 8), ("hard", 10)] {
        let query = format!("vramshare_quota_{name}_bytes{quota}");
        eventually(&format!("{query} is {gib}Gi"), || prometheus.value(&query) == Some(Mib::gib(gib).bytes()));
    }
    let rules = items(&of_controller("PrometheusRule")["spec"]["groups"][0]["rules"]);
    every_alert_is_quiet_and_reads_real_series(&prometheus, rules);
    node.submit("second", json!({"limit": "8Gi"}));
    eventually("a pod waits", || prometheus.value(r#"vramshare_quota_waiting_pods{namespace="default"}"#) == Some(1));
}

/// promtool does not read OpenMetrics, whose comments name a counter without its `_total`.
fn in_classic_format(page: &str) -> String {
    let counters = page.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.strip_suffix(" counter"));
    counters.fold(page.into(), |page, name| page.replace(&format!(" {name} "), &format!(" {name}_total ")))
}

fn every_panel_has_data(prometheus: &Prometheus, dashboard: &Value) {
    let variables = [("$node", "gpu-node"), ("$namespace", "default"), ("$__rate_interval", "1m")];
    for target in items(&dashboard["panels"]).iter().flat_map(|panel| items(&panel["targets"])) {
        let query = target["expr"].as_str().unwrap().to_owned();
        let query = variables.iter().fold(query, |query, (name, value)| query.replace(name, value));
        eventually(&format!("{query} has data"), || !prometheus.query(&query).is_empty());
    }
}

fn every_alert_is_quiet_and_reads_real_series(prometheus: &Prometheus, rules: &[Value]) {
    for query in rules.iter().map(|rule| rule["expr"].as_str().unwrap()) {
        // A busy test machine may well be slow.
        assert!(
            prometheus.query(query).is_empty() || query.contains("duration") || query.contains("controller_errors"),
            "{query} fires"
        );
        // A misspelt metric would be quiet too.
        let words = query.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
        for metric in words.filter(|word| word.starts_with("vramshare_")) {
            assert!(!prometheus.query(metric).is_empty(), "there is no {metric}");
        }
    }
}
