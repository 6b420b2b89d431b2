//! Errors in the configuration.
//!
//! Each has its file and line, and a message that says how to fix it. Serde's messages are reworded
//! here into the terms of the file.

use super::redact::redacted;
use super::synonyms::{self, Synonyms};
use std::fmt::{self, Display};
use std::io;
use std::path::{Path, PathBuf};

/// How alike two words must be, from 0 to 1, for one to be suggested for the other.
const MIN_SIMILARITY: f64 = 0.6;

const MAIN_FILE_ONLY: [&str; 9] = [
    "server",
    "listeners",
    "store",
    "credentials",
    "defaults",
    "bounds",
    "crawlers",
    "events",
    "include",
];

/// Serde's terms, and what the manual says for each.
const TERMS: [(&str, &str); 15] = [
    ("u64", "a whole number"),
    ("f64", "a number"),
    ("a boolean", "true or false"),
    ("a sequence", "a list in [ ]"),
    ("a string", "text in quotes"),
    ("a map", "a table"),
    ("table", "a table"),
    ("string", "text"),
    ("integer", "a number"),
    ("floating point", "a number with a fraction"),
    ("float", "a number with a fraction"),
    ("boolean", "true or false"),
    ("sequence", "a list"),
    ("array", "a list"),
    ("map", "a table"),
];

/// One error. It displays as `FILE:LINE: MESSAGE`.
#[derive(Debug, PartialEq, serde::Serialize)]
pub struct ConfigError {
    /// The configuration file, or a file that it names.
    pub file: PathBuf,
    /// The line, from 1. There is none if the file could not be read.
    pub line: Option<usize>,
    /// What is wrong, and how to fix it.
    pub message: String,
}

/// All the errors of a configuration. They display one on each line.
#[derive(Debug, Default, serde::Serialize)]
pub struct ConfigErrors(pub Vec<ConfigError>);

impl ConfigError {
    pub(super) fn unreadable(path: &Path, error: &io::Error) -> ConfigErrors {
        ConfigErrors(vec![Self {
            file: path.into(),
            line: None,
            message: unreadable(error),
        }])
    }
}

/// The message for a file that could not be read.
pub(super) fn unreadable(error: &io::Error) -> String {
    match error.kind() {
        io::ErrorKind::InvalidData => "it is not UTF-8 text: save it as UTF-8".into(),
        io::ErrorKind::PermissionDenied => {
            format!(
                "cannot read it: {error}; for the service, `chgrp tidegate` it and `chmod 640` it"
            )
        }
        _ => format!("cannot read it: {error}"),
    }
}

impl ConfigErrors {
    /// Whether there is no error.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            Some(line) => write!(f, "{}:{line}: {}", self.file.display(), self.message),
            None => write!(f, "{}: {}", self.file.display(), self.message),
        }
    }
}

impl Display for ConfigErrors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines: Vec<_> = self.0.iter().map(ConfigError::to_string).collect();
        f.write_str(&lines.join("\n"))
    }
}

impl std::error::Error for ConfigErrors {}

/// The known word of which `word` is most likely a misspelling, if any is close enough.
pub(super) fn closest<'k>(word: &str, known: impl Iterator<Item = &'k str>) -> Option<&'k str> {
    let word = word.to_lowercase();
    let similarity =
        |known: &str| strsim::normalized_damerau_levenshtein(&word, &known.to_lowercase());
    known
        .map(|known| (similarity(known), known))
        .filter(|(score, _)| *score >= MIN_SIMILARITY)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, known)| known)
}

/// Puts serde's message about a key in the file's terms, with a remedy. It never repeats a value of
/// the wrong type, which may be a secret.
pub(super) fn reword(message: &str, key: Option<&str>) -> String {
    let key = key.map_or("this key".into(), |key| {
        format!("`{}`", redacted(key).escape_debug())
    });
    if message.starts_with("unknown field") {
        return reword_unknown("key", synonyms::KEYS, message);
    }
    if message.starts_with("unknown variant") {
        let reworded = reword_unknown("value", synonyms::VALUES, message);
        return format!("{reworded} (in {key})");
    }
    if let Some(field) = message.strip_prefix("duplicate field ") {
        return format!("{field} is given twice: remove one");
    }
    // toml says so of a key that takes one of a few words.
    if message.starts_with("wanted ") {
        return format!("{key} takes one word in quotes");
    }
    let mismatch = ["invalid type: ", "invalid value: "]
        .iter()
        .find_map(|start| message.strip_prefix(start)?.rsplit_once(", expected "));
    let Some((found, expected)) = mismatch else {
        return format!("{key}: {message}");
    };
    let kind = found.split(['`', '"']).next().unwrap_or_default().trim();
    match (kind, expected) {
        ("map", "a sequence") => {
            format!("{key} is a list of tables: give its header double brackets, as in [[routes]]")
        }
        ("sequence", "a map") => {
            format!("the tables of {key} have names: write a header such as [limits.api]")
        }
        ("integer", "u64") => format!("{key} takes a whole number, from 0 up"),
        _ => format!("{key} takes {}, not {}", term(expected), term(kind)),
    }
}

fn term(serde_term: &str) -> &str {
    let found = TERMS.iter().find(|(known, _)| *known == serde_term);
    found.map_or(serde_term, |(_, own)| own)
}

/// Serde's message has the unknown word in backticks, and then each of the known ones.
fn reword_unknown(kind: &str, synonyms: &[Synonyms], message: &str) -> String {
    let mut words = message.split('`').skip(1).step_by(2);
    let unknown = words.next().unwrap_or_default();
    let known: Vec<_> = words.collect();
    let for_here = Synonyms::advice(synonyms, unknown, |own| known.contains(&own));
    // A key may belong in another table, but a value that another key takes is no help.
    let for_elsewhere = Synonyms::advice(synonyms, unknown, |_| kind == "key");
    let remedy = match (for_here, closest(unknown, known.iter().copied())) {
        // Only an included file has these keys and no others.
        _ if known.starts_with(&["routes", "limits"]) && MAIN_FILE_ONLY.contains(&unknown) => {
            "it belongs in the main file".into()
        }
        (Some(advice), _) => advice.into(),
        (None, Some(word)) => format!("did you mean `{word}`?"),
        _ if let Some(advice) = for_elsewhere => advice.into(),
        _ => format!("the {kind}s here are {}", known.join(", ")),
    };
    format!(
        "unknown {kind} `{}`: {remedy}",
        redacted(unknown).escape_debug()
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_key_gets_a_suggestion_or_else_the_list_of_keys() {
        assert_eq!(
            reword("unknown field `rat`, expected `rate` or `per`", None),
            "unknown key `rat`: did you mean `rate`?"
        );
        assert_eq!(
            reword("unknown field `colour`, expected `rate` or `per`", None),
            "unknown key `colour`: the keys here are rate, per"
        );
    }

    #[test]
    fn a_type_error_uses_the_manuals_terms() {
        assert_eq!(
            reword(
                "invalid type: string \"x, expected y\", expected u64",
                Some("cost")
            ),
            "`cost` takes a whole number, not text"
        );
    }
}
