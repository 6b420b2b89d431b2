//! Compiles `[[tests]]`: requests, and what the policy must do with them.

use super::credentials::Credentials;
use super::document::FileLine;
use super::file::{self, File};
use super::location;
use super::redact::redacted;
use super::source::Source;
use super::units::{self, header_name};
use super::values::{Scalar, Spanned, text};
use crate::address::{Address, AddressRange};
use crate::caller::{self, Identity};
use crate::message::field_values;
use std::ops::Range;
use std::sync::Arc;

/// A test sends each of its requests, which takes a few seconds for this many.
const MAX_PASSES: u64 = 10_000_000;

/// The peer of a request that names none. The range is for documentation (RFC 5737).
pub(crate) const USUAL_PEER: &str = "203.0.113.1";

/// One entry of `[[tests]]`.
#[derive(Debug)]
pub(crate) struct TestCase {
    pub line: FileLine,
    /// What reports call it. It holds no secret.
    pub name: String,
    pub method: String,
    /// A URL, or a path alone.
    pub url: String,
    /// Each as `Name: value`.
    pub headers: Vec<String>,
    pub body: String,
    pub peer: Address,
    /// Whom the request is taken to have a valid credential of.
    pub caller: Option<Arc<Identity>>,
    /// The upstream's response to each request that is forwarded.
    pub upstream_status: u16,
    pub route: Option<String>,
    pub upstream: Option<String>,
    pub passes: Option<Passes>,
    pub refused_by: Option<String>,
    pub status: Option<u16>,
}

/// How many requests in a row must pass.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Passes {
    Exactly(u64),
    Unlimited,
}

pub(super) fn compile(file: &File, credentials: &Credentials, source: &Source) -> Vec<TestCase> {
    let lacks_keys = file.credentials.keys_file.as_ref().is_some_and(|key| {
        let path = location::of(key).value.file;
        source.is_stand_in(&key.span) || path.is_some_and(|path| source.is_stand_in(&path.span))
    });
    let mut cases = Vec::new();
    for table in &file.tests {
        // A test that is not run is still checked for errors.
        let case = test_case(table, source);
        let may_need_keys = |case: &TestCase| has_credential(table, &case.url, credentials);
        if spans_of_values(table).any(|span| source.is_stand_in(span)) {
            source.note(
                &table.span,
                "this test is not run, since it needs that variable",
            );
        } else if lacks_keys && case.as_ref().is_some_and(may_need_keys) {
            source.note(
                &table.span,
                "this test is not run, since it may need `keys_file`",
            );
        } else {
            cases.extend(case);
        }
    }
    cases
}

/// Where each value is that a test's result depends on.
fn spans_of_values(table: &file::Test) -> impl Iterator<Item = &Range<usize>> {
    // With no `..`, a new key does not compile until it is listed here.
    let file::Test {
        name: _,
        request,
        headers,
        body,
        from,
        caller,
        upstream_status,
        route,
        upstream,
        passes,
        refused_by,
        status,
    } = table;
    let texts = [request, body, from, route, upstream, refused_by];
    let texts = texts.into_iter().flatten().chain(headers.values());
    let numbers = [upstream_status, status].into_iter().flatten();
    let of_caller = caller.iter().flat_map(|caller| {
        let names = [&caller.account, &caller.app, &caller.plan];
        names.into_iter().flatten().chain(caller.claims.values())
    });
    texts
        .map(|text| &text.span)
        .chain(numbers.map(|number| &number.span))
        .chain(of_caller.chain(passes).map(|value| &value.span))
}

/// Whether a test's headers, or the query of its `url`, may hold a credential.
fn has_credential(table: &file::Test, url: &str, credentials: &Credentials) -> bool {
    let query = url.split_once('?').map_or("", |(_, query)| query);
    let is_in_query = |place: &caller::Source| match place {
        caller::Source::Query(name) => field_values(query.as_bytes(), name).next().is_some(),
        _ => false,
    };
    let mut names = table.headers.keys();
    names.any(|name| credentials.may_be_in(&name.to_lowercase()))
        || credentials.from.iter().any(is_in_query)
}

fn test_case(table: &Spanned<file::Test>, source: &Source) -> Option<TestCase> {
    let names = [&table.route, &table.upstream, &table.refused_by];
    if names.iter().all(|key| key.is_none()) && table.passes.is_none() && table.status.is_none() {
        let message = "this test expects nothing: add `route`, `upstream`, `passes` or `status`";
        source.report_missing(&table.span, message);
    }
    let status = |key: &Option<Spanned<u64>>| source.number_in(key, 200, 200..=599) as u16;
    let owned = |key: &Option<Spanned<String>>| key.as_ref().map(|text| text.value.clone());
    let headers = table.headers.iter().filter_map(|(name, value)| {
        Some(format!(
            "{}: {}",
            source.read(name, header_name)?,
            value.value
        ))
    });
    let headers = headers.collect();
    let passes = text(&table.passes).and_then(|text| source.read(&text, passes));
    let usual_peer = AddressRange::parse(USUAL_PEER).ok()?;
    let peer = source.read_or(&table.from, usual_peer, AddressRange::parse);
    let Some(written) = &table.request else {
        source.report_missing(
            &table.span,
            "add a request, such as request = \"GET /api/items\"",
        );
        return None;
    };
    let (method, url) = source.read(written, request)?;
    // A query may hold a key.
    let path = url.split('?').next().unwrap_or_default();
    let name = table
        .name
        .clone()
        .filter(|name| !source.is_stand_in(&name.span));
    Some(TestCase {
        line: source.line_of(&table.span),
        name: owned(&name).unwrap_or_else(|| format!("{method} {}", redacted(path))),
        method,
        url,
        headers,
        body: owned(&table.body).unwrap_or_default(),
        peer: peer.first(),
        caller: table.caller.as_ref().map(|table| caller(table, source)),
        upstream_status: status(&table.upstream_status),
        route: owned(&table.route),
        upstream: owned(&table.upstream),
        passes,
        refused_by: owned(&table.refused_by),
        status: table.status.is_some().then(|| status(&table.status)),
    })
}

fn request(text: &str) -> Result<(String, String), &'static str> {
    let words: Vec<_> = text.split_whitespace().collect();
    match words[..] {
        [method, url] if !method.contains('/') && url.contains('/') => {
            Ok((method.to_ascii_uppercase(), url.into()))
        }
        _ => Err("write a method and a URL or a path, such as \"GET /api/items\""),
    }
}

fn passes(text: &str) -> Result<Passes, String> {
    let text = units::normalized(text);
    match text.replace('_', "").parse() {
        Ok(count @ 0..=MAX_PASSES) => Ok(Passes::Exactly(count)),
        _ if text == "unlimited" => Ok(Passes::Unlimited),
        _ => Err(format!(
            "write a number from 0 to {MAX_PASSES}, or \"unlimited\""
        )),
    }
}

fn caller(table: &Spanned<file::TestCaller>, source: &Source) -> Arc<Identity> {
    if table.account.is_none() {
        source.report_missing(&table.span, "add the caller's `account`");
    }
    let claims = table
        .claims
        .iter()
        .map(|(name, value)| (name.as_str().into(), value.value.clone().into()));
    let owned = |key: &Option<Spanned<Scalar>>| key.clone().map(|name| name.value.into());
    Arc::new(Identity {
        account: owned(&table.account),
        app: owned(&table.app).unwrap_or_default(),
        plan: owned(&table.plan),
        claims: claims.collect(),
        ..Identity::default()
    })
}
