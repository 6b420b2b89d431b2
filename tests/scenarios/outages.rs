//! A store or a node that fails: no 5xx, and any excess within its stated bound.

use crate::fleet::{cluster_table, hammer, hot_file, load, nodes, passed};
use crate::support::*;
use rustix::process::Signal;

fn file(store: &str) -> String {
    one_limit("rate = '20/h'\nper = 'key'") + store
}

fn all_wait_for(nodes: &[Site], store_up: u64) {
    nodes
        .iter()
        .for_each(|node| node.wait_for_metric("store_up", store_up));
}

#[test]
fn when_the_store_dies_each_node_goes_on_from_what_it_knew_and_catches_up_afterwards() {
    let mut redis = Redis::start();
    let nodes = nodes(3, &file(&redis.table()));
    let [spent, half, fresh] = ["bob", "cy", "ann-phone"].map(|key| get("/").bearer(key));
    assert_eq!(
        passed(&load(&nodes, &spent, 5)) + nodes[0].passes(&half, 10),
        30
    );
    redis.kill();
    all_wait_for(&nodes, 0);
    assert_eq!(passed(&load(&nodes, &spent, 5)), 0);
    assert_eq!(nodes[0].passes(&half, 3), 3);
    assert_eq!(
        nodes
            .iter()
            .map(|node| node.passes(&fresh, 4))
            .sum::<usize>(),
        12
    );
    // The bound: each node alone allows what was left.
    assert_eq!(passed(&load(&nodes, &get("/"), 10)), 3 * 20);
    redis.revive();
    all_wait_for(&nodes, 1);
    for (key, left) in [("cy", 7), ("ann-phone", 8)] {
        wait_for_remaining(&nodes[2], key, left);
    }
    assert_eq!(
        passed(&load(&nodes, &spent, 5)) + passed(&load(&nodes, &get("/"), 5)),
        0
    );
}

#[test]
fn steady_traffic_within_a_smooth_rate_builds_up_no_debt() {
    let mut redis = Redis::start();
    let nodes = nodes(
        1,
        &(one_limit("rate = '100/s'\nalgorithm = 'smooth'") + &redis.table()),
    );
    redis.kill();
    all_wait_for(&nodes, 0);
    // The bucket is never full again during the outage, so it is all one debt.
    assert_eq!(nodes[0].passes(&get("/"), 80), 80);
    for _ in 0..50 {
        nodes[0].passes(&get("/"), 10);
        sleep(80);
    }
    redis.revive();
    all_wait_for(&nodes, 1);
    sleep(1100);
    assert_eq!(nodes[0].passes(&get("/"), 50), 50);
}

#[test]
fn the_refund_of_a_request_that_proves_its_credential_outlives_an_outage() {
    let mut redis = Redis::start();
    let limit = "rate = '100/h'\nper = 'key'\nanonymous = '50/h'\ncost = 5\ncost_header = 'x-cost'";
    let nodes = nodes(
        1,
        &(one_limit(limit) + "trust_upstream = true\n" + &redis.table()),
    );
    let request = get("/").bearer("theirs").header("Test-Header", "x-cost: 1");
    redis.kill();
    all_wait_for(&nodes, 0);
    assert_eq!(nodes[0].send(&request).status_and_usage(), (200, 100, 99));
    redis.revive();
    all_wait_for(&nodes, 1);
    assert_eq!(nodes[0].send(&request).status_and_usage(), (200, 100, 98));
}

#[test]
fn a_debt_is_paid_once_and_before_the_next_charge() {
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
        let mut told = at_once(4, |_| nodes[0].send(&request).remaining() as usize);
        told.sort();
        assert_eq!(told, [15, 16, 17, 18].map(|left| left - counted_before));
        sleep(2100);
        assert_eq!(
            nodes[0].ask_json(&["inspect", "limit", key])["remaining"],
            15 - counted_before
        );
    }
}

#[test]
fn an_allowance_that_was_spent_on_credit_stays_spent_until_the_store_hears() {
    let redis = Redis::start();
    let node = Site::start(&format!(
        "{}{}",
        one_limit("rate = '1/h'\nper = 'key'"),
        redis.table()
    ));
    for request in ["bob", "cy", "ann-phone"].map(|key| get("/").bearer(key)) {
        redis.ask("CONFIG SET maxmemory 1");
        assert_eq!(node.passes(&request, 1), 1);
        redis.ask("CONFIG SET maxmemory 0");
        assert_eq!(node.passes(&request, 1), 0);
        sleep(2100);
    }
}

fn wait_for_remaining(node: &Site, key: &str, left: u64) {
    eventually("the store to hear", || {
        (node.ask_json(&["inspect", "limit", key])["remaining"] == left).then_some(())
    });
}

#[test]
fn debts_outlive_a_restart_and_a_change_of_store_during_an_outage() {
    let limits = "limits.day = { rate = '30/day', algorithm = 'calendar', per = 'key' }\n\
        limits.even = { rate = '40/day', algorithm = 'smooth', per = 'key' }\n\
        limits.limit = { rate = '20/h', per = 'key' }\n\
        routes = [{ paths = '/**', limits = ['limit', 'day', 'even'] }]\n";
    let ([mut dead, successor], bob) = ([Redis::start(), Redis::start()], get("/").bearer("bob"));
    let with = |redis: &Redis| format!("server.state_dir = 'state'\n{limits}{}", redis.table());
    dead.kill();
    let (mut node, witness) = (Site::start(&with(&dead)), Site::start(&with(&successor)));
    assert_eq!((node.passes(&bob, 3), witness.passes(&bob, 1)), (3, 1));
    node.restart();
    assert_eq!(node.passes(&bob, 2), 2);
    node.reload(&with(&successor));
    wait_for_remaining(&witness, "bob", 14);
    node.restart();
    sleep(1200);
    let left = ["limit", "day", "even"]
        .map(|limit| witness.ask_json(&["inspect", limit, "bob"])["remaining"].clone());
    assert_eq!(left, [14, 24, 34]);
}

#[test]
fn a_store_that_closes_idle_or_killed_connections_loses_no_count() {
    let redis = Redis::with("timeout 1");
    let node = Site::start(&format!(
        "server.threads = 4\n{}on_failure = 'refuse'",
        file(&redis.table())
    ));
    let mut clients: Vec<_> = (0..12).map(|_| node.connect()).collect();
    sleep(3000);
    assert!(
        clients
            .iter_mut()
            .all(|client| client.send(&get("/")).status == 200)
    );
    redis.ask("CLIENT KILL TYPE normal");
    eventually("a second connection", || {
        (node.process().log().matches("the store is up").count() == 2).then_some(())
    });
    assert_eq!(node.get("/").remaining(), 7);
}

#[test]
fn a_counter_in_a_newer_format_fails_its_own_requests_alone() {
    let redis = Redis::start();
    let node = Site::start(&format!(
        "server.threads = 1\n{}on_failure = 'refuse'",
        file(&redis.table())
    ));
    let requests = ["bob", "cy"].map(|key| get("/").bearer(key));
    node.send(&requests[0]);
    let key = redis.ask("KEYS *limit*").trim().to_owned();
    redis.ask(&format!("SET {key} newer"));
    assert_eq!(
        at_once(20, |index| node.send(&requests[index % 2]).status),
        [503, 200].repeat(10)
    );
    assert_eq!(
        (
            node.send(&requests[1]).remaining(),
            redis.ask(&format!("GET {key}")).trim()
        ),
        (9, "newer")
    );
}

#[test]
fn a_store_that_hangs_up_on_each_probe_is_not_hammered() {
    let redis = Redis::with("client-output-buffer-limit normal 32kb 0 0");
    let blocks: String = (0..3000)
        .map(|index| format!(" 9999999999 10.0.{}.{}", index / 256, index % 256))
        .collect();
    redis.ask(&format!("ZADD tidegate:blocks{blocks}"));
    let (began, node) = (
        std::time::Instant::now(),
        Site::start(&file(&redis.table())),
    );
    let connections = || node.process().log().matches("the store is up").count() as u128;
    eventually("several tries", || (connections() >= 5).then_some(()));
    assert!(connections() <= 3 + began.elapsed().as_millis() / 250);
}

#[test]
fn a_slot_on_the_move_loses_no_count_and_is_no_outage() {
    let cluster = Redis::cluster(false);
    let limits = "limits.limit = { rate = '20/h', per = 'key' }\nlimits.other = { rate = '30/h', per = 'key' }\n\
        routes = [{ paths = '/one', limits = 'limit' }, { paths = '/both', limits = ['limit', 'other'] }]\n";
    let nodes = nodes(2, &format!("{limits}{}", cluster_table(&cluster)));
    let [one, both] = ["/one", "/both"].map(|path| get(path).bearer("bob"));
    assert_eq!(nodes[0].passes(&one, 1), 1);
    let key_on = |node: &Redis| node.ask("KEYS *limit*").trim().to_owned();
    let index = cluster
        .iter()
        .position(|node| !key_on(node).is_empty())
        .unwrap();
    let (from, to) = (&cluster[index], &cluster[(index + 1) % 3]);
    let (key, [from_id, to_id]) = (
        key_on(from),
        [from, to].map(|node| node.ask("CLUSTER MYID").trim().to_owned()),
    );
    let slot = from
        .ask(&format!("CLUSTER KEYSLOT {key}"))
        .trim()
        .to_owned();
    to.ask(&format!("CLUSTER SETSLOT {slot} IMPORTING {from_id}"));
    from.ask(&format!("CLUSTER SETSLOT {slot} MIGRATING {to_id}"));
    from.ask(&format!("MIGRATE 127.0.0.1 {} {key} 0 5000", to.port));
    assert_eq!(nodes[1].send(&one).remaining(), 18, "ASK is followed");
    assert_eq!(nodes[0].passes(&both, 5), 5, "TRYAGAIN makes a debt");
    wait_for_remaining(&nodes[1], "bob", 13);
    [to, from]
        .iter()
        .for_each(|node| _ = node.ask(&format!("CLUSTER SETSLOT {slot} NODE {to_id}")));
    assert_eq!(nodes[1].passes(&one, 1), 1);
    wait_for_remaining(&nodes[0], "bob", 12);
    assert!(
        nodes
            .iter()
            .all(|node| !node.process().log().contains("the store is down"))
    );
}

#[test]
fn a_cluster_node_that_hangs_up_on_a_charge_does_not_get_it_again() {
    let cluster = Redis::cluster(false);
    let node = Site::start(&file(&cluster_table(&cluster)));
    assert_eq!(node.passes(&get("/"), 1), 1);
    let owner = cluster
        .iter()
        .find(|node| !node.ask("KEYS *limit*").trim().is_empty())
        .unwrap();
    owner.ask("CLIENT PAUSE 20000 WRITE");
    std::thread::scope(|scope| {
        let asking = scope.spawn(|| node.get("/").status);
        owner.wait_until("CLIENT LIST", "cmd=evalsha");
        sleep(300);
        owner.ask("CLIENT KILL TYPE normal");
        owner.ask("CLIENT UNPAUSE");
        assert_eq!(asking.join().unwrap(), 200);
    });
    // Here the store had not run it, but a node cannot know that.
    let witness = Site::start(&file(&cluster_table(&cluster)));
    sleep(1200);
    assert_eq!(witness.get("/").remaining(), 18);
}

#[test]
fn one_stale_sentinel_is_outvoted() {
    let [master, former] = [Redis::start(), Redis::start()];
    let sentinels = [&former, &master, &master].map(|named| {
        Redis::with(&format!(
            "sentinel monitor counts 127.0.0.1 {} 2",
            named.port
        ))
    });
    let urls = sentinels.each_ref().map(Redis::url);
    let node = Site::start(&file(&format!(
        "[store]\nurl = {urls:?}\nsentinel = 'counts'\ntimeout = '5s'"
    )));
    for left in (10..20).rev() {
        assert_eq!(node.get("/").remaining(), left);
        sleep(300);
    }
    assert_eq!(
        (
            former.ask("DBSIZE").trim(),
            node.process().log().matches("the store is up").count()
        ),
        ("0", 1)
    );
}

#[test]
fn the_rights_that_the_manual_lists_are_enough() {
    let redis = Redis::with_documented_rights();
    let node = Site::start(&format!(
        "limits = {{ a.rate = '5/h', b.concurrent = 2 }}\nroutes = [{{ paths = '/**', limits = ['a', 'b'] }}]\n\
         {}username = 'tidegate'\npassword = 'PASSWORD'",
        redis.table()
    ));
    assert_eq!(node.passes(&get("/"), 6), 5);
    assert!(node.ask(&["block", "192.0.2.1"]).contains("every node"));
    sleep(700);
    assert_eq!(node.metric("store_calls_total{result=\"error\"}"), 0);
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
    let sites = ["allow", "refuse"]
        .map(|choice| Site::start(&file(&format!("{}on_failure = '{choice}'", redis.table()))));
    assert_eq!(
        (
            sites[0].passes(&get("/"), 30),
            sites[0].admin(&get("/readyz")).status
        ),
        (30, 200)
    );
    let refused = sites[1].get("/");
    assert_eq!((refused.status, refused.number("retry-after")), (503, 1));
    redis.revive();
    all_wait_for(&sites, 1);
    assert_eq!(
        sites.each_ref().map(|site| site.get("/").remaining()),
        [19, 18]
    );
}

#[test]
fn without_the_store_allow_and_refuse_show_the_last_count_that_it_gave() {
    for (choice, status) in [("allow", 200), ("refuse", 503)] {
        let mut redis = Redis::start();
        let site = Site::start(&file(&format!("{}on_failure = '{choice}'", redis.table())));
        let [spent, half] = ["bob", "cy"].map(|key| get("/").bearer(key));
        assert_eq!(site.passes(&spent, 21), 20);
        assert_eq!(site.passes(&half, 10), 10);
        redis.kill();
        site.wait_for_metric("store_up", 0);
        for _ in 0..2 {
            assert_eq!(site.send(&spent).status_and_usage(), (status, 20, 0));
            assert_eq!(site.send(&half).status_and_usage(), (status, 20, 10));
        }
    }
}

#[test]
fn flushing_the_scripts_loses_no_count() {
    let redis = Redis::start();
    let nodes = nodes(3, &file(&redis.table()));
    assert_eq!(passed(&load(&nodes, &get("/"), 1)), 12);
    redis.ask("SCRIPT FLUSH");
    assert_eq!(passed(&load(&nodes, &get("/"), 5)), 8);
    assert!(
        nodes
            .iter()
            .all(|node| node.metric("store_calls_total{result=\"error\"}") == 0)
    );
}

/// Half the allowance is spent and replicated. Then the master dies, with a flood of another caller going on.
fn fail_over(nodes: &[Site], is_replicated: impl Fn() -> bool, kill: impl FnOnce()) {
    let steady = get("/").bearer("bob");
    assert_eq!(nodes[0].passes(&steady, 10), 10);
    eventually("replication", || is_replicated().then_some(()));
    kill();
    let mut flood = passed(&load(nodes, &get("/"), 3));
    let is_back = |node: &Site| {
        let usage = node.ask_json(&["inspect", "limit", "bob"]);
        let is_from_store = usage["unconfirmed"] == false && usage["fleet"]["nodes"] == nodes.len();
        usage["remaining"] == 10 && is_from_store && node.metric("store_up") == 1
    };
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
    let nodes = nodes(
        3,
        &file(&format!(
            "[store]\nurl = {urls:?}\nsentinel = 'counts'\ntimeout = '2s'"
        )),
    );
    fail_over(
        &nodes,
        || !replica.ask("KEYS *limit*").trim().is_empty(),
        || master.kill(),
    );
}

#[test]
fn a_cluster_fails_over() {
    let cluster = Redis::cluster(true);
    cluster[3..]
        .iter()
        .for_each(|replica| replica.wait_until("INFO replication", "master_link_status:up"));
    let nodes = nodes(3, &file(&cluster_table(&cluster).replace("5s", "1s")));
    let has_it = |node: &&Redis| !node.ask("KEYS *limit*").trim().is_empty();
    let kill_its_master = || {
        // Replication is asynchronous, and the key alone does not show that its last change has arrived.
        sleep(500);
        cluster[..3]
            .iter()
            .find(has_it)
            .unwrap()
            .process()
            .signal(Signal::KILL);
    };
    fail_over(
        &nodes,
        || cluster[3..].iter().any(|node| has_it(&node)),
        kill_its_master,
    );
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
fn a_dead_nodes_concurrent_slots_come_back_and_a_live_ones_do_not() {
    let (redis, streams) = (Redis::start(), crate::streams::event_upstream());
    let mut nodes = nodes(
        2,
        &format!(
            "upstreams.default.servers = '{}'\n{}{}",
            streams.url(),
            one_limit("concurrent = 2"),
            redis.table()
        ),
    );
    let mut held = [0, 1].map(|index| nodes[index].connect());
    held.iter_mut()
        .for_each(|client| client.write(get("/").bytes()).expect("data: 1"));
    nodes.pop();
    assert_eq!(nodes[0].get("/finish").status, 429);
    let response = eventually("the place to lapse", || {
        Some(nodes[0].get("/finish")).filter(|response| response.status == 200)
    });
    assert_eq!(response.remaining(), 0);
    sleep(1500);
    assert_eq!(
        nodes[0].ask_json(&["inspect", "limit", "127.0.0.1"])["remaining"],
        1
    );
}
