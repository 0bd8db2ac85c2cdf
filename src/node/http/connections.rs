//! Bounds what peers can hold of a port, and shares it fairly among them.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use hyper::Request;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::JoinHandle;
use tower::ServiceExt;

const MAX_CONNECTIONS: usize = 64;
/// A burst overflows the default of 128, and the kernel then drops a probe's first packets too.
const BACKLOG: u32 = 4096;
/// Longer than a probe or a scrape waits by default.
const LIFETIME: Duration = Duration::from_secs(15);
/// For a request's line and headers. No body is ever read.
const MAX_HEAD_BYTES: usize = 16 << 10;
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

/// Who sent a request. Handlers find it among the request's extensions.
#[derive(Clone, Copy)]
pub struct Peer {
    pub address: IpAddr,
    /// It is inside the daemon's own pod, as a port-forward is.
    pub is_local: bool,
}

impl Peer {
    fn new(remote: IpAddr, own: IpAddr) -> Self {
        // Both ends count, since a service mesh's sidecar relays strangers from a loopback address.
        let is_local = [remote, own].iter().all(|end| end.to_canonical().is_loopback());
        Self { address: remote.to_canonical(), is_local }
    }
}

/// On IPv6 and IPv4, or on IPv4 where the node lacks the other.
pub fn listen(port: u16) -> Result<TcpListener> {
    let on = |socket: io::Result<TcpSocket>, address: IpAddr| {
        let socket = socket?;
        socket.set_reuseaddr(true)?;
        socket.bind((address, port).into())?;
        socket.listen(BACKLOG)
    };
    on(TcpSocket::new_v6(), Ipv6Addr::UNSPECIFIED.into())
        .or_else(|_| on(TcpSocket::new_v4(), Ipv4Addr::UNSPECIFIED.into()))
        .with_context(|| format!("cannot listen on port {port}"))
}

/// Runs `handle` for each connection. None is turned away: when the port is full, the greediest peer loses its oldest.
pub async fn accept_all<F>(listener: TcpListener, handle: impl Fn(TcpStream, Peer) -> F) -> Result<()>
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    let mut open: Vec<(IpAddr, JoinHandle<()>)> = Vec::new();
    loop {
        let (stream, remote) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                tracing::debug!("cannot accept a connection: {error}");
                tokio::time::sleep(PAUSE_AFTER_ERROR).await;
                continue;
            }
        };
        let Ok(own) = stream.local_addr() else { continue };
        let peer = Peer::new(remote.ip(), own.ip());
        let connection = tokio::time::timeout(LIFETIME, handle(stream, peer));
        open.retain(|(_, task)| !task.is_finished());
        // How it ends is not logged, since a peer could fill the log.
        open.push((peer.address, tokio::spawn(async { drop(connection.await) })));
        if open.len() > MAX_CONNECTIONS {
            let (_, task) = open.remove(oldest_of_the_greediest(open.iter().map(|(address, _)| *address)));
            task.abort();
            // Its descriptor is closed only once it has ended.
            let _ = task.await;
        }
    }
}

/// `peers` has an entry for each connection, oldest first.
fn oldest_of_the_greediest(mut peers: impl Iterator<Item = IpAddr> + Clone) -> usize {
    let mut counts: HashMap<IpAddr, usize> = HashMap::new();
    peers.clone().for_each(|peer| *counts.entry(peer).or_default() += 1);
    let most = counts.values().max();
    peers.position(|peer| counts.get(&peer) == most).unwrap_or_default()
}

/// Answers one request, so that the bounds on connections are bounds on requests too.
pub async fn answer(stream: impl AsyncRead + AsyncWrite + Unpin, peer: Peer, router: Router) -> Result<()> {
    let service = router.map_request(move |mut request: Request<_>| {
        request.extensions_mut().insert(peer);
        request
    });
    let connection = http1::Builder::new()
        .keep_alive(false)
        .max_buf_size(MAX_HEAD_BYTES)
        .serve_connection(TokioIo::new(stream), TowerToHyperService::new(service));
    Ok(connection.await?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_greediest_peer_loses_its_oldest_connection() {
        for (peers, index) in [(&[1, 2, 2, 3, 2][..], 1), (&[1, 2, 3], 0), (&[1, 2, 3, 3, 2], 1)] {
            assert_eq!(oldest_of_the_greediest(peers.iter().map(|&last| IpAddr::from([10, 0, 0, last]))), index);
        }
    }

    #[test]
    fn only_a_connection_from_and_to_loopback_is_local() {
        for (remote, own, is_local) in [
            ("127.0.0.1", "127.0.0.1", true),
            ("::ffff:127.0.0.1", "::ffff:127.0.0.1", true),
            ("::1", "::1", true),
            ("127.0.0.6", "10.0.0.2", false),
            ("10.0.0.3", "127.0.0.1", false),
        ] {
            assert_eq!(Peer::new(remote.parse().unwrap(), own.parse().unwrap()).is_local, is_local, "{remote} {own}");
        }
    }
}
