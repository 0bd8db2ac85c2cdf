//! TLS for the metrics port, so that no token crosses the network in clear.

use std::sync::Arc;

use anyhow::Result;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::pki_types::PrivatePkcs8KeyDer;

/// With a new self-signed certificate, whose key never leaves memory.
pub fn acceptor() -> Result<TlsAcceptor> {
    let identity = rcgen::generate_simple_self_signed(["vramshare".to_owned()])?;
    let key = PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der());
    #[expect(deprecated, reason = "kube's client uses ring, and a second provider would only add weight")]
    let provider = tokio_rustls::rustls::crypto::ring::default_provider();
    let config = ServerConfig::builder_with_provider(Arc::new(provider))
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![identity.cert.der().clone()], key.into())?;
    Ok(Arc::new(config).into())
}
