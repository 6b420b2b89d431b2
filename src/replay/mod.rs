//! Runs access logs through the real gate, on the logs' own clock.

mod bans;
mod caveats;
mod context;
mod escapes;
mod json;
mod line;
mod log_format;
mod models;
mod parser;
mod pattern;
mod reader;
mod report;
mod text;
mod time;
mod timeline;
mod variables;
mod visitors;
mod wrappers;

pub use bans::Banned;
pub use log_format::LogFormat;
pub use parser::Parser;
pub use reader::Input;
pub use report::{LimitReport, Report};

use crate::clock::{Clock, VirtualClock};
use crate::config::Policy;
use crate::gate::{Gate, Verdict};
use crate::message::{Header, Headers, Request};
use crate::observe::Outcome;
use anyhow::{Result, bail};
use futures_util::FutureExt;
use line::Line;
use reader::Merged;
use report::{Response, Tallies};
use smallvec::SmallVec;
use std::sync::Arc;
use timeline::Timeline;

/// What stands for an MCP body in a log that has none.
const ONE_CALL: &[u8] = br#"{"method":"tools/call"}"#;

/// With a `format`, the logs are read in that one alone. `progress` hears now and then how many lines
/// have been replayed.
pub fn replay(
    mut policy: Policy,
    inputs: Vec<Input>,
    format: Option<LogFormat>,
    mut progress: impl FnMut(u64),
) -> Result<Report> {
    let mut lines = Merged::start(inputs, &Parser::new(&policy, format));
    // A query or a header that is kept for a rule may also hold a key. Callers would then be known
    // or not by the chance of which rules there are.
    policy.credentials.from.clear();
    let gate = Arc::new(Gate::offline(policy)?);
    let clock = VirtualClock::default();
    let mut tallies = Tallies::new(&gate.policy);
    let mut timeline = None;
    while let Some(line) = lines.next()? {
        let timeline = timeline.get_or_insert_with(|| Timeline::starting_at(line.time));
        tallies.caveats.late += u64::from(line.time < timeline.times.end);
        timeline.move_to(line.time, &clock)?;
        replay_line(&gate, line, &clock, &mut tallies);
        if tallies.requests.is_multiple_of(1 << 16) {
            progress(tallies.requests);
        }
    }
    let left_out = lines.left_out();
    if let Some(timeline) = timeline {
        return Ok(tallies.report(&gate.policy, timeline.times, left_out));
    }
    match left_out.first_unreadable {
        Some(first) => bail!("no request could be read. The first unreadable line is {first}"),
        None if left_out.skipped > 0 => {
            bail!("the log has messages, such as errors, but no requests; give an access log")
        }
        None => bail!("the log is empty"),
    }
}

fn replay_line(gate: &Arc<Gate>, line: &Line, clock: &VirtualClock, tallies: &mut Tallies) {
    fn lines(pairs: &[(String, String)]) -> SmallVec<Header<'_>, 4> {
        pairs
            .iter()
            .map(|(name, value)| Header {
                name,
                value: value.as_bytes(),
            })
            .collect()
    }
    let details = line.details.as_deref();
    let [method, target, host] = line.request();
    let header_lines = lines(details.map_or(&[], |details| &details.headers));
    let body = match details.and_then(|details| details.body.as_deref()) {
        None if !line.is_own && method == "POST" => ONE_CALL,
        body => body.unwrap_or_default(),
    };
    let request = Request {
        method,
        target,
        host: host.as_bytes(),
        headers: Headers::new(&header_lines),
        peer: line.address,
        tls: false,
        has_body: !body.is_empty(),
    };
    let mut planned = gate.clone().plan(&request, clock);
    if let Some(details) = details.filter(|_| line.is_own) {
        planned.assume(&details.identities);
        planned.assume_values(&details.values);
        if let Some((model, tokens)) = &details.model_call {
            planned.assume_call(model.clone(), *tokens);
        }
    }
    // What stands for an MCP body is no call of a model.
    let body = if planned.reads_model_calls() {
        &[]
    } else {
        body
    };
    // In memory and on a virtual clock, the gate never waits.
    let Some(verdict) = planned.decide(&request, body, clock).now_or_never() else {
        return;
    };
    let is_refused = verdict.outcome() == Some(Outcome::Refused);
    let costs = lines(details.map_or(&[], |details| &details.costs));
    // A status of zero says that the request ended before any response.
    let response = (line.status != 0).then(|| Response {
        status: line.status,
        headers: Headers::new(&costs),
    });
    tallies.add(
        &verdict,
        &request,
        line,
        response.as_ref(),
        is_refused,
        clock.now(),
    );
    if let Verdict::Forward(admitted) = verdict
        && let Some(response) = &response
    {
        admitted.settle(response.status, &response.headers, clock);
    }
}
