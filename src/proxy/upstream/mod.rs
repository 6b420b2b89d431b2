//! Load balancing: an upstream's addresses, their health, and which to try next.

mod attempts;
mod errors;
mod health;
mod lane;
mod pin;
mod server;
mod tls;

pub(super) use attempts::{Attempts, MAX_ATTEMPTS, NoServer};
pub use errors::LastError;
pub(super) use lane::{Lane, SignIn};
pub(super) use pingora::protocols::l4::socket::SocketAddr as ServerAddress;

use crate::clock::{MonoTime, SECOND, Span};
use crate::config::{Origin, Scheme, Upstream};
use crate::lock;
use crate::message::Request;
use crate::observe::warn_rarely;
use crate::proxy::socket::{Socket, TLS_MEMORY};
use crate::reply::UpstreamError;
use health::Servers;
use pin::Pins;
use pingora::lb::selection::RoundRobin;
use pingora::lb::{Backend, Backends, LoadBalancer};
use pingora::upstreams::peer::HttpPeer;
use server::Server;
use std::hash::BuildHasher;
use std::io;
use std::sync::Arc;
use std::time::Duration;
use tokio::net::TcpStream;

/// The system's resolver does not say how long an address holds.
const RESOLVE_INTERVAL: Duration = Duration::from_secs(5);
const RESOLVE_RETRY: Duration = Duration::from_secs(1);
/// How long a server that took no connection is tried last.
const AVOID_FOR: Span = SECOND.times(3);

/// How one of an upstream's servers is doing.
pub struct ServerHealth {
    /// Where it listens.
    pub address: String,
    /// `None` if it has no health check and is not being left out, so that nothing is known.
    pub is_healthy: Option<bool>,
    /// Its failed attempts in about the last minute.
    pub recent_errors: u64,
    /// Its latest failed attempt or health check.
    pub last_error: Option<LastError>,
}

/// Chooses among the servers of one upstream.
pub struct Balancer {
    /// What the file says.
    pub config: Upstream,
    /// Whether every server speaks plain HTTP/1.1.
    pub(super) is_plain: bool,
    /// A hash of all that decides how its servers are verified. It is zero if it is plain.
    pub(super) security: u64,
    /// The `Host` for a request that has none.
    fallback_host: String,
    servers: Servers,
    rotation: LoadBalancer<RoundRobin>,
}

impl Balancer {
    /// It has no address until [`Self::resolve`] has run.
    pub fn new(config: Upstream) -> Self {
        let servers = Servers::default();
        let mut rotation = LoadBalancer::from_backends(Backends::new(Box::new(servers.clone())));
        rotation.set_health_check(Box::new(servers.clone()));
        let is_plain = config
            .servers
            .iter()
            .all(|origin| origin.scheme() == Scheme::Http);
        let origins = config.servers.iter();
        let origins: Vec<_> = origins
            .map(|origin| (origin.scheme() as u8, origin.authority()))
            .collect();
        let settings = (origins, &config.tls_name, &config.roots);
        let hash = rapidhash::quality::GlobalState::new().hash_one(settings);
        Self {
            is_plain,
            security: if is_plain { 0 } else { hash },
            fallback_host: config.servers[0].authority(),
            config,
            servers,
            rotation,
        }
    }

    /// Looks up the servers' names, and says whether all resolved. One that does not keeps its addresses.
    pub async fn resolve(&self) -> bool {
        let lookups = futures_util::future::join_all(self.config.servers.iter().map(look_up)).await;
        let previous = self.servers.0.load_full();
        let mut servers = Vec::new();
        for (origin, lookup) in lookups.iter().enumerate() {
            let known = previous.iter().filter(|server| server.origin == origin);
            let addresses = match lookup {
                Ok(addresses) => addresses,
                Err(error) => {
                    let name = self.config.servers[origin].authority();
                    warn_rarely!(
                        upstream = self.config.name,
                        "cannot resolve {name}: {error}"
                    );
                    servers.extend(known.cloned());
                    continue;
                }
            };
            for address in addresses {
                let kept = known
                    .clone()
                    .find(|server| server.address() == address)
                    .cloned();
                servers.push(kept.unwrap_or_else(|| {
                    Arc::new(Server::new(&self.config, origin, address.clone()))
                }));
            }
        }
        self.servers.0.store(Arc::new(servers));
        self.rotation.update().await.is_ok() && lookups.iter().all(Result::is_ok)
    }

    /// Resolves names and checks health for as long as it is polled.
    pub async fn run_upkeep(&self, mut is_resolved: bool) {
        let resolving = async {
            loop {
                tokio::time::sleep(if is_resolved {
                    RESOLVE_INTERVAL
                } else {
                    RESOLVE_RETRY
                })
                .await;
                is_resolved = self.resolve().await;
            }
        };
        let checking = async {
            let Some(health) = &self.config.health else {
                return;
            };
            loop {
                self.rotation.backends().run_health_check(true).await;
                tokio::time::sleep(health.every.into()).await;
            }
        };
        tokio::join!(resolving, checking);
    }

    /// How each server is doing.
    pub fn health(&self, now: MonoTime) -> Vec<ServerHealth> {
        let backends = self.rotation.backends();
        let health_of = |backend: &Backend| {
            let server = self.servers.at(&backend.addr)?;
            let is_fit = backends.ready(backend) && !server.is_avoided(now);
            let errors = lock(&server.errors);
            Some(ServerHealth {
                address: backend.addr.to_string(),
                is_healthy: (server.check.is_some() || !is_fit).then_some(is_fit),
                recent_errors: errors.recent(now),
                last_error: errors.last,
            })
        };
        backends
            .get_backend()
            .iter()
            .filter_map(health_of)
            .collect()
    }

    /// Whether it has servers, and all of them are failing their health checks.
    fn is_all_unhealthy(&self) -> bool {
        let backends = self.rotation.backends();
        let all = backends.get_backend();
        !all.is_empty() && !all.iter().any(|backend| backends.ready(backend))
    }

    /// The `Host` that the upstream gets.
    pub(super) fn host_for<'a>(&'a self, request: &Request<'a>) -> &'a [u8] {
        match &self.config.host {
            Some(host) => host.as_bytes(),
            None if request.host.is_empty() => self.fallback_host.as_bytes(),
            None => request.host,
        }
    }

    /// Whether every server is known to speak HTTP/1.1, and not to prefer HTTP/2.
    pub(super) fn speaks_http1(&self) -> bool {
        self.is_plain
            || self
                .servers
                .0
                .load()
                .iter()
                .all(|server| server.speaks_http1())
    }

    /// What TLS may add to the memory of one of its connections.
    pub(super) fn tls_memory(&self) -> usize {
        if self.is_plain { 0 } else { TLS_MEMORY }
    }

    /// Makes the TLS handshake on a new connection to that address, if its server needs one.
    pub(super) async fn secure(
        &self,
        address: &ServerAddress,
        stream: TcpStream,
    ) -> io::Result<Socket> {
        if self.is_plain {
            return Ok(Socket::Plain(stream));
        }
        let server = self.servers.at(address);
        let server =
            server.ok_or_else(|| io::Error::other("its name no longer has that address"))?;
        let Some(tls) = &server.tls else {
            return Ok(Socket::Plain(stream));
        };
        let secured = tls.handshake(stream).await;
        if secured.is_err() {
            // It may have given up HTTP/1.1. Pingora finds that out with the next request.
            server.set_speaks_http1(false);
        }
        secured
    }

    /// How Pingora is to connect to that address. `None` if a lookup has just dropped the address.
    pub(super) fn peer(&self, address: &ServerAddress) -> Option<HttpPeer> {
        let server = self.servers.at(address)?;
        let mut peer = server.peer.clone();
        // Pingora's pool keeps connections apart by this setting.
        peer.options.verify_cert = !server.pins.as_ref().is_some_and(Pins::is_in_use);
        Some(peer)
    }

    /// After a failed handshake with `peer`: switches to checking the server's own certificate, if
    /// `ca_file` has it, and says whether that is worth another try.
    pub(super) fn fall_back_on_pins(&self, peer: &HttpPeer) -> bool {
        let Some(server) = self.servers.at(&peer._address) else {
            return false;
        };
        let Some(pins) = &server.pins else {
            return false;
        };
        if peer.options.verify_cert {
            pins.set_in_use(true);
        }
        peer.options.verify_cert
    }

    /// Whether a connection that Pingora has not verified leads to the right server.
    pub(super) fn accepts_pinned(&self, peer: &HttpPeer, certificate_hash: &[u8]) -> bool {
        let Some(server) = self.servers.at(&peer._address) else {
            return false;
        };
        let Some(pins) = &server.pins else {
            return false;
        };
        let is_accepted = pins.accepts(certificate_hash);
        pins.set_in_use(is_accepted);
        is_accepted
    }

    /// The next healthy server that has not been tried. If none is healthy, any is better than certain failure.
    fn pick(
        &self,
        tried: &[(ServerAddress, UpstreamError)],
        lane: Lane,
        now: MonoTime,
    ) -> Option<ServerAddress> {
        let was_tried = |address: &ServerAddress| tried.iter().any(|(other, _)| other == address);
        let servers = self.servers.0.load();
        if servers.len() > 1 {
            // Each round asks less of a server than the last.
            for (needs_health, may_be_avoided) in [(true, false), (true, true), (false, false)] {
                let accepts = |backend: &Backend, is_healthy: bool| {
                    (is_healthy || !needs_health)
                        && !was_tried(&backend.addr)
                        && (may_be_avoided || !self.is_avoided(&backend.addr, now))
                };
                if let Some(address) = self.rotate(lane, servers.len(), accepts) {
                    return Some(address);
                }
            }
        }
        servers
            .iter()
            .map(|server| server.address())
            .find(|address| !was_tried(address))
            .cloned()
    }

    /// The next server that `accepts` takes, given whether it is healthy.
    fn rotate(
        &self,
        lane: Lane,
        servers: usize,
        accepts: impl Fn(&Backend, bool) -> bool,
    ) -> Option<ServerAddress> {
        if lane == Lane::COMMON {
            return Some(self.rotation.select_with(b"", 4 * servers, accepts)?.addr);
        }
        // A sign-in takes several requests, which must all reach one server.
        let backends = self.rotation.backends();
        let all = backends.get_backend();
        let fit: Vec<_> = all
            .iter()
            .filter(|backend| accepts(backend, backends.ready(backend)))
            .collect();
        let position = (lane.key() as usize).checked_rem(fit.len())?;
        Some(fit[position].addr.clone())
    }

    fn count_error(&self, address: &ServerAddress, error: UpstreamError, now: MonoTime) {
        if let Some(server) = self.servers.at(address) {
            lock(&server.errors).add_attempt(error, now);
        }
    }

    fn avoid(&self, address: &ServerAddress, now: MonoTime) {
        if let Some(server) = self.servers.at(address) {
            server.avoid_until(now + AVOID_FOR);
        }
    }

    fn is_avoided(&self, address: &ServerAddress, now: MonoTime) -> bool {
        self.servers
            .0
            .load()
            .iter()
            .any(|server| server.is_avoided(now) && server.address() == address)
    }
}

async fn look_up(origin: &Origin) -> io::Result<Vec<ServerAddress>> {
    match origin {
        Origin::Tcp { host, port, .. } => {
            let addresses = tokio::net::lookup_host((host.as_str(), *port)).await?;
            Ok(addresses.map(ServerAddress::Inet).collect())
        }
        Origin::Unix(path) => {
            let address = std::os::unix::net::SocketAddr::from_pathname(path)?;
            Ok(vec![ServerAddress::Unix(address)])
        }
    }
}
