//! Forwarding through Pingora's `ProxyHttp`, which carries every kind of request.
//!
//! Pingora must own the session that it reads the request from and writes the response to. The
//! caller's connection stays with its protocol, so Pingora gets a [`Session`] that only reads and
//! writes an [`Exchange`]. [`forward`] polls Pingora, and moves bytes between that exchange and the
//! caller. It also keeps the upstream's deadlines, since Pingora has one timeout for head and body alike.

mod exchange;
mod hooks;
mod memory;
mod request;
mod session;

pub use request::Request;

use super::error::ForwardError;
use super::relay::Relay;
use crate::clock::{Clock, MonoTime};
use crate::message::{Header, Headers, lines_of};
use crate::proxy::deadline::Interrupt;
use crate::proxy::downstream::{Downstream, Next};
use crate::proxy::http1::{BadResponse, Framing, ResponseHead};
use crate::proxy::upstream::{Attempts, Balancer, Lane, MAX_ATTEMPTS};
use crate::reply::Problem;
use exchange::{Exchange, SharedExchange};
use futures_util::future::maybe_done;
use hooks::Hooks;
use memory::Buffers;
use pingora::apps::HttpServerApp;
use pingora::http::ResponseHeader;
use pingora::protocols::http::{HttpTask, ServerSession};
use pingora::proxy::HttpProxy;
use pingora::server::ShutdownWatch;
use pingora::server::configuration::ServerConf;
use session::Session;
use std::cell::OnceCell;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

struct Pingora {
    proxy: Arc<HttpProxy<Hooks>>,
    /// It never fires. The caller's protocol deals with a stop.
    shutdown: ShutdownWatch,
}

thread_local! {
    /// Each worker has its own, and so its own pools.
    static PINGORA: OnceCell<Arc<Pingora>> = const { OnceCell::new() };
}

/// Makes this thread's Pingora proxy, whose pools each keep up to `max_idle` connections.
///
/// Pingora reads the system's root certificates for it, and would panic if that first happened when
/// no descriptor was free.
pub fn prepare_thread(max_idle: usize) {
    let conf = ServerConf {
        max_retries: MAX_ATTEMPTS + 1,
        upstream_keepalive_pool_size: max_idle.min(1024),
        ..ServerConf::default()
    };
    let pingora = Pingora {
        proxy: Arc::new(pingora::proxy::http_proxy(&Arc::new(conf), Hooks)),
        shutdown: tokio::sync::watch::channel(false).1,
    };
    PINGORA.with(|own| _ = own.set(Arc::new(pingora)));
}

/// Forwards a request, and relays the response.
pub async fn forward(
    relay: &mut Relay<'_, impl Downstream>,
    mut request: Request,
    upstream: &Arc<Balancer>,
    attempts: &mut Attempts,
    now: MonoTime,
) -> Result<(), ForwardError> {
    // The window is part of the pool's key, so all the requests of a sign-in keep the narrow one.
    if request.options.lane == Lane::COMMON && !request.options.is_upgrade {
        request.options.h2_window = memory::choose_h2_window(upstream, relay.downstream.claim());
    }
    let mut buffers = Buffers::new(request.upload.read_so_far());
    let exchange = Exchange::new(
        upstream.clone(),
        std::mem::take(attempts),
        request.options,
        request.upload,
        relay.clock,
        now,
    );
    let exchange = SharedExchange::new(exchange);
    let session = Session::new(request.head, request.options, exchange.clone());
    let pingora = PINGORA.with(|own| own.get().cloned());
    let pingora = pingora.expect("only workers forward, and each has been prepared");
    let processing = pingora.proxy.process_new_http(
        ServerSession::new_custom(Box::new(session)),
        &pingora.shutdown,
    );
    let mut processing = pin!(maybe_done(
        hooks::EXCHANGE.scope(exchange.clone(), processing)
    ));
    let driven = drive(processing.as_mut(), &exchange, &mut buffers, relay).await;
    if driven.is_err() {
        // Told of the failure, Pingora cancels an HTTP/2 upstream's stream and keeps its connection.
        // It needs no wait for that. If it is not done after one poll, dropping it closes the connection.
        exchange.lock().is_abandoned = true;
        let _ = processing.poll(&mut Context::from_waker(Waker::noop()));
        *attempts = std::mem::take(&mut exchange.lock().attempts);
    }
    driven
}

/// Runs until Pingora has finished, or until the caller's side or a deadline ends the request.
async fn drive(
    mut processing: Pin<&mut impl Future>,
    exchange: &SharedExchange,
    buffers: &mut Buffers,
    relay: &mut Relay<'_, impl Downstream>,
) -> Result<(), ForwardError> {
    while let Some(tasks) =
        poll_fn(|cx| poll_tasks(cx, processing.as_mut(), exchange, buffers, relay)).await?
    {
        let mut has_ended = false;
        for task in tasks {
            let (bytes, next) = match task {
                HttpTask::Header(head, is_end) => {
                    relay_head(relay, &head, &exchange.lock().attempts)?;
                    (None, next_after(is_end && relay.has_response()))
                }
                HttpTask::Body(bytes, is_end) | HttpTask::UpgradedBody(bytes, is_end) => {
                    (bytes, next_after(is_end))
                }
                HttpTask::Trailer(Some(trailers)) => (None, Next::Trailers(trailers)),
                HttpTask::Trailer(None) | HttpTask::Done => (None, Next::End),
                HttpTask::Failed(error) => return Err(ForwardError::Pingora(error.etype)),
            };
            has_ended |= !matches!(next, Next::More);
            if has_ended || bytes.is_some() {
                relay
                    .body(bytes.as_deref().unwrap_or_default(), next)
                    .await?;
            }
        }
        if !has_ended {
            relay.flush().await?;
        }
        if relay.has_response() {
            exchange.lock().last_progress = relay.clock.now();
        }
    }
    if let Some(error) = exchange.lock().error.take() {
        return Err(error);
    }
    // When the caller closes a tunnel, Pingora finishes without an end of its own.
    if relay.has_response() && relay.downstream.wants_upgrade() {
        relay.body(&[], Next::End).await?;
    }
    if relay.is_finished() {
        Ok(())
    } else {
        Err(ForwardError::Closed)
    }
}

fn next_after(is_end: bool) -> Next {
    if is_end { Next::End } else { Next::More }
}

/// Polls Pingora and feeds it the request's body, until it has parts of the response for the caller.
/// `None` once it has finished.
fn poll_tasks(
    cx: &mut Context,
    mut processing: Pin<&mut impl Future>,
    exchange: &SharedExchange,
    buffers: &mut Buffers,
    relay: &mut Relay<'_, impl Downstream>,
) -> Poll<Result<Option<Vec<HttpTask>>, ForwardError>> {
    loop {
        ready!(buffers.poll_room(cx, relay.downstream))?;
        if processing.as_mut().poll(cx).is_ready() {
            return Poll::Ready(Ok(None));
        }
        let exchange = &mut *exchange.lock();
        // Pingora says so anew at each poll, for as long as it waits for more of the body.
        let wants_body = std::mem::take(&mut exchange.upload.is_wanted);
        buffers.note_response(&exchange.tasks, relay.downstream.claim())?;
        if !exchange.tasks.is_empty() {
            return Poll::Ready(Ok(Some(std::mem::take(&mut exchange.tasks))));
        }
        if wants_body {
            let mut piece = Vec::new();
            if relay
                .downstream
                .poll_body(cx, |bytes| piece.extend_from_slice(bytes))?
                .is_ready()
            {
                buffers.note_upload(piece.len(), relay.downstream.claim())?;
                exchange
                    .upload
                    .supply(piece.into(), relay.downstream.is_body_done());
                exchange.last_progress = relay.clock.now();
                continue;
            }
        } else if let Poll::Ready(gone) = relay.downstream.poll_gone(cx) {
            return Poll::Ready(Err(gone.into()));
        }
        let has_response = relay.has_response();
        let is_finished = relay.is_finished();
        let deadline = relay.downstream.deadline();
        let is_upload_flowing = wants_body || has_response;
        buffers.release_if_quiet(cx, exchange.last_progress, is_upload_flowing, deadline);
        let pause = deadline.proxy.bounds().pause;
        let timeout = if is_finished {
            // Only the upload is left, and an upstream that has responded may never read it.
            pause
        } else {
            exchange.timeout(has_response, wants_body, pause)
        };
        return deadline
            .poll_until(cx, exchange.last_progress + timeout)
            .map(|interrupt| match interrupt {
                Interrupt::TimedOut if wants_body && !has_response => {
                    Err(ForwardError::BadRequest(Problem::SLOW_BODY))
                }
                interrupt => Err(interrupt.into()),
            });
    }
}

fn relay_head<D: Downstream>(
    relay: &mut Relay<'_, D>,
    head: &ResponseHeader,
    attempts: &Attempts,
) -> Result<(), BadResponse> {
    let status = head.status.as_u16();
    let mut lines = lines_of(&head.headers);
    if D::KEEPS_CASE {
        // An HTTP/1 upstream's names come in their own letter case, in the same order as the map's.
        for (Header { name, .. }, (spelling, _)) in lines.iter_mut().zip(head.case_header_iter()) {
            *name = std::str::from_utf8(spelling.as_slice()).unwrap_or(name);
        }
    }
    let headers = Headers::new(&lines);
    let framing = Framing::of_response(status, relay.is_to_head, &headers)?;
    let reason = head.get_reason_phrase().unwrap_or_default();
    let head = ResponseHead {
        status,
        reason,
        headers: &headers,
        framing,
    };
    relay.head(&head, attempts)
}
