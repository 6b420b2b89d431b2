//! The stages of a request. Each holds the request's [`Ticket`], and dereferences to it.
//!
//! The ticket is large and is handed on at each step, so it is boxed.

use super::Ticket;
use crate::clock::Clock;
use crate::message::Request;
use crate::reply::{Cause, Problem, Reply};
use std::marker::PhantomData;
use std::ops::Deref;

/// What the gate has decided about a request.
#[must_use]
pub enum Verdict {
    /// The request has been charged, and is to go to its upstream.
    Forward(Admitted),
    /// tidegate replies by itself.
    Reply(Replied),
}

/// A request whose routes and callers are known. Nothing has been charged.
pub struct Planned {
    pub(super) ticket: Box<Ticket>,
    /// Why it will be rejected. That waits for screening, so that `server.limits` count it too.
    pub(super) problem: Option<Box<Problem>>,
}

/// A request that has passed all the checks that need no body.
pub struct Screened {
    pub(super) ticket: Box<Ticket>,
}

/// A request that has been charged, and awaits the upstream's response.
pub struct Admitted {
    pub(super) ticket: Box<Ticket>,
}

/// A request whose response has begun. It holds its concurrency slots until it is dropped.
pub struct Settled {
    pub(super) ticket: Box<Ticket>,
}

/// A request that tidegate replies to by itself.
pub struct Replied {
    ticket: Box<Ticket>,
    reply: Reply,
}

/// The result of a step that may wait. With the request's stage, it makes the `Next` one.
///
/// Such a step only borrows its stage, so that a request keeps its ticket if the wait is cut short.
#[must_use]
pub struct Finding<Next> {
    reply: Option<Reply>,
    next: PhantomData<Next>,
}

impl<Next> Finding<Next> {
    pub(super) const PASSES: Self = Self {
        reply: None,
        next: PhantomData,
    };

    pub(super) fn reply(reply: Reply) -> Self {
        Self {
            reply: Some(reply),
            next: PhantomData,
        }
    }
}

impl Finding<Verdict> {
    #[inline(always)]
    fn into_verdict(self, ticket: Box<Ticket>) -> Verdict {
        match self.reply {
            None => Verdict::Forward(Admitted { ticket }),
            Some(reply) => Verdict::Reply(Replied::new(ticket, reply)),
        }
    }
}

macro_rules! deref_to_ticket {
    ($($stage:ident),*) => {
        $(impl Deref for $stage {
            type Target = Ticket;

            fn deref(&self) -> &Ticket {
                &self.ticket
            }
        })*
    };
}

deref_to_ticket!(Planned, Screened, Admitted, Settled, Replied);

impl Deref for Verdict {
    type Target = Ticket;

    fn deref(&self) -> &Ticket {
        match self {
            Self::Forward(admitted) => admitted,
            Self::Reply(replied) => replied,
        }
    }
}

impl Verdict {
    /// The reply, if the request is not forwarded.
    pub fn reply(&self) -> Option<&Reply> {
        match self {
            Self::Forward(_) => None,
            Self::Reply(replied) => Some(&replied.reply),
        }
    }
}

impl Planned {
    /// The stage that follows [`Self::screen`].
    #[inline(always)]
    pub fn into_screened(self, finding: Finding<Screened>) -> Result<Screened, Replied> {
        let ticket = self.ticket;
        match finding.reply {
            None => Ok(Screened { ticket }),
            Some(reply) => Err(Replied::new(ticket, reply)),
        }
    }

    /// Both steps at once, for a request whose whole body is at hand, or for a check.
    pub async fn screen_and_admit(
        &mut self,
        request: &Request<'_>,
        body: &[u8],
        clock: &impl Clock,
    ) -> Finding<Verdict> {
        if let Some(reply) = self.screen(request, clock).await.reply {
            return Finding::reply(reply);
        }
        let ticket = &mut *self.ticket;
        // A check has none of the body, which may hold a `_method` all the same.
        let is_whole = !ticket.is_check;
        if request.has_body
            && ticket.wants_form()
            && let Err(problem) = ticket.read_form(request, body, is_whole)
        {
            return Finding::reply(ticket.reject(&problem, request, clock));
        }
        ticket.admit(request, body, clock).await
    }

    /// The verdict that follows [`Self::screen_and_admit`].
    pub fn into_verdict(self, finding: Finding<Verdict>) -> Verdict {
        finding.into_verdict(self.ticket)
    }

    /// The same two calls, where nothing cuts the wait short.
    pub async fn decide(
        mut self,
        request: &Request<'_>,
        body: &[u8],
        clock: &impl Clock,
    ) -> Verdict {
        let finding = self.screen_and_admit(request, body, clock).await;
        self.into_verdict(finding)
    }

    /// Stands in for the finding of a step that was dropped while it waited.
    pub fn interrupt<Next>(
        &mut self,
        problem: &Problem,
        request: &Request,
        clock: &impl Clock,
    ) -> Finding<Next> {
        Finding::reply(self.ticket.interrupt(problem, request, clock))
    }
}

impl Screened {
    /// The verdict that follows [`Self::admit`].
    #[inline(always)]
    pub fn into_verdict(self, finding: Finding<Verdict>) -> Verdict {
        finding.into_verdict(self.ticket)
    }

    /// Stands in for the finding of a step that was dropped while it waited.
    pub fn interrupt(
        &mut self,
        problem: &Problem,
        request: &Request,
        clock: &impl Clock,
    ) -> Finding<Verdict> {
        Finding::reply(self.ticket.interrupt(problem, request, clock))
    }
}

impl Replied {
    pub(super) fn new(mut ticket: Box<Ticket>, mut reply: Reply) -> Self {
        // Every 5xx but the operator's own has had its cause noted.
        if reply.status >= 500 && ticket.record.failure.is_none() {
            ticket.note_failure(Cause::CustomReply.into());
        }
        ticket.record_status(reply.status);
        ticket.add_id_if_failed(&mut reply.headers);
        Self { ticket, reply }
    }

    /// Ends the ticket, and gives what the caller is to get.
    pub fn into_reply(self) -> Reply {
        self.reply
    }
}
