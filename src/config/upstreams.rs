//! Compiles `[upstreams]`: the servers that requests are forwarded to, with their TLS settings,
//! health checks and timeouts.

use super::credentials::Credentials;
use super::file::{self, File};
use super::files::Files;
use super::listeners::{roots, socket_path};
use super::source::Source;
use super::units::timeout;
use super::upstream_headers::{self, UpstreamHeaders};
use super::values::{Spanned, each};
use crate::clock::{HOUR, MILLISECOND, MINUTE, SECOND, Span};
use crate::matching::HostName;
use rustls::pki_types::{CertificateDer, ServerName};
use std::path::{Path, PathBuf};

/// A named group of servers, any of which can take a route's requests.
#[derive(Clone, Debug, PartialEq)]
pub struct Upstream {
    /// The table's name.
    pub name: String,
    /// The servers. There is at least one.
    pub servers: Vec<Origin>,
    /// The `Host` to send in place of the caller's.
    pub host: Option<String>,
    /// The headers to send in place of the caller's.
    pub headers: UpstreamHeaders,
    /// The certificates in `ca_file`. Without them, the system's roots are used.
    pub roots: Option<Vec<CertificateDer<'static>>>,
    /// The name that a server's certificate must have, if not the host in its URL.
    pub tls_name: Option<String>,
    /// The health check, if there is one.
    pub health: Option<Health>,
    /// How long to wait for a server.
    pub timeouts: Timeouts,
}

/// The address of one server of an upstream.
#[derive(Clone, Debug, PartialEq)]
pub enum Origin {
    /// A server on the network.
    Tcp {
        /// The protocol that it speaks.
        scheme: Scheme,
        /// A name or an IP address. An IPv6 address has no brackets.
        host: String,
        /// The port in the URL, or else the scheme's default.
        port: u16,
    },
    /// The absolute path of a Unix socket that speaks plain HTTP/1.1.
    Unix(PathBuf),
}

/// The protocol that a server speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    /// HTTP/1.1 without TLS.
    Http,
    /// HTTP over TLS.
    Https,
    /// HTTP/2 without TLS.
    H2c,
}

/// An upstream's health check.
#[derive(Clone, Debug, PartialEq)]
pub struct Health {
    /// The path to request. A server is healthy while it returns 2xx or 3xx.
    pub path: String,
    /// The time between checks.
    pub every: Span,
}

/// How long to wait for an upstream's server.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Timeouts {
    /// The time to connect.
    pub connect: Span,
    /// The time until the response's head arrives.
    pub response: Span,
    /// The longest pause within a response's body, or a tunnel.
    pub idle: Span,
    /// How long an unused connection is kept for another request.
    pub reuse: Span,
}

impl Origin {
    /// The protocol that the server speaks.
    pub(crate) fn scheme(&self) -> Scheme {
        match self {
            Self::Tcp { scheme, .. } => *scheme,
            Self::Unix(_) => Scheme::Http,
        }
    }

    /// The `Host` of a request that has none of its own.
    pub(crate) fn authority(&self) -> String {
        match self {
            Self::Tcp { host, port, .. } if host.contains(':') => format!("[{host}]:{port}"),
            Self::Tcp { host, port, .. } => format!("{host}:{port}"),
            Self::Unix(_) => "localhost".into(),
        }
    }

    fn parse(text: &str, directory: &Path) -> Result<Self, String> {
        const REMEDY: &str = "write a URL such as \"http://127.0.0.1:3000\"; it may start with http://, https://, h2c:// or unix:";
        if let Some(path) = text.trim().strip_prefix("unix:") {
            return socket_path(path, directory).map(Self::Unix);
        }
        let url = reqwest::Url::parse(text.trim()).map_err(|_| REMEDY)?;
        let scheme = match url.scheme() {
            "http" => Scheme::Http,
            "https" => Scheme::Https,
            "h2c" => Scheme::H2c,
            _ => return Err(REMEDY.into()),
        };
        if !matches!(url.path(), "" | "/") || url.query().is_some() || url.authority().contains('@')
        {
            return Err(
                "requests keep their own path: leave out all but the scheme, the host and the port"
                    .into(),
            );
        }
        let host = url
            .host_str()
            .ok_or(REMEDY)?
            .trim_matches(['[', ']'])
            .into();
        Ok(Self::Tcp {
            scheme,
            host,
            port: url.port_or_known_default().unwrap_or(80),
        })
    }
}

pub(super) fn compile(
    file: &File,
    credentials: &Credentials,
    source: &Source,
    files: &mut Files,
) -> Vec<Upstream> {
    if file.upstreams.is_empty() && file.routes.is_empty() && !super::checks::only_decides(file) {
        source.report_missing(
            &(0..0),
            "there is no upstream: add [upstreams.default] with servers = [\"http://127.0.0.1:3000\"]",
        );
    }
    file.upstreams
        .iter()
        .map(|(name, table)| upstream(name, table, credentials, source, files))
        .collect()
}

fn upstream(
    name: &Spanned<String>,
    table: &file::Upstream,
    credentials: &Credentials,
    source: &Source,
    files: &mut Files,
) -> Upstream {
    if each(&table.servers).next().is_none() {
        source.report_missing(
            &name.span,
            "this upstream has no server: add servers = [\"http://127.0.0.1:3000\"]",
        );
    }
    let directory = source.document_of(&name.span).directory();
    let servers: Vec<_> = each(&table.servers)
        .filter_map(|url| source.read(&url, |url| Origin::parse(url, directory)))
        .collect();
    // A URL that could not be read may have been meant as an https one.
    let all_were_read = servers.len() == each(&table.servers).count();
    let uses_tls = servers
        .iter()
        .any(|server| server.scheme() == Scheme::Https);
    let tls_name = |text: &str| match ServerName::try_from(text.trim()) {
        Ok(_) if all_were_read && !uses_tls => {
            Err("no server here uses TLS: write its URL with https://")
        }
        Ok(name) => Ok(Some(name.to_str().into())),
        Err(_) => Err("write a name alone, such as \"api.internal\""),
    };
    Upstream {
        name: name.value.clone(),
        tls_name: source.read_or(&table.tls_name, None, tls_name),
        servers,
        host: table.host.as_ref().and_then(|text| source.read(text, host)),
        headers: upstream_headers::compile(&table.headers, credentials, source, files),
        roots: roots(&table.ca_file, source, files),
        health: table.health.as_ref().map(|health| Health {
            path: source.read_or(&health.path, "/".into(), health_path),
            every: source.read_or(&health.every, 5 * SECOND, timeout),
        }),
        timeouts: Timeouts {
            connect: source.read_or(&table.timeouts.connect, 5 * SECOND, timeout),
            response: source.read_or(&table.timeouts.response, 5 * MINUTE, timeout),
            idle: source.read_or(&table.timeouts.idle, HOUR, timeout),
            // Gunicorn closes an idle connection after 2 s, Node and uvicorn after 5. A POST that
            // meets the close cannot be sent again, so tidegate closes first.
            reuse: source.read_or(&table.timeouts.reuse, 1500 * MILLISECOND, timeout),
        },
    }
}

fn host(text: &str) -> Result<String, &'static str> {
    if text.is_empty() || !HostName::is_valid(text.as_bytes()) {
        return Err("write a host, with a port if need be, such as \"localhost:3000\"");
    }
    Ok(text.into())
}

fn health_path(text: &str) -> Result<String, &'static str> {
    if !text.starts_with('/') || text.parse::<http::uri::PathAndQuery>().is_err() {
        return Err("write a path such as \"/healthz\"");
    }
    Ok(text.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn authority(url: &str) -> Result<String, String> {
        Origin::parse(url, "".as_ref()).map(|origin| origin.authority())
    }

    #[test]
    fn a_server_gets_its_schemes_default_port() {
        assert_eq!(authority("https://api.test").unwrap(), "api.test:443");
        assert_eq!(authority("h2c://[::1]").unwrap(), "[::1]:80");
    }

    #[test]
    fn a_servers_url_has_no_path_query_or_user() {
        for url in ["http://a.test/api", "http://a.test?b", "http://user@a.test"] {
            assert!(authority(url).is_err(), "{url}");
        }
    }
}
