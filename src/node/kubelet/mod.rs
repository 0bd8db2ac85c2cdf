//! The two sockets on which the kubelet finds and calls the daemon.

mod authority;
mod dra;
mod health;

use std::hash::{BuildHasher, RandomState};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use futures::TryStreamExt;
use tokio::net::UnixListener;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::service::Routes;
use tonic::{Request, Response, Status};
use vramshare_api::DRIVER;
use vramshare_api::kubelet::dra::dra_plugin_server::DraPluginServer;
use vramshare_api::kubelet::health::{v1, v1alpha1};
use vramshare_api::kubelet::registration::registration_server::{Registration, RegistrationServer};
use vramshare_api::kubelet::registration::{InfoRequest, PluginInfo, RegistrationStatus, RegistrationStatusResponse};
use vramshare_enforce::files;

use crate::daemon::Node;

pub const TOPIC: &str = "the kubelet";
/// For the kubelet to notice that the registration socket is gone, and turn to another daemon.
const HANDOVER: Duration = Duration::from_millis(500);

pub struct Server {
    /// The DRA socket, then the registration socket.
    pub sockets: [PathBuf; 2],
    stopping: watch::Sender<bool>,
    serving: JoinHandle<Result<(), tonic::transport::Error>>,
}

impl Server {
    pub fn start(node: &Arc<Node>) -> Result<Self> {
        // Each start has sockets of its own: two daemons overlap during an upgrade, and when a socket is replaced under
        // the same name the kubelet drops the driver for a moment, which costs a starting pod a minute.
        let id = format!("{:08x}", RandomState::new().hash_one(()) as u32);
        let (endpoint, listener) = listen(&node.config.plugin_dir(), "dra-", &format!("{id}.sock"))?;
        let (stopping, stopped) = watch::channel(false);
        let health = health::Health { node: node.clone(), stopped: stopped.clone() };
        let routes = Routes::new(DraPluginServer::new(dra::Plugin(node.clone())))
            .add_service(v1::dra_resource_health_server::DraResourceHealthServer::new(health.clone()))
            .add_service(v1alpha1::dra_resource_health_server::DraResourceHealthServer::new(health));
        let server = tonic::transport::Server::builder();
        let serving =
            tokio::spawn(server.clone().add_routes(routes).serve_with_incoming_shutdown(listener, until(stopped)));

        node.wait_for(TOPIC);
        let registry = node.config.kubelet_dir.join("plugins_registry");
        let (registration, listener) = listen(&registry, &format!("{DRIVER}-"), &format!("{id}-reg.sock"))?;
        let registrar = Registrar { node: node.clone(), endpoint: endpoint.clone() };
        tokio::spawn(
            server
                .serve_with_incoming(RegistrationServer::new(registrar), listener.map_ok(authority::without_authority)),
        );
        Ok(Self { sockets: [endpoint, registration], stopping, serving })
    }

    /// Answers the calls in flight first.
    pub async fn stop(self) -> Result<()> {
        let [endpoint, registration] = &self.sockets;
        files::remove(registration)?;
        tokio::time::sleep(HANDOVER).await;
        self.stopping.send_replace(true);
        files::remove(endpoint)?;
        Ok(self.serving.await??)
    }
}

/// Also removes the sockets that killed daemons left behind.
fn listen(directory: &Path, prefix: &str, rest: &str) -> Result<(PathBuf, UnixListenerStream)> {
    std::fs::create_dir_all(directory).with_context(|| format!("cannot make {}", directory.display()))?;
    let own = directory.join(format!("{prefix}{rest}"));
    for name in files::names_in(directory)?.iter().filter(|name| name.starts_with(prefix) && name.ends_with(".sock")) {
        let path = directory.join(name);
        if UnixStream::connect(&path).is_err() {
            files::remove(&path)?;
        }
    }
    let listener = UnixListener::bind(&own).with_context(|| format!("cannot listen on {}", own.display()))?;
    Ok((own, UnixListenerStream::new(listener)))
}

async fn until(mut stopped: watch::Receiver<bool>) {
    let _ = stopped.wait_for(|stopped| *stopped).await;
}

struct Registrar {
    node: Arc<Node>,
    endpoint: PathBuf,
}

#[tonic::async_trait]
impl Registration for Registrar {
    async fn get_info(&self, _: Request<InfoRequest>) -> Result<Response<PluginInfo>, Status> {
        Ok(Response::new(PluginInfo {
            r#type: "DRAPlugin".into(),
            name: DRIVER.into(),
            endpoint: self.endpoint.display().to_string(),
            supported_versions: ["v1.DRAPlugin", "v1.DRAResourceHealth", "v1alpha1.DRAResourceHealth"]
                .map(String::from)
                .into(),
        }))
    }

    async fn notify_registration_status(
        &self,
        request: Request<RegistrationStatus>,
    ) -> Result<Response<RegistrationStatusResponse>, Status> {
        let RegistrationStatus { plugin_registered, error } = request.into_inner();
        tracing::info!(accepted = plugin_registered, "the kubelet answered the registration");
        let outcome =
            plugin_registered.then_some(()).ok_or_else(|| anyhow!("the kubelet refused the registration: {error}"));
        self.node.report(TOPIC, &outcome);
        self.node.is_registered.send_replace(plugin_registered);
        Ok(Response::new(RegistrationStatusResponse {}))
    }
}
