//! The one matcher for every text format. A pattern is written as nginx's `log_format` is: literal
//! text with variables in it.
//!
//! A value runs up to the literal that follows its variable. If the value then has the wrong shape,
//! or the rest of the line does not match, it runs on to that literal's next occurrence. So
//! `$remote_addr:$remote_port` reads an IPv6 address, and a User-Agent needs no quotes.

use super::variables::{Field, Shape, VARIABLES, header_of, shape_of};
use crate::message::is_escaped;
use anyhow::{Result, bail, ensure};
use smallvec::SmallVec;

/// It bounds the matcher's recursion.
const MAX_VARIABLES: usize = 250;
/// How many values are tried on one line. It keeps the time linear in the line's length.
const MAX_TRIES: usize = 2 * MAX_VARIABLES;

/// A compiled text format.
#[derive(Clone, Debug)]
pub(super) struct Pattern {
    steps: Vec<Step>,
    /// The literal after the last variable.
    suffix: String,
    /// In a built-in format, how many steps a line must have. The later ones are read as far as
    /// they match, and anything may follow. With `None`, the whole line must match.
    required: Option<usize>,
    /// Whether values have backslash escapes.
    pub has_escapes: bool,
}

/// A variable, and the literal before it.
#[derive(Clone, Debug)]
struct Step {
    literal: String,
    name: String,
    shape: Shape,
    /// The first byte after the value, or `None` at the end of the line.
    end: Option<u8>,
    is_quoted: bool,
    field: Option<Field>,
    /// The request header that the value is kept as.
    header: Option<String>,
}

/// The values in one line, with their escapes still in them.
#[derive(Default)]
pub(super) struct Values<'a> {
    fields: [Option<&'a str>; Field::COUNT],
    /// Names and values.
    pub headers: SmallVec<(&'a str, &'a str), 4>,
    /// How many steps had a value, in the attempt that got furthest.
    pub progress: usize,
    tries: usize,
}

impl<'a> Values<'a> {
    /// The value of a field, unless the format or the line has none.
    pub fn get(&self, field: Field) -> Option<&'a str> {
        self.fields[field as usize].filter(|value| !matches!(*value, "" | "-"))
    }
}

impl Pattern {
    /// Compiles a format that whole lines must match.
    pub fn new(format: &str, has_escapes: bool) -> Result<Self> {
        let (steps, suffix) = split(format)?;
        let mut pattern = Self {
            steps,
            suffix,
            required: None,
            has_escapes,
        };
        pattern.assign_fields();
        pattern.join_neighbours()?;
        pattern.find_ends();
        Ok(pattern)
    }

    /// Compiles a format whose lines start with `required`, and may go on with `optional`.
    pub fn open_ended(required: &str, optional: &str, has_escapes: bool) -> Result<Self> {
        Ok(Self {
            required: Some(required.matches('$').count()),
            ..Self::new(&[required, optional].concat(), has_escapes)?
        })
    }

    fn assign_fields(&mut self) {
        for &(name, field, _) in VARIABLES {
            let has_peer = field == Field::Forwarded && self.has(Field::Peer);
            if !has_peer
                && !self.has(field)
                && let Some(step) = self.steps.iter_mut().find(|step| step.name == name)
            {
                step.field = Some(field);
            }
        }
    }

    /// Makes one step of two variables that nothing separates, unless the second is a path.
    fn join_neighbours(&mut self) -> Result<()> {
        for index in (1..self.steps.len()).rev() {
            if !self.steps[index].literal.is_empty() || self.steps[index].is_path() {
                continue;
            }
            let second = self.steps.remove(index);
            let first = &mut self.steps[index - 1];
            // The path's value then holds the query too.
            if first.is_path() && matches!(&*second.name, "is_args" | "args" | "query_string") {
                continue;
            }
            // A query may be lost in the joined value, as `$args` is in `$is_args$args`.
            let is_needed = |step: &Step| step.field.is_some_and(|field| field != Field::Query);
            if is_needed(first) || is_needed(&second) {
                bail!("nothing separates ${} from ${}", first.name, second.name);
            }
            first.shape = Shape::Text;
            first.field = None;
            first.header = None;
        }
        Ok(())
    }

    fn find_ends(&mut self) {
        let mut end = self.suffix.bytes().next();
        for step in self.steps.iter_mut().rev() {
            step.end = end;
            step.is_quoted = end == Some(b'"') && step.literal.ends_with('"');
            if step.is_quoted {
                step.shape = Shape::Text;
            }
            // Only a path can have no literal before it.
            end = Some(step.literal.bytes().next().unwrap_or(b'/'));
        }
    }

    /// Keeps only these headers, and drops the optional steps that then give nothing.
    pub fn keep_headers(&mut self, wanted: &[String]) {
        for step in &mut self.steps {
            // nginx writes both a dash and an underscore of a header's name as an underscore.
            let is_logged = |name: &&String| step.header == Some(name.replace('_', "-"));
            step.header = wanted.iter().find(is_logged).cloned();
        }
        if let Some(required) = self.required {
            let is_used = |step: &Step| step.field.is_some() || step.header.is_some();
            let used = self.steps.iter().rposition(is_used).map_or(0, |at| at + 1);
            self.steps.truncate(used.max(required));
        }
    }

    /// Whether one of its variables gives this field.
    pub fn has(&self, field: Field) -> bool {
        self.steps.iter().any(|step| step.field == Some(field))
    }

    /// The names of its variables.
    pub fn variables(&self) -> impl Iterator<Item = &str> {
        self.steps.iter().map(|step| &*step.name)
    }

    /// Whether its lines start as a JSON object does.
    pub fn is_json(&self) -> bool {
        self.literal(0).starts_with('{')
    }

    /// The part of the format that a line did not match, given [`Values::progress`].
    pub fn part_after(&self, progress: usize) -> String {
        match self.steps.get(progress) {
            Some(step) => format!("`{}${}`", step.literal, step.name),
            None => "its end".into(),
        }
    }

    /// Whether `line` matches. If so, `values` has its values.
    pub fn matches<'a>(&'a self, line: &'a str, values: &mut Values<'a>) -> bool {
        let rest = line.strip_prefix(self.literal(0));
        rest.is_some_and(|rest| self.matches_from(0, rest, values))
    }

    /// The literal before a step, or after the last.
    fn literal(&self, index: usize) -> &str {
        let step = self.steps.get(index);
        step.map_or(&self.suffix, |step| &step.literal)
    }

    /// `text` starts at the value of the step at `index`.
    fn matches_from<'a>(&'a self, index: usize, text: &'a str, values: &mut Values<'a>) -> bool {
        let Some(step) = self.steps.get(index) else {
            return text.is_empty() || self.required.is_some();
        };
        let is_rest_optional = self.required.is_some_and(|required| index + 1 >= required);
        let literal = self.literal(index + 1);
        let headers = values.headers.len();
        let mut from = 0;
        while values.tries < MAX_TRIES {
            let end = step.next_end(text.as_bytes(), from, self.has_escapes);
            let (value, after) = text.split_at(end);
            let rest = strip_literal(after, literal);
            let is_followed = rest.is_some() || is_rest_optional;
            values.tries += usize::from(is_followed);
            if is_followed && step.shape.fits(value.as_bytes(), after.as_bytes()) {
                step.keep(value, values);
                values.progress = values.progress.max(index + 1);
                let matches = rest.is_some_and(|rest| self.matches_from(index + 1, rest, values));
                if matches || is_rest_optional {
                    return true;
                }
                values.headers.truncate(headers);
            }
            // Where quotes are not escaped, one that the literal does not follow is part of the value.
            let is_closed = step.is_quoted && (self.has_escapes || is_followed);
            let is_word_over = !step.shape.has_spaces() && after.starts_with(' ');
            if is_closed || is_word_over || after.is_empty() {
                break;
            }
            from = end + 1;
        }
        false
    }
}

impl Step {
    fn is_path(&self) -> bool {
        matches!(&*self.name, "request_uri" | "uri" | "document_uri")
    }

    /// The first position from `from` on at which the value may end.
    fn next_end(&self, text: &[u8], from: usize, has_escapes: bool) -> usize {
        let rest = &text[from..];
        let length = match self.end {
            end if !self.shape.has_spaces() => {
                let end = end.unwrap_or(b' ');
                rest.iter().position(|&byte| byte == end || byte == b' ')
            }
            Some(b'"') if has_escapes => {
                memchr::memchr_iter(b'"', rest).find(|&at| !is_escaped(rest, at))
            }
            Some(end) => memchr::memchr(end, rest),
            None => None,
        };
        from + length.unwrap_or(rest.len())
    }

    fn keep<'a>(&'a self, value: &'a str, values: &mut Values<'a>) {
        if let Some(field) = self.field {
            values.fields[field as usize] = Some(value);
        }
        if let Some(name) = &self.header
            && !matches!(value, "" | "-")
        {
            values.headers.push((name, value));
        }
    }
}

/// Does what `str::strip_prefix` does. Literals are so short that a loop beats its call of `memcmp`.
fn strip_literal<'a>(text: &'a str, literal: &str) -> Option<&'a str> {
    let (start, rest) = text.split_at_checked(literal.len())?;
    let mut pairs = start.bytes().zip(literal.bytes());
    pairs.all(|(found, wanted)| found == wanted).then_some(rest)
}

/// Splits a format into its steps and the literal after them.
fn split(format: &str) -> Result<(Vec<Step>, String)> {
    let mut steps = Vec::new();
    let mut rest = format;
    while let Some((literal, variable)) = rest.split_once('$') {
        let is_name = |letter: char| letter.is_ascii_alphanumeric() || letter == '_';
        let (name, after) = match variable.strip_prefix('{') {
            Some(braced) => braced.split_once('}').unwrap_or_default(),
            None => variable.split_at(variable.find(|c| !is_name(c)).unwrap_or(variable.len())),
        };
        ensure!(
            !name.is_empty(),
            "a `$` is not followed by a variable's name"
        );
        ensure!(
            steps.len() < MAX_VARIABLES,
            "it has more than {MAX_VARIABLES} variables"
        );
        let name = name.to_ascii_lowercase();
        steps.push(Step {
            literal: literal.into(),
            shape: shape_of(&name),
            end: None,
            is_quoted: false,
            field: None,
            header: header_of(&name),
            name,
        });
        rest = after;
    }
    Ok((steps, rest.into()))
}
