//! Lists that come from URLs, and keys and overrides that end.

use crate::support::*;
use serde_json::json;
use sha2::{Digest, Sha256};

const GUARDED: &str = "routes = [{ paths = '/**', require_credential = true }]";

/// Each key is its own account.
fn keys(names: &[&str]) -> String {
    let entry = |name| json!({ "sha256": hex::encode(Sha256::digest(name)), "account": name });
    json!({ "keys": names.iter().map(entry).collect::<Vec<_>>() }).to_string()
}

fn status_of(site: &Site, key: &str) -> u16 {
    site.send(&get("/").bearer(key)).status
}

#[track_caller]
fn wait_for_status(site: &Site, key: &str, status: u16) {
    eventually(key, || (status_of(site, key) == status).then_some(()));
}

fn guarded_file(lists: &ListServer) -> String {
    format!(
        "server = {{ state_dir = 'state', pace_refusals = false }}\ncredentials.keys_file = {}\n{GUARDED}",
        lists.source()
    )
}

fn source_error(site: &Site) -> Option<String> {
    let status = site.admin(&get("/api/status").bearer(TOKEN)).json();
    status["sources"][0]["error"].as_str().map(String::from)
}

#[test]
fn keys_follow_their_url_and_an_unchanged_list_costs_one_conditional_request() {
    let lists = ListServer::start(&keys(&["ann"]));
    let source = format!(
        "{{ url = '{}?s=hush', every = '1s', bearer = 'export' }}",
        lists.url()
    );
    let site = Site::start(&format!("credentials.keys_file = {source}\n{GUARDED}"));
    assert_eq!(
        [status_of(&site, "ann"), status_of(&site, "bob")],
        [200, 401]
    );
    let fetch = lists.next_request();
    assert_eq!(fetch.header("authorization"), Some("Bearer export"));
    assert!(fetch.header("if-none-match").is_some());
    assert!(!site.process().log().contains("has changed"));

    lists.serve(&keys_file(&[("bob", "account = 'bob'")]));
    wait_for_status(&site, "bob", 200);
    assert_eq!(status_of(&site, "ann"), 401);
    let explained = output(&mut site.command(&["explain", "GET", "/", "-H", "X-Api-Key: bob"]));
    assert_has(&explained, "a known key");

    let shown =
        site.admin(&get("/metrics")).text() + &site.ask(&["top", "--json"]) + &site.process().log();
    assert_has(
        &shown,
        "tidegate_source_age_seconds{source=\"http://127.0.0.1:",
    );
    assert!(!shown.contains("hush") && !shown.contains("export"));
}

#[test]
fn check_fetches_nothing_and_says_so() {
    let lists = ListServer::start("nonsense");
    let site = Site::prepare(Upstream::start(), &guarded_file(&lists), &[]);
    assert_has(&output(&mut site.command(&["check"])), "was not fetched");
    assert_eq!(lists.server.connections(), 0);
}

#[test]
fn a_response_that_is_no_whole_list_changes_nothing_and_is_reported() {
    let ok = |body: &str| {
        format!(
            "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        )
    };
    let other = keys_file(&[("bob", "account = 'bob'")]);
    let cases = [
        (
            "HTTP/1.1 500 Oops\r\nContent-Length: 0\r\n\r\n".into(),
            "500",
        ),
        (ok(" \n"), "empty"),
        (ok(r#"{"keys": null}"#), "an empty list is"),
        (ok("<!doctype html><p>Sign in"), "HTML"),
        (ok(r#"{"error": "database down"}"#), "must hold `keys`"),
        (ok("# nothing\n"), "must hold `keys`"),
        (ok(&keys(&["bob"])[..40]), "EOF"),
        (ok(&other.replace("account", "acount")), "acount"),
        (
            format!("HTTP/1.1 200 OK\r\nContent-Length: 9999\r\n\r\n{other}"),
            "body",
        ),
        (format!("HTTP/1.1 200 OK\r\n\r\n{other}"), "cut short"),
        (
            "HTTP/1.1 200 OK\r\nContent-Length: 999999999\r\n\r\n".into(),
            "larger than",
        ),
        (
            "HTTP/1.1 302 Found\r\nLocation: /list\r\nConnection: close\r\n\r\n".into(),
            "too often",
        ),
    ];
    at_once(cases.len(), |index| {
        let (response, cause) = &cases[index];
        let lists = ListServer::start(&keys(&["ann"]));
        let site = Site::start(&guarded_file(&lists));
        let is_ok = format!("source_ok{{source=\"{}\"}}", lists.url());
        lists.serve_raw(response);
        site.wait_for_metric(&is_ok, 0);
        assert_has(&source_error(&site).unwrap(), cause);
        assert_eq!(
            [status_of(&site, "ann"), status_of(&site, "bob")],
            [200, 401]
        );
        assert_has(&site.ask(&["top"]), "SOURCE FAILING");
        lists.serve(r#"{"keys": []}"#);
        site.wait_for_metric(&is_ok, 1);
        assert_eq!(status_of(&site, "ann"), 401);
    });
}

#[test]
fn a_node_waits_for_its_first_keys_and_later_starts_from_its_saved_copy() {
    let lists = ListServer::start("");
    let mut site = Site::start(&guarded_file(&lists));
    let readiness = |site: &Site| site.admin(&get("/readyz")).status;
    assert_eq!([readiness(&site), status_of(&site, "ann")], [503, 503]);
    assert_eq!(site.get("/").status, 401);
    assert!(site.upstream.take().is_empty());
    lists.serve(&keys(&["ann"]));
    wait_for_status(&site, "ann", 200);
    assert_eq!(readiness(&site), 200);

    lists.serve_raw("");
    eventually("the failure", || source_error(&site));
    site.restart();
    assert_eq!(
        [
            readiness(&site),
            status_of(&site, "ann"),
            status_of(&site, "bob")
        ],
        [200, 200, 401]
    );
}

#[test]
fn a_source_that_hangs_delays_neither_the_start_nor_another_source() {
    let hanging = Upstream::responding(|_, _| {
        sleep(40_000);
        false
    });
    let lists = ListServer::start(&keys(&["ann"]));
    let site = Site::start(&format!(
        "server.deny = [{{ url = '{}' }}]\ncredentials.keys_file = {}\n{GUARDED}",
        hanging.url(),
        lists.source()
    ));
    assert_eq!(site.admin(&get("/readyz")).status, 200);
    lists.serve(&keys(&["bob"]));
    wait_for_status(&site, "bob", 200);
}

#[test]
fn a_reload_keeps_its_copies_and_fails_if_a_new_url_of_keys_does() {
    let lists = ListServer::start(&keys(&["ann"]));
    let site = Site::start(&guarded_file(&lists));
    lists.serve_raw("");
    site.reload(&(guarded_file(&lists) + "\nbounds.idle = '9s'"));
    assert_eq!(status_of(&site, "ann"), 200);

    let broken = ListServer::start("");
    assert!(!site.after(|| site.configure(&guarded_file(&broken))));
    // The file now has an error, and the old URL is still followed.
    lists.serve(&keys(&["bob"]));
    wait_for_status(&site, "bob", 200);

    let next = ListServer::start(&keys(&["cy"]));
    site.reload(&guarded_file(&next));
    assert_eq!(
        [status_of(&site, "cy"), status_of(&site, "bob")],
        [200, 401]
    );

    // The saved copy of the first URL must not bring its keys back.
    lists.serve_raw("");
    assert!(!site.after(|| site.configure(&guarded_file(&lists))));
    assert_eq!(status_of(&site, "bob"), 401);
}

#[test]
fn addresses_and_overrides_follow_their_urls_and_counts_stay() {
    let (denied, overrides) = (ListServer::start("[]"), ListServer::start("[]"));
    let limit = format!(
        "rate = '2/h'\nper = 'account'\noverrides = [{}]",
        overrides.source()
    );
    let site = Site::start(&format!(
        "server.deny = [{}]\n{}",
        denied.source(),
        one_limit(&limit)
    ));
    assert_eq!(site.passes(&get("/").bearer("bob"), 3), 2);
    overrides.serve(r#"[{"account": "bob", "rate": "5/h"}]"#);
    wait_for_status(&site, "bob", 200);
    assert_eq!(site.passes(&get("/").bearer("bob"), 5), 2);

    denied.serve(r#"{"prefixes": [{"ipv4Prefix": "127.0.0.8/29"}]}"#);
    eventually("the denial", || {
        (site.send(&get("/").from("127.0.0.9")).status == 403).then_some(())
    });
    // Whoever serves a list cannot make tidegate read a file.
    overrides.serve(r#"[{"addresses": [{"file": "admin.token"}], "rate": "5/h"}]"#);
    site.process().wait_for("a list may not name");
}

#[test]
fn a_key_expires_and_an_override_ends_with_no_reload() {
    let soon = jiff::Timestamp::now() + jiff::SignedDuration::from_secs(6);
    let soon = soon.strftime("%Y-%m-%dT%H:%M:%SZ");
    let keys = keys_file(&[
        ("ann", &format!("account = 'ann'\nexpires = {soon}")),
        ("bob", "account = 'bob'"),
    ]);
    let limit = format!(
        "rate = '9000/h'\nper = 'account'\noverrides = [{{ account = 'bob', rate = '7/h', until = {soon} }}]"
    );
    let file = one_limit(&limit) + "require_credential = true";
    let site = Site::prepare(Upstream::start(), &file, &[("keys.toml", &keys)]).started();
    let allowance = || site.send(&get("/").bearer("bob")).number("ratelimit-limit");
    assert_eq!((status_of(&site, "ann"), allowance()), (200, 7));
    wait_for_status(&site, "ann", 401);
    assert_eq!(allowance(), 9000);
    assert_eq!(
        site.metric("credentials_rejected_total{reason=\"expired\"}"),
        1
    );
}

#[test]
fn a_key_set_is_saved_for_a_start_while_its_server_is_down() {
    let tokens = crate::tokens::tokens();
    let lists = ListServer::start(&tokens["keys"].to_string());
    let mut site = Site::start(&format!(
        "server.state_dir = 'state'\n{GUARDED}\n\
         credentials.jwt = {{ jwks = {}, issuer = 'https://id.test', audience = 'api' }}",
        lists.source()
    ));
    let [good, next] = [&tokens["good"][0], &tokens["next"]].map(|token| token.as_str().unwrap());
    wait_for_status(&site, good, 200);
    lists.serve_raw("");
    site.restart();
    // A token of a key that may be new cannot be judged.
    assert_eq!([status_of(&site, good), status_of(&site, next)], [200, 503]);
}
