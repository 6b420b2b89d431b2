//! Automatic bans, as callers and operators see them. `properties/bans.rs` has their arithmetic.

use crate::fleet::nodes;
use crate::support::*;
use serde_json::json;

const BANNING: &str = "rate = '2/min'\nban = { after = 3, for = '1h' }";

/// Spends the allowance, takes one refusal and three strikes, and gives the last response.
#[track_caller]
fn get_banned(site: &Site, request: &Request) -> Message {
    assert_eq!(site.statuses(request, 5), [200, 200, 429, 429, 429]);
    site.send(request)
}

fn is_banned(site: &Site) -> bool {
    site.ask_json(&["top"])["bans_in_force"] == 1
}

#[test]
fn a_ban_shows_everywhere_outlives_a_kill_and_ends_on_reset() {
    let mut site = Site::start(&format!(
        "server = {{ state_dir = 'state', access_log = 'access.log' }}
         [[routes]]\npaths = '/usage'\nusage = true\nlimits = 'limit'\n{}",
        one_limit(BANNING)
    ));
    let last_strike = get_banned(&site, &get("/"));
    assert_eq!(last_strike.status_and_usage(), (429, 2, 0));
    assert_eq!(
        ["retry-after", "ratelimit-reset"].map(|name| last_strike.number(name)),
        [3600; 2]
    );
    assert_eq!(site.send(&get("/").from("127.0.0.2")).status, 200);

    let top = site.ask(&["top"]);
    assert_has(top.split_once("\nBANNED").unwrap().1, "127.0.0.1  limit");
    assert_has(
        &site.ask(&["inspect", "limit", "127.0.0.1"]),
        "banned until",
    );
    let id = last_strike.json()["request_id"]
        .as_str()
        .unwrap()
        .to_owned();
    assert_has(&site.ask(&["why", &id]), "had banned the caller");
    assert!(site.get("/usage").json()["limits"][0]["banned_until"].is_string());
    assert_eq!(
        ["bans_total{limit=\"limit\"}", "banned"].map(|name| site.metric(name)),
        [1, 1]
    );
    site.process()
        .wait_for("INFO banned for 1h limit=\"limit\" caller=[\"127.0.0.1\"]");
    eventually("the log and the save", || {
        let log = std::fs::read_to_string(site.path("access.log")).ok()?;
        (log.matches("\"banned\":true").count() == 1 && site.path("state/bans.json").exists())
            .then_some(())
    });

    site.launch(tidegate());
    assert!((3500..=3600).contains(&site.get("/").number("retry-after")));
    site.ask(&["reset", "limit", "127.0.0.1"]);
    site.restart();
    // The earlier ban is forgotten, so the next is no longer.
    assert_eq!(get_banned(&site, &get("/")).number("retry-after"), 3600);
    site.reload(&one_limit("rate = '100/min'"));
    assert!(!is_banned(&site));
    assert_eq!(site.get("/").status, 200);
}

#[test]
fn a_shadow_limit_only_says_whom_it_would_ban() {
    let site = Site::start(&one_limit(&format!("{BANNING}\nshadow = true")));
    assert_eq!(site.passes(&get("/"), 20), 20);
    assert_has(&site.ask(&["top"]), "SHADOW WOULD BAN");
    site.process().wait_for("would have banned for 1h");
    assert_eq!(
        ["bans_total{limit=\"limit\"}", "banned"].map(|name| site.metric(name)),
        [1, 0]
    );
    site.reload(&one_limit(&BANNING.replace("2/min", "50/min")));
    assert_eq!(site.get("/").status, 200);
}

#[test]
fn a_banned_mcp_caller_gets_tool_errors_and_keeps_its_session() {
    let site = Site::start(&format!("{}mcp = {{}}", one_limit(BANNING)));
    let call = post("/", crate::mcp::CALL);
    site.statuses(&call, 6);
    assert_eq!(
        site.send(&call).json()["result"]["_meta"]["tidegate/retryAfter"],
        3600
    );
    let listing = site.send(&post("/", crate::mcp::message("tools/list")));
    assert_eq!((listing.text().as_str(), listing.remaining()), ("ok", 0));
}

#[test]
fn a_ban_and_its_reset_reach_every_node_with_the_documented_rights() {
    let mut redis = Redis::with_documented_rights();
    let file = format!(
        "{}{}username = 'tidegate'\npassword = 'PASSWORD'",
        one_limit(&format!("{BANNING}\nper = 'key'\nshared = false")),
        redis.table()
    );
    let fleet = nodes(2, &file);
    let request = get("/").bearer("bob");
    get_banned(&fleet[0], &request);
    eventually("the ban to spread", || is_banned(&fleet[1]).then_some(()));
    assert!(fleet[1].send(&request).number("retry-after") > 3500);
    assert_eq!(
        fleet[1].ask_json(&["top"])["bans"][0]["caller"],
        json!(["bob/bob"])
    );
    assert_eq!(fleet[1].send(&get("/").bearer("cy")).status, 200);

    // A store that comes back empty gets the bans again, and a new node reads them there.
    redis.kill();
    fleet[0].wait_for_metric("store_up", 0);
    redis.revive();
    let late = Site::start(&file);
    eventually("the ban to reach a new node", || {
        is_banned(&late).then_some(())
    });

    late.ask(&["reset", "limit", "bob"]);
    eventually("the reset to spread", || {
        (!fleet.iter().any(is_banned)).then_some(())
    });
    assert_eq!(fleet[1].send(&request).status, 200);
    assert!(redis.ask("TTL tidegate:bans").starts_with("17"));
}

#[test]
fn thousands_of_bans_spread_through_a_cluster() {
    let cluster = Redis::cluster(false);
    let limit = one_limit("rate = '1/h'\nshared = false\nban.after = 1");
    let store = crate::fleet::cluster_table(&cluster);
    let fleet = nodes(
        2,
        &format!("server.trusted_proxies = '127.0.0.1'\n{limit}{store}"),
    );
    let mut client = fleet[0].connect();
    for caller in 0..1200_u32 {
        let request = get("/").header(
            "X-Forwarded-For",
            std::net::Ipv4Addr::from(0x0b00_0000 + caller),
        );
        assert_eq!(
            [(); 3].map(|()| client.send(&request).status),
            [200, 429, 429]
        );
    }
    fleet[1].wait_for_metric("banned", 1200);
    assert_has(&fleet[1].ask(&["top"]), "of 1,200 bans");
}
