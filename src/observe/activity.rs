//! What each caller was allowed and refused in the last hour.
//!
//! A request appends to its thread's inbox. [`Activity::collect`] moves the inboxes into a table of
//! fixed size. The table is set-associative: a counter's key picks a set of eight entries, and when
//! that set is full, a new counter evicts its least active entry.

use super::counter_label::CounterLabel;
use super::metrics::Decision;
use super::refusals::{Refusal, Refusals};
use super::stripes::Stripes;
use super::timestamp;
use crate::address::Address;
use crate::caller::{Caller, Identity};
use crate::clock::{Clock, HOUR, MINUTE, MonoTime, WallTime};
use crate::counter::{Key, LimitId};
use crate::lock;
use serde::Serialize;
use smallvec::SmallVec;
use std::sync::{Arc, Mutex, MutexGuard};

const SETS: usize = 4096;
/// The entries in one set.
const WAYS: usize = 8;
/// Inboxes are collected five times a second, so this is enough for 300,000 requests a second on
/// each thread.
const MAX_INBOX: usize = 1 << 16;
/// When an entry must be evicted, having been refused counts as much as this many requests.
const REFUSAL_WEIGHT: u32 = 100_000;
/// The most addresses that are kept for a counter, beside that of its latest request.
const MAX_EARLIER_ADDRESSES: usize = 7;

/// One limit's decision on one request.
pub struct Event {
    /// The key of the caller's counter.
    pub key: Key,
    /// The limit that owns the counter.
    pub limit: LimitId,
    /// What the limit decided. `None` if the caller is unlimited, which adds nothing to its history.
    pub decision: Option<Decision>,
    /// When it decided.
    pub at: MonoTime,
    /// Whose counter it is.
    pub counter_label: CounterLabel,
}

#[derive(Default)]
struct Inbox {
    events: Vec<Event>,
    refusals: Vec<Refusal>,
    has_overflowed: bool,
}

/// The last hour's decisions for each counter, and the latest refusals.
pub struct Activity {
    inboxes: Stripes<Mutex<Inbox>>,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    /// Empty until the first event, so that a proxy with no admin token pays nothing for it.
    sets: Vec<Set>,
    refusals: Refusals,
    /// An emptied inbox, to swap in for a full one.
    spare: Inbox,
    /// When an inbox last lost events because it was full.
    last_overflow: Option<MonoTime>,
    /// When any set last evicted an active entry.
    last_eviction: Option<MonoTime>,
    /// The nanoseconds to add to a monotonic time, wrapping, to get the wall time.
    wall_offset: u64,
    aged_at_minute: u32,
}

/// Up to [`WAYS`] entries. The key and the weight of each are at the same index as the entry.
#[derive(Default)]
struct Set {
    keys: [u64; WAYS],
    /// How active each entry is. The lightest is evicted first.
    weights: [u32; WAYS],
    entries: Vec<Entry>,
    last_eviction: Option<MonoTime>,
}

struct Entry {
    limit: LimitId,
    counter_label: CounterLabel,
    minutes: SmallVec<MinuteCounts, 1>,
    /// The addresses before the one in the label, the latest first.
    earlier_addresses: Vec<Address>,
    last_seen: MonoTime,
    last_refused: Option<MonoTime>,
    /// The set's last eviction before this entry was made. It may have hit this same counter, so
    /// the history may be incomplete for an hour after it.
    prior_eviction: Option<MonoTime>,
}

struct MinuteCounts {
    /// Minutes since the Unix epoch.
    minute: u32,
    /// Indexed by [`Decision`].
    counts: [u32; 3],
}

/// One counter's last hour, as the admin API shows it.
#[derive(Debug, Default, Serialize)]
pub struct History {
    /// Requests that the limit allowed.
    pub allowed: u64,
    /// Requests that it refused, or would have if it is a shadow limit.
    pub refused: u64,
    /// The time of the latest refusal, in RFC 3339.
    pub last_refused: Option<String>,
    /// Whether some of the hour may be missing.
    pub partial: bool,
    /// The minutes in which there were requests.
    pub minutes: Vec<Minute>,
}

/// One minute of a [`History`].
#[derive(Debug, Serialize)]
pub struct Minute {
    /// The start of the minute, in RFC 3339.
    pub minute: String,
    /// Requests that the limit allowed.
    pub allowed: u32,
    /// Requests that it refused, or would have if it is a shadow limit.
    pub refused: u32,
}

/// One counter's totals for the last hour.
pub(crate) struct CallerTotals {
    /// The counter.
    pub key: Key,
    /// The addresses that its requests came from, the latest first.
    pub addresses: SmallVec<Address, 1>,
    /// The limit that owns the counter.
    pub limit: LimitId,
    /// Whose counter it is.
    pub counter_label: CounterLabel,
    /// The requests, indexed by [`Decision`].
    pub counts: [u64; 3],
    /// The time of the latest refusal, in RFC 3339.
    pub last_refused: Option<String>,
}

/// The latest request on a counter.
#[derive(Clone)]
pub struct Sighting {
    /// Who made it.
    pub caller: Caller,
    /// When it came.
    pub at: WallTime,
    /// Its address, and then those of earlier requests.
    pub addresses: Vec<Address>,
}

impl Activity {
    /// Makes an empty record, with an inbox for each of `threads` workers.
    pub fn new(threads: usize) -> Self {
        Self {
            inboxes: Stripes::new(threads),
            table: Mutex::default(),
        }
    }

    /// Queues a decision in this thread's inbox. It is dropped if the inbox is full.
    pub fn record(&self, event: Event) {
        let mut inbox = lock(self.inboxes.own());
        if inbox.events.len() < MAX_INBOX {
            inbox.events.push(event)
        } else {
            inbox.has_overflowed = true
        }
    }

    /// Queues a refusal in this thread's inbox. It is dropped if the inbox is full.
    pub fn record_refusal(&self, refusal: Refusal) {
        let mut inbox = lock(self.inboxes.own());
        if inbox.refusals.len() < MAX_INBOX {
            inbox.refusals.push(refusal)
        } else {
            inbox.has_overflowed = true
        }
    }

    /// Empties the inboxes into the table, and drops what is over an hour old.
    pub fn collect(&self, clock: &impl Clock) {
        let mut table = self.updated_table(clock);
        table.age(unix_minute(clock.wall()));
    }

    /// Locks the table and empties the inboxes into it, so that a reader sees the latest requests.
    fn updated_table(&self, clock: &impl Clock) -> MutexGuard<'_, Table> {
        let mut table = lock(&self.table);
        table.wall_offset = clock.wall().as_nanos().wrapping_sub(clock.now().as_nanos());
        let mut inbox = std::mem::take(&mut table.spare);
        for stripe in self.inboxes.all() {
            std::mem::swap(&mut inbox, &mut lock(stripe));
            if inbox.has_overflowed {
                inbox.has_overflowed = false;
                table.last_overflow = Some(clock.now());
            }
            for event in inbox.events.drain(..) {
                table.add(event);
            }
            for refusal in inbox.refusals.drain(..) {
                table.refusals.add(refusal);
            }
        }
        table.spare = inbox;
        table
    }

    /// The last hour of the counter with this key, minute by minute.
    pub fn history(&self, key: Key, clock: &impl Clock) -> History {
        let table = self.updated_table(clock);
        let mut history = History {
            partial: is_in_last_hour(table.last_overflow, clock),
            ..History::default()
        };
        let Some(entry) = table.entry(key) else {
            let last_eviction = table
                .sets
                .get(set_index(key))
                .and_then(|set| set.last_eviction);
            history.partial |= is_in_last_hour(last_eviction, clock);
            return history;
        };
        history.partial |= is_in_last_hour(entry.prior_eviction, clock);
        history.last_refused = table.last_refused(entry);
        for recorded in entry.last_hour(unix_minute(clock.wall())) {
            let [allowed, refused, shadow_refused] = recorded.counts;
            let refused = refused.saturating_add(shadow_refused);
            history.allowed += u64::from(allowed);
            history.refused += u64::from(refused);
            history.minutes.push(Minute {
                minute: timestamp(WallTime::ZERO + u64::from(recorded.minute) * MINUTE),
                allowed,
                refused,
            });
        }
        history
    }

    /// The totals of every counter used in the last hour, and whether some may be missing.
    pub(crate) fn callers(&self, clock: &impl Clock) -> (Vec<CallerTotals>, bool) {
        let table = self.updated_table(clock);
        let now = unix_minute(clock.wall());
        let mut callers = Vec::new();
        for (key, entry) in table.entries() {
            let counts = entry.totals(now);
            if counts != [0; 3] {
                callers.push(CallerTotals {
                    key,
                    addresses: entry.addresses().collect(),
                    limit: entry.limit,
                    counter_label: entry.counter_label.clone(),
                    counts,
                    last_refused: table.last_refused(entry),
                });
            }
        }
        let last_loss = table.last_overflow.max(table.last_eviction);
        (callers, is_in_last_hour(last_loss, clock))
    }

    /// The latest request on a counter, if it came in the last hour.
    pub fn sighting(&self, key: Key, clock: &impl Clock) -> Option<Sighting> {
        let table = self.updated_table(clock);
        let entry = table.entry(key).filter(|entry| entry.is_recent(clock))?;
        Some(Sighting {
            caller: entry.counter_label.caller.clone(),
            at: table.wall_time(entry.last_seen),
            addresses: entry.addresses().collect(),
        })
    }

    /// The identities of the last hour's callers that `matches` accepts, the latest first.
    pub fn identities(
        &self,
        matches: impl Fn(&Identity) -> bool,
        clock: &impl Clock,
    ) -> Vec<Arc<Identity>> {
        let table = self.updated_table(clock);
        let mut found = Vec::new();
        for (_, entry) in table.entries() {
            if let Ok(identity) = &entry.counter_label.caller.identity
                && matches(identity)
                && entry.is_recent(clock)
            {
                found.push((entry.last_seen, identity.clone()));
            }
        }
        found.sort_by_key(|(last_seen, _)| std::cmp::Reverse(*last_seen));
        found.into_iter().map(|(_, identity)| identity).collect()
    }

    /// The refusal of the request with this id, if it is still kept.
    pub(crate) fn refusal(&self, request_id: &str, clock: &impl Clock) -> Option<Refusal> {
        self.updated_table(clock).refusals.find(request_id).cloned()
    }
}

fn unix_minute(wall: WallTime) -> u32 {
    (wall.as_nanos() / MINUTE.as_nanos()) as u32
}

fn is_in_last_hour(time: Option<MonoTime>, clock: &impl Clock) -> bool {
    time.is_some_and(|time| clock.now() < time + HOUR)
}

fn set_index(key: Key) -> usize {
    (key.get() >> 16) as usize % SETS
}

impl Table {
    fn entries(&self) -> impl Iterator<Item = (Key, &Entry)> {
        let sets = self.sets.iter();
        sets.flat_map(|set| set.keys.into_iter().filter_map(Key::new).zip(&set.entries))
    }

    fn entry(&self, key: Key) -> Option<&Entry> {
        let set = self.sets.get(set_index(key))?;
        set.entries.get(set.find(key)?)
    }

    fn wall_time(&self, at: MonoTime) -> WallTime {
        WallTime::from_nanos(at.as_nanos().wrapping_add(self.wall_offset))
    }

    fn last_refused(&self, entry: &Entry) -> Option<String> {
        entry.last_refused.map(|at| timestamp(self.wall_time(at)))
    }

    fn add(&mut self, event: Event) {
        if self.sets.is_empty() {
            self.sets.resize_with(SETS, Set::default);
        }
        let minute = unix_minute(self.wall_time(event.at));
        let set = &mut self.sets[set_index(event.key)];
        let way = match set.find(event.key) {
            Some(way) => {
                set.entries[way].relabel(event.counter_label);
                way
            }
            None => {
                let entry = Entry {
                    limit: event.limit,
                    counter_label: event.counter_label,
                    minutes: SmallVec::new(),
                    earlier_addresses: Vec::new(),
                    last_seen: event.at,
                    last_refused: None,
                    prior_eviction: set.last_eviction,
                };
                let way = set.way_for_new_entry();
                if set.weights[way] > 0 {
                    // An unlimited caller's plan is not worth another caller's history.
                    if event.decision.is_none() {
                        return;
                    }
                    set.last_eviction = Some(event.at);
                    self.last_eviction = Some(event.at);
                }
                set.put(way, event.key, entry);
                way
            }
        };
        let entry = &mut set.entries[way];
        entry.last_seen = entry.last_seen.max(event.at);
        let Some(decision) = event.decision else {
            return;
        };
        entry.count(minute, decision);
        let mut added_weight = 1;
        if decision != Decision::Allowed {
            if entry.last_refused.is_none() {
                added_weight = REFUSAL_WEIGHT;
            }
            entry.last_refused = Some(event.at);
        }
        set.weights[way] = set.weights[way].saturating_add(added_weight);
    }

    /// Once a minute, drops what is over an hour old, and weighs each entry again.
    fn age(&mut self, now: u32) {
        if self.aged_at_minute == now {
            return;
        }
        self.aged_at_minute = now;
        for set in &mut self.sets {
            for (entry, weight) in set.entries.iter_mut().zip(&mut set.weights) {
                entry.drop_old_minutes(now);
                *weight = entry.weight();
            }
        }
    }
}

impl Set {
    fn find(&self, key: Key) -> Option<usize> {
        self.keys.iter().position(|&held| held == key.get())
    }

    /// The first unused way, whose weight is zero, or else the lightest. Of equals, it is the stalest.
    fn way_for_new_entry(&self) -> usize {
        if self.entries.len() < WAYS {
            return self.entries.len();
        }
        let rank = |&way: &usize| (self.weights[way], self.entries[way].last_seen);
        (0..WAYS).min_by_key(rank).unwrap_or(0)
    }

    fn put(&mut self, way: usize, key: Key, entry: Entry) {
        self.keys[way] = key.get();
        self.weights[way] = 0;
        match self.entries.get_mut(way) {
            Some(evicted) => *evicted = entry,
            None => self.entries.push(entry),
        }
    }
}

impl Entry {
    /// Takes the label of a later request, and remembers the address of the one before.
    fn relabel(&mut self, label: CounterLabel) {
        let previous = self.counter_label.caller.address;
        if previous != label.caller.address {
            self.earlier_addresses
                .retain(|&each| each != label.caller.address);
            self.earlier_addresses.truncate(MAX_EARLIER_ADDRESSES - 1);
            self.earlier_addresses.insert(0, previous);
        }
        self.counter_label = label;
    }

    fn is_recent(&self, clock: &impl Clock) -> bool {
        is_in_last_hour(Some(self.last_seen), clock)
    }

    fn addresses(&self) -> impl Iterator<Item = Address> {
        let latest = self.counter_label.caller.address;
        std::iter::once(latest).chain(self.earlier_addresses.iter().copied())
    }

    fn last_hour(&self, now: u32) -> impl Iterator<Item = &MinuteCounts> {
        self.minutes
            .iter()
            .filter(move |recorded| recorded.minute + 60 > now)
    }

    /// The last hour's requests, indexed by [`Decision`].
    fn totals(&self, now: u32) -> [u64; 3] {
        let mut totals = [0; 3];
        for recorded in self.last_hour(now) {
            for (total, count) in totals.iter_mut().zip(recorded.counts) {
                *total += u64::from(count);
            }
        }
        totals
    }

    fn count(&mut self, minute: u32, decision: Decision) {
        // Inboxes are emptied one after another, so an event may belong to the minute before the
        // newest one.
        let mut newest_two = self.minutes.iter_mut().rev().take(2);
        if let Some(recorded) = newest_two.find(|recorded| recorded.minute == minute) {
            let count = &mut recorded.counts[decision as usize];
            *count = count.saturating_add(1);
        } else {
            let mut counts = [0; 3];
            counts[decision as usize] = 1;
            self.minutes.push(MinuteCounts { minute, counts });
        }
    }

    /// Also drops minutes in the future, which remain when the wall clock is set back.
    fn drop_old_minutes(&mut self, now: u32) {
        self.minutes
            .retain(|recorded| recorded.minute + 60 > now && recorded.minute <= now + 1);
        let was_refused = self.minutes.iter().any(|recorded| {
            let [_, refused, shadow_refused] = recorded.counts;
            refused > 0 || shadow_refused > 0
        });
        if !was_refused {
            self.last_refused = None;
        }
    }

    fn weight(&self) -> u32 {
        let base = if self.last_refused.is_some() {
            REFUSAL_WEIGHT
        } else {
            0
        };
        let counts = self.minutes.iter().flat_map(|recorded| recorded.counts);
        counts.fold(base, u32::saturating_add)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::VirtualClock;

    /// Small keys all fall into the first set.
    fn key(number: u64) -> Key {
        Key::new(number).unwrap()
    }

    fn event(number: u64, decision: Decision, clock: &VirtualClock) -> Event {
        Event {
            key: key(number),
            limit: LimitId(1),
            decision: Some(decision),
            at: clock.now(),
            counter_label: CounterLabel::example(),
        }
    }

    #[test]
    fn a_history_holds_the_last_hour_by_minute() {
        let clock = VirtualClock::at_wall(WallTime::from_unix_seconds(86_400));
        let activity = Activity::new(1);
        activity.record(event(1, Decision::Refused, &clock));
        clock.advance(MINUTE);
        activity.record(event(1, Decision::Allowed, &clock));
        activity.record(event(1, Decision::Allowed, &clock));
        let history = activity.history(key(1), &clock);
        assert_eq!((history.allowed, history.refused), (2, 1));
        assert_eq!(history.minutes[1].minute, "1970-01-02T00:01:00Z");
        assert_eq!(history.last_refused.unwrap(), "1970-01-02T00:00:00Z");

        clock.advance(59 * MINUTE);
        activity.collect(&clock);
        let history = activity.history(key(1), &clock);
        assert_eq!((history.allowed, history.refused), (2, 0));
        assert_eq!(history.last_refused, None);
    }

    #[test]
    fn a_full_set_keeps_refused_callers_and_admits_to_losing_others() {
        let clock = VirtualClock::at_wall(WallTime::from_unix_seconds(86_400));
        let activity = Activity::new(1);
        activity.record(event(1, Decision::Refused, &clock));
        for number in 2..=9 {
            activity.record(event(number, Decision::Allowed, &clock));
        }
        let kept = activity.history(key(1), &clock);
        assert_eq!((kept.refused, kept.partial), (1, false));
        let evicted = activity.history(key(2), &clock);
        assert_eq!((evicted.allowed, evicted.partial), (0, true));
    }

    #[test]
    fn a_caller_is_known_for_an_hour_after_its_latest_request() {
        let clock = VirtualClock::default();
        let activity = Activity::new(1);
        let mut event = event(1, Decision::Allowed, &clock);
        event.counter_label.caller.identity = Ok(Arc::default());
        activity.record(event);
        let known = || {
            let identities = activity.identities(|_| true, &clock);
            (
                activity.sighting(key(1), &clock).is_some(),
                identities.len(),
            )
        };
        clock.advance(59 * MINUTE);
        assert_eq!(known(), (true, 1));
        clock.advance(MINUTE);
        assert_eq!(known(), (false, 0));
    }

    #[test]
    fn an_unlimited_caller_is_kept_only_where_it_evicts_no_history() {
        let clock = VirtualClock::default();
        let activity = Activity::new(1);
        let is_kept = |number| {
            activity.record(Event {
                decision: None,
                ..event(number, Decision::Allowed, &clock)
            });
            activity.sighting(key(number), &clock).is_some()
        };
        assert!(is_kept(9));
        for number in 1..=8 {
            activity.record(event(number, Decision::Allowed, &clock));
        }
        assert!(!is_kept(9));
        let (callers, is_partial) = activity.callers(&clock);
        assert_eq!((callers.len(), is_partial), (8, false));
    }
}
