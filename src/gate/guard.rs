//! `require_credential`: keeping strangers from an upstream that cannot do so itself.
//!
//! It fails closed. A request needs a credential if any of the routes that it may reach requires one,
//! whatever else is true of its caller.

use super::Ticket;
use super::charge::Charge;
use super::cost::Calls;
use super::counting::{ChargeOutcome, undo};
use crate::caller::{AnonymousReason, Source};
use crate::clock::{Clock, SECOND, Span};
use crate::config::{Per, Route};
use crate::message::{MethodOverrides, Request};
use crate::observe::{Outcome, Reason};
use crate::reply::{Cause, Problem, Reply};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

const UNSAFE_IN_QUOTES: &AsciiSet = &CONTROLS.add(b'"').add(b'\\').add(b' ');

/// Why a request may not go on.
pub(super) enum Obstacle {
    /// It is a browser's preflight, which never has a credential.
    Preflight,
    Stranger,
    /// It asks the upstream to echo the request, with the secret in it.
    Trace,
    /// The upstream may read its path as one that no route lets callers use the secret for.
    StrayPath,
}

impl Ticket {
    /// `None` if the request may go on.
    #[inline(always)]
    pub(super) fn obstacle(&self, request: &Request) -> Option<Obstacle> {
        if !self.gate.policy.has_guards {
            return None;
        }
        if self.guarded_route().is_some() {
            if request.is_preflight() {
                return Some(Obstacle::Preflight);
            }
            // A credential that only an upstream has vouched for has no account.
            if self.caller().account().is_none() {
                return Some(Obstacle::Stranger);
            }
        }
        if !self.gets_secret() {
            None
        } else if self.routing.may_leave_upstream {
            Some(Obstacle::StrayPath)
        } else {
            is_trace(request).then_some(Obstacle::Trace)
        }
    }

    /// The first of its routes that requires a credential.
    #[inline(always)]
    fn guarded_route(&self) -> Option<&Route> {
        if self.route().requires_credential {
            return Some(self.route());
        }
        let mut others = self.counted_as().chain(self.unmatched_reading());
        others.find(|route| route.requires_credential)
    }

    #[inline(always)]
    pub(super) fn gets_secret(&self) -> bool {
        let upstreams = &self.gate.policy.upstreams;
        self.route()
            .upstream
            .is_some_and(|upstream| upstreams[upstream].headers.has_secret)
    }

    pub(super) async fn turn_away(
        &mut self,
        obstacle: Obstacle,
        request: &Request<'_>,
        clock: &impl Clock,
    ) -> Reply {
        match obstacle {
            Obstacle::Trace => self.reject(&Problem::NO_TRACE, request, clock),
            Obstacle::StrayPath => self.reject(&Problem::AMBIGUOUS_PATH, request, clock),
            Obstacle::Stranger => self.turn_stranger_away(request, clock).await,
            Obstacle::Preflight => {
                self.begin_reply(Outcome::Uncounted);
                self.limit_headers(clock).preflight(request)
            }
        }
    }

    async fn turn_stranger_away(&mut self, request: &Request<'_>, clock: &impl Clock) -> Reply {
        self.refund_shared_charges();
        let reason = self.caller().identity.as_ref().err().copied();
        let awaits_keys = self.gate.policy.credentials.awaits_keys;
        let may_be_listed = awaits_keys && reason != Some(AnonymousReason::Missing);
        if may_be_listed || reason == Some(AnonymousReason::Unavailable) {
            let cause = match reason {
                Some(AnonymousReason::Unavailable) => Cause::IdentityDown,
                _ => Cause::KeysNotLoaded,
            };
            return self.reject(&Problem::unchecked_credential(cause), request, clock);
        }
        let outcome = self.charge_stranger(request, clock).await;
        if outcome == ChargeOutcome::Refused {
            return self.refuse(outcome, request, None, clock).await;
        }
        self.begin_refusal(Outcome::Unauthorized, SECOND, clock)
            .await;
        let problem = match reason {
            Some(AnonymousReason::Throttled) => {
                let problem = Problem::unchecked_credential(Cause::TokenThrottled);
                return self.reply_to_problem(&problem, clock);
            }
            Some(AnonymousReason::Missing) => Problem::NO_CREDENTIAL,
            _ => Problem::BAD_CREDENTIAL,
        };
        self.record_reason(|| Reason::Unauthorized);
        let route = self.guarded_route().unwrap_or(self.route());
        let challenge = self.challenge(route, request, &problem);
        self.limit_headers(clock).unauthorized(
            route.unauthorized.as_deref(),
            problem,
            &challenge,
            request.target,
        )
    }

    /// Gives back what `server.limits` took from counters that others share.
    fn refund_shared_charges(&mut self) {
        let gate = &*self.gate;
        for charge in &mut self.charges {
            if !is_by_address(charge, &gate.policy.limits[charge.limit].per) {
                undo(gate, std::slice::from_mut(charge), self.now);
            }
        }
        for meter in &mut self.meters {
            if !gate.policy.limits[meter.limit].per.contains(&Per::Address) {
                meter.set(0);
            }
        }
    }

    /// Charges one to each limit on requests that counts the stranger by its address.
    async fn charge_stranger(
        &mut self,
        request: &Request<'_>,
        clock: &impl Clock,
    ) -> ChargeOutcome {
        let first = self.charges.len();
        self.read_counters(request, Calls::Free, clock);
        let gate = &*self.gate;
        // What all share is none of a stranger's business.
        let mut position = 0;
        self.charges.retain(|charge| {
            position += 1;
            position <= first || is_by_address(charge, &gate.policy.limits[charge.limit].per)
        });
        for charge in &mut self.charges[first..] {
            let limit = &gate.policy.limits[charge.limit];
            let counts_requests = !charge.is_concurrent()
                && limit.cost_header.is_none()
                && !limit.is_about_tools()
                && !limit.counts_tokens()
                && !limit.lists_models();
            charge.cost =
                u64::from(counts_requests && limit.keeps_charge_of(401) && !self.callers.is_exempt);
        }
        let subject = self.callers.subject(request);
        let charges = &mut self.charges[first..];
        let outcome = gate
            .decide(Span::ZERO, charges, subject, &mut self.now, clock)
            .await;
        self.record_decisions(first, outcome, request);
        outcome
    }

    /// The value of `WWW-Authenticate`.
    fn challenge(&self, route: &Route, request: &Request, problem: &Problem) -> String {
        let sources = &self.gate.policy.credentials.from;
        let mut parameters = vec!["realm=\"api\"".to_owned()];
        if *problem == Problem::BAD_CREDENTIAL {
            parameters.push("error=\"invalid_token\"".into());
        }
        // An MCP client finds the identity server through this document (RFC 9728).
        if route.mcp.is_some() {
            let is_secure = request.is_secure(self.caller().via_trusted);
            let url = format!(
                "{}://{}/.well-known/oauth-protected-resource{}",
                if is_secure { "https" } else { "http" },
                String::from_utf8_lossy(request.host),
                request.path().trim_end_matches('/')
            );
            parameters.push(format!(
                "resource_metadata=\"{}\"",
                utf8_percent_encode(&url, UNSAFE_IN_QUOTES)
            ));
        }
        if sources.contains(&Source::Basic) && !sources.contains(&Source::Bearer) {
            return format!("Basic {}", parameters[0]);
        }
        format!("Bearer {}", parameters.join(", "))
    }
}

fn is_by_address(charge: &Charge, per: &[Per]) -> bool {
    charge.is_anonymous || per.contains(&Per::Address)
}

fn is_trace(request: &Request) -> bool {
    let is_echoing =
        |method: &str| method.eq_ignore_ascii_case("TRACE") || method.eq_ignore_ascii_case("TRACK");
    let mut overrides = MethodOverrides::default();
    let has_too_many = overrides.read_head(request).is_err();
    is_echoing(request.method)
        || has_too_many
        || overrides.methods().iter().any(|method| is_echoing(method))
}
