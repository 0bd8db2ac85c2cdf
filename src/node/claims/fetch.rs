//! Reads ResourceClaims from the API server.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::api::ListParams;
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
