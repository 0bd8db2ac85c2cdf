//! Requests to the API server. A refusal is an answer too, since many users may see only a part of the cluster.

use std::time::Duration;

use anyhow::Result;
use http::{Request, StatusCode, header};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client, ResourceExt};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::connection::Connection;
use crate::forward;

pub const CORE: &str = "/api/v1";
pub const DRA: &str = "/apis/resource.k8s.io/v1";
/// How many nodes one command asks through the API server.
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
        // Nothing is tried again, since a refusal is a wanted answer.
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

    /// A page that comes from a node, such as a kubelet's metrics or a pod's log.
    pub async fn page(&self, path: &str) -> Answer<String> {
        self.send(Request::get(path), Vec::new(), self.timeout.min(PROXY_TIMEOUT)).await
    }

    /// A page that a pod serves only to itself.
    pub async fn page_inside(&self, pod: &Pod, port: u16, path: &str) -> Answer<String> {
        let pods = Api::<Pod>::namespaced(self.client.clone(), &pod.namespace().unwrap_or_default());
        let fetch = async {
            let forwarder = pods.portforward(&pod.name_any(), &[port]).await.map_err(|error| {
                // Only a refusal of rights keeps its code, so that the API server's 503 cannot pass for the page's.
                let refusal = self.refusal(error);
                if refusal.is_forbidden() { refusal } else { unanswered(refusal.message) }
            })?;
            match forward::get(forwarder, port, path).await {
                Ok((StatusCode::OK, page)) => Ok(page),
                Ok((status, page)) => Err(Refusal { code: Some(status.as_u16()), message: page.trim_end().into() }),
                Err(error) => Err(unanswered(error.to_string())),
            }
        };
        self.within(self.timeout.min(PROXY_TIMEOUT), fetch).await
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
        let request = request.body(body).map_err(|error| unanswered(error.to_string()))?;
        self.within(timeout, async { self.client.request_text(request).await.map_err(|error| self.refusal(error)) })
            .await
    }

    async fn within<T>(&self, timeout: Duration, request: impl Future<Output = Answer<T>>) -> Answer<T> {
        let answer = tokio::time::timeout(timeout, request).await;
        answer.unwrap_or_else(|_| Err(unanswered(format!("no answer from {} within {timeout:?}", self.server))))
    }

    fn refusal(&self, error: kube::Error) -> Refusal {
        match error {
            kube::Error::Api(status) => Refusal { code: Some(status.code), message: status.message },
            error => unanswered(format!("cannot reach {}: {}", self.server, anyhow::Error::from(error).root_cause())),
        }
    }
}

fn unanswered(message: String) -> Refusal {
    Refusal { code: None, message }
}

pub fn decode<T: DeserializeOwned>(text: &str) -> Answer<T> {
    serde_json::from_str(text).map_err(|error| unanswered(format!("unreadable answer: {error}")))
}

/// The query that selects the objects of one node, or else all.
pub fn on_node(field: &str, node: Option<&str>) -> String {
    node.map(|node| format!("fieldSelector={field}={node}")).unwrap_or_default()
}
