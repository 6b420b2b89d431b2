//! The files in `state_dir`, which outlive a restart: the counts, the blocks, the bans, usage and
//! events, and what is owed to the store.
//!
//! The counts are a snapshot and a journal of the changes since. The other files are JSON. A
//! damaged file is set aside, whereas one from a newer release stops the start.

mod billing;
mod counts;
mod journal;
mod records;

pub use billing::decode as decode_billing;
pub use counts::{Restored, decode};

use crate::address::AddressRange;
use crate::billing::Billing;
use crate::caller::{Ban, Bans, Block, Blocks};
use crate::clock::{Clock, MonoTime, SystemClock};
use crate::counter::{Counters, Secret};
use crate::store::Unsent;
use anyhow::{Context, Result, bail};
use billing::BillingJournal;
use journal::Journal;
use std::error::Error;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

const COUNTS: &str = "counts.state";
const JOURNAL: &str = "counts.journal";
const BLOCKS: &str = "blocks.json";
const BANS: &str = "bans.json";
const USAGE: &str = "usage.journal";
const DEBTS: &str = "debts.json";
/// The format number of the JSON files.
const JSON_VERSION: u64 = 1;

/// The state directory, locked against other processes for as long as this lives.
pub struct StateDir {
    path: PathBuf,
    /// Held locked, so that two processes never take turns overwriting the counts.
    directory: File,
    /// `None` until there is a snapshot for it to follow. The lock also keeps two threads from
    /// saving at once.
    journal: Mutex<Option<Journal>>,
    /// Keeps two threads from saving the bans at once.
    saving_bans: Mutex<()>,
    /// `None` until it has been written whole.
    billing_journal: Mutex<Option<BillingJournal>>,
}

/// Why a state file cannot be used.
#[derive(Debug)]
pub enum Unreadable {
    /// The file is not valid, for this reason.
    Damaged(Box<dyn Error + Send + Sync>),
    /// The file has this format number, which is from a newer release.
    Newer(u64),
    /// The table for its counters could not be allocated.
    NoMemory(io::Error),
}

impl Unreadable {
    fn damaged(cause: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        Self::Damaged(cause.into())
    }

    fn truncated() -> Self {
        Self::damaged("it ends too soon")
    }
}

#[derive(serde::Serialize, serde::Deserialize)]
struct BlocksFile {
    version: u64,
    /// A range, the Unix time at which its block ends, and whether it is the fleet's.
    #[serde(default)]
    blocks: Vec<(String, u64, bool)>,
}

#[derive(serde::Serialize, serde::Deserialize)]
struct BansFile<B> {
    version: u64,
    bans: Vec<B>,
}

#[derive(serde::Serialize, serde::Deserialize)]
struct DebtsFile {
    version: u64,
    #[serde(flatten)]
    unsent: Unsent,
}

fn decode_json<T: serde::de::DeserializeOwned>(bytes: &[u8]) -> Result<T, Unreadable> {
    #[derive(serde::Deserialize)]
    struct Versioned {
        version: u64,
    }
    match serde_json::from_slice(bytes) {
        Ok(Versioned { version }) if version > JSON_VERSION => Err(Unreadable::Newer(version)),
        _ => serde_json::from_slice(bytes).map_err(Unreadable::damaged),
    }
}

fn decode_blocks(bytes: &[u8]) -> Result<Vec<Block>, Unreadable> {
    let file: BlocksFile = decode_json(bytes)?;
    let mut blocks = Vec::new();
    for (range, until, is_shared) in file.blocks {
        let range = AddressRange::parse(&range).map_err(Unreadable::damaged)?;
        blocks.push(Block {
            range,
            until,
            is_shared,
        });
    }
    Ok(blocks)
}

/// Replaces a file with what `write` writes, readable by its owner only. Readers see the whole of
/// the old file or of the new one, even after a crash.
pub(crate) fn write_atomically<T>(
    path: &Path,
    write: impl FnOnce(&mut BufWriter<File>) -> io::Result<T>,
) -> io::Result<T> {
    let temporary = path.with_added_extension("new");
    let result = write_and_rename(&temporary, path, write);
    if result.is_err() {
        // The first error is the one to report, and the file may never have been created.
        let _ = fs::remove_file(&temporary);
    }
    result
}

fn write_and_rename<T>(
    temporary: &Path,
    path: &Path,
    write: impl FnOnce(&mut BufWriter<File>) -> io::Result<T>,
) -> io::Result<T> {
    let file = File::options()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o600)
        .open(temporary)?;
    let mut writer = BufWriter::with_capacity(1 << 16, file);
    let written = write(&mut writer)?;
    writer.flush()?;
    writer.get_ref().sync_all()?;
    fs::rename(temporary, path)?;
    // The rename is not durable until the directory is synced.
    if let Some(directory) = path.parent() {
        File::open(directory)?.sync_all()?;
    }
    Ok(written)
}

/// Renames a damaged file, so that the operator can examine it and no save overwrites it.
fn set_aside(path: &Path, cause: &dyn Error) -> Result<()> {
    let now = jiff::Timestamp::now().as_second();
    let aside = path.with_added_extension(format!("damaged-{now}"));
    fs::rename(path, &aside)
        .with_context(|| format!("{} is damaged and cannot be set aside", path.display()))?;
    tracing::error!(
        "{} is damaged; it is now {}, and tidegate starts without it ({cause})",
        path.display(),
        aside.display()
    );
    Ok(())
}

impl StateDir {
    /// Creates the directory if need be, and locks it. Fails if another process has the lock.
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let opened = fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(path)
            .and_then(|()| File::open(path));
        let directory =
            opened.with_context(|| format!("cannot use {} as state_dir", path.display()))?;
        if let Err(fs::TryLockError::WouldBlock) = directory.try_lock() {
            bail!(
                "another tidegate is using {}: give each its own state_dir",
                path.display()
            );
        }
        Ok(Self {
            path: path.into(),
            directory,
            journal: Mutex::default(),
            saving_bans: Mutex::default(),
            billing_journal: Mutex::default(),
        })
    }

    /// The saved counts, and a clock that carries on from theirs.
    pub(crate) fn restore(&self, max_keys: usize) -> Result<(Counters, SystemClock)> {
        let wall = SystemClock::starting_at(MonoTime::ZERO).wall();
        let copy_journal = |bytes: &[u8]| journal::check_header(bytes).map(|()| bytes.to_vec());
        let journal = self.read(JOURNAL, copy_journal)?.unwrap_or_default();
        let restored = self.read(COUNTS, |bytes| decode(bytes, &journal, max_keys, wall))?;
        if let Some(Restored { counters, now }) = restored {
            return Ok((counters, SystemClock::starting_at(now)));
        }
        let counters = Counters::new(max_keys, Secret::random())?;
        Ok((counters, SystemClock::starting_at(MonoTime::ZERO)))
    }

    /// Appends the counters that have changed to the journal. If there is none or it is full,
    /// writes a new snapshot instead.
    pub(crate) fn save(&self, counters: &Counters, clock: &impl Clock) -> Result<()> {
        let mut current = crate::lock(&self.journal);
        // An error leaves no journal, so the next save writes a snapshot.
        let journal = match current.take() {
            Some(mut journal) if !journal.is_full() => {
                let appended = journal.append_changes(counters, clock);
                appended.with_context(|| {
                    format!("cannot save {}", self.path.join(JOURNAL).display())
                })?;
                journal
            }
            _ => self.write_snapshot(counters, clock)?,
        };
        *current = Some(journal);
        Ok(())
    }

    /// Writes a snapshot of all the counts. The journal is brought up to date first, in case the
    /// disk has no room for a snapshot.
    pub(crate) fn save_snapshot(&self, counters: &Counters, clock: &impl Clock) -> Result<()> {
        let mut current = crate::lock(&self.journal);
        if let Some(mut journal) = current.take() {
            // This is only a fallback. If the snapshot is written, it has these changes too.
            let _ = journal.append_changes(counters, clock);
        }
        *current = Some(self.write_snapshot(counters, clock)?);
        Ok(())
    }

    /// Returns the empty journal that follows the new snapshot.
    fn write_snapshot(&self, counters: &Counters, clock: &impl Clock) -> Result<Journal> {
        // Mark everything as saved first. Whatever changes from here on is then in the journal's
        // next batch, whether or not the snapshot has it too.
        counters.take_emptied();
        counters.each_changed(|_, _| {});
        let path = self.path.join(COUNTS);
        let written = write_atomically(&path, |file| counts::encode(file, counters, clock));
        let written = written.with_context(|| format!("cannot save {}", path.display()))?;
        // If the old journal cannot be removed it does no harm, since it names the old snapshot.
        let journal_path = self.path.join(JOURNAL);
        let _ = fs::remove_file(&journal_path);
        Ok(Journal::after(written, journal_path))
    }

    /// Adds the saved blocks to `blocks`.
    pub(crate) fn restore_blocks(&self, blocks: &Blocks, clock: &impl Clock) -> Result<()> {
        let saved = self.read(BLOCKS, decode_blocks)?.unwrap_or_default();
        blocks.edit(clock, |list| list.extend(saved));
        Ok(())
    }

    /// Replaces the saved blocks with those now in force.
    pub(crate) fn save_blocks(&self, blocks: &Blocks, clock: &impl Clock) -> Result<()> {
        let _saving = crate::lock(&self.journal);
        let blocks = blocks
            .list(clock)
            .iter()
            .map(|block| (block.range.to_string(), block.until, block.is_shared))
            .collect();
        self.write_json(
            BLOCKS,
            &BlocksFile {
                version: JSON_VERSION,
                blocks,
            },
        )
    }

    /// Adds the saved bans to `bans`.
    pub(crate) fn restore_bans(&self, bans: &Bans) -> Result<()> {
        let saved = self.read(BANS, decode_json::<BansFile<Ban>>)?;
        for ban in saved.into_iter().flat_map(|file| file.bans) {
            bans.add(ban);
        }
        bans.set_unsaved(false);
        Ok(())
    }

    /// Replaces the saved bans, if they have changed. Returns how many were written.
    pub(crate) fn save_bans(&self, bans: &Bans) -> Result<usize> {
        let _saving = crate::lock(&self.saving_bans);
        if !bans.set_unsaved(false) {
            return Ok(0);
        }
        let list = bans.list();
        let file = BansFile {
            version: JSON_VERSION,
            bans: list.iter().map(|ban| &**ban).collect(),
        };
        let saved = self.write_json(BANS, &file);
        saved.inspect_err(|_| _ = bans.set_unsaved(true))?;
        Ok(list.len())
    }

    /// The saved usage and events, if there are any.
    pub(crate) fn restore_billing(&self) -> Result<Option<Billing>> {
        self.read(USAGE, billing::decode)
    }

    /// Saves the usage and events that have changed.
    pub(crate) fn save_billing(&self, billing: &Billing) -> Result<()> {
        let mut journal = crate::lock(&self.billing_journal);
        let path = self.path.join(USAGE);
        *journal = BillingJournal::save(journal.take(), &path, billing)
            .with_context(|| format!("cannot save {}", path.display()))?;
        Ok(())
    }

    /// Reads what is owed to the store. The file is removed at once, so that no crash can have a
    /// debt paid twice.
    pub(crate) fn take_debts(&self) -> Result<Unsent> {
        let Some(DebtsFile { unsent, .. }) = self.read(DEBTS, decode_json)? else {
            return Ok(Unsent::default());
        };
        self.erase_debts()?;
        Ok(unsent)
    }

    /// Saves what is owed to the store, or removes the file if nothing is.
    pub(crate) fn save_debts(&self, unsent: Unsent) -> Result<()> {
        if unsent.is_empty() {
            return self.erase_debts();
        }
        self.write_json(
            DEBTS,
            &DebtsFile {
                version: JSON_VERSION,
                unsent,
            },
        )
    }

    /// Durably removes the file of debts, if there is one.
    pub(crate) fn erase_debts(&self) -> Result<()> {
        let path = self.path.join(DEBTS);
        match fs::remove_file(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed
                .and_then(|()| self.directory.sync_all())
                .with_context(|| format!("cannot remove {}", path.display())),
        }
    }

    fn write_json(&self, name: &str, file: &impl serde::Serialize) -> Result<()> {
        let path = self.path.join(name);
        write_atomically(&path, |out| Ok(serde_json::to_writer(out, file)?))
            .with_context(|| format!("cannot save {}", path.display()))
    }

    /// Reads and decodes a file. Returns `None` if there is no such file, or if it was damaged and
    /// has been set aside.
    fn read<T>(
        &self,
        name: &str,
        decode: impl FnOnce(&[u8]) -> Result<T, Unreadable>,
    ) -> Result<Option<T>> {
        let path = self.path.join(name);
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            bytes => bytes.with_context(|| format!("cannot read {}", path.display()))?,
        };
        match decode(&bytes) {
            Ok(value) => Ok(Some(value)),
            Err(Unreadable::Newer(version)) => {
                bail!(
                    "{} has format {version}, from a newer tidegate: run that version, or move the file away to start afresh",
                    path.display()
                )
            }
            Err(Unreadable::NoMemory(error)) => {
                Err(error).context("cannot make room for `max_keys` counters")
            }
            Err(Unreadable::Damaged(cause)) => {
                set_aside(&path, &*cause)?;
                Ok(None)
            }
        }
    }
}
