//! HTTP/2, on Pingora's accept loop. Each stream goes through the gate, and then to `ProxyHttp`.

use super::adapter::Adapter;
use super::body::Whole;
use super::forward::{self, Exchange, MapEdits, fields, lines_of};
use super::h1::upstream_of;
use super::judge::{Inlet, judge, plan};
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
use pingora::http::{RequestHeader, ResponseHeader};
use pingora::protocols::http::ServerSession;
use pingora::protocols::http::v2::server::{H2Options, HttpSession, default_h2_options};
use pingora::server::ShutdownWatch;
use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

pub const PREFACE_LINE: &[u8] = b"PRI * HTTP/2.0\r\n";
const PREFACE_BYTES: usize = 24;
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
    let frames = Frames {
        skip: PREFACE_BYTES,
        header: [0; 9],
        filled: 0,
        is_in_block: true,
        ends_block: true,
        since: Some(opened),
    };
    let stream = Timed { wire, frames, watch: Watch::new(proxy), timeout: bounds.head_timeout };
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
        match self.admit(stream, &mut watch).await {
            Ok(exchange) => _ = Box::pin(forward::run(&exchange, session, &mut watch, |_| {})).await,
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
        let stand_in =
            RequestHeader::build_no_case(stream.req_header().method.clone(), b"/", Some(0)).map_err(|_| None)?;
        let mut head = std::mem::replace(stream.req_header_mut(), stand_in);
        let lines = lines_of(&head.headers);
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

        let (upstream, mut edits) = (upstream_of(&live, &ticket), MapEdits::default());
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
        if request.headers.all(Field::Cookie).nth(1).is_some() {
            edits.removed.push(http::header::COOKIE);
            edits.added.put_line("cookie", request.headers.all(Field::Cookie).collect::<Vec<_>>().join(&b"; "[..]));
        }
        let target = ticket.target(&request).to_owned();
        drop(request);
        edits.removed.iter().for_each(|name| _ = head.remove_header(name));
        fields(edits.added)
            .try_for_each(|(name, value)| head.append_header(name, value).map(drop))
            .map_err(|_| None)?;
        head.set_raw_path(target.as_bytes()).map_err(|_| None)?;
        let is_idempotent = head.method.is_idempotent();
        *stream.req_header_mut() = head;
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
    let sent = async {
        let mut head = ResponseHeader::build_no_case(reply.status, Some(16))?;
        fields(reply.headers).try_for_each(|(name, value)| head.append_header(name, value).map(drop))?;
        head.set_content_length(reply.body.len())?;
        stream.write_response_header(Box::new(head), !has_body)?;
        if has_body { stream.write_body(reply.body.into(), true).await } else { Ok(()) }
    };
    // A failure means that the caller has gone.
    let _ = sent.await;
}

/// Follows frame boundaries, only to know how long a head has been incomplete. Pingora has no
/// deadline for the preface or for a header block.
struct Frames {
    /// What is left of the preface or of a frame's payload.
    skip: usize,
    header: [u8; 9],
    filled: usize,
    is_in_block: bool,
    /// Whether the block ends with this frame.
    ends_block: bool,
    since: Option<Nanos>,
}

impl Frames {
    fn pass(&mut self, mut bytes: &[u8]) {
        const HEADERS: u8 = 1;
        const CONTINUATION: u8 = 9;
        const END_HEADERS: u8 = 4;
        loop {
            let skipped = self.skip.min(bytes.len());
            (self.skip, bytes) = (self.skip - skipped, &bytes[skipped..]);
            if self.skip == 0 && std::mem::take(&mut self.ends_block) {
                (self.is_in_block, self.since) = (false, None);
            }
            let count = (self.header.len() - self.filled).min(bytes.len());
            if count == 0 {
                return;
            }
            self.header[self.filled..][..count].copy_from_slice(&bytes[..count]);
            (self.filled, bytes) = ((self.filled + count) % self.header.len(), &bytes[count..]);
            if self.filled == 0 {
                let [a, b, c, kind, flags, ..] = self.header;
                self.skip = u32::from_be_bytes([0, a, b, c]) as usize;
                self.is_in_block |= kind == HEADERS;
                self.ends_block = matches!(kind, HEADERS | CONTINUATION) && flags & END_HEADERS != 0;
            }
        }
    }
}

struct Timed {
    wire: Wire,
    frames: Frames,
    watch: Watch,
    timeout: Nanos,
}

impl AsyncRead for Timed {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, out: &mut ReadBuf) -> Poll<io::Result<()>> {
        let (this, start) = (&mut *self, out.filled().len());
        let read = Pin::new(&mut this.wire).poll_read(cx, out);
        this.frames.pass(&out.filled()[start..]);
        if this.frames.is_in_block {
            let since = *this.frames.since.get_or_insert_with(|| this.watch.proxy.clock.now());
            if this.watch.poll_until(cx, since + this.timeout).is_ready() {
                return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
            }
        }
        read
    }
}

impl AsyncWrite for Timed {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.wire).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.wire).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.wire).poll_shutdown(cx)
    }
}
