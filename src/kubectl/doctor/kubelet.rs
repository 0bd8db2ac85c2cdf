//! Checks of what a kubelet's metrics show: the version of cgroups, and the sharing gate.

use super::gates::SHARING_GATE;
use super::node::GpuNode;
use crate::cluster::MAX_PROXIED_NODES;
use crate::finding::{Finding, Level};

pub fn check(node: &GpuNode) -> Vec<Finding> {
    let why = match &node.kubelet_metrics {
        Some(Ok(metrics)) => return judge(metrics),
        Some(Err(refusal)) => refusal.of("read the kubelet's metrics by nodes/proxy"),
        None => format!("only {MAX_PROXIED_NODES} nodes are asked; choose one with --node"),
    };
    vec![unknown_cgroups(&why)]
}

fn judge(metrics: &str) -> Vec<Finding> {
    let cgroups = match value(metrics, "kubelet_cgroup_version ") {
        Some("2") => Level::Ok.of("cgroups", "cgroup v2."),
        Some(_) => Level::Fail
            .of("cgroups", "cgroup v1, on which no limit can be set.")
            .fix("Boot the node with systemd.unified_cgroup_hierarchy=1."),
        None => unknown_cgroups("the kubelet does not report it"),
    };
    let mut findings = vec![cgroups];
    if value(metrics, &format!("kubernetes_feature_enabled{{name=\"{SHARING_GATE}\"")) == Some("0") {
        let fix = "Switch it on in the kubelet's featureGates.";
        findings.push(Level::Warn.of("gates", format!("{SHARING_GATE} is off in the kubelet.")).fix(fix));
    }
    findings
}

/// The last word of the first line that begins with `series`.
fn value<'a>(metrics: &'a str, series: &str) -> Option<&'a str> {
    let line = metrics.lines().find(|line| line.starts_with(series))?;
    line.rsplit(' ').next()
}

fn unknown_cgroups(why: &str) -> Finding {
    let fix = "On the node, `stat -fc %T /sys/fs/cgroup` should print cgroup2fs.";
    Level::Unknown.of("cgroups", format!("version not seen: {why}.")).fix(fix)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kubelets_metrics_give_cgroups_and_gate() {
        let levels = |metrics| judge(metrics).iter().map(|finding| finding.level).collect::<Vec<_>>();
        let old =
            "kubelet_cgroup_version 1\nkubernetes_feature_enabled{name=\"DRAConsumableCapacity\",stage=\"ALPHA\"} 0";
        assert_eq!(levels(old), [Level::Fail, Level::Warn]);
        assert_eq!(levels("# HELP kubelet_cgroup_version x\nkubelet_cgroup_version 2\n"), [Level::Ok]);
        assert_eq!(levels(""), [Level::Unknown]);
    }
}
