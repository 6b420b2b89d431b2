//! The body of `/api/status`: everything that the status page and `tidegate top` show, added up over
//! the fleet.
//!
//! It takes two questions. The first finds the routes and the callers that are worth showing. The
//! second gets their figures from every node, so that each figure shown is a whole sum.

use super::Node;
use super::fleet::{Answers, ask, ask_all, name_of};
use super::merge::{RowKind, count, items};
use super::question::Question;
use super::report::{MAX_CANDIDATES, RANKINGS, ban_json, block_json};
use crate::caller::Ban;
use crate::config::Route;
use crate::gate::Gate;
use crate::observe::Decision;
use serde_json::{Value, json};
use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;

/// The length of each ranking of callers.
const MAX_CALLERS: usize = 10;
const MAX_BANS_LISTED: usize = 50;
const MAX_ROUTES_LISTED: usize = 48;

const COUNTS: &[&str] = &["allowed", "refused"];
const CALLERS: RowKind = RowKind {
    key: &["limit", "caller", "as"],
    summed: COUNTS,
    latest: &["last_refused"],
};
/// A limit, or a route's traffic in each second.
const BY_NAME: RowKind = summing(&["name"], COUNTS);
const ROUTE_TOTALS: RowKind = summing(&["name"], &["requests"]);
const CRAWLERS: RowKind = summing(&["crawler", "standing"], COUNTS);
const MODELS: RowKind = summing(
    &["route", "model"],
    &[
        "calls",
        "estimated",
        "input_tokens",
        "cached_tokens",
        "output_tokens",
    ],
);
const SERVERS: RowKind = summing(&["address"], &["recent_errors"]);

const fn summing(key: &'static [&str], summed: &'static [&str]) -> RowKind {
    let latest = &[];
    RowKind {
        key,
        summed,
        latest,
    }
}

/// The state of the fleet. It lists only the routes whose name contains `route_filter`.
pub(super) async fn overview(node: &'static Node, route_filter: &str) -> Value {
    let gate = node.proxy.live().gate.clone();
    let clock = &node.proxy.clock;
    let summaries = ask_all(node, Question::Summary).await;
    let (routes, routes_matching) = routes_to_list(&gate, &summaries, route_filter);
    let rankings = RANKINGS
        .map(|(ranking, decisions)| rank(CALLERS.merge(summaries.rows(ranking)), decisions));
    let details = ask_for_details(node, &summaries, &routes, &rankings).await;

    let of_each_node = |name: &str| -> Vec<_> {
        let bodies = summaries.list.iter().map(|answer| &answer.body);
        bodies.map(|body| &body[name]).collect()
    };
    let nodes = of_each_node("node");
    let bans = gate.bans_in_force(clock);
    let bans_in_force = bans.len();
    let listed_bans = last_to_end(bans);
    let mut crawlers = CRAWLERS.merge(summaries.rows("crawlers"));
    crawlers.sort_by_key(|row| Reverse(count(&row["allowed"]) + count(&row["refused"])));
    let mut status = json!({
        "nodes": nodes,
        "connections": nodes.iter().map(|node| count(&node["connections"])).sum::<u64>(),
        "store_up": gate.services.store.as_ref().map(|store| store.is_up()),
        "upstreams": upstreams_json(&summaries),
        "totals": BY_NAME.total(&of_each_node("totals")),
        "routes": routes_json(&gate, &routes, &details),
        "routes_matching": routes_matching,
        "limits": BY_NAME.merge(summaries.rows("limits")),
        "models": MODELS.merge(summaries.rows("models")),
        "crawlers": crawlers,
        "partial": of_each_node("partial").contains(&&Value::Bool(true)),
        "blocks": blocks_json(node, &summaries),
        "bans": listed_bans.iter().map(|ban| ban_json(ban)).collect::<Value>(),
        "bans_in_force": bans_in_force,
    });
    for own in ["version", "uptime", "ready", "reload", "sources"] {
        status[own] = nodes[0][own].clone();
    }
    let whole_sums = CALLERS.merge(details.rows("callers"));
    for ((ranking, decisions), mut leaders) in RANKINGS.into_iter().zip(rankings) {
        for leader in &mut leaders {
            let is_same = |row: &&Value| CALLERS.key_of(row) == CALLERS.key_of(leader);
            if let Some(whole_sum) = whole_sums.iter().find(is_same) {
                *leader = whole_sum.clone();
            }
        }
        status[ranking] = rank(leaders, decisions).into();
    }
    let mut reach = summaries.reach;
    if let Some((reach, second)) = reach.as_mut().zip(details.reach) {
        reach.nodes = second.nodes;
        reach.silent.extend(second.silent);
        reach.error = reach.error.take().or(second.error);
    }
    status["fleet"] = json!(reach);
    status
}

/// Asks the nodes that have given a summary. A node's lists leave out its quieter callers, who may be
/// among the fleet's leaders, and list a refused caller only where it was refused.
async fn ask_for_details(
    node: &'static Node,
    summaries: &Answers,
    routes: &[&Route],
    rankings: &[Vec<Value>],
) -> Answers {
    let callers = if summaries.list.len() > 1 {
        rankings.concat()
    } else {
        Vec::new()
    };
    let routes = routes.iter().map(|route| route.name.clone()).collect();
    let nodes = summaries.list.iter().map(|answer| answer.node.clone());
    ask(
        node,
        Question::Details { routes, callers },
        Some(nodes.collect()),
    )
    .await
}

/// There may be a great many, so only those that are listed are sorted.
fn last_to_end(mut bans: Vec<Arc<Ban>>) -> Vec<Arc<Ban>> {
    let order = |ban: &Arc<Ban>| Reverse((ban.until, ban.id.0));
    if bans.len() > MAX_BANS_LISTED {
        bans.select_nth_unstable_by_key(MAX_BANS_LISTED, order);
        bans.truncate(MAX_BANS_LISTED);
    }
    bans.sort_by_key(order);
    bans
}

/// The first [`MAX_CALLERS`] of the rows, by how many of these decisions each had.
fn rank(mut rows: Vec<Value>, decisions: &[Decision]) -> Vec<Value> {
    const { assert!(MAX_CALLERS <= MAX_CANDIDATES) };
    let counts_allowed = decisions.contains(&Decision::Allowed);
    rows.sort_by_key(|row| {
        let allowed = if counts_allowed {
            count(&row["allowed"])
        } else {
            0
        };
        Reverse(allowed + count(&row["refused"]))
    });
    rows.truncate(MAX_CALLERS);
    rows
}

/// The busiest of the routes that match, in the file's order, and how many match. A route that has
/// exactly the name that is asked for is always among them.
fn routes_to_list<'g>(
    gate: &'g Gate,
    summaries: &Answers,
    filter: &str,
) -> (Vec<&'g Route>, usize) {
    let totals = ROUTE_TOTALS.merge(summaries.rows("routes"));
    let requests: HashMap<_, _> = totals
        .iter()
        .map(|row| (row["name"].as_str(), count(&row["requests"])))
        .collect();
    let filter = filter.trim().to_lowercase();
    let mut routes: Vec<_> = gate.policy.routes.iter().enumerate().collect();
    routes.retain(|(_, route)| route.name.to_lowercase().contains(&filter));
    let matching = routes.len();
    routes.sort_by_cached_key(|(_, route)| {
        let is_exact = route.name.to_lowercase() == filter;
        Reverse((is_exact, requests.get(&Some(route.name.as_str()))))
    });
    routes.truncate(MAX_ROUTES_LISTED);
    routes.sort_by_key(|(position, _)| *position);
    let routes = routes.into_iter().map(|(_, route)| route);
    (routes.collect(), matching)
}

fn routes_json(gate: &Gate, routes: &[&Route], details: &Answers) -> Vec<Value> {
    let mut rows = BY_NAME.merge(details.rows("routes"));
    for (row, route) in rows.iter_mut().zip(routes) {
        let limits = route.limits.iter().map(|&index| &gate.policy.limits[index]);
        row["limits"] = limits.map(|limit| limit.name.as_str()).collect();
    }
    rows
}

/// A server is unhealthy if any node finds it so.
fn upstreams_json(summaries: &Answers) -> Vec<Value> {
    let server_json = |views: &Vec<&Value>| {
        let mut server = SERVERS.total(views);
        let verdicts = views.iter().filter_map(|view| view["healthy"].as_bool());
        server["healthy"] = verdicts.min().into();
        let errors = views.iter().map(|view| &view["last_error"]);
        let last_error = errors.max_by_key(|error| error["time"].as_str());
        server["last_error"] = last_error.cloned().into();
        server
    };
    let upstream_json = |views: &Vec<&Value>| {
        let servers = SERVERS.group(views.iter().flat_map(|view| items(&view["servers"])));
        let servers: Value = servers.iter().map(server_json).collect();
        json!({ "name": views[0]["name"], "servers": servers })
    };
    let upstreams = BY_NAME.group(summaries.rows("upstreams"));
    upstreams.iter().map(upstream_json).collect()
}

/// In a fleet, a block that was made while the store was down names the one node that has it.
fn blocks_json(node: &Node, summaries: &Answers) -> Vec<Value> {
    let blocks = node.proxy.live().gate.core.blocks.list(&node.proxy.clock);
    let shared = blocks.iter().filter(|block| block.is_shared);
    let mut rows: Vec<_> = shared.map(block_json).collect();
    for answer in &summaries.list {
        for block in items(&answer.body["own_blocks"]) {
            let row = rows.push_mut(block.clone());
            if summaries.reach.is_some() {
                row["node"] = name_of(&answer.node).into();
            }
        }
    }
    rows
}
