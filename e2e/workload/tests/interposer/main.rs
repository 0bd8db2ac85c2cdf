//! The built `libvramshare.so` between `gpu-alloc` and the simulated driver. These tests need root.

mod container;
mod gpu_check;
mod lifetimes;
mod limits;
mod program;
mod requests;
