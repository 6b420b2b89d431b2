//! Reading a caller's usage without spending: for a `usage` route, `inspect` and `explain`.

use super::cost::Calls;
use super::{Charge, Ticket};
use crate::clock::{Clock, Span};
use crate::config::{Allowance, Basis, Filter, Limit, Per};
use crate::message::{HeaderSink, Name, Request};
use crate::observe::{CounterLabel, History, Outcome, timestamp};
use crate::reply::{LimitUsage, Reply};
use serde::Serialize;

/// One caller under one limit. Users' programs read it as JSON.
#[derive(Debug, Serialize)]
pub(super) struct Inspection<'a> {
    #[serde(flatten)]
    usage: LimitUsage<'a>,
    rate: String,
    caller: Vec<String>,
    anonymous: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    banned_until: Option<String>,
    activity: Option<History>,
}

impl Ticket {
    /// The reply of a `usage` route.
    pub(super) async fn reply_with_usage(
        &mut self,
        request: &Request<'_>,
        clock: &impl Clock,
    ) -> Reply {
        let first = self.charges.len();
        self.read_counters(request, Calls::Free, clock);
        // The costs are zero, so this only fetches the store's figures.
        let Self {
            gate,
            callers,
            charges,
            now,
            ..
        } = &mut *self;
        gate.decide(
            Span::ZERO,
            &mut charges[first..],
            callers.subject(request),
            now,
            clock,
        )
        .await;
        self.begin_reply(Outcome::Uncounted);
        let mut limits = Vec::new();
        for charge in self.charges[first..]
            .iter()
            .filter(|charge| !charge.is_shadow)
        {
            let mut inspection = self.inspection(charge, request, clock);
            // The activity of a counter that everyone shares is not this caller's to see.
            let per = &self.gate.policy.limits[charge.limit].per;
            if per.iter().all(|per| {
                matches!(per, Per::Host | Per::Tool | Per::Model | Per::Value(..))
                    || per.is_provenance()
            }) {
                inspection.activity = None;
            }
            limits.push(inspection);
        }
        let reason = self
            .caller()
            .identity
            .as_ref()
            .err()
            .map(|reason| reason.description());
        let body = format!(
            "{}\n",
            serde_json::json!({ "anonymous_because": reason, "limits": limits })
        );
        let mut reply =
            self.limit_headers(clock)
                .reply(200, "application/json", None, body.into_bytes());
        if request.is_preflight()
            && let Some(asked_for) = request
                .headers
                .named("access-control-request-headers")
                .next()
        {
            reply.headers.add(Name::AllowHeaders, asked_for);
        }
        reply
    }

    pub(super) fn inspection(
        &self,
        charge: &Charge,
        request: &Request,
        clock: &impl Clock,
    ) -> Inspection<'_> {
        let gate = &*self.gate;
        let limit = &gate.policy.limits[charge.limit];
        Inspection {
            usage: self.usage_of(charge),
            rate: limit.rate_text(Allowance::Tier(charge.tier)),
            caller: self.counter_label(charge, request).values(limit),
            anonymous: charge.is_anonymous,
            banned_until: charge
                .is_banned()
                .then(|| timestamp(clock.wall() + charge.ban_left)),
            activity: gate
                .keeps_activity
                .then(|| gate.core.activity.history(charge.key, clock)),
        }
    }

    /// The caller's allowance under a limit, and the reason for it.
    pub fn allowance(
        &self,
        limit: &Limit,
        request: &Request,
        clock: &impl Clock,
    ) -> (Allowance, Basis) {
        limit.allowances.of(
            self.caller(),
            self.subject(request).is_anonymous(limit),
            clock,
        )
    }

    /// `None` if the request meets the `when` and `unless` of a limit or a route. Otherwise why it does not.
    pub fn obstacle_of(&self, filter: &Filter, request: &Request) -> Option<&'static str> {
        filter.obstacle(request, self.caller(), self.provenance())
    }

    /// Whose counter a charge is for, for people to read.
    pub fn counter_label(&self, charge: &Charge, request: &Request) -> CounterLabel {
        self.gate.counter_label(charge, self.subject(request))
    }
}
