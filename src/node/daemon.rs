//! Starts the daemon's parts, and holds what they share.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use kube::Client;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use vramshare_enforce::files;
use vramshare_enforce::nvml::Nvml;

use crate::claims::book::Book;
use crate::claims::outputs::World;
use crate::claims::{self, Holds};
use crate::config::{Config, RunOptions};
use crate::events::Events;
use crate::gpus::sessions::Sessions;
use crate::gpus::toolkit::Toolkit;
use crate::gpus::{self, Inventory};
use crate::install::Installed;
use crate::metrics::Metrics;
use crate::policy::{self, Settings};
use crate::{client, http, kubelet, publish, watchdog};

pub const LOCK_PATIENCE: Duration = Duration::from_secs(10);

pub struct Node {
    pub config: Config,
    pub options: RunOptions,
    pub client: Client,
    pub events: Events,
    pub metrics: Metrics,
    pub installed: Installed,
    pub inventory: watch::Receiver<Inventory>,
    pub settings: watch::Receiver<Settings>,
    pub holds: watch::Receiver<Holds>,
    pub book: Arc<tokio::sync::Mutex<Book>>,
    pub sweeps: claims::sweep::Requests,
    /// Whether the kubelet has accepted this daemon.
    pub is_registered: watch::Sender<bool>,
    /// The watchdog's latest, by GPU.
    pub readings: Mutex<HashMap<String, watchdog::Reading>>,
    sessions: Arc<Sessions>,
    /// Why the daemon is not ready, by topic.
    problems: Mutex<BTreeMap<&'static str, String>>,
}

pub async fn run(config: Config, options: RunOptions) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let client = client::connect().await.context("cannot make a Kubernetes client")?;
    let events = Events::start(client.clone(), &options.node_name);
    let (book, holds) = Book::new(config.clone(), events.clone());
    let sessions = Arc::new(Sessions::new(config.mounted(&config.driver_root)));
    let node = Arc::new(Node {
        inventory: gpus::poll::start(
            Toolkit::new(config.clone(), options.driver_spec.as_deref()),
            !options.enforcement_off,
            holds.clone(),
            sessions.clone(),
        ),
        sessions,
        settings: policy::start(client.clone(), &config, &options, events.clone()),
        installed: Installed::paths(&config),
        book: Arc::new(book.into()),
        metrics: Metrics::default(),
        sweeps: Default::default(),
        is_registered: Default::default(),
        readings: Default::default(),
        problems: Default::default(),
        config,
        options,
        client,
        events,
        holds,
    });
    node.with_book(|_, world| world.node.installed.install()).await?;
    tokio::spawn(claims::sweep::run(node.clone()));
    let kubelet = kubelet::Server::start(&node)?;
    tokio::spawn(http::serve(node.clone(), kubelet.sockets.clone()).await?);
    tracing::info!(version = env!("CARGO_PKG_VERSION"), node = node.options.node_name, "started");

    // Calls in flight may depend on the watchdog, so leading goes on until they have been answered.
    let shutdown = async {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
        tracing::info!("stopping");
        kubelet.stop().await
    };
    tokio::select! { outcome = lead(node) => outcome, outcome = shutdown => outcome }
}

/// During an upgrade two daemons serve the kubelet, but only one at a time does the rest.
async fn lead(node: Arc<Node>) -> Result<()> {
    let path = node.config.run_dir.join("leader.lock");
    let _lock = blocking(move || files::lock(&path, Duration::MAX)).await?;
    node.wait_for(publish::TOPIC);
    tokio::spawn(publish::run(node.clone()));
    tokio::spawn(watchdog::supervise(node.clone()));
    tokio::spawn(claims::status::run(node.clone()));
    claims::outputs::keep_current(node).await
}

impl Node {
    /// NVML for one GPU, or for the GPU that a MIG instance is part of.
    pub fn nvml(&self, uuid: &str) -> Arc<Nvml> {
        self.sessions.of(self.inventory.borrow().physical_uuid(uuid))
    }

    /// Runs `action` under the node's lock, off the thread that serves calls.
    pub async fn with_book<T: Send + 'static>(
        self: &Arc<Self>,
        action: impl FnOnce(&mut Book, &World) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let mut book = self.book.clone().lock_owned().await;
        let world = World::now(self);
        blocking(move || book.locked(|book| action(book, &world))).await
    }

    /// Counts a failure against readiness until the topic next succeeds, and logs it once.
    pub fn report(&self, topic: &'static str, outcome: &Result<()>) {
        let mut problems = self.problems.lock().unwrap();
        let Err(error) = outcome else { return drop(problems.remove(topic)) };
        let problem = format!("{error:#}");
        if problems.insert(topic, problem.clone()).as_ref() != Some(&problem) {
            tracing::warn!("{problem}");
        }
    }

    /// Counts against readiness until the topic is first reported.
    pub fn wait_for(&self, topic: &'static str) {
        self.problems.lock().unwrap().insert(topic, format!("waiting for {topic}"));
    }

    pub fn problem(&self, topic: &str) -> Option<String> {
        self.problems.lock().unwrap().get(topic).cloned()
    }

    pub fn problems(&self) -> Vec<String> {
        let (inventory, has_policy) = (self.inventory.borrow(), self.settings.borrow().node_uid.is_some());
        let waits = [
            (!inventory.is_known).then(|| "waiting for NVML".into()),
            inventory.problem.clone(),
            (!has_policy).then(|| "waiting to read this node and the GpuSharingPolicies; is the CRD installed?".into()),
        ];
        waits.into_iter().flatten().chain(self.problems.lock().unwrap().values().cloned()).collect()
    }
}

pub async fn blocking<T: Send + 'static>(action: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(action).await?
}

pub fn set_if_changed<T: PartialEq>(sender: &watch::Sender<T>, value: T) -> bool {
    sender.send_if_modified(|current| std::mem::replace(current, value) != *current)
}
