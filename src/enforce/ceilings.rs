//! The hard limit of every holder of a GPU, as a pure function.

use serde::{Deserialize, Serialize};
use vramshare_api::{Borrowing, Mib};

/// What the daemon decides for a GPU, from its claims and the policy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Terms {
    /// False under the kill switch.
    pub enforced: bool,
    pub borrowing: Borrowing,
    pub max_limit_ratio: Option<f64>,
    /// The GPU's usable memory.
    pub size: Mib,
    /// What may be reserved or lent: the size less what the policy holds back.
    pub capacity: Mib,
    /// By all claims, whether or not a container holds them now.
    pub reserved: Mib,
}

#[derive(Clone, Copy, Debug)]
pub struct Demand {
    pub request: Mib,
    pub limit: Option<Mib>,
    /// Its use, as far as that came within its ceilings.
    pub kept: Mib,
    /// The one in force.
    pub ceiling: Option<Mib>,
}

#[derive(Debug, PartialEq)]
pub struct Division {
    /// In the order of the demands; `None` is no hard limit.
    pub ceilings: Vec<Option<Mib>>,
    /// The capacity that was divided. When the policy shrinks it, this follows only as borrowers give memory back.
    pub capacity: Mib,
}

/// A limit under the policy's `maxLimitRatio`.
pub fn capped(request: Mib, limit: Option<Mib>, ratio: Option<f64>) -> Option<Mib> {
    let cap = ratio.map(|ratio| Mib((request.0 as f64 * ratio) as u64).max(request));
    limit.into_iter().chain(cap).min()
}

/// `previous_capacity` is that of the previous division. `foreign` is the memory that processes outside all claims hold.
pub fn divide(terms: &Terms, previous_capacity: Mib, foreign: Mib, demands: &[Demand]) -> Division {
    // A lowered ratio stops growth and takes nothing away: only a reservation does that.
    let limit_of = |demand: &Demand| {
        let cap = capped(demand.request, demand.limit, terms.max_limit_ratio)?;
        Some(cap.max(demand.kept).min(demand.limit.unwrap_or(Mib::MAX)))
    };
    let wants: Vec<Mib> = demands.iter().map(|demand| limit_of(demand).unwrap_or(Mib::MAX) - demand.request).collect();
    let mut loans: Vec<Mib> = demands.iter().zip(&wants).map(|(it, want)| (it.kept - it.request).min(*want)).collect();
    let reserved = terms.reserved.max(demands.iter().map(|demand| demand.request).sum());
    let borrowed: Mib = loans.iter().copied().sum();
    let capacity = terms.capacity.max(previous_capacity.min(terms.size).min(reserved + borrowed));
    // What the policy holds back is meant for such processes, so only the rest of their memory is missing here.
    let lendable = capacity.min(terms.size - foreign);

    match terms.borrowing {
        Borrowing::Idle => {
            loans = demands.iter().zip(wants).map(|(it, want)| want.min(lendable - it.request)).collect()
        }
        Borrowing::Unreserved if reserved + borrowed > lendable => {
            recall(&mut loans, demands, reserved + borrowed - lendable)
        }
        Borrowing::Unreserved => lend_evenly(&mut loans, &wants, lendable - reserved - borrowed),
    }
    let ceiling_of = |(demand, loan): (&Demand, Mib)| {
        let ceiling = demand.request + loan;
        let is_unbounded = ceiling >= terms.size && limit_of(demand).is_none_or(|limit| limit > terms.size);
        (terms.enforced && !is_unbounded).then_some(ceiling.min(terms.size))
    };
    Division { ceilings: demands.iter().zip(loans).map(ceiling_of).collect(), capacity }
}

/// Largest borrower first, so that as few as possible are affected. But a recall stays with a borrower that is already
/// giving memory back, or it would pass to the next largest, and back, and never fall due.
fn recall(loans: &mut [Mib], demands: &[Demand], mut shortfall: Mib) {
    let mut in_turn: Vec<_> = loans.iter_mut().zip(demands).collect();
    in_turn.sort_by_key(|(loan, it)| std::cmp::Reverse((it.ceiling.is_some_and(|ceiling| ceiling < it.kept), **loan)));
    for (loan, _) in in_turn {
        (*loan, shortfall) = (*loan - shortfall, shortfall - *loan);
    }
}

/// Those who want least go first, and what they leave of their part goes to the rest.
fn lend_evenly(loans: &mut [Mib], wants: &[Mib], mut spare: Mib) {
    let mut modest_first: Vec<usize> = (0..loans.len()).collect();
    modest_first.sort_by_key(|&index| wants[index] - loans[index]);
    for (done, &index) in modest_first.iter().enumerate() {
        let extra = (wants[index] - loans[index]).min(Mib(spare.0 / (wants.len() - done) as u64));
        (loans[index], spare) = (loans[index] + extra, spare - extra);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const GPU: Mib = Mib::gib(80);

    fn terms(reserved: Mib) -> Terms {
        Terms {
            enforced: true,
            borrowing: Borrowing::Unreserved,
            max_limit_ratio: None,
            size: GPU,
            capacity: GPU,
            reserved,
        }
    }

    /// Request, limit and use in, ceilings out, all in Gi.
    fn ceilings(terms: &Terms, demands: &[(u64, Option<u64>, u64)]) -> Vec<Option<u64>> {
        let demand = |&(request, limit, kept): &(u64, Option<u64>, u64)| Demand {
            request: Mib::gib(request),
            limit: limit.map(Mib::gib),
            kept: Mib::gib(kept),
            ceiling: None,
        };
        let division = divide(terms, GPU, Mib(0), &demands.iter().map(demand).collect::<Vec<_>>());
        division.ceilings.iter().map(|ceiling| ceiling.map(|it| it.0 / 1024)).collect()
    }

    #[test]
    fn a_borrower_alone_gets_its_limit_as_written() {
        assert_eq!(ceilings(&terms(Mib::gib(8)), &[(8, Some(12), 0)]), [Some(12)]);
        assert_eq!(ceilings(&terms(Mib::gib(8)), &[(8, Some(80), 0)]), [Some(80)]);
        assert_eq!(ceilings(&terms(Mib::gib(8)), &[(8, None, 0)]), [None]);
    }

    /// The example in docs/borrowing.md.
    #[test]
    fn borrowers_keep_what_they_use_until_a_reservation_needs_it() {
        assert_eq!(ceilings(&terms(Mib::gib(20)), &[(10, None, 30), (10, Some(40), 0)]), [Some(50), Some(30)]);
        assert_eq!(ceilings(&terms(Mib::gib(20)), &[(10, None, 50), (10, Some(40), 20)]), [Some(55), Some(25)]);
        assert_eq!(ceilings(&terms(Mib::gib(30)), &[(10, None, 50), (10, Some(40), 20)]), [Some(50), Some(20)]);
        assert_eq!(ceilings(&terms(Mib::gib(50)), &[(10, None, 50), (10, Some(40), 20)]), [Some(30), Some(20)]);
    }

    #[test]
    fn a_recall_stays_with_the_borrower_that_is_answering_it() {
        let demand = |kept, ceiling| Demand {
            request: Mib::gib(5),
            limit: None,
            kept: Mib::gib(kept),
            ceiling: Some(Mib::gib(ceiling)),
        };
        let division = divide(&terms(Mib::gib(30)), GPU, Mib(0), &[demand(30, 25), demand(35, 35)]);
        assert_eq!(division.ceilings, [Some(Mib::gib(25)), Some(Mib::gib(35))]);
    }

    #[test]
    fn a_stricter_policy_stops_growth_and_takes_nothing_away() {
        let ratio = Terms { max_limit_ratio: Some(1.5), ..terms(Mib::gib(16)) };
        assert_eq!(ceilings(&ratio, &[(8, None, 0), (8, Some(40), 30)]), [Some(12), Some(30)]);
        let held_back = Terms { capacity: Mib::gib(60), ..terms(Mib::gib(8)) };
        assert_eq!(ceilings(&held_back, &[(8, None, 70)]), [Some(70)]);
        assert_eq!(ceilings(&held_back, &[(8, None, 20)]), [Some(60)]);
    }

    #[test]
    fn foreign_memory_is_not_lent_and_comes_first_out_of_what_is_held_back() {
        let demand = Demand { request: Mib::gib(8), limit: None, kept: Mib(0), ceiling: None };
        let ceiling = |terms: &Terms, foreign| divide(terms, Mib(0), Mib::gib(foreign), &[demand]).ceilings[0];
        let held_back = Terms { capacity: Mib::gib(70), ..terms(Mib::gib(8)) };
        assert_eq!([4, 30, 79].map(|foreign| ceiling(&held_back, foreign)), [70, 50, 8].map(|it| Some(Mib::gib(it))));
        assert_eq!(ceiling(&Terms { borrowing: Borrowing::Idle, ..held_back }, 30), Some(Mib::gib(50)));
    }

    #[test]
    fn idle_borrowing_applies_limits_as_written_and_the_kill_switch_none() {
        let demands = [(30, Some(70), 0), (30, None, 0)];
        assert_eq!(ceilings(&Terms { borrowing: Borrowing::Idle, ..terms(Mib::gib(60)) }, &demands), [Some(70), None]);
        assert_eq!(ceilings(&Terms { enforced: false, ..terms(Mib::gib(60)) }, &demands), [None, None]);
    }

    fn demand() -> impl Strategy<Value = Demand> {
        (1..8_000u64, proptest::option::of(0..40_000u64), prop_oneof![Just(0), 0..20_000u64]).prop_map(
            |(request, extra, kept)| Demand {
                request: Mib(request),
                limit: extra.map(|extra| Mib(request + extra)),
                kept: Mib(kept),
                ceiling: None,
            },
        )
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), failure_persistence: None, cases: 2000, ..Default::default() })]

        #[test]
        fn ceilings_honour_requests_and_limits_and_fit_the_gpu(
            demands in proptest::collection::vec(demand(), 1..8),
            unheld in (0..20_000u64).prop_map(Mib),
            foreign in prop_oneof![Just(0), 0..5_000u64].prop_map(Mib),
            max_limit_ratio in proptest::option::of(1.0..4.0),
        ) {
            let reserved = unheld + demands.iter().map(|demand| demand.request).sum();
            let division = divide(&Terms { max_limit_ratio, ..terms(reserved) }, GPU, foreign, &demands);
            let ceilings: Vec<Mib> = division.ceilings.iter().map(|ceiling| ceiling.unwrap_or(GPU)).collect();
            prop_assert!(unheld + foreign + ceilings.iter().copied().sum() <= GPU);

            let needs = |demand: &Demand| demand.kept.min(demand.limit.unwrap_or(GPU)).max(demand.request);
            let shortfall = unheld + foreign + demands.iter().map(needs).sum() - GPU;
            let taken: Mib = demands.iter().zip(&ceilings).map(|(demand, ceiling)| needs(demand) - *ceiling).sum();
            prop_assert_eq!(taken, shortfall, "only what a reservation needs is taken back");
            for (demand, ceiling) in demands.iter().zip(ceilings) {
                prop_assert!(demand.request <= ceiling && ceiling <= demand.limit.unwrap_or(GPU));
            }
        }
    }
}
