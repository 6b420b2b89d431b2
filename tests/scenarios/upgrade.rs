//! Replacing the last release with this build, under load, loses no count and no block.

use crate::support::*;
use rand::prelude::*;
use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::process::Command;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

const ALLOWANCE: usize = 30;
/// Each is the name of a limit, of its algorithm and of its path.
const LIMITS: [&str; 3] = ["fixed", "smooth", "calendar"];
const BLOCKED: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const THREADS: usize = 4;
/// Callers come and go, so that each replacement finds some at every stage of their allowance.
const CALLERS_AT_ONCE: usize = 8;
/// A caller asks for about its allowance, so some are refused and the others have some left.
const REQUESTS_PER_CALLER: usize = ALLOWANCE * LIMITS.len();

fn released() -> Command {
    let binary = repository("target/released/debug/tidegate");
    assert!(binary.exists(), "`make test-upgrade` builds {binary:?}");
    let mut command = Command::new(binary);
    command
        .env_remove("STATE_DIRECTORY")
        .env_remove("NOTIFY_SOCKET");
    command
}

/// Starts a node of the release. Nothing refills while the test runs.
fn released_node(more: &str) -> Site {
    let is_morning = jiff::Timestamp::now().as_second() % 86_400 < 43_200;
    let zone_before_noon = if is_morning { "UTC" } else { "Etc/GMT+12" };
    let routes = LIMITS.map(|name| format!("{{ paths = '/{name}', limits = '{name}' }}"));
    let file = format!(
        "listeners = [{{ address = '127.0.0.1:{port}' }}]
         server.trusted_proxies = ['127.0.0.1']
         routes = [{routes}]
         limits.fixed = {{ rate = '{ALLOWANCE}/day' }}
         limits.smooth = {{ rate = '{ALLOWANCE}/day', algorithm = 'smooth' }}
         limits.calendar = {{ rate = '{ALLOWANCE}/day', algorithm = 'calendar', timezone = '{zone_before_noon}' }}
         {more}",
        port = free_port(),
        routes = routes.join(", "),
    );
    let mut node = Site::prepare(Upstream::start(), &file, &[]);
    node.launch(released());
    node
}

fn request(limit: &str, caller: Ipv4Addr) -> Request {
    get(&format!("/{limit}")).header("X-Forwarded-For", caller)
}

/// Blocks with the release's own command, and waits until every node obeys.
fn block(nodes: &[Site]) {
    let mut command = released();
    command.args(["block", &BLOCKED.to_string(), "--for", "1h"]);
    command.arg("-c").arg(nodes[0].path("tidegate.toml"));
    output(command.args(["--admin", &nodes[0].admin_address().to_string()]));
    for node in nodes {
        eventually("the block", || {
            // A new block also ends the requests that are open.
            let response = node.connect().try_send(&request("fixed", BLOCKED)).ok()?;
            (response.status == 403).then_some(())
        });
    }
}

/// What one caller was told under one limit.
#[derive(Debug, Default)]
struct Tally {
    passed: usize,
    refused: usize,
    /// These were sent as a node closed the connection, so they may have been charged or not.
    unanswered: usize,
}

#[derive(Default)]
struct Load {
    tallies: Mutex<HashMap<(&'static str, Ipv4Addr), Tally>>,
    sent: AtomicUsize,
    is_over: AtomicBool,
}

impl Load {
    /// One thread's requests. A tenth come from the blocked address.
    fn send(&self, nodes: &[SocketAddr]) {
        let mut random = rand::rng();
        let mut clients: Vec<Option<Client>> = nodes.iter().map(|_| None).collect();
        while !self.is_over.load(SeqCst) {
            sleep(1);
            let node = random.random_range(0..nodes.len());
            let connect = || Client::try_connect(nodes[node], None).ok();
            let Some(mut client) = clients[node].take().or_else(connect) else {
                continue;
            };
            let limit = *LIMITS.choose(&mut random).unwrap();
            let caller = if random.random_bool(0.1) {
                BLOCKED
            } else {
                let oldest = self.sent.fetch_add(1, SeqCst) / REQUESTS_PER_CALLER;
                let number = oldest + random.random_range(0..CALLERS_AT_ONCE);
                Ipv4Addr::from_bits(0x0b00_0000 + number as u32)
            };
            let response = client.try_send(&request(limit, caller)).ok();
            self.record(limit, caller, response.as_ref());
            if response.is_some_and(|response| response.header("connection") != Some("close")) {
                clients[node] = Some(client);
            }
        }
    }

    fn record(&self, limit: &'static str, caller: Ipv4Addr, response: Option<&Message>) {
        let status = response.map(|response| response.status);
        if caller == BLOCKED {
            assert!(matches!(status, None | Some(403)), "{response:?}");
            return;
        }
        let mut tallies = self.tallies.lock().unwrap();
        let tally = tallies.entry((limit, caller)).or_default();
        match status {
            Some(200) => tally.passed += 1,
            Some(429) => tally.refused += 1,
            None => tally.unanswered += 1,
            Some(_) => panic!("{response:?}"),
        }
    }

    /// Waits until all the present callers have given way to new ones.
    fn wait_for_new_callers(&self) {
        let goal = self.sent.load(SeqCst) + CALLERS_AT_ONCE * REQUESTS_PER_CALLER;
        eventually("the load", || {
            (self.sent.load(SeqCst) >= goal).then_some(())
        });
    }
}

/// Ends the load, also when the test fails.
struct Ending<'a>(&'a Load);

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        self.0.is_over.store(true, SeqCst);
    }
}

/// Replaces each node in turn. Then every caller spends what it has left, which must make up its allowance.
fn assert_upgrade_keeps_counts(nodes: &mut [Site]) {
    block(nodes);
    let addresses: Vec<_> = nodes.iter().map(Site::address).collect();
    let load = Load::default();
    std::thread::scope(|scope| {
        let _ending = Ending(&load);
        for _ in 0..THREADS {
            scope.spawn(|| load.send(&addresses));
        }
        load.wait_for_new_callers();
        for node in nodes.iter_mut() {
            node.restart();
            load.wait_for_new_callers();
        }
    });

    let mut total = Tally::default();
    let tallies = load.tallies.into_inner().unwrap();
    for (((limit, caller), tally), node) in tallies.iter().zip(nodes.iter().cycle()) {
        let left = node.passes(
            &request(limit, *caller),
            ALLOWANCE + 1 - tally.passed.min(ALLOWANCE),
        );
        let passed = tally.passed + left;
        assert!(
            passed <= ALLOWANCE && passed + tally.unanswered >= ALLOWANCE,
            "{caller} under {limit} had {left} left after {tally:?}"
        );
        assert!(
            tally.refused == 0 || left == 0,
            "{caller} was refused early under {limit}"
        );
        total.passed += passed;
        total.refused += tally.refused;
        total.unanswered += tally.unanswered;
    }
    println!("{} counters: {total:?}", tallies.len());
    assert!(total.refused > 0);
    // A stop closes one connection of each thread. A few more may be waiting to be accepted.
    assert!(total.unanswered <= 4 * THREADS * nodes.len(), "{total:?}");
    for node in nodes {
        assert_eq!(node.send(&request("fixed", BLOCKED)).status, 403);
    }
}

#[test]
#[ignore = "it needs the last release; `make test-upgrade` runs it"]
fn a_node_with_a_state_dir_is_replaced_under_load_and_loses_no_count() {
    assert_upgrade_keeps_counts(&mut [released_node("server.state_dir = 'state'")]);
}

#[test]
#[ignore = "it needs the last release; `make test-upgrade` runs it"]
fn a_fleet_is_replaced_node_by_node_under_load_and_loses_no_count() {
    let redis = Redis::start();
    let mut nodes = [(); 3].map(|()| released_node(&redis.table()));
    for node in &nodes {
        node.wait_for_metric("store_up", 1);
    }
    assert_upgrade_keeps_counts(&mut nodes);
}
