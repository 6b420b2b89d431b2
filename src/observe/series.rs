//! Each route's requests in each second of the last five minutes, for the status page.

use super::metrics::{Metrics, Outcome};
use std::collections::{HashMap, VecDeque};

const MAX_SECONDS: usize = 300;

/// The recent requests of each route, by the route's name.
#[derive(Default)]
pub(crate) struct Series(HashMap<String, RouteSeries>);

struct RouteSeries {
    /// The route's totals at the last sample.
    totals: Counts,
    /// The requests in each second, oldest first.
    seconds: VecDeque<Counts>,
}

#[derive(Clone, Copy)]
struct Counts {
    passed: u64,
    refused: u64,
}

impl Series {
    /// Records the requests since the last call, and forgets any route that is not in `routes`.
    /// It must be called once a second.
    pub fn sample<'a>(&mut self, metrics: &Metrics, routes: impl Iterator<Item = &'a str>) {
        let mut previous = std::mem::take(&mut self.0);
        for name in routes {
            let tally = metrics.route(name);
            let total = |outcome: Outcome| tally.sum(outcome as usize);
            let totals = Counts {
                passed: total(Outcome::Allowed) + total(Outcome::Uncounted),
                refused: total(Outcome::Refused) + total(Outcome::Unauthorized),
            };
            let mut route = previous.remove(name).unwrap_or(RouteSeries {
                totals,
                seconds: VecDeque::new(),
            });
            route.push(totals);
            self.0.insert(name.into(), route);
        }
    }

    /// A route's passed requests in each second, oldest first.
    pub fn passed(&self, route: &str) -> Vec<u64> {
        self.seconds(route).map(|second| second.passed).collect()
    }

    /// A route's refused requests in each second, oldest first.
    pub fn refused(&self, route: &str) -> Vec<u64> {
        self.seconds(route).map(|second| second.refused).collect()
    }

    /// All the requests of a route that are still kept.
    pub fn requests(&self, route: &str) -> u64 {
        self.seconds(route)
            .map(|second| second.passed + second.refused)
            .sum()
    }

    /// The passed and the refused requests of all routes in each second, oldest first.
    pub fn of_all_routes(&self) -> [Vec<u64>; 2] {
        let lengths = self.0.values().map(|route| route.seconds.len());
        let length = lengths.max().unwrap_or(0);
        let (mut passed, mut refused) = (vec![0; length], vec![0; length]);
        for route in self.0.values() {
            // A route that a reload has added has fewer seconds.
            let first = length - route.seconds.len();
            for (index, second) in (first..).zip(&route.seconds) {
                passed[index] += second.passed;
                refused[index] += second.refused;
            }
        }
        [passed, refused]
    }

    fn seconds(&self, route: &str) -> impl Iterator<Item = &Counts> {
        self.0
            .get(route)
            .into_iter()
            .flat_map(|route| &route.seconds)
    }
}

impl RouteSeries {
    fn push(&mut self, totals: Counts) {
        self.seconds.push_back(Counts {
            passed: totals.passed - self.totals.passed,
            refused: totals.refused - self.totals.refused,
        });
        self.totals = totals;
        if self.seconds.len() > MAX_SECONDS {
            self.seconds.pop_front();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sample_holds_the_requests_since_the_one_before() {
        let metrics = Metrics::new(1);
        let tally = metrics.route("api");
        let mut series = Series::default();
        tally.add(Outcome::Allowed as usize, 100);
        series.sample(&metrics, ["api"].into_iter());
        tally.add(Outcome::Allowed as usize, 2);
        tally.add(Outcome::Uncounted as usize, 1);
        tally.add(Outcome::Refused as usize, 5);
        series.sample(&metrics, ["api"].into_iter());
        assert_eq!(series.passed("api"), [0, 3]);
        assert_eq!(series.refused("api"), [0, 5]);
    }

    #[test]
    fn only_five_minutes_of_current_routes_are_kept() {
        let metrics = Metrics::new(1);
        let mut series = Series::default();
        series.sample(&metrics, ["removed"].into_iter());
        for _ in 0..400 {
            series.sample(&metrics, ["api"].into_iter());
        }
        assert_eq!(series.passed("api").len(), 300);
        assert!(series.passed("removed").is_empty());
    }
}
