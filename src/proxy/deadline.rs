//! Waiting with a time limit. A wait also ends when the operator blocks the caller, or when the
//! task's claim is evicted.
//!
//! A task keeps one timer for its whole life, and moves it only when a deadline comes sooner than
//! the timer is set for. So a request on a busy connection touches no timer at all.

use super::ledger::Claim;
use super::live::Proxy;
use crate::address::Address;
use crate::clock::{Clock, MonoTime, Span, SystemClock};
use crate::reply::Bound;
use slab::Slab;
use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};
use tokio::time::Sleep;

thread_local! {
    /// The tasks of this thread that have had to wait.
    static WAKERS: RefCell<Slab<Waker>> = const { RefCell::new(Slab::new()) };
    /// How often they have all been woken.
    static WAKE_UPS: Cell<u64> = const { Cell::new(0) };
    static IS_DRAINING: Cell<bool> = const { Cell::new(false) };
    static IS_ABORTING: Cell<bool> = const { Cell::new(false) };
}

/// Makes each of this thread's tasks look again at its deadline and at the blocks.
pub fn wake_all() {
    WAKE_UPS.set(WAKE_UPS.get() + 1);
    WAKERS.with_borrow(|wakers| {
        for (_, waker) in wakers {
            waker.wake_by_ref();
        }
    });
}

/// Tells this thread's connections that tidegate is stopping.
pub fn start_draining() {
    IS_DRAINING.set(true);
    wake_all();
}

/// Ends this thread's requests as if every caller were blocked, so that each is settled and logged.
pub fn abort_all() {
    IS_ABORTING.set(true);
    wake_all();
}

/// Whether tidegate is stopping, so that connections should close after their requests.
pub fn is_draining() -> bool {
    IS_DRAINING.get()
}

/// Whether `shutdown.grace` is over, so that every caller counts as blocked.
pub fn is_aborting() -> bool {
    IS_ABORTING.get()
}

/// Why a wait ended early.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interrupt {
    TimedOut,
    /// The operator has blocked the caller.
    Blocked,
    /// What the task holds has been taken from it, for this bound.
    Evicted(Bound),
}

/// One task's timer, and all else that can end its waits. It must stay with that task, on one thread.
pub struct Deadline {
    pub proxy: &'static Proxy,
    pub claim: Claim,
    /// The caller of the request in hand, or between requests an untrusted peer.
    pub caller: Option<Address>,
    /// It is made at the first wait.
    timer: Option<Timer>,
    wake_ups_seen: u64,
}

struct Timer {
    sleep: Pin<Box<Sleep>>,
    set_for: MonoTime,
    /// The task's key in `WAKERS`.
    waker_key: usize,
}

impl Deadline {
    pub fn new(proxy: &'static Proxy, claim: Claim) -> Self {
        Self {
            proxy,
            caller: claim.holder(),
            claim,
            timer: None,
            wake_ups_seen: WAKE_UPS.get(),
        }
    }

    pub fn clock(&self) -> &'static SystemClock {
        &self.proxy.clock
    }

    /// Polls for up to `span`. The clock is read only if there is a wait.
    pub fn within<T>(
        &mut self,
        span: Span,
        mut poll: impl FnMut(&mut Context) -> Poll<T>,
    ) -> impl Future<Output = Result<T, Interrupt>> {
        let mut deadline = None;
        poll_fn(move |cx| match poll(cx) {
            Poll::Ready(value) => Poll::Ready(Ok(value)),
            Poll::Pending => {
                let deadline = *deadline.get_or_insert_with(|| self.clock().now() + span);
                self.poll_until(cx, deadline).map(Err)
            }
        })
    }

    /// Polls until `deadline`.
    pub fn until<T>(
        &mut self,
        deadline: MonoTime,
        mut poll: impl FnMut(&mut Context) -> Poll<T>,
    ) -> impl Future<Output = Result<T, Interrupt>> {
        poll_fn(move |cx| match poll(cx) {
            Poll::Ready(value) => Poll::Ready(Ok(value)),
            Poll::Pending => self.poll_until(cx, deadline).map(Err),
        })
    }

    /// Whether the caller has been blocked since the last look. A stream that never waits must ask.
    pub fn is_blocked(&mut self) -> bool {
        if self.wake_ups_seen == WAKE_UPS.get() {
            return false;
        }
        if IS_ABORTING.get() {
            return true;
        }
        self.wake_ups_seen = WAKE_UPS.get();
        self.caller.is_some_and(|address| {
            self.proxy
                .live()
                .gate
                .core
                .blocks
                .covers(address, self.clock())
        })
    }

    /// Ready once `deadline` has passed, or the wait is interrupted. A task may poll for several
    /// deadlines in turn, and is woken for the earliest.
    pub fn poll_until(&mut self, cx: &mut Context, deadline: MonoTime) -> Poll<Interrupt> {
        if self.is_blocked() {
            return Poll::Ready(Interrupt::Blocked);
        }
        if let Some(bound) = self.claim.evicted_for() {
            return Poll::Ready(Interrupt::Evicted(bound));
        }
        self.poll_timer(cx, deadline)
    }

    /// Whether `time` has come. If not, the task is woken then. Interruptions are left for the next wait.
    pub fn poll_reached(&mut self, cx: &mut Context, time: MonoTime) -> bool {
        self.poll_timer(cx, time).is_ready()
    }

    #[inline(always)]
    fn poll_timer(&mut self, cx: &mut Context, deadline: MonoTime) -> Poll<Interrupt> {
        match &self.timer {
            Some(timer) if timer.set_for <= deadline && !timer.sleep.is_elapsed() => Poll::Pending,
            _ => self.set_timer(cx, deadline),
        }
    }

    #[inline(never)]
    fn set_timer(&mut self, cx: &mut Context, deadline: MonoTime) -> Poll<Interrupt> {
        let instant = self.clock().instant(deadline).into();
        let timer = self.timer.get_or_insert_with(|| Timer {
            sleep: Box::pin(tokio::time::sleep_until(instant)),
            set_for: deadline,
            waker_key: WAKERS.with_borrow_mut(|wakers| wakers.insert(cx.waker().clone())),
        });
        if timer.sleep.deadline() != instant {
            timer.sleep.as_mut().reset(instant);
        }
        timer.set_for = deadline;
        // When the task has used up its tokio budget, a timer returns without storing the waker. This
        // one is not polled again until it fires, so it must not do that.
        let sleep = pin!(tokio::task::unconstrained(timer.sleep.as_mut()));
        sleep.poll(cx).map(|()| Interrupt::TimedOut)
    }
}

impl Drop for Deadline {
    fn drop(&mut self) {
        if let Some(timer) = &self.timer {
            // The list is gone already if the thread is ending.
            let _ = WAKERS.try_with(|wakers| wakers.borrow_mut().try_remove(timer.waker_key));
        }
    }
}
