//! Raises an Event on the node when the state of its GPUs changes.

use std::collections::{BTreeMap, HashMap};

use vramshare_api::report::{EventDetails, Reason};
use vramshare_core::mechanism::Enforcement;
use vramshare_core::offer::Offer;

use crate::events::{Events, Notice};
use crate::inputs::inventory::Inventory;

pub struct Announcer {
    events: Events,
    /// The cause of each state that holds now, by its reason and its GPU.
    announced: HashMap<(Reason, Option<String>), String>,
}

/// A state that is announced as it begins or its cause changes.
struct State<'a> {
    reason: Reason,
    /// `None` for the whole node.
    gpu: Option<&'a str>,
    summary: &'a str,
    /// What to announce when it is over.
    ending: Option<Notice>,
}

impl Announcer {
    pub fn new(events: Events) -> Self {
        Self { events, announced: HashMap::new() }
    }

    pub fn driver(&mut self, inventory: &Inventory) {
        let ending = Some(Notice::new(Reason::GpuRecovered, "the NVIDIA driver works"));
        let state = State { reason: Reason::GpuUnavailable, gpu: None, summary: "no GPU takes new claims", ending };
        self.update(state, inventory.problem.as_ref().map(|problem| &*problem.message));
    }

    /// `offers` are by UUID.
    pub fn offers(&mut self, inventory: &Inventory, offers: &BTreeMap<String, Offer>) {
        if !offers.is_empty() {
            let is_off = offers.values().any(|offer| offer.enforcement == Enforcement::Off);
            let ending = Some(Notice::new(Reason::EnforcementOn, "GPU memory limits are enforced again"));
            let summary = "GPU memory limits are not enforced on this node";
            let state = State { reason: Reason::EnforcementOff, gpu: None, summary, ending };
            self.update(state, is_off.then_some("the kill switch is on; scheduling still counts memory"));
        }
        for (uuid, offer) in offers.iter().filter(|(_, offer)| !offer.is_excluded) {
            let gpu = Some(uuid.as_str());
            // A MIG instance is always whole, which is no news.
            if inventory.physical_uuid(uuid) == uuid {
                let summary = &format!("{uuid} is offered only whole");
                let state = State { reason: Reason::GpuNotShared, gpu, summary, ending: None };
                self.update(state, offer.whole_reason.as_deref());
            }
            let ending = Some(Notice::new(Reason::GpuRecovered, format!("{uuid} takes claims again")));
            let summary = &format!("{uuid} takes no new claims");
            self.update(State { reason: Reason::GpuUnavailable, gpu, summary, ending }, offer.fault.as_deref());
        }
    }

    /// `cause` is `None` while the state does not hold.
    fn update(&mut self, state: State, cause: Option<&str>) {
        let gpu = state.gpu.map(String::from);
        let key = (state.reason, gpu.clone());
        let Some(cause) = cause else {
            if let (Some(_), Some(ending)) = (self.announced.remove(&key), state.ending) {
                self.events.on_node(ending);
            }
            return;
        };
        let previous = self.announced.insert(key, cause.into());
        if previous.as_deref() != Some(cause) {
            let details = EventDetails { gpu, cause: Some(cause.into()), fix: None };
            self.events.on_node(Notice {
                reason: state.reason,
                message: format!("{}: {cause}", state.summary),
                details,
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use vramshare_api::report::{Problem, ProblemKind};

    use super::*;

    #[test]
    fn a_state_is_announced_as_it_begins_changes_and_ends() {
        let (events, mut sent) = Events::new("node");
        let mut announcer = Announcer::new(events);
        for message in [None, Some("a"), Some("a"), Some("b"), None, None] {
            let problem = message.map(|message| Problem { kind: ProblemKind::Gpus, message: message.into() });
            announcer.driver(&Inventory { problem, ..Inventory::default() });
        }
        let notes: Vec<String> = std::iter::from_fn(|| sent.try_recv().ok()?.note).collect();
        assert_eq!(notes, ["no GPU takes new claims: a", "no GPU takes new claims: b", "the NVIDIA driver works"]);
    }
}
