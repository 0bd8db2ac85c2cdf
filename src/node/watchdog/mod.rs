//! Watches the containers on each GPU in use.

mod adopt;
mod gpu;
pub mod handles;
pub mod inherited;
pub mod threads;
