//! Latency at a fixed rate, half of the most that nginx forwards, while 9 requests in 10 are a refused flood.
//!
//! Requests leave on a timetable, and each is timed from when it was due, so a stall cannot hide.

use crate::common::support::{Client, get};
use crate::common::{address, heading, median, row};
use crate::load::{self, Load};
use crate::peers::{Peer, Rig, Work};
use std::io::{ErrorKind, Read, Write};
use std::time::{Duration, Instant};

const CONNECTIONS: usize = 200;
const ROUNDS: usize = 7;
const SECONDS: f64 = 2.0;

/// The median and the 99th percentile in microseconds, of the requests that pass.
fn run(peer: &Peer, per_second: f64, round: usize) -> [f64; 2] {
    let connect = |_| Client::connect(peer.address, None).0.into_inner();
    let mut idle: Vec<_> = (0..CONNECTIONS)
        .map(connect)
        .inspect(|stream| stream.set_nonblocking(true).unwrap())
        .collect();
    let count = (per_second * SECONDS) as usize;
    let caller = |index: usize| {
        address(if index.is_multiple_of(10) {
            1 + (round * count + index) / 10
        } else {
            0
        })
    };
    let requests: Vec<_> = (0..count)
        .map(|index| get("/").header("X-Forwarded-For", caller(index)).bytes())
        .collect();
    let (began, mut sent, mut busy, mut times, mut response) =
        (Instant::now(), 0, Vec::new(), Vec::new(), [0; 2048]);
    let due = |index: usize| began + Duration::from_secs_f64(index as f64 / per_second);
    while sent < count || !busy.is_empty() {
        assert!(
            began.elapsed().as_secs_f64() < 10.0 * SECONDS,
            "{} has stalled",
            peer.name
        );
        while let Some(mut stream) = idle.pop_if(|_| sent < count && due(sent) <= Instant::now()) {
            stream.write_all(&requests[sent]).unwrap();
            busy.push((stream, sent));
            sent += 1;
        }
        let has_response =
            |(stream, index): &mut (std::net::TcpStream, usize)| match stream.read(&mut response) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => false,
                read => {
                    assert!(
                        read.unwrap() > 0
                            && (response.starts_with(b"HTTP/1.1 200") == index.is_multiple_of(10)
                                || *index < 10)
                    );
                    times.extend(
                        index
                            .is_multiple_of(10)
                            .then(|| due(*index).elapsed().as_secs_f64() * 1e6),
                    );
                    true
                }
            };
        idle.extend(busy.extract_if(.., has_response).map(|(stream, _)| stream));
        // The upstream has this core too.
        std::thread::yield_now();
    }
    times.sort_by(f64::total_cmp);
    [times[times.len() / 2], times[times.len() * 99 / 100]]
}

pub fn compare(rig: &Rig) {
    let per_second =
        load::compare(rig, &[rig.nginx(Work::Plain, "")], Load::Plain)[0].per_second / 2.0;
    let peers = [
        rig.nginx(Work::Flood, ""),
        rig.haproxy(Work::Flood),
        rig.tidegate(Work::Flood, "threads = 1", ""),
    ];
    let rounds: Vec<_> = (0..ROUNDS)
        .map(|round| peers.each_ref().map(|peer| run(peer, per_second, round)))
        .collect();
    heading(&[
        &format!("Latency at {per_second:.0} requests a second, µs"),
        "Median",
        "p99",
    ]);
    for (index, peer) in peers.iter().enumerate() {
        let [middle, tail] = [0, 1].map(|figure| {
            format!(
                "{:.0}",
                median(rounds.iter().map(|round| round[index][figure]).collect())
            )
        });
        row(&[peer.name, &middle, &tail]);
    }
}
