//! Parsing the head of an upstream's response. It accepts what Pingora's parser does.

use super::framing::{BadFraming, Framing};
use crate::message::{Field, Header, Headers};
use httparse::{ParserConfig, Status};
use std::mem::MaybeUninit;

/// Pingora's bound.
const MAX_HEADER_LINES: usize = 256;
/// Pingora's bound.
const MAX_HEAD_BYTES: usize = 1 << 20;

/// The head of an upstream's response, whichever protocol carried it.
pub struct ResponseHead<'a> {
    /// The status code.
    pub status: u16,
    /// The reason phrase, which may be empty.
    pub reason: &'a str,
    /// The headers, as the upstream sent them.
    pub headers: &'a Headers<'a>,
    /// Where the body ends.
    pub framing: Framing,
}

impl ResponseHead<'_> {
    /// Whether another head follows it. A 101 is final, since another protocol follows it.
    pub fn is_interim(&self) -> bool {
        self.status < 200 && self.status != 101
    }
}

/// What a response's head says about the rest of its connection.
#[derive(Clone, Copy, Debug)]
pub struct ParsedResponse {
    /// The bytes that the head takes.
    pub length: usize,
    /// Whether another head follows it.
    pub is_interim: bool,
    /// Whether it is a 101, so that another protocol follows it.
    pub is_switch: bool,
    /// Where the body, or that protocol, ends.
    pub framing: Framing,
    /// Whether the connection can carry another request after the body.
    pub keeps_alive: bool,
}

/// Why an upstream's bytes are no response.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadResponse {
    /// The head is not HTTP/1.
    #[error("its head is malformed: {0}")]
    Syntax(#[from] httparse::Error),
    /// The head has no end within the bound.
    #[error("its head is too large")]
    TooLarge,
    /// The status is below 100, or is 101 where no upgrade was asked for.
    #[error("its status is {0}")]
    Status(u16),
    /// The end of the body cannot be found.
    #[error(transparent)]
    Framing(#[from] BadFraming),
}

/// Parses a response, and lends its head to `take`. `None` if the head has not all arrived.
#[inline(always)]
pub fn parse_response(
    bytes: &[u8],
    is_to_head: bool,
    take: impl FnOnce(&ResponseHead),
) -> Result<Option<ParsedResponse>, BadResponse> {
    let mut lines = [const { MaybeUninit::uninit() }; MAX_HEADER_LINES];
    let mut parsed = httparse::Response::new(&mut []);
    let mut parser = ParserConfig::default();
    let mut status = parser.parse_response_with_uninit_headers(&mut parsed, bytes, &mut lines);
    let has_obsolete_syntax = status.is_err();
    let mut lenient_lines;
    if has_obsolete_syntax {
        // A proxy must mend these two (RFC 9112 section 5).
        parser.allow_spaces_after_header_name_in_responses(true);
        parser.allow_obsolete_multiline_headers_in_responses(true);
        lenient_lines = vec![MaybeUninit::uninit(); MAX_HEADER_LINES];
        status = parser.parse_response_with_uninit_headers(&mut parsed, bytes, &mut lenient_lines);
    }
    let length = match status? {
        Status::Complete(length) => length,
        Status::Partial if bytes.len() < MAX_HEAD_BYTES => return Ok(None),
        Status::Partial => return Err(BadResponse::TooLarge),
    };
    let status = parsed.code.unwrap_or(0);
    if status < 100 {
        return Err(BadResponse::Status(status));
    }

    let unfolded_values: Vec<_>;
    let unfolded_lines: Vec<_>;
    let mut lines = &*parsed.headers;
    if has_obsolete_syntax {
        unfolded_values = lines
            .iter()
            .map(|line| pingora::http::header_value_from_slice(line.value))
            .collect();
        let pairs = lines.iter().zip(&unfolded_values);
        unfolded_lines = pairs
            .map(|(line, value)| Header {
                name: line.name,
                value: value.as_bytes(),
            })
            .collect();
        lines = &unfolded_lines;
    }
    let headers = Headers::new(lines);
    let framing = Framing::of_response(status, is_to_head, &headers)?;
    let head = ResponseHead {
        status,
        reason: parsed.reason.unwrap_or_default(),
        headers: &headers,
        framing,
    };
    take(&head);

    let is_switch = status == 101;
    let framing = if is_switch {
        Framing::UntilClose
    } else {
        framing
    };
    let has_two_framings =
        headers.has(Field::TransferEncoding) && headers.has(Field::ContentLength);
    let has_clear_end = !has_two_framings && framing != Framing::UntilClose;
    Ok(Some(ParsedResponse {
        length,
        is_interim: head.is_interim(),
        is_switch,
        framing,
        keeps_alive: has_clear_end && parsed.version == Some(1) && !headers.asks_to_close(),
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_is_kept_only_where_the_end_of_the_body_is_clear() {
        let cases = [
            ("HTTP/1.1 200 OK\r\nContent-Length: 2, 2", true),
            ("HTTP/1.1 204 ", true),
            ("HTTP/1.1 200 OK", false),
            ("HTTP/1.0 200 OK\r\nContent-Length: 2", false),
            (
                "HTTP/1.1 200 OK\r\nContent-Length: 2\r\nTransfer-Encoding: chunked",
                false,
            ),
        ];
        for (head, keeps_alive) in cases {
            let parsed = parse_response(format!("{head}\r\n\r\n").as_bytes(), false, |_| {});
            assert_eq!(parsed.unwrap().unwrap().keeps_alive, keeps_alive, "{head}");
        }
    }

    #[test]
    fn a_folded_line_reaches_the_caller_as_one() {
        let mut value = Vec::<u8>::new();
        let bytes = b"HTTP/1.1 204 \r\nX : a\r\n b\r\n\r\n";
        parse_response(bytes, false, |head| {
            value.extend(head.headers.named("x").flatten())
        })
        .unwrap();
        assert_eq!(value, b"a b");
    }
}
