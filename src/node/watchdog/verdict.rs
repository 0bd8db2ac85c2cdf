//! Which containers to stop, from a series of readings.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use vramshare_api::{Borrowing, Mib};
use vramshare_enforce::ceilings::Terms;
use vramshare_enforce::holder::Holder;
use vramshare_enforce::usage::Usage;

const READINGS: u32 = 3;
/// How long a borrower has to give memory back.
const GRACE: Duration = Duration::from_secs(10);
/// Under `Idle` borrowing, a GPU runs short when less than this part of it is free.
const SHORT_BELOW_ONE_IN: u64 = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cause {
    /// It got round enforcement.
    Bypass,
    /// Its ceiling dropped, and it kept the memory.
    Recall,
    /// It borrows most while a neighbour cannot reach its request.
    Pressure,
}

#[derive(Default)]
pub struct Judge {
    /// By cgroup inode: since when, and for how many readings in a row, a cause has applied.
    streaks: HashMap<(u64, Cause), (Instant, u32)>,
}

impl Judge {
    /// The positions of the holders to stop. A doubtful reading is `None`, and starts every count anew.
    pub fn review(
        &mut self,
        terms: &Terms,
        holders: &[Holder],
        usage: Option<&Usage>,
        now: Instant,
    ) -> Vec<(usize, Cause)> {
        let (previous, mut verdicts) = (std::mem::take(&mut self.streaks), Vec::new());
        let Some(usage) = usage else { return verdicts };
        for (position, holder) in holders.iter().enumerate() {
            let causes = [Cause::Bypass, Cause::Recall, Cause::Pressure].into_iter();
            let due: Vec<Cause> = causes
                .filter(|cause| cause.applies(terms, holders, usage, position))
                .filter(|&cause| {
                    let key = (holder.cgroup.inode, cause);
                    let (since, readings) = previous.get(&key).map_or((now, 1), |&(since, count)| (since, count + 1));
                    self.streaks.insert(key, (since, readings));
                    readings >= READINGS && (cause != Cause::Recall || now - since >= GRACE)
                })
                .collect();
            verdicts.extend(due.first().map(|&cause| (position, cause)));
        }
        verdicts
    }
}

impl Cause {
    pub fn applies(self, terms: &Terms, holders: &[Holder], usage: &Usage, position: usize) -> bool {
        let (holder, used) = (&holders[position], usage.by_holder[position]);
        if !terms.enforced || used <= holder.request() {
            return false;
        }
        let is_over = holder.ceiling().is_some_and(|ceiling| used > ceiling);
        match self {
            Self::Bypass => is_over && used > holder.allowed,
            Self::Recall => is_over && holder.ceiling() < Some(holder.allowed),
            Self::Pressure => {
                terms.borrowing == Borrowing::Idle && furthest_over_when_short(terms, holders, usage) == Some(position)
            }
        }
    }

    pub const fn label(self) -> &'static str {
        match self {
            Self::Bypass => "stopped_over_ceiling",
            Self::Recall => "stopped_for_reservation",
            Self::Pressure => "stopped_under_pressure",
        }
    }

    pub fn explain(self, holder: &Holder, used: Mib, gpu: &str) -> String {
        let ceiling = holder.ceiling().map_or("none".into(), |ceiling| ceiling.to_string());
        let why = match self {
            Self::Bypass => "It got round its limit. Raise the limit, or use less memory",
            Self::Recall => "Its ceiling dropped and it kept the memory. Raise the request to keep what it needs",
            Self::Pressure => "It borrowed most when the GPU ran short. Raise the request to keep what it needs",
        };
        let (name, request) = (&holder.container.name, holder.request());
        format!(
            "Stopped container {name:?}: it used {used} of {gpu}, with request {request} and ceiling {ceiling}. {why}."
        )
    }
}

fn furthest_over_when_short(terms: &Terms, holders: &[Holder], usage: &Usage) -> Option<usize> {
    let (free, threshold) = (terms.size - usage.total, Mib(terms.size.0 / SHORT_BELOW_ONE_IN));
    let mut with_use = holders.iter().zip(&usage.by_holder);
    let is_short = with_use.any(|(holder, used)| free < (holder.request() - *used).min(threshold));
    (0..holders.len())
        .filter(|&position| is_short && holders[position].may_borrow())
        .max_by_key(|&position| usage.by_holder[position] - holders[position].request())
}

#[cfg(test)]
mod tests {
    use vramshare_enforce::cgroup::Cgroup;
    use vramshare_enforce::holder::{Limiter, Part};
    use vramshare_enforce::nvml::Limits;

    use super::*;

    const TERMS: Terms = Terms {
        enforced: true,
        borrowing: Borrowing::Unreserved,
        max_limit_ratio: None,
        size: Mib::gib(80),
        capacity: Mib::gib(80),
        reserved: Mib::gib(60),
    };
    const IDLE: Terms = Terms { borrowing: Borrowing::Idle, ..TERMS };

    /// Holders are (request, ceiling, allowed, used) in Gi. Gives the second of the first stop, and whom it hits.
    fn first_stop(
        terms: &Terms,
        holders: &[(u64, u64, u64, u64)],
        foreign: u64,
        is_sound: fn(u64) -> bool,
    ) -> Option<(u64, usize, Cause)> {
        let by_holder: Vec<Mib> = holders.iter().map(|holder| Mib::gib(holder.3)).collect();
        let usage = Usage { total: Mib::gib(foreign) + by_holder.iter().copied().sum(), by_holder, ..Usage::default() };
        let holder = |(&(request, ceiling, allowed, _), inode): (&(u64, u64, u64, u64), u64)| Holder {
            container: Default::default(),
            uncharged: Mib(0),
            cgroup: Cgroup { path: Default::default(), inode },
            parts: vec![Part {
                claim: String::new(),
                index: 0,
                request: Mib::gib(request),
                limit: None,
                limiter: Limiter::Cgroup,
            }],
            limits: Some(Limits { soft: Mib::gib(request), hard: Some(Mib::gib(ceiling)) }),
            allowed: Mib::gib(allowed),
        };
        let (holders, mut judge, start) =
            (holders.iter().zip(0..).map(holder).collect::<Vec<_>>(), Judge::default(), Instant::now());
        (0..30).find_map(|second| {
            let verdicts =
                judge.review(terms, &holders, is_sound(second).then_some(&usage), start + Duration::from_secs(second));
            verdicts.first().map(|&(position, cause)| (second, position, cause))
        })
    }

    #[test]
    fn a_bypass_gets_three_readings_and_a_borrower_ten_seconds() {
        assert_eq!(first_stop(&TERMS, &[(8, 8, 8, 8), (8, 12, 12, 13)], 0, |_| true), Some((2, 1, Cause::Bypass)));
        assert_eq!(first_stop(&TERMS, &[(8, 20, 50, 50)], 0, |_| true), Some((10, 0, Cause::Recall)));
    }

    #[test]
    fn doubtful_readings_and_the_kill_switch_stop_nobody() {
        assert_eq!(first_stop(&TERMS, &[(8, 12, 12, 13)], 0, |second| second % 3 != 2), None);
        assert_eq!(first_stop(&Terms { enforced: false, ..TERMS }, &[(8, 12, 12, 13)], 0, |_| true), None);
    }

    #[test]
    fn under_pressure_the_holder_furthest_over_its_request_goes() {
        let holders = [(40, 80, 80, 45), (10, 80, 80, 30), (10, 80, 80, 3)];
        assert_eq!(first_stop(&IDLE, &holders, 0, |_| true), Some((2, 1, Cause::Pressure)));
        assert_eq!(first_stop(&IDLE, &[(10, 80, 80, 70), (30, 30, 30, 0)], 0, |_| true), None, "idle memory is lent");
        assert_eq!(first_stop(&IDLE, &[(10, 80, 80, 50), (30, 30, 30, 30)], 0, |_| true), None, "nobody is short");
    }

    #[test]
    fn a_holder_within_its_request_is_safe_whatever_else_uses_the_gpu() {
        assert_eq!(first_stop(&IDLE, &[(30, 80, 80, 30), (30, 80, 80, 1)], 49, |_| true), None);
    }
}
