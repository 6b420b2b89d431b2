//! Turns the times of a log into the readings of a virtual clock.

use crate::clock::{DAY, MonoTime, Span, VirtualClock, WallTime};
use crate::counter::MAX_PERIOD;
use anyhow::{Result, ensure};
use std::ops::Range;

/// A longer gap between two lines counts as this long, since every window has ended by then. So a
/// stray line from 1970 does not use up [`MAX_LOG_SPAN`].
const MAX_GAP: Span = Span::from_nanos(MAX_PERIOD.as_nanos() + DAY.as_nanos());
/// A counter has room for times up to about this long after the start.
const MAX_LOG_SPAN: Span = MAX_PERIOD.times(30);

/// How far a replay has got.
pub(super) struct Timeline {
    /// From the first line's time to the latest so far.
    pub times: Range<WallTime>,
    /// The time between those two, with long gaps shortened. It is not read back from the clock,
    /// which a request that `delay` holds moves too.
    elapsed: Span,
}

impl Timeline {
    pub fn starting_at(time: WallTime) -> Self {
        Self {
            times: time..time,
            elapsed: Span::ZERO,
        }
    }

    /// Sets `clock` for a line with this time. An earlier time than the latest counts as the latest.
    pub fn move_to(&mut self, time: WallTime, clock: &VirtualClock) -> Result<()> {
        self.elapsed = self.elapsed + time.since(self.times.end).min(MAX_GAP);
        self.times.end = self.times.end.max(time);
        ensure!(
            self.elapsed <= MAX_LOG_SPAN,
            "the times in the logs are spread over more than 30 years; replay a part of them"
        );
        clock.set(MonoTime::ZERO + self.elapsed);
        clock.jump_to(self.times.end);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::{Clock, MINUTE, SECOND};

    #[test]
    fn a_long_gap_is_shortened_and_the_wall_clock_keeps_the_logs_date() {
        let clock = VirtualClock::default();
        let mut timeline = Timeline::starting_at(WallTime::ZERO);
        let today = WallTime::from_unix_seconds(1_798_880_400);
        timeline.move_to(today, &clock).unwrap();
        // A request is held, and the next line is not the later for it.
        clock.advance(MINUTE);
        for time in [today + SECOND, today] {
            timeline.move_to(time, &clock).unwrap();
            assert_eq!(clock.now(), MonoTime::ZERO + MAX_GAP + SECOND);
            assert_eq!(clock.wall(), today + SECOND);
        }
    }

    #[test]
    fn more_time_than_a_counter_holds_is_refused() {
        let clock = VirtualClock::default();
        let mut timeline = Timeline::starting_at(WallTime::ZERO);
        let mut move_to =
            |years: u64| timeline.move_to(WallTime::ZERO + years * MAX_PERIOD, &clock);
        for years in 0..=30 {
            move_to(years).unwrap();
        }
        assert!(move_to(31).unwrap_err().to_string().contains("30 years"));
    }
}
