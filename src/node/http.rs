//! Probes, metrics, and the usage page that `kubectl vram` reads.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use anyhow::{Context, Result};
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use axum::{Json, Router};
use tokio::net::{TcpListener, UnixStream};
use tokio::sync::watch;
use vramshare_api::report::{NodeUsage, Problem, ProblemKind, USAGE_PATH};
use vramshare_core::claims::Claims;

use crate::inputs::snapshot::Inputs;
use crate::outputs::metrics::Metrics;
use crate::outputs::usage::{self, Readings};
use crate::readiness::{Problems, Registration};
use crate::sockets::Sockets;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub struct Pages {
    pub inputs: Inputs,
    pub claims: watch::Receiver<Claims>,
    pub readings: Readings,
    pub metrics: Arc<Metrics>,
    pub problems: Problems,
    pub registration: watch::Receiver<Registration>,
    pub sharing_is_served: watch::Receiver<bool>,
    pub sockets: Sockets,
}

type Shared = State<Arc<Pages>>;

impl Pages {
    /// Gives the future that serves the port.
    pub async fn bind(self, port: u16) -> Result<impl Future<Output = Result<()>>> {
        let addresses = [SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)), (Ipv4Addr::UNSPECIFIED, port).into()];
        let listener = TcpListener::bind(&addresses[..]).await;
        let listener = listener.with_context(|| format!("cannot listen on port {port}"))?;
        let router = Router::new()
            .route("/livez", get(livez))
            .route("/readyz", get(readyz))
            .route("/metrics", get(metrics))
            .route(USAGE_PATH, get(async |State(pages): Shared| Json(pages.usage())))
            .with_state(Arc::new(self));
        Ok(async { Ok(axum::serve(listener, router).await?) })
    }

    fn usage(&self) -> NodeUsage {
        let sharing_is_served = *self.sharing_is_served.borrow();
        let gpus = usage::gpus(&self.inputs.snapshot(), &self.claims.borrow(), &self.readings, sharing_is_served);
        NodeUsage { gpus, problems: self.problems() }
    }

    fn problems(&self) -> Vec<Problem> {
        let mut problems = self.inputs.problems();
        problems.extend(self.registration.borrow().problem());
        problems.extend(self.problems.list());
        problems
    }

    async fn broken_sockets(&self) -> Vec<Problem> {
        let mut sockets = vec![&self.sockets.dra];
        if *self.registration.borrow() != Registration::StandingBy {
            sockets.push(&self.sockets.registration);
        }
        let mut problems = Vec::new();
        for socket in sockets {
            if let Err(error) = UnixStream::connect(&socket.path).await {
                let message = format!("{}: {error}", socket.path.display());
                problems.push(Problem { kind: ProblemKind::Kubelet, message });
            }
        }
        problems
    }
}

/// Fails only for what a restart can repair. Without NVML or the API server the daemon must live on, to serve unprepare.
async fn livez(State(pages): Shared) -> impl IntoResponse {
    let mut problems = pages.broken_sockets().await;
    let registration = pages.registration.borrow().clone();
    if registration != Registration::StandingBy {
        problems.extend(registration.problem());
    }
    answer(&problems)
}

async fn readyz(State(pages): Shared) -> impl IntoResponse {
    answer(&[pages.broken_sockets().await, pages.problems()].concat())
}

async fn metrics(State(pages): Shared) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, OPEN_METRICS)], pages.metrics.encode(&pages.usage()))
}

fn answer(problems: &[Problem]) -> (StatusCode, String) {
    if problems.is_empty() {
        return (StatusCode::OK, "ok\n".into());
    }
    (StatusCode::SERVICE_UNAVAILABLE, problems.iter().map(|problem| format!("{}\n", problem.message)).collect())
}
