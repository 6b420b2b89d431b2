//! Finds the format of each line, and reads its request.
//!
//! A line is tried in each format, and then again without its outermost wrapper. What worked for
//! the line before is tried first, so a log in one format takes one attempt for each line.

use super::context::Context;
use super::escapes::unescape_into;
use super::json::{Json, caddy_console};
use super::line::{Line, LineError};
use super::log_format::LogFormat;
use super::pattern::{Pattern, Values};
use super::variables::{Field, header_of};
use super::{text, wrappers};
use crate::config::Policy;
use bstr::ByteSlice;
use std::sync::Arc;

/// How many wrappers a line may have, such as Compose's prefix around a time.
const MAX_WRAPPERS: usize = 3;

/// Parses the lines of access logs.
#[derive(Clone)]
pub struct Parser {
    context: Context,
    /// The built-in formats, or the user's alone.
    patterns: Arc<[Pattern]>,
    has_user_format: bool,
    may_see_secrets: bool,
    /// What worked last, for each number of wrappers that have been taken off.
    last_attempts: [Attempt; MAX_WRAPPERS + 1],
    /// The most steps of a pattern that the current line has matched.
    progress: usize,
    /// Holds the line inside a JSON record. It is kept to save an allocation for each line.
    unwrapped: Vec<u8>,
}

/// One way to read a line that is not JSON.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Attempt {
    Pattern(usize),
    CaddyConsole,
    StripPrefix,
}

impl Parser {
    /// Makes a parser that keeps only the headers and queries which `policy` can act on. With a
    /// `format` it reads no other, since a line that does not match might pass for another and be
    /// misread.
    pub fn new(policy: &Policy, format: Option<LogFormat>) -> Self {
        let context = Context::new(policy);
        let has_user_format = format.is_some();
        let mut patterns = format.map_or_else(text::built_in_patterns, |format| vec![format.0]);
        let is_secret = |variable: &str| {
            matches!(variable, "request_body" | "args" | "query_string")
                || variable.starts_with("arg_")
                || variable.starts_with("cookie_")
                || header_of(variable).is_some_and(|name| policy.credentials.may_be_in(&name))
        };
        let may_see_secrets = patterns.iter().flat_map(Pattern::variables).any(is_secret);
        for pattern in &mut patterns {
            pattern.keep_headers(&context.wanted_headers);
        }
        Self {
            context,
            patterns: patterns.into(),
            has_user_format,
            may_see_secrets,
            last_attempts: [Attempt::Pattern(0); _],
            progress: 0,
            unwrapped: Vec::new(),
        }
    }

    /// Whether the format may log credentials, so that no message may quote a line.
    pub(super) fn may_see_secrets(&self) -> bool {
        self.may_see_secrets
    }

    /// Parses one line, given without its line ending.
    pub fn parse(&mut self, line: &str) -> Result<Line, LineError> {
        // Servers escape a carriage return, so a raw one means that the log ends its lines with CR
        // alone. Accepting it would replay the first request and silently drop all the others.
        if memchr::memchr2(b'\r', b'\0', line.as_bytes()).is_some() {
            return self.parse_with_control_bytes(line);
        }
        self.progress = 0;
        match self.read(line, 0) {
            Err(LineError::UnknownFormat) if self.has_user_format => Err(LineError::Mismatch(
                self.patterns[0].part_after(self.progress),
            )),
            result => result,
        }
    }

    /// `line` has a carriage return or a NUL byte.
    fn parse_with_control_bytes(&mut self, line: &str) -> Result<Line, LineError> {
        // A log that was truncated under its writer starts with a run of NUL bytes.
        let rest = line.trim_start_matches('\0');
        if rest.is_empty() || rest.contains('\0') {
            Err(LineError::Binary)
        } else if rest.contains('\r') {
            Err(LineError::CarriageReturn)
        } else {
            self.parse(rest)
        }
    }

    /// `depth` is how many wrappers have been taken off.
    fn read(&mut self, line: &str, depth: usize) -> Result<Line, LineError> {
        if line.starts_with('{') {
            return self.read_json(line, depth);
        }
        let result = self.attempt(self.last_attempts[depth], line, depth);
        if result.is_ok() {
            return result;
        }
        self.search(line, depth)
    }

    /// Makes every attempt. If none works, the error is that of the one which fits best.
    fn search(&mut self, line: &str, depth: usize) -> Result<Line, LineError> {
        let patterns = (0..self.patterns.len()).map(Attempt::Pattern);
        let mut best = LineError::UnknownFormat;
        for attempt in patterns.chain([Attempt::CaddyConsole, Attempt::StripPrefix]) {
            match self.attempt(attempt, line, depth) {
                Ok(line) => {
                    self.last_attempts[depth] = attempt;
                    return Ok(line);
                }
                Err(LineError::UnknownFormat) => {}
                Err(error) => {
                    // A host before the caller looks like a bad address to the common format.
                    let is_weak = matches!(best, LineError::UnknownFormat | LineError::Address);
                    // If the line has a prefix, the errors before this one came from misreading it.
                    let is_inner = attempt == Attempt::StripPrefix;
                    if is_weak || is_inner && error != LineError::OtherMessage {
                        best = error;
                    }
                }
            }
        }
        if best == LineError::UnknownFormat && self.is_other_message(line, depth) {
            return Err(LineError::OtherMessage);
        }
        Err(best)
    }

    fn attempt(&mut self, attempt: Attempt, line: &str, depth: usize) -> Result<Line, LineError> {
        match attempt {
            Attempt::Pattern(index) => self.read_text(index, line),
            Attempt::CaddyConsole if !self.has_user_format => {
                caddy_console(line, &mut self.context)
            }
            Attempt::StripPrefix if depth < MAX_WRAPPERS => {
                let inner = wrappers::strip_prefix(line).ok_or(LineError::UnknownFormat)?;
                self.read(inner, depth + 1)
            }
            _ => Err(LineError::UnknownFormat),
        }
    }

    fn read_text(&mut self, index: usize, line: &str) -> Result<Line, LineError> {
        let pattern = &self.patterns[index];
        let mut values = Values::default();
        if pattern.matches(line, &mut values) {
            return text::line_of(pattern, &values, &mut self.context);
        }
        self.progress = self.progress.max(values.progress);
        Err(LineError::UnknownFormat)
    }

    fn read_json(&mut self, line: &str, depth: usize) -> Result<Line, LineError> {
        if self.patterns[0].is_json() {
            match self.read_text(0, line) {
                Err(LineError::UnknownFormat) => {}
                result => return result,
            }
        }
        let json = match Json::parse(line) {
            Ok(json) => json,
            Err(_) if self.has_user_format => return Err(LineError::UnknownFormat),
            Err(error) => return Err(error),
        };
        match json.wrapped_line() {
            Some(inner) if depth < MAX_WRAPPERS => self.read_escaped(inner, depth + 1),
            _ if self.has_user_format => Err(LineError::UnknownFormat),
            _ => json.into_line(line, &mut self.context),
        }
    }

    fn read_escaped(&mut self, line: &str, depth: usize) -> Result<Line, LineError> {
        let mut bytes = std::mem::take(&mut self.unwrapped);
        bytes.clear();
        unescape_into(line, &mut bytes);
        let result = self.read(bytes.to_str_lossy().trim_ascii(), depth);
        self.unwrapped = bytes;
        result
    }

    /// Whether a line that fits no format was never meant to log a request. A wrapped line comes
    /// from a stream that may hold anything, so there it is enough that no HTTP version is named.
    fn is_other_message(&self, line: &str, depth: usize) -> bool {
        let logs_versions = self.patterns[0].has(Field::Request);
        let lacks_request = depth > 0 && logs_versions && !line.contains("HTTP/");
        line.is_empty() || lacks_request || wrappers::is_message(line)
    }
}

#[cfg(test)]
#[path = "parser_tests.rs"]
mod tests;
