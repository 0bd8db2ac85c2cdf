//! Decisions as patches, each for the version of its object that the cache holds.

use k8s_openapi::jiff::Timestamp;
use serde_json::{Map, Value, json};
use vramshare_api::quota::{Budget, WAITING};

use crate::cache::Cache;
use crate::decide::admit;
use crate::decide::charge::Charge;
use crate::decide::claim::GRANT;
use crate::notices::Notice;
use crate::table::Table;
use crate::writes::Edit;

/// The annotation that [`fence`] sets.
const FENCED: &str = "controller.vramshare.io/fenced";

/// A plan for the quotas, as requests.
pub struct Admission {
    pub budgets: Vec<Budget>,
    pub grants: Vec<Edit>,
    /// Each with the pod's claims.
    pub releases: Vec<(Edit, Vec<String>)>,
    pub statuses: Vec<Edit>,
    pub notices: Vec<Notice>,
}

impl Admission {
    pub fn decide(cache: &Cache, namespace: &str) -> Self {
        let team = cache.team(namespace);
        let plan = admit::plan(&team, cache.fleet());
        let grant = |(name, grant): (String, Option<_>)| {
            let claim = team.claims[&*name];
            let text = grant.map(|grant| claim.grant_text(grant, &cache.fleet().counted_requests(claim)));
            edit(&cache.claims, namespace, &name, annotation(GRANT, text.as_ref()))
        };
        let release = |name: String| {
            let pod = team.pods[&*name];
            let gates = Vec::from_iter(pod.other_gates.iter().map(|name| json!({"name": name})));
            let edit = edit(&cache.pods, namespace, &name, json!({"spec": {"schedulingGates": gates}}))?;
            Some((edit, pod.claims.iter().flatten().cloned().collect()))
        };
        let status = |(name, budgets): (&str, &Vec<Budget>)| {
            let stale = budgets.iter().filter(|budget| budget.used != Some(plan.used.under(budget.key)));
            let used =
                Map::from_iter(stale.map(|it| (it.key.name().into(), it.key.write(plan.used.under(it.key)).into())));
            edit(&cache.quotas, namespace, name, json!({"status": {"used": used}})).filter(|_| !used.is_empty())
        };
        let notice = |(pod, shortage): (String, admit::Shortage)| Notice {
            uid: team.pods[&*pod].uid.clone(),
            reason: WAITING,
            message: shortage.to_string(),
            gist: format!("{} {}", shortage.needed, shortage.needed > shortage.budget.hard),
            pod,
        };
        Self {
            budgets: team.budgets.iter().copied().cloned().collect(),
            statuses: cache.quotas.within(namespace).filter_map(status).collect(),
            grants: plan.grants.into_iter().filter_map(grant).collect(),
            releases: plan.releases.into_iter().filter_map(release).collect(),
            notices: plan.waiting.into_iter().map(notice).collect(),
        }
    }
}

/// Gives a new version to each claim and pod that a deposed leader may be about to let through, so that its patch fails.
pub fn fence(cache: &Cache, namespace: &str) -> (Vec<Edit>, Vec<Edit>) {
    let patch = annotation(FENCED, Some(&Timestamp::now().to_string()));
    let claims = cache.claims.within(namespace).filter(|(_, claim)| cache.fleet().most(claim) != Charge::NONE);
    let pods = cache.pods.within(namespace).filter(|(_, pod)| pod.is_gated && !pod.extended.is_empty());
    (
        claims.filter_map(|(name, _)| edit(&cache.claims, namespace, name, patch.clone())).collect(),
        pods.filter_map(|(name, _)| edit(&cache.pods, namespace, name, patch.clone())).collect(),
    )
}

pub fn edit<T>(table: &Table<T>, namespace: &str, name: &str, patch: Value) -> Option<Edit> {
    Some(Edit { name: name.into(), version: table.get(namespace, name)?.version.clone(), patch })
}

/// A patch that sets or removes one.
pub fn annotation(key: &str, value: Option<&String>) -> Value {
    json!({"metadata": {"annotations": {key: value}}})
}
