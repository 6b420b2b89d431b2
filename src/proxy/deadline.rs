//! Waiting with a time limit. A wait also ends when the operator blocks the caller, or when the
//! task's claim is evicted.

use super::ledger::Claim;
use super::live::Proxy;
use super::timer::{self, Timer};
use crate::address::Address;
use crate::clock::{Clock, MonoTime, Span, SystemClock};
use crate::reply::Bound;
use std::cell::Cell;
use std::future::poll_fn;
use std::task::{Context, Poll};

thread_local! {
    /// How often all of this thread's tasks have been woken.
    static WAKE_UPS: Cell<u64> = const { Cell::new(0) };
    static IS_DRAINING: Cell<bool> = const { Cell::new(false) };
    static IS_ABORTING: Cell<bool> = const { Cell::new(false) };
}

/// Makes each of this thread's tasks look again at its deadline and at the blocks.
pub fn wake_all() {
    WAKE_UPS.set(WAKE_UPS.get() + 1);
    timer::wake_all();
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
    timer: Timer,
    wake_ups_seen: u64,
}

impl Deadline {
    pub fn new(proxy: &'static Proxy, claim: Claim) -> Self {
        Self {
            proxy,
            caller: claim.holder(),
            claim,
            timer: Timer::new(),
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
        let reached = self.timer.poll(cx, deadline, &self.proxy.clock);
        reached.map(|()| Interrupt::TimedOut)
    }

    /// Whether `time` has come. If not, the task is woken then. Interruptions are left for the next wait.
    pub fn poll_reached(&mut self, cx: &mut Context, time: MonoTime) -> bool {
        self.timer.poll(cx, time, &self.proxy.clock).is_ready()
    }
}
