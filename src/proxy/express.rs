//! The fast path: a whole, plain request to a plain HTTP/1.1 upstream, and any answer back.
//!
//! The gate has already spoken, and the edits, the framing rules and the choice of server are those
//! that Pingora's path uses. Only the moving of bytes is done here.

use super::framing::Framing;
use super::h1::{Admitted, Connection, Next};
use super::head::Manner;
use super::heads::Answer;
use super::pool;
use super::upstream::{Attempts, Balancer, ServerAddress};
use super::watch::Interrupt;
use super::wire::{Socket, Wire};
use crate::clock::{Clock, Nanos};
use crate::gate::Ticket;
use crate::message::{Field, Header, Headers, Put};
use crate::reply::Problem;
use std::io::Write;
use std::mem::MaybeUninit;
use std::task::Poll;

/// Pingora's bounds on an answer's head.
const MOST_LINES: usize = 256;
const LARGEST_HEAD: usize = 1 << 20;

/// Why there is no answer to relay.
enum Stop {
    /// The upstream closed the connection, as it may do to one that it thinks idle.
    Closed,
    Failed(Problem),
    CallerGone,
}

impl From<Interrupt> for Stop {
    fn from(interrupt: Interrupt) -> Self {
        if interrupt == Interrupt::TimedOut { Self::Failed(Problem::LATE_ANSWER) } else { Self::CallerGone }
    }
}

/// What the head of an answer says of the rest.
#[derive(Clone, Copy)]
struct Rest {
    is_interim: bool,
    framing: Framing,
    server_stays: bool,
    caller_stays: bool,
}

#[inline]
pub async fn forward(caller: &mut Connection, admitted: Admitted, upstream: &Balancer) -> Next {
    let Admitted { mut ticket, message, manner, is_idempotent, .. } = admitted;
    let (clock, timeouts) = (&caller.watch.proxy.clock, &upstream.config.timeouts);
    let (mut attempts, mut now) = (Attempts::new(is_idempotent), ticket.now());
    let problem = loop {
        let Some(address) = attempts.next(upstream, now) else { break attempts.problem() };
        let (stream, is_reused) = match pool::take(&address, now) {
            Some(stream) => (stream, true),
            None => match Box::pin(connect(caller, &address, timeouts.connect)).await {
                Ok(Ok(stream)) => {
                    now = clock.now();
                    (stream, false)
                }
                Ok(Err(cause)) => {
                    now = clock.now();
                    attempts.failed_to_connect(
                        upstream,
                        address,
                        cause.kind() == std::io::ErrorKind::TimedOut,
                        &cause,
                        now,
                    );
                    continue;
                }
                Err(()) => return Next::Abort,
            },
        };
        let (mut server, mut out) = (Wire::new(Socket::Plain(stream)), Vec::new());
        match ask(caller, &mut server, &message, &mut ticket, manner, now + timeouts.response, &mut out).await {
            Ok(answer) => {
                let reuse_until = |now: Nanos| now + timeouts.reuse;
                return relay(caller, server, out, answer, ticket, timeouts.idle, |stream, now| {
                    pool::put(address, stream, reuse_until(now))
                })
                .await;
            }
            Err(Stop::Closed) if attempts.may_resend(is_reused) => now = clock.now(),
            Err(Stop::Closed) => break Problem::NO_ANSWER,
            Err(Stop::Failed(problem)) => break problem,
            Err(Stop::CallerGone) => return Next::Abort,
        }
    };
    let reply = upstream.fail(&mut ticket, problem, clock);
    drop(ticket);
    Box::pin(caller.reply(&reply, manner, clock.now())).await
}

/// The outer error says that the caller has gone.
async fn connect(
    caller: &mut Connection,
    address: &ServerAddress,
    timeout: Nanos,
) -> Result<std::io::Result<tokio::net::TcpStream>, ()> {
    let mut connecting = std::pin::pin!(pool::connect(address));
    match caller.watch.within(timeout, |cx| connecting.as_mut().poll(cx)).await {
        Ok(connected) => Ok(connected),
        Err(Interrupt::TimedOut) => Ok(Err(std::io::ErrorKind::TimedOut.into())),
        Err(Interrupt::Blocked) => Err(()),
    }
}

/// Sends the request, and leaves the edited head of its final answer in `out`.
#[inline]
async fn ask(
    caller: &mut Connection,
    server: &mut Wire,
    mut message: &[u8],
    ticket: &mut Ticket,
    manner: Manner,
    deadline: Nanos,
    out: &mut Vec<u8>,
) -> Result<Rest, Stop> {
    // If the write fails, the upstream may still have answered early. Reading finds out.
    while !message.is_empty() && caller.watch.until(deadline, |cx| server.poll_send(cx, &mut message)).await?.is_ok() {}
    loop {
        let read = caller.watch.until(deadline, |cx| match server.poll_fill(cx) {
            Poll::Pending => caller.wire.poll_gone(cx).map(|()| Err(Stop::CallerGone)),
            Poll::Ready(Ok(1..)) => Poll::Ready(Ok(())),
            Poll::Ready(_) => Poll::Ready(Err(Stop::Closed)),
        });
        read.await??;
        while let Some(answer) = take_head(caller, server, ticket, manner, out).map_err(Stop::Failed)? {
            if !answer.is_interim {
                return Ok(Rest { server_stays: answer.server_stays && message.is_empty(), ..answer });
            }
            caller.send(out).await.map_err(|()| Stop::CallerGone)?;
            out.clear();
        }
    }
}

/// If a whole head has arrived, settles the ticket by it and writes it afresh.
#[inline]
fn take_head(
    caller: &Connection,
    server: &mut Wire,
    ticket: &mut Ticket,
    manner: Manner,
    out: &mut Vec<u8>,
) -> Result<Option<Rest>, Problem> {
    let bytes = server.input.data();
    let (mut lines, mut lenient_lines) = ([const { MaybeUninit::uninit() }; MOST_LINES], Vec::new());
    let (mut head, mut parser) = (httparse::Response::new(&mut []), httparse::ParserConfig::default());
    let mut parsed = parser.parse_response_with_uninit_headers(&mut head, bytes, &mut lines);
    let is_old_fashioned = parsed.is_err();
    if is_old_fashioned {
        // Pingora accepts these two, which a proxy must mend (RFC 9112 section 5).
        parser.allow_spaces_after_header_name_in_responses(true).allow_obsolete_multiline_headers_in_responses(true);
        lenient_lines.resize(MOST_LINES, MaybeUninit::uninit());
        parsed = parser.parse_response_with_uninit_headers(&mut head, bytes, &mut lenient_lines);
    }
    let length = match parsed {
        Ok(httparse::Status::Complete(length)) => length,
        Ok(httparse::Status::Partial) if bytes.len() < LARGEST_HEAD => return Ok(None),
        _ => return Err(Problem::NO_ANSWER),
    };
    // This request asked for no upgrade.
    let status = head.code.filter(|&status| status >= 100 && status != 101).ok_or(Problem::NO_ANSWER)?;
    let (unfolded, unfolded_lines): (Vec<_>, Vec<_>);
    let lines = if is_old_fashioned {
        unfolded = head.headers.iter().map(|line| pingora::http::header_value_from_slice(line.value)).collect();
        unfolded_lines = head
            .headers
            .iter()
            .zip(&unfolded)
            .map(|(line, value)| Header { name: line.name, value: value.as_bytes() })
            .collect();
        &unfolded_lines
    } else {
        &*head.headers
    };
    let headers = Headers::new(lines);
    let framing = Framing::of_answer(status, manner.is_head, &headers).map_err(|_| Problem::NO_ANSWER)?;
    let is_sound =
        !(headers.has(Field::TransferEncoding) && headers.has(Field::ContentLength)) && framing != Framing::UntilClose;
    let server_stays = is_sound && head.version == Some(1) && !headers.asks_to_close();
    out.reserve(bytes.len() + 512);
    let answer = Answer { status, reason: head.reason.unwrap_or_default(), headers: &headers, framing };
    let caller_stays = answer.write(out, ticket, manner, &caller.watch.proxy.clock);
    server.input.consume(length);
    Ok(Some(Rest { is_interim: status < 200, framing, server_stays, caller_stays }))
}

/// Sends the head in `out`, and the body as it comes. `keep` takes a connection that can serve again.
#[inline]
async fn relay(
    caller: &mut Connection,
    mut server: Wire,
    mut out: Vec<u8>,
    answer: Rest,
    ticket: Box<Ticket>,
    idle: Nanos,
    keep: impl FnOnce(tokio::net::TcpStream, Nanos),
) -> Next {
    let (mut framing, mut now) = (answer.framing, ticket.now());
    let is_chunked = !matches!(framing, Framing::Length(_));
    let is_whole = loop {
        let data = server.input.data();
        let used = match framing {
            // The middle of a long body goes out from the buffer that it came into.
            Framing::Length(left) if out.is_empty() && (data.len() as u64) < left => {
                if caller.send(data).await.is_err() {
                    return Next::Abort;
                }
                framing.decode(data, |_| {})
            }
            _ if is_chunked => framing.decode(data, |bytes| _ = put_chunk(&mut out, bytes)),
            _ => framing.decode(data, |bytes| out.extend_from_slice(bytes)),
        };
        let Ok(used) = used else { break false };
        // A read that filled the buffer is likely to have more behind it.
        server.input.is_streaming = used >= 8 << 10;
        server.input.consume(used);
        if framing.is_done() {
            break true;
        }
        if (!out.is_empty() && caller.send(&out).await.is_err()) || caller.watch.is_blocked() {
            return Next::Abort;
        }
        out = Vec::new();
        let read = caller.watch.within(idle, |cx| match server.poll_fill(cx) {
            Poll::Pending => caller.wire.poll_gone(cx).map(|()| None),
            Poll::Ready(read) => Poll::Ready(Some(read)),
        });
        match read.await {
            Ok(Some(Ok(1..))) => now = caller.watch.proxy.clock.now(),
            Ok(Some(Ok(0))) => break framing == Framing::UntilClose,
            Ok(Some(Err(_))) | Err(Interrupt::TimedOut) => break false,
            Ok(None) | Err(Interrupt::Blocked) => return Next::Abort,
        }
    };
    if !is_whole {
        ticket.gate().core.metrics.upstream_errors.add(0, 1);
    } else if is_chunked {
        out.put("0\r\n\r\n");
    }
    // Bytes beyond the answer would be read as the answer to someone else's request.
    if let (Socket::Plain(stream), true) = (server.socket, is_whole && answer.server_stays && server.input.is_empty()) {
        keep(stream, now);
    }
    // Its place under a concurrent limit is free before the caller can know that it has finished.
    drop(ticket);
    match caller.send(&out).await {
        Ok(()) if is_whole && answer.caller_stays => Next::Reuse,
        Ok(()) if is_whole => Next::Close,
        _ => Next::Abort,
    }
}

fn put_chunk(out: &mut Vec<u8>, bytes: &[u8]) -> std::io::Result<()> {
    out.reserve(bytes.len() + 32);
    write!(out, "{:X}\r\n", bytes.len())?;
    out.put(bytes).put("\r\n");
    Ok(())
}
