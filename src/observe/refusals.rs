//! Recent refusals and failures, which `tidegate why` looks up by request id.
//!
//! The two kinds are kept apart, so that an outage and a flood cannot push out each other's requests.
//! Each kind has two lists of bounded length. What happens very often fills only the flood list, and
//! so cannot push out what happens to other callers or on other routes.

use super::counter_label::CounterLabel;
use super::failure::Failure;
use super::truncate;
use crate::address::Prefixes;
use crate::caller::Caller;
use crate::clock::{MINUTE, MonoTime};
use crate::counter::{Key, LimitId};
use crate::message::Request;
use crate::reply::{OverLimit, RequestId};
use rapidhash::RapidHashMap;
use rapidhash::fast::GlobalState;
use smallvec::SmallVec;
use std::collections::VecDeque;
use std::hash::BuildHasher;

/// The maximum length of each list.
const MAX_REFUSALS: usize = 20_000;
/// Requests of one group beyond this many in a minute go to the flood list.
const MAX_ORDINARY_PER_MINUTE: u32 = 20;
const MAX_METHOD_LENGTH: usize = 23;
const MAX_PATH_LENGTH: usize = 200;

/// A request's method and path, on a line each. The query is left out, since it may hold a credential.
///
/// A request may fail long after its head is gone, so each keeps this copy. Only a long path allocates.
#[derive(Default)]
pub struct MethodAndPath(SmallVec<u8, 56>);

impl MethodAndPath {
    /// Takes those of this request.
    pub fn set(&mut self, request: &Request) {
        let method = truncate(request.method, MAX_METHOD_LENGTH);
        let path = truncate(request.path(), MAX_PATH_LENGTH);
        self.0.clear();
        self.0.extend_from_slice_copy(method.as_bytes());
        self.0.push(b'\n');
        self.0.extend_from_slice_copy(path.as_bytes());
    }
}

/// One request that was refused, or that failed.
#[derive(Clone, Debug)]
pub struct Refusal {
    /// The id that the response carried.
    pub request_id: RequestId,
    /// When the request was refused, or failed.
    pub at: MonoTime,
    /// Who made the request.
    pub caller: Caller,
    /// What became of it.
    pub reason: Reason,
    /// The method, the path and the route, on a line each so that they take one allocation.
    text: Vec<u8>,
}

/// Why a request was not served.
#[derive(Clone, Debug)]
pub enum Reason {
    /// Its address is denied or blocked.
    Denied,
    /// It lacked a credential that its route requires.
    Unauthorized,
    /// Its route's `reply` turns every request away.
    RouteReply,
    /// A limit refused it.
    Limit(RefusingLimit),
    /// It failed, and the caller got this status.
    Failed(Box<Failure>, u16),
}

/// The limit behind a refusal, as it stood at that moment.
#[derive(Clone, Debug)]
pub struct RefusingLimit {
    /// The key of the counter that was over its allowance.
    pub key: Key,
    /// The limit that owns the counter.
    pub id: LimitId,
    /// Whose counter it is.
    pub counter_label: CounterLabel,
    /// What the reply said about the limit. Its name is left empty.
    pub shown: OverLimit<'static>,
    /// What the request would have cost.
    pub cost: u64,
    /// The seconds that the caller was told to wait, if any.
    pub retry_after: Option<u64>,
    /// Whether the limit had banned the caller.
    pub is_banned: bool,
}

impl Refusal {
    /// `request` is empty if the request could not be read.
    pub fn new(
        request_id: &RequestId,
        request: &MethodAndPath,
        route: &str,
        caller: &Caller,
        at: MonoTime,
        reason: Reason,
    ) -> Self {
        Self {
            request_id: request_id.clone(),
            at,
            caller: caller.clone(),
            reason,
            text: [&request.0, route.as_bytes()].join(&b'\n'),
        }
    }

    /// The method, the path and the route. The first two are empty if the request could not be read.
    pub fn request(&self) -> [&str; 3] {
        let text = str::from_utf8(&self.text).unwrap_or_default();
        match text.strip_prefix('\n') {
            Some(route) => ["", "", route],
            None => {
                let mut lines = text.splitn(3, '\n');
                std::array::from_fn(|_| lines.next().unwrap_or_default())
            }
        }
    }
}

/// The latest refusals and failures.
#[derive(Default)]
pub(super) struct Refusals {
    refused: Lists,
    failed: Lists,
}

impl Refusals {
    /// Keeps a request, and drops the oldest of its list if that is full.
    pub fn add(&mut self, refusal: Refusal) {
        match &refusal.reason {
            Reason::Failed(failure, _) => {
                let [.., route] = refusal.request();
                let group = GlobalState::new().hash_one((route, failure.cause));
                self.failed.add(group, refusal);
            }
            Reason::Limit(limit) => self.refused.add(limit.key.get(), refusal),
            Reason::Denied | Reason::Unauthorized | Reason::RouteReply => {
                let network = refusal.caller.address.network(Prefixes::USUAL);
                let group = GlobalState::new().hash_one(network.octets());
                self.refused.add(group, refusal);
            }
        }
    }

    /// The newest request with this id.
    pub fn find(&self, request_id: &str) -> Option<&Refusal> {
        [&self.refused, &self.failed]
            .into_iter()
            .flat_map(|lists| lists.ordinary.iter().chain(&lists.flood))
            .filter(|refusal| refusal.request_id.as_bytes() == request_id.as_bytes())
            .max_by_key(|refusal| refusal.at)
    }
}

/// The requests of one kind, oldest first.
#[derive(Default)]
struct Lists {
    ordinary: VecDeque<Refusal>,
    flood: VecDeque<Refusal>,
    /// How many each group has had in `minute`. A group is a counter, a caller's network, or a route
    /// with a cause.
    this_minute: RapidHashMap<u64, u32>,
    minute: u64,
}

impl Lists {
    fn add(&mut self, group: u64, refusal: Refusal) {
        let minute = refusal.at.as_nanos() / MINUTE.as_nanos();
        if minute > self.minute || self.this_minute.len() >= MAX_REFUSALS {
            self.minute = minute;
            self.this_minute.clear();
        }
        let count = self.this_minute.entry(group).or_default();
        *count = count.saturating_add(1);
        let list = if *count > MAX_ORDINARY_PER_MINUTE {
            &mut self.flood
        } else {
            &mut self.ordinary
        };
        if list.len() == MAX_REFUSALS {
            list.pop_front();
        }
        list.push_back(refusal);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::reply::Cause;

    const FLOOD_SIZE: usize = 2 * MAX_REFUSALS;

    fn refusal(id: &str, reason: Reason) -> Refusal {
        Refusal {
            request_id: RequestId::kept(id.as_bytes()).unwrap(),
            at: MonoTime::ZERO,
            caller: CounterLabel::example().caller,
            reason,
            text: "GET\n/items\napi".into(),
        }
    }

    fn failed(cause: Cause) -> Reason {
        Reason::Failed(Box::new(cause.into()), 503)
    }

    fn flood(refusals: &mut Refusals, prefix: &str, reason: &Reason) {
        for number in 1..=FLOOD_SIZE {
            refusals.add(refusal(&format!("{prefix}{number}"), reason.clone()));
        }
    }

    #[test]
    fn a_flood_pushes_out_only_its_own_refusals() {
        let mut refusals = Refusals::default();
        refusals.add(refusal("early", Reason::Denied));
        flood(&mut refusals, "", &Reason::Denied);
        assert_eq!(
            refusals.find("early").unwrap().request(),
            ["GET", "/items", "api"]
        );
        assert!(refusals.find("100").is_none());
        assert!(refusals.find(&FLOOD_SIZE.to_string()).is_some());
    }

    #[test]
    fn a_scanner_pushes_out_no_401_of_another_network() {
        let mut refusals = Refusals::default();
        let mut add = |network: u16, host: usize| {
            let mut refusal = refusal(&format!("{network}-{host}"), Reason::Unauthorized);
            let address = std::net::Ipv6Addr::new(0x2001, 0xdb8, 0, network, 0, 0, 0, host as u16);
            refusal.caller.address = std::net::IpAddr::from(address).into();
            refusals.add(refusal);
        };
        (0..100).for_each(|host| add(1, host));
        add(2, 0);
        (100..FLOOD_SIZE).for_each(|host| add(1, host));
        assert!(refusals.find("2-0").is_some());
        assert!(refusals.find("1-100").is_none());
    }

    #[test]
    fn failures_and_refusals_do_not_push_out_each_other() {
        let mut refusals = Refusals::default();
        flood(&mut refusals, "before", &Reason::Denied);
        refusals.add(refusal("rare", failed(Cause::Shutdown)));
        flood(&mut refusals, "failed", &failed(Cause::StoreDown));
        assert!(refusals.find(&format!("before{FLOOD_SIZE}")).is_some());
        flood(&mut refusals, "after", &Reason::Denied);
        assert!(refusals.find(&format!("failed{FLOOD_SIZE}")).is_some());
        assert!(refusals.find("rare").is_some());
    }
}
