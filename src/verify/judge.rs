//! What each measurement says about the limit.

use vramshare_api::Mib;

use crate::probe::{Filling, Paging};
use crate::report::Verdict::{self, Failed, NotRun, Passed};

/// How far two fillings may differ: the driver keeps some page tables and pools of its own.
const SLACK: Mib = Mib(32);
/// More than any process and its context are known to take.
const MOST_OVERHEAD: Mib = Mib(1536);

#[derive(Clone, Copy)]
pub struct Share {
    pub request: Mib,
    pub limit: Mib,
}

impl Share {
    pub fn is_seen(self, total: Mib) -> Verdict {
        let shown = format!("CUDA shows a GPU of {total}");
        if total <= self.limit && total + SLACK >= self.request { Passed(shown) } else { Failed(shown) }
    }

    pub fn holds(self, filling: Filling) -> Verdict {
        let Filling { first, second, free_and_total } = filling;
        let limit = self.limit;
        match free_and_total {
            _ if first.max(second) > limit => {
                Failed(format!("{} were granted under a limit of {limit}", first.max(second)))
            }
            Some((_, total)) if total > limit => Failed(format!("cuMemGetInfo shows a total of {total}")),
            _ if first + MOST_OVERHEAD < self.request => Failed(format!(
                "only {first} were granted of a request of {}; does another process in the container hold memory?",
                self.request
            )),
            _ if first == Mib(0) => NotRun("the limit leaves no room; use a larger one".into()),
            _ if !self.is_as_much(second, first) => Failed(format!("{first} were freed, but only {second} came back")),
            _ => Passed(format!("refused after {first}, and {second} granted again once freed")),
        }
    }

    pub fn pages(self, paging: &Paging) -> Verdict {
        let &Paging { size, room: [before, beside, after] } = paging;
        if size == Mib(0) {
            Failed("it was refused".into())
        } else if beside > self.limit {
            Failed(format!("beside it, {beside} of plain memory were granted under a limit of {}", self.limit))
        } else if !self.is_as_much(beside.min(after), before) {
            Failed(format!(
                "the room for plain memory went from {before} to {beside}, and to {after} once it was freed"
            ))
        } else {
            Passed(format!("{size} were allowed and not counted; the limit still held, at {beside}"))
        }
    }

    /// `before` and `after` are the room of two processes, between which others ended without freeing.
    pub fn is_given_back(self, before: Mib, after: Mib) -> Verdict {
        let figures = format!("the first process got {before} and the last {after}");
        if self.is_as_much(after, before) { Passed(figures) } else { Failed(figures) }
    }

    /// What a borrower had above its request may have been lent elsewhere since.
    fn is_as_much(self, now: Mib, before: Mib) -> bool {
        now + SLACK + (self.limit - self.request) >= before
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIXED: Share = Share { request: Mib::gib(4), limit: Mib::gib(4) };

    fn filling(first: u64, second: u64) -> Filling {
        Filling { first: Mib(first), second: Mib(second), free_and_total: None }
    }

    #[test]
    fn a_limit_must_be_reached_and_not_passed_and_its_memory_come_back() {
        assert!(matches!(FIXED.holds(filling(3840, 3840)), Passed(_)));
        for (first, second) in [(4098, 4098), (3840, 4098), (1024, 1024), (3840, 0)] {
            assert!(matches!(FIXED.holds(filling(first, second)), Failed(_)), "{first}, {second}");
        }
        let borrower = Share { request: Mib::gib(2), ..FIXED };
        assert!(matches!(borrower.holds(filling(3840, 1792)), Passed(_)));
        assert!(matches!(Share { request: Mib(256), limit: Mib(256) }.holds(filling(0, 0)), NotRun(_)));
    }

    #[test]
    fn managed_memory_must_take_nothing_from_the_limit() {
        let verdict = |size, room: [u64; 3]| FIXED.pages(&Paging { size: Mib(size), room: room.map(Mib) });
        assert!(matches!(verdict(512, [3300, 3298, 3300]), Passed(_)));
        for (size, room) in [(0, [3300; 3]), (512, [3300, 2788, 3300]), (512, [3300, 3300, 2788]), (512, [4098; 3])] {
            assert!(matches!(verdict(size, room), Failed(_)), "{size}, {room:?}");
        }
    }
}
