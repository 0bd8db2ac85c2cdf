//! Checks that a node's daemons are ready, and that they find the NVIDIA driver.

use kube::ResourceExt;
use vramshare_api::report::{Problem, ProblemKind};

use super::node::{DaemonFacts, GKE_LABEL, GpuNode};
use crate::finding::{Finding, Level};

/// Every pod must be ready, since during an upgrade the old one would hide a broken new one.
pub fn check_readiness(node: &GpuNode, is_installed: bool) -> Vec<Finding> {
    let Some(daemons) = &node.daemons else { return Vec::new() };
    if daemons.is_empty() {
        if !is_installed {
            return Vec::new();
        }
        let fix = "Check the chart's values gpuNodeLabels, nodeSelector and tolerations against the node.";
        return vec![Level::Fail.of("daemon", "no daemon runs here.").fix(fix)];
    }
    let mut findings = Vec::new();
    for facts in daemons {
        let Some(why) = why_not_ready(facts) else { continue };
        let namespace = facts.daemon.pod.namespace().unwrap_or_default();
        let fix = match facts.problems().iter().find_map(|problem| fix_for(problem.kind, node)) {
            Some(fix) => fix.into(),
            None => format!("Read the Events and log of its pod in namespace {namespace}."),
        };
        findings.push(Level::Fail.of("daemon", format!("not ready: {}.", why.replace('\n', "; "))).fix(fix));
    }
    if findings.is_empty() {
        findings.push(Level::Ok.of("daemon", "ready."));
    }
    findings
}

/// `None` if it is ready. Its own answer wins over its pod's condition, which lags.
fn why_not_ready<'a>(facts: &'a DaemonFacts) -> Option<&'a str> {
    match &facts.readiness {
        Some(Ok(_)) => None,
        Some(Err(refusal)) if refusal.code == Some(503) => Some(&refusal.message),
        _ if facts.daemon.is_ready() => None,
        _ => Some(facts.daemon.waiting_reason().unwrap_or("its reason cannot be read")),
    }
}

/// The fix for a problem that keeps a daemon from giving its GPUs to pods. Other kinds have none.
pub fn fix_for(kind: ProblemKind, node: &GpuNode) -> Option<&'static str> {
    Some(match kind {
        ProblemKind::NoDriver => likely_root(node),
        ProblemKind::DriverStart => {
            "Make nvidia-smi work on the node: load the kernel's driver, or reboot if its package was upgraded."
        }
        ProblemKind::Wsl => "Use a Linux machine, and keep the daemon off this node with the chart's nodeSelector.",
        ProblemKind::Toolkit => {
            "Look for nvidia-ctk's error in the daemon's log, or set the chart's driverSpec to a current CDI spec on \
             the nodes."
        }
        ProblemKind::NoExec => "Set the chart's hookDir to a directory on the nodes that is not mounted noexec.",
        ProblemKind::Hook => {
            "The host needs glibc 2.28 or newer, and a security policy that lets it run the hook and load NVML. Run \
             that file there with the argument `check`."
        }
        _ => return None,
    })
}

/// What a problem means for the driver under `root`, or for the hook.
fn verdict(kind: ProblemKind, root: &str) -> Option<(&'static str, String)> {
    Some(match kind {
        ProblemKind::NoDriver => ("driver", format!("no working NVIDIA driver under {root}.")),
        ProblemKind::DriverStart => ("driver", format!("the NVIDIA driver under {root} does not start.")),
        ProblemKind::Wsl => ("driver", "WSL is not supported.".into()),
        ProblemKind::Toolkit => ("driver", format!("the mounts of the NVIDIA driver under {root} are not known.")),
        ProblemKind::NoExec => ("hook", "it is on a noexec mount, so no GPU pod can start.".into()),
        ProblemKind::Hook => ("hook", "it does not run on the host, so no limited pod can start.".into()),
        _ => return None,
    })
}

/// Each pod is judged with its own driver root, since an upgrade may change it.
pub fn check_driver(node: &GpuNode) -> Vec<Finding> {
    let mut failures = Vec::new();
    for facts in node.seen_daemons() {
        let Some(root) = facts.daemon.driver_root() else { continue };
        for &Problem { kind, .. } in facts.problems() {
            if let Some(((topic, message), fix)) = verdict(kind, root).zip(fix_for(kind, node)) {
                failures.push(Level::Fail.of(topic, message).fix(fix));
            }
        }
    }
    if !failures.is_empty() {
        return failures;
    }
    if let Some(working) = node.working_daemon()
        && let Some(root) = working.daemon.driver_root()
        && !node.published().is_empty()
    {
        return vec![Level::Ok.of("driver", format!("found under {root}."))];
    }
    vec![Level::Unknown.of("driver", "only a working daemon shows where the NVIDIA driver is.").fix(likely_root(node))]
}

fn likely_root(node: &GpuNode) -> &'static str {
    let labels = node.object.labels();
    if labels.get("nvidia.com/gpu.deploy.driver").is_some_and(|value| value == "true") {
        "The GPU Operator's driver needs driverRoot=/run/nvidia/driver."
    } else if labels.contains_key(GKE_LABEL) {
        "GKE needs driverRoot=/home/kubernetes/bin/nvidia."
    } else {
        "Set the chart's driverRoot: / for host packages, /run/nvidia/driver for the GPU Operator's driver."
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Node;

    use super::*;
    use crate::doctor::node::tests::{daemon_pod, gpu_node, troubled};
    use crate::gpus::tests::h100;

    fn lines(node: &GpuNode) -> Vec<String> {
        let findings = [check_readiness(node, true), check_driver(node)].concat();
        findings.iter().map(|finding| format!("{:?} {}", finding.level, finding.message)).collect()
    }

    #[test]
    fn a_working_daemon_does_not_hide_a_broken_successor() {
        let object = Node::default();
        let gpu = h100("node-0", 0);
        let old = daemon_pod("/old", true);
        let new = daemon_pod("/new", false);
        let ready = || DaemonFacts { daemon: &old, readiness: Some(Ok("ok".into())), usage: None };
        assert_eq!(lines(&gpu_node(&object, &gpu, vec![ready()])), ["Ok ready.", "Ok found under /old."]);

        let node = gpu_node(&object, &gpu, vec![ready(), troubled(&new, ProblemKind::NoDriver, "any words")]);
        assert_eq!(lines(&node), ["Fail not ready: any words.", "Fail no working NVIDIA driver under /new."]);

        let node = gpu_node(&object, &gpu, vec![ready(), DaemonFacts { daemon: &new, readiness: None, usage: None }]);
        assert_eq!(lines(&node), ["Fail not ready: its reason cannot be read.", "Ok found under /old."]);
    }

    #[test]
    fn the_kind_of_a_problem_decides_and_not_its_words() {
        let object = Node::default();
        let gpu = h100("node-0", 0);
        let pod = daemon_pod("/", false);
        for (kind, part) in [
            (ProblemKind::NoDriver, "driverRoot"),
            (ProblemKind::DriverStart, "load the kernel's driver"),
            (ProblemKind::Wsl, "Linux machine"),
            (ProblemKind::Toolkit, "driverSpec"),
            (ProblemKind::NoExec, "hookDir"),
            (ProblemKind::Hook, "glibc"),
        ] {
            let node = gpu_node(&object, &gpu, vec![troubled(&pod, kind, "libnvidia-ml not found")]);
            for finding in [&check_readiness(&node, true)[0], &check_driver(&node)[0]] {
                assert!(finding.level == Level::Fail && finding.fix.as_ref().unwrap().contains(part), "{finding:?}");
            }
        }
    }
}
