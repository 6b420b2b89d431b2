//! No caller takes what all share: each holds a bounded part, and the heaviest loses first.

use crate::mcp::{CALL, call};
use crate::support::siege::{self, Abuser};
use crate::support::*;
use std::io::Read;
use std::time::Duration;

const MIB: u64 = 1 << 20;

fn reached(site: &Site, bound: &str) -> u64 {
    site.metric(&format!("bounds_reached_total{{bound=\"{bound}\"}}"))
}

/// A connection from `127.0.0.LAST` that has been served once, if it was.
fn open(site: &Site, last: u8) -> Option<Client> {
    let mut client = Client::connect(site.address(), Some([127, 0, 0, last].into()));
    client.try_send(&get("/")).ok().map(|_| client)
}

fn is_open(client: &mut Client) -> bool {
    client.try_send(&get("/")).is_ok()
}

/// Sends all of a request but its last byte.
fn leave_unfinished(site: &Site, request: &Request) -> Client {
    let mut client = Client::connect(site.address(), request.source);
    client.write(request.bytes().split_last().unwrap().1);
    client
}

#[test]
fn an_address_has_its_share_of_the_connections_and_the_heaviest_makes_room() {
    let site = Site::start(
        "bounds = { connections = 7, connections_per_address = 3 }\nserver.trusted_proxies = '127.0.0.1'",
    );
    let unfinished = || leave_unfinished(&site, &post("/", "ab").from("127.0.0.2"));
    let mut heavy = [(); 3].map(|()| unfinished());
    eventually("the uploads", || {
        (site.upstream.connections() == 3).then_some(())
    });
    assert!(open(&site, 2).is_none());
    assert_eq!(reached(&site, "connections_per_address"), 1);
    let mut proxy = [1; 4].map(|last| open(&site, last).unwrap());

    let mut newcomer = open(&site, 3).unwrap();
    assert_eq!(reached(&site, "connections"), 1);
    let responses = heavy.each_mut().map(|client| client.write("b").response());
    let lost: Vec<_> = responses.iter().filter(|each| each.status != 200).collect();
    assert_eq!(lost.len(), 1);
    assert_eq!((lost[0].status, lost[0].number("retry-after")), (503, 1));
    assert_has(&lost[0].text(), "`connections`");
    assert!(is_open(&mut newcomer) && proxy.iter_mut().all(is_open));
    assert_eq!(site.metric("upstream_errors_total"), 0);
}

#[test]
fn the_networks_of_one_ipv6_site_lose_before_a_busier_address() {
    let site = Site::start(
        "bounds.connections = 30\nserver.trusted_proxies = '127.0.0.1'
         listeners = [{ address = '127.0.0.1:0', proxy_protocol = true }]",
    );
    let open = |source: &str| {
        let mut client = site.connect();
        client.write(format!("PROXY TCP6 {source} ::1 1 2\r\n"));
        assert!(is_open(&mut client));
        client
    };
    let mut office: Vec<_> = (0..10).map(|_| open("2001:db8:1::1")).collect();
    let spread = (0..60).map(|network| open(&format!("2001:db8:2:{network}::1")));
    let mut spread: Vec<_> = spread.collect();
    assert!(office.iter_mut().all(is_open));
    spread.retain_mut(is_open);
    assert_eq!(spread.len(), 20);
}

#[test]
fn behind_a_trusted_proxy_the_heaviest_caller_loses_and_not_the_proxy() {
    // On one thread, a connection is the proxy's again before the next one is accepted.
    let site = Site::start(
        "bounds.connections = 6\nserver = { threads = 1, trusted_proxies = '127.0.0.1' }",
    );
    let from = |caller| post("/", "ab").header("X-Forwarded-For", caller);
    let mut light = leave_unfinished(&site, &from("192.0.2.1"));
    let mut heavy = [(); 4].map(|()| leave_unfinished(&site, &from("192.0.2.2")));
    eventually("the uploads", || {
        (site.upstream.connections() == 5).then_some(())
    });
    let mut idle = site.connect();
    assert_eq!(idle.send(&from("192.0.2.2")).status, 200);
    assert_eq!(site.send(&from("192.0.2.3")).status, 200);
    let statuses = heavy
        .each_mut()
        .map(|client| client.write("b").response().status);
    assert_eq!((count(&statuses, 200), count(&statuses, 503)), (3, 1));
    assert_eq!(light.write("b").response().status, 200);
    assert!(is_open(&mut idle));
}

#[test]
fn a_block_closes_idle_connections_too() {
    let site = Site::start("");
    let mut idle = open(&site, 2).unwrap();
    let mut over_h2 = Client::connect(site.address(), Some([127, 0, 0, 2].into()));
    over_h2.write(H2_PREFACE);
    let mut other = open(&site, 3).unwrap();
    site.wait_for_metric("connections", 3);
    site.ask(&["block", "127.0.0.2", "--for", "1h"]);
    assert_eq!(idle.rest(), "");
    site.wait_for_metric("connections", 1);
    assert!(is_open(&mut other));
}

#[test]
fn inspected_bodies_are_bounded_for_each_address_and_the_heaviest_makes_room() {
    let site = Site::start(
        "bounds = { inspected = '2MB', inspected_per_address = '1MB' }\nroutes = [{ paths = '/**', mcp = {} }]",
    );
    let large = |length, address| post("/", " ".repeat(length) + CALL).from(address);
    let hold = |length, address| {
        let client = leave_unfinished(&site, &large(length, address));
        sleep(300);
        client
    };
    let mut heaviest = hold(990_000, "127.0.0.2");
    let refused = site.send(&large(20_000, "127.0.0.2"));
    assert_eq!(
        (refused.status, &refused.json()["code"]),
        (503, &"tooManyBodies".into())
    );
    assert_has(&refused.text(), "`inspected_per_address`");
    let mut second = hold(980_000, "127.0.0.3");
    assert_eq!(site.send(&large(100_000, "127.0.0.4")).status, 200);
    assert_has(&heaviest.response().text(), "`inspected`");
    assert_eq!(second.write("}").response().status, 200);
}

#[test]
fn a_body_stops_counting_once_the_upstream_has_it() {
    let site = Site::start(
        "bounds = { inspected = '2MB', inspected_per_address = '1MB' }\nroutes = [{ paths = '/**', mcp = {} }]",
    );
    let large = post("/", " ".repeat(900_000) + CALL);
    let mut slow = site.connect();
    slow.write(large.clone().header("Test-Delay", 1500).bytes());
    eventually("the first call", || site.upstream.take().pop());
    assert_eq!(site.send(&large).status, 200);
    assert_eq!(slow.response().status, 200);
}

#[test]
fn a_held_body_that_trickles_gets_408() {
    let site = Site::start("bounds.pause = '400ms'\nroutes = [{ paths = '/mcp', mcp = {} }]");
    let mut client = site.connect();
    client.write("POST /mcp HTTP/1.1\r\nHost: a\r\nContent-Length: 100\r\n\r\n");
    for _ in 0..8 {
        client.write(" ");
        sleep(100);
    }
    let response = client.response();
    assert_eq!(response.status, 408);
    assert_has(&response.text(), "`min_rate`");
    assert_eq!(reached(&site, "min_rate"), 1);
}

#[test]
fn unfinished_uploads_leave_descriptors_for_others_and_for_the_state_file() {
    let site = siege::site(512);
    let abuser = Abuser::new(&site, 1);
    let _held: Vec<_> = (0..4).map(|_| abuser.unfinished_uploads()).collect();
    eventually("the bound", || {
        (reached(&site, "descriptors") > 0).then_some(())
    });
    let saved_at = || {
        site.path("state/counts.journal")
            .metadata()
            .and_then(|file| file.modified())
            .ok()
    };
    let before = saved_at();
    for request in [get("/account"), post("/", "a").chunked()] {
        assert_eq!(site.send(&request).status, 200);
    }
    eventually("a save", || (saved_at() > before).then_some(()));
    assert!(site.process().descriptors() < 512 - 32);
    assert!(!site.process().log().contains("cannot"));
}

#[test]
fn a_request_that_finds_no_room_costs_nothing() {
    let mut site = Site::prepare(Upstream::start(), &one_limit("rate = '1000/h'"), &[]);
    site.launch(tool(&["prlimit", "--nofile=129:129", binary()]));
    let upload = post("/", "ab");
    let _held: Vec<_> = (0..32).map(|_| leave_unfinished(&site, &upload)).collect();
    eventually("the uploads", || {
        (site.upstream.connections() == 32).then_some(())
    });
    let refused = site.get("/");
    assert_eq!(refused.status_and_usage(), (503, 1000, 1000 - 32));
    assert_has(&refused.text(), "`descriptors`");
}

#[test]
fn a_request_that_finds_no_room_to_wait_for_its_body_costs_nothing() {
    let site = Site::start(
        "server = { threads = 1, trusted_proxies = '127.0.0.1' }
         bounds.memory_per_address = '4MiB'
         limits = { slow.rate = '400/4min', hourly.rate = '1000/h' }
         routes = [{ paths = '/all', limits = 'slow', cost = 400 },
                   { paths = '/held', limits = 'slow', delay = '5min' },
                   { paths = '/**', limits = 'hourly' }]",
    );
    let from_caller = |request: Request| request.header("X-Forwarded-For", "192.0.2.1");
    assert_eq!(site.send(&from_caller(get("/all"))).status, 200);
    let hold = |_| {
        let mut client = site.connect();
        client.write(from_caller(get("/held")).bytes());
        client
    };
    let _held: Vec<_> = (0..400).map(hold).collect();
    eventually("the bound", || {
        (site.metric("bounds_reached_total{bound=\"memory_per_address\"}") > 0).then_some(())
    });
    let refused = leave_unfinished(&site, &from_caller(post("/", "ab"))).response();
    assert_eq!(refused.status_and_usage(), (503, 1000, 1000));
}

/// The growth of the process is allowed a half more than the bound, for the allocator's own waste.
#[test]
fn one_address_holds_at_most_32_mib_and_that_goes_back_to_the_system() {
    let ways = [
        (Abuser::repeated_cookies as fn(_) -> _, 2),
        (Abuser::unfinished_small_calls, 4),
        (Abuser::unread_responses, 4),
        (Abuser::unread_replies, 2),
        (Abuser::unfinished_large_calls, 2),
    ];
    at_once(ways.len(), |index| {
        let (way, times) = ways[index];
        let site = siege::site(4096);
        let resident = || site.process().memory("RssAnon");
        assert_eq!(site.get("/large").body.len(), siege::LARGE_RESPONSE);
        let at_rest = resident();
        let abuser = Abuser::new(&site, 1);
        let held: Vec<_> = (0..times).map(|_| way(abuser)).collect();
        sleep(3000);
        let counted = site.metric("held_bytes");
        let grown = resident().saturating_sub(at_rest);
        assert!(
            (8 * MIB..=32 * MIB).contains(&counted),
            "way {index}: {counted}"
        );
        assert!(grown < 48 * MIB, "way {index}: {grown}");
        assert_eq!(site.get("/large").body.len(), siege::LARGE_RESPONSE);
        drop(held);
        site.wait_for_metric("held_bytes", 0);
        eventually("the memory to go back", || {
            (resident() < at_rest + 6 * MIB).then_some(())
        });
    });
}

#[test]
fn one_connection_holds_at_most_16_mib() {
    use frames::*;
    let site = Site::start("bounds.head = '500KiB'\nroutes = [{ paths = '/mcp', mcp = {} }]");
    let cookie = [&[0x60, 0x7f, 0xa1, 0x1e][..], &[b'c'; 4000]].concat();
    let mut client = site.connect();
    client.write(H2_PREFACE).write(hundred_streams(|id| {
        let first = if id == 1 { &cookie[..] } else { &[] };
        let block = [&head("POST", "/mcp"), first, &[0xbe; 80]].concat();
        frame(HEADERS, END_HEADERS, id, &block)
    }));
    let refusal = next_frame(&mut client, DATA).unwrap();
    assert_has(
        &String::from_utf8_lossy(&refusal.payload),
        "`memory_per_connection`",
    );
    assert!((15 * MIB..=16 * MIB).contains(&site.metric("held_bytes")));
}

#[test]
fn invented_tools_push_out_no_count_and_do_not_reach_the_store() {
    let redis = Redis::start();
    let file = "server.max_keys = 2000
        limits.tools = { rate = '5/h', per = ['address', 'tool'] }
        routes = [{ paths = '/**', limits = 'tools', mcp = {} }]\n";
    for store in [String::new(), redis.table()] {
        let site = Site::start(&format!("{file}{store}"));
        site.wait_for_metric("store_up", 1);
        assert_eq!(site.send(&post("/", CALL)).remaining(), 4);
        let batch = |round: usize, size: usize| {
            let calls: Vec<_> = (0..size)
                .map(|index| call(&format!("t{round}-{index}")))
                .collect();
            site.send(&post("/", format!("[{}]", calls.join(","))).from("127.0.0.2"))
        };
        let never = batch(99, 1000);
        assert_eq!((never.status, never.header("retry-after")), (429, None));
        let responses: Vec<_> = (0..50).map(|round| batch(round, 128)).collect();
        assert_eq!(crate::fleet::passed(&responses), 2);
        assert_has(&responses[2].text(), "`counters_per_caller`");
        assert!((1700..=1800).contains(&responses[2].number("retry-after")));
        assert_eq!(batch(0, 128).remaining(), 3);
        assert_eq!(site.send(&post("/", CALL)).remaining(), 3);
        assert_eq!(
            ["keys", "keys_evicted_total"].map(|name| site.metric(name)),
            [257, 0]
        );
    }
    assert_eq!(redis.ask("KEYS *tools*").lines().count(), 257);
}

#[test]
fn junk_tokens_from_twenty_addresses_leave_new_good_tokens_known() {
    let site = siege::site(4096);
    for round in 0..3 {
        let _held: Vec<_> = (1..=20)
            .map(|number| Abuser::new(&site, number).junk_tokens())
            .collect();
        for index in 0..5 {
            let request = get("/account").bearer(&format!("good{round}-{index}"));
            assert_eq!(site.send(&request).status_and_usage(), (200, 1000, 999));
        }
    }
    assert!(site.metric("credentials_rejected_total{reason=\"throttled\"}") > 1000);
}

#[test]
fn every_way_at_once_fails_no_honest_request() {
    let site = siege::site(1024);
    let report = siege::besiege(&site, 11, Duration::ZERO);
    assert_eq!(report.failures, Vec::<String>::new());
    assert!(report.requests >= 4);
    assert!(
        ["descriptors", "memory_per_address"]
            .iter()
            .all(|bound| reached(&site, bound) > 0)
    );
    assert!(site.process().memory("VmHWM") < 512_000_000);
    assert!(!site.process().log().contains("panicked"));
}

#[test]
fn a_caller_who_half_closes_holds_no_descriptor_beyond_its_share() {
    let slow = Upstream::responding(|_, connection| {
        let _ = connection.0.read(&mut [0]);
        false
    });
    let mut site = Site::prepare(slow, "", &[]);
    site.launch(tool(&["prlimit", "--nofile=256:256", binary()]));
    let address = site.address();
    let half_close = |_| {
        let mut client = Client::connect(address, None);
        let _ = client
            .write(get("/").bytes())
            .0
            .get_ref()
            .shutdown(std::net::Shutdown::Write);
        sleep(2);
        client
    };
    let _held: Vec<_> = (0..150).map(half_close).collect();
    assert!(reached(&site, "descriptors") > 0);
    assert!(site.process().descriptors() < 256 - 32);
}
