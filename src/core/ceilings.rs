//! Divides a GPU among its containers. Each gets its request and a loan, and the sum of the two is its ceiling.
//!
//! Subtracting amounts stops at zero, and the arithmetic here relies on that.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use vramshare_api::{Borrowing, Mib};

use crate::allotment::{Allotment, Allotments, ContainerId, Reading};
use crate::gpu_config::GpuConfig;

#[derive(Debug, PartialEq)]
pub struct Division {
    /// `None` is no hard limit.
    pub ceilings: BTreeMap<ContainerId, Option<Mib>>,
    /// The capacity that was divided.
    pub capacity: Mib,
}

/// A container while the division is worked out. One with a fixed share is a borrower whose largest loan is zero.
struct Borrower<'a> {
    id: ContainerId,
    allotment: &'a Allotment,
    used: Option<Mib>,
    limit: Option<Mib>,
    /// It starts as what the container has borrowed already.
    loan: Mib,
}

pub fn divide(config: &GpuConfig, allotments: &Allotments, reading: &Reading) -> Division {
    let mut borrowers: Vec<Borrower> = allotments
        .by_container
        .iter()
        .map(|(&id, allotment)| Borrower::new(id, allotment, reading.used_by(id), config))
        .collect();
    // A container can outlive its claim's record, and then still has its request.
    let reserved = config.reserved.max(borrowers.iter().map(Borrower::request).sum());
    let committed = reserved + borrowers.iter().map(|borrower| borrower.loan).sum();

    // When the policy shrinks the capacity, this follows only as borrowers give memory back.
    let capacity_in_use = committed.min(allotments.capacity).min(config.size);
    let capacity = config.capacity.max(capacity_in_use);
    // Foreign memory comes first out of what the policy holds back, which is meant for it.
    let lendable = capacity.min(config.size - reading.foreign);

    // Memory above a lowered limit is not free until it has been given back.
    let taken = committed + borrowers.iter().map(Borrower::use_above_limit).sum();

    match config.borrowing {
        Borrowing::Idle => lend_to_each(&mut borrowers, lendable),
        Borrowing::Unreserved if taken > lendable => recall(&mut borrowers, committed - lendable),
        Borrowing::Unreserved => lend_evenly(&mut borrowers, lendable - taken),
    }
    Division { ceilings: borrowers.iter().map(|borrower| (borrower.id, borrower.ceiling(config))).collect(), capacity }
}

/// Each may take all of it. The watchdog takes memory back when the GPU runs short.
fn lend_to_each(borrowers: &mut [Borrower], lendable: Mib) {
    for borrower in borrowers {
        borrower.loan = borrower.largest_loan().min(lendable - borrower.request());
    }
}

fn recall(borrowers: &mut [Borrower], mut shortfall: Mib) {
    borrowers.sort_by_key(|borrower| Reverse(borrower.allotment.victim_rank(borrower.used)));
    for borrower in borrowers {
        let recalled = borrower.loan.min(shortfall);
        borrower.loan = borrower.loan - recalled;
        shortfall = shortfall - recalled;
        // No ceiling rises on a guess, since the memory may be what another borrower has yet to give back.
        if let (None, Some(ceiling)) = (borrower.used, borrower.allotment.ceiling()) {
            borrower.loan = borrower.loan.min(ceiling - borrower.request());
        }
    }
}

/// Those who want least go first, and what they leave of their part goes to the rest.
fn lend_evenly(borrowers: &mut [Borrower], mut spare: Mib) {
    borrowers.sort_by_key(Borrower::further_loan_wanted);
    let count = borrowers.len();
    for (served, borrower) in borrowers.iter_mut().enumerate() {
        let even_part = Mib(spare.0 / (count - served) as u64);
        let lent = borrower.further_loan_wanted().min(even_part);
        borrower.loan = borrower.loan + lent;
        spare = spare - lent;
    }
}

impl<'a> Borrower<'a> {
    fn new(id: ContainerId, allotment: &'a Allotment, used: Option<Mib>, config: &GpuConfig) -> Self {
        let in_use = allotment.legitimate_use(used);
        let own_limit = allotment.bounds.limit.unwrap_or(Mib::MAX);
        // A lowered ratio stops growth and takes nothing away.
        let limit = allotment.bounds.capped(config.max_limit_ratio).limit.map(|cap| cap.max(in_use).min(own_limit));
        let loan = in_use.min(limit.unwrap_or(Mib::MAX)) - allotment.bounds.request;
        Self { id, allotment, used, limit, loan }
    }

    fn request(&self) -> Mib {
        self.allotment.bounds.request
    }

    fn largest_loan(&self) -> Mib {
        self.limit.unwrap_or(Mib::MAX) - self.request()
    }

    fn further_loan_wanted(&self) -> Mib {
        self.largest_loan() - self.loan
    }

    fn use_above_limit(&self) -> Mib {
        self.allotment.legitimate_use(self.used) - self.limit.unwrap_or(Mib::MAX)
    }

    fn ceiling(&self, config: &GpuConfig) -> Option<Mib> {
        let ceiling = self.request() + self.loan;
        let is_unbounded = ceiling >= config.size && self.limit.is_none_or(|limit| limit > config.size);
        if !config.enforced || is_unbounded { None } else { Some(ceiling.min(config.size)) }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use vramshare_api::Bounds;

    use super::*;
    use crate::allotment::Limits;

    const GPU: Mib = Mib::gib(80);

    #[derive(Clone, Copy, Debug)]
    struct Case {
        bounds: Bounds,
        used: Mib,
        ceiling: Option<Mib>,
    }

    /// In Gi.
    fn case(request: u64, limit: Option<u64>, used: u64) -> Case {
        let bounds = Bounds { request: Mib::gib(request), limit: limit.map(Mib::gib) };
        Case { bounds, used: Mib::gib(used), ceiling: None }
    }

    fn config(reserved: u64) -> GpuConfig {
        GpuConfig::example(Mib::gib(reserved))
    }

    fn divide_among(config: &GpuConfig, foreign: Mib, cases: &[Case]) -> Vec<Option<Mib>> {
        let mut allotments = Allotments { capacity: GPU, ..Allotments::default() };
        let mut reading = Reading { foreign, ..Reading::default() };
        for (id, case) in (0..).map(ContainerId).zip(cases) {
            let limits = Some(Limits { soft: case.bounds.request, hard: case.ceiling });
            allotments.by_container.insert(id, Allotment { bounds: case.bounds, limits, grandfathered: Mib::MAX });
            reading.by_container.insert(id, case.used);
        }
        divide(config, &allotments, &reading).ceilings.into_values().collect()
    }

    /// In Gi.
    fn ceilings(config: &GpuConfig, cases: &[Case]) -> Vec<Option<u64>> {
        divide_among(config, Mib(0), cases).iter().map(|ceiling| ceiling.map(|mib| mib.0 / 1024)).collect()
    }

    #[test]
    fn a_borrower_alone_gets_its_limit_as_written() {
        for limit in [Some(12), Some(80), None] {
            assert_eq!(ceilings(&config(8), &[case(8, limit, 0)]), [limit]);
        }
    }

    /// The example in docs/borrowing.md.
    #[test]
    fn borrowers_keep_what_they_use_until_a_reservation_needs_it() {
        assert_eq!(ceilings(&config(20), &[case(10, None, 30), case(10, Some(40), 0)]), [Some(50), Some(30)]);
        let both = [case(10, None, 50), case(10, Some(40), 20)];
        assert_eq!(ceilings(&config(20), &both), [Some(55), Some(25)]);
        assert_eq!(ceilings(&config(30), &both), [Some(50), Some(20)]);
        assert_eq!(ceilings(&config(50), &both), [Some(30), Some(20)]);
    }

    #[test]
    fn a_recall_stays_with_the_borrower_that_is_answering_it() {
        let under = |ceiling, used| Case { ceiling: Some(Mib::gib(ceiling)), ..case(5, None, used) };
        assert_eq!(ceilings(&config(30), &[under(25, 30), under(35, 35)]), [Some(25), Some(35)]);
    }

    #[test]
    fn memory_above_a_lowered_limit_is_not_lent() {
        assert_eq!(ceilings(&config(20), &[case(10, Some(10), 50), case(10, None, 0)]), [Some(10), Some(30)]);
    }

    #[test]
    fn a_stricter_policy_stops_growth_and_takes_nothing_away() {
        let ratio = GpuConfig { max_limit_ratio: Some(1.5), ..config(16) };
        assert_eq!(ceilings(&ratio, &[case(8, None, 0), case(8, Some(40), 30)]), [Some(12), Some(30)]);
        let held_back = GpuConfig { capacity: Mib::gib(60), ..config(8) };
        assert_eq!(ceilings(&held_back, &[case(8, None, 70)]), [Some(70)]);
        assert_eq!(ceilings(&held_back, &[case(8, None, 20)]), [Some(60)]);
    }

    #[test]
    fn foreign_memory_is_not_lent_and_comes_first_out_of_what_is_held_back() {
        let ceiling = |config: &GpuConfig, foreign| divide_among(config, Mib::gib(foreign), &[case(8, None, 0)])[0];
        let held_back = GpuConfig { capacity: Mib::gib(70), ..config(8) };
        for (foreign, expected) in [(4, 70), (30, 50), (79, 8)] {
            assert_eq!(ceiling(&held_back, foreign), Some(Mib::gib(expected)));
        }
        assert_eq!(ceiling(&GpuConfig { borrowing: Borrowing::Idle, ..held_back }, 30), Some(Mib::gib(50)));
    }

    #[test]
    fn idle_borrowing_applies_limits_as_written_and_the_kill_switch_none() {
        let cases = [case(30, Some(70), 0), case(30, None, 0)];
        assert_eq!(ceilings(&GpuConfig { borrowing: Borrowing::Idle, ..config(60) }, &cases), [Some(70), None]);
        assert_eq!(ceilings(&GpuConfig { enforced: false, ..config(60) }, &cases), [None, None]);
    }

    prop_compose! {
        fn any_case()(
            request in 1..8_000u64,
            largest_loan in proptest::option::of(0..40_000u64),
            used in prop_oneof![Just(0), 0..20_000u64],
        ) -> Case {
            let bounds = Bounds { request: Mib(request), limit: largest_loan.map(|loan| Mib(request + loan)) };
            Case { bounds, used: Mib(used), ceiling: None }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), failure_persistence: None, cases: 2000, ..Default::default() })]

        #[test]
        fn ceilings_honour_requests_and_limits_and_fit_the_gpu(
            cases in proptest::collection::vec(any_case(), 1..8),
            unheld in (0..20_000u64).prop_map(Mib),
            foreign in prop_oneof![Just(0), 0..5_000u64].prop_map(Mib),
            max_limit_ratio in proptest::option::of(1.0..4.0),
        ) {
            let reserved = unheld + cases.iter().map(|case| case.bounds.request).sum();
            let config = GpuConfig { max_limit_ratio, ..GpuConfig::example(reserved) };
            let ceilings: Vec<Mib> = divide_among(&config, foreign, &cases).iter().map(|it| it.unwrap_or(GPU)).collect();
            prop_assert!(unheld + foreign + ceilings.iter().copied().sum() <= GPU);

            let need = |case: &Case| case.used.min(case.bounds.limit.unwrap_or(GPU)).max(case.bounds.request);
            let shortfall = unheld + foreign + cases.iter().map(need).sum() - GPU;
            let taken: Mib = cases.iter().zip(&ceilings).map(|(case, ceiling)| need(case) - *ceiling).sum();
            prop_assert_eq!(taken, shortfall, "only what a reservation needs is taken back");
            for (case, ceiling) in cases.iter().zip(ceilings) {
                prop_assert!(case.bounds.request <= ceiling && ceiling <= case.bounds.limit.unwrap_or(GPU));
            }
        }
    }
}
