//! The built `libvramshare.so` between programs and the simulated driver. These tests need root.

mod container;
mod dma_buf;
mod exports;
mod foreign;
mod gpu_check;
mod lifetimes;
mod limits;
mod many_exports;
mod program;
mod requests;

/// Makes a test of a function for `gpu-alloc`'s own requests, and one for each of NVIDIA's real libcudas.
#[macro_export]
macro_rules! under_each_library {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use $crate::program::Library;

            #[test]
            fn own_requests() {
                super::$test(Library::None);
            }

            #[test]
            fn libcuda_535() {
                super::$test(Library::Cuda("real-r535"));
            }

            #[test]
            fn libcuda_550() {
                super::$test(Library::Cuda("real-r550"));
            }

            #[test]
            fn libcuda_595() {
                super::$test(Library::Cuda("real-r595"));
            }
        }
    )*};
}
