//! Requests to the API server. A refusal is an answer too, since many users may see only a part of the cluster.

use std::time::Duration;

use anyhow::Result;
use http::{Request, header};
use kube::Client;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::connection::Connection;

pub const CORE: &str = "/api/v1";
pub const DRA: &str = "/apis/resource.k8s.io/v1";
/// How many nodes one command asks through the API server's proxy.
pub const MAX_PROXIED_NODES: usize = 50;
/// The longest wait for a node, so that a dead one does not hold up the report on the others.
const PROXY_TIMEOUT: Duration = Duration::from_secs(5);

pub type Answer<T> = Result<T, Refusal>;

#[derive(Clone, Debug)]
pub struct Refusal {
    /// The HTTP status, if there was one.
    pub code: Option<u16>,
    pub message: String,
}

impl Refusal {
    pub fn is_forbidden(&self) -> bool {
        self.code == Some(403)
    }

    pub fn is_not_found(&self) -> bool {
        self.code == Some(404)
    }

    /// Says that `action`, such as "list nodes", did not work.
    pub fn of(&self, action: &str) -> String {
        if self.is_forbidden() { format!("you may not {action}") } else { format!("cannot {action}: {self}") }
    }
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.message.fmt(formatter)
    }
}

impl std::error::Error for Refusal {}

/// The part of an object's metadata that is worth decoding thousands of times.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Metadata {
    pub name: String,
    pub namespace: String,
    pub uid: String,
}

pub struct Cluster {
    client: Client,
    server: String,
    timeout: Duration,
    pub namespace: String,
}

impl Cluster {
    pub async fn connect(connection: &Connection) -> Result<Self> {
        let mut config = connection.config().await.map_err(|error| anyhow::anyhow!("{error}"))?;
        if let Some(user) = &connection.user {
            config.auth_info.impersonate = Some(user.clone());
            config.auth_info.impersonate_groups = Some(connection.groups.clone());
        }
        // Nothing is tried again, since the 503 of a daemon that is not ready is a wanted answer.
        config.default_retry = false;
        Ok(Self {
            server: config.cluster_url.to_string().trim_end_matches('/').into(),
            timeout: connection.request_timeout,
            namespace: connection.namespace.clone().unwrap_or_else(|| config.default_namespace.clone()),
            client: Client::try_from(config).map_err(|error| anyhow::anyhow!("cannot use the kubeconfig: {error}"))?,
        })
    }

    /// The path of a collection in the chosen namespace.
    pub fn namespaced(&self, group: &str, resource: &str) -> String {
        format!("{group}/namespaces/{}/{resource}", self.namespace)
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Answer<T> {
        decode(&self.send(Request::get(path), Vec::new(), self.timeout).await?)
    }

    /// `query` holds any selectors.
    pub async fn list<T: DeserializeOwned>(&self, path: &str, query: &str) -> Answer<Vec<T>> {
        self.list_as("application/json", path, query).await
    }

    /// Lists only names, which spares the server from sending whole objects.
    pub async fn names(&self, path: &str, query: &str) -> Answer<Vec<String>> {
        #[derive(Deserialize)]
        struct Named {
            metadata: Metadata,
        }
        let format = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";
        let objects: Vec<Named> = self.list_as(format, path, query).await?;
        Ok(objects.into_iter().map(|object| object.metadata.name).collect())
    }

    /// What the server would store. It stores nothing.
    pub async fn dry_run(&self, path: &str, object: &Value) -> Answer<Value> {
        self.create(&format!("{path}?dryRun=All"), object).await
    }

    pub async fn create(&self, path: &str, object: &Value) -> Answer<Value> {
        let request = Request::post(path).header(header::CONTENT_TYPE, "application/json");
        decode(&self.send(request, object.to_string().into(), self.timeout).await?)
    }

    pub async fn delete(&self, path: &str) -> Answer<()> {
        self.send(Request::delete(path), Vec::new(), self.timeout).await.map(drop)
    }

    /// A page of a pod or a kubelet, through the API server's proxy.
    pub async fn page(&self, path: &str) -> Answer<String> {
        self.send(Request::get(path), Vec::new(), self.timeout.min(PROXY_TIMEOUT)).await
    }

    /// Asks for version 0, which is served from the watch cache, in one piece and without a read of etcd.
    async fn list_as<T: DeserializeOwned>(&self, format: &str, path: &str, query: &str) -> Answer<Vec<T>> {
        #[derive(Deserialize)]
        struct List<T> {
            items: Option<Vec<T>>,
        }
        let request = Request::get(format!("{path}?resourceVersion=0&{query}")).header(header::ACCEPT, format);
        let list: List<T> = decode(&self.send(request, Vec::new(), self.timeout).await?)?;
        Ok(list.items.unwrap_or_default())
    }

    async fn send(&self, request: http::request::Builder, body: Vec<u8>, timeout: Duration) -> Answer<String> {
        let unanswered = |message| Refusal { code: None, message };
        let request = request.body(body).map_err(|error| unanswered(error.to_string()))?;
        let Ok(response) = tokio::time::timeout(timeout, self.client.request_text(request)).await else {
            return Err(unanswered(format!("no answer from {} within {timeout:?}", self.server)));
        };
        match response {
            Ok(text) => Ok(text),
            Err(kube::Error::Api(status)) => Err(Refusal { code: Some(status.code), message: status.message }),
            Err(error) => {
                let error = anyhow::Error::from(error);
                Err(unanswered(format!("cannot reach {}: {}", self.server, error.root_cause())))
            }
        }
    }
}

pub fn decode<T: DeserializeOwned>(text: &str) -> Answer<T> {
    serde_json::from_str(text).map_err(|error| Refusal { code: None, message: format!("unreadable answer: {error}") })
}

/// The query that selects the objects of one node, or else all.
pub fn on_node(field: &str, node: Option<&str>) -> String {
    node.map(|node| format!("fieldSelector={field}={node}")).unwrap_or_default()
}
