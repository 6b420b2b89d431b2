//! Every kind of work beside nginx and HAProxy: CPU time, and memory.

use crate::both;
use crate::common::support::{Client, get, raise_descriptor_limit, sleep};
use crate::common::{geometric_mean, heading, is_wanted, row};
use crate::load::{EVENT, Load, compare};
use crate::peers::{Peer, Rig, Work};
use crate::streams::{echo_messages, pass_events};

const CASES: [(&str, Work, Load); 18] = [
    ("forwarded", Work::Plain, Load::Plain),
    ("browser-sized headers", Work::Plain, Load::Browser),
    ("100,000 callers", Work::Callers, Load::Callers),
    ("an API key", Work::Keys, Load::Key),
    ("a 1 KB MCP call", Work::Mcp, Load::Call),
    ("refused", Work::Refused, Load::Refused),
    ("a new connection each time", Work::Plain, Load::Closing),
    ("TLS", Work::Tls, Load::Plain),
    ("a TLS handshake each time", Work::Tls, Load::Handshake),
    ("an `https` upstream", Work::HttpsUpstream, Load::Plain),
    ("a 1 MiB response", Work::Plain, Load::Large),
    ("a 1 MiB upload", Work::Upload, Load::Upload),
    ("one event of a stream", Work::Streams, Load::Events),
    ("a WebSocket message", Work::Streams, Load::Messages),
    ("HTTP/2, forwarded", Work::Http2, Load::Http2),
    ("HTTP/2, refused", Work::Http2Refused, Load::Http2),
    ("an HTTP/2 upstream", Work::Http2Upstream, Load::Plain),
    ("gRPC", Work::Grpc, Load::Grpc),
];

/// The connections or streams that are open when memory is read.
const OPEN: usize = 3000;

/// tidegate is the last.
fn peers(rig: &Rig, work: Work) -> [Peer; 4] {
    [
        rig.nginx(work, ""),
        rig.current_nginx(work),
        rig.haproxy(work),
        rig.tidegate(work, "threads = 1", ""),
    ]
}

fn start_table(unit: &str) {
    let peers = ["Debian's nginx", "Current nginx", "HAProxy", "tidegate"];
    heading(&[&[unit][..], &peers, &["Ratio to the best peer"]].concat());
}

/// Prints a row, and gives its ratio.
fn ratio_row(case: &str, cells: [String; 4], [a, b, c, ours]: [f64; 4]) -> f64 {
    let ratio = a.min(b).min(c) / ours;
    row(&[case, &cells.join(" | "), &format!("{ratio:.2}")]);
    ratio
}

pub fn cpu(rig: &Rig) {
    let mut ratios = Vec::new();
    for (case, work, load) in CASES {
        if !is_wanted(&format!("CPU: {case}")) {
            continue;
        }
        if ratios.is_empty() {
            start_table("CPU µs a request (in user space)");
        }
        let costs = compare(rig, &peers(rig, work), load);
        ratios.push(ratio_row(
            case,
            costs.map(both),
            costs.map(|cost| cost.total),
        ));
    }
    if ratios.len() == CASES.len() {
        println!("\nGeometric mean of all: {:.2}", geometric_mean(&ratios));
    }
}

pub fn memory(rig: &Rig) {
    raise_descriptor_limit();
    start_table("Resident bytes");
    let print =
        |case, bytes: [f64; 4]| ratio_row(case, bytes.map(|bytes| format!("{bytes:.0}")), bytes);
    print(
        "at rest",
        peers(rig, Work::Plain).map(|peer| resident(&peer)),
    );
    let idle = |peer: &Peer| {
        let mut client = Client::connect(peer.address, None);
        assert_eq!(client.send(&get("/")).status, 200);
        client
    };
    print("an idle connection", cost_of_each(rig, Work::Plain, idle));
    let events = |peer: &Peer| {
        let mut streams = [rig.source.open_events(peer.address, &get("/events"))];
        pass_events(&mut streams, EVENT);
        streams
    };
    print(
        "an open event stream",
        cost_of_each(rig, Work::Streams, events),
    );
    let websocket = |peer: &Peer| {
        let mut streams = [rig.source.open_websocket(peer.address)];
        echo_messages(&mut streams);
        streams
    };
    print(
        "an open WebSocket",
        cost_of_each(rig, Work::Streams, websocket),
    );
}

fn resident(peer: &Peer) -> f64 {
    sleep(500);
    peer.process.memory("VmRSS") as f64
}

/// What each peer holds for one more of the things that `open` makes. A few are opened first, so that
/// code that is paged in, and tables that are made once, do not count.
fn cost_of_each<T>(rig: &Rig, work: Work, open: impl Fn(&Peer) -> T) -> [f64; 4] {
    peers(rig, work).map(|peer| {
        let _first: Vec<_> = (0..100).map(|_| open(&peer)).collect();
        let before = resident(&peer);
        let _others: Vec<_> = (0..OPEN).map(|_| open(&peer)).collect();
        (resident(&peer) - before) / OPEN as f64
    })
}
