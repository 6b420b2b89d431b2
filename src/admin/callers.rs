//! `/api/find`, `/api/inspect` and `/api/reset`: callers' counters, as the whole fleet has seen them.
//!
//! Each node gives its reading of each counter that is meant. Only a node that has served a token's
//! caller knows its plan, so the reading of the node that saw the caller last is the one that is shown.

use super::Node;
use super::api::ApiError;
use super::fleet::{Answers, ask, ask_all, name_of};
use super::merge::{RowKind, count, items};
use super::question::{Question, in_background};
use crate::gate::{CounterQuery, Gate, InspectError, NamedCounter};
use crate::observe::CounterLabel;
use futures_util::future::join_all;
use serde_json::{Value, json};
use std::cmp::Reverse;
use std::sync::Arc;

/// The most counters that a search lists.
const MAX_FOUND: usize = 50;

const READINGS: RowKind = RowKind {
    key: &["name", "caller", "as"],
    summed: &[],
    latest: &["banned_until"],
};
const ACTIVITY: RowKind = RowKind {
    key: &["minute"],
    summed: &["allowed", "refused"],
    latest: &["last_refused"],
};
const RATES: RowKind = RowKind {
    key: &["rate"],
    summed: &[],
    latest: &[],
};
const ADDRESSES: RowKind = RowKind {
    key: &["address"],
    summed: &[],
    latest: &["blocked_until"],
};

/// The counters that a text leads to, the most active first.
pub(super) async fn find(node: &'static Node, text: &str) -> Value {
    let answers = ask_all(node, Question::Find(text.into())).await;
    let mut found = merge_readings(&answers);
    found.retain(is_worth_listing);
    let is_cut = keep_most_active(&mut found)
        || answers.list.iter().any(|answer| answer.body["cut"] == true);
    json!({ "counters": found, "cut": is_cut, "fleet": answers.reach })
}

/// What [`find`] has found, as rows like those of the rankings.
pub(super) fn as_matches(found: &Value) -> Value {
    let row = |reading: &Value| {
        let activity = &reading["activity"];
        json!({
            "limit": reading["name"],
            "caller": reading["caller"],
            "as": reading["as"],
            "anonymous": reading["anonymous"],
            "address": reading["addresses"][0]["address"],
            "allowed": activity["allowed"],
            "refused": activity["refused"],
            "last_refused": activity["last_refused"],
        })
    };
    items(&found["counters"]).iter().map(row).collect()
}

/// The one counter that the query means.
pub(super) async fn inspect(node: &'static Node, query: CounterQuery) -> Result<Value, ApiError> {
    let answers = ask_all(node, Question::Inspect(query.clone())).await;
    let mut reading = the_one_meant(&answers, &query)?;
    reading["fleet"] = json!(answers.reach);
    Ok(reading)
}

/// Empties the one counter that the query means, and reads it again.
pub(super) async fn reset(node: &'static Node, mut query: CounterQuery) -> Result<Value, ApiError> {
    let mut before = ask_all(node, Question::Inspect(query.clone())).await;
    let reading = the_one_meant(&before, &query)?;
    let was_app_left_out = adds_app(&reading, &query);
    narrow_to(&reading, &mut query);
    // A node may have a count for an app that it has not seen lately, and so did not offer.
    if was_app_left_out {
        before = ask_all(node, Question::Inspect(query.clone())).await;
    }
    let is_it = |other: &Value| READINGS.key_of(other) == READINGS.key_of(&reading);
    let mut nodes: Vec<_> = before
        .list
        .iter()
        .filter(|answer| items(&answer.body["counters"]).iter().any(is_it))
        .map(|answer| answer.node.clone())
        .collect();
    // A second reset of a shared counter would erase what was spent after the first.
    if reading["shared"] == true {
        nodes.truncate(1);
    }
    let done = ask(node, Question::Reset(query.clone()), Some(nodes)).await;
    if let Some(error) = done.list.iter().find_map(|answer| answer.body.as_str()) {
        return Err(ApiError::bad_request(error));
    }
    tracing::info!(limit = query.limit, caller = ?query.values, "reset by the operator");
    let gap = match reading["shared"].as_bool() {
        Some(true) if !done.list.is_empty() => None,
        Some(true) => done.gap(),
        _ => before.gap().or(done.gap()),
    };
    if let Some(gap) = gap {
        return Err(ApiError::new(
            503,
            format!("it is not reset on every node: {gap}"),
        ));
    }
    let mut after = inspect(node, query).await?;
    after["spent_before"] = reading["spent"].clone();
    Ok(after)
}

/// Makes the query name only the counter of this reading.
fn narrow_to(reading: &Value, query: &mut CounterQuery) {
    let shown = items(&reading["caller"]).iter().filter_map(Value::as_str);
    let in_full = |(position, shown): (usize, &str)| match query.values.get(position) {
        Some(typed) if CounterLabel::may_be_abridged(shown) => typed.clone(),
        _ => shown.to_owned(),
    };
    query.values = shown.enumerate().map(in_full).collect();
    query.kind = reading["as"].as_str().map(String::from);
}

/// Whether the reading is of an app that the query leaves out.
fn adds_app(reading: &Value, query: &CounterQuery) -> bool {
    let app = reading["caller"][query.values.len()].as_str();
    app.is_some_and(|app| !app.is_empty())
}

fn the_one_meant(answers: &Answers, query: &CounterQuery) -> Result<Value, ApiError> {
    let mut readings = merge_readings(answers);
    if readings.iter().any(is_real) {
        readings.retain(is_real);
    } else {
        readings.truncate(1);
    }
    // A caller that has no app is named by its account alone.
    if readings.iter().any(|reading| !adds_app(reading, query)) {
        readings.retain(|reading| !adds_app(reading, query));
    }
    if readings.len() > 1 {
        let describe = |reading: &Value| {
            let values = items(&reading["caller"]).iter().filter_map(Value::as_str);
            let kind = reading["as"].as_str().unwrap_or_default();
            format!("{} --as {kind}", values.collect::<Vec<_>>().join(" "))
        };
        let choices: Vec<_> = readings.iter().take(MAX_FOUND).map(describe).collect();
        return Err(ApiError::bad_request(format!(
            "that names {} callers; write one of: {}",
            readings.len(),
            choices.join("; ")
        )));
    }
    readings.pop().ok_or_else(|| {
        let error = answers.list[0].body["error"].as_str().unwrap_or_default();
        ApiError {
            status: 400,
            ..ApiError::not_found(error, answers)
        }
    })
}

/// Whether the caller exists, and is not only one way to read what the operator has typed.
fn is_real(reading: &Value) -> bool {
    reading["known"] == true || count(&reading["spent"]) > 0 || !reading["banned_until"].is_null()
}

/// Any address has a usage, even if that is nothing.
fn is_worth_listing(reading: &Value) -> bool {
    is_real(reading) || reading["is_address"] == true
}

/// Says whether any were dropped.
fn keep_most_active(readings: &mut Vec<Value>) -> bool {
    readings.sort_by_key(|reading| {
        let activity = &reading["activity"];
        let counts = [
            &activity["refused"],
            &activity["allowed"],
            &reading["spent"],
        ];
        Reverse((reading["exact"] == true, counts.map(count)))
    });
    let is_cut = readings.len() > MAX_FOUND;
    readings.truncate(MAX_FOUND);
    is_cut
}

fn merge_readings(answers: &Answers) -> Vec<Value> {
    let groups = READINGS.group(answers.rows("counters"));
    groups.into_iter().map(merge_views).collect()
}

/// Joins what each node knows of one counter.
fn merge_views(mut views: Vec<&Value>) -> Value {
    views.sort_by_key(|view| Reverse((view["last_seen"].as_str(), view["known"] == true)));
    // Where each node counts alone, the one with the least left is the one that refuses.
    let is_apart = views.len() > 1 && views[0]["shared"] == false;
    if is_apart {
        views.sort_by_key(|view| view["remaining"].as_u64().unwrap_or(u64::MAX));
    }
    let mut reading = READINGS.total(&views);
    reading["counted_apart"] = is_apart.into();
    let rates = views.iter().flat_map(|view| items(&view["other_rates"]));
    reading["other_rates"] = RATES
        .merge(rates.filter(|other| other["rate"] != reading["rate"]))
        .into();
    reading["unconfirmed"] = views.iter().any(|view| view["unconfirmed"] == true).into();
    let addresses = views.iter().flat_map(|view| items(&view["addresses"]));
    reading["addresses"] = ADDRESSES.merge(addresses).into();
    // A limit that counts nobody has no history.
    let histories: Vec<_> = views
        .iter()
        .filter_map(|view| view.get("activity"))
        .collect();
    if histories.is_empty() {
        return reading;
    }
    let mut activity = ACTIVITY.total(&histories);
    let mut minutes = ACTIVITY.merge(histories.iter().flat_map(|each| items(&each["minutes"])));
    minutes.sort_by(|a, b| a["minute"].as_str().cmp(&b["minute"].as_str()));
    activity["minutes"] = minutes.into();
    activity["partial"] = histories.iter().any(|each| each["partial"] == true).into();
    reading["activity"] = activity;
    reading
}

/// This node's answer to [`Question::Find`].
pub(super) async fn find_here(node: &'static Node, text: String) -> Value {
    let gate = node.proxy.live().gate.clone();
    let clock = &node.proxy.clock;
    let searched = gate.clone();
    let found = in_background(move || searched.search(&text, clock)).await;
    // Reads that are made together share a round trip to the store.
    let reads = found
        .counters
        .iter()
        .map(|(counter, _)| read_here(node, &gate, counter));
    let mut readings = join_all(reads).await;
    for (limit, totals) in &found.abridged {
        readings.push(gate.read_abridged(*limit, totals, clock));
    }
    let mut exact = found.counters.iter().map(|&(_, is_exact)| is_exact);
    for reading in &mut readings {
        reading["exact"] = exact.next().unwrap_or(false).into();
        if let Some(minutes) = reading.pointer_mut("/activity/minutes") {
            *minutes = json!([]);
        }
    }
    readings.retain(is_worth_listing);
    let is_cut = keep_most_active(&mut readings) || found.is_cut;
    json!({ "counters": readings, "cut": is_cut })
}

/// This node's answer to [`Question::Inspect`].
pub(super) async fn inspect_here(node: &'static Node, query: CounterQuery) -> Value {
    let gate = node.proxy.live().gate.clone();
    let counters = match counters_named(&gate, node, query).await {
        Ok(counters) => counters,
        Err(error) => return json!({ "error": error.to_string() }),
    };
    let mut readings = Vec::new();
    for counter in counters {
        readings.push(read_here(node, &gate, &counter).await);
    }
    json!({ "counters": readings })
}

/// This node's answer to [`Question::Reset`]: null, or what went wrong.
pub(super) async fn reset_here(node: &'static Node, query: CounterQuery) -> Value {
    let gate = node.proxy.live().gate.clone();
    let reset = async {
        for counter in counters_named(&gate, node, query).await? {
            gate.reset_counter(&counter, &node.proxy.clock).await?;
        }
        Ok::<_, InspectError>(())
    };
    reset.await.err().map(|error| error.to_string()).into()
}

async fn read_here(node: &Node, gate: &Arc<Gate>, counter: &NamedCounter) -> Value {
    let mut reading = gate.read_counter(counter, &node.proxy.clock).await;
    reading["node"] = name_of(&node.name).into();
    reading
}

async fn counters_named(
    gate: &Arc<Gate>,
    node: &'static Node,
    query: CounterQuery,
) -> Result<Vec<NamedCounter>, InspectError> {
    let gate = gate.clone();
    in_background(move || gate.counters_named(&query, &node.proxy.clock)).await
}
