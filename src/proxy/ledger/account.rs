//! What one holder holds, and the table of all holders.

use super::share::Share;
use super::{PerResource, Resource};
use crate::address::{Address, Prefixes};
use crate::clock::MonoTime;
use crate::lock;
use rapidhash::RapidHashMap;
use slab::Slab;
use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

const SHARDS: usize = 32;
/// A shard with fewer accounts than this drops none until it is pruned.
const MIN_ACCOUNTS_KEPT: usize = 24;
/// How many of a holder's claims are compared, to choose the one to evict.
const SAMPLE_SIZE: usize = 64;

/// The sums over the claims of one address, site or connection.
#[derive(Default)]
pub struct Account {
    held: PerResource<AtomicUsize>,
    /// The claims that may be evicted from it.
    shares: Mutex<Slab<Arc<Share>>>,
    /// Until when, in nanoseconds, it is taken to have no idle connection.
    no_idle_until: AtomicU64,
    /// While the holder is short of memory, its requests take turns at this to fill new buffers.
    pub turn: Arc<tokio::sync::Mutex<()>>,
}

impl Account {
    pub(super) fn held(&self, resource: Resource) -> usize {
        self.held[resource as usize].load(Relaxed)
    }

    /// Gives the new sum.
    #[inline(always)]
    pub(super) fn add(&self, resource: Resource, change: isize) -> usize {
        let before = self.held[resource as usize].fetch_add(change as usize, Relaxed);
        before.wrapping_add_signed(change)
    }

    pub(super) fn no_idle_until(&self) -> MonoTime {
        MonoTime::from_nanos(self.no_idle_until.load(Relaxed))
    }

    pub(super) fn set_no_idle_until(&self, time: MonoTime) {
        self.no_idle_until.store(time.as_nanos(), Relaxed);
    }

    /// What `weigh` makes of some of its claims, from a random position on.
    pub(super) fn sample<T>(&self, weigh: impl Fn(&Arc<Share>) -> Option<T>) -> Vec<T> {
        let shares = lock(&self.shares);
        let start = rand::random_range(0..=shares.capacity());
        let keys = (start..shares.capacity()).chain(0..start);
        let weighed = keys.filter_map(|key| weigh(shares.get(key)?));
        weighed.take(SAMPLE_SIZE).collect()
    }
}

/// A claim's entry in an account. Dropping it takes the claim off the account's list.
pub(super) struct Membership {
    pub account: Arc<Account>,
    key: usize,
}

impl Membership {
    pub fn new(account: Arc<Account>, share: &Arc<Share>) -> Self {
        let key = lock(&account.shares).insert(share.clone());
        Self { account, key }
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        lock(&self.account.shares).remove(self.key);
    }
}

type Shard = Mutex<RapidHashMap<Address, Arc<Account>>>;

/// The accounts by address. One that holds nothing stays until [`Self::prune`] or until its shard
/// is full, since the same caller is likely to be back.
#[derive(Default)]
pub(super) struct Accounts {
    /// IPv4 addresses and IPv6 sites. These are what is ranked.
    outermost: [Shard; SHARDS],
    /// The networks inside IPv6 sites.
    networks: [Shard; SHARDS],
    shard_hasher: rapidhash::fast::RandomState,
}

impl Accounts {
    /// The account of an address, and that of its site.
    pub fn of(&self, address: Address) -> (Arc<Account>, Option<Arc<Account>>) {
        let find = |shards: &[Shard; SHARDS], address: Address| {
            let shard = self.shard_hasher.hash_one(address) as usize % SHARDS;
            let mut shard = lock(&shards[shard]);
            if shard.len() >= shard.capacity().max(MIN_ACCOUNTS_KEPT) {
                // With many passing callers, this reuses their accounts' memory while it is in the cache.
                drop_unused(&mut shard);
                let in_use = shard.len();
                shard.reserve(in_use);
            }
            shard.entry(address).or_default().clone()
        };
        let Some(site) = address.site() else {
            return (find(&self.outermost, address), None);
        };
        let network = find(&self.networks, address.network(Prefixes::USUAL));
        (network, Some(find(&self.outermost, site)))
    }

    /// The IPv4 addresses and IPv6 sites that hold any of a resource.
    pub fn holding(&self, resource: Resource) -> Vec<Arc<Account>> {
        let mut found = Vec::new();
        for shard in &self.outermost {
            let shard = lock(shard);
            let holding = shard.values().filter(|account| account.held(resource) > 0);
            found.extend(holding.cloned());
        }
        found
    }

    pub fn prune(&self) {
        for shard in self.outermost.iter().chain(&self.networks) {
            let mut shard = lock(shard);
            drop_unused(&mut shard);
            let generous_capacity = 2 * shard.len();
            shard.shrink_to(generous_capacity);
        }
    }
}

fn drop_unused(accounts: &mut RapidHashMap<Address, Arc<Account>>) {
    accounts.retain(|_, account| Arc::strong_count(account) > 1);
}
