//! The daemon's two ports. Every pod can reach them, so none is trusted.

mod connections;
pub mod pages;
pub mod ports;
mod readers;
pub mod server;
mod tls;
