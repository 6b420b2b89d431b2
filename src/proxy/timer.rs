//! A task's timer. Nearly all deadlines are far off and are never reached, so those cost no tokio timer.
//!
//! Each thread has a horizon, a little ahead of the present. A deadline beyond it is only noted in a
//! list. When [`advance_horizon`] passes it, the task is woken and sets a tokio timer for the exact time.

use crate::clock::{MonoTime, SystemClock};
use slab::Slab;
use std::cell::{Cell, RefCell};
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};
use tokio::time::Sleep;

thread_local! {
    /// The tasks of this thread that have had to wait.
    static WAITERS: RefCell<Slab<Waiter>> = const { RefCell::new(Slab::new()) };
    /// Until it is first advanced, every deadline gets a tokio timer.
    static HORIZON: Cell<MonoTime> = const { Cell::new(MonoTime::MAX) };
}

struct Waiter {
    waker: Waker,
    /// Its deadline, while that is beyond the horizon. Otherwise `MonoTime::MAX`.
    far_deadline: MonoTime,
}

/// Wakes each of this thread's tasks that has a timer.
pub fn wake_all() {
    WAITERS.with_borrow(|waiters| {
        for (_, waiter) in waiters {
            waiter.waker.wake_by_ref();
        }
    });
}

/// Moves this thread's horizon. Call it again before that time has come, or timers will be late.
pub fn advance_horizon(horizon: MonoTime) {
    HORIZON.set(horizon);
    WAITERS.with_borrow_mut(|waiters| {
        for (_, waiter) in waiters {
            if waiter.far_deadline <= horizon {
                waiter.far_deadline = MonoTime::MAX;
                waiter.waker.wake_by_ref();
            }
        }
    });
}

/// Gives back the room that a peak of tasks has left in this thread's list.
pub fn free_spare_waiters() {
    WAITERS.with_borrow_mut(Slab::shrink_to_fit);
}

/// It must stay with one task, on one thread.
pub struct Timer {
    set_for: MonoTime,
    /// `None` while it is set for a time beyond the horizon.
    sleep: Option<Pin<Box<Sleep>>>,
    /// The task's key in `WAITERS`. It gets one at its first wait.
    key: Option<u32>,
}

impl Timer {
    /// A timer that is not set.
    pub const fn new() -> Self {
        Self {
            set_for: MonoTime::ZERO,
            sleep: None,
            key: None,
        }
    }

    /// Ready once `deadline` has passed. The timer is moved only if it has run out or is set for later,
    /// so a request on a busy connection does not touch it.
    #[inline(always)]
    pub fn poll(&mut self, cx: &mut Context, deadline: MonoTime, clock: &SystemClock) -> Poll<()> {
        let is_running = match &self.sleep {
            Some(sleep) => !sleep.is_elapsed(),
            None => self.set_for > HORIZON.get(),
        };
        if is_running && self.set_for <= deadline {
            return Poll::Pending;
        }
        self.set(cx, deadline, clock)
    }

    #[inline(never)]
    fn set(&mut self, cx: &mut Context, deadline: MonoTime, clock: &SystemClock) -> Poll<()> {
        let is_far = deadline > HORIZON.get();
        self.set_for = deadline;
        self.note(cx.waker(), if is_far { deadline } else { MonoTime::MAX });
        if is_far {
            self.sleep = None;
            return Poll::Pending;
        }
        let instant = clock.instant(deadline).into();
        let sleep = self
            .sleep
            .get_or_insert_with(|| Box::pin(tokio::time::sleep_until(instant)));
        if sleep.deadline() != instant {
            sleep.as_mut().reset(instant);
        }
        // When the task has used up its tokio budget, a timer returns without storing the waker. This
        // one is not polled again until it fires, so it must not do that.
        pin!(tokio::task::unconstrained(sleep.as_mut())).poll(cx)
    }

    fn note(&mut self, waker: &Waker, far_deadline: MonoTime) {
        WAITERS.with_borrow_mut(|waiters| match self.key {
            Some(key) => waiters[key as usize].far_deadline = far_deadline,
            None => {
                let waker = waker.clone();
                let key = waiters.insert(Waiter {
                    waker,
                    far_deadline,
                });
                self.key = Some(key as u32);
            }
        });
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        if let Some(key) = self.key {
            // The list is gone already if the thread is ending.
            let _ = WAITERS.try_with(|waiters| waiters.borrow_mut().try_remove(key as usize));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::{Clock, MILLISECOND};
    use std::future::poll_fn;

    #[tokio::test]
    async fn a_far_deadline_gets_a_tokio_timer_only_once_the_horizon_has_passed_it() {
        let clock = SystemClock::starting_at(MonoTime::ZERO);
        advance_horizon(clock.now());
        let deadline = clock.now() + 50 * MILLISECOND;
        let waiting = tokio::spawn(async move {
            let (mut timer, mut had_tokio_timer) = (Timer::new(), Vec::new());
            poll_fn(|cx| {
                let polled = timer.poll(cx, deadline, &clock);
                had_tokio_timer.push(timer.sleep.is_some());
                polled
            })
            .await;
            had_tokio_timer
        });
        tokio::task::yield_now().await;
        advance_horizon(deadline);
        assert_eq!(waiting.await.unwrap()[..2], [false, true]);
        assert!(clock.now() >= deadline);
    }
}
