//! Every decision of the controller, with no I/O.

pub mod admit;
#[cfg(test)]
mod admit_tests;
pub mod charge;
pub mod claim;
pub mod fleet;
#[cfg(test)]
mod fleet_tests;
pub mod pod;
pub mod templates;
