//! The state of the running process that the admin listener reports on. `server` keeps it current.

use crate::clock::{Clock, MonoTime, WallTime};
use crate::config::Endpoint;
use crate::observe::Series;
use crate::proxy::Proxy;
use crate::sources::{Feed, FeedStatus};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

/// This tidegate process: its proxy, its readiness and the result of its last reload.
pub(crate) struct Node {
    /// The proxy, which holds the policy in force.
    pub proxy: &'static Proxy,
    /// A random id, a space, and the host's name with the first listener's address.
    pub name: String,
    /// When the process began to serve.
    pub started: MonoTime,
    is_ready: AtomicBool,
    status: Mutex<Status>,
}

/// The part of a [`Node`] that changes while it runs.
#[derive(Default)]
pub(crate) struct Status {
    /// The errors of the last reload, if it failed.
    pub error: Option<String>,
    /// The wall time of the last reload.
    pub reloaded: Option<WallTime>,
    /// The settings that have changed and wait for a restart.
    pub needs_restart: Vec<&'static str>,
    /// Each route's requests in each recent second.
    pub series: Series,
    /// The URLs that the policy in force takes lists from.
    pub feeds: Vec<Arc<Feed>>,
}

impl Node {
    /// Makes the process's one node, which is leaked so that any task can borrow it.
    pub fn new(proxy: &'static Proxy, listeners: &[Endpoint]) -> &'static Self {
        let id = hex::encode(rand::random::<[u8; 8]>());
        let host = sysinfo::System::host_name().unwrap_or_default();
        let address = listeners
            .first()
            .map(Endpoint::to_string)
            .unwrap_or_default();
        Box::leak(Box::new(Self {
            proxy,
            name: format!("{id} {host} ({address})"),
            started: proxy.clock.now(),
            is_ready: true.into(),
            status: Mutex::default(),
        }))
    }

    /// Makes `/readyz` fail from now on, so that load balancers stop sending requests.
    pub fn stop_being_ready(&self) {
        self.is_ready.store(false, Relaxed);
    }

    /// Whether the process is serving, and has not been told to stop.
    pub fn is_ready(&self) -> bool {
        self.is_ready.load(Relaxed)
    }

    /// How each URL that is fetched is doing. URLs that differ only in a secret part get a number.
    pub fn sources(&self) -> Vec<FeedStatus> {
        let live = self.proxy.live();
        let authority = live.gate.services.authority.as_ref();
        let key_set = authority.and_then(|authority| authority.feed());
        let mut sources: Vec<FeedStatus> = Vec::new();
        for feed in self.status().feeds.iter().chain(key_set) {
            let mut source = feed.status();
            if sources.iter().any(|other| other.name == source.name) {
                source.name += &format!(" ({})", sources.len() + 1);
            }
            sources.push(source);
        }
        sources
    }

    /// Locks the status.
    pub fn status(&self) -> MutexGuard<'_, Status> {
        crate::lock(&self.status)
    }
}
