//! The bodies that an operator writes, with `${variables}`.

use super::{OverLimit, put_json_text};
use crate::message::{Put, split_target};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

const UNSAFE_IN_HEADER: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'/')
    .remove(b'.')
    .remove(b'-')
    .remove(b'_')
    .remove(b'%');

/// What the variables stand for. Times are in seconds.
#[derive(Clone, Copy, Debug, Default)]
pub struct TemplateValues<'a> {
    /// The wait.
    pub retry_after: u64,
    /// As in `RateLimit-Limit`.
    pub limit: u64,
    /// As in `RateLimit-Remaining`.
    pub remaining: u64,
    /// As in `RateLimit-Reset`.
    pub reset: u64,
    /// The limit's period.
    pub window: u64,
    /// The limit's name.
    pub policy: &'a str,
    /// The request's id.
    pub request_id: &'a str,
    /// The path, and perhaps a query, which no variable shows.
    pub target: &'a str,
    /// The limit that refuses the request, if this is a refusal.
    pub over_limit: Option<&'a OverLimit<'a>>,
}

/// How a variable's text is escaped, so that it stays text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Escape {
    /// For the inside of a JSON string.
    Json,
    /// For HTML, XML or Markdown.
    Markup,
    /// For a header, where it may stand in a URL or between quotes.
    Header,
    /// Not at all.
    None,
}

impl Escape {
    /// The escaping that a content type needs.
    pub fn of(content_type: &str) -> Self {
        let media_type = content_type
            .split(';')
            .next()
            .unwrap_or_default()
            .trim()
            .to_ascii_lowercase();
        match media_type.rsplit(['/', '+']).next() {
            Some("json") => Self::Json,
            Some("html" | "xml" | "markdown") => Self::Markup,
            _ => Self::None,
        }
    }

    fn put(self, out: &mut Vec<u8>, text: &str) {
        match self {
            Self::Json => put_json_text(out, text),
            Self::None => out.extend_from_slice(text.as_bytes()),
            Self::Markup => put_markup_text(out, text),
            Self::Header => {
                out.extend(utf8_percent_encode(text, UNSAFE_IN_HEADER).flat_map(str::bytes))
            }
        }
    }
}

/// Escapes all but letters, digits and a few marks, so that the text is safe in an unquoted attribute too.
fn put_markup_text(out: &mut Vec<u8>, text: &str) {
    for byte in text.bytes() {
        let is_safe = byte.is_ascii_alphanumeric() || b"/.-_%".contains(&byte) || !byte.is_ascii();
        match byte {
            _ if is_safe => out.put([byte]),
            b'<' => out.put("&lt;"),
            b'>' => out.put("&gt;"),
            _ => out.put("&#").put_number(byte.into()).put(";"),
        };
    }
}

/// A piece of a text that has `${variables}`.
pub(crate) enum Piece<'a> {
    Literal(String),
    Variable(&'a str),
}

/// Splits a text at its variables. `$${` stands for `${` itself.
pub(crate) fn split_variables(mut text: &str) -> Result<Vec<Piece<'_>>, String> {
    let mut pieces = Vec::new();
    let mut literal = String::new();
    while let Some((before, after)) = text.split_once("${") {
        literal += before;
        if before.ends_with('$') {
            literal += "{";
            text = after;
            continue;
        }
        let (name, rest) = after
            .split_once('}')
            .ok_or("a variable lacks its closing brace: write ${NAME}")?;
        pieces.push(Piece::Literal(std::mem::take(&mut literal)));
        pieces.push(Piece::Variable(name.trim()));
        text = rest;
    }
    pieces.push(Piece::Literal(literal + text));
    pieces.retain(|piece| !matches!(piece, Piece::Literal(text) if text.is_empty()));
    Ok(pieces)
}

#[derive(Clone, Debug)]
enum Part {
    Literal(String),
    Number(fn(&TemplateValues) -> u64),
    Text(for<'a> fn(&TemplateValues<'a>) -> &'a str),
    /// The default sentences about the limit and the wait.
    Detail,
}

const VARIABLES: [(&str, Part); 9] = [
    ("retry_after", Part::Number(|values| values.retry_after)),
    ("limit", Part::Number(|values| values.limit)),
    ("remaining", Part::Number(|values| values.remaining)),
    ("reset", Part::Number(|values| values.reset)),
    ("window", Part::Number(|values| values.window)),
    ("policy", Part::Text(|values| values.policy)),
    ("request_id", Part::Text(|values| values.request_id)),
    ("path", Part::Text(|values| split_target(values.target).0)),
    ("detail", Part::Detail),
];

/// A body with variables, ready to be filled in.
#[derive(Clone, Debug)]
pub struct Template {
    parts: Vec<Part>,
    escape: Escape,
}

impl Template {
    /// The error tells the operator what to write instead.
    pub fn parse(text: &str, escape: Escape) -> Result<Self, String> {
        let part = |piece| match piece {
            Piece::Literal(text) => Ok(Part::Literal(text)),
            Piece::Variable(name) => {
                let found = VARIABLES.into_iter().find(|(known, _)| *known == name);
                found.map(|(_, variable)| variable).ok_or_else(|| {
                    let names = VARIABLES.map(|(known, _)| known).join(", ");
                    format!("there is no variable {name:?}: use one of {names}")
                })
            }
        };
        let parts = split_variables(text)?.into_iter().map(part);
        Ok(Self {
            parts: parts.collect::<Result<_, _>>()?,
            escape,
        })
    }

    /// Proves that a JSON template gives JSON: with text that is valid only inside a string, and
    /// with numbers that would show a leading zero or a clash with their neighbours.
    pub fn checked(self) -> Result<Self, String> {
        if self.escape != Escape::Json {
            return Ok(self);
        }
        for number in [0, 10] {
            let text = "z\"\\";
            let values = TemplateValues {
                retry_after: number,
                limit: number,
                remaining: number,
                reset: number,
                window: number,
                policy: text,
                request_id: text,
                target: text,
                over_limit: Some(&OverLimit::default()),
            };
            if let Err(error) =
                serde_json::from_slice::<serde::de::IgnoredAny>(&self.render(&values))
            {
                return Err(format!(
                    "this body does not give JSON ({error}): mend it, put text variables inside quotes, or set `content_type`"
                ));
            }
        }
        Ok(self)
    }

    /// Fills in the variables.
    pub fn render(&self, values: &TemplateValues) -> Vec<u8> {
        let mut out = Vec::with_capacity(512);
        for part in &self.parts {
            match part {
                Part::Literal(text) => out.extend_from_slice(text.as_bytes()),
                Part::Number(number) => {
                    out.put_number(number(values));
                }
                Part::Text(text) => self.escape.put(&mut out, text(values)),
                Part::Detail => {
                    let mut detail = Vec::new();
                    if let Some(limit) = values.over_limit {
                        limit.put_detail(&mut detail, values.retry_after);
                    }
                    self.escape.put(&mut out, &String::from_utf8_lossy(&detail));
                }
            }
        }
        out
    }

    /// The same, for a message that goes into a body of another form.
    pub fn render_text(&self, values: &TemplateValues) -> String {
        String::from_utf8_lossy_owned(self.render(values))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(text: &str, content_type: &str) -> String {
        let values = TemplateValues {
            retry_after: 7,
            target: "/<a \"b\">?secret",
            ..TemplateValues::default()
        };
        let template = Template::parse(text, Escape::of(content_type)).unwrap();
        String::from_utf8(template.render(&values)).unwrap()
    }

    #[test]
    fn a_path_stays_text_and_never_shows_its_query() {
        assert_eq!(
            render("${path}", "application/problem+json"),
            r#"/<a \"b\">"#
        );
        assert_eq!(
            render("${path}", "text/html; charset=utf-8"),
            "/&lt;a&#32;&#34;b&#34;&gt;"
        );
    }

    #[test]
    fn two_dollars_stand_for_one() {
        assert_eq!(render("$${a} ${ retry_after }", "text/plain"), "${a} 7");
    }
}
