//! Prometheus metrics. Series of GPUs and containers are made at each scrape, so those of ended pods are simply gone.

use std::time::Duration;

use prometheus_client::encoding::EncodeMetric;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use vramshare_api::Mib;
use vramshare_api::report::{ContainerUsage, GpuUsage, NodeUsage};
use vramshare_core::verdict::Cause;

/// The watchdog's one action that is not a stop.
pub const LIMIT_RESET: &str = "limit_reset";

type Label = [(&'static str, &'static str); 1];
type Labels = Vec<(&'static str, String)>;

pub struct Metrics {
    durations: Family<Label, Histogram, fn() -> Histogram>,
    errors: Family<Label, Counter>,
    actions: Family<Label, Counter>,
    readings: Family<Label, Counter>,
}

impl Default for Metrics {
    fn default() -> Self {
        let histogram: fn() -> Histogram = || Histogram::new(exponential_buckets(0.0005, 3.0, 11));
        Self {
            durations: Family::new_with_constructor(histogram),
            errors: counters("call", &["prepare", "unprepare"]),
            actions: counters("action", &[&[LIMIT_RESET][..], &Cause::ALL.map(Cause::label)].concat()),
            readings: counters("result", &["ok", "failed"]),
        }
    }
}

/// Each starts at zero, since a counter that first appears at 1 shows no increase.
fn counters(label: &'static str, values: &[&'static str]) -> Family<Label, Counter> {
    let family = Family::<Label, Counter>::default();
    for value in values {
        drop(family.get_or_create(&[(label, value)]));
    }
    family
}

impl Metrics {
    pub fn count_call(&self, call: &'static str, duration: Duration, succeeded: bool) {
        self.durations.get_or_create(&[("call", call)]).observe(duration.as_secs_f64());
        self.errors.get_or_create(&[("call", call)]).inc_by((!succeeded).into());
    }

    pub fn count_action(&self, action: &'static str) {
        self.actions.get_or_create(&[("action", action)]).inc();
    }

    pub fn count_reading(&self, succeeded: bool) {
        self.readings.get_or_create(&[("result", if succeeded { "ok" } else { "failed" })]).inc();
    }

    pub fn encode(&self, usage: &NodeUsage) -> String {
        let mut registry = Registry::with_prefix("vramshare");
        registry.register("call_duration_seconds", "Time to prepare or unprepare one claim", self.durations.clone());
        registry.register("call_errors", "Claims that failed to prepare or unprepare", self.errors.clone());
        registry.register("watchdog_actions", "Limits set again and containers stopped", self.actions.clone());
        registry.register("watchdog_readings", "Readings of the use of a GPU", self.readings.clone());

        let bytes = |amount: Option<Mib>| amount.map(Mib::bytes);
        let mut per_gpu = |name: &str, help: &str, value: &dyn Fn(&GpuUsage) -> Option<u64>| {
            registry.register(name, help, gauges(usage.gpus.iter().map(|gpu| (gpu_labels(gpu), value(gpu)))));
        };
        per_gpu("gpu_capacity_bytes", "Memory that can be reserved", &|gpu| bytes(gpu.capacity));
        per_gpu("gpu_reserved_bytes", "Memory reserved by prepared claims", &|gpu| Some(gpu.reserved.bytes()));
        per_gpu("gpu_used_bytes", "Memory used by all processes, while a claim holds the GPU", &|gpu| bytes(gpu.used));
        per_gpu("gpu_unexplained_bytes", "Memory in use that no container explains", &|gpu| bytes(gpu.unexplained));
        per_gpu("gpu_unexplained_pinned_bytes", "The part of that which processes outside all claims hold", &|gpu| {
            bytes(gpu.unexplained_pinned)
        });
        per_gpu("gpu_shares", "Shares taken", &|gpu| Some(gpu.shares.into()));
        per_gpu("gpu_max_shares", "Shares offered", &|gpu| Some(gpu.max_shares.into()));
        per_gpu("gpu_healthy", "1 while the GPU takes new claims", &|gpu| Some(gpu.fault.is_none().into()));
        per_gpu("gpu_watchdog_failing", "1 while the watchdog cannot see or act on the GPU", &|gpu| {
            Some(gpu.watchdog_fault.is_some().into())
        });
        let mode = |gpu| ([gpu_labels(gpu), vec![("mode", gpu.mode.to_string())]].concat(), Some(1));
        registry.register(
            "gpu_mode",
            "Always 1; the label says how limits are enforced",
            gauges(usage.gpus.iter().map(mode)),
        );

        let mut per_container = |name: &str, help: &str, value: fn(&ContainerUsage) -> Option<Mib>| {
            let samples = usage.gpus.iter().flat_map(|gpu| {
                gpu.containers.iter().map(move |container| (container_labels(gpu, container), bytes(value(container))))
            });
            registry.register(name, help, gauges(samples));
        };
        per_container("container_request_bytes", "Memory guaranteed to the container", |it| Some(it.bounds.request));
        per_container("container_limit_bytes", "Its limit as written, if any", |it| it.bounds.limit);
        per_container("container_ceiling_bytes", "The hard limit in force, if any", |it| it.ceiling);
        per_container("container_used_bytes", "Memory that it uses", |it| it.used);

        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry).expect("writing to a string cannot fail");
        text
    }
}

fn gauges(
    samples: impl Iterator<Item = (Labels, Option<u64>)>,
) -> impl EncodeMetric + std::fmt::Debug + Send + Sync + 'static {
    let family = Family::<Labels, Gauge>::default();
    for (labels, value) in samples.filter_map(|(labels, value)| Some((labels, value?))) {
        family.get_or_create(&labels).set(value.cast_signed());
    }
    family
}

fn gpu_labels(gpu: &GpuUsage) -> Labels {
    vec![("gpu", gpu.uuid.clone())]
}

fn container_labels(gpu: &GpuUsage, container: &ContainerUsage) -> Labels {
    // The names come from the runtime's annotations, and the encoder escapes nothing.
    let text = |name: &str| name.replace(['\\', '"', '\n'], "_");
    let ContainerUsage { namespace, pod, container, .. } = container;
    vec![("gpu", gpu.uuid.clone()), ("namespace", text(namespace)), ("pod", text(pod)), ("container", text(container))]
}
