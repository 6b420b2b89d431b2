//! What Pingora calls as it forwards: which server to use, and whether to try again.

use super::exchange::SharedExchange;
use super::request::UNFORWARDABLE;
use crate::clock::Clock;
use crate::proxy::forward::error::ForwardError;
use crate::proxy::upstream::{Lane, NoServer};
use crate::reply::UpstreamError;
use async_trait::async_trait;
use http::{Version, header};
use pingora::http::RequestHeader;
use pingora::modules::http::HttpModules;
use pingora::protocols::Digest;
use pingora::proxy::{FailToProxy, ProxyHttp, Session};
use pingora::upstreams::peer::{HttpPeer, HttpUpstreamRequestPolicy};
use pingora::{Error, ErrorSource, ErrorType, Result};
use std::os::fd::RawFd;

/// The most requests on one HTTP/2 connection, unless the server allows fewer.
const MAX_H2_STREAMS: u32 = 100;

tokio::task_local! {
    /// `new_ctx` takes no argument, so the request's state reaches it this way.
    pub static EXCHANGE: SharedExchange;
}

pub struct Hooks;

#[async_trait]
impl ProxyHttp for Hooks {
    type CTX = SharedExchange;

    fn new_ctx(&self) -> SharedExchange {
        EXCHANGE.get()
    }

    /// The default would set up compression for each request.
    fn init_downstream_modules(&self, _: &mut HttpModules) {}

    async fn upstream_peer(
        &self,
        _: &mut Session,
        exchange: &mut SharedExchange,
    ) -> Result<Box<HttpPeer>> {
        let exchange = &mut *exchange.lock();
        let options = exchange.options;
        if options.has_body {
            exchange.upload.repeat_empty_end();
        }
        exchange.is_connected = false;
        exchange.last_progress = exchange.clock.now();
        let address =
            exchange
                .attempts
                .next_server(&exchange.upstream, options.lane, exchange.last_progress);
        let mut peer = match address.and_then(|address| {
            exchange
                .upstream
                .peer(address)
                .ok_or(NoServer(UpstreamError::NoServer))
        }) {
            Ok(peer) => peer,
            Err(cause) => {
                exchange.error = Some(cause.into());
                return Err(Error::new_up(ErrorType::ConnectNoRoute));
            }
        };
        // Pingora shares a connection only among peers with the same key.
        peer.group_key ^= options.lane.key() ^ u64::from(options.h2_window);
        peer.options.h2_stream_window_size = Some(options.h2_window);
        // With room for all its streams' windows, a connection lets no slow caller stall the others.
        // A long body cannot be sent again if the server retires the connection, so it shares none.
        // The number is part of the pool's key, so it must be the same for each request of a sign-in.
        let streams = if options.has_long_body || options.lane != Lane::COMMON {
            1
        } else {
            MAX_H2_STREAMS
        };
        peer.options.max_h2_streams = streams as usize;
        peer.options.h2_connection_window_size = Some(streams * options.h2_window);
        // An upgrade gets a new connection too. On a reused one, Pingora may see the 101 before it has
        // sent the end of the request, and would then take that end for the end of the tunnel.
        if exchange.attempts.is_resend() || options.is_upgrade {
            peer.group_key ^= rand::random::<u64>();
        }
        // Neither a tunnel nor a connection-bound sign-in works over HTTP/2, but gRPC needs it.
        let is_signing_in = options.lane != Lane::COMMON && peer.is_tls() && !options.is_grpc;
        if options.is_upgrade || is_signing_in {
            peer.options.set_http_version(1, 1);
        }
        // The head was written afresh, so it has nothing that Pingora would need to remove.
        peer.options.http_upstream_request_policy = HttpUpstreamRequestPolicy::preserve();
        Ok(Box::new(peer))
    }

    async fn connected_to_upstream(
        &self,
        _: &mut Session,
        _is_reused: bool,
        peer: &HttpPeer,
        _: RawFd,
        digest: Option<&Digest>,
        exchange: &mut SharedExchange,
    ) -> Result<()> {
        let exchange = &mut *exchange.lock();
        let now = exchange.clock.now();
        let tls = digest.and_then(|digest| digest.ssl_digest.as_ref());
        let certificate_hash = tls.map_or(&[][..], |tls| &tls.cert_digest);
        if !peer.options.verify_cert && !exchange.upstream.accepts_pinned(peer, certificate_hash) {
            let cause = "its certificate is not the one in `ca_file`";
            exchange.attempts.failed_to_connect(
                &exchange.upstream,
                UpstreamError::TlsFailed,
                &cause,
                now,
            );
            return Error::e_explain(ErrorType::InvalidCert, cause);
        }
        exchange.is_connected = true;
        exchange.attempts.connected();
        exchange.last_progress = now;
        Ok(())
    }

    /// gRPC servers insist on `TE: trailers`. Trailers from an HTTP/1.1 upstream never arrive, so it
    /// is not asked for them.
    async fn upstream_request_filter(
        &self,
        _: &mut Session,
        head: &mut RequestHeader,
        exchange: &mut SharedExchange,
    ) -> Result<()> {
        let mut exchange = exchange.lock();
        let is_http2 = head.version == Version::HTTP_2;
        exchange.shares_connection = is_http2 && !exchange.options.has_long_body;
        // Only these requests leave the choice of protocol to the server.
        if !exchange.options.is_upgrade && exchange.options.lane == Lane::COMMON {
            exchange
                .attempts
                .note_protocol(&exchange.upstream, is_http2);
        }
        if is_http2 && exchange.options.takes_trailers {
            head.insert_header(header::TE, "trailers")?;
        }
        Ok(())
    }

    /// Nothing was sent, so any request may go on to the next server.
    fn fail_to_connect(
        &self,
        _: &mut Session,
        peer: &HttpPeer,
        exchange: &mut SharedExchange,
        mut error: Box<Error>,
    ) -> Box<Error> {
        let exchange = &mut *exchange.lock();
        error.set_retry(true);
        if error.etype == ErrorType::TLSHandshakeFailure
            && exchange.upstream.fall_back_on_pins(peer)
        {
            return error;
        }
        let now = exchange.clock.now();
        exchange
            .attempts
            .failed_to_connect(&exchange.upstream, (&error.etype).into(), &error, now);
        error
    }

    fn error_while_proxy(
        &self,
        _: &HttpPeer,
        _: &mut Session,
        mut error: Box<Error>,
        exchange: &mut SharedExchange,
        was_reused: bool,
    ) -> Box<Error> {
        // This comes from `connected_to_upstream`, before anything was sent.
        if error.etype == ErrorType::InvalidCert {
            error.set_retry(true);
            return error;
        }
        let mut exchange = exchange.lock();
        error.retry.decide_reuse(was_reused);
        let write_failed =
            error.etype == ErrorType::WriteError && error.esource == ErrorSource::Upstream;
        let was_closed = error.retry() || write_failed;
        let can_resend = !exchange.is_abandoned
            && exchange.upload.can_be_resent()
            && exchange.attempts.has_tries_left();
        let may_resend =
            was_unprocessed(&error) || (was_closed && exchange.attempts.resend(was_reused));
        error.set_retry(can_resend && may_resend);
        error
    }

    /// Only notes the cause. The caller's side writes the reply.
    async fn fail_to_proxy(
        &self,
        _: &mut Session,
        error: &Error,
        exchange: &mut SharedExchange,
    ) -> FailToProxy {
        let cause = match (&error.esource, &error.etype) {
            (ErrorSource::Downstream, ErrorType::InvalidHTTPHeader) => {
                ForwardError::BadRequest(UNFORWARDABLE)
            }
            (_, kind) => ForwardError::Pingora(kind.clone()),
        };
        exchange.lock().error.get_or_insert(cause);
        FailToProxy {
            error_code: 0,
            can_reuse_downstream: false,
        }
    }

    fn suppress_error_log(&self, _: &Session, _: &SharedExchange, _: &Error) -> bool {
        true
    }
}

/// Whether an HTTP/2 server has said that it did nothing with the request. Any method may then be sent
/// again (RFC 9113 section 8.7). This is usual when a server retires a connection that many requests share.
fn was_unprocessed(error: &Error) -> bool {
    let Some(cause) = error.root_cause().downcast_ref::<h2::Error>() else {
        return false;
    };
    let is_retired = cause.is_go_away() && cause.reason() == Some(h2::Reason::NO_ERROR);
    let is_refused = cause.is_reset() && cause.reason() == Some(h2::Reason::REFUSED_STREAM);
    cause.is_remote() && (is_retired || is_refused)
}
