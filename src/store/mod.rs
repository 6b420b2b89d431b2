//! Counts shared between nodes, in Redis or Valkey.

mod blocks;
mod books;
mod call;
mod entry;
mod lease;
mod link;
mod upkeep;

pub use books::Unpaid;
pub use entry::{Answer, CounterName, Entry, Failure};

use crate::clock::{Nanos, SystemClock};
use crate::config::{self, OnFailure, Topology};
use crate::counter::{Counters, Key, Quota, Receipt};
use crate::lock;
use crate::observe::{Metrics, Stripes};
use arc_swap::ArcSwapOption;
use entry::{ANSWER_BYTES, Operation};
use link::Link;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use tokio::runtime::Handle;

pub struct Store {
    pub config: config::Store,
    /// One for each worker, driven by that worker, so that a round trip crosses no thread.
    links: ArcSwapOption<Vec<Link>>,
    workers: Vec<Handle>,
    outboxes: Stripes<call::Outbox>,
    is_up: AtomicBool,
    /// Tells of a closed connection, which is worth opening again at once.
    was_cut: tokio::sync::Notify,
    /// How many, and when the last was.
    failures: Mutex<(u32, Nanos)>,
    /// When it came back from its last outage; zero if it has had none.
    rejoined: AtomicU64,
    leases: lease::Leases,
    books: Mutex<books::Books>,
    /// Tells that a payment of debts has ended.
    paid: tokio::sync::Notify,
    mirror: Arc<Counters>,
    clock: SystemClock,
    metrics: Arc<Metrics>,
}

impl Store {
    /// It is down until [`Self::keep_up`] has connected.
    pub fn new(
        config: config::Store,
        workers: Vec<Handle>,
        mirror: Arc<Counters>,
        clock: SystemClock,
        metrics: Arc<Metrics>,
    ) -> Arc<Self> {
        Arc::new(Self {
            config,
            links: ArcSwapOption::empty(),
            outboxes: Stripes::new(workers.len()),
            workers,
            was_cut: tokio::sync::Notify::new(),
            is_up: false.into(),
            failures: Mutex::default(),
            rejoined: 0.into(),
            leases: lease::Leases::default(),
            books: Mutex::default(),
            paid: tokio::sync::Notify::new(),
            mirror,
            clock,
            metrics,
        })
    }

    #[inline]
    pub fn is_up(&self) -> bool {
        self.is_up.load(Relaxed)
    }

    pub fn on_failure(&self) -> OnFailure {
        self.config.on_failure
    }

    pub fn rejoined(&self) -> Option<Nanos> {
        Some(self.rejoined.load(Relaxed)).filter(|&time| time > 0)
    }

    pub fn entry(&self, name: CounterName, key: Key, quota: Quota, cost: u64) -> Entry {
        Entry::new(name.finish(&self.config.prefix), key, quota, cost)
    }

    /// Gives the store a count to start from, should it have none.
    pub fn seed(&self, entry: &mut Entry, now: Nanos) {
        entry.seed_with(self.mirror.peek(entry.key, &entry.quota, now), 0, now);
    }

    /// Fills in each entry's answer, within the timeout. The entries of one Cluster slot are charged
    /// all or nothing; between slots, the caller must refund.
    pub async fn charge(self: &Arc<Self>, entries: &mut [&mut Entry]) {
        if self.config.topology != Topology::Cluster || entries.len() == 1 {
            return self.charge_together(entries).await;
        }
        entries.sort_by(|a, b| a.slot().cmp(b.slot()));
        let slots = entries.chunk_by_mut(|a, b| a.slot() == b.slot()).map(|slot| self.charge_together(slot));
        futures_util::future::join_all(slots.collect::<Vec<_>>()).await;
    }

    async fn charge_together(self: &Arc<Self>, entries: &mut [&mut Entry]) {
        let answers =
            if self.owes_on(entries) { Box::pin(self.pay_and_ask(entries)).await } else { self.ask(entries).await };
        for (place, entry) in entries.iter_mut().enumerate() {
            let packed = answers.as_ref().map_err(|&failure| failure);
            entry.answer = packed.and_then(|packed| entry.unpack(&packed[place * ANSWER_BYTES..]));
            if entry.is_concurrent() && entry.answer.is_ok_and(|answer| answer.is_taken) {
                lock(&self.books).hold(entry);
            }
        }
    }

    /// Gives units back, or frees a place, in the background.
    pub fn refund(self: &Arc<Self>, entry: &Entry, units: u64) {
        if entry.is_concurrent() {
            lock(&self.books).free(entry);
        }
        let (store, entry) = (self.clone(), entry.clone());
        self.spawn(async move { _ = store.run_one(&entry, Operation::Refund(units)).await });
    }

    /// Spends beyond the allowance if need be, in the background. `receipt` is the mirror's.
    pub fn overdraw(self: &Arc<Self>, entry: &Entry, units: u64, receipt: Receipt) {
        let (store, entry) = (self.clone(), Entry { seed: (0, 0), ..entry.clone() });
        self.spawn(async move {
            if !store.is_up()
                || store
                    .run_one(&entry, Operation::Overdraw(units))
                    .await
                    .is_err_and(|failure| failure == Failure::NotSent)
            {
                store.owe(&entry, units, receipt);
            }
        });
    }

    pub async fn reset(&self, entry: &Entry) -> Result<(), Failure> {
        self.run_one(entry, Operation::Reset).await?;
        self.leases.forget(entry.key);
        lock(&self.books).forget(entry);
        Ok(())
    }

    /// A ticket may be dropped while its runtime is going down.
    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        if let Ok(runtime) = Handle::try_current() {
            runtime.spawn(task);
        }
    }
}
