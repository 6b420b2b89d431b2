//! The fast path: a whole request to a plain HTTP/1.1 upstream, and any response back.
//!
//! Only the moving of bytes is done here. The headers, the framing rules, the choice of server and
//! the way back to the caller are shared with Pingora's path.

mod pool;

pub use pool::{close_expired_connections, prepare_thread};

use super::error::ForwardError;
use super::relay::Relay;
use crate::clock::{Clock, MonoTime, Span};
use crate::proxy::deadline::{Deadline, Interrupt};
use crate::proxy::downstream::{Downstream, Next};
use crate::proxy::http1::{Framing, ParsedResponse, parse_response};
use crate::proxy::ledger::{Claim, Part};
use crate::proxy::socket::{BufferedSocket, LARGE_BUFFER, MIN_STREAMING_READ, Socket};
use crate::proxy::upstream::{Attempts, Balancer, Lane, ServerAddress};
use crate::reply::UpstreamError;
use std::future::poll_fn;
use std::io;
use std::task::Poll;
use tokio::net::TcpStream;

/// Sends `message`, which is a head and its body, and relays the response.
pub async fn forward(
    relay: &mut Relay<'_, impl Downstream>,
    message: Vec<u8>,
    upstream: &Balancer,
    attempts: &mut Attempts,
    mut now: MonoTime,
) -> Result<(), ForwardError> {
    let timeouts = &upstream.config.timeouts;
    let (address, mut server, head) = loop {
        let address = attempts.next_server(upstream, Lane::COMMON, now)?;
        let pooled = if attempts.is_resend() {
            None
        } else {
            pool::take(&address, now)
        };
        let is_reused = pooled.is_some();
        let stream = match pooled {
            Some(stream) => stream,
            None => {
                let connected = Box::pin(connect(
                    relay.downstream.deadline(),
                    &address,
                    timeouts.connect,
                ))
                .await?;
                now = relay.clock.now();
                match connected {
                    Ok(stream) => stream,
                    Err(cause) => {
                        let error = match cause.kind() {
                            io::ErrorKind::ConnectionRefused => UpstreamError::ConnectRefused,
                            io::ErrorKind::TimedOut => UpstreamError::ConnectTimeout,
                            _ => UpstreamError::ConnectFailed,
                        };
                        attempts.failed_to_connect(upstream, error, &cause, now);
                        continue;
                    }
                }
            }
        };
        let mut server = BufferedSocket::new(Socket::Plain(stream));
        match request_head(
            relay,
            &mut server,
            &message,
            attempts,
            now + timeouts.response,
        )
        .await
        {
            Ok(head) => break (address, server, head),
            // A server may close a connection that it thinks idle just as the request is sent.
            Err(ForwardError::Closed | ForwardError::Broken(_)) if attempts.resend(is_reused) => {
                now = relay.clock.now()
            }
            Err(error) => return Err(error),
        }
    };
    if message.len() > MIN_STREAMING_READ {
        let claim = relay.downstream.claim();
        claim.shrink(Part::Request, super::REQUEST_MEMORY);
    }
    drop(message);

    let mut framing = head.framing;
    now = relay.responded_at().unwrap_or(now);
    let last_piece = loop {
        let piece = framing.step(server.input.data())?;
        if framing.is_done() {
            break piece;
        }
        if piece.end > 0 {
            let used = piece.end;
            relay.body(&server.input.data()[piece], Next::More).await?;
            if used >= MIN_STREAMING_READ {
                choose_buffer(&mut server, used, relay.downstream.claim());
            }
            server.input.consume(used);
            continue;
        }
        relay.flush().await?;
        let idle_until = relay.clock.now() + timeouts.idle;
        match read(relay.downstream, &mut server, idle_until).await {
            Ok(count) => choose_buffer(&mut server, count, relay.downstream.claim()),
            Err(ForwardError::Closed) if framing == Framing::UntilClose => break 0..0,
            Err(error) => return Err(error),
        }
        now = relay.clock.now();
    };

    // Bytes beyond the response would be read as the response to someone else's request.
    let has_surplus = server.input.len() > last_piece.end;
    if head.keeps_alive
        && !has_surplus
        && let Socket::Plain(stream) = server.socket
    {
        pool::put(&address, stream, now + timeouts.reuse);
    }
    Ok(relay
        .body(&server.input.data()[last_piece], Next::End)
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

/// The outer error is that the caller was blocked or evicted meanwhile.
async fn connect(
    deadline: &mut Deadline,
    address: &ServerAddress,
    timeout: Span,
) -> Result<io::Result<TcpStream>, Interrupt> {
    let mut connecting = std::pin::pin!(pool::connect(address));
    match deadline
        .within(timeout, |cx| connecting.as_mut().poll(cx))
        .await
    {
        Ok(connected) => Ok(connected),
        Err(Interrupt::TimedOut) => Ok(Err(io::ErrorKind::TimedOut.into())),
        Err(interrupt) => Err(interrupt),
    }
}

/// Sends the request, and relays heads up to the final one.
async fn request_head(
    relay: &mut Relay<'_, impl Downstream>,
    server: &mut BufferedSocket,
    mut unsent: &[u8],
    attempts: &mut Attempts,
    give_up_at: MonoTime,
) -> Result<ParsedResponse, ForwardError> {
    while !unsent.is_empty() {
        let deadline = relay.downstream.deadline();
        let sent = deadline
            .until(give_up_at, |cx| server.poll_send(cx, &mut unsent))
            .await?;
        // The upstream may have responded early and then closed. Reading finds that out.
        if sent.is_err() {
            break;
        }
    }
    loop {
        read(relay.downstream, server, give_up_at).await?;
        while let Some(mut head) = parse_response(server.input.data(), relay.is_to_head, |head| {
            relay.head(head, attempts)
        })? {
            server.input.consume(head.length);
            if !head.is_interim {
                head.keeps_alive &= unsent.is_empty();
                return Ok(head);
            }
            attempts.got_head();
            relay.flush().await?;
        }
    }
}

/// Reads more from the upstream, for as long as the caller stays. Gives the number of bytes.
fn read(
    downstream: &mut impl Downstream,
    server: &mut BufferedSocket,
    give_up_at: MonoTime,
) -> impl Future<Output = Result<usize, ForwardError>> {
    poll_fn(move |cx| match server.poll_fill(cx) {
        Poll::Ready(Ok(0)) => Poll::Ready(Err(ForwardError::Closed)),
        Poll::Ready(read) => Poll::Ready(read.map_err(ForwardError::Broken)),
        Poll::Pending => match downstream.poll_gone(cx) {
            Poll::Ready(gone) => Poll::Ready(Err(gone.into())),
            Poll::Pending => downstream
                .deadline()
                .poll_until(cx, give_up_at)
                .map(|interrupt| Err(interrupt.into())),
        },
    })
}
