//! Forwarding through Pingora's `ProxyHttp`, which carries every kind of request.
//!
//! Pingora has one timeout for an answer's head and body alike, and none for an HTTP/2 caller's
//! body, so [`run`] keeps the deadlines itself.

use super::Proxy;
use super::framing::Framing;
use super::head::Manner;
use super::heads::Answer;
use super::maps::{MapEdits, lines_of, response_parts};
use super::upstream::{Attempts, Balancer, MOST_ATTEMPTS, ServerAddress};
use super::watch::{Interrupt, Watch};
use crate::clock::{Clock, Nanos, SECOND};
use crate::gate::Ticket;
use crate::message::Headers;
use crate::reply::{Problem, Reply};
use async_trait::async_trait;
use bytes::Bytes;
use http::header;
use pingora::apps::HttpServerApp;
use pingora::http::ResponseHeader;
use pingora::modules::http::HttpModules;
use pingora::protocols::Digest;
use pingora::protocols::http::ServerSession;
use pingora::proxy::{FailToProxy, HttpProxy, ProxyHttp, Session};
use pingora::server::ShutdownWatch;
use pingora::server::configuration::ServerConf;
use pingora::upstreams::peer::HttpPeer;
use pingora::{Error, ErrorSource, ErrorType, Result};
use std::future::poll_fn;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll};

thread_local! {
    /// Each worker has its own, and so its own pool.
    static PINGORA: (Arc<HttpProxy<Forwarder>>, ShutdownWatch) = {
        let conf = ServerConf { max_retries: MOST_ATTEMPTS + 1, upstream_keepalive_pool_size: 1024, ..ServerConf::default() };
        (Arc::new(pingora::proxy::http_proxy(&Arc::new(conf), Forwarder)), tokio::sync::watch::channel(false).1)
    };
}

/// Makes this thread's proxy now. Pingora reads the system's roots for it, and panics if it has no
/// descriptor to do so with.
pub fn prepare() {
    PINGORA.with(|_| {});
}

tokio::task_local! {
    static EXCHANGE: Exchange;
}

/// One admitted request, as Pingora's hooks and [`run`] both see it.
#[derive(Clone)]
pub struct Exchange(Arc<Mutex<State>>);

pub struct State {
    proxy: &'static Proxy,
    /// It is given up as soon as the answer is whole.
    ticket: Option<Box<Ticket>>,
    upstream: Arc<Balancer>,
    attempts: Attempts,
    /// `None` for an HTTP/2 caller.
    manner: Option<Manner>,
    /// An HTTP/2 body that the gate has read, to send in place of the start that Pingora kept.
    pub body: Option<Bytes>,
    /// How long the request's body may pause; `None` once it has ended.
    pause: Option<Nanos>,
    progress: Nanos,
    /// The upstream's socket, while Pingora is waiting on it for a head.
    socket: Option<RawFd>,
    /// For an HTTP/1 caller: the heads to send in place of the next that Pingora writes, and how many those are.
    pub heads: Vec<u8>,
    pub heads_to_replace: usize,
    pub is_answered: bool,
    pub is_tunnel: bool,
    pub problem: Option<Problem>,
}

impl Exchange {
    pub fn new(
        proxy: &'static Proxy,
        ticket: Box<Ticket>,
        upstream: &Arc<Balancer>,
        manner: Option<Manner>,
        is_idempotent: bool,
        is_sending: bool,
    ) -> Self {
        let (pause, timeouts) = (ticket.gate().policy.bounds.pause, &upstream.config.timeouts);
        let pause = match manner {
            // Pingora times an HTTP/1 caller's pauses, so a longer one is the upstream's.
            Some(_) => timeouts.response.max(pause + SECOND),
            None if ticket.is_grpc() => timeouts.idle,
            None => pause,
        };
        Self(Arc::new(Mutex::new(State {
            proxy,
            progress: ticket.now(),
            ticket: Some(ticket),
            upstream: upstream.clone(),
            attempts: Attempts::new(is_idempotent),
            manner,
            body: None,
            pause: is_sending.then_some(pause),
            socket: None,
            heads: Vec::new(),
            heads_to_replace: 0,
            is_answered: false,
            is_tunnel: false,
            problem: None,
        })))
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        crate::lock(&self.0)
    }
}

impl State {
    /// The reply that stands in for an answer, if there is to be one. It ends the ticket.
    pub fn finish(&mut self) -> Option<Reply> {
        let (mut ticket, problem) = (self.ticket.take()?, self.problem.take()?);
        if !self.is_answered {
            return Some(self.upstream.fail(&mut ticket, problem, &self.proxy.clock));
        }
        ticket.gate().core.metrics.upstream_errors.add(0, (problem.status >= 500).into());
        None
    }

    fn deadline(&self) -> Nanos {
        let timeouts = &self.upstream.config.timeouts;
        self.progress
            + match (self.is_answered, self.socket) {
                (true, _) => timeouts.idle,
                // Pingora times a connect.
                (false, None) => timeouts.connect + timeouts.response + SECOND,
                (false, Some(_)) => self.pause.unwrap_or(timeouts.response),
            }
    }

    /// Says whether Pingora will now fail by itself. Only it can still write to an HTTP/2 caller.
    fn time_out(&mut self) -> bool {
        let is_callers_fault = self.pause.is_some() && self.manner.is_none() && !self.is_answered;
        self.problem = Some(if is_callers_fault { Problem::SLOW_BODY } else { Problem::LATE_ANSWER });
        self.progress = self.proxy.clock.now();
        let Some(socket) = self.socket.take().filter(|_| self.manner.is_none()) else { return false };
        // SAFETY: `socket` is set only while Pingora's session owns that descriptor. The session is in
        // this task's own future, which was just polled and is still waiting on it, so it is open.
        #[expect(unsafe_code, reason = "Pingora lends only the raw descriptor")]
        let socket = unsafe { BorrowedFd::borrow_raw(socket) };
        rustix::net::shutdown(socket, rustix::net::Shutdown::Both).is_ok()
    }

    fn advance(&mut self) {
        self.progress = self.proxy.clock.now();
    }
}

/// Forwards a request, and says whether its connection can serve another. `on_pause` is called
/// whenever Pingora has to wait.
pub async fn run(
    exchange: &Exchange,
    session: ServerSession,
    watch: &mut Watch,
    mut on_pause: impl FnMut(&mut Context),
) -> bool {
    let (pingora, never) = PINGORA.with(Clone::clone);
    let mut forwarding = std::pin::pin!(EXCHANGE.scope(exchange.clone(), pingora.process_new_http(session, &never)));
    poll_fn(|cx| {
        if let Poll::Ready(stream) = forwarding.as_mut().poll(cx) {
            return Poll::Ready(stream.is_some());
        }
        on_pause(cx);
        let mut state = exchange.state();
        match watch.poll_until(cx, state.deadline()) {
            Poll::Ready(Interrupt::TimedOut) if state.time_out() => {
                cx.waker().wake_by_ref();
                Poll::Pending
            }
            interrupt => interrupt.map(|_| false),
        }
    })
    .await
}

struct Forwarder;

#[async_trait]
impl ProxyHttp for Forwarder {
    type CTX = Exchange;

    fn new_ctx(&self) -> Exchange {
        EXCHANGE.get()
    }

    fn init_downstream_modules(&self, _: &mut HttpModules) {}

    async fn upstream_peer(&self, session: &mut Session, exchange: &mut Exchange) -> Result<Box<HttpPeer>> {
        let state = &mut *exchange.state();
        state.advance();
        let Some(mut peer) =
            state.attempts.next(&state.upstream, state.progress).and_then(|address| state.upstream.peer(&address))
        else {
            state.problem = Some(state.attempts.problem());
            return Error::e_explain(ErrorType::ConnectNoRoute, "no server is left");
        };
        if session.is_upgrade_req() {
            // A connection that has never been read cannot show the 101 before Pingora has ended
            // the request's body, which it would take for the end of the tunnel.
            peer.group_key ^= rand::random::<u64>();
            peer.options.set_http_version(1, 1);
        }
        Ok(Box::new(peer))
    }

    async fn connected_to_upstream(
        &self,
        _: &mut Session,
        _: bool,
        _: &HttpPeer,
        socket: RawFd,
        _: Option<&Digest>,
        exchange: &mut Exchange,
    ) -> Result<()> {
        let mut state = exchange.state();
        state.socket = Some(socket);
        state.advance();
        Ok(())
    }

    fn fail_to_connect(
        &self,
        _: &mut Session,
        peer: &HttpPeer,
        exchange: &mut Exchange,
        mut error: Box<Error>,
    ) -> Box<Error> {
        let state = &mut *exchange.state();
        let has_timed_out = matches!(error.etype, ErrorType::ConnectTimedout | ErrorType::TLSHandshakeTimedout);
        let address: ServerAddress = peer._address.clone();
        state.attempts.failed_to_connect(&state.upstream, address, has_timed_out, &error, state.proxy.clock.now());
        error.set_retry(true);
        error
    }

    fn error_while_proxy(
        &self,
        _: &HttpPeer,
        session: &mut Session,
        mut error: Box<Error>,
        exchange: &mut Exchange,
        was_reused: bool,
    ) -> Box<Error> {
        let mut state = exchange.state();
        state.socket = None;
        error.retry.decide_reuse(was_reused);
        let is_unanswered =
            error.retry() || (error.etype == ErrorType::WriteError && error.esource == ErrorSource::Upstream);
        let can_repeat = state.problem.is_none() && !state.is_answered && !session.retry_buffer_truncated();
        error.set_retry(is_unanswered && can_repeat && state.attempts.may_resend(was_reused));
        error
    }

    async fn request_body_filter(
        &self,
        _: &mut Session,
        bytes: &mut Option<Bytes>,
        is_end: bool,
        exchange: &mut Exchange,
    ) -> Result<()> {
        let mut state = exchange.state();
        if state.body.is_some() {
            *bytes = state.body.clone();
        }
        if bytes.is_some() || state.pause.is_some() {
            state.advance();
        }
        state.pause.take_if(|_| is_end);
        Ok(())
    }

    async fn response_filter(
        &self,
        session: &mut Session,
        answer: &mut ResponseHeader,
        exchange: &mut Exchange,
    ) -> Result<()> {
        let state = &mut *exchange.state();
        let (status, lines) = (
            answer.status.as_u16(),
            lines_of(
                &answer.headers,
                state.manner.map(|_| answer.case_header_iter().map(|(name, _)| name.as_slice())).into_iter().flatten(),
            ),
        );
        let headers = Headers::new(&lines);
        let framing = Framing::of_answer(status, session.req_header().method == http::Method::HEAD, &headers);
        let framing = framing.ok().filter(|_| status != 101 || session.is_upgrade_req());
        let (Some(framing), Some(ticket)) = (framing, &mut state.ticket) else {
            return Err(Error::new_up(ErrorType::InvalidHTTPHeader));
        };
        if let Some(manner) = state.manner {
            let head =
                Answer { status, reason: answer.get_reason_phrase().unwrap_or_default(), headers: &headers, framing };
            state.heads.reserve(1024);
            state.heads_to_replace += 1;
            session.set_keepalive(head.write(&mut state.heads, ticket, manner, &state.proxy.clock).then_some(0));
            if manner.is_http10 {
                answer.remove_header(&header::TRANSFER_ENCODING);
            }
        } else {
            let mut edits = MapEdits::default();
            ticket.settle(status, &headers, &state.proxy.clock, &mut edits);
            // HTTP/2 keeps no letter case, so the plain map is edited, which costs half as much.
            let mut parts = http::response::Parts::from(std::mem::replace(answer, response_parts(status).into()));
            edits.apply(&mut parts.headers);
            *answer = parts.into();
        }
        if status == 101 {
            state.is_tunnel = true;
            session.set_read_timeout(None);
        } else if status < 200 {
            return Ok(());
        }
        (state.is_answered, state.socket, state.body) = (true, None, None);
        state.progress = state.ticket.as_deref().map_or(state.progress, Ticket::now);
        Ok(())
    }

    fn response_body_filter(
        &self,
        _: &mut Session,
        _: &mut Option<Bytes>,
        is_end: bool,
        exchange: &mut Exchange,
    ) -> Result<Option<std::time::Duration>> {
        let mut state = exchange.state();
        state.advance();
        // Its place under a concurrent limit is free before the caller can know that it has finished.
        state.ticket.take_if(|_| is_end);
        Ok(None)
    }

    async fn fail_to_proxy(&self, session: &mut Session, error: &Error, exchange: &mut Exchange) -> FailToProxy {
        let reply = {
            let mut state = exchange.state();
            let problem = match (&error.esource, &error.etype) {
                (ErrorSource::Downstream, ErrorType::ReadTimedout) => Some(Problem::SLOW_BODY),
                (ErrorSource::Downstream, ErrorType::InvalidHTTPHeader) => {
                    Some(Problem::malformed("The request cannot be forwarded as it is."))
                }
                (ErrorSource::Downstream, _) => None,
                _ => Some(Problem::NO_ANSWER),
            };
            state.problem = state.problem.take().or(problem);
            // An HTTP/1 connection writes the reply itself, once it is back from Pingora.
            if state.manner.is_none() { state.finish() } else { None }
        };
        if let Some(reply) = reply {
            super::h2::send_reply(session.as_downstream_mut(), reply).await;
        }
        FailToProxy { error_code: 0, can_reuse_downstream: false }
    }

    fn suppress_error_log(&self, _: &Session, _: &Exchange, _: &Error) -> bool {
        true
    }
}
