//! The DRA service. Claims succeed or fail one by one.

use std::sync::Arc;
use std::time::Instant;

use futures::future::join_all;
use tokio::sync::watch;
use tonic::{Request, Response, Status};
use vramshare_api::device_name;
use vramshare_api::kubelet::dra::dra_plugin_server::DraPlugin;
use vramshare_api::kubelet::dra::{
    Claim, Device, NodePrepareResourceResponse, NodePrepareResourcesRequest, NodePrepareResourcesResponse,
    NodeUnprepareResourceResponse, NodeUnprepareResourcesRequest, NodeUnprepareResourcesResponse,
};
use vramshare_core::prepared::{PreparedClaim, PreparedDevice};

use crate::claims::prepare::Preparer;
use crate::outputs::cdi_specs;
use crate::outputs::metrics::Metrics;

pub struct Plugin {
    preparer: Preparer,
    metrics: Arc<Metrics>,
    /// Each call holds a receiver of this channel while it runs.
    calls: watch::Sender<()>,
}

#[tonic::async_trait]
impl DraPlugin for Plugin {
    async fn node_prepare_resources(
        &self,
        request: Request<NodePrepareResourcesRequest>,
    ) -> Result<Response<NodePrepareResourcesResponse>, Status> {
        let _in_flight = self.calls.subscribe();
        let answers = join_all(request.get_ref().claims.iter().map(|claim| async {
            let start = Instant::now();
            let mut pods = Vec::new();
            let outcome = self.preparer.prepare(claim, &mut pods).await;
            let error = self.conclude("prepare", claim, &pods, start, &outcome);
            let devices = outcome.map(|prepared| self.devices(&prepared));
            (claim.uid.clone(), NodePrepareResourceResponse { devices: devices.unwrap_or_default(), error })
        }));
        Ok(Response::new(NodePrepareResourcesResponse { claims: answers.await.into_iter().collect() }))
    }

    async fn node_unprepare_resources(
        &self,
        request: Request<NodeUnprepareResourcesRequest>,
    ) -> Result<Response<NodeUnprepareResourcesResponse>, Status> {
        let _in_flight = self.calls.subscribe();
        let answers = join_all(request.get_ref().claims.iter().map(|claim| async {
            let start = Instant::now();
            let outcome = self.preparer.unprepare(claim.uid.clone()).await;
            let error = self.conclude("unprepare", claim, &[], start, &outcome);
            (claim.uid.clone(), NodeUnprepareResourceResponse { error })
        }));
        Ok(Response::new(NodeUnprepareResourcesResponse { claims: answers.await.into_iter().collect() }))
    }
}

impl Plugin {
    pub fn new(preparer: Preparer, metrics: Arc<Metrics>) -> Self {
        Self { preparer, metrics, calls: watch::Sender::default() }
    }

    /// It is closed whenever no call is running.
    pub fn calls_in_flight(&self) -> watch::Sender<()> {
        self.calls.clone()
    }

    /// Counts and logs a call. Gives the text of its error, which is empty for success.
    fn conclude<T>(
        &self,
        call: &'static str,
        Claim { namespace, name, uid }: &Claim,
        pods: &[String],
        start: Instant,
        outcome: &anyhow::Result<T>,
    ) -> String {
        self.metrics.count_call(call, start.elapsed(), outcome.is_ok());
        let claim = format!("{namespace}/{name}");
        let pod = (!pods.is_empty()).then(|| pods.join(","));
        let error = outcome.as_ref().err().map(|error| format!("{error:#}"));
        match &error {
            None => tracing::info!(claim, uid, pod, "{call}d"),
            Some(error) => tracing::warn!(claim, uid, pod, "cannot {call}: {error}"),
        }
        error.unwrap_or_default()
    }

    fn devices(&self, claim: &PreparedClaim) -> Vec<Device> {
        let reply = |(index, device): (usize, &PreparedDevice)| Device {
            request_names: vec![device.request_name.clone()],
            pool_name: self.preparer.node_name.clone(),
            device_name: device_name(&device.gpu),
            cdi_device_ids: cdi_specs::device_ids(&claim.uid, index),
            share_id: device.share_id.clone(),
        };
        cdi_specs::in_reply_order(claim).into_iter().map(reply).collect()
    }
}
