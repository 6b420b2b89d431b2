//! A store that is slow for a moment, or whose clock steps back. Its counts stay exact.

use crate::support::*;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use rustix::process::Signal;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

/// With the default timeout, which is shorter than any pause here.
fn node(redis: &Redis, limits: &str, on_failure: &str) -> Site {
    let node = Site::start(&format!(
        "{limits}[store]\nurl = '{}'\non_failure = '{on_failure}'",
        redis.url()
    ));
    node.wait_for_metric("store_up", 1);
    node
}

/// A node that sends no traffic, so that all it knows comes from the store.
fn witness(redis: &Redis, limits: &str) -> Site {
    crate::fleet::nodes(1, &format!("{limits}{}", redis.table())).remove(0)
}

fn remaining(witness: &Site, limit: &str) -> u64 {
    witness.ask_json(&["inspect", limit, "127.0.0.1"])["remaining"]
        .as_u64()
        .unwrap()
}

/// Waits until the store has that many left, and sees that it stays so once every late call has landed.
#[track_caller]
fn assert_settles_at(witness: &Site, limit: &str, left: u64) {
    let began = std::time::Instant::now();
    while remaining(witness, limit) != left && began.elapsed().as_secs() < 8 {
        sleep(100);
    }
    sleep(1200);
    assert_eq!(remaining(witness, limit), left, "{limit}");
}

fn while_paused<T>(redis: &Redis, work: impl FnOnce() -> T) -> T {
    redis.process().signal(Signal::STOP);
    let done = work();
    redis.process().signal(Signal::CONT);
    done
}

#[test]
fn calls_that_time_out_leave_nothing_in_the_store() {
    let cases = [
        ("rate = '5/15min'\ncount_status = [401]", "local", 200),
        ("rate = '5/h'", "refuse", 503),
        ("rate = '5/h'", "allow", 200),
        ("concurrent = 5", "local", 200),
    ];
    at_once(cases.len(), |case| {
        let (limit, on_failure, status) = cases[case];
        let (redis, limits) = (Redis::start(), one_limit(limit));
        let (node, witness) = (node(&redis, &limits, on_failure), witness(&redis, &limits));
        assert_eq!(
            while_paused(&redis, || at_once(5, |_| node.get("/").status)),
            [status; 5],
            "{limit}"
        );
        node.wait_for_metric("store_up", 1);
        assert_settles_at(&witness, "limit", 5);
        eventually("a request to pass", || {
            (node.get("/").status == 200).then_some(())
        });
    });
}

const ALLOWANCE: u64 = 100_000;
const SLOTS: u64 = 50;

/// The same requests are counted in each way that a limit can count.
fn ledger_limits() -> String {
    format!(
        "server.access_log = 'access.log'
         limits.all = {{ rate = '{ALLOWANCE}/h' }}
         limits.failures = {{ rate = '{ALLOWANCE}/h', count_status = [401] }}
         limits.places = {{ concurrent = {SLOTS} }}
         routes = [{{ paths = '/**', limits = ['all', 'failures', 'places'] }}]\n"
    )
}

/// Six callers send through two nodes while the store is paused at random. Gives every response.
fn traffic_through_pauses(redis: &Redis, nodes: &[Site], seed: u64) -> Vec<Message> {
    let is_over = AtomicBool::new(false);
    let responses = at_once(7, |caller| {
        let mut random = StdRng::seed_from_u64(seed + caller as u64);
        let mut responses = Vec::new();
        if caller == 0 {
            for _ in 0..10 {
                sleep(random.random_range(20..600));
                while_paused(redis, || sleep(random.random_range(60..=500)));
            }
            is_over.store(true, SeqCst);
        }
        let mut client = nodes[caller % nodes.len()].connect();
        while !is_over.load(SeqCst) {
            let status = if random.random_ratio(1, 3) { 401 } else { 200 };
            let request = get("/")
                .header("Test-Status", status)
                .header("Test-Delay", random.random_range(0..20));
            responses.push(client.send(&request));
            sleep(random.random_range(0..20));
        }
        responses
    });
    responses.into_iter().flatten().collect()
}

fn counts_equal_the_ledger(on_failure: &str, seed: u64) {
    let (redis, limits) = (Redis::start(), ledger_limits());
    let nodes = [(); 2].map(|()| node(&redis, &limits, on_failure));
    let responses = traffic_through_pauses(&redis, &nodes, seed);
    assert!(
        nodes
            .iter()
            .all(|node| node.metric("store_calls_total{result=\"error\"}") > 0)
    );

    let served: Vec<_> = responses
        .iter()
        .filter(|response| response.status != 503)
        .collect();
    assert_eq!(
        served.len(),
        nodes
            .iter()
            .map(|node| node.upstream.take().len())
            .sum::<usize>()
    );
    assert_eq!(served.len() < responses.len(), on_failure == "refuse");
    // A request that `allow` lets through uncounted is logged with no cost.
    let lines = eventually("a line for each response", || {
        let read = |node: &Site| std::fs::read_to_string(node.path("access.log")).unwrap();
        let log: String = nodes.iter().map(read).collect();
        let lines = log
            .lines()
            .filter_map(|line| serde_json::from_str(line).ok());
        let lines: Vec<serde_json::Value> = lines.collect();
        (lines.len() == responses.len()).then_some(lines)
    });
    let counted: Vec<_> = lines.iter().filter(|line| line["cost"] == 1).collect();
    assert_eq!(counted.len() < served.len(), on_failure == "allow");
    let failures = counted.iter().filter(|line| line["status"] == 401).count();

    let witness = witness(&redis, &limits);
    assert_settles_at(&witness, "all", ALLOWANCE - counted.len() as u64);
    assert_settles_at(&witness, "failures", ALLOWANCE - failures as u64);
    assert_eq!(remaining(&witness, "places"), SLOTS);
}

#[test]
fn after_random_pauses_under_local_the_store_has_every_request_once() {
    counts_equal_the_ledger("local", 100);
}

#[test]
fn after_random_pauses_under_refuse_the_store_has_only_what_was_served() {
    counts_equal_the_ledger("refuse", 200);
}

#[test]
fn after_random_pauses_under_allow_the_store_has_only_what_was_logged_with_a_cost() {
    counts_equal_the_ledger("allow", 300);
}

/// Moves every time in a counter 600 s ahead, which is what a step back of the clock looks like.
const STEP_BACK: &str = "
    local key = redis.call('KEYS', '*limit*')[1]
    local format, time, b, x, y, written = struct.unpack('<Bddddd', redis.call('GET', key))
    redis.call('SET', key, struct.pack('<Bddddd', format, time + 6e8, b, x, y, written + 6e8), 'PX', 4200000)";

#[test]
fn a_step_back_of_the_stores_clock_locks_nobody_out_and_refills_nothing() {
    for limit in [
        "rate = '100/h'\nalgorithm = 'smooth'\nburst = 5",
        "rate = '5/h'",
    ] {
        let redis = Redis::start();
        let node = witness(&redis, &one_limit(limit));
        assert_eq!(node.get("/").remaining(), 4);
        redis.run(STEP_BACK);
        let response = node.get("/");
        assert_eq!((response.status, response.remaining()), (200, 3), "{limit}");
        assert!(response.number("ratelimit-reset") <= 3600);
    }
}

#[test]
fn what_is_owed_to_a_store_that_is_down_outlives_a_kill() {
    let mut redis = Redis::start();
    let limits = one_limit("rate = '20/h'");
    let mut node = node(
        &redis,
        &format!("server.state_dir = 'state'\n{limits}"),
        "local",
    );
    redis.kill();
    node.wait_for_metric("store_up", 0);
    assert_eq!(node.passes(&get("/"), 7), 7);
    sleep(2600);
    node.launch(tidegate());
    redis.revive();
    let witness = witness(&redis, &limits);
    assert_settles_at(&witness, "limit", 13);
    node.launch(tidegate());
    assert_settles_at(&witness, "limit", 13);
}
