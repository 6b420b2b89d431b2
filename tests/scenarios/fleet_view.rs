//! The operator's commands cover the whole fleet from any node.

use crate::operator::refusal_id;
use crate::support::*;
use rustix::process::Signal;
use serde_json::{Value, json};

/// Starts the nodes, and waits until they know of each other.
pub fn fleet(count: usize, file: &str) -> Vec<Site> {
    let nodes = crate::fleet::nodes(count, file);
    eventually("the nodes to meet", || {
        (nodes[0].ask_json(&["top"])["fleet"]["nodes"] == count).then_some(())
    });
    nodes
}

fn sum(seconds: &Value) -> u64 {
    seconds
        .as_array()
        .unwrap()
        .iter()
        .filter_map(Value::as_u64)
        .sum()
}

fn from(address: &str) -> Request {
    get("/").header("X-Forwarded-For", address)
}

#[test]
fn top_adds_up_to_what_three_nodes_were_sent_with_only_the_manuals_permissions() {
    let redis = Redis::with_documented_rights();
    let file = format!(
        "server.trusted_proxies = ['127.0.0.1']\n{}\n{}username = 'tidegate'\npassword.file = 'secret'",
        one_limit("rate = '40/h'"),
        redis.table()
    );
    let start = |_| Site::prepare(Upstream::start(), &file, &[("secret", "PASSWORD")]).started();
    let nodes = [(); 3].map(start);
    // On the last node, 60 others are busier than the fleet's busiest caller.
    for (node, times) in nodes.iter().zip([30, 20, 1]) {
        node.wait_for_metric("store_up", 1);
        node.statuses(&from("192.0.2.1"), times);
    }
    for host in 0..60 {
        nodes[2].statuses(&from(&format!("198.51.100.{host}")), 2);
    }
    for node in &nodes {
        let top = eventually("every second's sample", || {
            let top = node.ask_json(&["top"]);
            (sum(&top["totals"]["allowed"]) == 160).then_some(top)
        });
        assert_eq!(
            top["fleet"],
            json!({ "nodes": 3, "silent": [], "error": null })
        );
        assert_eq!(sum(&top["routes"][0]["allowed"]), 160);
        assert_eq!(sum(&top["routes"][0]["refused"]), 11);
        let counts = |row: &Value| json!([row["allowed"], row["refused"]]);
        assert_eq!(counts(&top["limits"][0]), json!([160, 11]));
        assert_eq!(counts(&top["busiest"][0]), json!([40, 11]));
        assert_eq!(counts(&top["most_refused"][0]), json!([40, 11]));
        assert_has(
            &node.ask(&["inspect", "limit", "192.0.2.1"]),
            "40 allowed, 11 refused",
        );
    }
}

#[test]
fn any_node_of_a_cluster_explains_a_refusal_and_resets_a_limit_that_is_not_shared() {
    let cluster = Redis::cluster(false);
    let limit = one_limit("rate = '1/h'\nshared = false");
    let nodes = fleet(
        2,
        &format!("{limit}\n{}", crate::fleet::cluster_table(&cluster)),
    );
    let id = refusal_id(&nodes[1], &get("/"));
    let why = nodes[0].ask_json(&["why", &id]);
    assert_has(
        why["node"].as_str().unwrap(),
        &nodes[1].address().to_string(),
    );
    nodes[0].ask(&["reset", "limit", "127.0.0.1"]);
    assert_eq!(nodes[1].get("/").status, 200);
}

#[test]
fn a_node_that_does_not_answer_is_named_and_one_that_has_stopped_is_not() {
    let mut redis = Redis::start();
    let mut nodes = fleet(
        3,
        &format!("{}\n{}", one_limit("rate = '1/h'"), redis.table()),
    );
    let frozen = nodes[1].address().to_string();
    nodes[1].process().signal(Signal::STOP);
    nodes[2].stop();
    for report in [
        nodes[0].ask(&["top"]),
        nodes[0].ask(&["inspect", "limit", "127.0.0.1"]),
    ] {
        let silent: Vec<_> = report
            .lines()
            .filter(|line| line.starts_with("NO ANSWER"))
            .collect();
        assert_eq!(silent.len(), 1, "{report}");
        assert_has(silent[0], &frozen);
    }
    assert_has(
        &nodes[0]
            .admin(&get("/api/why?id=req_1").bearer(TOKEN))
            .text(),
        &frozen,
    );
    nodes[1].process().signal(Signal::CONT);
    eventually("the node to answer", || {
        (nodes[0].ask_json(&["top"])["fleet"]["nodes"] == 2).then_some(())
    });
    redis.kill();
    assert_has(&nodes[0].ask(&["top"]), "THIS NODE ONLY");
}

#[test]
fn a_block_made_in_an_outage_is_listed_and_lifted_from_another_node() {
    let mut redis = Redis::start();
    let nodes = fleet(2, &redis.table());
    redis.kill();
    assert_has(&nodes[1].ask(&["block", "127.0.0.9"]), "this node only");
    redis.revive();
    eventually("the block to be listed", || {
        let top = nodes[0].ask_json(&["top"]);
        top["blocks"][0]["node"].as_str().map(drop)
    });
    assert_has(&nodes[0].ask(&["unblock", "127.0.0.9"]), "on every node");
    assert_eq!(nodes[1].send(&get("/").from("127.0.0.9")).status, 200);
}

#[test]
fn inspect_gives_a_tokens_plan_or_says_that_it_is_unknown_and_changes_no_count() {
    let server = Upstream::responding(|request, connection| {
        let body = if request.text().contains("unlimited") {
            r#"{"active":true,"sub":"vip","plan":"vip"}"#
        } else {
            r#"{"active":true,"sub":"acme","plan":"pro"}"#
        };
        let head = "HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length";
        connection.write(format!("{head}: {}\r\n\r\n{body}", body.len()));
        true
    });
    let redis = Redis::start();
    let file = format!(
        "credentials.introspect = {{ url = '{}', timeout = '9s' }}\n{}\n{}",
        server.url(),
        one_limit(
            "rate = '100/2s'\nper = 'account'\nplans = { pro = '1000/h', vip = 'unlimited' }"
        ),
        redis.table()
    );
    let mut nodes = fleet(2, &file);
    let request = get("/").bearer("a-token");
    assert_eq!(nodes[1].passes(&request, 301), 301);
    let figures = |node: &Site| {
        let usage = node.ask_json(&["inspect", "limit", "acme"]);
        json!([
            usage["spent"],
            usage["remaining"],
            usage["plan"],
            usage["rate"]
        ])
    };
    assert_eq!(figures(&nodes[0]), json!([301, 699, "pro", "1000/h"]));
    nodes[1].send(&get("/").bearer("unlimited"));
    assert_eq!(
        nodes[0].ask_json(&["inspect", "limit", "vip"])["rate"],
        "unlimited"
    );
    nodes[1].restart();
    assert_eq!(
        figures(&nodes[0]),
        json!([301, null, null, "its plan is not known"])
    );
    sleep(2100);
    assert_eq!(nodes[0].send(&request).status_and_usage(), (200, 1000, 698));
}

#[test]
fn a_limit_that_is_not_shared_shows_the_node_that_refuses_and_is_reset_on_all_or_says_so() {
    let redis = Redis::start();
    let nodes = fleet(
        2,
        &format!(
            "{}\n{}",
            one_limit("rate = '3/h'\nshared = false"),
            redis.table()
        ),
    );
    nodes[1].statuses(&get("/"), 4);
    sleep(1100);
    nodes[0].get("/");
    let report = nodes[0].ask(&["inspect", "limit", "127.0.0.1"]);
    assert_has(&report, "0 of 3");
    assert_has(&report, &nodes[1].address().to_string());
    nodes[1].process().signal(Signal::STOP);
    let reset = nodes[0].admin(&post("/api/reset?limit=limit&value=127.0.0.1", "").bearer(TOKEN));
    nodes[1].process().signal(Signal::CONT);
    assert_has(&reset.text(), "not reset on every node");
}

#[test]
fn a_block_is_lifted_from_a_node_that_has_not_heard_of_it() {
    let redis = Redis::start();
    let nodes = fleet(2, &redis.table());
    let status = |node: &Site, target: String| node.admin(&post(&target, "").bearer(TOKEN)).status;
    for host in 1..=3 {
        let unblock = || status(&nodes[1], format!("/api/unblock?address=192.0.2.{host}"));
        assert_eq!(unblock(), 404);
        assert_eq!(
            status(
                &nodes[0],
                format!("/api/block?address=192.0.2.{host}&for=1h")
            ),
            200
        );
        assert_eq!(unblock(), 200);
    }
}

/// An identity server for tokens of the account `acme`. Each token is the name of its plan.
fn server_of_plans() -> Upstream {
    Upstream::responding(|request, connection| {
        let plan = if request.text().contains("partner") {
            "partner"
        } else {
            "free"
        };
        let body = json!({ "active": true, "sub": "acme", "plan": plan }).to_string();
        let head = "HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length";
        connection.write(format!("{head}: {}\r\n\r\n{body}", body.len()));
        true
    })
}

#[test]
fn a_node_that_does_not_know_a_plan_resets_it_and_a_move_to_an_unlimited_plan_is_shown() {
    let server = server_of_plans();
    let redis = Redis::start();
    let limit =
        "rate = 'unlimited'\nper = 'account'\nplans = { free = '3/h', partner = 'unlimited' }";
    let file = format!(
        "credentials.introspect = {{ url = '{}', timeout = '9s' }}\n{}\n{}",
        server.url(),
        one_limit(limit),
        redis.table()
    );
    let nodes = fleet(2, &file);
    let figures = || {
        let usage = nodes[0].ask_json(&["inspect", "limit", "acme"]);
        json!([usage["rate"], usage["other_rates"], usage["spent"]])
    };
    assert_eq!(nodes[1].passes(&get("/").bearer("free"), 2), 2);
    nodes[0].ask(&["reset", "limit", "acme"]);
    assert_eq!(figures(), json!(["3/h", [], 0]));
    assert_eq!(nodes[1].passes(&get("/").bearer("partner"), 5), 5);
    assert_eq!(figures(), json!(["unlimited", [], 0]));
}
