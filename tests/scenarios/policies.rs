//! The two files under `conf` keep their published promises.

use crate::mcp::{CALL, message};
use crate::support::*;
use serde_json::json;

/// The file as shipped, but for its ports.
pub fn shipped(name: &str) -> String {
    let file = std::fs::read_to_string(repository("conf").join(name)).unwrap();
    file.replace(":8080", ":0")
        .replace(":9090", ":0")
        .replace("http://127.0.0.1:3000", "{upstream}")
}

fn matchai() -> Site {
    Site::start(&shipped("tidegate.toml"))
}

#[test]
fn matchai_allows_an_address_600_tool_calls_and_then_answers_with_a_tool_error() {
    let site = matchai();
    let mut client = site.connect();
    assert!((0..600).all(|_| client.send(&post("/mcp", CALL)).text() == "ok"));
    site.upstream.take();
    let refused = client.send(&post("/mcp", CALL));
    assert_eq!(
        (refused.status, &refused.json()["result"]["isError"]),
        (200, &json!(true))
    );
    assert_has(
        refused.json()["result"]["content"][0]["text"]
            .as_str()
            .unwrap(),
        "again in a minute",
    );
    assert_eq!(site.upstream.take(), []);
    for free in [
        "initialize",
        "tools/list",
        "notifications/initialized",
        "ping",
    ] {
        assert_eq!(client.send(&post("/mcp", message(free))).text(), "ok");
    }
    assert_eq!(
        site.send(&post("/mcp", CALL).from("127.0.0.2")).text(),
        "ok"
    );
}

#[test]
fn matchai_counts_get_and_post_on_ask_together_and_always_says_60_seconds() {
    let site = matchai();
    assert_eq!(
        site.passes(&get("/ask?query=a"), 30) + site.passes(&post("/ask", "{}"), 30),
        60
    );
    sleep(1100);
    for request in [get("/ask"), post("/ask", "{}")] {
        let refused = site.send(&request);
        assert_eq!((refused.status, refused.number("retry-after")), (429, 60));
        assert_eq!(refused.json()["error"], "rate_limited");
        assert!(refused.number("ratelimit-reset") < 60);
    }
}

#[test]
fn matchai_answers_503_when_search_is_unavailable() {
    let site = matchai();
    assert_eq!(
        site.send(&get("/ask").header("Test-Status", 503))
            .number("retry-after"),
        30
    );
    site.upstream.stop();
    let failed = site.get("/ask");
    assert_eq!(
        (failed.status, failed.number("retry-after"), failed.json()),
        (503, 30, json!({ "error": "unavailable" }))
    );
}

#[test]
fn matchai_pages_allow_a_burst_of_five_for_each_address_on_each_host() {
    let site = matchai();
    let page = |path, host| site.send(&get(path).header("Host", host));
    let paths = [
        "/llms.txt",
        "/llms-full.txt",
        "/sitemap.md",
        "/docs/a/b.md",
        "/docs/llms.txt",
    ];
    assert_eq!(
        paths.map(|path| page(path, "matchai.co").status_and_usage()),
        [4, 3, 2, 1, 0].map(|left| (200, 5, left))
    );
    let refused = page("/a.md", "MATCHAI.co:443");
    assert_eq!((refused.status, refused.number("retry-after")), (429, 1));
    assert_eq!(page("/llms.txt", "shop.matchai.co").remaining(), 4);
    assert_eq!(
        site.send(
            &get("/llms.txt")
                .header("Host", "matchai.co")
                .from("127.0.0.2")
        )
        .remaining(),
        4
    );
    assert_eq!(
        page("/index.html", "matchai.co").header("ratelimit-limit"),
        None
    );
    assert_eq!(
        page("/api/readme.md", "matchai.co").status_and_usage(),
        (200, 30, 29)
    );
    sleep(1000);
    assert_eq!(page("/a.md", "matchai.co").status, 200);
}

#[test]
fn matchai_comment_gives_the_stricter_page_limit() {
    let site = Site::start(
        &shipped("tidegate.toml")
            .replace("per = [\"address\", \"host\"]", "")
            .replace("# per = \"host", "per = \"host"),
    );
    let left = ["127.0.0.2", "127.0.0.3"].map(|address| {
        site.send(&get("/llms.txt").header("Host", "matchai.co").from(address))
            .remaining()
    });
    assert_eq!(left, [4, 3]);
}

#[test]
fn matchai_api_counts_a_connection_as_one_account_with_one_app() {
    let site = matchai();
    let with = |key| get("/api/items").bearer(key);
    assert_eq!(
        site.passes(&with("ann-laptop"), 70)
            + site.passes(&with("ann-phone").from("127.0.0.2"), 70),
        120
    );
    assert_eq!(
        site.send(&with("ann-other-app")).status_and_usage(),
        (200, 120, 119)
    );
    assert_eq!(site.send(&with("bob")).status_and_usage(), (200, 120, 119));
    assert_eq!(
        site.passes(&get("/api/items"), 20) + site.passes(&with("made-up"), 20),
        30
    );
    assert_eq!(
        site.send(&get("/api/items").header("X-Api-Key", "cy"))
            .status_and_usage(),
        (200, 120, 119)
    );
}

#[test]
fn matchai_api_refuses_with_its_published_body_and_a_refused_request_does_nothing() {
    let site = matchai();
    let request = post("/api/orders", "{}").header("Idempotency-Key", "k1");
    assert_eq!(site.passes(&request, 30), 30);
    site.upstream.take();
    let refused = site.send(&request);
    let (wait, id) = (
        refused.number("retry-after"),
        refused.header("matchai-request-id").unwrap(),
    );
    let error = json!({
        "type": "rate_limit_error",
        "code": "rate_limited",
        "message": format!("Too many requests. Try again in {wait} seconds."),
        "doc_url": "https://matchai.co/docs/developers/errors#rate_limited",
        "request_id": id,
    });
    assert_eq!(
        (refused.status_and_usage(), refused.json()),
        ((429, 30, 0), json!({ "error": error }))
    );
    assert_eq!(refused.number("ratelimit-reset"), wait);
    assert!(id.strip_prefix("req_").is_some_and(
        |rest| rest.len() >= 12 && rest.bytes().all(|byte| byte.is_ascii_alphanumeric())
    ));
    assert_eq!(site.upstream.take(), []);
}

#[test]
fn matchai_passes_402_and_cache_headers_unchanged() {
    let site = matchai();
    let unpaid = site.send(&get("/api/items").header("Test-Status", 402));
    assert_eq!(
        (
            unpaid.status_and_usage(),
            unpaid.header("retry-after"),
            unpaid.text()
        ),
        ((402, 30, 29), None, "ok".into())
    );
    assert_eq!(
        unpaid.header("matchai-request-id"),
        site.upstream.last().header("matchai-request-id")
    );
    let page = site.send(
        &get("/llms.txt")
            .header("Test-Header", "ETag: \"v1\"")
            .header("Test-Header", "Cache-Control: max-age=60"),
    );
    assert_eq!(
        (page.header("etag"), page.header("cache-control")),
        (Some("\"v1\""), Some("max-age=60"))
    );
}

/// The API's window is shortened, so that the callers live through several.
fn advised_callers(behave: impl Fn(&mut Client, &Request) + Sync) {
    let site = Site::start(&shipped("tidegate.toml").replace("30/min", "3/s"));
    at_once(2, |index| {
        let mut client = site.connect();
        (0..8).for_each(|_| behave(&mut client, &get(["/api/items", "/llms.txt"][index])));
    });
    assert_eq!(site.upstream.take().len(), 16);
}

#[test]
fn a_caller_who_sleeps_for_retry_after_passes_on_the_next_try() {
    advised_callers(|client, request| {
        let response = client.send(request);
        if response.status == 429 {
            sleep(1000 * response.number("retry-after"));
            assert_eq!(client.send(request).status, 200);
        }
    });
}

#[test]
fn a_caller_who_sleeps_for_reset_when_nearly_spent_is_never_refused() {
    advised_callers(|client, request| {
        let response = client.send(request);
        assert_eq!(response.status, 200);
        if response.remaining() <= 1 {
            sleep(1000 * response.number("ratelimit-reset"));
        }
    });
}

#[test]
fn per_key_has_one_window_for_rest_and_mcp_in_which_every_request_counts() {
    let site = Site::start(&shipped("per-key.toml"));
    let key = |request: Request| request.bearer("ann-laptop");
    site.send(&key(get("/api/items").header("Test-Status", 304)));
    site.send(&key(post("/mcp", message("initialize"))));
    let third = site.send(&key(post("/mcp", CALL)));
    let reset = third.number("x-ratelimit-reset");
    assert_eq!(
        third.header("ratelimit-policy"),
        Some("\"default\";q=120;w=60")
    );
    assert_eq!(
        third.header("ratelimit"),
        Some(&*format!("\"default\";r=117;t={reset}"))
    );
    assert_eq!(
        (
            third.number("x-ratelimit-limit"),
            third.number("x-ratelimit-remaining"),
            (55..=60).contains(&reset)
        ),
        (120, 117, true)
    );
    assert_eq!(site.passes(&key(get("/api/items")), 120), 117);
    for refused in [get("/api/items"), post("/mcp", CALL)].map(|request| site.send(&key(request))) {
        let (body, wait) = (refused.json(), refused.number("retry-after"));
        assert_eq!(
            (refused.status, refused.header("content-type")),
            (429, Some("application/problem+json"))
        );
        assert_eq!(
            (&body["status"], &body["code"]),
            (&json!(429), &json!("rateLimited"))
        );
        assert_eq!(
            body["detail"],
            format!("The limit is 120 a minute. Try again in {wait} seconds.")
        );
        assert_eq!(
            (
                refused.number("x-ratelimit-remaining"),
                refused.header("ratelimit")
            ),
            (0, Some(&*format!("\"default\";r=0;t={wait}")))
        );
    }
    assert_eq!(
        site.send(&get("/api/items").bearer("ann-phone"))
            .number("x-ratelimit-remaining"),
        119
    );
    assert_eq!(site.passes(&get("/api/items").bearer("made-up"), 40), 30);
}

#[test]
fn per_key_shows_a_key_its_own_refusals_and_nobody_elses() {
    let site = Site::start(&shipped("per-key.toml"));
    assert_eq!(site.passes(&get("/api/items").bearer("bob"), 123), 120);
    let usage = |key| site.send(&get("/api/usage").bearer(key)).json()["limits"][0].clone();
    let own = usage("bob");
    assert_eq!(
        (
            &own["remaining"],
            &own["activity"]["allowed"],
            &own["activity"]["refused"]
        ),
        (&json!(0), &json!(120), &json!(3))
    );
    assert!(
        own["activity"]["last_refused"]
            .as_str()
            .unwrap()
            .parse::<jiff::Timestamp>()
            .is_ok()
    );
    for _ in 0..2 {
        let other = usage("cy");
        assert_eq!(
            (&other["remaining"], &other["activity"]["refused"]),
            (&json!(120), &json!(0))
        );
    }
    assert_eq!(site.upstream.take().len(), 120);
}

#[test]
fn per_key_comment_gives_tool_errors_and_still_counts_the_handshake() {
    let file = ["[routes.mcp]", "count =", "refuse ="]
        .iter()
        .fold(shipped("per-key.toml"), |file, line| {
            file.replace(&format!("# {line}"), line)
        });
    let site = Site::start(&file);
    assert_eq!(site.passes(&post("/mcp", message("initialize")), 30), 30);
    assert_eq!(
        site.send(&post("/mcp", CALL)).json()["result"]["isError"],
        true
    );
}
