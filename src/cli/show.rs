//! Formats each command's report as text, for when `--json` is not given.
//!
//! The reports of a running proxy arrive as JSON from its admin API. Any text that a caller chose
//! must go through [`table`] or [`escape`].

use super::table::{Facts, escape, table};
use crate::admin::items;
use crate::explain::Explanation;
use crate::words::grouped;
use serde_json::Value;
use std::borrow::Cow;

/// The output of `tidegate inspect` and `tidegate reset`.
pub(super) fn usage(usage: &Value) -> String {
    let activity = &usage["activity"];
    let mut facts = Facts::default();
    facts.add(
        "limit",
        format!("{} ({})", text(&usage["name"]), text(&usage["rate"])),
    );
    if usage["shadow"] == true {
        facts.add("", "a shadow limit, which refuses nobody".to_owned());
    }
    let mut caller = text(&usage["caller"]);
    if usage["anonymous"] == true {
        caller += " (anonymous)";
    }
    facts.add("caller", caller);
    facts.add("plan", optional(&usage["plan"]));
    for other in items(&usage["other_rates"]) {
        facts.add(
            "other rate",
            format!(
                "{}, with {}",
                text(&other["rate"]),
                text(&other["credential"])
            ),
        );
    }
    match usage["spent_before"].as_u64() {
        Some(0) => facts.add(
            "reset",
            "nothing had been spent; is the name right?".to_owned(),
        ),
        spent => facts.add(
            "reset",
            spent.map(|spent| format!("{} had been spent", grouped(spent))),
        ),
    }
    if usage["counted_apart"] == true {
        let node = text(&usage["node"]);
        facts.add(
            "on",
            format!("{node}, which has the least left; each node counts alone"),
        );
    }
    facts.add("spent", optional(&usage["spent"]));
    if let Some(remaining) = optional(&usage["remaining"]) {
        facts.add(
            "remaining",
            format!("{remaining} of {}", text(&usage["limit"])),
        );
    }
    if usage["unconfirmed"] == true {
        facts.add(
            "but",
            "a node cannot reach the store, so more may have been spent".to_owned(),
        );
    }
    facts.add("banned until", optional(&usage["banned_until"]));
    if let Some(time) = optional(&usage["more_at"]) {
        facts.add("more in", format!("{} s, at {time}", text(&usage["reset"])));
    }
    facts.add("credential", optional(&usage["credential"]));
    for (position, address) in items(&usage["addresses"]).iter().enumerate() {
        let state = match optional(&address["blocked_until"]) {
            _ if address["denied"] == true => " (denied)".into(),
            Some(end) => format!(" (blocked until {end})"),
            None => String::new(),
        };
        facts.add(
            if position == 0 { "seen from" } else { "" },
            text(&address["address"]) + &state,
        );
    }
    if let Some(allowed) = optional(&activity["allowed"]) {
        let mut last_hour = format!("{allowed} allowed, {} refused", text(&activity["refused"]));
        if activity["partial"] == true {
            last_hour += " (partial)";
        }
        facts.add("last hour", last_hour);
    }
    facts.add("last refused", optional(&activity["last_refused"]));
    let fields = ["minute", "allowed", "refused"];
    let minutes = section("minute", &fields, &[1, 2], &activity["minutes"]);
    facts.into_text() + &fleet_gaps(&usage["fleet"]) + &minutes
}

/// A line for each part of the fleet that a report lacks.
pub(super) fn fleet_gaps(fleet: &Value) -> String {
    let mut lines = Vec::new();
    lines.extend(optional(&fleet["error"]).map(|error| format!("THIS NODE ONLY: {error}")));
    for node in items(&fleet["silent"]) {
        lines.push(format!(
            "NO ANSWER: {}: {}",
            text(&node["name"]),
            text(&node["reason"])
        ));
    }
    lines.iter().map(|line| escape(line) + "\n").collect()
}

/// The output of `tidegate why`.
pub(super) fn refusal(refusal: &Value) -> String {
    let request = format!("{} {}", text(&refusal["method"]), text(&refusal["path"]));
    let mut facts = Facts::default();
    let verdict = if refusal["verdict"] == "failed" {
        "failed"
    } else {
        "refused"
    };
    facts.add(verdict, optional(&refusal["time"]));
    facts.add("request", (refusal["method"] != "").then_some(request));
    facts.add("route", optional(&refusal["route"]));
    facts.add("address", optional(&refusal["address"]));
    facts.add("credential", optional(&refusal["identity"]));
    facts.add("counted as", optional(&refusal["caller"]));
    facts.add("anonymous, since", optional(&refusal["anonymous"]));
    facts.add("because", optional(&refusal["reason"]));
    facts.add("cause", optional(&refusal["cause"]));
    let wait = refusal["retry_after"].as_u64().map(|seconds| {
        let mut wait = Vec::new();
        crate::reply::put_wait(&mut wait, seconds);
        String::from_utf8_lossy_owned(wait)
    });
    facts.add("told to wait", wait);
    facts.add("lifts at", optional(&refusal["lifts_at"]));
    facts.add("node", optional(&refusal["node"]));
    facts.into_text()
}

/// The output of `tidegate block` and `tidegate unblock`.
pub(super) fn block(block: &Value) -> String {
    let address = text(&block["address"]);
    let scope = text(&block["scope"]);
    match optional(&block["until"]) {
        Some(until) => format!("{address} is blocked until {until}, on {scope}\n"),
        None => format!("{address} is no longer blocked, on {scope}\n"),
    }
}

/// The output of `tidegate explain`.
pub(super) fn explanation(explanation: &Explanation) -> String {
    let with_reason = |value: &str, reason: &str| format!("{value} ({reason})");
    let mut facts = Facts::default();
    facts.add(
        "route",
        with_reason(&explanation.route, &explanation.route_reason),
    );
    for (route, obstacle) in &explanation.passed_over {
        facts.add("", format!("not {route}: {obstacle}"));
    }
    for route in &explanation.also_counted_as {
        let note = format!("also counted as {route}, since some upstreams read the path that way");
        facts.add("", note);
    }
    facts.add("upstream", explanation.upstream.clone());
    facts.add(
        "address",
        with_reason(&explanation.address, &explanation.address_reason),
    );
    facts.add("crawler", explanation.crawler.clone());
    facts.add("network", explanation.network.clone());
    facts.add("country", explanation.country.clone());
    let identity = explanation.identity.as_deref().unwrap_or("anonymous");
    facts.add(
        "caller",
        with_reason(identity, &explanation.identity_reason),
    );
    if let Some(reserved) = explanation.reserved {
        let model = explanation.model.as_deref().unwrap_or("not named");
        let tokens = format!(
            "reserves about {} input and {} output tokens",
            reserved.input, reserved.output
        );
        facts.add("model", with_reason(model, &tokens));
    }
    for limit in &explanation.limits {
        let kind = if limit.shadow { "shadow" } else { "limit" };
        let charge = match &limit.caller {
            Some(caller) => format!("costs {} to {}", limit.cost, caller_name(caller)),
            None => "not counted".into(),
        };
        facts.add(
            kind,
            format!(
                "{}: {} ({}); {charge}",
                limit.name, limit.rate, limit.reason
            ),
        );
    }
    let mut verdict = explanation.verdict.to_owned();
    if verdict == "allowed" {
        verdict += ", while the allowance lasts";
    }
    facts.add("verdict", verdict);
    if let Some(status) = explanation.status
        && let Some(body) = &explanation.reply
    {
        facts.add("reply", format!("{status} {body}"));
    }
    facts.into_text()
}

/// A table of the given fields of JSON objects, or nothing if there are no objects. The first
/// column is headed by `title`, and the others by their fields' names.
pub(super) fn section(
    title: &str,
    fields: &[&str],
    right_aligned: &[usize],
    objects: &Value,
) -> String {
    let objects = items(objects);
    if objects.is_empty() {
        return String::new();
    }
    let mut headings = vec![title.to_uppercase()];
    for field in fields.iter().skip(1) {
        headings.push(field.replace('_', " ").to_uppercase());
    }
    let mut rows = vec![headings];
    for object in objects {
        rows.push(fields.iter().map(|field| text(&object[field])).collect());
    }
    format!("\n{}", table("", right_aligned, rows))
}

/// A JSON value as a table shows it. An array is taken to be a caller's values.
pub(super) fn text(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => text.clone(),
        Value::Number(number) => number.as_u64().map_or_else(|| number.to_string(), grouped),
        Value::Array(values) => caller_name(&values.iter().map(text).collect::<Vec<_>>()),
        other => other.to_string(),
    }
}

pub(super) fn optional(value: &Value) -> Option<String> {
    (!value.is_null()).then(|| text(value))
}

/// A caller's values, as `tidegate inspect` takes them. A limit with an empty `per` has none.
pub(super) fn caller_name(values: &[String]) -> String {
    if values.is_empty() {
        "everyone".into()
    } else {
        let words: Vec<_> = values.iter().map(|value| quoted_if_spaced(value)).collect();
        words.join(" ").trim_end().into()
    }
}

/// So that it can be pasted as one argument.
fn quoted_if_spaced(value: &str) -> Cow<'_, str> {
    match shlex::try_quote(value) {
        Ok(quoted) if value.contains(' ') => quoted,
        _ => value.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn an_unlimited_caller_is_shown_without_counts() {
        let unlimited = json!({ "name": "api", "rate": "unlimited", "caller": [] });
        assert_eq!(
            usage(&unlimited),
            "limit   api (unlimited)\ncaller  everyone\n"
        );
    }

    #[test]
    fn a_section_has_headings_only_if_it_has_rows() {
        let fields = ["caller", "last_refused"];
        assert_eq!(section("who", &fields, &[], &json!([])), "");
        let rows = json!([{ "caller": ["acme", "app"] }]);
        assert_eq!(
            section("who", &fields, &[], &rows),
            "\nWHO       LAST REFUSED\nacme app  -\n"
        );
    }
}
