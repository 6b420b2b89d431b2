//! The sharded hash table of counters. Charging a counter that exists takes no lock. Creating one
//! locks its shard.
//!
//! A key is stored within [`MAX_PROBE_BUCKETS`] of its home bucket, and the table has 1.9 slots for
//! each of `max_keys`. At that load, the chance that a new key finds a live counter in all of those
//! slots is below 1e-15, and only then is one evicted. The slot of an expired counter is simply
//! reused, so nothing has to sweep the table.

use super::class::{ClassId, Classes, Quota, SavedClass, TooManyRates};
use super::key::{Key, LimitId, Secret};
use super::rate::{Algorithm, Rate, Receipt, Usage};
use super::slot::{BUCKET_BYTES, Bucket, Buckets, SLOTS_PER_BUCKET, Slot, Word};
use super::unsaved::Unsaved;
use crate::clock::MonoTime;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The table's memory for each of `max_keys`.
const BYTES_PER_KEY: usize = 48;
/// How many buckets a search looks at, starting with the key's home.
const MAX_PROBE_BUCKETS: usize = 72;
/// Smaller shards would fill unevenly.
const MIN_BUCKETS_PER_SHARD: usize = 4096;
const MAX_SHARDS: usize = 256;

/// A table of counters that any thread may charge. Its size is fixed when it is made.
pub struct Counters {
    buckets: Buckets,
    buckets_per_shard: usize,
    /// One lock for each run of `buckets_per_shard` buckets, held while a slot is given to a new
    /// key.
    shards: Box<[Mutex<()>]>,
    classes: Classes,
    unsaved: Unsaved,
    secret: Secret,
    evicted: AtomicU64,
}

/// A counter as the state file holds it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SavedCounter {
    pub key: Key,
    pub class: ClassId,
    pub refused: bool,
    pub usage: Usage,
}

impl SavedCounter {
    fn new(key: Key, word: Word) -> Self {
        Self {
            key,
            class: word.class(),
            refused: word.has_refused(),
            usage: word.usage(),
        }
    }
}

/// What a change leaves in a counter.
#[derive(Clone, Copy)]
struct Change {
    usage: Usage,
    refused: bool,
}

impl Change {
    fn allowed(usage: Usage) -> Self {
        Self {
            usage,
            refused: false,
        }
    }

    fn refused(usage: Usage) -> Self {
        Self {
            usage,
            refused: true,
        }
    }
}

/// A slot that a new counter can take, and the word that it had when it was chosen.
struct Candidate<'a> {
    slot: Slot<'a>,
    word: Word,
    /// Whether taking it evicts a live counter.
    is_live: bool,
}

impl Counters {
    /// Makes an empty table with room for `max_keys` live counters. Fails if the memory cannot be
    /// mapped.
    pub fn new(max_keys: usize, secret: Secret) -> std::io::Result<Self> {
        // A little of the memory is set aside for the locks and the marks of unsaved buckets.
        let budget = (max_keys - max_keys / 500) * BYTES_PER_KEY;
        let max_buckets = (budget / BUCKET_BYTES).max(1);
        let shards = (max_buckets / MIN_BUCKETS_PER_SHARD).clamp(1, MAX_SHARDS);
        let buckets_per_shard = max_buckets / shards;
        Ok(Self {
            buckets: Buckets::new(buckets_per_shard * shards)?,
            buckets_per_shard,
            shards: (0..shards).map(|_| Mutex::new(())).collect(),
            classes: Classes::default(),
            unsaved: Unsaved::new(buckets_per_shard * shards),
            secret,
            evicted: 0.into(),
        })
    }

    /// The secret that this table's keys are derived from.
    pub(crate) fn secret(&self) -> Secret {
        self.secret
    }

    /// Registers one of a limit's rates, so that counters can be charged under it.
    pub fn quota(&self, limit: LimitId, rate: Rate) -> Result<Quota, TooManyRates> {
        self.classes.register(limit, rate)
    }

    /// Says which rates a limit has from `now` on. Its counters carry over to them.
    pub fn enforce(&self, limit: LimitId, quotas: &[Quota], now: MonoTime) {
        self.classes.enforce(limit, quotas, now);
    }

    /// Spends `cost` if it fits. Returns the counter's usage afterwards: in `Ok` if the cost was
    /// spent, and in `Err` if it was refused.
    #[inline(always)]
    pub fn charge(
        &self,
        key: Key,
        quota: &Quota,
        cost: u64,
        now: MonoTime,
    ) -> Result<Usage, Usage> {
        // The usual case: a live counter in its home bucket or the next, under the same rate, with room.
        let buckets = self.buckets.all();
        let home = self.home(key);
        let in_next = || buckets.get(home + 1)?.likely_slot(key);
        if let Some(slot) = buckets[home].likely_slot(key).or_else(in_next)
            && let Some(word) = slot.word_of(key)
            && word.class() == quota.class
            && let Some(increment) = quota.rate.fast_increment(word.usage(), cost, now)
        {
            let charged = word.plus(increment);
            if self.swap(slot, word, charged) {
                return Ok(charged.usage());
            }
        }
        self.charge_slow(key, quota, cost, now)
    }

    /// Charges in every case that the fast path leaves, such as a new counter or a refusal.
    #[inline(never)]
    fn charge_slow(
        &self,
        key: Key,
        quota: &Quota,
        cost: u64,
        now: MonoTime,
    ) -> Result<Usage, Usage> {
        let change = self.change(key, quota, now, |usage| {
            if quota.rate.fits(usage, cost, now) {
                Change::allowed(quota.rate.spend(usage, cost, now))
            } else {
                Change::refused(usage)
            }
        });
        if change.refused {
            Err(change.usage)
        } else {
            Ok(change.usage)
        }
    }

    /// Returns what [`Self::charge`] would decide, but spends nothing. A counter in which `cost`
    /// does not fit is marked as having refused.
    pub(crate) fn test(
        &self,
        key: Key,
        quota: &Quota,
        cost: u64,
        now: MonoTime,
    ) -> Result<Usage, Usage> {
        let usage = self.peek(key, quota, now);
        if quota.rate.fits(usage, cost, now) {
            return Ok(usage);
        }
        self.change(key, quota, now, Change::refused);
        Err(usage)
    }

    /// A counter's usage at `now`. It is empty if there is no such counter.
    pub fn peek(&self, key: Key, quota: &Quota, now: MonoTime) -> Usage {
        let word = self.find(key).and_then(|slot| slot.word_of(key));
        word.map_or(Usage(0), |word| self.usage(word, quota, now))
    }

    /// Replaces a counter's usage, even beyond the allowance, and returns the new one. `new_usage`
    /// runs again if another thread changes the counter first.
    pub(crate) fn update(
        &self,
        key: Key,
        quota: &Quota,
        now: MonoTime,
        new_usage: impl Fn(Usage) -> Usage,
    ) -> Usage {
        let change = self.change(key, quota, now, |usage| Change::allowed(new_usage(usage)));
        change.usage
    }

    /// Gives a charge back, under whichever rate the counter has by now.
    pub fn refund(&self, key: Key, cost: u64, receipt: Receipt, now: MonoTime) {
        let Some(slot) = self.find(key) else { return };
        while let Some(word) = slot.word_of(key) {
            let rate = self.classes.rate(word.class());
            let usage = rate.refund(word.usage(), cost, receipt, now);
            let refunded = word.with(word.class(), word.has_refused(), usage);
            if self.swap(slot, word, refunded) {
                return;
            }
        }
    }

    /// Empties a counter, whatever its rate.
    pub(crate) fn clear(&self, key: Key) {
        let Some(slot) = self.find(key) else { return };
        while let Some(word) = slot.word_of(key) {
            let emptied = word.with(word.class(), false, Usage(0));
            if self.swap(slot, word, emptied) {
                return;
            }
        }
    }

    /// Visits every live counter. Traffic goes on meanwhile.
    pub(crate) fn each_live(&self, now: MonoTime, mut visit: impl FnMut(SavedCounter, Algorithm)) {
        self.each_live_slot(now, |slot| {
            let Some((key, word)) = self.buckets.read(slot) else {
                return;
            };
            visit(SavedCounter::new(key, word), self.algorithm_of(word));
        });
    }

    /// Visits each counter that has changed since the last call, empty ones too. Traffic goes on
    /// meanwhile.
    pub(crate) fn each_changed(&self, mut visit: impl FnMut(SavedCounter, Algorithm)) {
        let buckets = self
            .unsaved
            .take_marked()
            .flat_map(|range| &self.buckets.all()[range]);
        for slot in buckets.flat_map(Bucket::slots) {
            // A slot that is changing hands can be skipped, since its new owner marks it again.
            while slot.word().is_unsaved()
                && let Some((key, word)) = self.buckets.read(slot)
            {
                if slot.compare_and_swap(word, word.saved()) {
                    visit(SavedCounter::new(key, word), self.algorithm_of(word));
                    break;
                }
            }
        }
    }

    /// The counters that were emptied since the last call, and that [`Self::each_changed`] cannot
    /// find any more. Call it before that, since one of them may have been charged again.
    pub(crate) fn take_emptied(&self) -> Vec<Key> {
        self.unsaved
            .take_emptied()
            .into_iter()
            .filter(|&key| self.find(key).is_none())
            .collect()
    }

    /// Replaces a word if it is still `old`, and marks its bucket for the next save.
    #[inline(always)]
    fn swap(&self, slot: Slot, old: Word, new: Word) -> bool {
        let is_swapped = slot.compare_and_swap(old, new);
        if is_swapped && !old.is_unsaved() {
            self.unsaved.mark(self.buckets.bucket_index(slot));
        }
        is_swapped
    }

    fn each_live_slot(&self, now: MonoTime, mut visit: impl FnMut(Slot)) {
        let buckets = self.buckets.all().iter();
        let used_slots = buckets.flat_map(|bucket| bucket.slots().take(bucket.used()));
        for slot in used_slots {
            if self.live_usage(slot.word(), now).is_some() {
                visit(slot);
            }
        }
    }

    /// Counts the live counters, by scanning the whole table.
    pub fn live(&self, now: MonoTime) -> u64 {
        let mut live = 0;
        self.each_live_slot(now, |_| live += 1);
        live
    }

    /// How many live counters have been dropped to make room for new ones.
    pub fn evicted(&self) -> u64 {
        self.evicted.load(Relaxed)
    }

    /// The memory that the table takes once all of it has been touched.
    pub fn bytes(&self) -> usize {
        self.buckets.all().len() * BUCKET_BYTES
            + size_of_val(&*self.shards)
            + self.unsaved.bytes()
            + size_of::<Self>()
    }

    /// Every class, in the order of their ids.
    pub(crate) fn saved_classes(&self) -> Vec<SavedClass> {
        self.classes.saved()
    }

    /// Registers a saved class, and returns its id in this table.
    pub(crate) fn restore_class(&self, class: &SavedClass) -> Result<ClassId, TooManyRates> {
        self.classes.restore(class)
    }

    /// Puts a saved counter back. Its class must come from [`Self::restore_class`].
    pub(crate) fn restore(&self, saved: SavedCounter, now: MonoTime) {
        let quota = Quota {
            class: saved.class,
            rate: self.classes.rate(saved.class),
        };
        self.change(saved.key, &quota, now, |_| Change {
            usage: saved.usage,
            refused: saved.refused,
        });
    }

    /// What still counts of a word's usage, converted to the rate of `quota` if it had another.
    #[inline(always)]
    fn usage(&self, word: Word, quota: &Quota, now: MonoTime) -> Usage {
        if word.class() == quota.class {
            quota.rate.current(word.usage(), now)
        } else {
            self.classes
                .carry(word.usage(), word.class(), &quota.rate, now)
        }
    }

    /// Applies `decide` to a counter's usage atomically, and creates the counter if need be.
    #[inline(always)]
    fn change(
        &self,
        key: Key,
        quota: &Quota,
        now: MonoTime,
        decide: impl Fn(Usage) -> Change,
    ) -> Change {
        match self.change_existing(key, quota, now, &decide) {
            Some(change) => change,
            None => self.create(key, quota, now, &decide),
        }
    }

    /// Returns `None` if the key has no slot, or loses it meanwhile.
    #[inline(always)]
    fn change_existing(
        &self,
        key: Key,
        quota: &Quota,
        now: MonoTime,
        decide: &impl Fn(Usage) -> Change,
    ) -> Option<Change> {
        let slot = self.find(key)?;
        loop {
            let word = slot.word_of(key)?;
            let usage = self.usage(word, quota, now);
            let change = decide(usage);
            let refused = change.refused || (word.has_refused() && !usage.is_empty());
            let next = word.with(quota.class, refused, change.usage);
            // Repeated refusals change nothing. Skipping the write lets the threads that serve a
            // flood share the cache line.
            if next.saved() == word.saved() || self.swap(slot, word, next) {
                return Some(change);
            }
        }
    }

    /// Gives the key a slot, unless the change leaves its counter empty.
    #[inline(never)]
    fn create(
        &self,
        key: Key,
        quota: &Quota,
        now: MonoTime,
        decide: &impl Fn(Usage) -> Change,
    ) -> Change {
        let home = self.home(key);
        self.buckets.prefetch_low_halves(home);
        let _shard = crate::lock(&self.shards[home / self.buckets_per_shard]);
        // Another thread may have created the counter while this one waited for the lock.
        if let Some(change) = self.change_existing(key, quota, now, decide) {
            return change;
        }
        let change = decide(Usage(0));
        if change.usage.is_empty() {
            return change;
        }
        loop {
            let Candidate {
                slot,
                word,
                is_live,
            } = self.cheapest_slot(key, now);
            let emptied_owner = self.unsaved_empty_owner(slot, word);
            let fill = |vacant: Word| vacant.with(quota.class, change.refused, change.usage);
            if self.buckets.reassign(slot, word, key, fill) {
                self.unsaved.mark(self.buckets.bucket_index(slot));
                if let Some(owner) = emptied_owner {
                    self.unsaved.note_emptied(owner);
                }
                if is_live {
                    self.evicted.fetch_add(1, Relaxed);
                }
                return change;
            }
        }
    }

    /// The slot's key, if its counter was emptied since the last save. The state file may still
    /// have the old count, so the next save must hear of it even though the slot is being reused.
    fn unsaved_empty_owner(&self, slot: Slot, word: Word) -> Option<Key> {
        let is_emptied =
            word.is_unsaved() && word.class() != ClassId::NONE && word.usage().is_empty();
        // Concurrent counters are never saved.
        if !is_emptied || self.algorithm_of(word) == Algorithm::Concurrent {
            return None;
        }
        let (owner, _) = self.buckets.read(slot)?;
        Some(owner)
    }

    /// The first free slot in the key's probe sequence, or else the live counter whose loss matters
    /// least.
    fn cheapest_slot(&self, key: Key, now: MonoTime) -> Candidate<'_> {
        let mut cheapest = None;
        for slot in self.probe_sequence(key).flat_map(Bucket::slots) {
            let word = slot.word();
            let Some((rate, usage)) = self.live_usage(word, now) else {
                return Candidate {
                    slot,
                    word,
                    is_live: false,
                };
            };
            // Counters that have refused are evicted last, since that would let their callers back
            // in. Next to last are those with requests in flight. Otherwise the emptiest goes.
            let worth = (
                word.has_refused(),
                rate.algorithm == Algorithm::Concurrent,
                rate.fraction_used(usage, now),
            );
            if cheapest.is_none_or(|(min_worth, _, _)| worth < min_worth) {
                cheapest = Some((worth, slot, word));
            }
        }
        let (_, slot, word) = cheapest.expect("a shard has at least one bucket");
        Candidate {
            slot,
            word,
            is_live: true,
        }
    }

    /// What still counts in a word and under which rate, or `None` if its slot is free.
    fn live_usage(&self, word: Word, now: MonoTime) -> Option<(Rate, Usage)> {
        if word.class() == ClassId::NONE {
            return None;
        }
        let (rate, usage) = self
            .classes
            .remaining_usage(word.usage(), word.class(), now);
        (!usage.is_empty()).then_some((rate, usage))
    }

    fn algorithm_of(&self, word: Word) -> Algorithm {
        self.classes.rate(word.class()).algorithm
    }

    #[inline(always)]
    fn find(&self, key: Key) -> Option<Slot<'_>> {
        let likely = self.buckets.all()[self.home(key)].likely_slot(key);
        likely
            .filter(|slot| slot.holds(key))
            .or_else(|| self.search(key))
    }

    #[inline(never)]
    fn search(&self, key: Key) -> Option<Slot<'_>> {
        for bucket in self.probe_sequence(key) {
            let found = bucket.slots().find(|slot| slot.holds(key));
            if found.is_some() || bucket.used() < SLOTS_PER_BUCKET {
                return found;
            }
        }
        None
    }

    /// The index of the first bucket to search. It is chosen by the key's low half, with the bytes
    /// reversed so that the bits which are also in the fingerprint matter least.
    #[inline(always)]
    fn home(&self, key: Key) -> usize {
        let hash = u64::from((key.get() as u32).swap_bytes());
        let bucket_count = self.buckets.all().len() as u64;
        ((hash * bucket_count) >> 32) as usize
    }

    /// The buckets that may hold a key: its home and those after it, wrapping around in its shard.
    fn probe_sequence(&self, key: Key) -> impl Iterator<Item = &Bucket> {
        let home = self.home(key);
        let offset = home % self.buckets_per_shard;
        let shard = &self.buckets.all()[home - offset..][..self.buckets_per_shard];
        let (before_home, from_home) = shard.split_at(offset);
        from_home.iter().chain(before_home).take(MAX_PROBE_BUCKETS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::MINUTE;

    const NOW: MonoTime = MonoTime::ZERO;

    /// A table of three slots, and a quota of five a minute.
    fn one_bucket() -> (Counters, Quota) {
        let counters = Counters::new(1, Secret([0; 16])).unwrap();
        let rate = Rate::new(Algorithm::Fixed, 5, MINUTE);
        let quota = counters.quota(LimitId(1), rate).unwrap();
        (counters, quota)
    }

    fn key(number: u64) -> Key {
        Key::new(number << 32).unwrap()
    }

    #[test]
    fn a_full_table_evicts_the_emptiest_counter_that_has_not_refused() {
        let (counters, quota) = one_bucket();
        for (number, cost) in [(1, 1), (2, 3), (3, 2)] {
            counters.charge(key(number), &quota, cost, NOW).unwrap();
        }
        counters.charge(key(1), &quota, 5, NOW).unwrap_err();
        counters.charge(key(4), &quota, 4, NOW).unwrap();

        let spent = |number| {
            quota
                .rate
                .spent(counters.peek(key(number), &quota, NOW), NOW)
        };
        assert_eq!([1, 2, 3, 4].map(spent), [1, 3, 0, 4]);
        assert_eq!(counters.evicted(), 1);
    }

    #[test]
    fn an_emptied_counter_is_reported_even_after_its_slot_is_reused() {
        let (counters, quota) = one_bucket();
        counters.take_emptied();
        counters.charge(key(1), &quota, 1, NOW).unwrap();
        counters.clear(key(1));
        counters.charge(key(2), &quota, 1, NOW).unwrap();

        assert_eq!(counters.take_emptied(), [key(1)]);
        let mut changed = Vec::new();
        counters.each_changed(|counter, _| changed.push(counter.key));
        assert_eq!(changed, [key(2)]);
    }
}
