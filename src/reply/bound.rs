//! The bounds on what callers may hold, and what a caller is told when it meets one.

use super::{Cause, Problem};

/// A bound that can turn a caller away, whatever its limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Bound {
    /// `bounds.connections`.
    Connections,
    /// `bounds.connections_per_address`.
    ConnectionsPerAddress,
    /// The part of the limit on file descriptors that callers may use.
    Descriptors,
    /// `bounds.memory`.
    Memory,
    /// `bounds.memory_per_address`.
    MemoryPerAddress,
    /// `bounds.memory_per_connection`.
    MemoryPerConnection,
    /// `bounds.inspected`.
    Inspected,
    /// `bounds.inspected_per_address`.
    InspectedPerAddress,
    /// `bounds.min_rate`.
    MinRate,
    /// `bounds.counters_per_caller`.
    CountersPerCaller,
}

impl Bound {
    /// The values of the `bound` label, in the order of the variants.
    pub const NAMES: [&str; 10] = [
        "connections",
        "connections_per_address",
        "descriptors",
        "memory",
        "memory_per_address",
        "memory_per_connection",
        "inspected",
        "inspected_per_address",
        "min_rate",
        "counters_per_caller",
    ];

    /// Its word in the metrics, the log and replies.
    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }
}

impl std::fmt::Display for Bound {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the bound `{}` was reached", self.name())
    }
}

impl std::error::Error for Bound {}

impl From<Bound> for Problem {
    fn from(bound: Bound) -> Self {
        let (status, code, cause) = match bound {
            Bound::Connections | Bound::Descriptors | Bound::Memory => (
                503,
                "boundReached",
                "The server is full, and this address holds more of it than others do",
            ),
            Bound::ConnectionsPerAddress | Bound::MemoryPerAddress => {
                (503, "boundReached", "This address holds too much at once")
            }
            Bound::MemoryPerConnection => (
                503,
                "boundReached",
                "This connection holds too much at once",
            ),
            Bound::Inspected | Bound::InspectedPerAddress => (
                503,
                "tooManyBodies",
                "Too many large bodies are arriving at once",
            ),
            Bound::MinRate => (
                408,
                "requestTimeout",
                "The request's body arrives too slowly",
            ),
            Bound::CountersPerCaller => (
                429,
                "boundReached",
                "This caller has used too many different names",
            ),
        };
        Self {
            status,
            code,
            detail: format!("{cause}: {bound}.").into(),
            cause: (status >= 500).then_some(Cause::Bound(bound)),
        }
    }
}
