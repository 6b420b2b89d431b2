//! A store or a node that fails: no 5xx, and any excess within its stated bound.

use crate::fleet::{cluster_table, hammer, hot_file, load, nodes, passed};
use crate::support::*;
use rustix::process::Signal;

fn file(store: &str) -> String {
    one_limit("rate = '20/h'\nper = 'key'") + store
}

fn all_wait_for(nodes: &[Site], store_up: u64) {
    nodes.iter().for_each(|node| node.wait_for_metric("store_up", store_up));
}

#[test]
fn when_the_store_dies_each_node_goes_on_from_what_it_knew_and_catches_up_afterwards() {
    let mut redis = Redis::start();
    let nodes = nodes(3, &file(&redis.table()));
    let [spent, half, fresh] = ["bob", "cy", "ann-phone"].map(|key| get("/").bearer(key));
    assert_eq!(passed(&load(&nodes, &spent, 5)) + nodes[0].passes(&half, 10), 30);
    redis.kill();
    all_wait_for(&nodes, 0);
    assert_eq!(passed(&load(&nodes, &spent, 5)), 0);
    assert_eq!(nodes[0].passes(&half, 3), 3);
    assert_eq!(nodes.iter().map(|node| node.passes(&fresh, 4)).sum::<usize>(), 12);
    // The bound: each node alone allows what was left.
    assert_eq!(passed(&load(&nodes, &get("/"), 10)), 3 * 20);
    redis.revive();
    all_wait_for(&nodes, 1);
    for (key, left) in [("cy", 7), ("ann-phone", 8)] {
        eventually("the nodes to catch up", || {
            (nodes[2].ask_json(&["inspect", "limit", key])["remaining"] == left).then_some(())
        });
    }
    assert_eq!(passed(&load(&nodes, &spent, 5)) + passed(&load(&nodes, &get("/"), 5)), 0);
}

#[test]
fn a_request_that_overtakes_a_debt_neither_doubles_nor_loses_it() {
    let mut redis = Redis::start();
    let nodes = nodes(1, &file(&redis.table()));
    redis.kill();
    all_wait_for(&nodes, 0);
    redis.revive();
    all_wait_for(&nodes, 1);
    for (key, counted_before) in [("bob", 0), ("cy", 3)] {
        let request = get("/").bearer(key);
        assert_eq!(nodes[0].passes(&request, counted_before), counted_before);
        // A full store turns the charge down, so the node owes it until its next round of upkeep.
        redis.ask("CONFIG SET maxmemory 1");
        assert_eq!(nodes[0].passes(&request, 1), 1);
        redis.ask("CONFIG SET maxmemory 0");
        assert_eq!(nodes[0].passes(&request, 1), 1);
        sleep(2100);
        assert_eq!(nodes[0].ask_json(&["inspect", "limit", key])["remaining"], 18 - counted_before);
    }
}

#[test]
fn a_hung_store_is_waited_for_only_a_few_times_and_no_charge_is_sent_twice() {
    let redis = Redis::start();
    let nodes = nodes(1, &file(&redis.table().replace("5s", "400ms")));
    assert_eq!(nodes[0].passes(&get("/"), 2), 2);
    redis.process().signal(Signal::STOP);
    assert_eq!(nodes[0].passes(&get("/"), 10), 10);
    assert!(nodes[0].metric("store_calls_total{result=\"error\"}") <= 5);
    assert_eq!(nodes[0].metric("store_up"), 0);
    redis.process().signal(Signal::CONT);
    all_wait_for(&nodes, 1);
    sleep(700);
    // The three that timed out were still in the store's socket, and it may or may not have read them.
    assert!((7..=10).contains(&nodes[0].get("/").remaining()));
}

#[test]
fn on_failure_may_allow_or_refuse_and_a_node_starts_without_the_store() {
    let mut redis = Redis::start();
    redis.kill();
    let sites =
        ["allow", "refuse"].map(|choice| Site::start(&file(&format!("{}on_failure = '{choice}'", redis.table()))));
    assert_eq!((sites[0].passes(&get("/"), 30), sites[0].admin(&get("/readyz")).status), (30, 200));
    let refused = sites[1].get("/");
    assert_eq!((refused.status, refused.number("retry-after")), (503, 1));
    redis.revive();
    all_wait_for(&sites, 1);
    assert_eq!(sites.each_ref().map(|site| site.get("/").remaining()), [19, 18]);
}

#[test]
fn flushing_the_scripts_loses_no_count() {
    let redis = Redis::start();
    let nodes = nodes(3, &file(&redis.table()));
    assert_eq!(passed(&load(&nodes, &get("/"), 1)), 12);
    redis.ask("SCRIPT FLUSH");
    assert_eq!(passed(&load(&nodes, &get("/"), 5)), 8);
    assert!(nodes.iter().all(|node| node.metric("store_calls_total{result=\"error\"}") == 0));
}

/// Half the allowance is spent and replicated. Then the master dies, with a flood of another caller going on.
fn fail_over(nodes: &[Site], is_replicated: impl Fn() -> bool, kill: impl FnOnce()) {
    let steady = get("/").bearer("bob");
    assert_eq!(nodes[0].passes(&steady, 10), 10);
    eventually("replication", || is_replicated().then_some(()));
    kill();
    let mut flood = passed(&load(nodes, &get("/"), 3));
    let is_back =
        |node: &Site| node.ask_json(&["inspect", "limit", "bob"])["remaining"] == 10 && node.metric("store_up") == 1;
    eventually("the new master", || {
        flood += passed(&load(nodes, &get("/"), 1));
        nodes[1..].iter().all(is_back).then_some(())
    });
    all_wait_for(nodes, 1);
    assert!((20..=3 * 20).contains(&flood), "{flood}");
    assert_eq!(passed(&load(nodes, &steady, 5)), 10);
}

#[test]
fn sentinel_fails_over() {
    let mut master = Redis::start();
    let replica = Redis::with(&format!("replicaof 127.0.0.1 {}", master.port));
    replica.wait_until("INFO replication", "master_link_status:up");
    let sentinel = Redis::with(&format!(
        "sentinel monitor counts 127.0.0.1 {} 1\nsentinel down-after-milliseconds counts 1000",
        master.port
    ));
    sentinel.wait_until("SENTINEL REPLICAS counts", "master-link-status\nok");
    let urls = [format!("redis://127.0.0.1:{}", free_port()), sentinel.url()];
    let nodes = nodes(3, &file(&format!("[store]\nurl = {urls:?}\nsentinel = 'counts'\ntimeout = '2s'")));
    fail_over(&nodes, || !replica.ask("KEYS *limit*").trim().is_empty(), || master.kill());
}

#[test]
fn a_cluster_fails_over() {
    let cluster = Redis::cluster(true);
    cluster[3..].iter().for_each(|replica| replica.wait_until("INFO replication", "master_link_status:up"));
    let nodes = nodes(3, &file(&cluster_table(&cluster).replace("5s", "1s")));
    let has_it = |node: &&Redis| !node.ask("KEYS *limit*").trim().is_empty();
    let kill_its_master = || {
        // Replication is asynchronous, and the key alone does not show that its last change has arrived.
        sleep(500);
        cluster[..3].iter().find(has_it).unwrap().process().signal(Signal::KILL);
    };
    fail_over(&nodes, || cluster[3..].iter().any(|node| has_it(&node)), kill_its_master);
}

#[test]
fn a_node_that_dies_holding_a_lease_wastes_at_most_a_hundredth() {
    let redis = Redis::start();
    let mut nodes = nodes(2, &hot_file(&redis, 40_000));
    let first = hammer(&nodes[1..], 2000);
    nodes.pop();
    let mut passes = first + hammer(&nodes, 3500);
    sleep(2000);
    passes += hammer(&nodes, 50);
    assert!((39_600..=40_000).contains(&passes), "{passes}");
}

#[test]
fn a_dead_nodes_concurrent_places_come_back_and_a_live_ones_do_not() {
    let (redis, streams) = (Redis::start(), crate::streams::event_upstream());
    let mut nodes = nodes(
        2,
        &format!("upstreams.default.servers = '{}'\n{}{}", streams.url(), one_limit("concurrent = 2"), redis.table()),
    );
    let mut held = [0, 1].map(|place| nodes[place].connect());
    held.iter_mut().for_each(|client| client.write(get("/").bytes()).expect("data: 1"));
    nodes.pop();
    assert_eq!(nodes[0].get("/finish").status, 429);
    let answer =
        eventually("the place to lapse", || Some(nodes[0].get("/finish")).filter(|answer| answer.status == 200));
    assert_eq!(answer.remaining(), 0);
    sleep(1500);
    assert_eq!(nodes[0].ask_json(&["inspect", "limit", "127.0.0.1"])["remaining"], 1);
}
