//! The third step: charging the limits of the request's routes.

use super::charge::{Charge, Decision};
use super::cost::Calls;
use super::counting::{ChargeOutcome, Counting};
use super::forwarded_headers::RequestHeaders;
use super::model_call::ModelCall;
use super::replacements::{Replacements, without_credentials};
use super::{Admitted, Finding, Replied, Screened, Ticket, Verdict};
use crate::clock::Clock;
use crate::config::Route;
use crate::counter::Usage;
use crate::mcp;
use crate::message::{FORM_PREFIX, HeaderSink, Request};
use crate::reply::Problem;

impl Screened {
    /// If [`Self::admit`] needs the whole body, the most bytes that it may have.
    pub fn wants_body(&self) -> Option<usize> {
        if self.is_exempt() {
            return None;
        }
        let forwarded = self.counted_as().filter(|route| !route.usage);
        forwarded.filter_map(Route::max_body).min()
    }

    /// Adds the routes of any `_method` in the first [`FORM_PREFIX`] bytes of the body. `is_whole` says
    /// that `body` is all of it.
    pub fn read_form(
        &mut self,
        request: &Request,
        body: &[u8],
        is_whole: bool,
    ) -> Result<(), Problem> {
        self.ticket.read_form(request, body, is_whole)
    }

    /// Whether [`Self::admit`] may wait for the allowance, under the route's `delay`.
    pub fn may_be_held(&self) -> bool {
        !self.reply_route().delay.is_zero()
    }

    /// Turns the request away. That costs the route's limits nothing.
    pub fn reject(mut self, problem: &Problem, request: &Request, clock: &impl Clock) -> Replied {
        let reply = self.ticket.reject(problem, request, clock);
        Replied::new(self.ticket, reply)
    }

    /// Sends the request on to HTTPS on that port.
    pub fn redirect(mut self, request: &Request, port: u16, clock: &impl Clock) -> Replied {
        let reply = self.ticket.redirect(request, port, clock);
        Replied::new(self.ticket, reply)
    }

    /// Charges the routes' limits, all or nothing. `body` is the whole body, if it was wanted.
    ///
    /// It may wait for the store or for a `delay`. If it is dropped meanwhile, nothing stays charged,
    /// and [`Self::interrupt`] gives the reply.
    pub fn admit(
        &mut self,
        request: &Request<'_>,
        body: &[u8],
        clock: &impl Clock,
    ) -> impl Future<Output = Finding<Verdict>> {
        self.ticket.admit(request, body, clock)
    }
}

impl Admitted {
    /// The path and the query to send to the upstream.
    pub fn target<'a>(&'a self, request: &Request<'a>) -> &'a str {
        self.routing.target.as_deref().unwrap_or(request.target)
    }

    /// Writes the headers that the upstream gets, but for `Host` and those about framing.
    pub fn write_request_headers(&self, request: &Request, out: &mut impl HeaderSink) {
        let policy = &self.gate.policy;
        let id_header = self.reply_route().style.request_id_header.as_deref();
        let upstream = self
            .route()
            .upstream
            .map(|upstream| &policy.upstreams[upstream]);
        let own_headers = upstream.map(|upstream| &upstream.headers);
        let headers = RequestHeaders {
            caller: self.caller(),
            proxies: &policy.server.proxies,
            request_id: id_header.map(|name| (name, &self.context.request_id)),
            replaces_host: upstream.is_some_and(|upstream| upstream.host.is_some()),
            reads_response: self.model_call.is_some(),
            replacements: own_headers
                .filter(|headers| !headers.lines.is_empty())
                .map(|headers| Replacements {
                    headers,
                    credentials: &policy.credentials.from,
                }),
        };
        headers.write(request, out);
    }
}

impl Ticket {
    /// Whether the start of the body may name a method that has limits or a guard of its own.
    pub fn wants_form(&self) -> bool {
        !self.routing.form_routes.is_empty() && (!self.is_exempt() || self.gate.policy.has_guards)
    }

    /// See [`Screened::read_form`].
    pub(super) fn read_form(
        &mut self,
        request: &Request,
        body: &[u8],
        is_whole: bool,
    ) -> Result<(), Problem> {
        let is_all_read =
            is_whole && body.len() <= FORM_PREFIX && mcp::check_encoding(request).is_ok();
        // A stranger could hide the method where it is not looked for.
        if !is_all_read && self.caller().account().is_none() {
            self.routing.assume_guarded_forms(&self.gate.policy);
        }
        self.routing.read_form(
            &self.gate.policy,
            &body[..body.len().min(FORM_PREFIX)],
            request,
        )?;
        self.choose_reply_route(request);
        self.has_changed_routes = true;
        Ok(())
    }

    /// See [`Screened::admit`].
    pub(super) async fn admit(
        &mut self,
        request: &Request<'_>,
        body: &[u8],
        clock: &impl Clock,
    ) -> Finding<Verdict> {
        // A form's `_method` or a reload may have brought a guard since the request was screened.
        if self.has_changed_routes
            && let Some(obstacle) = self.obstacle(request)
        {
            return Finding::reply(Box::pin(self.turn_away(obstacle, request, clock)).await);
        }
        if self.route().usage {
            return Finding::reply(Box::pin(self.reply_with_usage(request, clock)).await);
        }
        let replying_route = self.replying_route();
        if self.route().upstream.is_none() && replying_route.is_none() && !self.is_check {
            return Finding::reply(self.reject(&Problem::NO_ROUTE, request, clock));
        }
        let parsed = match self.reads_calls().then(|| mcp::parse(body)).transpose() {
            Ok(parsed) => parsed,
            Err(cause) => return Finding::reply(self.reject(&cause.into(), request, clock)),
        };
        if self.needs_values()
            && let Err(problem) = self.read_values(request, Some(body))
        {
            return Finding::reply(self.reject(&problem, request, clock));
        }
        let model_call = match self.read_call(request, body) {
            Ok(call) => call,
            Err(problem) => return Finding::reply(self.reject(&problem, request, clock)),
        };
        let calls = if self.is_check && !request.has_body && self.route().mcp.is_some() {
            Calls::Free
        } else {
            self.calls(parsed.as_ref(), model_call.as_deref())
        };
        let first = self.charges.len();
        if let Err(problem) = self.draft_route_charges(request, calls, clock) {
            self.charges.truncate(first);
            return Finding::reply(self.reject(&problem, request, clock));
        }

        let delay = self.reply_route().delay;
        let Self {
            gate,
            callers,
            charges,
            now,
            ..
        } = &mut *self;
        let charges = &mut charges[first..];
        let subject = callers.subject(request);
        let outcome = if callers.is_exempt {
            for charge in charges {
                charge.set_result(Decision::Read, Usage(0), *now);
            }
            ChargeOutcome::Passes
        } else if delay.is_zero() && gate.needs_only_counters(charges) {
            gate.charge(charges, subject, now, clock).await
        } else {
            Box::pin(gate.decide(delay, charges, subject, now, clock)).await
        };

        self.record_decisions(first, outcome, request);
        if outcome != ChargeOutcome::Passes {
            self.model_call = model_call;
            return Finding::reply(self.refuse(outcome, request, parsed.as_ref(), clock).await);
        }
        if self.gate.has_meters && !self.is_exempt() {
            self.meter_routes(request, calls, clock);
        }
        self.model_call = model_call;
        if let Some(route) = replying_route {
            return Finding::reply(Box::pin(self.reply_as(route, request, clock)).await);
        }
        self.record_outcome(self.outcome_of_passing());
        if self.gate.policy.has_guards && self.gets_secret() {
            let target = self.routing.target.as_deref().unwrap_or(request.target);
            if let Some(cleaned) = without_credentials(target, &self.gate.policy.credentials.from) {
                self.routing.target = Some(cleaned);
            }
        }
        Finding::PASSES
    }

    /// Whether the body holds MCP calls to count. An exempt caller's are not counted.
    pub(super) fn reads_calls(&self) -> bool {
        !self.is_exempt()
            && !self.is_check
            && self
                .counted_as()
                .any(|route| route.mcp.is_some() && !route.usage)
    }

    /// Whether a limit counts by a field of the body.
    pub(super) fn reads_fields(&self) -> bool {
        self.counted_as()
            .any(|route| route.max_body_with_fields.is_some())
    }

    /// What the request is to be charged for, given its MCP body or its call of a model.
    pub(super) fn calls<'a, 'body>(
        &self,
        body: Option<&'a mcp::Body<'body>>,
        model_call: Option<&'a ModelCall>,
    ) -> Calls<'a, 'body> {
        match body {
            _ if self.routing.is_preflight || self.is_exempt() => Calls::Free,
            Some(body) => Calls::Read(body),
            None => model_call.map_or(Calls::Unread, Calls::Model),
        }
    }

    /// Adds the charges that the routes' limits ask for, without making them.
    fn draft_route_charges(
        &mut self,
        request: &Request,
        calls: Calls,
        clock: &impl Clock,
    ) -> Result<(), Problem> {
        if let (Some(log), Calls::Read(body)) = (&mut self.record.log, calls) {
            log.add_calls(body);
        }
        if self.unproven.is_some() {
            self.draft_proven_charges(request, calls, clock);
        }
        self.draft_charges(request, calls, clock)
    }

    /// Reads the caller's usage of the routes' limits, for a reply that charges nothing.
    pub(super) fn read_counters(&mut self, request: &Request, calls: Calls, clock: &impl Clock) {
        let first = self.charges.len();
        if self.needs_values() {
            // A value that cannot be read is as good as none here.
            let _ = self.read_values(request, None);
        }
        // Only the calls in a body that has been read can make it fail.
        let _ = self.draft_charges(request, calls, clock);
        self.gate
            .in_memory()
            .test_all(&mut self.charges[first..], self.now);
        if self.gate.has_extra_checks {
            let charges = &mut self.charges[first..];
            self.gate
                .find_bans(charges, self.callers.subject(request), clock);
            charges.iter_mut().for_each(Charge::show_ban);
        }
    }

    fn draft_charges(
        &mut self,
        request: &Request,
        calls: Calls,
        clock: &impl Clock,
    ) -> Result<(), Problem> {
        let subject = self.callers.subject(request);
        self.gate.draft_charges(
            &self.routing.counted_as,
            subject,
            &self.callers.others,
            calls,
            clock,
            &mut self.charges,
        )
    }
}
