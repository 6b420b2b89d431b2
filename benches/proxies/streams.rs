//! Event streams and WebSockets, of which the benchmark holds both ends.

use crate::common::support::{Client, Message, Request, get};
use std::io::{BufReader, Read};
use std::net::{SocketAddr, TcpListener};

const EVENTS_HEAD: &str =
    "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n";
/// The key and its answer are the example in RFC 6455.
const WEBSOCKET_KEY: &str = "dGhlIHNhbXBsZSBub25jZQ==";
const WEBSOCKET_HEAD: &str = "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\n\
    Upgrade: websocket\r\nSec-WebSocket-Accept: s3pPLMBiTxaQ9kYGzzhZRbK+xOo=\r\n\r\n";

/// An upstream whose streams the benchmark writes by hand.
pub struct Source(TcpListener);

/// Both ends of one stream.
pub struct Stream {
    pub caller: Client,
    pub server: Client,
}

impl Source {
    pub fn new() -> Self {
        Self(TcpListener::bind("127.0.0.1:0").unwrap())
    }

    pub fn address(&self) -> SocketAddr {
        self.0.local_addr().unwrap()
    }

    pub fn open_events(&self, proxy: SocketAddr, request: &Request) -> Stream {
        self.open(proxy, request, EVENTS_HEAD, 200)
    }

    pub fn open_websocket(&self, proxy: SocketAddr) -> Stream {
        let request = get("/socket")
            .header("Connection", "Upgrade")
            .header("Upgrade", "websocket")
            .header("Sec-WebSocket-Version", 13)
            .header("Sec-WebSocket-Key", WEBSOCKET_KEY);
        self.open(proxy, &request, WEBSOCKET_HEAD, 101)
    }

    fn open(&self, proxy: SocketAddr, request: &Request, head: &str, status: u16) -> Stream {
        let mut caller = Client::connect(proxy, None);
        caller.write(request.bytes());
        let (socket, _) = self.0.accept().unwrap();
        socket.set_nodelay(true).unwrap();
        let mut server = Client(BufReader::new(socket));
        let mut forwarded = Message::read_head(&mut server.0).unwrap();
        forwarded.read_body(&mut server.0).unwrap();
        server.write(head);
        assert_eq!(caller.head().status, status);
        Stream { caller, server }
    }
}

impl Stream {
    /// Sends one event, and waits until the caller has all of it.
    pub fn pass(&mut self, event: &str) {
        pass_events(std::slice::from_mut(self), event);
    }
}

/// Sends an event on each stream, and then waits for them all.
pub fn pass_events(streams: &mut [Stream], event: &str) {
    let chunk = format!("{:x}\r\n{event}\r\n", event.len());
    for stream in &mut *streams {
        stream.server.write(&chunk);
    }
    for stream in streams {
        expect(&mut stream.caller, chunk.as_bytes());
    }
}

/// Sends a message of 100 bytes from each caller, and then one back. Gives the number of messages.
pub fn echo_messages(streams: &mut [Stream]) -> usize {
    let masked = [&[0x81, 0x80 + 100, 0, 0, 0, 0][..], &[b'x'; 100]].concat();
    let plain = [&[0x81, 100][..], &[b'x'; 100]].concat();
    for stream in &mut *streams {
        stream.caller.write(&masked);
    }
    for stream in &mut *streams {
        expect(&mut stream.server, &masked);
        stream.server.write(&plain);
    }
    for stream in &mut *streams {
        expect(&mut stream.caller, &plain);
    }
    2 * streams.len()
}

/// A proxy may write a chunk's size in either case.
fn expect(end: &mut Client, bytes: &[u8]) {
    let mut received = vec![0; bytes.len()];
    end.0.read_exact(&mut received).unwrap();
    assert!(received.eq_ignore_ascii_case(bytes));
}
