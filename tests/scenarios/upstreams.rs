//! Pools, balancing, health, retries and timeouts.

use crate::support::*;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

const OK: &str = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok";

#[test]
fn connections_are_pooled_and_an_upstream_may_have_a_name_and_its_own_host() {
    let upstream = Upstream::start();
    let file = format!(
        "upstreams.default = {{ servers = 'http://localhost:{}', host = 'inner:3000' }}",
        upstream.address.port()
    );
    let site = Site::before(upstream, &file);
    assert_eq!(
        (site.passes(&get("/"), 50), site.upstream.connections()),
        (50, 1)
    );
    assert_eq!(site.upstream.last().header("host"), Some("inner:3000"));
    assert_eq!(
        output(&mut tool(&[
            "curl",
            "-s",
            "--http2-prior-knowledge",
            &site.url("/")
        ])),
        "ok"
    );
    assert_eq!(site.upstream.last().header("host"), Some("inner:3000"));
}

#[test]
fn requests_are_spread_and_a_failed_connect_moves_on_with_one_charge() {
    let other = Upstream::start();
    let site = Site::start(&format!(
        "upstreams.default.servers = ['{{upstream}}', '{}']\n{}",
        other.url(),
        one_limit("rate = '100/min'")
    ));
    assert_eq!(site.passes(&post("/", "a"), 20), 20);
    assert_eq!([site.upstream.take().len(), other.take().len()], [10, 10]);
    other.stop();
    sleep(1700);
    assert_eq!(
        (site.passes(&post("/", "a"), 20), site.get("/").remaining()),
        (20, 59)
    );
}

#[test]
fn an_unhealthy_server_gets_no_requests_until_it_recovers() {
    let is_well = Arc::new(AtomicBool::new(false));
    let health = is_well.clone();
    let other = Upstream::responding(move |request, connection| {
        connection.write(if request.target() == "/healthz" && !health.load(SeqCst) {
            "HTTP/1.1 503 No\r\nContent-Length: 0\r\n\r\n"
        } else {
            OK
        });
        true
    });
    let site = Site::start(&format!(
        "upstreams.default = {{ servers = ['{{upstream}}', '{}'], health = {{ path = '/healthz', every = '100ms' }} }}",
        other.url()
    ));
    for (healthy, share) in [(1, 0), (2, 5)] {
        site.wait_for_metric("upstream_healthy_servers{upstream=\"default\"}", healthy);
        assert_eq!(site.passes(&get("/"), 10), 10);
        assert_eq!(
            other
                .take()
                .iter()
                .filter(|request| request.target() == "/")
                .count(),
            share
        );
        is_well.store(true, SeqCst);
    }
}

#[test]
fn servers_that_are_all_unhealthy_share_the_load() {
    let [first, second] = [(); 2].map(|()| {
        Upstream::responding(|_, connection| {
            connection.write("HTTP/1.1 503 No\r\nContent-Length: 0\r\n\r\n");
            true
        })
    });
    let site = Site::start(&format!(
        "upstreams.default = {{ servers = ['{}', '{}'], health = {{ path = '/healthz', every = '100ms' }} }}",
        first.url(),
        second.url()
    ));
    site.wait_for_metric("upstream_healthy_servers{upstream=\"default\"}", 0);
    site.statuses(&get("/"), 40);
    for server in [first, second] {
        assert!(server.take().iter().any(|request| request.target() == "/"));
    }
}

#[test]
fn only_an_idempotent_request_is_sent_again_and_it_is_charged_once() {
    let drops = Arc::new(AtomicUsize::new(0));
    let to_drop = drops.clone();
    let upstream = Upstream::responding(move |_, connection| {
        let responses = to_drop.swap(0, SeqCst) == 0;
        connection.write(if responses { OK } else { "" });
        responses
    });
    let site = Site::before(upstream, &one_limit("rate = '100/min'"));
    let mut client = site.connect();
    for (request, status_and_usage, bodies) in [
        (
            Request::new("PUT", "/").body("once"),
            (200, 100, 98),
            &["once"; 2][..],
        ),
        (
            Request::new("PUT", "/").body("").chunked(),
            (200, 100, 96),
            &[""; 2],
        ),
        (post("/", "once"), (502, 100, 94), &["once"]),
    ] {
        // This leaves an idle connection in the pool of the forwarder that takes such a request.
        client.send(&request);
        site.upstream.take();
        drops.store(1, SeqCst);
        assert_eq!(client.send(&request).status_and_usage(), status_and_usage);
        assert_eq!(
            site.upstream
                .take()
                .iter()
                .map(Message::text)
                .collect::<Vec<_>>(),
            bodies
        );
    }
    assert_eq!(client.send(&get("/")).status, 200);
}

#[test]
fn an_upstream_that_closes_idle_connections_causes_no_502() {
    // The worst case: it drops a connection that has idled for 2 s just as the next request comes.
    let upstream = Upstream::responding(|_, connection| {
        let responded = std::time::Instant::now();
        std::io::BufRead::fill_buf(&mut connection.write(OK).0).is_ok()
            && responded.elapsed().as_secs() < 2
    });
    let site = Site::before(upstream, "");
    let mut client = site.connect();
    for pause in [0, 2050, 100] {
        sleep(pause);
        assert_eq!(client.send(&post("/", "a")).status, 200);
    }
}

#[test]
fn a_late_response_is_a_504_over_both_protocols() {
    let site = Site::start(&format!(
        "upstreams.default.timeouts.response = '300ms'\n{}",
        one_limit("rate = '100/min'")
    ));
    let mut client = site.connect();
    assert_eq!(
        client
            .send(&get("/").header("Test-Delay", 3000))
            .status_and_usage(),
        (504, 100, 99)
    );
    assert_eq!(client.send(&get("/")).status, 200);
    assert_has(
        &output(&mut tool(&[
            "curl",
            "-s",
            "--http2-prior-knowledge",
            "-H",
            "Test-Delay: 3000",
            &site.url("/"),
        ])),
        "\"status\":504",
    );
    assert_eq!(
        (
            site.upstream.take().len(),
            site.metric("upstream_errors_total")
        ),
        (3, 2)
    );
}

#[test]
fn a_name_that_does_not_resolve_stops_nothing_and_is_looked_up_again() {
    let upstream = Upstream::start();
    let file = format!(
        "upstreams.default.servers = 'http://later.test:{}'",
        upstream.address.port()
    );
    let mut site = Site::prepare(
        upstream,
        &file,
        &[("hosts", ""), ("nsswitch.conf", "hosts: files")],
    );
    // In a mount namespace of its own, the process reads its names from these two files alone.
    let mounts = ["hosts", "nsswitch.conf"]
        .map(|name| format!("mount --bind {} /etc/{name} && ", site.path(name).display()))
        .concat();
    site.launch(tool(&[
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        &format!("{mounts} exec \"$0\" \"$@\""),
        binary(),
    ]));
    let body = site.get("/").json();
    assert_eq!(body["status"], 502);
    let why = site.ask_json(&["why", body["request_id"].as_str().unwrap()]);
    assert_eq!(why["cause"], "no_server");
    for (address, status) in [("127.0.0.1", 200), ("127.0.0.2", 502)] {
        site.write("hosts", format!("{address} later.test\n"));
        eventually("the new address", || {
            (site.get("/").status == status).then_some(())
        });
    }
}

#[test]
fn an_upstream_may_be_https_h2c_or_a_unix_socket_and_https_is_verified() {
    let (authority, listeners) = (
        Authority::new(),
        "[{ address = '127.0.0.1:0', tls = [{ cert = 'own.pem', key = 'own.pem' }] }, { address = '127.0.0.1:0' }, { address = 'unix:in.sock' }]",
    );
    let inner = Site::prepare(
        Upstream::start(),
        &format!("listeners = {listeners}"),
        &[("own.pem", &authority.issue("localhost"))],
    )
    .started();
    let (tls, plain) = (inner.listener(0).port(), inner.listener(1));
    let cases = [
        (
            format!("servers = 'https://localhost:{tls}'\nca_file = 'ca.pem'"),
            200,
        ),
        (
            format!("servers = 'https://localhost:{tls}'\nca_file = 'other.pem'"),
            502,
        ),
        (
            format!("servers = 'https://127.0.0.1:{tls}'\nca_file = 'ca.pem'"),
            502,
        ),
        (format!("servers = 'https://localhost:{tls}'"), 502),
        (format!("servers = 'h2c://{plain}'"), 200),
        (
            format!("servers = 'unix:{}'", inner.path("in.sock").display()),
            200,
        ),
    ];
    let site = Site::prepare(
        Upstream::start(),
        "",
        &[
            ("ca.pem", &authority.pem()),
            ("other.pem", &Authority::new().pem()),
        ],
    )
    .started();
    for (keys, status) in cases {
        site.reload(&format!("[upstreams.default]\n{keys}"));
        assert_eq!(
            [get("/"), post("/", vec![b'x'; 100_000])].map(|request| site.send(&request).status),
            [status; 2],
            "{keys}"
        );
        assert_eq!(
            inner
                .upstream
                .take()
                .pop()
                .map(|request| request.body.len()),
            (status == 200).then_some(100_000)
        );
    }
}
