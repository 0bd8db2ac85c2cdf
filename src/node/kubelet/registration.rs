//! Registers the daemon with the kubelet.

use std::time::Duration;

use anyhow::Result;
use futures::TryStreamExt;
use tokio::sync::watch;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Request, Response, Status};
use vramshare_api::DRIVER;
use vramshare_api::kubelet::registration::registration_server::{self, RegistrationServer};
use vramshare_api::kubelet::registration::{InfoRequest, PluginInfo, RegistrationStatus, RegistrationStatusResponse};

use super::authority::without_authority;
use crate::inputs::snapshot::Inputs;
use crate::readiness::Registration;
use crate::sockets::Sockets;

const LOOK_AGAIN_AFTER: Duration = Duration::from_millis(500);
const SERVICES: [&str; 3] = ["v1.DRAPlugin", "v1.DRAResourceHealth", "v1alpha1.DRAResourceHealth"];

/// A daemon with a problem registers only where no other is registered, since the kubelet calls the newest one.
/// Alone it must register, to serve unprepare.
pub async fn serve(sockets: &Sockets, mut inputs: Inputs, state: watch::Sender<Registration>) -> Result<()> {
    while !inputs.problems().is_empty() && sockets.registration.another_daemon_listens()? {
        let _ = tokio::time::timeout(LOOK_AGAIN_AFTER, inputs.changed()).await;
    }
    let connections = UnixListenerStream::new(sockets.registration.listen()?).map_ok(without_authority);
    state.send_replace(Registration::Pending);
    let registrar = Registrar { endpoint: sockets.dra.path.display().to_string(), state };
    Ok(tonic::transport::Server::builder().serve_with_incoming(RegistrationServer::new(registrar), connections).await?)
}

struct Registrar {
    endpoint: String,
    state: watch::Sender<Registration>,
}

#[tonic::async_trait]
impl registration_server::Registration for Registrar {
    async fn get_info(&self, _: Request<InfoRequest>) -> Result<Response<PluginInfo>, Status> {
        Ok(Response::new(PluginInfo {
            r#type: "DRAPlugin".into(),
            name: DRIVER.into(),
            endpoint: self.endpoint.clone(),
            supported_versions: SERVICES.map(String::from).into(),
        }))
    }

    async fn notify_registration_status(
        &self,
        request: Request<RegistrationStatus>,
    ) -> Result<Response<RegistrationStatusResponse>, Status> {
        let RegistrationStatus { plugin_registered, error } = request.into_inner();
        if plugin_registered {
            tracing::info!("the kubelet accepted the registration");
            self.state.send_replace(Registration::Accepted);
        } else {
            tracing::warn!("the kubelet refused the registration: {error}");
            self.state.send_replace(Registration::Refused(error));
        }
        Ok(Response::new(RegistrationStatusResponse {}))
    }
}
