//! Reads the `log_format` of an nginx log, in the forms in which people copy it from nginx.conf.

use super::escapes::unescape;
use super::pattern::Pattern;
use super::variables::Field;
use crate::message::is_escaped;
use anyhow::{Context, Result, bail, ensure};

/// The format of an nginx log. It has all that a replay needs.
#[derive(Clone, Debug)]
pub struct LogFormat(pub(super) Pattern);

impl LogFormat {
    /// Takes a configuration with one `log_format`, the arguments of that directive, or the bare
    /// format.
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}').trim();
        ensure!(
            text.contains('$'),
            "it has no nginx variable, such as $remote_addr. In a shell, put it in single quotes \
             or use @FILE"
        );
        let arguments = if has_directive(text) {
            arguments_of_only_format(directives(text)?)?
        } else if is_argument_list(text) {
            directives(text)?.concat()
        } else {
            vec![text]
        };
        let (has_escapes, pieces) = split_options(&arguments)?;
        let format: String = pieces.iter().map(|piece| unescape(piece)).collect();
        let format = format.trim_ascii();
        ensure!(
            !format.contains(['\n', '\r']),
            "it has a line break, and each request must be on one line"
        );
        let pattern = Pattern::new(format, has_escapes)?;
        check_fields(&pattern)?;
        Ok(Self(pattern))
    }
}

fn has_directive(text: &str) -> bool {
    let mut words = text.split(|letter: char| letter.is_whitespace() || ";{".contains(letter));
    words.any(|word| word == "log_format")
}

/// Whether it is quoted pieces, perhaps after a name and `escape=`. A bare format can start with a
/// double quote too, so those take a further sign of nginx's syntax.
fn is_argument_list(text: &str) -> bool {
    let before_variables = text.split('$').next().unwrap_or_default();
    before_variables.contains('\'')
        || before_variables.contains("escape=")
        || before_variables.contains('"') && (text.ends_with("\";") || text.contains("\\\""))
}

/// Splits a configuration into directives, and those into words without their quotes.
fn directives(text: &str) -> Result<Vec<Vec<&str>>> {
    let mut directives = Vec::new();
    let mut words = Vec::new();
    let mut rest = text.trim_start();
    while let Some(first) = rest.chars().next() {
        let length = match first {
            '#' => rest.find(['\n', '\r']).unwrap_or(rest.len()),
            ';' | '{' | '}' => {
                directives.push(std::mem::take(&mut words));
                1
            }
            '\'' | '"' => {
                let mut quotes = rest.match_indices(first).skip(1).map(|(at, _)| at);
                let end = quotes.find(|&at| !is_escaped(rest.as_bytes(), at));
                let end = end.with_context(|| format!("a {first} is never closed"))?;
                words.push(&rest[1..end]);
                end + 1
            }
            _ => {
                let end = rest.find(|letter: char| letter.is_whitespace() || letter == ';');
                let end = end.unwrap_or(rest.len());
                words.push(&rest[..end]);
                end
            }
        };
        rest = rest[length..].trim_start();
    }
    directives.push(words);
    Ok(directives)
}

/// The arguments of the one `log_format` among `directives`.
fn arguments_of_only_format(mut directives: Vec<Vec<&str>>) -> Result<Vec<&str>> {
    directives.retain(|words| words.len() > 1 && words[0] == "log_format");
    match directives.as_slice() {
        [] => bail!("it has no log_format directive that is in force"),
        [only] => Ok(only[1..].into()),
        several => {
            let names: Vec<_> = several.iter().map(|words| words[1]).collect();
            bail!(
                "it has several formats ({}); give only that of these logs",
                names.join(", ")
            )
        }
    }
}

/// Takes off the name and `escape=`. Returns whether values are escaped, and the format's pieces.
fn split_options<'a>(mut arguments: &'a [&'a str]) -> Result<(bool, &'a [&'a str])> {
    let is_name_letter = |letter: char| letter.is_alphanumeric() || "_-.".contains(letter);
    if let [name, rest @ ..] = arguments
        && name.chars().all(is_name_letter)
    {
        arguments = rest;
    }
    match arguments {
        ["escape=default" | "escape=json", pieces @ ..] => Ok((true, pieces)),
        ["escape=none", pieces @ ..] => Ok((false, pieces)),
        [other, ..] if other.starts_with("escape=") => {
            bail!("`escape` must be default, json or none")
        }
        pieces => Ok((true, pieces)),
    }
}

fn check_fields(pattern: &Pattern) -> Result<()> {
    let has_any = |fields: &[Field]| fields.iter().any(|&field| pattern.has(field));
    let needs = [
        (
            has_any(&[Field::Peer, Field::ProxiedPeer, Field::Forwarded]),
            "the caller ($remote_addr or $http_x_forwarded_for)",
        ),
        (
            has_any(&[Field::End]),
            "the time ($time_local, $time_iso8601 or $msec)",
        ),
        (
            has_any(&[Field::Request, Field::Method]),
            "the method ($request or $request_method)",
        ),
        (
            has_any(&[Field::Request, Field::Target]),
            "the path ($request, $request_uri or $uri)",
        ),
    ];
    let lacking = needs.iter().filter(|(is_met, _)| !is_met);
    let lacking: Vec<_> = lacking.map(|(_, need)| *need).collect();
    ensure!(lacking.is_empty(), "it lacks {}", lacking.join(", and "));
    Ok(())
}
