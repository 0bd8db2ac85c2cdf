//! What the watchdog's threads use of the rest of the daemon.

use std::sync::Arc;

use tokio::sync::watch;
use vramshare_core::claims::Claims;
use vramshare_core::prepared::PreparedClaim;

use crate::config::Paths;
use crate::events::Events;
use crate::inputs::sessions::{Session, Sessions};
use crate::inputs::snapshot::Inputs;
use crate::outputs::metrics::Metrics;
use crate::outputs::usage::Readings;

#[derive(Clone)]
pub struct Handles {
    pub paths: Arc<Paths>,
    pub inputs: Inputs,
    pub claims: watch::Receiver<Claims>,
    pub sessions: Arc<Sessions>,
}

/// Where the watchdog says what it saw and did.
#[derive(Clone)]
pub struct Reporters {
    pub events: Events,
    pub metrics: Arc<Metrics>,
    pub readings: Readings,
}

impl Handles {
    /// NVML for one GPU, or for the GPU that a MIG instance is part of.
    pub fn nvml(&self, gpu: &str) -> Arc<Session> {
        self.sessions.of(self.inputs.snapshot().inventory.physical_uuid(gpu))
    }

    pub fn claim(&self, uid: &str) -> Option<Arc<PreparedClaim>> {
        self.claims.borrow().get(uid).cloned()
    }
}
