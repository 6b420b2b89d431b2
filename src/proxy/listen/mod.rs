//! A new connection, up to its first byte of HTTP: the bounds on connections, the PROXY protocol and TLS.

pub mod acme;
pub mod proxy_protocol;
mod saved_certificates;
pub mod sockets;
pub mod tls;

use super::ledger::{Claim, Part};
use super::socket::{Socket, TLS_MEMORY};
use crate::address::Address;
use crate::clock::SystemClock;
use crate::config::Listener;
use crate::gate::Gate;
use crate::observe::warn_rarely;
use crate::reply::Bound;
use proxy_protocol::read_proxy_header;
use std::io;
use tls::Acceptor;
use tokio::net::TcpStream;

/// The memory of a connection's task, and of its entries in the runtime and the ledger.
const CONNECTION_MEMORY: usize = 4 << 10;

/// A listener's settings, ready for use.
#[derive(Clone)]
pub struct ListenerSettings {
    /// What the file says.
    pub config: Listener,
    /// Its certificates, if it has `tls` or `acme`.
    pub tls: Option<Acceptor>,
}

/// Why a connection is closed before any request.
#[derive(Debug, thiserror::Error)]
pub enum Rejected {
    #[error("its peer is not in `trusted_proxies`")]
    Untrusted,
    #[error("its peer is denied or blocked, and keeps connecting")]
    Denied,
    #[error(transparent)]
    Bound(#[from] Bound),
    #[error("it did not begin with a PROXY header: {0}")]
    ProxyHeader(io::Error),
    #[error("its TLS handshake failed: {0}")]
    Tls(io::Error),
    #[error("its handshake took longer than `bounds.head_timeout`")]
    TimedOut,
}

/// A connection's peer, and what it holds.
pub struct Counted {
    pub peer: Address,
    pub claim: Claim,
}

impl ListenerSettings {
    /// Counts a new connection in an empty `claim`, if this listener takes it.
    pub(super) fn accept(
        &self,
        peer: Address,
        mut claim: Claim,
        gate: &Gate,
        clock: &SystemClock,
    ) -> Result<Counted, Rejected> {
        let needs_trust = self.config.trusted_only || self.config.proxy_protocol;
        if needs_trust && !gate.policy.server.proxies.trusted.contains(peer) {
            return Err(Rejected::Untrusted);
        }
        claim.set_holder(holder(peer, gate, clock)?);
        claim.set_idle_since(clock.roughly_now());
        self.count(&mut claim)?;
        Ok(Counted { peer, claim })
    }

    fn count(&self, claim: &mut Claim) -> Result<(), Bound> {
        let tls_memory = if self.tls.is_some() { TLS_MEMORY } else { 0 };
        claim.set(Part::Connection, 1)?;
        claim.set(Part::Socket, 1)?;
        claim.set(Part::Protocol, CONNECTION_MEMORY + tls_memory)
    }

    pub(super) fn needs_handshake(&self) -> bool {
        self.config.proxy_protocol || self.tls.is_some()
    }

    /// Reads the PROXY header and does the TLS handshake, as far as the listener has them. The
    /// connection is then counted under the address that the header names.
    pub(super) async fn handshake(
        &self,
        mut stream: TcpStream,
        counted: &mut Counted,
        gate: &Gate,
        clock: &SystemClock,
    ) -> Result<Socket, Rejected> {
        let handshake = async {
            if self.config.proxy_protocol
                && let Some(source) = read_proxy_header(&mut stream)
                    .await
                    .map_err(Rejected::ProxyHeader)?
            {
                counted.peer = source;
                let holder = holder(source, gate, clock)?;
                // It is counted afresh, so that the bounds on the new address are applied.
                counted.claim.shrink(Part::Connection, 0);
                counted.claim.shrink(Part::Protocol, 0);
                counted.claim.set_holder(holder);
                self.count(&mut counted.claim)?;
            }
            let Some(acceptor) = &self.tls else {
                return Ok(Socket::Plain(stream));
            };
            let stream = acceptor.tls.accept(stream).await.map_err(Rejected::Tls)?;
            Ok(Socket::Tls(Box::new(stream.into())))
        };
        let finished =
            tokio::time::timeout(gate.policy.bounds.head_timeout.into(), handshake).await;
        finished.unwrap_or(Err(Rejected::TimedOut))
    }

    /// Tells the operator of the causes that the file can mend. Failed handshakes are the internet's noise.
    pub(super) fn report(&self, rejected: &Rejected, peer: Address, gate: &Gate) {
        if matches!(
            rejected,
            Rejected::Untrusted | Rejected::Denied | Rejected::Bound(_)
        ) {
            gate.core.metrics.connections_refused.add(0, 1);
        }
        let listener = &self.config.address;
        // Each cause has its own line, so that one does not silence another.
        match rejected {
            Rejected::Untrusted => {
                warn_rarely!(%peer, %listener, "closed a connection: {rejected}")
            }
            Rejected::Denied => warn_rarely!(%peer, "closed a connection: {rejected}"),
            Rejected::ProxyHeader(_) => {
                warn_rarely!(%peer, %listener, "closed a connection: {rejected}")
            }
            // The ledger reports its own bounds.
            Rejected::Bound(_) | Rejected::Tls(_) | Rejected::TimedOut => {}
        }
    }
}

/// Whom a connection from `peer` is accounted to. A proxy speaks for many callers, so it is no holder.
fn holder(peer: Address, gate: &Gate, clock: &SystemClock) -> Result<Option<Address>, Rejected> {
    if gate.is_proxy(peer) {
        return Ok(None);
    }
    if gate.turns_connection_away(peer, clock) {
        return Err(Rejected::Denied);
    }
    Ok(Some(peer))
}
