//! What the readers of all formats share: what to keep of a request, the times, and how to find the caller.

use super::line::LineError;
use super::time::Times;
use crate::address::{Address, Ranges};
use crate::config::{Filter, Place, Policy};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

#[derive(Clone)]
pub(super) struct Context {
    /// The request headers that can matter to the policy, in lower case. Others are dropped.
    pub wanted_headers: Vec<String>,
    /// Whether the policy reads queries. Otherwise they are dropped.
    pub wants_query: bool,
    pub times: Times,
    trusted_proxies: Arc<Ranges>,
}

impl Context {
    pub fn new(policy: &Policy) -> Self {
        let proxies = &policy.server.proxies;
        let mut wanted_headers = headers_of_rules(policy);
        if !proxies.trusted.is_empty() {
            wanted_headers.push(proxies.address_header.clone());
        }
        Self {
            wanted_headers,
            // A field that is not in the body is looked for in the query.
            wants_query: policy.counts_by(Place::Query)
                || policy.counts_by(Place::Body)
                || policy.filters().any(Filter::reads_query),
            times: Times::default(),
            trusted_proxies: Arc::new(proxies.trusted.clone()),
        }
    }

    pub fn wants(&self, header: &str) -> bool {
        self.wanted_headers
            .iter()
            .any(|wanted| wanted.eq_ignore_ascii_case(header))
    }

    /// The caller in a field that holds one address, or a list as X-Forwarded-For does.
    ///
    /// In a list it is the rightmost entry that is not a trusted proxy, as in live traffic. If that
    /// entry may well be a proxy that the file does not list, the line is refused.
    pub fn caller(&self, field: &str) -> Result<Address, LineError> {
        if let Ok(ip) = field.parse::<IpAddr>() {
            return Ok(ip.into());
        }
        if matches!(field, "" | "-") {
            return Err(LineError::NoCaller);
        }
        let mut rest = field;
        while let Some((earlier, last)) = rest.rsplit_once(',') {
            let address = parse_address(last.trim_ascii()).ok_or(LineError::Address)?;
            if self.trusted_proxies.contains(address) {
                rest = earlier;
            } else if self.trusted_proxies.is_empty() || address.is_private() {
                return Err(LineError::AddressList);
            } else {
                return Ok(address);
            }
        }
        parse_address(rest.trim_ascii()).ok_or(LineError::Address)
    }
}

/// The request headers that limits and routes look at, in lower case. Unlike tidegate's own log,
/// another server's may have those that hold secrets.
pub(super) fn headers_of_rules(policy: &Policy) -> Vec<String> {
    let mut names = policy.logged_headers.clone();
    let of_filters = policy.filters().flat_map(Filter::headers);
    names.extend(of_filters.map(str::to_ascii_lowercase));
    if policy.counts_by(Place::Cookie) {
        names.insert("cookie".into());
    }
    names.into_iter().collect()
}

/// Parses an IP address with or without a port, or the word for a Unix socket.
pub(super) fn parse_address(text: &str) -> Option<Address> {
    if let Ok(socket) = text.parse::<SocketAddr>() {
        return Some(socket.ip().into());
    }
    if let Ok(ip) = text.trim_matches(['[', ']']).parse::<IpAddr>() {
        return Some(ip.into());
    }
    matches!(text, "unix" | "unix:").then_some(Address::UNIX)
}
