//! MCP: the body decides what a request costs.

use crate::support::*;
use serde_json::json;

pub const CALL: &str =
    r#"{"jsonrpc":"2.0","id":7,"method":"tools/call","params":{"name":"search","arguments":{}}}"#;

pub fn message(method: &str) -> String {
    json!({ "jsonrpc": "2.0", "id": 1, "method": method }).to_string()
}

pub fn call(tool: &str) -> String {
    CALL.replace("search", tool)
}

fn file(rate: &str, keys: &str) -> String {
    format!(
        "{}[routes.mcp]\n{keys}\n",
        one_limit(&format!("rate = '{rate}'"))
    )
}

fn with_arguments(arguments: &str) -> String {
    CALL.replace("{}", arguments)
}

#[test]
fn a_call_above_64_kib_arrives_whole_and_nothing_of_a_refused_one_arrives() {
    let site = Site::start(&file("9/min", ""));
    let url = site.url("/mcp");
    let over_h2 = |body: &str| {
        site.write("body.json", body);
        output(&mut tool(&[
            "curl",
            "-s",
            "--http2-prior-knowledge",
            "--data-binary",
            &format!("@{}", site.path("body.json").display()),
            &url,
        ]))
    };
    let each_way = |body: &str| {
        [
            site.send(&post("/mcp", body)).text(),
            site.send(&post("/mcp", body).chunked()).text(),
            over_h2(body),
        ]
    };
    let bodies = [65_000, 66_000, 5_000_000]
        .map(|size| with_arguments(&format!("\"{}\"", "x".repeat(size))));
    for body in &bodies {
        assert_eq!(each_way(body), ["ok"; 3]);
        let arrived = site.upstream.take();
        assert!(
            arrived.len() == 3
                && arrived
                    .iter()
                    .all(|request| request.body == body.as_bytes())
        );
    }
    let connections = site.upstream.connections();
    bodies
        .iter()
        .flat_map(|body| each_way(body))
        .for_each(|response| assert_has(&response, "\"isError\":true"));
    assert_eq!(
        (site.upstream.take().len(), site.upstream.connections()),
        (0, connections)
    );
}

#[test]
fn every_spelling_that_some_server_runs_is_counted() {
    let site = Site::start(&file("1000/min", ""));
    let bodies = [
        r#"{"id":1,"method":"ping","method":"tools/call"}"#.to_owned(),
        r#"{"id":1,"method":"tools/call","method":"ping"}"#.into(),
        r#"{"id":1,"method":"tools/call","method":null}"#.into(),
        r#"{"id":1,"\u006dethod":"tools\/c\u0061ll"}"#.into(),
        r#"{"id":1,"Method":"tools/call"}"#.into(),
        r#"{"id":1,"method":"tools/call","METHOD":"ping","result":{}}"#.into(),
        r#"{"method":"tools/call"}"#.into(),
        with_arguments("1e999"),
        with_arguments(r#""\ud800""#),
        with_arguments(&("[".repeat(2000) + &"]".repeat(2000))),
        " ".repeat(5_000_000) + CALL,
    ];
    let ids =
        ["null", "1.5", "1.0", "true", "1180591620717411303424"].map(|id| CALL.replace('7', id));
    let labels = [
        ("Content-Type", "APPLICATION/JSON; charset=\"UTF-8\""),
        ("Content-Type", "text/plain"),
        ("Mcp-Method", "ping"),
    ];
    let requests = bodies
        .into_iter()
        .chain(ids)
        .map(|body| post("/mcp", body))
        .chain(labels.map(|(name, value)| post("/mcp", CALL).header(name, value)));
    for (index, request) in requests
        .chain([post("/mcp", CALL).chunked(), get("/mcp").body(CALL)])
        .enumerate()
    {
        assert_eq!(
            site.send(&request).status_and_usage(),
            (200, 1000, 999 - index as u64),
            "request {index}"
        );
    }
}

#[test]
fn what_cannot_be_inspected_is_refused_with_its_cause() {
    let site = Site::start(&file("1000/min", "max_body = '100KiB'"));
    let typed = |content_type| {
        post("/mcp", CALL)
            .header("Content-Type", "application/json")
            .header("Content-Type", content_type)
    };
    let not_json = [
        format!("\u{feff}{CALL}").into_bytes(),
        CALL.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        CALL.bytes().flat_map(|byte| [0, 0, 0, byte]).collect(),
        with_arguments("NaN").into(),
        with_arguments("\"\u{1}\"").into(),
        with_arguments("[1,]").into(),
        with_arguments("\"?\"")
            .bytes()
            .map(|byte| if byte == b'?' { 0xff } else { byte })
            .collect(),
        format!("{}{CALL}", message("ping")).into(),
        format!("/**/{CALL}").into(),
        format!("[[{CALL}]]").into(),
    ];
    let others = [
        (typed("application/json; charset=utf-7"), 415, "charset"),
        (
            typed("application/json;CHARSET = \"utf-16\""),
            415,
            "charset",
        ),
        (typed("text/plain; charset=iso-8859-1"), 415, "charset"),
        (
            post("/mcp", CALL).header("Content-Encoding", "identity, gzip"),
            415,
            "Content-Encoding",
        ),
        (
            get("/mcp")
                .header("Connection", "Upgrade")
                .header("Upgrade", "websocket"),
            400,
            "upgraded",
        ),
        (post("/mcp", " ".repeat(200_000)), 413, "102400 bytes"),
        (
            post("/mcp", " ".repeat(200_000)).chunked(),
            413,
            "102400 bytes",
        ),
        (
            post("/mcp", format!("[{}{{}}]", "{},".repeat(1000))),
            413,
            "1000 messages",
        ),
    ];
    for (request, status, cause) in not_json
        .map(|body| (post("/mcp", body), 400, "JSON-RPC"))
        .into_iter()
        .chain(others)
    {
        let refused = site.send(&request);
        assert_eq!(
            refused.status_and_usage(),
            (status, 1000, 1000),
            "{}",
            refused.text()
        );
        assert_has(&refused.text(), cause);
    }
    assert_eq!(
        (
            site.upstream.take().len(),
            site.metric("requests_total{route=\"all\",outcome=\"invalid\"}")
        ),
        (0, 18)
    );
}

#[test]
fn a_batch_costs_each_call_and_passes_or_is_refused_whole() {
    let site = Site::start(&file("3/min", ""));
    let batch = format!(
        "[{CALL},{},{{\"method\":\"notifications/x\"}},{CALL}]",
        message("ping")
    );
    assert_eq!(
        site.send(&post("/mcp", &*batch)).status_and_usage(),
        (200, 3, 1)
    );
    let refused = site.send(&post("/mcp", batch));
    let responses = refused.json();
    assert_eq!(
        (refused.remaining(), responses.as_array().unwrap().len()),
        (1, 3)
    );
    assert_eq!(
        (
            &responses[0]["result"]["isError"],
            &responses[1]["error"]["code"]
        ),
        (&json!(true), &json!(429))
    );
    let too_many = site.send(&post("/mcp", format!("[{CALL},{CALL},{CALL},{CALL}]")));
    assert_eq!(too_many.header("retry-after"), None);
    assert_has(&too_many.text(), "never allows more than 3");
    assert_eq!(site.send(&post("/mcp", CALL)).text(), "ok");
}

#[test]
fn a_refusal_takes_the_form_that_the_caller_can_read_and_all_else_still_works() {
    let site = Site::start(&file("1/min", ""));
    site.send(&post("/mcp", CALL));
    for id in ["0", "1.0", "\"a\\u0062\""] {
        assert_has(
            &site.send(&post("/mcp", CALL.replace('7', id))).text(),
            &format!("\"id\":{id},\"result\":{{\"resultType\":\"complete\""),
        );
    }
    let task = site.send(&post("/mcp", CALL.replace("\"arguments\"", "\"task\"")));
    assert_eq!(
        (task.status, &task.json()["error"]["code"]),
        (200, &json!(429))
    );
    assert_eq!(
        site.send(&post("/mcp", r#"{"method":"tools/call"}"#))
            .status,
        429
    );
    let free = [
        post("/mcp", r#"{"id":1,"result":{}}"#),
        post("/mcp", message("Tools/Call")),
        get("/mcp"),
        Request::new("DELETE", "/mcp"),
    ];
    assert_eq!(free.map(|request| site.send(&request).text()), ["ok"; 4]);
    site.reload(&file("1/min", "refuse = 'http'"));
    assert_eq!(site.send(&post("/mcp", CALL)).status, 429);
}

#[test]
fn tools_have_their_own_costs_and_limits() {
    let site = Site::start(
        "limits = { all.rate = '100/min', exports = { rate = '20/min', tools = 'export_*' }, each = { rate = '12/min', per = ['address', 'tool'] } }
         routes = [{ paths = '/mcp', limits = ['all', 'exports', 'each'], mcp.tool_costs = { 'export_*' = 5, export_all = 10, help = 0 } }]",
    );
    let left = |body: String| {
        let response = site.send(&post("/mcp", body));
        let counts: Vec<u64> = response
            .header("ratelimit")
            .unwrap()
            .split(";r=")
            .skip(1)
            .map(|rest| rest.split(';').next().unwrap().parse().unwrap())
            .collect();
        (response.text() == "ok", counts)
    };
    assert_eq!(left(call("search")), (true, vec![99, 20, 11]));
    assert_eq!(left(call("help")), (true, vec![99, 20, 12]));
    assert_eq!(left(call("export_all")), (true, vec![89, 10, 2]));
    assert_eq!(left(call("EXPORT_ALL")), (false, vec![89, 10, 2]));
    assert_eq!(
        left(format!("[{},{}]", call("export_one"), call("search"))),
        (true, vec![83, 5, 7])
    );
    assert_eq!(
        site.send(&post(
            "/mcp",
            CALL.replace("\"arguments\":{}", "\"Name\":\"export_all\"")
        ))
        .status,
        400
    );
}

#[test]
fn the_official_sdks_get_a_tool_error_over_the_limit_and_their_session_goes_on() {
    let programs = ["mcp_peer.py", "mcp_peer.mjs"];
    for server in programs {
        let port = free_port();
        let _server = Process::start(&mut tool(&[server, "serve", &port.to_string()]));
        wait_for_port(port);
        for client in programs {
            let site = Site::start(&format!(
                "upstreams.default.servers = 'http://127.0.0.1:{port}'\n{}",
                file("2/h", "")
            ));
            let report = output(&mut tool(&[client, "call", &site.url("/mcp")]));
            let lines: Vec<_> = report
                .lines()
                .map(|line| line.split(" in ").next().unwrap())
                .collect();
            assert_eq!(
                lines,
                [
                    "ok 5",
                    "ok 200000",
                    "error Too many tool calls. The limit is 2 an hour. Try again",
                    "tools measure"
                ],
                "{client} with {server}"
            );
        }
    }
}
