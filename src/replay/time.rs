//! Reads the times of access logs, in any of the layouts that servers write.

use super::line::LineError;
use crate::clock::{SECOND, Span, WallTime};
use jiff::civil::DateTime;
use jiff::{Timestamp, tz::Offset};

/// A time, and how exactly the log gave it.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct LoggedTime {
    pub wall: WallTime,
    /// Whether it has no fraction of a second.
    pub is_whole: bool,
    /// Whether it names no time zone, and was therefore taken as UTC.
    pub lacks_zone: bool,
}

impl LoggedTime {
    /// When a request began that ended at this time. The result is no finer than the time, or a
    /// few milliseconds would move every request into the second before.
    pub fn before(self, duration: Span) -> Self {
        let duration = if self.is_whole {
            SECOND.times(duration.as_nanos() / SECOND.as_nanos())
        } else {
            duration
        };
        Self {
            wall: self.wall.saturating_sub(duration),
            ..self
        }
    }
}

/// Parses times. Most lines are in the same second as the line before, and skip the calendar.
#[derive(Clone, Default)]
pub(super) struct Times {
    /// The last date and time that was parsed, without its fraction. It is empty at first.
    last_text: String,
    last: LoggedTime,
}

impl Times {
    /// Parses a date with a time of day, or a Unix time.
    pub fn parse(&mut self, text: &str) -> Result<LoggedTime, LineError> {
        let is_date = matches!(
            text.as_bytes(),
            [_, _, b'/', ..] | [_, _, _, _, b'/' | b'-', ..]
        );
        let time = if is_date {
            self.parse_date(text)
        } else {
            parse_unix(text)
        };
        time.ok_or(LineError::Time)
    }

    fn parse_date(&mut self, text: &str) -> Option<LoggedTime> {
        if text == self.last_text {
            return Some(self.last);
        }
        let (second, rest) = text.split_once('.').unwrap_or((text, ""));
        let (fraction, zone) = rest.split_at(rest.bytes().take_while(u8::is_ascii_digit).count());
        if self.last_text.strip_prefix(second) != Some(zone) {
            self.last_text.clear();
            self.last_text.extend([second, zone]);
            let Some(time) = parse_whole_second(&self.last_text) else {
                self.last_text.clear();
                return None;
            };
            self.last = time;
        }
        Some(LoggedTime {
            wall: self.last.wall + fraction_of_second(fraction),
            is_whole: fraction.is_empty(),
            ..self.last
        })
    }
}

/// The span that these digits stand for after a decimal point.
fn fraction_of_second(digits: &str) -> Span {
    let digits = &digits.as_bytes()[..digits.len().min(9)];
    let value = crate::message::number(digits).unwrap_or(0);
    Span::from_nanos(value * 10u64.pow(9 - digits.len() as u32))
}

fn parse_whole_second(text: &str) -> Option<LoggedTime> {
    let zoned = match text.as_bytes().get(2) {
        Some(b'/') => Timestamp::strptime("%d/%b/%Y:%H:%M:%S %z", text),
        _ => text.parse(),
    };
    let lacks_zone = zoned.is_err();
    let time = zoned.ok().or_else(|| {
        // These are the layouts of HAProxy and of Caddy's `wall`.
        let civil = DateTime::strptime("%d/%b/%Y:%H:%M:%S", text)
            .or_else(|_| DateTime::strptime("%Y/%m/%d %H:%M:%S", text))
            .or_else(|_| text.parse());
        Offset::UTC.to_timestamp(civil.ok()?).ok()
    })?;
    Some(LoggedTime {
        wall: WallTime::from_nanos(time.as_nanosecond().try_into().ok()?),
        is_whole: true,
        lacks_zone,
    })
}

/// The size of the number tells its unit: each range starts in 1973 in the smaller unit.
fn parse_unix(text: &str) -> Option<LoggedTime> {
    let number: f64 = text.parse().ok()?;
    let nanos_in_unit = match number {
        0.0..1e10 => 1e9,
        1e11..1e13 => 1e6,
        1e14..1e16 => 1e3,
        1e17..1e19 => 1.0,
        _ => return None,
    };
    Some(LoggedTime {
        wall: WallTime::from_nanos((number * nanos_in_unit) as u64),
        is_whole: number < 1e10 && !text.contains('.'),
        lacks_zone: false,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_layout_gives_the_same_time() {
        let mut times = Times::default();
        for (text, millis) in [
            ("02/Jan/2027:10:00:00 +0100", 0),
            ("02/Jan/2027:09:00:00.250", 250),
            ("2027-01-02T09:00:00Z", 0),
            ("2027-01-02T09:00:00.5Z", 500),
            ("2027-01-02T09:00:00.2500000001Z", 250),
            ("2027-01-02T10:00:00.250+0100", 250),
            ("2027/01/02 09:00:00", 0),
            ("2027/01/02 09:00:00.250", 250),
            ("1798880400.2504", 250),
            ("1798880400250.4", 250),
            ("1798880400250400000", 250),
        ] {
            let nanos = times.parse(text).unwrap().wall.as_nanos();
            assert_eq!(nanos / 1_000_000, 1_798_880_400_000 + millis, "{text}");
        }
        for text in [
            "",
            "-",
            "NaN",
            "-1",
            "31/Feb/2027:10:00:00 +0100",
            "1969-01-01T00:00:00Z",
        ] {
            assert!(times.parse(text).is_err(), "{text}");
        }
    }
}
