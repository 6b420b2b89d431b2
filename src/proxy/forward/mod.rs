//! Sending an admitted request to its upstream, and the response back. There are two forwarders.
//!
//! | Forwarder | Carries |
//! |---|---|
//! | [`pingora`] | every kind of request |
//! | [`express`] | most requests to an HTTP/1.1 upstream: see [`suits_express`] |
//!
//! `express` is only faster: deleting it would lose no feature. Both get their headers from
//! [`write_request_headers`], choose servers by [`Attempts`], and give the response to a [`Relay`].
//! Neither knows the caller's protocol.

mod error;
mod express;
mod pingora;
mod relay;

pub use self::express::close_expired_connections;

use super::body::{BufferedBody, MAX_SMALL_BODY, release_body};
use super::downstream::Downstream;
use super::http1::encode::put_request_line;
use super::ledger::Claim;
use super::live::Live;
use super::upstream::{Attempts, Balancer, Lane};
use crate::config::max_descriptors;
use crate::gate::Admitted;
use crate::message::{Field, HeaderList, HeaderSink, Name, Put, Request};
use crate::reply::Bound;
use error::ForwardError;
use relay::Relay;
use std::sync::Arc;

/// The memory of a request in flight beside its message: its ticket and its upstream connection, and
/// over HTTP/2 its task.
const REQUEST_MEMORY: usize = 5 << 10;
/// The idle upstream connections of all the threads' pools of one kind may have this fraction of the
/// descriptors. There are three kinds, and they must fit into the reserve of an eighth.
const DESCRIPTORS_PER_IDLE_CONNECTION: usize = 32;

/// Sets up the calling thread's pools. `threads` is the number of workers.
pub fn prepare_thread(threads: usize) {
    let max_idle = max_descriptors() / DESCRIPTORS_PER_IDLE_CONNECTION / threads;
    express::prepare_thread(max_idle.max(1));
    pingora::prepare_thread(max_idle.max(1));
}

/// An admitted request, as its upstream is to get it.
pub struct Outbound {
    live: Arc<Live>,
    admitted: Admitted,
    is_head: bool,
    is_idempotent: bool,
    message: Message,
}

enum Message {
    /// The head and what has been read of the body, in HTTP/1.1.
    Express(Vec<u8>),
    Pingora(Box<Result<pingora::Request, ForwardError>>),
}

impl Message {
    /// Claims what forwarding takes, in place of the head as it arrived.
    #[inline(always)]
    fn claim(&self, upstream: &Balancer, claim: &mut Claim) -> Result<(), Bound> {
        let memory = match self {
            Self::Express(bytes) => {
                release_body(claim);
                bytes.capacity() + upstream.tls_memory()
            }
            Self::Pingora(request) => Result::as_ref(request).map_or(0, |request| request.memory),
        };
        claim.set_forwarding(REQUEST_MEMORY + memory)
    }
}

impl Outbound {
    /// Chooses the forwarder, and writes the request for it. `body` is what has been read so far.
    #[inline(always)]
    pub fn new(
        live: Arc<Live>,
        admitted: Admitted,
        request: &Request,
        body: BufferedBody,
        lane: Lane,
        downstream: &impl Downstream,
    ) -> Self {
        let upstream = live.upstream_of(&admitted);
        let buffered = body.as_ref();
        let length = if downstream.is_body_done() {
            Some(buffered.len() as u64)
        } else {
            downstream.declared_length()
        };
        let is_upgrade = downstream.wants_upgrade();
        let is_express = live.gate.policy.server.express
            && suits_express(request, buffered, lane, upstream, downstream);
        let message = if is_express {
            let mut bytes = Vec::with_capacity(1024 + buffered.len());
            put_request_line(&mut bytes, request.method, admitted.target(request));
            write_request_headers(request, &admitted, upstream, length, is_upgrade, &mut bytes);
            bytes.put("\r\n").put(buffered);
            Message::Express(bytes)
        } else {
            let mut headers = HeaderList::with_capacity(24, 1024);
            write_request_headers(
                request,
                &admitted,
                upstream,
                length,
                is_upgrade,
                &mut headers,
            );
            let target = admitted.target(request);
            Message::Pingora(Box::new(pingora::Request::new(
                request, target, headers, body, lane, downstream,
            )))
        };
        Self {
            is_head: request.method == "HEAD",
            is_idempotent: request.is_idempotent(),
            live,
            admitted,
            message,
        }
    }

    /// Forwards the request. If that fails, the caller gets a reply, or sees its response cut short.
    #[expect(
        clippy::manual_async_fn,
        reason = "an `async fn` would hold its arguments twice"
    )]
    pub fn forward(self, downstream: &mut impl Downstream) -> impl Future<Output = ()> {
        async move {
            let upstream = self.live.upstream_of(&self.admitted);
            let now = self.admitted.now();
            let mut relay = Relay::new(downstream, self.admitted, upstream, self.is_head);
            let mut attempts = Attempts::new(self.is_idempotent);
            let claimed = self.message.claim(upstream, relay.downstream.claim());
            let forwarded = match self.message {
                _ if let Err(bound) = claimed => Err(bound.into()),
                Message::Express(bytes) => {
                    express::forward(&mut relay, bytes, upstream, &mut attempts, now).await
                }
                // Boxed, since its state is large and would otherwise be part of every connection's task.
                Message::Pingora(request) => match *request {
                    Ok(request) => {
                        Box::pin(pingora::forward(
                            &mut relay,
                            request,
                            upstream,
                            &mut attempts,
                            now,
                        ))
                        .await
                    }
                    Err(error) => Err(error),
                },
            };
            if let Err(error) = forwarded {
                Box::pin(relay.fail(error, &attempts)).await;
            }
        }
    }
}

/// `buffered` is what has been read of the body.
#[inline(always)]
fn suits_express(
    request: &Request,
    buffered: &[u8],
    lane: Lane,
    upstream: &Balancer,
    downstream: &impl Downstream,
) -> bool {
    // All the requests of a sign-in must share one connection, and so one forwarder.
    if lane != Lane::COMMON || buffered.len() > MAX_SMALL_BODY {
        return false;
    }
    // An upgrade is HTTP/1.1 whatever the server would prefer.
    if downstream.wants_upgrade() {
        return downstream.is_body_done();
    }
    if request.is_grpc() {
        return upstream.is_plain && downstream.is_body_done();
    }
    // Pingora keeps a short body that is still arriving, so that it can send the request again.
    let is_long = |length| length > MAX_SMALL_BODY as u64;
    let body_suits = downstream.is_body_done() || downstream.declared_length().is_some_and(is_long);
    body_suits && upstream.speaks_http1()
}

/// The head is always written afresh, so the upstream reads only what was understood here.
/// `length` is that of the body, if it is known.
#[inline(always)]
fn write_request_headers(
    request: &Request,
    admitted: &Admitted,
    upstream: &Balancer,
    length: Option<u64>,
    is_upgrade: bool,
    out: &mut impl HeaderSink,
) {
    out.add(Name::Host, upstream.host_for(request));
    admitted.write_request_headers(request, out);
    if let Some(length) = length
        && (request.has_body || request.headers.has(Field::ContentLength))
    {
        out.add_number(Name::ContentLength, length);
    }
    if is_upgrade {
        let protocols: Vec<_> = request.upgrades().collect();
        out.add(Name::Connection, "Upgrade");
        out.add(Name::Upgrade, protocols.join(&b", "[..]));
    }
}
