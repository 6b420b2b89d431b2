//! Why a request failed: the fixed words of the access log, the metrics and `tidegate why`.

use super::Bound;

/// How an attempt to get a response from an upstream's server went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum UpstreamError {
    /// The upstream's names resolve to no address.
    NoServer,
    /// Nothing listens at the server's address.
    ConnectRefused,
    /// `timeouts.connect` passed.
    ConnectTimeout,
    /// Any other failure to connect.
    ConnectFailed,
    /// The handshake failed, or the certificate is not trusted.
    TlsFailed,
    /// The connection ended before the head of a response.
    Closed,
    /// What came is not a valid head.
    BadResponse,
    /// `timeouts.response` passed.
    ResponseTimeout,
    /// The server responded with a 5xx of its own.
    Status,
    /// The body ended early, or its framing is broken.
    BodyCut,
    /// `timeouts.idle` passed within the body.
    BodyTimeout,
}

impl UpstreamError {
    /// The values of the `cause` label, in the order of the variants.
    pub const NAMES: [&str; 11] = [
        "no_server",
        "connect_refused",
        "connect_timeout",
        "connect_failed",
        "tls_failed",
        "closed",
        "bad_response",
        "response_timeout",
        "upstream_status",
        "body_cut",
        "body_timeout",
    ];

    /// Its word in the metrics and the access log.
    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }

    /// What the server did, as a sentence without its subject.
    pub fn predicate(self) -> &'static str {
        match self {
            Self::NoServer => "has no server, since no name of it resolves",
            Self::ConnectRefused => "refused the connection",
            Self::ConnectTimeout => "took no connection within `timeouts.connect`",
            Self::ConnectFailed => "could not be reached",
            Self::TlsFailed => "failed the TLS handshake, or its certificate is not trusted",
            Self::Closed => "closed the connection before it responded",
            Self::BadResponse => "sent something that is not a valid HTTP response",
            Self::ResponseTimeout => "did not respond within `timeouts.response`",
            Self::Status => "responded with a 5xx status of its own",
            Self::BodyCut => "broke off in the body of its response",
            Self::BodyTimeout => "paused in the body of its response for over `timeouts.idle`",
        }
    }
}

/// Why a request ended with a 5xx, or with its response cut short.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cause {
    /// The upstream gave no good response.
    Upstream(UpstreamError),
    /// A bound turned the request away, or ended it.
    Bound(Bound),
    /// The store gave no count, under `on_failure = "refuse"`.
    StoreDown,
    /// The identity server could not say whether a required token is good.
    IdentityDown,
    /// The list of keys has not yet come from its URL.
    KeysNotLoaded,
    /// A required token was not checked, since too many had just failed.
    TokenThrottled,
    /// The request outlasted `shutdown.grace`.
    Shutdown,
    /// The request uses a part of HTTP that tidegate lacks.
    NotImplemented,
    /// Another proxy's check lacks a header.
    BadCheck,
    /// The operator gave a refusal or a route's `reply` a 5xx status.
    CustomReply,
}

impl Cause {
    /// Its word in the access log.
    pub fn name(self) -> &'static str {
        match self {
            Self::Upstream(error) => error.name(),
            Self::Bound(_) => "bound",
            Self::StoreDown => "store_down",
            Self::IdentityDown => "identity_down",
            Self::KeysNotLoaded => "keys_not_loaded",
            Self::TokenThrottled => "token_throttled",
            Self::Shutdown => "shutdown",
            Self::NotImplemented => "not_implemented",
            Self::BadCheck => "bad_check",
            Self::CustomReply => "custom_reply",
        }
    }
}

/// A sentence for the operator.
impl std::fmt::Display for Cause {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Upstream(error) => return write!(f, "it {}", error.predicate()),
            Self::Bound(bound) => return bound.fmt(f),
            Self::StoreDown => "the store gave no count, and `on_failure` is \"refuse\"",
            Self::IdentityDown => "the identity server gave no usable response about the token",
            Self::KeysNotLoaded => "the list of keys had not yet been fetched",
            Self::TokenThrottled => "the token was not checked, since too many had just failed",
            Self::Shutdown => "tidegate was stopping, and the request outlasted `shutdown.grace`",
            Self::NotImplemented => {
                "tidegate does not support the request's CONNECT, transfer coding or Max-Forwards"
            }
            Self::BadCheck => "the proxy's check lacks a header that `tidegate snippet` sets",
            Self::CustomReply => "a table under [replies] sets this status",
        })
    }
}
