//! Streams the GPUs' health to the kubelet, which shows it in the status of pods.

use std::sync::Arc;
use std::time::Duration;

use futures::stream::{self, BoxStream, StreamExt};
use tokio::sync::watch;
use tonic::{Request, Response, Status};
use vramshare_api::device_name;
use vramshare_api::kubelet::health::v1::{
    self, DeviceHealth, DeviceIdentifier, HealthStatus, NodeWatchResourcesRequest, NodeWatchResourcesResponse,
};
use vramshare_api::kubelet::health::v1alpha1;
use vramshare_core::claims::Claims;
use vramshare_core::gpu::Fault;

use crate::inputs::inventory::Inventory;

/// The kubelet forgets what it has not heard for 30 seconds.
const REPEAT_EVERY: Duration = Duration::from_secs(10);

type Reports = BoxStream<'static, Result<NodeWatchResourcesResponse, Status>>;

#[derive(Clone)]
pub struct Health {
    node_name: String,
    inventory: watch::Receiver<Arc<Inventory>>,
    claims: watch::Receiver<Claims>,
    is_ending: watch::Sender<bool>,
}

impl Health {
    pub fn new(node_name: String, inventory: watch::Receiver<Arc<Inventory>>, claims: watch::Receiver<Claims>) -> Self {
        Self { node_name, inventory, claims, is_ending: watch::Sender::new(false) }
    }

    /// The server cannot stop while a stream is open.
    pub fn end_streams(&self) {
        self.is_ending.send_replace(true);
    }

    fn reports(&self) -> Response<Reports> {
        let mut health = self.clone();
        health.inventory.mark_changed();
        let reports = stream::unfold(health, async |mut health| {
            let _ = tokio::time::timeout(REPEAT_EVERY, health.inventory.changed()).await;
            health.inventory.wait_for(|inventory| inventory.is_known).await.ok()?;
            Some((Ok(health.report()), health))
        });
        let mut is_ending = self.is_ending.subscribe();
        let end = async move { drop(is_ending.wait_for(|is_ending| *is_ending).await) };
        Response::new(reports.take_until(end).boxed())
    }

    fn report(&self) -> NodeWatchResourcesResponse {
        let inventory = self.inventory.borrow().clone();
        let mut devices = Vec::new();
        for gpu in &inventory.found.gpus {
            devices.push(self.device(&gpu.uuid, gpu.fault.filter(|fault| fault.affects_running_containers())));
        }
        for missing in self.claims.borrow().held_gpus().filter(|uuid| inventory.gpu(uuid).is_none()) {
            devices.push(self.device(missing, Some(Fault::Lost)));
        }
        NodeWatchResourcesResponse { devices }
    }

    fn device(&self, uuid: &str, fault: Option<Fault>) -> DeviceHealth {
        DeviceHealth {
            device: Some(DeviceIdentifier { pool_name: self.node_name.clone(), device_name: device_name(uuid) }),
            health: if fault.is_some() { HealthStatus::Unhealthy } else { HealthStatus::Healthy }.into(),
            last_updated_time: k8s_openapi::jiff::Timestamp::now().as_second(),
            health_check_timeout_seconds: 0,
            message: fault.map(|fault| fault.to_string()).unwrap_or_default(),
        }
    }
}

#[tonic::async_trait]
impl v1::dra_resource_health_server::DraResourceHealth for Health {
    type NodeWatchResourcesStream = Reports;

    async fn node_watch_resources(&self, _: Request<NodeWatchResourcesRequest>) -> Result<Response<Reports>, Status> {
        Ok(self.reports())
    }
}

#[tonic::async_trait]
impl v1alpha1::dra_resource_health_server::DraResourceHealth for Health {
    type NodeWatchResourcesStream = Reports;

    async fn node_watch_resources(&self, _: Request<NodeWatchResourcesRequest>) -> Result<Response<Reports>, Status> {
        Ok(self.reports())
    }
}
