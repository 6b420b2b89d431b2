//! Timing requests and commands. Each function also checks the answer that it times.

use crate::common::support::*;
use crate::common::{median, seconds};
use serde_json::Value;
use std::fmt::Debug;
use std::net::SocketAddr;
use std::process::Command;
use std::time::Instant;

/// How often something is repeated that takes milliseconds.
pub const ROUNDS: usize = 5;
/// The same for a small request.
pub const REQUESTS: usize = 500;

/// The seconds until `is_done`. It asks ten times as often as `eventually` does.
#[track_caller]
pub fn time_until(mut is_done: impl FnMut() -> bool) -> f64 {
    let began = Instant::now();
    while !is_done() {
        assert!(began.elapsed().as_secs() < 60, "gave up waiting");
        sleep(1);
    }
    began.elapsed().as_secs_f64()
}

/// The median seconds of requests on one connection. `next` gives each, with what `read` must find
/// in its response.
#[track_caller]
pub fn time_requests<T: PartialEq + Debug>(
    site: &Site,
    count: usize,
    read: impl Fn(&Message) -> T,
    mut next: impl FnMut() -> (Request, T),
) -> f64 {
    let mut client = site.connect();
    let mut times = Vec::new();
    for _ in 0..count {
        let (request, expected) = next();
        let bytes = request.bytes();
        let mut response = Message::default();
        times.push(seconds(|| response = client.write(&bytes).response()));
        assert_eq!(read(&response), expected, "{}", response.text());
        site.upstream.take();
    }
    median(times)
}

pub fn status(response: &Message) -> u16 {
    response.status
}

pub fn allowance(response: &Message) -> u64 {
    response.number("ratelimit-limit")
}

/// Sends the requests in pipelines, which is the quickest way to fill a node. Gives their statuses.
pub fn send_all(site: &Site, requests: &[Request]) -> Vec<u16> {
    let mut client = site.connect();
    let mut statuses = Vec::new();
    for batch in requests.chunks(50) {
        client.write(batch.iter().flat_map(Request::bytes).collect::<Vec<_>>());
        statuses.extend(batch.iter().map(|_| client.response().status));
        site.upstream.take();
    }
    statuses
}

/// The median seconds that `ask` takes. A node's figures lag, so it first waits for a right answer.
#[track_caller]
fn time_answer(mut ask: impl FnMut() -> String, is_right: impl Fn(&str) -> bool) -> f64 {
    let began = Instant::now();
    let mut answer = ask();
    while !is_right(&answer) {
        assert!(began.elapsed().as_secs() < 10, "wrong: {answer:.3000}");
        sleep(50);
        answer = ask();
    }
    let mut times = Vec::new();
    for _ in 0..ROUNDS {
        times.push(seconds(|| answer = ask()));
        assert!(is_right(&answer), "wrong: {answer:.3000}");
    }
    median(times)
}

/// The median seconds of a command.
#[track_caller]
pub fn time_command(command: &mut Command, is_right: impl Fn(&str) -> bool) -> f64 {
    time_answer(|| output(command), is_right)
}

/// A node's admin listener. `Site` looks its address up in the log each time, which would be timed too.
pub struct Admin<'a> {
    site: &'a Site,
    address: SocketAddr,
}

impl<'a> Admin<'a> {
    pub fn of(site: &'a Site) -> Self {
        let address = site.admin_address();
        Self { site, address }
    }

    pub fn send(&self, request: Request) -> Message {
        Client::connect(self.address, None).send(&request.bearer(TOKEN))
    }

    #[track_caller]
    pub fn time_get(&self, target: &str, is_right: impl Fn(&str) -> bool) -> f64 {
        time_answer(|| self.send(get(target)).text(), is_right)
    }

    #[track_caller]
    pub fn time_command(&self, words: &[&str], is_right: impl Fn(&str) -> bool) -> f64 {
        let mut command = self.site.command(words);
        time_command(
            command.args(["--admin", &self.address.to_string()]),
            is_right,
        )
    }
}

pub fn parse(json: &str) -> Value {
    serde_json::from_str(json).unwrap()
}
