//! The process's own log.
//!
//! Pingora's `log` lines are left out: callers can cause them at will, and they quote query
//! strings and headers, which may hold credentials.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{LazyLock, OnceLock};
use std::time::Instant;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::FmtContext;
use tracing_subscriber::fmt::format::{self, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::{LookupSpan, Registry};
use tracing_subscriber::reload;

/// Replaces the filter of the log, once that has been started.
static FILTER: OnceLock<reload::Handle<Targets, Registry>> = OnceLock::new();

/// Logs to standard error from a background thread, so a stalled pipe loses lines but blocks no
/// request. Dropping the returned guard flushes the lines that are still queued.
pub(crate) fn start_logging(level: Level) -> impl Drop {
    let (writer, guard) = tracing_appender::non_blocking::NonBlockingBuilder::default()
        .buffered_lines_limit(1024)
        .finish(std::io::stderr());
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(writer)
        .with_target(false);
    let lines = if *IS_JOURNAL {
        // The journal adds the time itself.
        lines.without_time().map_event_format(WithPriority).boxed()
    } else {
        lines.boxed()
    };
    let (filter, handle) = reload::Layer::new(own_lines(level));
    FILTER.get_or_init(|| handle);
    tracing_subscriber::registry()
        .with(filter)
        .with(lines)
        .init();
    guard
}

/// From now on, logs only the lines that are at least this severe.
pub(crate) fn set_log_level(level: Level) {
    if let Some(filter) = FILTER.get() {
        // This fails only if the subscriber is gone, and then there is no log to filter.
        let _ = filter.reload(own_lines(level));
    }
}

fn own_lines(level: Level) -> Targets {
    Targets::new().with_target("tidegate", level)
}

/// Whether standard error is the systemd journal. `JOURNAL_STREAM` may have been inherited from a
/// parent, so it counts only if it names this very file (systemd.exec(5)).
static IS_JOURNAL: LazyLock<bool> = LazyLock::new(|| {
    let Ok(stderr) = rustix::fs::fstat(std::io::stderr()) else {
        return false;
    };
    let device_and_inode = format!("{}:{}", stderr.st_dev, stderr.st_ino);
    std::env::var("JOURNAL_STREAM") == Ok(device_and_inode)
});

/// The prefix that tells the journal a line's priority (sd-daemon(3)). It is empty if standard
/// error is not the journal.
pub(crate) fn journal_priority(level: Level) -> &'static str {
    match level {
        Level::ERROR if *IS_JOURNAL => "<3>",
        Level::WARN if *IS_JOURNAL => "<4>",
        _ => "",
    }
}

/// An event format that starts each line with its [`journal_priority`].
struct WithPriority<F>(F);

impl<S, N, F> FormatEvent<S, N> for WithPriority<F>
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
    F: FormatEvent<S, N>,
{
    fn format_event(
        &self,
        context: &FmtContext<S, N>,
        mut out: format::Writer,
        event: &Event,
    ) -> std::fmt::Result {
        out.write_str(journal_priority(*event.metadata().level()))?;
        self.0.format_event(context, out, event)
    }
}

/// Lets a repeated log line through at most once in a period, and counts the rest.
pub(crate) struct LogThrottle {
    quiet_seconds: u64,
    quiet_until: AtomicU64,
    skipped: AtomicU64,
}

impl LogThrottle {
    /// Makes a throttle that stays quiet for `quiet_seconds` after each line.
    pub const fn every(quiet_seconds: u64) -> Self {
        Self {
            quiet_seconds,
            quiet_until: AtomicU64::new(0),
            skipped: AtomicU64::new(0),
        }
    }

    /// Returns how many lines were skipped since the last one if a line may be logged now, and
    /// `None` if this one is to be skipped too.
    pub fn try_log(&self) -> Option<u64> {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        let now = START.elapsed().as_secs();
        let until = self.quiet_until.load(Relaxed);
        if now >= until {
            // Of several threads that get here together, only the one whose swap succeeds logs.
            let next = now + self.quiet_seconds;
            let swap = self
                .quiet_until
                .compare_exchange(until, next, Relaxed, Relaxed);
            if swap.is_ok() {
                return Some(self.skipped.swap(0, Relaxed));
            }
        }
        self.skipped.fetch_add(1, Relaxed);
        None
    }
}

/// Like `tracing::warn!`, but each call site logs at most once in ten seconds. Use it for warnings
/// that callers can cause, so that they cannot flood the log.
macro_rules! warn_rarely {
    ($($line:tt)*) => {{
        static THROTTLE: $crate::observe::LogThrottle = $crate::observe::LogThrottle::every(10);
        if let Some(skipped) = THROTTLE.try_log() {
            let skipped = (skipped > 0).then_some(skipped);
            tracing::warn!(like_it_since_last = skipped, $($line)*);
        }
    }};
}

pub(crate) use warn_rarely;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_line_tells_how_many_were_skipped() {
        let throttle = LogThrottle::every(3600);
        assert_eq!(throttle.try_log(), Some(0));
        assert_eq!(throttle.try_log(), None);
        assert_eq!(throttle.try_log(), None);
        throttle.quiet_until.store(0, Relaxed);
        assert_eq!(throttle.try_log(), Some(2));
    }
}
