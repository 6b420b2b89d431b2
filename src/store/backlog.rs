//! The backlog: what this node has yet to tell the store.
//!
//! A *debt* is units that were spent in the mirror alone, because the store could not be reached.
//! Refunds that could not be sent wait here too. The backlog is sent in the background, except that
//! a request first waits for that of its own counters.

use super::Store;
use super::call::TIMED_OUT;
use super::entry::{Entry, Operation, StoreError};
use crate::clock::{Clock, MonoTime, Span};
use crate::counter::{Algorithm, Receipt, Usage};
use crate::lock;
use crate::observe::warn_rarely;
use futures_util::StreamExt;
use rapidhash::{RapidHashMap, RapidHashSet};
use std::sync::Arc;
use tokio::time::timeout_at;

const MAX_DEBTS: usize = 1_000_000;
/// With [`MAX_CALLS_IN_FLIGHT`], this bounds how long catching up delays the requests behind it.
const MAX_OPERATIONS_PER_CALL: usize = 50;
const MAX_CALLS_IN_FLIGHT: usize = 8;

/// The debts and refunds that are waiting to be sent, by the counter's name.
#[derive(Default)]
pub(super) struct Backlog {
    /// A counter's debts are merged into one.
    pub debts: RapidHashMap<Arc<str>, Debt>,
    /// These need no bound: only a request that was in flight as the store went down or came back
    /// leaves one.
    pub refunds: RapidHashMap<Arc<str>, Vec<Refund>>,
    /// Goes up when something is added or forgiven, which shows that a saved copy is out of date.
    pub version: u64,
    /// The counters whose backlog is in flight.
    sending: RapidHashSet<Arc<str>>,
}

/// Units that were spent on one counter without the store.
#[derive(Clone)]
pub(super) struct Debt {
    pub entry: Entry,
    pub units: u64,
    /// The mirror's receipt for the window in which the units were spent.
    pub receipt: Receipt,
    /// All that the node knew to be spent. It is copied here because the store's next response
    /// overwrites the mirror.
    pub usage: Usage,
}

/// Units to give back to the store.
#[derive(Clone)]
pub(super) struct Refund {
    pub entry: Entry,
    pub units: u64,
    /// The store's receipt for the charge. `None` if the charge was paid as a debt.
    pub receipt: Option<u64>,
}

/// The backlog of some counters, taken out to be sent.
#[derive(Default)]
struct Batch {
    names: Vec<Arc<str>>,
    debts: Vec<Debt>,
    refunds: Vec<Refund>,
}

/// Marks these counters' backlog as no longer in flight when it is dropped, even if a reload
/// cancels the sending.
struct SendingGuard<'a> {
    store: &'a Store,
    names: Vec<Arc<str>>,
}

impl Drop for SendingGuard<'_> {
    fn drop(&mut self) {
        let mut backlog = lock(&self.store.backlog);
        for name in &self.names {
            backlog.sending.remove(name);
        }
        self.store.caught_up.notify_waiters();
    }
}

impl Debt {
    /// The debt without the units that have expired, or `None` if all have.
    pub fn still_owed(self, now: MonoTime) -> Option<Self> {
        let units = self.units_at(now);
        (units > 0).then_some(Self { units, ..self })
    }

    /// Its units that have neither expired nor refilled.
    fn units_at(&self, now: MonoTime) -> u64 {
        let rate = self.entry.quota.rate;
        if rate.ends_in(self.usage, now) == Span::ZERO {
            return 0;
        }
        self.units.min(rate.spent(self.usage, now))
    }
}

impl Refund {
    fn operation(&self) -> (&Entry, Operation) {
        let operation = Operation::Refund {
            units: self.units,
            receipt: self.receipt,
        };
        (&self.entry, operation)
    }
}

impl Backlog {
    /// Adds a debt. If the counter has one already, only the units are added to that.
    pub fn add_debt(&mut self, debt: Debt) {
        let units = debt.units;
        self.version += 1;
        self.debts
            .entry(debt.entry.name.clone())
            .and_modify(|later| later.units = later.units.saturating_add(units))
            .or_insert(debt);
    }

    /// Queues a refund behind the counter's others.
    pub fn add_refund(&mut self, refund: Refund) {
        self.version += 1;
        self.refunds
            .entry(refund.entry.name.clone())
            .or_default()
            .push(refund);
    }

    /// Drops all that is waiting for this entry's counter.
    pub fn forget(&mut self, entry: &Entry) {
        self.debts.remove(&entry.name);
        self.refunds.remove(&entry.name);
        self.version += 1;
    }

    fn has(&self, name: &str) -> bool {
        self.debts.contains_key(name)
            || self.refunds.contains_key(name)
            || self.sending.contains(name)
    }

    /// Takes out the backlog of these counters, skipping those that have a batch in flight. The
    /// result must go to [`Store::send_batch`], which clears that mark.
    fn take<'a>(&mut self, names: impl Iterator<Item = &'a Arc<str>>) -> Batch {
        let mut batch = Batch::default();
        for name in names {
            if !self.has(name) {
                continue;
            }
            let was_idle = self.sending.insert(name.clone());
            if was_idle {
                batch.names.push(name.clone());
                batch.debts.extend(self.debts.remove(name));
                let refunds = self.refunds.remove(name).unwrap_or_default();
                batch.refunds.extend(refunds);
            }
        }
        batch
    }
}

impl Store {
    /// Records units that were counted in the mirror alone, to be sent later. `receipt` is the
    /// mirror's.
    pub(crate) fn owe(&self, entry: &Entry, units: u64, receipt: Receipt) {
        if entry.is_concurrent() {
            self.hold_slot(entry);
            return;
        }
        let mut backlog = lock(&self.backlog);
        if backlog.debts.len() >= MAX_DEBTS && !backlog.debts.contains_key(&entry.name) {
            warn_rarely!(
                "over {MAX_DEBTS} callers were counted without the store; it will not hear of the rest"
            );
            return;
        }
        let rate = &entry.quota.rate;
        let now = self.clock.now();
        let earlier = backlog.debts.get(&entry.name);
        let units = units.saturating_add(earlier.map_or(0, |debt| debt.units_at(now)));
        // A response from the store may have overwritten the mirror since some of the units were
        // spent.
        let mirrored = self.mirror.peek(entry.key, &entry.quota, now);
        let missing = units.saturating_sub(rate.spent(mirrored, now));
        let usage = rate.spend(mirrored, missing, now);
        let debt = Debt {
            entry: entry.clone(),
            units,
            receipt,
            usage,
        };
        backlog.version += 1;
        backlog.debts.insert(entry.name.clone(), debt);
    }

    /// Takes back units that were owed. If they have been paid since, they are refunded.
    pub(crate) fn forgive(self: &Arc<Self>, entry: &Entry, units: u64, receipt: Receipt) {
        if entry.is_concurrent() {
            self.free_slot(entry);
            return;
        }
        let mut backlog = lock(&self.backlog);
        let rate = &entry.quota.rate;
        let now = self.clock.now();
        let mut forgiven = 0;
        if let Some(debt) = backlog.debts.get_mut(&entry.name)
            && (debt.receipt == receipt || rate.algorithm == Algorithm::Smooth)
        {
            forgiven = units.min(debt.units);
            debt.units -= forgiven;
            debt.usage = rate.refund(debt.usage, forgiven, receipt, now);
            backlog.version += 1;
        }
        // The payment may still be in flight. Going through the backlog keeps the refund behind it.
        if forgiven < units && now < entry.ends {
            backlog.add_refund(Refund {
                entry: entry.clone(),
                units: units - forgiven,
                receipt: None,
            });
        }
    }

    /// Sends a refund in the background, or keeps it until the store is back.
    pub(super) fn send_refund(self: &Arc<Self>, entry: Entry, units: u64) {
        let refund = Refund {
            receipt: entry.receipt(),
            entry,
            units,
        };
        if !self.is_up() {
            lock(&self.backlog).add_refund(refund);
            return;
        }
        let store = self.clone();
        self.spawn(async move {
            let (entry, operation) = refund.operation();
            let result = store.run_one(entry, operation).await;
            if matches!(result, Err(StoreError::NotSent)) {
                lock(&store.backlog).add_refund(refund);
            }
        });
    }

    /// The units of a counter that the mirror has, and that the backlog will send to the store.
    pub(super) fn owed(&self, entry: &Entry) -> u64 {
        lock(&self.backlog)
            .debts
            .get(&entry.name)
            .map_or(0, |debt| debt.units)
    }

    /// Sends the whole backlog in batches, so that a request waits for one batch at most.
    pub(super) async fn catch_up(&self) {
        let names: Vec<_> = {
            let backlog = lock(&self.backlog);
            backlog
                .refunds
                .keys()
                .chain(backlog.debts.keys())
                .cloned()
                .collect()
        };
        for names in names.chunks(MAX_OPERATIONS_PER_CALL * MAX_CALLS_IN_FLIGHT) {
            let batch = lock(&self.backlog).take(names.iter());
            self.send_batch(batch).await;
        }
        lock(&self.backlog).debts.shrink_to_fit();
    }

    pub(super) fn has_backlog_on(&self, entries: &[&mut Entry]) -> bool {
        let backlog = lock(&self.backlog);
        entries.iter().any(|entry| backlog.has(&entry.name))
    }

    /// Sends the backlog of a request's counters and waits for it, since the store would otherwise
    /// decide on counts that are too low.
    pub(super) async fn catch_up_on(
        self: &Arc<Self>,
        entries: &[&mut Entry],
        deadline: MonoTime,
    ) -> Result<(), StoreError> {
        let names = || entries.iter().map(|entry| &entry.name);
        let is_in_flight = || names().any(|name| lock(&self.backlog).sending.contains(name));
        let store = self.clone();
        let batch = lock(&self.backlog).take(names());
        // A task of its own keeps sending even if the caller hangs up.
        self.spawn(async move { store.send_batch(batch).await });
        let sent = async {
            loop {
                // Subscribe before checking, or a batch that ends in between would be missed.
                let caught_up = self.caught_up.notified();
                if !is_in_flight() {
                    break;
                }
                caught_up.await;
            }
        };
        let waited = timeout_at(self.clock.instant(deadline).into(), sent).await;
        if waited.is_err() {
            return Err(self.record_failure(StoreError::NotSent, &TIMED_OUT));
        }
        let has_debt = names().any(|name| lock(&self.backlog).debts.contains_key(name));
        if has_debt {
            Err(StoreError::NotSent)
        } else {
            Ok(())
        }
    }

    /// Sends a batch, and returns to the backlog whatever was certainly not done. Debts go first,
    /// since a refund may be for one of them.
    async fn send_batch(&self, batch: Batch) {
        let Batch {
            names,
            debts,
            mut refunds,
        } = batch;
        let _sending = SendingGuard { store: self, names };
        let now = self.clock.now();

        let mut debts: Vec<_> = debts
            .into_iter()
            .filter_map(|debt| debt.still_owed(now))
            .collect();
        for debt in &mut debts {
            debt.entry.seed_with(debt.usage, debt.units, now);
        }
        let payments: Vec<_> = debts
            .iter()
            .map(|debt| (&debt.entry, Operation::Overdraw(debt.units)))
            .collect();
        let unsent_debts = self.run_all(&payments).await;

        refunds.retain(|refund| now < refund.entry.ends);
        let unsent_refunds = if unsent_debts.is_empty() {
            let operations: Vec<_> = refunds.iter().map(Refund::operation).collect();
            self.run_all(&operations).await
        } else {
            (0..refunds.len()).collect()
        };

        let mut backlog = lock(&self.backlog);
        for index in unsent_debts {
            backlog.add_debt(debts[index].clone());
        }
        for index in unsent_refunds {
            backlog.add_refund(refunds[index].clone());
        }
    }

    /// Runs independent operations, and returns the indexes of those that were certainly not done.
    pub(super) async fn run_all(&self, operations: &[(&Entry, Operation)]) -> Vec<usize> {
        // A call reaches only one slot of a Cluster, so there each operation is a call of its own.
        let (per_call, max_in_flight) = if self.is_cluster() {
            (1, MAX_OPERATIONS_PER_CALL * 2)
        } else {
            (MAX_OPERATIONS_PER_CALL, MAX_CALLS_IN_FLIGHT)
        };
        let starts = futures_util::stream::iter((0..operations.len()).step_by(per_call));
        let calls = starts.map(|start| async move {
            let indexes = start..operations.len().min(start + per_call);
            let call = operations[indexes.clone()].iter().copied().collect();
            let unsent = match self.run(call).await {
                Err(StoreError::NotSent) => indexes,
                _ => 0..0,
            };
            futures_util::stream::iter(unsent)
        });
        calls
            .buffer_unordered(max_in_flight)
            .flatten()
            .collect()
            .await
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::MILLISECOND;

    /// A debt from time zero, under a limit that refills one unit every 100 ms.
    fn debt(units: u64) -> Debt {
        let entry = Entry::for_test("a", Algorithm::Smooth, 10);
        let usage = entry.quota.rate.spend(Usage(0), units, MonoTime::ZERO);
        Debt {
            entry,
            units,
            receipt: Receipt(0),
            usage,
        }
    }

    #[test]
    fn units_that_have_refilled_are_no_longer_owed() {
        let owed_after = |milliseconds| {
            let now = MonoTime::ZERO + MILLISECOND.times(milliseconds);
            debt(5).still_owed(now).map(|debt| debt.units)
        };
        assert_eq!([0, 200, 500].map(owed_after), [Some(5), Some(3), None]);
    }

    #[test]
    fn a_counter_has_at_most_one_batch_in_flight() {
        let names = [Arc::from("a")];
        let mut backlog = Backlog::default();
        backlog.add_debt(debt(1));
        backlog.add_debt(debt(2));
        assert_eq!(backlog.take(names.iter()).debts[0].units, 3);

        backlog.add_debt(debt(4));
        assert!(backlog.take(names.iter()).debts.is_empty());
        assert_eq!(backlog.debts["a"].units, 4);
    }
}
