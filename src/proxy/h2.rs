//! HTTP/2, on Pingora's accept loop. Each stream goes through the gate, and then to `ProxyHttp`.

use super::adapter::Adapter;
use super::body::Whole;
use super::forward::{self, Exchange};
use super::frames::Timed;
use super::judge::{Inlet, judge, plan};
use super::maps::{MapEdits, lines_of, response_parts};
use super::watch::{Watch, is_draining};
use super::wire::Wire;
use super::{Proxy, head};
use crate::caller::Address;
use crate::clock::{Clock, MILLISECOND, Nanos};
use crate::message::{Field, Headers, Put, Request, number};
use crate::reply::{Problem, Reply};
use async_trait::async_trait;
use bytes::Bytes;
use pingora::apps::{HttpServerApp, HttpServerOptions, ReusedHttpStream, ServerApp};
use pingora::protocols::http::ServerSession;
use pingora::protocols::http::v2::server::{H2Options, HttpSession, default_h2_options};
use pingora::server::ShutdownWatch;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

pub const PREFACE_LINE: &[u8] = b"PRI * HTTP/2.0\r\n";
/// At shutdown, how long a connection with no stream may take to answer the GOAWAY.
const FAREWELL: Nanos = 500 * MILLISECOND;
/// What a caller may have in flight. The default of 64 KiB would throttle uploads over any distance.
const WINDOW: u32 = 1 << 20;

pub async fn serve(
    wire: Wire,
    mut watch: Watch,
    peer: Address,
    entrance: usize,
    opened: Nanos,
    shutdown: ShutdownWatch,
) {
    let proxy = watch.proxy;
    let bounds = proxy.live().gate.policy.bounds;
    let mut options = HttpServerOptions::default();
    options.h2_idle_timeout = Some(Duration::from_nanos(bounds.idle));
    let tls = matches!(wire.socket, super::wire::Socket::Tls(_));
    let app = Arc::new(Streams { proxy, peer, tls, entrance, options, open: Arc::new(()) });
    let stream = Timed::new(wire, Watch::new(proxy), opened, bounds.head_timeout);
    let mut serving = app.process_new(Box::new(Adapter { stream, is_h2: true }), &shutdown);
    let mut look_at = proxy.clock.now() + bounds.idle;
    let mut was_quiet = false;
    poll_fn(|cx| {
        if serving.as_mut().poll(cx).is_ready() {
            return Poll::Ready(());
        }
        loop {
            if is_draining() {
                look_at = look_at.min(proxy.clock.now() + FAREWELL / 2);
            }
            std::task::ready!(watch.poll_until(cx, look_at));
            look_at = proxy.clock.now() + bounds.idle;
            let is_quiet = is_draining() && Arc::strong_count(&app.open) == 1;
            if std::mem::replace(&mut was_quiet, is_quiet) && is_quiet {
                return Poll::Ready(());
            }
        }
    })
    .await;
}

/// One connection's streams.
struct Streams {
    proxy: &'static Proxy,
    peer: Address,
    tls: bool,
    entrance: usize,
    options: HttpServerOptions,
    /// Each open stream holds a clone.
    open: Arc<()>,
}

#[async_trait]
impl HttpServerApp for Streams {
    async fn process_new_http(
        self: &Arc<Self>,
        mut session: ServerSession,
        _: &ShutdownWatch,
    ) -> Option<ReusedHttpStream> {
        let (_open, mut watch) = (self.open.clone(), Watch::new(self.proxy));
        let ServerSession::H2(stream) = &mut session else { return None };
        let admitted = self.admit(stream, &mut watch).await;
        match admitted {
            Ok(exchange) => _ = forward::run(&exchange, session, &mut watch, |_| {}).await,
            Err(Some(reply)) => send_reply(&mut session, reply).await,
            Err(None) => {}
        }
        None
    }

    fn h2_options(&self) -> Option<H2Options> {
        let mut options = default_h2_options();
        options.max_header_list_size(self.proxy.live().gate.policy.bounds.head as u32);
        options.initial_window_size(WINDOW).initial_connection_window_size(WINDOW);
        Some(options)
    }

    fn server_options(&self) -> Option<&HttpServerOptions> {
        Some(&self.options)
    }
}

impl Streams {
    /// Leaves the stream with the head that the upstream is to get.
    async fn admit(&self, stream: &mut HttpSession, watch: &mut Watch) -> Result<Exchange, Option<Reply>> {
        let (proxy, mut live) = (self.proxy, self.proxy.live());
        let pause = live.gate.policy.bounds.pause;
        stream.set_write_timeout(Some(Duration::from_nanos(pause)));
        // The head is taken out, so that the body can be read while the head is borrowed.
        let has_body = !stream.is_body_done();
        let (mut stand_in, ()) = http::Request::new(()).into_parts();
        stand_in.method = stream.req_header().method.clone();
        let mut head = http::request::Parts::from(std::mem::replace(stream.req_header_mut(), stand_in.into()));
        let lines = lines_of(&head.headers, std::iter::empty());
        let (target, authority) =
            (head.uri.path_and_query().map_or("", |target| target.as_str()), head.uri.authority());
        let request = match lines.len() {
            ..=head::MOST_LINES => head::request(
                head.method.as_str(),
                target,
                authority.map(|name| name.as_str()),
                Headers::new(&lines),
                self.peer,
                self.tls,
            ),
            _ => Err(Problem::LARGE_HEAD),
        };
        let request = Request {
            has_body,
            ..request.map_err(|problem| live.gate.clone().malformed(&problem, self.peer, &proxy.clock))?
        };
        let mut ticket = plan(proxy, &live, &request);
        watch.caller = Some(ticket.caller().address);
        let declared = request.headers.first(Field::ContentLength).and_then(number);
        let mut inlet = Stream { stream, watch, pause, declared };
        let body = judge(proxy, &mut live, self.entrance, &mut ticket, &request, &mut inlet).await?;

        let (upstream, mut edits) = (live.upstream_of(&ticket), MapEdits::default());
        ticket.edit_request(&request, &mut edits);
        edits.added.put_line("host", upstream.host_for(&request));
        if let Some(length) = body.as_ref().map(|body| body.as_ref().len() as u64).or(declared) {
            edits.added.put("content-length: ").put_number(length).put("\r\n");
        }
        // gRPC servers insist on it, and Pingora drops it toward HTTP/1.
        if request.headers.lists(Field::Te, "trailers") {
            edits.added.put("te: trailers\r\n");
        }
        // HTTP/2 may split cookies over lines, and HTTP/1 may not (RFC 9113 section 8.2.3).
        if request.headers.has_several(Field::Cookie) {
            edits.removed.push(http::header::COOKIE);
            edits.added.put_line("cookie", request.headers.all(Field::Cookie).collect::<Vec<_>>().join(&b"; "[..]));
        }
        let unchanged = head.uri.path_and_query().filter(|own| own.as_str() == ticket.target(&request)).cloned();
        let target = unchanged.or_else(|| ticket.target(&request).parse().ok()).ok_or(None)?;
        edits.apply(&mut head.headers);
        head.uri = target.into();
        let is_idempotent = head.method.is_idempotent();
        *stream.req_header_mut() = head.into();
        let exchange = Exchange::new(proxy, ticket, upstream, None, is_idempotent, has_body && body.is_none());
        exchange.state().body = body.map(Bytes::from_owner);
        Ok(exchange)
    }
}

struct Stream<'a> {
    stream: &'a mut HttpSession,
    watch: &'a mut Watch,
    pause: Nanos,
    declared: Option<u64>,
}

impl Inlet for Stream<'_> {
    fn declared_length(&self) -> Option<u64> {
        self.declared
    }

    /// Pingora sends a body that was read early from its retry buffer, and drops in silence one that
    /// outgrows those 64 KiB. So only the first frame is read through the buffer, and
    /// `request_body_filter` swaps in the whole. `poll_read_body_bytes` is public but undocumented;
    /// the scenario with large MCP calls over HTTP/2 guards this.
    async fn read_body(&mut self, whole: &mut Whole) -> Result<(), Option<Problem>> {
        self.stream.enable_retry_buffering();
        loop {
            let read = if whole.as_ref().is_empty() {
                let mut first = pin!(self.stream.read_body_bytes());
                self.watch.within(self.pause, |cx| first.as_mut().poll(cx).map(Result::ok)).await
            } else {
                self.watch
                    .within(self.pause, |cx| self.stream.poll_read_body_bytes(cx).map(|read| read.transpose().ok()))
                    .await
            };
            match read.map_err(|_| Problem::SLOW_BODY)?.ok_or(None)? {
                Some(bytes) => whole.push(&bytes)?,
                None => return Ok(()),
            }
        }
    }

    fn poll_gone(&mut self, cx: &mut Context) -> Poll<()> {
        pin!(self.stream.idle()).poll(cx).map(drop)
    }
}

pub async fn send_reply(session: &mut ServerSession, reply: Reply) {
    let ServerSession::H2(stream) = session else { return };
    let has_body = !reply.body.is_empty() && stream.req_header().method != http::Method::HEAD;
    let mut head = response_parts(reply.status);
    MapEdits { added: reply.headers, ..MapEdits::default() }.apply(&mut head.headers);
    head.headers.insert(http::header::CONTENT_LENGTH, reply.body.len().into());
    // A failure means that the caller has gone.
    if stream.write_response_header(Box::new(head.into()), !has_body).is_ok() && has_body {
        let _ = stream.write_body(reply.body.into(), true).await;
    }
}
