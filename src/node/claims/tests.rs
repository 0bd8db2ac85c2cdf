//! The store, admission, repair and garbage collection, on real files in a temporary directory.

use std::fs;
use std::sync::Arc;

use k8s_openapi::api::events::v1::Event;
use k8s_openapi::api::resource::v1::ResourceClaim;
use serde_json::{from_value, json};
use tempfile::TempDir;
use tokio::sync::mpsc;
use vramshare_api::{Bounds, DRIVER, Mib};
use vramshare_core::fit::Refusal;
use vramshare_core::gpu::Gpu;
use vramshare_core::gpu_config::GpuConfig;
use vramshare_core::prepared::PreparedClaim;
use vramshare_enforce::gpu_state::GpuStateDir;

use super::admit::Admission;
use super::gc::{Examined, is_over};
use super::node_lock::LockedNode;
use super::repair::repair;
use super::store::ClaimStore;
use crate::config::Paths;
use crate::events::Events;
use crate::inputs::inventory::{Discovery, DriverEdits, Inventory};
use crate::inputs::snapshot::Snapshot;
use crate::outputs::install::Installer;
use crate::outputs::node_files::NodeFiles;

/// A daemon on a node with one GPU of 80Gi. It holds the node's lock.
struct Daemon {
    paths: Arc<Paths>,
    node: LockedNode,
    snapshot: Snapshot,
    events: mpsc::Receiver<Event>,
}

impl Daemon {
    fn start(root: &TempDir) -> Self {
        let paths = Arc::new(Paths::below(root.path()));
        let hook = root.path().join("hook");
        fs::write(&hook, "a hook").unwrap();
        let files = NodeFiles::new(paths.clone(), Installer::with_hook(&paths, hook).unwrap());
        let (sender, events) = Events::new("node");
        let (mut store, _) = ClaimStore::new(paths.clone(), sender);
        store.lock().unwrap();

        let gpus = vec![Gpu { uuid: "GPU-a".into(), usable: Some(Mib::gib(80)), ..Gpu::default() }];
        let edits =
            Arc::new(DriverEdits { by_gpu: [("GPU-a".into(), Default::default())].into(), ..Default::default() });
        let inventory =
            Inventory { is_known: true, problem: None, found: Discovery { gpus, ..Default::default() }, edits };
        let snapshot = Snapshot { inventory: Arc::new(inventory), ..Snapshot::default() };
        Self { paths, node: LockedNode { store, files, waiting: Default::default() }, snapshot, events }
    }

    fn prepare(&mut self, uid: &str, memory: &str) -> Result<Arc<PreparedClaim>, Refusal> {
        let admission = Admission {
            paths: self.paths.clone(),
            gc_requests: Arc::default(),
            node_name: "node".into(),
            uid: uid.into(),
            fetched: Ok(claim(uid, memory)),
        };
        admission.attempt(&mut self.node, &self.snapshot).map(|admitted| admitted.claim)
    }

    fn gpu_config(&self) -> GpuConfig {
        GpuStateDir::new(&self.paths.run_dir, "GPU-a").config().unwrap()
    }

    fn cdi_text(&self, uid: &str) -> String {
        fs::read_to_string(self.paths.claim_cdi_file(uid)).unwrap()
    }

    /// Stops the daemon, rewrites a record, and starts another.
    fn restart_with(self, root: &TempDir, uid: &str, edit: impl FnOnce(String) -> String) -> Self {
        let path = self.paths.record_file(uid);
        drop(self);
        fs::write(&path, edit(fs::read_to_string(&path).unwrap())).unwrap();
        Self::start(root)
    }
}

fn claim(uid: &str, memory: &str) -> ResourceClaim {
    let exactly = json!({"deviceClassName": DRIVER, "capacity": {"requests": {"memory": memory}}});
    let result = json!({"request": "gpu", "driver": DRIVER, "pool": "node", "device": "gpu-a", "shareID": uid,
        "consumedCapacity": {"memory": memory}});
    from_value(json!({
        "metadata": {"uid": uid, "namespace": "team", "name": uid},
        "spec": {"devices": {"requests": [{"name": "gpu", "exactly": exactly}]}},
        "status": {"allocation": {"devices": {"results": [result]}}},
    }))
    .unwrap()
}

#[test]
fn a_claim_waits_for_room_and_leaves_nothing_behind() {
    let root = TempDir::new().unwrap();
    let mut daemon = Daemon::start(&root);
    daemon.prepare("first", "60Gi").unwrap();
    assert!(matches!(daemon.prepare("second", "30Gi"), Err(Refusal::NotYet(_))));
    assert!(!daemon.paths.record_file("second").exists());

    daemon.node.release("first", &daemon.snapshot).unwrap();
    daemon.prepare("second", "30Gi").unwrap();
    assert!(!daemon.paths.record_file("first").exists() && !daemon.paths.claim_cdi_file("first").exists());
    let config = daemon.gpu_config();
    assert_eq!((config.reserved, Vec::from_iter(config.shares.into_keys())), (Mib::gib(30), vec!["second.0".into()]));
}

#[test]
fn each_of_two_daemons_sees_the_others_changes() {
    let root = TempDir::new().unwrap();
    let mut old = Daemon::start(&root);
    old.prepare("first", "60Gi").unwrap();
    old.node.store.unlock();

    let mut new = Daemon::start(&root);
    new.node.release("first", &new.snapshot).unwrap();
    new.prepare("second", "30Gi").unwrap();
    new.node.store.unlock();

    old.node.store.lock().unwrap();
    assert_eq!(old.node.store.claims().reservations("GPU-a").reserved, Mib::gib(30));
}

#[test]
fn changed_amounts_reach_the_gpus_config_and_the_cdi_file() {
    let root = TempDir::new().unwrap();
    let mut daemon = Daemon::start(&root);
    let mut changed = PreparedClaim::clone(&daemon.prepare("uid", "8Gi").unwrap());
    repair(&mut daemon.node, &daemon.snapshot).unwrap();

    let memory = Bounds { request: Mib::gib(8), limit: Some(Mib::gib(20)) };
    changed.devices[0].resources.as_mut().unwrap().memory = memory;
    daemon.node.store.insert(Arc::new(changed)).unwrap();
    repair(&mut daemon.node, &daemon.snapshot).unwrap();
    assert_eq!(daemon.gpu_config().shares["uid.0"].memory, memory);
    assert!(daemon.cdi_text("uid").contains("request=8Gi,limit=20Gi"));
}

#[test]
fn a_newer_releases_record_counts_and_stays_untouched() {
    let root = TempDir::new().unwrap();
    let mut daemon = Daemon::start(&root);
    daemon.prepare("newer", "60Gi").unwrap();
    let mut daemon =
        daemon.restart_with(&root, "newer", |text| text.replace("\"version\": 1", "\"version\": 2, \"x\": 0"));
    let record = fs::read(daemon.paths.record_file("newer")).unwrap();

    daemon.prepare("neighbour", "20Gi").unwrap();
    assert!(daemon.prepare("too-much", "1Gi").is_err());
    daemon.prepare("newer", "60Gi").unwrap();
    repair(&mut daemon.node, &daemon.snapshot).unwrap();
    assert_eq!(fs::read(daemon.paths.record_file("newer")).unwrap(), record);
    assert!(daemon.events.try_recv().unwrap().note.unwrap().contains("from a newer release"));
}

#[test]
fn a_damaged_record_keeps_its_memory_until_it_is_rebuilt() {
    let root = TempDir::new().unwrap();
    let mut daemon = Daemon::start(&root);
    daemon.prepare("hurt", "60Gi").unwrap();
    daemon.prepare("sound", "4Gi").unwrap();
    let mut daemon = daemon.restart_with(&root, "hurt", |_| "garbage".into());
    repair(&mut daemon.node, &daemon.snapshot).unwrap();
    assert_eq!(daemon.gpu_config().reserved, Mib::gib(64));
    assert!(matches!(daemon.prepare("new", "1Gi"), Err(Refusal::NotYet(_))));

    let examined = Examined { uid: "hurt".into(), recorded: None };
    examined.rebuild(&claim("hurt", "60Gi"), "node", &mut daemon.node, &daemon.snapshot).unwrap();
    daemon.prepare("new", "1Gi").unwrap();
    // The check that found it unreadable is out of date now, and must not remove it.
    examined.release(&mut daemon.node, &daemon.snapshot).unwrap();
    assert!(daemon.node.store.get("hurt").is_some());
}

#[test]
fn a_new_allocation_of_a_recorded_claim_must_fit_like_any_other() {
    let root = TempDir::new().unwrap();
    let mut daemon = Daemon::start(&root);
    let recorded = daemon.prepare("named", "10Gi").unwrap();
    daemon.prepare("neighbour", "60Gi").unwrap();
    let (same, again) = (claim("named", "10Gi"), claim("named", "30Gi"));
    assert!(!is_over(&recorded, Some(&same), "node", true) && is_over(&recorded, None, "node", false));
    assert!(!is_over(&recorded, Some(&again), "node", false) && is_over(&recorded, Some(&again), "node", true));
    assert!(matches!(daemon.prepare("named", "30Gi"), Err(Refusal::NotYet(_))));
    assert_eq!(daemon.gpu_config().reserved, Mib::gib(60));
}
