//! A charge: one request's claim on one counter.

use super::Gate;
use super::counter_key::Subject;
use crate::caller::Caller;
use crate::clock::{Clock, MonoTime, Span};
use crate::config::Allowance;
use crate::counter::{Algorithm, Key, Quota, Rate, Receipt, Remaining, Usage};
use crate::index::{LimitIndex, RouteIndex, TierIndex};
use crate::store::Entry;
use smallvec::SmallVec;
use std::sync::Arc;

/// A request's charges. Most have one or two, and those need no allocation.
pub(super) type Charges = SmallVec<Charge, 2>;

/// What became of a charge.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    /// The counter was only read.
    Read,
    /// The cost was spent.
    Taken,
    /// The cost did not fit.
    Refused,
}

/// Where a charge was counted.
#[derive(Debug)]
pub(super) enum CountedIn {
    Memory,
    /// Units that this node has paid the store for in advance.
    Lease,
    Store(Box<Entry>),
    /// In memory, while the store is down. The store hears of it later.
    Debt(Box<Entry>),
    /// Nowhere: the store is down and `on_failure` is not "local", or it is a remembered refusal.
    Nowhere,
}

/// One request's claim on one counter.
#[derive(Debug)]
pub struct Charge {
    /// The limit that it is under.
    pub limit: LimitIndex,
    /// Which of that limit's rates the caller has.
    pub tier: TierIndex,
    /// The counter.
    pub key: Key,
    /// The units that it takes.
    pub cost: u64,
    /// What became of it.
    pub decision: Decision,
    /// After a refusal, the time until the cost fits.
    pub wait: Span,
    /// Whether the caller lacks a value that the limit counts by, and so is counted by address.
    pub is_anonymous: bool,
    /// Whether the limit is one of `server.limits`.
    pub is_server_limit: bool,
    /// Whether the limit only reports, and refuses nobody.
    pub is_shadow: bool,
    /// How long the caller is still banned under the limit. It is zero if it is not.
    pub ban_left: Span,
    /// Whether this request was the last strike before that ban.
    pub begins_ban: bool,
    /// The tool or the model, if the limit counts by one.
    pub(super) callee: Box<str>,
    /// Whose counter it is, where that is not the request's first caller.
    pub(super) other_caller: Option<Arc<Caller>>,
    /// The route that named the limit.
    pub(super) route: RouteIndex,
    pub(super) quota: Quota,
    /// The length of the present window. Calendar windows differ.
    pub(super) window: Span,
    /// What the counter held after the decision.
    pub(super) usage: Usage,
    pub(super) remaining: Remaining,
    /// The time of the decision.
    pub(super) at: MonoTime,
    pub(super) receipt: Receipt,
    pub(super) counted_in: CountedIn,
    /// What it has added to the gate's count of units that a response may still refund.
    pub(super) awaited: u64,
    /// For tokens that could never all fit, the cost of the input. The charge then takes all that remains,
    /// if that is at least this. Otherwise it is zero.
    pub(super) min_cost: u64,
}

impl Charge {
    /// Whether it keeps the request from passing.
    pub fn refuses(&self) -> bool {
        self.decision == Decision::Refused && !self.is_shadow
    }

    /// The caller's rate.
    pub fn rate(&self) -> &Rate {
        &self.quota.rate
    }

    pub(super) fn is_concurrent(&self) -> bool {
        self.rate().algorithm == Algorithm::Concurrent
    }

    /// Stores a decision, and what the counter held after it.
    pub(super) fn set_result(&mut self, decision: Decision, usage: Usage, now: MonoTime) {
        let rate = &self.quota.rate;
        self.decision = decision;
        self.usage = usage;
        self.at = now;
        self.remaining = rate.remaining(usage, now);
        self.wait = Span::ZERO;
        match decision {
            Decision::Refused => self.wait = rate.wait(usage, self.cost, now),
            Decision::Taken => self.receipt = rate.receipt(usage, now),
            Decision::Read => {}
        }
    }
}

impl Gate {
    /// Prepares a charge without making it. `None` if the caller is unlimited.
    #[inline(always)]
    pub(super) fn draft(
        &self,
        index: LimitIndex,
        subject: Subject,
        callee: &str,
        cost: u64,
        route: RouteIndex,
        clock: &impl Clock,
    ) -> Option<Charge> {
        let limit = &self.policy.limits[index];
        let is_anonymous = subject.is_anonymous(limit);
        let (Allowance::Tier(tier), _) = limit.allowances.of(subject.caller, is_anonymous, clock)
        else {
            self.record_unlimited(index, subject, callee, cost, clock);
            return None;
        };
        Some(self.draft_under(
            index,
            tier,
            subject,
            is_anonymous,
            callee,
            cost,
            route,
            clock,
        ))
    }

    /// The same under a given tier, whatever the caller's allowance is.
    #[inline(always)]
    #[expect(
        clippy::too_many_arguments,
        reason = "a request works each out only once"
    )]
    pub(super) fn draft_under(
        &self,
        index: LimitIndex,
        tier: TierIndex,
        subject: Subject,
        is_anonymous: bool,
        callee: &str,
        cost: u64,
        route: RouteIndex,
        clock: &impl Clock,
    ) -> Charge {
        let limit = &self.policy.limits[index];
        let mut quota = self.limits[index].quotas[tier];
        let mut window = quota.rate.period;
        if let Some(calendar) = &limit.tiers[tier].calendar {
            (window, quota.rate.period) = calendar.window(clock.wall());
        }
        let key = self.counter_key(index, subject, is_anonymous, callee);
        let callee = if callee.is_empty() {
            Box::default()
        } else {
            callee.into()
        };
        // A request holds one concurrency slot, whatever it costs.
        let cost = if limit.algorithm == Algorithm::Concurrent {
            cost.min(1)
        } else {
            cost
        };
        Charge {
            limit: index,
            tier,
            key,
            cost,
            decision: Decision::Read,
            wait: Span::ZERO,
            is_anonymous,
            is_server_limit: false,
            is_shadow: limit.shadow,
            ban_left: Span::ZERO,
            begins_ban: false,
            callee,
            other_caller: None,
            route,
            quota,
            window,
            usage: Usage(0),
            remaining: Remaining::default(),
            at: MonoTime::ZERO,
            receipt: Receipt(0),
            counted_in: CountedIn::Memory,
            awaited: 0,
            min_cost: 0,
        }
    }

    /// Gives a calendar charge the window that the wall clock is in.
    pub(super) fn fit_to_calendar(&self, charge: &mut Charge, clock: &impl Clock) {
        if charge.rate().algorithm != Algorithm::Calendar {
            return;
        }
        // A charge that came over from before a reload may have a tier that no longer exists.
        let tier = self.policy.limits[charge.limit]
            .tiers
            .get(charge.tier.get());
        if let Some(calendar) = tier.and_then(|tier| tier.calendar.as_ref()) {
            let (length, time_left) = calendar.window(clock.wall());
            charge.window = length;
            charge.quota.rate.period = time_left;
        }
    }

    /// Counts a charge for tokens, or under `count_status`, as one that its response will probably refund.
    pub(super) fn start_awaiting_response(&self, charge: &mut Charge, now: MonoTime) {
        let limit = &self.policy.limits[charge.limit];
        let may_be_refunded = limit.has_count_status() || limit.counts_tokens();
        if may_be_refunded && charge.decision == Decision::Taken && charge.awaited == 0 {
            let core = &self.core;
            let counted = core
                .internal
                .charge(charge.key, &core.unsettled, charge.cost, now);
            charge.awaited = counted.map_or(0, |_| charge.cost);
        }
    }

    pub(super) fn stop_awaiting_response(&self, charge: &mut Charge, now: MonoTime) {
        if charge.awaited > 0 {
            let units = std::mem::take(&mut charge.awaited);
            self.core
                .internal
                .refund(charge.key, units, Receipt(0), now);
        }
    }

    /// Whether a request in flight may end this refusal at any moment, so that no wait can be promised.
    pub(super) fn depends_on_responses(&self, charge: &Charge) -> bool {
        let (core, limit) = (&self.core, &self.policy.limits[charge.limit]);
        let unsettled = || {
            let usage = core.internal.peek(charge.key, &core.unsettled, charge.at);
            core.unsettled.rate.spent(usage, charge.at)
        };
        if limit.counts_tokens() {
            let rate = charge.rate();
            let unsettled = unsettled();
            // Another thread may have settled a call since this one was refused.
            let usage = match charge.counted_in {
                CountedIn::Memory => core.counters.peek(charge.key, &charge.quota, charge.at),
                _ => charge.usage,
            };
            let [before, spent] = [charge.usage, usage].map(|usage| rate.spent(usage, charge.at));
            let would_fit = spent.saturating_sub(unsettled) + charge.cost <= rate.burst;
            return would_fit && (unsettled > 0 || spent < before);
        }
        charge.is_concurrent() || (limit.has_count_status() && unsettled() > 0)
    }
}
