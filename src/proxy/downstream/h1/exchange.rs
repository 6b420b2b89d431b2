//! One request on an HTTP/1 connection: reading its body, and writing its response.

use super::{Connection, Ending};
use crate::clock::{Clock, MILLISECOND, MonoTime, Span};
use crate::message::{Field, HeaderSink, Name, Put};
use crate::proxy::deadline::{Deadline, is_draining};
use crate::proxy::downstream::date::with_date;
use crate::proxy::downstream::{BodyError, CallerGone, Downstream, Next};
use crate::proxy::http1::{Framing, RequestHead, ResponseHead, ResponseMode, encode};
use crate::proxy::ledger::Part;
use crate::proxy::socket::{
    BufferedSocket, LARGE_BUFFER, MIN_STREAMING_READ, SMALL_BUFFER, Socket,
};
use crate::reply::{Bound, Problem, Reply, reason_phrase};
use std::future::poll_fn;
use std::io;
use std::task::{Context, Poll, ready};
use tokio::net::TcpStream;

const BAD_CHUNK: Problem = Problem::malformed("The request's chunked body is malformed.");
/// A piece of a body from this size up is written from where it is, and not copied to the queue.
const MIN_DIRECT_WRITE: usize = 16 << 10;
/// A large buffer for the request's body, and the copies of it that a forwarder may queue.
const STREAMING_MEMORY: usize = 7 * LARGE_BUFFER;
/// The largest unwanted body that is read just to keep the connection.
const MAX_SKIPPED_BODY: u64 = 64 << 10;
/// How long a reply waits for the end of an unwanted chunked body, to learn if the connection can stay.
const CHUNKED_SKIP_WAIT: Span = MILLISECOND.times(200);

/// The state of the request in hand.
pub(super) struct Exchange {
    pub mode: ResponseMode,
    pub ending: Ending,
    /// The size of the buffer that the request's head is in.
    head_memory: usize,
    declared_length: Option<u64>,
    /// What is still to come of the request's body.
    unread: Framing,
    /// Since when the body has been waited for.
    waiting_since: Option<MonoTime>,
    expect: Expect,
    wants_upgrade: bool,
    /// How the response's body is framed, once its head is queued.
    response: Option<ResponseBody>,
    /// Whether the response's head says that the connection stays open.
    keeps_alive: bool,
    /// Bytes that have not been sent yet.
    queued: Vec<u8>,
}

/// The state of `Expect: 100-continue`.
#[derive(Clone, Copy, PartialEq)]
enum Expect {
    Nothing,
    Owed,
    Sending,
}

#[derive(Clone, Copy, PartialEq)]
enum ResponseBody {
    /// It has a length, or ends when the connection does.
    Plain,
    Chunked,
    /// It is another protocol, after a 101.
    Tunnel,
}

impl Default for Exchange {
    fn default() -> Self {
        Self {
            mode: ResponseMode::default(),
            ending: Ending::Abort,
            head_memory: 0,
            declared_length: None,
            unread: Framing::DONE,
            waiting_since: None,
            expect: Expect::Nothing,
            wants_upgrade: false,
            response: None,
            keeps_alive: false,
            queued: Vec::new(),
        }
    }
}

impl Exchange {
    pub fn start(&mut self, head: &RequestHead, head_memory: usize) {
        self.start_unparsed(head.mode, head.framing);
        self.head_memory = head_memory;
        self.wants_upgrade = head.is_upgrade;
        if let Framing::Length(length) = head.framing {
            self.declared_length = Some(length);
        }
        if head.expects_continue {
            self.expect = Expect::Owed;
        }
    }

    pub fn start_unparsed(&mut self, mode: ResponseMode, unread: Framing) {
        *self = Self {
            mode,
            unread,
            ..Self::default()
        };
    }
}

impl Downstream for Connection {
    type Headers = Vec<u8>;
    const KEEPS_CASE: bool = true;
    const SENDS_TRAILERS: bool = false;

    fn begin(&mut self, now: MonoTime) {
        self.hang_up.request_arrived(now);
        self.deadline.claim.set_busy();
    }

    fn claim_head(&mut self) -> Result<(), Bound> {
        let buffers = self.exchange.head_memory + self.socket.input.capacity();
        self.deadline.claim.set(Part::Request, buffers)
    }

    fn deadline(&mut self) -> &mut Deadline {
        &mut self.deadline
    }

    fn wants_upgrade(&self) -> bool {
        self.exchange.wants_upgrade
    }

    fn declared_length(&self) -> Option<u64> {
        self.exchange.declared_length
    }

    fn is_body_done(&self) -> bool {
        self.exchange.unread.is_done()
    }

    fn poll_body(
        &mut self,
        cx: &mut Context,
        take: impl FnMut(&[u8]),
    ) -> Poll<Result<(), BodyError>> {
        if let Poll::Ready(read) = self.poll_body_untimed(cx, take) {
            self.exchange.waiting_since = None;
            return Poll::Ready(read);
        }
        // A tunnel may be silent for as long as the upstream's `timeouts.idle` allows.
        if self.exchange.response == Some(ResponseBody::Tunnel) {
            return Poll::Pending;
        }
        let since = *self
            .exchange
            .waiting_since
            .get_or_insert_with(|| self.deadline.clock().now());
        self.deadline
            .poll_until(cx, since + self.pause)
            .map(|interrupt| Err(interrupt.into()))
    }

    fn splice_body(
        &mut self,
        cx: &mut Context,
        take: impl FnOnce(&TcpStream, u64) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let BufferedSocket {
            socket: Socket::Plain(stream),
            input,
            ..
        } = &self.socket
        else {
            return Ok(0);
        };
        // The last byte is left to `poll_body`, which deals with the body's end.
        let Framing::Length(unread @ 2..) = &mut self.exchange.unread else {
            return Ok(0);
        };
        // A streaming input has claimed the memory that `take` may need.
        if !input.is_streaming || !input.is_empty() || stream.poll_read_ready(cx).is_pending() {
            return Ok(0);
        }
        let taken = take(stream, *unread - 1)?;
        if taken > 0 {
            *unread -= taken as u64;
            self.exchange.waiting_since = None;
        }
        Ok(taken)
    }

    fn poll_gone(&mut self, cx: &mut Context) -> Poll<CallerGone> {
        match self.exchange.response {
            Some(ResponseBody::Tunnel) => Poll::Pending,
            _ if self.is_body_done() => {
                self.hang_up
                    .poll_gone(cx, &mut self.socket, &mut self.deadline)
            }
            Some(_) => self
                .hang_up
                .poll_gone_during_upload(cx, &self.socket, &mut self.deadline),
            // `timeouts.response` ends an upload that is held up before the response.
            None => Poll::Pending,
        }
    }

    fn poll_gone_while_held(&mut self, cx: &mut Context) -> Poll<CallerGone> {
        self.hang_up
            .poll_gone_behind_body(cx, &mut self.socket, &mut self.deadline)
    }

    #[inline(always)]
    fn queue_head(&mut self, head: &ResponseHead, write_headers: impl FnOnce(&mut Vec<u8>)) {
        let exchange = &mut self.exchange;
        let is_http10 = exchange.mode.is_http10;
        if head.is_interim() && is_http10 {
            return;
        }
        let small_body = match head.framing {
            Framing::Length(length) => length.min(MIN_DIRECT_WRITE as u64) as usize,
            _ => 0,
        };
        let out = &mut exchange.queued;
        make_room(out, 896 + small_body);
        encode::put_status_line(out, head.status, head.reason);
        write_headers(out);
        if head.status < 200 {
            out.put("\r\n");
            if head.status == 101 {
                exchange.response = Some(ResponseBody::Tunnel);
                exchange.unread = Framing::UntilClose;
            }
            return;
        }
        let has_length = matches!(head.framing, Framing::Length(_));
        let is_chunked = !has_length && !is_http10;
        // A response to HEAD, or a 304, says how the body would have been sent.
        let would_be_chunked =
            head.headers.has(Field::TransferEncoding) && head.status != 204 && !is_http10;
        if is_chunked || would_be_chunked {
            out.put("Transfer-Encoding: chunked\r\n");
        }
        exchange.response = Some(if is_chunked {
            ResponseBody::Chunked
        } else {
            ResponseBody::Plain
        });
        exchange.keeps_alive =
            exchange.mode.keeps_alive && (has_length || is_chunked) && !is_draining();
        self.end_head();
    }

    async fn send_body(&mut self, mut bytes: &[u8], next: Next) -> Result<(), CallerGone> {
        let is_whole = matches!(next, Next::End | Next::Trailers(_));
        let queued = &mut self.exchange.queued;
        if self.exchange.response == Some(ResponseBody::Chunked) {
            encode::put_chunk(queued, std::mem::take(&mut bytes));
            if is_whole {
                queued.put(encode::LAST_CHUNK);
            }
        } else if bytes.len() < MIN_DIRECT_WRITE || !queued.is_empty() {
            queued.put(std::mem::take(&mut bytes));
        }
        if matches!(next, Next::More) {
            if bytes.is_empty() {
                return Ok(());
            }
            self.hang_up
                .response_begins(&self.socket, &mut self.deadline);
        } else {
            self.hang_up.response_ends();
            self.socket.is_ending = is_whole && !self.exchange.keeps_alive && self.is_body_done();
        }
        self.write(bytes).await?;
        if is_whole {
            self.exchange.ending = if self.exchange.keeps_alive {
                Ending::Reuse
            } else {
                Ending::Close
            };
        }
        Ok(())
    }

    fn plain_output(&self) -> Option<&TcpStream> {
        let is_clear =
            self.exchange.response == Some(ResponseBody::Plain) && self.exchange.queued.is_empty();
        match &self.socket.socket {
            Socket::Plain(stream) if is_clear => Some(stream),
            _ => None,
        }
    }

    async fn flush(&mut self) -> Result<(), CallerGone> {
        if self.exchange.queued.is_empty() {
            return Ok(());
        }
        self.hang_up
            .response_begins(&self.socket, &mut self.deadline);
        self.write(&[]).await
    }

    /// The connection stays open unless a large body is on its way.
    async fn send_reply(&mut self, reply: Reply) -> Result<(), CallerGone> {
        // A caller who waits for `100 Continue` may or may not send its body after a reply.
        let is_body_coming = self.exchange.expect != Expect::Owed;
        if is_body_coming && matches!(self.exchange.unread, Framing::Chunked(_)) {
            Box::pin(self.skip_body(CHUNKED_SKIP_WAIT)).await;
        }
        let can_skip =
            is_body_coming && matches!(self.exchange.unread, Framing::Length(..=MAX_SKIPPED_BODY));
        let keeps_alive =
            self.exchange.mode.keeps_alive && can_skip && reply.status != 408 && !is_draining();
        self.exchange.keeps_alive = keeps_alive;
        self.queue_reply(reply);
        self.socket.is_ending = !keeps_alive;
        self.write(&[]).await?;
        if keeps_alive && !self.is_body_done() {
            Box::pin(self.skip_body(self.pause)).await;
        }
        self.exchange.ending = if keeps_alive {
            Ending::Reuse
        } else {
            Ending::Close
        };
        Ok(())
    }
}

impl Connection {
    fn poll_body_untimed(
        &mut self,
        cx: &mut Context,
        mut take: impl FnMut(&[u8]),
    ) -> Poll<Result<(), BodyError>> {
        if self.exchange.expect != Expect::Nothing {
            ready!(self.poll_send_continue(cx))?;
        }
        loop {
            let exchange = &mut self.exchange;
            let input = &mut self.socket.input;
            let Ok(used) = exchange.unread.decode(input.data(), &mut take) else {
                // Nothing says where this request ends now.
                exchange.unread = Framing::UntilClose;
                return Poll::Ready(Err(BAD_CHUNK.into()));
            };
            input.consume(used);
            if exchange.unread.is_done() {
                input.is_streaming = false;
                if exchange.response.is_none() {
                    self.hang_up.request_arrived(self.deadline.clock().now());
                }
                return Poll::Ready(Ok(()));
            }
            if used > 0 {
                input.is_streaming = used >= MIN_STREAMING_READ
                    && self
                        .deadline
                        .claim
                        .set_if_spare(Part::Input, STREAMING_MEMORY);
                return Poll::Ready(Ok(()));
            }
            if ready!(self.socket.poll_fill(cx)).map_err(CallerGone::from)? > 0 {
                continue;
            }
            if self.exchange.response != Some(ResponseBody::Tunnel) {
                return Poll::Ready(Err(CallerGone::HungUp.into()));
            }
            self.exchange.unread = Framing::DONE;
        }
    }

    #[cold]
    fn poll_send_continue(&mut self, cx: &mut Context) -> Poll<Result<(), CallerGone>> {
        let exchange = &mut self.exchange;
        // After the final head it is too late. The caller then sends the body or not, as it likes.
        if exchange.expect == Expect::Owed && exchange.response.is_none() {
            exchange.queued.put("HTTP/1.1 100 Continue\r\n\r\n");
        }
        exchange.expect = Expect::Sending;
        loop {
            let mut unsent = &exchange.queued[..];
            self.hang_up.skip_what_went_ahead(&mut unsent);
            let sent = self.socket.poll_send(cx, &mut unsent);
            exchange
                .queued
                .drain(..exchange.queued.len() - unsent.len());
            ready!(sent)?;
            if exchange.queued.is_empty() {
                exchange.expect = Expect::Nothing;
                return Poll::Ready(Ok(()));
            }
        }
    }

    fn queue_reply(&mut self, reply: Reply) {
        let headers = reply.headers.as_lines();
        let out = &mut self.exchange.queued;
        make_room(out, 160 + headers.len() + reply.body.len());
        encode::put_status_line(out, reply.status, reason_phrase(reply.status));
        out.put(headers);
        out.add_number(Name::ContentLength, reply.body.len() as u64);
        self.end_head();
        if !self.exchange.mode.is_head {
            self.exchange.queued.put(&reply.body);
        }
    }

    #[inline(always)]
    fn end_head(&mut self) {
        let out = &mut self.exchange.queued;
        with_date(self.deadline.clock(), |date| {
            out.put("Date: ").put(date);
        });
        if self.exchange.keeps_alive {
            out.put("\r\nConnection: keep-alive\r\n\r\n");
        } else {
            out.put("\r\nConnection: close\r\n\r\n");
        }
    }

    /// Writes the queue, or else `direct`, so long as the caller never pauses for too long.
    async fn write(&mut self, direct: &[u8]) -> Result<(), CallerGone> {
        debug_assert!(direct.is_empty() || self.exchange.queued.is_empty());
        // The queue's memory is freed, so that an idle connection holds none.
        let queued = std::mem::take(&mut self.exchange.queued);
        let mut unsent = if direct.is_empty() {
            &queued[..]
        } else {
            direct
        };
        self.hang_up.skip_what_went_ahead(&mut unsent);
        let mut has_claimed = false;
        let mut give_up_at = None;
        let sending = poll_fn(|cx| {
            while self.socket.poll_send(cx, &mut unsent)?.is_ready() {
                if unsent.is_empty() {
                    return Poll::Ready(Ok(()));
                }
                give_up_at = None;
            }
            if !std::mem::replace(&mut has_claimed, true) {
                self.claim_for_slow_reader(queued.capacity())?;
            }
            let give_up_at =
                *give_up_at.get_or_insert_with(|| self.deadline.clock().now() + self.pause);
            let interrupt = self.deadline.poll_until(cx, give_up_at);
            interrupt.map(|interrupt| Err(interrupt.into()))
        });
        let sent = sending.await;
        self.deadline.claim.shrink(Part::Unsent, 0);
        sent
    }

    /// Claims what stays in memory while a write waits: the queue, and the buffers on both sides.
    #[cold]
    fn claim_for_slow_reader(&mut self, queued: usize) -> Result<(), Bound> {
        let buffers = self.socket.input.capacity() + SMALL_BUFFER + self.socket.send_buffer();
        self.deadline.claim.set(Part::Unsent, queued + buffers)
    }

    /// Reads and drops the rest of a small body, for up to `max_wait` in all. It may stop short.
    async fn skip_body(&mut self, max_wait: Span) {
        let give_up_at = self.deadline.clock().now() + max_wait;
        let mut skipped = 0;
        while let Ok(used) = self
            .exchange
            .unread
            .decode(self.socket.input.data(), |_| {})
        {
            self.socket.input.consume(used);
            skipped += used as u64;
            if self.is_body_done() || skipped > MAX_SKIPPED_BODY {
                return;
            }
            let read = self
                .deadline
                .until(give_up_at, |cx| self.socket.poll_fill(cx))
                .await;
            if !matches!(read, Ok(Ok(1..))) {
                return;
            }
        }
    }
}

/// The queue is nearly always new, and allocating it costs half as much as growing it from nothing.
#[inline(always)]
fn make_room(queue: &mut Vec<u8>, bytes: usize) {
    if queue.is_empty() {
        *queue = Vec::with_capacity(bytes);
    }
}
