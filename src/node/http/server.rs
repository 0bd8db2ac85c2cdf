//! Who gets which page.
//!
//! | Port | Anyone | With a token | From inside the daemon's pod |
//! |---|---|---|---|
//! | plain | the probes | | the probes in full, usage and metrics |
//! | TLS | | metrics | |

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Json, Router};
use kube::Client;
use tokio::sync::Mutex;
use vramshare_api::report::{Problem, USAGE_PATH};

use super::connections::{Peer, accept_all, answer, listen};
use super::pages::{Pages, for_anyone};
use super::readers::{METRICS_PATH, Readers, Verdict, review};
use super::tls;
use crate::config::RunOptions;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
/// The sockets are tried no more often, so that a flood of probes does not become a flood of the kubelet's socket.
const SOCKET_CHECK_PACE: Duration = Duration::from_millis(100);

struct Server {
    pages: Pages,
    client: Client,
    readers: Readers,
    metrics_port: u16,
    /// The last check of the sockets, and when it ended.
    broken_sockets: Mutex<Option<(Instant, Vec<Problem>)>>,
}

type Shared = State<Arc<Server>>;

/// Gives the future that serves both ports.
pub fn bind(pages: Pages, client: Client, options: &RunOptions) -> Result<impl Future<Output = Result<()>> + use<>> {
    let &RunOptions { http_port, metrics_port, .. } = options;
    let server = Server { pages, client, readers: Readers::default(), metrics_port, broken_sockets: Mutex::default() };
    let server = Arc::new(server);

    let router = Router::new()
        .route("/livez", get(livez))
        .route("/readyz", get(readyz))
        .route(METRICS_PATH, get(local_metrics))
        .route(USAGE_PATH, get(local_usage))
        .with_state(server.clone());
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
    async fn broken_sockets(&self) -> Vec<Problem> {
        let mut last = self.broken_sockets.lock().await;
        if let Some((checked, problems)) = &*last
            && checked.elapsed() < SOCKET_CHECK_PACE
        {
            return problems.clone();
        }
        let problems = self.pages.broken_sockets().await;
        *last = Some((Instant::now(), problems.clone()));
        problems
    }

    fn metrics(&self) -> Response {
        ([(header::CONTENT_TYPE, OPEN_METRICS)], self.pages.metrics()).into_response()
    }

    fn refusal_for_strangers(&self) -> Response {
        let port = self.metrics_port;
        let message =
            format!("use `kubectl vram top`, or scrape {METRICS_PATH} over HTTPS on port {port} with a token\n");
        (StatusCode::FORBIDDEN, message).into_response()
    }
}

async fn livez(State(server): Shared, Extension(peer): Extension<Peer>) -> Response {
    probe(&server.pages.liveness(server.broken_sockets().await), peer)
}

async fn readyz(State(server): Shared, Extension(peer): Extension<Peer>) -> Response {
    probe(&server.pages.readiness(server.broken_sockets().await), peer)
}

fn probe(problems: &[Problem], peer: Peer) -> Response {
    if problems.is_empty() {
        return "ok\n".into_response();
    }
    let line = |problem: &Problem| (if peer.is_local { problem.message.clone() } else { for_anyone(problem) }) + "\n";
    (StatusCode::SERVICE_UNAVAILABLE, problems.iter().map(line).collect::<String>()).into_response()
}

async fn local_usage(State(server): Shared, Extension(peer): Extension<Peer>) -> Response {
    if peer.is_local { Json(server.pages.usage()).into_response() } else { server.refusal_for_strangers() }
}

async fn local_metrics(State(server): Shared, Extension(peer): Extension<Peer>) -> Response {
    if peer.is_local { server.metrics() } else { server.refusal_for_strangers() }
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
