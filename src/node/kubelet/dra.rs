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
            let start = Instant::now();
            let (prepared, error) = self.conclude("prepare", claim, start, prepare::prepare(&self.0, claim).await);
            let devices = prepared.map(|prepared| {
                let (name, uid) = (prepared.record.full_name(), &claim.uid);
                tracing::info!(claim = name, uid, pod = prepared.pods.join(","), "prepared");
                self.devices(&prepared.record)
            });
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
            let (done, error) =
                self.conclude("unprepare", claim, start, prepare::unprepare(&self.0, claim.uid.clone()).await);
            if done.is_some() {
                tracing::info!(claim = format!("{}/{}", claim.namespace, claim.name), uid = claim.uid, "unprepared");
            }
            (claim.uid.clone(), NodeUnprepareResourceResponse { error })
        }));
        Ok(Response::new(NodeUnprepareResourcesResponse { claims: answers.await.into_iter().collect() }))
    }
}

impl Plugin {
    /// Counts a call, and splits its outcome into a value and the text of an error.
    fn conclude<T>(
        &self,
        call: &'static str,
        claim: &Claim,
        start: Instant,
        outcome: anyhow::Result<T>,
    ) -> (Option<T>, String) {
        self.0.metrics.count_call(call, start.elapsed(), outcome.is_ok());
        outcome.map_or_else(
            |error| {
                let name = format!("{}/{}", claim.namespace, claim.name);
                tracing::warn!(claim = name, uid = claim.uid, "cannot {call}: {error:#}");
                (None, format!("{error:#}"))
            },
            |value| (Some(value), String::new()),
        )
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
