//! Checks that a node's container runtime supports CDI.

use super::node::GpuNode;
use super::version::numbers;
use crate::finding::{Finding, Level};

pub fn check(node: &GpuNode) -> Finding {
    let info = node.object.status.as_ref().and_then(|status| status.node_info.as_ref());
    let version = info.map_or("", |info| &info.container_runtime_version);
    let has_run_hook = node.usage().is_some_and(|usage| usage.gpus.iter().any(|gpu| !gpu.containers.is_empty()));
    judge(version, info.map_or("", |info| &info.kubelet_version), has_run_hook)
}

/// `version` is such as `containerd://2.1.4`.
fn judge(version: &str, kubelet: &str, has_run_hook: bool) -> Finding {
    let (name, number) = version.split_once("://").unwrap_or((version, ""));
    let say = |level: Level, rest| level.of("runtime", format!("{name} {number} {rest}."));
    match (name, numbers(number)) {
        ("containerd", Some(found @ (1, 7..) | found @ (2, _)))
            if found < (2, 2) && numbers(kubelet) >= Some((1, 36)) =>
        {
            say(Level::Warn, "is too old for Kubernetes 1.36").fix("Upgrade to containerd 2.2 or later.")
        }
        _ if has_run_hook => say(Level::Ok, "has started containers with CDI"),
        ("containerd", Some((2.., _))) | ("cri-o", _) => say(Level::Ok, "has CDI on by default"),
        ("containerd", Some((1, 7..))) => say(Level::Unknown, "has CDI off by default, and its setting cannot be seen")
            .fix("Set enable_cdi = true in the CRI section of containerd's config.toml."),
        ("containerd", Some(_)) => say(Level::Fail, "has no CDI").fix("Upgrade to containerd 2."),
        _ => say(Level::Unknown, "is not known to support CDI").fix("Use containerd 1.7 or later, or CRI-O."),
    }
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
            assert_eq!(judge(version, "v1.35.2", has_run_hook).level, level, "{version}");
        }
        let on_1_36 = |version| judge(version, "v1.36.0", true).level;
        assert_eq!([on_1_36("containerd://2.1.9"), on_1_36("containerd://2.2.0")], [Level::Warn, Level::Ok]);
    }
}
