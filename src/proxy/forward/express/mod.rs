//! The fast path: a request to an HTTP/1.1 upstream, any response back, and the tunnel after a 101.
//!
//! Only the moving of bytes is done here. The headers, the framing rules, the choice of server and
//! the way back to the caller are shared with Pingora's path.

mod connect;
mod pool;
mod upload;

pub use pool::{close_expired_connections, prepare_thread};

use super::error::ForwardError;
use super::relay::Relay;
use crate::clock::{Clock, MonoTime, Span};
use crate::proxy::downstream::{Downstream, Next};
use crate::proxy::http1::{Framing, ParsedResponse, parse_response};
use crate::proxy::ledger::{Claim, Part};
use crate::proxy::socket::{BufferedSocket, LARGE_BUFFER, MIN_STREAMING_READ, Socket, splice};
use crate::proxy::upstream::{Attempts, Balancer, Lane};
use connect::{ConnectError, connect};
use std::future::poll_fn;
use std::io;
use std::task::{Context, Poll, ready};
use upload::{Step, Upload};

/// One request on one upstream connection.
struct Exchange {
    server: BufferedSocket,
    upload: Upload,
    /// How long the server may be silent, and when that is over. Each piece of an upload starts it anew.
    timeout: Span,
    give_up_at: MonoTime,
    is_tunnel: bool,
}

/// Sends `message`, which is a head and what has been read of its body, and relays the response.
///
/// An open stream keeps each local of this function in memory, so the timeouts are looked up at each use.
pub async fn forward(
    relay: &mut Relay<'_, impl Downstream>,
    message: Vec<u8>,
    upstream: &Balancer,
    attempts: &mut Attempts,
    mut now: MonoTime,
) -> Result<(), ForwardError> {
    let mut exchange;
    let head = loop {
        let may_reuse = !attempts.is_resend();
        let server = attempts.next_server(upstream, Lane::COMMON, now)?;
        let (socket, is_reused) =
            if may_reuse && let Some(socket) = pool::take(upstream, server, now) {
                (socket, true)
            } else {
                let connected =
                    Box::pin(connect(relay.downstream.deadline(), upstream, server)).await?;
                now = relay.clock.now();
                match connected {
                    Ok(socket) => (socket, false),
                    Err(ConnectError(class, cause)) => {
                        attempts.failed_to_connect(upstream, class, &cause, now);
                        continue;
                    }
                }
            };
        attempts.connected();
        exchange = Exchange {
            server: BufferedSocket::new(socket),
            upload: Upload::default(),
            timeout: upstream.config.timeouts.response,
            give_up_at: now + upstream.config.timeouts.response,
            is_tunnel: false,
        };
        match exchange.request_head(relay, &message, attempts).await {
            Ok(head) => break head,
            // A server may close a connection that it thinks idle just as the request is sent.
            Err(ForwardError::Closed | ForwardError::Broken(_))
                if !exchange.upload.has_begun && attempts.resend(is_reused) =>
            {
                now = relay.clock.now()
            }
            Err(error) => return Err(error),
        }
    };
    if message.len() > MIN_STREAMING_READ {
        let claim = relay.downstream.claim();
        claim.shrink(Part::Request, super::REQUEST_MEMORY + upstream.tls_memory());
    }
    drop(message);

    let mut framing = head.framing;
    exchange.is_tunnel = head.is_switch;
    exchange.timeout = upstream.config.timeouts.idle;
    now = relay.responded_at().unwrap_or(now);
    let last_piece = loop {
        let piece = framing.step(exchange.server.input.data())?;
        if framing.is_done() {
            break piece;
        }
        if piece.end > 0 {
            let used = piece.end;
            relay
                .body(&exchange.server.input.data()[piece], Next::More)
                .await?;
            if used >= MIN_STREAMING_READ {
                choose_buffer(&mut exchange.server, used, relay.downstream.claim());
            }
            exchange.server.input.consume(used);
            continue;
        }
        relay.flush().await?;
        now = relay.clock.now();
        exchange.give_up_at = now + upstream.config.timeouts.idle;
        match poll_fn(|cx| exchange.poll_body(cx, relay, &mut framing)).await {
            Ok(count) => choose_buffer(&mut exchange.server, count, relay.downstream.claim()),
            Err(ForwardError::Closed) if framing == Framing::UntilClose => break 0..0,
            Err(error) => return Err(error),
        }
        now = relay.clock.roughly_now();
    };

    if !exchange.is_tunnel && !exchange.upload.is_whole(relay.downstream) {
        relay
            .body(&exchange.server.input.data()[last_piece], Next::End)
            .await?;
        return Box::pin(
            exchange.finish_upload(relay.downstream, upstream.config.timeouts.response),
        )
        .await;
    }
    // Bytes beyond the response would be read as the response to someone else's request.
    let has_surplus = exchange.server.input.len() > last_piece.end;
    if head.keeps_alive
        && !has_surplus
        && let Some(server) = attempts.server()
    {
        pool::put(
            upstream,
            server,
            exchange.server.socket,
            now + upstream.config.timeouts.reuse,
        );
    }
    Ok(relay
        .body(&exchange.server.input.data()[last_piece], Next::End)
        .await?)
}

/// After a long read, the next uses a large buffer if there is memory to spare.
fn choose_buffer(server: &mut BufferedSocket, last_read: usize, claim: &mut Claim) {
    let is_long = last_read >= MIN_STREAMING_READ;
    server.input.is_streaming = is_long && claim.set_if_spare(Part::Download, LARGE_BUFFER);
    if !is_long && server.input.capacity() < LARGE_BUFFER {
        claim.shrink(Part::Download, 0);
    }
}

impl Exchange {
    /// Sends the request, and relays heads up to the final one.
    async fn request_head(
        &mut self,
        relay: &mut Relay<'_, impl Downstream>,
        mut unsent: &[u8],
        attempts: &mut Attempts,
    ) -> Result<ParsedResponse, ForwardError> {
        while !unsent.is_empty() {
            let deadline = relay.downstream.deadline();
            let sending =
                deadline.until(self.give_up_at, |cx| self.server.poll_send(cx, &mut unsent));
            // The upstream may have responded early and then closed. Reading finds that out.
            if sending.await?.is_err() {
                break;
            }
        }
        loop {
            poll_fn(|cx| self.poll_read(cx, relay)).await?;
            while let Some(mut head) = self.relay_head(relay, attempts)? {
                if !head.is_interim {
                    head.keeps_alive &= unsent.is_empty();
                    return Ok(head);
                }
                attempts.got_head();
                relay.flush().await?;
            }
        }
    }

    /// Relays the head at the start of the input, if all of it has arrived.
    #[inline(always)]
    fn relay_head(
        &mut self,
        relay: &mut Relay<'_, impl Downstream>,
        attempts: &Attempts,
    ) -> Result<Option<ParsedResponse>, ForwardError> {
        let mut relayed = Ok(());
        let parsed = parse_response(self.server.input.data(), relay.is_to_head, |head| {
            relayed = relay.head(head, attempts)
        })?;
        relayed?;
        if let Some(head) = &parsed {
            self.server.input.consume(head.length);
        }
        Ok(parsed)
    }

    /// Like [`Self::poll_read`], but the middle of a long body goes straight to the caller if it can.
    #[inline(always)]
    fn poll_body(
        &mut self,
        cx: &mut Context,
        relay: &mut Relay<'_, impl Downstream>,
        framing: &mut Framing,
    ) -> Poll<Result<usize, ForwardError>> {
        let BufferedSocket { socket, input, .. } = &mut self.server;
        // A streaming input has claimed the memory for what a slow caller does not take.
        while input.is_streaming
            && let Framing::Length(left @ 2..) = framing
            && let Socket::Plain(from) = socket
            && let Some(to) = relay.bypass()
            && self.upload.is_whole(relay.downstream)
            && from.poll_read_ready(cx).is_ready()
        {
            // The last byte is left to the relay, which deals with the body's end.
            let taken = splice(from, to, *left - 1, input).map_err(ForwardError::Broken)?;
            if taken == 0 {
                break;
            }
            *left -= (taken - input.len()) as u64;
            if !input.is_empty() {
                return Poll::Ready(Ok(taken));
            }
            self.give_up_at = relay.clock.now() + self.timeout;
        }
        self.poll_read(cx, relay)
    }

    /// Reads more from the server, for as long as the caller stays, and sends it the caller's bytes
    /// meanwhile. Gives the number of bytes that it has read.
    fn poll_read(
        &mut self,
        cx: &mut Context,
        relay: &mut Relay<'_, impl Downstream>,
    ) -> Poll<Result<usize, ForwardError>> {
        loop {
            let step = self.step_upload(cx, relay.downstream)?;
            match self.server.poll_fill(cx) {
                Poll::Ready(Ok(0)) => return Poll::Ready(Err(ForwardError::Closed)),
                // Many servers end a tunnel without TLS's closing message.
                Poll::Ready(Err(error))
                    if self.is_tunnel && error.kind() == io::ErrorKind::UnexpectedEof =>
                {
                    return Poll::Ready(Err(ForwardError::Closed));
                }
                Poll::Ready(read) => return Poll::Ready(read.map_err(ForwardError::Broken)),
                Poll::Pending => {}
            }
            return match step {
                Step::Moved => continue,
                // If it is the server that has stopped reading, its last bytes may still be on their way.
                Step::Ended if self.is_tunnel && self.upload.is_whole(relay.downstream) => {
                    Poll::Ready(Err(ForwardError::Closed))
                }
                // The server is not late while it waits for the body. `bounds.pause` times the caller.
                Step::WaitsForCaller if !relay.has_response() => Poll::Pending,
                step => self.poll_interrupt(cx, relay.downstream, step).map(Err),
            };
        }
    }

    /// Sends the rest of the body to a server that has responded before it had all of it.
    async fn finish_upload(
        &mut self,
        downstream: &mut impl Downstream,
        timeout: Span,
    ) -> Result<(), ForwardError> {
        let deadline = downstream.deadline();
        // Such a server may never read it.
        self.timeout = timeout.min(deadline.proxy.bounds().pause);
        self.give_up_at = deadline.clock().now() + self.timeout;
        poll_fn(|cx| {
            loop {
                match self.step_upload(cx, downstream)? {
                    Step::Moved => {}
                    Step::Ended => return Poll::Ready(Ok(())),
                    step => {
                        return Poll::Ready(Err(ready!(self.poll_interrupt(cx, downstream, step))));
                    }
                }
            }
        })
        .await
    }

    #[inline(always)]
    fn step_upload(
        &mut self,
        cx: &mut Context,
        downstream: &mut impl Downstream,
    ) -> Result<Step, ForwardError> {
        if self.upload.is_whole(downstream) {
            return Ok(Step::Ended);
        }
        let step = self.upload.step(cx, downstream, &mut self.server)?;
        if step == Step::Moved {
            self.give_up_at = downstream.deadline().clock().now() + self.timeout;
        }
        Ok(step)
    }

    /// Ready once the caller has gone, or the time is up.
    #[inline(always)]
    fn poll_interrupt(
        &self,
        cx: &mut Context,
        downstream: &mut impl Downstream,
        step: Step,
    ) -> Poll<ForwardError> {
        // Reading the body has just shown that the caller is still there.
        if step != Step::WaitsForCaller
            && let Poll::Ready(gone) = downstream.poll_gone(cx)
        {
            return Poll::Ready(gone.into());
        }
        downstream
            .deadline()
            .poll_until(cx, self.give_up_at)
            .map(Into::into)
    }
}
