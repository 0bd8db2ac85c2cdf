//! The two ports of the daemon and of the controller, and who gets the metrics on each.

use std::sync::Arc;

use anyhow::{Context, Result};
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Router};
use kube::Client;

use super::connections::{Peer, accept_all, answer, listen};
use super::readers::{METRICS_PATH, Readers, Verdict, review};
use super::tls;
use crate::config::ServiceOptions;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Page = Box<dyn Fn() -> String + Send + Sync>;

struct Server {
    metrics: Page,
    client: Client,
    readers: Readers,
    metrics_port: u16,
}

type Shared = State<Arc<Server>>;

/// Gives the future that serves both ports. `router` has the plain port's other pages.
pub fn bind(
    router: Router,
    metrics: Page,
    client: Client,
    options: &ServiceOptions,
) -> Result<impl Future<Output = Result<()>> + use<>> {
    let &ServiceOptions { http_port, metrics_port, .. } = options;
    let server = Arc::new(Server { metrics, client, readers: Readers::default(), metrics_port });

    let router = router.route(METRICS_PATH, get(local_metrics).with_state(server.clone()));
    let plain = accept_all(listen(http_port)?, move |stream, peer| answer(stream, peer, router.clone()));

    let router = Router::new().route(METRICS_PATH, get(reviewed_metrics)).with_state(server);
    let acceptor = tls::acceptor().context("cannot make a certificate")?;
    let secure = accept_all(listen(metrics_port)?, move |stream, peer| {
        let (handshake, router) = (acceptor.accept(stream), router.clone());
        async move { answer(handshake.await?, peer, router).await }
    });
    Ok(async { tokio::try_join!(plain, secure).map(drop) })
}

impl Server {
    fn metrics(&self) -> Response {
        ([(header::CONTENT_TYPE, OPEN_METRICS)], (self.metrics)()).into_response()
    }
}

pub fn refusal_for_strangers(port: u16) -> Response {
    let message = format!("use `kubectl vram top`, or scrape {METRICS_PATH} over HTTPS on port {port} with a token\n");
    (StatusCode::FORBIDDEN, message).into_response()
}

async fn local_metrics(State(server): Shared, Extension(peer): Extension<Peer>) -> Response {
    if peer.is_local { server.metrics() } else { refusal_for_strangers(server.metrics_port) }
}

async fn reviewed_metrics(State(server): Shared, Extension(peer): Extension<Peer>, headers: HeaderMap) -> Response {
    let verdict = match bearer_token(&headers) {
        Some(token) => server.readers.judge(token, peer.address, review(&server.client, token)).await,
        None => Verdict::Unauthenticated,
    };
    match verdict {
        Verdict::Allowed => server.metrics(),
        Verdict::Unauthenticated => {
            let message = "send a bearer token that the API server accepts\n";
            (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Bearer")], message).into_response()
        }
        Verdict::Forbidden => {
            (StatusCode::FORBIDDEN, "bind the token's user to the ClusterRole vramshare-metrics-reader\n")
                .into_response()
        }
        Verdict::Throttled => {
            (StatusCode::TOO_MANY_REQUESTS, "too many unknown tokens from this address; try later\n").into_response()
        }
        Verdict::Undecided => {
            (StatusCode::SERVICE_UNAVAILABLE, "the token cannot be reviewed; see the daemon's log\n").into_response()
        }
    }
}

fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    Some(token.trim()).filter(|token| scheme.eq_ignore_ascii_case("bearer") && !token.is_empty())
}
