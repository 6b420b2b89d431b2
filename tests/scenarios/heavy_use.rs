//! The default bounds leave honest heavy use alone.

use crate::mcp::CALL;
use crate::support::*;
use std::io::Read;

#[track_caller]
fn assert_no_bound_was_reached(site: &Site) {
    let metrics = site.admin(&get("/metrics")).text();
    let series = metrics
        .lines()
        .filter(|line| line.starts_with("tidegate_bounds_reached_total"));
    let reached: Vec<_> = series.filter(|line| !line.ends_with(" 0")).collect();
    assert_eq!(reached, Vec::<&str>::new());
}

/// Responds to `/events` with the start of a stream, and otherwise with that many bytes.
fn streaming_upstream() -> Upstream {
    Upstream::responding(|request, connection| {
        match request.target()[1..].parse::<usize>() {
            Ok(length) => connection
                .write(format!(
                    "HTTP/1.1 200 OK\r\nContent-Length: {length}\r\n\r\n"
                ))
                .write(vec![b'x'; length]),
            Err(_) => {
                connection.write("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n")
            }
        };
        true
    })
}

/// That many connections, each of which has sent the request and read the response up to `text`.
fn open_many(
    site: &Site,
    count: usize,
    request: impl Fn(usize) -> Request,
    text: &str,
) -> Vec<Client> {
    let address = site.address();
    let open = |index| {
        let mut client = Client::connect(address, None);
        assert_eq!(client.write(request(index).bytes()).head().status, 200);
        client.expect(text);
        client
    };
    (0..count).map(open).collect()
}

#[test]
fn an_office_behind_one_address_keeps_its_connections_streams_and_downloads() {
    raise_descriptor_limit();
    let site = Site::before(streaming_upstream(), "");
    let mut idle = open_many(&site, 1000, |_| get("/1"), "x");
    let _streams = open_many(&site, 300, |_| get("/events"), "hi");
    let downloads = open_many(&site, 20, |_| get("/20000000"), "x");
    assert!(
        idle.iter_mut()
            .all(|client| client.send(&get("/1")).status == 200)
    );
    for download in downloads {
        let rest = 20_000_000 - 1;
        assert_eq!(
            std::io::copy(&mut download.0.take(rest), &mut std::io::sink()).unwrap(),
            rest
        );
    }
    assert_no_bound_was_reached(&site);
}

#[test]
fn an_address_with_too_many_idle_connections_loses_old_ones_and_no_request() {
    raise_descriptor_limit();
    let site = Site::before(streaming_upstream(), "bounds.memory_per_address = '4MiB'");
    let _old = open_many(&site, 980, |_| get("/1"), "x");
    sleep(1100);
    // These are few, so that none has been idle for a second by the time that it is used again.
    let mut new = open_many(&site, 60, |_| get("/1"), "x");
    assert!(
        new.iter_mut()
            .all(|client| client.send(&get("/1")).status == 200)
    );
    assert!(site.metric("connections") <= 1024);
}

#[test]
fn a_cdns_connections_are_not_held_to_the_bounds_of_one_address() {
    raise_descriptor_limit();
    let site = Site::before(
        streaming_upstream(),
        "server.trusted_proxies = '127.0.0.1'
         bounds = { memory_per_address = '4MiB', connections_per_address = 100 }",
    );
    let from = |target, index: usize| {
        get(target).header("X-Forwarded-For", format!("192.0.2.{}", index % 50))
    };
    let mut idle = open_many(&site, 2000, |index| from("/1", index), "x");
    let _streams = open_many(&site, 500, |index| from("/events", index), "hi");
    assert!(
        idle.iter_mut()
            .all(|client| client.send(&from("/1", 0)).status == 200)
    );
    assert_no_bound_was_reached(&site);
}

#[test]
fn a_browsers_hundred_streams_download_and_upload_in_full() {
    let site = Site::before(streaming_upstream(), "");
    site.write("body", vec![b'x'; 300_000]);
    let body = site.path("body");
    // The narrow windows make the browser slower than the upstream.
    let hundred = ["h2load", "-c1", "-m100", "-n100", "-w16", "-W17"];
    let downloads = output(tool(&hundred).arg(site.url("/1000000")));
    assert_has(&downloads, "100 succeeded");
    assert_has(&downloads, "(100000000) data");
    let uploads = output(tool(&hundred).arg(site.url("/1")).arg("-d").arg(body));
    assert_has(&uploads, "100 succeeded");
    assert_no_bound_was_reached(&site);
}

#[test]
fn a_slow_upload_arrives() {
    let site = Site::start("bounds.pause = '600ms'\nroutes = [{ paths = '/mcp', mcp = {} }]");
    // A streamed body may be as slow as it likes. A held one needs 1 KiB a second.
    for (path, piece_length) in [("/upload", 10), ("/mcp", 400)] {
        let request = post(path, " ".repeat(10 * piece_length) + CALL).bytes();
        let (start, pieces) = request.split_at(request.len() - 10 * piece_length);
        let mut client = site.connect();
        client.write(start);
        for piece in pieces.chunks(piece_length) {
            sleep(150);
            client.write(piece);
        }
        assert_eq!(client.response().status, 200, "{path}");
    }
    assert_no_bound_was_reached(&site);
}

#[test]
fn a_quiet_grpc_stream_outlives_the_pause_and_the_least_rate() {
    let port = free_port();
    let _server = Process::start(&mut tool(&["grpc_peer.py", "serve", &port.to_string()]));
    wait_for_port(port);
    let site = Site::start(&format!(
        "bounds = {{ pause = '100ms', min_rate = '1MB/s' }}\nupstreams.default.servers = 'h2c://127.0.0.1:{port}'\n{}",
        one_limit("rate = '3/h'")
    ));
    let report = output(&mut tool(&[
        "grpc_peer.py",
        "call",
        &site.address().to_string(),
    ]));
    assert_has(&report, "stream a b\n");
    assert_no_bound_was_reached(&site);
}
