//! How a GPU is offered: a pure function of the GPU, the policy and the claims that hold it.

use vramshare_api::policy::{Enforcement, GpuSharingPolicySpec as Policy};
use vramshare_api::{Mib, Mode};
use vramshare_enforce::ceilings::Terms;

use crate::claims::Hold;
use crate::gpus::Gpu;

#[derive(Clone, Debug, PartialEq)]
pub struct Offer {
    pub mode: Mode,
    /// Why the mode is not `cgroup`.
    pub mode_reason: Option<String>,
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
    /// `sharing_is_served` says whether the API server keeps the fields that sharing needs.
    pub fn new(gpu: &Gpu, policy: &Policy, hold: Hold, sharing_is_served: bool) -> Self {
        let (mode, mode_reason) = mode(gpu, policy.enforcement);
        let size = gpu.usable.or(policy.memory_override).or((hold.shared > 0).then_some(hold.reserved));
        // Under a whole-GPU claim a larger capacity would make room for a neighbour.
        let is_frozen = hold.unlimited > 0 && hold.shared > 0;
        let capacity =
            size.map(|size| if is_frozen { hold.reserved } else { (size - policy.reserved_memory).max(hold.reserved) });

        let whole_reason = match capacity {
            // The scheduler books a GPU twice if it changes between shared and whole under its claims.
            _ if hold.shared > 0 => None,
            _ if mode == Mode::None => mode_reason.as_ref().map(|reason| format!("no limit can be enforced: {reason}")),
            _ if !sharing_is_served => {
                Some("the API server drops the sharing fields; switch on the DRAConsumableCapacity gate".into())
            }
            None => Some("NVML cannot report its memory; set memoryOverride in the GpuSharingPolicy".into()),
            Some(capacity) if capacity <= policy.min_request => {
                Some(format!("reservedMemory leaves {capacity}, which is not above minRequest"))
            }
            Some(_) => (hold.exclusive > 0).then(|| "a claim that got it whole still holds it".into()),
        };
        let is_unenforceable = mode == Mode::None && hold.shared > 0;
        let fault = gpu.fault.map(|fault| fault.to_string());
        let pci_address = gpu.pci_address.as_deref();
        Self {
            mode,
            size,
            capacity,
            max_shares: policy.max_shares_per_gpu.max(hold.shared),
            min_request: capacity.map_or(policy.min_request, |capacity| policy.min_request.min(capacity - Mib(1))),
            whole_reason,
            fault: fault
                .or_else(|| is_unenforceable.then(|| "it is shared, and limits can no longer be enforced".into())),
            is_excluded: gpu.parent.iter().chain([&gpu.uuid]).any(|uuid| policy.excludes(uuid, pci_address)),
            mode_reason,
        }
    }

    pub fn terms(&self, policy: &Policy, reserved: Mib) -> Terms {
        let size = self.size.unwrap_or(Mib::MAX).max(reserved);
        Terms {
            enforced: self.mode != Mode::Off,
            borrowing: policy.borrowing,
            max_limit_ratio: policy.max_limit_ratio,
            size,
            capacity: self.capacity.unwrap_or(size),
            reserved,
        }
    }
}

/// How containers of prepared claims are limited. Where the policy's choice does not work they take any that does, and
/// failing that the cgroup hook, which refuses to start them.
pub fn mode_for_prepared(gpu: &Gpu, policy: &Policy) -> Mode {
    let working = [policy.enforcement, Enforcement::Auto].map(|choice| mode(gpu, choice).0);
    working.into_iter().find(|mode| *mode != Mode::None).unwrap_or(Mode::Cgroup)
}

fn mode(gpu: &Gpu, enforcement: Enforcement) -> (Mode, Option<String>) {
    let (mode, reason) = match (enforcement, &gpu.cgroup_refusal, &gpu.interposer_refusal) {
        (_, Some(refusal), _) if gpu.parent.is_some() => (Mode::None, refusal.clone()),
        (Enforcement::Off, ..) => (Mode::Off, "the administrator switched enforcement off".into()),
        (Enforcement::Auto | Enforcement::Cgroup, None, _) => return (Mode::Cgroup, None),
        (Enforcement::Auto, Some(refusal), None) => (Mode::Interposer, refusal.clone()),
        (Enforcement::Auto, Some(first), Some(second)) => (Mode::None, format!("{first}, and {second}")),
        (Enforcement::Interposer, _, None) => (Mode::Interposer, "the policy asks for the interposer".into()),
        (Enforcement::Cgroup, Some(refusal), _) | (Enforcement::Interposer, _, Some(refusal)) => {
            (Mode::None, format!("the policy asks for {enforcement:?}, but {refusal}"))
        }
    };
    (mode, Some(reason))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn h100() -> Gpu {
        Gpu { usable: Some(Mib::gib(80)), ..Gpu::default() }
    }

    #[test]
    fn the_mode_follows_the_policy_and_what_works() {
        use Enforcement::*;
        for (enforcement, cgroup_works, interposer_works, expected) in [
            (Auto, true, true, Mode::Cgroup),
            (Auto, false, true, Mode::Interposer),
            (Auto, false, false, Mode::None),
            (Cgroup, false, true, Mode::None),
            (Interposer, true, true, Mode::Interposer),
            (Interposer, true, false, Mode::None),
            (Off, false, false, Mode::Off),
        ] {
            let refusal = |works: bool| (!works).then(|| "no".into());
            let gpu =
                Gpu { cgroup_refusal: refusal(cgroup_works), interposer_refusal: refusal(interposer_works), ..h100() };
            let policy = Policy { enforcement, ..Policy::default() };
            let offer = Offer::new(&gpu, &policy, Hold::default(), true);
            assert_eq!((offer.mode, offer.whole_reason.is_some()), (expected, expected == Mode::None));
            assert_eq!(mode_for_prepared(&gpu, &policy).enforces(), enforcement != Off);
        }
    }

    #[test]
    fn claims_keep_a_gpu_shared_or_whole_as_they_got_it() {
        let shares = Hold { reserved: Mib::gib(8), shared: 1, ..Hold::default() };
        let broken = Gpu { cgroup_refusal: Some("no".into()), interposer_refusal: Some("no".into()), ..h100() };
        let offer = Offer::new(&broken, &Policy::default(), shares, true);
        assert!(offer.whole_reason.is_none() && offer.fault.is_some());

        let whole = Hold { exclusive: 1, ..Hold::default() };
        assert!(Offer::new(&h100(), &Policy::default(), whole, true).whole_reason.is_some());
    }

    #[test]
    fn capacities_never_shrink_below_claims_nor_grow_under_a_whole_one() {
        let strict = Policy { reserved_memory: Mib::gib(40), max_shares_per_gpu: 1, ..Policy::default() };
        let offer = Offer::new(&h100(), &strict, Hold { reserved: Mib::gib(60), shared: 3, ..Hold::default() }, true);
        assert_eq!((offer.capacity, offer.max_shares), (Some(Mib::gib(60)), 3));

        let whole = Hold { reserved: Mib::gib(40), shared: 1, unlimited: 1, exclusive: 0 };
        assert_eq!(Offer::new(&h100(), &Policy::default(), whole, true).capacity, Some(Mib::gib(40)));
    }
}
