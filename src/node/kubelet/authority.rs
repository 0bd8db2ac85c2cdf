//! When it registers a plugin, the kubelet sends the socket's percent-encoded path as `:authority`. The h2 crate resets
//! such a request before any of our code sees it, so that header is taken out on the way in.

use anyhow::{Result, anyhow, ensure};
use loona_hpack::{Decoder, Encoder};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream, copy, duplex, split};
use tokio::net::UnixStream;

const PREFACE_BYTES: u64 = 24;
const MAX_FRAME_BYTES: usize = 16384;
const HEADERS: u8 = 0x1;
const END_STREAM: u8 = 0x1;
const END_HEADERS: u8 = 0x4;

pub fn without_authority(mut socket: UnixStream) -> DuplexStream {
    let (ours, servers) = duplex(MAX_FRAME_BYTES);
    tokio::spawn(async move {
        let ((from_client, mut to_client), (mut from_server, to_server)) = (socket.split(), split(ours));
        tokio::select! {
            Err(error) = forward_frames(from_client, to_server) => tracing::debug!("a registration connection ended: {error}"),
            _ = copy(&mut from_server, &mut to_client) => {}
        }
    });
    servers
}

/// Runs until the connection fails or ends.
async fn forward_frames(mut client: impl AsyncRead + Unpin, mut server: impl AsyncWrite + Unpin) -> Result<()> {
    copy(&mut (&mut client).take(PREFACE_BYTES), &mut server).await?;
    let (mut decoder, mut encoder) = (Decoder::new(), Encoder::new());
    loop {
        let mut head = [0; 9];
        client.read_exact(&mut head).await?;
        let [length @ .., kind, flags, _, _, _, _] = head;
        let mut payload = vec![0; u32::from_be_bytes([0, length[0], length[1], length[2]]) as usize];
        client.read_exact(&mut payload).await?;
        if kind == HEADERS {
            ensure!(flags & !END_STREAM == END_HEADERS, "padded or split headers, which the kubelet never sends");
            let headers = decoder.decode(&payload).map_err(|error| anyhow!("{error}"))?;
            payload = encoder.encode(
                headers.iter().map(|(name, value)| (&name[..], &value[..])).filter(|(name, _)| name != b":authority"),
            );
            head[..3].copy_from_slice(&(payload.len() as u32).to_be_bytes()[1..]);
        }
        server.write_all(&[&head[..], &payload].concat()).await?;
    }
}
