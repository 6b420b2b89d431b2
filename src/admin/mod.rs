//! The admin listener.
//!
//! It always serves `/metrics`, `/healthz` and `/readyz`. If the configuration has an admin token,
//! it also serves the status page, and the operator's API to requests that carry the token.

mod api;
mod blocks;
mod callers;
mod fleet;
mod merge;
mod node;
mod overview;
mod page;
mod question;
mod report;
mod serve;
mod upstreams;
mod usage;
mod why;

pub(crate) use fleet::{answer_forever, leave as leave_fleet};
pub(crate) use merge::items;
pub(crate) use node::Node;
pub(crate) use serve::{respond, serve_http};

use crate::caller::digest;
use crate::clock::{Clock, WallTime};
use crate::observe::Gauges;
use crate::proxy::{Acceptor, Listening, Live};
use crate::sources::FeedStatus;
use async_trait::async_trait;
use http::{HeaderMap, HeaderValue, Response, header};
use pingora::apps::http_app::ServeHttp;
use pingora::http::RequestHeader;
use pingora::protocols::http::ServerSession;
use serde_json::json;
use std::collections::BTreeMap;
use std::time::Duration;
use subtle::ConstantTimeEq;

/// Serves the admin listener on the current runtime, until the process ends.
pub(crate) fn serve(listener: Listening, node: &'static Node) -> std::io::Result<()> {
    serve_http(listener, Admin { node })
}

struct Admin {
    node: &'static Node,
}

#[async_trait]
impl ServeHttp for Admin {
    async fn response(&self, session: &mut ServerSession) -> Response<Vec<u8>> {
        let request = session.req_header();
        match request.uri.path() {
            "/healthz" => respond(200, "text/plain", "ok\n"),
            "/readyz" => readiness_response(self.node),
            "/metrics" => metrics_response(self.node).await,
            _ => operator_response(self.node, request).await,
        }
    }
}

fn readiness_response(node: &Node) -> Response<Vec<u8>> {
    if !node.is_ready() {
        return respond(503, "text/plain", "stopping\n");
    }
    match node.proxy.live().gate.policy.awaited_source() {
        Some(remote) => respond(
            503,
            "text/plain",
            format!("waiting for {}\n", remote.name()),
        ),
        None => respond(200, "text/plain", "ready\n"),
    }
}

/// Responds to a request for the status page or the API.
async fn operator_response(node: &'static Node, request: &RequestHeader) -> Response<Vec<u8>> {
    let live = node.proxy.live();
    let tokens = &live.gate.policy.server.admin_tokens;
    if tokens.is_empty() {
        let message = "the operator's API and page are off: set `admin_token_file` under [server]";
        return error_response(404, message);
    }
    let path = request.uri.path();
    if let Some(file) = page::file(path) {
        return file;
    }
    if !tokens
        .iter()
        .any(|token| has_bearer_token(&request.headers, &token.0))
    {
        // A browser cannot send the token when it first loads the page. The page holds no data, so
        // it is served anyway, and asks for the token itself.
        let mut response = if path == "/" {
            page::response(401)
        } else {
            error_response(401, "send the admin token, as Authorization: Bearer TOKEN")
        };
        let challenge = HeaderValue::from_static("Bearer");
        response
            .headers_mut()
            .insert(header::WWW_AUTHENTICATE, challenge);
        return response;
    }
    if path == "/" {
        return page::response(200);
    }
    let query = request.uri.query().unwrap_or_default();
    match api::handle(node, &request.method, path, query).await {
        Ok(json) => respond(200, "application/json", json + "\n"),
        Err(error) => error_response(error.status, &error.message),
    }
}

/// Compares hashes in constant time, so that timing reveals neither the token nor its length.
fn has_bearer_token(headers: &HeaderMap, token: &str) -> bool {
    let given = bearer_token(headers).unwrap_or_default();
    digest(given).ct_eq(&digest(token.as_bytes())).into()
}

fn bearer_token(headers: &HeaderMap) -> Option<&[u8]> {
    const SCHEME: &[u8] = b"bearer ";
    let value = headers.get(header::AUTHORIZATION)?.as_bytes();
    let (scheme, token) = value.split_at_checked(SCHEME.len())?;
    scheme.eq_ignore_ascii_case(SCHEME).then_some(token)
}

fn error_response(status: u16, message: &str) -> Response<Vec<u8>> {
    let body = json!({ "error": message });
    respond(status, "application/json", format!("{body}\n"))
}

/// Counting the live keys walks the counter table, so a scrape runs on the blocking pool.
async fn metrics_response(node: &'static Node) -> Response<Vec<u8>> {
    let render = move || {
        let live = node.proxy.live();
        live.gate.core.metrics.render(&gauges(node, &live))
    };
    match tokio::task::spawn_blocking(render).await {
        Ok(Ok(text)) => respond(200, prometheus::TEXT_FORMAT, text),
        Ok(Err(error)) => respond(500, "text/plain", format!("{error}\n")),
        // The panic has been printed already, and this path needs no token, so it is not quoted.
        Err(_) => respond(500, "text/plain", ""),
    }
}

fn gauges(node: &Node, live: &Live) -> Gauges {
    let now = node.proxy.clock.now();
    let wall = node.proxy.clock.wall();
    let billing = live.gate.services.billing.as_ref();
    let counters = &live.gate.core.counters;
    let bans = live.gate.bans_in_force(&node.proxy.clock);
    let config_ok = node.status().error.is_none();
    let mut healthy_servers = Vec::new();
    for upstream in &live.upstreams {
        let servers = upstream.health(now);
        let in_use = servers
            .iter()
            .filter(|server| server.is_healthy != Some(false));
        healthy_servers.push((upstream.config.name.clone(), in_use.count()));
    }
    Gauges {
        connections: node.proxy.connections(),
        held_bytes: node.proxy.held_bytes(),
        banned: bans.iter().filter(|ban| !ban.shadow).count(),
        keys: counters.live(now),
        keys_evicted: counters.evicted(),
        config_ok,
        store_up: live.gate.services.store.as_ref().map(|store| store.is_up()),
        healthy_servers,
        certificate_expiries: certificate_expiries(live),
        sources: node
            .sources()
            .into_iter()
            .map(|source| source_gauges(source, wall))
            .collect(),
        events_waiting: billing.map_or(0, |billing| billing.events.waiting()),
    }
}

fn source_gauges(source: FeedStatus, now: WallTime) -> (String, f64, bool) {
    let age = source
        .confirmed
        .map(|time| Duration::from(now.since(time)).as_secs_f64());
    (
        source.name,
        age.unwrap_or(f64::INFINITY),
        source.error.is_none(),
    )
}

/// For each name, the earliest expiry among the certificates of all listeners.
fn certificate_expiries(live: &Live) -> BTreeMap<String, u64> {
    let acceptors = live.listeners.iter().flat_map(|listener| &listener.tls);
    let mut expiries = BTreeMap::new();
    for (name, time) in acceptors.flat_map(Acceptor::expiries) {
        let earliest = expiries.entry(name).or_insert(u64::MAX);
        *earliest = (*earliest).min(time.max(0) as u64);
    }
    expiries
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_accepted(authorization: &'static str) -> bool {
        let mut headers = HeaderMap::new();
        headers.insert(
            header::AUTHORIZATION,
            HeaderValue::from_static(authorization),
        );
        has_bearer_token(&headers, "secret")
    }

    #[test]
    fn only_the_exact_token_under_the_bearer_scheme_is_accepted() {
        assert!(is_accepted("Bearer secret"));
        assert!(is_accepted("bEARER secret"));
        for wrong in [
            "Bearer Secret",
            "Bearer secret2",
            "Bearer ",
            "Digest secret",
            "secret",
        ] {
            assert!(!is_accepted(wrong), "{wrong}");
        }
        assert!(!has_bearer_token(&HeaderMap::new(), "secret"));
    }
}
