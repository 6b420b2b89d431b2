//! Reloading, on SIGHUP, when a file is saved, and when a list at a URL changes.
//!
//! The files are polled for changes, which works alike for an editor that renames, a swapped
//! symlink and a network file system.

use super::assemble::Assembler;
use super::lists::{Arrival, Fetching, Lists, Occasion, PolicySource};
use super::notify_systemd;
use super::writers::WriteWatcher;
use crate::admin::Node;
use crate::clock::{Clock, MonoTime, SECOND, Span};
use crate::config::{Files, Policy, Stamps};
use crate::observe::set_log_level;
use crate::proxy::Live;
use anyhow::Result;
use sd_notify::NotifyState;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;
use tokio::signal::unix::Signal;
use tokio::time::{Instant, sleep_until};

/// A change is applied once the files have stayed the same for one poll, so that related files
/// which are saved together are applied together.
const POLL_EVERY: Duration = Duration::from_millis(200);
/// Files that keep changing are applied anyway after this many polls.
const MAX_POLLS: u32 = 5;
/// After this many polls, the log says that a file is still open for writing.
const POLLS_BEFORE_WARNING: u32 = 50;

/// A replaced policy keeps its lists for this long, for the requests that it is still screening.
const RELEASE_AFTER: Span = SECOND.times(5);

/// Watches the policy's files and URLs, and publishes a new policy when they change.
pub(super) struct Reloader {
    assembler: Assembler,
    /// What the policy in force was made from.
    lists: Lists,
    fetching: Fetching,
    /// The files that were last read, each as it was then.
    stamps: Stamps,
    writes: WriteWatcher,
    node: &'static Node,
    /// Replaced policies that requests may still be using, and when each was replaced. Freeing a large
    /// policy takes time, so it is done here and not by whichever request ends last.
    retired: Vec<(Arc<Policy>, MonoTime)>,
}

impl Reloader {
    /// Starts to watch the files for writes, and to fetch the lists.
    pub fn new(assembler: Assembler, lists: Lists, stamps: Stamps, node: &'static Node) -> Self {
        let mut writes = WriteWatcher::new();
        writes.watch(&stamps);
        log_files(&stamps);
        node.status().feeds = lists.feeds().to_vec();
        Self {
            assembler,
            fetching: lists.keep_fetching(node.proxy.clock),
            lists,
            stamps,
            writes,
            node,
            retired: Vec::new(),
        }
    }

    /// Reloads on each `hang_up` signal and each change of a file or a list. It never returns.
    pub async fn run(mut self, mut hang_up: Signal) {
        let mut last_seen = Stamps::default();
        let mut polls_since_change = 0;
        let mut next_poll = Instant::now() + POLL_EVERY;
        loop {
            let got_signal = tokio::select! {
                Some(arrival) = self.fetching.arrivals.recv() => {
                    self.apply_arrival(arrival).await;
                    continue;
                }
                _ = hang_up.recv() => true,
                () = sleep_until(next_poll) => false,
            };
            next_poll = Instant::now() + POLL_EVERY;
            self.free_retired();
            let is_watching = self.node.proxy.live().gate.policy.server.watch;
            let seen = if is_watching {
                self.stamps.now()
            } else {
                self.stamps.clone()
            };
            // A file that has just appeared may still be open, and its events are among those to read.
            if !seen.lists_same_files(&last_seen) {
                self.writes.watch(&seen);
            }
            self.writes.read_events();
            let has_changed = seen != self.stamps;
            polls_since_change = if has_changed {
                polls_since_change + 1
            } else {
                0
            };
            let has_settled = seen == last_seen || polls_since_change >= MAX_POLLS;
            last_seen = seen;
            let is_due = got_signal || (has_changed && has_settled);
            if !is_due || !self.node.is_ready() {
                continue;
            }
            // A signal applies the files as they are, even if one is still open for writing.
            let files = if got_signal {
                Some(Files::default())
            } else {
                self.read_between_writes(last_seen.clone()).await
            };
            if let Some(files) = files {
                self.reload(files).await;
                polls_since_change = 0;
            } else if polls_since_change == POLLS_BEFORE_WARNING
                && let Some(open) = self.writes.open_file()
            {
                tracing::warn!(
                    "not reloaded yet: {} is still open for writing; SIGHUP applies it as it is",
                    open.display()
                );
            }
        }
    }

    /// Reads the files at a moment when none is being written. Returns `None` if a few attempts
    /// found no such moment.
    async fn read_between_writes(&mut self, known: Stamps) -> Option<Files> {
        const MAX_ATTEMPTS: u32 = 10;
        self.writes.watch(&known);
        for _ in 0..MAX_ATTEMPTS {
            self.writes.read_events();
            let mut files = None;
            if self.writes.open_file().is_none() {
                let known = known.clone();
                let read = tokio::task::spawn_blocking(move || Files::read_ahead(&known));
                // The task fails only by a panic, which has been printed already.
                files = read.await.ok();
            }
            // The kernel reports a write a moment after it has taken effect.
            tokio::time::sleep(POLL_EVERY / (2 * MAX_ATTEMPTS)).await;
            if files.is_none() {
                continue;
            }
            let was_written_meanwhile = self.writes.read_events();
            if !was_written_meanwhile {
                return files;
            }
        }
        None
    }

    /// Applies the files, and reports the result to the log, the metrics, the node and systemd.
    async fn reload(&mut self, files: Files) {
        if let Ok(time) = NotifyState::monotonic_usec_now() {
            notify_systemd(&[NotifyState::Reloading, time]);
        }
        let result = self.apply(files).await;
        let live = self.node.proxy.live();
        let mut status = self.node.status();
        status.reloaded = Some(self.node.proxy.clock.wall());
        match result {
            Ok(needs_restart) => {
                for setting in &needs_restart {
                    tracing::warn!("`{setting}` has changed, and needs a restart");
                }
                log_policy("reloaded", &live.gate.policy);
                status.needs_restart = needs_restart;
                status.error = None;
            }
            Err(error) => {
                let error = format!("{error:#}");
                for line in error.lines() {
                    tracing::error!("not reloaded: {line}");
                }
                status.error = Some(error);
            }
        }
        let has_failed = status.error.is_some();
        live.gate.core.metrics.reloads.add(has_failed.into(), 1);
        let summary = systemd_status(status.error.as_deref(), &status.needs_restart);
        notify_systemd(&[NotifyState::Ready, NotifyState::Status(&summary)]);
    }

    /// Loads and publishes the policy. Returns the changed settings that need a restart.
    async fn apply(&mut self, mut files: Files) -> Result<Vec<&'static str>> {
        let path = self.lists.path.clone();
        self.lists.lend_copies(&mut files);
        let load = move || {
            (
                Policy::load(&path, &mut files),
                PolicySource { path, files },
            )
        };
        // Files with errors are recorded too, so that they are not tried again until they change.
        self.stamps = self.stamps.now();
        let (policy, source) = tokio::task::spawn_blocking(load).await?;
        self.stamps = source.files.stamps.clone();
        self.writes.watch(&self.stamps);
        let clock = &self.node.proxy.clock;
        let (mut policy, lists) =
            Lists::complete(policy?, source, Some(&self.lists), Occasion::Reload, clock).await?;

        let initial = &self.assembler.initial;
        let needs_restart = needs_restart(initial, &policy);
        self.keep_state_dir(&mut policy);
        if let Some(reason) = policy.needs_state_dir() {
            anyhow::bail!("{reason}, and restart");
        }

        let previous = self.node.proxy.live();
        let live = self
            .assembler
            .build(Arc::new(policy), Some(&previous))
            .await?;
        set_log_level(live.gate.policy.server.log_level);
        warn_of_reset_limits(&previous.gate.policy, &live.gate.policy);
        log_files(&self.stamps);
        self.publish(live);
        self.node.status().feeds = lists.feeds().to_vec();
        self.fetching = lists.keep_fetching(self.node.proxy.clock);
        self.lists = lists;
        Ok(needs_restart)
    }

    /// Puts a new copy of a list in force, unless it has errors.
    async fn apply_arrival(&mut self, arrival: Arrival) {
        let Arrival { feed, copy, .. } = &arrival;
        let live = self
            .lists
            .load_with(&[(feed, copy)])
            .await
            .and_then(|mut policy| {
                self.keep_state_dir(&mut policy);
                if let Some(reason) = policy.needs_state_dir() {
                    anyhow::bail!(reason);
                }
                self.assembler
                    .with_new_lists(Arc::new(policy), &self.node.proxy.live())
            });
        match live {
            Ok(live) => {
                tracing::info!(
                    "{} has changed: {}",
                    feed.remote.name(),
                    live.gate.policy.summary()
                );
                self.publish(live);
                self.lists.accept(feed, copy.clone()).await;
            }
            Err(error) => feed.fail(&error),
        }
    }

    /// The policy must work with the directory in use, whichever one the file now names.
    fn keep_state_dir(&self, policy: &mut Policy) {
        let in_use = &self.assembler.initial.server.state_dir;
        policy.server.state_dir.clone_from(in_use);
    }

    fn publish(&mut self, live: Live) {
        let proxy = self.node.proxy;
        let replaced = proxy.live().gate.policy.clone();
        proxy.publish(live);
        self.retired.push((replaced, proxy.clock.now()));
    }

    fn free_retired(&mut self) {
        let now = self.node.proxy.clock.now();
        self.retired.retain(|(policy, since)| {
            let is_overdue = now.since(*since) >= RELEASE_AFTER;
            if is_overdue {
                policy.release_lists();
            }
            !is_overdue && Arc::strong_count(policy) > 1
        });
    }
}

/// Logs a policy's notes, and then `event` with the policy's summary.
pub(super) fn log_policy(event: &str, policy: &Policy) {
    for note in policy.notes() {
        tracing::warn!("{note}");
    }
    tracing::info!("{event}: {}", policy.summary());
}

fn log_files(stamps: &Stamps) {
    for path in stamps.paths() {
        tracing::debug!("the configuration uses {}", path.display());
    }
}

/// Warns of each limit that keeps its name but loses its counters.
fn warn_of_reset_limits(old: &Policy, new: &Policy) {
    let old_identities: HashMap<_, _> = old
        .limits
        .iter()
        .map(|limit| (&limit.name, &limit.identity))
        .collect();
    for limit in &new.limits {
        if let Some(&old_identity) = old_identities.get(&limit.name)
            && *old_identity != limit.identity
        {
            tracing::warn!(
                "the limit {:?} starts afresh, since its `per`, `algorithm`, `unit` or a prefix has changed",
                limit.name
            );
        }
    }
}

/// The line that `systemctl status` shows after a reload. It is empty if all is well.
fn systemd_status(error: Option<&str>, needs_restart: &[&str]) -> String {
    if let Some(first_line) = error.and_then(|error| error.lines().next()) {
        format!("not reloaded, so the last good file is in force: {first_line}")
    } else if needs_restart.is_empty() {
        String::new()
    } else {
        format!("a restart is needed for {}", needs_restart.join(", "))
    }
}

/// The settings that differ between the two policies, and that a reload cannot change.
fn needs_restart(running: &Policy, wanted: &Policy) -> Vec<&'static str> {
    let old = &running.server;
    let new = &wanted.server;
    let have_listeners_changed = running.listeners.len() != wanted.listeners.len()
        || listener_addresses(running) != listener_addresses(wanted);
    let changes = [
        ("server.threads", old.threads != new.threads),
        ("server.admin", old.admin != new.admin),
        ("server.max_keys", old.max_keys != new.max_keys),
        ("server.state_dir", old.state_dir != new.state_dir),
        ("listeners.address", have_listeners_changed),
    ];
    changes
        .into_iter()
        .filter_map(|(setting, has_changed)| has_changed.then_some(setting))
        .collect()
}

fn listener_addresses(policy: &Policy) -> HashSet<String> {
    policy
        .listeners
        .iter()
        .map(|listener| listener.address.to_string())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn policy(threads: u32, [first, second]: [u16; 2]) -> Policy {
        let text = format!(
            "server.threads = {threads}
             listeners = [{{ address = '127.0.0.1:{first}' }}, {{ address = '127.0.0.1:{second}' }}]
             upstreams.default.servers = 'http://127.0.0.1:3000'"
        );
        Policy::parse("".as_ref(), &text).unwrap()
    }

    #[test]
    fn a_new_address_needs_a_restart_but_a_new_order_does_not() {
        let running = policy(1, [81, 82]);
        assert!(needs_restart(&running, &policy(1, [82, 81])).is_empty());
        assert_eq!(
            needs_restart(&running, &policy(2, [81, 83])),
            ["server.threads", "listeners.address"]
        );
    }

    #[test]
    fn systemd_is_told_of_the_first_error_before_any_restart() {
        assert_eq!(systemd_status(None, &[]), "");
        assert_eq!(
            systemd_status(None, &["a", "b"]),
            "a restart is needed for a, b"
        );
        assert_eq!(
            systemd_status(Some("first\nsecond"), &["a"]),
            "not reloaded, so the last good file is in force: first"
        );
    }
}
