//! The variables that a text format can have: what each says about a request, and what its values
//! look like.
//!
//! They are nginx's, and a few more for the built-in formats. The names of those start with a
//! colon, which no name in nginx does.

/// A part of a request that a variable can give.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Field {
    /// The peer's address.
    Peer,
    /// The address in a PROXY protocol header. It replaces the peer's.
    ProxiedPeer,
    /// A request header that names the caller. It is used only in a format with no peer.
    Forwarded,
    /// When the request began.
    Start,
    /// When the line was written, which is after the response.
    End,
    /// The seconds between those two.
    Duration,
    /// The request line.
    Request,
    Method,
    Target,
    /// The query, in a format that logs it apart from the path.
    Query,
    Host,
    /// A first word that is only presumed to be the host.
    PresumedHost,
    /// Text that is presumed not to hold the caller, before and after the common format's time.
    BeforeTime,
    AfterTime,
    Status,
}

impl Field {
    pub const COUNT: usize = Self::Status as usize + 1;
}

/// What the values of a variable look like. It tells where a value ends that has no quotes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Shape {
    /// No spaces.
    Word,
    /// Digits, perhaps with a point or a minus sign. A dash or nothing means that there is no value.
    Number,
    /// Two words, as in a time with its zone.
    TwoWords,
    /// A time in any layout. It starts with a digit, unlike most user names in brackets.
    Time,
    /// Words, separated by a comma and a space, or by a colon between spaces.
    List,
    /// A request line, which ends in the HTTP version.
    RequestLine,
    /// Anything.
    Text,
}

impl Shape {
    pub fn has_spaces(self) -> bool {
        !matches!(self, Self::Word | Self::Number)
    }

    /// Whether `value` is a whole value of this shape, where `rest` follows it. The matcher has
    /// already seen to [`Self::has_spaces`].
    pub fn fits(self, value: &[u8], rest: &[u8]) -> bool {
        match self {
            Self::Word | Self::Text => true,
            Self::Number => value
                .iter()
                .all(|byte| matches!(byte, b'0'..=b'9' | b'.' | b'-')),
            Self::TwoWords => memchr::memchr_iter(b' ', value).count() == 1,
            Self::Time => value.first().is_none_or(u8::is_ascii_digit),
            Self::List => {
                let goes_on =
                    value.ends_with(b",") || value.ends_with(b" :") || rest.starts_with(b" : ");
                let is_separator = |at: usize| {
                    matches!(value[..at].last(), Some(b',' | b':'))
                        || value[at..].starts_with(b" :")
                };
                !goes_on && memchr::memchr_iter(b' ', value).all(is_separator)
            }
            Self::RequestLine => {
                let mut words = value.rsplit(|&byte| byte == b' ');
                words.next().is_some_and(|last| last.starts_with(b"HTTP/"))
            }
        }
    }
}

/// The variables that give a field. Where a format has several for one field, the earliest here is
/// used.
pub(super) const VARIABLES: &[(&str, Field, Shape)] = &[
    ("remote_addr", Field::Peer, Shape::Word),
    ("realip_remote_addr", Field::Peer, Shape::Word),
    ("proxy_add_x_forwarded_for", Field::Peer, Shape::List),
    (":addresses", Field::Peer, Shape::List),
    ("proxy_protocol_addr", Field::ProxiedPeer, Shape::Word),
    ("http_x_forwarded_for", Field::Forwarded, Shape::List),
    ("http_x_real_ip", Field::Forwarded, Shape::Word),
    ("http_cf_connecting_ip", Field::Forwarded, Shape::Word),
    ("http_true_client_ip", Field::Forwarded, Shape::Word),
    (":start", Field::Start, Shape::Word),
    ("msec", Field::End, Shape::Number),
    ("time_iso8601", Field::End, Shape::Word),
    ("time_local", Field::End, Shape::TwoWords),
    (":time", Field::End, Shape::Time),
    ("request_time", Field::Duration, Shape::Number),
    ("request", Field::Request, Shape::RequestLine),
    ("request_method", Field::Method, Shape::Word),
    ("request_uri", Field::Target, Shape::Word),
    ("uri", Field::Target, Shape::Text),
    ("document_uri", Field::Target, Shape::Text),
    ("args", Field::Query, Shape::Word),
    ("query_string", Field::Query, Shape::Word),
    ("host", Field::Host, Shape::Word),
    ("http_host", Field::Host, Shape::Word),
    ("server_name", Field::Host, Shape::Word),
    (":host", Field::PresumedHost, Shape::Word),
    (":before_time", Field::BeforeTime, Shape::Text),
    (":after_time", Field::AfterTime, Shape::Text),
    ("status", Field::Status, Shape::Number),
];

/// The shape of any variable, known or not.
pub(super) fn shape_of(name: &str) -> Shape {
    if let Some(&(_, _, shape)) = VARIABLES.iter().find(|(known, ..)| *known == name) {
        return shape;
    }
    match name {
        "remote_port"
        | "server_port"
        | "bytes_sent"
        | "body_bytes_sent"
        | "request_length"
        | "connection"
        | "connection_requests"
        | "pid" => Shape::Number,
        ":"
        | "scheme"
        | "server_addr"
        | "server_protocol"
        | "request_id"
        | "ssl_protocol"
        | "ssl_cipher"
        | "upstream_cache_status" => Shape::Word,
        // These have a value for each upstream that was tried.
        "upstream_addr" | "upstream_status" => Shape::List,
        _ if name.starts_with("upstream_") && name.ends_with("_time") => Shape::List,
        _ => Shape::Text,
    }
}

/// The request header that a variable holds, in lower case.
pub(super) fn header_of(name: &str) -> Option<String> {
    let header = match name {
        "proxy_add_x_forwarded_for" => "x_forwarded_for",
        "content_type" | "content_length" => name,
        _ => name.strip_prefix("http_")?,
    };
    Some(header.replace('_', "-"))
}
