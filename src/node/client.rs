//! Talking to the API server.

use std::fmt::Debug;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::stream::{BoxStream, StreamExt};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::ConfigExt;
use kube::client::retry::RetryPolicy;
use kube::runtime::watcher;
use kube::{Api, Client, Config, Resource};
use serde::de::DeserializeOwned;
use tower::{BoxError, ServiceBuilder};

pub const API_TIMEOUT: Duration = Duration::from_secs(10);
pub const RETRY_PAUSE: Duration = Duration::from_secs(2);

/// kube's own client leaves Nagle's algorithm on, which costs every new connection 40 ms.
pub async fn connect() -> Result<Client> {
    let (config, mut tcp) = (Config::infer().await?, HttpConnector::new());
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    // A watch on a connection that died silently would hold the kill switch back for minutes.
    tcp.set_keepalive(Some(API_TIMEOUT));
    tcp.set_keepalive_interval(Some(RETRY_PAUSE));
    tcp.set_keepalive_retries(Some(5));
    tcp.set_connect_timeout(Some(API_TIMEOUT));
    let http = hyper_util::client::legacy::Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .build(config.rustls_https_connector_with_connector(tcp)?);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .retry(RetryPolicy::server_retry())
        .option_layer(config.auth_layer()?)
        .map_err(BoxError::from)
        .service(http);
    Ok(Client::new(service, config.default_namespace))
}

/// Bounds a request, since a frozen API server keeps connections open.
pub async fn ask_api<T>(patience: Duration, request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    let answer = tokio::time::timeout(patience, request).await;
    match answer.with_context(|| format!("the API server did not answer within {patience:?}"))? {
        Err(kube::Error::Api(status)) => bail!("the API server says: {}", status.message),
        answer => answer.context("the API server cannot be reached"),
    }
}

/// A watch that outlasts errors.
pub fn watch_stream<K>(api: Api<K>, fields: &str) -> BoxStream<'static, watcher::Event<K>>
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let resource = api.resource_url().to_owned();
    let events = watcher(api, watcher::Config::default().fields(fields).any_semantic());
    let pause_after_error = move |event: watcher::Result<_>| {
        let event = event.inspect_err(|error| tracing::warn!("cannot watch {resource}: {error}")).ok();
        async move {
            if event.is_none() {
                tokio::time::sleep(RETRY_PAUSE).await;
            }
            event
        }
    };
    events.filter_map(pause_after_error).boxed()
}

/// Makes a write. `None` means that it is worth trying again; otherwise the API server has accepted or refused it.
pub async fn write_api<T>(
    request: impl Future<Output = kube::Result<T>>,
) -> Option<Result<T, Box<kube::core::Status>>> {
    match tokio::time::timeout(API_TIMEOUT, request).await.ok()? {
        Err(kube::Error::Api(refusal)) if refusal.code < 500 && refusal.code != 429 => Some(Err(refusal)),
        answer => answer.ok().map(Ok),
    }
}
