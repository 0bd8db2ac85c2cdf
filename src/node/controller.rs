//! `vramshare controller`: the controller, with the daemon's client and ports.

use std::sync::Arc;

use anyhow::{Context, Result};
use axum::Router;
use axum::routing::get;
use vramshare_controller::{Controller, Options};

use crate::config::ServiceOptions;
use crate::http::ports;
use crate::{client, daemon};

pub async fn run(options: Options, service: ServiceOptions) -> Result<()> {
    let stop_signal = daemon::stop_signal()?;
    let client = client::connect().await.context("cannot make a Kubernetes client")?;
    let controller = Arc::new(Controller::new(client.clone(), options));
    // One thread serves these and decides, so an answer shows that it runs. A standby is ready too.
    let probes = Router::new().route("/livez", get("ok\n")).route("/readyz", get("ok\n"));
    let measured = controller.clone();
    let server = ports::bind(probes, Box::new(move || measured.metrics()), client, &service)?;
    tokio::select! {
        outcome = server => outcome,
        outcome = controller.run(stop_signal) => outcome,
    }
}
