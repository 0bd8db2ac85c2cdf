//! Claims on this node. Each goes one way: fetch, lock, plan, record, write files, reply.

pub mod admit;
pub mod fetch;
pub mod gc;
pub mod node_lock;
pub mod prepare;
pub mod repair;
pub mod store;
pub mod trash;

#[cfg(test)]
mod tests;
