//! Which of a limit's rates a caller gets.
//!
//! The first override that fits wins, then the caller's plan, and then the limit's own rate.

use super::addresses;
use super::allowance::{Allowance, Rates};
use super::entries::{self, List};
use super::file;
use super::files::Files;
use super::location::{self, Need};
use super::overrides::{Overrides, Target};
use super::releasable::Releasable;
use super::source::Source;
use super::units::moment;
use super::values::{Spanned, text};
use crate::caller::Caller;
use crate::clock::Clock;
use rapidhash::RapidHashMap;

/// Why a caller has the allowance that it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Basis {
    /// The override at this index in the file fits it.
    Override(usize),
    /// The limit has a rate for its plan.
    Plan,
    /// It lacks a value that the limit counts by.
    Anonymous,
    /// It gets the limit's own rate.
    Rate,
}

/// All the allowances of one limit, by whom they are for.
#[derive(Debug, Default)]
pub struct Allowances {
    /// For callers to whom nothing else applies.
    pub ordinary: Allowance,
    /// For callers who lack a value that the limit counts by.
    pub anonymous: Allowance,
    /// For callers on each plan.
    pub plans: RapidHashMap<Box<str>, Allowance>,
    /// Whether there is any plan or override. If not, a request needs no lookup.
    has_exceptions: bool,
    pub(super) overrides: Releasable<Overrides>,
}

impl Allowances {
    /// A caller's allowance, and why it has it. `is_anonymous` says that the caller lacks a value
    /// that the limit counts by.
    pub fn of(
        &self,
        caller: &Caller,
        is_anonymous: bool,
        clock: &impl Clock,
    ) -> (Allowance, Basis) {
        let fallback = if is_anonymous {
            (self.anonymous, Basis::Anonymous)
        } else {
            (self.ordinary, Basis::Rate)
        };
        if self.has_exceptions {
            self.exception(caller, clock).unwrap_or(fallback)
        } else {
            fallback
        }
    }

    /// The allowance from an override or a plan, if one fits.
    #[inline(never)]
    fn exception(&self, caller: &Caller, clock: &impl Clock) -> Option<(Allowance, Basis)> {
        if let Some(found) = self.overrides.get().find(caller, clock) {
            return Some((found.allowance, Basis::Override(found.index)));
        }
        let plan = caller.identity.as_ref().ok()?.plan.as_ref()?;
        Some((*self.plans.get(plan)?, Basis::Plan))
    }

    /// The limit's own rates, and those of its plans.
    pub(super) fn without_overrides(&self) -> impl Iterator<Item = Allowance> {
        let own = [self.ordinary, self.anonymous];
        own.into_iter().chain(self.plans.values().copied())
    }

    pub(super) fn any_is_unlimited(&self) -> bool {
        self.overrides.get().has_unlimited
            || self
                .without_overrides()
                .any(|allowance| allowance == Allowance::Unlimited)
    }

    /// Whether a credential can change a caller's allowance.
    pub(crate) fn depend_on_identity(&self) -> bool {
        !self.plans.is_empty() || self.overrides.get().depend_on_identity()
    }
}

impl List for file::OverridesFile {
    type Entry = file::Override;
    const NAME: &str = "overrides";

    fn entries(self) -> Option<Vec<Spanned<file::Override>>> {
        self.overrides
    }
}

/// Reads the rate, the plans and the overrides. The allowances index into the tiers of `rates`.
pub(super) fn compile(
    table: &file::Limit,
    name: &Spanned<String>,
    rates: &mut Rates,
    source: &Source,
    files: &mut Files,
) -> Allowances {
    let ordinary =
        rates.rate_or_concurrent(&table.rate, &table.concurrent, None, &name.span, source);
    let anonymous = match &table.anonymous {
        Some(rate) => rates.allowance(rate, None, source),
        None => ordinary,
    };
    let mut plans = RapidHashMap::default();
    for (plan, rate) in &table.plans {
        plans.insert(plan.as_str().into(), rates.allowance(rate, None, source));
    }
    let mut overrides = Overrides::default();
    for entry in &table.overrides {
        let Some(location) = location_of(entry, source) else {
            add_override(&mut overrides, entry, rates, source, files);
            continue;
        };
        location::read(&location, Need::None, source, files, |source, text| {
            add_listed(&mut overrides, text, rates, source)
        });
    }
    Allowances {
        ordinary,
        anonymous,
        has_exceptions: !plans.is_empty() || overrides.count > 0,
        plans,
        overrides: Releasable::new(overrides),
    }
}

/// The source that an entry stands for, if it is not an override itself.
fn location_of(
    entry: &Spanned<file::Override>,
    source: &Source,
) -> Option<Spanned<file::Location>> {
    let is_source = entry.file.is_some()
        || entry.url.is_some()
        || entry.every.is_some()
        || entry.bearer.is_some();
    if !is_source {
        return None;
    }
    let names_caller = [&entry.account, &entry.app, &entry.key]
        .iter()
        .any(|name| name.is_some());
    let has_terms = [&entry.rate, &entry.concurrent, &entry.until]
        .iter()
        .any(|key| key.is_some());
    if names_caller || has_terms || entry.burst.is_some() || !entry.addresses.is_empty() {
        source.report(
            &entry.span,
            "an entry is an override, or a `file` or `url` of overrides; for a list of addresses, \
             write addresses = { file = \"PATH\" }",
        );
    }
    Some(entry.with(file::Location {
        file: entry.file.clone(),
        url: entry.url.clone(),
        every: entry.every.clone(),
        bearer: entry.bearer.clone(),
    }))
}

/// Adds the overrides in the text of a list.
fn add_listed(overrides: &mut Overrides, text: &str, rates: &mut Rates, source: &Source) {
    let keep = |entry: Spanned<file::Override>, _: &Source| Some(entry);
    for entry in entries::read::<file::OverridesFile, _>(source, text, keep) {
        if let Some(location) = location_of(&entry, source) {
            location::path(&location, source);
            continue;
        }
        // The positions inside an entry count from the start of its part of the text.
        source.report_all_at(entry.span.start, || {
            add_override(overrides, &entry, rates, source, &mut Files::default())
        });
    }
}

fn add_override(
    overrides: &mut Overrides,
    entry: &Spanned<file::Override>,
    rates: &mut Rates,
    source: &Source,
    files: &mut Files,
) {
    let burst = rates.burst(&entry.burst, source);
    let allowance =
        rates.rate_or_concurrent(&entry.rate, &entry.concurrent, burst, &entry.span, source);
    let until = text(&entry.until).and_then(|time| source.read(&time, moment));
    let names =
        [&entry.account, &entry.app, &entry.key].map(|name| name.clone().map(Box::<str>::from));
    // An empty account would stand for every credential that has none.
    if source.is_list() && names.iter().flatten().any(|name| name.trim().is_empty()) {
        return source.report_value(
            entry,
            "an override's `account`, `app` or `key` is empty: write its name",
        );
    }
    let target = match (names, !entry.addresses.is_empty()) {
        ([Some(account), None, None], false) => Target::Account(account),
        ([None, Some(app), None], false) => Target::App(app),
        ([Some(account), Some(app), None], false) => Target::AccountAndApp(account, app),
        ([None, None, Some(key)], false) => Target::Key(key),
        ([None, None, None], true) => {
            Target::Addresses(addresses::read(&entry.addresses, Need::None, source, files))
        }
        _ => {
            let message = "an override names an `account`, an `app`, both, a `key`, or `addresses`";
            return source.report_missing(&entry.span, message);
        }
    };
    overrides.add(target, allowance, until);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::address::Address;
    use crate::caller::Identity;
    use crate::clock::VirtualClock;
    use crate::config::Policy;
    use std::sync::Arc;

    #[test]
    fn the_first_override_wins_and_then_the_plan_and_then_the_rate() {
        let text = "
        listeners = [{ address = '127.0.0.1:0' }]
        upstreams.default.servers = 'http://127.0.0.1:3000'
        [limits.api]
        rate = '1/s'
        plans.pro = '2/s'
        overrides = [{ app = 'cli', rate = '3/s' }, { account = 'acme', rate = '4/s' }]
    ";
        let policy = Policy::parse("".as_ref(), text).unwrap();
        let limit = &policy.limits[0];
        let rate_of = |account: &str, app: &str, plan: &str| {
            let identity = Identity {
                account: Some(account.into()),
                app: app.into(),
                plan: Some(plan.into()),
                ..Identity::default()
            };
            let caller = Caller {
                address: Address::UNIX,
                via_trusted: false,
                identity: Ok(Arc::new(identity)),
            };
            let (allowance, _) = limit
                .allowances
                .of(&caller, false, &VirtualClock::default());
            limit.rate_text(allowance)
        };
        assert_eq!(rate_of("acme", "cli", "pro"), "3/s");
        assert_eq!(rate_of("acme", "web", "pro"), "4/s");
        assert_eq!(rate_of("other", "web", "pro"), "2/s");
        assert_eq!(rate_of("other", "web", "free"), "1/s");
    }
}
