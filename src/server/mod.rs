//! The running process: start-up, background tasks, signals and shutdown.
//!
//! [`run`] binds the listeners, restores the saved state and starts the workers. The main thread
//! then runs the background tasks until a signal tells it to drain the connections and save.

mod assemble;
mod lists;
mod reload;
mod saving;
mod webhooks;
mod writers;

use crate::admin::{self, Node};
use crate::billing::Billing;
use crate::clock::{Clock, MonoTime, SystemClock};
use crate::config::{Endpoint, Policy};
use crate::counter::{Counters, Secret};
use crate::gate::{Core, Gate};
use crate::proxy::{Listening, Proxy, Sockets, Workers};
use crate::state::StateDir;
use anyhow::{Context, Result};
use assemble::Assembler;
pub(crate) use lists::{Lists, Occasion, PolicySource};
use reload::Reloader;
use sd_notify::NotifyState;
use std::sync::Arc;
use std::time::Duration;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};

/// How long the exit waits for the store, and then again for the access log.
const FINAL_FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// How long it waits for the store to take the last usage.
const FINAL_USAGE_TIMEOUT: Duration = Duration::from_secs(5);

/// The addresses that tidegate is bound to, with the real port wherever the file said 0.
pub(crate) struct Addresses {
    /// One for each listener, in the file's order.
    pub listeners: Vec<Endpoint>,
    /// The admin listener's, if there is one.
    pub admin: Option<Endpoint>,
}

/// Serves until SIGTERM or SIGINT, and calls `on_ready` once requests are accepted. Without a
/// `source`, the policy is never reloaded.
pub(crate) fn run(
    policy: Policy,
    source: Option<PolicySource>,
    sockets: Sockets,
    on_ready: impl FnOnce(&Addresses),
) -> Result<()> {
    if let Some(reason) = policy.needs_state_dir() {
        anyhow::bail!(reason);
    }
    raise_descriptor_limit();
    let bound = BoundSockets::bind(&policy, sockets)?;
    let process = Process::start(&policy)?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        // The allocator keeps what a thread has allocated, such as an old policy, until that thread ends.
        .thread_keep_alive(Duration::from_millis(500))
        .enable_all()
        .build()?;
    let result = runtime.block_on(process.serve(policy, source, bound, on_ready));
    // A name lookup or a stalled log must not hold up the exit.
    runtime.shutdown_background();
    result
}

struct BoundSockets {
    listeners: Vec<Listening>,
    admin: Option<Listening>,
}

impl BoundSockets {
    fn bind(policy: &Policy, mut sockets: Sockets) -> Result<Self> {
        let mut wanted: Vec<_> = policy
            .listeners
            .iter()
            .map(|listener| &listener.address)
            .collect();
        wanted.extend(&policy.server.admin);
        let mut listeners = Vec::new();
        for address in &wanted {
            listeners.push(sockets.listen(address, &wanted)?);
        }
        sockets.finish()?;
        let admin = if policy.server.admin.is_some() {
            listeners.pop()
        } else {
            None
        };
        Ok(Self { listeners, admin })
    }

    fn addresses(&self) -> Addresses {
        let address = |socket: &Listening| socket.address.clone();
        Addresses {
            listeners: self.listeners.iter().map(address).collect(),
            admin: self.admin.as_ref().map(address),
        }
    }
}

/// The parts that last as long as the process, whatever a reload changes.
struct Process {
    core: Arc<Core>,
    billing: Arc<Billing>,
    state: Option<Arc<StateDir>>,
    clock: SystemClock,
    workers: &'static Workers,
}

impl Process {
    /// Restores the saved state, and starts the worker threads.
    fn start(policy: &Policy) -> Result<Self> {
        let server = &policy.server;
        let state = match &server.state_dir {
            Some(path) => Some(Arc::new(StateDir::open(path)?)),
            None => None,
        };
        let (counters, clock) = match &state {
            Some(state) => state.restore(server.max_keys)?,
            None => {
                let counters = Counters::new(server.max_keys, Secret::random())
                    .context("cannot make room for `max_keys` counters")?;
                (counters, SystemClock::starting_at(MonoTime::ZERO))
            }
        };
        let core = Arc::new(Core::new(counters, server.threads)?);
        let mut billing = None;
        if let Some(state) = &state {
            billing = state.restore_billing()?;
            state.restore_blocks(&core.blocks, &clock)?;
            state.restore_bans(&core.bans)?;
        }
        let workers = Workers::start(server.threads)?;
        Ok(Self {
            core,
            billing: Arc::new(billing.unwrap_or_else(Billing::new)),
            state,
            clock,
            workers,
        })
    }

    async fn serve(
        &self,
        policy: Policy,
        source: Option<PolicySource>,
        bound: BoundSockets,
        on_ready: impl FnOnce(&Addresses),
    ) -> Result<()> {
        // Without a handler SIGHUP would end the process, so the handlers are installed before
        // anything that takes time.
        let hang_up = signal(SignalKind::hangup())?;
        let mut stop = StopSignals::install()?;

        let (policy, origin) = match source {
            Some(source) => {
                let stamps = source.files.stamps.clone();
                let (policy, lists) =
                    Lists::complete(policy, source, None, Occasion::Start, &self.clock).await?;
                (policy, Some((lists, stamps)))
            }
            None => (policy, None),
        };
        let addresses = bound.addresses();
        let mut assembler = Assembler::new(
            Arc::new(policy),
            self.core.clone(),
            self.billing.clone(),
            self.workers,
            self.clock,
            addresses.listeners.clone(),
        );
        let proxy = Proxy::new(assembler.build_initial().await?, self.clock);
        let node = Node::new(proxy, &addresses.listeners);
        if let Some(state) = &self.state
            && let Some(store) = &proxy.live().gate.services.store
        {
            store.inherit(state.take_debts()?);
        }
        self.start_accepting(node, bound)?;

        // Without a file there is nothing to reload, but the assembler still owns the background tasks.
        if let Some((lists, stamps)) = origin {
            tokio::spawn(Reloader::new(assembler, lists, stamps, node).run(hang_up));
        }
        tokio::spawn(webhooks::deliver_forever(proxy, self.billing.clone()));
        tokio::spawn(saving::save_billing_forever(
            proxy,
            self.billing.clone(),
            self.state.clone(),
        ));
        tokio::spawn(run_upkeep(node));
        let answering = tokio::spawn(admin::answer_forever(node));
        tokio::spawn(saving::save_state_forever(
            self.core.clone(),
            self.state.clone(),
            self.workers,
            self.clock,
        ));
        let mut backlog_task = None;
        if let Some(state) = self.state.clone() {
            tokio::spawn(saving::save_bans_forever(self.core.clone(), state.clone()));
            backlog_task = Some(tokio::spawn(saving::save_backlog_forever(proxy, state)));
        }
        notify_systemd(&[NotifyState::Ready]);
        reload::log_policy("ready", &proxy.live().gate.policy);
        on_ready(&addresses);

        stop.recv().await;
        tokio::select! {
            () = drain(node, self.workers) => {}
            () = stop.recv() => tracing::warn!("stopping at once, on a second signal"),
        }
        if let Some(task) = backlog_task {
            task.abort();
        }
        answering.abort();
        admin::leave_fleet(node).await;
        flush_and_save(
            &proxy.live().gate,
            &self.billing,
            self.state.as_deref(),
            &self.clock,
        )
        .await
    }

    fn start_accepting(&self, node: &'static Node, bound: BoundSockets) -> Result<()> {
        let addresses = bound.addresses();
        self.workers.serve(node.proxy, bound.listeners)?;
        for address in addresses.listeners {
            tracing::info!("listening on {address}");
        }
        if let Some(admin) = bound.admin {
            tracing::info!("admin listening on {}", admin.address);
            admin::serve(admin, node)?;
        }
        Ok(())
    }
}

struct StopSignals {
    terminate: Signal,
    interrupt: Signal,
}

impl StopSignals {
    fn install() -> std::io::Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
        })
    }

    /// Waits for the next SIGTERM or SIGINT.
    async fn recv(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }
}

/// Each connection takes a file descriptor, and the usual soft limit is only 1024.
pub(crate) fn raise_descriptor_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    let limit = Rlimit {
        current: maximum,
        maximum,
    };
    if let Err(error) = setrlimit(Resource::Nofile, limit) {
        tracing::warn!("cannot raise the descriptor limit: {error}");
    }
}

fn notify_systemd(states: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::warn!("cannot notify systemd: {error}");
    }
}

/// Fails readiness, keeps serving for `shutdown.delay` so that load balancers notice, and then
/// gives open connections `shutdown.grace` to finish.
async fn drain(node: &Node, workers: &Workers) {
    let policy = node.proxy.live().gate.policy.clone();
    node.stop_being_ready();
    notify_systemd(&[NotifyState::Stopping]);
    tracing::info!("stopping");
    sleep(policy.server.shutdown_delay.into()).await;
    workers.drain();
    let drained = async || {
        loop {
            sleep(Duration::from_millis(5)).await;
            if node.proxy.connections() == 0 {
                return;
            }
        }
    };
    let grace = policy.server.shutdown_grace.into();
    if timeout(grace, drained()).await.is_err() {
        tracing::warn!(
            "closing {} connections that outlasted `shutdown.grace`",
            node.proxy.connections()
        );
        // A call of a model gives back its reservation as it ends.
        workers.abort();
        let _ = timeout(FINAL_FLUSH_TIMEOUT, drained()).await;
    }
}

/// Flushes the store's queue and the access log, and saves whatever the next process will need.
async fn flush_and_save(
    gate: &Gate,
    billing: &Billing,
    state: Option<&StateDir>,
    clock: &SystemClock,
) -> Result<()> {
    if let Some(store) = &gate.services.store {
        // What the store has not taken in time is saved below.
        let _ = timeout(FINAL_FLUSH_TIMEOUT, store.leave()).await;
        let sent = timeout(FINAL_USAGE_TIMEOUT, store.send_usage(billing)).await;
        if !matches!(sent, Ok(Ok(()))) && state.is_none() && !billing.books().is_empty() {
            tracing::error!(
                "usage that has not reached the store is lost, since there is no `state_dir`"
            );
        }
    }
    if let Some(log) = gate.services.log.clone() {
        let flush = tokio::task::spawn_blocking(move || log.flush());
        let _ = timeout(FINAL_FLUSH_TIMEOUT, flush).await;
    }
    let Some(state) = state else { return Ok(()) };
    let debts = match &gate.services.store {
        Some(store) => store.take_unsent(),
        None => Default::default(),
    };
    // All are attempted, even if an earlier one fails.
    let counters_saved = state.save_snapshot(&gate.core.counters, clock);
    let blocks_saved = state.save_blocks(&gate.core.blocks, clock);
    let debts_saved = state.save_debts(debts);
    let bans_saved = state.save_bans(&gate.core.bans).map(drop);
    let billing_saved = state.save_billing(billing);
    counters_saved
        .and(billing_saved)
        .and(blocks_saved)
        .and(debts_saved)
        .and(bans_saved)
}

/// Collects activity and refreshes JWT key sets five times a second. Once a second, it frees
/// unused memory and samples the routes' traffic for the status page.
async fn run_upkeep(node: &Node) {
    const TICKS_PER_SECOND: u32 = 5;
    let clock = &node.proxy.clock;
    let mut ticks = interval(Duration::from_secs(1) / TICKS_PER_SECOND);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
    for tick in (0..TICKS_PER_SECOND).cycle() {
        ticks.tick().await;
        let gate = &node.proxy.live().gate;
        gate.core.activity.collect(clock);
        if let Some(authority) = &gate.services.authority {
            authority.keep_fresh(clock);
        }
        if tick == 0 {
            node.proxy.prune();
            gate.core.bans.prune(clock.wall());
            mimalloc::collect(true);
        }
        if tick == 0 && !gate.policy.server.admin_tokens.is_empty() {
            let routes = gate.policy.routes.iter().map(|route| route.name.as_str());
            node.status().series.sample(&gate.core.metrics, routes);
        }
    }
}
