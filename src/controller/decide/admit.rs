//! Which of a namespace's pods may start.
//!
//! A claim under a quota can be allocated only while it has a grant, and it counts for as long as it has one. So the
//! allocations never pass the sum that is checked here.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashSet};

use vramshare_api::Mib;
use vramshare_api::quota::Budget;

use super::charge::{Charge, UNKNOWN};
use super::claim::Claim;
use super::fleet::Fleet;
use super::pod::Pod;

/// One namespace.
#[derive(Default)]
pub struct Team<'a> {
    pub budgets: Vec<&'a Budget>,
    pub pods: BTreeMap<&'a str, &'a Pod>,
    /// Pods that may have been given a claim for extended resources which has not been seen yet.
    pub departed: Vec<&'a Pod>,
    pub claims: BTreeMap<&'a str, &'a Claim>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Plan {
    /// What counts before any of this is done.
    pub used: Charge,
    /// The grants that change, by claim.
    pub grants: BTreeMap<String, Option<Charge>>,
    /// The pods whose gate goes, once their claims have their grants.
    pub releases: Vec<String>,
    pub waiting: Vec<(String, Shortage)>,
}

#[derive(Debug, PartialEq)]
pub struct Shortage {
    pub budget: Budget,
    pub used: Mib,
    pub needed: Mib,
}

/// Pods are taken by priority, then by age. One that does not fit holds back no other.
pub fn plan(team: &Team, fleet: &Fleet) -> Plan {
    if team.budgets.is_empty() {
        let gated = team.pods.iter().filter(|(_, pod)| pod.is_gated && !pod.is_deleted);
        return Plan { releases: gated.map(|(name, _)| (*name).into()).collect(), ..Plan::default() };
    }
    let mut plan = Plan { used: used(team, fleet), ..Plan::default() };
    // A pod that waits for someone else takes no room meanwhile.
    let mut queue = Vec::from_iter(team.pods.iter().filter(|(_, pod)| !pod.is_deleted && pod.other_gates.is_empty()));
    queue.sort_by_key(|(_, pod)| (Reverse(pod.priority), pod.created));

    let (mut used, mut granted) = (plan.used, BTreeMap::new());
    for (name, pod) in queue {
        let Some(claims) = claims_of(pod, team) else { continue };
        let open = claims.into_iter().filter(|name| team.claims[name].holds.is_none() && !granted.contains_key(name));
        let grants = Vec::from_iter(open.map(|name| (name, fleet.most(team.claims[name]))));
        let rises = grants.iter().map(|(name, most)| most.above(team.claims[name].grant.unwrap_or_default()));
        let needed = rises.chain(pod.is_gated.then(|| fleet.most_extended(pod))).sum();
        if let Some(shortage) = team.budgets.iter().find_map(|budget| shortage(budget, used, needed)) {
            plan.waiting.push(((*name).into(), shortage));
            continue;
        }
        used = used + needed;
        granted.extend(grants);
        plan.releases.extend(pod.is_gated.then(|| (*name).into()));
    }

    for (name, claim) in &team.claims {
        let grant = match claim.holds {
            // One that got less gives up its grant, with which it could be allocated again and get more.
            Some(_) => claim.grant.filter(|grant| grant.above(fleet.held(claim)) == Charge::NONE),
            None => granted.get(name).copied().filter(|grant| *grant != Charge::NONE),
        };
        let is_open = grant.is_some() && claim.holds.is_none();
        if grant != claim.grant || (is_open && claim.granted_requests != fleet.counted_requests(claim)) {
            plan.grants.insert((*name).into(), grant);
        }
    }
    plan
}

fn used(team: &Team, fleet: &Fleet) -> Charge {
    let pods = Vec::from_iter(team.pods.values().chain(&team.departed).filter(|pod| pod.may_get_extended()));
    // Until it is bound such a pod may be given another claim, so it counts in its claim's place.
    let uids: HashSet<&String> = pods.iter().map(|pod| &pod.uid).collect();
    let is_counted = |claim: &Claim| claim.extended_for.as_ref().is_some_and(|pod| uids.contains(pod));
    let claims = team.claims.values().filter(|claim| !is_counted(claim) || claim.grant.is_some());
    let claims = claims.map(|claim| fleet.held(claim).max(claim.grant.unwrap_or_default()));
    claims.chain(pods.iter().map(|pod| fleet.most_extended(pod))).sum()
}

/// `None` until all of them exist.
fn claims_of<'a>(pod: &'a Pod, team: &Team) -> Option<BTreeSet<&'a str>> {
    let exists = |name: &&str| team.claims.get(name).is_some_and(|claim| !claim.is_deleted);
    pod.claims.iter().map(|name| name.as_deref().filter(exists)).collect()
}

fn shortage(budget: &Budget, used: Charge, needed: Charge) -> Option<Shortage> {
    let (used, needed) = (used.under(budget.key), needed.under(budget.key));
    let fits = needed == Mib(0) || (needed < UNKNOWN && used + needed <= budget.hard);
    (!fits).then(|| Shortage { budget: budget.clone(), used, needed })
}

impl std::fmt::Display for Shortage {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self { budget: Budget { quota, key, hard, .. }, used, needed } = self;
        let key = key.name();
        if *needed >= UNKNOWN {
            write!(
                formatter,
                "ResourceQuota {quota} counts it as a whole GPU under {key}, but no GPU is published or one has no \
                 known size. Give it a limit, or run kubectl vram doctor."
            )
        } else if needed > hard {
            write!(
                formatter,
                "It could take {needed} of {key}, and ResourceQuota {quota} allows {hard} in all. Ask for less, or \
                 have the quota raised."
            )
        } else {
            write!(
                formatter,
                "It could take {needed} of {key}, and {used} of the {hard} in ResourceQuota {quota} are in use. It \
                 starts when there is room."
            )
        }
    }
}
