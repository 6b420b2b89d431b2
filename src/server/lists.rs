//! The lists that a policy takes from URLs: fetching them, and loading the policy with each new copy.

use crate::clock::{Clock, SECOND, Span, SystemClock};
use crate::config::{Files, MAX_FILE_BYTES, Policy, Remote, UrlSource};
use crate::sources::{FETCH_TIMEOUT, Feed, ListCopy};
use anyhow::{Context, Result};
use futures_util::future::join_all;
use std::path::PathBuf;
use std::sync::Arc;
use tokio::sync::{mpsc, oneshot};
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};

/// How long a start or a reload waits for a list that it can do without for a moment.
const FIRST_FETCH_TIMEOUT: Span = SECOND;
/// A failed fetch is tried again after this long. The pause then doubles, up to the list's `every`.
const FIRST_RETRY: Span = SECOND;
const MAX_RETRY: Span = SECOND.times(60);

/// When a policy is being loaded.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Occasion {
    /// The node starts, and is not ready until it has the lists that it needs.
    Start,
    /// The node has a policy, and keeps it unless the new one has the lists that it needs.
    Reload,
    /// A command runs once, and has no later chance to fetch.
    Command,
}

/// Where a policy was loaded from.
pub(crate) struct PolicySource {
    /// The configuration file.
    pub path: PathBuf,
    /// All that was read for the policy.
    pub files: Files,
}

/// What a policy was made from, so that it can be made again with a new copy of one list.
#[derive(Clone)]
pub(crate) struct Lists {
    /// The configuration file.
    pub path: PathBuf,
    files: Files,
    feeds: Vec<Arc<Feed>>,
}

/// A new copy of a list. Its feed waits until this is dropped.
pub(super) struct Arrival {
    pub feed: Arc<Feed>,
    pub copy: ListCopy,
    _handled: oneshot::Sender<()>,
}

impl Lists {
    /// Gives the policy with a copy of each list that can be had.
    pub async fn complete(
        mut policy: Policy,
        source: PolicySource,
        previous: Option<&Self>,
        occasion: Occasion,
        clock: &SystemClock,
    ) -> Result<(Policy, Self)> {
        let mut lists = Self {
            path: source.path,
            files: source.files.for_sources(&policy.url_sources),
            feeds: Vec::new(),
        };
        // A command must not write to the directory of a running node.
        let state_dir = policy.server.state_dir.as_deref();
        let state_dir = state_dir.filter(|_| occasion != Occasion::Command);
        let mut new_feeds = Vec::new();
        for source in &policy.url_sources {
            let remote = source.remote.clone();
            let known = previous.and_then(|previous| previous.feed_of(&remote));
            let feed = Arc::new(match known {
                Some(known) => known.with_remote(remote),
                None => Feed::new(remote, MAX_FILE_BYTES, state_dir)?,
            });
            if known.is_none() {
                new_feeds.push((feed.clone(), source.clone()));
            }
            lists.feeds.push(feed);
        }
        let fetches = new_feeds
            .iter()
            .map(|(feed, source)| fetch_first(feed, source, occasion, clock));
        let mut fetched: Vec<_> = new_feeds.iter().zip(join_all(fetches).await).collect();
        // Usually all that has arrived is good, and one load takes it. Otherwise each is tried alone.
        let arrived = fetched
            .iter()
            .filter_map(|((feed, _), copy)| Some((&**feed, copy.as_ref().ok()?)));
        let arrived: Vec<_> = arrived.collect();
        if arrived.len() > 1
            && let Ok(with_copies) = lists.load_with(&arrived).await
        {
            policy = with_copies;
            for ((feed, _), copy) in fetched.extract_if(.., |(_, copy)| copy.is_ok()) {
                lists.accept(feed, copy?).await;
            }
        }
        for ((feed, source), fetched) in fetched {
            // A saved copy may be far older than the list in force, and have keys that were revoked since.
            let may_use_saved = occasion == Occasion::Start;
            match lists.add_first_copy(feed, fetched, may_use_saved).await {
                Ok(with_copy) => policy = with_copy,
                Err(error) if source.is_needed && occasion == Occasion::Reload => {
                    return Err(error.context(format!("cannot use {}", feed.remote.name())));
                }
                Err(error) => feed.fail(&error),
            }
        }
        Ok((policy, lists))
    }

    /// Loads the policy with what was fetched, or else with the saved copy.
    async fn add_first_copy(
        &mut self,
        feed: &Feed,
        fetched: Result<ListCopy>,
        may_use_saved: bool,
    ) -> Result<Policy> {
        let error = match fetched {
            Ok(copy) => match self.load_with(&[(feed, &copy)]).await {
                Ok(policy) => {
                    self.accept(feed, copy).await;
                    return Ok(policy);
                }
                Err(error) => error,
            },
            Err(error) => error,
        };
        let Some(saved) = may_use_saved.then(|| feed.saved()).flatten() else {
            return Err(error);
        };
        let policy = self.load_with(&[(feed, &saved)]).await?;
        self.files.set_copy(&feed.remote, saved.text.clone());
        feed.restore(saved);
        feed.fail(&error);
        Ok(policy)
    }

    /// The same policy with these copies of lists. It changes nothing.
    pub(super) async fn load_with(&self, copies: &[(&Feed, &ListCopy)]) -> Result<Policy> {
        let path = self.path.clone();
        let mut files = self.files.clone();
        for (feed, copy) in copies {
            files.set_copy(&feed.remote, copy.text.clone());
        }
        Ok(spawn_blocking(move || Policy::load(&path, &mut files)).await??)
    }

    /// Keeps a copy that is now in force.
    pub(super) async fn accept(&mut self, feed: &Feed, copy: ListCopy) {
        self.files.set_copy(&feed.remote, copy.text.clone());
        feed.accept(copy).await;
    }

    /// Gives `files` the copies in force.
    pub(super) fn lend_copies(&self, files: &mut Files) {
        files.take_copies_of(&self.files);
    }

    /// One for each URL.
    pub fn feeds(&self) -> &[Arc<Feed>] {
        &self.feeds
    }

    /// Fetches each list at its interval, until the result is dropped.
    pub(super) fn keep_fetching(&self, clock: SystemClock) -> Fetching {
        let (sender, arrivals) = mpsc::channel(1);
        let mut tasks = JoinSet::new();
        for feed in &self.feeds {
            tasks.spawn(fetch_forever(feed.clone(), sender.clone(), clock));
        }
        Fetching {
            arrivals,
            _tasks: tasks,
        }
    }

    fn feed_of(&self, remote: &Remote) -> Option<&Arc<Feed>> {
        self.feeds.iter().find(|feed| feed.remote.url == remote.url)
    }
}

/// The tasks that fetch a policy's lists.
pub(super) struct Fetching {
    pub arrivals: mpsc::Receiver<Arrival>,
    _tasks: JoinSet<()>,
}

async fn fetch_first(
    feed: &Feed,
    source: &UrlSource,
    occasion: Occasion,
    clock: &SystemClock,
) -> Result<ListCopy> {
    let wait = match occasion {
        Occasion::Command => FETCH_TIMEOUT,
        Occasion::Reload if source.is_needed => FETCH_TIMEOUT,
        Occasion::Start | Occasion::Reload => FIRST_FETCH_TIMEOUT,
    };
    let fetched = timeout(wait.into(), feed.fetch(clock.wall())).await;
    let copy = fetched.ok().transpose()?.flatten();
    copy.with_context(|| format!("it has not responded within {} s", wait.seconds()))
}

async fn fetch_forever(feed: Arc<Feed>, arrivals: mpsc::Sender<Arrival>, clock: SystemClock) {
    let every = feed.remote.every;
    let mut ticks = interval(every.into());
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut retry = FIRST_RETRY;
    let just_now = clock.wall().saturating_sub(SECOND);
    if feed.status().confirmed.is_some_and(|time| time > just_now) {
        ticks.reset();
    }
    ticks.tick().await;
    loop {
        match feed.fetch(clock.wall()).await {
            Ok(None) => {}
            Ok(Some(copy)) => {
                let (_handled, handled) = oneshot::channel();
                let feed = feed.clone();
                // Either fails only when this task is about to be dropped.
                let _ = arrivals
                    .send(Arrival {
                        feed,
                        copy,
                        _handled,
                    })
                    .await;
                let _ = handled.await;
            }
            Err(error) => feed.fail(&error),
        }
        if feed.status().error.is_some() {
            sleep(retry.min(every).into()).await;
            retry = (2 * retry).min(MAX_RETRY);
        } else {
            retry = FIRST_RETRY;
            ticks.tick().await;
        }
    }
}
