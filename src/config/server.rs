//! Compiles `[server]`: the settings of the whole process.

use super::addresses;
use super::database::{Database, Subject};
use super::file;
use super::files::Files;
use super::listeners::Endpoint;
use super::location::Need;
use super::source::Source;
use super::units::{self, duration};
use super::values::{SecretText, Spanned, each};
use crate::address::{Address, Ranges};
use crate::caller::{Country, Crawlers, Provenance, Proxies};
use crate::clock::{SECOND, Span};
use crate::index::LimitIndex;
use crate::matching::{HostPattern, Hosts};
use crate::message::Headers;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::sync::Arc;
use tracing::Level;

const MIN_TOKEN_LENGTH: usize = 16;

/// The settings of the whole process.
#[derive(Debug)]
pub struct Server {
    /// The number of worker threads.
    pub threads: usize,
    /// The address of the admin listener, if there is one.
    pub admin: Option<Endpoint>,
    /// The token of the operator's API and page. Without it, they are off.
    pub admin_tokens: Vec<SecretText>,
    /// The trusted proxies, and their headers.
    pub proxies: Proxies,
    /// The hosts that `per = "host"` counts by. Each pattern maps to itself.
    pub hosts: Hosts<HostPattern>,
    /// `[crawlers]`.
    pub crawlers: Crawlers,
    /// `networks.asn`.
    pub asns: Option<Arc<Database>>,
    /// `networks.country`.
    pub countries: Option<Arc<Database>>,
    /// The addresses that get 403 before anything else is checked.
    pub deny: Ranges,
    /// The addresses that are never counted.
    pub exempt: Ranges,
    /// The limits that guard every request, matched or not.
    pub limits: Vec<LimitIndex>,
    /// The number of live counters that the table has room for.
    pub max_keys: usize,
    /// The directory for what must outlive a restart.
    pub state_dir: Option<PathBuf>,
    /// The access log, if there is one.
    pub access_log: Option<AccessLog>,
    /// The least severe lines that the process's own log holds.
    pub log_level: Level,
    /// Whether plain requests take the express path, in place of Pingora.
    pub express: bool,
    /// Whether the refusals to a flooding address are held back.
    pub pace_refusals: bool,
    /// Whether saving a file causes a reload.
    pub watch: bool,
    /// How long to go on serving after SIGTERM, while reporting as not ready.
    pub shutdown_delay: Span,
    /// How long requests may take to finish after `shutdown_delay`.
    pub shutdown_grace: Span,
}

impl Server {
    /// Whether the file defines any crawler or database.
    #[inline(always)]
    pub(crate) fn knows_provenance(&self) -> bool {
        !self.crawlers.list.is_empty() || self.asns.is_some() || self.countries.is_some()
    }

    /// Where a request with these headers comes from.
    pub(crate) fn provenance_of(&self, headers: &Headers, address: Address) -> Provenance {
        let value_in = |database: &Option<Arc<Database>>| database.as_ref()?.values.get(address);
        Provenance {
            crawler: self.crawlers.named_by(headers, address),
            asn: value_in(&self.asns),
            country: value_in(&self.countries).map(Country::from_number),
        }
    }

    /// Such as `AS64500 Example Ltd`.
    pub(crate) fn name_of_asn(&self, asn: NonZeroU32) -> String {
        match self
            .asns
            .as_ref()
            .and_then(|database| database.owners.get(&asn))
        {
            Some(owner) => format!("AS{asn} {owner}"),
            None => format!("AS{asn}"),
        }
    }
}

/// The settings of the access log.
#[derive(Clone, Debug, PartialEq)]
pub struct AccessLog {
    /// Where its lines go.
    pub target: LogTarget,
    /// Whether only refused requests are logged.
    pub refusals_only: bool,
}

/// Where a log is written.
#[derive(Clone, Debug, PartialEq)]
pub enum LogTarget {
    /// Standard output.
    Stdout,
    /// The file at this path.
    File(PathBuf),
}

/// Leaves `limits` and `crawlers` empty. Other tables define those.
pub(super) fn compile(file: &file::Server, source: &Source, files: &mut Files) -> Server {
    let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get() as u64);
    let mut hosts = Hosts::default();
    for pattern in each(&file.hosts).filter_map(|host| source.read(&host, HostPattern::parse)) {
        hosts.get_or_insert(&pattern, || pattern.clone());
    }
    let trusted = address_set(&file.trusted_proxies, Need::ForReadiness, source, files);
    let deny = address_set(&file.deny, Need::None, source, files);
    let exempt = address_set(&file.exempt, Need::None, source, files);
    let proxies = proxies(file, trusted, source);
    let (admin, admin_tokens) = admin(file, source, files);
    let mut database = |path: &Option<Spanned<String>>, subject| {
        let path = path.as_ref()?;
        let read = source.read(path, |_| {
            files.read_database(&source.path_of(path), subject)
        });
        // After an error, the keys that need it must not report that it is missing.
        Some(read.unwrap_or_default())
    };
    Server {
        crawlers: Crawlers::default(),
        asns: database(&file.networks.asn, Subject::Asn),
        countries: database(&file.networks.country, Subject::Country),
        threads: source.number_in(&file.threads, cores, 1..=1024) as usize,
        admin,
        admin_tokens,
        proxies,
        hosts,
        deny,
        exempt,
        limits: Vec::new(),
        max_keys: source.number_in(&file.max_keys, 1_000_000, 1..=1_000_000_000) as usize,
        state_dir: state_dir(file, source),
        access_log: access_log(file, source),
        log_level: match file.log_level {
            Some(file::LogLevel::Error) => Level::ERROR,
            Some(file::LogLevel::Warn) => Level::WARN,
            Some(file::LogLevel::Info) | None => Level::INFO,
            Some(file::LogLevel::Debug) => Level::DEBUG,
        },
        express: file.express.unwrap_or(true),
        pace_refusals: file.pace_refusals.unwrap_or(true),
        watch: file.watch.unwrap_or(true),
        shutdown_delay: source.read_or(&file.shutdown.delay, Span::ZERO, duration),
        shutdown_grace: source.read_or(&file.shutdown.grace, 10 * SECOND, duration),
    }
}

fn proxies(file: &file::Server, trusted: Ranges, source: &Source) -> Proxies {
    let lowercase_name =
        |name: &str| units::custom_header_name(name).map(|name| name.to_ascii_lowercase());
    let address_header = source.read_or(
        &file.client_address,
        "x-forwarded-for".into(),
        lowercase_name,
    );
    let headers = each(&file.trusted_headers)
        .filter_map(|name| source.read(&name, lowercase_name))
        .collect();
    let address_span = file.client_address.as_ref().map(|key| &key.span);
    let headers_span = file.trusted_headers.as_ref().map(|key| &key.span);
    if let Some(span) = address_span.or(headers_span)
        && file.trusted_proxies.is_empty()
    {
        source.report_missing(
            span,
            "no proxy is trusted to set this: add `trusted_proxies` under [server]",
        );
    }
    Proxies {
        trusted,
        address_header,
        headers,
    }
}

fn state_dir(file: &file::Server, source: &Source) -> Option<PathBuf> {
    if let Some(dir) = &file.state_dir {
        return Some(source.path_of(dir));
    }
    // systemd separates several directories with colons.
    let dirs = std::env::var_os("STATE_DIRECTORY")?;
    std::env::split_paths(&dirs).next()
}

fn access_log(file: &file::Server, source: &Source) -> Option<AccessLog> {
    let key = file.access_log.as_ref()?;
    let target = match key.as_str() {
        "stdout" => LogTarget::Stdout,
        _ => LogTarget::File(source.path_of(key)),
    };
    Some(AccessLog {
        target,
        refusals_only: file.access_log_requests == Some(file::Logged::Refused),
    })
}

/// The admin listener's address and tokens.
pub(super) fn admin(
    file: &file::Server,
    source: &Source,
    files: &mut Files,
) -> (Option<Endpoint>, Vec<SecretText>) {
    if let Some(token_file) = &file.admin_token_file
        && file.admin.is_none()
    {
        source.report_missing(
            &token_file.span,
            "the operator's API needs an address: add admin = \"127.0.0.1:9090\"",
        );
    }
    let address = file
        .admin
        .as_ref()
        .and_then(|address| source.read(address, |address| Endpoint::parse(address, source)));
    let tokens = file
        .admin_token_file
        .as_ref()
        .filter(|path| !source.excuses_file(path))
        .and_then(|path| admin_tokens(path, source, files));
    (address, tokens.unwrap_or_default())
}

/// The file has one token, or two while one replaces the other.
fn admin_tokens(
    path: &Spanned<String>,
    source: &Source,
    files: &mut Files,
) -> Option<Vec<SecretText>> {
    let text = source.read_secret_file("`admin_token_file`", path, files)?;
    let lines = text.split(['\r', '\n']).map(str::trim);
    let tokens: Vec<_> = lines.filter(|line| !line.is_empty()).collect();
    let is_valid = |token: &&str| {
        token.len() >= MIN_TOKEN_LENGTH && token.bytes().all(|byte| byte.is_ascii_graphic())
    };
    if !matches!(tokens.len(), 1 | 2) || !tokens.iter().all(is_valid) {
        source.report_value(
            path,
            format!(
                "{:?} must hold one token of {MIN_TOKEN_LENGTH} or more ASCII characters, or two on a \
                 line each: make one with `openssl rand -hex 24`",
                path.value
            ),
        );
    }
    Some(
        tokens
            .into_iter()
            .map(|token| SecretText(token.into()))
            .collect(),
    )
}

fn address_set(list: &file::Addresses, need: Need, source: &Source, files: &mut Files) -> Ranges {
    let ranges = addresses::read(list, need, source, files);
    ranges.into_iter().map(|range| (range, ())).collect()
}

impl std::fmt::Display for LogTarget {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Stdout => f.write_str("stdout"),
            Self::File(path) => path.display().fmt(f),
        }
    }
}
