//! The access log: one line of JSON for each request.
//!
//! Requests append to their thread's buffer, and one thread writes them out. When it falls behind,
//! lines are dropped and counted. A line holds no query and no credential.

use super::failure::Failure;
use super::metrics::{Metrics, Outcome};
use super::stripes::Stripes;
use super::whole_lines::WholeLines;
use super::{timestamp, truncate, warn_rarely};
use crate::caller::{AnonymousReason, Caller, Crawlers, Identity, Provenance};
use crate::clock::{Clock, MonoTime, SECOND, Span, SystemClock, WallTime};
use crate::config::{self, LogTarget, Per, Policy};
use crate::llm::Tokens;
use crate::lock;
use crate::mcp::{Body, TOOLS_CALL};
use crate::message::{Field, Headers, Put, Request, number};
use crate::reply::{RequestId, put_json_text};
use std::fs::File;
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// A thread whose buffer is larger than this drops its lines until the next flush.
const MAX_BUFFER_BYTES: usize = 8 << 20;
const FLUSH_EVERY: Duration = Duration::from_millis(50);
/// MCP method and tool names, which callers choose, are cut to this many bytes.
const MAX_NAME_LENGTH: usize = 200;

/// The part of a line that comes from the request and its response.
pub struct LogEntry {
    /// When the request arrived.
    wall: WallTime,
    /// How long the upstream took to send the head of its response.
    upstream: Option<Span>,
    /// JSON members that are already encoded, each with its leading comma.
    members: Vec<u8>,
}

/// The part of a line that comes from the gate.
pub struct Line<'a> {
    /// The request's id.
    pub request_id: &'a RequestId,
    /// The name of the route that matched.
    pub route: &'a str,
    /// Who made the request.
    pub caller: &'a Caller,
    /// The callers of the request's further credentials.
    pub other_callers: &'a [Arc<Caller>],
    /// Other methods that the request asked to be treated as.
    pub method_overrides: &'a [String],
    /// What the gate did with the request.
    pub outcome: Outcome,
    /// The status of the response, or zero if there was none.
    pub status: u16,
    /// Why it failed, if it did.
    pub failure: Option<&'a Failure>,
    /// The limit that refused the request, if one did.
    pub limit: Option<&'a str>,
    /// A shadow limit that would have refused the request.
    pub shadow: Option<&'a str>,
    /// Whether that limit had banned the caller.
    pub is_banned: bool,
    /// Where it comes from.
    pub provenance: &'a Provenance,
    /// The crawlers that [`Self::provenance`] refers to.
    pub crawlers: &'a Crawlers,
    /// What it cost, after refunds.
    pub cost: u64,
    /// Its call of a language model.
    pub model_call: Option<LoggedCall<'a>>,
    /// The values in it that limits count by.
    pub values: &'a [(Per, Box<str>)],
    /// When the request arrived.
    pub arrived: MonoTime,
}

/// What a line says about a call of a language model.
pub struct LoggedCall<'a> {
    /// The model's name.
    pub model: Option<&'a str>,
    /// What it asked for.
    pub reserved: Tokens,
    /// What it was charged, if it was forwarded.
    pub used: Option<Tokens>,
    /// Whether that is a guess.
    pub is_estimated: bool,
}

fn put_provenance(out: &mut Vec<u8>, provenance: &Provenance, crawlers: &Crawlers) {
    if let Some((position, standing)) = provenance.crawler {
        put_text(
            out,
            ",\"crawler\":\"",
            &crawlers.list[position as usize].name,
        );
        put_text(out, ",\"standing\":\"", standing.name());
    }
    if let Some(asn) = provenance.asn {
        out.put(",\"asn\":").put_number(asn.get().into());
    }
    if let Some(country) = provenance.country {
        put_text(out, ",\"country\":\"", country.as_str());
    }
}

#[cold]
fn put_failure(out: &mut Vec<u8>, failure: &Failure) {
    for (name, value) in failure.members() {
        out.put(",\"").put(name).put("\":").put(value.to_string());
    }
}

fn put_model_call(out: &mut Vec<u8>, call: &LoggedCall) {
    if let Some(model) = call.model {
        put_text(out, ",\"model\":\"", model);
    }
    out.put(",\"reserved\":{\"input\":")
        .put_number(call.reserved.input);
    out.put(",\"output\":")
        .put_number(call.reserved.output)
        .put("}");
    if let Some(used) = call.used {
        out.put(",\"tokens\":{\"input\":").put_number(used.input);
        out.put(",\"cached\":").put_number(used.cached);
        out.put(",\"output\":").put_number(used.output);
        out.put(if call.is_estimated {
            ",\"estimated\":true}"
        } else {
            "}"
        });
    }
}

/// Appends `prefix`, the escaped `value` and a closing quote. The prefix ends with the opening
/// quote, so that a member's name and punctuation are copied in one piece.
fn put_text(out: &mut Vec<u8>, prefix: &str, value: &str) {
    out.put(prefix);
    put_json_text(out, value);
    out.push(b'"');
}

/// The JSON names and values of an identity's fields, without the empty ones.
fn identity_members(identity: &Identity) -> impl Iterator<Item = (&'static str, &str)> {
    let members = [
        ("key", &*identity.name),
        ("account", identity.account.as_deref().unwrap_or_default()),
        ("app", &*identity.app),
        ("plan", identity.plan.as_deref().unwrap_or_default()),
    ];
    members.into_iter().filter(|(_, value)| !value.is_empty())
}

/// Appends the caller's identity, or the reason why its credential was not accepted.
fn put_caller(out: &mut Vec<u8>, caller: &Caller) {
    match &caller.identity {
        Ok(identity) => {
            for (name, value) in identity_members(identity) {
                out.put(",\"").put(name);
                put_text(out, "\":\"", value);
            }
            let claims = identity.claims.iter();
            put_object(
                out,
                ",\"claims\":",
                claims.map(|(name, value)| (&**name, &**value)),
            );
        }
        Err(AnonymousReason::Missing) => {}
        Err(reason) => put_text(out, ",\"anonymous\":\"", reason.name()),
    }
}

fn put_other_callers(out: &mut Vec<u8>, callers: &[Arc<Caller>]) {
    let identities: serde_json::Value = callers
        .iter()
        .flat_map(|caller| &caller.identity)
        .map(|identity| identity_members(identity).collect::<serde_json::Value>())
        .collect();
    out.put(",\"also\":").put(identities.to_string());
}

/// Appends `member` and an object of these names and texts, unless there are none.
fn put_object(
    out: &mut Vec<u8>,
    member: &str,
    members: impl Iterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
) {
    let mut is_empty = true;
    for (name, value) in members {
        out.put(if is_empty { member } else { "" });
        put_text(out, if is_empty { "{\"" } else { ",\"" }, name.as_ref());
        put_text(out, ":\"", value.as_ref());
        is_empty = false;
    }
    if !is_empty {
        out.push(b'}');
    }
}

/// The same for the named headers that `value` finds.
fn put_headers<'n>(
    out: &mut Vec<u8>,
    member: &str,
    names: impl Iterator<Item = &'n String>,
    value: impl Fn(&str) -> Option<String>,
) {
    put_object(
        out,
        member,
        names.filter_map(|name| Some((name, value(name)?))),
    );
}

impl LogEntry {
    /// Starts the entry of a request that arrived at `wall`. Forwarding headers are logged only if
    /// `via_trusted` is set, since any other peer could have forged them.
    pub fn begin(
        request: &Request,
        policy: &Policy,
        via_trusted: bool,
        wall: WallTime,
    ) -> Box<Self> {
        let host = std::str::from_utf8(request.host).unwrap_or_default();
        let mut members = Vec::with_capacity(256);
        put_text(&mut members, ",\"method\":\"", request.method);
        put_text(&mut members, ",\"host\":\"", host);
        put_text(&mut members, ",\"path\":\"", request.path());
        if request.is_preflight() {
            let method = request
                .headers
                .first(Field::RequestMethod)
                .unwrap_or_default();
            put_text(
                &mut members,
                ",\"preflight\":\"",
                &String::from_utf8_lossy(method),
            );
        }
        if !policy.logged_headers.is_empty() {
            let value = |name: &str| {
                let last = request.headers.named(name).next_back()?;
                Some(String::from_utf8_lossy(last).into())
            };
            let names = policy
                .logged_headers
                .iter()
                .filter(|name| via_trusted || !policy.server.proxies.headers.contains(name));
            put_headers(&mut members, ",\"headers\":", names, value);
        }
        Self::new(wall, members)
    }

    /// The entry of a request whose head could not be read.
    pub fn of_unread(wall: WallTime) -> Box<Self> {
        Self::new(wall, Vec::new())
    }

    fn new(wall: WallTime, members: Vec<u8>) -> Box<Self> {
        Box::new(Self {
            wall,
            upstream: None,
            members,
        })
    }

    /// Adds the method of each call in an MCP body, and the tool of each tool call.
    pub fn add_calls(&mut self, body: &Body) {
        let out = self.members.put(",\"calls\":[");
        let mut prefix = "{\"method\":\"";
        for message in &body.messages {
            let Some(first_method) = message.methods.first() else {
                continue;
            };
            let is_tool_call = message.is_tool_call();
            let method = if is_tool_call {
                TOOLS_CALL
            } else {
                first_method
            };
            put_text(out, prefix, truncate(method, MAX_NAME_LENGTH));
            if is_tool_call && let Some(tool) = &message.params.name {
                put_text(out, ",\"tool\":\"", truncate(tool, MAX_NAME_LENGTH));
            }
            out.push(b'}');
            prefix = ",{\"method\":\"";
        }
        out.push(b']');
    }

    /// Adds the response's cost headers, and how long the upstream took.
    pub fn responded(&mut self, elapsed: Span, headers: Option<&Headers>, policy: &Policy) {
        self.upstream = Some(elapsed);
        if let Some(headers) = headers
            && !policy.cost_headers.is_empty()
        {
            let value = |name: &str| {
                let first = headers.named(name).next()?;
                number(first).map(|cost| cost.to_string())
            };
            put_headers(
                &mut self.members,
                ",\"costs\":",
                policy.cost_headers.iter(),
                value,
            );
        }
    }
}

/// One thread's lines that are waiting to be written.
#[derive(Default)]
struct Buffer {
    bytes: Vec<u8>,
    /// The Unix second of the latest line.
    second: u64,
    /// How a line of that second begins, up to the decimal point. It is formatted once a second.
    line_start: String,
}

impl Buffer {
    fn append_line(&mut self, entry: &LogEntry, line: &Line, duration: Span) {
        self.put_time(entry.wall);
        let out = &mut self.bytes;
        out.put("Z\",\"request_id\":\"");
        line.request_id.put_json(out);
        out.put("\",\"address\":\"")
            .put_address(line.caller.address)
            .put("\"");
        out.put(&entry.members);
        put_text(out, ",\"route\":\"", line.route);
        out.put(",\"verdict\":\"")
            .put(line.outcome.name())
            .put("\"");
        if let Some(limit) = line.limit {
            put_text(out, ",\"limit\":\"", limit);
        }
        if let Some(limit) = line.shadow {
            put_text(out, ",\"shadow_refused\":\"", limit);
        }
        if line.is_banned {
            out.put(",\"banned\":true");
        }
        put_caller(out, line.caller);
        put_provenance(out, line.provenance, line.crawlers);
        if !line.other_callers.is_empty() {
            put_other_callers(out, line.other_callers);
        }
        if !line.method_overrides.is_empty() {
            let methods = line.method_overrides.join(", ");
            put_text(out, ",\"method_override\":\"", &methods);
        }
        let values = line.values.iter();
        put_object(
            out,
            ",\"values\":",
            values.map(|(per, value)| (per.to_string(), value)),
        );
        if let Some(call) = &line.model_call {
            put_model_call(out, call);
        }
        out.put(",\"cost\":").put_number(line.cost);
        out.put(",\"status\":").put_number(line.status.into());
        if let Some(failure) = line.failure {
            put_failure(out, failure);
        }
        if let Some(upstream) = entry.upstream {
            out.put(",\"upstream_us\":")
                .put_number(upstream.as_nanos() / 1000);
        }
        out.put(",\"duration_us\":")
            .put_number(duration.as_nanos() / 1000);
        out.put("}\n");
    }

    /// Opens a line with its time, to the microsecond and without the final `Z`.
    fn put_time(&mut self, wall: WallTime) {
        if self.second != wall.unix_seconds() {
            self.second = wall.unix_seconds();
            self.line_start = format!("{{\"time\":\"{}", timestamp(wall).replace('Z', "."));
        }
        let microseconds = wall.as_nanos() % SECOND.as_nanos() / 1000;
        // Adding a million and dropping the leading 1 pads the fraction to six digits.
        let mut digits = itoa::Buffer::new();
        let fraction = &digits.format(1_000_000 + microseconds)[1..];
        self.bytes.put(&self.line_start).put(fraction);
    }
}

/// An open access log, with a buffer for each worker and a thread that writes them out.
pub struct AccessLog {
    /// The settings that it was opened with. A reload keeps the log if they are unchanged.
    pub config: config::AccessLog,
    buffers: Stripes<Mutex<Buffer>>,
    output: Mutex<Output>,
    clock: SystemClock,
    metrics: Arc<Metrics>,
}

struct Output {
    /// `None` is standard output.
    file: Option<File>,
    writer: WholeLines,
}

impl AccessLog {
    /// Opens the log's target, and starts the thread that writes to it.
    pub fn open(
        config: config::AccessLog,
        threads: usize,
        clock: SystemClock,
        metrics: Arc<Metrics>,
    ) -> io::Result<Arc<Self>> {
        let file = match &config.target {
            LogTarget::Stdout => None,
            LogTarget::File(path) => Some(append_to(path)?),
        };
        let log = Arc::new(Self {
            config,
            buffers: Stripes::new(threads),
            output: Mutex::new(Output {
                file,
                writer: WholeLines::default(),
            }),
            clock,
            metrics,
        });
        let flusher = log.clone();
        std::thread::Builder::new()
            .name("access-log".into())
            .spawn(move || flusher.keep_flushing())?;
        Ok(log)
    }

    /// Appends a finished request's line to this thread's buffer. It does no I/O.
    pub fn write(&self, entry: &LogEntry, line: &Line) {
        let is_refusal = matches!(line.outcome, Outcome::Refused | Outcome::Unauthorized);
        let is_served = !is_refusal && line.shadow.is_none() && line.failure.is_none();
        if self.config.refusals_only && is_served {
            return;
        }
        let mut buffer = lock(self.buffers.own());
        if buffer.bytes.len() > MAX_BUFFER_BYTES {
            self.metrics.log_lines_dropped.add(0, 1);
            return;
        }
        let duration = self.clock.now().since(line.arrived);
        buffer.append_line(entry, line, duration);
    }

    fn keep_flushing(self: Arc<Self>) {
        let mut spare = Vec::new();
        loop {
            std::thread::sleep(FLUSH_EVERY);
            // Once a reload has replaced the log and its last request has ended, only this thread
            // holds it. The check comes before the flush, so that no line is left behind.
            let is_last = Arc::strong_count(&self) == 1;
            self.flush_through(&mut spare);
            if is_last {
                return;
            }
        }
    }

    /// Writes out every buffered line. It blocks for as long as the disk or the pipe does.
    pub fn flush(&self) {
        self.flush_through(&mut Vec::new());
    }

    /// Swaps each buffer with the empty `spare`, so that no worker waits on a lock during the I/O.
    fn flush_through(&self, spare: &mut Vec<u8>) {
        let mut output = lock(&self.output);
        for buffer in self.buffers.all() {
            std::mem::swap(spare, &mut lock(buffer).bytes);
            let mut lines = &spare[..];
            if !lines.is_empty()
                && let Err(error) = self.write_out(&mut output, &mut lines)
            {
                let lost = memchr::memchr_iter(b'\n', lines).count();
                self.metrics.log_lines_dropped.add(0, lost as u64);
                warn_rarely!("cannot write the access log: {error}");
            }
            spare.clear();
        }
    }

    /// After an error, `lines` holds those that are lost.
    fn write_out(&self, output: &mut Output, lines: &mut &[u8]) -> io::Result<()> {
        let Output { file, writer } = output;
        let (LogTarget::File(path), Some(file)) = (&self.config.target, file) else {
            return writer.write(&mut io::stdout().lock(), lines);
        };
        // After a rotation the path names another file, or none.
        let open = file.metadata()?;
        let is_current = std::fs::metadata(path).is_ok_and(|named| named.ino() == open.ino());
        if !is_current {
            *file = append_to(path)?;
        }
        let is_emptied = open.is_file() && open.len() == 0;
        if (!is_current || is_emptied) && writer.abandon_cut_line() {
            self.metrics.log_lines_dropped.add(0, 1);
        }
        writer.write(file, lines)
    }
}

/// A FIFO is opened for reading too, so that opening it does not wait for a reader.
fn append_to(path: &std::path::Path) -> io::Result<File> {
    let is_fifo = std::fs::metadata(path).is_ok_and(|meta| meta.file_type().is_fifo());
    File::options()
        .append(true)
        .read(is_fifo)
        .create(true)
        .mode(0o640)
        .open(path)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::MILLISECOND;
    use crate::observe::CounterLabel;
    use serde_json::{Value, json};

    #[test]
    fn a_line_is_json_with_escaped_text_and_a_padded_time() {
        let entry = LogEntry {
            wall: WallTime::from_unix_seconds(86_400) + MILLISECOND,
            upstream: None,
            members: Vec::new(),
        };
        let line = Line {
            request_id: &RequestId::kept(b"abc").unwrap(),
            route: "a \"quoted\" name",
            caller: &CounterLabel::example().caller,
            other_callers: &[],
            method_overrides: &[],
            outcome: Outcome::Refused,
            status: 429,
            failure: None,
            limit: Some("api"),
            shadow: None,
            is_banned: false,
            provenance: &Provenance::default(),
            crawlers: &Crawlers::default(),
            cost: 0,
            model_call: None,
            values: &[],
            arrived: MonoTime::ZERO,
        };
        let mut buffer = Buffer::default();
        buffer.append_line(&entry, &line, 2 * MILLISECOND);
        let expected = json!({
            "time": "1970-01-02T00:00:00.001000Z",
            "request_id": "abc",
            "address": "203.0.113.1",
            "route": "a \"quoted\" name",
            "verdict": "refused",
            "limit": "api",
            "cost": 0,
            "status": 429,
            "duration_us": 2000,
        });
        assert_eq!(
            serde_json::from_slice::<Value>(&buffer.bytes).unwrap(),
            expected
        );
    }
}
