//! A route's `delay`: holding requests that will soon fit, in order of arrival.
//!
//! A held request has been charged nothing, so a caller who hangs up loses nothing.

use super::Gate;
use super::charge::{Charge, Decision};
use super::counter_key::Subject;
use super::counting::ChargeOutcome;
use crate::clock::{Clock, MILLISECOND, MonoTime, SECOND, Span};
use crate::counter::{Algorithm, Key, NEVER};
use crate::lock;
use rapidhash::RapidHashMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

const MAX_HELD: usize = 10_000;
const MAX_HELD_FOR_ONE_COUNTER: usize = 1_000;
/// How often the first in line tries again, where the wait depends on other requests' responses.
const POLL_INTERVAL: Span = MILLISECOND.times(5);
/// Timers fire a little late. That must not refuse a request that was found to fit in time.
const TIMER_SLACK: Span = MILLISECOND.times(100);
const NANOSECOND: Span = Span::from_nanos(1);

/// The held requests, in one queue for each counter.
#[derive(Default)]
pub(super) struct Queues {
    by_counter: Mutex<RapidHashMap<Key, Queue>>,
    held: AtomicUsize,
}

#[derive(Default)]
struct Queue {
    /// The first in line holds it. Tokio's mutex serves its waiters in order.
    turn: Arc<tokio::sync::Mutex<()>>,
    requests: usize,
    /// The sum of their costs.
    units: u64,
}

/// One request's position in a queue. Dropping it leaves the queue.
struct QueueSlot<'a> {
    queues: &'a Queues,
    key: Key,
    cost: u64,
    turn: Arc<tokio::sync::Mutex<()>>,
    units_ahead: u64,
    /// Whether too many requests are held already.
    is_over_bound: bool,
}

impl Queues {
    fn has(&self, key: Key) -> bool {
        self.held.load(Relaxed) > 0 && lock(&self.by_counter).contains_key(&key)
    }

    fn join(&self, key: Key, cost: u64) -> QueueSlot<'_> {
        let mut by_counter = lock(&self.by_counter);
        let queue = by_counter.entry(key).or_default();
        let units_ahead = queue.units;
        queue.requests += 1;
        queue.units = queue.units.wrapping_add(cost);
        // No queue may be longer than the room that is left, so the longest are the first to be full.
        let room = MAX_HELD.saturating_sub(self.held.fetch_add(1, Relaxed));
        QueueSlot {
            queues: self,
            key,
            cost,
            turn: queue.turn.clone(),
            units_ahead,
            is_over_bound: queue.requests > room.min(MAX_HELD_FOR_ONE_COUNTER),
        }
    }
}

impl Drop for QueueSlot<'_> {
    fn drop(&mut self) {
        let mut by_counter = lock(&self.queues.by_counter);
        self.queues.held.fetch_sub(1, Relaxed);
        let Some(queue) = by_counter.get_mut(&self.key) else {
            return;
        };
        queue.requests -= 1;
        queue.units = queue.units.wrapping_sub(self.cost);
        if queue.requests == 0 {
            by_counter.remove(&self.key);
        }
    }
}

impl Gate {
    /// Like [`Self::charge_what_fits`], but waits for up to `delay` if the charges will fit by then.
    pub(super) async fn charge_within(
        &self,
        delay: Span,
        charges: &mut [Charge],
        subject: Subject<'_>,
        now: &mut MonoTime,
        clock: &impl Clock,
    ) -> ChargeOutcome {
        let queues = &self.core.queues;
        let deadline = *now + delay;
        // A request does not overtake those that are already held for one of its counters.
        let has_queue =
            |charge: &Charge| charge.cost > 0 && !charge.is_shadow && queues.has(charge.key);
        let blocking = if let Some(queued) = charges.iter().position(has_queue) {
            self.in_memory().test_all(charges, *now);
            queued
        } else {
            let outcome = self.charge_what_fits(charges, subject, now, clock).await;
            if outcome != ChargeOutcome::Refused {
                return outcome;
            }
            let refusing = (0..charges.len()).filter(|&index| charges[index].refuses());
            refusing
                .max_by_key(|&index| charges[index].wait)
                .unwrap_or(0)
        };

        let slot = queues.join(charges[blocking].key, charges[blocking].cost);
        let wait = wait_behind(&charges[blocking], slot.units_ahead, *now);
        charges[blocking].decision = Decision::Refused;
        charges[blocking].wait = wait;
        if slot.is_over_bound || self.time_to_next_try(charges) > delay {
            return ChargeOutcome::Refused;
        }
        let _turn = tokio::select! {
            biased;
            turn = slot.turn.lock() => turn,
            // The block keeps a virtual clock from advancing unless this branch is polled.
            () = async { clock.sleep(delay + TIMER_SLACK).await } => {
                charges[blocking].wait = wait.min(SECOND);
                return ChargeOutcome::Refused;
            }
        };
        loop {
            *now = clock.now();
            for charge in charges.iter_mut() {
                self.fit_to_calendar(charge, clock);
            }
            let outcome = self.charge_what_fits(charges, subject, now, clock).await;
            if outcome == ChargeOutcome::Passes {
                // The next in line must know that these may be refunded.
                for charge in charges.iter_mut() {
                    self.start_awaiting_response(charge, *now);
                }
            }
            let wait = self.time_to_next_try(charges);
            if outcome != ChargeOutcome::Refused || *now + wait > deadline + TIMER_SLACK {
                return outcome;
            }
            clock.sleep(wait).await;
        }
    }

    fn time_to_next_try(&self, charges: &[Charge]) -> Span {
        let wait = |charge: &Charge| {
            if charge.wait != NEVER && self.depends_on_responses(charge) {
                POLL_INTERVAL
            } else {
                charge.wait.max(NANOSECOND)
            }
        };
        charges
            .iter()
            .filter(|charge| charge.refuses())
            .map(wait)
            .max()
            .unwrap_or(Span::ZERO)
    }
}

/// How long until a charge fits, once the requests ahead of it have been charged.
fn wait_behind(charge: &Charge, units_ahead: u64, now: MonoTime) -> Span {
    let rate = charge.rate();
    let usage = rate.current(charge.usage, now);
    let wait = rate.wait(rate.spend(usage, units_ahead, now), charge.cost, now);
    let has_windows = matches!(rate.algorithm, Algorithm::Fixed | Algorithm::Calendar);
    if wait.is_zero() || wait == NEVER || !has_windows {
        return wait;
    }
    // The queue may fill several more windows.
    let overflow = (units_ahead + charge.cost).saturating_sub(rate.remaining(usage, now).remaining);
    let full_windows = overflow.saturating_sub(1) / rate.count;
    (wait + full_windows * charge.window).min(NEVER.saturating_sub(NANOSECOND))
}
