//! Wires the daemon's tasks together. Each gets only the handles that it uses.

use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use crate::claims::fetch::Fetcher;
use crate::claims::gc::{Collector, GcRequests};
use crate::claims::node_lock::NodeLock;
use crate::claims::prepare::Preparer;
use crate::claims::repair::Repairer;
use crate::claims::store::ClaimStore;
use crate::claims::trash;
use crate::config::{Paths, RunOptions};
use crate::events::Events;
use crate::http::pages::Pages;
use crate::inputs::policy::PolicyFollower;
use crate::inputs::poll::Poller;
use crate::inputs::sessions::Sessions;
use crate::inputs::snapshot::Inputs;
use crate::kubelet::dra::Plugin;
use crate::kubelet::health::Health;
use crate::kubelet::server::Server;
use crate::outputs::device_nodes;
use crate::outputs::install::Installer;
use crate::outputs::metrics::Metrics;
use crate::outputs::node_files::NodeFiles;
use crate::outputs::publish::Publisher;
use crate::outputs::refusals;
use crate::outputs::status::StatusWriter;
use crate::outputs::usage::Readings;
use crate::readiness::{Problems, Registration};
use crate::sockets::Sockets;
use crate::tasks::Tasks;
use crate::watchdog::handles::{Handles, Reporters};
use crate::{client, events, http, leader, watchdog};

pub async fn run(paths: Paths, options: RunOptions) -> Result<()> {
    let stop_signal = stop_signal()?;
    let paths = Arc::new(paths);
    let node_name = &options.node_name;
    let client = client::connect().await.context("cannot make a Kubernetes client")?;
    let mut tasks = Tasks::default();

    let (events, unsent) = Events::new(node_name);
    tasks.spawn("the sender of Events", events::send_all(client.clone(), unsent));
    let (store, claims) = ClaimStore::new(paths.clone(), events.clone());

    // Inputs.
    let installer = Installer::new(&paths)?;
    let sessions = Arc::new(Sessions::new(paths.clone()));
    let (follower, settings) = PolicyFollower::new(&paths, &options, events.clone());
    tasks.spawn("the policy's watch", follower.run(client.clone()));
    let (poller, inventory) = Poller::new(
        paths.clone(),
        &options,
        [&installer.hook, &installer.toolkit_hook],
        settings.clone(),
        claims.clone(),
        sessions.clone(),
    );
    let inputs = Inputs { inventory, settings };

    // The socket comes before the files, since it is what keeps another daemon from removing them.
    let sockets = Sockets::new(&paths);
    let listener = sockets.dra.listen()?;
    let node_lock = NodeLock::new(store, NodeFiles::new(paths.clone(), installer), inputs.clone());
    node_lock.run(|locked, _| locked.files.installer.install()).await?;
    tasks.spawn("GPU discovery", poller.run());

    // What every daemon does.
    let fetcher = Fetcher::new(client.clone());
    let gc_requests = Arc::new(GcRequests::default());
    let metrics = Arc::new(Metrics::default());
    let problems = Problems::default();
    let readings = Readings::default();
    let registration = watch::Sender::new(Registration::StandingBy);
    let sharing_is_served = watch::Sender::new(true);
    let collector = Collector {
        paths: paths.clone(),
        node_name: node_name.clone(),
        node_lock: node_lock.clone(),
        fetcher: fetcher.clone(),
        requests: gc_requests.clone(),
    };
    tasks.spawn("the check of records", collector.run());
    let pages = Pages {
        inputs: inputs.clone(),
        claims: claims.clone(),
        readings: readings.clone(),
        metrics: metrics.clone(),
        problems: problems.clone(),
        registration: registration.subscribe(),
        sharing_is_served: sharing_is_served.subscribe(),
        sockets: sockets.clone(),
    };
    tasks.spawn("the HTTP server", http::server::bind(pages, client.clone(), &options.service)?);

    // What only the leader does.
    let publisher = Publisher {
        client: client.clone(),
        node_name: node_name.clone(),
        inputs: inputs.clone(),
        claims: claims.clone(),
        registration: registration.subscribe(),
        sharing_is_served,
        events: events.clone(),
        problems: problems.clone(),
    };
    let status = StatusWriter { client, node_name: node_name.clone(), inputs: inputs.clone(), claims: claims.clone() };
    let repairer = Repairer {
        paths: paths.clone(),
        node_lock: node_lock.clone(),
        inputs: inputs.clone(),
        socket: sockets.dra.clone(),
        problems: problems.clone(),
    };
    let trash = trash::run(paths.clone(), node_lock.clone(), claims.clone());
    let refusals = refusals::run(paths.run_dir.clone(), claims.clone(), events.clone());
    let handles =
        Handles { paths: paths.clone(), inputs: inputs.clone(), claims: claims.clone(), sessions: sessions.clone() };
    let reporters = Reporters { events: events.clone(), metrics: metrics.clone(), readings };
    let make_way = leader::make_way_if_broken(inputs.clone(), sockets.registration.clone());
    let device_nodes = device_nodes::run(paths.clone(), inputs.inventory.clone());
    let start_leading = |tasks: &mut Tasks| {
        tasks.spawn("the check of its own health", make_way);
        tasks.spawn("the ResourceSlice's publisher", publisher.run());
        tasks.spawn("the writer of claims' status", status.run());
        tasks.spawn("the host's device nodes", device_nodes);
        tasks.spawn("the repair of files", repairer.run());
        tasks.spawn("the removal of ended claims' files", trash);
        tasks.spawn("the report of the hook's refusals", refusals);
        tasks.spawn("the clearing of inherited limits", watchdog::inherited::run(handles.clone()));
        tasks.spawn("the watchdog", watchdog::threads::run(handles, reporters, problems));
    };
    tasks.spawn("the leader", leader::lead(paths.run_dir.join("leader.lock"), start_leading));

    // The kubelet's side.
    let health = Health::new(node_name.clone(), inputs.inventory.clone(), claims.clone());
    let preparer = Preparer {
        paths,
        node_name: node_name.clone(),
        node_lock,
        fetcher,
        inputs: inputs.clone(),
        claims,
        sessions,
        events,
        gc_requests,
    };
    let server = Server { sockets, listener, plugin: Plugin::new(preparer, metrics), health, inputs, registration };
    tracing::info!(version = env!("CARGO_PKG_VERSION"), node = node_name, "started");

    // The tasks run on while the server stops, since a call in flight may depend on the watchdog.
    tokio::select! {
        error = tasks.first_to_end() => Err(error),
        outcome = server.run(stop_signal) => outcome,
    }
}

pub fn stop_signal() -> Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
        tracing::info!("stopping");
    })
}
