//! Runs a configuration's `[[tests]]` through the real gate.
//!
//! Each test starts with no counts, on a virtual clock. The gate gets no store, and checks a token
//! only against a key set that is in a file, so nothing here uses the network.

use crate::clock::{Clock, VirtualClock, WallTime};
use crate::config::{FileLine, KeySet, Passes, Policy, TestCase};
use crate::explain;
use crate::gate::{Gate, Verdict};
use crate::message::{Headers, Request};
use crate::observe::Outcome;
use crate::proxy::http1::MAX_HEADER_LINES;
use crate::words::grouped;
use anyhow::Result;
use serde::Serialize;
use std::sync::Arc;

/// One request has a counter for each limit, or for each tool in its batch.
const MAX_COUNTERS: usize = 10_000;
/// A test that lets too many pass goes on for this many more, so that it can say how many do.
const MAX_EXTRA_PASSES: u64 = 10_000;

/// What became of one test.
#[derive(Debug, Serialize)]
pub struct TestResult {
    /// Where the test is written.
    #[serde(flatten)]
    pub line: FileLine,
    /// Its `name`, or else its request.
    pub name: String,
    /// It is empty if the test passed.
    pub failures: Vec<Failure>,
}

/// One expectation that was not met.
#[derive(Debug, Serialize)]
pub struct Failure {
    /// The test's key that states it.
    pub key: &'static str,
    /// The value that the key has.
    pub expected: String,
    /// What the gate did instead.
    pub actual: String,
}

/// What the gate did with one request.
struct Observed {
    route: String,
    upstream: Option<String>,
    status: u16,
    /// Whether it was forwarded or served, with no wait.
    passed: bool,
    was_held: bool,
    /// Whether a limit that can refuse was charged.
    was_counted: bool,
    refused_by: Vec<String>,
}

/// Runs each of the policy's tests. `now` is the date that they see.
pub fn run(mut policy: Policy, now: WallTime) -> Result<Vec<TestResult>> {
    let cases = std::mem::take(&mut policy.tests);
    let credentials = &mut policy.credentials;
    credentials.introspect = None;
    credentials
        .jwt
        .take_if(|jwt| matches!(jwt.keys, KeySet::Url(_)));
    policy.server.max_keys = MAX_COUNTERS;
    let mut gate = Gate::offline(policy)?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .build()?;
    let mut results = Vec::new();
    for case in cases {
        gate.forget_requests()?;
        gate.check_tokens()?;
        let run = Run {
            gate: Arc::new(gate.clone()),
            clock: VirtualClock::at_wall(now),
            case: &case,
        };
        let failures = runtime.block_on(run.failures()).unwrap_or_else(|error| {
            vec![Failure {
                key: "request",
                expected: "a valid request".into(),
                actual: error.to_string(),
            }]
        });
        results.push(TestResult {
            line: case.line,
            name: case.name,
            failures,
        });
    }
    Ok(results)
}

/// One test while it runs.
struct Run<'a> {
    gate: Arc<Gate>,
    clock: VirtualClock,
    case: &'a TestCase,
}

impl Run<'_> {
    async fn failures(&self) -> Result<Vec<Failure>> {
        let case = self.case;
        let head = explain::head(&case.method, &case.url, &case.headers, case.body.len())?;
        let mut lines = Vec::with_capacity(MAX_HEADER_LINES);
        let mut request = explain::request(
            head.as_bytes(),
            lines.spare_capacity_mut(),
            &self.gate.policy,
            case.peer,
        )?;
        request.tls = case.url.starts_with("https://");

        let mut failures = Vec::new();
        let mut fail = |key, expected: String, actual: String| {
            failures.push(Failure {
                key,
                expected,
                actual,
            })
        };
        let mut last = self.send(&request).await;
        if let Some(route) = case.route.as_ref().filter(|route| **route != last.route) {
            fail("route", format!("{route:?}"), format!("{:?}", last.route));
        }
        if let Some(upstream) = &case.upstream
            && case.upstream != last.upstream
        {
            fail("upstream", format!("{upstream:?}"), listed(&last.upstream));
        }
        if let Some(expected) = case.passes {
            let actual;
            (actual, last) = self.count_passes(expected, last, &request).await;
            if actual != Some(expected) {
                fail("passes", describe(expected), self.account_of(actual, &last));
            }
        }
        if let Some(limit) = &case.refused_by
            && !last.refused_by.contains(limit)
        {
            fail("refused_by", format!("{limit:?}"), listed(&last.refused_by));
        }
        if let Some(status) = case.status.filter(|&status| status != last.status) {
            fail("status", status.to_string(), last.status.to_string());
        }
        Ok(failures)
    }

    /// Goes on from the first request until one does not pass, and gives the count and the last
    /// request. There is no count if far more pass than were expected.
    async fn count_passes(
        &self,
        expected: Passes,
        mut last: Observed,
        request: &Request<'_>,
    ) -> (Option<Passes>, Observed) {
        let most = match expected {
            Passes::Exactly(count) => count + MAX_EXTRA_PASSES,
            Passes::Unlimited => MAX_EXTRA_PASSES,
        };
        for count in 0..=most {
            if !last.passed {
                return (Some(Passes::Exactly(count)), last);
            }
            if !last.was_counted {
                return (Some(Passes::Unlimited), last);
            }
            last = self.send(request).await;
        }
        (None, last)
    }

    /// How many passed, and why no more did.
    fn account_of(&self, actual: Option<Passes>, last: &Observed) -> String {
        let Some(passes) = actual else {
            let extra = grouped(MAX_EXTRA_PASSES);
            return format!("at least {extra} more, though a limit counts them");
        };
        let reason = if passes == Passes::Unlimited {
            format!("no limit counts it on the route {:?}", last.route)
        } else if last.was_held {
            "`delay` held the next".into()
        } else if last.refused_by.is_empty() {
            format!("the next got {}", last.status)
        } else {
            format!("{} refused the next", listed(&last.refused_by))
        };
        format!("{} ({reason})", describe(passes))
    }

    async fn send(&self, request: &Request<'_>) -> Observed {
        let policy = &self.gate.policy;
        let clock = &self.clock;
        let arrived = clock.now();
        let is_check = policy.only_decides();
        let mut planned = self.gate.clone().plan_as(is_check, request, clock);
        if let Some(identity) = &self.case.caller {
            planned.assume_identity(identity.clone());
        }
        let body = if is_check { "" } else { &self.case.body };
        let verdict = planned.decide(request, body.as_bytes(), clock).await;

        let route = verdict.route();
        let charges = || verdict.charges().iter().filter(|charge| !charge.is_shadow);
        let refusing = charges().filter(|charge| charge.refuses());
        let reply = verdict.reply();
        let is_served = matches!(
            verdict.outcome(),
            Some(Outcome::Allowed | Outcome::Uncounted)
        );
        let was_held = clock.now() > arrived;
        let observed = Observed {
            route: route.name.clone(),
            upstream: route
                .upstream
                .map(|upstream| policy.upstreams[upstream].name.clone()),
            status: reply.map_or(self.case.upstream_status, |reply| reply.status),
            passed: reply.is_none_or(|reply| is_served && reply.status < 400) && !was_held,
            was_held,
            was_counted: charges().any(|charge| charge.cost > 0),
            refused_by: refusing
                .map(|charge| policy.limits[charge.limit].name.clone())
                .collect(),
        };
        if let Verdict::Forward(admitted) = verdict {
            admitted.settle(self.case.upstream_status, &Headers::new(&[]), clock);
        }
        observed
    }
}

fn describe(passes: Passes) -> String {
    match passes {
        Passes::Exactly(count) => count.to_string(),
        Passes::Unlimited => "\"unlimited\"".into(),
    }
}

fn listed<'n>(names: impl IntoIterator<Item = &'n String>) -> String {
    let names: Vec<_> = names.into_iter().map(|name| format!("{name:?}")).collect();
    if names.is_empty() {
        "none".into()
    } else {
        names.join(" and ")
    }
}
