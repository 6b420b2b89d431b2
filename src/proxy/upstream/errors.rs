//! A server's recent errors, for the operator. A request that succeeds never touches them.

use crate::clock::{MonoTime, SECOND, Span, WallTime};
use crate::reply::UpstreamError;

/// Errors are counted in slices of this length, and expire a slice at a time.
const SLICE: Span = SECOND.times(5);
const SLICES_IN_A_MINUTE: u64 = 12;

/// A server's latest error.
#[derive(Clone, Copy, Debug)]
pub struct LastError {
    /// When it happened.
    pub time: WallTime,
    /// What the server did.
    pub error: UpstreamError,
    /// Whether it was a health check that failed, and not a caller's request.
    pub is_of_check: bool,
}

#[derive(Default)]
pub(super) struct Errors {
    /// A ring of the latest slices, each with its number and its count.
    slices: [(u64, u64); SLICES_IN_A_MINUTE as usize],
    pub last: Option<LastError>,
}

impl Errors {
    pub fn add_attempt(&mut self, error: UpstreamError, now: MonoTime) {
        let current = slice_of(now);
        let (number, count) = &mut self.slices[(current % SLICES_IN_A_MINUTE) as usize];
        if *number != current {
            *number = current;
            *count = 0;
        }
        *count += 1;
        self.set_last(error, false);
    }

    /// Checks are not counted, so that the count says how many callers were affected.
    pub fn add_check(&mut self, error: UpstreamError) {
        self.set_last(error, true);
    }

    /// The failed attempts in about the last minute.
    pub fn recent(&self, now: MonoTime) -> u64 {
        self.slices
            .iter()
            .filter(|(number, _)| number + SLICES_IN_A_MINUTE > slice_of(now))
            .map(|(_, count)| count)
            .sum()
    }

    fn set_last(&mut self, error: UpstreamError, is_of_check: bool) {
        self.last = Some(LastError {
            time: WallTime::from_unix_seconds(jiff::Timestamp::now().as_second() as u64),
            error,
            is_of_check,
        });
    }
}

fn slice_of(time: MonoTime) -> u64 {
    time.as_nanos() / SLICE.as_nanos()
}

/// Only the kind of Pingora's error is read, since its messages quote queries and headers.
impl From<&pingora::ErrorType> for UpstreamError {
    fn from(kind: &pingora::ErrorType) -> Self {
        use pingora::ErrorType::*;
        match kind {
            ConnectRefused => Self::ConnectRefused,
            ConnectTimedout | TLSHandshakeTimedout => Self::ConnectTimeout,
            TLSWantX509Lookup | TLSHandshakeFailure | InvalidCert => Self::TlsFailed,
            ConnectNoRoute | ConnectError | HandshakeError => Self::ConnectFailed,
            // Pingora reports a lack of descriptors or ports as an internal error.
            BindError | SocketError | InternalError => Self::ConnectFailed,
            ConnectionClosed | ReadError | WriteError | H2Error => Self::Closed,
            ReadTimedout | WriteTimedout => Self::ResponseTimeout,
            HTTPStatus(_) => Self::Status,
            _ => Self::BadResponse,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_counts_for_about_a_minute_and_stays_the_last() {
        let at = |seconds: u64| MonoTime::ZERO + seconds * SECOND;
        let mut errors = Errors::default();
        for second in [1, 2, 30] {
            errors.add_attempt(UpstreamError::Closed, at(second));
        }
        assert_eq!(errors.recent(at(55)), 3);
        errors.add_attempt(UpstreamError::Closed, at(61));
        assert_eq!(errors.recent(at(61)), 2);
        assert_eq!(errors.recent(at(125)), 0);
        assert!(errors.last.is_some());
    }
}
