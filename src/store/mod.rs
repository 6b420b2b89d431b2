//! Counters that several nodes share, in Redis or Valkey.
//!
//! Every operation on a counter is a call of one script, `counters.lua`. The node's own table,
//! called the *mirror* here, holds what the store last reported. While the store is down, requests
//! are counted in the mirror alone, and the units are kept in a *backlog* that is sent once it is
//! back.

mod backlog;
mod bans;
mod blocks;
mod call;
mod charge;
mod dial;
mod entry;
mod events;
mod lease;
mod link;
mod mailbox;
mod slots;
mod unsent;
mod upkeep;
mod usage;

pub use entry::{CounterName, Entry, StoreError};
pub(crate) use events::EventHolder;
pub(crate) use mailbox::LastLook;
pub use unsent::Unsent;

use crate::clock::{MonoTime, SystemClock};
use crate::config::{self, OnFailure, Topology};
use crate::counter::{Counters, Key, Quota, Receipt};
use crate::lock;
use crate::observe::{Metrics, Stripes};
use arc_swap::ArcSwapOption;
use entry::Operation;
use link::Link;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use tokio::runtime::Handle;

/// This node's client of the store, with all that it has yet to tell the store.
pub struct Store {
    /// The `[store]` section that it was made from.
    pub(crate) config: config::Store,
    /// One connection for each worker, driven by that worker, so that a round trip crosses no
    /// thread. `None` while the store is down.
    links: ArcSwapOption<Vec<Link>>,
    /// Where the links lead.
    target: ArcSwapOption<link::Target>,
    mailbox_link: Mutex<mailbox::MailboxLink>,
    workers: Vec<Handle>,
    outboxes: Stripes<charge::Outbox>,
    is_up: AtomicBool,
    /// Wakes the upkeep task when a connection closes, so that it reconnects at once.
    connection_dropped: tokio::sync::Notify,
    /// The recent failures, which decide when the store counts as down.
    failures: Mutex<call::FailureStreak>,
    /// When the store came back from its last outage, in nanoseconds. Zero if it has had none.
    reconnected_at: AtomicU64,
    leases: lease::Leases,
    slots: Mutex<slots::HeldSlots>,
    backlog: Mutex<backlog::Backlog>,
    saved_copy: Mutex<Option<unsent::SavedCopy>>,
    /// Wakes waiting requests whenever a batch of the backlog has been sent, or has failed.
    caught_up: tokio::sync::Notify,
    /// What to add to this node's clock to get the store's, in microseconds.
    clock_offset: AtomicI64,
    /// Held while usage is sent. It has what [`Self::reconnected_at`] gave when that was last done.
    sending_usage: tokio::sync::Mutex<Option<Option<MonoTime>>>,
    mirror: Arc<Counters>,
    clock: SystemClock,
    metrics: Arc<Metrics>,
}

impl Store {
    /// Makes a client without connecting. The store counts as down until [`Self::run_upkeep`] has
    /// connected.
    pub(crate) fn new(
        config: config::Store,
        workers: Vec<Handle>,
        mirror: Arc<Counters>,
        clock: SystemClock,
        metrics: Arc<Metrics>,
    ) -> Arc<Self> {
        Arc::new(Self {
            config,
            links: ArcSwapOption::empty(),
            target: ArcSwapOption::empty(),
            mailbox_link: Mutex::default(),
            outboxes: Stripes::new(workers.len()),
            workers,
            connection_dropped: tokio::sync::Notify::new(),
            is_up: false.into(),
            failures: Mutex::default(),
            reconnected_at: 0.into(),
            leases: lease::Leases::default(),
            slots: Mutex::default(),
            backlog: Mutex::default(),
            saved_copy: Mutex::default(),
            caught_up: tokio::sync::Notify::new(),
            clock_offset: 0.into(),
            sending_usage: tokio::sync::Mutex::default(),
            mirror,
            clock,
            metrics,
        })
    }

    /// Whether requests should be sent to the store.
    pub(crate) fn is_up(&self) -> bool {
        self.is_up.load(Relaxed)
    }

    /// What to do with a request that the store cannot decide.
    pub(crate) fn on_failure(&self) -> OnFailure {
        self.config.on_failure
    }

    /// When the store came back from its last outage, if it has had one.
    pub(crate) fn reconnected_at(&self) -> Option<MonoTime> {
        let nanos = self.reconnected_at.load(Relaxed);
        (nanos > 0).then_some(MonoTime::from_nanos(nanos))
    }

    /// Prepares a charge of `cost` on a shared counter. `key` is the counter's key in the mirror.
    pub(crate) fn entry(&self, name: CounterName, key: Key, quota: Quota, cost: u64) -> Entry {
        Entry::new(name.finish(&self.config.prefix), key, quota, cost)
    }

    /// Adds the mirror's count to the entry, for the store to start from if it has lost the
    /// counter.
    pub(crate) fn seed(&self, entry: &mut Entry, now: MonoTime) {
        let mirrored = self.mirror.peek(entry.key, &entry.quota, now);
        let owed = self.owed(entry);
        entry.seed_with(mirrored, owed, now);
    }

    /// Gives units back, or frees a concurrent limit's slot, in the background.
    pub(crate) fn refund(self: &Arc<Self>, entry: &Entry, units: u64) {
        if entry.is_concurrent() {
            self.free_slot(entry)
        } else {
            self.send_refund(entry.clone(), units)
        }
    }

    /// Spends units even beyond the allowance, in the background. If they cannot be sent they go to
    /// the backlog. `receipt` is the mirror's.
    pub(crate) fn overdraw(self: &Arc<Self>, entry: &Entry, units: u64, receipt: Receipt) {
        let store = self.clone();
        let entry = entry.without_seed();
        self.spawn(async move {
            let result = if store.is_up() {
                store.run_one(&entry, Operation::Overdraw(units)).await
            } else {
                Err(StoreError::NotSent)
            };
            if matches!(result, Err(StoreError::NotSent)) {
                store.owe(&entry, units, receipt);
            }
        });
    }

    /// Empties a counter in the store, and drops this node's lease and backlog for it.
    pub(crate) async fn reset(&self, entry: &Entry) -> Result<(), StoreError> {
        self.run_one(entry, Operation::Reset).await?;
        self.leases.forget(entry.key);
        lock(&self.backlog).forget(entry);
        Ok(())
    }

    fn is_cluster(&self) -> bool {
        self.config.topology == Topology::Cluster
    }

    /// Runs a task in the background, if there is still a runtime. A ticket may be dropped, and so
    /// cause a refund, while its runtime is shutting down.
    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        if let Ok(runtime) = Handle::try_current() {
            runtime.spawn(task);
        }
    }
}
