//! Asks the API server about ResourceClaims and the pods that wait for them.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::api::{ListParams, ObjectMeta, PostParams};
use kube::{Api, Client, ResourceExt};
use tokio::sync::Semaphore;

use crate::client::{API_TIMEOUT, ask_api};

/// Each request in flight needs a connection, and a TLS handshake takes longer than waiting for one.
const MAX_IN_FLIGHT: usize = 8;

#[derive(Clone)]
pub struct Fetcher {
    client: Client,
    turns: Arc<Semaphore>,
}

impl Fetcher {
    pub fn new(client: Client) -> Self {
        Self { client, turns: Arc::new(Semaphore::new(MAX_IN_FLIGHT)) }
    }

    /// `None` if the claim is gone, even where another has taken its name.
    pub async fn get(
        &self,
        namespace: &str,
        name: &str,
        uid: &str,
        timeout: Duration,
    ) -> Result<Option<ResourceClaim>> {
        let api = Api::<ResourceClaim>::namespaced(self.client.clone(), namespace);
        let get = async {
            let _turn = self.turns.acquire().await;
            api.get_opt(name).await
        };
        let claim = ask_api(timeout, get).await?;
        Ok(claim.filter(|claim| claim.metadata.uid.as_deref() == Some(uid)))
    }

    /// Whether a pod on this node is being deleted, or is gone. In doubt it is not.
    ///
    /// This is a dry run of a write, whose answer is the pod. Admission can confine that to our node, as it cannot a read.
    pub async fn is_leaving(&self, namespace: &str, name: &str, uid: &str) -> bool {
        let api = Api::<Pod>::namespaced(self.client.clone(), namespace);
        let metadata = ObjectMeta { name: Some(name.into()), uid: Some(uid.into()), ..Default::default() };
        let (pod, dry_run) =
            (Pod { metadata, ..Default::default() }, PostParams { dry_run: true, field_manager: None });
        match tokio::time::timeout(API_TIMEOUT, api.replace_status(name, &dry_run, &pod)).await {
            Ok(Ok(pod)) => pod.metadata.deletion_timestamp.is_some(),
            Ok(Err(kube::Error::Api(status))) => status.is_not_found(),
            Ok(Err(_)) | Err(_) => false,
        }
    }

    /// Those of the claims that still exist, by UID. This lists the whole cluster's, since none can be selected by UID.
    pub async fn find(&self, uids: &BTreeSet<String>) -> Result<HashMap<String, ResourceClaim>> {
        let api = Api::<ResourceClaim>::all(self.client.clone());
        let mut page = ListParams::default().limit(500);
        let mut found = HashMap::new();
        loop {
            let list = ask_api(API_TIMEOUT, api.list(&page)).await?;
            for claim in list.items {
                if let Some(uid) = claim.uid().filter(|uid| uids.contains(uid)) {
                    found.insert(uid, claim);
                }
            }
            page.continue_token = list.metadata.continue_.filter(|token| !token.is_empty());
            if page.continue_token.is_none() {
                return Ok(found);
            }
        }
    }
}
