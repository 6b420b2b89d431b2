//! The journal of usage and events, format 1. Each line is one JSON value.
//!
//! The first line has the version and the node's id. Each later one is a [`Record`]. A row holds a
//! caller's whole total, so its last line wins. When the file has doubled, it is written anew.

use super::{Unreadable, decode_json, write_atomically};
use crate::billing::{BUCKETS, Billing, Event, Period, Warnings};
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io::{self, Seek, Write};
use std::path::Path;

const VERSION: u64 = 1;
/// A journal may always grow to this, however small it began.
const MIN_CAPACITY: u64 = 64 << 10;

#[derive(Deserialize, Serialize)]
struct Header {
    version: u64,
    node: String,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
enum Record<E> {
    /// Some rows of a book: the caller, the units that it has spent, and the thresholds announced.
    Rows(Period, Vec<(Box<str>, u64, Option<Warnings>)>),
    /// An event that waits.
    Event(E),
    /// The id of an event that no longer waits.
    Ended(String),
}

/// The journal, open for appending.
pub(super) struct BillingJournal {
    file: File,
    /// The size at which it is written anew.
    capacity: u64,
}

impl BillingJournal {
    /// Appends what has changed to `journal`. If there is none or it is full, writes a new one. After
    /// an error, the next call must have none.
    pub fn save(journal: Option<Self>, path: &Path, billing: &Billing) -> io::Result<Option<Self>> {
        let Some(mut journal) = journal else {
            return Self::create(path, billing);
        };
        let mut lines = Vec::new();
        write_records(&mut lines, billing, false)?;
        if lines.is_empty() {
            return Ok(Some(journal));
        }
        journal.file.write_all(&lines)?;
        journal.file.sync_data()?;
        if journal.file.stream_position()? > journal.capacity {
            return Self::create(path, billing);
        }
        Ok(Some(journal))
    }

    /// `None` while there has never been anything to save.
    fn create(path: &Path, billing: &Billing) -> io::Result<Option<Self>> {
        if billing.books().is_empty() && billing.events.waiting() == 0 && !path.exists() {
            return Ok(None);
        }
        let header = Header {
            version: VERSION,
            node: billing.node_id.clone(),
        };
        write_atomically(path, |file| {
            write_line(file, &header)?;
            write_records(file, billing, true)
        })?;
        let file = File::options().append(true).open(path)?;
        let capacity = (2 * file.metadata()?.len()).max(MIN_CAPACITY);
        Ok(Some(Self { file, capacity }))
    }
}

fn write_line(out: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer(&mut *out, value)?;
    out.write_all(b"\n")
}

/// Writes what has changed since the last call, or everything.
fn write_records(out: &mut impl Write, billing: &Billing, wants_all: bool) -> io::Result<()> {
    // A row that says "announced" must never be saved without its event. So the events are taken
    // after the rows, and written before them.
    let mut row_records = Vec::<Record<&Event>>::new();
    for book in billing.books() {
        for bucket in 0..BUCKETS {
            let rows = book.take_unsaved(bucket, wants_all).into_iter();
            let rows: Vec<_> = rows
                .map(|(caller, row)| {
                    let warned = Some(row.warned).filter(|warned| *warned != Warnings::default());
                    (caller, row.spent, warned)
                })
                .collect();
            if !rows.is_empty() {
                row_records.push(Record::Rows(book.period.clone(), rows));
            }
        }
    }
    let changes = billing.events.take_unsaved(wants_all);
    let added = changes.added.iter().map(|event| Record::Event(&**event));
    let removed = changes.removed.into_iter().map(Record::Ended);
    let mut records = added.chain(removed).chain(row_records);
    records.try_for_each(|record| write_line(out, &record))
}

/// Reads a journal. A line that a crash has cut short is left out.
pub fn decode(file: &[u8]) -> Result<Billing, Unreadable> {
    let mut lines = file.split_inclusive(|&byte| byte == b'\n');
    let header: Header = decode_json(lines.next().ok_or_else(Unreadable::truncated)?)?;
    let mut billing = Billing::new();
    billing.node_id = header.node;
    let mut events = IndexMap::new();
    for (index, line) in lines.enumerate() {
        match serde_json::from_slice::<Record<Event>>(line) {
            Ok(Record::Rows(period, rows)) => {
                let book = billing.book(period);
                for (caller, spent, warned) in rows {
                    book.edit(&caller, |row| {
                        row.spent = spent;
                        row.warned = warned.unwrap_or_default();
                    });
                }
            }
            Ok(Record::Event(event)) => _ = events.insert(event.id.clone(), event),
            Ok(Record::Ended(id)) => _ = events.swap_remove(&id),
            Err(_) if !line.ends_with(b"\n") => {}
            // The other lines are invoices too, so one bad line does not cost the whole file.
            Err(error) => {
                tracing::error!("line {} of the usage journal is lost: {error}", index + 2)
            }
        }
    }
    for event in events.into_values() {
        billing.events.push(event);
    }
    Ok(billing)
}
