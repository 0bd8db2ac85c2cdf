//! A claim's share of one GPU, as its CDI file hands it to the hook.

use std::collections::HashMap;
use std::fmt;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Error, Result, bail};
use vramshare_api::bounds::or_none;
use vramshare_api::{Bounds, Mib};
use vramshare_core::mechanism::Mechanism;
use vramshare_core::prepared::{Resources, share_key};

/// In MiB. They tell an application its amounts; under Docker they also set them.
pub const REQUEST_VARIABLE: &str = "NVIDIA_GPU_MEMORY_REQUEST";
pub const LIMIT_VARIABLE: &str = "NVIDIA_GPU_MEMORY_LIMIT";

/// Everything that we mount in a container lies here, apart from the loaders' lists.
pub const CONTAINER_DIRECTORY: &str = vramshare_interposer::layout::ROOT;

/// Where an empty directory is mounted for each share that a container has.
///
/// Only the runtime can make that mount, so it tells the hook which of a claim's shares a container got, and lets the
/// daemon find containers that ran no hook.
pub fn marker(claim: &str, index: usize) -> String {
    format!("{CONTAINER_DIRECTORY}/shares/{}", share_key(claim, index))
}

/// The directory that holds the mechanisms' files for a claim's containers.
pub fn claim_directory(plugin_directory: &Path, claim: &str) -> PathBuf {
    plugin_directory.join("shares").join(claim)
}

#[derive(Clone, Debug, PartialEq)]
pub struct Share {
    /// Its place among the claim's devices.
    pub index: usize,
    pub gpu: String,
    /// As they were when the CDI file was written. Those in the GPU's config come first.
    pub resources: Resources,
    pub mechanism: Mechanism,
}

impl fmt::Display for Share {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { index, gpu, resources: Resources { memory, consumers }, mechanism } = self;
        write!(formatter, "index={index},gpu={gpu},request={},limit={},", memory.request, or_none(memory.limit))?;
        write!(formatter, "consumers={consumers},mode={mechanism}")
    }
}

/// An unknown key is refused, since it may be a limit that the container must not start without.
impl FromStr for Share {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut fields: HashMap<&str, &str> =
            text.split(',').map(|field| field.split_once('=').unwrap_or((field, ""))).collect();
        let mut take = |key: &str| fields.remove(key).with_context(|| format!("it lacks {key}"));

        let request = Mib::parse_positive(take("request")?)?;
        let limit = match take("limit")? {
            "none" => None,
            limit => Some(Mib::parse_positive(limit)?),
        };
        let consumers = take("consumers")?.parse::<NonZero<u32>>()?.get();
        let mode = take("mode")?;
        let mechanism = Mechanism::ALL.into_iter().find(|mechanism| mechanism.to_string() == mode);
        let share = Self {
            index: take("index")?.parse()?,
            gpu: take("gpu")?.into(),
            resources: Resources { memory: Bounds { request, limit }, consumers },
            mechanism: mechanism.with_context(|| format!("this hook does not know the mode {mode:?}"))?,
        };
        if let Some(key) = fields.keys().next() {
            bail!("this hook does not know the key {key:?}; use the hook of the release that wrote the CDI file");
        }
        Ok(share)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// CDI files outlive the release that wrote them, so this text must always be read.
    const FORMAT_1: &str = "index=1,gpu=GPU-ab,request=8Gi,limit=none,consumers=2,mode=cgroup";

    #[test]
    fn the_first_format_is_read_and_written() {
        let resources = Resources { memory: Bounds { request: Mib::gib(8), limit: None }, consumers: 2 };
        let share = Share { index: 1, gpu: "GPU-ab".into(), resources, mechanism: Mechanism::Cgroup };
        assert_eq!(FORMAT_1.parse::<Share>().unwrap(), share);
        assert_eq!(share.to_string(), FORMAT_1);
    }

    #[test]
    fn a_missing_or_unknown_key_is_refused_by_name() {
        let refusal = |text: String| text.parse::<Share>().unwrap_err().to_string();
        assert_eq!(refusal(FORMAT_1.replace(",limit=none", "")), "it lacks limit");
        assert!(refusal(format!("{FORMAT_1},compute=30")).contains(r#"the key "compute""#));
    }
}
