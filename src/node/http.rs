//! Probes, metrics, and the usage page that `kubectl vram top` reads.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::routing::get;
use axum::{Json, Router};
use tokio::net::{TcpListener, UnixStream};
use vramshare_api::report::{ContainerUsage, GpuUsage, NodeUsage, USAGE_PATH};
use vramshare_enforce::holder::Holder;

use crate::daemon::Node;
use crate::gpus::Gpu;
use crate::kubelet;
use crate::offer::Offer;

type Shared = State<(Arc<Node>, [PathBuf; 2])>;

/// Binds the port, and returns the future that serves it.
pub async fn serve(node: Arc<Node>, sockets: [PathBuf; 2]) -> Result<impl Future<Output = std::io::Result<()>>> {
    let port = node.options.http_port;
    let addresses =
        [IpAddr::from(Ipv6Addr::UNSPECIFIED), Ipv4Addr::UNSPECIFIED.into()].map(|ip| SocketAddr::new(ip, port));
    let listener = TcpListener::bind(&addresses[..]).await.with_context(|| format!("cannot listen on port {port}"))?;
    let metrics = async |State((node, _)): Shared| {
        (
            [(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")],
            node.metrics.encode(&usage(&node)),
        )
    };
    let router = Router::new()
        .route("/livez", get(async |state: Shared| answer(obstacles_to_serving(&state).await)))
        .route(
            "/readyz",
            get(async |state: Shared| answer([obstacles_to_serving(&state).await, state.0.0.problems()].concat())),
        )
        .route("/metrics", get(metrics))
        .route(USAGE_PATH, get(async |State((node, _)): Shared| Json(usage(&node))))
        .with_state((node, sockets));
    Ok(axum::serve(listener, router).into_future())
}

/// Only what a restart can mend. Without NVML or the API server the daemon must live on, to serve unprepare.
async fn obstacles_to_serving(State((node, sockets)): &Shared) -> Vec<String> {
    let mut obstacles = Vec::from_iter(node.problem(kubelet::TOPIC));
    for socket in sockets {
        obstacles.extend(UnixStream::connect(socket).await.err().map(|error| format!("{}: {error}", socket.display())));
    }
    obstacles
}

fn answer(mut problems: Vec<String>) -> (StatusCode, String) {
    problems.sort();
    problems.dedup();
    if problems.is_empty() {
        (StatusCode::OK, "ok\n".into())
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, problems.join("\n") + "\n")
    }
}

fn usage(node: &Node) -> NodeUsage {
    let (inventory, settings, holds) =
        (node.inventory.borrow().clone(), node.settings.borrow().clone(), node.holds.borrow().clone());
    let readings = node.readings.lock().unwrap();
    let gpu_usage = |gpu: &Gpu| {
        let (hold, reading) = (holds.get(&gpu.uuid).copied().unwrap_or_default(), readings.get(&gpu.uuid));
        let (offer, usage) =
            (Offer::new(gpu, &settings.policy, hold, true), reading.and_then(|reading| reading.usage.as_ref()));
        let container = |(position, holder): (usize, &Holder)| ContainerUsage {
            namespace: holder.container.namespace.clone(),
            pod: holder.container.pod.clone(),
            container: holder.container.name.clone(),
            claims: holder.parts.iter().map(|part| part.claim.clone()).collect(),
            bounds: vramshare_api::Bounds { request: holder.request(), limit: holder.limit() },
            ceiling: holder.ceiling(),
            used: usage.map(|usage| usage.by_holder[position]),
        };
        GpuUsage {
            uuid: gpu.uuid.clone(),
            mode: offer.mode,
            mode_reason: offer.mode_reason,
            whole_reason: offer.whole_reason.clone(),
            fault: offer.fault,
            capacity: offer.capacity,
            reserved: offer.capacity.filter(|_| hold.exclusive > 0).unwrap_or(hold.reserved),
            shares: hold.shared + hold.exclusive,
            max_shares: if offer.whole_reason.is_some() { 1 } else { offer.max_shares },
            used: usage.map(|usage| usage.total),
            // A container with the whole GPU is no holder, and would pass for a stranger.
            unexplained: usage.filter(|_| hold.unlimited == 0).and_then(|usage| usage.unexplained),
            unexplained_pinned: usage.filter(|_| hold.unlimited == 0).map(|usage| usage.foreign),
            containers: reading
                .iter()
                .flat_map(|reading| &reading.holders.running)
                .enumerate()
                .map(container)
                .collect(),
        }
    };
    NodeUsage { gpus: inventory.found.gpus.iter().map(gpu_usage).collect(), problems: Vec::new() }
}
