//! Counts shared between nodes, in Redis or Valkey.

mod blocks;
mod entry;
mod lease;
mod link;
mod upkeep;

pub use entry::{Answer, CounterName, Entry, Failure};

use crate::clock::{Clock, Nanos, SECOND, SystemClock};
use crate::config::{self, OnFailure, Topology};
use crate::counter::{Counters, Key, Quota, Receipt};
use crate::lock;
use crate::observe::{Metrics, stripe, warn_rarely};
use arc_swap::ArcSwapOption;
use entry::{ANSWER_BYTES, Operation};
use link::Link;
use redis::{ErrorKind, ServerErrorKind, Value};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;
use tokio::runtime::Handle;

const SCRIPT: &str = include_str!("counters.lua");
static SCRIPT_HASH: LazyLock<String> = LazyLock::new(|| redis::Script::new(SCRIPT).get_hash().into());

/// These many failures, each within [`FAILURES_WITHIN`] of the last, and the store counts as down.
const FAILURES_TO_GIVE_UP: u32 = 3;
const FAILURES_WITHIN: Nanos = 2 * SECOND;

pub struct Store {
    pub config: config::Store,
    /// One for each worker, driven by that worker, so that a round trip crosses no thread.
    links: ArcSwapOption<Vec<Link>>,
    workers: Vec<Handle>,
    is_up: AtomicBool,
    /// How many, and when the last was.
    failures: Mutex<(u32, Nanos)>,
    /// When it came back from its last outage; zero if it has had none.
    rejoined: AtomicU64,
    leases: lease::Leases,
    books: Mutex<upkeep::Books>,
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
            workers,
            is_up: false.into(),
            failures: Mutex::default(),
            rejoined: 0.into(),
            leases: lease::Leases::default(),
            books: Mutex::default(),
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
        let mut entry = Entry {
            name: name.finish(&self.config.prefix),
            key,
            quota,
            cost,
            place: 0,
            seed: (0, 0),
            boundaries: [0; 3],
            is_shadow: false,
            may_have_arrived: false,
            is_owed: false,
            answer: Err(Failure::Unanswered),
        };
        if entry.is_concurrent() {
            entry.place = rand::random();
        }
        entry
    }

    /// Fills in each entry's answer, within the timeout. The entries of one Cluster slot are charged
    /// all or nothing; between slots, the caller must refund.
    pub async fn charge(&self, entries: &mut [&mut Entry]) {
        if self.config.topology != Topology::Cluster || entries.len() == 1 {
            return self.charge_together(entries).await;
        }
        entries.sort_by(|a, b| a.slot().cmp(b.slot()));
        let slots = entries.chunk_by_mut(|a, b| a.slot() == b.slot()).map(|slot| self.charge_together(slot));
        futures_util::future::join_all(slots.collect::<Vec<_>>()).await;
    }

    async fn charge_together(&self, entries: &mut [&mut Entry]) {
        let operations: smallvec::SmallVec<[_; 2]> =
            entries.iter().map(|entry| (&**entry, Operation::Charge)).collect();
        let answers = self.run(&operations, Duration::from_nanos(self.config.timeout)).await;
        drop(operations);
        for (place, entry) in entries.iter_mut().enumerate() {
            entry.answer = answers
                .as_ref()
                .map(|packed| entry.unpack(&packed[place * ANSWER_BYTES..]))
                .map_err(|&failure| failure);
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

    async fn run_one(&self, entry: &Entry, operation: Operation) -> Result<Answer, Failure> {
        self.run(&[(entry, operation)], link::PATIENCE).await.map(|packed| entry.unpack(&packed))
    }

    /// One round trip, or two if the store has forgotten the script.
    async fn run(&self, operations: &[(&Entry, Operation)], timeout: Duration) -> Result<Vec<u8>, Failure> {
        let command = |verb: &str, script: &str| {
            let mut command = redis::Cmd::with_capacity(3 + 2 * operations.len(), 64 + 160 * operations.len());
            command.arg(verb).arg(script).arg(operations.len());
            operations.iter().for_each(|(entry, _)| _ = command.arg(&*entry.name));
            operations.iter().for_each(|(entry, operation)| _ = command.arg(&entry.pack(*operation)[..]));
            command
        };
        let exchange = async |link: &Link| match link.send(&command("EVALSHA", &SCRIPT_HASH)).await {
            Err(error) if error.kind() == ErrorKind::Server(ServerErrorKind::NoScript) => {
                link.send(&command("EVAL", SCRIPT)).await
            }
            answer => answer,
        };
        let links = self.links.load_full().ok_or(Failure::NotSent)?;
        match self.judge(tokio::time::timeout(timeout, exchange(&links[stripe() % links.len()])).await)? {
            Value::BulkString(packed) if packed.len() == operations.len() * ANSWER_BYTES => Ok(packed),
            _ => Err(self.failed(Failure::Unanswered, &"its answer makes no sense")),
        }
    }

    async fn send(&self, command: &redis::Cmd) -> Result<Value, Failure> {
        let links = self.links.load_full().ok_or(Failure::NotSent)?;
        self.judge(tokio::time::timeout(link::PATIENCE, links[0].send(command)).await)
    }

    fn judge(&self, answer: Result<redis::RedisResult<Value>, tokio::time::error::Elapsed>) -> Result<Value, Failure> {
        match answer {
            Ok(Ok(value)) => {
                self.metrics.store_calls.add(0, 1);
                Ok(value)
            }
            // An error in words, such as READONLY or OOM, comes before the first write.
            Ok(Err(error)) if error.code().is_some() => Err(self.failed(Failure::NotSent, &error)),
            Ok(Err(error)) => Err(self.failed(Failure::Unanswered, &error)),
            Err(_) => Err(self.failed(Failure::Unanswered, &"it did not answer in time")),
        }
    }

    fn failed(&self, failure: Failure, cause: &dyn std::fmt::Display) -> Failure {
        self.metrics.store_calls.add(1, 1);
        let (now, mut failures) = (self.clock.now(), lock(&self.failures));
        *failures = (if now < failures.1 + FAILURES_WITHIN { failures.0.saturating_add(1) } else { 1 }, now);
        if failures.0 >= FAILURES_TO_GIVE_UP {
            self.go_down(cause);
        }
        failure
    }

    fn go_down(&self, cause: &dyn std::fmt::Display) {
        self.is_up.store(false, Relaxed);
        self.links.store(None);
        warn_rarely!("the store is down, so `on_failure` applies: {cause}");
    }
}
