//! What is read from a request whose head is valid. Each input is the head and the body, as sent.

use serde_json::Value;
use std::mem::MaybeUninit;
use std::net::Ipv4Addr;
use std::sync::LazyLock;
use tidegate::config::{DecideFor, Policy};
use tidegate::message::{self, Field, FieldValues, Header, Headers, MethodOverrides, Request};
use tidegate::proxy::check::{for_caller, original, unpack};
use tidegate::proxy::http1::{MAX_HEADER_LINES, RequestHead};

const PACKED_REPLY: &str = "X-Tidegate-Reply";

fn with_request(input: &[u8], read: impl FnOnce(&Request, &[u8])) {
    let mut lines = [MaybeUninit::uninit(); MAX_HEADER_LINES];
    let peer = Ipv4Addr::LOCALHOST.into();
    if let Ok(head) = RequestHead::parse(input, &mut lines, 1 << 16, peer, false) {
        read(&head.request, &input[head.length..]);
    }
}

/// The request that a check asks about has a target that routes can be matched against.
pub fn check(input: &[u8]) {
    static POLICY: LazyLock<Policy> = LazyLock::new(|| {
        let file = "server.trusted_proxies = ['127.0.0.1']
            listeners = [{ address = '127.0.0.1:0', decide_for = 'nginx' }]";
        Policy::parse("".as_ref(), file).unwrap()
    });
    with_request(input, |check, _| {
        for proxy in [DecideFor::Nginx, DecideFor::Envoy] {
            if let Ok(request) = original(check, proxy, &POLICY, &mut String::new()) {
                assert!(matches!(request.path().as_bytes(), [] | [b'/', ..] | b"*"));
                assert!(!request.target.contains(['#', '\r', '\n']));
            }
        }
    });
}

/// The input is a response. It cannot add a line to the reply, and packing it again changes nothing.
pub fn packed_reply(input: &[u8]) {
    use base64::prelude::*;
    let unpacked = |value: &[u8]| {
        let name = PACKED_REPLY;
        let lines = [Header { name, value }];
        let request = Request {
            method: "GET",
            target: "/reply",
            host: b"a",
            headers: Headers::new(&lines),
            peer: Ipv4Addr::LOCALHOST.into(),
            tls: false,
            has_body: false,
        };
        unpack(&request, DecideFor::Nginx)
    };
    let Some(reply) = unpacked(BASE64_STANDARD.encode(input).as_bytes()) else {
        return;
    };
    let status = reply.status;
    let lines = reply.headers.as_lines().to_vec();
    let body = reply.body.clone();
    let count = |wanted| lines.iter().filter(|&&byte| byte == wanted).count();
    assert_eq!(count(b'\r'), count(b'\n'));
    // No reply of tidegate's has a status with a leading zero.
    if status < 100 {
        return;
    }
    let packed = for_caller(reply, DecideFor::Nginx);
    let value = &packed.headers.as_lines()[PACKED_REPLY.len() + 1..];
    let again = unpacked(value.trim_ascii()).unwrap();
    assert_eq!(again.status, status);
    assert_eq!(again.headers.as_lines(), lines);
    assert_eq!(again.body, body);
}

/// A value that an ordinary JSON parser finds is found too, unless the body is refused.
pub fn body_field(input: &[u8]) {
    with_request(input, |request, body| {
        let json = serde_json::from_slice::<Value>(body).unwrap_or_default();
        let is_json = request.headers.first(Field::ContentType) == Some(b"application/json");
        for (name, pointer) in [("email", "/email"), ("/users/0/name", "/users/0/name")] {
            let _ = FieldValues::new(name).read_url_encoded(request.query().as_bytes());
            let mut values = FieldValues::new(name);
            if values.read_body(request, body).is_ok()
                && is_json
                && let Some(Value::String(value)) = json.pointer(pointer)
            {
                assert!(values.found.contains(value));
            }
        }
        for header in request.headers.named("cookie") {
            for cookie in message::split(header, b';') {
                message::cookie_value(cookie, "email");
            }
        }
    });
}

/// The method that an ordinary JSON parser finds is found too, and each one is a plain word.
pub fn method_override(input: &[u8]) {
    with_request(input, |request, body| {
        let mut overrides = MethodOverrides::default();
        message::may_have_form(request);
        if overrides.read_head(request).is_err() || overrides.read_form(body, request).is_err() {
            return;
        }
        let methods = overrides.methods();
        let is_plain = |byte: u8| byte.is_ascii_uppercase() || byte == b'-';
        assert!(methods.iter().all(|method| method.bytes().all(is_plain)));
        let json = serde_json::from_slice::<Value>(body).unwrap_or_default();
        if json["_method"] == "DELETE" && request.method != "DELETE" {
            assert!(methods.contains(&"DELETE".into()));
        }
    });
}
