//! Once a second, for each GPU in use: moves ceilings, sets drifted limits again, and stops containers that stay over.

mod adopt;
mod dmem;
mod inherited;
pub mod marked;
mod verdict;

use std::collections::HashMap;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::Result;
use vramshare_api::report::Reason;
use vramshare_enforce::account::{Account, Holders};
use vramshare_enforce::ceilings::Terms;
use vramshare_enforce::files::Stamp;
use vramshare_enforce::holder::Holder;
use vramshare_enforce::nvml::Nvml;
use vramshare_enforce::usage::{Meter, Usage};

use crate::daemon::{LOCK_PATIENCE, Node};
use verdict::{Cause, Judge};

const TICK: Duration = Duration::from_secs(1);
/// Each holder's limits are read back this often, and at once when it is over its ceiling.
const READ_BACK_EVERY: usize = 5;
/// After enforcement returns, containers may still start from the CDI files of before.
const SCANS_AFTER_SWITCHING_ON: u32 = 3;

/// What the watchdog counts.
pub const ACTIONS: [&str; 4] = [LIMIT_RESET, Cause::Bypass.label(), Cause::Recall.label(), Cause::Pressure.label()];
const LIMIT_RESET: &str = "limit_reset";

pub struct Reading {
    pub holders: Arc<Holders>,
    /// `None` if it was doubtful.
    pub usage: Option<Usage>,
}

/// Gives each GPU a thread, so that a call that hangs on one holds up no other.
pub async fn supervise(node: Arc<Node>) {
    tokio::spawn(inherited::clear_while_switched_off(node.clone()));
    let (mut holds, mut threads) = (node.holds.clone(), HashMap::<String, JoinHandle<()>>::new());
    let mut wanted: Vec<String> = Account::all(&node.config.run_dir).into_iter().map(|account| account.gpu).collect();
    loop {
        threads.retain(|_, thread| !thread.is_finished());
        wanted.extend(holds.borrow_and_update().keys().cloned());
        for gpu in wanted.drain(..) {
            threads.entry(gpu).or_insert_with_key(|gpu| {
                let watchdog = Watchdog::new(node.clone(), gpu);
                std::thread::spawn(|| watchdog.run())
            });
        }
        // A thread may be just ending when a claim arrives, so this looks again while there are any.
        tokio::time::sleep(TICK).await;
        if threads.is_empty() && holds.changed().await.is_err() {
            return;
        }
    }
}

struct Watchdog {
    node: Arc<Node>,
    account: Account,
    nvml: Arc<Nvml>,
    meter: Meter,
    judge: Judge,
    holders: Arc<Holders>,
    holders_stamp: Option<Stamp>,
    terms: Option<Terms>,
    scans_due: u32,
    /// Processes on the GPU that belong to no holder and have not been looked at yet.
    strangers: Vec<u32>,
}

impl Watchdog {
    fn new(node: Arc<Node>, gpu: &str) -> Self {
        let (account, nvml) = (Account::new(&node.config.run_dir, gpu), node.nvml(gpu));
        let (meter, judge, holders) = Default::default();
        Self {
            node,
            account,
            nvml,
            meter,
            judge,
            holders,
            holders_stamp: None,
            terms: None,
            scans_due: 1,
            strangers: Vec::new(),
        }
    }

    fn run(mut self) {
        let mut last_error = None;
        for tick in 0.. {
            // At first the terms may not have been written yet.
            let error = self.tick(tick).err().filter(|_| tick > 0).map(|error| format!("{error:#}"));
            if let Some(error) = error.as_ref().filter(|_| error != last_error) {
                tracing::warn!(gpu = self.account.gpu, "watchdog: {error}");
            }
            last_error = error;
            if !self.is_held() && self.holders.running.is_empty() && self.holders.ended.is_empty() {
                break;
            }
            std::thread::sleep(TICK);
        }
        self.node.readings.lock().unwrap().remove(&self.account.gpu);
    }

    fn is_held(&self) -> bool {
        self.node.holds.borrow().contains_key(&self.account.gpu)
    }

    fn tick(&mut self, tick: usize) -> Result<()> {
        self.reload()?;
        let terms = self.account.terms()?;
        let was_enforced = self.terms.replace(terms.clone()).map(|previous| previous.enforced);
        if was_enforced == Some(false) && terms.enforced {
            self.scans_due = SCANS_AFTER_SWITCHING_ON;
        }
        // Neither the kill switch nor clean-up waits for a reading.
        if was_enforced != Some(terms.enforced) || self.holders.ended.iter().any(is_gone) {
            self.tidy_and_settle()?;
        }
        if !self.is_held() && self.holders.running.is_empty() {
            return Ok(());
        }
        if self.scans_due > 0 && terms.enforced {
            adopt::adopt(&self.node, &self.account, &self.nvml, marked::all(&self.node.config)?)?;
            self.scans_due -= 1;
            self.reload()?;
        }

        let mut usage = self.read(&terms);
        let outcome = self.follow(&terms, &mut usage).and(self.mend_drift(tick, usage.as_ref().ok()));
        let verdicts = self.judge.review(&terms, &self.holders.running, usage.as_ref().ok(), Instant::now());
        let stopped =
            verdicts.into_iter().try_for_each(|(position, cause)| self.stop(&self.holders.running[position], cause));
        let (usage, read) = usage.map_or_else(|error| (None, Err(error)), |usage| (Some(usage), Ok(())));
        self.node
            .readings
            .lock()
            .unwrap()
            .insert(self.account.gpu.clone(), Reading { holders: self.holders.clone(), usage });
        read.and(outcome).and(stopped)
    }

    fn reload(&mut self) -> Result<()> {
        let stamp = self.account.holders_stamp();
        if stamp == self.holders_stamp {
            return Ok(());
        }
        let holders = self.account.holders();
        if holders.is_err() || stamp.is_none() {
            self.account.discard_unreadable_holders(LOCK_PATIENCE)?;
            self.scans_due = self.scans_due.max(1);
        }
        (self.holders, self.holders_stamp) = (Arc::new(holders.unwrap_or_default()), stamp);
        Ok(())
    }

    fn read(&mut self, terms: &Terms) -> Result<Usage> {
        let mut usage = self.meter.read(&self.nvml, &self.account.gpu, terms.size, &self.holders.running)?;
        self.strangers.append(&mut usage.new_strangers);
        Ok(usage)
    }

    /// Takes the GPU's lock only if the reading calls for a change, and then reads again.
    fn follow(&mut self, terms: &Terms, usage: &mut Result<Usage>) -> Result<()> {
        let strangers = self.strangers.drain(..).filter(|_| terms.enforced);
        let strangers: Vec<_> = strangers.filter_map(|pid| marked::of_process(&self.node.config, pid)).collect();
        adopt::adopt(&self.node, &self.account, &self.nvml, strangers).inspect_err(|_| self.scans_due = 1)?;

        let is_idle = |position| usage.as_ref().map_or(true, |usage| usage.by_holder[position] == Default::default());
        let has_ended =
            self.holders.running.iter().enumerate().any(|(position, holder)| is_idle(position) && is_gone(holder));
        let is_settled = usage.as_ref().is_ok_and(|usage| self.holders.are_settled(terms, usage));
        if has_ended || !is_settled {
            let stamp = self.holders_stamp;
            let outcome = self.tidy_and_settle();
            if self.holders_stamp != stamp {
                *usage = self.read(terms);
            }
            outcome?;
        }
        Ok(())
    }

    fn tidy_and_settle(&mut self) -> Result<()> {
        let mut locked = self.account.lock(&self.nvml, LOCK_PATIENCE)?;
        locked.holders.retire(is_gone);
        let inventory = self.node.inventory.borrow().clone();
        let pci_address = inventory.gpu(&self.account.gpu).and_then(|gpu| gpu.pci_address.as_deref());
        let Holders { running, ended, .. } = &mut locked.holders;
        for holder in ended.extract_if(.., |holder| inventory.is_known && is_gone(holder)) {
            // A successor can have the same file names.
            let mut own = holder
                .interposer_files()
                .filter(|files| !running.iter().flat_map(Holder::interposer_files).any(|it| it == *files));
            let outcome = own.try_for_each(|files| files.remove());
            if let Err(error) = outcome.and(dmem::settle(&holder.cgroup.path, pci_address)) {
                tracing::warn!("cannot clean up after {}: {error:#}", holder.container);
            }
        }
        let outcome = if locked.terms.enforced && !locked.holders.running.is_empty() {
            locked.follow_use()
        } else {
            locked.settle()
        };
        drop(locked);
        self.reload().and(outcome)
    }

    fn mend_drift(&self, tick: usize, usage: Option<&Usage>) -> Result<()> {
        let gpu = &self.account.gpu;
        for (position, holder) in self.holders.running.iter().enumerate() {
            let is_over =
                usage.zip(holder.ceiling()).is_some_and(|(usage, ceiling)| usage.by_holder[position] > ceiling);
            if !is_over && !(tick + position).is_multiple_of(READ_BACK_EVERY) {
                continue;
            }
            let has_drifted = |holder: &Holder| {
                holder.read_back(&self.nvml, gpu).map_or(true, |found| found.is_some() && found != holder.limits)
            };
            if !has_drifted(holder) {
                continue;
            }
            // A hook may have moved the ceiling since the holders were read.
            let locked = self.account.lock(&self.nvml, LOCK_PATIENCE)?;
            let current = locked
                .holders
                .running
                .iter()
                .find(|it| it.cgroup == holder.cgroup && it.cgroup.is_alive() && has_drifted(it));
            if let Some((holder, limits)) = current.and_then(|holder| Some((holder, holder.limits?))) {
                holder.enforce(&self.nvml, gpu, limits)?;
                if !has_drifted(holder) {
                    self.node.metrics.count_action(LIMIT_RESET);
                    tracing::warn!(gpu, "the limits of {} had drifted and were set again", holder.container);
                }
            }
        }
        Ok(())
    }

    /// Looks once more, under the lock and with nothing remembered, since a stop cannot be undone.
    fn stop(&self, holder: &Holder, cause: Cause) -> Result<()> {
        let mut locked = self.account.lock(&self.nvml, LOCK_PATIENCE)?;
        locked.follow_use()?;
        let (terms, holders) = (&locked.terms, &locked.holders.running);
        let usage = Meter::default().read(&self.nvml, &self.account.gpu, terms.size, holders)?;
        let position = holders.iter().position(|it| it.cgroup == holder.cgroup);
        let Some(position) = position.filter(|position| cause.applies(terms, holders, &usage, *position)) else {
            return Ok(());
        };
        let (holder, used) = (&holders[position], usage.by_holder[position]);
        if cause == Cause::Bypass && holder.has_obeyed_the_interposer(used, usage.processes[position]) {
            return Ok(());
        }
        holder.cgroup.kill()?;
        self.node.metrics.count_action(cause.label());
        let (container, message) = (&holder.container, cause.explain(holder, used, &self.account.gpu));
        self.node.events.on_pod(
            &container.namespace,
            &container.pod,
            &container.pod_uid,
            Reason::GpuMemoryExceeded,
            message,
        );
        Ok(())
    }
}

fn is_gone(holder: &Holder) -> bool {
    !holder.cgroup.exists()
}
