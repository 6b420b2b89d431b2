//! Whom a file would have refused, from access logs.

use crate::mcp::{call, message};
use crate::support::*;
use rand::prelude::*;
use serde_json::{Value, json};
use std::io::Write;

pub fn replay(site: &Site, logs: &[&str]) -> Value {
    serde_json::from_str(&output(
        site.command(&["replay", "--json"])
            .args(logs)
            .current_dir(site.path("")),
    ))
    .unwrap()
}

/// The error of a replay that fails.
fn failure(site: &Site, arguments: &[&str]) -> String {
    let mut command = site.command(&["replay"]);
    let ran = command
        .args(arguments)
        .current_dir(site.path(""))
        .output()
        .unwrap();
    assert!(!ran.status.success());
    String::from_utf8(ran.stderr).unwrap()
}

fn combined(address: &str, second: u32) -> String {
    let time = format!(
        "02/Jan/2027:{:02}:{:02}:{:02} +0100",
        10 + second / 3600,
        second / 60 % 60,
        second % 60
    );
    format!(
        "{address} - - [{time}] \"GET /a?b=\\\"c HTTP/1.1\" 200 5 \"-\" \"a \\\"quoted\\\" GPTBot\"\n"
    )
}

#[test]
fn its_own_log_of_a_sequential_run_gives_that_runs_verdicts() {
    let mut site = Site::start(
        "server = { access_log = 'access.log', trusted_proxies = ['127.0.0.2'], trusted_headers = 'x-tenant', limits = 'flood' }
         [limits]
         flood.rate = '90/min'
         keys = { rate = '8/2s', per = 'key', anonymous = '4/2s', plans.pro = '12/2s', cost_header = 'x-cost' }
         logins = { rate = '2/2s', count_status = [401] }
         tools = { rate = '3/min', algorithm = 'smooth', per = ['account', 'tool'] }
         tenants = { rate = '3/2s', per = 'header:x-tenant', when.header = 'x-bot' }
         [[routes]]
         paths = '/mcp'
         limits = ['keys', 'tools']
         mcp.tool_costs.big = 2
         [[routes]]
         paths = '/**'
         limits = ['keys', 'logins', 'tenants']",
    );
    let mut random = StdRng::seed_from_u64(1);
    let requests = [
        get("/a").header("Test-Header", "x-cost: 2"),
        get("/login").header("Test-Status", 401),
        get("/a").header("X-Bot", 1).header("X-Tenant", "t"),
        Request::new("OPTIONS", "/a")
            .header("Origin", "a")
            .header("Access-Control-Request-Method", "GET"),
        post("/mcp", format!("[{},{}]", call("big"), call("small"))),
        post("/mcp", message("ping")),
    ];
    for sent in 0..200 {
        // A line has the time at which its request arrived, and the charge comes a little later. The
        // requests go in bursts, so that no window ends between those two moments.
        if sent > 0 && sent % 50 == 0 {
            sleep(2100);
        }
        let request = requests
            .choose(&mut random)
            .unwrap()
            .clone()
            .bearer(["bob", "cy", "wrong"].choose(&mut random).unwrap());
        site.send(&request.from(["127.0.0.2", "127.0.0.3"].choose(&mut random).unwrap()));
    }
    let live = site.ask_json(&["top"]);
    site.stop();
    let report = replay(&site, &["access.log"]);
    let refused = std::fs::read_to_string(site.path("access.log"))
        .unwrap()
        .matches("\"verdict\":\"refused\"")
        .count();
    assert_eq!(
        (
            &report["requests"],
            &report["refused"],
            &report["unreadable"],
            refused > 30
        ),
        (&json!(200), &json!(refused), &json!(0), true)
    );
    for name in ["flood", "keys", "tools"] {
        let refused = |limits: &Value| {
            limits
                .as_array()
                .unwrap()
                .iter()
                .filter(|limit| limit["name"] == name)
                .map(|limit| limit["refused"].as_u64().unwrap())
                .sum::<u64>()
        };
        assert_eq!(
            (refused(&report["limits"]), refused(&live["limits"]) > 0),
            (refused(&live["limits"]), true),
            "{name}"
        );
    }
}

#[test]
fn it_says_who_would_be_refused_and_what_rate_would_spare_them() {
    let site = Site::prepare(Upstream::start(), &one_limit("rate = '10/min'"), &[]);
    let peak = |caller: u32| match caller {
        0 => 100,
        1..10 => 20,
        _ => 3,
    };
    let lines = (0..1000).flat_map(|caller| {
        (0..peak(caller)).map(move |sent| {
            combined(
                &format!("10.0.{}.{}", caller / 256, caller % 256),
                caller + sent / 4,
            )
        })
    });
    site.write("access.log", lines.collect::<String>());
    let report = replay(&site, &["access.log"]);
    let limit = &report["limits"][0];
    assert_eq!(
        ["refused", "callers", "callers_refused"].map(|name| limit[name].as_u64().unwrap()),
        [180, 1000, 10]
    );
    assert_eq!(
        (&limit["spares_99"], &limit["spares_99_9"]),
        (&json!("3/min"), &json!("20/min"))
    );
    assert_eq!(
        (&limit["most_refused"][0], &limit["peaks"][0]),
        (
            &json!({ "caller": ["10.0.0.0"], "refused": 90 }),
            &json!({ "from": 3, "to": 4, "callers": 990 })
        )
    );
    assert_eq!(report["from"], "2027-01-02T09:00:00Z");
    let text = output(
        site.command(&["replay"])
            .stdin(std::fs::File::open(site.path("access.log")).unwrap()),
    );
    [
        "3,250 requests",
        "from 10 (1.00%) of 1,000 callers",
        "hold no credentials",
    ]
    .iter()
    .for_each(|part| assert_has(&text, part));
}

#[test]
fn every_format_order_and_packing_gives_the_same_verdicts() {
    let site = Site::prepare(
        Upstream::start(),
        &one_limit("rate = '2/min'\nwhen = { header = 'user-agent', contains = 'gptbot' }"),
        &[],
    );
    let seconds = || (0..6000).map(|index| index * 10 / 3);
    let caddy = |second| {
        let request = json!({ "remote_ip": "10.0.0.1", "method": "GET", "host": "a", "uri": "/a", "headers": { "User-Agent": ["GPTBot"] } });
        format!(
            "{}\n",
            json!({ "ts": 1_798_880_400.0 + f64::from(second), "request": request, "status": 200 })
        )
    };
    let nginx: Vec<_> = seconds()
        .map(|second| combined("10.0.0.1", second))
        .collect();
    let mut shuffled = nginx.clone();
    shuffled.chunks_mut(9).for_each(|lines| lines.reverse());
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    packed.write_all(nginx[..3000].concat().as_bytes()).unwrap();
    site.write("old.gz", packed.finish().unwrap());
    site.write("new", nginx[3000..].concat());
    site.write("nginx", nginx.concat());
    site.write(
        "shuffled",
        format!("\u{feff}{}", shuffled.concat().replace('\n', "\r\n\r\n")),
    );
    site.write(
        "apache",
        nginx
            .iter()
            .map(|line| format!("example.com:443 {line}"))
            .collect::<String>(),
    );
    site.write("caddy", seconds().map(caddy).collect::<String>());
    for logs in [
        &["nginx"][..],
        &["shuffled"],
        &["apache"],
        &["caddy"],
        &["new", "old.gz"],
    ] {
        let report = replay(&site, logs);
        assert_eq!(
            ["requests", "refused", "unreadable"].map(|name| report[name].as_u64().unwrap()),
            [6000, 6000 - 2 * 334, 0],
            "{logs:?}"
        );
    }
}

#[test]
fn unreadable_lines_are_counted_and_a_log_of_nothing_else_is_an_error() {
    let site = Site::prepare(Upstream::start(), &one_limit("rate = '2/min'"), &[]);
    let noise =
        b"10.0.0.1 - - [02/Jan/2027:10:00:00 +0100] \"\\x16\\x03\" 400 0\n\xff\x1b[2J\n{}\n";
    site.write(
        "mixed",
        [
            combined("10.0.0.1", 0).as_bytes(),
            noise,
            &vec![b'x'; 3 << 20],
            b"\n",
            combined("::1", 1).trim().as_bytes(),
        ]
        .concat(),
    );
    let report = replay(&site, &["mixed"]);
    assert_eq!(
        (&report["requests"], &report["unreadable"]),
        (&json!(2), &json!(4))
    );
    assert_has(report["first_unreadable"].as_str().unwrap(), "mixed:2: ");
    site.write("long", combined("10.0.0.1", 0).repeat(20_000) + "noise");
    assert_has(
        replay(&site, &["long"])["first_unreadable"]
            .as_str()
            .unwrap(),
        "long:20001: ",
    );
    assert_has(
        &report["caveats"].to_string(),
        "list them in `trusted_proxies`",
    );
    let line = combined("10.0.0.1", 0);
    let utf16 = line.encode_utf16().flat_map(u16::to_le_bytes);
    for (log, cause) in [
        (noise.into(), "noise:1: its request has no HTTP method"),
        (line.repeat(3).replace('\n', "\r").into(), "with CR alone"),
        (utf16.collect(), "UTF-16"),
        (
            line.replace("Jan", "Foo").into(),
            "its time is in no known format",
        ),
        (
            combined("203.0.113.5, 10.0.0.1", 0).into(),
            "`trusted_proxies`",
        ),
        (b"10.0.0.1 GET /".into(), "give --log-format"),
        (vec![b'x'; 3 << 20], "longer than 1 MiB"),
        (
            b"2027/01/02 09:00:00 [error] 7#7: failed".into(),
            "give an access log",
        ),
    ] {
        site.write("noise", log);
        let error = failure(&site, &["noise"]);
        assert_has(&error, cause);
        assert_eq!(error.contains("UTF-8"), cause == "UTF-16", "{error}");
    }
}

#[test]
fn a_log_format_that_does_not_fit_says_where_and_quotes_no_credential() {
    let site = Site::prepare(Upstream::start(), &one_limit("rate = '2/min'"), &[]);
    site.write("log", "s3cret ::1 1798880400.000 \"GET / HTTP/1.1\" OK");
    let error = |format| failure(&site, &["--log-format", format, "log"]);
    let mismatch = error(r#"$http_x_api_key $remote_addr $msec "$request" $status"#);
    assert_has(
        &mismatch,
        "log:1: it stops matching --log-format at `\" $status`",
    );
    assert!(!mismatch.contains("s3cret"), "{mismatch}");
    assert_has(&error("$remote_addr $request"), "it lacks the time");
    assert_has(&error("@absent"), "cannot read absent");
}

#[test]
fn requests_to_aws_and_envoy_count_when_they_began() {
    let file = one_limit("rate = '1/10s'\nunless.header = 'x-internal'");
    let site = Site::prepare(Upstream::start(), &file, &[]);
    // All three begin within three seconds, and end 20 seconds apart.
    let log = |line: &dyn Fn(&str, &str) -> String| {
        let time = |second| format!("2027-01-02T09:00:{second:02}.100000Z");
        let lines = (0..3).map(|index| line(&time(index), &time(20 * index + 1)) + "\n");
        lines.collect::<String>()
    };
    let aws = r#"203.0.113.5:4000 10.0.0.9:80 0.0 1.0 0.0 200 200 9 9 "GET https://a.test:443/ HTTP/1.1" "curl" - -"#;
    let envoy =
        r#""GET / HTTP/2" 200 - 0 9 1000 999 "203.0.113.5" "curl" "id" "a.test" "10.0.0.9:80""#;
    site.write(
        "alb",
        log(&|start, end| {
            format!(
                r#"https {end} app/lb/1 {aws} arn:tg "Root=1" "a.test" "-" 0 {start} "forward""#
            )
        }),
    );
    site.write("classic", log(&|start, _| format!("{start} lb {aws}")));
    site.write("envoy", log(&|start, _| format!("[{start}] {envoy}")));
    for name in ["alb", "classic", "envoy"] {
        let report = replay(&site, &[name]);
        let expected = json!([{ "caller": ["203.0.113.5"], "refused": 2 }]);
        assert_eq!(report["limits"][0]["most_refused"], expected, "{name}");
        let caveats = report["caveats"].to_string();
        assert_has(&caveats, "headers that no line has: x-internal.");
        assert_eq!(caveats.contains("they can forge"), name == "envoy");
    }
}

#[test]
fn it_says_whom_a_file_would_have_banned() {
    let file = one_limit("rate = '2/min'\nban = { after = 5, for = '2min' }");
    let every_second = (0..600).map(|second| combined("192.0.2.1", second));
    let patient = (0..20).map(|turn| combined("192.0.2.2", 30 * turn));
    let logs = [
        ("a.log", every_second.collect::<String>()),
        ("b.log", patient.collect()),
    ];
    let logs = logs.each_ref().map(|(name, text)| (*name, text.as_str()));
    let site = Site::prepare(Upstream::start(), &file, &logs);
    let limit = &replay(&site, &["a.log", "b.log"])["limits"][0];
    assert_eq!(
        (&limit["bans"], &limit["callers_banned"]),
        (&json!(3), &json!(1))
    );
    assert_eq!(
        limit["most_banned"],
        json!([{ "caller": ["192.0.2.1"], "bans": 3, "first": "2027-01-02T09:00:07Z", "longest": 480 }])
    );
    let text = output(site.command(&["replay"]).arg(site.path("a.log")));
    assert_has(&text, "Banned: 1 caller, in 3 bans");
}

/// A request from one address, so many seconds after 10:00.
fn logged(second: u32, target: &str, status: &str) -> String {
    combined("203.0.113.5", second)
        .replace(r#"/a?b=\"c"#, target)
        .replace("\" 200 ", &format!("\" {status} "))
}

/// The report on `log`, whose first limit has these keys.
fn report_on(limit: &str, log: &str, options: &[&str]) -> Value {
    // A limit by a value that callers choose needs one by address beside it.
    let file = format!(
        "[limits.limit]\n{limit}
         [limits.roomy]\nrate = '1000/s'
         [[routes]]\npaths = '/**'\nlimits = ['limit', 'roomy']"
    );
    let site = Site::prepare(Upstream::start(), &file, &[("log", log)]);
    replay(&site, &[options, &["log"]].concat())
}

#[test]
fn a_line_with_a_stray_date_changes_no_other_verdict() {
    let steady: String = (0..50).map(|turn| logged(60 * turn, "/", "200")).collect();
    let burst = logged(7200, "/", "200").repeat(6);
    let strays = ["1970", "2200"].map(|year| logged(0, "/", "200").replace("2027", year));
    let log = steady + &strays.concat() + &burst;
    for limit in ["rate = '5/min'", "rate = '5/min'\nalgorithm = 'smooth'"] {
        assert_eq!(report_on(limit, &log, &[])["refused"], 1, "{limit}");
    }
    let hourly = report_on("rate = '49/h'\nalgorithm = 'calendar'", &log, &[]);
    assert_eq!(hourly["refused"], 1);
}

#[test]
fn the_advised_rate_covers_real_costs_and_leaves_room_for_a_refunded_request() {
    let costly = json!({
        "time": "2027-01-02T11:00:01.000Z", "address": "203.0.113.5", "method": "GET",
        "host": "a", "path": "/", "status": 200, "costs": { "x-cost": "60" },
    });
    let costly = format!("{costly}\n").repeat(5);
    let logins = logged(0, "/", "401").repeat(5) + &logged(1, "/", "200").repeat(3);
    let unanswered = logged(0, "/", "-").repeat(7);
    for (key, log, peak, bar) in [
        ("cost_header = 'x-cost'", &costly, 300, 512),
        ("count_status = [401]", &logins, 6, 8),
        ("refund_status = [200]", &logins, 6, 8),
        ("count_status = [401]", &unanswered, 7, 8),
    ] {
        let at = |rate: &str| report_on(&format!("rate = '{rate}'\n{key}"), log, &[]);
        let advised = format!("{peak}/min");
        let limit = &at("5/min")["limits"][0];
        assert_ne!(limit["refused"], 0, "{key}");
        assert_eq!(limit["spares_99"], advised, "{key}");
        assert_eq!(limit["peaks"][0]["to"], bar, "{key}");
        assert_eq!(at(&advised)["refused"], 0, "{key}");
    }
}

#[test]
fn a_logged_query_or_cookie_tells_callers_apart_and_is_shown_as_a_hash() {
    let log = |line: &dyn Fn(&str) -> String| {
        let lines = ["hush1", "hush2", "Bob", "%62ob"].map(|value| line(value) + "\n");
        lines.concat()
    };
    let nginx = log(&|value| logged(0, &format!("/?sid={value}"), "200"));
    let caddy = log(&|value| {
        let request = json!({
            "remote_ip": "::1", "method": "GET", "uri": format!("/?sid={value}"),
            "headers": { "Cookie": ["a=1", format!("sid={value}")] },
        });
        json!({ "ts": 1.5, "request": request, "status": 200 }).to_string()
    });
    let custom = log(&|value| format!("::1 1.5 GET / sid={value}"));
    let format = |last| format!("--log-format=$remote_addr $msec $request_method $uri {last}");
    for (per, log, format) in [
        ("query:sid", &nginx, None),
        ("query:sid", &caddy, None),
        ("query:sid", &custom, Some(format("$args"))),
        ("cookie:sid", &caddy, None),
        ("cookie:sid", &custom, Some(format("$http_cookie"))),
    ] {
        let limit = format!("rate = '1/min'\nper = '{per}'");
        let report = report_on(&limit, log, format.as_deref().as_slice());
        let expected = json!([{ "caller": ["sha256:81b637d8fcd2c6da6359"], "refused": 1 }]);
        assert_eq!(report["limits"][0]["most_refused"], expected, "{per} {log}");
        assert_eq!(report["limits"][0]["callers"], 3);
        let text = report.to_string();
        assert!(
            !text.contains("hush") && !text.contains("by address"),
            "{text}"
        );
    }
    for when in ["query = 'sid'", "header = 'cookie'"] {
        let limit = format!("rate = '1/min'\nwhen = {{ {when}, contains = 'hush' }}");
        let report = report_on(&limit, &caddy, &[]);
        assert_eq!(report["limits"][0]["requests"], 2, "{when}");
    }
}

#[test]
fn it_says_which_values_a_log_lacks() {
    let foreign = logged(0, "/", "200");
    let own =
        r#"{"time":"2027-01-02T11:00:01Z","address":"::1","method":"GET","host":"a","path":"/"}"#;
    for (key, log, caveat) in [
        (
            "per = 'cookie:sid'",
            &*foreign,
            "has `cookie:sid`, so it counts by address",
        ),
        (
            "per = 'query:sid'",
            own,
            "has `query:sid`, so it counts by address",
        ),
        (
            "per = 'body:user'",
            &foreign,
            "finds its field only in the query",
        ),
        ("when.query = 'sid'", &foreign, "No line has a query"),
        ("when.query = 'sid'", own, "tidegate logs no query"),
        (
            "when.header = 'cookie'",
            own,
            "tidegate logs no query, cookie",
        ),
    ] {
        let report = report_on(&format!("rate = '1/min'\n{key}"), log, &[]);
        assert_has(&report["caveats"].to_string(), caveat);
    }
}

#[test]
fn a_key_in_a_logged_query_leaves_its_caller_anonymous() {
    let limit = "rate = '9/min'\nper = 'key'\nanonymous = '1/min'\nunless.query = 'free'";
    let file = format!("credentials.from = 'query:key'\n{}", one_limit(limit));
    let log = logged(0, "/?key=bob", "200").repeat(2);
    let site = Site::prepare(Upstream::start(), &file, &[("log", &log)]);
    assert_eq!(replay(&site, &["log"])["refused"], 1);
}

#[test]
fn an_unreadable_line_is_quoted_only_up_to_where_a_secret_may_begin() {
    let site = Site::prepare(Upstream::start(), &one_limit("rate = '2/min'"), &[]);
    for (line, shown) in [
        (
            logged(0, "/x?key=a s3cret", "200").replace("Jan", "Foo"),
            "GET /x\"...",
        ),
        ("::1 GET /x key=s3cret".into(), "GET /x key\"..."),
        (
            r#"{"request":{"headers":{"X-Api-Key":["s3cret"]}}}"#.into(),
            "request",
        ),
        (
            r#"{"RequestMethod":"GET","request_X-Api-Key":"s3cret"}"#.into(),
            "GET",
        ),
    ] {
        site.write("log", line);
        let error = failure(&site, &["log"]);
        assert_has(&error, shown);
        assert!(!error.contains("s3cret"), "{error}");
    }
    site.write("log", "s3cret ::1");
    let error = failure(
        &site,
        &[
            "--log-format",
            "$arg_key $remote_addr $msec $request",
            "log",
        ],
    );
    assert_has(&error, "stops matching");
    assert!(!error.contains("s3cret"), "{error}");
}
