//! An admitted request in the form that Pingora takes.

use super::exchange::{MAX_KEPT_FOR_RESEND, Upload};
use super::memory::{NARROW_H2_WINDOW, SESSION_MEMORY};
use crate::message::{self, Field, HeaderList};
use crate::proxy::body::BufferedBody;
use crate::proxy::downstream::Downstream;
use crate::proxy::forward::error::ForwardError;
use crate::proxy::upstream::Lane;
use crate::proxy::validate::escape_for_uri;
use crate::reply::Problem;
use bytes::Bytes;
use http::HeaderValue;
use pingora::http::RequestHeader;
use pingora::{ErrorType, OrErr};

pub const UNFORWARDABLE: Problem = Problem::malformed("The request cannot be forwarded as it is.");

pub struct Request {
    pub(super) head: RequestHeader,
    pub(super) upload: Upload,
    pub(super) options: Options,
    /// What forwarding it takes, apart from the bodies.
    pub memory: usize,
}

/// What the hooks and the session need to know about the request.
#[derive(Clone, Copy)]
pub(super) struct Options {
    pub lane: Lane,
    pub has_body: bool,
    /// Whether the body is known to be too long to keep for another attempt.
    pub has_long_body: bool,
    pub is_upgrade: bool,
    pub is_grpc: bool,
    /// Whether the caller has said that it takes trailers, and its protocol can carry them.
    pub takes_trailers: bool,
    /// What an HTTP/2 upstream may send ahead of the caller.
    pub h2_window: u32,
}

impl Request {
    /// `headers` are those for the upstream, and `body` is what has been read so far.
    #[inline(never)]
    pub fn new<D: Downstream>(
        request: &message::Request,
        target: &str,
        headers: HeaderList,
        body: BufferedBody,
        lane: Lane,
        downstream: &D,
    ) -> Result<Self, ForwardError> {
        let known_length = downstream
            .declared_length()
            .unwrap_or(body.as_ref().len() as u64);
        let options = Options {
            lane,
            has_long_body: known_length > MAX_KEPT_FOR_RESEND as u64,
            has_body: !(downstream.is_body_done() && body.as_ref().is_empty()),
            is_upgrade: downstream.wants_upgrade(),
            is_grpc: request.is_grpc(),
            takes_trailers: D::SENDS_TRAILERS && request.headers.lists(Field::Te, "trailers"),
            h2_window: NARROW_H2_WINDOW,
        };
        // Pingora copies the head, and writes it out once more.
        let memory = SESSION_MEMORY + 3 * (target.len() + headers.as_lines().len());
        let Ok(head) = build_head(
            request.method,
            &escape_for_uri(target),
            headers,
            D::KEEPS_CASE,
        ) else {
            return Err(ForwardError::BadRequest(UNFORWARDABLE));
        };
        Ok(Self {
            head,
            upload: Upload::new(body.into_bytes(), downstream.is_body_done()),
            options,
            memory,
        })
    }
}

fn build_head(
    method: &str,
    target: &str,
    headers: HeaderList,
    keeps_case: bool,
) -> pingora::Result<RequestHeader> {
    if !keeps_case {
        // With no letter case to keep, one map is enough, which costs half as much.
        let (mut parts, ()) = http::Request::new(()).into_parts();
        parts.method = method
            .parse()
            .or_err(ErrorType::InvalidHTTPHeader, "method")?;
        parts.uri = target
            .parse()
            .or_err(ErrorType::InvalidHTTPHeader, "target")?;
        parts.headers = headers.into_map(|_, _| false);
        return Ok(parts.into());
    }
    let (buffer, positions) = headers.into_parts();
    let buffer = Bytes::from(buffer);
    let mut head = RequestHeader::build(method, target.as_bytes(), Some(positions.len()))?;
    for position in positions {
        let value = HeaderValue::from_maybe_shared(buffer.slice(position.value));
        head.append_header(
            buffer.slice(position.name),
            value.or_err(ErrorType::InvalidHTTPHeader, "value")?,
        )?;
    }
    Ok(head)
}
