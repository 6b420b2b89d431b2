//! Files and secrets as people and their tools really write them.

use crate::support::*;
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

fn by_key() -> String {
    one_limit("rate = '100/h'\nper = 'key'\nanonymous = '100000/h'")
}

fn is_known(site: &Site, key: &str) -> bool {
    site.send(&get("/").bearer(key)).number("ratelimit-limit") == 100
}

#[test]
fn a_file_is_not_applied_while_a_program_is_still_writing_it() {
    let site = Site::start(&by_key());
    let mut file = std::fs::File::create(site.path("keys.toml")).unwrap();
    for key in ["first", "bob"] {
        sleep(1500);
        assert!(is_known(&site, "bob") && !is_known(&site, "first"));
        file.write_all(keys_file(&[(key, "account = 'a'")]).as_bytes())
            .unwrap();
    }
    assert!(site.after(|| drop(file)));
    assert_eq!(
        ["first", "bob", "cy"].map(|key| is_known(&site, key)),
        [true, true, false]
    );
}

#[test]
fn a_file_that_is_replaced_all_the_time_is_still_applied() {
    let (site, is_applied) = (Site::start(&by_key()), AtomicBool::new(false));
    at_once(2, |role| {
        if role == 0 {
            eventually("the new key", || is_known(&site, "new").then_some(()));
            return is_applied.store(true, SeqCst);
        }
        for version in (0..400).take_while(|_| !is_applied.load(SeqCst)) {
            site.write(
                "keys.new",
                keys_file(&[("new", &format!("account = 'v{version}'"))]),
            );
            std::fs::rename(site.path("keys.new"), site.path("keys.toml")).unwrap();
            sleep(100);
        }
    });
}

#[test]
fn a_secret_from_the_environment_is_trimmed_like_one_from_a_file() {
    let redis = Redis::with("requirepass sesame");
    let file = format!(
        "{}{}password.env = 'STORE_PASSWORD'",
        one_limit("rate = '5/h'"),
        redis.table()
    );
    let (mut site, mut program) = (Site::prepare(Upstream::start(), &file, &[]), tidegate());
    program.env("STORE_PASSWORD", "sesame\r\n");
    site.launch(program);
    site.wait_for_metric("store_up", 1);
}

#[test]
fn no_error_repeats_a_secret() {
    let site = Site::start("");
    let start = "listeners = [{ address = '127.0.0.1:0' }]\n";
    let rest = format!("{start}upstreams.default.servers = 'http://127.0.0.1:1'\n");
    let files = [
        format!("{start}upstreams.default.servers = ['https://user:98761234@host']"),
        format!("{start}upstreams.default.servers = ['user:98761234@host:80']"),
        format!("{rest}store = {{ url = 'redis://a', password = 98761234 }}"),
        format!("{rest}store = {{ url = 'redis://a', password = x98761234 }}"),
        format!("{rest}store = {{ url = 'redis://a', password = ['98761234'] }}"),
        format!("{rest}store.url = 'http://:98761234@a'"),
        format!("{rest}store.url = 'redis://:9876/1234#98761234@a'"),
        format!("{rest}credentials.introspect.url = 'ftp://app:98761234@id.test/?key=98761234'"),
        format!(
            "{rest}credentials.introspect = {{ url = 'https://id.test', client_id = 'a', client_secret = 98761234 }}"
        ),
        format!("{rest}server.admin_token_file = 'abcdefabcdefabcdef98761234'"),
        format!("{rest}server.admin_token_file = 'open-sesame-98761234'"),
        format!("{rest}server.admin_token_file = 'ab+98761234/cd+98761234=='"),
        format!("{rest}credentials.keys_file = 'sk-98761234'"),
        format!("{rest}credentials.keys_file.file = 'sk-98761234'"),
        format!("{rest}store = {{ url = 'redis://a', password.file = 'pw-98761234' }}"),
        format!("{rest}store = {{ url = 'rediss://a', cert = 'a.pem', key = 'MC4+98761234' }}"),
    ];
    for file in files {
        assert!(!site.after(|| site.write("tidegate.toml", &file)), "{file}");
        let checked = String::from_utf8(site.command(&["check"]).output().unwrap().stderr).unwrap();
        let status = site.admin(&get("/api/status").bearer(TOKEN)).text();
        assert_has(&status, "tidegate.toml:");
        for said in [checked, status, site.process().log()] {
            assert!(!said.contains("98761234"), "{said}");
        }
    }
}

#[test]
fn a_list_of_addresses_may_have_semicolon_comments() {
    let list =
        "; A list, as some are published\n127.0.0.4/30 ; SBL1\n127.0.0.9;SBL2\n127.0.0.10 # ours\n";
    let site = Site::prepare(
        Upstream::start(),
        "server.deny = { file = 'deny.txt' }",
        &[("deny.txt", list)],
    )
    .started();
    let statuses =
        [3, 5, 9, 10].map(|last| site.send(&get("/").from(&format!("127.0.0.{last}"))).status);
    assert_eq!(statuses, [200, 403, 403, 403]);
}

#[test]
fn a_cost_that_only_an_unlimited_plan_can_pay_is_valid() {
    let site = Site::start(
        &(one_limit("rate = '5/min'\nper = 'account'\nplans.pro = 'unlimited'") + "cost = 10"),
    );
    assert_eq!(
        ["cy", "bob"].map(|key| site.send(&get("/").bearer(key)).status),
        [200, 429]
    );
}
