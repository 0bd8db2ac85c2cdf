//! Which containers to stop, from a series of readings.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use vramshare_api::{Borrowing, Mib};

use crate::allotment::{Allotments, ContainerId, Reading};
use crate::gpu_config::GpuConfig;

/// A cause must apply to this many readings in a row.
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
    streaks: HashMap<(ContainerId, Cause), Streak>,
}

/// For how long a cause has applied without a break.
#[derive(Clone, Copy)]
struct Streak {
    since: Instant,
    readings: u32,
}

impl Judge {
    /// The containers to stop. A reading that failed is `None`, and starts every count anew.
    pub fn review(
        &mut self,
        config: &GpuConfig,
        allotments: &Allotments,
        reading: Option<&Reading>,
        now: Instant,
    ) -> Vec<(ContainerId, Cause)> {
        let previous = std::mem::take(&mut self.streaks);
        let Some(reading) = reading else { return Vec::new() };
        let mut verdicts = Vec::new();
        for &container in allotments.by_container.keys() {
            let mut verdict = None;
            for cause in Cause::ALL {
                if !cause.applies(config, allotments, reading, container) {
                    continue;
                }
                let mut streak = *previous.get(&(container, cause)).unwrap_or(&Streak { since: now, readings: 0 });
                streak.readings += 1;
                self.streaks.insert((container, cause), streak);
                if verdict.is_none() && streak.readings >= READINGS && now - streak.since >= cause.grace() {
                    verdict = Some((container, cause));
                }
            }
            verdicts.extend(verdict);
        }
        verdicts
    }
}

impl Cause {
    pub const ALL: [Self; 3] = [Self::Bypass, Self::Recall, Self::Pressure];

    /// None applies to a container within its request.
    pub fn applies(self, config: &GpuConfig, allotments: &Allotments, reading: &Reading, id: ContainerId) -> bool {
        let (Some(allotment), Some(used)) = (allotments.by_container.get(&id), reading.used_by(id)) else {
            return false;
        };
        if !config.enforced || used <= allotment.bounds.request {
            return false;
        }
        match self {
            Self::Bypass => allotment.ceiling().is_some_and(|ceiling| used > ceiling) && used > allotment.grandfathered,
            Self::Recall => allotment.is_being_recalled(Some(used)),
            Self::Pressure => {
                config.borrowing == Borrowing::Idle
                    && is_short(config, allotments, reading)
                    && first_victim(allotments, reading) == Some(id)
            }
        }
    }

    fn grace(self) -> Duration {
        if self == Self::Recall { GRACE } else { Duration::ZERO }
    }

    /// Its label in the metrics.
    pub fn label(self) -> &'static str {
        match self {
            Self::Bypass => "stopped_over_ceiling",
            Self::Recall => "stopped_for_reservation",
            Self::Pressure => "stopped_under_pressure",
        }
    }

    pub fn explanation(self) -> &'static str {
        match self {
            Self::Bypass => "It got round its limit",
            Self::Recall => "Its ceiling dropped and it kept the memory",
            Self::Pressure => "It borrowed most when the GPU ran short",
        }
    }

    pub fn fix(self) -> &'static str {
        match self {
            Self::Bypass => "Raise the limit, or use less memory",
            Self::Recall | Self::Pressure => "Raise the request to keep what it needs",
        }
    }
}

/// Whether the GPU is nearly full, and a container could not get the rest of its request.
fn is_short(config: &GpuConfig, allotments: &Allotments, reading: &Reading) -> bool {
    let free = config.size - reading.total;
    if free >= Mib(config.size.0 / SHORT_BELOW_ONE_IN) {
        return false;
    }
    allotments.by_container.iter().any(|(&id, allotment)| {
        let unused_request = reading.used_by(id).map_or(Mib(0), |used| allotment.bounds.request - used);
        free < unused_request
    })
}

fn first_victim(allotments: &Allotments, reading: &Reading) -> Option<ContainerId> {
    let borrowers = allotments.by_container.iter().filter(|(_, allotment)| allotment.bounds.may_borrow());
    let (&id, _) = borrowers.max_by_key(|(id, allotment)| allotment.victim_rank(reading.used_by(**id)))?;
    Some(id)
}

#[cfg(test)]
mod tests {
    use vramshare_api::Bounds;

    use super::*;
    use crate::allotment::{Allotment, Limits};

    fn unreserved() -> GpuConfig {
        GpuConfig::example(Mib::gib(60))
    }

    fn idle() -> GpuConfig {
        GpuConfig { borrowing: Borrowing::Idle, ..unreserved() }
    }

    /// Each container is its request, ceiling, grandfathered amount and use, in Gi. Gives the second of the first stop,
    /// and whom it hits.
    fn first_stop(
        config: &GpuConfig,
        containers: &[[u64; 4]],
        foreign: u64,
        is_sound: fn(u64) -> bool,
    ) -> Option<(u64, u64, Cause)> {
        let mut allotments = Allotments::default();
        let mut reading = Reading { total: Mib::gib(foreign), ..Reading::default() };
        for (id, amounts) in (0..).map(ContainerId).zip(containers) {
            let [request, ceiling, grandfathered, used] = amounts.map(Mib::gib);
            let limits = Some(Limits { soft: request, hard: Some(ceiling) });
            let bounds = Bounds { request, limit: None };
            allotments.by_container.insert(id, Allotment { bounds, limits, grandfathered });
            reading.by_container.insert(id, used);
            reading.total = reading.total + used;
        }
        let mut judge = Judge::default();
        let start = Instant::now();
        (0..30).find_map(|second| {
            let now = start + Duration::from_secs(second);
            let verdicts = judge.review(config, &allotments, is_sound(second).then_some(&reading), now);
            verdicts.first().map(|&(container, cause)| (second, container.0, cause))
        })
    }

    #[test]
    fn a_bypass_gets_three_readings_and_a_borrower_ten_seconds() {
        let config = unreserved();
        assert_eq!(first_stop(&config, &[[8, 8, 8, 8], [8, 12, 12, 13]], 0, |_| true), Some((2, 1, Cause::Bypass)));
        assert_eq!(first_stop(&config, &[[8, 20, 50, 50]], 0, |_| true), Some((10, 0, Cause::Recall)));
    }

    #[test]
    fn failed_readings_and_the_kill_switch_stop_nobody() {
        assert_eq!(first_stop(&unreserved(), &[[8, 12, 12, 13]], 0, |second| second % 3 != 2), None);
        assert_eq!(first_stop(&GpuConfig { enforced: false, ..unreserved() }, &[[8, 12, 12, 13]], 0, |_| true), None);
    }

    #[test]
    fn under_pressure_the_container_furthest_over_its_request_goes() {
        let containers = [[40, 80, 80, 45], [10, 80, 80, 30], [10, 80, 80, 3]];
        assert_eq!(first_stop(&idle(), &containers, 0, |_| true), Some((2, 1, Cause::Pressure)));
        assert_eq!(first_stop(&idle(), &[[10, 80, 80, 70], [30, 30, 30, 0]], 0, |_| true), None, "idle memory is lent");
        assert_eq!(first_stop(&idle(), &[[10, 80, 80, 50], [30, 30, 30, 30]], 0, |_| true), None, "nobody is short");
    }

    #[test]
    fn a_shortage_that_a_bypass_caused_is_not_laid_on_an_honest_borrower() {
        let containers = [[10, 80, 80, 26], [10, 20, 20, 52], [20, 20, 20, 0]];
        assert_eq!(first_stop(&idle(), &containers, 0, |_| true), Some((2, 1, Cause::Bypass)));
    }

    #[test]
    fn a_container_within_its_request_is_safe_whatever_else_uses_the_gpu() {
        assert_eq!(first_stop(&idle(), &[[30, 80, 80, 30], [30, 80, 80, 1]], 49, |_| true), None);
    }
}
