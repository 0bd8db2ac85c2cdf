//! What the kubelet calls.

mod authority;
pub mod dra;
pub mod health;
mod registration;
pub mod server;
