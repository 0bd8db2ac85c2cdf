//! The files that follow from the records: CDI specs, and the terms of each GPU's account.

use std::collections::HashMap;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use vramshare_api::policy::{Enforcement, GpuSharingPolicySpec as Policy};
use vramshare_enforce::account::Account;
use vramshare_enforce::ceilings::Terms;
use vramshare_enforce::files::{self, Stamp, Sync};
use vramshare_enforce::share::claim_directory;

use super::book::Book;
use super::record::Record;
use super::spec;
use crate::cdi::Spec;
use crate::daemon::Node;
use crate::gpus::Inventory;
use crate::gpus::toolkit::DriverEdits;
use crate::install::open_to_containers;
use crate::offer::Offer;

const CHECK_EVERY: Duration = Duration::from_secs(2);

/// The node at one moment.
pub struct World {
    pub node: Arc<Node>,
    pub inventory: Inventory,
    pub policy: Policy,
}

impl World {
    pub fn now(node: &Arc<Node>) -> Self {
        Self {
            node: node.clone(),
            inventory: node.inventory.borrow().clone(),
            policy: node.settings.borrow().policy.clone(),
        }
    }
}

/// The CDI files known to be right, so that checking them costs one `stat` each.
#[derive(Default)]
pub struct Written {
    checked_against: Option<(Inventory, Policy)>,
    claims: HashMap<String, Stamp>,
    driver: Option<(Arc<DriverEdits>, Stamp)>,
}

impl Written {
    pub fn forget(&mut self, uid: &str) {
        self.claims.remove(uid);
    }
}

/// Follows the policy and the inventory at once, and undoes other changes to our files within two seconds.
pub async fn keep_current(node: Arc<Node>) -> Result<()> {
    let (mut inventory, mut settings) = (node.inventory.clone(), node.settings.clone());
    loop {
        for directory in [&node.config.cdi_dir, &node.config.run_dir] {
            // A container's mount stays on the removed directory, and only a restart mounts the new one.
            let is_removed = fs::metadata(directory).is_ok_and(|metadata| metadata.nlink() == 0);
            ensure!(!is_removed, "{} was removed on the host; restarting to make it again", directory.display());
        }
        node.report("files", &node.with_book(refresh).await);
        tokio::select! {
            _ = inventory.changed() => {}
            _ = settings.changed() => {}
            () = tokio::time::sleep(CHECK_EVERY) => {}
        }
    }
}

/// One failure does not keep the rest from being mended.
fn refresh(book: &mut Book, world: &World) -> Result<()> {
    let installed = &world.node.installed;
    let mut outcome = book.repair().and(if installed.is_complete() { Ok(()) } else { installed.install() });
    let gpus: Vec<String> = book.holds().keys().cloned().collect();
    for gpu in gpus {
        let account = Account::new(&world.node.config.run_dir, &gpu);
        if let Some(terms) = terms(book, world, &account).filter(|terms| account.terms().ok().as_ref() != Some(terms)) {
            outcome = outcome.and(account.write_terms(&terms));
        }
    }
    let inputs = (world.inventory.clone(), world.policy.clone());
    if book.written.checked_against.as_ref() != Some(&inputs) {
        book.written.claims.clear();
        book.written.checked_against = Some(inputs);
    }
    if !world.inventory.found.gpus.is_empty() {
        outcome = outcome.and(write_driver_spec(book, world));
    }
    let is_stale = |record: &&Arc<Record>| {
        let known = book.written.claims.get(&record.uid);
        known.is_none() || Stamp::of(&world.node.config.claim_cdi_file(&record.uid)).as_ref() != known
    };
    for record in book.records().filter(is_stale).cloned().collect::<Vec<_>>() {
        if let Some(spec) = spec::claim_spec(&record, world).ok().or_else(|| spec::switched(&record, world)) {
            outcome = outcome.and(write_claim_spec(book, world, &record, &spec));
        }
    }
    outcome
}

/// Writes all that a claim's containers need. The terms come first, since the spec's hook reads them.
pub fn write(book: &mut Book, world: &World, record: &Record, spec: &Spec) -> Result<()> {
    write_terms(book, world, record)?;
    write_driver_spec(book, world)?;
    write_claim_spec(book, world, record, spec)
}

pub fn write_terms(book: &Book, world: &World, record: &Record) -> Result<()> {
    record.held_gpus().into_iter().try_for_each(|gpu| {
        let account = Account::new(&world.node.config.run_dir, gpu);
        terms(book, world, &account).map_or(Ok(()), |terms| account.write_terms(&terms))
    })
}

fn terms(book: &Book, world: &World, account: &Account) -> Option<Terms> {
    let hold = book.holds().get(&account.gpu).copied().unwrap_or_default();
    // Nothing is lent that a claim with an unreadable record may have reserved.
    let floor = (!book.unreadable.is_empty()).then(|| account.terms().ok()).flatten().map(|terms| terms.reserved);
    let reserved = hold.reserved.max(floor.unwrap_or_default());
    match world.inventory.gpu(&account.gpu) {
        Some(gpu) => {
            let mut terms = Offer::new(gpu, &world.policy, hold, true).terms(&world.policy, reserved);
            // A lowered `memoryOverride` shrinks the capacity, but takes nothing from running containers.
            if gpu.usable.is_none() && account.holders().is_ok_and(|holders| !holders.running.is_empty()) {
                terms.size = account.terms().map_or(terms.size, |old| old.size.max(terms.size));
            }
            Some(terms)
        }
        None => {
            Some(Terms { reserved, enforced: world.policy.enforcement != Enforcement::Off, ..account.terms().ok()? })
        }
    }
}

fn write_driver_spec(book: &mut Book, world: &World) -> Result<()> {
    let (config, edits) = (&world.node.config, &world.inventory.edits);
    let mark = config.mark_dir();
    if !mark.is_dir() {
        fs::create_dir_all(&mark).with_context(|| format!("cannot make {}", mark.display()))?;
    }
    let (path, known) = (config.driver_cdi_file(), book.written.driver.as_ref());
    if !known.is_some_and(|(written, stamp)| Arc::ptr_eq(written, edits) && Stamp::of(&path) == Some(*stamp)) {
        book.written.driver = Some((edits.clone(), put(&path, &spec::driver_spec(&edits.common))?));
    }
    Ok(())
}

fn write_claim_spec(book: &mut Book, world: &World, record: &Record, spec: &Spec) -> Result<()> {
    let (config, shares) = (&world.node.config, claim_directory(&world.node.config.plugin_dir(), ""));
    let mounts = spec.devices.iter().flat_map(|device| &device.container_edits.mounts);
    for path in mounts.map(|mount| &mount.host_path).filter(|path| path.starts_with(config.plugin_dir())) {
        if path.starts_with(&shares) {
            // Ledgers are writable by any user, so their common parent is closed to the host's.
            let made =
                DirBuilder::new().recursive(true).mode(0o700).create(&shares).and_then(|()| fs::create_dir_all(path));
            made.with_context(|| format!("cannot make {}", path.display()))?;
        }
        open_to_containers(config, path)?;
    }
    let stamp = put(&world.node.config.claim_cdi_file(&record.uid), spec)?;
    book.written.claims.insert(record.uid.clone(), stamp);
    Ok(())
}

/// A file that is already right is left alone, since every write makes the runtime read all specs again.
fn put(path: &Path, spec: &Spec) -> Result<Stamp> {
    let json = spec.to_json()?;
    let unchanged = Stamp::of(path).filter(|_| fs::read(path).is_ok_and(|found| found == json));
    unchanged.map_or_else(|| files::replace(path, &json, 0o644, Sync::No), Ok)
}
