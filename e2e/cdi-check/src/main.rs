//! `cdi-check SPEC…` validates CDI specs with the `container-device-interface` crate and prints their device IDs.

use anyhow::{Context, Result};
use container_device_interface::spec::read_spec;

fn main() -> Result<()> {
    for path in std::env::args_os().skip(1) {
        let spec = read_spec(&path.clone().into(), 0).with_context(|| format!("{path:?} is not a valid CDI spec"))?;
        for name in spec.get_devices().keys() {
            println!("{}/{}={name}", spec.get_vendor(), spec.get_class());
        }
    }
    Ok(())
}
