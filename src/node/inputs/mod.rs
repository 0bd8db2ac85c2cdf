//! What the daemon learns: the GPUs, the policy, and the containers that run.

pub mod containers;
pub mod discover;
pub mod inventory;
pub mod policy;
pub mod poll;
pub mod sessions;
pub mod snapshot;
pub mod toolkit;
mod xids;
