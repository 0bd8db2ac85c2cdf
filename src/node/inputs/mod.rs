//! What the daemon learns: the GPUs, the policy, and the containers that run.

pub mod containers;
pub mod discover;
mod hook_trial;
pub mod inventory;
pub mod policy;
pub mod poll;
mod program;
pub mod sessions;
pub mod snapshot;
pub mod toolkit;
mod xids;
