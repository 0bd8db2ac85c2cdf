//! Every decision that the daemon and the hook make. Nothing here reads a file, a clock or the driver.

// What a claim is given, and what a GPU offers.
pub mod claims;
#[cfg(feature = "cluster")]
pub mod distinct;
#[cfg(feature = "cluster")]
pub mod fit;
pub mod gpu;
pub mod mechanism;
#[cfg(feature = "cluster")]
pub mod offer;
#[cfg(feature = "cluster")]
pub mod plan;
pub mod prepared;

// What each running container may use, and which must be stopped.
pub mod allotment;
pub mod ceilings;
pub mod gpu_config;
pub mod rebalance;
pub mod verdict;

#[cfg(all(test, feature = "cluster"))]
mod plan_tests;
#[cfg(test)]
mod rebalance_tests;
