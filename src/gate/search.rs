//! From any text to the counters that it may lead to, under every limit.

use super::Gate;
use super::naming::{NamedCounter, parse_address};
use crate::address::{Address, AddressRange};
use crate::caller::{Caller, Identity};
use crate::clock::Clock;
use crate::config::{Limit, Per};
use crate::counter::Key;
use crate::index::LimitIndex;
use crate::observe::{CallerTotals, CounterLabel, OTHER};
use indexmap::{IndexMap, IndexSet};
use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;

/// Each counter that is found must be read, perhaps from the store.
const MAX_COUNTERS: usize = 1_000;
/// The most callers of the last hour, and the most bans, that a part of a name finds.
const MAX_PARTIAL_MATCHES: usize = 100;

/// What a search has found.
pub struct Found {
    /// Each counter, and whether the text names it exactly. Some of the exact ones may be nobody's.
    pub counters: Vec<(NamedCounter, bool)>,
    /// The recent callers whose counters cannot be read, since only part of a value was kept.
    pub(crate) abridged: Vec<(LimitIndex, CallerTotals)>,
    /// Whether there were more.
    pub is_cut: bool,
}

struct Search<'a, C> {
    gate: &'a Gate,
    clock: &'a C,
    counters: IndexMap<Key, (NamedCounter, bool)>,
    abridged: Vec<(LimitIndex, CallerTotals)>,
    is_cut: bool,
}

impl Gate {
    /// The counters of an address, an account, a key or any other value that a limit counts by. It also
    /// finds the recent and the banned callers who have the text in their name.
    pub fn search(&self, text: &str, clock: &impl Clock) -> Found {
        let mut search = Search {
            gate: self,
            clock,
            counters: IndexMap::new(),
            abridged: Vec::new(),
            is_cut: false,
        };
        let text = text.trim();
        search.add_active(text);
        search.add_exact(text);
        Found {
            counters: search.counters.into_values().collect(),
            abridged: search.abridged,
            is_cut: search.is_cut,
        }
    }
}

impl<C: Clock> Search<'_, C> {
    fn add_exact(&mut self, text: &str) {
        let whole = vec![text.to_owned()];
        // The commands quote a value that has a space, and the page puts a dot between values.
        let words = if text.contains(" · ") {
            text.split(" · ").map(String::from).collect()
        } else {
            shlex::split(text).unwrap_or_default()
        };
        let parts: Vec<_> = text.splitn(2, '/').map(String::from).collect();
        let identities = self
            .gate
            .identities_named(&[&whole[..], &words].concat(), self.clock);
        let readings = IndexSet::from([whole, words, parts]);
        let is_meant = |identity: &&Arc<Identity>| {
            identity.is_called(text) || identity.account.as_deref() == Some(text)
        };
        let meant: Vec<_> = identities.iter().filter(is_meant).cloned().collect();
        for (position, limit) in self.gate.policy.limits.iter().enumerate() {
            if limit.per.is_empty() {
                continue;
            }
            let index = LimitIndex::new(position);
            for values in &readings {
                self.add(index, values, &identities, |_| true, true);
            }
            if !limit.per.iter().all(Per::is_credential) {
                continue;
            }
            for identity in &meant {
                let values = values_of(identity, limit);
                self.add(
                    index,
                    &values,
                    std::slice::from_ref(identity),
                    |_| true,
                    true,
                );
            }
        }
    }

    /// Adds the callers of the last hour, and then those who are banned.
    fn add_active(&mut self, text: &str) {
        let gate = self.gate;
        let pattern = Pattern {
            lowercase: text.to_lowercase(),
            range: AddressRange::parse(text).ok(),
        };
        let indexes = (0..).map(LimitIndex::new);
        let limits: HashMap<_, _> = gate.limits_by_id().map(|(id, _)| id).zip(indexes).collect();
        let (mut recent, _) = gate.core.activity.callers(self.clock);
        recent.retain(|totals| {
            let limit = limits
                .get(&totals.limit)
                .map(|&index| &gate.policy.limits[index]);
            limit.is_some_and(|limit| pattern.matches_caller(totals, limit))
        });
        recent.sort_by_key(|totals| Reverse(totals.counts.iter().sum::<u64>()));
        self.is_cut |= recent.len() > MAX_PARTIAL_MATCHES;
        for totals in recent.into_iter().take(MAX_PARTIAL_MATCHES) {
            let (index, label) = (limits[&totals.limit], &totals.counter_label);
            let values = label.values(&gate.policy.limits[index]);
            let identity = label.caller.identity.as_ref().ok().cloned();
            self.add(
                index,
                &values,
                identity.as_slice(),
                |key| key == totals.key,
                false,
            );
            let is_abridged = values
                .iter()
                .any(|each| CounterLabel::may_be_abridged(each));
            if is_abridged && !self.counters.contains_key(&totals.key) {
                self.abridged.push((index, totals));
            }
        }

        let mut bans = gate.bans_in_force(self.clock);
        bans.retain(|ban| pattern.is_in_any(&ban.caller));
        self.is_cut |= bans.len() > MAX_PARTIAL_MATCHES;
        bans.truncate(MAX_PARTIAL_MATCHES);
        let names: Vec<_> = bans.iter().flat_map(|ban| ban.caller.clone()).collect();
        let identities = gate.identities_named(&names, self.clock);
        for ban in bans {
            let mut limits = gate.policy.limits.iter();
            if let Some(position) = limits.position(|limit| limit.name == ban.limit) {
                self.add(
                    LimitIndex::new(position),
                    &ban.caller,
                    &identities,
                    |_| true,
                    false,
                );
            }
        }
    }

    /// Adds the counters that these values name and `is_wanted` accepts.
    fn add(
        &mut self,
        limit: LimitIndex,
        values: &[String],
        identities: &[Arc<Identity>],
        is_wanted: impl Fn(Key) -> bool,
        is_exact: bool,
    ) {
        if self.counters.len() >= MAX_COUNTERS {
            self.is_cut = true;
            return;
        }
        // Values that the limit cannot count by name nothing under it.
        let counters = self
            .gate
            .counters_for(limit, values, identities, self.clock);
        for counter in counters.unwrap_or_default() {
            let (key, label) = self.gate.key_and_label(&counter);
            // Any text at all is an unlisted host or model.
            let has_other = |values: &[String]| values.iter().any(|value| value == OTHER);
            let is_catch_all =
                has_other(&label.values(&self.gate.policy.limits[limit])) && !has_other(values);
            if is_wanted(key) && !is_catch_all {
                self.counters.insert(key, (counter, is_exact));
            }
        }
    }
}

/// The values that name an identity's counter under a limit that counts only by credentials.
fn values_of(identity: &Arc<Identity>, limit: &Limit) -> Vec<String> {
    let caller = Caller {
        address: Address::UNIX,
        via_trusted: true,
        identity: Ok(identity.clone()),
    };
    CounterLabel::new(&caller, false).values(limit)
}

/// A text as a part of a name, and as an address or a range if it is one.
struct Pattern {
    lowercase: String,
    range: Option<AddressRange>,
}

impl Pattern {
    fn is_in_any(&self, names: &[String]) -> bool {
        names.iter().any(|name| match &self.range {
            // Otherwise 10.0.0.1 would find 10.0.0.17.
            Some(range) => parse_address(name).is_ok_and(|own| range.bits().contains(&own.bits())),
            None => name.to_lowercase().contains(&self.lowercase),
        })
    }

    fn matches_caller(&self, totals: &CallerTotals, limit: &Limit) -> bool {
        let label = &totals.counter_label;
        let mut names = label.values(limit);
        names.extend(
            label
                .caller
                .identity
                .iter()
                .map(|identity| identity.label()),
        );
        names.extend(totals.addresses.iter().map(Address::to_string));
        self.is_in_any(&names)
    }
}
