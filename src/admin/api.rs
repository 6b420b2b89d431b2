//! The operator's API, which the status page and the commands in `cli/operator.rs` call.
//!
//! Arguments are in the query string, and every response is JSON.

use super::Node;
use super::overview::overview;
use super::usage::usage;
use super::why::why;
use crate::address::AddressRange;
use crate::caller::Block;
use crate::clock::{Clock, SECOND, Span, WallTime};
use crate::config::duration;
use crate::observe::timestamp;
use http::Method;
use serde_json::{Value, json};

const MAX_BLOCKS: usize = 10_000;

/// Why a call failed.
#[derive(Debug)]
pub(super) struct ApiError {
    /// The HTTP status of the response.
    pub status: u16,
    /// What went wrong and what to do about it, for the operator.
    pub message: String,
}

impl ApiError {
    pub fn new(status: u16, message: impl Into<String>) -> Self {
        Self {
            status,
            message: message.into(),
        }
    }

    pub fn bad_request(message: impl Into<String>) -> Self {
        Self::new(400, message)
    }
}

type Result<T> = std::result::Result<T, ApiError>;

/// Carries out one call, and gives its JSON. The admin token must have been checked already.
pub(super) async fn handle(
    node: &'static Node,
    method: &Method,
    path: &str,
    query: &str,
) -> Result<String> {
    let query = Query::parse(query);
    let value = match (method.as_str(), path) {
        ("GET", "/api/usage") => {
            return usage(node, query.required("limit")?, query.all("period").next()).await;
        }
        ("GET", "/api/status") => status(node, &query).await,
        ("GET", "/api/inspect") => inspect(node, &query, false).await,
        ("POST", "/api/reset") => inspect(node, &query, true).await,
        ("GET", "/api/why") => why(node, query.required("id")?.trim())
            .ok_or_else(|| ApiError::new(404, "this node remembers no refusal with that id")),
        ("POST", "/api/block") => {
            let span = query.block_duration()?;
            set_block(node, query.address_range()?, span).await
        }
        ("POST", "/api/unblock") => set_block(node, query.address_range()?, Span::ZERO).await,
        (_, "/api/status" | "/api/inspect" | "/api/why" | "/api/usage") => {
            Err(ApiError::new(405, "use GET"))
        }
        (_, "/api/reset" | "/api/block" | "/api/unblock") => Err(ApiError::new(405, "use POST")),
        _ => Err(ApiError::new(404, "there is no such path")),
    };
    Ok(value?.to_string())
}

/// The decoded names and values of a query string, in order.
struct Query(Vec<(String, String)>);

impl Query {
    fn parse(query: &str) -> Self {
        Self(
            form_urlencoded::parse(query.as_bytes())
                .into_owned()
                .collect(),
        )
    }

    fn all(&self, name: &str) -> impl Iterator<Item = &str> {
        let named = self.0.iter().filter(move |(key, _)| key == name);
        named.map(|(_, value)| value.as_str())
    }

    fn required(&self, name: &str) -> Result<&str> {
        let missing = || ApiError::bad_request(format!("add {name}= to the query"));
        self.all(name).next().ok_or_else(missing)
    }

    fn address_range(&self) -> Result<AddressRange> {
        AddressRange::parse(self.required("address")?).map_err(ApiError::bad_request)
    }

    fn block_duration(&self) -> Result<Span> {
        let span = duration(self.required("for")?).map_err(ApiError::bad_request)?;
        if span < SECOND {
            return Err(ApiError::bad_request("a block lasts at least a second"));
        }
        Ok(span)
    }
}

/// The overview ranks every recent caller, so it is built on the blocking pool.
async fn status(node: &'static Node, query: &Query) -> Result<Value> {
    let search = query.all("search").next().map(String::from);
    tokio::task::spawn_blocking(move || overview(node, search.as_deref()))
        .await
        .map_err(|error| ApiError::new(500, error.to_string()))
}

/// A caller's usage of a limit, after resetting it if `reset` is set.
async fn inspect(node: &Node, query: &Query, reset: bool) -> Result<Value> {
    let limit = query.required("limit")?;
    let values: Vec<_> = query.all("value").map(String::from).collect();
    let gate = node.proxy.live().gate.clone();
    let usage = gate
        .inspect(limit, &values, reset, &node.proxy.clock)
        .await
        .map_err(|error| ApiError::bad_request(error.to_string()))?;
    if reset {
        tracing::info!(limit, caller = ?values, "reset by the operator");
    }
    Ok(usage.unwrap_or_else(|| json!({ "name": limit, "rate": "unlimited", "caller": values })))
}

/// Blocks `range` for `span`, or lifts its block if `span` is zero.
async fn set_block(node: &Node, range: AddressRange, span: Span) -> Result<Value> {
    let gate = &node.proxy.live().gate;
    let clock = &node.proxy.clock;
    let blocks = &gate.core.blocks;
    let until = (clock.wall() + span).unix_seconds_rounded_up();
    let is_blocking = !span.is_zero();

    let listed = blocks.list(clock);
    if !is_blocking && !listed.iter().any(|block| block.range == range) {
        let message = format!("{range} is not blocked; name it as `tidegate top` lists it");
        return Err(ApiError::new(404, message));
    }
    if is_blocking && listed.len() >= MAX_BLOCKS {
        let message = format!("there are already {MAX_BLOCKS} blocks; put long lists in `deny`");
        return Err(ApiError::bad_request(message));
    }

    let is_shared = match &gate.services.store {
        Some(store) => store.block(range, span, blocks).await.is_ok(),
        None => false,
    };
    // If the store took the change, the shared blocks in the list are already up to date, and only
    // a local block of the same range is left to remove. Otherwise the change is made locally.
    blocks.edit(clock, |list| {
        list.retain(|block| block.range != range || (is_shared && block.is_shared));
        if is_blocking && !is_shared {
            list.push(Block {
                range,
                until,
                is_shared,
            });
        }
    });

    let action = if is_blocking { "blocked" } else { "unblocked" };
    tracing::info!(%range, "{action} by the operator");
    let scope = match &gate.services.store {
        Some(_) if is_shared => "every node",
        Some(_) => "this node only, since the store is down",
        None => "this node",
    };
    let until = is_blocking.then(|| timestamp(WallTime::from_unix_seconds(until)));
    Ok(json!({ "address": range.to_string(), "until": until, "scope": scope }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeated_argument_is_decoded_in_order_and_a_missing_one_is_named() {
        let query = Query::parse("value=a%2Fb&limit=api&value=c+d");
        assert_eq!(query.all("value").collect::<Vec<_>>(), ["a/b", "c d"]);
        let error = query.required("id").unwrap_err();
        assert_eq!(error.status, 400);
        assert_eq!(error.message, "add id= to the query");
    }

    #[test]
    fn a_block_lasts_at_least_a_second() {
        assert_eq!(Query::parse("for=1s").block_duration().unwrap(), SECOND);
        let error = Query::parse("for=999ms").block_duration().unwrap_err();
        assert_eq!(error.message, "a block lasts at least a second");
    }
}
