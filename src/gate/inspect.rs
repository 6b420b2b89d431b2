//! `tidegate inspect` and `reset`: reading and emptying a counter that an operator has named.

use super::charge::CountedIn;
use super::counting::Counting;
use super::identify::Callers;
use super::naming::{InspectError, NamedCounter};
use super::{Charge, Gate, Ticket};
use crate::address::Address;
use crate::caller::Caller;
use crate::clock::{Clock, SECOND, Span, WallTime};
use crate::config::{Basis, Limit, Per};
use crate::index::TierIndex;
use crate::message::Request;
use crate::observe::timestamp;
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
        let (mut ticket, charge) = self.draft_for(counter, &request, clock);
        let (_, label) = self.key_and_label(counter);
        let is_plan_unknown = self.is_plan_unknown(counter, label.is_anonymous, clock);
        let mut reading = match charge {
            Some(mut charge) => {
                if is_plan_unknown {
                    self.use_widest_tier(&mut charge, clock);
                }
                let subject = ticket.callers.subject(&request);
                let charges = std::slice::from_mut(&mut charge);
                self.decide(Span::ZERO, charges, subject, &mut ticket.now, clock)
                    .await;
                usage_json(&ticket, &charge, &request, clock)
            }
            None => {
                json!({ "name": limit.name, "rate": "unlimited", "caller": label.values(limit) })
            }
        };
        if is_plan_unknown {
            reading["rate"] = "its plan is not known".into();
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
        reading["known"] = counter.has_real_identity.into();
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
            reading["credential"] = identity.map(|identity| identity.label()).into();
        }
        reading
    }

    /// Empties a counter, and ends its caller's ban.
    pub async fn reset_counter(
        self: &Arc<Self>,
        counter: &NamedCounter,
        clock: &impl Clock,
    ) -> Result<(), InspectError> {
        let headers = counter.headers();
        let request = counter.request(&headers);
        let (ticket, Some(mut charge)) = self.draft_for(counter, &request, clock) else {
            return Ok(());
        };
        if charge.is_concurrent() && self.policy.limits[counter.limit].ban.is_none() {
            return Err(InspectError::NothingToReset);
        }
        let subject = ticket.callers.subject(&request);
        if !charge.is_concurrent() {
            // The store must remember the reset for as long as any node may remember the count.
            self.use_widest_tier(&mut charge, clock);
            let emptied = self.reset(&charge, subject, clock).await;
            emptied.map_err(InspectError::StoreDown)?;
        }
        self.lift_ban(&charge, subject, clock);
        Ok(())
    }

    /// A charge of nothing on the counter, and a ticket for it. The charge is `None` if the caller is
    /// unlimited.
    fn draft_for(
        self: &Arc<Self>,
        counter: &NamedCounter,
        request: &Request,
        clock: &impl Clock,
    ) -> (Box<Ticket>, Option<Charge>) {
        let mut callers = Callers::anonymous(counter.caller.address, true);
        callers.first = counter.caller.clone();
        callers.values = counter.values.clone();
        callers.provenance = counter.provenance;
        let ticket = Ticket::new(self.clone(), callers, clock.now());
        let (subject, route) = (ticket.subject(request), ticket.context.route);
        let charge = self.draft(counter.limit, subject, &counter.callee, 0, route, clock);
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
    fn use_widest_tier(&self, charge: &mut Charge, clock: &impl Clock) {
        let quotas = self.limits[charge.limit].quotas.iter().enumerate();
        let widest = quotas.max_by_key(|(_, quota)| (quota.rate.period, quota.rate.count));
        if let Some((position, quota)) = widest {
            charge.tier = TierIndex::new(position);
            charge.quota = *quota;
            charge.window = quota.rate.period;
            self.fit_to_calendar(charge, clock);
        }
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
