//! One address of an upstream, and how to connect to it: TLS, the protocol, and its health check.

use super::ServerAddress;
use super::errors::Errors;
use super::pin::Pins;
use super::tls::Tls;
use crate::clock::MonoTime;
use crate::config::{Origin, Scheme, Upstream};
use pingora::lb::health_check::HttpHealthCheck;
use pingora::upstreams::peer::HttpPeer;
use pingora::utils::tls::{WrappedX509, parse_x509};
use pingora::{Error, ErrorType};
use std::hash::BuildHasher;
use std::net::SocketAddr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

pub(super) struct Server {
    /// The position in the upstream's `servers` of the entry that resolved to this address.
    pub origin: usize,
    pub peer: HttpPeer,
    pub pins: Option<Pins>,
    pub check: Option<HttpHealthCheck>,
    pub errors: Mutex<Errors>,
    pub tls: Option<Tls>,
    /// An `https` server is not known to, until it has chosen HTTP/1.1 over HTTP/2.
    speaks_http1: AtomicBool,
    avoided_until: AtomicU64,
}

impl Server {
    pub fn new(config: &Upstream, origin: usize, address: ServerAddress) -> Self {
        let entry = &config.servers[origin];
        let is_tls = entry.scheme() == Scheme::Https;
        // Pingora verifies nothing if the name is empty. Only a Unix socket has none, and it has no TLS.
        let host = if let Origin::Tcp { host, .. } = entry {
            host.as_str()
        } else {
            ""
        };
        let tls_name = config.tls_name.as_deref().unwrap_or(host);
        let pins = config
            .roots
            .as_ref()
            .filter(|_| is_tls)
            .and_then(|roots| Pins::new(roots, tls_name));

        // The constructor takes only an IP address, so the real one is set afterwards.
        let mut peer = HttpPeer::new(SocketAddr::from(([0; 4], 0)), is_tls, tls_name.into());
        peer._address = address;
        // Pingora's pool does not look at the roots, so this keeps apart connections verified by other ones.
        peer.group_key =
            rapidhash::fast::GlobalState::new().hash_one((entry.scheme() as u8, &config.roots));
        if let Some(roots) = &config.roots {
            peer.options.ca = Some(
                roots
                    .iter()
                    .map(|der| WrappedX509::new(der.to_vec(), parse_x509))
                    .collect(),
            );
        }
        peer.options.total_connection_timeout = Some(config.timeouts.connect.into());
        peer.options.idle_timeout = Some(config.timeouts.reuse.into());
        match entry.scheme() {
            Scheme::Http => {}
            Scheme::Https => peer.options.set_http_version(2, 1),
            Scheme::H2c => peer.options.set_http_version(2, 2),
        }

        let check = config.health.as_ref().map(|health| {
            let host = config.host.clone().unwrap_or_else(|| entry.authority());
            let mut check = health_check(&host, &health.path, &peer);
            // A check sends nothing secret, and has no hook in which to look at a pinned certificate.
            check.peer_template.options.verify_cert = pins.is_none();
            check
        });
        Self {
            origin,
            peer,
            pins,
            check,
            errors: Mutex::default(),
            tls: is_tls.then(|| Tls::new(config, tls_name)),
            speaks_http1: (entry.scheme() == Scheme::Http).into(),
            avoided_until: 0.into(),
        }
    }

    pub fn address(&self) -> &ServerAddress {
        &self.peer._address
    }

    pub fn speaks_http1(&self) -> bool {
        self.speaks_http1.load(Relaxed)
    }

    pub fn set_speaks_http1(&self, speaks_http1: bool) {
        // Every thread reads it, so it is written only when it changes.
        if speaks_http1 != self.speaks_http1() {
            self.speaks_http1.store(speaks_http1, Relaxed);
        }
    }

    pub fn avoid_until(&self, time: MonoTime) {
        self.avoided_until.store(time.as_nanos(), Relaxed);
    }

    pub fn is_avoided(&self, now: MonoTime) -> bool {
        now.as_nanos() < self.avoided_until.load(Relaxed)
    }
}

fn health_check(host: &str, path: &str, peer: &HttpPeer) -> HttpHealthCheck {
    let mut check = HttpHealthCheck::new(host, peer.is_tls());
    // The path was checked when the file was loaded.
    let _ = check.req.set_raw_path(path.as_bytes());
    check.peer_template = peer.clone();
    check.validator = Some(Box::new(|response| match response.status.as_u16() {
        200..400 => Ok(()),
        status => Error::e_explain(ErrorType::HTTPStatus(status), "health check"),
    }));
    check
}
