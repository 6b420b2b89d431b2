//! What a line of an access log says about its request, in whichever format it was written.

use super::time::LoggedTime;
use crate::address::Address;
use crate::caller::Identity;
use crate::clock::WallTime;
use crate::llm::Tokens;
use crate::message::{split_target, split_url};
use bstr::ByteSlice;
use smallvec::SmallVec;
use std::sync::Arc;

/// Why a line gives no request. Each message completes "the line cannot be read, because".
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LineError {
    /// It is some other message of the server. Such a line does not count as unreadable.
    #[error("it is not an access log line")]
    OtherMessage,
    /// No built-in format fits.
    #[error("it is in no known format; for a custom format of nginx, give --log-format")]
    UnknownFormat,
    /// The user's format fits only up to this part of it.
    #[error("it stops matching --log-format at {0}")]
    Mismatch(String),
    /// It starts as JSON, and does not go on so.
    #[error("it is not valid JSON, or is cut short")]
    Json,
    /// It is in a known format of JSON, but for this member.
    #[error("it has no `{0}`")]
    Missing(&'static str),
    /// The time is missing, out of range, or in an unknown layout.
    #[error("its time is in no known format, or is not a real one")]
    Time,
    /// What the caller sent was not HTTP.
    #[error("its request has no HTTP method and path")]
    Request,
    /// The caller's field holds something else, such as a name.
    #[error("its caller is not an IP address")]
    Address,
    /// The caller's field is empty.
    #[error(
        "it names no caller; where only X-Forwarded-For is logged, the proxy must set that header \
         (`use_remote_address` in Envoy)"
    )]
    NoCaller,
    /// The caller's field is a list, and `trusted_proxies` does not settle which entry counts.
    #[error("it lists several addresses; put those of your proxies in `trusted_proxies`")]
    AddressList,
    /// Two fields hold addresses.
    #[error("two of its fields could be the caller's address; give --log-format")]
    TwoAddresses,
    /// It has a carriage return inside.
    #[error("the log ends its lines with CR alone, not with LF or CRLF")]
    CarriageReturn,
    /// It has NUL bytes.
    #[error("it has NUL bytes, as UTF-16 and binary files do; give UTF-8, plain or gzipped")]
    Binary,
    /// The reader has cut it.
    #[error("it is longer than 1 MiB")]
    TooLong,
}

/// One logged request.
#[derive(Debug)]
pub struct Line {
    /// When it began, as nearly as the log tells.
    pub time: WallTime,
    /// The address that it came from.
    pub address: Address,
    /// The status of its response, or zero if there was none.
    pub status: u16,
    /// Whether tidegate logged it. Only that log has identities, MCP calls and costs.
    pub is_own: bool,
    /// Whether `address` comes from a request header alone.
    pub is_address_from_header: bool,
    /// Whether the logged time has no fraction of a second.
    pub has_whole_seconds: bool,
    /// Whether the logged time names no time zone.
    pub lacks_zone: bool,
    /// Whether the target has a query. That is kept only if the policy reads queries.
    pub has_query: bool,
    /// Whatever else the log has. It is boxed because most lines have nothing else.
    pub details: Option<Box<Details>>,
    /// The method, the target and the host, joined. Most fit inline, which saves the gate's thread a
    /// cache miss.
    text: SmallVec<u8, 48>,
    /// Where the method and the target end in `text`.
    ends: [u32; 2],
}

/// The parts of a request that only some logs have.
#[derive(Debug, Default)]
pub struct Details {
    /// The names and values of the request headers that the policy may use.
    pub headers: Vec<(String, String)>,
    /// The names and values of the response's cost headers.
    pub costs: Vec<(String, String)>,
    /// The words of `per` for values that the caller chose, and those values.
    pub values: Vec<(String, String)>,
    /// The identities of the request's credentials.
    pub identities: Vec<Arc<Identity>>,
    /// For a call of a language model, the model and its tokens.
    pub model_call: Option<(Option<String>, Tokens)>,
    /// An MCP body, rebuilt from the logged calls.
    pub body: Option<Vec<u8>>,
}

impl Line {
    /// The method, the target and the host.
    pub fn request(&self) -> [&str; 3] {
        let [method, target] = self.ends.map(|end| end as usize);
        let text = self.text.to_str().unwrap_or_default();
        [&text[..method], &text[method..target], &text[target..]]
    }

    /// Fails if the method and target are not those of an HTTP request.
    pub(super) fn new(
        time: LoggedTime,
        address: Address,
        [method, target, host]: [&str; 3],
        status: u16,
        keeps_query: bool,
    ) -> Result<Self, LineError> {
        let (host, target) = split_url(target).unwrap_or((host, target));
        let path = split_target(target).0;
        let is_method_byte = |byte: u8| byte.is_ascii_alphabetic() || byte == b'-';
        let is_method = !matches!(method, "" | "-") && method.bytes().all(is_method_byte);
        let is_path = path.starts_with('/') || path == "*";
        if !is_method || !is_path {
            return Err(LineError::Request);
        }
        let target = if keeps_query { target } else { path };
        let ends = [method.len() as u32, (method.len() + target.len()) as u32];
        let mut text = SmallVec::new();
        for part in [method, target, host] {
            text.extend(part.as_bytes());
        }
        Ok(Self {
            time: time.wall,
            address,
            status,
            is_own: false,
            is_address_from_header: false,
            has_whole_seconds: time.is_whole,
            lacks_zone: time.lacks_zone,
            has_query: target.len() > path.len(),
            details: None,
            text,
            ends,
        })
    }

    /// Attaches the request's headers, if there are any.
    pub(super) fn with_headers(self, headers: Vec<(String, String)>) -> Self {
        if headers.is_empty() {
            return self;
        }
        self.with_details(Details {
            headers,
            ..Details::default()
        })
    }

    /// Attaches `details`, unless they are empty.
    pub(super) fn with_details(mut self, details: Details) -> Self {
        let is_empty = details.headers.is_empty()
            && details.costs.is_empty()
            && details.values.is_empty()
            && details.identities.is_empty()
            && details.model_call.is_none()
            && details.body.is_none();
        if !is_empty {
            self.details = Some(Box::new(details));
        }
        self
    }
}
