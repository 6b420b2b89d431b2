//! Recording what the gate decided: in the metrics, the operator's activity and the access log.

use super::charge::{Charge, Decision};
use super::counter_key::Subject;
use super::counting::ChargeOutcome;
use super::{Gate, Ticket};
use crate::clock::{Clock, MonoTime, Span};
use crate::index::LimitIndex;
use crate::message::Request;
use crate::observe::{
    self, Event, Failure, Line, LogEntry, LoggedCall, MethodAndPath, Outcome, Reason, Refusal,
    RefusingLimit,
};
use crate::reply::{Cause, OverLimit};
use smallvec::SmallVec;

/// What is gathered about a request for its log line, and for `tidegate why`.
pub(super) struct Record {
    /// `None` if there is no access log.
    pub log: Option<Box<LogEntry>>,
    pub outcome: Option<Outcome>,
    /// The status that the caller gets, or zero until there is one.
    pub status: u16,
    pub failure: Option<Box<Failure>>,
    /// It is empty unless the gate keeps activity.
    pub method_and_path: MethodAndPath,
    /// How long its refusal was held back.
    pub held_for: Span,
    arrived: MonoTime,
}

impl Record {
    pub fn new(arrived: MonoTime) -> Self {
        Self {
            log: None,
            outcome: None,
            status: 0,
            failure: None,
            method_and_path: MethodAndPath::default(),
            held_for: Span::ZERO,
            arrived,
        }
    }

    /// Takes over from the record of the same request under an earlier policy.
    pub fn continue_from(&mut self, earlier: &mut Self) {
        self.arrived = earlier.arrived;
        if earlier.log.is_some() {
            self.log = earlier.log.take();
        }
    }
}

impl Gate {
    /// Records a request that a limit does not count, so that `tidegate inspect` knows its caller's plan.
    #[cold]
    #[inline(never)]
    pub(super) fn record_unlimited(
        &self,
        limit: LimitIndex,
        subject: Subject,
        callee: &str,
        cost: u64,
        clock: &impl Clock,
    ) {
        // A cost of zero only reads the counter, and only an account has a plan.
        if !self.keeps_activity || cost == 0 || subject.caller.account().is_none() {
            return;
        }
        let is_anonymous = subject.is_anonymous(&self.policy.limits[limit]);
        self.core.activity.record(Event {
            key: self.counter_key(limit, subject, is_anonymous, callee),
            limit: self.limits[limit].id,
            decision: None,
            at: clock.now(),
            counter_label: self.label(limit, subject, is_anonymous, callee),
        });
    }
}

impl Ticket {
    pub(super) fn record_outcome(&mut self, outcome: Outcome) {
        self.record.outcome = Some(outcome);
        self.gate.requests[self.context.route].add(outcome as usize, 1);
        if let Some((position, standing)) = self.callers.provenance.crawler {
            let index = observe::crawler_index(standing, outcome == Outcome::Refused);
            self.gate.crawlers[position as usize].add(index, 1);
        }
    }

    /// Counts the response. A failure counts as a 5xx, even where gRPC or the operator words it as a 200.
    #[inline(always)]
    pub(super) fn record_status(&mut self, status: u16) {
        self.record.status = status;
        let counted = if self.record.failure.is_some() {
            500
        } else {
            status
        };
        self.gate.requests[self.context.route].add(observe::response_index(counted), 1);
    }

    /// The outcome of a request that its limits have let pass.
    #[inline(always)]
    pub(super) fn outcome_of_passing(&self) -> Outcome {
        let is_counted = |charge: &Charge| charge.cost > 0 && !charge.is_server_limit;
        if self.charges.iter().any(is_counted) {
            Outcome::Allowed
        } else {
            Outcome::Uncounted
        }
    }

    /// Records the decisions on the charges from the index `first` on.
    pub(super) fn record_decisions(
        &mut self,
        first: usize,
        outcome: ChargeOutcome,
        request: &Request,
    ) {
        let gate = &*self.gate;
        for charge in &mut self.charges[first..] {
            let decision = match charge.decision {
                Decision::Taken => observe::Decision::Allowed,
                Decision::Refused if !charge.is_shadow => observe::Decision::Refused,
                Decision::Refused if outcome == ChargeOutcome::Passes => {
                    observe::Decision::ShadowRefused
                }
                _ => continue,
            };
            let limit = &gate.limits[charge.limit];
            limit.decisions.add(decision as usize, 1);
            gate.start_awaiting_response(charge, self.now);
            if gate.keeps_activity {
                gate.core.activity.record(Event {
                    key: charge.key,
                    limit: limit.id,
                    decision: Some(decision),
                    at: self.now,
                    counter_label: gate.counter_label(charge, self.callers.subject(request)),
                });
            }
        }
    }

    /// Keeps a refusal or a failure for `tidegate why`.
    pub(super) fn record_reason(&self, reason: impl FnOnce() -> Reason) {
        if self.gate.keeps_activity {
            self.gate.core.activity.record_refusal(Refusal::new(
                &self.context.request_id,
                &self.record.method_and_path,
                &self.reply_route().name,
                self.caller(),
                self.now,
                reason(),
            ));
        }
    }

    /// The same for a limit's refusal. `retry_after` is the stated wait.
    pub(super) fn record_refusal(
        &self,
        request: &Request,
        charge: &Charge,
        shown: &OverLimit,
        retry_after: Option<u64>,
    ) {
        self.record_reason(|| {
            Reason::Limit(RefusingLimit {
                key: charge.key,
                id: self.gate.limits[charge.limit].id,
                counter_label: self.counter_label(charge, request),
                shown: OverLimit {
                    usage: shown.usage.renamed(""),
                    renewal: shown.renewal.clone(),
                },
                cost: charge.cost,
                retry_after,
                is_banned: charge.is_banned(),
            })
        });
    }

    /// The same for a request that has failed, once it has its last id and its last cause.
    #[cold]
    pub(super) fn record_failure(&mut self) {
        // A refusal with a 5xx status has been kept as a refusal.
        if let Some(failure) = self.record.failure.take()
            && failure.cause != Cause::CustomReply
        {
            self.record_reason(|| Reason::Failed(failure, self.record.status));
        }
    }

    /// What the request cost after refunds. Where its limits differ, that of one with books of usage
    /// wins, and then the greatest. A batch of MCP calls may have several counters under one limit.
    fn cost(&self) -> u64 {
        fn greatest_sum(costs: impl Iterator<Item = (LimitIndex, u64)> + Clone) -> Option<u64> {
            let sum_of = |limit| {
                costs
                    .clone()
                    .filter(|(own, _)| *own == limit)
                    .map(|(_, cost)| cost)
                    .sum()
            };
            let mut limits = SmallVec::<LimitIndex, 4>::new();
            for (limit, _) in costs.clone() {
                if !limits.contains(&limit) {
                    limits.push(limit);
                }
            }
            limits.into_iter().map(sum_of).max()
        }
        let metered = self
            .meters
            .iter()
            .filter(|meter| meter.is_of_first_caller)
            .map(|meter| (meter.limit, meter.entered));
        let is_spent = |charge: &&Charge| {
            charge.decision == Decision::Taken
                && !charge.is_server_limit
                && charge.other_caller.is_none()
        };
        let charged = self
            .charges
            .iter()
            .filter(is_spent)
            .map(|charge| (charge.limit, charge.cost));
        greatest_sum(metered)
            .or_else(|| greatest_sum(charged))
            .unwrap_or(0)
    }

    #[cold]
    pub(super) fn write_log(&mut self) {
        self.context.ensure_request_id();
        let (Some(entry), Some(log)) = (&self.record.log, &self.gate.services.log) else {
            return;
        };
        let limit_name = |charge: &Charge| self.gate.policy.limits[charge.limit].name.as_str();
        let shadow_refusal = self
            .charges
            .iter()
            .find(|charge| charge.decision == Decision::Refused && charge.is_shadow);
        let line = Line {
            request_id: &self.context.request_id,
            route: &self.reply_route().name,
            caller: self.caller(),
            other_callers: &self.callers.others,
            method_overrides: self.routing.overrides.methods(),
            outcome: self.record.outcome.unwrap_or(Outcome::Uncounted),
            status: self.record.status,
            failure: self.record.failure.as_deref(),
            limit: self.refused_by().map(limit_name),
            shadow: shadow_refusal.map(limit_name),
            is_banned: self
                .refused_by()
                .or(shadow_refusal)
                .is_some_and(Charge::is_banned),
            provenance: self.provenance(),
            crawlers: &self.gate.policy.server.crawlers,
            cost: self.cost(),
            model_call: self.model_call().map(|call| LoggedCall {
                model: call.model.as_deref(),
                reserved: call.reserved,
                used: call.used,
                is_estimated: call.is_estimated,
            }),
            values: &self.callers.values,
            arrived: self.record.arrived,
        };
        log.write(entry, &line);
    }
}
