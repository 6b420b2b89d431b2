//! The last step: the upstream's response, or the lack of one, corrects the charges.

use super::charge::Decision;
use super::counting::undo;
use super::{Admitted, Replied, Settled, Ticket};
use crate::clock::{Clock, Span};
use crate::llm::Tokens;
use crate::message::{Field, HeaderSink, Headers};
use crate::observe::Failure;
use crate::reply::{Problem, RequestId};

impl Admitted {
    /// Writes the headers that the caller gets with an interim (1xx) response.
    pub fn write_interim_headers(
        &mut self,
        status: u16,
        headers: &Headers,
        clock: &impl Clock,
        out: &mut impl HeaderSink,
    ) {
        self.ticket
            .write_response_headers(status, headers, clock, out);
    }

    /// Applies `count_status`, `refund_status` and `cost_header` to the upstream's final response.
    pub fn settle(mut self, status: u16, headers: &Headers, clock: &impl Clock) -> Settled {
        let upstream_time = self.ticket.settle_charges(status, Some(headers), clock);
        if let Some(upstream) = self.route().upstream {
            self.gate.upstreams[upstream].record_time(upstream_time);
        }
        self.ticket.record_status(status);
        if self.model_call.is_some() {
            self.ticket.begin_model_response(status, headers, clock);
        }
        Settled {
            ticket: self.ticket,
        }
    }

    /// Says why the request is about to be ended without a response, and where it was going.
    pub fn note_failure(&mut self, failure: Failure) {
        self.ticket.note_failure(failure);
    }

    /// Settles a request that got no response, and gives the reply that stands in for one.
    /// `was_sent` says that the upstream may have had the request.
    pub fn fail(self, problem: Problem, was_sent: bool, clock: &impl Clock) -> Replied {
        let mut ticket = self.ticket;
        ticket.context.ensure_request_id();
        ticket.settle_charges(problem.status, None, clock);
        if let Some(call) = &mut ticket.model_call {
            call.status = Some(problem.status);
        }
        if was_sent {
            ticket.end_model_call(false, clock);
        } else {
            ticket.settle_tokens((Tokens::default(), false), clock);
        }
        let custom = ticket.reply_route().unavailable.as_deref();
        let reply = ticket
            .limit_headers(clock)
            .unavailable(custom, problem, &ticket.context.path);
        Replied::new(ticket, reply)
    }

    /// Ends a request through no fault of the upstream's. If tidegate is the cause and the request was
    /// never sent, it costs the route's limits nothing. A body that stops short earns no refund.
    pub fn abandon(self, problem: &Problem, was_sent: bool, clock: &impl Clock) -> Replied {
        let mut ticket = self.ticket;
        ticket.context.ensure_request_id();
        ticket.now = clock.now();
        if problem.cause.is_some() && !was_sent {
            ticket.settle_tokens((Tokens::default(), false), clock);
            ticket.refund_routes();
        }
        ticket.end_model_call(false, clock);
        let reply = ticket.reply_to_problem(problem, clock);
        Replied::new(ticket, reply)
    }
}

impl Settled {
    /// Says that the response is the upstream's own 5xx, or why it is cut short.
    pub fn note_failure(&mut self, failure: Failure, clock: &impl Clock) {
        self.ticket.now = clock.now();
        self.ticket.note_failure(failure);
    }

    /// Writes the headers that the caller gets with the response.
    pub fn write_headers(
        &mut self,
        status: u16,
        headers: &Headers,
        clock: &impl Clock,
        out: &mut impl HeaderSink,
    ) {
        self.ticket
            .write_response_headers(status, headers, clock, out);
    }
}

impl Ticket {
    /// Gives back all that the routes' limits have taken.
    pub(super) fn refund_routes(&mut self) {
        let first = self
            .charges
            .partition_point(|charge| charge.is_server_limit);
        undo(&*self.gate, &mut self.charges[first..], self.now);
        self.refund_route_meters();
    }

    fn write_response_headers(
        &mut self,
        status: u16,
        headers: &Headers,
        clock: &impl Clock,
        out: &mut impl HeaderSink,
    ) {
        let route = &self.gate.policy.routes[self.context.route];
        // An id in the upstream's response replaces ours.
        if let Some(name) = &route.style.request_id_header
            && let Some(id) = headers.named(name).next().and_then(RequestId::kept)
        {
            self.context.request_id = id;
        }
        let mut limit_headers = self.limit_headers(clock);
        if headers.has(Field::LimitRemainingReset) {
            limit_headers.unix_time = clock.wall().unix_seconds_rounded_up();
        }
        limit_headers.write_response_headers(status, headers, route.unavailable.as_deref(), out);
        self.add_id_if_failed(out);
    }

    /// Corrects the charges by the status of a route's own `reply`.
    pub(super) fn settle_without_upstream(&mut self, status: u16, clock: &impl Clock) {
        // No upstream has seen the credential.
        self.unproven = None;
        self.settle_charges(status, None, clock);
        self.settle_tokens((Tokens::default(), false), clock);
    }

    /// Refunds or adds to each charge, and gives the time that the upstream took.
    fn settle_charges(
        &mut self,
        status: u16,
        headers: Option<&Headers>,
        clock: &impl Clock,
    ) -> Span {
        let admitted_at = self.now;
        self.now = clock.now();
        let upstream_time = self.now.since(admitted_at);
        if let Some(log) = &mut self.record.log {
            log.responded(upstream_time, headers, &self.gate.policy);
        }
        if self.unproven.is_some() {
            self.settle_unproven(status);
        }
        // Tokens are settled when the body has ended.
        let gate = &*self.gate;
        for charge in &mut self.charges {
            let limit = &gate.policy.limits[charge.limit];
            if charge.decision == Decision::Taken && !limit.counts_tokens() {
                gate.stop_awaiting_response(charge, self.now);
                let cost = limit.settled_cost(charge.cost, status, headers);
                gate.correct(charge, cost, self.now, clock);
            }
        }
        for meter in &mut self.meters {
            let limit = &gate.policy.limits[meter.limit];
            if !limit.counts_tokens() {
                let cost = limit.settled_cost(meter.cost, status, headers);
                gate.settle_meter(meter, cost, &self.charges, clock);
            }
        }
        upstream_time
    }
}
