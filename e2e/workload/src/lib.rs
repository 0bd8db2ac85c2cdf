//! Both ends of the NVIDIA kernel driver's `ioctl` interface: a program that issues its requests, and a stand-in for the
//! kernel that answers them from the simulated driver.

pub mod abi;
pub mod client;
pub mod kernel;
pub mod trap;
