//! The default bodies, in `application/problem+json` (RFC 9457).

use super::template::TemplateValues;
use super::{Cause, LimitUsage, RequestId, put_json_text, reason_phrase};
use crate::caller::TooManyCredentials;
use crate::llm::CallError;
use crate::mcp::BodyError;
use crate::message::{Put, TooManyMethods, UnreadableField};
use std::borrow::Cow;

pub(super) const MEDIA_TYPE: &str = "application/problem+json";
/// The start of a refusal's body, with the problem type of the IETF draft on `RateLimit`.
macro_rules! quota_exceeded {
    () => {
        r#"{"type":"https://iana.org/assignments/http-problem-types#quota-exceeded","#
    };
}

/// What [`open`] writes for the usual refusal. A flood sends little else, so it is written out.
const OPENING_OF_429: &str = concat!(
    quota_exceeded!(),
    r#""title":"Too Many Requests","status":429,"code":"rateLimited","detail":""#
);
/// Room for a whole body, unless its detail is long.
const BODY_CAPACITY: usize = 320;

/// A reason for tidegate to reply by itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    /// The status code.
    pub status: u16,
    /// A word that callers' programs can rely on.
    pub code: &'static str,
    /// A sentence for people.
    pub detail: Cow<'static, str>,
    /// For the operator, if it is a 5xx of tidegate's own making.
    pub cause: Option<Cause>,
}

impl Problem {
    pub(crate) const DENIED: Self = Self::new(
        403,
        "denied",
        "Requests from this address are not accepted.",
    );
    pub(crate) const NOT_SERVED: Self = Self::new(403, "notServed", "This request is not served.");
    pub(crate) const NO_ROUTE: Self = Self::new(404, "noRoute", "No route matches this request.");
    pub(crate) const CONNECT: Self = Self::new(501, "notImplemented", "CONNECT is not supported.")
        .because(Cause::NotImplemented);
    pub(crate) const CODING: Self = Self::new(
        501,
        "notImplemented",
        "No transfer coding but chunked is supported.",
    )
    .because(Cause::NotImplemented);
    pub(crate) const LAST_HOP: Self = Self::new(
        501,
        "notImplemented",
        "Max-Forwards is 0, and this proxy does not respond to OPTIONS or TRACE itself.",
    )
    .because(Cause::NotImplemented);
    pub(crate) const LONG_TARGET: Self =
        Self::new(414, "targetTooLong", "The request's target is too long.");
    pub(crate) const SLOW_HEAD: Self = Self::new(
        408,
        "requestTimeout",
        "The request's head did not arrive in time.",
    );
    pub(crate) const SLOW_BODY: Self = Self::new(
        408,
        "requestTimeout",
        "The request's body paused for too long.",
    );
    pub(crate) const EXPECTATION: Self = Self::new(
        417,
        "expectationFailed",
        "Only Expect: 100-continue is supported.",
    );
    pub(crate) const LARGE_HEAD: Self = Self::new(
        431,
        "headTooLarge",
        "The request's head is too large, or has too many lines.",
    );
    pub(crate) const AMBIGUOUS_PATH: Self =
        Self::malformed("The path mixes too many spellings that servers read differently.");
    pub(crate) const MISDIRECTED: Self = Self::new(
        421,
        "misdirectedRequest",
        "This path is not served for this host.",
    );
    pub(crate) const FOREIGN_ORIGIN: Self = Self::new(
        403,
        "originNotAllowed",
        "Requests from this Origin are not accepted.",
    );
    pub(crate) const SEVERAL_TOOLS: Self = Self::malformed("A tool call names more than one tool.");
    pub(crate) const BAD_TOKEN: Self = Self::new(
        401,
        "invalidToken",
        "The token has expired or is not valid.",
    );
    pub(crate) const NO_CREDENTIAL: Self = Self::new(
        401,
        "credentialRequired",
        "This request needs an API key or a token.",
    );
    pub(crate) const BAD_CREDENTIAL: Self = Self::new(
        401,
        "invalidCredential",
        "The key or token has expired, or is not valid.",
    );
    pub(crate) const NO_TRACE: Self =
        Self::new(405, "methodNotAllowed", "TRACE is not supported here.");
    pub(crate) const BAD_GATEWAY: Self = Self::new(
        502,
        "upstreamUnavailable",
        "The upstream gave no usable response.",
    );
    pub(crate) const UPSTREAM_TIMEOUT: Self = Self::new(
        504,
        "upstreamTimeout",
        "The upstream did not respond in time.",
    );
    pub(crate) const NO_STORE: Self = Self::new(
        503,
        "storeUnavailable",
        "The request cannot be counted just now.",
    )
    .because(Cause::StoreDown);
    pub(crate) const STOPPING: Self = Self::new(
        503,
        "shuttingDown",
        "The server stopped before the request was done.",
    )
    .because(Cause::Shutdown);

    const fn new(status: u16, code: &'static str, detail: &'static str) -> Self {
        Self {
            status,
            code,
            detail: Cow::Borrowed(detail),
            cause: None,
        }
    }

    const fn because(mut self, cause: Cause) -> Self {
        self.cause = Some(cause);
        self
    }

    pub(crate) const fn unchecked_credential(cause: Cause) -> Self {
        let detail = "The key or token cannot be checked just now.";
        Self::new(503, "credentialNotChecked", detail).because(cause)
    }

    pub(crate) const fn malformed(detail: &'static str) -> Self {
        Self::new(400, "malformedRequest", detail)
    }

    pub(crate) fn large_body(max_length: usize) -> Self {
        Self {
            status: 413,
            code: "bodyTooLarge",
            detail: format!("This body may have at most {max_length} bytes.").into(),
            cause: None,
        }
    }

    /// `word` is that of the limit's `per`.
    pub(crate) fn unreadable_value(word: &str, cause: &UnreadableField) -> Self {
        Self {
            status: if *cause == UnreadableField::OtherType {
                415
            } else {
                400
            },
            code: "bodyNotInspectable",
            detail: format!("Requests are counted by {word}, so {cause}.").into(),
            cause: None,
        }
    }

    pub(crate) fn differing_values(word: &str) -> Self {
        Self {
            detail: format!("The request has more than one value for {word}.").into(),
            ..Self::malformed("")
        }
    }

    /// A refusal, for a caller who is shown only its text.
    pub(super) fn over_limit(status: u16, detail: String) -> Self {
        Self {
            status,
            code: "rateLimited",
            detail: detail.into(),
            cause: None,
        }
    }

    pub(crate) fn never_fits(cost: u64, values: &TemplateValues) -> Self {
        let TemplateValues { policy, limit, .. } = values;
        let detail = format!(
            "This request costs {cost}, and the limit '{policy}' never allows more than {limit} at once."
        );
        Self {
            status: 429,
            code: "costExceedsLimit",
            detail: detail.into(),
            cause: None,
        }
    }

    /// The `Retry-After` for a problem that may be over at any moment.
    pub(crate) fn retry_after(&self) -> Option<u64> {
        (self.status == 503).then_some(1)
    }

    pub(super) fn render(&self, request_id: &RequestId) -> Vec<u8> {
        let mut out = Vec::with_capacity(BODY_CAPACITY);
        open(&mut out, "{", self.status, self.code);
        put_json_text(&mut out, &self.detail);
        out.put("\"");
        close(out, request_id)
    }
}

impl From<TooManyCredentials> for Problem {
    fn from(_: TooManyCredentials) -> Self {
        Self::malformed("The request carries too many credentials.")
    }
}

impl From<TooManyMethods> for Problem {
    fn from(_: TooManyMethods) -> Self {
        Self::malformed("The request names too many methods to be taken for.")
    }
}

impl From<CallError> for Problem {
    fn from(cause: CallError) -> Self {
        Self {
            status: 400,
            code: "bodyNotInspectable",
            detail: cause.to_string().into(),
            cause: None,
        }
    }
}

impl From<BodyError> for Problem {
    fn from(cause: BodyError) -> Self {
        let status = match cause {
            BodyError::Encoded | BodyError::Charset => 415,
            BodyError::LargeBatch => 413,
            BodyError::Upgrade | BodyError::NotJson(_) => 400,
        };
        Self {
            status,
            code: "bodyNotInspectable",
            detail: cause.to_string().into(),
            cause: None,
        }
    }
}

/// `put_detail` writes the inside of a JSON string. `all` are the limits that the response shows.
#[inline(always)]
pub(super) fn refusal(
    status: u16,
    put_detail: impl FnOnce(&mut Vec<u8>),
    all: &[LimitUsage],
    request_id: &RequestId,
) -> Vec<u8> {
    let mut out = Vec::with_capacity(BODY_CAPACITY);
    if status == 429 {
        out.put(OPENING_OF_429);
    } else {
        open(&mut out, quota_exceeded!(), status, "rateLimited");
    }
    put_detail(&mut out);
    out.put("\",\"violated-policies\":[");
    for (index, spent) in all.iter().filter(|usage| usage.is_spent).enumerate() {
        if index > 0 {
            out.put(",");
        }
        out.put("\"").put(spent.name).put("\"");
    }
    out.put("]");
    close(out, request_id)
}

/// Writes the body up to the start of the detail's text.
fn open(out: &mut Vec<u8>, start: &str, status: u16, code: &str) {
    out.put(start)
        .put("\"title\":\"")
        .put(reason_phrase(status));
    out.put("\",\"status\":").put_number(status.into());
    out.put(",\"code\":\"").put(code).put("\",\"detail\":\"");
}

#[inline(always)]
fn close(mut out: Vec<u8>, request_id: &RequestId) -> Vec<u8> {
    request_id.put_json(out.put(",\"request_id\":\""));
    out.put("\"}\n");
    out
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_written_out_opening_is_the_general_one() {
        let mut out = Vec::new();
        open(&mut out, quota_exceeded!(), 429, "rateLimited");
        assert_eq!(out, OPENING_OF_429.as_bytes());
    }
}
