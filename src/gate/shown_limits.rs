//! Which limits the `RateLimit` headers show, and which of them leads when several apply.

use super::{Charge, Ticket};
use crate::clock::{Clock, Span};
use crate::config::CalendarUnit;
use crate::reply::{LimitHeaders, LimitUsage, OverLimit, Renewal};
use smallvec::SmallVec;

impl Ticket {
    /// What the response says about limits. Shadow limits never show, and the server's limits show
    /// only when they refuse. The lead is the refusal with the longest wait, or else the strictest limit.
    #[inline(always)]
    pub(super) fn limit_headers(&self, clock: &impl Clock) -> LimitHeaders<'_> {
        let style = &self.reply_route().style;
        let mut headers = LimitHeaders {
            lead: None,
            limits: SmallVec::new(),
            style,
            request_id: &self.context.request_id,
            origin: self
                .context
                .origin
                .map(|index| style.cors_origins[index].as_str()),
            unix_time: if style.dialects.epoch || style.dialects.anthropic {
                clock.wall().unix_seconds_rounded_up()
            } else {
                0
            },
            is_grpc: self.context.is_grpc,
            api: self.context.api,
            exact_wait: None,
        };
        let mut previous_limit = None;
        let mut lead_wait = None;
        for charge in &self.charges {
            if charge.is_shadow || (charge.is_server_limit && !charge.refuses()) {
                continue;
            }
            let usage = self.usage_of(charge);
            let wait = charge.refuses().then_some(charge.wait);
            let outranks = |lead: LimitUsage| {
                wait > lead_wait || (lead_wait.is_none() && usage.strictness() > lead.strictness())
            };
            if headers.lead.is_none_or(outranks) {
                headers.lead = Some(usage);
                lead_wait = wait;
            }
            match headers.limits.last_mut() {
                // One limit may charge several tools or credentials. It is listed once, by the strictest.
                Some(listed) if previous_limit == Some(charge.limit) => {
                    let is_spent = listed.is_spent || usage.is_spent;
                    *listed = LimitUsage {
                        is_spent,
                        ..std::cmp::max_by_key(*listed, usage, LimitUsage::strictness)
                    };
                }
                _ => headers.limits.push(usage),
            }
            previous_limit = Some(charge.limit);
        }
        headers
    }

    /// What a refusal says about the charge that refused it.
    pub(super) fn over_limit(&self, charge: &Charge, clock: &impl Clock) -> OverLimit<'_> {
        // A charge that came over from before a reload may have a tier that no longer exists.
        let tiers = &self.gate.policy.limits[charge.limit].tiers;
        let tier = tiers.get(charge.tier.get());
        let renewal = tier
            .and_then(|tier| tier.calendar.as_ref())
            .map(|calendar| {
                // The window may have ended while the refusal was held back.
                let charged_at = clock.wall().saturating_sub(self.record.held_for);
                // An hour's name is the local date and time, with the offset.
                let [hours, ..] = calendar.with_each_unit();
                Box::new(Renewal {
                    period: match calendar.unit() {
                        CalendarUnit::Hour => "an hour",
                        CalendarUnit::Day => "a day",
                        CalendarUnit::Week => "a week",
                        CalendarUnit::Month => "a month",
                    },
                    at: hours.name_of(calendar.times(charged_at).end),
                })
            });
        OverLimit {
            usage: self.usage_of(charge),
            renewal,
        }
    }

    /// The caller's usage under one charge, as the headers show it.
    pub fn usage_of(&self, charge: &Charge) -> LimitUsage<'_> {
        // The response may come long after the charge, and the reset counts from the response.
        let elapsed = if charge.usage.is_empty() && !charge.is_banned() {
            Span::ZERO
        } else {
            self.now.since(charge.at)
        };
        let limit = &self.gate.policy.limits[charge.limit];
        LimitUsage {
            name: &limit.name,
            unit: limit.unit,
            count: charge.rate().count,
            window: if charge.is_concurrent() {
                0
            } else {
                charge.window.seconds()
            },
            limit: charge.rate().burst,
            is_spent: charge.refuses(),
            remaining: charge.remaining.remaining,
            reset: charge
                .remaining
                .reset
                .saturating_sub(elapsed)
                .seconds()
                .max(1),
        }
    }
}
