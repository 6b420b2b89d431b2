//! The JSON Schema of the file: for editors, and to look up what a key takes.

use super::file::File;
use serde_json::{Value, json};
use std::sync::LazyLock;

/// The schema of the types in `file`, which know nothing of `{ env = "NAME" }`.
static PLAIN: LazyLock<Value> = LazyLock::new(|| {
    let generator = schemars::generate::SchemaSettings::draft07().into_generator();
    generator.into_root_schema_for::<File>().to_value()
});

/// The keywords that combine schemas for one value.
const COMBINERS: [&str; 3] = ["anyOf", "oneOf", "allOf"];

/// A step from a value to one inside it.
pub(super) enum Step<'t> {
    Key(std::borrow::Cow<'t, str>),
    Item,
}

/// The forms that a value may have at one place in the file.
pub(super) struct Forms<'s>(Vec<&'s Value>);

impl<'s> Forms<'s> {
    /// It has none if the path leads through an unknown key.
    pub fn at(path: &[Step]) -> Self {
        path.iter().fold(Self::of([&*PLAIN]), |forms, step| {
            Self::of(forms.0.into_iter().filter_map(|form| inner(form, step)))
        })
    }

    fn of(schemas: impl IntoIterator<Item = &'s Value>) -> Self {
        let mut forms = Vec::from_iter(schemas);
        let mut next = 0;
        while let Some(&form) = forms.get(next) {
            let reference = form["$ref"].as_str().and_then(|to| to.strip_prefix('#'));
            forms.extend(reference.and_then(|pointer| PLAIN.pointer(pointer)));
            let combined = COMBINERS.iter().filter_map(|word| form[word].as_array());
            forms.extend(combined.flatten());
            next += 1;
        }
        Self(forms)
    }

    /// Whether the value may be of this JSON type.
    pub fn allow(&self, kind: &str) -> bool {
        self.0.iter().any(|form| match &form["type"] {
            Value::Array(kinds) => kinds.iter().any(|own| own == kind),
            own => own == kind,
        })
    }

    /// Whether a table with the key `env` stands for a variable. It does not where `env` is a name,
    /// as of a plan or a header, nor in a secret, which reads its variable itself.
    pub fn take_variable(&self) -> bool {
        let env = Step::Key("env".into());
        let scalars = ["string", "integer", "number", "boolean"];
        scalars.iter().any(|kind| self.allow(kind))
            && !self.0.iter().any(|form| inner(form, &env).is_some())
    }

    /// One of the words, if the value must be one of a few.
    pub fn a_word(&self) -> Option<&'s str> {
        let word = |form: &&'s Value| form["enum"][0].as_str().or(form["const"].as_str());
        self.0.iter().find_map(word)
    }
}

fn inner<'s>(form: &'s Value, step: &Step) -> Option<&'s Value> {
    let schema = match step {
        Step::Key(key) => form["properties"]
            .get(&**key)
            .unwrap_or(&form["additionalProperties"]),
        Step::Item => &form["items"],
    };
    schema.is_object().then_some(schema)
}

/// The JSON Schema for editors. No key is required, so it fits an included file too.
pub fn schema() -> Value {
    let mut schema = PLAIN.clone();
    allow_variables(&mut schema);
    schema["definitions"]["Variable"] = json!({
        "description": "A value from the environment.",
        "type": "object",
        "properties": {
            "env": { "description": "The name of the variable.", "type": "string" },
            "default": {
                "description": "The value to use if the variable is not set, or is empty.",
                "type": ["string", "number", "boolean", "array"],
            },
        },
        "required": ["env"],
        "additionalProperties": false,
    });
    schema
}

/// Lets a variable stand for each value inside `schema` that may come from one.
fn allow_variables(schema: &mut Value) {
    let Value::Object(keywords) = schema else {
        return;
    };
    for (keyword, value) in keywords {
        match (keyword.as_str(), value) {
            ("properties", Value::Object(keys)) => keys.values_mut().for_each(allow_variable),
            ("additionalProperties" | "items", value) => allow_variable(value),
            ("definitions", Value::Object(tables)) => tables.values_mut().for_each(allow_variables),
            (word, Value::Array(forms)) if COMBINERS.contains(&word) => {
                forms.iter_mut().for_each(allow_variables)
            }
            _ => {}
        }
    }
}

fn allow_variable(schema: &mut Value) {
    let takes_variable = Forms::of([&*schema]).take_variable();
    allow_variables(schema);
    if takes_variable && let Value::Object(keywords) = schema {
        let description = keywords.shift_remove("description");
        *schema = json!({ "anyOf": [schema.take(), { "$ref": "#/definitions/Variable" }] });
        if let Some(description) = description {
            schema["description"] = description;
        }
    }
}
