//! The first step: finding a request's routes and callers. It charges nothing and waits for nothing.

use super::identify::Callers;
use super::routing::Routing;
use super::{Charge, Gate, Planned, Screened, Ticket};
use crate::caller::Identity;
use crate::clock::Clock;
use crate::index::LimitIndex;
use crate::message::Request;
use crate::observe::LogEntry;
use crate::reply::Problem;
use std::sync::Arc;

impl Gate {
    /// Starts a request's ticket.
    pub fn plan(self: Arc<Self>, request: &Request, clock: &impl Clock) -> Planned {
        self.plan_as(false, request, clock)
    }

    /// `is_check` says that another proxy asks about the request.
    #[inline(always)]
    pub(crate) fn plan_as(
        self: Arc<Self>,
        is_check: bool,
        request: &Request,
        clock: &impl Clock,
    ) -> Planned {
        let callers = Callers::of(request, &self.policy.server);
        let via_trusted = callers.first.via_trusted;
        let mut ticket = Ticket::new(self, callers, clock.now());
        ticket.is_check = is_check;
        let mut problem = ticket.find_routes(request);
        let is_logged = ticket.gate.services.log.is_some();
        if is_logged {
            let entry = LogEntry::begin(request, &ticket.gate.policy, via_trusted, clock.wall());
            ticket.record.log = Some(entry);
        }
        let needs_identity = ticket.needs_identity();
        if needs_identity || is_logged {
            let recalled = ticket
                .callers
                .recall(&ticket.gate, request, ticket.now, clock);
            if let (Err(cause), true) = (recalled, needs_identity) {
                problem = Some(Box::new(cause.into()));
            }
        }
        Planned { ticket, problem }
    }
}

impl Ticket {
    /// Gives the problem for which the request will be rejected, if it finds one.
    #[inline(always)]
    fn find_routes(&mut self, request: &Request) -> Option<Box<Problem>> {
        let routed = self
            .routing
            .find(&self.gate.policy, self.callers.subject(request));
        self.choose_reply_route(request);
        routed.err().map(Box::new)
    }

    /// Ends the plan, once the request's tokens have been looked up. Gives any problem with its routes.
    #[inline(always)]
    pub(super) fn use_identities(&mut self, request: &Request) -> Option<Box<Problem>> {
        let problem = if self.gate.policy.routes_by_identity {
            self.find_routes_again(request)
        } else {
            None
        };
        if self.route().trust_upstream && !self.is_check {
            self.recall_proven(request);
        }
        problem
    }

    /// For routes that depend on the request's credentials.
    #[cold]
    fn find_routes_again(&mut self, request: &Request) -> Option<Box<Problem>> {
        self.routing = Routing::unmatched(&self.gate.policy);
        self.find_routes(request)
    }
}

impl Planned {
    /// For `[[tests]]`: takes the request to have a valid credential of this caller.
    pub(crate) fn assume_identity(&mut self, identity: Arc<Identity>) {
        self.ticket.callers.add(identity);
    }

    /// For `replay`: takes the identities that an access log gives, and trusts the headers in it.
    pub fn assume(&mut self, identities: &[Arc<Identity>]) {
        let callers = &mut self.ticket.callers;
        callers.first.via_trusted = true;
        for identity in identities {
            callers.add(identity.clone());
        }
    }

    /// For `replay`: takes the chosen values that an access log gives, each under its word.
    pub fn assume_values(&mut self, logged: &[(String, String)]) {
        let ticket = &mut *self.ticket;
        let policy = &*ticket.gate.policy;
        let routes = ticket.routing.counted_as.iter();
        let limits = routes.flat_map(|&route| &policy.routes[route].limits);
        for per in limits
            .flat_map(|&limit| &policy.limits[limit].per)
            .filter(|per| per.is_chosen())
        {
            let value = logged.iter().find(|(word, _)| *word == per.to_string());
            ticket
                .callers
                .values
                .extend(value.map(|(_, value)| (per.clone(), value.as_str().into())));
        }
        ticket.callers.are_values_assumed = !ticket.callers.values.is_empty();
    }
}

impl Screened {
    /// Moves the request to the policy now in force. A reload may have come while its body was read.
    /// The error is a problem for which that policy rejects the request.
    pub fn replan(
        &mut self,
        gate: &Arc<Gate>,
        request: &Request,
        clock: &impl Clock,
    ) -> Result<(), Box<Problem>> {
        let old = &mut *self.ticket;
        old.now = clock.now();
        if Arc::ptr_eq(&gate.policy, &old.gate.policy) {
            return Ok(());
        }
        let Planned {
            ticket: mut new,
            mut problem,
        } = gate.clone().plan(request, clock);
        // Its tokens were looked up when it was screened.
        if new.callers.needs_lookup {
            new.callers.add_tokens_of(&old.callers);
        }
        problem = problem.or(new.use_identities(request));
        let successor = |limit: LimitIndex| {
            let id = old.gate.limits[limit].id;
            let position = gate.limits.iter().position(|limit| limit.id == id);
            position.map(LimitIndex::new)
        };
        for mut meter in std::mem::take(&mut old.meters) {
            if let Some(limit) = successor(meter.limit) {
                (meter.limit, meter.route) = (limit, new.context.route);
                new.meters.push(meter);
            }
        }
        // The server's limits are not charged again. The charges of those that still exist move over.
        for charge in std::mem::take(&mut old.charges) {
            match successor(charge.limit) {
                Some(limit) => new.charges.push(Charge {
                    limit,
                    route: new.context.route,
                    ..charge
                }),
                None => old.charges.push(charge),
            }
        }
        new.record.continue_from(&mut old.record);
        new.has_changed_routes = true;
        self.ticket = new;
        problem.map_or(Ok(()), Err)
    }
}
