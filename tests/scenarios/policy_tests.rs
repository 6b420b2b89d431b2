//! `[[tests]]`, which `check` runs.

use crate::support::*;
use crate::teams::{START, check, errors, folder};
use serde_json::{Value, json};
use std::net::TcpListener;

const POLICY: &str = "
server = { trusted_proxies = '10.0.0.1', deny = '192.0.2.66', state_dir = 'state' }
credentials.keys_file = 'keys.toml'
[limits]
api = { rate = '20/min', per = 'account', anonymous = '2/min', plans.pro = '50/min' }
monthly = { rate = '1000/month', algorithm = 'calendar' }
tools = { rate = '4/min', tools = 'export' }
tokens = { rate = '1000/min', unit = 'tokens' }
trial = { rate = '1/min', shadow = true }
[[routes]]
name = 'private'
paths = '/private'
require_credential = true
limits = 'monthly'
[[routes]]
paths = '/queue'
limits = 'api'
delay = '2min'
[[routes]]
paths = '/mcp'
limits = 'tools'
mcp = {}
[[routes]]
paths = '/v1/**'
limits = 'tokens'
[[routes]]
paths = '/trial'
limits = 'trial'
[[routes]]
name = 'api'
hosts = 'example.com'
paths = '/api/**'
limits = 'api'
";

fn with_tests(tests: &str) -> Site {
    folder(&[
        (
            "tidegate.toml",
            &format!("include = 'teams/*.toml'\n{START}{POLICY}"),
        ),
        ("teams/tests.toml", &format!("tests = [\n{tests}\n]")),
    ])
}

#[test]
fn a_test_sees_what_the_proxy_would_do() {
    let site = with_tests(
        r#"{ request = "GET https://example.com/api/items", route = "api", upstream = "default", passes = 2, status = 429 },
        { request = "GET https://example.com/api/items", headers.Authorization = "Bearer bob", passes = 20, refused_by = "api" },
        { request = "get https://example.com/api/items", caller = { account = 7, plan = "pro" }, passes = 50 },
        { request = "GET /api/items", route = "unmatched", passes = "unlimited" },
        { request = "GET /private", status = 401 },
        { request = "GET /private", caller.account = "a", passes = 1000 },
        { request = "GET /", from = "10.0.0.1", headers.X-Forwarded-For = "192.0.2.66", passes = 0, status = 403 },
        { request = "GET /", caller.account = "a", headers.X-Forwarded-For = "192.0.2.66", status = 200 },
        { request = "GET /queue", passes = 2 },
        { request = "GET /trial", passes = "unlimited" },
        { request = "POST /mcp", body = '{"id":1,"method":"tools/call","params":{"name":"export"}}', passes = 4, refused_by = "tools" },
        { request = "POST /v1/chat/completions", body = '{"model":"a","max_tokens":300}', passes = 3 },"#,
    );
    assert_has(&output(&mut check(&site)), "12 tests passed");
    assert!(!site.path("state").exists());
}

#[test]
fn a_failed_test_says_where_it_is_what_was_expected_and_what_happened() {
    let site = with_tests(
        "{ request = 'GET http://example.com/api?key=sesame', passes = 1 },
        { name = 'wrong host', request = 'GET /api', route = 'api', passes = 2 },
        { request = 'GET /private', passes = 5, refused_by = 'monthly', status = 429 },
        { request = 'GET /queue', passes = 'unlimited', upstream = 'other' },
        { request = 'GET /private', status = 401 },",
    );
    let expected = [
        r#"2: the test "GET http://example.com/api" failed: `passes` should be 1, but is 2 ("api" refused the next)"#,
        r#"3: the test "wrong host" failed: `route` should be "api", but is "unmatched""#,
        r#"3: the test "wrong host" failed: `passes` should be 2, but is "unlimited" (no limit counts it on the route "unmatched")"#,
        r#"4: the test "GET /private" failed: `passes` should be 5, but is 0 (the next got 401)"#,
        r#"4: the test "GET /private" failed: `refused_by` should be "monthly", but is none"#,
        r#"4: the test "GET /private" failed: `status` should be 429, but is 401"#,
        r#"5: the test "GET /queue" failed: `upstream` should be "other", but is "default""#,
        r#"5: the test "GET /queue" failed: `passes` should be "unlimited", but is 2 (`delay` held the next)"#,
    ];
    assert_eq!(
        errors(&mut check(&site)),
        expected.map(|rest| format!("teams/tests.toml:{rest}"))
    );

    let ran = check(&site).arg("--json").output().unwrap();
    let report: Value = serde_json::from_slice(&ran.stdout).unwrap();
    assert!(!ran.status.success() && report["ok"] == false);
    assert_eq!(report["tests"][4]["failures"], json!([]));
    assert_eq!(
        (
            &report["tests"][1]["line"],
            &report["tests"][1]["failures"][0]
        ),
        (
            &json!(3),
            &json!({ "key": "route", "expected": "\"api\"", "actual": "\"unmatched\"" })
        )
    );
}

#[test]
fn a_test_that_could_not_mean_anything_is_an_error() {
    for (test, cause) in [
        ("{ request = 'GET /' }", "expects nothing"),
        ("{ passes = 1 }", "add a request"),
        ("{ request = '/api', passes = 1 }", "a method and a URL"),
        (
            "{ request = 'GET /', passes = 10_000_001 }",
            "from 0 to 10000000",
        ),
        (
            "{ request = 'GET /', passes = 1, caller.plan = 'pro' }",
            "`account`",
        ),
        (
            "{ request = 'GET /', passes = 1, headers.A = \"a\\nb\" }",
            "a valid request",
        ),
    ] {
        let said = errors(&mut check(&with_tests(test)));
        assert!(said.len() == 1 && said[0].contains(cause), "{said:?}");
    }
}

#[test]
fn tests_connect_to_nothing() {
    let peer = TcpListener::bind("127.0.0.1:0").unwrap();
    peer.set_nonblocking(true).unwrap();
    let address = peer.local_addr().unwrap();
    let file = format!(
        "listeners = [{{ address = '127.0.0.1:0' }}]
        upstreams.default.servers = 'http://{address}'
        store = {{ url = 'redis://{address}', on_failure = 'refuse' }}
        server.deny.url = 'http://{address}/deny'
        credentials.introspect.url = 'http://{address}/introspect'
        credentials.jwt = {{ jwks = 'http://{address}/keys', issuer = 'a', audience = 'b' }}
        tests = [{{ request = 'GET /', headers.Authorization = 'Bearer eyJhbGciOiJSUzI1NiJ9.e30.AA', passes = 2 }}]
        {}",
        one_limit("rate = '9/min'\nper = 'account'\nanonymous = '2/min'")
    );
    let site = folder(&[("tidegate.toml", &file)]);
    assert_has(&output(&mut check(&site)), "1 test passed");
    assert!(peer.accept().is_err());
}

#[test]
fn a_file_that_only_decides_for_another_proxy_can_be_tested() {
    let file = "listeners = [{ address = '127.0.0.1:0', decide_for = 'nginx' }]
        server.trusted_proxies = '127.0.0.1'
        tests = [{ request = 'GET /', passes = 2, status = 429 }]\n";
    let site = folder(&[(
        "tidegate.toml",
        &(file.to_owned() + &one_limit("rate = '2/min'")),
    )]);
    assert_has(&output(&mut check(&site)), "1 test passed");
}

#[test]
fn no_test_stops_a_start_or_a_reload() {
    let tests = "tests = [{ request = 'GET /', passes = 1 }, { request.env = 'UNSET' }]\n";
    let site = Site::start(&(tests.to_owned() + &one_limit("rate = '5/min'")));
    site.reload(&(tests.to_owned() + &one_limit("rate = '6/min'")));
    assert_eq!(site.get("/").status_and_usage(), (200, 6, 5));
}

#[test]
fn no_test_sees_the_counts_bans_or_new_counters_of_another() {
    let call = |tool: usize| {
        let body =
            json!({ "id": 1, "method": "tools/call", "params": { "name": tool.to_string() } });
        format!("{{ request = 'POST /mcp', body = '{body}', passes = 2 }},\n")
    };
    let calls: String = (0..40).map(call).collect();
    let pages = "{ request = 'GET /', passes = 3 },\n".repeat(40);
    let file = format!(
        "{START}
        bounds.counters_per_caller = 16
        tests = [{calls}{pages}]
        limits.tools = {{ rate = '2/min', per = ['address', 'tool'] }}
        limits.pages = {{ rate = '3/min', ban = {{ after = 2, within = '1min', for = '5min' }} }}
        routes = [{{ paths = '/mcp', limits = 'tools', mcp = {{}} }}, {{ paths = '/', limits = 'pages' }}]"
    );
    let site = folder(&[("tidegate.toml", &file)]);
    assert_has(&output(&mut check(&site)), "80 tests passed");
}

#[test]
fn without_secrets_only_the_tests_that_need_one_are_left_out() {
    let file = |keys_file: &str, test: &str| {
        format!(
            "{START}credentials = {{ keys_file = {keys_file}, from = ['bearer', 'query:key'] }}
             limits.api = {{ rate = '5/min', per = 'account', anonymous = '1/min' }}
             routes = [{{ paths = '/**', limits = 'api' }}]
             [[tests]]
             {test}
             [[tests]]
             name.env = 'UNSET'
             request = 'GET /?page=2'
             passes = 1"
        )
    };
    let site = folder(&[]);
    let assert_left_out = |keys_file: &str, test: &str, cause: &str| {
        site.write("tidegate.toml", file(keys_file, test));
        let said = output(check(&site).arg("--no-secrets"));
        assert_has(&said, "1 test passed");
        assert_has(
            &said,
            &format!("tidegate.toml:6: this test is not run, since it {cause}"),
        );
    };
    for keys_file in ["'absent'", "{ env = 'UNSET' }", "{ file.env = 'UNSET' }"] {
        for request in [
            "'GET /?key=abc'",
            "'GET /'\nheaders.Authorization = 'Bearer abc'",
        ] {
            let test = format!("passes = 5\nrequest = {request}");
            assert_left_out(keys_file, &test, "may need `keys_file`");
        }
    }
    for keys in [
        "caller.account.env = 'UNSET'",
        "caller = { account = 'a', app.env = 'UNSET' }",
        "caller = { account = 'a', plan.env = 'UNSET' }",
        "caller = { account = 'a', claims.org.env = 'UNSET' }",
        "route.env = 'UNSET'",
        "status.env = 'UNSET'",
        "upstream_status.env = 'UNSET'",
    ] {
        let test = format!("request = 'GET /'\npasses = 9\n{keys}");
        assert_left_out("'absent'", &test, "needs that variable");
    }
    site.write(
        "tidegate.toml",
        file("'absent'", "request = 'GET /?key=abc'"),
    );
    assert_has(
        &errors(check(&site).arg("--no-secrets"))[0],
        "expects nothing",
    );
}
