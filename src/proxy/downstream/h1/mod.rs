//! An HTTP/1 connection: reading one head after another, and keep-alive.
//!
//! Every request on it meets the same parser and the same bounds, whichever forwarder takes it. So no
//! leftover bytes can become a request that has skipped the gate.

mod exchange;
mod hang_up;

use super::linger::{LINGER, close_lingering};
use super::{ConnectionInfo, Downstream, Handler, NotForwarded};
use crate::clock::{Clock, MILLISECOND, MonoTime, SECOND, Span};
use crate::config::Bounds;
use crate::proxy::deadline::{Deadline, Interrupt, is_draining};
use crate::proxy::http1::{self, Framing, MAX_HEADER_LINES, RequestHead, ResponseMode};
use crate::proxy::ledger::Part;
use crate::proxy::socket::BufferedSocket;
use crate::reply::{Bound, Problem, Reply};
use exchange::Exchange;
use hang_up::HangUpDetector;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::Poll;

/// The first line of an HTTP/2 connection.
const HTTP2_FIRST_LINE: &[u8] = b"PRI * HTTP/2.0\r\n";
const MIN_HEADER_LINE: usize = "a:\n".len();
/// While tidegate is stopping, a connection that was busy this recently may send one more request,
/// which gets `Connection: close`. Closing at once could lose a request that is on its way.
const IDLE_WHILE_DRAINING: Span = MILLISECOND.times(250);

pub struct Connection {
    socket: BufferedSocket,
    deadline: Deadline,
    hang_up: HangUpDetector,
    /// `bounds.head`, as of the latest head.
    max_head: usize,
    /// `bounds.pause`, as of the latest head.
    pause: Span,
    /// The request in hand.
    exchange: Exchange,
}

/// Why there is no further head.
#[derive(Debug)]
pub enum NoHead {
    /// The caller has closed the connection, or has been idle for too long.
    Closed,
    /// What it sent is no head, and it is to be told so.
    Invalid(Box<Problem>),
}

impl From<Problem> for NoHead {
    fn from(problem: Problem) -> Self {
        Self::Invalid(Box::new(problem))
    }
}

impl From<Bound> for NoHead {
    fn from(bound: Bound) -> Self {
        Problem::from(bound).into()
    }
}

/// What becomes of the connection after a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Ending {
    Reuse,
    Close,
    /// The caller has gone, or must see that its response is cut short.
    Abort,
}

impl Connection {
    pub fn new(socket: BufferedSocket, deadline: Deadline) -> Self {
        Self {
            socket,
            deadline,
            hang_up: HangUpDetector::new(),
            max_head: 0,
            pause: Span::ZERO,
            exchange: Exchange::default(),
        }
    }

    /// Whether the head that has arrived is in fact the start of HTTP/2.
    pub fn starts_http2(&self) -> bool {
        self.socket.input.data().starts_with(HTTP2_FIRST_LINE)
    }

    pub fn parts(&mut self) -> (&mut BufferedSocket, &mut Deadline) {
        (&mut self.socket, &mut self.deadline)
    }

    /// Waits until a whole head is in the input. For the first head, `opened` is when the connection
    /// was accepted: its time counts from then, and it has no idle time before it.
    pub async fn read_head(&mut self, opened: Option<&MonoTime>) -> Result<(), NoHead> {
        // An idle connection keeps only the bounds that it needs.
        let Bounds {
            head,
            pause,
            head_timeout,
            idle,
            ..
        } = self.deadline.proxy.bounds();
        self.max_head = head;
        self.pause = pause;
        if self.socket.input.is_empty() {
            let (since, usual_wait, draining_wait) = match opened {
                Some(&opened) => (opened, head_timeout, SECOND),
                None => (
                    self.deadline.clock().roughly_now(),
                    idle,
                    IDLE_WHILE_DRAINING,
                ),
            };
            self.deadline.claim.set_idle_since(since);
            if !self
                .has_bytes_by(since + usual_wait, since + draining_wait)
                .await
            {
                return Err(NoHead::Closed);
            }
        } else {
            // A caller who pipelines never has to wait, and would keep the thread to itself.
            Box::pin(tokio::task::yield_now()).await;
        }
        self.skip_blank_lines();
        if http1::has_whole_head(self.socket.input.data(), 0) {
            return Ok(());
        }
        let began = opened
            .copied()
            .unwrap_or_else(|| self.deadline.clock().now());
        Box::pin(self.read_rest_of_head(began + head_timeout)).await
    }

    /// Waits for the first bytes of a request. The second time applies once tidegate is stopping.
    fn has_bytes_by(&mut self, usual: MonoTime, draining: MonoTime) -> impl Future<Output = bool> {
        poll_fn(move |cx| {
            if let Poll::Ready(read) = self.socket.poll_fill(cx) {
                return Poll::Ready(matches!(read, Ok(1..)));
            }
            let give_up_at = if is_draining() { draining } else { usual };
            self.deadline.poll_until(cx, give_up_at).map(|_| false)
        })
    }

    async fn read_rest_of_head(&mut self, give_up_at: MonoTime) -> Result<(), NoHead> {
        let mut searched = 0;
        loop {
            let bytes = self.socket.input.data();
            if bytes.len() >= self.max_head {
                return Err(http1::too_large(bytes, self.max_head).into());
            }
            let may_be_http2 = HTTP2_FIRST_LINE
                .iter()
                .zip(bytes)
                .all(|(expected, byte)| expected == byte);
            if searched == 0 && !may_be_http2 {
                http1::check_start(bytes)?;
            }
            searched = bytes.len();
            let buffer = self.socket.input.capacity();
            self.deadline.claim.set(Part::Request, buffer)?;
            match self
                .deadline
                .until(give_up_at, |cx| self.socket.poll_fill(cx))
                .await
            {
                // A caller who never stops sending never waits, so the time is checked here too.
                Ok(Ok(1..)) if self.deadline.clock().now() < give_up_at => {}
                Ok(Ok(1..)) | Err(Interrupt::TimedOut) if searched > 0 => {
                    return Err(Problem::SLOW_HEAD.into());
                }
                Err(Interrupt::Evicted(bound)) => return Err(bound.into()),
                _ => return Err(NoHead::Closed),
            }
            self.skip_blank_lines();
            if http1::has_whole_head(self.socket.input.data(), searched) {
                return Ok(());
            }
        }
    }

    /// Some clients send a line ending after a body (RFC 9112 section 2.2).
    fn skip_blank_lines(&mut self) {
        while let [b'\r' | b'\n', ..] = self.socket.input.data() {
            self.socket.input.consume(1);
        }
    }

    /// Serves the request whose head [`Self::read_head`] has read, and says whether another may follow.
    /// If not, it closes the connection.
    ///
    /// Each step's state is boxed, and freed when the step ends. So an idle connection holds none of
    /// it, and a stream holds none of the gate's.
    pub async fn serve_request(
        &mut self,
        head: Result<(), NoHead>,
        info: &ConnectionInfo,
        handler: impl Handler,
    ) -> bool {
        if let Some(forwarding) = Box::pin(self.admit(head, info, handler)).await {
            forwarding.await;
        }
        if self.exchange.ending != Ending::Reuse || !self.is_body_done() {
            Box::pin(self.close()).await;
            return false;
        }
        // An upload that has outlasted its response may have begun another watch.
        self.hang_up.response_ends();
        self.deadline.caller = info.holder;
        self.deadline.claim.end_request();
        self.deadline.claim.set_holder(info.holder);
        true
    }

    /// Takes a request through the gate, and gives what forwards it. Otherwise it sends any reply.
    async fn admit(
        &mut self,
        head: Result<(), NoHead>,
        info: &ConnectionInfo,
        handler: impl Handler,
    ) -> Option<Pin<Box<impl Future<Output = ()>>>> {
        let admitted = match head {
            Ok(()) => loop {
                // The head keeps the buffer, so that the body can be read while the head is borrowed.
                let bytes = std::mem::take(&mut self.socket.input);
                let mut lines =
                    Vec::with_capacity(MAX_HEADER_LINES.min(bytes.len() / MIN_HEADER_LINE));
                let room = lines.spare_capacity_mut();
                match &RequestHead::parse(bytes.data(), room, self.max_head, info.peer, info.is_tls)
                {
                    Ok(parsed) => {
                        self.socket.input.extend(&bytes.data()[parsed.length..]);
                        self.exchange.start(parsed, bytes.capacity());
                        break handler.admit(info, &parsed.request, self).await;
                    }
                    Err(_) if let Some(mended) = http1::mend_request_line(bytes.data()) => {
                        self.socket.input.extend(&mended);
                    }
                    Err(problem) => {
                        let mode = ResponseMode::of_unparsed(bytes.data());
                        break Err(NotForwarded::Reply(
                            self.reply_to_malformed(problem, mode, info),
                        ));
                    }
                }
            },
            Err(NoHead::Invalid(problem)) => {
                let mode = ResponseMode::of_unparsed(self.socket.input.data());
                Err(NotForwarded::Reply(
                    self.reply_to_malformed(&problem, mode, info),
                ))
            }
            Err(NoHead::Closed) => {
                self.exchange
                    .start_unparsed(ResponseMode::default(), Framing::DONE);
                self.exchange.ending = Ending::Close;
                return None;
            }
        };
        match admitted {
            Ok(admitted) => return Some(Box::pin(handler.forward(admitted, self))),
            // A failure leaves the ending at `Abort`.
            Err(NotForwarded::Reply(reply)) => _ = self.send_reply(reply).await,
            Err(NotForwarded::CallerGone(_)) => {}
        }
        None
    }

    #[cold]
    fn reply_to_malformed(
        &mut self,
        problem: &Problem,
        mode: ResponseMode,
        info: &ConnectionInfo,
    ) -> Reply {
        // Nothing says where this request ends.
        self.exchange.start_unparsed(mode, Framing::UntilClose);
        let proxy = self.deadline.proxy;
        proxy
            .live()
            .gate
            .clone()
            .malformed(problem, info.peer, &proxy.clock)
    }

    async fn close(&mut self) {
        let mode = self.exchange.mode;
        if self.exchange.ending == Ending::Abort {
            // An HTTP/1.0 caller would take a clean close for the end of the body. Under TLS, the
            // missing `close_notify` already shows that the connection broke.
            if mode.is_http10 && !self.socket.socket.is_tls() {
                let _ = self.socket.socket.tcp().set_zero_linger();
            }
            return;
        }
        // A caller who asked for keep-alive may have sent its next request already.
        let expects_input =
            mode.keeps_alive || !self.is_body_done() || !self.socket.input.is_empty();
        if expects_input || self.socket.is_ending || self.socket.socket.is_tls() {
            let max_linger = if expects_input { LINGER } else { Span::ZERO };
            close_lingering(&mut self.socket, &mut self.deadline, max_linger).await;
        }
    }
}
