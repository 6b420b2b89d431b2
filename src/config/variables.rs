//! Values from the environment: `{ env = "NAME" }`, with an optional `default`.
//!
//! They are put into the parsed TOML before it is deserialized, so each key takes one with no code
//! of its own. The same walk refuses empty names and values, wherever they come from.

use super::document::Document;
use super::redact::redacted;
use super::schema::{Forms, Step};
use super::source::Source;
use std::env::VarError;
use std::ops::Range;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

/// Stands for the text of a variable that is not set. It is a URL, since other keys depend on whether
/// a `url` or a `jwks` could be read, and no key depends on the rest in that way.
const STAND_IN: &str = "https://unset.invalid";

/// The keys whose text may be empty. So may that of a header.
const MAY_BE_EMPTY: [&str; 5] = ["body", "message", "prefix", "password", "default"];

/// The value of a variable without the blanks around it, or `None` if it is not set.
pub(super) fn read(name: &str) -> Result<Option<String>, String> {
    match std::env::var(name) {
        Ok(value) => Ok(Some(value.trim().into())),
        Err(VarError::NotPresent) => Ok(None),
        Err(VarError::NotUnicode(_)) => Err(format!("set {} to UTF-8 text", label(name))),
    }
}

/// How messages name a variable. A name of an unusual form may be a secret that was pasted there.
pub(super) fn label(name: &str) -> String {
    let is_usual = |byte: u8| byte.is_ascii_uppercase() || byte.is_ascii_digit() || byte == b'_';
    let starts_with_letter = name.starts_with(|first: char| first.is_ascii_uppercase());
    if starts_with_letter && name.bytes().all(is_usual) && redacted(name) == name {
        format!("${name}")
    } else {
        "the variable that `env` names".into()
    }
}

/// Walks the values of one document.
pub(super) struct Expander<'a, 't> {
    source: &'a Source,
    document: &'a Document,
    /// Owns the text of the variables, which a parsed number borrows.
    texts: &'t boxcar::Vec<String>,
    /// The way to the value at hand.
    path: Vec<Step<'t>>,
}

impl<'a, 't> Expander<'a, 't> {
    pub fn new(source: &'a Source, document: &'a Document, texts: &'t boxcar::Vec<String>) -> Self {
        Self {
            source,
            document,
            texts,
            path: Vec::new(),
        }
    }

    pub fn expand_table(&mut self, table: &mut DeTable<'t>) {
        for (key, value) in table.iter_mut() {
            if key.get_ref().trim().is_empty() {
                let message = format!("a name under `{}` is empty: write one", self.key());
                self.reject(key.span(), message);
            }
            self.expand(Step::Key(key.get_ref().clone()), value);
        }
    }

    fn expand(&mut self, step: Step<'t>, value: &mut Spanned<DeValue<'t>>) {
        self.path.push(step);
        if let DeValue::Table(table) = value.get_ref()
            && table.contains_key("env")
            && let forms = Forms::at(&self.path)
            && forms.take_variable()
        {
            let replacement = self.value_of(table, &forms, value.span());
            *value.get_mut() = replacement.unwrap_or_else(|| stand_in(&forms));
        }
        let offsets = value.span();
        match value.get_mut() {
            DeValue::Table(table) => self.expand_table(table),
            DeValue::Array(items) => {
                for item in items.iter_mut() {
                    self.expand(Step::Item, item);
                }
            }
            DeValue::String(text) if text.trim().is_empty() && !self.may_be_empty() => {
                let message = format!("`{}` is empty: write a value, or remove it", self.key());
                self.reject(offsets, message);
            }
            _ => {}
        }
        self.path.pop();
    }

    /// What a table with `env` stands for. If that is nothing, the source has been told why.
    fn value_of(
        &self,
        table: &DeTable<'t>,
        forms: &Forms,
        offsets: Range<usize>,
    ) -> Option<DeValue<'t>> {
        let default = table.get("default").map(|value| value.get_ref().clone());
        let has_other_keys = table.len() > 1 + usize::from(default.is_some());
        let name = table.get("env")?.get_ref().as_str();
        let Some(name) = name.filter(|name| !name.is_empty() && !has_other_keys) else {
            let remedy = "write { env = \"NAME\" }, or { env = \"NAME\", default = VALUE }";
            self.reject(offsets, format!("`{}`: {remedy}", self.key()));
            return None;
        };
        let span = self.document.positions(offsets.clone());
        let text = read(name)
            .inspect_err(|message| self.source.reject(&span, message.clone()))
            .ok()?;
        match (text, default) {
            (Some(text), default) if !text.is_empty() || default.is_none() => {
                Some(self.typed(text, name, forms, offsets))
            }
            (_, Some(default)) => Some(default),
            (_, None) => {
                self.source.report_unset(&span, name);
                None
            }
        }
    }

    /// A variable's text, as the type that its key takes. Text that does not fit stays text, so the
    /// error is that of any value of the wrong type.
    fn typed(&self, text: String, name: &str, forms: &Forms, offsets: Range<usize>) -> DeValue<'t> {
        let text = &self.texts[self.texts.push(text)];
        let parsed = DeValue::parse(text).map(Spanned::into_inner);
        let mut values = vec![text.clone()];
        let value = match parsed {
            Ok(DeValue::Array(items)) if forms.allow("array") && items.iter().all(is_scalar) => {
                let items = items.into_iter().map(Spanned::into_inner);
                let items: Vec<_> = items.collect();
                values.extend(items.iter().filter_map(DeValue::as_str).map(String::from));
                // The items' own spans are offsets in the variable.
                let in_file = |item| Spanned::new(offsets.clone(), item);
                DeValue::Array(items.into_iter().map(in_file).collect())
            }
            Ok(plain @ (DeValue::Integer(_) | DeValue::Float(_) | DeValue::Boolean(_)))
                if !forms.allow("string") =>
            {
                plain
            }
            _ => DeValue::String(text.into()),
        };
        let span = self.document.positions(offsets);
        self.source.conceal(&span, label(name), values);
        value
    }

    fn may_be_empty(&self) -> bool {
        match &self.path[..] {
            [.., Step::Key(table), Step::Key(_)] if table == "headers" => true,
            [.., Step::Key(key)] => MAY_BE_EMPTY.contains(&&**key),
            _ => false,
        }
    }

    /// The dotted name of the key at hand.
    fn key(&self) -> String {
        let keys = self.path.iter().filter_map(|step| match step {
            Step::Key(key) => Some(&**key),
            Step::Item => None,
        });
        let dotted = keys.collect::<Vec<_>>().join(".");
        redacted(&dotted).escape_debug().to_string()
    }

    fn reject(&self, offsets: Range<usize>, message: String) {
        self.source
            .reject(&self.document.positions(offsets), message);
    }
}

fn is_scalar(value: &Spanned<DeValue>) -> bool {
    !matches!(value.get_ref(), DeValue::Array(_) | DeValue::Table(_))
}

/// A value of the right type, so that the rest of the file can still be checked.
fn stand_in(forms: &Forms<'static>) -> DeValue<'static> {
    if forms.allow("string") {
        DeValue::String(forms.a_word().unwrap_or(STAND_IN).into())
    } else if forms.allow("boolean") {
        DeValue::Boolean(false)
    } else {
        DeValue::parse("1").expect("it is a number").into_inner()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_usual_name_is_shown() {
        assert_eq!(label("REDIS_URL_2"), "$REDIS_URL_2");
        for pasted in [
            "a-secret-pasted-here",
            "hunter2",
            "AKIA0123456789ABCDEF",
            "1234",
        ] {
            assert!(!label(pasted).contains(pasted));
        }
    }
}
