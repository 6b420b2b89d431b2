//! What the store has yet to hear from this node: its debts, and the places that it holds.

use super::Store;
use super::entry::{Entry, Failure, Operation};
use crate::clock::{Clock, Nanos};
use crate::config::Topology;
use crate::counter::{Algorithm, Key, Quota, Rate, Receipt, Usage};
use crate::lock;
use crate::observe::warn_rarely;
use futures_util::StreamExt;
use rapidhash::{RapidHashMap, RapidHashSet};
use std::sync::Arc;

const MOST_DEBTS: usize = 1_000_000;
/// Operations in one script call, and calls in flight. More would hold up the requests behind them.
const BATCH: usize = 50;
const IN_FLIGHT: usize = 8;

#[derive(Default)]
pub(super) struct Books {
    debts: RapidHashMap<Arc<str>, Debt>,
    /// The counters whose debts are on their way.
    paying: RapidHashSet<Arc<str>>,
    /// The places that this node holds under concurrent limits, and whether the store knows of each.
    places: RapidHashMap<u128, (Entry, bool)>,
}

#[derive(Clone)]
struct Debt {
    entry: Entry,
    units: u64,
    /// The mirror's, for the window in which the units were spent.
    receipt: Receipt,
    /// The mirror as the last of them left it. The store's next answer overwrites the mirror itself.
    usage: Usage,
}

/// A debt as it outlives its process. It is a stored format.
#[derive(serde::Serialize, serde::Deserialize)]
pub struct Unpaid {
    name: String,
    rate: Rate,
    boundaries: [Nanos; 3],
    units: u64,
    /// All that the node knew to be spent, and when that is back, on the wall clock.
    spent: u64,
    ends: Nanos,
}

/// Ends the payment of these counters' debts, even if a reload cuts it short.
struct Paying<'a>(&'a Store, Vec<Arc<str>>);

impl Drop for Paying<'_> {
    fn drop(&mut self) {
        let mut books = lock(&self.0.books);
        self.1.iter().for_each(|name| _ = books.paying.remove(name));
        self.0.paid.notify_waiters();
    }
}

impl Debt {
    /// Without what has run out by itself.
    fn still_owed(self, now: Nanos) -> Option<Self> {
        let rate = self.entry.quota.rate;
        let units = self.units.min(rate.spent(self.usage, now));
        (units > 0 && rate.ends_in(self.usage, now) > 0).then_some(Self { units, ..self })
    }
}

impl Books {
    /// A new connection may lead to a store that has never heard of the places.
    pub fn doubt_places(&mut self) {
        self.places.values_mut().for_each(|(_, is_known)| *is_known = false);
    }

    fn put_back(&mut self, debt: Debt) {
        let units = debt.units;
        self.debts
            .entry(debt.entry.name.clone())
            .and_modify(|later| later.units = later.units.saturating_add(units))
            .or_insert(debt);
    }

    pub fn hold(&mut self, entry: &Entry) {
        self.places.insert(entry.place, (entry.clone(), entry.answer.is_ok()));
    }

    pub fn free(&mut self, entry: &Entry) {
        self.places.remove(&entry.place);
    }

    pub fn forget(&mut self, entry: &Entry) {
        self.debts.remove(&entry.name);
    }

    fn owes(&self, name: &str) -> bool {
        self.debts.contains_key(name) || self.paying.contains(name)
    }

    /// A counter has one payment on its way at most. [`Store::pay`] must follow.
    fn start_paying<'a>(&mut self, names: impl Iterator<Item = &'a Arc<str>>) -> Vec<Debt> {
        let free = names.filter(|name| !self.paying.contains(*name));
        let debts: Vec<_> = free.filter_map(|name| self.debts.remove(name)).collect();
        self.paying.extend(debts.iter().map(|debt| debt.entry.name.clone()));
        debts
    }
}

impl Store {
    /// Notes units that were counted in the mirror alone.
    pub fn owe(&self, entry: &Entry, units: u64, receipt: Receipt) {
        let mut books = lock(&self.books);
        if entry.is_concurrent() {
            return books.hold(entry);
        }
        if books.debts.len() >= MOST_DEBTS && !books.debts.contains_key(&entry.name) {
            return warn_rarely!(
                "over {MOST_DEBTS} callers were counted without the store; it will not hear of the rest"
            );
        }
        let (rate, now) = (&entry.quota.rate, self.clock.now());
        let earlier = books.debts.get(&entry.name).filter(|debt| rate.ends_in(debt.usage, now) > 0);
        let units = units.saturating_add(earlier.map_or(0, |debt| debt.units));
        let usage = self.mirror.peek(entry.key, &entry.quota, now);
        books.debts.insert(entry.name.clone(), Debt { entry: entry.clone(), units, receipt, usage });
    }

    /// Takes back units that were owed.
    pub fn forgive(self: &Arc<Self>, entry: &Entry, units: u64, receipt: Receipt) {
        if entry.is_concurrent() {
            return self.refund(entry, units);
        }
        let is_its_window =
            |debt: &&mut Debt| debt.receipt == receipt || entry.quota.rate.algorithm == Algorithm::Smooth;
        if let Some(debt) = lock(&self.books).debts.get_mut(&entry.name).filter(is_its_window) {
            debt.units = debt.units.saturating_sub(units);
            debt.usage = entry.quota.rate.refund(debt.usage, units, receipt, self.clock.now());
        }
    }

    /// A few at a time, so that a request waits for no more than those.
    pub(super) async fn pay_debts(&self) {
        let names: Vec<_> = lock(&self.books).debts.keys().cloned().collect();
        for names in names.chunks(BATCH * IN_FLIGHT) {
            let debts = lock(&self.books).start_paying(names.iter());
            self.pay(debts).await;
        }
        lock(&self.books).debts.shrink_to_fit();
    }

    pub(super) fn owes_on(&self, entries: &[&mut Entry]) -> bool {
        let books = lock(&self.books);
        entries.iter().any(|entry| books.owes(&entry.name))
    }

    /// Pays the debts of a request's counters, or the store would judge it without them.
    pub(super) async fn pay_before(self: &Arc<Self>, entries: &[&mut Entry]) -> Result<(), Failure> {
        let names = || entries.iter().map(|entry| &entry.name);
        let is_on_its_way = || names().any(|name| lock(&self.books).paying.contains(name));
        let (store, debts) = (self.clone(), lock(&self.books).start_paying(names()));
        // The payment goes on if the caller hangs up.
        self.spawn(async move { store.pay(debts).await });
        while let (paid, true) = (self.paid.notified(), is_on_its_way()) {
            paid.await;
        }
        if self.owes_on(entries) { Err(Failure::NotSent) } else { Ok(()) }
    }

    async fn pay(&self, debts: Vec<Debt>) {
        let (_paying, now) =
            (Paying(self, debts.iter().map(|debt| debt.entry.name.clone()).collect()), self.clock.now());
        let mut owed: Vec<_> = debts.into_iter().filter_map(|debt| debt.still_owed(now)).collect();
        owed.iter_mut().for_each(|debt| debt.entry.seed_with(debt.usage, debt.units, now));
        let operations: Vec<_> = owed.iter().map(|debt| (&debt.entry, Operation::Overdraw(debt.units))).collect();
        let unsent = self.run_all(&operations).await;
        let mut books = lock(&self.books);
        unsent.into_iter().for_each(|place| books.put_back(owed[place].clone()));
    }

    /// Takes out the debts, for the store that follows this one after a reload or a restart.
    pub fn take_unpaid(&self) -> Vec<Unpaid> {
        let (debts, now, wall) = (std::mem::take(&mut lock(&self.books).debts), self.clock.now(), self.clock.wall());
        let unpaid = |Debt { entry, units, usage, .. }| Unpaid {
            name: entry.name.to_string(),
            rate: entry.quota.rate,
            boundaries: entry.boundaries,
            units,
            spent: entry.quota.rate.spent(usage, now),
            ends: wall + entry.quota.rate.ends_in(usage, now),
        };
        debts.into_values().filter_map(|debt| debt.still_owed(now)).map(unpaid).collect()
    }

    pub fn inherit(&self, unpaid: Vec<Unpaid>) {
        let (mut books, now, wall) = (lock(&self.books), self.clock.now(), self.clock.wall());
        for Unpaid { name, rate, boundaries, units, spent, ends } in
            unpaid.into_iter().filter(|debt| wall < debt.ends && debt.rate.is_valid())
        {
            // Paying does not touch the mirror, so the entry names no counter there.
            let entry = Entry { boundaries, ..Entry::new(name.into(), Key::MIN, Quota { class: 0, rate }, 0) };
            let usage = rate.usage_of(spent, ends - wall, now);
            books.put_back(Debt { entry, units, receipt: Receipt(0), usage });
        }
    }

    pub(super) async fn renew_places(&self) {
        let renewal = |(entry, is_known): &mut (Entry, bool)| {
            (entry.clone(), if std::mem::replace(is_known, true) { Operation::Renew } else { Operation::Overdraw(1) })
        };
        let places: Vec<_> = lock(&self.books).places.values_mut().map(renewal).collect();
        self.run_all(&places.iter().map(|(entry, operation)| (entry, *operation)).collect::<Vec<_>>()).await;
    }

    /// Gives the places of the operations that were certainly not done.
    async fn run_all(&self, operations: &[(&Entry, Operation)]) -> Vec<usize> {
        let (batch, in_flight) =
            if self.config.topology == Topology::Cluster { (1, BATCH * 2) } else { (BATCH, IN_FLIGHT) };
        let starts = futures_util::stream::iter((0..operations.len()).step_by(batch));
        let runs = starts.map(|start| async move {
            let places = start..operations.len().min(start + batch);
            let was_not_sent = self
                .run(operations[places.clone()].iter().copied().collect())
                .await
                .is_err_and(|failure| failure == Failure::NotSent);
            futures_util::stream::iter(if was_not_sent { places } else { 0..0 })
        });
        runs.buffer_unordered(in_flight).flatten().collect().await
    }
}
