//! A container that holds shares of one GPU, and the two ways of limiting it.

use std::fmt;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use vramshare_api::Mib;
use vramshare_interposer::layout;

use crate::cgroup::Cgroup;
use crate::interposer_files::InterposerFiles;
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
    /// What it took before its cgroup had a limit. The driver never charges that, so it gets a limit this much lower.
    #[serde(default)]
    pub uncharged: Mib,
}

/// A holder's use, as far as it counts against its ceiling.
#[derive(Clone, Copy)]
pub struct Use {
    pub used: Mib,
    /// The part of it that the cgroup limit does not know of.
    pub uncharged: Mib,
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

    pub fn is_limited_by_cgroup(&self) -> bool {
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
        let in_force = self.set_cgroup_limits(nvml, gpu, self.in_the_driver(limits))?;
        Ok(in_force.map(|hard| hard + self.uncharged))
    }

    fn set_cgroup_limits(&self, nvml: &Nvml, gpu: &str, limits: Limits) -> Result<Option<Mib>> {
        let set = |hard| nvml.set_limits(gpu, &self.cgroup.path, Limits { hard, ..limits }).map(|()| hard);
        set(limits.hard).or_else(|error| match nvml.limits(gpu, &self.cgroup.path) {
            // The driver takes no limit below current use. Then the container at least stops growing.
            Ok((old, used)) if limits.hard.is_some_and(|hard| used > hard) => {
                set(Some(used)).or_else(|error| old.hard.filter(|hard| *hard <= used).map(Some).ok_or(error))
            }
            _ => Err(error),
        })
    }

    fn in_the_driver(&self, limits: Limits) -> Limits {
        Limits { soft: limits.soft - self.uncharged, hard: limits.hard.map(|hard| hard - self.uncharged) }
    }

    /// Tells the interposer what the ceiling moves between.
    pub fn show_bounds(&self, request: Mib, limit: Option<Mib>) -> Result<()> {
        self.interposer_files().try_for_each(|files| files.set_bounds(request, limit))
    }

    /// Combines NVML's process list with what the limit has charged.
    ///
    /// The list lacks exported memory, and processes without a context. `unlisted` is all such memory on the GPU, and
    /// so the most by which a charge can rightly exceed `listed`.
    pub fn measure(&self, nvml: &Nvml, gpu: &str, listed: Mib, processes: u64, unlisted: Mib) -> Result<Use> {
        if !self.is_limited_by_cgroup() {
            let ledger = self.interposer_files().last().filter(|_| unlisted > Mib(0));
            let charged = ledger.map_or(Mib(0), |files| files.charged(&self.cgroup));
            return Ok(Use { used: charged.clamp(listed, listed + unlisted), uncharged: Mib(0) });
        }
        let charged = match nvml.limits(gpu, &self.cgroup.path) {
            Ok((_, charged)) => charged.min(listed + unlisted),
            Err(error) if self.cgroup.is_alive() => return Err(error),
            Err(_) => listed,
        };
        // A small excess in the list may be memory that the driver takes for a process, and is not held against it.
        let uncharged = Some(listed - charged).filter(|excess| *excess > overhead(processes)).unwrap_or_default();
        Ok(Use { used: charged + uncharged, uncharged })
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
            let (found, _) = nvml.limits(gpu, &self.cgroup.path)?;
            return Ok(self.limits.filter(|limits| self.in_the_driver(*limits) == found).or(Some(found)));
        }
        let read = |files: &InterposerFiles| Ok(Limits { hard: files.ceiling()?, ..self.limits.unwrap_or_default() });
        self.interposer_files().last().map(read).transpose()
    }
}

fn overhead(processes: u64) -> Mib {
    Mib::ceil(layout::PROCESS_OVERHEAD * processes)
}
