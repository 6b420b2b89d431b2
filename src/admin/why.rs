//! The body of `/api/why`: what became of a recent request.

use super::Node;
use crate::caller::Caller;
use crate::clock::Clock;
use crate::config::Limit;
use crate::observe::{Cause, timestamp};
use serde_json::{Value, json};

/// Explains the recent refusal of the request with this id.
pub(super) fn why(node: &Node, request_id: &str) -> Option<Value> {
    let gate = &node.proxy.live().gate;
    let clock = &node.proxy.clock;
    let refusal = gate.core.activity.refusal(request_id, clock)?;
    let [method, path, route] = refusal.request();
    let age = clock.now().since(refusal.at);
    let identity = refusal.caller.identity.as_ref().ok();
    let mut response = json!({
        "request_id": request_id,
        "time": timestamp(clock.wall().saturating_sub(age)),
        "method": method,
        "path": path,
        "route": route,
        "address": refusal.caller.address.to_string(),
        "identity": identity.map(|identity| identity.label()),
        "reason": "the address is denied or blocked",
    });
    if let (true, Err(reason)) = (refusal.is_unauthorized, &refusal.caller.identity) {
        response["reason"] = format!(
            "the route requires a credential, and {}",
            reason.description()
        )
        .into();
    }
    if refusal.is_by_route {
        response["reason"] = "the request matched a route that has a `reply`".into();
    }
    let Some(cause) = &refusal.cause else {
        return Some(response);
    };
    // A reload may have removed the limit since the refusal.
    let limit = gate
        .limits_by_id()
        .find(|(id, _)| *id == cause.limit)
        .map(|(_, limit)| limit);
    let name = limit.map_or("(since removed)", |limit| &limit.name);
    let label = &cause.counter_label;
    let anonymous = label
        .is_anonymous
        .then(|| why_anonymous(&refusal.caller, limit));
    response["reason"] = if refusal.is_banned {
        format!("the limit {name} had banned the caller, for asking again before its wait was over")
            .into()
    } else {
        describe_cause(name, cause).into()
    };
    response["limit"] = name.into();
    response["caller"] = limit.map(|limit| label.values(limit)).into();
    response["retry_after"] = cause.retry_after.into();
    response["anonymous"] = anonymous.into();
    Some(response)
}

fn describe_cause(limit_name: &str, cause: &Cause) -> String {
    let usage = &cause.usage;
    let count = usage.count;
    let allowance = match usage.window {
        0 => format!("{count} at once"),
        window if usage.limit == count => format!("{count} in {window} s"),
        window => format!("{count} in {window} s, in bursts of {}", usage.limit),
    };
    format!(
        "the limit {limit_name} allows {allowance}; {} were left, and the request cost {}",
        usage.remaining, cause.cost
    )
}

fn why_anonymous(caller: &Caller, limit: Option<&Limit>) -> &'static str {
    match &caller.identity {
        Err(reason) if limit.is_none_or(Limit::needs_identity) => reason.description(),
        _ => "it lacked a value that the limit counts by",
    }
}
