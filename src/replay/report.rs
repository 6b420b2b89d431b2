//! Adds up the gate's decisions during a replay, and turns them into a [`Report`].
//!
//! Besides the refusals, it follows what each caller would have used with no limit in the way. That
//! gives the histogram of peaks, and the settings that would have spared nearly every caller.

use super::bans::{BanTally, Banned};
use super::line::Line;
use super::models::{ModelReport, ModelTallies};
use super::reader::LeftOut;
use super::visitors::{CrawlerReport, NetworkReport, Visitors};
use crate::clock::{MonoTime, WallTime};
use crate::config::{Allowance, Limit, Per, Policy};
use crate::counter::{Algorithm, Key, Rate, Usage};
use crate::gate::{Charge, Decision, Ticket};
use crate::index::TierIndex;
use crate::message::Request;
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
    /// The lowest setting that would have refused none of 99% of the callers. It is `None` if no
    /// request was counted.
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
    cost: u64,
    now: MonoTime,
    is_refused: bool,
}

/// The totals of one limit at one of its rates.
#[derive(Default)]
struct Tally {
    requests: u64,
    refused: u64,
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
    /// Those that came too far out of order to be replayed at their own time.
    pub late: u64,
    refused: u64,
    /// By limit, then by tier.
    limits: Vec<RapidHashMap<TierIndex, Tally>>,
    models: ModelTallies,
    visitors: Visitors,
    /// Whether any line was logged by a server other than tidegate.
    has_foreign_lines: bool,
    has_whole_seconds: bool,
    lacks_zones: bool,
    lacks_hosts: bool,
    has_addresses_from_headers: bool,
    /// Whether any line has a status.
    has_statuses: bool,
    /// The headers that rules look at, and that no line has had so far.
    unseen_headers: Vec<String>,
    /// The requests from private addresses.
    from_private: u64,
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
            late: 0,
            refused: 0,
            limits,
            models: ModelTallies::default(),
            visitors: Visitors::default(),
            has_foreign_lines: false,
            has_whole_seconds: false,
            lacks_zones: false,
            lacks_hosts: false,
            has_addresses_from_headers: false,
            has_statuses: false,
            unseen_headers: policy.logged_headers.iter().cloned().collect(),
            from_private: 0,
        }
    }

    /// Records a request that the gate has decided on at `now`.
    pub fn add(
        &mut self,
        ticket: &Ticket,
        request: &Request,
        line: &Line,
        is_refused: bool,
        now: MonoTime,
    ) {
        self.requests += 1;
        self.refused += u64::from(is_refused);
        self.has_foreign_lines |= !line.is_own;
        self.has_whole_seconds |= line.has_whole_seconds;
        self.lacks_zones |= line.lacks_zone;
        self.has_addresses_from_headers |= line.is_address_from_header;
        self.has_statuses |= line.status != 0;
        if line.details.is_some() {
            self.unseen_headers
                .retain(|name| request.headers.named(name).next().is_none());
        }
        self.from_private += u64::from(ticket.caller().address.is_private());
        self.lacks_hosts |= request.host.is_empty();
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
                tally.add(charge, ticket, request, line.status, now);
            }
        }
    }

    /// Finishes the report. `times` runs from the first request to the last.
    pub fn report(self, policy: &Policy, times: Range<WallTime>, left_out: LeftOut) -> Report {
        let caveats = self.caveats(policy);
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

    fn caveats(&self, policy: &Policy) -> Vec<String> {
        let any_limit = |test: &dyn Fn(&Limit) -> bool| policy.limits.iter().any(test);
        let late = format!(
            "{} lines were too far out of order, and were taken as later than they say.",
            self.late
        );
        let unseen_headers = format!(
            "Rules look at headers that no line has: {}.",
            self.unseen_headers.join(", ")
        );
        let caveats = [
            (
                self.has_foreign_lines,
                "These logs hold no credentials, so every caller counts as anonymous.",
            ),
            (
                self.has_foreign_lines,
                "These logs hold no bodies, so on an MCP route each POST counts as one tool call.",
            ),
            (
                self.has_foreign_lines && any_limit(&|limit| limit.cost_header.is_some()),
                "These logs hold no `cost_header`, so each request has its route's cost.",
            ),
            (
                self.has_foreign_lines && !self.unseen_headers.is_empty(),
                &unseen_headers,
            ),
            (
                self.has_foreign_lines && !self.has_statuses,
                "No line has a status, so `count_status` refunds nothing.",
            ),
            (
                self.has_addresses_from_headers,
                "Some callers are known only from a header such as X-Forwarded-For, which they can forge unless your proxy sets it.",
            ),
            (
                self.lacks_zones,
                "Some times name no time zone, and are taken as UTC.",
            ),
            (
                self.has_whole_seconds && any_limit(&|limit| limit.algorithm == Algorithm::Smooth),
                "The times are whole seconds, so a second's requests come as one burst, which a smooth limit feels.",
            ),
            (
                self.lacks_hosts
                    && (policy.router.has_host_rules()
                        || any_limit(&|limit| limit.per.contains(&Per::Host))),
                "Some lines name no host: they count as one host, and match no route that lists hosts.",
            ),
            (
                any_limit(&|limit| limit.algorithm == Algorithm::Concurrent),
                "Requests are replayed one at a time, so concurrent limits refuse nobody.",
            ),
            (
                self.has_foreign_lines && self.from_private * 2 > self.requests,
                "Most callers have private addresses. If those are your proxies, log X-Forwarded-For and list them in `trusted_proxies`.",
            ),
            (
                self.has_foreign_lines && policy.has_models,
                "These logs hold no models or tokens, so limits on those refuse nobody.",
            ),
            (
                !self.has_foreign_lines && policy.has_models,
                "A call of a model is charged its logged tokens at once, so no reservation refuses another.",
            ),
            (
                any_limit(&|limit| limit.filter.reads_query())
                    || policy.routes.iter().any(|route| route.filter.reads_query()),
                "Queries are not replayed, so no request has the `query` of a `when` or an `unless`.",
            ),
            (
                policy.server.knows_provenance(),
                "Crawlers and networks are judged by the addresses that they have now.",
            ),
            (self.late > 0, &late),
            (
                true,
                "A log cannot tell how a refused caller would have acted: each is taken to carry on as it did.",
            ),
        ];
        caveats
            .into_iter()
            .filter(|(applies, _)| *applies)
            .map(|(_, caveat)| caveat.into())
            .collect()
    }
}

impl Tally {
    /// Records one of `ticket`'s charges. `status` is that of the logged response.
    fn add(
        &mut self,
        charge: &Charge,
        ticket: &Ticket,
        request: &Request,
        status: u16,
        now: MonoTime,
    ) {
        let is_refused = charge.decision == Decision::Refused;
        self.requests += 1;
        if charge.key.leading_zeros() >= self.halvings {
            let limit = &ticket.gate().policy.limits[charge.limit];
            let cost = if limit.keeps_charge_of(status) {
                charge.cost
            } else {
                0
            };
            self.pending.push(PendingCharge {
                key: charge.key,
                rate: *charge.rate(),
                cost,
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
            demand.usage = rate.spend(current, charge.cost, now);
            demand.peak = demand.peak.max(rate.spent(demand.usage, now));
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
