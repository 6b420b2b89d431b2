//! `tidegate inspect` and `reset`: reading and emptying a counter that an operator has named.

use super::charge::CountedIn;
use super::counting::Counting;
use super::identify::Callers;
use super::naming::{InspectError, NamedCounter};
use super::{Charge, Gate, Ticket};
use crate::address::Address;
use crate::caller::Caller;
use crate::clock::{Clock, SECOND, Span, WallTime};
use crate::config::{Allowance, Basis, Limit, Per};
use crate::index::{LimitIndex, TierIndex};
use crate::message::Request;
use crate::observe::{CallerTotals, timestamp};
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::sync::Arc;

impl Gate {
    /// Reads a counter without charging it, as JSON.
    pub async fn read_counter(
        self: &Arc<Self>,
        counter: &NamedCounter,
        clock: &impl Clock,
    ) -> Value {
        let limit = &self.policy.limits[counter.limit];
        let headers = counter.headers();
        let request = counter.request(&headers);
        let (_, label) = self.key_and_label(counter);
        let is_plan_unknown = self.is_plan_unknown(counter, label.is_anonymous, clock);
        let (allowance, _) = limit
            .allowances
            .of(&counter.caller, label.is_anonymous, clock);
        let own_tier = match allowance {
            Allowance::Tier(tier) if !is_plan_unknown => Some(tier),
            _ => None,
        };
        // An unlimited caller may have spent under an earlier plan, or with another credential.
        let mut reading = match own_tier.or_else(|| self.widest_tier(counter.limit)) {
            Some(tier) => {
                let (mut ticket, mut charge) = self.draft_for(counter, tier, &request, clock);
                let subject = ticket.callers.subject(&request);
                let charges = std::slice::from_mut(&mut charge);
                self.decide(Span::ZERO, charges, subject, &mut ticket.now, clock)
                    .await;
                usage_json(&ticket, &charge, &request, clock)
            }
            None => json!({ "name": limit.name, "caller": label.values(limit) }),
        };
        if own_tier.is_none() {
            let rate = if is_plan_unknown {
                "its plan is not known"
            } else {
                "unlimited"
            };
            reading["rate"] = rate.into();
            for figure in ["count", "window", "limit", "remaining", "reset", "more_at"] {
                reading[figure] = Value::Null;
            }
        }
        let identity = counter.caller.identity.as_ref().ok();
        let is_address = label.is_anonymous || limit.per == [Per::Address];
        let addresses = match &counter.sighting {
            Some(sighting) => sighting.addresses.clone(),
            None if is_address => vec![counter.caller.address],
            None => Vec::new(),
        };
        let addresses = addresses
            .into_iter()
            .filter(|address| *address != Address::UNIX);
        reading["as"] = label.kind(limit).into();
        reading["other_rates"] = self.other_rates(counter, label.is_anonymous, clock);
        reading["known"] = (counter.has_real_identity || counter.sighting.is_some()).into();
        reading["is_address"] = is_address.into();
        reading["shadow"] = limit.shadow.into();
        reading["shared"] = (limit.shared && self.services.store.is_some()).into();
        reading["plan"] = identity
            .and_then(|identity| identity.plan.as_deref())
            .into();
        reading["addresses"] = addresses
            .map(|address| self.address_json(address, limit, clock))
            .collect();
        if let Some(sighting) = &counter.sighting {
            reading["last_seen"] = timestamp(sighting.at).into();
            let presented = sighting.caller.identity.as_ref().ok();
            reading["credential"] = presented.map(|identity| identity.label()).into();
        }
        reading
    }

    /// What can be said of a counter whose label lacks part of a value. Reading it would take all of it.
    pub(crate) fn read_abridged(
        &self,
        index: LimitIndex,
        totals: &CallerTotals,
        clock: &impl Clock,
    ) -> Value {
        let limit = &self.policy.limits[index];
        let label = &totals.counter_label;
        let addresses = totals
            .addresses
            .iter()
            .filter(|&&each| each != Address::UNIX);
        let addresses = addresses.map(|&address| self.address_json(address, limit, clock));
        json!({
            "name": limit.name,
            "caller": label.values(limit),
            "as": label.kind(limit),
            "anonymous": label.is_anonymous,
            "known": true,
            "shadow": limit.shadow,
            "addresses": addresses.collect::<Value>(),
            "activity": self.core.activity.history(totals.key, clock),
        })
    }

    /// Empties a counter, and ends its caller's ban.
    pub async fn reset_counter(
        self: &Arc<Self>,
        counter: &NamedCounter,
        clock: &impl Clock,
    ) -> Result<(), InspectError> {
        // The store must remember the reset for as long as any node may remember the count. The caller's
        // own rate does not matter: it may change, and this node may not know it.
        let Some(tier) = self.widest_tier(counter.limit) else {
            return Ok(());
        };
        let headers = counter.headers();
        let request = counter.request(&headers);
        let (ticket, charge) = self.draft_for(counter, tier, &request, clock);
        if charge.is_concurrent() && self.policy.limits[counter.limit].ban.is_none() {
            return Err(InspectError::NothingToReset);
        }
        let subject = ticket.callers.subject(&request);
        if !charge.is_concurrent() {
            let emptied = self.reset(&charge, subject, clock).await;
            emptied.map_err(InspectError::StoreDown)?;
        }
        self.lift_ban(&charge, subject, clock);
        Ok(())
    }

    /// A charge of nothing on the counter, and a ticket for it.
    fn draft_for(
        self: &Arc<Self>,
        counter: &NamedCounter,
        tier: TierIndex,
        request: &Request,
        clock: &impl Clock,
    ) -> (Box<Ticket>, Charge) {
        let mut callers = Callers::anonymous(counter.caller.address, true);
        callers.first = counter.caller.clone();
        callers.values = counter.values.clone();
        callers.provenance = counter.provenance;
        let ticket = Ticket::new(self.clone(), callers, clock.now());
        let (subject, route) = (ticket.subject(request), ticket.context.route);
        let NamedCounter { limit, callee, .. } = counter;
        let is_anonymous = subject.is_anonymous(&self.policy.limits[*limit]);
        let charge = self.draft_under(*limit, tier, subject, is_anonymous, callee, 0, route, clock);
        (ticket, charge)
    }

    /// A plan comes with a credential. So that of a token's caller is known only once it has called.
    fn is_plan_unknown(
        &self,
        counter: &NamedCounter,
        is_anonymous: bool,
        clock: &impl Clock,
    ) -> bool {
        let credentials = &self.policy.credentials;
        let takes_tokens = credentials.jwt.is_some() || credentials.introspect.is_some();
        let allowances = &self.policy.limits[counter.limit].allowances;
        let (_, basis) = allowances.of(&counter.caller, is_anonymous, clock);
        takes_tokens
            && !counter.has_real_identity
            && !allowances.plans.is_empty()
            && basis == Basis::Rate
    }

    /// For each rate that another of the caller's credentials has, one such credential.
    fn other_rates(&self, counter: &NamedCounter, is_anonymous: bool, clock: &impl Clock) -> Value {
        let limit = &self.policy.limits[counter.limit];
        let allowance_of = |caller: &Caller| limit.allowances.of(caller, is_anonymous, clock).0;
        let mut seen = BTreeSet::from([allowance_of(&counter.caller)]);
        let mut rates = Vec::new();
        for identity in &counter.credentials {
            let allowance = allowance_of(&Caller {
                identity: Ok(identity.clone()),
                ..counter.caller
            });
            if seen.insert(allowance) {
                rates.push(
                    json!({ "credential": identity.label(), "rate": limit.rate_text(allowance) }),
                );
            }
        }
        rates.into()
    }

    /// Under the rate with the longest window, nothing that a caller has spent looks expired.
    /// `None` if the limit counts nobody.
    fn widest_tier(&self, limit: LimitIndex) -> Option<TierIndex> {
        let quotas = self.limits[limit].quotas.iter().enumerate();
        let widest = quotas.max_by_key(|(_, quota)| (quota.rate.period, quota.rate.count));
        widest.map(|(position, _)| TierIndex::new(position))
    }

    /// One of a caller's addresses, as the range that a block would need, and what keeps it out now.
    fn address_json(&self, address: Address, limit: &Limit, clock: &impl Clock) -> Value {
        let block = self.core.blocks.last_to_end(address, clock);
        json!({
            "address": address.network_name(limit.prefixes),
            "block": block.map(|block| block.range.to_string()),
            "blocked_until": block.map(|block| timestamp(WallTime::from_unix_seconds(block.until))),
            "denied": self.policy.server.deny.contains(address),
        })
    }
}

fn usage_json(ticket: &Ticket, charge: &Charge, request: &Request, clock: &impl Clock) -> Value {
    let gate = &ticket.gate;
    let mut usage = json!(ticket.inspection(charge, request, clock));
    let spent = charge.rate().spent(charge.usage, charge.at);
    usage["spent"] = spent.into();
    let has_missed_store = !matches!(charge.counted_in, CountedIn::Store(_) | CountedIn::Lease);
    let is_shared = gate.in_store(std::slice::from_ref(charge)).is_some();
    usage["unconfirmed"] = (is_shared && has_missed_store).into();
    if (spent > 0 || charge.is_banned()) && !charge.is_concurrent() {
        let wait = ticket.usage_of(charge).reset * SECOND;
        usage["more_at"] = timestamp(clock.wall() + wait).into();
    }
    if charge.is_banned() {
        usage["ban_id"] = json!(gate.ban_id(charge, ticket.subject(request)));
    }
    usage
}
