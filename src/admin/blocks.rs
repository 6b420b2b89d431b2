//! `/api/block`, `/api/unblock` and `/api/unban`. Each response says how far the change reached.

use super::Node;
use super::api::ApiError;
use super::fleet::ask_all;
use super::question::Question;
use crate::address::AddressRange;
use crate::caller::{BanId, Block};
use crate::clock::{Clock, Span, WallTime};
use crate::observe::timestamp;
use serde_json::{Value, json};

const MAX_BLOCKS: usize = 10_000;
const EVERY_NODE: &str = "every node";
const THIS_NODE: &str = "this node";
const NOT_SHARED: &str = "this node only, since the store did not take the change";

pub(super) async fn block(node: &Node, range: AddressRange, span: Span) -> Result<Value, ApiError> {
    let gate = &node.proxy.live().gate;
    let clock = &node.proxy.clock;
    let blocks = &gate.core.blocks;
    if blocks.list(clock).len() >= MAX_BLOCKS {
        let message = format!("there are already {MAX_BLOCKS} blocks; put long lists in `deny`");
        return Err(ApiError::bad_request(message));
    }
    let until = (clock.wall() + span).unix_seconds_rounded_up();
    let scope = match &gate.services.store {
        Some(store) if store.block(range, span, blocks).await.is_ok() => EVERY_NODE,
        Some(_) => NOT_SHARED,
        None => THIS_NODE,
    };
    // What the store has taken is in the list already.
    let is_shared = scope == EVERY_NODE;
    blocks.edit(clock, |list| {
        list.retain(|block| block.range != range || (is_shared && block.is_shared));
        if !is_shared {
            list.push(Block {
                range,
                until,
                is_shared,
            });
        }
    });
    tracing::info!(%range, "blocked by the operator");
    let until = timestamp(WallTime::from_unix_seconds(until));
    Ok(json!({
        "address": range.to_string(),
        "until": until,
        "scope": scope,
        "complete": scope != NOT_SHARED,
    }))
}

/// Lifts the block in the store, and on each node that has one of its own.
pub(super) async fn unblock(node: &'static Node, range: AddressRange) -> Result<Value, ApiError> {
    let gate = &node.proxy.live().gate;
    let clock = &node.proxy.clock;
    let blocks = &gate.core.blocks;
    let is_listed_as_shared = |block: &Block| block.range == range && block.is_shared;
    let was_listed = blocks.list(clock).iter().any(is_listed_as_shared);
    let was_in_store = match &gate.services.store {
        Some(store) => store.block(range, Span::ZERO, blocks).await,
        None => Ok(false),
    };
    // This node may not yet have heard of a block that another has just made.
    let was_shared = was_listed || was_in_store == Ok(true);
    let is_left_in_store = was_listed && was_in_store.is_err();
    blocks.edit(clock, |list| {
        list.retain(|block| !is_listed_as_shared(block))
    });
    let answers = ask_all(node, Question::Unblock(range.to_string())).await;
    if !was_shared && !answers.list.iter().any(|answer| answer.body == true) {
        let message = format!("{range} is not blocked; name it as `tidegate top` lists it");
        return Err(ApiError::not_found(message, &answers));
    }
    tracing::info!(%range, "unblocked by the operator");
    let gap = answers.gap();
    let scope = match (&answers.reach, &gap) {
        _ if is_left_in_store => format!("{NOT_SHARED}; the block returns when the store does"),
        (None, _) => THIS_NODE.into(),
        (Some(_), None) => EVERY_NODE.into(),
        (Some(_), Some(gap)) => format!("the nodes that answered; {gap}"),
    };
    Ok(json!({
        "address": range.to_string(),
        "until": null,
        "scope": scope,
        "complete": !is_left_in_store && gap.is_none(),
    }))
}

/// Lifts a block that only this node has. Says whether there was one.
pub(super) fn unblock_here(node: &Node, range: &str) -> bool {
    let range = AddressRange::parse(range).ok();
    let is_meant = |block: &mut Block| Some(block.range) == range && !block.is_shared;
    let blocks = &node.proxy.live().gate.core.blocks;
    blocks.edit(&node.proxy.clock, |list| {
        list.extract_if(.., is_meant).count() > 0
    })
}

/// Ends a ban, and leaves the caller's counter as it is.
pub(super) fn unban(node: &Node, id: &str) -> Result<Value, ApiError> {
    let gate = &node.proxy.live().gate;
    let id: Option<BanId> = serde_json::from_value(id.into()).ok();
    let Some(ban) = id.and_then(|id| gate.lift_ban_by_id(id, &node.proxy.clock)) else {
        return Err(ApiError::new(404, "no ban with that id is in force"));
    };
    tracing::info!(limit = ban.limit, caller = ?ban.caller, "ban lifted by the operator");
    let (scope, is_complete) = match &gate.services.store {
        Some(store) if store.is_up() => (EVERY_NODE, true),
        Some(_) => ("this node, and the others when the store is back", false),
        None => (THIS_NODE, true),
    };
    Ok(json!({ "limit": ban.limit, "caller": ban.caller, "scope": scope, "complete": is_complete }))
}
