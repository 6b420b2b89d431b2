//! How nodes ask each other questions. They may have no route to one another, so all goes through
//! the store.
//!
//! | Key under `PREFIX{fleet}:1:` | A sorted set of |
//! |---|---|
//! | `nodes` | each node, scored by when it last looked for questions |
//! | `questions` | the questions of the last few seconds, scored by when each was asked |
//! | `answers:ID` | the answers to one question, in order of arrival |
//!
//! The mailbox has a connection of its own, so that no request waits behind a long answer, and its
//! failures do not count against the store.

use super::Store;
use super::dial::BACKGROUND_TIMEOUT;
use super::link::{Link, Target};
use crate::lock;
use anyhow::{Context, Result};
use redis::{Cmd, FromRedisValue};
use std::sync::Arc;
use std::time::Duration;

/// A node that has been silent for this long is no longer counted as part of the fleet.
const FORGET_NODE_AFTER: Duration = Duration::from_mins(10);
/// Nobody waits this long for an answer. So a node that wakes up later does not act on the question.
const QUESTION_LIFETIME: Duration = Duration::from_secs(2);

/// Every script begins with this. Times are microseconds on the store's clock.
const PRELUDE: &str = "
local function whole(number) return string.format('%.0f', number) end
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
";

/// `ARGV` holds the node, the time of its last look or 0, and the lifetimes of nodes and questions.
/// At its first look, a node replaces an earlier process of the same name.
const LOOK: &str = "
if ARGV[2] == '0' then
  for _, node in ipairs(redis.call('ZRANGE', KEYS[1], 0, -1)) do
    if node:match(' .*') == ARGV[1]:match(' .*') then redis.call('ZREM', KEYS[1], node) end
  end
end
redis.call('ZADD', KEYS[1], whole(now), ARGV[1])
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', whole(now - ARGV[3] * 1000))
redis.call('PEXPIRE', KEYS[1], ARGV[3])
local since = math.max(ARGV[2], now - ARGV[4] * 1000)
return { now, redis.call('ZRANGEBYSCORE', KEYS[2], '(' .. whole(since), whole(now)) }";

/// `ARGV` holds the question and its lifetime. The response is each node, with the milliseconds since
/// its last look.
const ASK: &str = "
redis.call('ZREMRANGEBYSCORE', KEYS[2], '-inf', whole(now - ARGV[2] * 1000))
redis.call('ZADD', KEYS[2], whole(now), ARGV[1])
redis.call('PEXPIRE', KEYS[2], ARGV[2])
local nodes = redis.call('ZRANGE', KEYS[1], 0, -1, 'WITHSCORES')
for i = 2, #nodes, 2 do nodes[i] = math.max(0, math.floor((now - nodes[i]) / 1000)) end
return nodes";

/// `ARGV` holds the answer and its lifetime.
const ANSWER: &str = "
redis.call('ZADD', KEYS[1], redis.call('ZCARD', KEYS[1]), ARGV[1])
return redis.call('PEXPIRE', KEYS[1], ARGV[2])";

/// The mailbox's connection, and the servers that it was opened to.
pub(super) type MailboxLink = Option<(Arc<Target>, Link)>;

/// When a node last looked for questions, on the store's clock.
#[derive(Default)]
pub(crate) struct LastLook(u64);

impl Store {
    /// Shows that `node` is alive, and gives the questions that are new to it. A node is an id, a
    /// space and a name.
    pub(crate) async fn look_for_questions(
        &self,
        node: &str,
        last: &mut LastLook,
    ) -> Result<Vec<String>> {
        let mut call = self.mailbox_script(LOOK, &["nodes", "questions"]);
        call.arg(node).arg(last.0);
        call.arg(FORGET_NODE_AFTER.as_millis() as u64);
        call.arg(QUESTION_LIFETIME.as_millis() as u64);
        let (now, questions) = self.call_mailbox(&call).await?;
        last.0 = now;
        Ok(questions)
    }

    /// Posts a question. Gives every node, with how long it has been silent.
    pub(crate) async fn post_question(&self, question: &str) -> Result<Vec<(String, Duration)>> {
        let mut call = self.mailbox_script(ASK, &["nodes", "questions"]);
        call.arg(question).arg(QUESTION_LIFETIME.as_millis() as u64);
        let nodes: Vec<(String, u64)> = self.call_mailbox(&call).await?;
        let with_silence = |(node, milliseconds)| (node, Duration::from_millis(milliseconds));
        Ok(nodes.into_iter().map(with_silence).collect())
    }

    /// Posts an answer to the question with this id.
    pub(crate) async fn post_answer(&self, id: &str, answer: &str) -> Result<()> {
        let mut call = self.mailbox_script(ANSWER, &[&format!("answers:{id}")]);
        call.arg(answer).arg(QUESTION_LIFETIME.as_millis() as u64);
        self.call_mailbox(&call).await
    }

    /// The answers to a question, without the first `skipped`.
    pub(crate) async fn read_answers(&self, id: &str, skipped: usize) -> Result<Vec<String>> {
        let mut call = redis::cmd("ZRANGE");
        call.arg(self.mailbox_key(&format!("answers:{id}")));
        self.call_mailbox(call.arg(skipped).arg(-1)).await
    }

    /// Takes a node off the list, so that the others do not report it as silent.
    pub(crate) async fn remove_node(&self, node: &str) -> Result<()> {
        let mut call = redis::cmd("ZREM");
        call.arg(self.mailbox_key("nodes")).arg(node);
        self.call_mailbox(&call).await
    }

    fn mailbox_key(&self, name: &str) -> String {
        format!("{}{{fleet}}:1:{name}", self.config.prefix)
    }

    fn mailbox_script(&self, script: &str, keys: &[&str]) -> Cmd {
        let mut call = redis::cmd("EVAL");
        call.arg([PRELUDE, script].concat()).arg(keys.len());
        for key in keys {
            call.arg(self.mailbox_key(key));
        }
        call
    }

    async fn call_mailbox<T: FromRedisValue>(&self, call: &Cmd) -> Result<T> {
        let target = self.target.load_full().filter(|_| self.is_up());
        let target = target.context("the store is down")?;
        let exchange = async { self.mailbox_link(target).await?.send(call).await };
        let response = tokio::time::timeout(BACKGROUND_TIMEOUT, exchange).await;
        if !matches!(response, Ok(Ok(_))) {
            *lock(&self.mailbox_link) = None;
        }
        let response = response.ok().context("the store does not respond")?;
        Ok(redis::from_redis_value(
            response.context("the store failed")?,
        )?)
    }

    /// The open connection, or a new one if it broke or the store has moved.
    async fn mailbox_link(&self, target: Arc<Target>) -> redis::RedisResult<Link> {
        if let Some((opened_to, link)) = &*lock(&self.mailbox_link)
            && Arc::ptr_eq(opened_to, &target)
        {
            return Ok(link.clone());
        }
        let link = Target::clone(&target).connect().await?;
        *lock(&self.mailbox_link) = Some((target, link.clone()));
        Ok(link)
    }
}
