//! Metrics, callers' recent activity, the access log and the process's own log.
//!
//! A request writes only to state that belongs to its own thread, called a stripe. Other threads
//! read and sum the stripes and do the I/O, so observing adds no contention between workers.

mod access_log;
mod activity;
mod counter_label;
mod failure;
mod log;
mod metrics;
mod proxy_watch;
mod refusals;
mod scrape;
mod series;
mod stripes;
mod whole_lines;

pub(crate) use access_log::{AccessLog, Line, LogEntry, LoggedCall};
pub(crate) use activity::{Activity, CallerTotals, Event, History, Sighting};
pub(crate) use counter_label::{CounterLabel, OTHER};
pub use failure::{Failure, Forwarding};
pub(crate) use log::warn_rarely;
pub(crate) use log::{LogThrottle, journal_priority, set_log_level, start_logging};
pub(crate) use metrics::{
    BANS, Decision, Delivery, Metrics, ModelCount, Outcome, UpstreamMetrics, crawler_index,
    response_index,
};
pub(crate) use proxy_watch::ProxyWatch;
pub(crate) use refusals::{MethodAndPath, Reason, Refusal, RefusingLimit};
pub(crate) use scrape::Gauges;
pub(crate) use series::Series;
pub(crate) use stripes::{Stripes, Tally, claim_stripe, stripe};

use crate::clock::WallTime;

/// Formats a wall time as RFC 3339, to the second.
pub(crate) fn timestamp(wall: WallTime) -> String {
    wall.to_the_second().to_string()
}

/// The start of `text`, cut between characters to at most `max_bytes`.
fn truncate(text: &str, max_bytes: usize) -> &str {
    &text[..text.floor_char_boundary(max_bytes)]
}
