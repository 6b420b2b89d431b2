//! Says whose counter a key is, since the key itself is only a hash.
//!
//! A request stores the raw parts. They are turned into text only when an operator asks.

use crate::caller::Caller;
use crate::config::{Limit, OTHER_MODELS, Per};

/// The name of the counter that all unlisted hosts share, and of that for all unlisted models.
pub const OTHER: &str = OTHER_MODELS;

/// Text that a caller chose is cut to this many bytes, so that its length fits in one byte.
const MAX_TEXT_LENGTH: usize = 128;

/// The values that a counter's key was made from.
#[derive(Clone, Debug)]
pub struct CounterLabel {
    /// The caller who made the request.
    pub caller: Caller,
    /// Whether the limit counted the caller by address, because a value in its `per` was missing.
    pub is_anonymous: bool,
    /// The host, tool, header and chosen values, in the order of the limit's `per`. Each is preceded by one
    /// byte that holds its length.
    texts: Vec<u8>,
}

impl CounterLabel {
    /// Starts a label that has no host, tool, header or chosen value yet.
    pub fn new(caller: &Caller, is_anonymous: bool) -> Self {
        Self {
            caller: caller.clone(),
            is_anonymous,
            texts: Vec::new(),
        }
    }

    /// Appends the next host, tool, header or chosen value of the limit's `per`.
    pub fn push_text(&mut self, text: &[u8]) {
        let text = &text[..text.len().min(MAX_TEXT_LENGTH)];
        self.texts.push(text.len() as u8);
        self.texts.extend(text);
    }

    /// Whether a value may have been cut or altered on its way through a label.
    pub fn may_be_abridged(value: &str) -> bool {
        value.len() == MAX_TEXT_LENGTH || value.contains(char::REPLACEMENT_CHARACTER)
    }

    /// Tells this counter from another of the limit that has the same [values](Self::values).
    pub fn kind(&self, limit: &Limit) -> String {
        match &self.caller.identity {
            _ if self.is_anonymous => "anonymous".into(),
            Ok(identity) if limit.per.contains(&Per::Key) => match identity.key {
                Some(digest) => format!("key-{}", hex::encode(&digest[..4])),
                None => "token".into(),
            },
            _ => "named".into(),
        }
    }

    /// The values that `tidegate inspect` takes for this caller.
    pub fn values(&self, limit: &Limit) -> Vec<String> {
        let address = self.caller.address.network_name(limit.prefixes);
        let identity = self.caller.identity.clone().unwrap_or_default();
        let mut texts = &self.texts[..];
        let mut values = Vec::new();
        if self.is_anonymous {
            values.push(address.clone());
        }
        for per in &limit.per {
            let value = match per {
                Per::Address => address.clone(),
                Per::Key => identity.label(),
                Per::Account => identity.account.as_deref().unwrap_or_default().into(),
                Per::App => identity.app.to_string(),
                Per::Claim(name) => identity.claim(name).unwrap_or_default().into(),
                Per::Host => match take_text(&mut texts) {
                    entry if entry.is_empty() => OTHER.into(),
                    entry => entry,
                },
                Per::Tool
                | Per::Model
                | Per::Crawler
                | Per::Asn
                | Per::Country
                | Per::Header(_)
                | Per::Value(..) => take_text(&mut texts),
            };
            // An anonymous caller's address stands in for every value but the tool or the model.
            if !self.is_anonymous || per.is_callee() {
                values.push(value);
            }
        }
        values
    }
}

/// Removes the first length-prefixed text from `texts`. It is empty if none is left.
fn take_text(texts: &mut &[u8]) -> String {
    let length = texts.split_off_first().map_or(0, |&length| length.into());
    let text = texts.split_off(..length).unwrap_or_default();
    String::from_utf8_lossy(text).into()
}

#[cfg(test)]
impl CounterLabel {
    /// The label of a caller with no credential.
    pub(super) fn example() -> Self {
        let caller = Caller {
            address: std::net::Ipv4Addr::new(203, 0, 113, 1).into(),
            via_trusted: false,
            identity: Err(crate::caller::AnonymousReason::Missing),
        };
        Self::new(&caller, false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn texts_come_back_in_order_and_long_ones_are_cut() {
        let mut label = CounterLabel::example();
        label.push_text(&[b'a'; 300]);
        label.push_text(b"search");
        let mut texts = &label.texts[..];
        assert_eq!(take_text(&mut texts), "a".repeat(128));
        assert_eq!(take_text(&mut texts), "search");
        assert_eq!(take_text(&mut texts), "");
    }
}
