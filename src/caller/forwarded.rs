//! The caller's address, as trusted proxies report it.

use super::address::{Address, Ranges};
use crate::message::{Headers, parameter, split};
use std::net::{IpAddr, SocketAddr};

#[derive(Clone, Debug, Default)]
pub struct Proxies {
    pub trusted: Ranges,
    /// The one header that names the caller. There is no fallback: a proxy passes on those that it
    /// does not manage, so a caller could write them.
    pub address_header: String,
    /// Other headers that the proxies overwrite.
    pub headers: Vec<String>,
}

impl Proxies {
    /// The rightmost entry that is not itself trusted. The peer must be trusted.
    ///
    /// The walk stops at an entry that it cannot read, since a caller may have written the rest.
    pub fn caller_behind(&self, peer: Address, headers: &Headers) -> Address {
        let entries = headers.named(&self.address_header).flat_map(|line| split(line, b','));
        let mut nearest = peer;
        for entry in entries.rev().filter(|entry| !entry.is_empty()) {
            let Some(ip) = self.read(entry) else { break };
            nearest = ip.into();
            if !self.trusted.contains(nearest) {
                break;
            }
        }
        nearest
    }

    fn read(&self, entry: &[u8]) -> Option<IpAddr> {
        let node = match self.address_header.as_str() {
            "forwarded" => split(entry, b';').find_map(|part| parameter(part, "for"))?,
            // It always has a port, and no brackets round IPv6.
            "cloudfront-viewer-address" => &entry[..entry.iter().rposition(|&byte| byte == b':')?],
            _ => entry,
        };
        let node = std::str::from_utf8(node).ok()?;
        let bracketed = || node.strip_prefix('[')?.split(']').next()?.parse().ok();
        node.parse().ok().or_else(|| node.parse().ok().as_ref().map(SocketAddr::ip)).or_else(bracketed)
    }
}
