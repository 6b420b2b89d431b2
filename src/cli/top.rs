//! Formats the screen of `tidegate top`.

use super::show::{fleet_gaps, optional, section, text};
use super::table::escape;
use crate::admin::items;
use crate::words::counted;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::time::Duration;

/// `top` averages each route's rates over this many seconds.
const RATE_SECONDS: usize = 5;

/// The screen of `tidegate top`, from `/api/status`.
pub(super) fn overview(status: &Value) -> String {
    let mut out = headline(status);
    out += &fleet_gaps(&status["fleet"]);
    let nodes = items(&status["nodes"]);
    for node in nodes {
        let prefix = match nodes.len() {
            1 => String::new(),
            _ => format!("{}: ", text(&node["name"])),
        };
        for problem in problems_of(node) {
            out += &(escape(&format!("{prefix}{problem}")) + "\n");
        }
    }
    out += &routes(status);
    out += &failing_servers(status);
    let fields = [
        "model",
        "route",
        "calls",
        "estimated",
        "input_tokens",
        "output_tokens",
    ];
    out += &section(
        "model, since the start",
        &fields,
        &[2, 3, 4, 5],
        &status["models"],
    );
    let fields = ["crawler", "standing", "allowed", "refused"];
    out += &section(
        "crawler, since the start",
        &fields,
        &[2, 3],
        &status["crawlers"],
    );
    let rankings = [
        ("top 10 refused, last hour", "most_refused"),
        ("top 10 busiest, last hour", "busiest"),
        ("top 10 that shadow would refuse", "shadow_refused"),
    ];
    for (title, ranking) in rankings {
        let fields = ["caller", "limit", "allowed", "refused", "last_refused"];
        out += &section(title, &fields, &[2, 3], &status[ranking]);
    }
    out += &bans(status);
    let has_local_block = items(&status["blocks"])
        .iter()
        .any(|block| block["node"].is_string());
    let fields = &["address", "until", "node"][..2 + usize::from(has_local_block)];
    out += &section("blocked", fields, &[], &status["blocks"]);
    if status["partial"] == true {
        out += "\nThere were more callers than are kept; the quietest are missing.\n";
    }
    out
}

/// What an operator must put right on one node.
fn problems_of(node: &Value) -> Vec<String> {
    let reload_error = node["reload"]["error"].as_str().unwrap_or_default();
    let lines = reload_error.lines();
    let mut problems: Vec<_> = lines.map(|line| format!("NOT RELOADED: {line}")).collect();
    for source in items(&node["sources"]) {
        if let Some(error) = source["error"]
            .as_str()
            .and_then(|error| error.lines().next())
        {
            problems.push(format!(
                "SOURCE FAILING: {}: {error}",
                text(&source["name"])
            ));
        }
    }
    let needs_restart = &node["reload"]["needs_restart"];
    if !items(needs_restart).is_empty() {
        problems.push(format!("RESTART NEEDED: {}", text(needs_restart)));
    }
    problems
}

fn routes(status: &Value) -> String {
    let listed = items(&status["routes"]);
    let mut rows: Vec<_> = listed
        .iter()
        .map(|route| rates(&route["name"], route))
        .collect();
    rows.push(rates(&"(all routes)".into(), &status["totals"]));
    let fields = ["name", "allowed/s", "refused/s", "in_5_min"];
    let mut out = section("route", &fields, &[1, 2, 3], &rows.into());
    let matching = status["routes_matching"].as_u64().unwrap_or(0);
    if matching > listed.len() as u64 {
        let routes = counted(matching, "route");
        out += &format!("These are the busiest of {routes}. Find any other with --route TEXT.\n");
    }
    out
}

fn failing_servers(status: &Value) -> String {
    let mut rows = Vec::new();
    for upstream in items(&status["upstreams"]) {
        for server in items(&upstream["servers"])
            .iter()
            .filter(|server| is_failing(server))
        {
            rows.push(json!({
                "server": server["address"],
                "upstream": upstream["name"],
                "errors_in_1_min": server["recent_errors"],
                "last_error": optional(&server["last_error"]["cause"]),
            }));
        }
    }
    let fields = ["server", "upstream", "errors_in_1_min", "last_error"];
    section("failing server", &fields, &[2], &rows.into())
}

fn is_failing(server: &Value) -> bool {
    server["healthy"] == false || server["recent_errors"].as_u64() > Some(0)
}

fn bans(status: &Value) -> String {
    let listed = items(&status["bans"]);
    let mut out = String::new();
    for (title, is_shadow) in [("banned", false), ("shadow would ban", true)] {
        let bans = listed.iter().filter(|ban| ban["shadow"] == is_shadow);
        out += &section(
            title,
            &["caller", "limit", "until"],
            &[],
            &bans.cloned().collect(),
        );
    }
    let in_force = status["bans_in_force"].as_u64().unwrap_or(0);
    if in_force > listed.len() as u64 {
        out += &format!(
            "These are the last to end, of {}.\n",
            counted(in_force, "ban")
        );
    }
    out
}

fn headline(status: &Value) -> String {
    let servers: Vec<_> = items(&status["upstreams"])
        .iter()
        .flat_map(|upstream| items(&upstream["servers"]))
        .collect();
    let mut states = BTreeMap::<_, usize>::new();
    for server in servers {
        let state = match server["healthy"].as_bool() {
            _ if is_failing(server) => "FAILING",
            Some(_) => "healthy",
            None => "not checked",
        };
        *states.entry(state).or_default() += 1;
    }
    let states = states
        .iter()
        .map(|(state, count)| format!(", {} {state}", counted(*count as u64, "server")));
    let nodes = status["fleet"]["nodes"].as_u64();
    let nodes = nodes.map(|count| format!(", {}", counted(count, "node")));
    let store = match status["store_up"].as_bool() {
        Some(true) => ", store up",
        Some(false) => ", STORE DOWN",
        None => "",
    };
    let uptime = Duration::from_secs(status["uptime"].as_u64().unwrap_or(0));
    format!(
        "tidegate {}, up {}, {} connections{}{store}{}\n",
        text(&status["version"]),
        humantime::format_duration(uptime),
        text(&status["connections"]),
        states.collect::<String>(),
        nodes.unwrap_or_default()
    )
}

fn rates(name: &Value, traffic: &Value) -> Value {
    let seconds = [&traffic["allowed"], &traffic["refused"]]
        .into_iter()
        .flat_map(items);
    json!({
        "name": name,
        "allowed/s": recent_rate(&traffic["allowed"]),
        "refused/s": recent_rate(&traffic["refused"]),
        "in_5_min": seconds.filter_map(Value::as_u64).sum::<u64>(),
    })
}

/// The average of the last few counts, each of which covers one second.
fn recent_rate(counts: &Value) -> String {
    let newest = items(counts).iter().rev().take(RATE_SECONDS);
    let latest: Vec<_> = newest.filter_map(Value::as_u64).collect();
    let total: u64 = latest.iter().sum();
    format!("{:.1}", total as f64 / latest.len().max(1) as f64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_is_the_average_of_the_last_five_seconds() {
        assert_eq!(recent_rate(&json!([100, 1, 2, 3, 4, 6])), "3.2");
        assert_eq!(recent_rate(&json!([3])), "3.0");
        assert_eq!(recent_rate(&json!([])), "0.0");
    }
}
