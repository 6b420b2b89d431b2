//! Reading a file in MaxMind's format, for the network or the country of each address.
//!
//! The whole file is turned into an [`AddressMap`]. So damage shows when it is loaded, and no request decodes a record.

use crate::address::AddressRange;
use crate::address_map::AddressMap;
use crate::caller::{Country, parse_asn};
use maxminddb::{LookupResult, MaxMindDbError, PathElement, Reader, WithinOptions};
use rapidhash::RapidHashMap;
use serde_json::Value;
use std::num::NonZeroU32;

/// What a file is read for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Subject {
    /// The number of the autonomous system.
    Asn,
    /// The country.
    Country,
}

/// One file's value for each address that it knows.
#[derive(Debug, Default)]
pub struct Database {
    /// An ASN, or a [`Country`] as a number.
    pub values: AddressMap,
    /// Who runs each autonomous system, where the file says.
    pub owners: RapidHashMap<NonZeroU32, Box<str>>,
}

/// Why a file cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum BadDatabase {
    #[error("it cannot be read: {0}")]
    Unreadable(#[from] std::io::Error),
    #[error("it is not a whole, unpacked .mmdb file ({0})")]
    Damaged(#[from] MaxMindDbError),
    #[error("it is a {0:?} database, and gives no {1} for any address")]
    OtherKind(String, &'static str),
}

impl Subject {
    /// Where vendors keep the value in a record: MaxMind and DB-IP first, then IPinfo and others.
    fn paths(self) -> &'static [&'static [&'static str]] {
        match self {
            Self::Asn => &[
                &["autonomous_system_number"],
                &["asn"],
                &["traits", "autonomous_system_number"],
            ],
            Self::Country => &[&["country", "iso_code"], &["country_code"], &["country"]],
        }
    }

    fn parse(self, text: &str) -> Option<NonZeroU32> {
        match self {
            Self::Asn => parse_asn(text).ok(),
            Self::Country => Country::parse(text).ok()?.to_number(),
        }
    }
}

const OWNER_PATHS: [&[&str]; 2] = [&["autonomous_system_organization"], &["as_name"]];

/// The text or number at a path in a record. A record of another shape has none.
fn text_at(record: &LookupResult<&[u8]>, path: &[&str]) -> Option<String> {
    let path: Vec<_> = path.iter().map(|&key| PathElement::Key(key)).collect();
    match record.decode_path(&path).ok()?? {
        Value::String(text) => Some(text),
        Value::Number(number) => Some(number.to_string()),
        _ => None,
    }
}

impl Database {
    /// Reads a whole file.
    pub fn parse(bytes: &[u8], subject: Subject) -> Result<Self, BadDatabase> {
        let reader = Reader::from_source(bytes)?;
        let mut owners = RapidHashMap::default();
        let mut read_record = |record: &LookupResult<&[u8]>| {
            let value = subject
                .paths()
                .iter()
                .find_map(|path| subject.parse(&text_at(record, path)?));
            if let (Subject::Asn, Some(asn)) = (subject, value) {
                let owner = OWNER_PATHS.iter().find_map(|path| text_at(record, path));
                owners.extend(owner.map(|owner| (asn, owner.into())));
            }
            // With no value, only decoding all of it tells a damaged record from one of another shape.
            value.map_or_else(
                || record.decode::<serde::de::IgnoredAny>().map(|_| None),
                |value| Ok(Some(value)),
            )
        };
        // Many networks share one record.
        let mut by_offset = RapidHashMap::default();
        let mut ranges = Vec::new();
        for record in reader.networks(WithinOptions::default())? {
            let record = record?;
            let value = match by_offset.get(&record.offset()) {
                Some(&known) => known,
                None => *by_offset
                    .entry(record.offset())
                    .or_insert(read_record(&record)?),
            };
            let network = record.network()?;
            ranges.extend(value.map(|value| {
                (
                    AddressRange::new(network.network(), network.prefix()),
                    value,
                )
            }));
        }
        if ranges.is_empty() {
            let wanted = if subject == Subject::Asn {
                "ASN"
            } else {
                "country"
            };
            return Err(BadDatabase::OtherKind(
                reader.metadata().database_type.clone(),
                wanted,
            ));
        }
        Ok(Self {
            values: AddressMap::new(ranges),
            owners,
        })
    }
}
