//! Changing objects in one namespace.

use std::fmt::Debug;
use std::time::Duration;

use anyhow::{Result, anyhow};
use k8s_openapi::NamespaceResourceScope;
use kube::api::Patch;
use kube::core::Status;
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::{sleep, timeout};

use crate::lease::{Election, REQUEST_TIMEOUT};
use crate::metrics::Metrics;
use crate::tolerant::Tolerant;

const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// A merge patch that applies only to the version of the object on which it was decided.
pub struct Edit {
    pub name: String,
    pub version: String,
    pub patch: Value,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Outcome {
    Done,
    /// The object has changed, come or gone meanwhile.
    Overtaken,
}

pub trait Namespaced:
    Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + DeserializeOwned + Debug
{
}
impl<K: Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + DeserializeOwned + Debug> Namespaced
    for K
{
}

pub struct Writes<'a> {
    pub client: &'a Client,
    pub election: &'a Election,
    pub metrics: &'a Metrics,
    pub namespace: &'a str,
}

impl Writes<'_> {
    pub fn api<K: Namespaced>(&self) -> Api<Tolerant<K>> {
        Api::namespaced(self.client.clone(), self.namespace)
    }

    pub async fn edit<K: Namespaced>(&self, Edit { name, version, patch }: &Edit) -> Result<Outcome> {
        let (api, options, mut patch) = (self.api::<K>(), Default::default(), patch.clone());
        patch["metadata"]["resourceVersion"] = version.as_str().into();
        let (is_status, patch) = (patch.get("status").is_some(), Patch::Merge(patch));
        let request = || async {
            let stored = if is_status {
                api.patch_status(name, &options, &patch).await?.resource_version()
            } else {
                api.patch(name, &options, &patch).await?.resource_version()
            };
            // No new version will ever reach the cache.
            if stored.as_ref() == Some(version) {
                return Err(kube::Error::Api(Status::failure("admission undid the change", "").with_code(403).boxed()));
            }
            Ok(())
        };
        self.send(&format!("change {} {name}", K::kind(&())), request).await
    }

    /// Repeats a request until its outcome is known, since one that timed out may have granted something.
    pub async fn send<T, F>(&self, action: &str, request: impl Fn() -> F) -> Result<Outcome>
    where
        F: Future<Output = kube::Result<T>>,
    {
        loop {
            let permit = self.election.permit().await;
            let answer = timeout(REQUEST_TIMEOUT, request()).await.map(|answer| answer.map(drop));
            drop(permit);
            let (is_refused, cause) = match answer {
                Ok(Ok(())) => return Ok(Outcome::Done),
                Ok(Err(kube::Error::Api(status))) if matches!(status.code, 404 | 409) => return Ok(Outcome::Overtaken),
                Ok(Err(kube::Error::Api(status))) => (status.code < 500 && status.code != 429, status.message),
                Ok(Err(error)) => (false, error.to_string()),
                Err(elapsed) => (false, elapsed.to_string()),
            };
            let error = anyhow!("cannot {action} in namespace {}: {cause}", self.namespace);
            self.metrics.fail(&error);
            if is_refused {
                return Err(error);
            }
            sleep(RETRY_PAUSE).await;
        }
    }
}
