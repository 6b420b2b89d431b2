//! Turns TOML or JSON into the types of `file`, and names the key of each error.

use super::document::Document;
use super::error::reword;
use super::redact::redacted;
use super::source::{Purpose, Source};
use super::values::{Positions, with_positions};
use super::variables::Expander;
use serde::de::{Deserialize, DeserializeOwned};
use toml::Spanned;
use toml::de::{DeTable, DeValue, Deserializer};

/// The most unknown keys and wrongly typed values to report. Each costs one more pass over the
/// file.
const MAX_TYPE_ERRORS: usize = 20;

impl Source {
    /// Deserializes as much of the main file as is valid.
    pub fn parse<T: DeserializeOwned>(&self) -> Option<T> {
        self.parse_document(self.main())
    }

    /// The same for any of its documents. Serde stops at its first error, so the key at fault is
    /// reported and removed, and the rest is tried again.
    pub fn parse_document<T: DeserializeOwned>(&self, document: &Document) -> Option<T> {
        let deserialize = |tree| {
            let positions = Positions::After(document.start);
            with_positions(positions, || T::deserialize(Deserializer::from(tree)))
        };
        let variables = boxcar::Vec::new();
        let mut error = match deserialize(self.tree(document, &variables)?) {
            Ok(value) => return Some(value),
            Err(error) => error,
        };
        self.set_partial();
        // Parsing again spares a valid file the copy of its tree.
        let mut tree = self.tree(document, &variables)?;
        for _ in 0..MAX_TYPE_ERRORS {
            let offsets = error.span().unwrap_or_default();
            let fault = Fault {
                offset: offsets.start,
                // Where a table stands for a word, toml takes its key for the word.
                may_be_name: !error.message().starts_with("unknown variant"),
            };
            let key = remove_key_at(tree.get_mut(), fault);
            let message = reword(error.message(), key.as_deref());
            self.report(&document.positions(offsets), message);
            // An error that belongs to no key would only come back.
            key?;
            match deserialize(tree.clone()) {
                Ok(value) => return Some(value),
                Err(next) => error = next,
            }
        }
        None
    }

    /// The document's keys and values. It borrows the text of any variable from `variables`.
    fn tree<'t>(
        &self,
        document: &'t Document,
        variables: &'t boxcar::Vec<String>,
    ) -> Option<Spanned<DeTable<'t>>> {
        let mut tree = DeTable::parse(&document.text)
            .inspect_err(|error| self.report_syntax_error(error, document))
            .ok()?;
        // Whoever writes or serves a list must not be able to read the environment.
        if self.is_list() {
            return Some(tree);
        }
        // Neither a faulty test nor a variable that only tests use may keep the proxy from serving.
        if self.purpose == Purpose::Use {
            tree.get_mut().remove("tests");
        }
        Expander::new(self, document, variables).expand_table(tree.get_mut());
        Some(tree)
    }

    /// Deserializes JSON that starts at `offset` in the text. Each of its values gets that position.
    pub fn parse_json<'j, T: Deserialize<'j>>(&self, json: &'j str, offset: usize) -> Option<T> {
        let positions = Positions::At(offset);
        let error = match with_positions(positions, || serde_json::from_str(json)) {
            Ok(value) => return Some(value),
            Err(error) => error,
        };
        let earlier_lines = json
            .split_inclusive('\n')
            .take(error.line().saturating_sub(1));
        let position = offset + earlier_lines.map(str::len).sum::<usize>();
        let message = error.to_string();
        let message = message
            .rsplit_once(" at line ")
            .map_or(&*message, |(cause, _)| cause);
        let message = if error.is_data() {
            let key = with_positions(positions, || key_at_fault::<T>(json));
            reword(message, key.as_deref())
        } else {
            format!("this is not valid JSON: {message}")
        };
        self.report(&(position..position), message);
        None
    }

    fn report_syntax_error(&self, error: &toml::de::Error, document: &Document) {
        self.set_partial();
        let offsets = error.span().unwrap_or_default();
        let span = document.positions(offsets.clone());
        if error.message().starts_with("duplicate key")
            && let Some(key) = document.text.get(offsets)
        {
            let key = redacted(key);
            return self.report(&span, format!("`{key}` is given twice: remove one"));
        }
        let is_curly = |c| matches!(c, '“' | '”' | '‘' | '’');
        let line = document.text.lines().nth(document.line_at(span.start) - 1);
        let line = line.unwrap_or_default();
        let hint = if line.contains(is_curly) {
            "; use straight quotes (\")"
        } else if line.trim_start().starts_with("```") {
            "; remove the lines of backticks that were copied with it"
        } else if line.contains('\u{a0}') {
            "; the line has a non-breaking space, so retype its spaces"
        } else {
            ""
        };
        self.report(
            &span,
            format!("this is not valid TOML: {}{hint}", error.message()),
        );
    }
}

/// Deserializes faulty JSON again, this time keeping track of its keys.
fn key_at_fault<'j, T: Deserialize<'j>>(json: &'j str) -> Option<String> {
    let reader = &mut serde_json::Deserializer::from_str(json);
    let error = serde_path_to_error::deserialize::<_, T>(reader).err()?;
    let is_at_key = error.path().iter().next().is_some();
    is_at_key.then(|| error.path().to_string())
}

/// Where in a document an error lies.
#[derive(Clone, Copy)]
struct Fault {
    offset: usize,
    /// Whether a key itself may be at fault, and not only a value.
    may_be_name: bool,
}

/// Removes the innermost key that is at fault, and gives its dotted name.
fn remove_key_at(table: &mut DeTable, fault: Fault) -> Option<String> {
    for (key, value) in table.iter_mut() {
        if let Some(inner) = remove_key_inside(value.get_mut(), fault) {
            return Some(format!("{}.{inner}", key.get_ref()));
        }
    }
    let (key, _) = table.iter().find(|(key, value)| {
        (fault.may_be_name && key.span().contains(&fault.offset)) || holds(value, fault.offset)
    })?;
    let key = key.clone();
    table.remove(&key);
    Some(key.into_inner().into())
}

/// The span of an array of tables covers only its first header.
fn holds(value: &Spanned<DeValue>, offset: usize) -> bool {
    let mut items = value.get_ref().as_array().into_iter().flatten();
    value.span().contains(&offset) || items.any(|item| item.span().contains(&offset))
}

fn remove_key_inside(value: &mut DeValue, fault: Fault) -> Option<String> {
    match value {
        DeValue::Table(table) => remove_key_at(table, fault),
        DeValue::Array(items) => items
            .iter_mut()
            .find_map(|item| remove_key_inside(item.get_mut(), fault)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::file::File;
    use std::path::Path;

    #[test]
    fn every_invalid_key_is_reported_and_the_rest_is_still_read() {
        let text = "[server]\nthread = 1\nwatch = false\nexpress = 'yes'\n";
        let source = Source::new(Path::new("a.toml"), text);
        let file: File = source.parse().unwrap();
        assert_eq!(file.server.watch, Some(false));
        source.report_missing(&(0..0), "this may only follow from the misspelt key");
        let errors = source.take_errors().0;
        let lines: Vec<_> = errors.iter().map(|error| error.line).collect();
        assert_eq!(lines, [Some(2), Some(4)]);
    }
}
