//! The finding for a request that was refused or not answered.

use crate::cluster::Refusal;
use crate::finding::{Finding, Level};

pub fn unseen(topic: &'static str, action: &str, refusal: &Refusal) -> Finding {
    let fix = if refusal.is_forbidden() { "Ask an administrator to run this command." } else { "Try again." };
    Level::Unknown.of(topic, format!("Not seen: {}.", refusal.of(action))).fix(fix)
}
