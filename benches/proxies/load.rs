//! Loading a proxy, and reading what that cost it.

use crate::common::support::{Process, Redis, get, output, repository, tool};
use crate::common::{key, median};
use crate::handshakes;
use crate::peers::{Peer, Rig, Work};
use crate::streams::{echo_messages, pass_events};
use std::time::{Duration, Instant};

const ROUNDS: usize = 5;
const SECONDS: &str = "2";
const STREAMS: usize = 64;
pub const EVENT: &str =
    "data: {\"index\":0,\"delta\":{\"type\":\"text_delta\",\"text\":\" shells\"}}\n\n";

pub const BROWSER: [(&str, &str); 11] = [
    (
        "User-Agent",
        "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/131.0.0.0 Safari/537.36",
    ),
    (
        "Accept",
        "text/html,application/xhtml+xml,application/xml;q=0.9,image/avif,image/webp,image/apng,*/*;q=0.8",
    ),
    ("Accept-Encoding", "gzip, deflate, br, zstd"),
    ("Accept-Language", "en-GB,en;q=0.9,fr;q=0.8"),
    (
        "Cookie",
        "session=8f14e45fceea167a5a36dedd4bea2543c9f0f895fb98ab9159f51fd0297e236d; theme=dark; consent=necessary,analytics",
    ),
    ("Referer", "https://example.com/docs/guide/getting-started"),
    (
        "Sec-Ch-Ua",
        "\"Chromium\";v=\"131\", \"Not_A Brand\";v=\"24\"",
    ),
    ("Sec-Ch-Ua-Platform", "\"Linux\""),
    ("Sec-Fetch-Dest", "document"),
    ("Sec-Fetch-Mode", "navigate"),
    ("Sec-Fetch-Site", "same-origin"),
];

#[derive(Clone, Copy, PartialEq)]
pub enum Load {
    Plain,
    Browser,
    Callers,
    Key,
    Call,
    Chat,
    /// As another proxy asks about a request.
    Check,
    Refused,
    Large,
    Closing,
    Http2,
    Grpc,
    Handshake,
    Upload,
    /// Events of open streams.
    Events,
    /// Messages of open WebSockets, both ways.
    Messages,
}

/// For one request. Times are microseconds of CPU.
#[derive(Clone, Copy, Default)]
pub struct Cost {
    pub total: f64,
    pub user: f64,
    pub store: f64,
    pub commands: f64,
    pub per_second: f64,
}

/// Microseconds on a CPU, in all and in user space. The scheduler counts the first exactly; the
/// second is sampled at each tick.
pub fn cpu(process: &Process) -> [f64; 2] {
    let number = |text: &str, index: usize| {
        text.split_whitespace()
            .nth(index)
            .unwrap()
            .parse::<f64>()
            .unwrap()
    };
    let threads = std::fs::read_dir(format!("/proc/{}/task", process.id())).unwrap();
    let nanoseconds = threads
        .filter_map(|thread| std::fs::read_to_string(thread.ok()?.path().join("schedstat")).ok())
        .map(|text| number(&text, 0));
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", process.id())).unwrap();
    [
        nanoseconds.sum::<f64>() / 1e3,
        number(stat.rsplit(')').next().unwrap(), 11) * 1e4,
    ]
}

/// Gives the number of requests, events or messages.
fn run(rig: &Rig, peer: &Peer, load: Load) -> f64 {
    match load {
        Load::Handshake => {
            let config = handshakes::config(&rig.path("authority.pem"));
            repeat(|| {
                handshakes::request(peer.address, &config);
                1
            })
        }
        Load::Events => {
            let open = |_| rig.source.open_events(peer.address, &get("/events"));
            let mut streams = [(); STREAMS].map(open);
            repeat(|| {
                pass_events(&mut streams, EVENT);
                STREAMS
            })
        }
        Load::Messages => {
            let mut streams = [(); STREAMS].map(|()| rig.source.open_websocket(peer.address));
            repeat(|| echo_messages(&mut streams))
        }
        _ => run_tool(rig, peer, load),
    }
}

/// Adds up what `step` gives, for the length of a round.
fn repeat(mut step: impl FnMut() -> usize) -> f64 {
    let end = Instant::now() + Duration::from_secs(SECONDS.parse().unwrap());
    let mut done = 0;
    while Instant::now() < end {
        done += step();
    }
    done as f64
}

/// Runs wrk or h2load. Each request must have had the response that the load is meant to get.
fn run_tool(rig: &Rig, peer: &Peer, load: Load) -> f64 {
    let (scheme, path) = (
        if peer.work == Work::Tls {
            "https"
        } else {
            "http"
        },
        if load == Load::Large {
            "large"
        } else {
            "api/items"
        },
    );
    let url = format!("{scheme}://{}/{path}", peer.address);
    let before = |report: &str, words: &str| {
        report
            .split(words)
            .next()
            .unwrap()
            .split_whitespace()
            .last()
            .unwrap()
            .parse::<f64>()
            .unwrap()
    };
    if matches!(load, Load::Http2 | Load::Grpc) {
        let mut h2load = tool(&["h2load", "-c8", "-m8", "-D", SECONDS, &url]);
        if load == Load::Grpc {
            h2load.args([
                "-H",
                "content-type: application/grpc",
                "-H",
                "te: trailers",
                "-d",
            ]);
            h2load.arg(rig.path("call.grpc"));
        }
        let report = output(&mut h2load);
        let (requests, expected) = (
            before(&report, " done,"),
            if peer.work.refuses() { " 4xx" } else { " 2xx" },
        );
        assert!(
            (before(&report, expected) - requests).abs() <= requests / 200.0,
            "{}: {report}",
            peer.name
        );
        return requests;
    }
    // With more, a slow peer would do much of its work on requests that end after the round.
    let connections = if matches!(load, Load::Chat | Load::Upload) {
        "-c16"
    } else {
        "-c64"
    };
    let mut wrk = tool(&["wrk", "-t1", connections, "-d", SECONDS, &url]);
    match load {
        Load::Browser => wrk.args(
            BROWSER
                .iter()
                .flat_map(|(name, value)| ["-H".into(), format!("{name}: {value}")]),
        ),
        Load::Callers => wrk.arg("-s").arg(repository("benches/proxies/callers.lua")),
        Load::Call => wrk.arg("-s").arg(repository("benches/proxies/call.lua")),
        Load::Upload => wrk.arg("-s").arg(repository("benches/proxies/upload.lua")),
        Load::Chat => wrk
            .arg("-s")
            .arg(repository("benches/proxies/chat.lua"))
            .args(["-H", &format!("Authorization: Bearer {}", key(0))]),
        Load::Key => wrk.args(["-H", &format!("Authorization: Bearer {}", key(0))]),
        Load::Check => wrk.args(
            [
                "For: 192.0.2.1",
                "Host: example.com",
                "Method: GET",
                "Proto: https",
                "Uri: /api/items",
            ]
            .iter()
            .flat_map(|rest| ["-H".into(), format!("X-Forwarded-{rest}")]),
        ),
        Load::Closing => wrk.args(["-H", "Connection: close"]),
        _ => &mut wrk,
    };
    let report = output(&mut wrk);
    let requests = before(&report, " requests in");
    let refused = report
        .lines()
        .find_map(|line| line.split("3xx responses: ").nth(1))
        .map_or(0.0, |count| count.parse().unwrap());
    let expected = if load == Load::Refused { requests } else { 0.0 };
    assert!(
        (refused - expected).abs() <= requests / 1000.0 && !report.contains("Socket errors"),
        "{}: {report}",
        peer.name
    );
    requests
}

/// The total is the median of the rounds, after one to warm up. The rest are means, which suit sampled figures.
pub fn compare<const PEERS: usize>(rig: &Rig, peers: &[Peer; PEERS], load: Load) -> [Cost; PEERS] {
    let read = |peer: &Peer| {
        let (own, decider) = (
            cpu(&peer.process),
            peer.decider.as_ref().map_or([0.0; 2], cpu),
        );
        (
            [own[0] + decider[0], own[1] + decider[1]],
            peer.store.as_ref().map_or([0.0; 2], |store| {
                [cpu(store.process())[0], Redis::commands(store) as f64]
            }),
        )
    };
    let round = |peer: &Peer| {
        let (before, requests, after) = (read(peer), run(rig, peer, load), read(peer));
        let [total, user, store, commands] = [
            after.0[0] - before.0[0],
            after.0[1] - before.0[1],
            after.1[0] - before.1[0],
            after.1[1] - before.1[1],
        ]
        .map(|used| used / requests);
        Cost {
            total,
            user,
            store,
            commands,
            per_second: requests / SECONDS.parse::<f64>().unwrap(),
        }
    };
    let rounds: Vec<_> = (0..=ROUNDS).map(|_| peers.each_ref().map(round)).collect();
    std::array::from_fn(|peer| {
        let all = |figure: fn(Cost) -> f64| {
            rounds[1..]
                .iter()
                .map(|round| figure(round[peer]))
                .collect::<Vec<_>>()
        };
        let mean = |figure| all(figure).iter().sum::<f64>() / ROUNDS as f64;
        Cost {
            total: median(all(|cost| cost.total)),
            user: mean(|cost| cost.user),
            store: mean(|cost| cost.store),
            commands: mean(|cost| cost.commands),
            per_second: mean(|cost| cost.per_second),
        }
    })
}
