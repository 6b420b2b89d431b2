//! The bans that all nodes share. The store keeps their records in one sorted set, scored by when
//! each was written, so a node reads only what is new to it.

use super::{Store, StoreError};
use crate::caller::{Ban, Bans, MAX_BANS};
use crate::clock::MILLISECOND;
use crate::observe::warn_rarely;

/// The most records that one call writes or reads.
const PAGE: usize = 500;
/// The most calls in one round of upkeep.
const MAX_PAGES: usize = 20;
/// A member is this, and then the record as JSON.
const VERSION_MARK: &str = "1";

/// `ARGV` holds the score that was read last, the page size, the retention in milliseconds, the most
/// members to keep, and then any members to add. Scores are microseconds, and no two are the same.
/// The response is a page of the later members, each with its score.
const SCRIPT: &str = "
local function whole(number) return string.format('%.0f', number) end
if ARGV[5] then
  local time = redis.call('TIME')
  local now = time[1] * 1000000 + time[2]
  local score = math.max(now, tonumber(redis.call('ZRANGE', KEYS[1], -1, -1, 'WITHSCORES')[2] or 0))
  for i = 5, #ARGV do redis.call('ZADD', KEYS[1], whole(score + i), ARGV[i]) end
  local rank = whole(-ARGV[4] - 1)
  local surplus = tonumber(redis.call('ZRANGE', KEYS[1], rank, rank, 'WITHSCORES')[2] or 0)
  redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', whole(math.max(surplus, now - ARGV[3] * 1000)))
  redis.call('PEXPIRE', KEYS[1], ARGV[3])
end
return redis.call('ZRANGEBYSCORE', KEYS[1], '(' .. ARGV[1], '+inf', 'WITHSCORES', 'LIMIT', 0, ARGV[2])";

/// How far this node has read.
#[derive(Default)]
pub(super) struct BanCursor {
    last_score: u64,
    /// Until it has read all, it cannot tell which of its own records the store lacks.
    is_at_end: bool,
}

impl Store {
    /// Reads the records that are new to this node, and writes those that are new to the store.
    pub(super) async fn exchange_bans(
        &self,
        bans: &Bans,
        cursor: &mut BanCursor,
    ) -> Result<(), StoreError> {
        if bans.retention().is_zero() {
            return Ok(());
        }
        for _ in 0..MAX_PAGES {
            let max_written = if cursor.is_at_end { PAGE } else { 0 };
            let written = bans.unshared(max_written);
            let members = written.iter().filter_map(|ban| encode(ban));
            self.exchange_page(bans, cursor, members.collect()).await?;
            if cursor.is_at_end && bans.unshared(1).is_empty() {
                break;
            }
        }
        Ok(())
    }

    /// Reads the records that are new to this node, and writes none.
    pub(super) async fn read_bans(
        &self,
        bans: &Bans,
        cursor: &mut BanCursor,
    ) -> Result<(), StoreError> {
        while !cursor.is_at_end {
            self.exchange_page(bans, cursor, Vec::new()).await?;
        }
        Ok(())
    }

    async fn exchange_page(
        &self,
        bans: &Bans,
        cursor: &mut BanCursor,
        members: Vec<String>,
    ) -> Result<(), StoreError> {
        let page = self.call_ban_script(bans, cursor, members).await?;
        cursor.is_at_end = page.len() < PAGE;
        for (member, score) in page {
            cursor.last_score = score as u64;
            if let Some(ban) = decode(&member) {
                bans.add_shared(ban);
            }
        }
        Ok(())
    }

    async fn call_ban_script(
        &self,
        bans: &Bans,
        cursor: &BanCursor,
        members: Vec<String>,
    ) -> Result<Vec<(String, f64)>, StoreError> {
        let retention_ms = bans.retention().as_nanos() / MILLISECOND.as_nanos();
        let mut call = redis::cmd("EVAL");
        call.arg(SCRIPT).arg(1);
        call.arg(format!("{}bans", self.config.prefix));
        call.arg(cursor.last_score).arg(PAGE);
        call.arg(retention_ms).arg(2 * MAX_BANS).arg(members);
        redis::from_redis_value(self.send(&call).await?).map_err(|error| {
            warn_rarely!("cannot read the store's list of bans: {error}");
            StoreError::NoResponse
        })
    }
}

fn encode(ban: &Ban) -> Option<String> {
    let json = serde_json::to_string(ban).ok()?;
    Some(format!("{VERSION_MARK}{json}"))
}

/// `None` for a member in another format, which is left alone.
fn decode(member: &str) -> Option<Ban> {
    serde_json::from_str(member.strip_prefix(VERSION_MARK)?).ok()
}
