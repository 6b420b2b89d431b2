//! The way back to the caller. Every response passes through here, whichever forwarder read it and
//! whichever protocol will carry it.

use super::error::ForwardError;
use crate::clock::{Clock, MonoTime, SystemClock};
use crate::gate::{Admitted, Settled};
use crate::message::{Field, Headers};
use crate::observe::warn_rarely;
use crate::proxy::downstream::{CallerGone, Downstream, Next};
use crate::proxy::http1::{BadResponse, Framing, ResponseHead};
use crate::proxy::upstream::{Attempts, Balancer};
use crate::reply::{Cause, Problem, UpstreamError};
use tokio::net::TcpStream;

pub struct Relay<'d, D> {
    pub downstream: &'d mut D,
    pub clock: &'static SystemClock,
    /// Whether the request is HEAD, so that the response has no body.
    pub is_to_head: bool,
    upstream: &'d Balancer,
    stage: Stage,
}

enum Stage {
    AwaitingHead(Admitted),
    RelayingBody(Settled),
    Finished,
}

impl<'d, D: Downstream> Relay<'d, D> {
    pub fn new(
        downstream: &'d mut D,
        admitted: Admitted,
        upstream: &'d Balancer,
        is_to_head: bool,
    ) -> Self {
        let clock = downstream.deadline().clock();
        Self {
            downstream,
            clock,
            is_to_head,
            upstream,
            stage: Stage::AwaitingHead(admitted),
        }
    }

    /// Whether the final head has been relayed.
    pub fn has_response(&self) -> bool {
        !matches!(self.stage, Stage::AwaitingHead(_))
    }

    /// Whether the end of the response has been relayed.
    pub fn is_finished(&self) -> bool {
        matches!(self.stage, Stage::Finished)
    }

    /// When the final head arrived, while its body is being relayed.
    pub fn responded_at(&self) -> Option<MonoTime> {
        match &self.stage {
            Stage::RelayingBody(settled) => Some(settled.now()),
            _ => None,
        }
    }

    /// Takes an interim or final head, and queues it for the caller. A final one settles the ticket.
    pub fn head(&mut self, head: &ResponseHead, attempts: &Attempts) -> Result<(), BadResponse> {
        let ResponseHead {
            status, headers, ..
        } = *head;
        if status == 101 && !self.downstream.wants_upgrade() {
            return Err(BadResponse::Status(status));
        }
        let clock = self.clock;
        self.stage = match std::mem::replace(&mut self.stage, Stage::Finished) {
            Stage::AwaitingHead(mut admitted) if head.is_interim() => {
                self.downstream.queue_head(head, |out| {
                    admitted.write_interim_headers(status, headers, clock, out)
                });
                Stage::AwaitingHead(admitted)
            }
            Stage::AwaitingHead(admitted) => {
                let mut settled = admitted.settle(status, headers, clock);
                if status >= 500 {
                    let cause = Cause::Upstream(UpstreamError::Status);
                    settled.note_failure(attempts.fail(self.upstream, cause, settled.now()), clock);
                }
                if settled.may_shorten_body() && headers.has(Field::ContentLength) {
                    self.queue_head_without_length(head, &mut settled);
                } else {
                    self.queue_final_head(head, &mut settled);
                }
                Stage::RelayingBody(settled)
            }
            later => later,
        };
        Ok(())
    }

    #[inline(always)]
    fn queue_final_head(&mut self, head: &ResponseHead, settled: &mut Settled) {
        let clock = self.clock;
        self.downstream.queue_head(head, |out| {
            settled.write_headers(head.status, head.headers, clock, out)
        });
    }

    #[cold]
    fn queue_head_without_length(&mut self, head: &ResponseHead, settled: &mut Settled) {
        let others = head
            .headers
            .iter()
            .filter(|(field, _)| *field != Field::ContentLength);
        let lines: Vec<_> = others.map(|(_, line)| *line).collect();
        let head = ResponseHead {
            headers: &Headers::new(&lines),
            framing: Framing::UntilClose,
            ..*head
        };
        self.queue_final_head(&head, settled);
    }

    /// Takes each piece of the body, without any chunk framing, and the body's end.
    ///
    /// It sees all of every body that the gate has to read. Others may take [`Self::bypass`].
    pub async fn body(&mut self, bytes: &[u8], next: Next) -> Result<(), CallerGone> {
        let Stage::RelayingBody(settled) = &mut self.stage else {
            return Ok(());
        };
        let is_last = !matches!(next, Next::More);
        let bytes = settled.read_body(bytes, is_last);
        if is_last {
            // This settles tokens and frees slots before the caller can know that the request has finished.
            self.finish(!matches!(next, Next::CutShort));
        }
        self.downstream.send_body(&bytes, next).await
    }

    /// The caller's socket, if the middle of the body may go straight there because nothing reads it.
    pub fn bypass(&self) -> Option<&TcpStream> {
        match &self.stage {
            Stage::RelayingBody(settled) if settled.model_call().is_none() => {
                self.downstream.plain_output()
            }
            _ => None,
        }
    }

    /// Sends what is queued. Call it before waiting for the upstream.
    pub async fn flush(&mut self) -> Result<(), CallerGone> {
        self.downstream.flush().await?;
        // A stream that is never slow never waits, and so would not notice a block.
        if self.downstream.deadline().is_blocked() {
            return Err(CallerGone::Blocked);
        }
        Ok(())
    }

    /// Ends a request whose forwarding has failed.
    pub async fn fail(&mut self, error: ForwardError, attempts: &Attempts) {
        let error = match error {
            ForwardError::CallerGone(gone) if gone.is_shutdown() => {
                ForwardError::BadRequest(Problem::STOPPING)
            }
            ForwardError::CallerGone(_) => return,
            error => error,
        };
        if self.is_finished() {
            return;
        }
        let upstream = self.upstream;
        let problem = error.problem();
        let cause = error.cause(self.has_response());
        let is_upstreams_fault = matches!(cause, Some(Cause::Upstream(_)));
        let failure = cause.map(|cause| attempts.fail(upstream, cause, self.clock.now()));
        // If the caller has gone meanwhile, there is nothing more to do for it.
        let _ = match std::mem::replace(&mut self.stage, Stage::Finished) {
            Stage::AwaitingHead(mut admitted) => {
                if let Some(failure) = failure {
                    admitted.note_failure(failure);
                }
                let replied = if is_upstreams_fault {
                    warn_rarely!(upstream = upstream.config.name, route = admitted.route().name, cause = %error, "{}", problem.detail);
                    admitted.fail(problem, attempts.was_sent(), self.clock)
                } else {
                    admitted.abandon(&problem, attempts.was_sent(), self.clock)
                };
                let reply = replied.into_reply();
                self.downstream.send_reply(reply).await
            }
            Stage::RelayingBody(mut settled) => {
                if let Some(failure) = failure {
                    settled.note_failure(failure, self.clock);
                }
                self.stage = Stage::RelayingBody(settled);
                self.body(&[], Next::CutShort).await
            }
            Stage::Finished => Ok(()),
        };
    }
}

impl<D> Relay<'_, D> {
    #[inline(always)]
    fn finish(&mut self, is_whole: bool) {
        match std::mem::replace(&mut self.stage, Stage::Finished) {
            Stage::AwaitingHead(admitted) => admitted.give_up(self.clock),
            Stage::RelayingBody(settled) => settled.finish(is_whole, self.clock),
            Stage::Finished => {}
        }
    }
}

/// A caller who hangs up still pays for what a model has done.
impl<D> Drop for Relay<'_, D> {
    fn drop(&mut self) {
        self.finish(false);
    }
}
