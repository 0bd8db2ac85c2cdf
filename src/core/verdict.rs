//! Which containers to stop, from a series of readings.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use vramshare_api::{Borrowing, Mib};

use crate::allotment::{Allotment, Allotments, ContainerId, Reading};
use crate::gpu_config::GpuConfig;

/// A cause must apply to this many readings in a row.
pub const READINGS: u32 = 3;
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

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Verdict {
    pub container: ContainerId,
    pub cause: Cause,
    /// The container is spared if its use has fallen to this, since any deeper recall still has time.
    pub spared_at: Mib,
}

#[derive(Default)]
pub struct Judge {
    /// To how many readings in a row a cause has applied.
    streaks: HashMap<(ContainerId, Cause), u32>,
    /// Each container's unanswered recalls, the oldest first.
    recalls: HashMap<ContainerId, Vec<Recall>>,
}

/// One drop of a ceiling. Each has a grace of its own.
struct Recall {
    ceiling: Mib,
    since: Instant,
}

impl Judge {
    /// The containers to stop. A reading that failed is `None`, and starts every count anew.
    pub fn review(
        &mut self,
        config: &GpuConfig,
        allotments: &Allotments,
        reading: Option<&Reading>,
        now: Instant,
    ) -> Vec<Verdict> {
        let previous = std::mem::take(&mut self.streaks);
        self.follow_recalls(allotments, reading.unwrap_or(&Reading::unknown(allotments)), now);
        let Some(reading) = reading else { return Vec::new() };
        let mut verdicts = Vec::new();
        for &container in allotments.by_container.keys() {
            let mut verdict = None;
            for cause in Cause::ALL {
                if !cause.applies(config, allotments, reading, container) {
                    continue;
                }
                let streak = previous.get(&(container, cause)).map_or(1, |streak| streak.saturating_add(1));
                self.streaks.insert((container, cause), streak);
                if streak >= READINGS && verdict.is_none() {
                    verdict = self.verdict_if_due(container, cause, now);
                }
            }
            verdicts.extend(verdict);
        }
        verdicts
    }

    fn follow_recalls(&mut self, allotments: &Allotments, reading: &Reading, now: Instant) {
        let mut previous = std::mem::take(&mut self.recalls);
        for (&container, allotment) in &allotments.by_container {
            let held = allotment.legitimate_use(reading.used_by(container));
            let Some(ceiling) = allotment.ceiling().filter(|ceiling| *ceiling < held) else { continue };
            let mut recalls = previous.remove(&container).unwrap_or_default();
            // A ceiling that has risen again withdraws that much of every recall.
            for recall in &mut recalls {
                recall.ceiling = recall.ceiling.max(ceiling);
            }
            recalls.dedup_by_key(|recall| recall.ceiling);
            recalls.retain(|recall| recall.ceiling < held);
            if recalls.last().is_none_or(|latest| ceiling < latest.ceiling) {
                recalls.push(Recall { ceiling, since: now });
            }
            self.recalls.insert(container, recalls);
        }
    }

    fn verdict_if_due(&self, container: ContainerId, cause: Cause, now: Instant) -> Option<Verdict> {
        let spared_at = match cause {
            Cause::Recall => self.recalls.get(&container)?.iter().rfind(|recall| now - recall.since >= GRACE)?.ceiling,
            Cause::Bypass | Cause::Pressure => Mib(0),
        };
        Some(Verdict { container, cause, spared_at })
    }
}

impl Verdict {
    /// Whether a later reading still calls for it.
    pub fn stands(&self, config: &GpuConfig, allotments: &Allotments, reading: &Reading) -> bool {
        self.cause.applies(config, allotments, reading, self.container)
            && reading.used_by(self.container).is_some_and(|used| used > self.spared_at)
    }
}

impl Cause {
    pub const ALL: [Self; 3] = [Self::Bypass, Self::Recall, Self::Pressure];

    /// None applies to a container within its request.
    fn applies(self, config: &GpuConfig, allotments: &Allotments, reading: &Reading, id: ContainerId) -> bool {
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
///
/// Use above a ceiling counts as free, since its own container answers for it.
fn is_short(config: &GpuConfig, allotments: &Allotments, reading: &Reading) -> bool {
    let above_ceiling =
        |(id, allotment): (&ContainerId, &Allotment)| Some(reading.used_by(*id)? - allotment.ceiling()?);
    let free = config.size - reading.total + allotments.by_container.iter().filter_map(above_ceiling).sum();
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
    use crate::allotment::Limits;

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
            verdicts.first().map(|verdict| (second, verdict.container.0, verdict.cause))
        })
    }

    #[test]
    fn a_bypass_gets_three_readings_and_a_borrower_ten_seconds() {
        let config = unreserved();
        assert_eq!(first_stop(&config, &[[8, 8, 8, 8], [8, 12, 12, 13]], 0, |_| true), Some((2, 1, Cause::Bypass)));
        assert_eq!(first_stop(&config, &[[8, 20, 50, 50]], 0, |_| true), Some((10, 0, Cause::Recall)));
    }

    /// `state` gives a borrower's ceiling and use at each second, in Gi. Gives the second of its stop.
    fn stop_of_borrower(state: fn(u64) -> [u64; 2]) -> Option<u64> {
        let (mut judge, start, id) = (Judge::default(), Instant::now(), ContainerId(1));
        (0..60).find(|&second| {
            let [ceiling, used] = state(second).map(Mib::gib);
            let bounds = Bounds { request: Mib::gib(10), limit: None };
            let limits = Some(Limits { soft: bounds.request, hard: Some(ceiling) });
            let by_container = [(id, Allotment { bounds, limits, grandfathered: used.max(ceiling) })].into();
            let allotments = Allotments { by_container, ..Allotments::default() };
            let reading = Reading { by_container: [(id, used)].into(), ..Reading::default() };
            !judge.review(&unreserved(), &allotments, Some(&reading), start + Duration::from_secs(second)).is_empty()
        })
    }

    #[test]
    fn each_drop_of_a_ceiling_has_a_grace_of_its_own() {
        let answers_both = |second| match second {
            0..6 => [70, 80],
            6 => [60, 80],
            7..13 => [60, 70],
            _ => [60, 60],
        };
        assert_eq!(stop_of_borrower(answers_both), None);
        let answers_the_first = |second| [if second < 6 { 70 } else { 60 }, if second < 7 { 80 } else { 70 }];
        assert_eq!(stop_of_borrower(answers_the_first), Some(16));
        assert_eq!(stop_of_borrower(|second| [70 - second, 80]), Some(10), "further drops give no more time");
    }

    #[test]
    fn a_recall_that_is_withdrawn_leaves_nothing_on_the_clock() {
        assert_eq!(stop_of_borrower(|second| [if second == 8 { 80 } else { 40 }, 70]), Some(19));
        let mostly_withdrawn_and_answered = |second| match second {
            0..5 => [40, 70],
            5..8 => [65, 70],
            _ => [40, 65],
        };
        assert_eq!(stop_of_borrower(mostly_withdrawn_and_answered), Some(18));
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
        let adopted = [[10, 80, 80, 60], [4, 4, 80, 19], [20, 20, 20, 0]];
        assert_eq!(first_stop(&idle(), &adopted, 0, |_| true), Some((10, 1, Cause::Recall)));
    }

    #[test]
    fn a_container_within_its_request_is_safe_whatever_else_uses_the_gpu() {
        assert_eq!(first_stop(&idle(), &[[30, 80, 80, 30], [30, 80, 80, 1]], 49, |_| true), None);
    }
}
