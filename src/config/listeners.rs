//! Compiles `[[listeners]]`: the addresses that callers connect to, and their TLS settings.

use super::file::{self, File};
use super::files::Files;
use super::server::Server;
use super::source::Source;
use super::units::web_url;
use super::values::{Spanned, each};
use crate::address::Address;
use crate::matching::HostPattern;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// An address to listen on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Endpoint {
    /// An IP address and a port.
    Tcp(SocketAddr),
    /// The absolute path of a Unix socket.
    Unix(PathBuf),
}

/// One entry of `[[listeners]]`.
#[derive(Clone, Debug)]
pub struct Listener {
    /// Where it listens.
    pub address: Endpoint,
    /// Where its certificates come from, if it speaks TLS.
    pub tls: Option<Tls>,
    /// Whether each connection starts with a PROXY protocol header.
    pub proxy_protocol: bool,
    /// Whether only trusted proxies may connect.
    pub trusted_only: bool,
    /// Whether every request is redirected to HTTPS.
    pub redirect: bool,
    /// Set if it takes checks from another proxy, and forwards nothing.
    pub decide_for: Option<DecideFor>,
}

/// A proxy that asks tidegate about each request.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize, schemars::JsonSchema, clap::ValueEnum,
)]
#[serde(rename_all = "lowercase")]
pub enum DecideFor {
    /// By `auth_request`.
    Nginx,
    /// By `forwardAuth`.
    Traefik,
    /// By a `reverse_proxy` that acts like `forward_auth`.
    Caddy,
    /// By `ext_authz` over HTTP.
    Envoy,
}

/// Where a listener's certificates come from.
#[derive(Clone, Debug)]
pub enum Tls {
    /// Certificates from files, chosen by SNI. The first is the fallback.
    Files(Vec<Arc<CertifiedKey>>),
    /// A certificate that tidegate obtains and renews.
    Acme(Acme),
}

/// How a certificate is obtained by ACME (RFC 8555).
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Acme {
    /// The names that it is for, in lower case. None is a wildcard.
    pub domains: Vec<String>,
    /// The contact address for the certificate authority.
    pub email: Option<String>,
    /// The URL of the ACME directory.
    pub directory: String,
    /// A PEM file with the root certificate of a private directory.
    pub ca_file: Option<PathBuf>,
}

impl Endpoint {
    pub(super) fn parse(text: &str, source: &Source) -> Result<Self, String> {
        let text = text.trim();
        if let Some(path) = text.strip_prefix("unix:") {
            return socket_path(path, source.main().directory()).map(Self::Unix);
        }
        let address = match text.strip_prefix("localhost:") {
            Some(port) => port
                .parse()
                .ok()
                .map(|port| (Ipv4Addr::LOCALHOST, port).into()),
            None => text.parse().ok(),
        };
        let remedy = "write an address and a port, such as \"127.0.0.1:8080\", \"0.0.0.0:80\" or \
                      \"[::]:443\", or \"unix:PATH\"";
        address.map(Self::Tcp).ok_or_else(|| remedy.into())
    }

    /// Whether binding both would fail. Port 0 collides with nothing, since it asks for any free
    /// port.
    fn collides_with(&self, other: &Self) -> bool {
        self == other && !matches!(self, Self::Tcp(address) if address.port() == 0)
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(f),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

/// The absolute path of a Unix socket, from the text after `unix:`.
pub(super) fn socket_path(text: &str, directory: &Path) -> Result<PathBuf, String> {
    let path = directory.join(text.strip_prefix("//").unwrap_or(text));
    let fits_address = |path: &PathBuf| std::os::unix::net::SocketAddr::from_pathname(path).is_ok();
    match std::path::absolute(path) {
        Ok(path) if !text.is_empty() && fits_address(&path) => Ok(path),
        _ => Err("write unix:PATH, where the whole path has at most 107 bytes".into()),
    }
}

pub(super) fn compile(
    file: &File,
    server: &Server,
    source: &Source,
    files: &mut Files,
) -> Vec<Listener> {
    if file.listeners.is_empty() {
        source.report_missing(
            &(0..0),
            "there is no listener: add [[listeners]] with address = \"127.0.0.1:8080\"",
        );
    }
    let mut listeners: Vec<Listener> = Vec::new();
    for table in &file.listeners {
        let Some(listener) = listener(table, file, source, files) else {
            continue;
        };
        let is_unix = matches!(listener.address, Endpoint::Unix(_));
        if is_unix
            && listener.decide_for.is_some()
            && !server.proxies.trusted.contains(Address::UNIX)
        {
            source.report_missing(
                &table.span,
                "this listener would accept nobody: add \"unix\" to `trusted_proxies`",
            );
        }
        let mut taken = listeners
            .iter()
            .map(|earlier| &earlier.address)
            .chain(&server.admin);
        if taken.any(|address| address.collides_with(&listener.address)) {
            source.report_value(
                table,
                format!(
                    "{} is used twice: give this listener another address",
                    listener.address
                ),
            );
        }
        listeners.push(listener);
    }
    listeners
}

fn listener(
    table: &Spanned<file::Listener>,
    file: &File,
    source: &Source,
    files: &mut Files,
) -> Option<Listener> {
    let proxy_protocol = proxies_only_flag(&table.proxy_protocol, file, source);
    let decides = table.decide_for.as_ref().map(|key| key.with(true));
    let trusted_only = proxies_only_flag(&decides, file, source)
        || proxies_only_flag(&table.trusted_only, file, source);
    if let (Some(redirect), Some(_)) = (&table.redirect, &decides) {
        source.report_value(
            redirect,
            "a listener takes `redirect` or `decide_for`: remove one",
        );
    }
    let tls = tls(table, source, files);
    if let Some(redirect) = &table.redirect
        && tls.is_some()
    {
        source.report_value(
            redirect,
            "this listener already speaks TLS: put `redirect` on the plain one",
        );
    }
    let Some(address) = &table.address else {
        source.report_missing(
            &table.span,
            "this listener needs an address: add address = \"127.0.0.1:8080\"",
        );
        return None;
    };
    let address = source.read(address, |address| Endpoint::parse(address, source))?;
    Some(Listener {
        address,
        tls,
        proxy_protocol,
        trusted_only,
        redirect: table.redirect.is_some(),
        decide_for: table.decide_for.as_ref().map(|key| key.value),
    })
}

/// Reads a flag with which a listener accepts only trusted proxies, so that there must be some.
fn proxies_only_flag(flag: &Option<Spanned<bool>>, file: &File, source: &Source) -> bool {
    let Some(flag) = flag else { return false };
    if flag.value && file.server.trusted_proxies.is_empty() {
        source.report_missing(
            &flag.span,
            "this listener would accept nobody: add `trusted_proxies` under [server]",
        );
    }
    flag.value
}

fn tls(table: &file::Listener, source: &Source, files: &mut Files) -> Option<Tls> {
    match (&table.tls, &table.acme) {
        (Some(_), Some(acme)) => {
            source.report_value(acme, "a listener takes `tls` or `acme`: remove one");
            None
        }
        (Some(pairs), None) => {
            if pairs.is_empty() {
                source.report_value(
                    pairs,
                    "add { cert = \"PATH\", key = \"PATH\" }, or remove `tls`",
                );
            }
            let certificates = pairs
                .iter()
                .filter_map(|pair| certificate(pair, source, files));
            Some(Tls::Files(certificates.collect()))
        }
        (None, Some(table)) => Some(Tls::Acme(acme(table, source, files))),
        (None, None) => None,
    }
}

fn certificate(
    pair: &Spanned<file::Certificate>,
    source: &Source,
    files: &mut Files,
) -> Option<Arc<CertifiedKey>> {
    let (Some(cert), Some(key)) = (&pair.cert, &pair.key) else {
        source.report_missing(&pair.span, "write { cert = \"PATH\", key = \"PATH\" }");
        return None;
    };
    certified_key(cert, key, source, files)
}

/// Reads the files of a certificate and its key.
pub(super) fn certified_key(
    cert: &Spanned<String>,
    key: &Spanned<String>,
    source: &Source,
    files: &mut Files,
) -> Option<Arc<CertifiedKey>> {
    // A certificate is deployed with its key, so it may be missing too.
    if source.excuses_file(key) || source.excuses_file(cert) {
        return None;
    }
    // Both are read before either failure returns, so that both are reported and watched.
    let chain_text = source.read_file(cert, files);
    let key_text = source.read_secret_file("`key`", key, files);
    match read_certificate(&chain_text?, &key_text?) {
        Ok(pair) => Some(pair),
        Err(cause) => {
            source.report_value(
                cert,
                format!("{:?} with {:?}: {cause}", cert.value, key.value),
            );
            None
        }
    }
}

/// Parses a certificate chain and its private key, both in PEM form, and checks that they belong
/// together. The error tells the operator what to fix.
pub(crate) fn read_certificate(chain: &str, key: &str) -> Result<Arc<CertifiedKey>, String> {
    let chain = read_chain(chain)?;
    let key = PrivateKeyDer::from_pem_slice(key.as_bytes())
        .map_err(|_| "`key` must be a private key in PEM form, with no passphrase")?;
    match CertifiedKey::from_der(chain, key, &rustls::crypto::aws_lc_rs::default_provider()) {
        Ok(pair) => Ok(Arc::new(pair)),
        Err(rustls::Error::InconsistentKeys(_)) => {
            Err("the key is not this certificate's: name its own key, and put the server's certificate first".into())
        }
        Err(error) => {
            Err(format!("they cannot be used ({error}): use an X.509 v3 certificate with an RSA, ECDSA or Ed25519 key"))
        }
    }
}

fn read_chain(text: &str) -> Result<Vec<CertificateDer<'static>>, &'static str> {
    let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(text.as_bytes()).collect();
    let is_x509 = |der: &CertificateDer| x509_parser::parse_x509_certificate(der).is_ok();
    match chain {
        Ok(chain) if !chain.is_empty() && chain.iter().all(is_x509) => Ok(chain),
        _ => Err("the file must hold whole certificates in PEM form (-----BEGIN CERTIFICATE-----)"),
    }
}

/// The certificates in a `ca_file`, if the key is set.
pub(super) fn roots(
    path: &Option<Spanned<String>>,
    source: &Source,
    files: &mut Files,
) -> Option<Vec<CertificateDer<'static>>> {
    let path = path.as_ref()?;
    let text = source.read_file(path, files)?;
    source.read(path, |_| read_chain(&text))
}

fn acme(table: &Spanned<file::Acme>, source: &Source, files: &mut Files) -> Acme {
    if each(&table.domains).next().is_none() {
        source.report_missing(&table.span, "add domains = [\"example.com\"]");
    }
    let domains = each(&table.domains)
        .filter_map(|text| source.read(&text, acme_domain))
        .collect();
    let email = table
        .email
        .as_ref()
        .and_then(|text| source.read(text, email));
    let default_directory = instant_acme::LetsEncrypt::Production.url().into();
    let directory = source.read_or(&table.directory, default_directory, |url| {
        web_url(url).map(String::from)
    });
    // The ACME client takes a path, so the file is read here only to report its errors early.
    roots(&table.ca_file, source, files);
    let ca_file = table.ca_file.as_ref().map(|path| source.path_of(path));
    Acme {
        domains,
        email,
        directory,
        ca_file,
    }
}

fn acme_domain(text: &str) -> Result<String, String> {
    let pattern = HostPattern::parse(text)?;
    if pattern.as_str().starts_with('*') {
        return Err("the TLS-ALPN challenge cannot prove a wildcard: list each name".into());
    }
    Ok(pattern.as_str().into())
}

fn email(text: &str) -> Result<String, &'static str> {
    if !text.contains('@') {
        return Err("write an email address");
    }
    Ok(text.trim().into())
}
