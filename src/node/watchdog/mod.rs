//! Watches the containers on each GPU in use.

mod adopt;
mod alarm;
mod drift;
mod gpu;
pub mod handles;
pub mod inherited;
mod stop;
pub mod threads;
