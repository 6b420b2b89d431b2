//! The second step: all the checks that need no body.
//!
//! They run from the cheapest to the dearest, so that a flood never reaches the identity server.

use super::charge::Charge;
use super::counting::{ChargeOutcome, Counting};
use super::{Finding, Gate, Planned, Screened, Ticket};
use crate::address::Address;
use crate::caller::AnonymousReason;
use crate::clock::{Clock, Span};
use crate::mcp;
use crate::message::{Field, Request};
use crate::observe::warn_rarely;
use crate::reply::Problem;

impl Planned {
    /// Applies `deny`, blocks and `server.limits`, checks tokens, and rejects what cannot be counted.
    pub async fn screen(&mut self, request: &Request<'_>, clock: &impl Clock) -> Finding<Screened> {
        let Self { ticket, problem } = self;
        if ticket.gate.denies(ticket.caller().address, clock) {
            return Finding::reply(Box::pin(ticket.deny(clock)).await);
        }
        ticket.warn_of_proxy_errors(request);
        if !ticket.gate.policy.server.limits.is_empty() && !ticket.is_exempt() {
            let outcome = ticket.charge_server_limits(request, clock).await;
            if outcome != ChargeOutcome::Passes {
                ticket.read_counters(request, ticket.calls(None, None), clock);
                return Finding::reply(ticket.refuse(outcome, request, None, clock).await);
            }
        }
        if ticket.callers.needs_lookup && ticket.needs_identity() && ticket.may_check_tokens() {
            Box::pin(ticket.callers.look_up(&ticket.gate, request, clock)).await;
            ticket.now = clock.now();
        }
        *problem = problem.take().or(ticket.use_identities(request));
        ticket.report_rejected_credential();
        if let Some(problem) = problem {
            return Finding::reply(ticket.reject(problem, request, clock));
        }
        if let Some(obstacle) = ticket.obstacle(request) {
            return Finding::reply(Box::pin(ticket.turn_away(obstacle, request, clock)).await);
        }
        if ticket.has_foreign_origin(request) {
            return Finding::reply(ticket.reject(&Problem::FOREIGN_ORIGIN, request, clock));
        }
        if ticket.reads_calls()
            && let Err(cause) = mcp::check_head(request)
        {
            return Finding::reply(ticket.reject(&cause.into(), request, clock));
        }
        if ticket.llm_route().is_some()
            && let Err(problem) = Ticket::check_call_head(request)
        {
            return Finding::reply(ticket.reject(&problem, request, clock));
        }
        if ticket.needs_values()
            && ticket.reads_fields()
            && let Err(cause) = mcp::check_encoding(request)
        {
            return Finding::reply(ticket.reject(&cause.into(), request, clock));
        }
        Finding::PASSES
    }
}

impl Gate {
    /// Whether an address is in `deny`, or is blocked.
    #[inline(always)]
    pub(super) fn denies(&self, address: Address, clock: &impl Clock) -> bool {
        self.policy.server.deny.contains(address) || self.core.blocks.covers(address, clock)
    }
}

impl Ticket {
    /// A request that no route matches is worth a token check only if it must be known to pass.
    fn may_check_tokens(&self) -> bool {
        let route = self.route();
        let upstream = route
            .upstream
            .map(|upstream| &self.gate.policy.upstreams[upstream]);
        self.routing.has_routes()
            || self.is_check
            || self.gate.policy.routes_by_identity
            || route.requires_credential
            || upstream.is_some_and(|upstream| upstream.headers.needs_identity)
    }

    /// Each of `server.limits` costs 1, unless it has a `cost`.
    async fn charge_server_limits(
        &mut self,
        request: &Request<'_>,
        clock: &impl Clock,
    ) -> ChargeOutcome {
        let gate = &*self.gate;
        let subject = self.callers.subject(request);
        for &limit in &gate.policy.server.limits {
            if !subject.fits(&gate.policy.limits[limit].filter) {
                continue;
            }
            let cost = gate.policy.limits[limit].cost.unwrap_or(1);
            let draft = |subject| gate.draft(limit, subject, "", cost, self.context.route, clock);
            subject.draft_for_each(
                &self.callers.others,
                &gate.policy.limits[limit],
                draft,
                |charge| {
                    self.charges.push(Charge {
                        is_server_limit: true,
                        ..charge
                    });
                },
            );
        }
        let charges = &mut self.charges;
        let outcome = if gate.needs_only_counters(charges) {
            gate.charge(charges, subject, &mut self.now, clock).await
        } else {
            Box::pin(gate.decide(Span::ZERO, charges, subject, &mut self.now, clock)).await
        };
        self.record_decisions(0, outcome, request);
        if self.gate.has_meters && outcome == ChargeOutcome::Passes {
            self.meter_server_limits(request, clock);
        }
        outcome
    }

    fn report_rejected_credential(&self) {
        let caller = self.caller();
        if let Err(reason) = caller.identity
            && reason != AnonymousReason::Missing
        {
            self.gate
                .core
                .metrics
                .credentials_rejected
                .add(reason.index(), 1);
            warn_rarely!(caller = %caller.address, "counted as anonymous: {}", reason.description());
        }
    }

    /// Reports the two errors by which all of a proxy's callers come to share one allowance: it is
    /// trusted but names no caller, or it names them but is not trusted.
    fn warn_of_proxy_errors(&self, request: &Request) {
        let core = &self.gate.core;
        let header = &self.gate.policy.server.proxies.address_header;
        if self.caller().via_trusted {
            core.proxy_watch
                .record(request.peer, self.caller().address, header, &core.metrics);
            return;
        }
        let may_have_header =
            request.headers.has(Field::ForwardedFor) || header != "x-forwarded-for";
        if may_have_header && request.headers.named(header).next().is_some() {
            core.metrics.untrusted_address_headers.add(0, 1);
            warn_rarely!(
                peer = %request.peer,
                "an untrusted peer sent {header}, which is ignored; if it is your load balancer, \
                 add it to `trusted_proxies`, or all its callers share one allowance"
            );
        }
    }
}
