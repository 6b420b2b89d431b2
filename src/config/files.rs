//! Reads the files of a policy, and notices when one changes.
//!
//! A file's metadata is recorded just before the file is read. A write at any later time then shows
//! as a change, even if it overlapped the read.

use super::database::{BadDatabase, Database, Subject};
use super::listing::Pattern;
use super::remote::{Remote, UrlSource};
use indexmap::IndexSet;
use reqwest::Url;
use std::collections::HashMap;
use std::fs;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// The size from which a file, or the response of a URL, is refused.
pub(crate) const MAX_FILE_BYTES: u64 = 256 << 20;

/// The metadata of some files at one time. Two are equal if none of the files changed in between.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stamps {
    files: Vec<(PathBuf, Option<Stamp>)>,
    /// The files that each pattern matched, unless it could not be listed.
    listings: Vec<(Pattern, Option<Vec<PathBuf>>)>,
}

/// The metadata that changes when a file is written or replaced. It includes the inode, so a rename
/// or a swapped symlink shows as a change.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Stamp {
    device: u64,
    inode: u64,
    size: u64,
    changed_seconds: i64,
    changed_nanos: i64,
}

/// The texts that a policy is read from: its files, and the copies of its URLs.
#[derive(Clone, Default)]
pub struct Files {
    /// The files that have been read, each as it was just before.
    pub stamps: Stamps,
    /// A file that is here is not read again.
    texts: HashMap<PathBuf, (Option<Stamp>, Arc<String>)>,
    /// Nor is a database that is here, since reading one takes long.
    databases: HashMap<(PathBuf, Subject), (Option<Stamp>, Arc<Database>)>,
    /// Nor is a pattern listed again.
    listings: HashMap<Pattern, Vec<PathBuf>>,
    /// What was fetched from each URL. Loading a policy fetches nothing.
    pub(super) copies: HashMap<Url, Arc<String>>,
    /// The URLs that the policy has named so far.
    pub(super) url_sources: Vec<UrlSource>,
}

/// Follows symlinks. A file that cannot be reached has no stamp, and reading it reports why.
fn stamp(path: &Path) -> Option<Stamp> {
    let metadata = fs::metadata(path).ok()?;
    Some(Stamp {
        device: metadata.dev(),
        inode: metadata.ino(),
        size: metadata.size(),
        changed_seconds: metadata.ctime(),
        changed_nanos: metadata.ctime_nsec(),
    })
}

fn read_bytes(path: &Path) -> io::Result<Vec<u8>> {
    let file = fs::File::open(path)?;
    let mut bytes = Vec::with_capacity(file.metadata()?.len().min(MAX_FILE_BYTES) as usize);
    if file.take(MAX_FILE_BYTES).read_to_end(&mut bytes)? as u64 == MAX_FILE_BYTES {
        let message = format!("it is {} MiB or larger", MAX_FILE_BYTES >> 20);
        return Err(io::Error::other(message));
    }
    Ok(bytes)
}

/// Reads a file as UTF-8, without the byte order mark that some editors add.
fn read_text(path: &Path) -> io::Result<String> {
    let not_text = |_| io::Error::new(io::ErrorKind::InvalidData, "it is not valid UTF-8");
    let mut text = String::from_utf8(read_bytes(path)?).map_err(not_text)?;
    let marks = text.len() - text.trim_start_matches('\u{feff}').len();
    text.drain(..marks);
    Ok(text)
}

impl Files {
    /// Reads all these files at once, ahead of parsing. Parsing takes much longer, and a file that
    /// was read only when its turn came might be half rewritten by then.
    pub(crate) fn read_ahead(known: &Stamps) -> Self {
        let mut files = Self::default();
        for path in known.paths() {
            let stamp = stamp(&path);
            // If this fails and the policy still names the file, `read` tries again and says why.
            if let Ok(text) = read_text(&path) {
                files.texts.insert(path, (stamp, text.into()));
            }
        }
        for (pattern, paths) in &known.listings {
            if let Some(paths) = paths {
                files.listings.insert(pattern.clone(), paths.clone());
            }
        }
        files
    }

    /// What it takes to load the policy again with a new copy of one of these, whatever its files hold
    /// by then. A policy that has none keeps no text.
    pub(crate) fn for_sources(mut self, sources: &[UrlSource]) -> Self {
        if sources.is_empty() {
            return Self::default();
        }
        let is_named = |url: &Url| sources.iter().any(|source| source.remote.url == *url);
        self.copies.retain(|url, _| is_named(url));
        self.stamps = Stamps::default();
        self
    }

    /// Gives the text that was fetched from a URL.
    pub fn set_copy(&mut self, remote: &Remote, text: Arc<String>) {
        self.copies.insert(remote.url.clone(), text);
    }

    /// Shares the fetched texts that `other` has.
    pub(crate) fn take_copies_of(&mut self, other: &Self) {
        self.copies.clone_from(&other.copies);
    }

    /// A file in MaxMind's format. Its stamp is recorded even if it cannot be used.
    pub(super) fn read_database(
        &mut self,
        path: &Path,
        subject: Subject,
    ) -> Result<Arc<Database>, BadDatabase> {
        let key = (path.to_owned(), subject);
        if let Some((stamp, database)) = self.databases.get(&key) {
            self.stamps.files.push((path.into(), *stamp));
            return Ok(database.clone());
        }
        let stamp = stamp(path);
        self.stamps.files.push((path.into(), stamp));
        let database = Arc::new(Database::parse(&read_bytes(path)?, subject)?);
        self.databases.insert(key, (stamp, database.clone()));
        Ok(database)
    }

    /// The files that a pattern matches. It is recorded even if it cannot be listed.
    pub(super) fn list(&mut self, pattern: &Pattern) -> io::Result<Vec<PathBuf>> {
        let listed = match self.listings.get(pattern) {
            Some(paths) => Ok(paths.clone()),
            None => pattern.list(),
        };
        let paths = listed.as_ref().ok().cloned();
        self.stamps.listings.push((pattern.clone(), paths));
        let paths = listed?;
        self.listings.insert(pattern.clone(), paths.clone());
        Ok(paths)
    }

    /// The text of a file. Its stamp is recorded even if it cannot be read.
    pub(super) fn read(&mut self, path: &Path) -> io::Result<Arc<String>> {
        let (stamp, text) = match self.texts.get(path) {
            Some((stamp, text)) => (*stamp, Ok(text.clone())),
            None => (stamp(path), read_text(path).map(Arc::new)),
        };
        self.stamps.files.push((path.into(), stamp));
        let text = text?;
        self.texts.insert(path.into(), (stamp, text.clone()));
        Ok(text)
    }
}

impl Stamps {
    /// The files that were read, and those that now match a pattern. Each pattern is among them too, so
    /// that its directory is watched even while it is empty.
    pub(crate) fn paths(&self) -> IndexSet<PathBuf> {
        let mut paths: IndexSet<_> = self.files.iter().map(|(path, _)| path.clone()).collect();
        for (pattern, listed) in &self.listings {
            paths.extend(listed.iter().flatten().cloned());
            paths.insert(pattern.to_path());
        }
        paths
    }

    /// Whether each pattern matches the same files in both.
    pub(crate) fn lists_same_files(&self, other: &Self) -> bool {
        self.listings == other.listings
    }

    /// The same files and patterns as they are now.
    pub fn now(&self) -> Self {
        let files = self.files.iter().map(|(path, _)| path);
        let patterns = self.listings.iter().map(|(pattern, _)| pattern);
        Self {
            files: files.map(|path| (path.clone(), stamp(path))).collect(),
            listings: patterns
                .map(|pattern| (pattern.clone(), pattern.list().ok()))
                .collect(),
        }
    }
}
