//! What keeps the daemon from being ready, as its tasks report it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use vramshare_api::report::{Problem, ProblemKind};

#[derive(Clone, Default)]
pub struct Problems(Arc<Mutex<BTreeMap<ProblemKind, String>>>);

impl Problems {
    /// A failure counts until the next success of its kind, and is logged once.
    pub fn report(&self, kind: ProblemKind, outcome: &Result<()>) {
        let mut problems = self.0.lock().unwrap();
        let Err(error) = outcome else {
            problems.remove(&kind);
            return;
        };
        let message = format!("{error:#}");
        if problems.get(&kind) != Some(&message) {
            tracing::warn!("{message}");
            problems.insert(kind, message);
        }
    }

    /// Counts until the first report of its kind.
    pub fn wait_for(&self, kind: ProblemKind, what: &str) {
        self.0.lock().unwrap().insert(kind, format!("waiting for {what}"));
    }

    pub fn list(&self) -> Vec<Problem> {
        self.0.lock().unwrap().iter().map(|(&kind, message)| Problem { kind, message: message.clone() }).collect()
    }
}

/// Where the daemon stands with the kubelet.
#[derive(Clone, Debug, PartialEq)]
pub enum Registration {
    /// Another daemon serves the kubelet, and this one is not yet fit to take over.
    StandingBy,
    Pending,
    Accepted,
    Refused(String),
}

impl Registration {
    pub fn problem(&self) -> Option<Problem> {
        let message = match self {
            Self::StandingBy => "the previous daemon serves the kubelet until this one works".into(),
            Self::Pending => "waiting for the kubelet".into(),
            Self::Accepted => return None,
            Self::Refused(reason) => format!("the kubelet refused the registration: {reason}"),
        };
        Some(Problem { kind: ProblemKind::Kubelet, message })
    }
}
