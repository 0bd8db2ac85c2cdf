//! What the containers on one GPU have been allowed, and what they use.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use vramshare_api::{Bounds, Mib};

/// The inode of a container's cgroup.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ContainerId(pub u64);

/// What a mechanism puts in force. The soft limit is the request, and the hard limit is the ceiling.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    pub soft: Mib,
    pub hard: Option<Mib>,
}

impl Limits {
    /// No hard limit is `u64::MAX`, for the driver and the interposer alike.
    pub fn hard_bytes(self) -> u64 {
        self.hard.map_or(u64::MAX, Mib::bytes)
    }

    pub fn hard_from_bytes(bytes: u64) -> Option<Mib> {
        (bytes != u64::MAX).then_some(Mib::ceil(bytes))
    }
}

impl fmt::Display for Limits {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "soft limit {} and ", self.soft)?;
        match self.hard {
            Some(hard) => write!(formatter, "hard limit {hard}"),
            None => write!(formatter, "no hard limit"),
        }
    }
}

/// One container's standing on a GPU.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Allotment {
    pub bounds: Bounds,
    /// `None` until limits are first set.
    pub limits: Option<Limits>,
    /// The most that it can hold without having passed a ceiling. After a ceiling drops this stays above it, until a
    /// reading shows that the memory has been given back.
    pub grandfathered: Mib,
}

impl Allotment {
    pub fn ceiling(&self) -> Option<Mib> {
        self.limits?.hard
    }

    /// Whether it may still hold memory from under an earlier, higher ceiling.
    pub fn has_been_lowered(&self) -> bool {
        self.ceiling().is_some_and(|ceiling| ceiling < self.grandfathered)
    }

    /// Its use, as far as that came within its ceilings. Use that is unknown counts as all that it may be.
    pub fn legitimate_use(&self, used: Option<Mib>) -> Mib {
        used.map_or(self.grandfathered, |used| used.min(self.grandfathered))
    }

    /// Whether it holds memory that it took rightly and must now give back.
    pub fn is_being_recalled(&self, used: Option<Mib>) -> bool {
        self.ceiling().is_some_and(|ceiling| ceiling < self.legitimate_use(used))
    }

    /// Memory is taken back from the highest rank first.
    ///
    /// The largest borrower ranks highest, so that as few as possible are affected. But a recall stays with a borrower
    /// that is answering it: otherwise it would pass to the next largest, and back, and never fall due.
    pub fn victim_rank(&self, used: Option<Mib>) -> impl Ord + Copy + use<> {
        (self.is_being_recalled(used), used.unwrap_or(self.grandfathered) - self.bounds.request)
    }
}

/// All that a rebalance remembers of one GPU.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Allotments {
    pub by_container: BTreeMap<ContainerId, Allotment>,
    /// The capacity that was last divided.
    pub capacity: Mib,
    /// What processes outside all claims held at the last reading.
    pub foreign: Mib,
}

/// The use of one GPU at one moment.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reading {
    /// By all processes and containers. Managed memory is not in it.
    pub total: Mib,
    /// By processes outside all claims. It cannot be evicted, so it is not lent.
    pub foreign: Mib,
    pub by_container: BTreeMap<ContainerId, Mib>,
}

impl Reading {
    /// Stands in for a reading that could not be taken: no container's use is known.
    pub fn unknown(allotments: &Allotments) -> Self {
        Self { foreign: allotments.foreign, ..Self::default() }
    }

    pub fn used_by(&self, container: ContainerId) -> Option<Mib> {
        self.by_container.get(&container).copied()
    }
}
