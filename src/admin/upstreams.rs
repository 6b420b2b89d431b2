//! How each upstream's servers are doing, for `/api/status`.

use crate::clock::MonoTime;
use crate::proxy::Balancer;
use serde_json::{Value, json};

pub(super) fn upstream_json(upstream: &Balancer, now: MonoTime) -> Value {
    let servers: Vec<_> = upstream
        .health(now)
        .into_iter()
        .map(|(address, healthy)| json!({ "address": address, "healthy": healthy }))
        .collect();
    json!({ "name": upstream.config.name, "servers": servers })
}
