//! The store's background task: connecting, probing, renewing slots, returning leases, and catching
//! up after an outage.

use super::Store;
use super::bans::BanCursor;
use super::call::{Call, FailureStreak, TIMED_OUT};
use super::dial::BACKGROUND_TIMEOUT;
use super::entry::{SLOT_TTL, StoreError};
use super::lease::Returning;
use super::link::{Link, Target};
use crate::caller::{Bans, Blocks};
use crate::clock::{Clock, MonoTime};
use crate::config::Topology;
use crate::lock;
use anyhow::{Result, anyhow, bail};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use tokio::time::timeout;

const INTERVAL: Duration = Duration::from_millis(500);

impl Store {
    /// Keeps the store connected and up to date. It never returns, so drop it when the store is no
    /// longer configured. `tried` is signalled once the first attempt to connect, and to read the
    /// blocks and bans, has ended. `has_bans` says whether any limit bans at that time.
    pub(crate) async fn run_upkeep(
        self: &Arc<Self>,
        blocks: &Blocks,
        bans: &Bans,
        has_bans: bool,
        tried: tokio::sync::oneshot::Sender<()>,
    ) {
        if let Err(error) = self.connect().await {
            self.go_down(&error);
        }
        let mut ban_cursor = BanCursor::default();
        bans.mark_all_unshared();
        // A node that served before it had read these would let blocked and banned callers in. A
        // failure has been counted, and the first round tries again.
        if self.is_up() && self.read_blocks(blocks).await.is_ok() && has_bans {
            let _ = self.read_bans(bans, &mut ban_cursor).await;
        }
        let _ = tried.send(());
        let mut renew_at = MonoTime::ZERO;
        let mut woke_early = false;
        loop {
            // A dropped connection cuts the pause short, but never twice in a row. Otherwise a
            // store that hangs up on each probe would be retried in a busy loop.
            woke_early = tokio::select! {
                () = self.connection_dropped.notified(), if !woke_early => true,
                () = tokio::time::sleep(INTERVAL) => false,
            };
            if !self.is_up() || self.has_moved().await {
                match self.connect().await {
                    Ok(()) => {
                        renew_at = MonoTime::ZERO;
                        self.reconnected_at
                            .store(self.clock.now().as_nanos(), Relaxed);
                        self.mark_slots_uncertain();
                        ban_cursor = BanCursor::default();
                        bans.mark_all_unshared();
                    }
                    // The new master is not ready, so the old one is used while it still works.
                    Err(_) if self.is_up() => {}
                    Err(error) => self.go_down(&error),
                }
            }
            if self.is_up() && self.probe(blocks).await == Err(StoreError::NoResponse) {
                self.go_down(&"it does not respond");
            }
            if self.is_up() {
                self.catch_up().await;
                self.return_leases(Returning::Idle).await;
                // A failure has been counted, and the next round tries again.
                let _ = self.exchange_bans(bans, &mut ban_cursor).await;
                if self.clock.now() >= renew_at {
                    renew_at = self.clock.now() + SLOT_TTL / 4;
                    self.renew_slots().await;
                }
            }
        }
    }

    /// Sends the backlog and returns all leases, if the store is up. Call it before a shutdown, or
    /// before this store is replaced.
    pub(crate) async fn leave(&self) {
        if self.is_up() {
            self.catch_up().await;
            self.return_leases(Returning::All).await;
        }
    }

    /// Pings every link and reads the shared blocks. This detects an outage when there is no
    /// traffic, and keeps the server's idle `timeout` from closing a link.
    async fn probe(&self, blocks: &Blocks) -> Result<(), StoreError> {
        let links = self.links.load_full().ok_or(StoreError::NotSent)?;
        let ping = redis::cmd("PING");
        let pings = futures_util::future::try_join_all(links.iter().map(|link| link.send(&ping)));
        self.record_outcome(timeout(BACKGROUND_TIMEOUT, pings).await)?;
        self.read_blocks(blocks).await
    }

    /// Whether the Sentinels now name another master.
    async fn has_moved(&self) -> bool {
        if !matches!(self.config.topology, Topology::Sentinel { .. }) {
            return false;
        }
        let last = self.target.load_full();
        let from = last.as_deref();
        let found = Target::find(&self.config, from).await;
        found.is_ok_and(|target| target.address() != from.and_then(Target::address))
    }

    /// Connects, and marks the store as up.
    async fn connect(&self) -> Result<()> {
        let last = self.target.load_full();
        let Ok(opened) = timeout(BACKGROUND_TIMEOUT, self.open_links(last.as_deref())).await else {
            bail!(TIMED_OUT);
        };
        let (target, links) = opened.map_err(with_remedy)?;
        self.links.store(Some(Arc::new(links)));
        self.target.store(Some(Arc::new(target)));
        *lock(&self.failures) = FailureStreak::default();
        self.erase_saved_copy(|| self.is_up.store(true, Relaxed));
        tracing::info!("the store is up");
        Ok(())
    }

    /// Finds the store, and opens one connection on each worker's runtime.
    async fn open_links(&self, last: Option<&Target>) -> Result<(Target, Vec<Link>)> {
        let target = Target::find(&self.config, last).await?;
        let mut tasks = Vec::new();
        for worker in &self.workers {
            tasks.push(worker.spawn(target.clone().connect()));
        }
        let mut links = Vec::new();
        for task in tasks {
            links.push(task.await??);
        }
        // In a Cluster this goes to every node that is believed to be a master.
        links[0].send(&redis::cmd("PING")).await?;
        self.check_usable(&links[0]).await?;
        Ok((target, links))
    }

    /// Detects a setup in which every charge would fail. It needs no permission that charges do
    /// not.
    async fn check_usable(&self, link: &Link) -> Result<()> {
        let name = |tag: &str| Arc::from(format!("{}{{{tag}}}probe", self.config.prefix));
        // Keys of two slots in one call expose a Cluster that was not configured as one.
        let names = if self.is_cluster() {
            vec![name("a")]
        } else {
            vec![name("a"), name("b")]
        };
        if let Err(error) = self.exchange(link, &Call::probe(names), None).await {
            let is_from_cluster =
                matches!(error.code(), Some("CROSSSLOT" | "MOVED" | "CLUSTERDOWN"));
            if is_from_cluster && !self.is_cluster() {
                bail!("it is a Cluster: set `cluster = true` under [store]");
            }
            return Err(error.into());
        }
        // A replica or a full store takes the connection, but not a write.
        link.send(redis::cmd("SET").arg(&*name("a")).arg(1).arg("PX").arg(1))
            .await?;
        Ok(())
    }
}

/// Adds which setting to change to a connection error whose own text does not say.
fn with_remedy(error: anyhow::Error) -> anyhow::Error {
    let remedies = [
        (
            "cluster support disabled",
            "it is no Cluster: remove `cluster` under [store]",
        ),
        (
            "SELECT is not allowed in cluster mode",
            "it is a Cluster: set `cluster = true`, and name no database",
        ),
        (
            "CertificateRequired",
            "it wants a client certificate: set `cert` and `key` under [store]",
        ),
    ];
    let cause = format!("{error:#}");
    match remedies
        .into_iter()
        .find(|(words, _)| cause.contains(words))
    {
        Some((_, remedy)) => anyhow!("{cause}; {remedy}"),
        None => error,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_known_cause_gains_its_remedy_and_others_are_unchanged() {
        let known = with_remedy(anyhow!("cluster support disabled"));
        assert_eq!(
            known.to_string(),
            "cluster support disabled; it is no Cluster: remove `cluster` under [store]"
        );
        assert_eq!(with_remedy(anyhow!("refused")).to_string(), "refused");
    }
}
