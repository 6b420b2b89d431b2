//! Who is limited and why: the operator's commands and the access log.

use crate::mcp::call;
use crate::support::*;
use serde_json::{Value, json};

pub const TOOLS: &str = "limits.tools = { rate = '2/min', per = ['address', 'tool'] }\nroutes = [{ name = 'mcp', paths = '/**', limits = 'tools', mcp.refuse = 'http' }]";

pub fn refusal_id(site: &Site, request: &Request) -> String {
    let refusal = std::iter::repeat_with(|| site.send(request))
        .take(50)
        .find(|response| response.status != 200)
        .unwrap();
    refusal.json()["request_id"].as_str().unwrap().into()
}

#[test]
fn only_metrics_and_health_respond_without_the_token() {
    let site = Site::start(&one_limit("rate = '2/min'"));
    let closed = [
        "/",
        "/api/status",
        "/api/inspect?limit=limit&value=1.1.1.1",
        "/api/why?id=a",
        "/api/block?address=1.1.1.1&for=1h",
        "/other",
    ];
    for request in closed
        .iter()
        .flat_map(|path| [get(path), post(path, ""), get(path).bearer("wrong")])
    {
        assert_eq!(site.admin(&request).status, 401, "{request:?}");
    }
    assert_eq!(
        ["/metrics", "/healthz", "/readyz"].map(|path| site.admin(&get(path)).status),
        [200; 3]
    );
    assert_eq!(
        closed.map(|path| site.admin(&get(path).bearer(TOKEN)).status),
        [200, 200, 200, 404, 405, 404]
    );
    assert!(site.after(|| {
        site.write(
            "tidegate.toml",
            site.file("")
                .replace("admin_token_file", "# admin_token_file"),
        )
    }));
    assert_eq!(site.admin(&get("/api/status").bearer(TOKEN)).status, 404);
}

#[test]
fn why_top_inspect_and_reset_response_a_customers_complaint() {
    let site = Site::start(&one_limit(
        "rate = '5/min'\nper = ['account', 'app']\nanonymous = '2/min'\nplans.pro = '9/min'",
    ));
    let why = site.ask_json(&[
        "why",
        &refusal_id(&site, &get("/a?secret").bearer("ann-phone")),
    ]);
    assert_eq!(
        (
            &why["limit"],
            &why["caller"],
            &why["path"],
            &why["anonymous"]
        ),
        (
            &json!("limit"),
            &json!(["ann", "crm"]),
            &json!("/a"),
            &Value::Null
        )
    );
    let why = site.ask(&["why", &refusal_id(&site, &get("/").bearer("mistyped"))]);
    ["its credential is not a known key", "allows 2 a minute"]
        .iter()
        .for_each(|part| assert_has(&why, part));
    site.send(&get("/").bearer("cy"));

    let top = site.ask_json(&["top"]);
    assert_eq!(
        (
            &top["busiest"][0]["caller"],
            top["most_refused"].as_array().unwrap().len(),
            &top["partial"]
        ),
        (&json!(["ann", "crm"]), 2, &json!(false))
    );
    assert_has(
        &site.ask(&["inspect", "limit", "ann", "crm"]),
        "5 allowed, 1 refused",
    );
    assert_has(&site.ask(&["inspect", "limit", "cy"]), "8 of 9");
    assert_has(&site.ask(&["inspect", "limit", "127.0.0.1"]), "0 of 2");
    assert_has(&site.ask(&["reset", "limit", "ann", "crm"]), "5 of 5");
    assert_eq!(
        [get("/").bearer("ann-laptop"), get("/")].map(|request| site.send(&request).status),
        [200, 429]
    );
    assert_has(
        &site
            .admin(&get("/api/inspect?limit=limit").bearer(TOKEN))
            .text(),
        "per [account, app]",
    );
}

#[test]
fn a_crowd_and_a_flood_push_out_neither_a_refused_caller_nor_its_refusal() {
    let site = Site::start(&format!(
        "upstreams.default.servers = 'unix:nowhere'\nserver = {{ trusted_proxies = ['127.0.0.1'], max_keys = 100000 }}\n{}",
        one_limit("rate = '2/h'")
    ));
    let id = [(); 3].map(|()| site.get("/").json())[2]["request_id"]
        .as_str()
        .unwrap()
        .to_owned();
    at_once(2, |is_flood| {
        let mut client = site.connect();
        let from = |index: u32| {
            get("/").header(
                "X-Forwarded-For",
                std::net::Ipv4Addr::from(0x0b00_0000 + if is_flood == 1 { 0 } else { index }),
            )
        };
        for batch in 0..800 {
            client.write(
                (0..50)
                    .flat_map(|index| from(batch * 50 + index).bytes())
                    .collect::<Vec<_>>(),
            );
            (0..50).for_each(|_| _ = client.response());
        }
    });
    assert_eq!(site.ask_json(&["why", &id])["address"], "127.0.0.1");
    let activity = &site.ask_json(&["inspect", "limit", "127.0.0.1"])["activity"];
    assert_eq!(
        (
            &activity["allowed"],
            &activity["refused"],
            &site.ask_json(&["top"])["partial"]
        ),
        (&json!(2), &json!(1), &json!(true))
    );
}

#[test]
fn a_block_closes_open_streams_and_outlives_a_restart() {
    let mut site = Site::before(
        crate::streams::event_upstream(),
        "server.state_dir = 'state'",
    );
    let mut streams =
        [2, 3].map(|last| Client::connect(site.address(), Some([127, 0, 0, last].into())));
    streams
        .iter_mut()
        .for_each(|stream| stream.write(get("/").bytes()).expect("data: 1"));
    let mut over_h2 = Process::start(&mut tool(&[
        "curl",
        "-sN",
        "--http2-prior-knowledge",
        "--interface",
        "127.0.0.2",
        &site.url("/"),
    ]));
    over_h2.wait_for("data: 1");
    site.ask(&["block", "127.0.0.2", "--for", "1h"]);
    streams[0].rest();
    assert!(!over_h2.wait().success());
    site.wait_for_metric("connections", 1);
    drop(streams);
    site.restart();
    let from = |address| get("/finish").from(address);
    assert_has(
        &site.ask(&["why", &refusal_id(&site, &from("127.0.0.2"))]),
        "denied or blocked",
    );
    site.ask(&["unblock", "127.0.0.2"]);
    site.ask(&["block", "127.0.0.3", "--for", "2s"]);
    assert_eq!(
        ["127.0.0.2", "127.0.0.3"].map(|address| site.send(&from(address)).status),
        [200, 403]
    );
    eventually("the block to end", || {
        let request = from("127.0.0.3");
        let mut client = Client::connect(site.address(), request.source);
        (client.try_send(&request).ok()?.status == 200).then_some(())
    });
}

#[test]
fn a_callers_text_cannot_steer_the_terminal_or_forge_a_log_line() {
    let mut site = Site::start(&format!("server.access_log = 'access.log'\n{TOOLS}"));
    let id = refusal_id(&site, &post("/", call(r#"\u001b[2j\n\"\u202e"#)));
    for shown in [site.ask(&["top"]), site.ask(&["why", &id])] {
        assert_has(&shown, r#"\u{1b}[2j\n"\u{202e}"#);
    }
    site.stop();
    let lines = log_lines(&site, "access.log");
    assert_eq!(
        (lines.len(), &lines[0]["calls"][0]["tool"]),
        (3, &json!("\u{1b}[2j\n\"\u{202e}"))
    );
}

#[test]
fn two_admin_tokens_work_while_one_replaces_the_other() {
    let site = Site::start("");
    let new = "the-next-token-of-the-operator";
    let statuses =
        || [TOKEN, new].map(|token| site.admin(&get("/api/status").bearer(token)).status);
    assert!(site.after(|| site.write("admin.token", format!("\u{feff}{TOKEN}\r\n{new}\r\n\r\n"))));
    assert_eq!(statuses(), [200, 200]);
    assert!(site.after(|| site.write("admin.token", new)));
    assert_eq!(statuses(), [401, 200]);
    assert_has(&site.ask(&["top"]), "tidegate");
    assert!(!site.after(|| site.write("admin.token", [new; 3].join("\n"))));
}

#[test]
fn words_that_name_two_callers_reset_neither_until_one_is_chosen() {
    let keys = keys_file(&[("key", "account = '127.0.0.1'")]);
    let file = one_limit("rate = '1/h'\nper = 'account'");
    let site = Site::prepare(Upstream::start(), &file, &[("keys.toml", &keys)]).started();
    let statuses = || [get("/").bearer("key"), get("/")].map(|request| site.send(&request).status);
    assert_eq!(statuses(), [200, 200]);
    let refused = site.admin(&post("/api/reset?limit=limit&value=127.0.0.1", "").bearer(TOKEN));
    assert_has(
        &refused.text(),
        "127.0.0.1 --as anonymous; 127.0.0.1 --as named",
    );
    assert_eq!(statuses(), [429, 429]);
    site.ask(&["reset", "limit", "127.0.0.1", "--as", "named"]);
    assert_eq!(statuses(), [200, 429]);
}

#[test]
fn a_row_whose_value_was_cut_opens_no_other_counter() {
    let site = Site::start(&format!(
        "server = {{ trusted_proxies = ['127.0.0.1'], trusted_headers = ['tenant'] }}\n{}",
        one_limit("rate = '5/h'\nper = 'header:tenant'")
    ));
    let tenant = "t".repeat(200);
    site.send(&get("/").header("Tenant", &tenant));
    let top = site.ask_json(&["top"]);
    let shown = top["busiest"][0]["caller"][0].as_str().unwrap();
    let opened = site.admin(&get(&format!("/api/inspect?limit=limit&value={shown}")).bearer(TOKEN));
    assert_has(&opened.text(), "too long to keep");
    assert_has(&site.ask(&["inspect", "limit", &tenant]), "4 of 5");
    let found = site.admin(&get("/api/find?text=ttt").bearer(TOKEN)).json();
    let row = &found["counters"][0];
    assert_eq!(
        json!([row["caller"], row["activity"]["allowed"], row["spent"]]),
        json!([[shown], 1, null])
    );
    assert_has(&site.ask(&["reset", "limit", &tenant]), "1 had been spent");
    assert_has(&site.ask(&["inspect", "limit", &tenant]), "5 of 5");
}

const PLANS: &str =
    "rate = '5/h'\nper = 'account'\nplans = { free = '1/h', pro = '9/h', partner = 'unlimited' }";

#[test]
fn only_the_keys_that_an_account_has_now_set_its_rate() {
    let site = Site::start(&one_limit(PLANS));
    let set_keys = |keys: &[_]| assert!(site.after(|| site.write("keys.toml", keys_file(keys))));
    set_keys(&[
        ("changed", "account = 'a'\nplan = 'free'"),
        ("removed", "account = 'b'\nplan = 'free'"),
        ("moved", "account = 'c'\nplan = 'free'"),
    ]);
    for key in ["changed", "removed", "moved"] {
        site.send(&get("/").bearer(key));
    }
    set_keys(&[
        ("changed", "account = 'a'\nplan = 'partner'"),
        ("new", "account = 'b'\nplan = 'pro'"),
        ("moved", "account = 'd'\nplan = 'pro'"),
    ]);
    for (account, rate) in [("a", "unlimited"), ("b", "9/h"), ("c", "5/h")] {
        let usage = site.ask_json(&["inspect", "limit", account]);
        assert_eq!(
            json!([
                usage["caller"],
                usage["rate"],
                usage["other_rates"],
                usage["spent"]
            ]),
            json!([[account], rate, [], 1])
        );
    }
}

#[test]
fn a_reset_empties_the_counter_and_ends_the_ban_of_a_caller_who_is_unlimited_for_now() {
    let site = Site::start(&one_limit(&format!("{PLANS}\nban.after = 1")));
    let set_plan = |plan| {
        let keys = keys_file(&[("key", &format!("account = 'a'\nplan = '{plan}'"))]);
        assert!(site.after(|| site.write("keys.toml", keys)));
    };
    let request = get("/").bearer("key");
    set_plan("free");
    assert_eq!(site.passes(&request, 3), 1);
    set_plan("partner");
    assert_has(&site.ask(&["inspect", "limit", "a"]), "banned until");
    assert_has(&site.ask(&["reset", "limit", "a"]), "1 had been spent");
    set_plan("free");
    assert_eq!(site.passes(&request, 2), 1);
}

#[test]
fn an_account_without_an_app_means_its_only_app_or_lists_them() {
    let keys = keys_file(&[
        ("a1", "account = 'ann'\napp = 'crm'"),
        ("a2", "account = 'ann'\napp = 'mail'"),
        ("b1", "account = 'bob'\napp = 'crm'"),
        ("c1", "account = 'cy'\napp = 'crm'"),
        ("c2", "account = 'cy'"),
    ]);
    let file = one_limit("rate = '1/h'\nper = ['account', 'app']");
    let site = Site::prepare(Upstream::start(), &file, &[("keys.toml", &keys)]).started();
    let statuses = || ["a1", "b1", "c1", "c2"].map(|key| site.send(&get("/").bearer(key)).status);
    assert_eq!(statuses(), [200; 4]);
    let refused = site.admin(&post("/api/reset?limit=limit&value=ann", "").bearer(TOKEN));
    assert_has(&refused.text(), "ann crm --as named; ann mail --as named");
    site.ask(&["reset", "limit", "bob"]);
    site.ask(&["reset", "limit", "cy"]);
    assert_eq!(statuses(), [429, 200, 429, 200]);
}

#[test]
fn a_request_whose_head_cannot_be_read_has_a_line_in_the_access_log() {
    let mut site = Site::start("server.access_log = 'access.log'");
    let mut client = site.connect();
    client.write("GET /?secret HTTP/1.1\r\nHost: a\r\nbad header\r\n\r\n");
    assert_eq!(client.response().status, 400);
    drop(client);
    site.stop();
    let lines = log_lines(&site, "access.log");
    let shown = |line: &Value| json!([line["verdict"], line["status"], line["path"]]);
    assert_eq!(
        lines.iter().map(shown).collect::<Value>(),
        json!([["invalid", 400, null]])
    );
}

fn log_lines(site: &Site, name: &str) -> Vec<Value> {
    let text = std::fs::read_to_string(site.path(name)).unwrap_or_default();
    text.split_inclusive('\n')
        .filter(|line| line.ends_with('\n'))
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

#[test]
fn the_access_log_has_the_verdict_reopens_on_rotation_and_can_keep_to_refusals() {
    let file = |more| {
        format!(
            "server.access_log = 'access.log'\n{more}\ndefaults.request_id_header = 'X-Id'\n{}",
            one_limit("rate = '2/min'\nper = 'key'")
        )
    };
    let site = Site::start(&file(""));
    let request = get("/a?b").bearer("bob").header("Test-Delay", 20);
    let response = site.send(&request);
    let line = eventually("a line", || log_lines(&site, "access.log").pop());
    let members = [
        "request_id",
        "route",
        "verdict",
        "path",
        "account",
        "key",
        "address",
    ]
    .map(|name| line[name].as_str().unwrap());
    assert_eq!(
        members,
        [
            response.header("x-id").unwrap(),
            "all",
            "allowed",
            "/a",
            "bob",
            "bob",
            "127.0.0.1"
        ]
    );
    assert!(
        line["duration_us"].as_u64() >= line["upstream_us"].as_u64()
            && line["upstream_us"].as_u64() >= Some(20_000)
    );
    site.reload(&file("server.access_log_requests = 'refused'"));
    std::fs::rename(site.path("access.log"), site.path("access.log.1")).unwrap();
    assert_eq!(site.statuses(&request, 2), [200, 429]);
    let lines = eventually("a new file", || {
        Some(log_lines(&site, "access.log")).filter(|lines| !lines.is_empty())
    });
    assert_eq!(
        (lines.len(), &lines[0]["limit"], &lines[0]["status"]),
        (1, &json!("limit"), &json!(429))
    );
}

#[test]
fn a_stalled_log_drops_lines_and_counts_them_and_stalls_no_request() {
    let site = Site::prepare(
        Upstream::start(),
        "server = { access_log = 'pipe', threads = 1 }\nupstreams.default.servers = 'unix:nowhere'",
        &[],
    );
    output(tool(&["mkfifo"]).arg(site.path("pipe")));
    let mut site = site.started();
    assert_eq!(
        site.statuses(&get(&"/long".repeat(10_000)), 400),
        [502; 400]
    );
    assert!(site.metric("access_log_dropped_total") > 0);
    site.stop();
}

#[test]
fn a_refused_tool_call_carries_the_id_that_why_takes() {
    let site = Site::start(&(one_limit("rate = '1/h'") + "mcp.count = '*'"));
    site.send(&post("/", r#"{"id":1,"method":"ping"}"#));
    for (method, index) in [
        ("tools/call", "/result/_meta/tidegate~1requestId"),
        ("ping", "/error/data/requestId"),
    ] {
        let refusal = site
            .send(&post("/", format!(r#"{{"id":2,"method":"{method}"}}"#)))
            .json();
        assert_eq!(
            site.ask_json(&["why", refusal.pointer(index).unwrap().as_str().unwrap()])["limit"],
            "limit"
        );
    }
}

#[test]
fn typed_names_lead_where_a_request_would_and_every_rate_of_an_account_is_shown() {
    let keys = keys_file(&[
        ("a", "account = 'Acme Corp'"),
        ("b", "account = 'Acme Corp'"),
    ]);
    let file = "
        server.hosts = ['example.com']
        limits.hosts = { rate = '9/h', per = 'host' }
        limits.models = { rate = '3/h', per = ['account', 'model'], overrides = [{ key = 'b', rate = '50/h' }] }
        routes = [{ paths = '/**', limits = ['hosts', 'models'], llm.models = ['gpt-*'] }]";
    let site = Site::prepare(Upstream::start(), file, &[("keys.toml", &keys)]).started();
    site.send(&post("/v1/chat/completions", r#"{"model":"gpt-4"}"#).bearer("a"));
    assert_has(&site.ask(&["top"]), "'Acme Corp' gpt-*");
    let usage = site.ask(&["inspect", "models", "Acme Corp", "gpt-4"]);
    assert_has(&usage, "2 of 3");
    assert_has(&usage, "50/h, with Acme Corp/b");
    assert_has(&site.ask(&["inspect", "hosts", "other"]), "8 of 9");
    let found = site
        .admin(&get("/api/find?text=nobody").bearer(TOKEN))
        .json();
    assert_eq!(found["counters"], json!([]));
    assert_has(
        &site.ask(&["reset", "models", "acme", "gpt-4"]),
        "nothing had been spent",
    );
    assert_has(
        &site.ask(&["reset", "models", "Acme Corp", "gpt-4"]),
        "1 had been spent",
    );

    site.ask(&["block", "192.0.2.0/24"]);
    let usage = site.ask_json(&["inspect", "models", "192.0.2.7", "gpt-4"]);
    assert_eq!(usage["addresses"][0]["block"], "192.0.2.0/24");
}
