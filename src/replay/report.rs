//! Adds up the gate's decisions during a replay, and turns them into a [`Report`].
//!
//! Besides the refusals, it follows what each caller would have used with no limit in the way. That
//! gives the histogram of peaks, and the settings that would have spared nearly every caller.

use super::bans::{BanTally, Banned};
use super::caveats::Caveats;
use super::line::Line;
use super::models::{ModelReport, ModelTallies};
use super::reader::LeftOut;
use super::visitors::{CrawlerReport, NetworkReport, Visitors};
use crate::clock::{MonoTime, WallTime};
use crate::config::{Allowance, Limit, Policy};
use crate::counter::{Algorithm, Key, Rate, Usage};
use crate::gate::{Charge, Decision, Ticket};
use crate::index::TierIndex;
use crate::message::{Headers, Request};
use crate::observe::{CounterLabel, timestamp};
use rapidhash::RapidHashMap;
use serde::Serialize;
use std::ops::Range;

/// With more callers than this under one rate, only a uniform sample of them is followed, to bound
/// memory.
const MAX_SAMPLED_CALLERS: usize = 400_000;
/// Charges are applied in batches of this size. With many callers each lookup misses the CPU cache,
/// and in a tight loop those misses overlap.
const BATCH_SIZE: usize = 64;
/// With more refused callers than this under one rate, the less refused half is forgotten.
const MAX_REFUSED_CALLERS: usize = 100_000;
/// How many of the most refused callers the report names.
const MAX_NAMED: usize = 10;
/// How many of the banned callers the report names.
const MAX_BANNED_NAMED: usize = 50;

/// The result of a replay. `tidegate replay --json` prints it as it is.
#[derive(Debug, Serialize)]
pub struct Report {
    /// The lines that could be read, each of which is one request.
    pub requests: u64,
    /// The requests that would have been refused.
    pub refused: u64,
    /// The lines that are other messages of a server, such as its errors.
    pub skipped: u64,
    /// The lines that could not be read.
    pub unreadable: u64,
    /// The first of those, with its file name, its line number and the cause.
    pub first_unreadable: Option<String>,
    /// The time of the first request, in RFC 3339.
    pub from: String,
    /// The time of the last request, in RFC 3339.
    pub until: String,
    /// One entry for each rate of each limit, in the file's order of limits.
    pub limits: Vec<LimitReport>,
    /// The crawlers that came, the busiest first.
    pub crawlers: Vec<CrawlerReport>,
    /// The busiest networks, if the file defines crawlers or networks.
    pub networks: Vec<NetworkReport>,
    /// The language models that were called.
    pub models: Vec<ModelReport>,
    /// Sentences on where the logs lack something that could change the result.
    pub caveats: Vec<String>,
}

/// One limit, at one of its rates.
#[derive(Debug, Serialize)]
pub struct LimitReport {
    /// The limit's name.
    pub name: String,
    /// The rate that these callers had.
    pub rate: String,
    /// Whether it is a shadow limit, whose refusals are only recorded.
    pub shadow: bool,
    /// The requests that it counted.
    pub requests: u64,
    /// The requests that it would have refused.
    pub refused: u64,
    /// The distinct callers that it counted.
    pub callers: u64,
    /// The callers that it would have refused at least once.
    pub callers_refused: u64,
    /// Whether the figures on callers come from a sample.
    pub estimated: bool,
    /// The callers with the most refusals, highest first.
    pub most_refused: Vec<Refused>,
    /// The bans that it would have begun.
    pub bans: u64,
    /// The callers that it would have banned.
    pub callers_banned: u64,
    /// Those with the most bans, highest first.
    pub most_banned: Vec<Banned>,
    /// A histogram of callers, by their highest use in one window or one burst.
    pub peaks: Vec<Bar>,
    /// The lowest setting that covers the peaks of 99% of the callers, and so refuses none of them.
    /// It is `None` if no request was counted.
    pub spares_99: Option<String>,
    /// The same for 99.9% of the callers.
    pub spares_99_9: Option<String>,
}

/// A caller who would have been refused.
#[derive(Debug, Serialize)]
pub struct Refused {
    /// Its values, as `tidegate inspect` takes them.
    pub caller: Vec<String>,
    /// How many of its requests would have been refused.
    pub refused: u64,
}

/// One bar of the histogram of peaks.
#[derive(Debug, Serialize)]
pub struct Bar {
    /// The lowest peak that the bar covers.
    pub from: u64,
    /// The highest peak that it covers, which is a power of two.
    pub to: u64,
    /// The callers whose peak is in that range.
    pub callers: u64,
}

/// What a log tells of a response.
pub(super) struct Response<'a> {
    pub status: u16,
    /// Its cost headers.
    pub headers: Headers<'a>,
}

/// What a caller would have used with no limit in its way.
#[derive(Default)]
struct Demand {
    usage: Usage,
    peak: u64,
    was_refused: bool,
}

/// A charge that is yet to be added to its caller's [`Demand`].
struct PendingCharge {
    key: Key,
    rate: Rate,
    /// What it takes when the request is admitted.
    cost: u64,
    /// What stays charged after the response.
    settled_cost: u64,
    now: MonoTime,
    is_refused: bool,
}

/// The totals of one limit at one of its rates.
#[derive(Default)]
struct Tally {
    requests: u64,
    refused: u64,
    /// Whether any request had all the values that the limit counts by.
    has_named_callers: bool,
    pending: Vec<PendingCharge>,
    demands: RapidHashMap<Key, Demand>,
    /// How often the sample has been halved. Keys are hashes, so keeping only those that start with
    /// this many zero bits gives a uniform sample.
    halvings: u32,
    /// How often each caller was refused, and who it is.
    refusals: RapidHashMap<Key, (u64, CounterLabel)>,
    bans: BanTally,
}

/// The running totals of a replay.
pub(super) struct Tallies {
    /// The requests replayed so far.
    pub requests: u64,
    /// What the logs have lacked so far.
    pub caveats: Caveats,
    refused: u64,
    /// By limit, then by tier.
    limits: Vec<RapidHashMap<TierIndex, Tally>>,
    models: ModelTallies,
    visitors: Visitors,
}

impl Tallies {
    /// Starts the totals of each of the policy's limits at zero.
    pub fn new(policy: &Policy) -> Self {
        let limits = policy
            .limits
            .iter()
            .map(|_| RapidHashMap::default())
            .collect();
        Self {
            requests: 0,
            caveats: Caveats::new(policy),
            refused: 0,
            limits,
            models: ModelTallies::default(),
            visitors: Visitors::default(),
        }
    }

    /// Records a request that the gate has decided on at `now`.
    pub fn add(
        &mut self,
        ticket: &Ticket,
        request: &Request,
        line: &Line,
        response: Option<&Response>,
        is_refused: bool,
        now: MonoTime,
    ) {
        self.requests += 1;
        self.refused += u64::from(is_refused);
        self.caveats.add(line, request, ticket.caller().address);
        if ticket.gate().policy.server.knows_provenance() {
            self.visitors.add(
                ticket.caller().address,
                ticket.provenance(),
                is_refused,
                now,
            );
        }
        if let Some(call) = ticket.model_call() {
            self.models.add(call, is_refused);
        }
        // A request that the server's limits refuse never reaches those of its route.
        let is_screened_out = ticket
            .charges()
            .iter()
            .any(|charge| charge.is_server_limit && charge.refuses());
        for charge in ticket.charges() {
            let is_reached = charge.is_server_limit || !is_screened_out;
            if charge.begins_ban {
                let tally = self.limits[charge.limit].entry(charge.tier).or_default();
                tally.bans.add(charge, ticket, request, line.time);
            }
            let is_counted = charge.cost > 0 && charge.rate().algorithm != Algorithm::Concurrent;
            if is_reached && is_counted {
                let tally = self.limits[charge.limit].entry(charge.tier).or_default();
                tally.add(charge, ticket, request, response, now);
            }
        }
    }

    /// Finishes the report. `times` runs from the first request to the last.
    pub fn report(self, policy: &Policy, times: Range<WallTime>, left_out: LeftOut) -> Report {
        let lacking_values: Vec<_> = (policy.limits.iter().zip(&self.limits))
            .filter(|(limit, tiers)| {
                let is_by_address =
                    !tiers.is_empty() && tiers.values().all(|tally| !tally.has_named_callers);
                limit.has_chosen_value() && is_by_address
            })
            .map(|(limit, _)| limit)
            .collect();
        let caveats = self.caveats.report(policy, self.requests, &lacking_values);
        let mut limits = Vec::new();
        for (limit, tiers) in policy.limits.iter().zip(self.limits) {
            let mut tiers: Vec<_> = tiers
                .into_iter()
                .map(|(tier, tally)| (Allowance::Tier(tier), tally))
                .collect();
            tiers.sort_by_key(|(tier, _)| *tier);
            if tiers.is_empty() {
                tiers.push((limit.allowances.ordinary, Tally::default()));
            }
            for (allowance, tally) in tiers {
                limits.push(tally.report(limit, allowance));
            }
        }
        let (crawlers, networks) = self.visitors.report(&policy.server);
        Report {
            crawlers,
            networks,
            requests: self.requests,
            refused: self.refused,
            skipped: left_out.skipped,
            unreadable: left_out.unreadable,
            first_unreadable: left_out.first_unreadable,
            from: timestamp(times.start),
            until: timestamp(times.end),
            limits,
            models: self.models.report(),
            caveats,
        }
    }
}

impl Tally {
    /// Records one of `ticket`'s charges.
    fn add(
        &mut self,
        charge: &Charge,
        ticket: &Ticket,
        request: &Request,
        response: Option<&Response>,
        now: MonoTime,
    ) {
        let is_refused = charge.decision == Decision::Refused;
        self.requests += 1;
        self.has_named_callers |= !charge.is_anonymous;
        if charge.key.leading_zeros() >= self.halvings {
            let limit = &ticket.gate().policy.limits[charge.limit];
            let settled_cost = response.map_or(charge.cost, |response| {
                limit.settled_cost(charge.cost, response.status, Some(&response.headers))
            });
            self.pending.push(PendingCharge {
                key: charge.key,
                rate: *charge.rate(),
                cost: charge.cost,
                settled_cost,
                now,
                is_refused,
            });
        }
        if is_refused {
            self.refused += 1;
            let (count, _) = self
                .refusals
                .entry(charge.key)
                .or_insert_with(|| (0, ticket.counter_label(charge, request)));
            *count += 1;
        }
        if self.pending.len() == BATCH_SIZE {
            self.apply_pending();
        }
        if self.refusals.len() > MAX_REFUSED_CALLERS {
            self.forget_least_refused();
        }
    }

    fn apply_pending(&mut self) {
        for charge in self.pending.drain(..) {
            let PendingCharge { rate, now, .. } = charge;
            let demand = self.demands.entry(charge.key).or_default();
            let current = rate.current(demand.usage, now);
            // A request needs room for its charge, even if its response then refunds that.
            let needed = rate.spent(current, now) + charge.cost.max(charge.settled_cost);
            demand.peak = demand.peak.max(needed);
            demand.usage = rate.spend(current, charge.settled_cost, now);
            demand.was_refused |= charge.is_refused;
        }
        if self.demands.len() > MAX_SAMPLED_CALLERS {
            self.halvings += 1;
            self.demands
                .retain(|key, _| key.leading_zeros() >= self.halvings);
        }
    }

    fn forget_least_refused(&mut self) {
        let mut counts: Vec<_> = self.refusals.values().map(|(count, _)| *count).collect();
        let (_, &mut median, _) = counts.select_nth_unstable(MAX_REFUSED_CALLERS / 2);
        self.refusals.retain(|_, (count, _)| *count > median);
    }

    fn report(mut self, limit: &Limit, allowance: Allowance) -> LimitReport {
        self.apply_pending();
        let mut peaks: Vec<_> = self.demands.values().map(|demand| demand.peak).collect();
        peaks.sort_unstable();
        let setting_to_spare = |thousandths| {
            let peak = quantile(&peaks, thousandths)?;
            setting_for_peak(limit, allowance, peak)
        };
        let refused_in_sample = self
            .demands
            .values()
            .filter(|demand| demand.was_refused)
            .count();
        // A sample may miss a few refused callers, who are known all the same.
        let callers_refused = self
            .scale_up(refused_in_sample)
            .max(self.refusals.len() as u64);
        let bans = self.bans.bans;
        let mut most_banned = std::mem::take(&mut self.bans).into_callers();
        let callers_banned = most_banned.len() as u64;
        most_banned.truncate(MAX_BANNED_NAMED);
        LimitReport {
            bans,
            callers_banned,
            most_banned,
            name: limit.name.clone(),
            rate: limit.rate_text(allowance),
            shadow: limit.shadow,
            requests: self.requests,
            refused: self.refused,
            callers: self.scale_up(peaks.len()),
            callers_refused,
            estimated: self.halvings > 0,
            most_refused: self.most_refused(limit),
            peaks: self.histogram(&peaks),
            spares_99: setting_to_spare(990),
            spares_99_9: setting_to_spare(999),
        }
    }

    /// Estimates a number of callers from the number in the sample.
    fn scale_up(&self, sampled: usize) -> u64 {
        (sampled as u64) << self.halvings
    }

    fn most_refused(&self, limit: &Limit) -> Vec<Refused> {
        let mut callers: Vec<_> = self
            .refusals
            .values()
            .map(|(refused, label)| Refused {
                caller: label.values(limit),
                refused: *refused,
            })
            .collect();
        callers.sort_by(|a, b| {
            b.refused
                .cmp(&a.refused)
                .then_with(|| a.caller.cmp(&b.caller))
        });
        callers.truncate(MAX_NAMED);
        callers
    }

    /// Groups the peaks into bars that each end at a power of two.
    fn histogram(&self, sorted_peaks: &[u64]) -> Vec<Bar> {
        let groups = sorted_peaks.chunk_by(|a, b| a.next_power_of_two() == b.next_power_of_two());
        let bar = |group: &[u64]| {
            let to = group[0].next_power_of_two();
            let from = if to == 1 { 0 } else { to / 2 + 1 };
            Bar {
                from,
                to,
                callers: self.scale_up(group.len()),
            }
        };
        groups.map(bar).collect()
    }
}

/// The lowest value that is at least as high as `thousandths` of the values, if there are any.
fn quantile(sorted: &[u64], thousandths: usize) -> Option<u64> {
    let covered = (sorted.len() * thousandths).div_ceil(1000);
    sorted.get(covered.checked_sub(1)?).copied()
}

/// The limit's rate, or for a smooth limit its burst, rewritten so that it just allows `peak`.
fn setting_for_peak(limit: &Limit, allowance: Allowance, peak: u64) -> Option<String> {
    let Allowance::Tier(tier) = allowance else {
        return None;
    };
    let peak = peak.max(1);
    let rate = &limit.tiers[tier].text;
    if limit.algorithm == Algorithm::Smooth {
        return Some(format!("{rate}, burst {peak}"));
    }
    let count_and_period = rate.split_once('/').or_else(|| rate.split_once("per"));
    let period = count_and_period.map_or("", |(_, period)| period.trim());
    Some(format!("{peak}/{period}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quantile_covers_at_least_its_share() {
        let peaks: Vec<u64> = (1..=100).collect();
        assert_eq!(quantile(&peaks, 990), Some(99));
        assert_eq!(quantile(&peaks, 999), Some(100));
        assert_eq!(quantile(&[], 990), None);
    }

    #[test]
    fn bars_end_at_powers_of_two_and_are_scaled_up_from_the_sample() {
        let tally = Tally {
            halvings: 1,
            ..Tally::default()
        };
        let bars = tally.histogram(&[0, 1, 3, 4, 4, 9]);
        let bars: Vec<_> = bars
            .iter()
            .map(|bar| (bar.from, bar.to, bar.callers))
            .collect();
        assert_eq!(bars, [(0, 1, 4), (3, 4, 6), (9, 16, 2)]);
    }
}
