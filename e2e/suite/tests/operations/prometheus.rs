//! A real Prometheus on the test node.

use std::process::{Child, Stdio};

use e2e::{Node, eventually, wait_for};
use serde_json::{Value, json};

use crate::items;

const ADDRESS: &str = "127.0.0.1:9090";

pub struct Prometheus<'a> {
    node: &'a Node,
    process: Child,
}

impl<'a> Prometheus<'a> {
    /// Scrapes the daemon as the Prometheus Operator would for this PodMonitor.
    pub fn start(node: &'a Node, pod_monitor: &Value) -> Self {
        let (state, endpoint) = (node.state(), &pod_monitor["spec"]["podMetricsEndpoints"][0]);
        let selector = pod_monitor["spec"]["selector"]["matchLabels"].as_object().unwrap();
        let selector = Vec::from_iter(selector.iter().map(|(key, value)| format!("{key}={}", value.as_str().unwrap())));
        let meta = |name| [format!("__meta_kubernetes_{name}")];
        let mut relabelings = vec![
            json!({"action": "keep", "source_labels": meta("pod_container_port_name"), "regex": endpoint["port"]}),
            json!({"target_label": "namespace", "source_labels": meta("namespace")}),
            json!({"target_label": "pod", "source_labels": meta("pod_name")}),
            json!({"target_label": "container", "source_labels": meta("pod_container_name")}),
        ];
        relabelings.extend(items(&endpoint["relabelings"]).iter().map(|rule| {
            let text = rule.to_string().replace("targetLabel", "target_label").replace("sourceLabels", "source_labels");
            text.parse::<Value>().unwrap()
        }));
        let secret = &endpoint["authorization"]["credentials"];
        let read_token = format!(
            "kubectl get secret -n {} {} -o go-template='{{{{index .data {} | base64decode}}}}'",
            pod_monitor["metadata"]["namespace"], secret["name"], secret["key"]
        );
        let token =
            wait_for("the Secret has its token", || Some(node.try_sh(&read_token, "")).filter(|it| it.code == 0)).text;
        let config = json!({"global": {"scrape_interval": "1s"}, "scrape_configs": [{
            "job_name": "podMonitor/vramshare/vramshare/0",
            "honor_labels": endpoint["honorLabels"],
            "scheme": endpoint["scheme"],
            "tls_config": {"insecure_skip_verify": endpoint["tlsConfig"]["insecureSkipVerify"]},
            "authorization": {"credentials": token},
            "kubernetes_sd_configs": [{"role": "pod", "kubeconfig_file": state.join("kubeconfig"),
                "selectors": [{"role": "pod", "label": selector.join(",")}]}],
            "relabel_configs": relabelings,
        }]});
        std::fs::write(state.join("prometheus.yml"), config.to_string()).unwrap();

        let mut command = node.cluster("exec");
        command.args(["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=prometheus"]);
        command.args(["--log.level=error", "--web.listen-address", ADDRESS]).current_dir(state).stdin(Stdio::null());
        let prometheus = Self { node, process: command.spawn().unwrap() };
        eventually("Prometheus is ready", || node.try_sh(&promtool("up"), "").code == 0);
        prometheus
    }

    /// The samples now, each with its labels in `metric`.
    #[track_caller]
    pub fn query(&self, query: &str) -> Vec<Value> {
        serde_json::from_str(&self.node.sh(&promtool(query))).unwrap()
    }

    /// The value of the only sample.
    #[track_caller]
    pub fn value(&self, query: &str) -> Option<u64> {
        let [sample] = self.query(query).try_into().ok()?;
        sample["value"][1].as_str()?.parse().ok()
    }
}

fn promtool(query: &str) -> String {
    format!("promtool query instant --format=json http://{ADDRESS} '{query}'")
}

impl Drop for Prometheus<'_> {
    fn drop(&mut self) {
        // This ends only the way in. Prometheus itself ends with the node.
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
