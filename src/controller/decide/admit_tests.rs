//! Plans, against a model of the API server in which any write may be lost.

use std::collections::BTreeMap;

use k8s_openapi::jiff::Timestamp;
use proptest::prelude::*;
use vramshare_api::quota::{Budget, Key};
use vramshare_api::{DRIVER, Mib};

use super::admit::{Plan, Team, plan};
use super::charge::Charge;
use super::claim::{Claim, Hold, Want};
use super::fleet::{Device, Fleet, Kind};
use super::pod::{Extended, Pod};

const GPU_GIB: u64 = 16;

struct World {
    budget: Budget,
    pods: BTreeMap<String, Pod>,
    claims: BTreeMap<String, Claim>,
    fleet: Fleet,
}

impl World {
    fn new(hard_gib: u64) -> Self {
        let gpu = Device { kind: Kind::Shared { minimum: Mib(1) }, size: Mib::gib(GPU_GIB) };
        let (namespace, quota, hard) = ("team".into(), "gpus".into(), Mib::gib(hard_gib));
        Self {
            budget: Budget { namespace, quota, key: Key::Reserved, hard, used: None },
            pods: BTreeMap::new(),
            claims: BTreeMap::new(),
            fleet: Fleet::new([vec![("gpu".into(), gpu)]].iter(), Default::default()),
        }
    }

    /// One that may get any of these amounts.
    fn add_claim(&mut self, name: &str, gibs: &[u64]) {
        let want =
            |gib| Want { class: DRIVER.into(), count: Some(1), capacity: Some(Mib::gib(gib)), ..Want::default() };
        self.claims
            .insert(name.into(), Claim { wants: vec![gibs.iter().copied().map(want).collect()], ..Claim::default() });
    }

    fn add_pod(&mut self, name: &str, claims: &[&str]) -> &mut Pod {
        let created = Timestamp::from_second(self.pods.len() as i64).unwrap();
        let claims = claims.iter().map(|name| Some((*name).into())).collect();
        self.pods.entry(name.into()).or_insert(Pod {
            uid: name.into(),
            created,
            is_gated: true,
            claims,
            ..Pod::default()
        })
    }

    fn add(&mut self, name: &str, gib: u64) -> &mut Pod {
        self.add_claim(name, &[gib]);
        self.add_pod(name, &[name])
    }

    fn plan(&self) -> Plan {
        let pods = self.pods.iter().map(|(name, pod)| (name.as_str(), pod)).collect();
        let claims = self.claims.iter().map(|(name, claim)| (name.as_str(), claim)).collect();
        plan(&Team { budgets: vec![&self.budget], pods, claims, departed: Vec::new() }, &self.fleet)
    }

    /// Each bit of `lands` says whether one write does.
    fn reconcile(&mut self, lands: u32) {
        let (plan, mut bits) = (self.plan(), (0..).map(|bit| lands.rotate_right(bit) & 1 == 1));
        for (name, grant) in plan.grants.into_iter().filter(|_| bits.next().unwrap()) {
            let claim = self.claims.get_mut(&name).unwrap();
            (claim.grant, claim.granted_requests) = (grant, self.fleet.counted_requests(claim));
        }
        for name in plan.releases.into_iter().filter(|_| bits.next().unwrap()) {
            self.pods.get_mut(&name).unwrap().is_gated = false;
        }
    }

    /// As admission allows it: within the grant, whatever any pod's gate says.
    fn allocate(&mut self, name: &str, choice: usize) {
        let Some(claim) = self.claims.get_mut(name).filter(|claim| claim.holds.is_none()) else { return };
        let reserved = claim.wants[0][choice % claim.wants[0].len()].capacity;
        if claim.grant.map(|grant| grant.reserved) >= reserved {
            claim.holds = Some(vec![Hold { device: "gpu".into(), reserved, limit: reserved }]);
        }
    }

    fn bind_extended(&mut self, name: &str, uid: String) {
        if self.pods.get(name).is_some_and(Pod::may_get_extended) {
            self.pods.remove(name);
            let holds = Some(vec![Hold { device: "gpu".into(), reserved: None, limit: None }]);
            self.claims.insert(uid.clone(), Claim { holds, extended_for: Some(uid), ..Claim::default() });
        }
    }

    fn held(&self) -> Mib {
        self.claims.values().map(|claim| self.fleet.held(claim).reserved).sum()
    }
}

#[test]
fn priority_comes_first_then_age_and_a_large_pod_holds_nobody_back() {
    let mut world = World::new(10);
    world.add("too-large", 11);
    world.add("older", 4);
    world.add("newer", 4);
    world.add("urgent", 4).priority = 1;
    world.add("small", 2);
    let plan = world.plan();
    assert_eq!(plan.releases, ["urgent", "older", "small"]);
    assert!(plan.waiting[0].1.to_string().contains("allows 10Gi in all"));
    assert!(plan.waiting[1].1.to_string().contains("8Gi of the 10Gi"));
}

#[test]
fn a_claim_counts_once_and_a_lowered_quota_takes_nothing_back() {
    let mut world = World::new(8);
    world.add("first", 8);
    world.add_pod("second", &["first", "first"]);
    world.reconcile(u32::MAX);
    world.budget.hard = Mib(0);
    assert_eq!(world.plan(), Plan { used: Charge::both(Mib::gib(8)), ..Plan::default() });
    assert!(world.pods.values().all(|pod| !pod.is_gated));
}

#[test]
fn a_pod_behind_another_gate_takes_no_room() {
    let mut world = World::new(8);
    world.add("queued", 8).other_gates.push("kueue.x-k8s.io/admission".into());
    world.add("free", 8);
    assert_eq!(world.plan().releases, ["free"]);
}

#[test]
fn room_comes_back_from_a_claim_that_got_less_or_lost_its_pod() {
    let mut world = World::new(16);
    world.add_claim("either", &[12, 2]);
    world.add_pod("either", &["either"]);
    world.add("abandoned", 4);
    world.reconcile(u32::MAX);
    world.allocate("either", 1);
    world.pods.clear();
    assert_eq!(world.plan().used.reserved, Mib::gib(16));
    world.reconcile(u32::MAX);
    assert_eq!(world.plan().used.reserved, Mib::gib(2));
}

proptest! {
    #[test]
    fn allocations_never_pass_the_quota_and_nobody_waits_beside_room(
        steps in prop::collection::vec((0..12_u8, 0..5_u8, 0..5_u8, 1..14_u64, any::<u32>()), 0..300),
    ) {
        let mut world = World::new(24);
        for (step, (action, first, second, gib, bits)) in steps.into_iter().enumerate() {
            let (first, second) = (first.to_string(), second.to_string());
            match action {
                // It also swaps a claim under a pod that has been released.
                0 => world.add_claim(&first, &[gib, 3]),
                1 if !world.pods.contains_key(&first) => world.add_pod(&first, &[&first, &second]).is_gated &= bits % 3 > 0,
                2 if !world.pods.contains_key(&first) => {
                    let resource = "deviceclass.resource.kubernetes.io/gpu.vramshare.io";
                    world.add_pod(&first, &[]).extended.push(Extended { resource, class: DRIVER, count: 1 });
                }
                3 => drop(world.pods.remove(&first)),
                4 => world.claims.get_mut(&first).into_iter().for_each(|claim| claim.holds = None),
                5 => world.bind_extended(&first, format!("extended-{step}")),
                6 => drop(world.claims.pop_last()),
                7 | 8 => world.allocate(&first, bits as usize),
                _ => world.reconcile(bits),
            }
            prop_assert!(world.held() <= world.budget.hard);
            prop_assert!(world.held() <= world.plan().used.reserved);
        }
        (0..4).for_each(|_| world.reconcile(u32::MAX));
        let plan = world.plan();
        prop_assert!(plan.grants.is_empty() && plan.releases.is_empty(), "it does not come to rest: {plan:?}");
        prop_assert!(plan.waiting.iter().all(|(_, it)| plan.used.reserved + it.needed > world.budget.hard));
    }
}
