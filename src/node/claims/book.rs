//! The records of all prepared claims, in memory and on disk.
//!
//! Two daemons share the directory during an upgrade. Each counts its changes in the lock file before making them, so
//! the other knows when to read the directory again, and otherwise never has to.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::sync::watch;
use vramshare_api::Mib;
use vramshare_api::report::Reason;
use vramshare_enforce::files::{self, STAGED_SUFFIX, Stamp, Sync};
use vramshare_enforce::share::claim_directory;

use super::outputs::Written;
use super::record::{Record, Unreadable};
use super::{Hold, Holds};
use crate::config::Config;
use crate::daemon::LOCK_PATIENCE;
use crate::events::Events;

pub struct Book {
    config: Config,
    events: Events,
    entries: HashMap<String, Entry>,
    /// Claims whose reservations are unknown until the API server has told them again.
    pub unreadable: BTreeMap<String, Unreadable>,
    /// Claims whose prepare still waits for borrowers to give memory back.
    pub waiting: BTreeSet<String>,
    pub written: Written,
    holds: watch::Sender<Holds>,
    lock: Option<File>,
    changes_seen: Option<u64>,
}

struct Entry {
    record: Arc<Record>,
    /// Of the file as we last read or wrote it.
    stamp: Option<Stamp>,
    /// The file is a newer release's, and is never written.
    is_newer: bool,
}

impl Book {
    pub fn new(config: Config, events: Events) -> (Self, watch::Receiver<Holds>) {
        let (holds, receiver) = watch::channel(Holds::new());
        let (entries, unreadable, waiting, written) = Default::default();
        (
            Self { config, events, entries, unreadable, waiting, written, holds, lock: None, changes_seen: None },
            receiver,
        )
    }

    /// Everything that changes the book or its files runs inside this.
    pub fn locked<T>(&mut self, action: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let lock = files::lock(&self.config.run_dir.join("claims.lock"), LOCK_PATIENCE)?;
        let mut count = [0; 8];
        lock.read_at(&mut count, 0)?;
        if self.changes_seen != Some(u64::from_le_bytes(count)) {
            self.load()?;
            self.changes_seen = Some(u64::from_le_bytes(count));
        }
        self.lock = Some(lock);
        let outcome = action(self);
        self.lock = None;
        outcome
    }

    pub fn record(&self, uid: &str) -> Option<&Arc<Record>> {
        self.entries.get(uid).map(|entry| &entry.record)
    }

    pub fn records(&self) -> impl Iterator<Item = &Arc<Record>> {
        self.entries.values().map(|entry| &entry.record)
    }

    pub fn holds(&self) -> watch::Ref<'_, Holds> {
        self.holds.borrow()
    }

    /// What is reserved on a GPU by claims whose containers may start, and by this one.
    pub fn promised(&self, gpu: &str, uid: &str) -> Mib {
        let others = self.waiting.iter().filter(|other| *other != uid).filter_map(|other| self.record(other));
        let grants = others.flat_map(|record| &record.grants).filter(|grant| grant.gpu == gpu);
        self.holds().get(gpu).map_or(Mib(0), |hold| hold.reserved) - grants.map(|grant| Hold::of(grant).reserved).sum()
    }

    pub fn insert(&mut self, record: Arc<Record>) -> Result<()> {
        let (uid, path) = (record.uid.clone(), self.config.record_file(&record.uid));
        let is_newer = matches!(self.unreadable.get(&uid), Some(Unreadable::Newer(_)))
            || self.entries.get(&uid).is_some_and(|entry| entry.is_newer);
        let stamp = if is_newer {
            Stamp::of(&path)
        } else {
            self.count_change()?;
            Some(files::replace(&path, &serde_json::to_vec_pretty(&*record)?, 0o600, Sync::ToDisk)?)
        };
        self.set(&uid, Some(Entry { record, stamp, is_newer }));
        Ok(())
    }

    /// Removes all that belongs to a claim. The record goes last, so that a crash leaves nothing unaccounted for.
    pub fn remove(&mut self, uid: &str) -> Result<Option<Arc<Record>>> {
        if !self.entries.contains_key(uid) && !self.unreadable.contains_key(uid) {
            return Ok(None);
        }
        self.count_change()?;
        let shares = claim_directory(&self.config.plugin_dir(), uid);
        files::optional(fs::remove_dir_all(&shares)).with_context(|| format!("cannot remove {}", shares.display()))?;
        for file in [self.config.claim_cdi_file(uid), self.config.set_aside_file(uid), self.config.record_file(uid)] {
            files::remove(&file)?;
        }
        self.waiting.remove(uid);
        self.written.forget(uid);
        Ok(self.set(uid, None))
    }

    /// Puts back records that something else has changed.
    pub fn repair(&mut self) -> Result<()> {
        let is_changed = |entry: &&Entry| Stamp::of(&self.config.record_file(&entry.record.uid)) != entry.stamp;
        let changed: Vec<_> = self.entries.values().filter(is_changed).map(|entry| entry.record.clone()).collect();
        for record in changed {
            let found = Record::read(&self.config.record_file(&record.uid), &record.uid);
            if found.as_ref() != Ok(&*record) {
                self.note_unreadable(&record.uid, found.err().unwrap_or(Unreadable::Damaged("it was edited".into())));
            }
            self.insert(record).inspect_err(|_| self.unreadable.retain(|uid, _| !self.entries.contains_key(uid)))?;
        }
        Ok(())
    }

    fn set(&mut self, uid: &str, entry: Option<Entry>) -> Option<Arc<Record>> {
        self.unreadable.remove(uid);
        let old = self.entries.remove(uid).map(|entry| entry.record);
        self.holds.send_modify(|holds| {
            for grant in old.iter().flat_map(|record| &record.grants) {
                holds.entry(grant.gpu.clone()).or_default().remove(grant);
            }
            for grant in entry.iter().flat_map(|entry| &entry.record.grants) {
                holds.entry(grant.gpu.clone()).or_default().add(grant);
            }
            holds.retain(|_, hold| *hold != Hold::default());
        });
        self.entries.extend(entry.map(|entry| (uid.to_owned(), entry)));
        old
    }

    fn count_change(&mut self) -> Result<()> {
        let count = self.changes_seen.unwrap_or_default() + 1;
        let lock = self.lock.as_ref().context("the book is not locked")?;
        lock.write_all_at(&count.to_le_bytes(), 0)
            .with_context(|| format!("cannot write in {}", self.config.run_dir.display()))?;
        self.changes_seen = Some(count);
        Ok(())
    }

    fn load(&mut self) -> Result<()> {
        let plugin_dir = self.config.plugin_dir();
        for directory in
            [self.config.records_dir(), self.config.cdi_dir.clone(), plugin_dir.join("bin"), plugin_dir.join("lib")]
        {
            let staged = files::names_in(&directory)?.into_iter().filter(|name| name.ends_with(STAGED_SUFFIX));
            staged.for_each(|name| drop(files::remove(&directory.join(name))));
        }
        let uids = claims_on_disk(&self.config)?;
        let gone: Vec<_> =
            self.entries.keys().chain(self.unreadable.keys()).filter(|uid| !uids.contains(*uid)).cloned().collect();
        for uid in gone {
            self.set(&uid, None);
        }
        for uid in uids {
            let path = self.config.record_file(&uid);
            let stamp = Stamp::of(&path);
            if self.entries.get(&uid).is_some_and(|entry| entry.stamp == stamp) {
                continue;
            }
            match Record::read(&path, &uid) {
                Ok(record) => drop(self.set(&uid, Some(Entry { record: record.into(), stamp, is_newer: false }))),
                // The copy in memory still counts, and `repair` deals with the file.
                Err(_) if self.entries.contains_key(&uid) || self.unreadable.contains_key(&uid) => {}
                Err(unreadable) => self.note_unreadable(&uid, unreadable),
            }
        }
        Ok(())
    }

    fn note_unreadable(&mut self, uid: &str, unreadable: Unreadable) {
        let consequence = if let Unreadable::Damaged(_) = unreadable {
            // The file itself stays until a good record replaces it, so that a crash cannot lose the claim.
            if let Ok(content) = fs::read(self.config.record_file(uid)) {
                let _ = files::replace(&self.config.set_aside_file(uid), &content, 0o600, Sync::No);
            }
            "it is set aside and rebuilt"
        } else {
            "it is left untouched, and its memory stays reserved"
        };
        self.events.on_node(Reason::UnreadableRecord, format!("the record of claim {uid} {unreadable}; {consequence}"));
        self.unreadable.insert(uid.into(), unreadable);
    }
}

/// The UIDs of all claims that have left any trace: a CDI file without a record is still in use.
pub fn claims_on_disk(config: &Config) -> Result<BTreeSet<String>> {
    let (records, specs) = (files::names_in(&config.records_dir())?, files::names_in(&config.cdi_dir)?);
    let records = records.iter().filter_map(|name| name.strip_suffix(".json"));
    let specs = specs.iter().filter_map(|name| Config::claim_of_cdi_file(name));
    let shares = files::names_in(&claim_directory(&config.plugin_dir(), ""))?;
    Ok(records.chain(specs).map(String::from).chain(shares).collect())
}
