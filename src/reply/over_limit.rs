//! The words in which a refusal states its limit and its wait.

use super::LimitUsage;
use crate::message::Put;

const MINUTE: u64 = 60;
const HOUR: u64 = 60 * MINUTE;
const DAY: u64 = 24 * HOUR;
const WEEK: u64 = 7 * DAY;
/// The units of time in seconds, the largest first.
const UNITS: [(u64, &str); 4] = [
    (DAY, "day"),
    (HOUR, "hour"),
    (MINUTE, "minute"),
    (1, "second"),
];

/// The limit that refuses a request.
#[derive(Clone, Debug, Default)]
pub struct OverLimit<'a> {
    /// The caller's usage of it.
    pub usage: LimitUsage<'a>,
    /// Set if it is a calendar limit.
    pub renewal: Option<Box<Renewal>>,
}

/// When a calendar limit starts afresh.
#[derive(Clone, Debug)]
pub struct Renewal {
    /// How often it does, such as `a month`.
    pub period: &'static str,
    /// The next time, in the limit's time zone.
    pub at: String,
}

impl OverLimit<'_> {
    /// Writes the allowance, such as `100 a month` or `5 tokens in 15 minutes`.
    #[inline(always)]
    pub fn put_allowance(&self, out: &mut Vec<u8>) {
        let usage = &self.usage;
        out.put_number(usage.count).put(" ");
        if !usage.unit.is_requests() {
            out.put(usage.unit.noun()).put(" ");
        }
        match (&self.renewal, usage.window) {
            (Some(renewal), _) => out.put(renewal.period),
            (_, 0) => out.put("at once"),
            (_, 1) => out.put("a second"),
            (_, MINUTE) => out.put("a minute"),
            (_, HOUR) => out.put("an hour"),
            (_, DAY) => out.put("a day"),
            (_, WEEK) => out.put("a week"),
            (_, window) => put_exact_time(out.put("in "), window),
        };
    }

    /// Writes the default sentences, which need no escaping in JSON. `wait` is in seconds.
    #[inline(always)]
    pub(super) fn put_detail(&self, out: &mut Vec<u8>, wait: u64) {
        self.put_allowance(out.put("The limit is "));
        if let Some(renewal) = &self.renewal {
            out.put(", and renews at ").put(&renewal.at);
        }
        if wait > 0 {
            put_wait(out.put(". Try again in "), wait);
        }
        out.put(".");
    }
}

/// Writes a wait in at most two units. It is rounded up, so that a retry is never too early.
pub(crate) fn put_wait(out: &mut Vec<u8>, seconds: u64) {
    let precision = match seconds {
        ..120 => {
            put_counted(out, seconds, "second");
            return;
        }
        120..HOUR => 1,
        HOUR..DAY => MINUTE,
        DAY.. => HOUR,
    };
    let mut rest = seconds.next_multiple_of(precision);
    let mut separator = "";
    for (length, unit) in UNITS {
        if rest >= length {
            put_counted(out.put(separator), rest / length, unit);
            rest %= length;
            separator = " ";
        }
    }
}

/// Writes a time in the largest unit that divides it.
fn put_exact_time(out: &mut Vec<u8>, seconds: u64) -> &mut Vec<u8> {
    let divides = |(length, _): &(u64, &str)| seconds.is_multiple_of(*length);
    let (length, unit) = UNITS.into_iter().find(divides).unwrap_or((1, "second"));
    put_counted(out, seconds / length, unit)
}

fn put_counted<'o>(out: &'o mut Vec<u8>, count: u64, noun: &str) -> &'o mut Vec<u8> {
    let plural = if count == 1 { "" } else { "s" };
    out.put_number(count).put(" ").put(noun).put(plural)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_is_stated_exactly_in_its_largest_unit() {
        for (window, expected) in [
            (0, "5 at once"),
            (1, "5 a second"),
            (90, "5 in 90 seconds"),
            (15 * MINUTE, "5 in 15 minutes"),
            (HOUR, "5 an hour"),
            (36 * HOUR, "5 in 36 hours"),
            (WEEK, "5 a week"),
            (30 * DAY, "5 in 30 days"),
        ] {
            let mut limit = OverLimit::default();
            limit.usage.count = 5;
            limit.usage.window = window;
            let mut out = Vec::new();
            limit.put_allowance(&mut out);
            assert_eq!(str::from_utf8(&out), Ok(expected));
        }
    }

    #[test]
    fn a_long_wait_is_rounded_up_to_two_units() {
        for (seconds, expected) in [
            (1, "1 second"),
            (119, "119 seconds"),
            (121, "2 minutes 1 second"),
            (HOUR + 1, "1 hour 1 minute"),
            (DAY - 1, "1 day"),
            (23 * DAY + 1, "23 days 1 hour"),
        ] {
            let mut out = Vec::new();
            put_wait(&mut out, seconds);
            assert_eq!(str::from_utf8(&out), Ok(expected));
        }
    }
}
