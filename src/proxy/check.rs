//! A listener with `decide_for`: reading the original request from a check, and replying as its proxy expects.

use super::validate::validate;
use crate::config::{DecideFor, Policy};
use crate::message::{Field, HeaderList, HeaderSink, Headers, Put, Request, is_alike, split_url};
use crate::reply::{Cause, IDENTITY_HEADERS, Problem, Reply};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use percent_encoding::{CONTROLS, percent_encode};

/// nginx shows a caller nothing of a check's reply. So it gets the reply packed into this header, and
/// sends that to [`UNPACK_PATH`].
const PACKED_REPLY: &str = "X-Tidegate-Reply";
const UNPACK_PATH: &str = "/reply";
/// The most bytes of a reply that is packed. The snippet's `proxy_buffer_size` has room for that.
const MAX_PACKED: usize = 24 << 10;

const OWN_IDENTITY: Problem = Problem::malformed(
    "The request has a header that an upstream may take for the caller's identity.",
);

fn lacks(name: &str) -> Problem {
    Problem {
        status: 500,
        code: "badCheck",
        detail: format!("The proxy must set one {name} header in each check. `tidegate snippet` prints its settings.").into(),
        cause: Some(Cause::BadCheck),
    }
}

/// The request that a check asks about. `escaped` takes its target, if that is not UTF-8.
pub fn original<'a>(
    check: &Request<'a>,
    proxy: DecideFor,
    policy: &Policy,
    escaped: &'a mut String,
) -> Result<Request<'a>, Problem> {
    let headers = &check.headers;
    let mut original = Request {
        headers: headers.clone(),
        ..*check
    };
    if !headers.has(Field::ForwardedFor) {
        return Err(lacks("X-Forwarded-For"));
    }
    if headers
        .iter()
        .any(|(_, line)| looks_like_identity(line.name))
    {
        return Err(OWN_IDENTITY);
    }
    // Envoy's check has the method, the path and the host of the original.
    if proxy != DecideFor::Envoy {
        let text = |name| std::str::from_utf8(only_value(headers, name)?).map_err(|_| lacks(name));
        original.method = text("X-Forwarded-Method")?;
        let target = only_value(headers, "X-Forwarded-Uri")?;
        let target = match std::str::from_utf8(target) {
            Ok(target) => target,
            Err(_) => {
                escaped.extend(percent_encode(target, CONTROLS));
                escaped
            }
        };
        original.target = split_url(target).map_or(target, |(_, rest)| rest);
        let host = match text("X-Forwarded-Host") {
            // An HTTP/1.0 request need not name one.
            Err(_) if !policy.router.has_host_rules() && policy.server.hosts.is_empty() => None,
            host => Some(host?),
        };
        validate(&mut original, host)?;
    }
    original.has_body = !matches!(original.method, "GET" | "HEAD" | "OPTIONS");
    Ok(original)
}

fn only_value<'a>(headers: &Headers<'a>, name: &str) -> Result<&'a [u8], Problem> {
    let mut values = headers.named(name);
    match (values.next(), values.next()) {
        (Some(value @ [_, ..]), None) => Ok(value),
        _ => Err(lacks(name)),
    }
}

/// A proxy may pass such a header on, if it is spelled oddly or a location has settings of its own.
fn looks_like_identity(name: &str) -> bool {
    IDENTITY_HEADERS
        .iter()
        .any(|own| is_alike(name.as_bytes(), own))
}

/// Puts a reply that is meant for the caller in a form that its proxy cannot take for a pass.
pub fn for_caller(mut reply: Reply, proxy: DecideFor) -> Reply {
    match (proxy, reply.status) {
        (DecideFor::Nginx, _) => return pack(reply),
        // Envoy takes only 200 for a pass.
        (DecideFor::Envoy, 200) => reply.status = 203,
        // It takes any 5xx to mean that tidegate is down, and may then let the request pass.
        (DecideFor::Envoy, 503) => reply.status = 429,
        (DecideFor::Envoy, 500..) => reply.status = 403,
        (DecideFor::Traefik | DecideFor::Caddy, 200..300) => reply.status = 403,
        _ => {}
    }
    reply
}

/// What is packed is an HTTP/1.1 response. A body that does not fit is left out.
fn pack(reply: Reply) -> Reply {
    let mut response = Vec::new();
    response
        .put("HTTP/1.1 ")
        .put_number(reply.status.into())
        .put("\r\n");
    response.put(reply.headers.as_lines()).put("\r\n");
    if response.len() + reply.body.len() <= MAX_PACKED {
        response.put(reply.body);
    }
    let mut headers = HeaderList::default();
    headers.add_other(PACKED_REPLY, BASE64_STANDARD.encode(response).as_bytes());
    Reply {
        status: 403,
        headers,
        body: Vec::new(),
    }
}

/// The reply that nginx has sent back, if this is such a request. Only its settings choose the path.
pub fn unpack(check: &Request, proxy: DecideFor) -> Option<Reply> {
    if proxy != DecideFor::Nginx || check.path() != UNPACK_PATH {
        return None;
    }
    let bytes = BASE64_STANDARD
        .decode(check.headers.named(PACKED_REPLY).next()?)
        .ok()?;
    let mut lines = [httparse::EMPTY_HEADER; super::validate::MAX_HEADER_LINES];
    let mut response = httparse::Response::new(&mut lines);
    let httparse::Status::Complete(head_length) = response.parse(&bytes).ok()? else {
        return None;
    };
    let mut headers = HeaderList::default();
    for line in response.headers.iter() {
        headers.add_other(line.name, line.value);
    }
    Some(Reply {
        status: response.code?,
        headers,
        body: bytes[head_length..].into(),
    })
}
