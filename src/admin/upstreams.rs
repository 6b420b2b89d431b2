//! How each upstream's servers are doing, for `/api/status`.

use crate::clock::MonoTime;
use crate::observe::timestamp;
use crate::proxy::{Balancer, LastError};
use crate::reply::{Cause, UpstreamError};
use serde_json::{Value, json};

pub(super) fn upstream_json(upstream: &Balancer, now: MonoTime) -> Value {
    let mut servers = Vec::new();
    for server in upstream.health(now) {
        servers.push(json!({
            "address": server.address,
            "healthy": server.is_healthy,
            "recent_errors": server.recent_errors,
            "last_error": server.last_error.map(error_json),
        }));
    }
    json!({ "name": upstream.config.name, "servers": servers })
}

fn error_json(last: LastError) -> Value {
    let cause = match (last.is_of_check, last.error) {
        (true, UpstreamError::Status) => "it responded to a health check with an error".into(),
        // A check has a timeout of its own.
        (true, UpstreamError::ResponseTimeout) => "it did not respond to a health check".into(),
        (_, error) => Cause::Upstream(error).to_string(),
    };
    json!({ "time": timestamp(last.time), "cause": cause })
}
