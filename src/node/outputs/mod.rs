//! What the daemon makes of its inputs and its claims, on the node and in the API server.

mod announce;
pub mod cdi_specs;
pub mod device_nodes;
pub mod install;
pub mod metrics;
pub mod node_files;
pub mod publish;
pub mod refusals;
pub mod slice;
pub mod status;
mod stored_claim;
pub mod usage;
