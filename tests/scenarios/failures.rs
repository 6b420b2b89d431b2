//! "Why did I get that 502?": the access log, `tidegate why`, the metrics and the status API answer.

use crate::support::*;
use rustix::process::Signal;
use serde_json::{Value, json};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

const ID_HEADER: &str = "x-tidegate-request-id";
const LOG: &str = "server.access_log = 'access.log'\nserver.access_log_requests = 'refused'\n";

/// Goes wrong in the way that the path names.
fn faulty_upstream() -> Upstream {
    const PART: &str = "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\npart";
    Upstream::responding(|request, connection| {
        let (bytes, pause) = match request.target().split('?').next().unwrap() {
            "/closed" => ("", 0),
            "/bad_response" => ("not HTTP at all\r\n\r\n", 0),
            "/response_timeout" => ("", 3000),
            "/upstream_status" => ("HTTP/1.1 502 No\r\nConnection: close\r\n\r\n", 0),
            "/body_cut" => (PART, 100),
            "/body_timeout" => (PART, 3000),
            _ => ("HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n", 0),
        };
        connection.write(bytes);
        sleep(pause);
        false
    })
}

fn log_lines(site: &Site) -> Vec<Value> {
    let text = std::fs::read_to_string(site.path("access.log")).unwrap();
    let lines = text.lines().map(serde_json::from_str);
    lines.filter_map(Result::ok).collect()
}

/// Checks that the log and `why` both have these members, and gives what `why` says.
#[track_caller]
fn assert_explained(site: &Site, id: &str, expected: &Value) -> Value {
    let line = eventually("the log line", || {
        let mut lines = log_lines(site).into_iter();
        lines.find(|line| line["request_id"] == id)
    });
    let why = site.ask_json(&["why", id]);
    for (name, value) in expected.as_object().unwrap() {
        assert_eq!(&line[name], value, "{name} in {line}");
        assert_eq!(&why[name], value, "{name} in {why}");
    }
    assert_eq!(why["verdict"], "failed");
    why
}

/// The id in the head of the response, which need not be whole.
fn id_through_curl(site: &Site, protocol: &str, target: &str, header: &str) -> String {
    let format = format!("%header{{{header}}}");
    let words = ["curl", "-s", protocol, "-o", "/dev/null", "-w", &format];
    let result = tool(&words).arg(site.url(target)).output().unwrap();
    String::from_utf8(result.stdout).unwrap()
}

fn servers(site: &Site) -> Value {
    let status = site.admin(&get("/api/status").bearer(TOKEN)).json();
    status["upstreams"][0]["servers"].clone()
}

#[test]
fn each_way_in_which_an_upstream_fails_has_its_cause_and_server_over_both_protocols() {
    let file = format!(
        "{LOG}upstreams.default.timeouts = {{ response = '700ms', idle = '700ms' }}
         routes = [{{ name = 'bodies', paths = '/body_*', request_id_header = 'X-Id' }},
                   {{ name = 'heads', paths = '/**' }}]"
    );
    let site = Site::before(faulty_upstream(), &file);
    let server = site.upstream.address.to_string();
    let cases = [
        ("closed", 502, ID_HEADER),
        ("bad_response", 502, ID_HEADER),
        ("response_timeout", 504, ID_HEADER),
        ("upstream_status", 502, ID_HEADER),
        ("body_cut", 200, "x-id"),
        ("body_timeout", 200, "x-id"),
    ];
    assert_eq!(site.get("/fine").header(ID_HEADER), None);
    at_once(cases.len(), |index| {
        let (cause, status, header) = cases[index];
        for protocol in ["--http1.1", "--http2-prior-knowledge"] {
            let id = id_through_curl(&site, protocol, &format!("/{cause}?key=secret"), header);
            let expected = json!({
                "cause": cause, "status": status, "upstream": "default", "server": server,
                "method": "GET", "path": format!("/{cause}"), "tried": null,
            });
            let why = assert_explained(&site, &id, &expected);
            let subject = format!("the server {server} of the upstream default");
            assert_has(why["reason"].as_str().unwrap(), &subject);
        }
        let series = format!("upstream_failures_total{{upstream=\"default\",cause=\"{cause}\"}}");
        assert_eq!(site.metric(&series), 2);
    });
    for (series, count) in [
        (r#"responses_total{route="heads",status="5xx"}"#, 8),
        (r#"responses_total{route="heads",status="2xx"}"#, 1),
        (r#"responses_total{route="bodies",status="2xx"}"#, 4),
        (r#"upstream_response_seconds_count{upstream="default"}"#, 7),
        ("upstream_seconds_count", 7),
        ("upstream_errors_total", 10),
    ] {
        assert_eq!(site.metric(series), count, "{series}");
    }
    assert_eq!(servers(&site)[0]["recent_errors"], 12);
    let lines = log_lines(&site);
    assert_eq!(lines.len(), 12);
    assert!(!format!("{lines:?}{}", site.process().log()).contains("secret"));
}

#[test]
fn a_failure_names_the_servers_that_were_tried_before() {
    let dead = [free_port(), free_port()].map(|port| format!("127.0.0.1:{port}"));
    let [first, second] = &dead;
    let site = Site::start(&format!(
        "{LOG}upstreams.default.servers = ['http://{first}', 'http://{second}']
         upstreams.default.health = {{ path = '/', every = '100ms' }}"
    ));
    eventually("both checks to fail", || {
        let is_unhealthy = |index: usize| servers(&site)[index]["healthy"] == false;
        (is_unhealthy(0) && is_unhealthy(1)).then_some(())
    });
    let response = site.get("/");
    let id = response.header(ID_HEADER).unwrap();
    assert_eq!(response.json()["request_id"], id);
    let expected = json!({
        "cause": "connect_refused", "status": 502, "server": second, "no_healthy_server": true,
        "tried": [{ "server": first, "cause": "connect_refused" }],
    });
    assert_explained(&site, id, &expected);
    let text = site.ask(&["why", id]);
    assert!(text.starts_with("failed "), "{text}");
    assert_has(
        &text,
        &format!(
            "the server {second} of the upstream default refused the connection; before that, \
             {first} refused the connection; no server was passing its health check; the caller got 502"
        ),
    );
}

/// A listener whose queue is full, so that the kernel answers no more connections.
fn full_listener() -> (SocketAddr, impl Sized) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    rustix::net::listen(&listener, 0).unwrap();
    let address = listener.local_addr().unwrap();
    let connect = |_| TcpStream::connect_timeout(&address, Duration::from_millis(200)).ok();
    let queued: Vec<_> = (0..8).map_while(connect).collect();
    (address, (listener, queued))
}

#[test]
fn each_way_in_which_a_connection_fails_has_its_cause() {
    let (full, _held) = full_listener();
    let not_tls = TcpListener::bind("127.0.0.1:0").unwrap();
    let not_tls_address = not_tls.local_addr().unwrap();
    std::thread::spawn(move || not_tls.incoming().for_each(drop));
    let site = Site::start(LOG);
    let missing = site.path("missing.sock");
    for (server, cause, status) in [
        (format!("http://{full}"), "connect_timeout", 504),
        (format!("https://{not_tls_address}"), "tls_failed", 502),
        (format!("unix:{}", missing.display()), "connect_failed", 502),
    ] {
        site.reload(&format!(
            "{LOG}upstreams.default = {{ servers = '{server}', timeouts.connect = '500ms' }}"
        ));
        let response = site.get("/");
        let expected = json!({ "cause": cause, "status": status });
        let why = assert_explained(&site, response.header(ID_HEADER).unwrap(), &expected);
        assert!(server.ends_with(why["server"].as_str().unwrap()), "{why}");
    }
}

#[test]
fn a_5xx_of_tidegates_own_has_its_cause() {
    let down = free_port();
    let site = Site::start(&format!(
        "{LOG}credentials.introspect.url = 'http://127.0.0.1:{down}/'
         store = {{ url = 'redis://127.0.0.1:{down}', on_failure = 'refuse' }}
         bounds.inspected_per_address = '64KiB'
         limits.shared.rate = '9/h'
         replies.closed.status = 503
         routes = [{{ paths = '/counted', limits = 'shared' }},
                   {{ paths = '/guarded', require_credential = true }},
                   {{ paths = '/mcp', mcp.max_body = '64KiB' }},
                   {{ paths = '/closed', reply = 'closed' }}]"
    ));
    for (request, cause, status) in [
        (get("/counted"), "store_down", 503),
        (Request::new("HEAD", "/counted"), "store_down", 503),
        (get("/guarded").bearer("a-token"), "identity_down", 503),
        (
            Request::new("CONNECT", "localhost:1"),
            "not_implemented",
            501,
        ),
    ] {
        let response = site.send(&request);
        let expected = json!({ "cause": cause, "status": status, "server": null });
        assert_explained(&site, response.header(ID_HEADER).unwrap(), &expected);
    }

    let unfinished = "POST /mcp HTTP/1.1\r\nHost: a\r\nContent-Length: 60000\r\n\r\n";
    let mut holder = site.connect();
    holder.write(unfinished).write(" ".repeat(59_000));
    eventually("the first body to be held", || {
        (site.metric("held_bytes") > 50_000).then_some(())
    });
    let response = site.send(&post("/mcp", " ".repeat(60_000)));
    let expected = json!({ "cause": "bound", "bound": "inspected_per_address", "status": 503 });
    assert_explained(&site, response.header(ID_HEADER).unwrap(), &expected);

    let response = site.get("/closed");
    let why = site.ask_json(&["why", response.header(ID_HEADER).unwrap()]);
    assert_eq!(why["verdict"], "refused");
    eventually("the reply's line", || {
        let mut lines = log_lines(&site).into_iter();
        lines.find(|line| line["cause"] == "custom_reply")
    });
}

#[test]
fn a_key_that_cannot_be_looked_up_yet_and_a_faulty_check_have_their_causes() {
    let site = Site::start(&format!(
        "{LOG}listeners = [{{ address = '127.0.0.1:0' }}, {{ address = '127.0.0.1:0', decide_for = 'caddy' }}]
         server.trusted_proxies = ['127.0.0.1']
         credentials.keys_file = {{ url = 'http://127.0.0.1:{}/' }}
         routes = [{{ paths = '/**', require_credential = true }}]",
        free_port()
    ));
    for (listener, cause, status) in [(0, "keys_not_loaded", 503), (1, "bad_check", 500)] {
        let mut client = Client::connect(site.listener(listener), None);
        let response = client.send(&get("/").bearer("bob"));
        let expected = json!({ "cause": cause, "status": status });
        assert_explained(&site, response.header(ID_HEADER).unwrap(), &expected);
    }
}

#[test]
fn a_request_that_outlasts_the_grace_gets_503_and_is_logged() {
    let mut site = Site::start(&format!(
        "{LOG}server.shutdown.grace = '300ms'
         limits.slow.rate = '1/20s'
         routes = [{{ paths = '/mcp', mcp = {{}} }}, {{ paths = '/held', limits = 'slow', delay = '25s' }}]"
    ));
    assert_eq!(site.get("/held").status, 200);
    site.upstream.take();
    let unfinished = b"POST /mcp HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{".to_vec();
    let forwarded = get("/").header("Test-Delay", 20_000).bytes();
    let clients = [unfinished, get("/held").bytes(), forwarded].map(|request| {
        let mut client = site.connect();
        client.write(request);
        client
    });
    eventually("the upstream to get it", || site.upstream.take().pop());
    site.process().signal(Signal::TERM);
    let bodies = clients.map(|mut client| client.response().json());
    site.wait();
    let lines = log_lines(&site);
    for body in bodies {
        assert_eq!(body["status"], 503);
        let line = lines
            .iter()
            .find(|line| line["request_id"] == body["request_id"]);
        assert_eq!(line.unwrap()["cause"], "shutdown");
    }
}

#[test]
fn why_knows_a_failure_by_the_id_that_the_upstream_gave() {
    let site = Site::start(&format!("{LOG}defaults.request_id_header = 'X-Id'"));
    let request = get("/").header("Test-Status", 500);
    let response = site.send(&request.header("Test-Header", "X-Id: theirs"));
    assert_eq!(response.header(ID_HEADER), None);
    assert_explained(&site, "theirs", &json!({ "status": 500 }));
}

#[test]
fn a_server_without_a_health_check_is_never_called_healthy() {
    let file = "upstreams.default.timeouts.response = '200ms'";
    let site = Site::before(faulty_upstream(), file);
    let address = site.upstream.address.to_string();
    assert_eq!(
        servers(&site),
        json!([{ "address": address, "healthy": null, "recent_errors": 0, "last_error": null }])
    );
    assert_eq!(site.get("/response_timeout").status, 504);
    let hung = &servers(&site)[0];
    assert_eq!(hung["healthy"], Value::Null);
    assert_eq!(hung["recent_errors"], 1);
    let last = &hung["last_error"];
    assert_eq!(
        last["cause"],
        "it did not respond within `timeouts.response`"
    );
    last["time"]
        .as_str()
        .unwrap()
        .parse::<jiff::Timestamp>()
        .unwrap();

    site.upstream.stop();
    assert_eq!(site.get("/").status, 502);
    let dead = &servers(&site)[0];
    assert_eq!(dead["healthy"], false);
    assert_eq!(dead["recent_errors"], 2);
    assert_eq!(dead["last_error"]["cause"], "it refused the connection");
}

#[test]
fn a_held_request_that_a_bound_or_a_shutdown_ends_is_logged_once() {
    let mut site = Site::start(&format!(
        "server.access_log = 'access.log'
         server.shutdown.grace = '100ms'
         bounds = {{ connections = 3, connections_per_address = 3 }}
         {}delay = '4min'",
        one_limit("rate = '1/min'")
    ));
    assert_eq!(site.get("/first").status, 200);
    site.wait_for_metric("connections", 0);
    // One waits for the allowance, and the others for their turn.
    let mut clients = [site.connect(), site.connect(), site.connect()];
    for client in &mut clients {
        client.write(get("/held").bytes());
    }
    sleep(500);
    // The newcomer's connection takes the place of one of them.
    assert_eq!(site.send(&get("/other").from("127.0.0.2")).status, 200);
    site.stop();
    for client in &mut clients {
        assert_eq!(client.response().status, 503);
    }
    let log = std::fs::read_to_string(site.path("access.log")).unwrap();
    let held = log.lines().filter(|line| line.contains("/held"));
    let lines: Vec<Value> = held
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    let causes: Vec<_> = lines.iter().map(|line| &line["cause"]).collect();
    assert_eq!(causes, ["bound", "shutdown", "shutdown"], "{log}");
    for line in lines {
        assert!(line["status"] == 503 && line["limit"].is_null(), "{line}");
    }
}
