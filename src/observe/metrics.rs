//! The counts behind the metrics. No label holds a value that a caller chose, so callers cannot
//! make the number of series grow.
//!
//! Requests add to per-thread tallies, and not to the `prometheus` crate's counters. Each of those
//! is a single atomic, so every request on every core would write to the same cache line. A scrape
//! sums the tallies and hands them to the crate (see `scrape.rs`).

use super::stripes::Tally;
use super::warn_rarely;
use crate::address::Address;
use crate::caller::Standing;
use crate::clock::{MILLISECOND, Span};
use crate::lock;
use crate::reply::{Bound, UpstreamError};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

/// The upper bounds of the buckets of an upstream's latency, in milliseconds.
pub(super) const BUCKET_BOUNDS_MS: [u64; 14] = [
    1, 2, 5, 10, 25, 50, 100, 250, 500, 1000, 2500, 10_000, 60_000, 300_000,
];
/// The index of the sum of all times in [`UpstreamMetrics::times`]. It follows one count for each bucket and
/// one for the times above the last bound.
pub(super) const TOTAL_MICROSECONDS: usize = BUCKET_BOUNDS_MS.len() + 1;

/// What the gate did with a request. It indexes a route's tally.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// A limit counted the request, and it passed.
    Allowed,
    /// A limit, a block or `deny` refused the request.
    Refused,
    /// No limit counted the request.
    Uncounted,
    /// The request was rejected because it could not be counted or forwarded.
    Invalid,
    /// Its route requires a credential, and it had none that is accepted.
    Unauthorized,
}

impl Outcome {
    /// The values of the `outcome` label, in the order of the variants.
    pub const NAMES: [&str; 5] = ["allowed", "refused", "uncounted", "invalid", "unauthorized"];

    /// The word for this outcome in metrics and in the access log.
    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }
}

/// The values of the `status` label.
pub(super) const STATUS_CLASSES: [&str; 5] = ["1xx", "2xx", "3xx", "4xx", "5xx"];

/// The index of a status's class in a route's tally. The classes follow the outcomes in a tally that
/// has room for both, so they take no memory of their own.
pub fn response_index(status: u16) -> usize {
    Outcome::NAMES.len() + usize::from(status / 100).clamp(1, STATUS_CLASSES.len()) - 1
}

/// The counts of one upstream.
pub struct UpstreamMetrics {
    /// The histogram of its latency.
    pub(super) times: Tally,
    /// Indexed by [`UpstreamError`].
    pub(super) errors: Tally,
}

impl UpstreamMetrics {
    /// Adds the time from admitting a request to the head of its response to the histogram.
    pub fn record_time(&self, elapsed: Span) {
        let bucket = BUCKET_BOUNDS_MS
            .iter()
            .position(|&bound| elapsed <= bound * MILLISECOND)
            .unwrap_or(BUCKET_BOUNDS_MS.len());
        self.times.add(bucket, 1);
        self.times
            .add(TOTAL_MICROSECONDS, elapsed.as_nanos() / 1000);
    }

    /// Counts a request that the upstream failed.
    pub fn count_error(&self, error: UpstreamError) {
        self.errors.add(error as usize, 1);
    }
}

/// What one limit decided about a request. It indexes a limit's tally.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    /// The request was within the allowance.
    Allowed,
    /// The request was over the allowance.
    Refused,
    /// The request was over the allowance of a shadow limit, which lets it pass.
    ShadowRefused,
}

impl Decision {
    /// The values of the `decision` label, in the order of the variants.
    pub(super) const NAMES: [&str; 3] = ["allowed", "refused", "shadow_refused"];
}

/// The index of the bans in a limit's tally. It follows those of the decisions.
pub const BANS: usize = Decision::NAMES.len();

/// What came of an attempt to deliver an event. It indexes the tally of events.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    /// The receiver, or the log, has it.
    Done,
    /// It will be tried again.
    Failed,
    /// It found no room, or waited too long.
    Dropped,
}

impl Delivery {
    /// The values of the `result` label, in the order of the variants.
    pub(super) const NAMES: [&str; 3] = ["ok", "error", "dropped"];
}

/// What is counted for each model. It indexes a model's tally.
#[derive(Clone, Copy)]
pub enum ModelCount {
    /// Calls that have ended.
    Calls,
    /// Those whose tokens had to be guessed.
    Estimates,
    /// Input tokens.
    Input,
    /// Those that came from a cache.
    Cached,
    /// Output tokens.
    Output,
}

/// The index in a crawler's tally.
pub fn crawler_index(standing: Standing, is_refused: bool) -> usize {
    2 * standing as usize + usize::from(is_refused)
}

type TalliesByName = Mutex<BTreeMap<String, Arc<Tally>>>;

/// The process's counts since it started. A tally with one count keeps it at index 0.
pub struct Metrics {
    threads: usize,
    pub(super) routes: TalliesByName,
    pub(super) limits: TalliesByName,
    pub(super) crawlers: TalliesByName,
    /// By route and model.
    pub(super) models: Mutex<BTreeMap<[String; 2], Arc<Tally>>>,
    /// One that a reload has removed stays, so that the sums over all upstreams never fall.
    pub(super) upstreams: Mutex<BTreeMap<String, Arc<UpstreamMetrics>>>,
    /// Credentials that counted as anonymous, indexed by [`crate::caller::AnonymousReason`].
    pub credentials_rejected: Tally,
    /// Requests to identity servers: successes at index 0, and failures at 1.
    pub identity_lookups: Tally,
    /// Reloads of the configuration: successes at index 0, and failures at 1.
    pub reloads: Tally,
    /// Round trips to the store: successes at index 0, and failures at 1.
    pub store_calls: Tally,
    /// Requests in which an untrusted peer sent the address header.
    pub untrusted_address_headers: Tally,
    /// Requests from a trusted proxy while nearly all of its requests counted as one caller.
    pub proxied_as_one: Tally,
    /// Connections that were closed as soon as they were accepted.
    pub connections_refused: Tally,
    /// Requests and connections that a bound turned away or ended, indexed by [`Bound`].
    pub(super) bounds_reached: Tally,
    /// Refusals that were held back.
    pub refusals_paced: Tally,
    /// Access log lines lost to a full buffer or a failed write.
    pub log_lines_dropped: Tally,
    /// Attempts to deliver events, indexed by [`Delivery`].
    pub events: Tally,
}

impl Metrics {
    /// Starts every count at zero, with a stripe for each of `threads` workers.
    pub fn new(threads: usize) -> Self {
        let tally = || Tally::new(threads);
        Self {
            threads,
            routes: TalliesByName::default(),
            limits: TalliesByName::default(),
            crawlers: TalliesByName::default(),
            models: Mutex::default(),
            upstreams: Mutex::default(),
            credentials_rejected: tally(),
            identity_lookups: tally(),
            reloads: tally(),
            store_calls: tally(),
            untrusted_address_headers: tally(),
            proxied_as_one: tally(),
            connections_refused: tally(),
            bounds_reached: tally(),
            refusals_paced: tally(),
            log_lines_dropped: tally(),
            events: tally(),
        }
    }

    /// Counts and logs that a bound has turned away or ended something of this caller's.
    pub fn bound_reached(&self, bound: Bound, caller: Option<Address>) {
        self.bounds_reached.add(bound as usize, 1);
        let caller = caller.map(tracing::field::display);
        warn_rarely!(caller, "turned a caller away: {bound}; see [bounds]");
    }

    /// A route's requests, indexed by [`Outcome`] and by [`response_index`]. A route that keeps its
    /// name across a reload keeps its counts.
    pub fn route(&self, name: &str) -> Arc<Tally> {
        self.get_or_insert(&self.routes, name)
    }

    /// A limit's decisions, indexed by [`Decision`]. These too are kept by name.
    pub fn limit(&self, name: &str) -> Arc<Tally> {
        self.get_or_insert(&self.limits, name)
    }

    /// The requests that name a crawler, indexed by [`crawler_index`].
    pub fn crawler(&self, name: &str) -> Arc<Tally> {
        self.get_or_insert(&self.crawlers, name)
    }

    /// The counts of one of a route's models, indexed by [`ModelCount`].
    pub fn model(&self, route: &str, model: &str) -> Arc<Tally> {
        self.get_or_insert(&self.models, [route, model].map(String::from))
    }

    /// An upstream's counts. These too are kept by name.
    pub fn upstream(&self, name: &str) -> Arc<UpstreamMetrics> {
        let new = || UpstreamMetrics {
            times: Tally::new(self.threads),
            errors: Tally::new(self.threads),
        };
        lock(&self.upstreams)
            .entry(name.into())
            .or_insert_with(|| Arc::new(new()))
            .clone()
    }

    fn get_or_insert<K: Ord>(
        &self,
        tallies: &Mutex<BTreeMap<K, Arc<Tally>>>,
        name: impl Into<K>,
    ) -> Arc<Tally> {
        lock(tallies)
            .entry(name.into())
            .or_insert_with(|| Arc::new(Tally::new(self.threads)))
            .clone()
    }
}
