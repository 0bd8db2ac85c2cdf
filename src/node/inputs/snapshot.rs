//! The inventory and the policy together.

use std::sync::Arc;

use tokio::sync::watch;
use vramshare_api::policy::GpuSharingPolicySpec as Policy;
use vramshare_api::report::{Problem, ProblemKind};

use super::inventory::Inventory;
use super::policy::Settings;

#[derive(Clone)]
pub struct Inputs {
    pub inventory: watch::Receiver<Arc<Inventory>>,
    pub settings: watch::Receiver<Settings>,
}

/// The inputs at one moment.
#[derive(Clone, Default, PartialEq)]
pub struct Snapshot {
    pub inventory: Arc<Inventory>,
    pub policy: Arc<Policy>,
}

impl Inputs {
    pub fn snapshot(&self) -> Snapshot {
        Snapshot { inventory: self.inventory.borrow().clone(), policy: self.settings.borrow().policy.clone() }
    }

    /// Waits until either has changed since this last returned.
    pub async fn changed(&mut self) {
        tokio::select! {
            Ok(()) = self.inventory.changed() => {}
            Ok(()) = self.settings.changed() => {}
            // Their tasks have ended, and so the daemon is ending.
            else => std::future::pending().await,
        }
    }

    pub fn problems(&self) -> Vec<Problem> {
        let inventory = self.inventory.borrow().clone();
        let mut problems = Vec::from_iter(inventory.problem.clone());
        if !inventory.is_known {
            problems.push(Problem { kind: ProblemKind::Gpus, message: "waiting for NVML".into() });
        }
        if self.settings.borrow().node_uid.is_none() {
            let message = "waiting to read this node and the GpuSharingPolicies; is the CRD installed?".into();
            problems.push(Problem { kind: ProblemKind::Policy, message });
        }
        problems
    }
}
