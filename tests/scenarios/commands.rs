//! `demo`, `run` with no file, `key` and `explain`.

use crate::support::*;
use serde_json::json;

pub fn demo() -> Process {
    let demo = Process::start(
        tidegate()
            .args(["demo", "--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0"])
            .current_dir("/")
            .env("TMPDIR", env!("CARGO_TARGET_TMPDIR")),
    );
    demo.wait_for("to change a limit live");
    demo
}

#[test]
fn every_line_that_the_demo_prints_works() {
    let demo = demo();
    let guide = demo.log();
    let lines = guide
        .lines()
        .filter_map(|line| line.strip_prefix("  "))
        .filter(|line| !line.starts_with('#'));
    let outputs: Vec<_> = lines
        .map(|line| output(&mut tool(&["sh", "-c", line])))
        .collect();
    let expected = [
        "RateLimit-Limit: 30",
        "RateLimit-Limit: 120",
        "429",
        "A sample result",
        "x-ratelimit-limit-tokens: 200",
        "TOP 10 REFUSED",
        "tidegate_build_info",
    ];
    assert_eq!(outputs.len(), expected.len());
    outputs
        .iter()
        .zip(expected)
        .for_each(|(output, part)| assert_has(output, part));
}

#[test]
fn run_needs_no_file_for_one_limit() {
    let upstream = Upstream::start();
    let run = |rate| {
        Process::start(tidegate().args([
            "run",
            "--upstream",
            &upstream.url(),
            "--rate",
            rate,
            "--listen",
            "127.0.0.1:0",
        ]))
    };
    let proxy = run("2 / minute");
    let mut client = Client::connect(proxy.wait_for("listening on ").parse().unwrap(), None);
    assert_eq!(
        [(); 3].map(|()| client.send(&get("/a")).status),
        [200, 200, 429]
    );
    run("60/mn").wait_for("the period must be");
    run("60/day").wait_for("--state-dir");
}

#[test]
fn a_made_or_imported_key_works_once_its_entry_is_appended() {
    let site = Site::start(&one_limit(
        "rate = '10/min'\nper = 'account'\nanonymous = '1/min'",
    ));
    let append = "\"$0\" key --account 'a \"b\"' 2>&1 >>keys.toml && printf 'own\\r\\n' | \"$0\" key --import --app x --account 'a \"b\"' >>keys.toml";
    let mut shown = String::new();
    assert!(
        site.after(
            || shown = output(tool(&["sh", "-c", append, binary()]).current_dir(site.path("")))
        )
    );
    let key = shown.split_whitespace().last().unwrap();
    eventually("both keys", || {
        (site.send(&get("/").bearer("own")).status_and_usage() == (200, 10, 9)).then_some(())
    });
    assert_eq!(
        site.send(&get("/").bearer(key)).status_and_usage(),
        (200, 10, 8)
    );
    assert!(
        !std::fs::read_to_string(site.path("keys.toml"))
            .unwrap()
            .contains(key)
    );
}

#[test]
fn explain_names_the_entry_that_denies_and_a_plan_that_a_limit_lacks() {
    let file = format!(
        "server.deny = '192.0.2.0/24'\n{}",
        one_limit("rate = '1/s'\nper = 'key'\nplans.gold = '9/s'")
    );
    let site = Site::prepare(Upstream::start(), &file, &[]);
    let explain = |words: [&str; 2]| output(site.command(&["explain", "GET", "/"]).args(words));
    assert_has(
        &explain(["--from", "192.0.2.7"]),
        "`deny` lists 192.0.2.0/24",
    );
    assert_has(&explain(["-H", "X-Api-Key: cy"]), "`plans` has no \"pro\"");
}

#[test]
fn explain_gives_the_route_the_caller_and_the_limits_with_reasons() {
    let site = Site::prepare(
        Upstream::start(),
        &crate::policies::shipped("tidegate.toml")
            .replace("anonymous =", "plans.pro = '900/min'\nanonymous ="),
        &[],
    );
    let explain = |words: &[&str]| output(&mut site.command(&[&["explain"], words].concat()));
    let text = explain(&[
        "get",
        "https://matchai.co/API/a.md?b",
        "-H",
        "Authorization: Bearer cy",
    ]);
    [
        "api (the first that matches, by /api/**)",
        "cy/cy (a known key)",
        "api: 900/min (the plan pro); costs 1 to cy",
    ]
    .iter()
    .for_each(|part| assert_has(&text, part));
    let text = explain(&[
        "GET",
        "/api",
        "-H",
        "X-Api-Key: wrong",
        "-H",
        "X-Forwarded-For: 1.1.1.1",
        "--from",
        "2001:db8::1",
    ]);
    [
        "not a known key",
        "x-forwarded-for is ignored",
        "30/min (anonymous, so counted by address); costs 1 to 2001:db8::/64",
    ]
    .iter()
    .for_each(|part| assert_has(&text, part));
    for url in [
        "wss://matchai.co/api",
        "matchai.co/api",
        "/api?next=https://matchai.co/mcp",
        "matchai.co/api?next=https://matchai.co/mcp",
    ] {
        assert_has(
            &explain(&["GET", url]),
            "api (the first that matches, by /api/**)",
        );
    }
    assert_has(
        &explain(&["DELETE", "/ask"]),
        "not ask: it takes only GET, POST",
    );
    assert_has(&explain(&["GET", "/mcp;x"]), "also counted as mcp");
    let as_json = |body: &str| {
        serde_json::from_str::<serde_json::Value>(&explain(&["POST", "/mcp", "--json", "-d", body]))
            .unwrap()
    };
    assert_eq!(
        as_json(&format!("[{0},{0}]", crate::mcp::CALL))["limits"][0]["cost"],
        2
    );
    assert_eq!(
        [as_json(&crate::mcp::message("ping")), as_json("{")]
            .map(|response| response["verdict"].clone()),
        [json!("uncounted"), json!("invalid")]
    );
}
