//! Which of its templates the controller makes and deletes in a namespace.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use vramshare_api::quota::CONTROLLER;
use vramshare_api::shorthand;

use super::admit::Team;
use super::claim::MADE_FROM;

/// The label of those templates, and its value.
pub const MANAGED_BY: (&str, &str) = ("app.kubernetes.io/managed-by", CONTROLLER);
/// By then the controller manager has seen a new template. Its timestamp is up to a second early.
pub const SETTLING: SignedDuration = SignedDuration::from_secs(2);

#[derive(Debug, Default, PartialEq)]
pub struct Plan {
    /// By name, each with a pod that waits for it.
    pub create: BTreeMap<String, (Value, String)>,
    pub delete: Vec<String>,
    /// Pods that were there before their templates, with when the last of those was made. The controller manager backs
    /// off from such a pod for up to 17 minutes, unless the pod changes.
    pub wake: Vec<(String, String)>,
    /// Whether a pod may need waking after [`SETTLING`].
    pub look_again: bool,
}

/// `existing` has the time at which each template was made. One stays while a pod or a claim comes from it.
pub fn plan(team: &Team, existing: &BTreeMap<&str, &Timestamp>, now: Timestamp) -> Plan {
    let mut plan = Plan::default();
    let mut in_use = BTreeSet::from_iter(team.claims.values().filter_map(|claim| claim.template.as_deref()));
    for (&pod_name, pod) in team.pods.iter().filter(|(_, pod)| !pod.is_deleted) {
        in_use.extend(pod.templates.iter().map(String::as_str));
        for name in pod.templates.iter().filter(|name| !existing.contains_key(name.as_str())) {
            if !plan.create.contains_key(name) {
                plan.create.extend(template(name).map(|template| (name.clone(), (template, pod_name.into()))));
            }
        }
        let Some(&&made) = pod.templates.iter().filter_map(|name| existing.get(name.as_str())).max() else { continue };
        if pod.claims.contains(&None) && pod.created <= made && pod.woken != Some(made.to_string()) {
            if now.duration_since(made) < SETTLING {
                plan.look_again = true;
            } else {
                plan.wake.push((pod_name.into(), made.to_string()));
            }
        }
    }
    plan.delete = existing.keys().filter(|name| !in_use.contains(*name)).map(|name| (*name).into()).collect();
    plan
}

fn template(name: &str) -> Option<Value> {
    Some(json!({
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaimTemplate",
        "metadata": {"name": name, "labels": {MANAGED_BY.0: MANAGED_BY.1}},
        "spec": {"metadata": {"annotations": {MADE_FROM: name}}, "spec": {"devices": shorthand::devices(name)?}},
    }))
}

#[cfg(test)]
mod tests {
    use super::super::claim::Claim;
    use super::super::pod::Pod;
    use super::*;

    const NAME: &str = "vramshare.gpus-1.limit-1024mi";

    #[test]
    fn a_template_is_made_for_a_pod_which_is_woken_once() {
        let made = Timestamp::from_second(100).unwrap();
        let mut pod = Pod { claims: vec![None], templates: vec![NAME.into()], ..Pod::default() };
        let plan_for = |pod: &Pod, existing: &[(&str, &Timestamp)], now| {
            plan(&Team { pods: [("pod", pod)].into(), ..Team::default() }, &existing.iter().copied().collect(), now)
        };
        assert!(plan_for(&pod, &[], made).create.contains_key(NAME));
        assert_eq!(plan_for(&pod, &[(NAME, &made)], made), Plan { look_again: true, ..Plan::default() });
        pod.woken = Some(plan_for(&pod, &[(NAME, &made)], made + SETTLING).wake.remove(0).1);
        assert_eq!(plan_for(&pod, &[(NAME, &made)], made + SETTLING), Plan::default());
    }

    #[test]
    fn a_template_goes_with_its_last_claim() {
        let (now, claim) = (Timestamp::default(), Claim { template: Some(NAME.into()), ..Claim::default() });
        let existing = [(NAME, &now)].into();
        assert!(
            plan(&Team { claims: [("claim", &claim)].into(), ..Team::default() }, &existing, now).delete.is_empty()
        );
        assert_eq!(plan(&Team::default(), &existing, now).delete, [NAME]);
    }
}
