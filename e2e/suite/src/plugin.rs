//! A client that calls any DRA plugin as the kubelet does.

use std::path::Path;

use tonic::transport::{Channel, Endpoint};
use vramshare_api::kubelet::dra::dra_plugin_client::DraPluginClient;
use vramshare_api::kubelet::dra::{Claim, Device, NodePrepareResourcesRequest, NodeUnprepareResourcesRequest};

use crate::{Node, wait_for};

#[derive(Clone)]
pub struct Plugin(pub Channel);

impl Plugin {
    pub async fn connect(socket: &Path) -> Option<Self> {
        Endpoint::try_from(format!("unix://{}", socket.display())).unwrap().connect().await.ok().map(Self)
    }

    /// A call with no claims.
    pub async fn ping(&self) {
        DraPluginClient::new(self.0.clone())
            .node_prepare_resources(NodePrepareResourcesRequest::default())
            .await
            .unwrap();
    }

    pub async fn prepare_all(&self, claims: &[Claim]) -> Result<Vec<Result<Vec<Device>, String>>, String> {
        let request = NodePrepareResourcesRequest { claims: claims.into() };
        let response = DraPluginClient::new(self.0.clone()).node_prepare_resources(request).await;
        let mut answers = response.map_err(|status| status.to_string())?.into_inner().claims;
        assert_eq!(answers.len(), claims.len());
        let answers = claims.iter().map(|claim| answers.remove(&claim.uid).unwrap());
        Ok(answers.map(|answer| if answer.error.is_empty() { Ok(answer.devices) } else { Err(answer.error) }).collect())
    }

    pub async fn prepare(&self, claim: &Claim) -> Result<Vec<Device>, String> {
        self.prepare_all(std::slice::from_ref(claim)).await?.remove(0)
    }

    pub async fn unprepare(&self, claim: &Claim) -> Result<(), String> {
        let request = NodeUnprepareResourcesRequest { claims: vec![claim.clone()] };
        let response = DraPluginClient::new(self.0.clone()).node_unprepare_resources(request).await;
        let error =
            response.map_err(|status| status.to_string())?.into_inner().claims.remove(&claim.uid).unwrap().error;
        if error.is_empty() { Ok(()) } else { Err(error) }
    }
}

impl Node {
    /// Connects to the daemon once it listens.
    #[track_caller]
    pub fn plugin(&self) -> Plugin {
        wait_for("the daemon listens", || {
            let names = vramshare_enforce::files::names_in(&self.plugin_file("")).unwrap();
            let mut sockets = names.iter().filter(|name| name.ends_with(".sock"));
            sockets.find_map(|name| self.runtime.block_on(Plugin::connect(&self.plugin_file(name))))
        })
    }

    pub fn prepare(&self, claim: &Claim) -> Result<Vec<Device>, String> {
        let plugin = self.plugin();
        self.runtime.block_on(plugin.prepare(claim))
    }

    pub fn unprepare(&self, claim: &Claim) -> Result<(), String> {
        let plugin = self.plugin();
        self.runtime.block_on(plugin.unprepare(claim))
    }
}
