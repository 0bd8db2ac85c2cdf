//! The whole GPU's memory, which the interposer hides from CUDA.

use std::time::Duration;

use anyhow::{Context, Result};
use vramshare_api::Mib;
use vramshare_enforce::nvml::{Memory, Nvml};

pub fn whole_gpu(nvml: &Nvml, gpu: &str) -> Result<Memory> {
    nvml.memory(gpu)?.context("this GPU does not report its memory")
}

/// Waits for two readings that agree, since the driver frees an ended process's memory late. Beside a busy neighbour
/// none may, so after a second the last one counts.
pub fn steady(mut read: impl FnMut() -> Result<Mib>) -> Result<Mib> {
    let mut last = read()?;
    for _ in 0..20 {
        std::thread::sleep(Duration::from_millis(50));
        if std::mem::replace(&mut last, read()?) == last {
            break;
        }
    }
    Ok(last)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn steady_among(mut readings: impl Iterator<Item = u64>) -> Mib {
        steady(|| Ok(Mib(readings.next().unwrap()))).unwrap()
    }

    #[test]
    fn a_figure_is_read_until_it_settles_but_not_for_ever() {
        assert_eq!(steady_among([4096, 2048, 100, 100].into_iter()), Mib(100));
        assert_eq!(steady_among(0..), Mib(20));
    }
}
