//! Counting where some of a request's limits are shared through the store.
//!
//! The node's own table mirrors what the store last said. The mirror refuses a flood without a
//! round trip, and is what the node counts on from while the store is down.

use super::memory::{InMemory, show_refund};
use super::{ChargeOutcome, Counting, undo};
use crate::clock::{Clock, MonoTime, SECOND};
use crate::config::OnFailure;
use crate::counter::{Key, Usage};
use crate::gate::Gate;
use crate::gate::charge::{Charge, CountedIn, Decision};
use crate::gate::counter_key::Subject;
use crate::store::{Entry, Store, StoreError};
use std::sync::Arc;

#[derive(Clone, Copy)]
pub(in crate::gate) struct InStore<'a> {
    pub(super) gate: &'a Gate,
    pub(super) store: &'a Arc<Store>,
}

impl Counting for InStore<'_> {
    async fn charge(
        &self,
        charges: &mut [Charge],
        subject: Subject<'_>,
        now: &mut MonoTime,
        clock: &impl Clock,
    ) -> ChargeOutcome {
        match self.charge_without_asking(charges, subject, *now, clock) {
            Some(outcome) => outcome,
            None => Box::pin(self.ask_store(charges, now, clock)).await,
        }
    }

    fn refund(&self, charge: &mut Charge, units: u64, now: MonoTime) {
        match &charge.counted_in {
            CountedIn::Lease => self.store.return_to_lease(charge.key, units),
            CountedIn::Store(entry) => self.store.refund(entry, units),
            CountedIn::Debt(entry) if entry.is_owed => {
                self.store.forgive(entry, units, charge.receipt)
            }
            _ => {}
        }
        if charge.is_concurrent() {
            // A slot is free again, so a remembered refusal no longer holds.
            let core = &self.gate.core;
            core.internal.update(
                store_check_key(charge),
                &core.store_checks,
                charge.at,
                |_| Usage(0),
            );
        }
        if matches!(charge.counted_in, CountedIn::Lease) {
            show_refund(charge, units, now);
        } else {
            self.mirror().refund(charge, units, now);
        }
    }

    fn overdraw(&self, charge: &mut Charge, units: u64, now: MonoTime) {
        self.mirror().overdraw(charge, units, now);
        if let CountedIn::Store(entry) | CountedIn::Debt(entry) = &mut charge.counted_in {
            // A refund is kept through an outage only until this time.
            entry.ends = entry
                .ends
                .max(now + charge.quota.rate.ends_in(charge.usage, now));
            self.store.overdraw(entry, units, charge.receipt);
        }
    }

    async fn reset(
        &self,
        charge: &Charge,
        subject: Subject<'_>,
        clock: &impl Clock,
    ) -> Result<(), StoreError> {
        let entry = self.entry(charge, subject, clock.now(), clock);
        self.store.reset(&entry).await?;
        self.mirror().reset(charge, subject, clock).await
    }
}

impl InStore<'_> {
    /// The charge as the store is to get it.
    pub fn entry(
        &self,
        charge: &Charge,
        subject: Subject,
        now: MonoTime,
        clock: &impl Clock,
    ) -> Box<Entry> {
        let name = self.gate.counter_name(charge, subject);
        let mut entry = self
            .store
            .entry(name, charge.key, charge.quota, charge.cost);
        entry.is_shadow = charge.is_shadow;
        if let Some(calendar) = &self.gate.policy.limits[charge.limit].tiers[charge.tier].calendar {
            let wall = clock.wall();
            let (length, time_left) = calendar.window(wall);
            let end = wall + time_left;
            entry.boundaries = [end.saturating_sub(length), end, calendar.end_after(end)];
        }
        // A counter can be missing from the store for two reasons: the store came back empty, or the
        // key expired although a reload had lengthened its window. For one window after either event,
        // a missing counter starts from the mirror.
        let last_event = self
            .store
            .reconnected_at()
            .max(self.gate.limits[charge.limit].changed);
        if last_event.is_some_and(|event| now < event + charge.window) {
            self.store.seed(&mut entry, now);
        }
        Box::new(entry)
    }

    fn mirror(&self) -> InMemory<'_> {
        self.gate.in_memory()
    }

    /// Decides with no round trip, if leases, remembered refusals or an outage allow that.
    /// Otherwise it marks the charges that need one as [`CountedIn::Store`].
    fn charge_without_asking(
        &self,
        charges: &mut [Charge],
        subject: Subject,
        now: MonoTime,
        clock: &impl Clock,
    ) -> Option<ChargeOutcome> {
        let is_up = self.store.is_up();
        let mut must_ask = false;
        for charge in charges
            .iter_mut()
            .filter(|charge| self.gate.policy.limits[charge.limit].shared)
        {
            charge.decision = Decision::Read;
            charge.counted_in = if !is_up {
                CountedIn::Debt(self.entry(charge, subject, now, clock))
            } else if let Some(usage) = self.take_from_lease(charge, now) {
                charge.set_result(Decision::Taken, usage, now);
                CountedIn::Lease
            } else if self.is_remembered_refusal(charge, now) {
                CountedIn::Nowhere
            } else {
                must_ask = true;
                CountedIn::Store(self.entry(charge, subject, now, clock))
            };
        }
        if !is_up {
            return Some(self.apply_on_failure(charges, now));
        }
        if !self.mirror().test_all(charges, now) || charges.iter().any(Charge::refuses) {
            // The request is refused anyway, so the mirror gives the other limits' figures.
            for charge in charges
                .iter_mut()
                .filter(|charge| matches!(charge.counted_in, CountedIn::Store(_)))
            {
                charge.counted_in = CountedIn::Memory;
                self.mirror().test(charge, now);
            }
            undo(self.gate, charges, now);
            return Some(ChargeOutcome::Refused);
        }
        if must_ask {
            None
        } else {
            Some(self.take_the_rest(charges, now))
        }
    }

    async fn ask_store(
        &self,
        charges: &mut [Charge],
        now: &mut MonoTime,
        clock: &impl Clock,
    ) -> ChargeOutcome {
        // The store's times are counted from the sending, so that a window never ends later here than there.
        let sent = *now;
        let mut entries: Vec<&mut Entry> = Vec::with_capacity(charges.len());
        for charge in charges.iter_mut() {
            if let CountedIn::Store(entry) = &mut charge.counted_in {
                entries.push(entry);
            }
        }
        self.store.charge(&mut entries).await;
        *now = clock.now();
        for charge in charges.iter_mut() {
            self.take_response(charge, sent);
        }
        if charges.iter().any(Charge::refuses) {
            self.mirror().test_all(charges, *now);
            undo(self.gate, charges, *now);
            return ChargeOutcome::Refused;
        }
        if charges
            .iter()
            .any(|charge| matches!(charge.counted_in, CountedIn::Debt(_)))
        {
            return self.apply_on_failure(charges, *now);
        }
        self.take_the_rest(charges, *now)
    }

    /// Copies the store's decision into the charge and the mirror. If there is none, the charge
    /// becomes [`CountedIn::Debt`].
    fn take_response(&self, charge: &mut Charge, sent: MonoTime) {
        let CountedIn::Store(entry) = &charge.counted_in else {
            return;
        };
        let response = match entry.response {
            Ok(response) => response,
            Err(failure) => {
                let mut entry = entry.clone();
                entry.may_have_arrived = failure == StoreError::NoResponse;
                charge.counted_in = CountedIn::Debt(entry);
                return;
            }
        };
        let decision = match (response.fits, response.is_taken) {
            (false, _) => Decision::Refused,
            (true, true) => Decision::Taken,
            (true, false) => Decision::Read,
        };
        if decision == Decision::Taken && self.may_lease(charge) {
            self.store.note_round_trip(entry, sent);
        }
        let usage = charge
            .rate()
            .usage_of(response.spent, response.ends_in, sent);
        charge.set_result(decision, usage, sent);
        self.update_mirror(charge, sent);
    }

    /// Makes the charges that are counted on this node, once the shared ones have passed.
    fn take_the_rest(&self, charges: &mut [Charge], now: MonoTime) -> ChargeOutcome {
        if self.mirror().take_all(charges, now) {
            return ChargeOutcome::Passes;
        }
        undo(self.gate, charges, now);
        ChargeOutcome::Refused
    }

    /// Decides the charges that are [`CountedIn::Debt`] by `on_failure`.
    fn apply_on_failure(&self, charges: &mut [Charge], now: MonoTime) -> ChargeOutcome {
        let on_failure = self.store.on_failure();
        let mut is_uncountable = false;
        for charge in charges.iter_mut() {
            if on_failure != OnFailure::Local && matches!(charge.counted_in, CountedIn::Debt(_)) {
                is_uncountable |=
                    on_failure == OnFailure::Refuse && charge.cost > 0 && !charge.is_shadow;
                charge.counted_in = CountedIn::Nowhere;
                // The headers must show some count, and the store's last is the best that is known.
                self.mirror().read_all(std::slice::from_mut(charge), now);
            }
        }
        if is_uncountable {
            undo(self.gate, charges, now);
            return ChargeOutcome::Uncountable;
        }
        let outcome = self.take_the_rest(charges, now);
        for charge in charges
            .iter_mut()
            .filter(|charge| charge.decision == Decision::Taken)
        {
            self.owe(charge, now);
        }
        outcome
    }

    fn owe(&self, charge: &mut Charge, now: MonoTime) {
        let is_concurrent = charge.is_concurrent();
        let CountedIn::Debt(entry) = &mut charge.counted_in else {
            return;
        };
        // A charge that may have arrived is not sent again. A slot can be, since it has its own id.
        entry.is_owed = !entry.may_have_arrived || is_concurrent;
        if entry.is_owed {
            entry.ends = now + charge.quota.rate.ends_in(charge.usage, now);
            self.store.owe(entry, charge.cost, charge.receipt);
        }
    }

    /// A limit that is settled by the response needs its entry afterwards, and a lease has none.
    fn may_lease(&self, charge: &Charge) -> bool {
        !self.gate.policy.limits[charge.limit].settles_later()
    }

    fn take_from_lease(&self, charge: &Charge, now: MonoTime) -> Option<Usage> {
        if charge.cost == 0 || !self.may_lease(charge) {
            return None;
        }
        self.store
            .take_lease(charge.key, &charge.quota, charge.cost, now)
    }

    /// Refuses by the mirror, unless a second has passed since the store was last asked.
    fn is_remembered_refusal(&self, charge: &mut Charge, now: MonoTime) -> bool {
        let core = &self.gate.core;
        if charge.cost == 0 {
            return false;
        }
        if charge.is_concurrent() {
            let was_full = !core
                .internal
                .peek(store_check_key(charge), &core.store_checks, now)
                .is_empty();
            if was_full {
                let full = charge.rate().usage_of(charge.rate().count, SECOND, now);
                charge.set_result(Decision::Refused, full, now);
            }
            return was_full;
        }
        self.mirror().test(charge, now);
        if charge.decision == Decision::Refused && !self.take_store_check(charge, now) {
            return true;
        }
        charge.decision = Decision::Read;
        false
    }

    /// Uses up the one call a second that a refused caller may cost. Says whether it was still there.
    fn take_store_check(&self, charge: &Charge, now: MonoTime) -> bool {
        let core = &self.gate.core;
        core.internal
            .charge(store_check_key(charge), &core.store_checks, 1, now)
            .is_ok()
    }

    fn update_mirror(&self, charge: &mut Charge, now: MonoTime) {
        let counters = &self.gate.core.counters;
        let rate = *charge.rate();
        if !charge.is_concurrent() {
            let mirrored = counters.update(charge.key, &charge.quota, now, |own| {
                rate.aligned(charge.usage, own)
            });
            // A refund must find the same window in the charge as in the mirror.
            charge.usage = mirrored;
            charge.receipt = rate.receipt(mirrored, now);
        } else if charge.decision == Decision::Taken {
            // It counts only this node's slots, since nothing here would ever free the other nodes'.
            counters.update(charge.key, &charge.quota, now, |own| {
                rate.spend(own, 1, now)
            });
        }
        if charge.decision == Decision::Refused {
            self.take_store_check(charge, now);
        }
    }
}

/// The key under which calls about a refused counter are counted. The counter's own key is taken, in
/// that table, by the count of its unsettled charges.
fn store_check_key(charge: &Charge) -> Key {
    Key::new(!charge.key.get()).unwrap_or(Key::MIN)
}
