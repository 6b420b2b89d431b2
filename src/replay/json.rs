//! The logs in JSON: those of Caddy, Traefik and tidegate, and the records in which Docker and
//! journald wrap a line.

use super::context::Context;
use super::line::{Details, Line, LineError};
use crate::caller::{Identity, digest};
use crate::clock::Span;
use crate::llm::Tokens;
use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

/// A JSON string, borrowed from the line unless it has escapes. Serde would not borrow a bare `Cow`
/// inside an `Option`.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// The members of all the formats, so that a line is parsed only once.
#[derive(Deserialize)]
pub(super) struct Json<'a> {
    // tidegate's. Caddy has `status` too.
    #[serde(default)]
    status: u16,
    #[serde(borrow)]
    time: Option<Text<'a>>,
    address: Option<Text<'a>>,
    method: Option<Text<'a>>,
    host: Option<Text<'a>>,
    path: Option<Text<'a>>,
    verdict: Option<IgnoredAny>,
    preflight: Option<String>,
    key: Option<Box<str>>,
    account: Option<Box<str>>,
    app: Option<Box<str>>,
    plan: Option<Box<str>>,
    #[serde(default)]
    claims: BTreeMap<Box<str>, Box<str>>,
    #[serde(default)]
    values: BTreeMap<String, String>,
    #[serde(default)]
    also: Vec<LoggedIdentity>,
    model: Option<String>,
    reserved: Option<Tokens>,
    tokens: Option<Tokens>,
    method_override: Option<String>,
    calls: Option<Vec<Call>>,
    #[serde(default)]
    headers: BTreeMap<String, String>,
    #[serde(default)]
    costs: BTreeMap<String, String>,

    // Caddy's.
    ts: Option<&'a RawValue>,
    logger: Option<Text<'a>>,
    msg: Option<Text<'a>>,
    duration: Option<&'a RawValue>,
    request: Option<CaddyRequest<'a>>,

    // Traefik's.
    #[serde(rename = "StartUTC")]
    start_utc: Option<Text<'a>>,
    #[serde(rename = "StartLocal")]
    start_local: Option<Text<'a>>,
    #[serde(rename = "ClientHost")]
    client_host: Option<Text<'a>>,
    #[serde(rename = "ClientAddr")]
    client_addr: Option<Text<'a>>,
    #[serde(rename = "RequestMethod")]
    request_method: Option<Text<'a>>,
    #[serde(rename = "RequestPath")]
    request_path: Option<Text<'a>>,
    #[serde(rename = "RequestHost")]
    request_host: Option<Text<'a>>,
    #[serde(rename = "DownstreamStatus", default)]
    downstream_status: u16,

    // Docker's and journald's.
    #[serde(alias = "MESSAGE")]
    log: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct LoggedIdentity {
    key: Option<Box<str>>,
    account: Option<Box<str>>,
    app: Option<Box<str>>,
    plan: Option<Box<str>>,
    #[serde(default)]
    claims: BTreeMap<Box<str>, Box<str>>,
}

impl LoggedIdentity {
    /// Returns `None` for an anonymous caller, who has neither a key nor an account.
    fn into_identity(self) -> Option<Arc<Identity>> {
        let Self {
            key: name,
            account,
            app,
            plan,
            claims,
        } = self;
        if name.is_none() && account.is_none() {
            return None;
        }
        // The log has a key's name but not its hash. A hash of the account and the name stands in
        // for it, since counting only needs to tell keys apart.
        let key = name
            .as_ref()
            .map(|name| digest(format!("{account:?} {name}").as_bytes()));
        Some(Arc::new(Identity {
            key,
            name: name.unwrap_or_default(),
            account,
            app: app.unwrap_or_default(),
            plan,
            expires: None,
            claims: claims.into_iter().collect(),
        }))
    }
}

#[derive(Deserialize)]
struct Call {
    method: String,
    tool: Option<String>,
}

#[derive(Deserialize)]
struct CaddyRequest<'a> {
    #[serde(borrow, alias = "remote_addr")]
    remote_ip: Option<Text<'a>>,
    client_ip: Option<Text<'a>>,
    method: Option<Text<'a>>,
    host: Option<Text<'a>>,
    uri: Option<Text<'a>>,
    headers: Option<&'a RawValue>,
}

impl<'a> Json<'a> {
    /// Parses an object. If its members have other types than these, the error says what it is.
    pub fn parse(text: &'a str) -> Result<Self, LineError> {
        serde_json::from_str(text).map_err(|_| why_unknown(text))
    }

    /// The line that this record wraps, with its escapes still in it.
    pub fn wrapped_line(&self) -> Option<&'a str> {
        unquoted(self.log?)
    }

    /// The request that it logs. `text` is what it was parsed from.
    pub fn into_line(self, text: &str, context: &mut Context) -> Result<Line, LineError> {
        if let Some(request) = &self.request {
            if !self.is_caddy_access() {
                return Err(why_unknown(text));
            }
            let time = self.ts.ok_or(LineError::Missing("ts"))?;
            self.caddy(request, unquoted(time).unwrap_or(time.get()), context)
        } else if self.request_method.is_some() {
            self.traefik(text, context)
        } else if self.address.is_some() && self.method.is_some() {
            tidegate(self, context)
        } else if self.address.is_some() && self.verdict.is_some() {
            // tidegate replied without having read the request's head.
            Err(LineError::OtherMessage)
        } else {
            Err(why_unknown(text))
        }
    }

    /// Caddy's errors and debug messages hold a whole `request` too.
    fn is_caddy_access(&self) -> bool {
        match (&self.logger, &self.msg) {
            (Some(logger), _) => is_caddy_access_logger(&logger.0),
            (None, Some(message)) => message.0.ends_with("handled request"),
            (None, None) => true,
        }
    }

    /// `end` is the time of the line, which Caddy writes after the response.
    fn caddy(
        &self,
        request: &CaddyRequest,
        end: &str,
        context: &mut Context,
    ) -> Result<Line, LineError> {
        let duration = self.duration.and_then(caddy_duration);
        let time = context.times.parse(end)?;
        let time = time.before(duration.unwrap_or_default());
        let client = request.client_ip.as_ref().or(request.remote_ip.as_ref());
        let caller = context.caller(required(client, "remote_ip")?)?;
        let parts = [
            required(request.method.as_ref(), "method")?,
            required(request.uri.as_ref(), "uri")?,
            request.host.as_ref().map_or("", |host| &host.0),
        ];
        let line = Line::new(time, caller, parts, self.status, context.wants_query)?;
        match request.headers {
            Some(headers) => Ok(line.with_headers(wanted_headers(headers.get(), "", context)?)),
            None => Ok(line),
        }
    }

    fn traefik(&self, text: &str, context: &mut Context) -> Result<Line, LineError> {
        let start = self.start_utc.as_ref().or(self.start_local.as_ref());
        let time = context.times.parse(required(start, "StartUTC")?)?;
        // `ClientHost` is X-Forwarded-For where Traefik trusts its peer, and otherwise that peer.
        let client = self.client_host.as_ref().or(self.client_addr.as_ref());
        let caller = context.caller(required(client, "ClientHost")?)?;
        let parts = [
            required(self.request_method.as_ref(), "RequestMethod")?,
            required(self.request_path.as_ref(), "RequestPath")?,
            self.request_host.as_ref().map_or("", |host| &host.0),
        ];
        let line = Line::new(
            time,
            caller,
            parts,
            self.downstream_status,
            context.wants_query,
        )?;
        // Traefik logs no header by default, and the search spares those lines a second parse.
        if !text.contains("\"request_") {
            return Ok(line);
        }
        Ok(line.with_headers(wanted_headers(text, "request_", context)?))
    }
}

/// Parses a line of Caddy's `console` format: the time, level, logger, message and members, with
/// tabs between them.
pub(super) fn caddy_console(text: &str, context: &mut Context) -> Result<Line, LineError> {
    let mut columns = text.splitn(5, '\t');
    let [Some(time), _, Some(logger), _, Some(members)] = std::array::from_fn(|_| columns.next())
    else {
        return Err(LineError::UnknownFormat);
    };
    if !is_caddy_access_logger(logger) {
        return Err(LineError::UnknownFormat);
    }
    let json = Json::parse(members)?;
    let request = json.request.as_ref().ok_or(LineError::Missing("request"))?;
    json.caddy(request, time, context)
}

fn is_caddy_access_logger(name: &str) -> bool {
    name.starts_with("http.log.access")
}

/// Reads seconds, which are the default, or text such as `1.5ms`. A whole number may be in
/// milliseconds or nanoseconds, so it is not used.
fn caddy_duration(value: &RawValue) -> Option<Span> {
    let duration = match unquoted(value) {
        Some(text) => text.parse::<jiff::SignedDuration>().ok()?.unsigned_abs(),
        None if value.get().contains('.') => {
            Duration::try_from_secs_f64(value.get().parse().ok()?).ok()?
        }
        None => return None,
    };
    Some(duration.into())
}

/// What is between the quotes, if the value is a string.
fn unquoted(value: &RawValue) -> Option<&str> {
    value.get().strip_prefix('"')?.strip_suffix('"')
}

fn required<'a>(member: Option<&'a Text>, name: &'static str) -> Result<&'a str, LineError> {
    member.map(|text| &*text.0).ok_or(LineError::Missing(name))
}

/// Says what a line is that starts as JSON and is no known access log line.
fn why_unknown(text: &str) -> LineError {
    #[derive(Deserialize)]
    struct Message {
        level: Option<IgnoredAny>,
        logger: Option<String>,
        #[serde(alias = "message", default)]
        msg: String,
    }
    match serde_json::from_str::<Message>(text) {
        Ok(Message {
            logger: Some(name), ..
        }) if !is_caddy_access_logger(&name) => LineError::OtherMessage,
        Ok(Message {
            level: Some(_),
            logger: None,
            msg,
        }) if !msg.is_empty() => LineError::OtherMessage,
        Err(error) if !error.is_data() => LineError::Json,
        _ => LineError::UnknownFormat,
    }
}

/// The headers that the policy uses, among the members of `object` whose names start with `prefix`.
fn wanted_headers(
    object: &str,
    prefix: &str,
    context: &Context,
) -> Result<Vec<(String, String)>, LineError> {
    if context.wanted_headers.is_empty() {
        return Ok(Vec::new());
    }
    serde_json::Deserializer::from_str(object)
        .deserialize_map(WantedHeaders { prefix, context })
        .map_err(|_| LineError::UnknownFormat)
}

/// Picks headers out of an object, and allocates nothing for the others.
struct WantedHeaders<'a> {
    prefix: &'a str,
    context: &'a Context,
}

/// Traefik joins the lines of a header, and Caddy lists them.
#[derive(Deserialize)]
#[serde(untagged)]
enum HeaderValue {
    Lines(Vec<String>),
    Joined(String),
}

impl<'de> Visitor<'de> for WantedHeaders<'_> {
    type Value = Vec<(String, String)>;

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("an object of headers")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Self::Value, A::Error> {
        let mut headers = Vec::new();
        while let Some(Text(key)) = members.next_key()? {
            let name = key.strip_prefix(self.prefix);
            let Some(name) = name.filter(|name| self.context.wants(name)) else {
                members.next_value::<IgnoredAny>()?;
                continue;
            };
            let value = match members.next_value()? {
                HeaderValue::Lines(lines) if name.eq_ignore_ascii_case("cookie") => {
                    lines.join("; ")
                }
                HeaderValue::Lines(lines) => lines.join(", "),
                HeaderValue::Joined(value) => value,
            };
            headers.push((name.into(), value));
        }
        Ok(headers)
    }
}

fn tidegate(json: Json, context: &mut Context) -> Result<Line, LineError> {
    let time = context.times.parse(required(json.time.as_ref(), "time")?)?;
    let caller = context.caller(required(json.address.as_ref(), "address")?)?;
    let parts = [
        required(json.method.as_ref(), "method")?,
        required(json.path.as_ref(), "path")?,
        required(json.host.as_ref(), "host")?,
    ];
    let mut line = Line::new(time, caller, parts, json.status, context.wants_query)?;
    line.is_own = true;

    // The log records what some headers meant. Headers with the same meaning are made up for them.
    let mut headers: Vec<_> = json.headers.into_iter().collect();
    if let Some(method) = json.preflight {
        headers.push(("origin".into(), "null".into()));
        headers.push(("access-control-request-method".into(), method));
    }
    if let Some(methods) = json.method_override {
        headers.push(("x-http-method-override".into(), methods));
    }
    let first = LoggedIdentity {
        key: json.key,
        account: json.account,
        app: json.app,
        plan: json.plan,
        claims: json.claims,
    };
    let identities = std::iter::once(first)
        .chain(json.also)
        .filter_map(LoggedIdentity::into_identity)
        .collect();
    Ok(line.with_details(Details {
        headers,
        costs: json.costs.into_iter().collect(),
        values: json.values.into_iter().collect(),
        identities,
        model_call: json
            .tokens
            .or(json.reserved)
            .map(|tokens| (json.model, tokens)),
        body: json.calls.map(mcp_body),
    }))
}

/// A JSON-RPC batch that the gate counts as it counted the logged calls.
fn mcp_body(calls: Vec<Call>) -> Vec<u8> {
    let batch: serde_json::Value = calls
        .into_iter()
        .map(|call| serde_json::json!({ "method": call.method, "params": { "name": call.tool } }))
        .collect();
    batch.to_string().into_bytes()
}
