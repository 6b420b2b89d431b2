//! Addresses that an operator has blocked for a while.
//!
//! Every request checks the blocks and they seldom change, so a change builds a new lookup table,
//! which requests read without a lock.

use crate::address::{Address, AddressRange, Ranges};
use crate::clock::Clock;
use arc_swap::ArcSwap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

/// A range of addresses whose requests are refused until a set time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    /// The blocked addresses.
    pub range: AddressRange,
    /// When the block ends, as a Unix time in seconds.
    pub until: u64,
    /// Whether the store holds it for the fleet.
    pub is_shared: bool,
}

/// The blocks in force on this node.
#[derive(Default)]
pub struct Blocks {
    /// The blocks, the latest to end first. `ranges` and `any` are derived from it, under its lock.
    list: Mutex<Vec<Block>>,
    /// When the block of each range ends.
    ranges: ArcSwap<Ranges<u64>>,
    /// Whether there is any block. Usually there is none, and a request need not load `ranges`.
    any: AtomicBool,
    /// Is notified of each change, so that open streams are closed and the list is saved.
    pub changed: tokio::sync::Notify,
}

impl Blocks {
    /// Whether an address is blocked now.
    pub(crate) fn covers(&self, address: Address, clock: &impl Clock) -> bool {
        if !self.any.load(Relaxed) {
            return false;
        }
        let ranges = self.ranges.load();
        ranges
            .covering(address)
            .any(|&until| clock.wall().unix_seconds() < until)
    }

    /// Of the blocks that cover an address now, the last to end.
    pub(crate) fn last_to_end(&self, address: Address, clock: &impl Clock) -> Option<Block> {
        if !self.covers(address, clock) {
            return None;
        }
        let covers = |block: &&Block| block.range.bits().contains(&address.bits());
        crate::lock(&self.list).iter().find(covers).copied()
    }

    /// The blocks that have not ended, the latest to end first.
    pub(crate) fn list(&self, clock: &impl Clock) -> Vec<Block> {
        let now = clock.wall().unix_seconds();
        let list = crate::lock(&self.list);
        list[..list.partition_point(|block| now < block.until)].to_vec()
    }

    /// Drops the blocks that have ended, and then lets `edit` change the list.
    pub(crate) fn edit<T>(&self, clock: &impl Clock, edit: impl FnOnce(&mut Vec<Block>) -> T) -> T {
        let mut list = crate::lock(&self.list);
        let before = list.clone();
        let now = clock.wall().unix_seconds();
        list.retain(|block| now < block.until);
        let result = edit(&mut list);
        list.sort_by_key(|block| (std::cmp::Reverse(block.until), block.range.first().octets()));
        if *list != before {
            let ranges = list
                .iter()
                .map(|block| (block.range, block.until))
                .collect();
            self.ranges.store(Arc::new(ranges));
            self.any.store(!list.is_empty(), Relaxed);
            self.changed.notify_one();
        }
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::{MINUTE, VirtualClock};

    #[test]
    fn a_block_covers_its_range_until_it_ends() {
        let clock = VirtualClock::default();
        let blocks = Blocks::default();
        let range = AddressRange::parse("192.0.2.0/24").unwrap();
        let block = Block {
            range,
            until: 60,
            is_shared: false,
        };
        blocks.edit(&clock, |list| list.push(block));
        assert!(blocks.covers(range.first(), &clock));
        assert!(!blocks.covers(Address::UNIX, &clock));
        clock.advance(MINUTE);
        assert!(!blocks.covers(range.first(), &clock));
        assert_eq!(blocks.list(&clock), []);
    }
}
