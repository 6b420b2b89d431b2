//! Bytes that flow toward the upstream while its response may flow back: long uploads and tunnels,
//! plain and in TLS. Also the requests that share an HTTP/2 upstream's connection.

use crate::support::front::Front;
use crate::support::*;
use rand::{Rng, SeedableRng, rngs::StdRng};
use std::io::{Read, Write};
use std::time::Duration;

fn random_bytes(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    StdRng::seed_from_u64(length as u64).fill_bytes(&mut bytes);
    bytes
}

/// After a 101 it sends back all that it gets. Otherwise it reads the body late, and sends that back.
fn echo() -> Upstream {
    Upstream::streaming(|request, connection| {
        if request.header("upgrade").is_some() {
            connection.write("HTTP/1.1 101 Up\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n");
            let mut back = connection.0.get_ref().try_clone().unwrap();
            let _ = std::io::copy(&mut connection.0, &mut back);
            return false;
        }
        sleep(100);
        let mut body = Vec::new();
        request.copy_body(&mut connection.0, &mut body).unwrap();
        let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", body.len());
        connection.write(head).write(body);
        true
    })
}

/// nginx in front of the site's upstream, with TLS and without HTTP/2. Its responses name their connection.
fn with_tls(site: &Site) -> (Front, String) {
    let authority = Authority::new();
    site.write("ca.pem", authority.pem());
    site.write("other.pem", Authority::new().pem());
    site.write("own.pem", authority.issue("localhost"));
    let (port, own) = (free_port(), site.path("own.pem"));
    let settings = format!(
        "server {{ listen 127.0.0.1:{port} ssl; ssl_certificate {own:?}; ssl_certificate_key {own:?};
           client_max_body_size 0; add_header Test-Connection $connection;
           location / {{ proxy_pass {}; proxy_http_version 1.1; proxy_request_buffering off;
             proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection $http_connection; }} }}",
        site.upstream.url()
    );
    let front = Front::launch("nginx", tool(&["nginx"]), port, &settings);
    let keys = format!("servers = 'https://127.0.0.1:{port}', tls_name = 'localhost'");
    (front, keys)
}

fn assert_passes_every_byte(site: &Site) {
    for length in [0, 65_537, 9_000_001] {
        let body = random_bytes(length);
        assert!(site.send(&post("/", body.clone())).body == body, "{length}");
    }
    let mut client = site.connect();
    let upgrade = get("/")
        .header("Connection", "Upgrade")
        .header("Upgrade", "echo");
    assert_eq!(client.write(upgrade.bytes()).head().status, 101);
    let sent = random_bytes(20_000_000);
    let mut received = vec![0; sent.len()];
    let mut writer = client.0.get_ref().try_clone().unwrap();
    writer
        .set_write_timeout(Some(Duration::from_secs(30)))
        .unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| writer.write_all(&sent).unwrap());
        // Every buffer on the way fills up meanwhile.
        sleep(300);
        client.0.read_exact(&mut received).unwrap();
    });
    assert!(received == sent);
    drop((client, writer));
    site.wait_for_metric("held_bytes", 0);
    assert_eq!(site.metric("upstream_errors_total"), 0);
}

#[test]
fn uploads_and_tunnels_pass_every_byte_to_a_plain_and_to_an_https_upstream() {
    // Pingora's path cannot read while its write waits, so it stalls on a tunnel that is full both ways.
    let site = Site::before(echo(), "server.express = true");
    assert_passes_every_byte(&site);
    let (_nginx, keys) = with_tls(&site);
    site.reload(&format!(
        "server.express = true\nupstreams.default = {{ {keys}, ca_file = 'ca.pem' }}"
    ));
    assert_passes_every_byte(&site);
}

#[test]
fn an_https_connection_is_reused_but_never_by_an_upstream_that_would_not_trust_it() {
    let site = Site::start("server.threads = 1");
    let (_nginx, keys) = with_tls(&site);
    site.reload(&format!(
        "server.threads = 1
         upstreams.default = {{ {keys}, ca_file = 'ca.pem' }}
         upstreams.doubting = {{ {keys}, ca_file = 'other.pem' }}
         routes = [{{ paths = '/doubting', upstream = 'doubting' }}]"
    ));
    let connections = [(); 4].map(|()| site.get("/").number("test-connection"));
    assert_eq!(connections[1..], [connections[1]; 3]);
    let doubting = get("/doubting");
    let upgrade = doubting
        .clone()
        .header("Connection", "Upgrade")
        .header("Upgrade", "echo");
    assert_eq!(
        [doubting, upgrade].map(|request| site.send(&request).status),
        [502; 2]
    );
}

#[test]
fn an_upstream_that_responds_at_once_still_gets_the_whole_upload() {
    let (sender, received) = std::sync::mpsc::channel();
    let eager = Upstream::streaming(move |request, connection| {
        connection.write("HTTP/1.1 202 Accepted\r\nContent-Length: 0\r\n\r\n");
        let mut body = Vec::new();
        let is_whole = request.copy_body(&mut connection.0, &mut body).is_ok();
        sender.send(body).unwrap();
        is_whole
    });
    let site = Site::before(eager, "");
    let body = random_bytes(9_000_000);
    let mut client = site.connect();
    assert_eq!(client.send(&post("/", body.clone())).status, 202);
    assert!(received.recv().unwrap() == body);
}

#[test]
fn requests_share_an_http2_connection_and_callers_who_do_not_read_stall_no_other() {
    let large = Upstream::responding(|request, connection| {
        let length = if request.target() == "/large" {
            30_000_000
        } else {
            1
        };
        let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {length}\r\n\r\n");
        let socket = connection.write(head).0.get_mut();
        socket.write_all(&vec![b'x'; length]).is_ok()
    });
    // Neither proxy may run short of memory for wide windows, which have connections of their own.
    let roomy = "server = { threads = 1, trusted_proxies = '127.0.0.1' }
         bounds = { memory = '2GiB', memory_per_address = '1GiB', memory_per_connection = '1GiB' }";
    let inner = Site::before(large, roomy);
    let site = Site::start(&format!(
        "{roomy}\nupstreams.default.servers = 'h2c://{}'",
        inner.address()
    ));
    let stalled = [(); 8].map(|()| {
        let mut client = site.connect();
        assert_eq!(client.write(get("/large").bytes()).head().status, 200);
        client
    });
    sleep(500);
    assert_eq!(site.statuses(&get("/"), 20), [200; 20]);
    assert_eq!(inner.metric("connections"), 1);
    drop(stalled);
}

#[test]
fn no_post_is_lost_or_repeated_when_an_http2_server_retires_its_connections() {
    let site = Site::start("");
    let [port, probed_port] = [free_port(), free_port()];
    let settings = format!(
        "server {{ listen 127.0.0.1:{probed_port}; return 204; }}
         server {{ listen 127.0.0.1:{port} http2; keepalive_requests 10; http2_max_concurrent_streams 5;
           location / {{ proxy_pass {}; }} }}",
        site.upstream.url()
    );
    let _nginx = Front::launch("nginx", tool(&["nginx"]), probed_port, &settings);
    site.reload(&format!(
        "upstreams.default.servers = 'h2c://127.0.0.1:{port}'"
    ));
    let passed = at_once(16, |_| site.passes(&post("/", "an order"), 50));
    assert_eq!(passed, [50; 16]);
    let received = site.upstream.take();
    assert_eq!(received.len(), 800);
    assert!(received.iter().all(|request| request.body == b"an order"));
}

#[test]
fn a_tunnel_passes_on_the_last_words_of_a_server_that_has_stopped_reading() {
    let curt = Upstream::responding(|_, connection| {
        connection.write("HTTP/1.1 101 Up\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n");
        connection.expect("x");
        connection.write("too much");
        false
    });
    let site = Site::before(curt, "");
    let mut client = site.connect();
    let upgrade = get("/")
        .header("Connection", "Upgrade")
        .header("Upgrade", "echo");
    assert_eq!(client.write(upgrade.bytes()).head().status, 101);
    let mut writer = client.0.get_ref().try_clone().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(move || writer.write_all(&[b'x'; 100_000]));
        client.expect("too much");
    });
}
