//! The prepared claims, in memory and as one record each on disk.
//!
//! Two daemons share the directory during an upgrade. Each counts its changes in the lock file before making them, so
//! the other knows when to read the directory again, and otherwise never has to.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::sync::watch;
use vramshare_api::report::Reason;
use vramshare_core::claims::Claims;
use vramshare_core::prepared::{PreparedClaim, Unreadable, VERSION};
use vramshare_enforce::files::{self, Durability, STAGED_SUFFIX, Stamp};

use crate::config::{LOCK_TIMEOUT, Paths};
use crate::events::{Events, Notice};

pub struct ClaimStore {
    paths: Arc<Paths>,
    events: Events,
    /// Other tasks read the claims from this channel, without the lock.
    claims: watch::Sender<Claims>,
    /// One for each of those claims, by UID.
    records: HashMap<String, RecordFile>,
    /// Claims whose reservations are unknown until the API server has told them again.
    unreadable: BTreeMap<String, Unreadable>,
    lock: Option<File>,
    changes_seen: Option<u64>,
}

struct RecordFile {
    /// As we last read or wrote it.
    stamp: Option<Stamp>,
    /// A newer release's file is never written.
    is_newer: bool,
}

impl ClaimStore {
    pub fn new(paths: Arc<Paths>, events: Events) -> (Self, watch::Receiver<Claims>) {
        let (claims, receiver) = watch::channel(Claims::default());
        let store = Self {
            paths,
            events,
            claims,
            records: HashMap::new(),
            unreadable: BTreeMap::new(),
            lock: None,
            changes_seen: None,
        };
        (store, receiver)
    }

    /// Keeps other daemons out, and reads what they have changed. Every change is made between this and `unlock`.
    pub fn lock(&mut self) -> Result<()> {
        let lock = files::lock(&self.paths.run_dir.join("claims.lock"), Some(LOCK_TIMEOUT))?;
        let mut count = [0; 8];
        lock.read_at(&mut count, 0)?;
        let changes = Some(u64::from_le_bytes(count));
        if self.changes_seen != changes {
            self.load()?;
            self.changes_seen = changes;
        }
        self.lock = Some(lock);
        Ok(())
    }

    pub fn unlock(&mut self) {
        self.lock = None;
    }

    pub fn claims(&self) -> watch::Ref<'_, Claims> {
        self.claims.borrow()
    }

    pub fn get(&self, uid: &str) -> Option<Arc<PreparedClaim>> {
        self.claims().get(uid).cloned()
    }

    pub fn unreadable(&self) -> &BTreeMap<String, Unreadable> {
        &self.unreadable
    }

    /// Whether or not its record can be read.
    pub fn knows(&self, uid: &str) -> bool {
        self.records.contains_key(uid) || self.unreadable.contains_key(uid)
    }

    pub fn is_empty(&self) -> bool {
        self.records.is_empty() && self.unreadable.is_empty()
    }

    pub fn insert(&mut self, claim: Arc<PreparedClaim>) -> Result<()> {
        let path = self.paths.record_file(&claim.uid);
        let is_newer = matches!(self.unreadable.get(&claim.uid), Some(Unreadable::Newer(_)))
            || self.records.get(&claim.uid).is_some_and(|record| record.is_newer);
        let stamp = if is_newer {
            Stamp::of(&path)
        } else {
            self.count_change()?;
            Some(files::replace(&path, &serde_json::to_vec_pretty(&*claim)?, 0o600, Durability::OnDisk)?)
        };
        self.remember(claim, RecordFile { stamp, is_newer });
        Ok(())
    }

    /// The record goes last, so that a crash leaves nothing unaccounted for.
    pub fn remove(&mut self, uid: &str) -> Result<Option<Arc<PreparedClaim>>> {
        if !self.knows(uid) {
            return Ok(None);
        }
        self.count_change()?;
        files::remove(&self.paths.claim_cdi_file(uid))?;
        // A copy that stays behind is no reason to keep a reservation.
        let _ = files::remove(&self.paths.set_aside_file(uid));
        files::remove(&self.paths.record_file(uid))?;
        let claim = self.get(uid);
        self.forget(uid);
        Ok(claim)
    }

    /// Puts back the records that something else has changed.
    pub fn repair(&mut self) -> Result<()> {
        let claims = self.claims().to_vec();
        for claim in claims {
            let stamp = Stamp::of(&self.paths.record_file(&claim.uid));
            let Some(record) = self.records.get_mut(&claim.uid).filter(|record| record.stamp != stamp) else {
                continue;
            };
            let damage = match read_record(&self.paths, &claim.uid) {
                Ok(found) if found == *claim => {
                    record.stamp = stamp;
                    continue;
                }
                Ok(_) => Unreadable::Damaged("it was edited".into()),
                Err(unreadable) => unreadable,
            };
            record.is_newer |= matches!(damage, Unreadable::Newer(_));
            self.report(&claim.uid, &damage);
            self.insert(claim)?;
        }
        Ok(())
    }

    fn remember(&mut self, claim: Arc<PreparedClaim>, record: RecordFile) {
        self.unreadable.remove(&claim.uid);
        self.records.insert(claim.uid.clone(), record);
        self.claims.send_modify(|claims| claims.insert(claim));
    }

    fn forget(&mut self, uid: &str) {
        self.unreadable.remove(uid);
        self.records.remove(uid);
        self.claims.send_modify(|claims| drop(claims.remove(uid)));
    }

    fn count_change(&mut self) -> Result<()> {
        let count = self.changes_seen.unwrap_or_default() + 1;
        let lock = self.lock.as_ref().context("the claim store is not locked")?;
        lock.write_all_at(&count.to_le_bytes(), 0)
            .with_context(|| format!("cannot write in {}", self.paths.run_dir.display()))?;
        self.changes_seen = Some(count);
        Ok(())
    }

    fn load(&mut self) -> Result<()> {
        remove_staged_files(&self.paths)?;
        let on_disk = claims_on_disk(&self.paths)?;
        let in_memory: Vec<String> = self.records.keys().chain(self.unreadable.keys()).cloned().collect();
        for uid in in_memory.iter().filter(|uid| !on_disk.contains(*uid)) {
            self.forget(uid);
        }
        for uid in on_disk {
            self.load_record(uid);
        }
        Ok(())
    }

    fn load_record(&mut self, uid: String) {
        let stamp = Stamp::of(&self.paths.record_file(&uid));
        if self.records.get(&uid).is_some_and(|record| record.stamp == stamp) {
            return;
        }
        match read_record(&self.paths, &uid) {
            Ok(claim) => {
                let is_newer = claim.version > VERSION;
                if is_newer {
                    self.report(&uid, &Unreadable::Newer(claim.version));
                }
                self.remember(Arc::new(claim), RecordFile { stamp, is_newer });
            }
            // The copy in memory still counts, and `repair` deals with the file.
            Err(_) if self.knows(&uid) => {}
            Err(unreadable) => {
                self.report(&uid, &unreadable);
                self.unreadable.insert(uid, unreadable);
            }
        }
    }

    /// Raises an Event, and sets a copy of a damaged file aside.
    fn report(&self, uid: &str, unreadable: &Unreadable) {
        let consequence = match unreadable {
            Unreadable::Newer(_) => "it is left untouched, and its memory stays reserved",
            Unreadable::Damaged(_) => {
                // The file itself stays until a good record replaces it, so that a crash cannot lose the claim.
                if let Ok(content) = fs::read(self.paths.record_file(uid)) {
                    let _ = files::replace(&self.paths.set_aside_file(uid), &content, 0o600, Durability::UntilReboot);
                }
                "it is set aside and rebuilt"
            }
        };
        let message = format!("the record of claim {uid} {unreadable}; {consequence}");
        self.events.on_node(Notice::new(Reason::UnreadableRecord, message));
    }
}

pub fn read_record(paths: &Paths, uid: &str) -> Result<PreparedClaim, Unreadable> {
    let json = fs::read(paths.record_file(uid)).map_err(|error| Unreadable::Damaged(error.to_string()))?;
    PreparedClaim::from_record(&json, uid)
}

/// The UIDs of all claims that have a record or a CDI file, since a CDI file without a record is still in use.
pub fn claims_on_disk(paths: &Paths) -> Result<BTreeSet<String>> {
    let mut uids = BTreeSet::new();
    for name in files::names_in(&paths.records_dir())? {
        uids.extend(name.strip_suffix(".json").map(String::from));
    }
    for name in files::names_in(&paths.cdi_dir)? {
        uids.extend(Paths::claim_of_cdi_file(&name).map(String::from));
    }
    Ok(uids)
}

/// A killed daemon may have left some half written.
fn remove_staged_files(paths: &Paths) -> Result<()> {
    for directory in [paths.records_dir(), paths.cdi_dir.clone(), paths.lib_dir()].into_iter().chain(paths.bin_dirs()) {
        for name in files::names_in(&directory)?.iter().filter(|name| name.ends_with(STAGED_SUFFIX)) {
            let _ = files::remove(&directory.join(name));
        }
    }
    Ok(())
}
