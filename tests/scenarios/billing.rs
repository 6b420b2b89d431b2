//! `tidegate usage`: the figures that go on invoices.

use crate::fleet::{cluster_table, nodes};
use crate::support::*;
use rustix::process::Signal;
use std::collections::BTreeMap;

const MONTHLY: &str =
    "rate = '100/month'\nalgorithm = 'calendar'\nper = 'account'\nplans.pro = 'unlimited'
refund_status = '5xx'\ncost_header = 'x-cost'";

fn monthly(rest: &str) -> String {
    format!(
        "server = {{ state_dir = 'state', access_log = 'access.log' }}\n{}{rest}",
        one_limit(MONTHLY)
    )
}

/// What each account has used.
pub fn usage(site: &Site, arguments: &[&str]) -> BTreeMap<String, u64> {
    let report = site.ask_json(&[&["usage"], arguments].concat());
    let callers = report["callers"].as_array().unwrap().iter();
    callers
        .map(|row| {
            (
                row["caller"]["account"].as_str().unwrap().into(),
                row["used"].as_u64().unwrap(),
            )
        })
        .collect()
}

fn figures(rows: &[(&str, u64)]) -> BTreeMap<String, u64> {
    rows.iter()
        .map(|&(account, used)| (account.into(), used))
        .collect()
}

#[track_caller]
fn wait_for_usage(site: &Site, rows: &[(&str, u64)]) {
    eventually("the usage", || {
        (usage(site, &["limit"]) == figures(rows)).then_some(())
    });
}

fn spend(site: &Site, key: &str, times: usize) {
    assert_eq!(site.passes(&get("/").bearer(key), times), times);
}

#[test]
fn usage_is_what_known_callers_were_charged_after_refunds_and_the_log_agrees() {
    let mut site = Site::start(&monthly("cost = 3"));
    let costing = |key: &str, cost: u64| {
        get("/")
            .bearer(key)
            .header("Test-Header", format!("X-Cost: {cost}"))
    };
    let requests = [
        (get("/").bearer("ann-laptop"), 200),
        (costing("ann-phone", 1), 200),
        (get("/").bearer("ann-phone").header("Test-Status", 503), 503),
        (costing("bob", 150), 200),
        (get("/").bearer("bob"), 429),
        (costing("cy", 7000), 200),
        (get("/").bearer("cy").header("Test-Status", 500), 500),
    ];
    for (request, status) in &requests {
        assert_eq!(site.send(request).status, *status);
    }
    assert_eq!(site.get("/").status, 200);
    site.ask(&["reset", "limit", "bob"]);
    spend(&site, "bob", 1);
    site.reload(&monthly("cost = 3").replace("100/month", "200/month"));
    site.restart();

    let expected = figures(&[("ann", 4), ("bob", 153), ("cy", 7000)]);
    assert_eq!(usage(&site, &["limit"]), expected);
    assert_has(&site.ask(&["usage", "limit"]), "7,157 used by 3 callers");
    let csv = site.ask(&["usage", "limit", "--csv"]);
    assert!(
        csv.starts_with("period,account,used\n") && csv.ends_with(",cy,7000\n"),
        "{csv}"
    );

    let mut logged = BTreeMap::<String, u64>::new();
    for line in std::fs::read_to_string(site.path("access.log"))
        .unwrap()
        .lines()
    {
        let line: serde_json::Value = serde_json::from_str(line).unwrap();
        if let Some(account) = line["account"].as_str() {
            *logged.entry(account.into()).or_default() += line["cost"].as_u64().unwrap();
        }
    }
    assert_eq!(logged, expected);
}

#[test]
fn a_wrong_limit_or_period_is_told_what_there_is() {
    let site = Site::start(&monthly(""));
    let error = |query: &str| {
        let response = site.admin(&get(&format!("/api/usage?{query}")).bearer(TOKEN));
        assert_eq!(response.status, 400);
        response.text()
    };
    assert_has(&error("limit=other"), "the file has limit");
    assert_has(&error("limit=limit&period=2001-01"), "usage is kept for");
    assert_eq!(site.admin(&get("/api/usage?limit=limit")).status, 401);
}

#[test]
fn an_override_or_a_plan_with_a_longer_period_hides_nothing() {
    let daily = |rest: &str| monthly("").replace("100/month'", &format!("100/day'\n{rest}"));
    let mut site = Site::prepare(Upstream::start(), &daily(""), &[]);
    site.launch(tidegate_at("2027-03-05 12:00:00"));
    spend(&site, "bob", 2);
    site.reload(&daily(
        "overrides = [{ account = 'ann', rate = '9/month' }]",
    ));
    assert_eq!(usage(&site, &["limit"]), figures(&[("bob", 2)]));
    site.reload(&daily("plans.big = '9/month'"));
    assert_eq!(
        usage(&site, &["limit", "--period", "2027-03-05"]),
        figures(&[("bob", 2)])
    );
    let other_day = get("/api/usage?limit=limit&period=2027-03-04").bearer(TOKEN);
    assert_has(&site.admin(&other_day).text(), "periods such as 2027-03");
}

#[test]
fn a_stranger_is_billed_nothing_under_a_server_limit() {
    let site = Site::start(
        "server = { state_dir = 'state', limits = 'm', trusted_proxies = '127.0.0.1', trusted_headers = 'x-t' }
         limits.m = { rate = '5/month', algorithm = 'calendar', per = 'header:x-t' }
         routes = [{ paths = '/**', require_credential = true }]",
    );
    let request = || get("/").header("X-T", "acme");
    assert_eq!(site.statuses(&request(), 8), [401; 8]);
    assert_eq!(site.passes(&request().bearer("bob"), 2), 2);
    let expected = serde_json::json!([{ "caller": { "header:x-t": "acme" }, "used": 2 }]);
    assert_eq!(site.ask_json(&["usage", "m"])["callers"], expected);
}

#[test]
fn a_kill_loses_nothing_that_was_saved_even_in_the_middle_of_a_line() {
    let mut site = Site::start(&monthly(""));
    spend(&site, "bob", 5);
    let journal = || std::fs::read_to_string(site.path("state/usage.journal")).unwrap_or_default();
    let saved = eventually("the save", || {
        Some(journal()).filter(|text| text.contains(",5,null]"))
    });
    site.process().signal(Signal::KILL);
    site.write("state/usage.journal", saved + r#"{"rows":[{"limit":"li"#);
    site.launch(tidegate());
    spend(&site, "bob", 1);
    site.restart();
    assert_eq!(usage(&site, &["limit"]), figures(&[("bob", 6)]));
}

#[test]
fn each_request_belongs_to_the_month_in_which_it_was_admitted() {
    let file = monthly("").replace("algorithm", "timezone = 'Europe/Paris'\nalgorithm");
    let mut site = Site::prepare(Upstream::start(), &file, &[]);
    site.launch(tidegate_at("2027-01-31 22:59:54"));
    spend(&site, "bob", 2);
    let slow = get("/")
        .bearer("bob")
        .header("Test-Delay", 6500)
        .header("Test-Header", "X-Cost: 10");
    assert_eq!(site.send(&slow).status, 200);
    spend(&site, "bob", 3);
    site.stop();

    site.launch(tidegate_at("2027-02-28 12:00:00"));
    assert_eq!(usage(&site, &["limit"]), figures(&[("bob", 3)]));
    assert_eq!(
        usage(&site, &["limit", "--period", "2027-01"]),
        figures(&[("bob", 12)])
    );
    assert_eq!(
        site.ask_json(&["usage", "limit", "--period", "last"])["until"],
        "2027-01-31T23:00:00Z"
    );
    site.stop();

    site.launch(tidegate_at("2027-03-01 12:00:00"));
    assert_eq!(usage(&site, &["limit"]), figures(&[]));
    assert_eq!(
        usage(&site, &["limit", "--period", "last"]),
        figures(&[("bob", 3)])
    );
}

#[test]
fn a_fleet_s_usage_outlasts_an_outage_a_restart_within_it_and_an_empty_store() {
    let mut redis = Redis::with_documented_rights();
    let store = redis.table() + "username = 'tidegate'\npassword = 'PASSWORD'";
    let mut nodes = nodes(2, &monthly(&store));
    spend(&nodes[0], "bob", 3);
    spend(&nodes[1], "bob", 4);
    spend(&nodes[1], "cy", 5);
    wait_for_usage(&nodes[0], &[("bob", 7), ("cy", 5)]);

    redis.kill();
    nodes[1].wait_for_metric("store_up", 0);
    spend(&nodes[1], "bob", 2);
    assert_eq!(
        nodes[1]
            .admin(&get("/api/usage?limit=limit").bearer(TOKEN))
            .status,
        503
    );
    nodes[1].restart();
    redis.revive();
    nodes[0].wait_for_metric("store_up", 1);
    wait_for_usage(&nodes[0], &[("bob", 9), ("cy", 5)]);

    redis.ask("FLUSHALL");
    wait_for_usage(&nodes[0], &[("bob", 9), ("cy", 5)]);

    // A node sends all its rows again after a restart, and that must add nothing.
    nodes[1].restart();
    assert_eq!(
        usage(&nodes[1], &["limit"]),
        figures(&[("bob", 9), ("cy", 5)])
    );
}

#[test]
fn a_cluster_holds_the_usage_of_nodes_that_have_no_state_dir() {
    let cluster = Redis::cluster(false);
    let mut nodes = nodes(2, &(one_limit(MONTHLY) + &cluster_table(&cluster)));
    for key in ["ann-phone", "bob", "cy"] {
        spend(&nodes[0], key, 2);
        nodes[0].restart();
        spend(&nodes[1], key, 1);
    }
    assert_eq!(
        usage(&nodes[1], &["limit"]),
        figures(&[("ann", 3), ("bob", 3), ("cy", 3)])
    );
}

#[test]
fn what_a_routes_reply_refuses_is_not_billed() {
    let site = Site::start(
        "server.state_dir = 'state'
         limits.limit = { rate = '100/month', algorithm = 'calendar', per = 'account' }
         replies = { no.status = 403, yes.status = 200 }
         routes = [{ paths = '/no', limits = 'limit', reply = 'no' }, { paths = '/yes', limits = 'limit', reply = 'yes' }]",
    );
    for (path, status, remaining) in [("/no", 403, 99), ("/yes", 200, 98)] {
        let response = site.send(&get(path).bearer("bob"));
        assert_eq!(response.status_and_usage(), (status, 100, remaining));
    }
    assert_eq!(
        usage(&site, &["limit"]).into_values().collect::<Vec<_>>(),
        [1]
    );
}
