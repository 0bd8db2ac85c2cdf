//! Prometheus metrics. The series of a quota are made at each scrape, so those of a deleted one are simply gone.

use std::collections::BTreeMap;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use vramshare_api::Mib;
use vramshare_api::quota::Budget;

type Gauges = Family<Vec<(&'static str, String)>, Gauge>;

#[derive(Default)]
pub struct Metrics {
    errors: Counter,
}

impl Metrics {
    /// Logs a failure, and counts it.
    pub fn fail(&self, message: impl std::fmt::Display) {
        tracing::warn!("{message}");
        self.errors.inc();
    }

    /// `waiting` is the number of pods that wait for room, by namespace.
    pub fn encode(&self, is_leading: bool, budgets: &[&Budget], waiting: &BTreeMap<String, usize>) -> String {
        let [hard, used, pods]: [Gauges; 3] = Default::default();
        let bytes = |amount: Mib| amount.bytes().try_into().unwrap_or(i64::MAX);
        for budget in budgets {
            let namespace = ("namespace", budget.namespace.clone());
            let labels = vec![namespace.clone(), ("quota", budget.quota.clone()), ("key", budget.key.name().into())];
            hard.get_or_create(&labels).set(bytes(budget.hard));
            used.get_or_create(&labels).set(bytes(budget.used.unwrap_or_default()));
            pods.get_or_create(&vec![namespace]).set(waiting.get(&budget.namespace).map_or(0, |count| *count as i64));
        }
        let mut registry = Registry::with_prefix("vramshare");
        registry.register(
            "controller_leading",
            "1 in the controller that decides",
            ConstGauge::new(i64::from(is_leading)),
        );
        registry.register("controller_errors", "Requests to the API server that failed", self.errors.clone());
        registry.register("quota_hard_bytes", "What a ResourceQuota allows", hard);
        registry.register("quota_used_bytes", "What counts against a ResourceQuota", used);
        registry.register("quota_waiting_pods", "Pods that wait for room in a ResourceQuota", pods);
        let mut page = String::new();
        prometheus_client::encoding::text::encode(&mut page, &registry).expect("a String takes any text");
        page
    }
}
