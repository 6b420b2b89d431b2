//! `tidegate key`: makes or imports an API key, and prints its entry for the keys file.

use super::{print, print_json};
use crate::caller::digest;
use anyhow::{Context, Result, ensure};
use rand::distr::{Alphanumeric, SampleString};
use serde_json::json;
use std::io::{self, Read, Write};

/// `key --import` reads no more than this from standard input.
const MAX_IMPORT_BYTES: u64 = 1 << 16;

#[derive(clap::Args)]
pub(super) struct Key {
    /// The account that the key belongs to
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    account: String,
    /// The app that it is issued to
    #[arg(long)]
    app: Option<String>,
    /// The account's plan
    #[arg(long)]
    plan: Option<String>,
    /// What logs and activity show [default: the start of its hash]
    #[arg(long)]
    name: Option<String>,
    /// Read an existing key from standard input
    #[arg(long)]
    import: bool,
    /// Print JSON, with the new key in it
    #[arg(long)]
    json: bool,
}

/// Makes a random API key. Its 32 letters and digits hold 190 bits, which is too many to guess, so
/// it is safe to store under a fast hash.
pub(super) fn new_key() -> String {
    format!("tg_{}", Alphanumeric.sample_string(&mut rand::rng(), 32))
}

/// A key's entry in the keys file: its hash, and each of `fields` that has a value.
pub(super) fn key_entry(key: &str, fields: &[(&str, Option<&str>)]) -> String {
    let mut entry = format!("\n[[keys]]\nsha256 = \"{}\"\n", key_hash(key));
    for &(name, value) in fields {
        if let Some(value) = value {
            entry += &format!("{name} = {}\n", toml::Value::from(value));
        }
    }
    entry
}

fn key_hash(key: &str) -> String {
    hex::encode(digest(key.as_bytes()))
}

/// Reads a key from standard input, without any byte order mark or surrounding space.
fn read_key() -> Result<String> {
    let input = io::stdin().take(MAX_IMPORT_BYTES);
    let text = io::read_to_string(input).context("cannot read the key")?;
    Ok(text.trim_start_matches('\u{feff}').trim().to_owned())
}

impl Key {
    /// Prints the entry to standard output and the key to standard error, so that
    /// `>> keys.toml` stores no secret.
    pub fn run(self) -> Result<()> {
        let key = if self.import { read_key()? } else { new_key() };
        ensure!(
            !key.is_empty() && !key.contains(char::is_whitespace),
            "give one key on standard input, with no spaces or lines in it"
        );
        let hash = key_hash(&key);
        let name = self.name.as_deref().unwrap_or(&hash[..8]);
        if self.json {
            let new_key = if self.import { None } else { Some(&key) };
            return print_json(&json!({
                "key": new_key,
                "sha256": hash,
                "name": name,
                "account": self.account,
                "app": self.app,
                "plan": self.plan,
            }));
        }
        if !self.import {
            writeln!(
                io::stderr(),
                "# The key, which is shown only this once: {key}"
            )?;
        }
        let fields = [
            ("name", Some(name)),
            ("account", Some(&self.account)),
            ("app", self.app.as_deref()),
            ("plan", self.plan.as_deref()),
        ];
        print(&key_entry(&key, &fields))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_holds_the_hash_and_the_given_fields_but_not_the_key() {
        let entry = key_entry("abc", &[("account", Some("acme")), ("plan", None)]);
        let hash = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
        assert_eq!(
            entry,
            format!("\n[[keys]]\nsha256 = \"{hash}\"\naccount = \"acme\"\n")
        );
    }
}
