//! A claim's share of one GPU, as its CDI file hands it to the hook.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Error, Result, bail};
use vramshare_api::{Mib, Mode};

/// In MiB. They tell an application its amounts; under Docker they also set them.
pub const REQUEST_VARIABLE: &str = "NVIDIA_GPU_MEMORY_REQUEST";
pub const LIMIT_VARIABLE: &str = "NVIDIA_GPU_MEMORY_LIMIT";

/// An empty directory is mounted at `MARKS/<claim UID>.<index>` for each share that a container has.
///
/// Only the runtime can make that mount, so it tells the hook which of a claim's shares a container got, and lets the
/// daemon find containers that ran no hook.
pub const MARKS: &str = "/opt/vramshare/shares";

pub fn mark(claim: &str, index: usize) -> String {
    format!("{MARKS}/{claim}.{index}")
}

/// The directory that holds the interposer's files for a claim's containers.
pub fn claim_directory(plugin_directory: &Path, claim: &str) -> PathBuf {
    plugin_directory.join("shares").join(claim)
}

/// What each of a share's consumers gets of an amount.
pub fn part(amount: Mib, consumers: u32) -> Mib {
    Mib(amount.0 / u64::from(consumers))
}

#[derive(Clone, Debug, PartialEq)]
pub struct Share {
    /// Its place among the claim's GPUs.
    pub index: usize,
    pub gpu: String,
    pub request: Mib,
    pub limit: Option<Mib>,
    pub consumers: u32,
    pub mode: Mode,
}

impl fmt::Display for Share {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { index, gpu, request, consumers, mode, .. } = self;
        let limit = self.limit.map_or("none".into(), |limit| limit.to_string());
        write!(formatter, "index={index},gpu={gpu},request={request},limit={limit},consumers={consumers},mode={mode}")
    }
}

impl FromStr for Share {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let field = |name: &str| {
            let mut values = text.split(',').filter_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
            values.next().with_context(|| format!("it lacks {name}"))
        };
        Ok(Self {
            index: field("index")?.parse()?,
            gpu: field("gpu")?.into(),
            request: Mib::parse_positive(field("request")?)?,
            limit: Some(field("limit")?).filter(|limit| *limit != "none").map(Mib::parse_positive).transpose()?,
            consumers: field("consumers")?.parse::<std::num::NonZero<u32>>()?.get(),
            mode: match field("mode")? {
                "cgroup" => Mode::Cgroup,
                "interposer" => Mode::Interposer,
                other => bail!("its mode is {other:?}, not cgroup or interposer"),
            },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// CDI files outlive the release that wrote them, so this text must always be read.
    #[test]
    fn the_first_format_is_read_and_written() {
        let text = "index=1,gpu=GPU-ab,request=8Gi,limit=none,consumers=2,mode=cgroup";
        let share = Share {
            index: 1,
            gpu: "GPU-ab".into(),
            request: Mib::gib(8),
            limit: None,
            consumers: 2,
            mode: Mode::Cgroup,
        };
        assert_eq!(text.parse::<Share>().unwrap(), share);
        assert_eq!(share.to_string(), text);
        assert!(text.replace(",limit=none", "").parse::<Share>().is_err());
    }
}
