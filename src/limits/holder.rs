//! A container that holds shares of one GPU, and the two ways of limiting it.

use std::fmt;
use std::fs::{self, OpenOptions};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use vramshare_api::Mib;
use vramshare_interposer::layout;

use crate::cgroup::Cgroup;
use crate::files::{self, Sync};
use crate::nvml::{Limits, Nvml};
use crate::share::{self, Share};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Container {
    pub namespace: String,
    pub pod: String,
    pub pod_uid: String,
    pub name: String,
}

impl fmt::Display for Container {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "container {:?} of pod {:?}", self.name, format!("{}/{}", self.namespace, self.pod))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Holder {
    pub container: Container,
    pub cgroup: Cgroup,
    pub parts: Vec<Part>,
    /// What is in force; `None` until limits are first set.
    pub limits: Option<Limits>,
    /// The most that it can hold without having passed a ceiling. It is above the ceiling after that has dropped.
    pub allowed: Mib,
}

/// One consumer's part of a share.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Part {
    pub claim: String,
    pub index: usize,
    pub request: Mib,
    pub limit: Option<Mib>,
    pub limiter: Limiter,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Limiter {
    Cgroup,
    Interposer(InterposerFiles),
    /// The container started without the library, so only the watchdog bounds it.
    Watchdog,
}

impl Part {
    pub fn of(claim: &str, share: &Share, limiter: Limiter) -> Self {
        let part = |amount| share::part(amount, share.consumers);
        Self {
            claim: claim.into(),
            index: share.index,
            request: part(share.request),
            limit: share.limit.map(part),
            limiter,
        }
    }

    pub fn is_of_same_share(&self, other: &Self) -> bool {
        (&self.claim, self.index) == (&other.claim, other.index)
    }
}

impl Holder {
    pub fn request(&self) -> Mib {
        self.parts.iter().map(|part| part.request).sum()
    }

    pub fn limit(&self) -> Option<Mib> {
        self.parts.iter().map(|part| part.limit).sum()
    }

    pub fn ceiling(&self) -> Option<Mib> {
        self.limits?.hard
    }

    pub fn may_borrow(&self) -> bool {
        self.limit() != Some(self.request())
    }

    fn is_limited_by_cgroup(&self) -> bool {
        self.parts.iter().any(|part| part.limiter == Limiter::Cgroup)
    }

    pub fn interposer_files(&self) -> impl Iterator<Item = &InterposerFiles> {
        self.parts.iter().filter_map(|part| match &part.limiter {
            Limiter::Interposer(files) => Some(files),
            _ => None,
        })
    }

    /// Puts limits in force and reads them back. Gives the hard limit that then holds, which can be a higher one.
    pub fn enforce(&self, nvml: &Nvml, gpu: &str, limits: Limits) -> Result<Option<Mib>> {
        self.interposer_files().try_for_each(|files| files.set_ceiling(limits))?;
        if !self.is_limited_by_cgroup() {
            return Ok(limits.hard);
        }
        let set = |hard| nvml.set_limits(gpu, &self.cgroup.path, Limits { hard, ..limits }).map(|()| hard);
        set(limits.hard).or_else(|error| match nvml.limits(gpu, &self.cgroup.path) {
            // A driver may refuse a limit below current use. Then the container at least stops growing.
            Ok((old, used)) if limits.hard.is_some_and(|hard| used > hard) => {
                set(Some(used)).or_else(|error| old.hard.filter(|hard| *hard <= used).map(Some).ok_or(error))
            }
            _ => Err(error),
        })
    }

    /// The part of the use in NVML's process list that counts against a cgroup's limit. The list also has some of the
    /// driver's own memory for each process.
    pub fn charged(&self, nvml: &Nvml, gpu: &str, listed: Mib, processes: u64) -> Result<Mib> {
        if !self.is_limited_by_cgroup() || listed <= self.request() {
            return Ok(listed);
        }
        match nvml.limits(gpu, &self.cgroup.path) {
            Ok((_, charged)) if listed <= charged + overhead(processes) => Ok(charged.min(listed)),
            Err(error) if self.cgroup.is_alive() => Err(error),
            _ => Ok(listed),
        }
    }

    /// Whether the driver's own memory explains a use above what was allowed. The interposer takes that memory out of
    /// the limit beforehand, so only a lower ceiling can be passed.
    pub fn has_obeyed_the_interposer(&self, used: Mib, processes: u64) -> bool {
        self.interposer_files().next().is_some()
            && used <= self.allowed + overhead(processes)
            && self.limit().is_none_or(|limit| used <= limit)
    }

    /// The limits as the driver or the library has them; `None` where neither limits the container.
    pub fn read_back(&self, nvml: &Nvml, gpu: &str) -> Result<Option<Limits>> {
        if self.is_limited_by_cgroup() {
            return Ok(Some(nvml.limits(gpu, &self.cgroup.path)?.0));
        }
        let read = |files: &InterposerFiles| Ok(Limits { hard: files.ceiling()?, ..self.limits.unwrap_or_default() });
        self.interposer_files().last().map(read).transpose()
    }
}

fn overhead(processes: u64) -> Mib {
    Mib::ceil(layout::PROCESS_OVERHEAD * processes)
}

/// A container's limit file and ledger in a claim's directory for one GPU.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct InterposerFiles {
    directory: PathBuf,
    name: String,
}

impl InterposerFiles {
    pub fn new(claim_directory: &Path, gpu: &str, container_root: &Path) -> Result<Self> {
        let root = fs::metadata(container_root).with_context(|| format!("cannot read {}", container_root.display()))?;
        Ok(Self { directory: claim_directory.join(gpu), name: format!("{}-{}", root.dev(), root.ino()) })
    }

    /// Makes both anew, with a ceiling of zero. An ended container may have had the same name.
    pub fn create(&self) -> Result<()> {
        files::replace(&self.path(layout::LEDGERS), &vec![0; layout::LEDGER_BYTES], 0o666, Sync::No)?;
        files::replace(&self.path(layout::LIMITS), &layout::encode_limit(0), 0o444, Sync::No).map(drop)
    }

    pub fn remove(&self) -> Result<()> {
        files::remove(&self.path(layout::LEDGERS)).and(files::remove(&self.path(layout::LIMITS)))
    }

    /// In place, since running processes have the file mapped.
    fn set_ceiling(&self, limits: Limits) -> Result<()> {
        let path = self.path(layout::LIMITS);
        let file = OpenOptions::new().write(true).open(&path);
        // Without the file the library refuses everything, which is no reason to fail a neighbour.
        let written =
            files::optional(file.and_then(|file| file.write_all_at(&layout::encode_limit(limits.hard_bytes()), 0)));
        written.map(drop).with_context(|| format!("cannot write {}", path.display()))
    }

    fn ceiling(&self) -> Result<Option<Mib>> {
        let path = self.path(layout::LIMITS);
        let bytes = fs::read(&path).ok().and_then(|file| layout::decode_limit(&file));
        Ok(Limits::hard_from_bytes(bytes.with_context(|| format!("{} is missing or broken", path.display()))?))
    }

    fn path(&self, kind: &str) -> PathBuf {
        self.directory.join(kind).join(&self.name)
    }
}
