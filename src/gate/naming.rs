//! From the values that an operator types to the counters that they may mean.
//!
//! The same words can name several counters. `10.9.8.7` may be an anonymous caller or an account, and
//! two keys may have one name. [`CounterLabel::kind`] tells such counters apart.

use super::Gate;
use super::counter_key::Subject;
use super::values::{Values, canonical_or_hash};
use crate::address::{Address, AddressRange};
use crate::caller::{AnonymousReason, Caller, Country, Identity, Provenance, Standing, parse_asn};
use crate::clock::Clock;
use crate::config::{Limit, Per};
use crate::counter::Key;
use crate::index::LimitIndex;
use crate::llm::canonical_model;
use crate::message::{Header, Headers, Request};
use crate::observe::{CounterLabel, OTHER, Sighting};
use crate::store::StoreError;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

/// Why a counter could not be inspected or reset. Each message tells the operator what to do.
#[derive(Debug, thiserror::Error)]
pub enum InspectError {
    /// The limit's name, and the names that exist.
    #[error("there is no limit {0:?}; the limits are {1}")]
    UnknownLimit(String, String),
    /// The value, and what is wrong with it.
    #[error("{0:?}: {1}")]
    BadValue(String, String),
    /// There are more or fewer values than the limit's `per` has words.
    #[error("the limit {limit:?} counts per [{per}]: give one value for each{alternative}")]
    WrongNumberOfValues {
        /// The limit's name.
        limit: String,
        /// The words of its `per`.
        per: String,
        /// What else would do, if anything.
        alternative: &'static str,
    },
    /// The name that was given.
    #[error("no key is named {0:?}; write NAME or ACCOUNT/NAME, or ACCOUNT/APP for a token")]
    UnknownKey(String),
    /// What was given for `--as`.
    #[error("no such caller counts as {0:?}; leave out --as")]
    UnknownKind(String),
    /// A value may be only the start of the caller's, or have had bytes replaced.
    #[error(
        "this caller's value was too long to keep, or is not text; give all of it to `tidegate inspect`"
    )]
    Abridged,
    /// A reset of a concurrent limit.
    #[error("a concurrent limit has nothing to reset: its slots come back as requests end")]
    NothingToReset,
    /// A reset of a shared limit that did not reach the store.
    #[error("the store is down, so nothing was reset")]
    StoreDown(StoreError),
}

/// A counter as an operator names it.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct CounterQuery {
    /// The limit's name.
    pub limit: String,
    /// One for each word of the limit's `per`, or the address of an anonymous caller.
    pub values: Vec<String>,
    /// Which counter is meant, if the values name several.
    pub kind: Option<String>,
}

/// A counter, with all that a request would need to be charged to it.
#[derive(Clone)]
pub struct NamedCounter {
    pub(super) limit: LimitIndex,
    pub(super) caller: Caller,
    /// Whether the caller's identity is that of a key, or of a token that has been presented.
    pub(super) has_real_identity: bool,
    /// The keys and the recent tokens of its account that draw on it. Their rates may differ.
    pub(super) credentials: Vec<Arc<Identity>>,
    /// Its latest request, if this node has served one in the last hour.
    pub(super) sighting: Option<Sighting>,
    pub(super) callee: String,
    pub(super) values: Values,
    pub(super) provenance: Provenance,
    host: String,
    headers: Vec<(String, String)>,
}

impl NamedCounter {
    fn new(limit: LimitIndex, address: Address) -> Self {
        Self {
            limit,
            caller: Caller {
                address,
                via_trusted: true,
                identity: Err(AnonymousReason::Missing),
            },
            has_real_identity: false,
            credentials: Vec::new(),
            sighting: None,
            callee: String::new(),
            values: Values::default(),
            provenance: Provenance::default(),
            host: String::new(),
            headers: Vec::new(),
        }
    }

    /// The headers that its limit counts by.
    pub(super) fn headers(&self) -> Vec<Header<'_>> {
        let headers = self.headers.iter();
        let headers = headers.map(|(name, value)| Header {
            name,
            value: value.as_bytes(),
        });
        headers.collect()
    }

    /// A request that would be charged to it.
    pub(super) fn request<'a>(&'a self, headers: &'a [Header<'a>]) -> Request<'a> {
        Request {
            method: "GET",
            target: "/",
            host: self.host.as_bytes(),
            headers: Headers::new(headers),
            peer: self.caller.address,
            tls: false,
            has_body: false,
        }
    }
}

impl Gate {
    /// Every counter that the query may mean. There is at least one.
    pub fn counters_named(
        &self,
        query: &CounterQuery,
        clock: &impl Clock,
    ) -> Result<Vec<NamedCounter>, InspectError> {
        let limit = self.limit_named(&query.limit)?;
        let identities = self.identities_named(&query.values, clock);
        let mut counters = self.counters_for(limit, &query.values, &identities, clock)?;
        if let Some(kind) = &query.kind {
            let limit = &self.policy.limits[limit];
            counters.retain(|counter| self.key_and_label(counter).1.kind(limit) == *kind);
            if counters.is_empty() {
                return Err(InspectError::UnknownKind(kind.clone()));
            }
        }
        let is_abridged = query
            .values
            .iter()
            .any(|value| CounterLabel::may_be_abridged(value));
        if is_abridged && counters.iter().all(|counter| counter.sighting.is_none()) {
            return Err(InspectError::Abridged);
        }
        Ok(counters)
    }

    /// The keys and the recent tokens that have one of these words as their name or their account.
    /// A key that has called lately is among them even if it has left the keys file since.
    pub(super) fn identities_named(
        &self,
        words: &[String],
        clock: &impl Clock,
    ) -> Vec<Arc<Identity>> {
        let is_named = |identity: &Identity| {
            let has_account = |word: &str| identity.account.as_deref() == Some(word);
            words
                .iter()
                .any(|word| identity.is_called(word) || has_account(word))
        };
        let keys = self.policy.credentials.keys.get();
        let mut found: Vec<_> = keys.iter().filter(|key| is_named(key)).cloned().collect();
        found.sort_by_cached_key(|key| key.label());
        found.extend(self.core.activity.identities(is_named, clock));
        // The first has the present plan: it is from the keys file, or else from the latest request.
        let mut seen = HashSet::new();
        let distinct = found.iter().filter(|each| seen.insert(credential_of(each)));
        distinct.cloned().collect()
    }

    /// An identity as it is now. `None` for a key that has left the keys file.
    fn current(&self, identity: &Arc<Identity>) -> Option<Arc<Identity>> {
        // A credential that only the upstream knows has a hash too, but no account.
        if identity.key.is_some() && identity.account.is_some() {
            self.policy
                .credentials
                .keys
                .get()
                .current(identity)
                .cloned()
        } else {
            Some(identity.clone())
        }
    }

    /// `identities` must hold those that the values name.
    pub(super) fn counters_for(
        &self,
        index: LimitIndex,
        values: &[String],
        identities: &[Arc<Identity>],
        clock: &impl Clock,
    ) -> Result<Vec<NamedCounter>, InspectError> {
        let anonymous = self.anonymous_counter(index, values);
        let named = match self.named_counters(index, values, identities) {
            Err(error) if anonymous.is_none() => return Err(error),
            named => named.unwrap_or_default(),
        };
        let mut counters = indexmap::IndexMap::new();
        for mut counter in anonymous.into_iter().chain(named) {
            let (key, _) = self.key_and_label(&counter);
            counter.sighting = self.core.activity.sighting(key, clock);
            if let Some(sighting) = &counter.sighting {
                counter.caller.address = sighting.caller.address;
            }
            // A key that has moved to another account no longer draws on this counter.
            let sighted = self.as_last_seen(&counter, identities);
            let sighted = sighted.filter(|sighted| self.key_and_label(sighted).0 == key);
            counters.entry(key).or_insert(sighted.unwrap_or(counter));
        }
        Ok(counters.into_values().collect())
    }

    /// The counter with the credential of its latest request, as that credential is now. The values that
    /// an operator types do not say which plan the caller has.
    fn as_last_seen(
        &self,
        counter: &NamedCounter,
        identities: &[Arc<Identity>],
    ) -> Option<NamedCounter> {
        let mut identity = counter.sighting.as_ref()?.caller.identity.clone();
        if let Ok(seen) = &mut identity {
            let is_same = |other: &&Arc<Identity>| credential_of(other) == credential_of(seen);
            let latest = identities.iter().find(is_same).unwrap_or(seen);
            *seen = self.current(latest)?;
        }
        let mut counter = counter.clone();
        counter.caller.identity = identity;
        counter.has_real_identity = true;
        Some(counter)
    }

    pub(super) fn key_and_label(&self, counter: &NamedCounter) -> (Key, CounterLabel) {
        let headers = counter.headers();
        let subject = Subject {
            request: &counter.request(&headers),
            caller: &counter.caller,
            values: &counter.values,
            provenance: &counter.provenance,
        };
        let (limit, callee) = (counter.limit, &counter.callee);
        let is_anonymous = subject.is_anonymous(&self.policy.limits[limit]);
        (
            self.counter_key(limit, subject, is_anonymous, callee),
            self.label(limit, subject, is_anonymous, callee),
        )
    }

    fn limit_named(&self, name: &str) -> Result<LimitIndex, InspectError> {
        let names = || self.policy.limits.iter().map(|limit| limit.name.as_str());
        match names().position(|each| each == name) {
            Some(position) => Ok(LimitIndex::new(position)),
            None => Err(InspectError::UnknownLimit(
                name.into(),
                names().collect::<Vec<_>>().join(", "),
            )),
        }
    }

    /// An anonymous caller is named by its address, and then by the tool or the model if the limit
    /// counts by one.
    fn anonymous_counter(&self, index: LimitIndex, values: &[String]) -> Option<NamedCounter> {
        let per = &self.policy.limits[index].per;
        let expected = 1 + usize::from(per.iter().any(Per::is_callee));
        if !per.iter().any(Per::may_be_absent) || values.len() != expected {
            return None;
        }
        let address = parse_address(&values[0]).ok()?;
        let mut counter = NamedCounter::new(index, address);
        counter.provenance = self
            .policy
            .server
            .provenance_of(&Headers::new(&[]), address);
        if let Some(callee) = values.get(1) {
            counter.callee = self.callee_named(index, callee);
        }
        Some(counter)
    }

    /// The counters of callers who have every value that the limit counts by.
    fn named_counters(
        &self,
        index: LimitIndex,
        values: &[String],
        identities: &[Arc<Identity>],
    ) -> Result<Vec<NamedCounter>, InspectError> {
        let limit = &self.policy.limits[index];
        check_number_of_values(limit, values)?;
        let mut counter = NamedCounter::new(index, Address::UNIX);
        let mut typed = Identity {
            account: Some("".into()),
            ..Identity::default()
        };
        let mut key_name = None;
        for (per, value) in limit.per.iter().zip(values) {
            match per {
                Per::Key => key_name = Some(value),
                Per::Account => typed.account = Some(value.as_str().into()),
                Per::App => typed.app = value.as_str().into(),
                Per::Claim(name) => {
                    let claim = (name.as_str().into(), value.as_str().into());
                    typed.claims = [&typed.claims[..], &[claim]].concat().into();
                }
                _ => self.read_value(&mut counter, per, value)?,
            }
        }
        let with_identity = |identity: Arc<Identity>, is_real| {
            let mut counter = counter.clone();
            counter.caller.identity = Ok(identity);
            counter.has_real_identity = is_real;
            counter
        };
        if let Some(name) = key_name {
            let keys = identities
                .iter()
                .filter(|identity| identity.is_called(name));
            // A key that has been removed still has a counter of its own.
            let keys = keys.map(|key| self.current(key).unwrap_or_else(|| key.clone()));
            let mut counters: Vec<_> = keys.map(|key| with_identity(key, true)).collect();
            if let Some((account, app)) = name.split_once('/') {
                (typed.account, typed.app) = (Some(account.into()), app.into());
                counters.push(with_identity(Arc::new(typed), false));
            }
            if counters.is_empty() {
                return Err(InspectError::UnknownKey(name.clone()));
            }
            return Ok(counters);
        }
        if !limit.per.iter().any(Per::is_credential) {
            return Ok(vec![counter]);
        }
        let counts_by_app = limit.per.contains(&Per::App);
        let is_any_app = !counts_by_app || omits_app(limit, values);
        let is_its_own = |identity: &Arc<Identity>| {
            identity.account == typed.account
                && (is_any_app || identity.app == typed.app)
                && typed
                    .claims
                    .iter()
                    .all(|(name, value)| identity.claim(name) == Some(value))
        };
        // Where the app is left out, each app of the account may be meant, as may none.
        let mut by_app = BTreeMap::from([(typed.app.clone(), Vec::new())]);
        let current = identities.iter().filter_map(|each| self.current(each));
        for identity in current.filter(is_its_own) {
            let app = if counts_by_app {
                &identity.app
            } else {
                &typed.app
            };
            by_app.entry(app.clone()).or_default().push(identity);
        }
        let with_credentials = |credentials: Vec<Arc<Identity>>| {
            // An account has the rate of its credentials.
            let mut counter = match credentials.first() {
                Some(first) => with_identity(first.clone(), true),
                None => with_identity(Arc::new(typed.clone()), false),
            };
            counter.credentials = credentials;
            counter
        };
        Ok(by_app.into_values().map(with_credentials).collect())
    }

    /// The tool, or the entry of `models` that a call of this model is counted under.
    fn callee_named(&self, limit: LimitIndex, name: &str) -> String {
        let name = name.to_lowercase();
        let is_by_model = self.policy.limits[limit].per.contains(&Per::Model);
        if !is_by_model || self.policy.models_under(limit).contains(name.as_str()) {
            return name;
        }
        let model = canonical_model(&name);
        let routes = self
            .policy
            .routes
            .iter()
            .filter(|route| route.limits.contains(&limit));
        let mut entries = routes
            .flat_map(|route| &route.llm)
            .map(|llm| &llm.models[llm.position_of(Some(&model))]);
        entries
            .find(|entry| *entry != OTHER)
            .map_or(OTHER, |entry| entry)
            .into()
    }

    /// Reads a value that is no part of a credential.
    fn read_value(
        &self,
        counter: &mut NamedCounter,
        per: &Per,
        value: &str,
    ) -> Result<(), InspectError> {
        match per {
            Per::Address => counter.caller.address = parse_address(value)?,
            Per::Host => counter.host = value.into(),
            Per::Asn => counter.provenance.asn = Some(parse_asn(value).map_err(bad(value))?),
            Per::Country => {
                counter.provenance.country = Some(Country::parse(value).map_err(bad(value))?)
            }
            Per::Crawler => {
                let mut crawlers = self.policy.server.crawlers.list.iter();
                let position =
                    crawlers.position(|crawler| crawler.name.eq_ignore_ascii_case(value));
                let position = position
                    .ok_or("write a name under [crawlers]")
                    .map_err(bad(value))?;
                counter.provenance.crawler = Some((position as u32, Standing::Verified));
            }
            Per::Tool | Per::Model => counter.callee = self.callee_named(counter.limit, value),
            Per::Header(name) => counter.headers.push((name.clone(), value.into())),
            Per::Value(place, _) => {
                let value = canonical_or_hash(*place, value);
                counter
                    .values
                    .extend(value.map(|value| (per.clone(), value)));
            }
            Per::Key | Per::Account | Per::App | Per::Claim(_) => {}
        }
        Ok(())
    }
}

/// What stays the same when a key's plan changes, or when a token is replaced.
fn credential_of(identity: &Identity) -> impl Eq + std::hash::Hash {
    (
        &identity.key,
        &identity.account,
        &identity.app,
        &identity.claims,
    )
}

fn omits_app(limit: &Limit, values: &[String]) -> bool {
    limit.per.last() == Some(&Per::App) && values.len() + 1 == limit.per.len()
}

fn check_number_of_values(limit: &Limit, values: &[String]) -> Result<(), InspectError> {
    if values.len() == limit.per.len() || omits_app(limit, values) {
        return Ok(());
    }
    let words: Vec<_> = limit.per.iter().map(Per::to_string).collect();
    let alternative = if limit.per.iter().any(Per::may_be_absent) {
        ", or the address of an anonymous caller"
    } else {
        ""
    };
    Err(InspectError::WrongNumberOfValues {
        limit: limit.name.clone(),
        per: words.join(", "),
        alternative,
    })
}

/// An address, or the first of a network.
pub(super) fn parse_address(text: &str) -> Result<Address, InspectError> {
    if text == Address::UNIX.to_string() {
        return Ok(Address::UNIX);
    }
    Ok(AddressRange::parse(text).map_err(bad(text))?.first())
}

/// Makes the error for a value from its remedy.
fn bad<R: Into<String>>(value: &str) -> impl FnOnce(R) -> InspectError {
    move |remedy| InspectError::BadValue(value.into(), remedy.into())
}
