//! Callers who check bans, token budgets and the list of keys, with none of tidegate's own code.

use crate::common::address;
use crate::common::support::*;
use crate::ledger::{Lapse, Scope};
use crate::traffic::{Node, check};
use rand::prelude::*;
use serde_json::json;
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

/// The allowance under the limit that bans, and also the strikes that lead to a ban.
pub const STRIKES: usize = 3;
pub const BAN_SECONDS: u64 = 86_400;
pub const TOKEN_BUDGET: i64 = 600;
const MAX_TOKENS: i64 = 100;
/// A ban or a new list reaches every node in about a second.
const SPREADING: Duration = Duration::from_secs(3);
const LIST_LIFE: Duration = Duration::from_secs(4);
/// The probes' callers are numbered from here, apart from the ledger's.
const FIRST_CALLER: usize = 1 << 29;

/// How many bans have been begun, and how many of those a response has confirmed.
pub static BANS_BEGUN: AtomicUsize = AtomicUsize::new(0);
pub static BANS_MADE: AtomicUsize = AtomicUsize::new(0);

/// What one probe has found.
#[derive(Default)]
pub struct Findings {
    pub checked: usize,
    /// Each has the time in which a lapse of the fleet would excuse it, if one can.
    failures: Vec<(String, Option<Range<Instant>>)>,
}

impl Findings {
    /// `since` is the start of a check that relies on the store or on the second node.
    fn expect(&mut self, holds: bool, since: Option<Instant>, describe: impl FnOnce() -> String) {
        self.checked += 1;
        if !holds {
            let during = since.map(|since| since..Instant::now());
            self.failures.push((describe(), during));
        }
    }

    /// The failures that no lapse accounts for.
    pub fn faults(&self, lapses: &[Lapse]) -> Vec<String> {
        let is_excused = |during: &Range<Instant>| {
            lapses.iter().any(|lapse| {
                let overlaps = lapse.during.start < during.end && during.start < lapse.during.end;
                lapse.scope == Scope::Fleet && overlaps
            })
        };
        self.failures
            .iter()
            .filter(|(_, during)| !during.as_ref().is_some_and(is_excused))
            .map(|(text, _)| text.clone())
            .collect()
    }

    pub fn failed(&self) -> usize {
        self.failures.len()
    }
}

fn try_send(server: SocketAddr, request: &Request) -> Option<Message> {
    let mut client = Client::try_connect(server, None).ok()?;
    client.try_send(request).ok()
}

fn wait_of(response: &Message) -> Option<u64> {
    response.header("retry-after")?.parse().ok()
}

/// Each caller is banned on the first node, at exactly its last strike. The ban then holds on both
/// nodes, with the true wait, though the limit's counts are not shared.
pub fn bans(nodes: [Node; 2], until: Instant) -> Findings {
    let mut findings = Findings::default();
    let mut banned = Vec::new();
    let random = &mut rand::rng();
    while Instant::now() < until {
        let caller = address(FIRST_CALLER + banned.len());
        let request = get("/strict").header("X-Forwarded-For", caller);
        let mut client = Client::connect(nodes[0].proxy, None);
        BANS_BEGUN.fetch_add(1, SeqCst);
        // The first refusal is no strike.
        let last_strike = 2 * STRIKES;
        for number in 0..=last_strike {
            let response = client.send(&request);
            let is_right = match (response.status, wait_of(&response)) {
                (200, _) => number < STRIKES,
                (429, Some(..=3600)) => (STRIKES..last_strike).contains(&number),
                (429, Some(BAN_SECONDS)) => number == last_strike,
                _ => false,
            };
            findings.expect(is_right, None, || {
                format!("request {number} of {caller} on its way to a ban got {response:?}")
            });
        }
        BANS_MADE.fetch_add(1, SeqCst);
        banned.push((request, Instant::now()));

        for (index, node) in nodes.iter().enumerate() {
            let (request, since) = banned.choose(random).unwrap();
            let asked = Instant::now();
            let is_due = index == 0 || asked - *since > SPREADING;
            if !is_due {
                continue;
            }
            let response = try_send(node.proxy, request);
            let left = BAN_SECONDS - since.elapsed().as_secs();
            let wait = response.as_ref().and_then(wait_of);
            let holds = wait.is_some_and(|wait| wait.abs_diff(left) <= 2);
            findings.expect(holds, (index == 1).then_some(asked), || {
                format!("a ban with {left} s left gave {response:?} on node {index}")
            });
        }
        sleep(300);
    }
    findings
}

/// Each caller repeats one call until it is refused, on the first node alone or across the fleet.
/// Every call costs exactly the usage that the model reports.
pub fn tokens(nodes: [Node; 2], until: Instant) -> Findings {
    const COST: i64 = (model::INPUT + model::OUTPUT) as i64;
    let mut findings = Findings::default();
    let random = &mut rand::rng();
    for caller in (FIRST_CALLER..).take_while(|_| Instant::now() < until) {
        let is_shared = caller % 2 == 1;
        let scope = if is_shared { "fleet" } else { "node" };
        let api = ["chat/completions", "messages"].choose(random).unwrap();
        let is_streamed = random.random_bool(0.5);
        let body = json!({ "model": "a", "max_tokens": MAX_TOKENS, "stream": is_streamed });
        let body = body.to_string();
        let request = post(&format!("/{scope}/v1/{api}"), body.as_str())
            .header("Content-Type", "application/json")
            .header("X-Forwarded-For", address(caller));
        let since = is_shared.then(Instant::now);
        let mut reservation = None;
        for calls in 0.. {
            sleep(20);
            let node = usize::from(is_shared && random.random_bool(0.5));
            let response = try_send(nodes[node].proxy, &request);
            let status = response.as_ref().map(|response| response.status);
            let passed = response.as_ref().filter(|_| status == Some(200));
            let remaining = passed.map(|response| response.remaining() as i64);
            // The headers show the reservation as spent, and the first call shows how large that is.
            let reserved = *reservation.get_or_insert(TOKEN_BUDGET - remaining.unwrap_or(0));
            let is_plausible = (MAX_TOKENS..MAX_TOKENS + body.len() as i64).contains(&reserved);
            let settled = TOKEN_BUDGET - calls * COST - reserved;
            // The call before may have been settled only after its response had left.
            let unsettled = settled - (reserved - COST);
            let is_right = match remaining {
                Some(remaining) => remaining == settled || remaining == unsettled,
                None => status == Some(429) && unsettled < 0,
            };
            findings.expect(is_plausible && is_right, since, || {
                format!(
                    "call {calls} to {} should leave {settled} tokens: {response:?}",
                    request.line
                )
            });
            if remaining.is_none() || !is_right {
                break;
            }
        }
    }
    findings
}

/// One key is in every version, under an account that names the version. The other is only in this one.
pub fn key_list(version: usize) -> String {
    let account = format!("account = '{version}'");
    keys_file(&[("lasting", &account), (&format!("key-{version}"), &account)])
}

/// The status of a check with this key, and the version that its account names.
fn check_key(node: Node, key: &str) -> Option<(u16, Option<usize>)> {
    let request = get("/check").bearer(key);
    let mut client = Client::try_connect(node.checks, None).ok()?;
    let response = check(&mut client, request, "/keyed", address(FIRST_CALLER)).ok()?;
    let account = response.header("x-tidegate-account");
    Some((response.status, account.and_then(|text| text.parse().ok())))
}

/// The list changes again and again, and is sometimes broken. Each node follows in time, accepts
/// exactly the keys of its version, and keeps that version while the list is broken.
pub fn keys(nodes: [Node; 2], list: &ListServer, until: Instant) -> Findings {
    let mut findings = Findings::default();
    let mut newest = 1;
    // The oldest version that each node may still have.
    let mut oldest = [newest; 2];
    for turn in (1..).take_while(|_| Instant::now() < until) {
        if turn % 4 == 0 {
            list.serve(&format!("{}[[keys]]\nsha256 = 'cut", key_list(0)));
        } else {
            newest += 1;
            list.serve(&key_list(newest));
        }
        list.server.take();
        let served = Instant::now();
        while served.elapsed() < LIST_LIFE {
            for (index, node) in nodes.into_iter().enumerate() {
                let since = (index == 1).then(Instant::now);
                if served.elapsed() > SPREADING {
                    oldest[index] = newest;
                }
                let due = oldest[index]..=newest;
                let lasting = check_key(node, "lasting");
                let version = lasting.and_then(|(_, version)| version);
                findings.expect(
                    version.is_some_and(|version| due.contains(&version)),
                    since,
                    || {
                        format!(
                            "node {index} should have the keys of {due:?}, and gave {lasting:?}"
                        )
                    },
                );
                let Some(version) = version.filter(|version| due.contains(version)) else {
                    continue;
                };
                oldest[index] = version;
                let told = [version - 1, version, version + 1]
                    .map(|version| check_key(node, &format!("key-{version}")));
                if check_key(node, "lasting") == lasting {
                    let refused = Some((401, None));
                    findings.expect(told == [refused, lasting, refused], since, || {
                        format!("node {index} gave {told:?} for the keys around version {version}")
                    });
                }
            }
            sleep(100);
        }
    }
    findings
}
