//! A program's side of the NVIDIA kernel driver's `ioctl` interface, for `gpu-alloc` and the stand-in libcuda.

pub mod client;
pub mod gpu;
