//! What one node can be asked. The answers are JSON, since they may come through the store.

use super::{Node, blocks, callers, report, why};
use crate::gate::CounterQuery;
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Clone, Deserialize, Serialize)]
pub(super) enum Question {
    /// The node's state, its totals and its leading callers.
    Summary,
    /// The traffic of these routes in each second, and the totals of these callers.
    Details {
        routes: Vec<String>,
        callers: Vec<Value>,
    },
    /// What became of the request with this id. Null if the node does not know.
    Why(String),
    /// The counters that this text leads to.
    Find(String),
    /// The counters that the query may mean.
    Inspect(CounterQuery),
    /// Empties the one counter that the query names.
    Reset(CounterQuery),
    /// Lifts the node's own block of this range.
    Unblock(String),
}

impl Question {
    /// This node's answer.
    pub async fn answer(self, node: &'static Node) -> Value {
        match self {
            Self::Summary => in_background(move || report::summary(node)).await,
            Self::Details { routes, callers } => {
                in_background(move || report::details(node, &routes, &callers)).await
            }
            Self::Why(id) => why::why(node, &id).into(),
            Self::Find(text) => callers::find_here(node, text).await,
            Self::Inspect(query) => callers::inspect_here(node, query).await,
            Self::Reset(query) => callers::reset_here(node, query).await,
            Self::Unblock(range) => blocks::unblock_here(node, &range).into(),
        }
    }
}

/// Runs work that goes through every recent caller or every key, without stalling the main thread.
pub(super) async fn in_background<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(result) => result,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The runtime is shutting down, and is about to drop this task.
        Err(_) => std::future::pending().await,
    }
}
