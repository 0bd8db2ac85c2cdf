//! The DRA service. Claims succeed or fail one by one.

use std::sync::Arc;
use std::time::Instant;

use futures::future::join_all;
use tonic::{Request, Response, Status};
use vramshare_api::device_name;
use vramshare_api::kubelet::dra::dra_plugin_server::DraPlugin;
use vramshare_api::kubelet::dra::{
    Claim, Device, NodePrepareResourceResponse, NodePrepareResourcesRequest, NodePrepareResourcesResponse,
    NodeUnprepareResourceResponse, NodeUnprepareResourcesRequest, NodeUnprepareResourcesResponse,
};

use crate::claims::record::{Grant, Record};
use crate::claims::{prepare, spec};
use crate::daemon::Node;

pub struct Plugin(pub Arc<Node>);

#[tonic::async_trait]
impl DraPlugin for Plugin {
    async fn node_prepare_resources(
        &self,
        request: Request<NodePrepareResourcesRequest>,
    ) -> Result<Response<NodePrepareResourcesResponse>, Status> {
        let answers = join_all(request.get_ref().claims.iter().map(|claim| async {
            let (start, mut pods) = (Instant::now(), Vec::new());
            let outcome = prepare::prepare(&self.0, claim, &mut pods).await;
            let error = self.conclude("prepare", claim, &pods, start, &outcome);
            let devices = outcome.map(|record| self.devices(&record));
            (claim.uid.clone(), NodePrepareResourceResponse { devices: devices.unwrap_or_default(), error })
        }));
        Ok(Response::new(NodePrepareResourcesResponse { claims: answers.await.into_iter().collect() }))
    }

    async fn node_unprepare_resources(
        &self,
        request: Request<NodeUnprepareResourcesRequest>,
    ) -> Result<Response<NodeUnprepareResourcesResponse>, Status> {
        let answers = join_all(request.get_ref().claims.iter().map(|claim| async {
            let start = Instant::now();
            let outcome = prepare::unprepare(&self.0, claim.uid.clone()).await;
            let error = self.conclude("unprepare", claim, &[], start, &outcome);
            (claim.uid.clone(), NodeUnprepareResourceResponse { error })
        }));
        Ok(Response::new(NodeUnprepareResourcesResponse { claims: answers.await.into_iter().collect() }))
    }
}

impl Plugin {
    /// Counts and logs a call. Gives the text of its error, which is empty for success.
    fn conclude<T>(
        &self,
        call: &'static str,
        Claim { namespace, name, uid }: &Claim,
        pods: &[String],
        start: Instant,
        outcome: &anyhow::Result<T>,
    ) -> String {
        self.0.metrics.count_call(call, start.elapsed(), outcome.is_ok());
        let (claim, pod) = (format!("{namespace}/{name}"), (!pods.is_empty()).then(|| pods.join(",")));
        let error = outcome.as_ref().err().map(|error| format!("{error:#}"));
        match &error {
            None => tracing::info!(claim, uid, pod, "{call}d"),
            Some(error) => tracing::warn!(claim, uid, pod, "cannot {call}: {error}"),
        }
        error.unwrap_or_default()
    }

    fn devices(&self, record: &Record) -> Vec<Device> {
        let device = |(index, grant): (usize, &Grant)| Device {
            request_names: vec![grant.request_name.clone()],
            pool_name: self.0.options.node_name.clone(),
            device_name: device_name(&grant.gpu),
            cdi_device_ids: spec::device_ids(&record.uid, index),
            share_id: grant.share_id.clone(),
        };
        spec::in_reply_order(record).into_iter().map(device).collect()
    }
}
