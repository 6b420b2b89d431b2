//! The caller's side of a request: one trait, [`Downstream`], for HTTP/1 and HTTP/2.
//!
//! The two protocols own every deadline on the caller's side, and are the only code that turns a
//! response into bytes. They give each request to a [`Handler`].

mod date;
mod h1;
mod h2;
mod linger;
mod protocol;

pub use linger::close;
pub use protocol::Connection;

use super::deadline::{Deadline, Interrupt, is_aborting};
use super::http1::ResponseHead;
use super::ledger::Claim;
use super::upstream::SignIn;
use crate::address::Address;
use crate::clock::MonoTime;
use crate::index::ListenerIndex;
use crate::message::{HeaderSink, Request};
use crate::reply::{Bound, Problem, Reply};
use http::HeaderMap;
use std::io;
use std::task::{Context, Poll};
use tokio::net::TcpStream;

/// One request of a caller, after its head: the rest of the request, and the way to respond.
///
/// A response that is neither ended nor replaced by a reply is aborted, so that the caller cannot
/// take it for a whole one.
pub trait Downstream: Send {
    /// What takes the headers of a response.
    type Headers: HeaderSink;
    /// Whether the protocol keeps the letter case of header names.
    const KEEPS_CASE: bool;
    /// Whether a response's trailers reach the caller.
    const SENDS_TRAILERS: bool;

    /// Says when the request arrived.
    fn begin(&mut self, now: MonoTime);

    /// Claims the memory of the request's head. Call it before waiting while the head is borrowed.
    fn claim_head(&mut self) -> Result<(), Bound>;

    /// The timer of this request's task.
    fn deadline(&mut self) -> &mut Deadline;

    /// What this request's task holds.
    fn claim(&mut self) -> &mut Claim {
        &mut self.deadline().claim
    }

    /// Whether the caller asks to switch to another protocol. After a 101, the body is that protocol.
    fn wants_upgrade(&self) -> bool;

    /// The length of the request's body, if the head gave it.
    fn declared_length(&self) -> Option<u64>;

    /// Whether all of the request's body has been read.
    fn is_body_done(&self) -> bool;

    /// Gives `take` what has arrived of the body. It may be ready with nothing, at the body's end.
    /// It sends any `100 Continue` that the caller waits for, and enforces `bounds.pause`.
    fn poll_body(
        &mut self,
        cx: &mut Context,
        take: impl FnMut(&[u8]),
    ) -> Poll<Result<(), BodyError>>;

    /// If a long run of the body is next on a plain socket, this lets `take` read up to that many bytes
    /// of it directly. It gives the number that `take` has read, and never waits.
    fn splice_body(
        &mut self,
        _: &mut Context,
        _take: impl FnOnce(&TcpStream, u64) -> io::Result<usize>,
    ) -> io::Result<usize> {
        Ok(0)
    }

    /// Ready once the caller has gone. While a body is being read, [`Self::poll_body`] finds that out.
    fn poll_gone(&mut self, cx: &mut Context) -> Poll<CallerGone>;

    /// Like [`Self::poll_gone`], for a request whose body nobody is reading yet.
    fn poll_gone_while_held(&mut self, cx: &mut Context) -> Poll<CallerGone> {
        self.poll_gone(cx)
    }

    /// Queues an interim or final head, with the headers that `write_headers` adds.
    fn queue_head(&mut self, head: &ResponseHead, write_headers: impl FnOnce(&mut Self::Headers));

    /// Sends a piece of the response's body. With [`Next::More`], it may stay queued until a flush.
    fn send_body(
        &mut self,
        bytes: &[u8],
        next: Next,
    ) -> impl Future<Output = Result<(), CallerGone>> + Send;

    /// The caller's socket, if the next bytes of the response's body may be written to it as they are.
    fn plain_output(&self) -> Option<&TcpStream> {
        None
    }

    /// Sends all that is queued.
    fn flush(&mut self) -> impl Future<Output = Result<(), CallerGone>> + Send;

    /// Sends a whole response of tidegate's own.
    fn send_reply(&mut self, reply: Reply) -> impl Future<Output = Result<(), CallerGone>> + Send;
}

/// What follows a piece of a response's body.
#[derive(Debug)]
pub enum Next {
    More,
    /// The response is whole.
    End,
    /// The response is whole after these trailers.
    Trailers(Box<HeaderMap>),
    /// The upstream broke off, and the caller must be able to tell.
    CutShort,
}

/// What a protocol gives its requests to.
///
/// There are two steps, so that the memory of the request's head is free while it is forwarded.
pub trait Handler: Copy + Send + Sync + 'static {
    /// A request that is ready to be forwarded. It borrows nothing from the head.
    type Admitted: Send;

    fn admit(
        self,
        connection: &ConnectionInfo,
        request: &Request<'_>,
        downstream: &mut impl Downstream,
    ) -> impl Future<Output = Result<Self::Admitted, NotForwarded>> + Send;

    fn forward(
        self,
        admitted: Self::Admitted,
        downstream: &mut impl Downstream,
    ) -> impl Future<Output = ()> + Send;
}

/// What all the requests of one connection share.
pub struct ConnectionInfo {
    /// The other end, or the address that a PROXY header named.
    pub peer: Address,
    /// Whom the connection is accounted to between requests. A trusted proxy's is nobody's.
    pub holder: Option<Address>,
    pub listener: ListenerIndex,
    pub is_tls: bool,
    /// When it was accepted.
    pub opened: MonoTime,
    pub sign_in: SignIn,
}

/// Why a request goes no further than the gate.
#[derive(Debug)]
pub enum NotForwarded {
    /// The caller is to get this.
    Reply(Reply),
    CallerGone(#[expect(dead_code, reason = "nothing reports the cause yet")] CallerGone),
}

impl From<CallerGone> for NotForwarded {
    fn from(gone: CallerGone) -> Self {
        Self::CallerGone(gone)
    }
}

/// Why nothing more can be sent to a caller.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum CallerGone {
    #[error("the caller hung up")]
    HungUp,
    #[error("the caller's connection broke: {0}")]
    Broken(io::ErrorKind),
    #[error("the caller's HTTP/2 stream was reset: {0}")]
    Reset(::h2::Reason),
    #[error("the caller paused for too long")]
    TimedOut,
    #[error("the caller was blocked")]
    Blocked,
    #[error("the caller was dropped: {0}")]
    Dropped(#[from] Bound),
}

impl CallerGone {
    /// Whether tidegate is ending the request in order to stop. The caller is then still there.
    pub fn is_shutdown(self) -> bool {
        matches!(self, Self::Blocked) && is_aborting()
    }
}

impl From<Interrupt> for CallerGone {
    fn from(interrupt: Interrupt) -> Self {
        match interrupt {
            Interrupt::TimedOut => Self::TimedOut,
            Interrupt::Blocked => Self::Blocked,
            Interrupt::Evicted(bound) => Self::Dropped(bound),
        }
    }
}

impl From<io::Error> for CallerGone {
    fn from(error: io::Error) -> Self {
        Self::Broken(error.kind())
    }
}

/// Why a request's body could not be read.
#[derive(Debug)]
pub enum BodyError {
    /// The caller is still there, and is to be told this.
    Invalid(Problem),
    CallerGone(CallerGone),
}

impl From<Problem> for BodyError {
    fn from(problem: Problem) -> Self {
        Self::Invalid(problem)
    }
}

impl From<Bound> for BodyError {
    fn from(bound: Bound) -> Self {
        Self::Invalid(bound.into())
    }
}

impl From<CallerGone> for BodyError {
    fn from(gone: CallerGone) -> Self {
        if gone.is_shutdown() {
            return Problem::STOPPING.into();
        }
        Self::CallerGone(gone)
    }
}

/// An interrupted wait for more of a body.
impl From<Interrupt> for BodyError {
    fn from(interrupt: Interrupt) -> Self {
        match interrupt {
            Interrupt::TimedOut => Problem::SLOW_BODY.into(),
            Interrupt::Blocked => CallerGone::Blocked.into(),
            Interrupt::Evicted(bound) => bound.into(),
        }
    }
}
