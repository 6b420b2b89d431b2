//! Putting a question to every node. Without a store, the fleet is this node alone.
//!
//! Each node looks for questions in the store a few times a second. No request takes part in that.

use super::Node;
use super::question::Question;
use crate::store::{LastLook, Store};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::{Instant, sleep};

/// How often a node looks for questions while nobody is asking.
const IDLE_INTERVAL: Duration = Duration::from_millis(400);
/// How often it looks for a while after a question, since more tend to follow.
const BUSY_INTERVAL: Duration = Duration::from_millis(100);
const BUSY_FOR: Duration = Duration::from_secs(15);
const MAX_WAIT: Duration = Duration::from_secs(2);
const ANSWER_INTERVAL: Duration = Duration::from_millis(25);
/// A node that has not looked for questions for this long is not waited for.
const MAX_SILENCE: Duration = Duration::from_secs(3);

/// A question, as the store holds it. `Q` is JSON until the node knows that it must answer.
#[derive(Deserialize, Serialize)]
struct Posted<Q> {
    id: String,
    from: String,
    /// The nodes that are to answer. `None` means all.
    to: Option<Vec<String>>,
    question: Q,
}

/// One node's answer, or why it has none.
#[derive(Deserialize, Serialize)]
struct Reply {
    node: String,
    answer: Result<Value, String>,
}

/// One node's answer.
pub(super) struct Answer {
    /// The node's id and name.
    pub node: String,
    pub body: Value,
}

/// How much of the fleet a response covers.
#[derive(Default, Serialize)]
pub(super) struct Reach {
    /// The number of nodes that answered.
    pub nodes: usize,
    /// The nodes that did not.
    pub silent: Vec<Silent>,
    /// Why the other nodes could not be asked.
    pub error: Option<String>,
}

#[derive(Serialize)]
pub(super) struct Silent {
    pub name: String,
    pub reason: String,
}

/// All the answers to a question. This node's is the first.
pub(super) struct Answers {
    pub list: Vec<Answer>,
    /// `None` without a store.
    pub reach: Option<Reach>,
}

/// The part of a node's id and name that people read.
pub(super) fn name_of(node: &str) -> &str {
    node.split_once(' ').map_or(node, |(_, name)| name)
}

impl Reach {
    /// A sentence on what is missing, if anything is.
    pub fn gap(&self) -> Option<String> {
        if let Some(error) = &self.error {
            return Some(format!("the other nodes could not be asked, since {error}"));
        }
        let names: Vec<_> = self.silent.iter().map(|node| &*node.name).collect();
        (!names.is_empty()).then(|| format!("no answer came from {}", names.join(", ")))
    }

    fn add_silent(&mut self, node: &str, reason: String) {
        let name = name_of(node).into();
        self.silent.push(Silent { name, reason });
    }
}

impl Answers {
    /// What is missing from the answers, if anything is.
    pub fn gap(&self) -> Option<String> {
        self.reach.as_ref()?.gap()
    }

    /// The items of the list that each answer has under `name`.
    pub fn rows<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Value> {
        let lists = self.list.iter().map(move |answer| &answer.body[name]);
        lists.filter_map(Value::as_array).flatten()
    }
}

/// Asks every node.
pub(super) async fn ask_all(node: &'static Node, question: Question) -> Answers {
    ask(node, question, None).await
}

/// Asks the nodes in `to`, or all of them.
pub(super) async fn ask(
    node: &'static Node,
    question: Question,
    to: Option<Vec<String>>,
) -> Answers {
    let store = store_of(node);
    let is_for_this_node = to.as_ref().is_none_or(|to| to.contains(&node.name));
    let posted = Posted {
        id: hex::encode(rand::random::<[u8; 8]>()),
        from: node.name.clone(),
        to,
        question: question.clone(),
    };
    let own = async {
        let mut answers = Vec::new();
        if is_for_this_node {
            answers.push(Answer {
                node: node.name.clone(),
                body: question.answer(node).await,
            });
        }
        answers
    };
    let Some(store) = store else {
        let list = own.await;
        return Answers { list, reach: None };
    };
    let mut reach = Reach::default();
    let (mut list, others) = tokio::join!(own, ask_others(&store, &posted, &mut reach));
    match others {
        Ok(others) => list.extend(others),
        Err(error) => reach.error = Some(format!("{error:#}")),
    }
    reach.nodes = list.len();
    reach.silent.sort_by(|a, b| a.name.cmp(&b.name));
    let reach = Some(reach);
    Answers { list, reach }
}

async fn ask_others(
    store: &Store,
    posted: &Posted<Question>,
    reach: &mut Reach,
) -> anyhow::Result<Vec<Answer>> {
    let deadline = Instant::now() + MAX_WAIT;
    let mut awaited = Vec::new();
    for (node, silence) in store.post_question(&serde_json::to_string(posted)?).await? {
        if !posted.is_for(&node) {
            continue;
        }
        if silence > MAX_SILENCE {
            let seconds = silence.as_secs();
            reach.add_silent(&node, format!("it was last heard from {seconds} s ago"));
        } else {
            awaited.push(node);
        }
    }
    let mut answers = Vec::new();
    let mut read = 0;
    while !awaited.is_empty() && Instant::now() < deadline {
        sleep(ANSWER_INTERVAL).await;
        for text in store.read_answers(&posted.id, read).await? {
            read += 1;
            let Reply { node, answer } = serde_json::from_str(&text)?;
            // A node that has just woken up has been listed as silent already.
            if awaited.extract_if(.., |each| *each == node).count() == 0 {
                continue;
            }
            match answer {
                Ok(body) => answers.push(Answer { node, body }),
                Err(reason) => reach.add_silent(&node, reason),
            }
        }
    }
    for node in awaited {
        reach.add_silent(&node, "it did not answer in time".into());
    }
    answers.sort_by(|a, b| name_of(&a.node).cmp(name_of(&b.node)));
    Ok(answers)
}

impl<Q> Posted<Q> {
    fn is_for(&self, node: &str) -> bool {
        let is_listed = |to: &Vec<String>| to.iter().any(|each| each == node);
        self.from != node && self.to.as_ref().is_none_or(is_listed)
    }
}

fn store_of(node: &Node) -> Option<Arc<Store>> {
    node.proxy.live().gate.services.store.clone()
}

/// Answers the other nodes' questions until the task is dropped.
pub(crate) async fn answer_forever(node: &'static Node) {
    let mut last_look = LastLook::default();
    let mut busy_until = Instant::now();
    loop {
        if let Some(store) = store_of(node) {
            // The store's own upkeep reports an outage, and those who ask name this node as silent.
            let questions = store.look_for_questions(&node.name, &mut last_look).await;
            for text in questions.unwrap_or_default() {
                busy_until = Instant::now() + BUSY_FOR;
                tokio::spawn(reply(node, store.clone(), text));
            }
        }
        let is_busy = Instant::now() < busy_until;
        sleep(if is_busy {
            BUSY_INTERVAL
        } else {
            IDLE_INTERVAL
        })
        .await;
    }
}

async fn reply(node: &'static Node, store: Arc<Store>, text: String) -> anyhow::Result<()> {
    let posted: Posted<Value> = serde_json::from_str(&text)?;
    if !posted.is_for(&node.name) {
        return Ok(());
    }
    let is_api_on = !node.proxy.live().gate.policy.server.admin_tokens.is_empty();
    let answer = match serde_json::from_value::<Question>(posted.question) {
        Ok(question) if is_api_on => Ok(question.answer(node).await),
        Ok(_) => Err("it has no `admin_token_file`".into()),
        Err(_) => Err("it runs another version of tidegate".into()),
    };
    let node = node.name.clone();
    let reply = serde_json::to_string(&Reply { node, answer })?;
    store.post_answer(&posted.id, &reply).await
}

/// Tells the other nodes that this one has stopped on purpose.
pub(crate) async fn leave(node: &Node) {
    if let Some(store) = store_of(node) {
        // If this fails, they list it as silent for a while.
        let _ = store.remove_node(&node.name).await;
    }
}
