//! Fetches a page from inside a pod, through a port-forward.

use anyhow::{Context, Result, anyhow};
use http::{Request, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use hyper_util::rt::TokioIo;
use kube::api::Portforwarder;

/// Far more than a daemon ever says.
const MAX_PAGE_BYTES: usize = 16 << 20;

pub async fn get(mut forwarder: Portforwarder, port: u16, path: &str) -> Result<(StatusCode, String)> {
    let stream = forwarder.take_stream(port).context("the port is not forwarded")?;
    let failure = forwarder.take_error(port).context("the port is not forwarded")?;
    let request = Request::get(path).header(header::HOST, "localhost").body(String::new())?;
    let fetch = async {
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        let (head, body) = sender.send_request(request).await?.into_parts();
        let body = Limited::new(body, MAX_PAGE_BYTES).collect().await.map_err(anyhow::Error::from_boxed)?;
        Ok((head.status, String::from_utf8_lossy(&body.to_bytes()).into()))
    };
    let page: Result<_> = fetch.await;
    forwarder.abort();
    match page {
        Ok(page) => Ok(page),
        // The node's own words, such as "connection refused", say more than a stream that ended.
        Err(error) => Err(failure.await.map_or(error, |message| anyhow!(message))),
    }
}
