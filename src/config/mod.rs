//! Turns the TOML configuration into a checked, compiled [`Policy`].
//!
//! `file` holds the file as it is written. Each section then has a module whose `compile` checks it
//! and builds its part of the policy. An invalid value is reported to the `Source` and replaced by
//! a default, so that one run finds as many errors as it can. A policy is returned only if there
//! were none.

mod addresses;
mod allowance;
mod allowances;
mod ban;
mod bounds;
mod calendar;
mod checks;
mod conditions;
mod crawlers;
mod credentials;
mod database;
mod dialects;
mod document;
mod entries;
mod error;
mod events;
mod file;
mod files;
mod includes;
mod keys_file;
mod limits;
mod listeners;
mod listing;
mod llm;
mod location;
mod machine;
mod notes;
mod overrides;
mod parsing;
mod path_habits;
mod per;
mod redact;
mod releasable;
mod remote;
mod replies;
mod route_checks;
mod routes;
mod schema;
mod server;
mod source;
mod store;
mod synonyms;
mod test_cases;
mod units;
mod upstream_headers;
mod upstreams;
mod values;
mod variables;

pub use allowance::{Allowance, Tier};
pub use allowances::Basis;
pub use ban::BanRule;
pub use bounds::Bounds;
pub use calendar::{Calendar, Unit as CalendarUnit};
pub use conditions::Filter;
pub use credentials::{Claims, Credentials, Introspect, Jwt, KeySet};
pub use database::{Database, Subject};
pub use document::FileLine;
pub use error::{ConfigError, ConfigErrors};
pub use events::Webhook;
pub(crate) use files::MAX_FILE_BYTES;
pub use files::{Files, Stamps};
pub use limits::Limit;
pub(crate) use listeners::read_certificate;
pub use listeners::{Acme, DecideFor, Endpoint, Listener, Tls};
pub use llm::{Llm, OTHER_MODELS, Weights};
pub(crate) use machine::max_descriptors;
pub use per::{Per, Place};
pub use remote::{Remote, UrlSource};
pub use routes::{Mcp, Route};
pub use schema::schema;
pub use server::{AccessLog, LogTarget, Server};
pub use source::Purpose;
pub use store::{OnFailure, Store, Topology};
pub(crate) use test_cases::{Passes, TestCase, USUAL_PEER};
pub(crate) use units::duration;
pub use upstream_headers::{HeaderPart, UpstreamHeaders};
pub use upstreams::{Health, Origin, Scheme, Timeouts, Upstream};
pub use values::SecretText;

use crate::clock::HOUR;
use crate::counter::Algorithm;
use crate::index::{LimitIndex, RouteIndex};
use crate::matching::{HostName, Router};
use indexmap::IndexSet;
use source::Source;
use std::collections::BTreeSet;
use std::path::Path;

/// A whole configuration, with every value checked and every default filled in. It never changes: a
/// reload builds a new one.
#[derive(Debug)]
pub struct Policy {
    /// `[server]`.
    pub server: Server,
    /// `[bounds]`.
    pub bounds: Bounds,
    /// `[[listeners]]`, in the file's order.
    pub listeners: Vec<Listener>,
    /// `[upstreams]`, in the file's order.
    pub upstreams: Vec<Upstream>,
    /// `[credentials]`, with the keys file.
    pub credentials: Credentials,
    /// `[store]`, if counts are shared between nodes.
    pub store: Option<Store>,
    /// `[limits]`, in the file's order.
    pub limits: Vec<Limit>,
    /// `[[routes]]`, in the file's order, and then one more for the requests that none matches.
    pub routes: Vec<Route>,
    /// Finds the index in `routes` for a request.
    pub router: Router,
    /// The request headers that `replay` needs from the access log. None holds a credential.
    pub logged_headers: BTreeSet<String>,
    /// The response headers that limits name in `cost_header`.
    pub cost_headers: BTreeSet<String>,
    /// The methods that are worth looking for in a form's `_method` field, because a route with
    /// limits lists them.
    pub form_methods: Vec<&'static str>,
    /// The URLs that its lists come from. A key set's is not among them.
    pub url_sources: Vec<UrlSource>,
    /// `[events]`.
    pub webhook: Option<Webhook>,
    /// Whether any limit counts by a value that callers choose.
    pub has_chosen_values: bool,
    /// Whether any route requires a credential, or any upstream gets a secret.
    pub has_guards: bool,
    /// Whether any route reads calls of language models.
    pub has_models: bool,
    /// Whether any route has a `reply`.
    pub has_replying_routes: bool,
    /// Whether a credential can change which route a request takes.
    pub routes_by_identity: bool,
    /// `[[tests]]`, if it was loaded to be checked.
    pub(crate) tests: Vec<TestCase>,
    /// The notes that need the file as it is written, one sentence each.
    notes_from_loading: Vec<String>,
}

impl Policy {
    /// Whether every listener answers another proxy's checks, so that nothing is forwarded.
    pub(crate) fn only_decides(&self) -> bool {
        self.listeners
            .iter()
            .all(|listener| listener.decide_for.is_some())
    }

    /// Reads the file at `path` and the files that it names. Each is recorded in `files`, even if
    /// there are errors, so that it can be watched for the fix.
    pub fn load(path: &Path, files: &mut Files) -> Result<Self, ConfigErrors> {
        Self::load_for(Purpose::Use, path, files)
    }

    /// The same for any purpose.
    pub fn load_for(
        purpose: Purpose,
        path: &Path,
        files: &mut Files,
    ) -> Result<Self, ConfigErrors> {
        let text = files
            .read(path)
            .map_err(|error| ConfigError::unreadable(path, &error))?;
        let policy = Self::compile(purpose, Source::shared(path, text), files);
        // Parsing takes many times a file's size, which the allocator would otherwise keep.
        mimalloc::collect(true);
        policy
    }

    /// Reads `text` as if it were the file at `path`.
    pub fn parse(path: &Path, text: &str) -> Result<Self, ConfigErrors> {
        Self::compile(
            Purpose::Check,
            Source::new(path, text),
            &mut Files::default(),
        )
    }

    fn compile(
        purpose: Purpose,
        mut source: Source,
        files: &mut Files,
    ) -> Result<Self, ConfigErrors> {
        source.purpose = purpose;
        let Some(mut file) = source.parse::<file::File>() else {
            return Err(source.take_errors());
        };
        includes::merge(&mut file, &mut source, files);
        let source = &source;
        let mut server = server::compile(&file.server, source, files);
        server.crawlers = crawlers::compile(&file, source, files);
        let mut bounds = bounds::compile(&file.bounds, source);
        let listeners = listeners::compile(&file, &server, source, files);
        let mut credentials = credentials::compile(&file.credentials, source, files);
        let upstreams = upstreams::compile(&file, &credentials, source, files);
        let webhook = file
            .events
            .as_ref()
            .and_then(|table| events::compile(table, source, files));
        let store = file
            .store
            .as_ref()
            .and_then(|store| store::compile(store, source, files));
        let replies = replies::compile(&file, source);
        let limits = limits::compile(&file, &server, &replies, source, files);
        server.limits = routes::server_limits(&file, &limits, source);
        let (mut routes, router) = routes::compile(
            &file, &server, &bounds, &upstreams, &limits, &replies, source,
        );
        for (route, table) in routes.iter_mut().zip(&file.routes) {
            route.filter =
                conditions::compile([&table.when, &table.unless], &server, source, files);
        }
        bounds.fit_bodies(&routes, &file.bounds, source);
        let checks = route_checks::RouteChecks {
            file: &file,
            credentials: &credentials,
            upstreams: &upstreams,
            limits: &limits,
            source,
        };
        checks.run(&routes, &router);
        let notes_on_checks = checks::find_unusable_keys(&file, &server, &limits, &routes, source);
        path_habits::note(&file, source);
        let tests = test_cases::compile(&file, &credentials, source);
        let errors = source.take_errors();
        if !errors.is_empty() {
            return Err(errors);
        }
        credentials.keep_claims(&claims_in_use(&limits, &upstreams));
        let cost_headers = limits
            .iter()
            .filter_map(|limit| limit.cost_header.clone())
            .collect();
        Ok(Self {
            logged_headers: logged_headers(&file, &limits, &routes, &credentials),
            cost_headers,
            tests,
            notes_from_loading: source.take_notes().chain(notes_on_checks).collect(),
            url_sources: std::mem::take(&mut files.url_sources),
            webhook,
            has_chosen_values: limits.iter().any(Limit::has_chosen_value),
            has_guards: routes.iter().any(|route| route.requires_credential)
                || upstreams.iter().any(|upstream| upstream.headers.has_secret),
            has_models: routes.iter().any(|route| route.llm.is_some()),
            has_replying_routes: routes.iter().any(|route| route.reply.is_some()),
            routes_by_identity: routes.iter().any(|route| route.filter.needs_identity()),
            form_methods: routes::form_methods(&routes, &router),
            server,
            bounds,
            listeners,
            upstreams,
            credentials,
            store,
            limits,
            routes,
            router,
        })
    }

    /// The index in `routes` of the route for requests that no other matches.
    pub(crate) fn unmatched(&self) -> RouteIndex {
        RouteIndex::new(self.routes.len() - 1)
    }

    /// The `when` and `unless` of each limit and each route.
    pub(crate) fn filters(&self) -> impl Iterator<Item = &Filter> {
        let of_limits = self.limits.iter().map(|limit| &limit.filter);
        of_limits.chain(self.routes.iter().map(|route| &route.filter))
    }

    /// Whether any limit counts by a value in this part of a request.
    pub(crate) fn counts_by(&self, place: Place) -> bool {
        let mut words = self.limits.iter().flat_map(|limit| &limit.per);
        words.any(|per| matches!(per, Per::Value(own, _) if *own == place))
    }

    /// A source without which the node is not ready, and that has had no copy yet.
    pub(crate) fn awaited_source(&self) -> Option<&Remote> {
        let is_awaited = |source: &&UrlSource| source.is_needed && !source.has_copy;
        Some(&self.url_sources.iter().find(is_awaited)?.remote)
    }

    /// Each model that some route counts apart under this limit.
    pub(crate) fn models_under(&self, limit: LimitIndex) -> IndexSet<&str> {
        let routes = self
            .routes
            .iter()
            .filter(|route| route.limits.contains(&limit));
        let models = routes
            .flat_map(|route| &route.llm)
            .flat_map(|llm| &llm.models);
        models.map(String::as_str).collect()
    }

    /// Whether a route's upstream gets its own `host` in place of the caller's.
    pub(crate) fn replaces_host(&self, route: RouteIndex) -> bool {
        self.routes[route]
            .upstream
            .is_some_and(|upstream| self.upstreams[upstream].host.is_some())
    }

    /// Whether the file says anywhere that callers use this host.
    pub(crate) fn names_host(&self, host: &HostName) -> bool {
        let has_certificate = |listener: &Listener| match &listener.tls {
            Some(Tls::Acme(acme)) => acme
                .domains
                .iter()
                .any(|domain| domain.as_bytes() == host.as_bytes()),
            _ => false,
        };
        self.router.lists_host(host)
            || self.server.hosts.covering(host).next().is_some()
            || self.listeners.iter().any(has_certificate)
    }

    /// If `run` needs a `state_dir` and has none, gives the error that says why.
    ///
    /// This is not an error in the file, since systemd names the directory only to the running
    /// service, and `check` would not see it.
    pub(crate) fn needs_state_dir(&self) -> Option<String> {
        if self.server.state_dir.is_some() {
            return None;
        }
        let is_long =
            |tier: &Tier| tier.rate.algorithm != Algorithm::Concurrent && tier.rate.period > HOUR;
        let long_limit = self
            .limits
            .iter()
            .find(|limit| !limit.shared && limit.tiers.iter().any(is_long));
        let uses_acme = |listener: &Listener| matches!(listener.tls, Some(Tls::Acme(_)));
        let reason = if let Some(Limit { name, .. }) = long_limit {
            format!(
                "the limit \"{name}\" has a window longer than an hour, which a restart would refill"
            )
        } else if self.listeners.iter().any(uses_acme) {
            "`acme` must keep its account and certificates".into()
        } else {
            return None;
        };
        Some(format!("{reason}: set `state_dir` under [server]"))
    }
}

/// The claims that limits count by, and that upstreams' headers name.
fn claims_in_use(limits: &[Limit], upstreams: &[Upstream]) -> Vec<String> {
    let counted_by = limits
        .iter()
        .flat_map(|limit| &limit.per)
        .filter_map(|per| match per {
            Per::Claim(name) => Some(name),
            _ => None,
        });
    let in_headers = upstreams
        .iter()
        .flat_map(|upstream| upstream.headers.claims());
    let distinct: BTreeSet<_> = counted_by.chain(in_headers).cloned().collect();
    distinct.into_iter().collect()
}

/// The request headers that routes and limits look at, except those that may hold a credential.
fn logged_headers(
    file: &file::File,
    limits: &[Limit],
    routes: &[Route],
    credentials: &Credentials,
) -> BTreeSet<String> {
    let mut names: BTreeSet<_> = limits
        .iter()
        .flat_map(Limit::headers)
        .chain(routes.iter().flat_map(|route| route.filter.headers()))
        .map(str::to_ascii_lowercase)
        .collect();
    if file.routes.iter().any(|route| route.accept.is_some()) {
        names.insert("accept".into());
    }
    if !file.crawlers.is_empty() {
        names.insert("user-agent".into());
    }
    names.retain(|name| !credentials.may_be_in(name));
    names
}

/// Reads only the admin listener's address and token. The operator's commands must work even if the
/// rest of the file has errors, or names files that this user cannot read.
pub(crate) fn admin_access(
    path: &Path,
) -> Result<(Option<Endpoint>, Vec<SecretText>), ConfigErrors> {
    let files = &mut Files::default();
    let text = files
        .read(path)
        .map_err(|error| ConfigError::unreadable(path, &error))?;
    let source = Source::shared(path, text);
    let Some(file) = source.parse::<file::File>() else {
        return Err(source.take_errors());
    };
    // Discards the errors of the keys that parsing skipped.
    source.take_errors();
    let access = server::admin(&file.server, &source, files);
    let errors = source.take_errors();
    if !errors.is_empty() {
        return Err(errors);
    }
    Ok(access)
}
