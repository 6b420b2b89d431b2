//! Callers of every kind, and an upstream that signs each response with the request that it is for.

use crate::common::address;
use crate::common::support::*;
use crate::ledger::{ALLOWANCE, Entry, Ledger, Scope, Told};
use rand::prelude::*;
use std::collections::HashMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Instant;

pub const THREADS: usize = 6;
const CALLERS_AT_ONCE: usize = 20;

/// The listeners of one node.
#[derive(Clone, Copy)]
pub struct Node {
    pub proxy: SocketAddr,
    /// It decides for nginx.
    pub checks: SocketAddr,
}

/// Asks about a GET of `path` as nginx does, which takes a second request to unpack a refusal.
pub fn check(
    client: &mut Client,
    request: Request,
    path: &str,
    caller: Ipv4Addr,
) -> io::Result<Message> {
    let request = request
        .header("X-Forwarded-For", caller)
        .header("X-Forwarded-Method", "GET")
        .header("X-Forwarded-Uri", path);
    let response = client.try_send(&request)?;
    let Some(packed) = response.header("x-tidegate-reply") else {
        assert_eq!(response.status, 200, "{response:?}");
        return Ok(response);
    };
    assert_eq!(response.status, 403, "nginx would not refuse: {response:?}");
    client.try_send(&get("/reply").header("X-Tidegate-Reply", packed))
}

pub fn upstream(port: u16) -> Upstream {
    Upstream::listen(port, true, |request, connection| {
        let text = format!(
            "{} {}",
            request.header("soak-id").unwrap_or_default(),
            request.body.len()
        );
        match request.header("soak-response") {
            Some("chunked") => {
                connection.write("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n");
                connection
                    .write(format!("{:x}\r\n{text}\r\n", text.len()))
                    .write("0\r\n\r\n")
            }
            Some("large") => connection.write(format!(
                "HTTP/1.1 200 OK\r\nContent-Length: 60000\r\n\r\n{text:60000}"
            )),
            _ => connection.write(format!(
                "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{text}",
                text.len()
            )),
        };
        true
    })
}

/// With the length of its body.
fn any_request(path: &str, random: &mut StdRng) -> (Request, usize) {
    let call = |length| {
        let padding = "a".repeat(length);
        format!(
            r#"{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{{"name":"a","text":"{padding}"}}}}"#
        )
    };
    let (path, body) = match random.random_range(0..40) {
        0 => (format!("{path}/mcp"), call(100_000)),
        1..6 => (format!("{path}/mcp"), call(500)),
        6..14 => (path.to_owned(), "a".repeat(random.random_range(1..3000))),
        _ => return (get(path), 0),
    };
    let request = post(&path, body.as_str()).header("Content-Type", "application/json");
    (
        if random.random_bool(0.3) {
            request.chunked()
        } else {
            request
        },
        body.len(),
    )
}

/// One thread's callers. Each asks for half as much again as its allowance, and then a new one takes its place.
pub fn send(thread: usize, nodes: [Node; 2], until: Instant) -> Ledger {
    let (random, mut ledger) = (&mut StdRng::seed_from_u64(thread as u64), Ledger::default());
    let mut numbers = (thread..).step_by(THREADS);
    let mut callers: Vec<_> = numbers.by_ref().take(CALLERS_AT_ONCE).collect();
    let mut clients = HashMap::new();
    for id in (thread..)
        .step_by(THREADS)
        .take_while(|_| Instant::now() < until)
    {
        let (node, caller) = (
            random.random_range(0..2),
            callers.choose_mut(random).unwrap(),
        );
        // Checks spend the same allowances as the requests that are forwarded.
        let is_check = random.random_bool(0.15);
        let server = if is_check {
            nodes[node].checks
        } else {
            nodes[node].proxy
        };
        let Some(mut client) = clients
            .remove(&server)
            .or_else(|| Client::try_connect(server, None).ok())
        else {
            continue;
        };
        if !is_check && random.random_bool(0.02) {
            // A stranger who hangs up, maybe halfway through its request.
            let request = any_request("/open", random)
                .0
                .header("X-Forwarded-For", address(id + (1 << 30)));
            let bytes = request.bytes();
            client.write(
                &bytes[..bytes.len()
                    - random.random_range(0..2) * random.random_range(0..bytes.len())],
            );
            continue;
        }
        let (scope, path) = if *caller / THREADS % 2 == 1 {
            (Scope::Fleet, "/fleet")
        } else {
            (Scope::Node(node), "/node")
        };
        let (request, length) = any_request(path, random);
        let manner = ["chunked", "large"]
            .get(random.random_range(0..10))
            .unwrap_or(&"plain");
        let request = request
            .header("X-Forwarded-For", address(*caller))
            .header("Soak-Id", id)
            .header("Soak-Response", manner);
        let response = if is_check {
            check(&mut client, get("/check"), path, address(*caller)).ok()
        } else {
            client.try_send(&request).ok()
        };
        ledger.checks += usize::from(is_check && response.is_some());
        let told = match &response {
            Some(response) if response.status == 429 || response.text().contains("isError") => {
                Told::Refused
            }
            Some(response) if response.status == 200 => {
                let signature = if is_check {
                    String::new()
                } else {
                    format!("{id} {length}")
                };
                assert_eq!(
                    response.text().trim_end(),
                    signature,
                    "the response to another request"
                );
                Told::Passed {
                    remaining: response.remaining() as usize,
                }
            }
            Some(response) if !matches!(response.status, 502 | 503) => panic!("{response:?}"),
            _ => Told::Nothing,
        };
        if response.is_some_and(|response| response.header("connection") != Some("close")) {
            clients.insert(server, client);
        }
        let entries = ledger.accounts.entry((scope, *caller)).or_default();
        entries.push(Entry {
            at: Instant::now(),
            node,
            told,
        });
        if entries.len() >= ALLOWANCE * 3 / 2 {
            *caller = numbers.next().unwrap();
        }
        sleep(1);
    }
    ledger
}
