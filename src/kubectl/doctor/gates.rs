//! Checks of the feature gates in the API server and the scheduler.

use super::setup::Setup;
use super::unseen::unseen;
use crate::claims::Claim;
use crate::cluster::Refusal;
use crate::finding::{Finding, Level};

pub const SHARING_GATE: &str = "DRAConsumableCapacity";
const TAINTS_GATE: &str = "DRADeviceTaints";

pub fn check_api_server(setup: &Setup) -> [Finding; 2] {
    let sharing = match (&setup.slice_trial, &setup.claim_trial) {
        (Ok(slice), _) => Ok(slice.keeps_sharing),
        // A claim shows this gate too, which helps a tenant, who may write no slice.
        (Err(_), Ok(claim)) => Ok(claim.keeps_capacity),
        (Err(refusal), Err(_)) => Err(refusal),
    };
    let taints = setup.slice_trial.as_ref().map(|slice| slice.keeps_taints);
    [
        check_gate(SHARING_GATE, sharing, Level::Fail, "GPUs are offered only whole"),
        check_gate(TAINTS_GATE, taints, Level::Warn, "a faulty GPU is withdrawn instead of tainted"),
    ]
}

fn check_gate(gate: &str, is_on: Result<bool, &Refusal>, level_if_off: Level, consequence: &str) -> Finding {
    match is_on {
        Ok(true) => Level::Ok.of("gates", format!("{gate} is on in the API server.")),
        Ok(false) => level_if_off
            .of("gates", format!("{gate} is off in the API server, so {consequence}."))
            .fix(format!("Add --feature-gates={gate}=true to the control plane and the kubelets.")),
        Err(refusal) => unseen("gates", &format!("dry-run a ResourceSlice to try {gate}"), refusal),
    }
}

/// Judges by the scheduler's work, since its flags cannot be read through the API.
pub fn check_scheduler(claims: &[Claim]) -> Finding {
    if claims.iter().flat_map(Claim::results).any(|result| result.share_id.is_some()) {
        return Level::Ok.of("gates", format!("{SHARING_GATE} is on in the scheduler, which has allocated shares."));
    }
    Level::Unknown
        .of("gates", format!("{SHARING_GATE} in the scheduler shows only once it has allocated a share."))
        .fix("Look at kube-scheduler's --feature-gates, or start a pod with a limit and check again.")
}
