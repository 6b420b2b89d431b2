//! What the caller sends after the head has left: a long body, or its side of a tunnel.

use crate::proxy::downstream::{CallerGone, Downstream};
use crate::proxy::forward::error::ForwardError;
use crate::proxy::ledger::Part;
use crate::proxy::socket::{Buffer, BufferedSocket, SMALL_BUFFER, Socket, splice};
use std::task::{Context, Poll, Waker};

#[derive(Default)]
pub struct Upload {
    /// What has been read from the caller, and not yet taken by the server.
    unsent: Buffer,
    /// Whether `unsent`, or the TLS layer, may hold bytes.
    needs_flush: bool,
    /// The server has stopped reading. It may still have sent a response.
    is_broken: bool,
    /// Once a byte has been read, the request cannot be sent again.
    pub has_begun: bool,
}

/// What one step has come to.
#[derive(Clone, Copy, PartialEq)]
pub enum Step {
    Moved,
    WaitsForCaller,
    WaitsForServer,
    /// There is nothing more to send, or nobody to send it to.
    Ended,
}

impl Upload {
    /// Whether the server has been sent all that the caller had to send.
    pub fn is_whole(&self, downstream: &impl Downstream) -> bool {
        !self.needs_flush && downstream.is_body_done()
    }

    /// Moves at most one piece, so that the other direction gets its turn. Call it until [`Self::is_whole`].
    #[inline(never)]
    pub fn step(
        &mut self,
        cx: &mut Context,
        downstream: &mut impl Downstream,
        server: &mut BufferedSocket,
    ) -> Result<Step, ForwardError> {
        if self.is_broken {
            return Ok(Step::Ended);
        }
        if self.needs_flush {
            return self.flush(cx, downstream, server);
        }
        if let Socket::Plain(to) = &server.socket {
            let take = |from: &_, max| splice(from, to, max, &mut self.unsent);
            if downstream.splice_body(cx, take).map_err(CallerGone::from)? > 0 {
                self.has_begun = true;
                self.needs_flush = !self.unsent.is_empty();
                return Ok(Step::Moved);
            }
        }
        let pass_on = |mut piece: &[u8]| {
            self.has_begun = true;
            // Most pieces go out at once, with no copy. A wait or an error shows again in `flush`.
            if !self.needs_flush {
                let sent = server.poll_send(&mut Context::from_waker(Waker::noop()), &mut piece);
                self.needs_flush = !(piece.is_empty() && matches!(sent, Poll::Ready(Ok(()))));
            }
            self.unsent.is_streaming = piece.len() > SMALL_BUFFER;
            self.unsent.extend(piece);
        };
        Ok(match downstream.poll_body(cx, pass_on)? {
            Poll::Ready(()) => Step::Moved,
            Poll::Pending => Step::WaitsForCaller,
        })
    }

    fn flush(
        &mut self,
        cx: &mut Context,
        downstream: &mut impl Downstream,
        server: &mut BufferedSocket,
    ) -> Result<Step, ForwardError> {
        let mut rest = self.unsent.data();
        let sent = server.poll_send(cx, &mut rest);
        let count = self.unsent.len() - rest.len();
        self.unsent.consume(count);
        match sent {
            Poll::Ready(Ok(())) => self.needs_flush = !self.unsent.is_empty(),
            Poll::Ready(Err(_)) => self.is_broken = true,
            Poll::Pending => {}
        }
        let held = if self.needs_flush {
            self.unsent.capacity() + server.send_buffer()
        } else {
            0
        };
        downstream.claim().set(Part::Upload, held)?;
        Ok(if sent.is_pending() && count == 0 {
            Step::WaitsForServer
        } else {
            Step::Moved
        })
    }
}
