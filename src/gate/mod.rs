//! The gate decides: it takes a view of a request, and gives a [`Verdict`].
//!
//! It owns no socket and reads no clock of its own, so `run`, `explain` and `replay` all use it.
//! A request has one [`Ticket`], which passes through these stages. Each stage is a type, which only
//! the step before it can give, so the steps cannot run out of order.
//!
//! | Stage | Next step | That step |
//! |---|---|---|
//! | | [`Gate::plan`] | finds the routes and the callers |
//! | [`Planned`] | [`Planned::screen`] | applies `deny`, blocks and `server.limits`, and checks tokens |
//! | [`Screened`] | [`Screened::admit`] | charges the routes' limits, after any body has been read |
//! | [`Admitted`] | [`Admitted::settle`] | corrects the charges by the upstream's response |
//! | [`Settled`] | [`Settled::finish`] | corrects tokens, frees concurrency slots, and writes the log line |
//!
//! Any step may give a [`Replied`] in place of the next stage. Dropping a stage ends the ticket.

mod admit;
mod bans;
mod charge;
mod check;
mod cost;
mod counter_key;
mod counting;
mod decide;
mod delay;
mod events;
mod failure;
mod forwarded_headers;
mod guard;
mod identify;
mod inspect;
mod meter;
mod model_call;
mod naming;
mod new_counters;
mod origin;
mod own_reply;
mod pacing;
mod plan;
mod record;
mod refuse;
mod replacements;
mod reply_context;
mod routing;
mod screen;
mod search;
mod settle;
mod shown_limits;
mod stages;
mod ticket;
mod trust_upstream;
mod usage;
mod values;

pub use charge::{Charge, Decision};
pub use model_call::ModelCall;
pub use naming::{CounterQuery, InspectError, NamedCounter};
pub use stages::{Admitted, Finding, Planned, Replied, Screened, Settled, Verdict};
pub use ticket::Ticket;

use crate::billing::Billing;
use crate::caller::{Bans, Blocks, Throttle};
use crate::clock::{MonoTime, SECOND, Span};
use crate::config::{Limit, Policy};
use crate::counter::{
    Algorithm, Counters, KeyHasher, LimitId, MAX_COUNT, Quota, Rate, Secret, TooManyRates,
};
use crate::identity::Authority;
use crate::observe::{AccessLog, Activity, Metrics, ProxyWatch, Tally, UpstreamMetrics};
use crate::store::Store;
use std::collections::HashMap;
use std::sync::Arc;

/// The size of each table of short-lived counters that the gate keeps for itself.
const MAX_INTERNAL_COUNTERS: usize = 50_000;

/// The state that outlives a reload.
pub struct Core {
    /// The callers' counts.
    pub counters: Arc<Counters>,
    /// What Prometheus scrapes.
    pub metrics: Arc<Metrics>,
    /// Recent decisions, for the operator's commands.
    pub activity: Activity,
    /// The addresses that the operator has blocked.
    pub blocks: Blocks,
    /// The callers that limits have banned.
    pub bans: Bans,
    strikes: bans::Strikes,
    proxy_watch: ProxyWatch,
    queues: delay::Queues,
    proven_credentials: trust_upstream::ProvenCredentials,
    /// The counters of all throttles.
    throttles: Arc<Counters>,
    pacing: pacing::Pacing,
    /// Counters about callers that no limit reads. They are counted under the next two quotas.
    internal: Counters,
    /// The units under a limit on tokens, or with `count_status`, that still await their response.
    unsettled: Quota,
    /// One call a second to the store about a caller whom it has refused.
    store_checks: Quota,
}

impl Core {
    /// `threads` is the number of workers that will use it.
    pub fn new(counters: Counters, threads: usize) -> anyhow::Result<Self> {
        let throttles = Counters::new(MAX_INTERNAL_COUNTERS, Secret::random())?;
        Self::with_tables(counters.into(), throttles.into(), threads)
    }

    fn with_tables(
        counters: Arc<Counters>,
        throttles: Arc<Counters>,
        threads: usize,
    ) -> anyhow::Result<Self> {
        let internal = Counters::new(MAX_INTERNAL_COUNTERS, Secret::random())?;
        Ok(Self {
            pacing: pacing::Pacing::new(&throttles)?,
            throttles,
            counters,
            metrics: Arc::new(Metrics::new(threads)),
            activity: Activity::new(threads),
            blocks: Blocks::default(),
            bans: Bans::default(),
            strikes: bans::Strikes::new(),
            proxy_watch: ProxyWatch::new(threads),
            queues: delay::Queues::default(),
            proven_credentials: trust_upstream::ProvenCredentials::default(),
            unsettled: internal.quota(
                LimitId(0),
                Rate::new(Algorithm::Concurrent, MAX_COUNT, SECOND),
            )?,
            store_checks: internal.quota(LimitId(1), Rate::new(Algorithm::Fixed, 1, SECOND))?,
            internal,
        })
    }
}

/// The parts that do I/O for a gate. A gate that has none works in memory alone.
#[derive(Clone, Default)]
pub struct Services {
    /// Checks tokens.
    pub authority: Option<Arc<Authority>>,
    /// Holds the counts that nodes share.
    pub store: Option<Arc<Store>>,
    /// Takes a line for each request.
    pub log: Option<Arc<AccessLog>>,
    /// Takes what known callers spend, and events.
    pub billing: Option<Arc<Billing>>,
}

/// A policy in force. Each thread has its own clone, so threads share no reference count.
#[derive(Clone)]
pub struct Gate {
    /// The configuration.
    pub policy: Arc<Policy>,
    /// What the gates of all policies share.
    pub core: Arc<Core>,
    /// What does I/O for it.
    pub services: Services,
    /// One for each of the policy's limits.
    limits: Arc<[LimitCounters]>,
    /// The request metrics of each of the policy's routes.
    requests: Arc<[Arc<Tally>]>,
    /// The metrics of each of the policy's upstreams.
    upstreams: Arc<[Arc<UpstreamMetrics>]>,
    /// The metrics of each of the policy's crawlers.
    crawlers: Arc<[Arc<Tally>]>,
    /// For each route, the metrics of each of its models.
    models: Arc<[Vec<Arc<Tally>>]>,
    /// Activity is kept only where someone can read it.
    keeps_activity: bool,
    paces_refusals: bool,
    /// Whether any of `limits` has extra checks.
    has_extra_checks: bool,
    /// Whether any of `limits` keeps what its callers spend.
    has_meters: bool,
}

/// What ties a limit to its counters and metrics.
struct LimitCounters {
    id: LimitId,
    hasher: KeyHasher,
    /// One for each of the limit's tiers.
    quotas: Vec<Quota>,
    decisions: Arc<Tally>,
    /// When a reload last changed its rates.
    changed: Option<MonoTime>,
    /// Set if it counts by a value that callers choose.
    new_counters: Option<Arc<Throttle>>,
    /// Whether it bans, bounds its new counters, or reserves tokens.
    has_extra_checks: bool,
    open_book: meter::OpenBook,
}

impl LimitCounters {
    fn has_quotas(&self, quotas: &[Quota]) -> bool {
        let class = |quota: &Quota| quota.class;
        self.quotas.iter().map(class).eq(quotas.iter().map(class))
    }
}

impl Gate {
    /// Puts a policy in force at `now`, in place of `previous`.
    pub fn new(
        policy: Arc<Policy>,
        core: Arc<Core>,
        services: Services,
        previous: Option<&Self>,
        now: MonoTime,
    ) -> Result<Self, TooManyRates> {
        let previous_limits = previous.iter().flat_map(|gate| gate.limits.iter());
        let previous_limits: HashMap<_, _> =
            previous_limits.map(|limit| (limit.id, limit)).collect();
        let max_counters = policy.bounds.counters_per_caller;
        let mut limits = Vec::new();
        for limit in &policy.limits {
            let id = core.counters.secret().limit_id(&limit.identity);
            let quotas = limit
                .tiers
                .iter()
                .map(|tier| core.counters.quota(id, tier.rate));
            let quotas: Vec<_> = quotas.collect::<Result<_, _>>()?;
            let changed = match previous_limits.get(&id) {
                Some(old) if old.has_quotas(&quotas) => old.changed,
                Some(_) => Some(now),
                None => None,
            };
            let new_counters = new_counters::throttle(limit, max_counters, &core.throttles)?;
            limits.push(LimitCounters {
                id,
                hasher: KeyHasher::new(id),
                quotas,
                decisions: core.metrics.limit(&limit.name),
                changed,
                has_extra_checks: new_counters.is_some()
                    || limit.ban.is_some()
                    || limit.counts_tokens(),
                new_counters,
                open_book: meter::OpenBook::default(),
            });
        }
        // This comes after all that can fail, so that a failed reload changes no counter.
        for limit in &limits {
            core.counters.enforce(limit.id, &limit.quotas, now);
        }
        let ban_rules = policy.limits.iter().filter_map(|limit| limit.ban);
        let longest_ban = ban_rules.map(|rule| rule.up_to).max();
        core.bans
            .set_retention(2 * longest_ban.unwrap_or(Span::ZERO));
        let has_usage_route = policy.routes.iter().any(|route| route.usage);
        Ok(Self {
            requests: policy
                .routes
                .iter()
                .map(|route| core.metrics.route(&route.name))
                .collect(),
            upstreams: policy
                .upstreams
                .iter()
                .map(|upstream| core.metrics.upstream(&upstream.name))
                .collect(),
            models: policy
                .routes
                .iter()
                .map(|route| {
                    let models = route.llm.iter().flat_map(|llm| &llm.models);
                    models
                        .map(|model| core.metrics.model(&route.name, model))
                        .collect()
                })
                .collect(),
            crawlers: policy
                .server
                .crawlers
                .list
                .iter()
                .map(|crawler| core.metrics.crawler(&crawler.name))
                .collect(),
            keeps_activity: !policy.server.admin_tokens.is_empty() || has_usage_route,
            paces_refusals: policy.server.pace_refusals,
            has_extra_checks: limits.iter().any(|limit| limit.has_extra_checks),
            has_meters: services.billing.is_some()
                && policy
                    .limits
                    .iter()
                    .any(|limit| limit.usage_periods.is_some()),
            limits: limits.into(),
            policy,
            core,
            services,
        })
    }

    /// A gate with counters of its own, that asks no server, keeps no activity and holds no refusal.
    pub fn offline(policy: Policy) -> anyhow::Result<Self> {
        let counters = Counters::new(policy.server.max_keys, Secret::random())?;
        let core = Arc::new(Core::new(counters, 1)?);
        let gate = Self::new(
            Arc::new(policy),
            core,
            Services::default(),
            None,
            MonoTime::ZERO,
        )?;
        Ok(Self {
            keeps_activity: false,
            paces_refusals: false,
            ..gate
        })
    }

    /// Gives an [offline](Self::offline) gate a new authority, so that it checks tokens.
    pub(crate) fn check_tokens(&mut self) -> anyhow::Result<()> {
        let credentials = &self.policy.credentials;
        self.services.authority = Authority::new(credentials, None, None, &self.core.metrics)?;
        Ok(())
    }

    /// For an [offline](Self::offline) gate: forgets every request so far. The tables know the
    /// policy's rates, so they are emptied and kept, and the time does not grow with the policy.
    pub(crate) fn forget_requests(&mut self) -> anyhow::Result<()> {
        let counters = self.core.counters.clone();
        let throttles = self.core.throttles.clone();
        for table in [&counters, &throttles] {
            table.each_changed(|counter, _| {
                // Clearing is a change too, so an empty counter would come up again every time.
                if !counter.usage.is_empty() || counter.refused {
                    table.clear(counter.key);
                }
            });
        }
        let core = Core::with_tables(counters, throttles, 1)?;
        core.bans.set_retention(self.core.bans.retention());
        self.core = Arc::new(core);
        Ok(())
    }

    /// The limits in force, each with the id that its counters have.
    pub fn limits_by_id(&self) -> impl Iterator<Item = (LimitId, &Limit)> {
        self.limits
            .iter()
            .map(|limit| limit.id)
            .zip(&self.policy.limits)
    }
}
