//! `replay` on the logs that real servers write.

use crate::replay::replay;
use crate::support::front::Front;
use crate::support::*;
use serde_json::{Value, json};

/// It has what each server must escape, and what could pass for a separator.
const AGENT: &str = r#"Bot "é" \ [1.0], 192.0.2.9"#;
/// The callers, and how many requests each sends.
const SENT: [(&str, usize); 3] = [("127.0.0.2", 4), ("127.0.0.3", 3), ("127.0.0.4", 2)];
/// A trusted proxy, which sends the requests of [`FORWARDED`].
const PROXY: &str = "127.0.0.9";
const FORWARDED: &str = "203.0.113.5";
const TOTAL: usize = 14;

/// `all` counts every request. `agent` and `host` count those in which that header was read.
fn site() -> Site {
    let file = format!(
        "server.trusted_proxies = ['{PROXY}']
         limits.all.rate = '1/h'
         limits.agent = {{ rate = '99/h', when = {{ header = 'user-agent', contains = '{AGENT}' }} }}
         limits.host.rate = '99/h'
         routes = [
             {{ name = 'host', paths = '/api/*', hosts = 'a.test', limits = ['all', 'agent', 'host'] }},
             {{ name = 'any', paths = '/api/*', limits = ['all', 'agent'] }},
         ]"
    );
    Site::prepare(Upstream::start(), &file, &[])
}

/// Sends every caller's requests, and expects this status.
fn send_all(front: &Front, status: u16) {
    let request = get("/api/item?a=1")
        .header("Host", "a.test")
        .header("User-Agent", AGENT);
    let direct = SENT.map(|(caller, times)| (request.clone().from(caller), times));
    let forwarded = request.from(PROXY).header("X-Forwarded-For", FORWARDED);
    for (request, times) in direct.into_iter().chain([(forwarded, 5)]) {
        let mut client = Client::connect(front.address, request.source);
        for _ in 0..times {
            assert_eq!(client.send(&request).status, status);
        }
    }
}

/// Waits until the log has every request, and replays it.
fn replay_log(site: &Site, options: &[&str], read: impl Fn() -> String) -> Value {
    let log = eventually("the log", || {
        let log = read();
        let requests = log.lines().filter(|line| !line.contains("http.log.error"));
        let logged = requests.filter(|line| line.contains("/api/item")).count();
        (logged == TOTAL).then_some(log)
    });
    site.write("replayed.log", &log);
    let report = replay(site, &[options, &["replayed.log"]].concat());
    assert_eq!(report["first_unreadable"], Value::Null);
    // The others are the requests that waited for the server to start.
    assert_eq!(
        report["requests"],
        TOTAL + log.matches("/ready").count(),
        "{log}"
    );
    report
}

fn replay_file(site: &Site, options: &[&str], name: &str) -> Value {
    replay_log(site, options, || {
        std::fs::read_to_string(site.path(name)).unwrap()
    })
}

/// `logged` has those of `forwarded`, `agent` and `host` that the format has.
#[track_caller]
fn assert_sent(report: &Value, logged: &[&str]) {
    let limit = |name: &str| {
        let mut limits = report["limits"].as_array().unwrap().iter();
        limits.find(|limit| limit["name"] == name).unwrap()
    };
    let busiest = if logged.contains(&"forwarded") {
        FORWARDED
    } else {
        PROXY
    };
    let callers = [(busiest, 5)].into_iter().chain(SENT);
    let refused = callers.map(|(caller, sent)| json!({ "caller": [caller], "refused": sent - 1 }));
    assert_eq!(limit("all")["most_refused"], refused.collect::<Value>());
    for name in ["agent", "host"] {
        let expected = if logged.contains(&name) { TOTAL } else { 0 };
        assert_eq!(limit(name)["requests"], expected, "{name}");
    }
    let from: jiff::Timestamp = report["from"].as_str().unwrap().parse().unwrap();
    assert!(
        jiff::Timestamp::now().duration_since(from).as_secs().abs() < 600,
        "{from}"
    );
}

#[test]
fn nginx_logs_give_what_was_sent() {
    let directives = [
        r#"log_format main '$remote_addr - $remote_user [$time_local] "$request" '
                           '$status $body_bytes_sent "$http_referer" '
                           '"$http_user_agent" "$http_x_forwarded_for"';"#,
        r#"log_format json escape=json '{"at":"$time_iso8601","ip":"$remote_addr",'
               '"for":"$http_x_forwarded_for","user":"$remote_user","method":"$request_method",'
               '"url":"$scheme://$host$request_uri","status":$status,"agent":"$http_user_agent"}';"#,
        r#"log_format bare escape=none "$server_addr $proxy_add_x_forwarded_for $time_local "
               "$http_host $request $http_user_agent $status $request_time";"#,
        r"log_format tabs '$msec\t$http_x_forwarded_for\t$remote_addr:$remote_port\t$host\t'
               '$request_method\t$uri$is_args$args\t$http_user_agent\t$upstream_addr';",
    ];
    let names = ["main", "json", "bare", "tabs"];
    let site = site();
    let port = free_port();
    let access_log = |name| format!("access_log {} {name};", site.path(name).display());
    let settings = format!(
        "{} server {{ listen 127.0.0.1:{port}; {} {} return 200; }}",
        directives.join("\n"),
        access_log("combined"),
        names.map(access_log).concat()
    );
    let front = Front::launch("nginx", tool(&["nginx"]), port, &settings);
    send_all(&front, 200);
    assert_sent(&replay_file(&site, &[], "combined"), &["agent"]);
    assert_sent(&replay_file(&site, &[], "main"), &["agent", "forwarded"]);
    for (name, directive) in names.into_iter().zip(directives).skip(1) {
        site.write("format.conf", directive);
        for format in [directive, "@format.conf"] {
            let report = replay_file(&site, &["--log-format", format], name);
            assert_sent(&report, &["agent", "forwarded", "host"]);
        }
    }
}

#[test]
fn haproxy_logs_give_what_was_sent() {
    let site = site();
    for format in ["raw", "rfc3164", "rfc5424"] {
        let port = free_port();
        let settings = format!(
            "frontend web
               bind 127.0.0.1:{port}
               mode http
               timeout client 30s
               log stdout format {format} local0
               option httplog
               option dontlognull
               capture request header User-Agent len 60
               http-request return status 200"
        );
        let mut command = tool(&["haproxy"]);
        command.env("TZ", "UTC");
        let front = Front::launch("haproxy", command, port, &settings);
        send_all(&front, 200);
        let report = replay_log(&site, &[], || front.process.log());
        assert_sent(&report, &[]);
        assert_has(&report["caveats"].to_string(), "taken as UTC");
    }
}

#[test]
#[ignore = "it needs Caddy; `make test-proxies` runs it"]
fn caddy_logs_give_what_was_sent_and_errors_are_not_requests() {
    let site = site();
    for format in [
        "json",
        "console",
        "json {\ntime_format unix_milli_float\nduration_format string\n}",
        "json {\ntime_format unix_nano\nduration_format nano\n}",
        "json {\ntime_format iso8601\n}",
        "json {\ntime_format rfc3339\n}",
        "json {\ntime_format rfc3339_nano\n}",
        "json {\ntime_format wall\n}",
        "json {\ntime_format wall_milli\n}",
        "json {\ntime_format wall_nano\n}",
        "json {\ntime_format common_log\n}",
    ] {
        let port = free_port();
        let settings =
            format!("http://:{port} {{\nlog {{\nformat {format}\n}}\nerror /api/* 502\n}}");
        let front = Front::launch("caddy", tool(&["caddy"]), port, &settings);
        send_all(&front, 502);
        let report = replay_log(&site, &[], || front.process.log());
        assert_sent(&report, &["agent", "forwarded", "host"]);
        assert_has(&front.process.log(), "http.log.error");
        assert!(report["skipped"].as_u64().unwrap() >= TOTAL as u64);
    }
}

#[test]
#[ignore = "it needs Traefik; `make test-proxies` runs it"]
fn traefik_logs_give_what_was_sent() {
    let site = site();
    let routes = json!({ "http": {
        "routers": { "all": { "rule": "PathPrefix(`/`)", "service": "app" } },
        "services": { "app": { "loadBalancer": { "servers": [{ "url": site.upstream.url() }] } } },
    }});
    for (format, logged) in [
        ("common", &["forwarded"][..]),
        ("json", &["agent", "forwarded", "host"]),
    ] {
        let mut command = tool(&["traefik"]);
        command.arg(format!("--log.format={format}"));
        command.arg(format!("--accesslog.format={format}"));
        command.arg(format!(
            "--entryPoints.web.forwardedHeaders.trustedIPs={PROXY}"
        ));
        if logged.contains(&"agent") {
            command.arg("--accesslog.fields.headers.names.User-Agent=keep");
        }
        let front = Front::launch("traefik", command, free_port(), &routes.to_string());
        send_all(&front, 200);
        assert_sent(&replay_log(&site, &[], || front.process.log()), logged);
    }
}
