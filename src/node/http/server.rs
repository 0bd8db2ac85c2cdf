//! Who gets which page.
//!
//! | Port | Anyone | With a token | From inside the daemon's pod |
//! |---|---|---|---|
//! | plain | the probes | | the probes in full, usage and metrics |
//! | TLS | | metrics | |

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Json, Router};
use kube::Client;
use tokio::sync::Mutex;
use vramshare_api::report::{Problem, USAGE_PATH};

use super::connections::Peer;
use super::pages::{Pages, for_anyone};
use super::ports;
use crate::config::ServiceOptions;

/// The sockets are tried no more often, so that a flood of probes does not become a flood of the kubelet's socket.
const SOCKET_CHECK_PACE: Duration = Duration::from_millis(100);

struct Server {
    pages: Pages,
    metrics_port: u16,
    /// The last check of the sockets, and when it ended.
    broken_sockets: Mutex<Option<(Instant, Vec<Problem>)>>,
}

type Shared = State<Arc<Server>>;

/// Gives the future that serves both ports.
pub fn bind(
    pages: Pages,
    client: Client,
    options: &ServiceOptions,
) -> Result<impl Future<Output = Result<()>> + use<>> {
    let server = Arc::new(Server { pages, metrics_port: options.metrics_port, broken_sockets: Mutex::default() });
    let router = Router::new()
        .route("/livez", get(livez))
        .route("/readyz", get(readyz))
        .route(USAGE_PATH, get(local_usage))
        .with_state(server.clone());
    ports::bind(router, Box::new(move || server.pages.metrics()), client, options)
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
    if peer.is_local {
        Json(server.pages.usage()).into_response()
    } else {
        ports::refusal_for_strangers(server.metrics_port)
    }
}
