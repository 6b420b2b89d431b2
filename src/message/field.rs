//! Recognising the header names that tidegate acts on.

/// The header names that tidegate acts on, whatever the file says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    /// Any name that is not listed here.
    Other,
    /// `Host`
    Host,
    /// `Accept`
    Accept,
    /// `Authorization`
    Authorization,
    /// `Cookie`
    Cookie,
    /// `Origin`
    Origin,
    /// `Access-Control-Request-Method`
    RequestMethod,
    /// `Content-Type`
    ContentType,
    /// `Content-Encoding`
    ContentEncoding,
    /// `Content-Length`
    ContentLength,
    /// `Transfer-Encoding`
    TransferEncoding,
    /// `Connection`
    Connection,
    /// `Upgrade`
    Upgrade,
    /// `Expect`
    Expect,
    /// `TE`
    Te,
    /// `Max-Forwards`
    MaxForwards,
    /// The rest of the fields that concern one connection only.
    HopByHop,
    /// `X-Forwarded-For`
    ForwardedFor,
    /// `X-Forwarded-Proto`
    ForwardedProto,
    /// The rest of the fields in which a proxy describes its caller.
    Forwarding,
    /// `Date`
    Date,
    /// `Retry-After`
    RetryAfter,
    /// `Access-Control-Allow-Origin`
    AllowOrigin,
    /// `Access-Control-Expose-Headers`
    ExposeHeaders,
    /// `RateLimit-Limit`, `-Remaining` or `-Reset`, with or without `X-` in front.
    LimitRemainingReset,
    /// `RateLimit`
    RateLimit,
    /// `RateLimit-Policy`
    RateLimitPolicy,
}

impl Field {
    /// Recognises a name in any letter case. It must be a valid token.
    pub fn of(name: &str) -> Self {
        let name = name.as_bytes();
        let is = |lowercase: &str| is_same_token(name, lowercase.as_bytes());
        match name.len() {
            2 if is("te") => return Self::Te,
            4 if is("host") => return Self::Host,
            4 if is("date") => return Self::Date,
            6 if is("accept") => return Self::Accept,
            6 if is("cookie") => return Self::Cookie,
            6 if is("origin") => return Self::Origin,
            6 if is("expect") => return Self::Expect,
            7 if is("upgrade") => return Self::Upgrade,
            7 if is("trailer") => return Self::HopByHop,
            9 if is("ratelimit") => return Self::RateLimit,
            10 if is("connection") => return Self::Connection,
            10 if is("keep-alive") => return Self::HopByHop,
            11 if is("retry-after") => return Self::RetryAfter,
            12 if is("content-type") => return Self::ContentType,
            12 if is("max-forwards") => return Self::MaxForwards,
            13 if is("authorization") => return Self::Authorization,
            14 if is("content-length") => return Self::ContentLength,
            14 if is("http2-settings") => return Self::HopByHop,
            15 if is("x-forwarded-for") => return Self::ForwardedFor,
            15 if is("ratelimit-limit") => return Self::LimitRemainingReset,
            15 if is("ratelimit-reset") => return Self::LimitRemainingReset,
            16 if is("content-encoding") => return Self::ContentEncoding,
            16 if is("proxy-connection") => return Self::HopByHop,
            16 if is("ratelimit-policy") => return Self::RateLimitPolicy,
            17 if is("transfer-encoding") => return Self::TransferEncoding,
            17 if is("x-forwarded-proto") => return Self::ForwardedProto,
            17 if is("x-ratelimit-limit") => return Self::LimitRemainingReset,
            17 if is("x-ratelimit-reset") => return Self::LimitRemainingReset,
            18 if is("proxy-authenticate") => return Self::HopByHop,
            19 if is("proxy-authorization") => return Self::HopByHop,
            19 if is("ratelimit-remaining") => return Self::LimitRemainingReset,
            21 if is("x-ratelimit-remaining") => return Self::LimitRemainingReset,
            27 if is("access-control-allow-origin") => return Self::AllowOrigin,
            29 if is("access-control-request-method") => return Self::RequestMethod,
            29 if is("access-control-expose-headers") => return Self::ExposeHeaders,
            _ => {}
        }
        match name.first().map(|first| first | 0x20) {
            Some(b'x' | b'f' | b'c' | b't') if is_forwarding(name) => Self::Forwarding,
            _ => Self::Other,
        }
    }
}

/// Compares two names of one length without a branch, so that the compiler takes many bytes at once.
///
/// Setting bit 5 lowers a letter and keeps a digit or `-`. No other byte of a token turns into those.
#[inline(always)]
fn is_same_token(name: &[u8], lowercase: &[u8]) -> bool {
    let differences = name
        .iter()
        .zip(lowercase)
        .map(|(own, wanted)| (own | 0x20) ^ wanted);
    differences.fold(0, |all, difference| all | difference) == 0
}

fn is_forwarding(name: &[u8]) -> bool {
    const NAMES: [&str; 10] = [
        "forwarded",
        "x-real-ip",
        "x-client-ip",
        "true-client-ip",
        "cf-connecting-ip",
        "cf-connecting-ipv6",
        "fastly-client-ip",
        "x-cluster-client-ip",
        "cloudfront-viewer-address",
        "x-original-forwarded-for",
    ];
    name.get(..11)
        .is_some_and(|start| is_alike(start, "x-forwarded"))
        || NAMES.iter().any(|known| is_alike(name, known))
}

/// Whether an upstream may read `name` as `wanted`, in any letter case. CGI, WSGI and Rack take
/// `_` for `-`, and PHP takes `.` for it too.
pub fn is_alike(name: &[u8], wanted: &str) -> bool {
    let fold = |byte: u8| {
        if matches!(byte, b'_' | b'.') {
            b'-'
        } else {
            byte.to_ascii_lowercase()
        }
    };
    name.len() == wanted.len()
        && name
            .iter()
            .zip(wanted.bytes())
            .all(|(&a, b)| fold(a) == fold(b))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_recognised_in_any_case_and_a_forwarding_one_with_underscores_too() {
        assert_eq!(Field::of("cOnTeNt-LeNgTh"), Field::ContentLength);
        assert_eq!(Field::of("Content_Length"), Field::Other);
        assert_eq!(Field::of("X_Forwarded_For"), Field::Forwarding);
        assert_eq!(Field::of("X-Real-IP"), Field::Forwarding);
    }
}
