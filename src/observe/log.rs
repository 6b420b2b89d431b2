//! The process's own log.
//!
//! Pingora's `log` lines are not taken in: callers can cause them at will, and they quote query
//! strings and headers, which may hold credentials.

use std::io::IsTerminal;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

const QUIET_SECONDS: u64 = 10;

/// Logs to standard error from a thread of its own, so a stalled pipe loses lines and stalls nothing.
/// Dropping the guard flushes them.
pub fn start_logging() -> impl Drop {
    let (writer, guard) = tracing_appender::non_blocking::NonBlockingBuilder::default()
        .buffered_lines_limit(1024)
        .finish(std::io::stderr());
    let lines = tracing_subscriber::fmt::layer().with_writer(writer).with_target(false);
    // The journal adds the time itself.
    let lines = match std::env::var_os("JOURNAL_STREAM").is_some() && !std::io::stderr().is_terminal() {
        true => lines.without_time().boxed(),
        false => lines.boxed(),
    };
    tracing_subscriber::registry().with(lines).with(Targets::new().with_target("tidegate", LevelFilter::INFO)).init();
    guard
}

/// Lets one line through every ten seconds.
#[derive(Default)]
pub struct Rarely {
    quiet_until: AtomicU64,
    skipped: AtomicU64,
}

impl Rarely {
    pub const fn new() -> Self {
        Self { quiet_until: AtomicU64::new(0), skipped: AtomicU64::new(0) }
    }

    /// If a line is due, how many were left out since the last.
    pub fn due(&self) -> Option<u64> {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        let (now, until) = (START.elapsed().as_secs(), self.quiet_until.load(Relaxed));
        if now >= until && self.quiet_until.compare_exchange(until, now + QUIET_SECONDS, Relaxed, Relaxed).is_ok() {
            return Some(self.skipped.swap(0, Relaxed));
        }
        self.skipped.fetch_add(1, Relaxed);
        None
    }
}

/// A warning that callers can cause, and so must not be able to flood the log with.
macro_rules! warn_rarely {
    ($($line:tt)*) => {{
        static RARELY: $crate::observe::Rarely = $crate::observe::Rarely::new();
        if let Some(skipped) = RARELY.due() {
            tracing::warn!(like_it_since_last = Some(skipped).filter(|&count| count > 0), $($line)*);
        }
    }};
}

pub(crate) use warn_rarely;
