//! TLS to a server, for the express path. It speaks HTTP/1.1 only.

use crate::config::Upstream;
use crate::proxy::socket::Socket;
use crate::trust::Verifier;
use rustls::ClientConfig;
use rustls::pki_types::{CertificateDer, ServerName};
use std::io;
use std::sync::{Arc, LazyLock};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

/// Reading the system's roots takes milliseconds, so all upstreams share the result.
static WITH_SYSTEM_ROOTS: LazyLock<Result<Arc<ClientConfig>, String>> =
    LazyLock::new(|| config(None));

pub(super) struct Tls {
    /// If it is an error, so is each handshake. The error may be that there is no root at all.
    config: Result<Arc<ClientConfig>, String>,
    name: String,
}

impl Tls {
    /// `name` is the one that the server's certificate must have.
    pub fn new(upstream: &Upstream, name: &str) -> Self {
        let config = match &upstream.roots {
            Some(roots) => config(Some(roots)),
            None => WITH_SYSTEM_ROOTS.clone(),
        };
        let name = name.into();
        Self { config, name }
    }

    pub async fn handshake(&self, stream: TcpStream) -> io::Result<Socket> {
        let connector = TlsConnector::from(self.config.clone().map_err(io::Error::other)?);
        let name = ServerName::try_from(self.name.clone()).map_err(io::Error::other)?;
        let stream = connector.connect(name, stream).await?;
        Ok(Socket::Tls(Box::new(stream.into())))
    }
}

fn config(roots: Option<&[CertificateDer<'static>]>) -> Result<Arc<ClientConfig>, String> {
    let builder = Verifier::new(roots, Vec::new()).and_then(|verifier| Ok(verifier.into_client()?));
    let mut config = builder
        .map_err(|error| error.to_string())?
        .with_no_client_auth();
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(Arc::new(config))
}
