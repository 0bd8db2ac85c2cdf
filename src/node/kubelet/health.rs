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

use crate::daemon::Node;
use crate::gpus::Fault;

/// The kubelet forgets what it has not heard for 30 seconds.
const REPEAT_EVERY: Duration = Duration::from_secs(10);

type Reports = BoxStream<'static, Result<NodeWatchResourcesResponse, Status>>;

#[derive(Clone)]
pub struct Health {
    pub node: Arc<Node>,
    pub stopped: watch::Receiver<bool>,
}

impl Health {
    fn reports(&self) -> Response<Reports> {
        let (node, mut inventory) = (self.node.clone(), self.node.inventory.clone());
        inventory.mark_changed();
        let ticks = stream::unfold(inventory, |mut inventory| async {
            let _ = tokio::time::timeout(REPEAT_EVERY, inventory.changed()).await;
            let _ = inventory.wait_for(|inventory| inventory.is_known).await;
            Some(((), inventory))
        });
        Response::new(ticks.map(move |()| Ok(report(&node))).take_until(super::until(self.stopped.clone())).boxed())
    }
}

fn report(node: &Node) -> NodeWatchResourcesResponse {
    let (inventory, holds) = (node.inventory.borrow(), node.holds.borrow());
    let known = inventory.found.gpus.iter().map(|gpu| (&gpu.uuid, gpu.fault));
    let missing = holds.keys().filter(|uuid| inventory.gpu(uuid).is_none()).map(|uuid| (uuid, Some(Fault::Lost)));
    let health = |(uuid, fault): (&String, Option<Fault>)| DeviceHealth {
        device: Some(DeviceIdentifier { pool_name: node.options.node_name.clone(), device_name: device_name(uuid) }),
        health: if fault.is_some() { HealthStatus::Unhealthy } else { HealthStatus::Healthy }.into(),
        last_updated_time: k8s_openapi::jiff::Timestamp::now().as_second(),
        health_check_timeout_seconds: 0,
        message: fault.map(|fault| fault.to_string()).unwrap_or_default(),
    };
    NodeWatchResourcesResponse { devices: known.chain(missing).map(health).collect() }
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
