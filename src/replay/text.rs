//! The built-in text formats, and how the values in a line of text become a request.

use super::context::{Context, parse_address};
use super::escapes::unescape;
use super::line::{Line, LineError};
use super::pattern::{Pattern, Values};
use super::time::LoggedTime;
use super::variables::Field;
use super::wrappers::is_timestamp;
use crate::address::Address;
use std::borrow::Cow;
use std::net::IpAddr;
use std::time::Duration;

/// The common format of nginx, Apache and Traefik. X-Forwarded-For may stand in the peer's place.
const COMMON: &str = r#"${:addresses} ${:before_time}[${:time}]${:after_time}"$request" $status"#;
/// What the combined format adds, and then the `main` format of nginx's packages.
const COMBINED: &str = r#" ${:} "$http_referer" "$http_user_agent" "$http_x_forwarded_for""#;
/// What both kinds of AWS load balancer write after the time. The first status is the balancer's.
const AWS: &str = concat!(
    "${:} $remote_addr:$remote_port ${:} ${:} ${:} ${:} $status ${:} ${:} ${:} ",
    r#""$request" "$http_user_agent""#,
);
/// What an Application Load Balancer adds, up to `request_creation_time`.
const ALB: &str = r#" ${:} ${:} ${:} "${:}" "${:}" "${:}" ${:} ${:start}"#;
/// `option httplog`. Captured headers may come before the request, but the line does not name them.
const HAPROXY: &str = concat!(
    "$remote_addr:$remote_port [${:start}] ${:} ${:} ${:} $status ",
    r#"${:} ${:} ${:} ${:} ${:} ${:} ${:captures}"$request""#,
);
/// Envoy's default format has no peer.
const ENVOY: &str = concat!(
    r#"[${:start}] "$request" $status ${:} ${:} ${:} ${:} ${:} "#,
    r#""$http_x_forwarded_for" "$http_user_agent" "${:}" "$host""#,
);
/// Istio's default format, up to `DOWNSTREAM_REMOTE_ADDRESS`.
const ISTIO: &str = concat!(
    r#"[${:start}] "$request" $status ${:} ${:} ${:} "${:}" ${:} ${:} ${:} ${:} "#,
    r#""$http_x_forwarded_for" "$http_user_agent" "${:}" "$host" "${:}" "#,
    "${:} ${:} ${:} $remote_addr",
);

/// The formats that are read with no option. The parser tries them in no fixed order, so each must
/// refuse the lines of the others.
pub(super) fn built_in_patterns() -> Vec<Pattern> {
    let escaped =
        |required: &[&str], optional| Pattern::open_ended(&required.concat(), optional, true);
    let unescaped = |required| Pattern::open_ended(required, "", false);
    let patterns = [
        escaped(&[COMMON], COMBINED),
        escaped(&["${:host} ", COMMON], COMBINED),
        escaped(&["${:} $time_iso8601 ", AWS], ALB),
        escaped(&["${:start} ", AWS], ""),
        unescaped(HAPROXY),
        unescaped(ENVOY),
        unescaped(ISTIO),
    ];
    let valid = |pattern: anyhow::Result<_>| pattern.expect("a built-in format is valid");
    patterns.map(valid).into()
}

/// The request in a line that matched `pattern`.
pub(super) fn line_of<'a>(
    pattern: &Pattern,
    values: &Values<'a>,
    context: &mut Context,
) -> Result<Line, LineError> {
    let plain = |value: &'a str| {
        if pattern.has_escapes {
            unescape(value)
        } else {
            Cow::Borrowed(value)
        }
    };
    let (method, target) = method_and_target(values)?;
    let time = start_time(values, context)?;
    let peer = values.get(Field::ProxiedPeer).or(values.get(Field::Peer));
    if peer.is_none() && values.get(Field::PresumedHost).is_some() {
        // In `crawler.test - - [`, the name is the caller's and not a host.
        return Err(LineError::Address);
    }
    let addresses = peer.or(values.get(Field::Forwarded));
    let caller = context.caller(addresses.unwrap_or_default())?;
    check_presumptions(values, caller)?;
    let host = values.get(Field::Host).or(values.get(Field::PresumedHost));
    // A request that got no response has a dash, or -1.
    let status = values.get(Field::Status).and_then(|text| text.parse().ok());
    let mut target = plain(target);
    if context.wants_query
        && let Some(query) = values.get(Field::Query)
        && !target.contains('?')
    {
        target = format!("{target}?{}", plain(query)).into();
    }
    let parts = [method, &target, host.unwrap_or_default()];
    let mut line = Line::new(
        time,
        caller,
        parts,
        status.unwrap_or(0),
        context.wants_query,
    )?;
    line.is_address_from_header = peer.is_none();
    if values.headers.is_empty() {
        return Ok(line);
    }
    let header = |&(name, value): &(&str, &'a str)| (name.into(), plain(value).into());
    Ok(line.with_headers(values.headers.iter().map(header).collect()))
}

fn method_and_target<'a>(values: &Values<'a>) -> Result<(&'a str, &'a str), LineError> {
    let Some(request) = values.get(Field::Request) else {
        let parts = values.get(Field::Method).zip(values.get(Field::Target));
        return parts.ok_or(LineError::Request);
    };
    // Envoy and the Classic Load Balancer log a plain TCP connection like this.
    if request.starts_with("- - -") {
        return Err(LineError::OtherMessage);
    }
    let (method, rest) = split_at_space(request).ok_or(LineError::Request)?;
    let target = split_at_space(rest).map_or(rest, |(target, _version)| target);
    Ok((method, target))
}

fn split_at_space(text: &str) -> Option<(&str, &str)> {
    let at = memchr::memchr(b' ', text.as_bytes())?;
    Some((&text[..at], &text[at + 1..]))
}

fn start_time(values: &Values, context: &mut Context) -> Result<LoggedTime, LineError> {
    if let Some(start) = values.get(Field::Start) {
        return context.times.parse(start);
    }
    let end = values.get(Field::End).unwrap_or_default();
    let end = context.times.parse(end)?;
    let seconds = values
        .get(Field::Duration)
        .and_then(|text| text.parse().ok());
    let duration = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    Ok(duration.map_or(end, |duration| end.before(duration.into())))
}

/// Many custom formats pass for the common one. This refuses a line in which some other field may
/// be the caller: `$host $remote_addr` and `$remote_addr $http_x_forwarded_for` can look alike.
fn check_presumptions(values: &Values, caller: Address) -> Result<(), LineError> {
    if let Some(host) = values.get(Field::PresumedHost) {
        // It is then the start of a list, or a wrapper's prefix.
        if host.contains([',', '/']) || is_timestamp(host) {
            return Err(LineError::UnknownFormat);
        }
        if host.parse::<IpAddr>().is_ok_and(|ip| caller != ip.into()) {
            return Err(LineError::TwoAddresses);
        }
    }
    for field in [Field::BeforeTime, Field::AfterTime] {
        let Some(text) = values
            .get(field)
            .filter(|text| !matches!(*text, "- - " | " "))
        else {
            continue;
        };
        // An address right after the first word is left to the format that starts with a host.
        let is_rival =
            |(index, word)| parse_address(word).is_some_and(|other| index == 0 || other != caller);
        if text
            .split([' ', ',', '"', '(', ')'])
            .enumerate()
            .any(is_rival)
        {
            return Err(LineError::TwoAddresses);
        }
    }
    Ok(())
}
