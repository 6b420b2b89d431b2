//! A limit's `ban`: counting the strikes of callers who do not wait, and refusing those it has banned.
//!
//! Strikes are counted on each node alone, so that a flood never reaches the store.

use super::Gate;
use super::charge::{Charge, Decision};
use super::counter_key::Subject;
use crate::caller::{Ban, BanId};
use crate::clock::{Clock, MonoTime, SECOND, Span, WallTime};
use crate::config::{BanRule, Limit};
use crate::counter::{Key, NEVER};
use crate::lock;
use crate::observe::BANS;
use quick_cache::unsync::Cache;
use std::sync::{Arc, Mutex};

/// The most refused callers whose strikes are followed. Those who ask least are forgotten first.
const MAX_STRIKERS: usize = 200_000;

pub(super) struct Strikes(Mutex<Cache<Key, Striker>>);

#[derive(Default)]
struct Striker {
    /// When the wait of its latest refusal ends.
    wait_ends: MonoTime,
    strikes: u64,
    /// When those strikes stop counting.
    strikes_end: MonoTime,
}

impl Strikes {
    pub fn new() -> Self {
        Self(Mutex::new(Cache::new(MAX_STRIKERS)))
    }

    /// Notes a refused request. Says whether it was the last strike before a ban.
    fn note_refusal(
        &self,
        key: Key,
        rule: &BanRule,
        arrived: MonoTime,
        wait_ends: MonoTime,
    ) -> bool {
        let mut strikers = lock(&self.0);
        let Some(mut striker) = strikers.get_mut(&key) else {
            strikers.insert(
                key,
                Striker {
                    wait_ends,
                    ..Striker::default()
                },
            );
            return false;
        };
        let has_waited = arrived >= striker.wait_ends;
        striker.wait_ends = wait_ends;
        if has_waited {
            return false;
        }
        if arrived >= striker.strikes_end {
            striker.strikes = 0;
            striker.strikes_end = arrived + rule.within;
        }
        striker.strikes += 1;
        let is_last = striker.strikes >= rule.after;
        if is_last {
            *striker = Striker::default();
        }
        is_last
    }
}

impl Charge {
    /// Whether its caller is banned under its limit.
    pub fn is_banned(&self) -> bool {
        !self.ban_left.is_zero()
    }

    /// Lays a ban over what the counter says.
    pub(super) fn show_ban(&mut self) {
        if !self.is_banned() {
            return;
        }
        let is_spent = self.remaining.remaining == 0;
        let own_reset = if is_spent {
            self.remaining.reset
        } else {
            Span::ZERO
        };
        self.remaining.reset = own_reset.max(self.ban_left);
        self.remaining.remaining = 0;
        if self.cost > 0 {
            self.decision = Decision::Refused;
            self.wait = self.wait.max(self.ban_left);
        }
    }
}

impl Gate {
    /// Notes in each charge how long its caller is still banned.
    pub(super) fn find_bans(&self, charges: &mut [Charge], subject: Subject, clock: &impl Clock) {
        let wall = clock.wall();
        if !self.core.bans.may_have_any(wall) {
            return;
        }
        for charge in charges {
            let limit = &self.policy.limits[charge.limit];
            if limit.ban.is_some()
                && let Some(ban) = self.latest_ban(self.ban_id(charge, subject), limit, wall)
            {
                charge.ban_left = ban.until.since(wall);
            }
        }
    }

    /// Counts a refusal toward a ban, and begins the ban if it was the last strike.
    pub(super) fn count_strike(
        &self,
        charge: &mut Charge,
        subject: Subject,
        arrived: MonoTime,
        clock: &impl Clock,
    ) {
        let limit = &self.policy.limits[charge.limit];
        let Some(rule) = &limit.ban else { return };
        // A cost that never fits is told no wait, and a ban's own wait is not lengthened.
        if charge.wait == NEVER || charge.is_banned() {
            return;
        }
        let wait = if self.depends_on_responses(charge) {
            SECOND
        } else {
            charge.wait
        };
        let strikes = &self.core.strikes;
        if !strikes.note_refusal(charge.key, rule, arrived, charge.at + wait) {
            return;
        }
        let wall = clock.wall();
        let previous = self.latest_ban(self.ban_id(charge, subject), limit, wall);
        let length = rule.length_after(previous.map_or(Span::ZERO, |ban| ban.length()));
        let ban = self.record_of(charge, subject, wall, length, rule.up_to);
        let length_text = humantime::format_duration(length.into());
        let verb = if limit.shadow {
            "would have banned"
        } else {
            "banned"
        };
        tracing::info!(limit = limit.name, caller = ?ban.caller, "{verb} for {length_text}");
        self.announce_ban(&ban, limit, charge.is_anonymous);
        self.core.bans.add(ban);
        self.limits[charge.limit].decisions.add(BANS, 1);
        charge.ban_left = length;
        charge.begins_ban = true;
        charge.show_ban();
    }

    /// Ends any ban of the charge's caller, and forgets its strikes and its earlier bans.
    pub(super) fn lift_ban(&self, charge: &Charge, subject: Subject, clock: &impl Clock) {
        let Some(rule) = &self.policy.limits[charge.limit].ban else {
            return;
        };
        lock(&self.core.strikes.0).remove(&charge.key);
        // The record must outlive any that another node still has.
        let lifted = self.record_of(charge, subject, clock.wall(), Span::ZERO, 2 * rule.up_to);
        self.core.bans.add(lifted);
    }

    /// Ends a ban that is in force, and gives it. The caller's next ban is as short as a first one.
    pub fn lift_ban_by_id(&self, id: BanId, clock: &impl Clock) -> Option<Arc<Ban>> {
        let wall = clock.wall();
        let ban = self
            .core
            .bans
            .find(id, wall)
            .filter(|ban| wall < ban.until)?;
        self.core.bans.add(Ban {
            since: wall,
            until: wall,
            ..Ban::clone(&ban)
        });
        Some(ban)
    }

    /// The bans in force under this policy, in no particular order.
    pub fn bans_in_force(&self, clock: &impl Clock) -> Vec<Arc<Ban>> {
        let wall = clock.wall();
        let banning: Vec<_> = self
            .policy
            .limits
            .iter()
            .filter(|limit| limit.ban.is_some())
            .collect();
        let is_enforced = |ban: &Ban| {
            let is_its_limit =
                |limit: &&Limit| limit.name == ban.limit && limit.shadow == ban.shadow;
            wall < ban.until && banning.iter().any(is_its_limit)
        };
        let mut bans = self.core.bans.list();
        bans.retain(|ban| is_enforced(ban));
        bans
    }

    pub(super) fn ban_id(&self, charge: &Charge, subject: Subject) -> BanId {
        self.counter_name(charge, subject).ban_id()
    }

    /// A ban from a dry run does not hold once the limit is in force, since its caller was never warned.
    fn latest_ban(&self, id: BanId, limit: &Limit, now: WallTime) -> Option<Arc<Ban>> {
        let found = self.core.bans.find(id, now);
        found.filter(|ban| ban.shadow == limit.shadow)
    }

    fn record_of(
        &self,
        charge: &Charge,
        subject: Subject,
        since: WallTime,
        length: Span,
        remembered_for: Span,
    ) -> Ban {
        let limit = &self.policy.limits[charge.limit];
        Ban {
            id: self.ban_id(charge, subject),
            limit: limit.name.clone(),
            caller: self.counter_label(charge, subject).values(limit),
            since,
            until: since + length,
            forgiven: since + length + remembered_for,
            shadow: limit.shadow,
        }
    }
}
