//! The state of one request that Pingora's session, its hooks and the code that polls it all share.
//!
//! All three run in one task. The session stores no waker when it waits on this state: the code that
//! changes the state polls Pingora again straight afterwards.

use super::request::Options;
use crate::clock::{MonoTime, SECOND, Span, SystemClock};
use crate::proxy::forward::error::ForwardError;
use crate::proxy::upstream::{Attempts, Balancer};
use bytes::Bytes;
use pingora::protocols::http::HttpTask;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Poll;

/// The most of a streamed body that is kept in case the request must be sent again.
pub(super) const MAX_KEPT_FOR_RESEND: usize = 64 << 10;

#[derive(Clone)]
pub struct SharedExchange(Arc<Mutex<Exchange>>);

impl SharedExchange {
    pub(super) fn new(exchange: Exchange) -> Self {
        Self(Arc::new(Mutex::new(exchange)))
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Exchange> {
        crate::lock(&self.0)
    }
}

pub(super) struct Exchange {
    pub upstream: Arc<Balancer>,
    pub attempts: Attempts,
    pub options: Options,
    pub clock: &'static SystemClock,
    pub is_connected: bool,
    /// Whether it is on an HTTP/2 connection with other requests.
    pub shares_connection: bool,
    /// When a connection was made, or bytes last moved in either direction.
    pub last_progress: MonoTime,
    pub upload: Upload,
    /// Parts of the response that the caller has yet to get.
    pub tasks: Vec<HttpTask>,
    /// Why Pingora gave up.
    pub error: Option<ForwardError>,
    /// The request has failed outside Pingora, which is to stop.
    pub is_abandoned: bool,
}

impl Exchange {
    pub fn new(
        upstream: Arc<Balancer>,
        attempts: Attempts,
        options: Options,
        upload: Upload,
        clock: &'static SystemClock,
        now: MonoTime,
    ) -> Self {
        Self {
            upstream,
            attempts,
            options,
            clock,
            is_connected: false,
            shares_connection: false,
            last_progress: now,
            upload,
            tasks: Vec::new(),
            error: None,
            is_abandoned: false,
        }
    }

    /// How long there may be no progress. `wants_body` says that Pingora is waiting for the caller.
    pub fn timeout(&self, has_response: bool, wants_body: bool, caller_pause: Span) -> Span {
        let timeouts = &self.upstream.config.timeouts;
        if has_response {
            timeouts.idle
        } else if !self.is_connected {
            // Pingora times the connect itself, and then tries the next server.
            timeouts.connect + timeouts.response + SECOND
        } else if wants_body {
            timeouts.idle.max(caller_pause)
        } else {
            timeouts.response
        }
    }
}

/// The request's body, on its way to Pingora.
pub(super) struct Upload {
    /// What was read before forwarding began. Pingora takes it at the start of each attempt.
    start: Bytes,
    /// What Pingora has taken since, so long as all of that could be kept.
    rest: Option<Vec<u8>>,
    /// A piece that Pingora has yet to take, and whether it is the last.
    next: Option<(Bytes, bool)>,
    /// Whether Pingora has taken the last piece.
    pub is_done: bool,
    /// Whether Pingora is waiting for a piece.
    pub is_wanted: bool,
}

impl Upload {
    pub fn new(start: Bytes, is_done: bool) -> Self {
        Self {
            start,
            rest: Some(Vec::new()),
            next: None,
            is_done,
            is_wanted: false,
        }
    }

    pub fn supply(&mut self, piece: Bytes, is_last: bool) {
        if is_last || !piece.is_empty() {
            self.next = Some((piece, is_last));
        }
    }

    /// The next piece, or `None` at the end. It is never empty, since Pingora would write an empty
    /// last piece as a chunk, and so end a chunked body twice.
    pub fn poll_next(&mut self) -> Poll<Option<Bytes>> {
        let Some((piece, is_last)) = self.next.take() else {
            self.is_wanted = true;
            return Poll::Pending;
        };
        self.is_done = is_last;
        match &mut self.rest {
            Some(rest) if self.start.len() + rest.len() + piece.len() <= MAX_KEPT_FOR_RESEND => {
                rest.extend_from_slice(&piece)
            }
            _ => self.forget(),
        }
        Poll::Ready((!piece.is_empty()).then_some(piece))
    }

    /// All that has been read so far, to send at the start of an attempt.
    pub fn read_so_far(&self) -> Option<Bytes> {
        let bytes = match self.rest.as_deref()? {
            [] => self.start.clone(),
            rest => [&self.start, rest].concat().into(),
        };
        (!bytes.is_empty()).then_some(bytes)
    }

    /// Call it at the start of each attempt. Pingora ends a resent body only along with the bytes that
    /// were read so far. If there are none, it has to read the end again.
    pub fn repeat_empty_end(&mut self) {
        if self.is_done && self.start.is_empty() && self.rest.as_deref() == Some(&[]) {
            self.is_done = false;
            self.next = Some((Bytes::new(), true));
        }
    }

    pub fn can_be_resent(&self) -> bool {
        self.rest.is_some()
    }

    /// Frees what was kept for another attempt.
    pub fn forget(&mut self) {
        self.start = Bytes::new();
        self.rest = None;
    }
}
