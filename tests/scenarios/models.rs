//! Budgets in tokens: what a call is charged, and that no spelling of it is free.

use crate::fleet::nodes;
use crate::support::model::{INPUT, OUTPUT, model_server};
use crate::support::*;
use serde_json::{Value, json};

const CHAT: &str = "/v1/chat/completions";
const USED: u64 = INPUT + OUTPUT;
const BUDGET: &str = "rate = '100000/h'\nunit = 'tokens'\nper = 'account'";

fn start(limit: &str, route: &str) -> Site {
    let server = "server = { state_dir = 'state', access_log = 'access.log' }";
    Site::before(
        model_server(),
        &format!("{server}\n{}{route}", one_limit(limit)),
    )
}

fn call(path: &str, body: Value) -> Request {
    post(path, body.to_string()).bearer("bob")
}

fn chat(max_tokens: u64) -> Request {
    call(CHAT, json!({ "model": "a", "max_tokens": max_tokens }))
}

/// What bob has spent under a limit.
fn spent_under(site: &Site, words: &[&str]) -> u64 {
    let usage = site.ask_json(&[&["inspect"], words].concat());
    usage["limit"].as_u64().unwrap() - usage["remaining"].as_u64().unwrap()
}

fn spent(site: &Site) -> u64 {
    spent_under(site, &["limit", "bob"])
}

/// The lines of the access log, once it has that many.
pub fn logged(site: &Site, count: usize) -> Vec<Value> {
    eventually("the log", || {
        let log = std::fs::read_to_string(site.path("access.log")).ok()?;
        let lines: Vec<_> = log
            .lines()
            .filter_map(|line| serde_json::from_str(line).ok())
            .collect();
        (lines.len() >= count).then_some(lines)
    })
}

/// Makes calls through the official SDKs, and gives what each saw.
pub fn sdk_calls(site: &Site, key: &str, model: &str, calls: &[&str]) -> Vec<Value> {
    let printed = output(tool(&["model_sdks.py", &site.url(""), key, model]).args(calls));
    printed
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

const ANY_KEY: &str =
    "credentials.from = ['bearer', 'header:x-api-key', 'header:x-goog-api-key']\n";

#[test]
fn each_sdk_is_charged_what_it_reports_and_no_text_is_logged() {
    let file = format!(
        "{ANY_KEY}server.access_log = 'access.log'\n{}require_credential = true",
        one_limit(BUDGET)
    );
    let site = Site::before(model_server(), &file);
    let calls = [
        "chat",
        "chat-stream",
        "completion",
        "completion-stream",
        "response",
        "response-stream",
        "message",
        "message-stream",
        "ollama",
        "ollama-stream",
        "gemini",
        "gemini-stream",
    ];
    let seen = sdk_calls(
        &site,
        "bob",
        "a",
        &[&calls[..], &["chat-without-usage", "embedding"]].concat(),
    );
    assert_eq!(seen[..12], vec![json!({ "usage": [INPUT, OUTPUT] }); 12]);
    assert_eq!(
        seen[12..],
        [json!({ "usage": null }), json!({ "usage": [INPUT, 0] })]
    );
    let lines = logged(&site, 14);
    assert_eq!(spent(&site), 13 * USED + INPUT);
    assert!(
        lines
            .iter()
            .all(|line| line["model"] == "a" && line["tokens"]["estimated"].is_null())
    );
    assert!(!(json!(lines).to_string() + &site.process().log()).contains("Say"));
    assert_eq!(
        site.metric("tokens_total{route=\"all\",kind=\"output\",model=\"other\"}"),
        13 * OUTPUT
    );
    assert!(
        site.upstream
            .take()
            .iter()
            .all(|request| request.all("accept-encoding") == ["identity"])
    );
}

#[test]
fn an_sdk_retries_after_a_short_wait_and_fails_at_once_with_the_cause_of_a_long_one() {
    let short = start("rate = '1/2s'\nper = 'account'", "llm = {}");
    let seen = sdk_calls(&short, "bob", "a", &["chat", "chat", "message"]);
    assert_eq!(seen, vec![json!({ "usage": [INPUT, OUTPUT] }); 3]);

    let file = format!(
        "{ANY_KEY}{}",
        one_limit("rate = '60/h'\nunit = 'tokens'\nper = 'account'")
    );
    let long = Site::before(model_server(), &file);
    assert_eq!(long.passes(&chat(1), 2), 2);
    let seen = sdk_calls(&long, "bob", "a", &["chat", "message", "gemini", "ollama"]);
    let errors: Vec<_> = seen
        .iter()
        .map(|each| each["error"].as_str().unwrap())
        .collect();
    assert_eq!(
        errors,
        [
            "RateLimitError",
            "RateLimitError",
            "ClientError",
            "ResponseError"
        ]
    );
    for each in &seen {
        assert_has(
            each["message"].as_str().unwrap(),
            "The limit is 60 tokens an hour. Try again in",
        );
    }
    assert_eq!(
        long.metric("requests_total{route=\"all\",outcome=\"refused\"}"),
        4
    );
}

#[test]
fn parallel_calls_on_two_nodes_cannot_outrun_a_budget() {
    let redis = Redis::start();
    let limit = one_limit("rate = '300/h'\nunit = 'tokens'\nper = 'account'");
    let model = model_server();
    let nodes = nodes(
        2,
        &format!(
            "upstreams.default.servers = '{}'\n{limit}{}",
            model.url(),
            redis.table()
        ),
    );
    // Its 113 bytes are taken for 29 tokens, which is one less than the model reports.
    let body = json!({ "max_tokens": OUTPUT, "prompt": "a".repeat(85) });
    let request = call(CHAT, body).header("Test-Delay", 1500);
    let responses = at_once(50, |index| nodes[index % 2].send(&request));
    let passed = crate::fleet::passed(&responses) as u64;
    assert_eq!(passed, 300 / (USED - 1));
    eventually("the settlements", || {
        (spent(&nodes[0]) == passed * USED).then_some(())
    });
}

#[test]
fn a_maximum_above_the_allowance_takes_all_that_remains_until_it_ends() {
    let redis = Redis::start();
    for (algorithm, store) in [
        ("fixed", ""),
        ("smooth", ""),
        ("calendar", ""),
        ("fixed", &redis.table()),
    ] {
        let site = start(
            &format!(
                "rate = '500/week'\nunit = 'tokens'\nper = 'account'\nalgorithm = '{algorithm}'"
            ),
            store,
        );
        assert_eq!(site.send(&chat(10)).status, 200);
        eventually("the settlement", || (spent(&site) == USED).then_some(()));
        let mut client = site.connect();
        let endless =
            call(CHAT, json!({ "stream": true, "stream_options": { "include_usage": true }, "max_tokens": 9000 })).header("Test-Pieces", 4);
        assert_eq!(
            client.write(endless.bytes()).head().status_and_usage(),
            (200, 500, 0)
        );
        // The reservation may end at any moment, so the SDK is told to try again.
        let refused = site.send(&chat(10));
        assert_eq!(
            (refused.status, refused.number("retry-after-ms")),
            (429, 1000)
        );
        assert_eq!(refused.header("x-should-retry"), None);
        client.expect("\"completion_tokens\"");
        drop(client);
        logged(&site, 3);
        eventually("the refund", || (spent(&site) == 2 * USED).then_some(()));

        let too_long = site.send(&call(CHAT, json!({ "prompt": "word ".repeat(500) })));
        assert_eq!(
            (too_long.status, too_long.header("x-should-retry")),
            (429, Some("false"))
        );
        assert_has(&too_long.text(), "never allows more than 500");
    }
}

#[test]
fn hanging_up_a_broken_stream_and_an_unknown_format_cost_an_estimate() {
    let site = start(BUDGET, "llm.reserve = 200");
    let stream = |path| call(path, json!({ "stream": true, "max_tokens": 50_000 }));
    let mut client = site.connect();
    client
        .write(stream(CHAT).header("Test-Pieces", 3).bytes())
        .expect("\"stop\"");
    drop(client);
    logged(&site, 1);

    let mut client = site.connect();
    client.write(chat(50_000).header("Test-Delay", 20_000).bytes());
    eventually("the call", || (spent(&site) > 50_000).then_some(()));
    drop(client);
    logged(&site, 2);

    let cut_short = stream("/v1/messages")
        .header("Test-Pieces", 3)
        .header("Test-Close", 1);
    assert!(site.connect().try_send(&cut_short).is_err());
    site.send(&call("/completion", json!({ "max_tokens": 5 })));
    site.send(&chat(5).header("Test-Header", "Content-Encoding: gzip"));

    let lines = logged(&site, 5);
    for line in &lines {
        assert_eq!(line["tokens"]["estimated"], true, "{line}");
        assert!(
            (200..400).contains(&line["cost"].as_u64().unwrap()),
            "{line}"
        );
    }
    let broken_off = lines.iter().find(|line| line["path"] == "/v1/messages");
    assert_eq!(broken_off.unwrap()["tokens"]["input"], INPUT);
    assert_eq!(
        spent(&site),
        lines
            .iter()
            .map(|line| line["cost"].as_u64().unwrap())
            .sum::<u64>()
    );
}

#[test]
fn a_call_that_outlasts_a_shutdown_gives_back_its_reservation() {
    let redis = Redis::start();
    for store in ["", &redis.table()] {
        let server = "server = { state_dir = 'state', shutdown.grace = '100ms' }";
        let file = format!("{server}\n{}llm.reserve = 200\n{store}", one_limit(BUDGET));
        let mut site = Site::before(model_server(), &file);
        let mut client = site.connect();
        client.write(chat(50_000).header("Test-Delay", 20_000).bytes());
        eventually("the call", || (spent(&site) > 50_000).then_some(()));
        site.restart();
        assert!((200..400).contains(&spent(&site)), "{}", spent(&site));
    }
}

#[test]
fn an_error_a_failure_to_connect_and_a_request_that_runs_no_model_are_free() {
    let site = start(BUDGET, "");
    let requests = [
        (chat(99).header("Test-Status", 400), 400),
        (chat(99).header("Test-Status", 529), 529),
        (get("/v1/models").bearer("bob"), 200),
        (get("/v1/responses/resp_1").bearer("bob"), 200),
        (
            call("/v1/messages/count_tokens", json!({ "model": "a" })),
            200,
        ),
    ];
    for (request, status) in &requests {
        assert_eq!(
            site.send(request).status_and_usage(),
            (*status, 100_000, 100_000)
        );
    }
    site.reload(&format!(
        "upstreams.default.servers = 'http://127.0.0.1:{}'\n{}",
        free_port(),
        one_limit(BUDGET)
    ));
    let failed = site.send(&chat(99));
    assert_eq!(failed.status_and_usage(), (502, 100_000, 100_000));
    assert_eq!(failed.json()["error"]["type"], "api_error");
}

#[test]
fn what_cannot_be_counted_is_refused_in_the_caller_s_shape_and_is_not_forwarded() {
    let site = start(BUDGET, "llm.max_body = '1KiB'");
    let cases = [
        (post(CHAT, r#"{"model": "a""#), 400, "must be a JSON object"),
        (
            post(CHAT, r#"[{"model": "a"}]"#),
            400,
            "must be a JSON object",
        ),
        (
            post(CHAT, r#"{"model": "a", "MODEL": "b"}"#),
            400,
            "`model` twice",
        ),
        (
            post(CHAT, r#"{"model": "a", "models": ["b"]}"#),
            400,
            "more than one model",
        ),
        (
            post(CHAT, r#"{"stream": false, "\u0073tream": true}"#),
            400,
            "`stream` twice",
        ),
        (
            post(
                CHAT,
                r#"{"stream": true, "stream_options": {"include_usage": true, "includeUsage": false}}"#,
            ),
            400,
            "twice",
        ),
        (
            post(CHAT, "{}").header("Content-Encoding", "gzip"),
            415,
            "Content-Encoding",
        ),
        (post(CHAT, " ".repeat(2000)), 413, "1024"),
        (
            post("/v1/responses", r#"{"Background": true}"#),
            400,
            "background jobs",
        ),
        (post("/v1/batches", "{}"), 400, "Batches"),
        (
            get("/v1/responses")
                .header("Connection", "upgrade")
                .header("Upgrade", "websocket"),
            400,
            "WebSockets",
        ),
        (
            post("/v1/messages;/count_tokens%2F..", "{}"),
            400,
            "spellings",
        ),
        (
            post(
                "/v1beta/models/a:generateContent",
                r#"{"model": "models/b"}"#,
            ),
            400,
            "more than one model",
        ),
    ];
    for (request, status, cause) in &cases {
        let response = site.send(request);
        assert_eq!(response.status, *status, "{cause}");
        assert_has(response.json()["error"]["message"].as_str().unwrap(), cause);
    }
    assert_eq!(
        site.send(&post("/v1/messages", "{")).json()["type"],
        "error"
    );
    assert!(site.send(&post("/api/chat", "{")).json()["error"].is_string());
    assert!(site.upstream.take().is_empty());
}

#[test]
fn a_large_call_over_http2_is_read_and_loses_only_the_usage_that_it_did_not_ask_for() {
    let site = start(BUDGET, "");
    let image = format!("data:image/png;base64,{}", "QUJD".repeat(500_000));
    site.write(
        "call.json",
        json!({ "stream": true, "messages": [{ "image_url": { "url": image } }] }).to_string(),
    );
    let body = format!("@{}", site.path("call.json").display());
    let curl = [
        "curl",
        "-s",
        "--http2-prior-knowledge",
        "-H",
        "X-Api-Key: bob",
        "--data-binary",
        &body,
    ];
    let stream = output(tool(&curl).arg(site.url(CHAT)));
    assert_eq!(
        stream,
        model::model_response(CHAT, &json!({ "stream": true }))
            .1
            .concat()
    );
    assert_eq!(
        site.upstream.last().json()["messages"][0]["image_url"]["url"],
        image
    );
    assert_eq!(spent(&site), USED);
}

const BY_MODEL: &str = "
server = { state_dir = 'state', access_log = 'access.log' }
limits.each = { rate = '9000/h', unit = 'output_tokens', per = ['account', 'model'], weighted = false, plans.pro = '9900/h' }
limits.big-calls = { rate = '3/h', per = 'account', models = 'big-*' }
limits.money = { rate = '100000/month', algorithm = 'calendar', unit = 'tokens', per = 'account', plans.pro = 'unlimited', warn_at = 0.005 }
limits.trial = { rate = '40/h', unit = 'input_tokens', shadow = true }
[[routes]]
paths = '/usage'
usage = true
limits = 'each'
[[routes]]
name = 'calls'
paths = '/v1/**'
limits = ['each', 'big-calls', 'money', 'trial']
llm = { models = ['big-*', 'small'], reserve = 10, weights = { 'big-*' = { input = 3, output = 15, cached = 0.3 }, small = { input = 0.5 } } }";

#[test]
fn models_have_their_own_counters_and_weights_under_every_spelling() {
    let site = Site::before(model_server(), BY_MODEL);
    let of = |model: &str| call(CHAT, json!({ "model": model }));
    let models = [
        "big-1",
        " BIG-2:latest:local",
        "library/big-1",
        "big-1",
        "small",
        "made-up",
    ];
    assert_eq!(
        models.map(|model| site.send(&of(model)).status),
        [200, 200, 200, 429, 200, 200]
    );
    assert_eq!(
        site.send(&post(CHAT, r#"{"model":"small"}"#).bearer("cy"))
            .status,
        200
    );
    let each = ["big-*", "small", "other"].map(|model| spent_under(&site, &["each", "bob", model]));
    assert_eq!(each, [3 * OUTPUT, OUTPUT, OUTPUT]);
    let own = site.send(&get("/usage").bearer("bob")).json();
    assert_eq!(own["limits"][0]["caller"], json!(["bob", "big-*"]));
    assert_eq!(
        (&own["limits"][0]["remaining"], &own["limits"][0]["unit"]),
        (&json!(8979), &json!("output_tokens"))
    );

    // Of 30 input tokens 20 are cached, and there are 7 of output. An unlisted model has the highest of each weight.
    let (big, small, unlisted) = (30 + 6 + 105, 15 + 7, 30 + 10 + 105);
    let billed = crate::billing::usage(&site, &["money"]);
    assert_eq!(
        [billed["bob"], billed["cy"]],
        [3 * big + small + unlisted, small]
    );
    assert_has(&site.process().wait_for("quota.threshold"), "\"used\":590");
    assert!(site.metric("limit_decisions_total{limit=\"trial\",decision=\"shadow_refused\"}") > 0);

    let top = site.ask(&["top"]);
    let row = top.lines().find(|line| line.starts_with("big-*")).unwrap();
    assert_eq!(
        row.split_whitespace().collect::<Vec<_>>(),
        ["big-*", "calls", "3", "0", "90", "21"]
    );
    let explained = output(&mut site.command(&[
        "explain",
        "POST",
        CHAT,
        "-d",
        r#"{"model":"small","max_tokens":70}"#,
    ]));
    assert_has(
        &explained,
        "small (reserves about 9 input and 70 output tokens)",
    );
    assert_has(&explained, "3/h (it is for other models)");
    logged(&site, 8);
    let replayed = output(
        site.command(&["replay", "--json"])
            .arg(site.path("access.log")),
    );
    let expected = json!({ "model": "big-1", "calls": 2, "refused": 1, "input_tokens": INPUT, "output_tokens": OUTPUT });
    assert_eq!(
        serde_json::from_str::<Value>(&replayed).unwrap()["models"][0],
        expected
    );
}

#[test]
fn a_held_call_goes_on_as_soon_as_a_reservation_is_refunded() {
    let site = start(
        "rate = '1000/h'\nunit = 'tokens'\nper = 'account'",
        "delay = '20s'",
    );
    let statuses = at_once(4, |index| {
        sleep(30 * index as u64);
        site.send(&chat(600).header("Test-Delay", 200)).status
    });
    assert_eq!((statuses, spent(&site)), (vec![200; 4], 4 * USED));
}

#[test]
fn the_dialects_show_each_unit_and_keep_an_upstream_s_stricter_figures() {
    let site = Site::before(
        model_server(),
        "limits = { rpm.rate = '9/min', tpm = { rate = '1000/h', unit = 'tokens' }, out = { rate = '5000/h', unit = 'output_tokens' } }
         routes = [{ paths = '/**', limits = ['rpm', 'tpm', 'out'], headers = ['openai', 'anthropic', 'ietf'] }]",
    );
    let theirs = [
        "x-ratelimit-remaining-requests: 2",
        "X-RateLimit-Remaining-Tokens: 999999",
    ];
    let response = site.send(
        &chat(93)
            .header("Test-Header", theirs[0])
            .header("Test-Header", theirs[1]),
    );
    let expected = [
        ("x-ratelimit-remaining-requests", "2"),
        ("x-ratelimit-limit-tokens", "1000"),
        ("x-ratelimit-remaining-tokens", "899"),
        ("x-ratelimit-reset-tokens", "1h0m0s"),
        ("anthropic-ratelimit-requests-remaining", "8"),
        ("anthropic-ratelimit-output-tokens-remaining", "4907"),
    ];
    for (name, value) in expected {
        assert_eq!(response.all(name), [value], "{name}");
    }
    let reset: jiff::Timestamp = response
        .header("anthropic-ratelimit-tokens-reset")
        .unwrap()
        .parse()
        .unwrap();
    assert!((3500..3700).contains(&(reset.as_second() - jiff::Timestamp::now().as_second())));
    assert_has(
        response.header("ratelimit-policy").unwrap(),
        "\"tpm\";q=1000;w=3600;qu=\"tokens\"",
    );
}

#[test]
fn check_names_what_cannot_work() {
    let cases = [
        (
            one_limit("rate = '1/s'\nper = 'model'"),
            "list yours in `models`",
        ),
        (
            one_limit("rate = '1/s'\nunit = 'tokens'\ncost = 2"),
            "remove `cost`",
        ),
        (one_limit("rate = '1/s'\nunit = 'token'"), "tokens"),
        (one_limit(BUDGET) + "mcp = {}", "not both"),
        (
            one_limit(BUDGET) + "llm.weights.a.input = -1",
            "write a weight",
        ),
        (
            "server.limits = 'a'\nlimits.a = { rate = '1/s', unit = 'tokens' }".into(),
            "before any body is read",
        ),
    ];
    for (file, remedy) in cases {
        let site = Site::prepare(Upstream::start(), &file, &[]);
        assert_has(
            &String::from_utf8_lossy(&site.command(&["check"]).output().unwrap().stderr),
            remedy,
        );
    }
}
