//! Every header and body that tidegate writes to a caller. Nothing here decides anything.
//!
//! | File | Writes |
//! |---|---|
//! | `limit_headers.rs` | the `RateLimit` headers, in each dialect |
//! | `own_replies.rs` | refusals, errors and redirects |
//! | `response_headers.rs` | the headers of the upstream's response, as the caller gets them |

mod bound;
mod cause;
mod jsonrpc;
mod limit_headers;
mod model_errors;
mod model_headers;
mod over_limit;
mod own_replies;
mod problem;
mod request_id;
mod response_headers;
mod template;

pub use bound::Bound;
pub use cause::{Cause, UpstreamError};
pub(crate) use jsonrpc::refuse_calls;
pub use limit_headers::{Dialects, LimitHeaders, LimitUsage, ReplyStyle};
pub(crate) use over_limit::put_wait;
pub use over_limit::{OverLimit, Renewal};
pub use own_replies::CustomReply;
pub use problem::Problem;
pub use request_id::RequestId;
pub use template::{Escape, Template, TemplateValues};
pub(crate) use template::{Piece, split_variables};

use crate::message::HeaderList;

/// The headers in which a check that has passed names the account, the app, the plan and the key.
pub const IDENTITY_HEADERS: [&str; 4] = [
    "X-Tidegate-Account",
    "X-Tidegate-App",
    "X-Tidegate-Plan",
    "X-Tidegate-Key",
];

/// A whole response that tidegate makes itself. The caller's protocol adds the length and the date.
#[derive(Debug)]
pub struct Reply {
    /// The status code.
    pub status: u16,
    /// The headers.
    pub headers: HeaderList,
    /// The body. The protocol leaves it out if the request was HEAD.
    pub body: Vec<u8>,
}

/// The usual reason phrase of a status, or nothing if it has none.
pub(crate) fn reason_phrase(status: u16) -> &'static str {
    let status = http::StatusCode::from_u16(status).ok();
    status
        .and_then(|status| status.canonical_reason())
        .unwrap_or_default()
}

/// Appends text as it stands between the quotes of a JSON string.
pub(crate) fn put_json_text(out: &mut Vec<u8>, text: &str) {
    // With no early exit, the compiler checks many bytes at once.
    let is_plain = text.bytes().fold(true, |is_plain, byte| {
        is_plain & (byte >= b' ') & (byte != b'"') & (byte != b'\\')
    });
    if is_plain {
        out.extend_from_slice(text.as_bytes());
        return;
    }
    let quoted = serde_json::Value::from(text).to_string();
    out.extend_from_slice(&quoted.as_bytes()[1..quoted.len() - 1]);
}
