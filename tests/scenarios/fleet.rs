//! Several nodes on one healthy store.

use crate::support::*;

pub fn nodes(count: usize, file: &str) -> Vec<Site> {
    let nodes: Vec<_> = (0..count).map(|_| Site::start(file)).collect();
    nodes
        .iter()
        .for_each(|node| node.wait_for_metric("store_up", 1));
    nodes
}

/// Sends `each` requests on four connections to each node, and gives all the responses.
pub fn load(nodes: &[Site], request: &Request, each: usize) -> Vec<Message> {
    let responses = at_once(4 * nodes.len(), |index| {
        let mut client = nodes[index % nodes.len()].connect();
        (0..each).map(|_| client.send(request)).collect::<Vec<_>>()
    });
    let responses: Vec<_> = responses.into_iter().flatten().collect();
    assert!(
        responses
            .iter()
            .all(|response| matches!(response.status, 200 | 429))
    );
    responses
}

pub fn passed(responses: &[Message]) -> usize {
    responses
        .iter()
        .filter(|response| response.status == 200)
        .count()
}

pub fn cluster_table(cluster: &[Redis]) -> String {
    format!(
        "[store]\nurl = {:?}\ncluster = true\ntimeout = '5s'\n",
        cluster.iter().map(Redis::url).collect::<Vec<_>>()
    )
}

fn round_trips(nodes: &[Site]) -> u64 {
    nodes
        .iter()
        .map(|node| node.metric("store_calls_total{result=\"ok\"}"))
        .sum()
}

#[test]
fn three_nodes_pass_exactly_the_allowance_of_a_key_each_with_its_own_remaining() {
    let redis = Redis::start();
    let nodes = nodes(
        3,
        &format!(
            "{}\n{}prefix = 'own:'",
            crate::policies::shipped("per-key.toml"),
            redis.table()
        ),
    );
    let responses = load(&nodes, &get("/api/items").bearer("ann-laptop"), 30);
    let mut remainders: Vec<_> = responses
        .iter()
        .filter(|response| response.status == 200)
        .map(|response| response.number("x-ratelimit-remaining"))
        .collect();
    remainders.sort_unstable();
    assert_eq!(remainders, (0..120).collect::<Vec<_>>());
    let keys = redis.ask("KEYS *").replace("own:{fleet}:1:nodes", "");
    let keys = keys.trim();
    assert!(
        keys.lines().count() == 1 && keys.starts_with("own:{") && !keys.contains("ann"),
        "{keys}"
    );
    assert!(
        (1..=60).contains(
            &redis
                .ask(&format!("TTL {}", keys.trim()))
                .trim()
                .parse::<i64>()
                .unwrap()
        )
    );
}

#[test]
fn a_flood_costs_the_store_next_to_nothing_and_a_reset_reaches_every_node() {
    let redis = Redis::start();
    let limit = one_limit("rate = '10/h'");
    let nodes = nodes(
        2,
        &format!("server.pace_refusals = false\n{limit}{}", redis.table()),
    );
    assert_eq!(passed(&load(&nodes, &get("/"), 5)), 10);
    let (before, began) = (round_trips(&nodes), std::time::Instant::now());
    assert_eq!(passed(&load(&nodes, &get("/"), 300)), 0);
    // In a second, each node asks once about the caller, and twice about blocks.
    assert!(round_trips(&nodes) - before <= 6 * (began.elapsed().as_secs() + 2));
    nodes[0].ask(&["reset", "limit", "127.0.0.1"]);
    sleep(1100);
    assert_eq!(nodes[1].get("/").status_and_usage(), (200, 10, 9));
    assert_eq!(
        nodes[0].ask_json(&["inspect", "limit", "127.0.0.1"])["remaining"],
        9
    );
}

/// A route on which a request that passes is answered at once, with 502, so that a counter can get hot.
pub fn hot_file(redis: &Redis, count: usize) -> String {
    format!(
        "upstreams.default.servers = 'unix:nowhere'\n{}{}",
        one_limit(&format!("rate = '{count}/h'")),
        redis.table()
    )
}

/// How many pass of `each` pipelined requests on 8 connections to each node.
pub fn hammer(nodes: &[Site], each: usize) -> usize {
    let burst = get("/").bytes().repeat(50);
    let passes = at_once(8 * nodes.len(), |index| {
        let mut client = nodes[index % nodes.len()].connect();
        (0..each)
            .filter(|sent| {
                client
                    .write(if sent % 50 == 0 { &burst[..] } else { &[] })
                    .response()
                    .status
                    != 429
            })
            .count()
    });
    passes.iter().sum()
}

#[test]
fn a_hot_counter_is_served_from_leases_and_still_passes_exactly_the_allowance() {
    let redis = Redis::start();
    let nodes = nodes(2, &hot_file(&redis, 60_000));
    let mut passes = hammer(&nodes, 4000);
    assert!((59_400..=60_000).contains(&passes), "{passes}");
    assert!(
        round_trips(&nodes) < 60_000,
        "no request was served from a lease"
    );
    // What was lent and not used comes back once the counter has cooled.
    eventually("the rest of the allowance", || {
        passes += nodes[0]
            .statuses(&get("/"), 5)
            .iter()
            .filter(|&&status| status != 429)
            .count();
        sleep(50);
        (passes >= 60_000).then_some(())
    });
    assert_eq!((passes, hammer(&nodes, 50)), (60_000, 0));
}

#[test]
fn limits_in_different_cluster_slots_are_never_over_and_a_refusal_is_paid_back() {
    let cluster = Redis::cluster(false);
    let limits = "limits = { own = { rate = '1000/h', per = 'account' }, app = { rate = '500/h', per = ['account', 'app'] }, all = { rate = '50/h', per = [] } }";
    let nodes = nodes(
        3,
        &format!(
            "{limits}\nroutes = [{{ paths = '/**', limits = ['own', 'app', 'all'] }}]\n{}",
            cluster_table(&cluster)
        ),
    );
    assert_eq!(passed(&load(&nodes, &get("/").bearer("bob"), 10)), 50);
    eventually("the refunds", || {
        (nodes[0].ask_json(&["inspect", "own", "bob"])["remaining"] == 950).then_some(())
    });
    let keys: String = cluster.iter().map(|node| node.ask("KEYS *")).collect();
    let slot_of = |limit: &str| {
        keys.lines()
            .find_map(|key| key.split_once(&format!("}}{limit}:")))
            .unwrap()
            .0
    };
    assert!(slot_of("own") == slot_of("app") && slot_of("own") != slot_of("all"));
}

#[test]
fn a_store_may_need_tls_and_a_password() {
    let (authority, port) = (Authority::new(), free_port());
    let site = Site::prepare(
        Upstream::start(),
        "",
        &[
            ("ca.pem", &authority.pem()),
            ("store.pem", &authority.issue("localhost")),
            ("password", "open sesame\n"),
        ],
    );
    let pem = site.path("store.pem");
    let _redis = Redis::with(&format!(
        "tls-port {port}\ntls-cert-file {0}\ntls-key-file {0}\ntls-auth-clients no\nrequirepass 'open sesame'",
        pem.display()
    ));
    let file = |password| {
        format!(
            "store = {{ url = 'rediss://localhost:{port}', ca_file = 'ca.pem', password = {password}, on_failure = 'refuse', timeout = '5s' }}\n{}",
            one_limit("rate = '5/min'")
        )
    };
    site.configure(&file("'not-the-password'"));
    let site = site.started();
    assert_eq!((site.get("/").status, site.metric("store_up")), (503, 0));
    site.reload(&file("{ file = 'password' }"));
    site.wait_for_metric("store_up", 1);
    assert_eq!(site.get("/").status_and_usage(), (200, 5, 4));
    assert!(!site.process().log().contains("not-the-password"));
}

#[test]
fn a_block_reaches_every_node_and_closes_its_streams() {
    let (redis, streams) = (Redis::start(), crate::streams::event_upstream());
    let nodes = nodes(
        2,
        &format!(
            "upstreams.default.servers = '{}'\n{}",
            streams.url(),
            redis.table()
        ),
    );
    let mut stream = nodes[1].connect();
    stream.write(get("/").bytes()).expect("data: 1");
    assert_has(
        &nodes[0].ask(&["block", "127.0.0.0/30", "--for", "1h"]),
        "on every node",
    );
    stream.rest();
    assert_eq!(nodes[1].get("/finish").status, 403);
    assert!(redis.ask("TTL tidegate:blocks").starts_with('3'));
    nodes[1].ask(&["unblock", "127.0.0.0/30"]);
    eventually("the block to lift", || {
        let response = nodes[0].connect().try_send(&get("/finish")).ok()?;
        (response.status == 200).then_some(())
    });
}

#[test]
fn a_new_node_obeys_blocks_and_bans_from_its_first_request() {
    let redis = Redis::start();
    let limit = one_limit("rate = '1/h'\nshared = false\nban = { after = 1 }");
    let file = limit + &redis.table();
    let first = nodes(1, &file).remove(0);
    first.ask(&["block", "127.0.0.9"]);
    assert_eq!(first.statuses(&get("/"), 3), [200, 429, 429]);
    redis.wait_until("EXISTS tidegate:bans", "1");

    let new = Site::start(&file);
    assert_eq!(new.get("/").status, 429);
    assert_eq!(new.send(&get("/").from("127.0.0.9")).status, 403);
}
