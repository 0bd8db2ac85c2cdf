//! Checks of the chart's admission policies.

use super::gates::SHARING_GATE;
use super::setup::{COUNT_POLICY, Setup, ValidatingNames};
use super::unseen::unseen;
use crate::finding::{Finding, Level};

const RESERVE_POLICY: &str = "vramshare-reserve";

pub fn check_reserving(setup: &Setup) -> Finding {
    const CONSEQUENCE: &str = "so a claim with only a limit reserves a whole GPU";
    const SWITCH_ON: &str = "Before 1.36, switch on the MutatingAdmissionPolicy gate and \
                             admissionregistration.k8s.io/v1beta1. Claims from `kubectl vram template` need neither.";
    let say = |level: Level, message: &str| level.of("admission", message);
    if setup.claim_trial.as_ref().is_ok_and(|trial| trial.adds_capacity) {
        return say(Level::Ok, &format!("{RESERVE_POLICY} turns a claim's limit into a reservation."));
    }
    let is_absent = setup.is_installed() == Some(false);
    match setup.mutating_version {
        Ok(None) => {
            return say(Level::Warn, &format!("MutatingAdmissionPolicy is not served, {CONSEQUENCE}.")).fix(SWITCH_ON);
        }
        Ok(Some("v1")) if is_absent => return say(Level::Ok, "MutatingAdmissionPolicy is served."),
        // The beta API proves nothing, since it is served even while its gate is off.
        Ok(Some(_)) if is_absent => {
            return say(Level::Unknown, "MutatingAdmissionPolicy is served, but its gate cannot be seen yet.")
                .fix("Check again after installing.");
        }
        _ => {}
    }
    if setup.claim_trial.as_ref().is_ok_and(|trial| trial.keeps_capacity) {
        return say(Level::Warn, &format!("{RESERVE_POLICY} is not in force, {CONSEQUENCE}."))
            .fix(format!("Run helm upgrade with admission.reserve=true. {SWITCH_ON}"));
    }
    say(Level::Unknown, &format!("{RESERVE_POLICY} shows only in a claim's dry run, with {SHARING_GATE} on."))
        .fix("With that gate on, name a namespace where you may create claims, with -n.")
}

/// The policy's rules depend on the version for which the chart was rendered, which may not be the cluster's.
pub fn check_counting(setup: &Setup, minor: Option<u32>) -> Option<Finding> {
    const RENDER_AGAIN: &str = "Run helm upgrade, or give helm template this cluster's --kube-version.";
    // Where the gate is off there are no shares.
    if !setup.claim_trial.as_ref().is_ok_and(|trial| trial.keeps_capacity) {
        return None;
    }
    let (level, rest) = match (minor?, setup.count_rules.as_ref().ok()?) {
        (..35, 34) | (35, 35) => (Level::Ok, "refuses a count of shares that the scheduler would mishandle"),
        (..35, _) => (Level::Fail, "is not in force for this version, so a tenant can crash the scheduler"),
        (35, 36..) => (Level::Warn, "is not in force for this version, so a count of shares can get one GPU twice"),
        (36.., 36..) => return None,
        (35.., _) => (Level::Warn, "is that of an older Kubernetes, and refuses too much"),
    };
    let finding = level.of("admission", format!("{COUNT_POLICY} {rest}."));
    Some(if level == Level::Ok { finding } else { finding.fix(RENDER_AGAIN) })
}

pub fn check_validation(setup: &Setup) -> Vec<Finding> {
    let names = match &setup.validating {
        Ok(names) => names,
        Err(refusal) => return vec![unseen("admission", "list ValidatingAdmissionPolicies", refusal)],
    };
    vec![
        check_policy(
            names,
            "vramshare-validate",
            "mistakes in claims show only when a pod starts",
            "Run helm upgrade with admission.validate=true.",
        ),
        check_policy(
            names,
            "vramshare-own-node",
            "one node's daemon could write another's slices",
            "Run helm upgrade.",
        ),
    ]
}

fn check_policy(names: &ValidatingNames, policy: &str, consequence: &str, fix: &str) -> Finding {
    let is_among = |names: &[String]| names.iter().any(|name| name.starts_with(policy));
    if is_among(&names.policies) && is_among(&names.bindings) {
        return Level::Ok.of("admission", format!("{policy} is installed and bound."));
    }
    Level::Warn.of("admission", format!("{policy} or its binding is missing, so {consequence}.")).fix(fix)
}
