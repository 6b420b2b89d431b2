//! What one node contributes to `/api/status`. `overview.rs` adds up the reports of all nodes.

use super::upstreams::upstream_json;
use super::{Node, fleet};
use crate::caller::{Ban, Block, Standing};
use crate::clock::{Clock, SECOND, WallTime};
use crate::config::Limit;
use crate::gate::Gate;
use crate::observe::{CallerTotals, Decision, ModelCount, crawler_index, timestamp};
use crate::sources::FeedStatus;
use serde_json::{Value, json};
use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};

/// The callers that a node puts forward for each ranking of the fleet.
pub(super) const MAX_CANDIDATES: usize = 50;

/// The lists of callers, each with the decisions that it ranks them by.
pub(super) const RANKINGS: [(&str, &[Decision]); 3] = [
    ("busiest", &[Decision::Allowed, Decision::Refused]),
    ("most_refused", &[Decision::Refused]),
    ("shadow_refused", &[Decision::ShadowRefused]),
];

/// The node's state, the totals of its routes and limits, and its leading callers.
pub(super) fn summary(node: &Node) -> Value {
    let live = node.proxy.live();
    let gate = &*live.gate;
    let clock = &node.proxy.clock;
    let upstreams = live.upstreams.iter();
    let upstreams = upstreams.map(|upstream| upstream_json(upstream, clock.now()));
    let limits = gate.policy.limits.iter();
    let own_blocks = gate.core.blocks.list(clock).into_iter();
    let own_blocks = own_blocks.filter(|block| !block.is_shared);
    let (totals, is_partial) = gate.core.activity.callers(clock);
    let mut summary = json!({
        "node": state_json(node),
        "upstreams": upstreams.collect::<Value>(),
        "limits": limits.map(|limit| limit_json(limit, gate)).collect::<Value>(),
        "models": models_json(gate),
        "crawlers": crawlers_json(gate),
        "own_blocks": own_blocks.map(|block| block_json(&block)).collect::<Value>(),
        "partial": is_partial,
    });
    (summary["routes"], summary["totals"]) = traffic_json(node, gate);
    let callers = recent_callers(&totals, gate);
    for (ranking, decisions) in RANKINGS {
        summary[ranking] = leaders(&callers, decisions);
    }
    summary
}

/// The traffic of these routes in each second, and this node's rows for these callers.
pub(super) fn details(node: &Node, routes: &[String], wanted: &[Value]) -> Value {
    let routes: Value = {
        let series = &node.status().series;
        let route_json = |name: &String| json!({ "name": name, "allowed": series.passed(name), "refused": series.refused(name) });
        routes.iter().map(route_json).collect()
    };
    let mut rows = Vec::new();
    if !wanted.is_empty() {
        let gate = &node.proxy.live().gate;
        let (totals, _) = gate.core.activity.callers(&node.proxy.clock);
        let names = wanted
            .iter()
            .map(|row| serde_json::from_value(row["caller"].clone()));
        let names: HashSet<Vec<String>> = names.flatten().collect();
        for caller in recent_callers(&totals, gate) {
            if names.contains(&caller.totals.counter_label.values(caller.limit)) {
                rows.push(caller.to_json());
            }
        }
    }
    json!({ "routes": routes, "callers": rows })
}

fn state_json(node: &Node) -> Value {
    let uptime = node.proxy.clock.now().since(node.started);
    let sources: Value = node.sources().iter().map(source_json).collect();
    let status = node.status();
    json!({
        "name": fleet::name_of(&node.name),
        "version": env!("CARGO_PKG_VERSION"),
        "uptime": uptime.as_nanos() / SECOND.as_nanos(),
        "ready": node.is_ready(),
        "connections": node.proxy.connections(),
        "sources": sources,
        "reload": {
            "time": status.reloaded.map(timestamp),
            "error": status.error,
            "needs_restart": status.needs_restart,
        },
    })
}

/// The requests of each route that has had any lately, and those of all routes in each second.
fn traffic_json(node: &Node, gate: &Gate) -> (Value, Value) {
    let series = &node.status().series;
    let mut routes = Vec::new();
    for route in &gate.policy.routes {
        let requests = series.requests(&route.name);
        if requests > 0 {
            routes.push(json!({ "name": route.name, "requests": requests }));
        }
    }
    let [allowed, refused] = series.of_all_routes();
    let totals = json!({ "allowed": allowed, "refused": refused });
    (routes.into(), totals)
}

/// The crawlers that have come since the start. Impostors are listed apart.
fn crawlers_json(gate: &Gate) -> Vec<Value> {
    let mut seen = Vec::new();
    for crawler in &gate.policy.server.crawlers.list {
        let tally = gate.core.metrics.crawler(&crawler.name);
        for standing in Standing::ALL {
            let [allowed, refused] =
                [false, true].map(|is_refused| tally.sum(crawler_index(standing, is_refused)));
            if allowed + refused > 0 {
                seen.push(json!({
                    "crawler": crawler.name,
                    "standing": standing.name(),
                    "allowed": allowed,
                    "refused": refused,
                }));
            }
        }
    }
    seen
}

/// Each route's models that have been called since the start.
fn models_json(gate: &Gate) -> Vec<Value> {
    let mut models = Vec::new();
    for route in &gate.policy.routes {
        for model in route.llm.iter().flat_map(|llm| &llm.models) {
            let tally = gate.core.metrics.model(&route.name, model);
            let count = |count: ModelCount| tally.sum(count as usize);
            if count(ModelCount::Calls) > 0 {
                models.push(json!({
                    "model": model,
                    "route": route.name,
                    "calls": count(ModelCount::Calls),
                    "estimated": count(ModelCount::Estimates),
                    "input_tokens": count(ModelCount::Input),
                    "cached_tokens": count(ModelCount::Cached),
                    "output_tokens": count(ModelCount::Output),
                }));
            }
        }
    }
    models
}

fn source_json(source: &FeedStatus) -> Value {
    json!({
        "name": source.name,
        "confirmed": source.confirmed.map(timestamp),
        "error": source.error,
    })
}

/// A caller's last hour under one limit.
struct RecentCaller<'a> {
    totals: &'a CallerTotals,
    limit: &'a Limit,
}

impl RecentCaller<'_> {
    fn count(&self, decisions: &[Decision]) -> u64 {
        let count = |&decision: &Decision| self.totals.counts[decision as usize];
        decisions.iter().map(count).sum()
    }

    fn to_json(&self) -> Value {
        let label = &self.totals.counter_label;
        json!({
            "limit": self.limit.name,
            "caller": label.values(self.limit),
            "as": label.kind(self.limit),
            "anonymous": label.is_anonymous,
            "address": label.caller.address.to_string(),
            "allowed": self.count(&[Decision::Allowed]),
            "refused": self.count(&[Decision::Refused, Decision::ShadowRefused]),
            "last_refused": self.totals.last_refused,
        })
    }
}

/// Pairs each caller with its limit, and leaves out those whose limit a reload has removed.
fn recent_callers<'a>(totals: &'a [CallerTotals], gate: &'a Gate) -> Vec<RecentCaller<'a>> {
    let limits: HashMap<_, _> = gate.limits_by_id().collect();
    let with_limit = |totals: &'a CallerTotals| {
        let limit = limits.get(&totals.limit)?;
        Some(RecentCaller { totals, limit })
    };
    totals.iter().filter_map(with_limit).collect()
}

/// The callers with the most of these decisions. A shadow limit ranks only by its own refusals.
fn leaders(callers: &[RecentCaller], decisions: &[Decision]) -> Value {
    let is_of_shadows = decisions.contains(&Decision::ShadowRefused);
    let mut ranked: Vec<_> = callers
        .iter()
        .filter(|caller| caller.limit.shadow == is_of_shadows && caller.count(decisions) > 0)
        .collect();
    ranked.sort_by_key(|caller| Reverse(caller.count(decisions)));
    ranked.truncate(MAX_CANDIDATES);
    ranked.iter().map(|caller| caller.to_json()).collect()
}

pub(super) fn ban_json(ban: &Ban) -> Value {
    json!({
        "id": ban.id,
        "limit": ban.limit,
        "caller": ban.caller,
        "since": timestamp(ban.since),
        "until": timestamp(ban.until),
        "shadow": ban.shadow,
    })
}

pub(super) fn block_json(block: &Block) -> Value {
    let until = timestamp(WallTime::from_unix_seconds(block.until));
    json!({ "address": block.range.to_string(), "until": until })
}

fn limit_json(limit: &Limit, gate: &Gate) -> Value {
    let tally = gate.core.metrics.limit(&limit.name);
    let count = |decision: Decision| tally.sum(decision as usize);
    let allowances = &limit.allowances;
    let has_anonymous_rate = allowances.anonymous != allowances.ordinary;
    let plans: BTreeMap<_, _> = allowances
        .plans
        .iter()
        .map(|(plan, &allowance)| (plan, limit.rate_text(allowance)))
        .collect();
    json!({
        "name": limit.name,
        "rate": limit.rate_text(allowances.ordinary),
        "anonymous": has_anonymous_rate.then(|| limit.rate_text(allowances.anonymous)),
        "plans": plans,
        "per": limit.per.iter().map(ToString::to_string).collect::<Vec<_>>(),
        "algorithm": limit.algorithm.name(),
        "shadow": limit.shadow,
        "shared": limit.shared,
        "keeps_usage": limit.usage_periods.is_some(),
        "allowed": count(Decision::Allowed),
        "refused": count(Decision::Refused) + count(Decision::ShadowRefused),
    })
}
