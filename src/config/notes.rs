//! What is shown to the operator about a valid file: a summary, and notes on settings that are
//! allowed but probably not meant.

use super::{Allowance, Limit, Policy};
use crate::address::Prefixes;
use crate::words::counted;
use std::collections::BTreeSet;

/// The most unknown plans that get a note.
const MAX_PLANS_NAMED: usize = 5;

impl Policy {
    /// The size of the policy, such as `3 routes, 2 limits, 1 key`.
    pub(crate) fn summary(&self) -> String {
        let counts = [
            (self.unmatched().get(), "route"),
            (self.limits.len(), "limit"),
            (self.credentials.keys.get().iter().len(), "key"),
        ];
        counts
            .map(|(count, noun)| counted(count as u64, noun))
            .join(", ")
    }

    /// Warnings about settings that are probably not meant, one sentence each.
    pub(crate) fn notes(&self) -> Vec<String> {
        let credentials = &self.credentials;
        let mut notes = self.notes_from_loading.clone();
        let decides = self
            .listeners
            .iter()
            .any(|listener| listener.decide_for.is_some());
        let is_unused = !decides && !self.routes.iter().any(|route| route.needs_identity);
        if credentials.knows_callers() && is_unused {
            notes.push("no route's limits look at credentials: give one per = \"key\" or per = \"account\"".into());
        }
        let plans_of_limits: BTreeSet<&str> = self
            .limits
            .iter()
            .flat_map(|limit| limit.allowances.plans.keys())
            .map(|plan| &**plan)
            .collect();
        let keys = credentials.keys.get();
        let plans_of_keys: BTreeSet<&str> =
            keys.iter().filter_map(|key| key.plan.as_deref()).collect();
        let unknown = plans_of_keys
            .difference(&plans_of_limits)
            .take(MAX_PLANS_NAMED);
        notes.extend(unknown.map(|plan| {
            format!("no limit's `plans` has {plan:?}, so its keys get the ordinary rates")
        }));
        notes.extend(self.limits.iter().filter_map(note_on_wide_ban));
        notes.extend(self.limits.iter().filter_map(note_on_periods));
        notes
    }
}

/// A counter has one window, so a request under a shorter period can end a longer one early.
fn note_on_periods(limit: &Limit) -> Option<String> {
    let allowances = &limit.allowances;
    let mut of_plans: Vec<_> = allowances.plans.values().copied().collect();
    of_plans.sort_unstable();
    let all = [allowances.ordinary].into_iter().chain(of_plans);
    let mut tiers = all.filter_map(|allowance| match allowance {
        Allowance::Tier(tier) => Some(&limit.tiers[tier]),
        Allowance::Unlimited => None,
    });
    let first = tiers.next()?;
    let other = tiers.find(|tier| tier.rate.period != first.rate.period)?;
    Some(format!(
        "the limit {:?} has plans with different periods, {:?} and {:?}, so a caller who uses both \
         can have its count reset early: write them with one period, or make two limits",
        limit.name, first.text, other.text
    ))
}

fn note_on_wide_ban(limit: &Limit) -> Option<String> {
    let Prefixes { ipv4, ipv6 } = limit.prefixes;
    let network = if ipv4 < Prefixes::USUAL.ipv4 {
        format!("IPv4 /{ipv4}")
    } else {
        format!("IPv6 /{ipv6}")
    };
    let is_wide = ipv4 < Prefixes::USUAL.ipv4 || ipv6 < Prefixes::USUAL.ipv6;
    (limit.ban.is_some() && is_wide).then(|| {
        format!(
            "the limit {:?} bans a whole {network}, so one caller can get its neighbours banned",
            limit.name
        )
    })
}
