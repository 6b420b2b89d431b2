//! Choosing the reply to a request that does not pass, and the wait that it states.

use super::charge::{Charge, Decision};
use super::cost::Calls;
use super::counting::ChargeOutcome;
use super::identify::Callers;
use super::{Gate, Replied, Ticket};
use crate::address::Address;
use crate::caller::AnonymousReason;
use crate::clock::{Clock, MINUTE, SECOND, Span};
use crate::counter::NEVER;
use crate::matching::HostName;
use crate::mcp::Body;
use crate::message::Request;
use crate::observe::{LogEntry, Outcome, Reason};
use crate::reply::{Bound, Problem, Reply, refuse_calls};
use std::sync::Arc;

impl Gate {
    /// The reply to bytes that are no valid request.
    pub fn malformed(
        self: Arc<Self>,
        problem: &Problem,
        peer: Address,
        clock: &impl Clock,
    ) -> Reply {
        let mut ticket = Ticket::new(self, Callers::anonymous(peer, false), clock.now());
        ticket.begin_reply(Outcome::Invalid);
        if ticket.gate.services.log.is_some() {
            ticket.record.log = Some(LogEntry::of_unread(clock.wall()));
        }
        let reply = ticket.reply_to_problem(problem, clock);
        Replied::new(ticket, reply).into_reply()
    }
}

impl Ticket {
    /// The reply to a request that cannot be counted or forwarded. It costs the route's limits nothing.
    pub(super) fn reject(
        &mut self,
        problem: &Problem,
        request: &Request,
        clock: &impl Clock,
    ) -> Reply {
        self.read_counters(request, Calls::Free, clock);
        let is_unmatched = *problem == Problem::NO_ROUTE;
        self.begin_reply(if is_unmatched {
            Outcome::Uncounted
        } else {
            Outcome::Invalid
        });
        self.reply_to_problem(problem, clock)
    }

    /// The reply to a request that is ended while a step of the gate waits.
    #[cold]
    pub(super) fn interrupt(
        &mut self,
        problem: &Problem,
        request: &Request,
        clock: &impl Clock,
    ) -> Reply {
        self.now = clock.now();
        // A refusal that was being held back has been counted already.
        if self.record.outcome.is_some() {
            return self.reply_to_problem(problem, clock);
        }
        // The step has left its charges undecided, so the counters are read afresh.
        self.free_slots();
        self.refund_routes();
        self.charges.clear();
        self.reject(problem, request, clock)
    }

    pub(super) fn redirect(&mut self, request: &Request, port: u16, clock: &impl Clock) -> Reply {
        let host = HostName::without_port(request.host);
        if host.is_empty() {
            return self.reject(
                &Problem::malformed("The request names no host."),
                request,
                clock,
            );
        }
        self.read_counters(request, Calls::Free, clock);
        self.begin_reply(Outcome::Uncounted);
        self.limit_headers(clock)
            .redirect(host, port, request.target)
    }

    /// The reply to an address that is in `deny`, or is blocked.
    pub(super) async fn deny(&mut self, clock: &impl Clock) -> Reply {
        self.begin_refusal(Outcome::Refused, NEVER, clock).await;
        self.record_reason(|| Reason::Denied);
        self.reply_to_problem(&Problem::DENIED, clock)
    }

    /// The reply to a request whose charges did not pass. `body` holds its MCP calls, if it has any.
    pub(super) async fn refuse(
        &mut self,
        outcome: ChargeOutcome,
        request: &Request<'_>,
        body: Option<&Body<'_>>,
        clock: &impl Clock,
    ) -> Reply {
        if self.gate.has_meters {
            self.gate
                .announce_refusals(&self.charges, self.subject(request), clock);
        }
        for charge in &mut self.charges {
            let has_wait = charge.refuses() && charge.wait != NEVER;
            // SDKs try only a few times, so a short wait that is certain serves them better than a hint.
            let is_short =
                self.gate.policy.limits[charge.limit].counts_tokens() && charge.wait <= MINUTE;
            if has_wait
                && !is_short
                && !charge.is_banned()
                && self.gate.depends_on_responses(charge)
            {
                charge.wait = SECOND;
                charge.remaining.reset = SECOND;
            }
        }
        let wait = match outcome {
            ChargeOutcome::TooManyCounters(wait) => wait,
            _ => self.refused_by().map_or(SECOND, |charge| charge.wait),
        };
        self.begin_refusal(Outcome::Refused, wait, clock).await;
        match (outcome, self.refused_by()) {
            (ChargeOutcome::Refused, Some(charge)) => self.refusal(charge, request, body, clock),
            (ChargeOutcome::TooManyCounters(wait), _) => {
                let retry_after = (wait != NEVER).then(|| wait.seconds());
                let problem = Bound::CountersPerCaller.into();
                self.limit_headers(clock).problem(&problem, retry_after)
            }
            _ => self.reply_to_problem(&Problem::NO_STORE, clock),
        }
    }

    /// Counts the outcome. Every reply also gets a request id, so that the caller has something to quote.
    pub(super) fn begin_reply(&mut self, outcome: Outcome) {
        self.record_outcome(outcome);
        self.context.ensure_request_id();
    }

    /// Counts a request that is turned away, and holds its reply back if it is part of a flood.
    /// `wait` is the time until the request would pass.
    pub(super) async fn begin_refusal(&mut self, outcome: Outcome, wait: Span, clock: &impl Clock) {
        self.begin_reply(outcome);
        if let Some(hold) = self.pacing_hold(wait) {
            self.hold_refusal(hold, clock).await;
        }
    }

    fn refusal(
        &self,
        charge: &Charge,
        request: &Request,
        body: Option<&Body>,
        clock: &impl Clock,
    ) -> Reply {
        let policy = &*self.gate.policy;
        let route = &policy.routes[charge.route];
        let mut headers = self.limit_headers(clock);
        headers.exact_wait = self.time_until_fit(charge);
        // The headers must not contradict each other.
        let reset = headers.lead.map_or(1, |lead| lead.reset);
        let wait = headers.exact_wait.map(|wait| wait.seconds().max(reset));
        let shown = self.over_limit(charge, clock);
        self.record_refusal(request, charge, &shown, wait);
        // An MCP client gets a new token on a 401, and may then have an allowance of its own.
        let has_bad_token = matches!(
            self.caller().identity,
            Err(AnonymousReason::Expired | AnonymousReason::Invalid(_))
        );
        if route.mcp.is_some() && has_bad_token {
            return headers.problem(&Problem::BAD_TOKEN, None);
        }
        let values = || headers.refusal_values(&shown, wait.unwrap_or(0), request.target);
        let message = policy.limits[charge.limit].message.as_ref();
        let never_fits = || Problem::never_fits(charge.cost, &values());
        let tool_error = route.mcp.as_ref().and_then(|mcp| mcp.tool_error.as_ref());
        if let (Some(body), Some(template)) = (body, tool_error) {
            let text = match wait {
                Some(_) => message.unwrap_or(template).render_text(&values()),
                None => never_fits().detail.into(),
            };
            if let Some(responses) = refuse_calls(body, &text, wait, &self.context.request_id) {
                return headers.reply(200, "application/json", wait, responses);
            }
        }
        let custom = policy.limits[charge.limit]
            .refusal
            .as_deref()
            .or(route.refusal.as_deref());
        match wait {
            Some(wait) => headers.refusal(custom, &shown, message, wait, request.target),
            None => headers.problem(&never_fits(), None),
        }
    }

    /// The time after which the same request passes. `None` if its cost can never fit.
    fn time_until_fit(&self, refused_by: &Charge) -> Option<Span> {
        // The retry must pass the server's limits too, and this request may have emptied one of them.
        let server_waits = self
            .charges
            .iter()
            .filter(|charge| {
                charge.is_server_limit && charge.decision == Decision::Taken && !charge.is_shadow
            })
            .map(|charge| charge.rate().wait(charge.usage, charge.cost, charge.at));
        let wait = server_waits.fold(refused_by.wait, Span::max);
        (wait != NEVER).then(|| wait.saturating_sub(self.record.held_for))
    }
}
