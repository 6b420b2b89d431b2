//! A caller's connection, from `accept` until it is ready for HTTP.

use super::deadline::Deadline;
use super::downstream::{self, Connection, ConnectionInfo};
use super::ledger::Eviction;
use super::listen::tls::ACME_PROTOCOL;
use super::listen::{Counted, Rejected};
use super::live::Proxy;
use super::socket::Socket;
use super::upstream::SignIn;
use crate::address::Address;
use crate::clock::Clock;
use crate::index::ListenerIndex;
use tokio::net::TcpStream;

/// A connection that has been counted, and not yet given to a worker.
pub struct Accepted {
    listener: ListenerIndex,
    counted: Counted,
}

impl Accepted {
    pub fn new(
        proxy: &'static Proxy,
        listener: ListenerIndex,
        peer: Address,
    ) -> Result<Self, Rejected> {
        let live = proxy.live();
        let settings = &live.listeners[listener];
        match settings.accept(peer, proxy.new_claim(), &live.gate, &proxy.clock) {
            Ok(counted) => Ok(Self { listener, counted }),
            Err(rejected) => {
                settings.report(&rejected, peer, &live.gate);
                Err(rejected)
            }
        }
    }

    /// What ends the connection's task if it is evicted.
    pub fn eviction(&self) -> Eviction {
        self.counted.claim.eviction()
    }

    /// Reads any PROXY header, and makes any TLS handshake. `None` if the connection ends with that.
    pub async fn open(mut self, stream: TcpStream, proxy: &'static Proxy) -> Option<Connection> {
        let opened = proxy.clock.now();
        let needs_handshake = proxy.live().listeners[self.listener].needs_handshake();
        let socket = if needs_handshake {
            // Boxed, since its state is large and a plain connection has no use for it.
            Box::pin(self.handshake(stream, proxy)).await.ok()?
        } else {
            Socket::Plain(stream)
        };
        let Counted { peer, claim } = self.counted;
        let holder = claim.holder();
        let deadline = Deadline::new(proxy, claim);
        // An ACME server has what it came for once the handshake is done.
        if socket.alpn_protocol() == Some(ACME_PROTOCOL) {
            Box::pin(downstream::close(socket, deadline)).await;
            return None;
        }
        let info = ConnectionInfo {
            peer,
            holder,
            listener: self.listener,
            is_tls: socket.is_tls(),
            opened,
            sign_in: SignIn::default(),
        };
        Some(Connection::new(socket, info, deadline))
    }

    async fn handshake(
        &mut self,
        stream: TcpStream,
        proxy: &'static Proxy,
    ) -> Result<Socket, Rejected> {
        let live = proxy.live();
        let settings = &live.listeners[self.listener];
        let socket = settings
            .handshake(stream, &mut self.counted, &live.gate, &proxy.clock)
            .await;
        if let Err(rejected) = &socket {
            settings.report(rejected, self.counted.peer, &live.gate);
        }
        socket
    }
}
