//! Serves the kubelet, and hands it over to the next daemon without failing a call.

use std::time::Duration;

use anyhow::{Result, bail};
use tokio::net::UnixListener;
use tokio::sync::watch;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::service::Routes;
use vramshare_api::kubelet::dra::dra_plugin_server::DraPluginServer;
use vramshare_api::kubelet::health::{v1, v1alpha1};
use vramshare_enforce::files;

use super::dra::Plugin;
use super::health::Health;
use super::registration;
use crate::claims::prepare::WAIT_IN_ALL;
use crate::inputs::snapshot::Inputs;
use crate::readiness::Registration;
use crate::sockets::Sockets;

/// For the kubelet to notice that the registration socket is gone, and turn to another daemon.
const HANDOVER: Duration = Duration::from_millis(500);

pub struct Server {
    pub sockets: Sockets,
    /// On the DRA socket.
    pub listener: UnixListener,
    pub plugin: Plugin,
    pub health: Health,
    pub inputs: Inputs,
    pub registration: watch::Sender<Registration>,
}

impl Server {
    pub async fn run(self, stop_signal: impl Future<Output = ()>) -> Result<()> {
        let Self { sockets, listener, plugin, health, inputs, registration } = self;
        let calls = plugin.calls_in_flight();
        let routes = Routes::new(DraPluginServer::new(plugin))
            .add_service(v1::dra_resource_health_server::DraResourceHealthServer::new(health.clone()))
            .add_service(v1alpha1::dra_resource_health_server::DraResourceHealthServer::new(health.clone()));

        // The calls in flight are answered first, since the kubelet cuts them when the registration goes.
        let is_drained = async {
            stop_signal.await;
            let _ = tokio::time::timeout(WAIT_IN_ALL, calls.closed()).await;
        };
        let stay_registered = async {
            tokio::select! {
                outcome = registration::serve(&sockets, inputs, registration) => {
                    outcome?;
                    bail!("the registration server has ended");
                }
                () = is_drained => files::remove(&sockets.registration.path)?,
            }
            tokio::time::sleep(HANDOVER).await;
            files::remove(&sockets.dra.path)
        };

        let mut outcome = Ok(());
        let until_unregistered = async {
            outcome = stay_registered.await;
            health.end_streams();
        };
        let server = tonic::transport::Server::builder().add_routes(routes);
        server.serve_with_incoming_shutdown(UnixListenerStream::new(listener), until_unregistered).await?;
        outcome
    }
}
