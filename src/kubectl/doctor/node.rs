//! Checks of one GPU node.

use k8s_openapi::api::core::v1::{Event, Node};
use kube::ResourceExt;
use vramshare_api::report::{NodeUsage, Reason};
use vramshare_api::{Mode, TAINT, device_name, device_uuid};

use super::gates::SHARING_GATE;
use super::version::numbers;
use crate::cluster::{Answer, MAX_PROXIED_NODES};
use crate::daemons::DaemonPod;
use crate::finding::{Finding, Level};
use crate::gpus::PublishedGpu;
use crate::slices::SliceSpec;
use crate::text::count;

const GKE_LABEL: &str = "cloud.google.com/gke-accelerator";
/// The chart's default `gpuNodeLabels`.
const GPU_LABELS: [&str; 5] = [
    "nvidia.com/gpu.present",
    "feature.node.kubernetes.io/pci-10de.present",
    "feature.node.kubernetes.io/pci-0302_10de.present",
    GKE_LABEL,
    "kubernetes.azure.com/accelerator",
];
const NVIDIA_DRA_DRIVER: &str = "gpu.nvidia.com";

/// A list that is `None` could not be seen.
pub struct GpuNode<'a> {
    pub name: &'a str,
    pub node: &'a Node,
    pub is_installed: bool,
    pub daemon: Option<Option<&'a DaemonPod>>,
    pub gpus: Option<Vec<&'a PublishedGpu>>,
    pub other_slices: Option<Vec<&'a SliceSpec>>,
    pub events: Vec<&'a Event>,
    pub pages: Pages,
}

/// `None` where the node was not asked.
#[derive(Default)]
pub struct Pages {
    pub kubelet_metrics: Option<Answer<String>>,
    pub readiness: Option<Answer<String>>,
    pub usage: Option<NodeUsage>,
}

impl GpuNode<'_> {
    pub fn has_gpus(&self) -> bool {
        let is_marked = |label: &&str| self.node.labels().get(*label).is_some_and(|value| value != "false");
        GPU_LABELS.iter().any(is_marked)
            || self.daemon.flatten().is_some()
            || !self.published().is_empty()
            || !self.rivals().is_empty()
    }

    pub fn check(&self) -> Vec<Finding> {
        let mut findings = vec![self.runtime()];
        findings.extend(self.kubelet());
        findings.extend(self.daemon());
        findings.push(self.driver_root());
        findings.extend(self.modes());
        findings.push(self.other_plugins());
        findings
    }

    fn published(&self) -> &[&PublishedGpu] {
        self.gpus.as_deref().unwrap_or_default()
    }

    fn runtime(&self) -> Finding {
        let info = self.node.status.as_ref().and_then(|status| status.node_info.as_ref());
        let has_run_hook = self.pages.usage.iter().flat_map(|usage| &usage.gpus).any(|gpu| !gpu.containers.is_empty());
        runtime(info.map_or("", |info| &info.container_runtime_version), has_run_hook)
    }

    fn kubelet(&self) -> Vec<Finding> {
        let why = match &self.pages.kubelet_metrics {
            Some(Ok(metrics)) => return kubelet(metrics),
            Some(Err(refusal)) => refusal.of("read the kubelet's metrics by nodes/proxy"),
            None => format!("only {MAX_PROXIED_NODES} nodes are asked; choose one with --node"),
        };
        vec![unknown_cgroups(&why)]
    }

    fn daemon(&self) -> Option<Finding> {
        let Some(daemon) = self.daemon? else {
            let fix = "Check the chart's values gpuNodeLabels, nodeSelector and tolerations against the node.";
            return self.is_installed.then(|| Level::Fail.of("daemon", "no daemon runs here.").fix(fix));
        };
        let mut statuses = daemon.0.status.iter().flat_map(|status| status.container_statuses.iter().flatten());
        let waiting = statuses.find_map(|status| status.state.as_ref()?.waiting.as_ref()?.reason.as_deref());
        let why = match (waiting, &self.pages.readiness) {
            // The proxy's own 503 speaks of reaching the service.
            (_, Some(Err(refusal))) if refusal.code == Some(503) && !refusal.message.contains("trying to reach") => {
                &refusal.message
            }
            (_, Some(Ok(_))) => return Some(Level::Ok.of("daemon", "ready.")),
            _ if daemon.is_ready() => return Some(Level::Ok.of("daemon", "ready.")),
            (Some(reason), _) => reason,
            _ => "its reason cannot be read",
        };
        let namespace = daemon.0.namespace().unwrap_or_default();
        let fix = format!("Read the Events and log of its pod in namespace {namespace}.");
        Some(Level::Fail.of("daemon", format!("not ready: {}.", why.replace('\n', "; "))).fix(fix))
    }

    fn driver_root(&self) -> Finding {
        let labels = self.node.labels();
        let likely = match labels.get("nvidia.com/gpu.deploy.driver") {
            Some(value) if value == "true" => "The GPU Operator's driver needs driverRoot=/run/nvidia/driver.",
            _ if labels.contains_key(GKE_LABEL) => "GKE needs driverRoot=/home/kubernetes/bin/nvidia.",
            _ => "Set the chart's driverRoot: / for host packages, /run/nvidia/driver for the GPU Operator's driver.",
        };
        let root = self.daemon.flatten().and_then(|daemon| daemon.variable("VRAMSHARE_DRIVER_ROOT"));
        let problem = self.pages.readiness.as_ref().and_then(|answer| answer.as_ref().err());
        let is_lost =
            problem.is_some_and(|it| ["libnvidia-ml", "start NVML"].iter().any(|part| it.message.contains(part)));
        match root {
            Some(root) if is_lost => {
                Level::Fail.of("driver", format!("no working NVIDIA driver under {root}.")).fix(likely)
            }
            Some(root) if !self.published().is_empty() => Level::Ok.of("driver", format!("found under {root}.")),
            _ => Level::Unknown.of("driver", "only a working daemon shows where the NVIDIA driver is.").fix(likely),
        }
    }

    fn modes(&self) -> Vec<Finding> {
        if self.gpus.as_ref().is_some_and(Vec::is_empty) && self.daemon.flatten().is_some_and(DaemonPod::is_ready) {
            let fix = "Check excludeGpus in the GpuSharingPolicy, and the node's Events for GpuUnavailable.";
            return vec![Level::Warn.of("gpus", "no GPU is published.").fix(fix)];
        }
        let (instances, gpus): (Vec<&PublishedGpu>, Vec<&PublishedGpu>) =
            self.published().iter().partition(|gpu| gpu.is_mig);
        let mut findings: Vec<Finding> = gpus.iter().map(|gpu| self.mode(gpu)).collect();
        if !instances.is_empty() {
            findings.push(Level::Ok.of("gpus", format!("{}, offered whole.", count(instances.len(), "MIG instance"))));
        }
        for gpu in self.published().iter().filter(|gpu| !gpu.taints.is_empty()) {
            let plain = || format!("{} is tainted with {}", device_uuid(&gpu.name), gpu.taints.join(", "));
            let message = self.event(Reason::GpuUnavailable, gpu).map_or_else(plain, String::from);
            let fix = format!("Drain the node and reset the GPU. The daemon lifts {TAINT} once the GPU works.");
            findings.push(Level::Fail.of("gpus", format!("{message}.")).fix(fix));
        }
        findings
    }

    fn mode(&self, gpu: &PublishedGpu) -> Finding {
        let mut usages = self.pages.usage.iter().flat_map(|usage| &usage.gpus);
        let reason = usages.find(|usage| device_name(&usage.uuid) == gpu.name).and_then(|it| it.mode_reason.as_deref());
        let announced = self.event(Reason::GpuNotShared, gpu).and_then(|message| Some(message.split_once(": ")?.1));
        // Without the UUID, GPUs with the same reason share a line.
        let because = |reason: Option<&str>| {
            reason.map_or("the reason cannot be seen".into(), |it| it.replace(&device_uuid(&gpu.name), "the GPU"))
        };
        match gpu.mode {
            _ if !gpu.is_shared => Level::Warn
                .of("gpus", format!("offered only whole: {}.", because(announced.or(reason))))
                .fix("Sharing needs the gate, a known memory size, and a driver that one of the two modes supports."),
            Some(Mode::Cgroup) => Level::Ok.of("gpus", "shared in cgroup mode: the NVIDIA driver enforces limits."),
            Some(Mode::Interposer) => Level::Ok.of("gpus", format!("shared in interposer mode: {}.", because(reason))),
            Some(Mode::Off) => Level::Warn
                .of("gpus", "shared with enforcement off, as the GpuSharingPolicy asks.")
                .fix("Set its enforcement to Auto."),
            Some(Mode::None) | None => Level::Fail
                .of("gpus", format!("shared, but no limit can be enforced: {}.", because(reason)))
                .fix("Set enforcement to Auto in the GpuSharingPolicy, or restore the driver that was there."),
        }
    }

    /// The newest message about this GPU.
    fn event(&self, reason: Reason, gpu: &PublishedGpu) -> Option<&str> {
        let (reason, uuid) = (Some(reason.to_string()), device_uuid(&gpu.name));
        let is_about = |event: &&&Event| event.reason == reason && event.message.iter().any(|it| it.starts_with(&uuid));
        self.events.iter().filter(is_about).max_by_key(|event| &event.event_time)?.message.as_deref()
    }

    /// Who else hands out this node's GPUs.
    fn rivals(&self) -> Vec<String> {
        let allocatable = self.node.status.iter().flat_map(|status| status.allocatable.iter().flatten());
        let resources = allocatable.filter(|(name, amount)| name.starts_with("nvidia.com/") && amount.0 != "0");
        let is_ours = |uuid: &str| self.published().iter().any(|gpu| gpu.name == device_name(uuid));
        let overlaps = |slice: &&&SliceSpec| match self.published() {
            [] => slice.driver == NVIDIA_DRA_DRIVER && !slice.devices.is_empty(),
            _ => slice.devices.iter().filter_map(|device| device.uuid()).any(is_ours),
        };
        let drivers = self.other_slices.iter().flatten().filter(overlaps).map(|it| format!("DRA driver {}", it.driver));
        let mut rivals: Vec<_> =
            resources.map(|(name, _)| format!("a device plugin for {name}")).chain(drivers).collect();
        rivals.dedup();
        rivals
    }

    fn other_plugins(&self) -> Finding {
        const FIX: &str = "Switch it off on these nodes (with the GPU Operator: devicePlugin.enabled=false), or keep \
                           vramshare off them with the chart's nodeSelector.";
        let rivals = self.rivals().join(" and ");
        match (rivals.is_empty(), self.published().is_empty()) {
            (true, _) if self.other_slices.is_none() => Level::Unknown
                .of("plugins", "other DRA drivers cannot be seen.")
                .fix("Run this with the right to list ResourceSlices."),
            (true, _) => Level::Ok.of("plugins", "no other plugin hands out the GPUs."),
            (false, true) => Level::Warn.of("plugins", format!("the GPUs are handed out by {rivals}.")).fix(FIX),
            (false, false) => Level::Fail
                .of("plugins", format!("the same GPUs are handed out by {rivals}, so no reservation holds."))
                .fix(FIX),
        }
    }
}

/// `version` is such as `containerd://2.1.4`.
fn runtime(version: &str, has_run_hook: bool) -> Finding {
    let (name, number) = version.split_once("://").unwrap_or((version, ""));
    let say = |level: Level, rest| level.of("runtime", format!("{name} {number} {rest}."));
    match (name, numbers(number)) {
        _ if has_run_hook => say(Level::Ok, "has started containers with CDI"),
        ("containerd", Some((2.., _))) | ("cri-o", _) => say(Level::Ok, "has CDI on by default"),
        ("containerd", Some((1, 7..))) => say(Level::Unknown, "has CDI off by default, and its setting cannot be seen")
            .fix("Set enable_cdi = true in the CRI section of containerd's config.toml."),
        ("containerd", Some(_)) => say(Level::Fail, "has no CDI").fix("Upgrade to containerd 2."),
        _ => say(Level::Unknown, "is not known to support CDI").fix("Use containerd 1.7 or later, or CRI-O."),
    }
}

fn kubelet(metrics: &str) -> Vec<Finding> {
    let value = |series: &str| metrics.lines().find(|line| line.starts_with(series))?.rsplit(' ').next();
    let cgroups = match value("kubelet_cgroup_version ") {
        Some("2") => Level::Ok.of("cgroups", "cgroup v2."),
        Some(_) => Level::Fail
            .of("cgroups", "cgroup v1, on which no limit can be set.")
            .fix("Boot the node with systemd.unified_cgroup_hierarchy=1."),
        None => unknown_cgroups("the kubelet does not report it"),
    };
    let is_gate_off = value(&format!("kubernetes_feature_enabled{{name=\"{SHARING_GATE}\"")) == Some("0");
    let gate = Level::Warn.of("gates", format!("{SHARING_GATE} is off in the kubelet."));
    [cgroups].into_iter().chain(is_gate_off.then(|| gate.fix("Switch it on in the kubelet's featureGates."))).collect()
}

fn unknown_cgroups(why: &str) -> Finding {
    let fix = "On the node, `stat -fc %T /sys/fs/cgroup` should print cgroup2fs.";
    Level::Unknown.of("cgroups", format!("version not seen: {why}.")).fix(fix)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cdi_is_ok_only_with_evidence() {
        for (version, has_run_hook, level) in [
            ("containerd://1.6.33", false, Level::Fail),
            ("containerd://1.7.24~ds1", false, Level::Unknown),
            ("containerd://1.7.24~ds1", true, Level::Ok),
            ("containerd://2.1.4-k3s1", false, Level::Ok),
            ("cri-o://1.34.0", false, Level::Ok),
            ("docker://27.0.1", false, Level::Unknown),
        ] {
            assert_eq!(runtime(version, has_run_hook).level, level, "{version}");
        }
    }

    #[test]
    fn the_kubelets_metrics_give_cgroups_and_gate() {
        let levels = |metrics| kubelet(metrics).iter().map(|finding| finding.level).collect::<Vec<_>>();
        let old =
            "kubelet_cgroup_version 1\nkubernetes_feature_enabled{name=\"DRAConsumableCapacity\",stage=\"ALPHA\"} 0";
        assert_eq!(levels(old), [Level::Fail, Level::Warn]);
        assert_eq!(levels("# HELP kubelet_cgroup_version x\nkubelet_cgroup_version 2\n"), [Level::Ok]);
        assert_eq!(levels(""), [Level::Unknown]);
    }
}
