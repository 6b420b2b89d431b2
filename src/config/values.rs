//! The shapes that a value in the file may take, with their deserializers and JSON Schemas.
//!
//! Each keeps its position in the text, so that an error can name its line.

use super::files::Files;
use super::source::Source;
use super::units::header_text;
use super::variables;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::Deserialize;
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{Deserializer, Error, IntoDeserializer, MapAccess, SeqAccess, Visitor};
use std::borrow::Cow;
use std::cell::Cell;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, Range};

/// A value with its position in the file. Comparing and hashing ignore the position.
#[derive(Clone, Debug, Default)]
pub struct Spanned<T> {
    /// The value as it is written.
    pub value: T,
    /// Its position among the texts of the configuration.
    pub span: Range<usize>,
}

impl<T> Spanned<T> {
    /// Another value at the same position.
    pub fn with<U>(&self, value: U) -> Spanned<U> {
        Spanned {
            value,
            span: self.span.clone(),
        }
    }
}

impl<T> Deref for Spanned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T: PartialEq> PartialEq for Spanned<T> {
    fn eq(&self, other: &Self) -> bool {
        self.value == other.value
    }
}

impl<T: Eq> Eq for Spanned<T> {}

impl<T: std::hash::Hash> std::hash::Hash for Spanned<T> {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.value.hash(state);
    }
}

/// Which position a [`Spanned`] gets when it is deserialized.
#[derive(Clone, Copy)]
pub enum Positions {
    /// Its own, in a TOML document that starts here.
    After(usize),
    /// This one. JSON's parser cannot say where each value is.
    At(usize),
}

thread_local! {
    /// Serde has no other way to pass this down.
    static POSITIONS: Cell<Positions> = const { Cell::new(Positions::After(0)) };
}

/// Runs `read`, which deserializes a text.
pub fn with_positions<T>(positions: Positions, read: impl FnOnce() -> T) -> T {
    let outer = POSITIONS.replace(positions);
    let value = read();
    POSITIONS.set(outer);
    value
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Spanned<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match POSITIONS.get() {
            Positions::After(start) => {
                toml::Spanned::deserialize(deserializer).map(|spanned| Self {
                    span: start + spanned.span().start..start + spanned.span().end,
                    value: spanned.into_inner(),
                })
            }
            Positions::At(position) => {
                let span = position..position + 1;
                T::deserialize(deserializer).map(|value| Self { value, span })
            }
        }
    }
}

/// A list. A single item without brackets is read as a list of one.
#[derive(Clone, Debug)]
pub struct Items<T>(Vec<Spanned<T>>);

/// A list of strings.
pub type Words = Items<String>;

impl<T> Default for Items<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: Clone> Spanned<Items<T>> {
    /// Each item with its position. An item without brackets has the position of the whole value.
    pub fn each(&self) -> impl Iterator<Item = Spanned<T>> {
        self.0.iter().map(|item| {
            if item.span.is_empty() {
                self.with(item.value.clone())
            } else {
                item.clone()
            }
        })
    }

    /// Whether the list has no item.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// Each string of an optional list, with its position.
pub fn each(words: &Option<Spanned<Words>>) -> impl Iterator<Item = Spanned<String>> {
    words.iter().flat_map(Spanned::each)
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Items<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Shape<T>(PhantomData<T>);

        fn lone<'de, T: Deserialize<'de>, D: Deserializer<'de>>(
            item: D,
        ) -> Result<Items<T>, D::Error> {
            T::deserialize(item).map(|value| Items(vec![Spanned { value, span: 0..0 }]))
        }

        impl<'de, T: Deserialize<'de>> Visitor<'de> for Shape<T> {
            type Value = Items<T>;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("one value, or a list in [ ]")
            }

            fn visit_seq<S: SeqAccess<'de>>(self, seq: S) -> Result<Self::Value, S::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(seq)).map(Items)
            }

            fn visit_str<E: Error>(self, text: &str) -> Result<Self::Value, E> {
                lone(text.into_deserializer())
            }

            fn visit_i64<E: Error>(self, number: i64) -> Result<Self::Value, E> {
                lone(number.into_deserializer())
            }

            fn visit_f64<E: Error>(self, number: f64) -> Result<Self::Value, E> {
                lone(number.into_deserializer())
            }

            fn visit_map<M: MapAccess<'de>>(self, map: M) -> Result<Self::Value, M::Error> {
                lone(MapAccessDeserializer::new(map))
            }
        }

        deserializer.deserialize_any(Shape(PhantomData))
    }
}

// `Deserialize` is written by hand, because a derived untagged enum loses the positions inside it
// and gives vague errors. The doc comment is shown to users, through the schema.
/// Text, or a list or a table.
#[derive(Clone, Debug, JsonSchema)]
#[serde(untagged)]
#[schemars(inline)]
pub enum Either<T> {
    Text(String),
    Other(T),
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Either<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Shape<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> Visitor<'de> for Shape<T> {
            type Value = Either<T>;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a string")
            }

            fn visit_str<E>(self, text: &str) -> Result<Self::Value, E> {
                Ok(Either::Text(text.into()))
            }

            fn visit_seq<S: SeqAccess<'de>>(self, seq: S) -> Result<Self::Value, S::Error> {
                T::deserialize(SeqAccessDeserializer::new(seq)).map(Either::Other)
            }

            fn visit_map<M: MapAccess<'de>>(self, map: M) -> Result<Self::Value, M::Error> {
                T::deserialize(MapAccessDeserializer::new(map)).map(Either::Other)
            }
        }

        deserializer.deserialize_any(Shape(PhantomData))
    }
}

/// Text, a whole number, a date or a boolean, each read as its text: `"8MiB"` or `1024`, `60` or `false`.
#[derive(Clone, Debug)]
pub struct Scalar(String);

impl From<Scalar> for Box<str> {
    fn from(scalar: Scalar) -> Self {
        scalar.0.into()
    }
}

impl Spanned<Scalar> {
    /// The value as text, at the same position.
    pub fn text(&self) -> Spanned<String> {
        self.with(self.0.clone())
    }
}

/// An optional value as text, at the same position.
pub fn text(scalar: &Option<Spanned<Scalar>>) -> Option<Spanned<String>> {
    scalar.as_ref().map(Spanned::text)
}

impl<'de> Deserialize<'de> for Scalar {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match toml::Value::deserialize(deserializer)? {
            toml::Value::String(text) => Ok(Self(text)),
            toml::Value::Datetime(time) => Ok(Self(time.to_string())),
            plain @ (toml::Value::Integer(_) | toml::Value::Boolean(_)) => {
                Ok(Self(plain.to_string()))
            }
            other => Err(D::Error::custom(format!(
                "invalid type: {}, expected text or a whole number",
                other.type_str()
            ))),
        }
    }
}

/// Stands for a secret that `check --no-secrets` does without. It suits a header, and is valid base64.
const STAND_IN: &str = "unsetunsetunsetunsetunsetunsetunsetunset";

/// Where a secret is kept, if not in the file itself.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(
    deny_unknown_fields,
    expecting = "text, { env = \"NAME\" } or { file = \"PATH\" }"
)]
pub struct Elsewhere {
    /// An environment variable; blanks around its value are dropped.
    env: Option<Spanned<String>>,
    /// The text to use if that variable is not set, or is empty.
    default: Option<String>,
    /// A file; blanks around its text are dropped.
    file: Option<Spanned<String>>,
    /// Text to put before it, such as "Bearer ".
    prefix: Option<String>,
}

/// A secret as the file gives it: the text itself, or where to find it.
pub type Secret = Spanned<Either<Elsewhere>>;

/// A secret's text. It does not show in `Debug` output.
#[derive(Clone, PartialEq, Eq)]
pub struct SecretText(pub String);

impl fmt::Debug for SecretText {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(secret)")
    }
}

impl Secret {
    /// The secret's text, from wherever it is kept. A failure is reported.
    pub(super) fn reveal(&self, source: &Source, files: &mut Files) -> Option<SecretText> {
        let text = match &self.value {
            Either::Text(text) if text.starts_with("${") && text.ends_with('}') => {
                source.report_value(
                    self,
                    "to take a secret from the environment, write { env = \"NAME\" }",
                );
                return None;
            }
            Either::Text(text) => text.clone(),
            Either::Other(elsewhere) => {
                let secret = elsewhere.read(&self.span, source, files)?;
                elsewhere.prefix.clone().unwrap_or_default() + &secret
            }
        };
        Some(SecretText(text))
    }

    /// The same for a secret that is sent in a header.
    pub(super) fn reveal_for_header(
        &self,
        source: &Source,
        files: &mut Files,
    ) -> Option<SecretText> {
        let secret = self.reveal(source, files)?;
        if secret.0.is_empty() || header_text(&secret.0) != Ok(&secret.0) {
            source.report_value(
                self,
                "this secret is empty, or is not one line of ASCII text",
            );
            return None;
        }
        Some(secret)
    }
}

impl Elsewhere {
    /// The secret without its prefix. A failure is reported.
    fn read(&self, span: &Range<usize>, source: &Source, files: &mut Files) -> Option<String> {
        match (&self.env, &self.file, &self.default) {
            (Some(name), None, default) => {
                let value = variables::read(name)
                    .inspect_err(|message| source.report_value(name, message))
                    .ok()?;
                let value = value.filter(|value| !value.is_empty() || default.is_none());
                let excuse = || {
                    source
                        .report_unset(&name.span, name)
                        .then(|| STAND_IN.into())
                };
                value.or(default.clone()).or_else(excuse)
            }
            (None, Some(path), None) if source.excuses_file(path) => Some(STAND_IN.into()),
            (None, Some(path), None) => {
                let text = source.read_secret_file("the secret's file", path, files)?;
                Some(text.trim().into())
            }
            _ => {
                let remedy = "write either { env = \"NAME\" }, which may have a `default`, or { file = \"PATH\" }";
                source.report_missing(span, remedy);
                None
            }
        }
    }
}

/// Implements `JsonSchema` for a type whose schema is written out wherever the type is used.
macro_rules! schema {
    ([$($generic:tt)*] $type:ty, |$generator:pat_param| $schema:expr) => {
        impl<$($generic)*> JsonSchema for $type {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> Cow<'static, str> {
                std::any::type_name::<Self>().into()
            }

            fn json_schema($generator: &mut SchemaGenerator) -> Schema {
                $schema
            }
        }
    };
}

schema!([T: JsonSchema] Spanned<T>, |generator| generator.subschema_for::<T>());
schema!([T: JsonSchema] Items<T>, |generator| {
    let item = generator.subschema_for::<T>();
    json_schema!({ "anyOf": [item, { "type": "array", "items": item }] })
});
schema!([] Scalar, |_| json_schema!({ "type": ["string", "integer", "boolean"] }));
