//! Talking to the API server.

use std::fmt::Debug;
use std::hash::{BuildHasher, RandomState};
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

/// From half of [`RETRY_PAUSE`] to one and a half, so that the nodes of a cluster do not all come back at once.
pub fn retry_pause() -> Duration {
    let percent = 50 + RandomState::new().hash_one(()) % 100;
    RETRY_PAUSE * percent as u32 / 100
}

/// kube's own client leaves Nagle's algorithm on, which costs every new connection 40 ms.
pub async fn connect() -> Result<Client> {
    let config = Config::infer().await?;
    let mut tcp = HttpConnector::new();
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
pub async fn ask_api<T>(timeout: Duration, request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    let answer = tokio::time::timeout(timeout, request).await;
    match answer.with_context(|| format!("the API server did not answer within {timeout:?}"))? {
        Err(kube::Error::Api(status)) => bail!("the API server says: {}", status.message),
        answer => answer.context("the API server cannot be reached"),
    }
}

/// A watch that outlasts errors. kube's own backoff grows to a minute, for which it would hold the kill switch back.
pub fn watch_stream<K>(api: Api<K>, fields: &str) -> BoxStream<'static, watcher::Event<K>>
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let resource = api.resource_url().to_owned();
    let events = watcher(api, watcher::Config::default().fields(fields).any_semantic());
    let pause_after_error = move |event: watcher::Result<_>| {
        let resource = resource.clone();
        async move {
            if let Err(error) = &event {
                tracing::warn!("cannot watch {resource}: {error}");
                tokio::time::sleep(retry_pause()).await;
            }
            event.ok()
        }
    };
    events.filter_map(pause_after_error).boxed()
}

pub enum WriteOutcome {
    Accepted,
    Refused(Box<kube::core::Status>),
    /// The API server is down, slow or overloaded.
    Unavailable,
}

pub async fn write_api<T>(request: impl Future<Output = kube::Result<T>>) -> WriteOutcome {
    match tokio::time::timeout(API_TIMEOUT, request).await {
        Ok(Ok(_)) => WriteOutcome::Accepted,
        Ok(Err(kube::Error::Api(refusal))) if refusal.code < 500 && refusal.code != 429 => {
            WriteOutcome::Refused(refusal)
        }
        _ => WriteOutcome::Unavailable,
    }
}
