//! Editing the file tunes a running proxy.

use crate::support::*;
use rustix::process::Signal;
use std::os::unix::fs::symlink;

fn at(rate: &str) -> String {
    one_limit(&format!("rate = '{rate}'"))
}

#[test]
fn a_file_applies_however_it_is_saved_and_no_connection_drops() {
    let site = Site::start(&at("10/min"));
    let mut client = site.connect();
    let mut limit_after = |change: &dyn Fn()| {
        assert!(site.after(change));
        client.send(&get("/")).status_and_usage()
    };
    assert_eq!(
        limit_after(&|| site.write("tidegate.toml", site.file(&at("11/min")))),
        (200, 11, 10)
    );
    assert_eq!(
        limit_after(&|| site.configure(&at("12/min"))),
        (200, 12, 10)
    );
    // As Kubernetes does it: the file is a link through a link to a directory, and that link is swapped.
    let swap = |version: &str, rate| {
        std::fs::create_dir(site.path(version)).unwrap();
        site.write(&format!("{version}/tidegate.toml"), site.file(&at(rate)));
        for (target, link) in [
            (version, "..data"),
            ("..data/tidegate.toml", "tidegate.toml"),
        ]
        .iter()
        .take(if version == "v1" { 2 } else { 1 })
        {
            symlink(target, site.path("new-link")).unwrap();
            std::fs::rename(site.path("new-link"), site.path(link)).unwrap();
        }
    };
    assert_eq!(limit_after(&|| swap("v1", "13/min")), (200, 13, 10));
    assert_eq!(limit_after(&|| swap("v2", "14/min")), (200, 14, 10));
}

#[test]
fn with_watch_off_only_sighup_reloads() {
    let site = Site::start(&format!("server.watch = false\n{}", at("10/min")));
    site.configure(&at("20/min"));
    sleep(800);
    assert_eq!(site.get("/").status_and_usage(), (200, 10, 9));
    assert!(site.after(|| site.process().signal(Signal::HUP)));
    assert_eq!(site.get("/").status_and_usage(), (200, 20, 18));
}

#[test]
fn a_file_with_an_error_changes_nothing() {
    let site = Site::start(&at("10/min"));
    assert!(!site.after(|| site.configure(&at("60/mn"))));
    assert_eq!(
        (site.get("/").status_and_usage(), site.metric("config_ok")),
        ((200, 10, 9), 0)
    );
    assert_has(
        &site.process().wait_for("not reloaded: "),
        "\"60/mn\": the period must be",
    );
    assert_has(&site.ask(&["top"]), "NOT RELOADED");
    assert!(!site.after(|| site.configure(&at("10/day"))));
    site.process().wait_for("state_dir");
    assert!(site.after(|| site.configure(&at("60/min"))));
    assert_eq!(
        (site.get("/").status_and_usage(), site.metric("config_ok")),
        ((200, 60, 58), 1)
    );
}

#[test]
fn counts_outlive_a_limits_absence_but_not_a_change_of_whom_it_counts() {
    let site = Site::start(&at("10/min"));
    assert_eq!(site.passes(&get("/"), 4), 4);
    site.reload("");
    assert_eq!(site.get("/").header("ratelimit"), None);
    site.reload(&at("10/min"));
    assert_eq!(site.get("/").remaining(), 5);
    site.reload(&format!(
        "server.max_keys = 5\n{}",
        one_limit("rate = '10/min'\nper = []")
    ));
    assert_eq!(site.get("/").remaining(), 9);
    site.process().wait_for("\"limit\" starts afresh");
    site.process()
        .wait_for("`server.max_keys` has changed, and needs a restart");
}

#[test]
fn a_body_that_arrives_after_a_reload_meets_the_new_limit() {
    let site = Site::start(&(at("10/min") + "mcp = {}"));
    assert_eq!(site.passes(&post("/", crate::mcp::CALL), 3), 3);
    let (request, mut client) = (post("/", crate::mcp::CALL).bytes(), site.connect());
    client.write(&request[..request.len() - 1]);
    site.reload(&(at("3/min") + "mcp.refuse = 'http'"));
    assert_eq!(client.write("}").response().status_and_usage(), (429, 3, 0));
}

#[test]
fn no_request_fails_under_wrk_across_100_reloads() {
    let site = Site::start(&at("1000000000/min"));
    let mut load = Process::start(&mut tool(&[
        "wrk",
        "-t1",
        "-c8",
        "-d60s",
        "--timeout",
        "30s",
        &site.url("/"),
    ]));
    (0..100).for_each(|round| site.reload(&at(&format!("{}/min", 1_000_000_001 + round))));
    load.signal(Signal::INT);
    load.wait();
    assert_has(&load.log(), "requests in");
    assert!(
        !load.log().contains("Socket errors") && !load.log().contains("Non-2xx"),
        "{}",
        load.log()
    );
}

#[test]
fn the_log_level_applies_on_reload() {
    let site = Site::start("");
    site.reload("server.log_level = 'error'");
    assert!(!site.after(|| site.configure(&at("60/mn"))));
    site.process().wait_for("not reloaded: ");
    let log = site.process().log();
    assert!(
        !log.contains("INFO reloaded") && !log.contains("DEBUG"),
        "{log}"
    );
    site.reload("server.log_level = 'debug'");
    site.process().wait_for("DEBUG the configuration uses ");
    site.process().wait_for("INFO reloaded");
}
