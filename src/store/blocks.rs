//! The blocks that all nodes share. The store keeps them in one sorted set of address ranges,
//! scored by when each block ends.

use super::{Store, StoreError};
use crate::address::AddressRange;
use crate::caller::{Block, Blocks};
use crate::clock::{Clock, Span};
use crate::observe::warn_rarely;
use std::collections::HashMap;

/// `ARGV` is empty to read, or holds a range and its seconds, where zero lifts the block. The
/// response says whether that range was blocked before, and has each range with its seconds left.
const SCRIPT: &str = "
local now = tonumber(redis.call('TIME')[1])
local was_blocked = 0
if ARGV[1] then
  redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now)
  was_blocked = 1 - redis.call('ZADD', KEYS[1], now + ARGV[2], ARGV[1])
  redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now)
  local last = redis.call('ZRANGE', KEYS[1], -1, -1, 'WITHSCORES')[2]
  if last then redis.call('EXPIREAT', KEYS[1], last) end
end
local blocks = redis.call('ZRANGEBYSCORE', KEYS[1], now + 1, '+inf', 'WITHSCORES')
for i = 2, #blocks, 2 do blocks[i] = blocks[i] - now end
return {was_blocked, blocks}";

impl Store {
    /// Blocks a range on every node for `span`, or lifts its block if that is zero. Says whether
    /// the store had a block of that range.
    pub(crate) async fn block(
        &self,
        range: AddressRange,
        span: Span,
        blocks: &Blocks,
    ) -> Result<bool, StoreError> {
        let change = [range.to_string(), span.seconds().to_string()];
        self.exchange_blocks(&change, blocks).await
    }

    /// Replaces the shared blocks in `blocks` with the store's.
    pub(super) async fn read_blocks(&self, blocks: &Blocks) -> Result<(), StoreError> {
        self.exchange_blocks(&[], blocks).await.map(drop)
    }

    /// Applies `change`, which may be empty, and copies the resulting set into `blocks`.
    async fn exchange_blocks(
        &self,
        change: &[String],
        blocks: &Blocks,
    ) -> Result<bool, StoreError> {
        let key = format!("{}blocks", self.config.prefix);
        let response = self
            .send(redis::cmd("EVAL").arg(SCRIPT).arg(1).arg(key).arg(change))
            .await?;
        let (was_blocked, shared): (bool, Vec<(String, u64)>) =
            match redis::from_redis_value(response) {
                Ok(parsed) => parsed,
                Err(error) => {
                    warn_rarely!("cannot read the store's list of blocks: {error}");
                    return Err(StoreError::NoResponse);
                }
            };
        let now = self.clock.wall().unix_seconds();
        blocks.edit(&self.clock, |list| replace_shared(list, &shared, now));
        Ok(was_blocked)
    }
}

/// Replaces the shared blocks in `list` with `shared`, which has each range and its seconds left.
fn replace_shared(list: &mut Vec<Block>, shared: &[(String, u64)], now: u64) {
    let old_blocks = list.extract_if(.., |block| block.is_shared);
    let old_ends: HashMap<_, _> = old_blocks.map(|block| (block.range, block.until)).collect();
    for (range, seconds_left) in shared {
        let Ok(range) = AddressRange::parse(range) else {
            continue;
        };
        let new_end = now + seconds_left;
        let until = match old_ends.get(&range) {
            // The two clocks tick at different moments, so a second's difference is no change.
            Some(&old_end) if old_end.abs_diff(new_end) <= 1 => old_end,
            _ => new_end,
        };
        list.push(Block {
            range,
            until,
            is_shared: true,
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shared_blocks_follow_the_store_and_local_ones_stay() {
        let block = |range, until, is_shared| Block {
            range: AddressRange::parse(range).unwrap(),
            until,
            is_shared,
        };
        let mut list = vec![
            block("192.0.2.1", 500, false),
            block("192.0.2.2", 160, true),
            block("192.0.2.3", 170, true),
            block("192.0.2.4", 180, true),
        ];
        let shared = [("192.0.2.2".into(), 61), ("192.0.2.3".into(), 900)];
        replace_shared(&mut list, &shared, 100);
        let ends: Vec<_> = list.iter().map(|block| block.until).collect();
        assert_eq!(ends, [500, 160, 1000]);
    }
}
