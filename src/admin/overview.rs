//! The body of `/api/status`: everything that the status page and `tidegate top` show.

use super::Node;
use super::upstreams::upstream_json;
use crate::caller::{Ban, Block, Standing};
use crate::clock::{Clock, SECOND, WallTime};
use crate::config::{Limit, Route};
use crate::gate::Gate;
use crate::observe::{CallerTotals, Decision, ModelCount, crawler_index, timestamp};
use crate::sources::FeedStatus;
use serde_json::{Value, json};
use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

/// The length of each ranking of callers.
const MAX_CALLERS: usize = 10;
/// The most callers that a search returns.
const MAX_MATCHES: usize = 50;
const MAX_BANS_LISTED: usize = 50;
const MAX_ROUTES: usize = 48;

/// The node's state. With `search`, it also lists the callers whose name or address contains it.
pub(super) fn overview(node: &Node, search: Option<&str>) -> Value {
    let live = node.proxy.live();
    let gate = &*live.gate;
    let clock = &node.proxy.clock;
    let now = clock.now();

    let (totals, is_partial) = gate.core.activity.callers(clock);
    let callers = recent_callers(&totals, gate);
    let busiest = top(&callers, MAX_CALLERS, |caller| {
        if caller.limit.shadow {
            0
        } else {
            caller.requests()
        }
    });
    let most_refused = top(&callers, MAX_CALLERS, |caller| {
        caller.count(Decision::Refused)
    });
    let shadow_refused = top(&callers, MAX_CALLERS, |caller| {
        caller.count(Decision::ShadowRefused)
    });
    let matches = search.map(|text| search_callers(&callers, text));

    let upstreams: Vec<_> = live
        .upstreams
        .iter()
        .map(|upstream| upstream_json(upstream, now))
        .collect();
    let limits: Vec<_> = gate
        .policy
        .limits
        .iter()
        .map(|limit| limit_json(limit, gate))
        .collect();
    let blocks: Vec<_> = gate
        .core
        .blocks
        .list(clock)
        .iter()
        .map(block_json)
        .collect();
    let bans = gate.bans_in_force(clock);
    let listed_bans: Vec<_> = bans
        .iter()
        .take(MAX_BANS_LISTED)
        .map(|ban| ban_json(ban))
        .collect();
    json!({
        "version": env!("CARGO_PKG_VERSION"),
        "uptime": now.since(node.started).as_nanos() / SECOND.as_nanos(),
        "ready": node.is_ready(),
        "connections": node.proxy.connections(),
        "reload": reload_json(node),
        "store_up": gate.services.store.as_ref().map(|store| store.is_up()),
        "sources": node.sources().iter().map(source_json).collect::<Value>(),
        "upstreams": upstreams,
        "routes": routes_json(node, gate),
        "limits": limits,
        "models": models_json(gate),
        "crawlers": crawlers_json(gate),
        "busiest": busiest,
        "most_refused": most_refused,
        "shadow_refused": shadow_refused,
        "matches": matches,
        "partial": is_partial,
        "blocks": blocks,
        "bans": listed_bans,
        "bans_in_force": bans.len(),
    })
}

/// The crawlers that have come since the start, the busiest first. Impostors are listed apart.
fn crawlers_json(gate: &Gate) -> Vec<Value> {
    let mut seen = Vec::new();
    for crawler in &gate.policy.server.crawlers.list {
        let tally = gate.core.metrics.crawler(&crawler.name);
        for standing in Standing::ALL {
            let [allowed, refused] =
                [false, true].map(|is_refused| tally.sum(crawler_index(standing, is_refused)));
            let row = || json!({ "crawler": crawler.name, "standing": standing.name(), "allowed": allowed, "refused": refused });
            seen.extend((allowed + refused > 0).then(|| (allowed + refused, row())));
        }
    }
    seen.sort_by_key(|(requests, _)| Reverse(*requests));
    seen.into_iter().map(|(_, row)| row).collect()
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
    fn requests(&self) -> u64 {
        self.totals.counts.iter().sum()
    }

    fn count(&self, decision: Decision) -> u64 {
        self.totals.counts[decision as usize]
    }

    fn has_name_containing(&self, lowercase_text: &str) -> bool {
        let label = &self.totals.counter_label;
        let mut names = label.values(self.limit);
        if let Ok(identity) = &label.caller.identity {
            names.push(identity.label());
        }
        names.push(label.caller.address.to_string());
        names
            .iter()
            .any(|name| name.to_lowercase().contains(lowercase_text))
    }

    fn to_json(&self) -> Value {
        let label = &self.totals.counter_label;
        json!({
            "limit": self.limit.name,
            "caller": label.values(self.limit),
            "anonymous": label.is_anonymous,
            "address": label.caller.address.to_string(),
            "allowed": self.count(Decision::Allowed),
            "refused": self.count(Decision::Refused) + self.count(Decision::ShadowRefused),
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

/// Up to `max` callers, highest score first. A caller who scores zero is left out.
fn top(callers: &[RecentCaller], max: usize, score: impl Fn(&RecentCaller) -> u64) -> Vec<Value> {
    let mut scored: Vec<_> = callers
        .iter()
        .map(|caller| (score(caller), caller))
        .filter(|(score, _)| *score > 0)
        .collect();
    scored.sort_by_key(|(score, _)| Reverse(*score));
    scored.truncate(max);
    scored.iter().map(|(_, caller)| caller.to_json()).collect()
}

fn search_callers(callers: &[RecentCaller], text: &str) -> Vec<Value> {
    let text = text.trim().to_lowercase();
    top(callers, MAX_MATCHES, |caller| {
        if caller.has_name_containing(&text) {
            caller.requests()
        } else {
            0
        }
    })
}

fn reload_json(node: &Node) -> Value {
    let status = node.status();
    json!({
        "time": status.reloaded.map(timestamp),
        "error": status.error,
        "needs_restart": status.needs_restart,
    })
}

fn ban_json(ban: &Ban) -> Value {
    json!({
        "limit": ban.limit,
        "caller": ban.caller,
        "since": timestamp(ban.since),
        "until": timestamp(ban.until),
        "shadow": ban.shadow,
    })
}

fn block_json(block: &Block) -> Value {
    let until = timestamp(WallTime::from_unix_seconds(block.until));
    json!({ "address": block.range.to_string(), "until": until })
}

/// The routes in the file's order. If there are more than [`MAX_ROUTES`], the busiest are kept.
fn routes_json(node: &Node, gate: &Gate) -> Vec<Value> {
    let series = &node.status().series;
    let mut routes: Vec<_> = gate.policy.routes.iter().enumerate().collect();
    routes.sort_by_cached_key(|(_, route)| {
        let passed: u64 = series.passed(&route.name).iter().sum();
        let refused: u64 = series.refused(&route.name).iter().sum();
        Reverse(passed + refused)
    });
    routes.truncate(MAX_ROUTES);
    routes.sort_by_key(|(index, _)| *index);
    let route_json = |route: &Route| {
        let limits: Vec<_> = route
            .limits
            .iter()
            .map(|&index| &gate.policy.limits[index].name)
            .collect();
        json!({
            "name": route.name,
            "limits": limits,
            "allowed": series.passed(&route.name),
            "refused": series.refused(&route.name),
        })
    };
    routes.iter().map(|(_, route)| route_json(route)).collect()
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
        "allowed": count(Decision::Allowed),
        "refused": count(Decision::Refused) + count(Decision::ShadowRefused),
    })
}
