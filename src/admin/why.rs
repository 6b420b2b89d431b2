//! The body of `/api/why`: what became of a recent request.

use super::Node;
use crate::caller::Caller;
use crate::clock::{Clock, SECOND, WallTime};
use crate::config::{Limit, Per};
use crate::gate::Gate;
use crate::observe::{Failure, Reason, RefusingLimit, timestamp};
use crate::reply::{Cause, UpstreamError};
use serde_json::{Value, json};

/// Explains the recent refusal or failure of the request with this id.
pub(super) fn why(node: &Node, request_id: &str) -> Option<Value> {
    let gate = &node.proxy.live().gate;
    let clock = &node.proxy.clock;
    let refusal = gate.core.activity.refusal(request_id, clock)?;
    let [method, path, route] = refusal.request();
    let caller = &refusal.caller;
    let time = clock.wall().saturating_sub(clock.now().since(refusal.at));
    let mut response = json!({
        "request_id": request_id,
        "verdict": "refused",
        "time": timestamp(time),
        "method": method,
        "path": path,
        "route": route,
        "address": caller.address.to_string(),
        "identity": caller.identity.as_ref().ok().map(|identity| identity.label()),
    });
    let reason = match &refusal.reason {
        Reason::Failed(failure, status) => {
            response["verdict"] = "failed".into();
            response["status"] = (*status).into();
            for (name, value) in failure.members() {
                response[name] = value;
            }
            response["reason"] = describe_failure(failure, *status).into();
            return Some(response);
        }
        Reason::Limit(limit) => {
            add_limit(&mut response, gate, limit, caller, time);
            return Some(response);
        }
        Reason::Denied => "the address is denied or blocked".into(),
        Reason::RouteReply => "the request matched a route that has a `reply`".into(),
        Reason::Unauthorized => match &caller.identity {
            Err(reason) => format!(
                "the route requires a credential, and {}",
                reason.description()
            ),
            Ok(_) => "the route requires a credential that has an account".to_owned(),
        },
    };
    response["reason"] = reason.into();
    response["lifts_at"] = match refusal.reason {
        Reason::Denied => end_of_block(gate, caller, clock).map(timestamp).into(),
        _ => Value::Null,
    };
    Some(response)
}

/// When the blocks that now cover the caller end. `deny` never does.
fn end_of_block(gate: &Gate, caller: &Caller, clock: &impl Clock) -> Option<WallTime> {
    if gate.policy.server.deny.contains(caller.address) {
        return None;
    }
    let block = gate.core.blocks.last_to_end(caller.address, clock)?;
    Some(WallTime::from_unix_seconds(block.until))
}

fn add_limit(
    response: &mut Value,
    gate: &Gate,
    refusing: &RefusingLimit,
    caller: &Caller,
    time: WallTime,
) {
    // A reload may have removed the limit since the refusal.
    let limit = gate
        .limits_by_id()
        .find(|(id, _)| *id == refusing.id)
        .map(|(_, limit)| limit);
    let name = limit.map_or("(since removed)", |limit| &limit.name);
    let label = &refusing.counter_label;
    let anonymous = label.is_anonymous.then(|| why_anonymous(caller, limit));
    let lifts_at = refusing.retry_after.map(|wait| time + wait * SECOND);
    response["reason"] = describe_limit(name, refusing).into();
    response["limit"] = name.into();
    response["caller"] = limit.map(|limit| label.values(limit)).into();
    response["as"] = limit.map(|limit| label.kind(limit)).into();
    response["retry_after"] = refusing.retry_after.into();
    response["lifts_at"] = lifts_at.map(timestamp).into();
    response["anonymous"] = anonymous.into();
}

fn describe_limit(name: &str, refusing: &RefusingLimit) -> String {
    if refusing.is_banned {
        return format!(
            "the limit {name} had banned the caller, for asking again before its wait was over"
        );
    }
    let usage = &refusing.shown.usage;
    let mut allowance = Vec::new();
    refusing.shown.put_allowance(&mut allowance);
    let mut allowance = String::from_utf8_lossy_owned(allowance);
    if usage.limit != usage.count {
        allowance += &format!(", in bursts of {}", usage.limit);
    }
    if let Some(renewal) = &refusing.shown.renewal {
        allowance += &format!(", and renews at {}", renewal.at);
    }
    format!(
        "the limit {name} allows {allowance}; {} were left, and the request cost {}",
        usage.remaining, refusing.cost
    )
}

fn describe_failure(failure: &Failure, status: u16) -> String {
    let Some(forwarding) = &failure.forwarding else {
        return format!("{}; the caller got {status}", failure.cause);
    };
    let upstream = format!("the upstream {}", forwarding.upstream);
    let subject = match &forwarding.server {
        Some(server) => format!("the server {server} of {upstream}"),
        None => upstream,
    };
    let mut clauses = vec![match failure.cause {
        Cause::Upstream(error) => format!("{subject} {}", error.predicate()),
        own => format!("{own}, on the way to {subject}"),
    }];
    for (server, error) in &forwarding.tried {
        clauses.push(format!("before that, {server} {}", error.predicate()));
    }
    if forwarding.is_all_unhealthy {
        clauses.push("no server was passing its health check".into());
    }
    let is_cut = matches!(
        failure.cause,
        Cause::Upstream(UpstreamError::BodyCut | UpstreamError::BodyTimeout)
    );
    let part = if is_cut { "part of a " } else { "" };
    clauses.push(format!("the caller got {part}{status}"));
    clauses.join("; ")
}

fn why_anonymous(caller: &Caller, limit: Option<&Limit>) -> &'static str {
    match &caller.identity {
        Err(reason) if limit.is_none_or(Limit::needs_identity) => reason.description(),
        _ if limit.is_some_and(|limit| limit.per == [Per::Crawler]) => {
            "it named no crawler, or was an impostor"
        }
        _ => "it lacked a value that the limit counts by",
    }
}
