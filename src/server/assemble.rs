//! Turns a policy into the running parts that serve it, at the start and at each reload.
//!
//! A part whose settings a reload leaves unchanged is reused, so an upstream keeps its health, a
//! token cache its entries, and a store its connections.

use crate::billing::Billing;
use crate::clock::{Clock, SystemClock};
use crate::config::{Acme, Endpoint, Listener, Policy, Tls, Upstream};
use crate::gate::{Core, Gate, Services};
use crate::identity::Authority;
use crate::observe::AccessLog;
use crate::proxy::{Acceptor, Balancer, Issuer, ListenerSettings, Live, Workers};
use crate::store::Store;
use anyhow::{Context, Result};
use futures_util::future::join_all;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::oneshot;
use tokio::time::timeout;

/// How long a start or a reload waits for new upstreams to resolve and a new store to respond.
/// After that it goes on, and they keep trying in the background.
const FIRST_ATTEMPT_TIMEOUT: Duration = Duration::from_secs(1);

/// A part with its background task. The task is aborted when no policy uses the part any more.
struct Running<T> {
    part: Arc<T>,
    task: tokio::task::AbortHandle,
}

impl<T> Running<T> {
    fn new<F: Future<Output = ()> + Send + 'static>(
        part: Arc<T>,
        task: impl FnOnce(Arc<T>) -> F,
    ) -> Arc<Self> {
        Arc::new(Self {
            task: tokio::spawn(task(part.clone())).abort_handle(),
            part,
        })
    }
}

impl<T> Drop for Running<T> {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// The parts of one policy that have background tasks.
#[derive(Default)]
struct Parts {
    upstreams: Vec<Arc<Running<Balancer>>>,
    issuers: Vec<Arc<Running<Issuer>>>,
    store: Option<Arc<Running<Store>>>,
    /// Each resolves when a new part has made its first attempt to resolve or connect.
    first_attempts: Vec<oneshot::Receiver<()>>,
}

/// Builds a [`Live`] for each policy, and owns the background tasks of the latest.
pub(super) struct Assembler {
    /// The policy that the process started with. Settings that need a restart are read from it.
    pub initial: Arc<Policy>,
    core: Arc<Core>,
    billing: Arc<Billing>,
    workers: &'static Workers,
    clock: SystemClock,
    /// The bound address of each of the initial policy's listeners.
    bound: Vec<Endpoint>,
    parts: Parts,
}

impl Assembler {
    /// `bound` holds the address of each of `initial`'s listeners, in the same order.
    pub fn new(
        initial: Arc<Policy>,
        core: Arc<Core>,
        billing: Arc<Billing>,
        workers: &'static Workers,
        clock: SystemClock,
        bound: Vec<Endpoint>,
    ) -> Self {
        Self {
            initial,
            core,
            billing,
            workers,
            clock,
            bound,
            parts: Parts::default(),
        }
    }

    /// Builds the parts of the initial policy.
    pub async fn build_initial(&mut self) -> Result<Live> {
        self.build(self.initial.clone(), None).await
    }

    /// Builds the parts of `policy`, reusing what it can of `previous`. After an error, the
    /// previous parts are still running and nothing has changed.
    pub async fn build(&mut self, policy: Arc<Policy>, previous: Option<&Live>) -> Result<Live> {
        let mut parts = Parts::default();
        let old_services = previous.map(|live| &live.gate.services);
        let old_authority = old_services.and_then(|services| services.authority.as_ref());
        let old_log = old_services.and_then(|services| services.log.as_ref());
        let services = Services {
            authority: Authority::new(
                &policy.credentials,
                old_authority,
                policy.server.state_dir.as_deref(),
                &self.core.metrics,
            )?,
            billing: Some(self.billing.clone()),
            log: self.access_log(&policy, old_log)?,
            store: self.store(&policy, &mut parts),
        };
        let upstreams = self.upstreams(&policy, &mut parts);
        let listeners = self.listeners(&policy, previous, &mut parts)?;
        let first_attempts = join_all(parts.first_attempts.drain(..));
        let _ = timeout(FIRST_ATTEMPT_TIMEOUT, first_attempts).await;

        let old_gate = previous.map(|live| &*live.gate);
        let gate = Gate::new(
            policy,
            self.core.clone(),
            services,
            old_gate,
            self.clock.now(),
        )?;
        let old_parts = std::mem::replace(&mut self.parts, parts);
        // If the new parts do not share the old store, this is the last reference to it.
        if let Some(old_store) = old_parts.store
            && Arc::strong_count(&old_store) == 1
        {
            let successor = gate.services.store.clone();
            tokio::spawn(retire_store(old_store.part.clone(), successor));
        }
        let https_port = https_port(&self.tls_ports(&listeners));
        Ok(Live {
            gate: Arc::new(gate),
            upstreams,
            listeners,
            https_port,
        })
    }

    /// The same parts for a policy that differs from that of `previous` only in its lists.
    pub fn with_new_lists(&self, policy: Arc<Policy>, previous: &Live) -> Result<Live> {
        let old = &*previous.gate;
        let services = old.services.clone();
        let gate = Gate::new(
            policy,
            self.core.clone(),
            services,
            Some(old),
            self.clock.now(),
        )?;
        Ok(Live {
            gate: Arc::new(gate),
            ..previous.clone()
        })
    }

    fn access_log(
        &self,
        policy: &Policy,
        old: Option<&Arc<AccessLog>>,
    ) -> Result<Option<Arc<AccessLog>>> {
        let Some(config) = &policy.server.access_log else {
            return Ok(None);
        };
        if let Some(old) = old
            && old.config == *config
        {
            return Ok(Some(old.clone()));
        }
        let threads = self.initial.server.threads;
        let log = AccessLog::open(
            config.clone(),
            threads,
            self.clock,
            self.core.metrics.clone(),
        )
        .with_context(|| format!("cannot open the access log {}", config.target))?;
        Ok(Some(log))
    }

    fn store(&self, policy: &Policy, parts: &mut Parts) -> Option<Arc<Store>> {
        let config = policy.store.as_ref()?;
        let running = match &self.parts.store {
            Some(old) if old.part.config == *config => old.clone(),
            _ => self.start_store(config, policy, parts),
        };
        let store = running.part.clone();
        parts.store = Some(running);
        Some(store)
    }

    fn start_store(
        &self,
        config: &crate::config::Store,
        policy: &Policy,
        parts: &mut Parts,
    ) -> Arc<Running<Store>> {
        let has_bans = policy.limits.iter().any(|limit| limit.ban.is_some());
        let core = self.core.clone();
        let (attempted, first_attempt) = oneshot::channel();
        parts.first_attempts.push(first_attempt);
        let store = Store::new(
            config.clone(),
            self.workers.runtimes(),
            core.counters.clone(),
            self.clock,
            core.metrics.clone(),
        );
        Running::new(store, |store| async move {
            store
                .run_upkeep(&core.blocks, &core.bans, has_bans, attempted)
                .await
        })
    }

    fn upstreams(&self, policy: &Policy, parts: &mut Parts) -> Vec<Arc<Balancer>> {
        let old_by_name: HashMap<_, _> = self
            .parts
            .upstreams
            .iter()
            .map(|old| (&old.part.config.name, old))
            .collect();
        let mut balancers = Vec::new();
        for config in &policy.upstreams {
            let running = match old_by_name.get(&config.name) {
                Some(&old) if old.part.config == *config => old.clone(),
                _ => start_upstream(config, parts),
            };
            balancers.push(running.part.clone());
            parts.upstreams.push(running);
        }
        balancers
    }

    /// The settings for each socket that was bound at the start. Sockets change only at a restart.
    fn listeners(
        &self,
        policy: &Policy,
        previous: Option<&Live>,
        parts: &mut Parts,
    ) -> Result<Vec<ListenerSettings>> {
        // Several listeners may have the same address, with port 0, so each is matched only once.
        let mut unmatched: Vec<_> = policy.listeners.iter().collect();
        let mut listeners = Vec::new();
        for (index, initial) in self.initial.listeners.iter().enumerate() {
            let found = unmatched
                .iter()
                .position(|listener| listener.address == initial.address);
            let listener = match found {
                Some(found) => unmatched.remove(found),
                // A listener that has left the file keeps its settings until the restart.
                None => previous.map_or(initial, |live| &live.listeners[index].config),
            };
            listeners.push(self.listener_settings(listener, parts)?);
        }
        Ok(listeners)
    }

    fn listener_settings(
        &self,
        listener: &Listener,
        parts: &mut Parts,
    ) -> Result<ListenerSettings> {
        let tls = match &listener.tls {
            None => None,
            Some(Tls::Files(certificates)) => {
                Some(Acceptor::with_certificates(certificates.clone())?)
            }
            Some(Tls::Acme(config)) => Some(self.issuer(config, parts)?.acceptor()?),
        };
        Ok(ListenerSettings {
            config: listener.clone(),
            tls,
        })
    }

    /// Listeners with the same ACME settings share one issuer, so a certificate is ordered once.
    fn issuer(&self, config: &Acme, parts: &mut Parts) -> Result<Arc<Issuer>> {
        let state_dir = self.initial.server.state_dir.as_deref();
        let state_dir = state_dir.context("`acme` needs `state_dir`, which needs a restart")?;
        let mut known = parts.issuers.iter().chain(&self.parts.issuers);
        let running = match known.find(|running| running.part.config == *config) {
            Some(running) => running.clone(),
            None => {
                let issuer = Issuer::new(config.clone(), state_dir);
                Running::new(issuer, |issuer| async move { issuer.run_upkeep().await })
            }
        };
        let issuer = running.part.clone();
        parts.issuers.push(running);
        Ok(issuer)
    }

    fn tls_ports(&self, listeners: &[ListenerSettings]) -> Vec<u16> {
        let mut ports = Vec::new();
        for (listener, bound) in listeners.iter().zip(&self.bound) {
            if let Endpoint::Tcp(address) = bound
                && listener.tls.is_some()
            {
                ports.push(address.port());
            }
        }
        ports
    }
}

fn start_upstream(config: &Upstream, parts: &mut Parts) -> Arc<Running<Balancer>> {
    let (attempted, first_attempt) = oneshot::channel();
    parts.first_attempts.push(first_attempt);
    let balancer = Arc::new(Balancer::new(config.clone()));
    Running::new(balancer, |balancer| async move {
        let is_resolved = balancer.resolve().await;
        // The build may have stopped waiting.
        let _ = attempted.send(());
        balancer.run_upkeep(is_resolved).await;
    })
}

/// Flushes a store that a reload has replaced, and passes what it could not send to its successor.
async fn retire_store(store: Arc<Store>, successor: Option<Arc<Store>>) {
    store.leave().await;
    if let Some(successor) = successor {
        successor.inherit(store.take_unsent());
    }
}

/// The port that redirects to HTTPS name: 443, unless TLS is served only on other ports.
fn https_port(tls_ports: &[u16]) -> u16 {
    match tls_ports.first() {
        Some(&first) if !tls_ports.contains(&443) => first,
        _ => 443,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn redirects_prefer_port_443_and_then_the_first_tls_port() {
        assert_eq!(https_port(&[]), 443);
        assert_eq!(https_port(&[8443, 443]), 443);
        assert_eq!(https_port(&[8443, 9443]), 8443);
    }
}
