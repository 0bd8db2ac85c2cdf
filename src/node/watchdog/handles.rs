//! What the watchdog's threads use of the rest of the daemon.

use std::sync::Arc;

use anyhow::{Error, Result};
use tokio::sync::watch;
use vramshare_core::claims::Claims;
use vramshare_core::prepared::PreparedClaim;
use vramshare_enforce::container::LimitedContainer;
use vramshare_enforce::gpu_state::GpuStateDir;
use vramshare_enforce::locked_gpu::LockedGpu;

use crate::config::{LOCK_TIMEOUT, Paths};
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

/// What the steps of one GPU's watchdog share.
pub struct WatchedGpu {
    pub handles: Handles,
    pub reporters: Reporters,
    pub directory: GpuStateDir,
    pub nvml: Arc<Session>,
}

impl WatchedGpu {
    pub fn new(handles: Handles, reporters: Reporters, gpu: &str) -> Self {
        Self { directory: GpuStateDir::new(&handles.paths.run_dir, gpu), nvml: handles.nvml(gpu), handles, reporters }
    }

    pub fn uuid(&self) -> &str {
        &self.directory.gpu
    }

    pub fn lock(&self) -> Result<LockedGpu<'_>> {
        LockedGpu::lock(&self.directory, &self.nvml, LOCK_TIMEOUT)
    }
}

/// A failure may end up in an Event on the node, so it gives the pod's UID and no tenant's names.
pub fn naming(container: &LimitedContainer, error: Error) -> Error {
    error.context(format!("a container of pod {}", container.name.pod_uid))
}
