//! Calls of the script: gathering a worker's charges into one, and judging what comes back.

use super::Store;
use super::entry::{ANSWER_BYTES, Answer, Entry, Failure, Operation};
use super::link::PATIENCE;
use crate::clock::{Clock, Nanos, SECOND};
use crate::config::Topology;
use crate::lock;
use crate::observe::{stripe, warn_rarely};
use bytes::Bytes;
use redis::{ErrorKind, RedisError, RedisResult, ServerErrorKind, Value};
use std::fmt::Display;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;
use tokio::sync::oneshot;
use tokio::time::error::Elapsed;
use tokio::time::{Instant, timeout, timeout_at};

pub(super) const SCRIPT: &str = include_str!("counters.lua");
static SCRIPT_HASH: LazyLock<String> = LazyLock::new(|| redis::Script::new(SCRIPT).get_hash().into());

/// These many failures, each within [`FAILURES_WITHIN`] of the last, and the store counts as down.
const FAILURES_TO_GIVE_UP: u32 = 3;
const FAILURES_WITHIN: Nanos = 2 * SECOND;
/// The store serves nobody else during a call, so one holds about this many counters at most.
const MOST_GATHERED: usize = 128;
/// A distant or slow store is not worth waiting a whole round trip for.
const LONGEST_GATHERING: Duration = Duration::from_millis(1);

const TOO_SLOW: &str = "it did not answer in time";

/// Each operation's answer, end to end.
type Answers = Result<Bytes, Failure>;

#[derive(Default)]
pub(super) struct Call {
    names: Vec<Arc<str>>,
    operations: Vec<u8>,
}

impl Call {
    fn push(&mut self, entry: &Entry, operation: Operation, goes_on: bool) {
        self.names.push(entry.name.clone());
        entry.pack(operation, goes_on, &mut self.operations);
    }

    fn command(&self, verb: &str, script: &str) -> redis::Cmd {
        let mut command = redis::Cmd::with_capacity(4 + self.names.len(), 64 + 2 * self.operations.len());
        command.arg(verb).arg(script).arg(self.names.len());
        self.names.iter().for_each(|name| _ = command.arg(&**name));
        command.arg(&self.operations[..]);
        command
    }
}

/// Operations that do not depend on each other.
impl<'a> FromIterator<(&'a Entry, Operation)> for Call {
    fn from_iter<I: IntoIterator<Item = (&'a Entry, Operation)>>(operations: I) -> Self {
        let mut call = Self::default();
        operations.into_iter().for_each(|(entry, operation)| call.push(entry, operation, false));
        call
    }
}

/// Charges that will go in one call, and for each request, how many are its own.
#[derive(Default)]
struct Gathered {
    call: Call,
    requests: Vec<(usize, oneshot::Sender<Answers>)>,
}

/// One worker's charges, on their way to the store.
#[derive(Default)]
pub(super) struct Outbox {
    gathered: Mutex<Gathered>,
    /// Held during a call.
    turn: tokio::sync::Mutex<()>,
}

impl Store {
    /// Charges one request's entries, all or nothing.
    ///
    /// Most of a call's cost does not depend on its size. So while one call is under way, the
    /// charges that come up are gathered for the next.
    pub(super) async fn ask(self: &Arc<Self>, entries: &[&mut Entry]) -> Answers {
        let (sender, answers) = oneshot::channel();
        {
            let mut gathered = lock(&self.outboxes.own().gathered);
            for (place, entry) in entries.iter().enumerate() {
                gathered.call.push(entry, Operation::Charge, place + 1 < entries.len());
            }
            gathered.requests.push((entries.len(), sender));
            // A call reaches only one slot of a Cluster. A place must be taken before a hang-up can free it.
            let goes_at_once = self.config.topology == Topology::Cluster
                || entries.iter().any(|entry| entry.is_concurrent())
                || gathered.call.names.len() >= MOST_GATHERED;
            if goes_at_once {
                self.spawn(self.clone().send_gathered(std::mem::take(&mut gathered), self.deadline()));
            } else if gathered.requests.len() == 1 {
                self.spawn(self.clone().send_in_turn());
            }
        }
        answers.await.unwrap_or(Err(Failure::Unanswered))
    }

    /// Both within one timeout.
    pub(super) async fn pay_and_ask(self: &Arc<Self>, entries: &[&mut Entry]) -> Answers {
        let deadline = self.deadline();
        let paid = timeout_at(deadline, self.pay_before(entries)).await;
        paid.unwrap_or_else(|_| Err(self.failed(Failure::NotSent, &TOO_SLOW)))?;
        timeout_at(deadline, self.ask(entries)).await.unwrap_or(Err(Failure::Unanswered))
    }

    fn deadline(&self) -> Instant {
        Instant::now() + Duration::from_nanos(self.config.timeout)
    }

    async fn send_in_turn(self: Arc<Self>) {
        let (deadline, outbox) = (self.deadline(), self.outboxes.own());
        let _turn = timeout(LONGEST_GATHERING, outbox.turn.lock()).await;
        let gathered = std::mem::take(&mut *lock(&outbox.gathered));
        if !gathered.requests.is_empty() {
            self.clone().send_gathered(gathered, deadline).await;
        }
    }

    async fn send_gathered(self: Arc<Self>, Gathered { call, requests }: Gathered, deadline: Instant) {
        let mut answers = self.run_until(call, deadline).await;
        for (count, request) in requests {
            let own = answers.as_mut().map(|rest| rest.split_to(count * ANSWER_BYTES));
            // Its caller may have hung up.
            let _ = request.send(own.map_err(|failure| *failure));
        }
    }

    pub(super) async fn run_one(&self, entry: &Entry, operation: Operation) -> Result<Answer, Failure> {
        self.run(Call::from_iter([(entry, operation)])).await.and_then(|packed| entry.unpack(&packed))
    }

    /// For work that no request waits for.
    pub(super) async fn run(&self, call: Call) -> Answers {
        self.run_until(call, Instant::now() + PATIENCE).await
    }

    /// One round trip, or two if the store has forgotten the script.
    async fn run_until(&self, call: Call, deadline: Instant) -> Answers {
        let links = self.links.load_full().ok_or(Failure::NotSent)?;
        let link = &links[stripe() % links.len()];
        let exchange = async {
            match link.send(&call.command("EVALSHA", &SCRIPT_HASH)).await {
                Err(error) if error.kind() == ErrorKind::Server(ServerErrorKind::NoScript) => {
                    link.send(&call.command("EVAL", SCRIPT)).await
                }
                answer => answer,
            }
        };
        match self.judge(timeout_at(deadline, exchange).await)? {
            Value::BulkString(packed) if packed.len() == call.names.len() * ANSWER_BYTES => Ok(packed.into()),
            _ => Err(self.failed(Failure::Unanswered, &"its answer makes no sense")),
        }
    }

    pub(super) async fn send(&self, command: &redis::Cmd) -> Result<Value, Failure> {
        let links = self.links.load_full().ok_or(Failure::NotSent)?;
        self.judge(timeout(PATIENCE, links[0].send(command)).await)
    }

    pub(super) fn judge<T>(&self, answer: Result<RedisResult<T>, Elapsed>) -> Result<T, Failure> {
        self.metrics.store_calls.add(usize::from(!matches!(answer, Ok(Ok(_)))), 1);
        match answer {
            Ok(Ok(value)) => Ok(value),
            // One slot is moving, which says nothing of the rest.
            Ok(Err(error)) if matches!(error.code(), Some("TRYAGAIN" | "ASK" | "MOVED")) => Err(Failure::NotSent),
            // A Cluster's client connects again by itself.
            Ok(Err(error)) if error.is_connection_dropped() && self.config.topology != Topology::Cluster => {
                self.go_down(&error);
                self.was_cut.notify_one();
                Err(Failure::Unanswered)
            }
            Ok(Err(error)) => Err(self.failed(failure_of(&error), &error)),
            Err(_) => Err(self.failed(Failure::Unanswered, &TOO_SLOW)),
        }
    }

    fn failed(&self, failure: Failure, cause: &dyn Display) -> Failure {
        let (now, mut failures) = (self.clock.now(), lock(&self.failures));
        *failures = (if now < failures.1 + FAILURES_WITHIN { failures.0.saturating_add(1) } else { 1 }, now);
        match failures.0 {
            FAILURES_TO_GIVE_UP.. => self.go_down(cause),
            _ => warn_rarely!("a call to the store failed, so `on_failure` applies to it: {cause}"),
        }
        failure
    }

    pub(super) fn go_down(&self, cause: &dyn Display) {
        self.is_up.store(false, Relaxed);
        self.links.store(None);
        warn_rarely!("the store is down, so `on_failure` applies: {cause}");
    }
}

/// A refusal such as READONLY, OOM or LOADING comes before the first write. A script's own error may come after it.
fn failure_of(error: &RedisError) -> Failure {
    match error.code() {
        Some("ERR" | "WRONGTYPE") => Failure::Unanswered,
        Some(_) => Failure::NotSent,
        None if error.kind() == ErrorKind::ClusterConnectionNotFound => Failure::NotSent,
        None => Failure::Unanswered,
    }
}
