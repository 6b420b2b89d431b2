//! What one connection or stream holds. Its task owns the claim, and keeps it up to date.

use super::account::{Account, Membership};
use super::eviction::Eviction;
use super::share::{Holder, Share};
use super::{Ledger, Resource};
use crate::address::Address;
use crate::clock::{MonoTime, SystemClock};
use crate::reply::Bound;
use std::sync::Arc;

/// Memory that only makes things faster is given while less than this fraction of each bound is used.
const SPARE_DIVISOR: usize = 4;

/// One thing that a task may hold. The parts from `Upstream` on end with the request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// The caller's connection, as one of `bounds.connections`.
    Connection,
    /// The descriptor of the caller's connection.
    Socket,
    /// The memory of the connection's task, and of its TLS and HTTP/2 state.
    Protocol,
    /// What an HTTP/2 caller may send before it is read.
    Window,
    /// The descriptor of the request's upstream connection.
    Upstream,
    /// A second descriptor of the caller's connection, that waits for a reset.
    ResetWatch,
    /// The request's head, and the state of its forwarder.
    Request,
    /// The body that is read before the request is forwarded.
    Body,
    /// The same, as a part of `bounds.inspected`.
    InspectedBody,
    /// A large buffer for reading from the caller.
    Input,
    /// The pieces of a streamed body that wait for the upstream.
    Upload,
    /// The buffers for reading from the upstream.
    Download,
    /// What an HTTP/2 upstream may send before it is read.
    UpstreamWindow,
    /// What waits for the caller to read it.
    Unsent,
}

impl Part {
    const COUNT: usize = Self::Unsent as usize + 1;
    const FIRST_OF_REQUEST: usize = Self::Upstream as usize;

    const fn resource(self) -> Resource {
        match self {
            Self::Connection => Resource::Connections,
            Self::Socket | Self::Upstream | Self::ResetWatch => Resource::Descriptors,
            Self::InspectedBody => Resource::Inspected,
            _ => Resource::Memory,
        }
    }
}

/// One task's entry in the ledger. Dropping it gives everything back.
pub struct Claim {
    ledger: &'static Ledger,
    clock: &'static SystemClock,
    share: Arc<Share>,
    holder: Option<Address>,
    /// Every idle connection has these, so they are kept small.
    parts: [u32; Part::COUNT],
}

impl Claim {
    /// A claim on nothing yet. Until it has a holder, it counts toward the totals only, and is never evicted.
    pub fn new(ledger: &'static Ledger, clock: &'static SystemClock) -> Self {
        Self {
            ledger,
            clock,
            share: Share::new(),
            holder: None,
            parts: [0; Part::COUNT],
        }
    }

    /// A claim for a stream of this claim's connection.
    pub fn for_stream(&self) -> Self {
        let mut claim = Self::new(self.ledger, self.clock);
        let mut own = self.share.lock();
        let Some(holder) = &own.holder else {
            return claim;
        };
        let join = |member: &Membership| Membership::new(member.account.clone(), &claim.share);
        let mut state = claim.share.lock();
        state.holder = Some(Holder {
            address: holder.address,
            own: join(&holder.own),
            site: holder.site.as_ref().map(join),
        });
        state.connection = Some(own.open_connection_account().clone());
        drop(state);
        claim.holder = self.holder;
        claim
    }

    /// Whose accounts it is counted in.
    pub fn holder(&self) -> Option<Address> {
        self.holder
    }

    /// Moves all that it holds to the accounts of another address, whatever their bounds.
    #[inline(always)]
    pub fn set_holder(&mut self, address: Option<Address>) {
        if address != self.holder {
            self.change_holder(address);
        }
    }

    fn change_holder(&mut self, address: Option<Address>) {
        self.holder = address;
        let mut state = self.share.lock();
        if self.share.evicted_for().is_some() {
            return;
        }
        state.move_to(address.map(|address| {
            let (own, site) = self.ledger.accounts.of(address);
            Holder {
                address,
                own: Membership::new(own, &self.share),
                site: site.map(|site| Membership::new(site, &self.share)),
            }
        }));
    }

    /// How much of a part it holds.
    pub fn get(&self, part: Part) -> usize {
        self.parts[part as usize] as usize
    }

    /// Holds `amount` as this part, in place of what it held. That may evict others.
    #[inline(always)]
    pub fn set(&mut self, part: Part, amount: usize) -> Result<(), Bound> {
        let before = self.get(part);
        if amount == before || self.record(part, amount)? || amount < before {
            return Ok(());
        }
        self.make_room(part, before)
    }

    /// Like [`Self::set`], for memory that the task can do without. Says whether it was given.
    pub fn set_if_spare(&mut self, part: Part, amount: usize) -> bool {
        let more = amount.saturating_sub(self.get(part));
        let is_spare = |held: usize, max: usize| held + more <= max / SPARE_DIVISOR;
        let totals = &self.ledger.totals;
        let has_room = || {
            is_spare(
                totals.roughly(Resource::Memory),
                totals.max(Resource::Memory),
            ) && self.own_account_unless(is_spare).is_none()
        };
        (more == 0 || has_room()) && self.set(part, amount).is_ok()
    }

    /// Holds no more than `amount` as this part.
    #[inline(always)]
    pub fn shrink(&mut self, part: Part, amount: usize) {
        if amount < self.get(part) {
            // It fails only after an eviction, when nothing is held anyway.
            let _ = self.record(part, amount);
        }
    }

    /// Its connection's or address's account and bound, if that has used three quarters of its memory.
    pub fn crowded_account(&self) -> Option<(Arc<Account>, Bound)> {
        self.own_account_unless(|held, max| held <= max - max / 4)
    }

    /// Holds `memory` as [`Part::Request`], and an upstream connection. Every forwarded request does
    /// this, so both are recorded under one lock.
    #[inline(always)]
    pub fn set_forwarding(&mut self, memory: usize) -> Result<(), Bound> {
        let before = self.get(Part::Request);
        let more = self.replace(Part::Request, memory);
        let stripe = self.ledger.totals.own_stripe();
        let mut state = self.share.lock();
        if let Some(bound) = self.share.evicted_for() {
            return Err(bound);
        }
        let memory_fits = state.add(self.ledger, stripe, Resource::Memory, more);
        let descriptor_fits = state.add(self.ledger, stripe, Resource::Descriptors, 1);
        drop(state);
        self.parts[Part::Upstream as usize] = 1;
        if !descriptor_fits {
            self.make_room(Part::Upstream, 0)?;
        }
        if !memory_fits && more > 0 {
            self.make_room(Part::Request, before)?;
        }
        Ok(())
    }

    /// Gives back the parts of a request. Those of its connection stay.
    #[inline(always)]
    pub fn end_request(&mut self) {
        let kept_memory = self.get(Part::Protocol) + self.get(Part::Window);
        self.parts[Part::FIRST_OF_REQUEST..].fill(0);
        let stripe = self.ledger.totals.own_stripe();
        let mut state = self.share.lock();
        state.shrink(
            self.ledger,
            stripe,
            Resource::Descriptors,
            self.get(Part::Socket),
        );
        state.shrink(self.ledger, stripe, Resource::Memory, kept_memory);
        state.shrink(self.ledger, stripe, Resource::Inspected, 0);
    }

    /// Says that its connection has no request in hand, which makes it the first to be evicted.
    pub fn set_idle_since(&self, time: MonoTime) {
        self.share.set_idle_since(time);
    }

    /// Says that its connection has a request in hand.
    pub fn set_busy(&self) {
        self.share.set_idle_since(MonoTime::MAX);
    }

    /// The bound for which it was evicted, if it was.
    pub fn evicted_for(&self) -> Option<Bound> {
        self.share.evicted_for()
    }

    /// Counts and logs that this bound has ended its request, and gives the bound back.
    pub fn report(&self, bound: Bound) -> Bound {
        self.ledger.metrics.bound_reached(bound, self.holder);
        bound
    }

    /// What ends this claim's task after an eviction.
    pub fn eviction(&self) -> Eviction {
        Eviction::of(&self.share)
    }

    /// Gives the change. A part of over 4 GiB counts as that much.
    #[inline(always)]
    fn replace(&mut self, part: Part, amount: usize) -> isize {
        let amount = u32::try_from(amount).unwrap_or(u32::MAX);
        let before = std::mem::replace(&mut self.parts[part as usize], amount);
        amount as isize - before as isize
    }

    /// Says whether all its accounts are still within their bounds.
    #[inline(always)]
    fn record(&mut self, part: Part, amount: usize) -> Result<bool, Bound> {
        let change = self.replace(part, amount);
        let mut state = self.share.lock();
        if let Some(bound) = self.share.evicted_for() {
            return Err(bound);
        }
        Ok(state.add(
            self.ledger,
            self.ledger.totals.own_stripe(),
            part.resource(),
            change,
        ))
    }

    /// If there is none, the part goes back to what it was `before`.
    #[cold]
    fn make_room(&mut self, part: Part, before: usize) -> Result<(), Bound> {
        let now = self.clock.roughly_now();
        let made = self.ledger.make_room(&self.share, part.resource(), now);
        if let Err(bound) = made {
            self.shrink(part, before);
            self.report(bound);
        }
        made
    }

    /// The first of its own accounts for whose memory and maximum `is_fine` does not hold.
    fn own_account_unless(
        &self,
        is_fine: impl Fn(usize, usize) -> bool,
    ) -> Option<(Arc<Account>, Bound)> {
        let state = self.share.lock();
        let fails = |account: &Account, max| !is_fine(account.held(Resource::Memory), max);
        if let Some(connection) = &state.connection
            && fails(connection, self.ledger.max_memory_of(connection))
        {
            return Some((connection.clone(), Bound::MemoryPerConnection));
        }
        let address = &state.holder.as_ref()?.own.account;
        let max = self.ledger.max_per_address(Resource::Memory);
        fails(address, max).then(|| (address.clone(), Bound::MemoryPerAddress))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut state = self.share.lock();
        state.release(self.ledger);
        state.waker = None;
    }
}
