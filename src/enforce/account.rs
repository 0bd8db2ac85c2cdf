//! A GPU's account: the daemon's terms and the containers that hold it, in files that last until a reboot.
//!
//! The daemon replaces the terms without the GPU's lock, so that unprepare never waits for a stuck NVML call. Holders
//! change only under that lock, and whoever takes it reads the terms afterwards.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use vramshare_api::{Borrowing, Mib};

use crate::ceilings::{Demand, Division, Terms, capped, divide};
use crate::cgroup::Cgroup;
use crate::files::{self, Stamp, Sync};
use crate::holder::{Container, Holder, Part};
use crate::nvml::{Limits, Nvml};
use crate::usage::{Meter, Usage};

#[derive(Clone)]
pub struct Account {
    pub gpu: String,
    directory: PathBuf,
}

const TERMS: &str = "terms.v1.json";
const HOLDERS: &str = "holders.v1.json";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Holders {
    pub running: Vec<Holder>,
    /// Holders that have ended, until the daemon has cleaned up after them.
    pub ended: Vec<Holder>,
    /// The capacity of the last division.
    capacity: Mib,
    /// What processes outside all claims held at the last reading.
    #[serde(default)]
    foreign: Mib,
}

impl Account {
    pub fn new(run_directory: &Path, gpu: &str) -> Self {
        Self { gpu: gpu.into(), directory: run_directory.join("gpus").join(gpu) }
    }

    pub fn all(run_directory: &Path) -> Vec<Self> {
        files::names_in(&run_directory.join("gpus"))
            .unwrap_or_default()
            .iter()
            .map(|gpu| Self::new(run_directory, gpu))
            .collect()
    }

    pub fn terms(&self) -> Result<Terms> {
        self.read(TERMS)?.with_context(|| format!("{} has no account; is the vramshare daemon running?", self.gpu))
    }

    pub fn write_terms(&self, terms: &Terms) -> Result<()> {
        self.write(TERMS, terms)
    }

    pub fn holders(&self) -> Result<Holders> {
        Ok(self.read(HOLDERS)?.unwrap_or_default())
    }

    pub fn holders_stamp(&self) -> Option<Stamp> {
        Stamp::of(&self.directory.join(HOLDERS))
    }

    /// Whether a new reservation could concern anyone. It never waits, and in doubt says yes.
    pub fn may_have_borrowers(&self) -> bool {
        let holders = self.take_lock(Duration::ZERO).and_then(|_lock| self.holders());
        holders.map_or(true, |holders| {
            holders.running.iter().any(|holder| holder.may_borrow() || holder.allowed > holder.request())
        })
    }

    /// Forgets holders that cannot be read, so that they can be found again.
    pub fn discard_unreadable_holders(&self, patience: Duration) -> Result<()> {
        let _lock = self.take_lock(patience)?;
        self.holders().map(drop).or_else(|_| files::remove(&self.directory.join(HOLDERS)))
    }

    pub fn lock<'a>(&'a self, nvml: &'a Nvml, patience: Duration) -> Result<Locked<'a>> {
        let lock = self.take_lock(patience)?;
        let holders = self.holders()?;
        Ok(Locked { account: self, nvml, terms: self.terms()?, saved: holders.clone(), holders, _lock: lock })
    }

    fn take_lock(&self, patience: Duration) -> Result<File> {
        files::lock(&self.directory.join("lock"), patience)
    }

    fn read<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let path = self.directory.join(name);
        let read =
            || anyhow::Ok(files::optional(fs::read(&path))?.map(|json| serde_json::from_slice(&json)).transpose()?);
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    fn write(&self, name: &str, value: &impl Serialize) -> Result<()> {
        files::replace(&self.directory.join(name), &serde_json::to_vec(value)?, 0o600, Sync::No).map(drop)
    }
}

impl Holders {
    /// `used` gives a holder's use by its position.
    fn divide(&self, terms: &Terms, foreign: Mib, used: impl Fn(usize) -> Mib) -> Division {
        let demand = |(position, holder): (usize, &Holder)| Demand {
            request: holder.request(),
            limit: holder.limit(),
            kept: used(position).min(holder.allowed),
            ceiling: holder.ceiling(),
        };
        divide(terms, self.capacity, foreign, &self.running.iter().enumerate().map(demand).collect::<Vec<_>>())
    }

    /// Whether this reading calls for no change, so that the lock need not be taken.
    pub fn are_settled(&self, terms: &Terms, usage: &Usage) -> bool {
        let division = self.divide(terms, usage.foreign, |position| usage.by_holder[position]);
        self.running.iter().enumerate().all(|(position, holder)| {
            holder.limits == Some(limits_of(holder, terms, division.ceilings[position]))
                && holder.allowed == allowed_after(holder, usage.by_holder[position])
                && holder.uncharged <= usage.uncharged[position]
        })
    }

    /// Moves the holders for which `has_ended` is true to `ended`.
    pub fn retire(&mut self, has_ended: impl Fn(&Holder) -> bool) {
        self.ended.extend(self.running.extract_if(.., |holder| has_ended(holder)));
    }
}

fn limits_of(holder: &Holder, terms: &Terms, ceiling: Option<Mib>) -> Limits {
    Limits { soft: if terms.enforced { holder.request().min(terms.size) } else { Mib(0) }, hard: ceiling }
}

fn allowed_after(holder: &Holder, used: Mib) -> Mib {
    holder.ceiling().unwrap_or(Mib::MAX).max(used.min(holder.allowed))
}

pub struct Locked<'a> {
    account: &'a Account,
    nvml: &'a Nvml,
    pub terms: Terms,
    pub holders: Holders,
    saved: Holders,
    _lock: File,
}

impl Locked<'_> {
    /// The other running containers that hold the same share.
    pub fn fellow_consumers(&mut self, cgroup: &Cgroup, part: &Part) -> Vec<Container> {
        let is_fellow =
            |holder: &Holder| holder.cgroup != *cgroup && holder.parts.iter().any(|it| it.is_of_same_share(part));
        self.holders.retire(|holder| is_fellow(holder) && !holder.cgroup.is_alive());
        self.holders.running.iter().filter(|holder| is_fellow(holder)).map(|holder| holder.container.clone()).collect()
    }

    /// Gives a container a part, beside any that it has. [`Self::settle`] then sets its limits.
    pub fn admit(&mut self, container: &Container, cgroup: &Cgroup, part: Part) -> &mut Holder {
        let running = &mut self.holders.running;
        let position = running.iter().position(|holder| holder.cgroup == *cgroup).unwrap_or_else(|| {
            let (container, cgroup) = (container.clone(), cgroup.clone());
            running.push(Holder {
                container,
                cgroup,
                parts: Vec::new(),
                limits: None,
                allowed: Mib(0),
                uncharged: Mib(0),
            });
            running.len() - 1
        });
        let holder = &mut running[position];
        holder.parts.retain(|held| !held.is_of_same_share(&part));
        holder.parts.push(part);
        holder.limits = None;
        holder
    }

    /// For a container that ran before it was admitted. What it took then is recalled with the usual grace.
    pub fn admit_running(&mut self, container: &Container, cgroup: &Cgroup, part: Part) {
        let (nvml, account, size) = (self.nvml, self.account, self.terms.size);
        let holder = self.admit(container, cgroup, part);
        holder.allowed = Mib::MAX;
        // Without a reading the watchdog still holds it to its ceiling.
        if let Ok(usage) = Meter::default().read(nvml, &account.gpu, size, std::slice::from_ref(holder)) {
            holder.uncharged = usage.uncharged[0];
        }
    }

    /// Brings every ceiling in line with the terms. Use is read only where it can change a ceiling.
    pub fn settle(&mut self) -> Result<()> {
        self.holders.retire(|holder| holder.may_borrow() && !holder.cgroup.is_alive());
        let if_full = self.holders.divide(&self.terms, self.terms.size, |_| Mib::MAX);
        if if_full != self.holders.divide(&self.terms, Mib(0), |_| Mib(0)) {
            let used = self.read_use().ok();
            return self.settle_by_use(used);
        }
        self.lower(&if_full)?;
        self.raise(&if_full)
    }

    /// The same with a fresh reading, which also ends the allowance of holders that are back under their ceilings.
    pub fn follow_use(&mut self) -> Result<()> {
        let used = self.read_use().ok();
        for (holder, used) in self.holders.running.iter_mut().zip(used.iter().flatten()) {
            holder.allowed = holder.limits.map_or(holder.allowed, |_| allowed_after(holder, *used));
        }
        self.settle_by_use(used)
    }

    /// How much can be reserved beside what borrowers have in use.
    pub fn room(&mut self) -> Result<Mib> {
        if !self.terms.enforced || self.terms.borrowing == Borrowing::Idle {
            return Ok(Mib::MAX);
        }
        let at_most: Vec<Mib> = self.holders.running.iter().map(|holder| holder.allowed).collect();
        if self.room_beside(&at_most) >= self.terms.reserved {
            return Ok(self.room_beside(&at_most));
        }
        let used = self.read_use()?;
        Ok(self.room_beside(&used))
    }

    fn room_beside(&self, used: &[Mib]) -> Mib {
        let loans =
            self.holders.running.iter().zip(used).map(|(holder, used)| holder.allowed.min(*used) - holder.request());
        let borrowed: Mib = loans.sum();
        let capacity = self.holders.capacity.max(self.terms.capacity);
        // Only borrowers can be waited for. Foreign memory may never come back.
        if borrowed == Mib(0) { capacity } else { capacity.min(self.terms.size - self.holders.foreign) - borrowed }
    }

    fn save(&mut self) -> Result<()> {
        if self.holders != self.saved {
            self.account.write(HOLDERS, &self.holders)?;
            self.saved = self.holders.clone();
        }
        Ok(())
    }

    /// Without a reading, each holder is taken to use all that it may.
    fn settle_by_use(&mut self, mut used: Option<Vec<Mib>>) -> Result<()> {
        // A borrower can grow between a reading and the drop of its ceiling, so each drop is followed by a new reading.
        for _ in 0..8 {
            let division = self.holders.divide(&self.terms, self.holders.foreign, |position| {
                used.as_ref().map_or(Mib::MAX, |it| it[position])
            });
            if !self.lower(&division)? || used.is_none() {
                return self.raise(&division);
            }
            used = self.read_use().ok();
        }
        self.settle_by_use(None)
    }

    /// Reads each holder's use, and sets again the limits that depend on it: a recalled ceiling, and one that leaves room
    /// for uncharged memory. Where the driver still refuses it, the holder counts as using all that it could take back.
    fn read_use(&mut self) -> Result<Vec<Mib>> {
        let gpu = &self.account.gpu;
        let usage = Meter::default().read(self.nvml, gpu, self.terms.size, &self.holders.running)?;
        self.holders.foreign = usage.foreign;
        let mut used = usage.by_holder;
        for ((holder, used), uncharged) in self.holders.running.iter_mut().zip(&mut used).zip(usage.uncharged) {
            // It never grows: a free between the reading's two halves must not cost a container its request.
            let has_freed_uncharged = uncharged < holder.uncharged;
            holder.uncharged = holder.uncharged.min(uncharged);
            let is_recalled = holder.ceiling().is_some_and(|ceiling| ceiling < holder.allowed);
            if let Some(limits) =
                holder.limits.filter(|_| (is_recalled || has_freed_uncharged) && holder.cgroup.is_alive())
            {
                let in_force = holder.enforce(self.nvml, gpu, limits)?;
                *used = in_force.filter(|hard| Some(*hard) > limits.hard).unwrap_or_default().max(*used);
            }
        }
        Ok(used)
    }

    /// Drops come before rises, so that the ceilings in force never add up to more than the GPU.
    fn lower(&mut self, division: &Division) -> Result<bool> {
        let mut any = false;
        for (holder, &ceiling) in self.holders.running.iter_mut().zip(&division.ceilings) {
            let limits = limits_of(holder, &self.terms, ceiling);
            if holder.limits.is_some_and(|old| limits.hard_bytes() < old.hard_bytes()) {
                if let Err(error) = holder.enforce(self.nvml, &self.account.gpu, limits) {
                    ensure!(!holder.cgroup.is_alive(), "cannot lower the ceiling of another container: {error:#}");
                }
                (holder.limits, any) = (Some(limits), true);
            }
        }
        Ok(any)
    }

    fn raise(&mut self, division: &Division) -> Result<()> {
        let mut changed = Vec::new();
        for (position, (holder, &ceiling)) in self.holders.running.iter_mut().zip(&division.ceilings).enumerate() {
            let limits = limits_of(holder, &self.terms, ceiling);
            let old = holder.limits.replace(limits);
            holder.allowed = holder.allowed.max(ceiling.unwrap_or(Mib::MAX));
            changed.extend((old != Some(limits)).then_some((position, limits, old.is_none())));
        }
        self.holders.capacity = division.capacity;
        // Saved first: after a crash a ceiling is too low rather than too high, until the watchdog sets it again.
        self.save()?;
        let mut outcome = Ok(());
        for (position, limits, is_new) in changed {
            let holder = &self.holders.running[position];
            let shown =
                holder.show_bounds(limits.soft, capped(holder.request(), holder.limit(), self.terms.max_limit_ratio));
            let result = holder.enforce(self.nvml, &self.account.gpu, limits).and(shown);
            if is_new {
                outcome = outcome.and(result);
            }
        }
        outcome
    }
}
