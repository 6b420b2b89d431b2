//! Counting, in this node's memory or in the store, behind one interface.
//!
//! `tests/scenarios/counting.rs` holds both to the same promises.

mod memory;
mod store;

use super::Gate;
use super::charge::{Charge, CountedIn, Decision};
use super::counter_key::Subject;
use crate::clock::{Clock, MonoTime, Span};
use crate::store::StoreError;
use memory::InMemory;
use store::InStore;

/// What became of a request's charges, taken together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ChargeOutcome {
    Passes,
    Refused,
    /// The store is down, and `on_failure` is "refuse".
    Uncountable,
    /// The caller may open no more counters for this long.
    TooManyCounters(Span),
}

/// A place where counts are kept.
pub(super) trait Counting {
    /// Makes all the charges or none, and stores the result in each. A cost of zero only reads.
    /// `now` moves on if the clock is read again.
    async fn charge(
        &self,
        charges: &mut [Charge],
        subject: Subject<'_>,
        now: &mut MonoTime,
        clock: &impl Clock,
    ) -> ChargeOutcome;

    /// Gives back part or all of a charge, in the window that it went to.
    fn refund(&self, charge: &mut Charge, units: u64, now: MonoTime);

    /// Spends more for work that is already done, beyond the allowance if need be.
    fn overdraw(&self, charge: &mut Charge, units: u64, now: MonoTime);

    /// Empties the charge's counter.
    async fn reset(
        &self,
        charge: &Charge,
        subject: Subject<'_>,
        clock: &impl Clock,
    ) -> Result<(), StoreError>;
}

impl Gate {
    /// Refunds or adds to a charge that has been made, so that it comes to `cost`.
    #[inline(always)]
    pub(super) fn correct(
        &self,
        charge: &mut Charge,
        cost: u64,
        now: MonoTime,
        clock: &impl Clock,
    ) {
        if cost < charge.cost {
            self.refund(charge, charge.cost - cost, now);
        } else if cost > charge.cost {
            self.fit_to_calendar(charge, clock);
            self.overdraw(charge, cost - charge.cost, now);
        }
        charge.cost = cost;
    }

    pub(super) fn in_memory(&self) -> InMemory<'_> {
        InMemory(&self.core.counters)
    }

    /// The store, if there is one and any of these charges is under a shared limit.
    pub(super) fn in_store(&self, charges: &[Charge]) -> Option<InStore<'_>> {
        let store = self.services.store.as_ref()?;
        let is_any_shared = charges
            .iter()
            .any(|charge| self.policy.limits[charge.limit].shared);
        is_any_shared.then_some(InStore { gate: self, store })
    }

    /// Unlike [`Self::in_store`], it goes by where the charge was made, which no reload changes.
    fn store_of(&self, charge: &Charge) -> Option<InStore<'_>> {
        let store = self.services.store.as_ref()?;
        let is_local = matches!(charge.counted_in, CountedIn::Memory);
        (!is_local).then_some(InStore { gate: self, store })
    }
}

/// Counts each request where its limits say.
impl Counting for Gate {
    async fn charge(
        &self,
        charges: &mut [Charge],
        subject: Subject<'_>,
        now: &mut MonoTime,
        clock: &impl Clock,
    ) -> ChargeOutcome {
        match self.in_store(charges) {
            Some(store) => store.charge(charges, subject, now, clock).await,
            None => self.in_memory().charge(charges, subject, now, clock).await,
        }
    }

    fn refund(&self, charge: &mut Charge, units: u64, now: MonoTime) {
        match self.store_of(charge) {
            Some(store) => store.refund(charge, units, now),
            None => self.in_memory().refund(charge, units, now),
        }
    }

    fn overdraw(&self, charge: &mut Charge, units: u64, now: MonoTime) {
        match self.store_of(charge) {
            Some(store) => store.overdraw(charge, units, now),
            None => self.in_memory().overdraw(charge, units, now),
        }
    }

    async fn reset(
        &self,
        charge: &Charge,
        subject: Subject<'_>,
        clock: &impl Clock,
    ) -> Result<(), StoreError> {
        match self.in_store(std::slice::from_ref(charge)) {
            Some(store) => store.reset(charge, subject, clock).await,
            None => self.in_memory().reset(charge, subject, clock).await,
        }
    }
}

/// Gives back all that these charges took.
pub(super) fn undo(counting: &impl Counting, charges: &mut [Charge], now: MonoTime) {
    for charge in charges
        .iter_mut()
        .filter(|charge| charge.decision == Decision::Taken)
    {
        counting.refund(charge, charge.cost, now);
        charge.decision = Decision::Read;
    }
}
