//! How a GPU is offered, given the policy and the claims that hold it.

use vramshare_api::Mib;
use vramshare_api::policy::{EnforcementSetting, GpuSharingPolicySpec as Policy};

use crate::claims::Reservations;
use crate::gpu::Gpu;
use crate::mechanism::{Enforcement, Mechanism};

#[derive(Clone, Debug, PartialEq)]
pub struct Offer {
    pub enforcement: Enforcement,
    /// Why the best mechanism is not in use.
    pub enforcement_reason: Option<String>,
    /// The usable memory.
    pub size: Option<Mib>,
    /// What can be reserved.
    pub capacity: Option<Mib>,
    pub max_shares: u32,
    pub min_request: Mib,
    /// Why it is offered only whole.
    pub whole_reason: Option<String>,
    /// Why it takes no new claims.
    pub fault: Option<String>,
    pub is_excluded: bool,
}

impl Offer {
    pub fn new(gpu: &Gpu, policy: &Policy, reservations: Reservations) -> Self {
        let (enforcement, enforcement_reason) = choose(gpu, policy.demand());
        let has_shares = reservations.shared > 0;
        let size = size(gpu, policy).or(has_shares.then_some(reservations.reserved));
        let capacity = size.map(|size| capacity(size, policy, reservations));
        // A shared GPU stays shared, since the scheduler books it twice if it changes under its claims.
        let whole_reason = if has_shares {
            None
        } else {
            gpu.why_exclusive().or_else(|| whole_reason(&enforcement, size, policy, reservations))
        };
        let fault = match (gpu.fault, &enforcement) {
            (Some(fault), _) => Some(fault.to_string()),
            (None, Enforcement::Impossible(_)) if has_shares => {
                Some("it is shared, and limits can no longer be enforced".into())
            }
            (None, _) => gpu.why_exclusive().filter(|_| has_shares),
        };
        let is_named = |uuid| policy.excludes(uuid, gpu.pci_address.as_deref());
        Self {
            enforcement,
            enforcement_reason,
            size,
            capacity,
            max_shares: policy.max_shares_per_gpu.max(reservations.shared),
            min_request: capacity.map_or(policy.min_request, |capacity| policy.min_request.min(capacity - Mib(1))),
            whole_reason,
            fault,
            is_excluded: is_named(&gpu.uuid) || is_named(gpu.physical_uuid()),
        }
    }

    /// As the scheduler sees it. `sharing_is_served` says whether the API server keeps the fields that sharing needs.
    pub fn published(gpu: &Gpu, policy: &Policy, reservations: Reservations, sharing_is_served: bool) -> Self {
        let mut offer = Self::new(gpu, policy, reservations);
        if !sharing_is_served && reservations.shared == 0 && !matches!(offer.enforcement, Enforcement::Impossible(_)) {
            offer.whole_reason =
                Some("the API server drops the sharing fields; switch on the DRAConsumableCapacity gate".into());
        }
        offer
    }
}

/// The usable memory, as NVML or else the policy gives it.
pub fn size(gpu: &Gpu, policy: &Policy) -> Option<Mib> {
    gpu.usable.or(policy.memory_override)
}

fn capacity(size: Mib, policy: &Policy, reservations: Reservations) -> Mib {
    // It does not grow under a claim of the whole GPU, since that would make room for a neighbour.
    if reservations.unlimited > 0 && reservations.shared > 0 {
        return reservations.reserved;
    }
    (size - policy.reserved_memory).max(reservations.reserved)
}

fn whole_reason(
    enforcement: &Enforcement,
    size: Option<Mib>,
    policy: &Policy,
    reservations: Reservations,
) -> Option<String> {
    if let Enforcement::Impossible(reason) = enforcement {
        return Some(format!("no limit can be enforced: {reason}"));
    }
    let Some(size) = size else {
        return Some("NVML cannot report its memory; set memoryOverride in the GpuSharingPolicy".into());
    };
    let Policy { min_request, reserved_memory, .. } = *policy;
    if size <= min_request {
        return Some(format!("minRequest {min_request} is not below its {size}; lower that in the GpuSharingPolicy"));
    }
    if size - reserved_memory <= min_request {
        return Some(format!(
            "reservedMemory {reserved_memory} and minRequest {min_request} are together not below its {size}; lower one \
             of them in the GpuSharingPolicy"
        ));
    }
    (reservations.exclusive > 0).then(|| "a claim that got it whole still holds it".into())
}

/// What limits the containers of a claim that is already prepared. It is `None` only under the kill switch.
///
/// Where the policy's choice does not work they take any mechanism that does. `gpu` is `None` if it is not discovered.
pub fn mechanism_for_prepared(gpu: Option<&Gpu>, policy: &Policy) -> Option<Mechanism> {
    if policy.enforcement == EnforcementSetting::Off {
        return None;
    }
    let mut candidates = demanded_by(policy.demand()).into_iter().chain(Mechanism::ALL);
    let working = candidates.find(|&mechanism| gpu.is_some_and(|gpu| gpu.supports(mechanism)));
    Some(working.unwrap_or(Mechanism::LAST_RESORT))
}

/// Also gives the reason if the choice is not the best mechanism.
fn choose(gpu: &Gpu, setting: EnforcementSetting) -> (Enforcement, Option<String>) {
    let impossible = |reason: String| (Enforcement::Impossible(reason.clone()), Some(reason));
    if gpu.parent.is_some() {
        return impossible(NO_LIMITS_ON_MIG.into());
    }
    if setting == EnforcementSetting::Off {
        return (Enforcement::Off, Some("the administrator switched enforcement off".into()));
    }
    if let Some(mechanism) = demanded_by(setting) {
        return match gpu.refusals.get(&mechanism) {
            Some(refusal) => impossible(format!("the policy asks for {setting:?}, but {refusal}")),
            None if mechanism == Mechanism::ALL[0] => (Enforcement::By(mechanism), None),
            None => (Enforcement::By(mechanism), Some(format!("the policy asks for the {mechanism}"))),
        };
    }
    let mut refusals: Vec<&str> = Vec::new();
    for mechanism in Mechanism::ALL {
        match gpu.refusals.get(&mechanism) {
            Some(refusal) => refusals.push(refusal),
            None => return (Enforcement::By(mechanism), refusals.first().map(|refusal| refusal.to_string())),
        }
    }
    impossible(refusals.join(", and "))
}

pub const NO_LIMITS_ON_MIG: &str = "a MIG instance takes no limits";

fn demanded_by(setting: EnforcementSetting) -> Option<Mechanism> {
    match setting {
        EnforcementSetting::Cgroup => Some(Mechanism::Cgroup),
        EnforcementSetting::Interposer => Some(Mechanism::Interposer),
        EnforcementSetting::Auto | EnforcementSetting::Off => None,
    }
}

#[cfg(test)]
mod tests {
    use vramshare_api::Mode;
    use vramshare_api::policy::MechanismSetting;

    use super::*;

    fn h100(refusing: &[Mechanism]) -> Gpu {
        let refusals = refusing.iter().map(|&mechanism| (mechanism, "no".into())).collect();
        Gpu { usable: Some(Mib::gib(80)), refusals, ..Gpu::default() }
    }

    #[test]
    fn the_mode_follows_the_policy_and_what_works() {
        use EnforcementSetting as Setting;
        use Mechanism::{Cgroup, Interposer};
        for (setting, refusing, mode, for_prepared) in [
            (Setting::Auto, &[][..], Mode::Cgroup, Some(Cgroup)),
            (Setting::Auto, &[Cgroup], Mode::Interposer, Some(Interposer)),
            (Setting::Auto, &[Cgroup, Interposer], Mode::None, Some(Mechanism::LAST_RESORT)),
            (Setting::Cgroup, &[Cgroup], Mode::None, Some(Interposer)),
            (Setting::Interposer, &[], Mode::Interposer, Some(Interposer)),
            (Setting::Interposer, &[Interposer], Mode::None, Some(Cgroup)),
            (Setting::Off, &[Cgroup, Interposer], Mode::Off, None),
        ] {
            let gpu = h100(refusing);
            let policy = Policy { enforcement: setting, ..Policy::default() };
            let offer = Offer::new(&gpu, &policy, Reservations::default());
            assert_eq!((offer.enforcement.mode(), offer.whole_reason.is_some()), (mode, mode == Mode::None));
            assert_eq!(mechanism_for_prepared(Some(&gpu), &policy), for_prepared);
        }
    }

    #[test]
    fn the_mechanism_counts_only_under_auto() {
        use EnforcementSetting as Setting;
        for (enforcement, mode) in
            [(Setting::Auto, Mode::Interposer), (Setting::Cgroup, Mode::Cgroup), (Setting::Off, Mode::Off)]
        {
            let policy = Policy { enforcement, mechanism: Some(MechanismSetting::Interposer), ..Policy::default() };
            assert_eq!(Offer::new(&h100(&[]), &policy, Reservations::default()).enforcement.mode(), mode);
        }
    }

    #[test]
    fn the_setting_that_stops_sharing_is_named() {
        for (min_request, reserved_memory, start) in [
            (512, 0, "minRequest 512Gi is not below its 80Gi"),
            (512, 4, "minRequest 512Gi is not below its 80Gi"),
            (1, 79, "reservedMemory 79Gi and minRequest 1Gi"),
            (1, 512, "reservedMemory 512Gi and minRequest 1Gi"),
        ] {
            let (min_request, reserved_memory) = (Mib::gib(min_request), Mib::gib(reserved_memory));
            let policy = Policy { min_request, reserved_memory, ..Policy::default() };
            let reason = Offer::new(&h100(&[]), &policy, Reservations::default()).whole_reason.unwrap();
            assert!(reason.starts_with(start), "{reason}");
        }
    }

    #[test]
    fn claims_keep_a_gpu_shared_or_whole_as_they_got_it() {
        let shares = Reservations { reserved: Mib::gib(8), shared: 1, ..Reservations::default() };
        let offer = Offer::published(&h100(&Mechanism::ALL), &Policy::default(), shares, false);
        assert!(offer.whole_reason.is_none() && offer.fault.is_some());

        let whole = Reservations { exclusive: 1, ..Reservations::default() };
        assert!(Offer::new(&h100(&[]), &Policy::default(), whole).whole_reason.is_some());
    }

    /// An offer that changes costs a request to the API server.
    #[test]
    fn an_ordinary_share_leaves_the_offer_as_it_was() {
        let offer = |reservations| Offer::new(&h100(&[]), &Policy::default(), reservations);
        let share = Reservations { reserved: Mib::gib(8), shared: 1, ..Reservations::default() };
        assert_eq!(offer(share), offer(Reservations::default()));
    }

    #[test]
    fn capacities_never_shrink_below_claims_nor_grow_under_a_whole_one() {
        let strict = Policy { reserved_memory: Mib::gib(40), max_shares_per_gpu: 1, ..Policy::default() };
        let shares = Reservations { reserved: Mib::gib(60), shared: 3, ..Reservations::default() };
        let offer = Offer::new(&h100(&[]), &strict, shares);
        assert_eq!((offer.capacity, offer.max_shares), (Some(Mib::gib(60)), 3));

        let whole = Reservations { reserved: Mib::gib(40), shared: 1, unlimited: 1, exclusive: 0 };
        assert_eq!(Offer::new(&h100(&[]), &Policy::default(), whole).capacity, Some(Mib::gib(40)));
    }
}
