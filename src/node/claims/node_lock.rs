//! The node's lock, which covers the claims' records and every file that follows from them.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use tokio::sync::Mutex;
use vramshare_api::Mib;
use vramshare_core::claims::Reservations;
use vramshare_core::prepared::PreparedClaim;

use super::store::ClaimStore;
use crate::inputs::snapshot::{Inputs, Snapshot};
use crate::outputs::node_files::{NodeFiles, Sources};
use crate::tasks::blocking;

#[derive(Clone)]
pub struct NodeLock {
    locked: Arc<Mutex<LockedNode>>,
    inputs: Inputs,
}

pub struct LockedNode {
    pub store: ClaimStore,
    pub files: NodeFiles,
    /// The UIDs of the claims whose prepare still waits for borrowers to give memory back.
    pub waiting: BTreeSet<String>,
}

impl NodeLock {
    pub fn new(store: ClaimStore, files: NodeFiles, inputs: Inputs) -> Self {
        Self { locked: Arc::new(Mutex::new(LockedNode { store, files, waiting: BTreeSet::new() })), inputs }
    }

    /// Runs `action` under the lock, off the thread that serves calls.
    pub async fn run<T: Send + 'static>(
        &self,
        action: impl FnOnce(&mut LockedNode, &Snapshot) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let mut locked = self.locked.clone().lock_owned().await;
        let snapshot = self.inputs.snapshot();
        blocking(move || {
            locked.store.lock()?;
            let outcome = action(&mut locked, &snapshot);
            locked.store.unlock();
            outcome
        })
        .await
    }
}

impl LockedNode {
    /// Runs `write` with what the node's files are made from.
    pub fn write_files<T>(&mut self, snapshot: &Snapshot, write: impl FnOnce(&mut NodeFiles, Sources) -> T) -> T {
        let is_incomplete = !self.store.unreadable().is_empty();
        write(&mut self.files, Sources { snapshot, claims: &self.store.claims(), is_incomplete })
    }

    /// Removes a claim, and offers its memory to borrowers.
    pub fn release(&mut self, uid: &str, snapshot: &Snapshot) -> Result<()> {
        if let Some(claim) = self.remove(uid)? {
            self.lend_again(&claim, snapshot);
        }
        Ok(())
    }

    pub fn remove(&mut self, uid: &str) -> Result<Option<Arc<PreparedClaim>>> {
        let claim = self.store.remove(uid)?;
        self.waiting.remove(uid);
        self.files.forget(uid);
        Ok(claim)
    }

    /// A failure is only logged, since it leaves too little lent and never too much.
    pub fn lend_again(&mut self, removed: &PreparedClaim, snapshot: &Snapshot) {
        if let Err(error) = self.write_files(snapshot, |files, sources| files.write_gpu_configs(removed, sources)) {
            tracing::warn!(claim = removed.full_name(), "the claim's memory cannot be lent yet: {error:#}");
        }
    }

    /// What is reserved on a GPU by this claim, and by those whose containers may start.
    pub fn promised(&self, gpu: &str, uid: &str) -> Mib {
        let claims = self.store.claims();
        let mut promised = claims.reservations(gpu).reserved;
        for other in self.waiting.iter().filter(|other| *other != uid).filter_map(|other| claims.get(other)) {
            for device in other.devices.iter().filter(|device| device.gpu == gpu) {
                promised = promised - Reservations::of(device).reserved;
            }
        }
        promised
    }
}
