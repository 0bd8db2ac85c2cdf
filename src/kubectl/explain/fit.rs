//! Whether any node has room for one request.

use std::collections::BTreeMap;

use vramshare_api::Mib;

use crate::finding::{Finding, Level};
use crate::gpus::PublishedGpu;
use crate::text::count;

pub const TOPIC: &str = "gpu";
const ASK_THE_DOCTOR: &str = "`kubectl vram doctor` says why.";

#[derive(Clone, Copy)]
pub struct Want {
    /// On each GPU. `None` is the whole GPU.
    pub memory: Option<Mib>,
    pub count: usize,
    pub tolerates_taints: bool,
}

impl std::fmt::Display for Want {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        match (self.memory, self.count) {
            (Some(memory), 1) => write!(formatter, "{memory}"),
            (Some(memory), count) => write!(formatter, "{memory} on each of {count} GPUs"),
            (None, 1) => write!(formatter, "a whole GPU"),
            (None, count) => write!(formatter, "{count} whole GPUs"),
        }
    }
}

impl Want {
    /// The message goes on from "wants 40Gi; ". Without `has_totals` only what the slices show can be judged.
    pub fn judge(self, gpus: &[&PublishedGpu], has_totals: bool) -> Finding {
        if let Some(obstacle) = self.obstacle_in_slices(gpus) {
            return obstacle;
        }
        if !has_totals {
            return Level::Unknown.of(TOPIC, "what is free is hidden, as you may not list all namespaces' claims.");
        }
        let usable: Vec<&PublishedGpu> = gpus.iter().copied().filter(|gpu| self.may_use(gpu)).collect();
        let mut gpus_with_room: BTreeMap<&str, usize> = BTreeMap::new();
        for gpu in usable.iter().filter(|gpu| self.has_memory(gpu) && gpu.has_share_left()) {
            *gpus_with_room.entry(&gpu.node).or_default() += 1;
        }
        // Among equals the first node is named: `max_by_key` keeps the last, so the order is reversed.
        let Some((node, most)) = gpus_with_room.into_iter().rev().max_by_key(|(_, number)| *number) else {
            return self.no_room(&usable, gpus);
        };
        if most >= self.count {
            return Level::Ok.of(TOPIC, format!("there is room on {node}."));
        }
        Level::Fail
            .of(TOPIC, format!("the most that one node has with room is {}, on {node}.", count(most, "GPU")))
            .fix("Ask for fewer GPUs or less memory, or wait for pods to end.")
    }

    fn may_use(self, gpu: &PublishedGpu) -> bool {
        self.tolerates_taints || gpu.taints.is_empty()
    }

    fn has_memory(self, gpu: &PublishedGpu) -> bool {
        match self.memory {
            Some(memory) => gpu.free().is_some_and(|free| free >= memory),
            None => gpu.shares == 0,
        }
    }

    fn obstacle_in_slices(self, gpus: &[&PublishedGpu]) -> Option<Finding> {
        let fail = |message: String, fix: &str| Some(Level::Fail.of(TOPIC, message).fix(fix));
        let Some(first) = gpus.first() else {
            return fail("no GPU is published on the nodes that it may use.".into(), ASK_THE_DOCTOR);
        };
        if !gpus.iter().any(|gpu| self.may_use(gpu)) {
            let taints = first.taints.join(", ");
            return fail(format!("every GPU is tainted, such as on {} with {taints}.", first.node), ASK_THE_DOCTOR);
        }
        // A request for a whole GPU fits one of any size.
        let memory = self.memory?;
        let Some(largest) = gpus.iter().filter_map(|gpu| gpu.size).max() else {
            let fix = format!("Drop the request and limit to take a whole GPU. {ASK_THE_DOCTOR}");
            return fail("every GPU is offered only whole.".into(), &fix);
        };
        if memory > largest {
            let fix = format!(
                "Ask for at most {largest} on each GPU. For several GPUs, see `kubectl vram template --count`."
            );
            return fail(format!("the largest GPU has {largest}."), &fix);
        }
        None
    }

    fn no_room(self, usable: &[&PublishedGpu], all: &[&PublishedGpu]) -> Finding {
        const WAIT: &str = "wait for pods to end (see `kubectl vram top -A`)";
        let mut finding =
            if let Some(PublishedGpu { node, shares, .. }) = usable.iter().find(|gpu| self.has_memory(gpu)) {
                Level::Fail
                    .of(TOPIC, format!("a GPU on {node} has the memory, but its shares are used up: {shares} taken."))
                    .fix(format!("Raise maxSharesPerGpu in the GpuSharingPolicy, or {WAIT}."))
            } else if let Some(gpu) = with_most_free(usable)
                && let Some(free) = gpu.free()
                && free > Mib(0)
            {
                Level::Fail
                    .of(TOPIC, format!("the most free on one GPU is {free} on {}.", gpu.node))
                    .fix(format!("Request {free} or less, or {WAIT}."))
            } else {
                Level::Fail.of(TOPIC, "every GPU is fully reserved.").fix(format!("Add GPUs, or {WAIT}."))
            };
        if let Some(gpu) = all.iter().find(|gpu| !self.may_use(gpu) && self.has_memory(gpu)) {
            finding.message += &format!(" A GPU on {} has the memory, but is tainted.", gpu.node);
        }
        finding
    }
}

/// Of those that have a share left, and the first among equals.
fn with_most_free<'a>(gpus: &[&'a PublishedGpu]) -> Option<&'a PublishedGpu> {
    gpus.iter().copied().filter(|gpu| gpu.has_share_left()).rev().max_by_key(|gpu| gpu.free())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpus::tests::h100;

    #[test]
    fn the_nearest_obstacle_is_named() {
        let tainted = PublishedGpu { taints: vec!["broken".into()], ..h100("t", 0) };
        let whole = PublishedGpu { size: None, is_shared: false, shares: 0, max_shares: 1, ..h100("w", 0) };
        for (gib, count, gpus, expected) in [
            (Some(40), 1, vec![h100("a", 70), h100("b", 58)], "the most free on one GPU is 22Gi on b."),
            (Some(22), 1, vec![h100("a", 70), h100("b", 58)], "there is room on b."),
            (Some(22), 2, vec![h100("a", 8), h100("b", 8)], "with room is 1 GPU, on a."),
            (Some(22), 2, vec![h100("a", 8), h100("b", 8), h100("b", 8)], "there is room on b."),
            (Some(90), 1, vec![h100("a", 0)], "the largest GPU has 80Gi."),
            (Some(8), 1, vec![h100("a", 80)], "every GPU is fully reserved."),
            (Some(8), 1, vec![PublishedGpu { shares: 48, ..h100("a", 24) }], "shares are used up: 48 taken."),
            (Some(8), 1, vec![], "no GPU is published on the nodes that it may use."),
            (Some(8), 1, vec![tainted.clone()], "on t with broken."),
            (Some(8), 1, vec![tainted, h100("a", 79)], "A GPU on t has the memory, but is tainted."),
            (Some(8), 1, vec![whole.clone()], "every GPU is offered only whole."),
            (None, 1, vec![h100("a", 1)], "the most free on one GPU is 79Gi on a."),
            (None, 1, vec![h100("a", 1), whole], "there is room on w."),
        ] {
            let want = Want { memory: gib.map(Mib::gib), count, tolerates_taints: false };
            let message = want.judge(&Vec::from_iter(&gpus), true).message;
            assert!(message.ends_with(expected), "{message}");
        }
    }

    #[test]
    fn room_is_not_promised_without_all_claims() {
        let want = Want { memory: Some(Mib::gib(8)), count: 1, tolerates_taints: false };
        assert_eq!(want.judge(&[&h100("a", 0)], false).level, Level::Unknown);
    }
}
