//! Tells which of a policy's files some program is still writing.
//!
//! A command such as `export > keys.toml` empties the file at once and fills it later, after a
//! pause of any length. A file that has stopped changing may therefore be incomplete, so the kernel
//! is asked to report each write and each close (inotify).

use crate::config::Stamps;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Follows the writes to a set of files, and knows which are still open.
pub(super) struct WriteWatcher {
    /// `None` if inotify is unavailable, in which case no file is ever reported as open.
    inotify: Option<OwnedFd>,
    /// The path of each watch descriptor: one of the files, or the directory of one.
    watches: HashMap<i32, PathBuf>,
    /// The watched files, with symbolic links resolved.
    files: HashSet<PathBuf>,
    /// Those that have been written and not yet closed.
    open: HashSet<PathBuf>,
}

impl WriteWatcher {
    /// Makes a watcher that has no files yet.
    pub fn new() -> Self {
        let inotify = inotify::init(CreateFlags::NONBLOCK | CreateFlags::CLOEXEC);
        if let Err(error) = &inotify {
            tracing::warn!("cannot use inotify, so a file may be read half-written: {error}");
        }
        Self {
            inotify: inotify.ok(),
            watches: HashMap::new(),
            files: HashSet::new(),
            open: HashSet::new(),
        }
    }

    /// Watches these files and no others. Call it again after each change, since a symbolic link
    /// may now point elsewhere.
    pub fn watch(&mut self, files: &Stamps) {
        let Some(inotify) = &self.inotify else { return };
        self.files = files
            .paths()
            .iter()
            .filter_map(|path| real_path(path))
            .collect();
        self.open.retain(|path| self.files.contains(path));
        let writes = WatchFlags::MODIFY | WatchFlags::CLOSE_WRITE;
        let in_directory = writes
            | WatchFlags::CREATE
            | WatchFlags::MOVED_TO
            | WatchFlags::DELETE
            | WatchFlags::EXCL_UNLINK;
        let mut watches = HashMap::new();
        for file in &self.files {
            let directory = file.parent().unwrap_or(file);
            let by_directory = inotify::add_watch(inotify, directory, in_directory);
            if let Ok(watch) = by_directory {
                watches.insert(watch, directory.to_owned());
            }
            // The file needs a watch of its own if its directory is unreadable, or if it is mounted
            // into the directory, which then gets no events for it.
            if by_directory.is_err() || is_mount_point(file) {
                let Ok(watch) = inotify::add_watch(inotify, file, writes) else {
                    continue;
                };
                watches.insert(watch, file.clone());
            }
        }
        for &old in self.watches.keys().filter(|old| !watches.contains_key(old)) {
            let _ = inotify::remove_watch(inotify, old);
        }
        self.watches = watches;
    }

    /// Reads the pending events. Returns whether any file was written in place since the last call.
    pub fn read_events(&mut self) -> bool {
        let Some(inotify) = &self.inotify else {
            return false;
        };
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut events = inotify::Reader::new(inotify, &mut buffer);
        let mut was_written = false;
        while let Ok(event) = events.next() {
            let kind = event.events();
            if kind.contains(ReadFlags::QUEUE_OVERFLOW) {
                // A close may be among the lost events, and waiting for it would stop all reloads.
                self.open.clear();
            }
            let Some(mut path) = self.watches.get(&event.wd()).cloned() else {
                continue;
            };
            if let Some(name) = event.file_name() {
                path.push(OsStr::from_bytes(name.to_bytes()));
            }
            if !self.files.contains(&path) {
                continue;
            }
            if kind.contains(ReadFlags::MODIFY)
                || (kind.contains(ReadFlags::CREATE) && is_newly_opened(&path))
            {
                was_written = true;
                self.open.insert(path);
            } else {
                self.open.remove(&path);
            }
        }
        was_written
    }

    /// A file that has been written and not yet closed.
    pub fn open_file(&self) -> Option<&Path> {
        self.open.iter().next().map(PathBuf::as_path)
    }
}

/// The path with symbolic links resolved. For a missing file, only its directory is resolved.
fn real_path(path: &Path) -> Option<PathBuf> {
    let absolute = std::path::absolute(path).ok()?;
    if let Ok(real) = absolute.canonicalize() {
        return Some(real);
    }
    let directory = absolute.parent()?.canonicalize().ok()?;
    Some(directory.join(absolute.file_name()?))
}

/// Whether a path that was just created is an empty file that its writer will close. Making a link
/// also reports a creation, but no close follows it.
fn is_newly_opened(path: &Path) -> bool {
    path.symlink_metadata()
        .is_ok_and(|meta| meta.is_file() && meta.nlink() == 1 && meta.len() == 0)
}

fn is_mount_point(file: &Path) -> bool {
    use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags, statx};
    let status = statx(CWD, file, AtFlags::empty(), StatxFlags::empty());
    status.is_ok_and(|status| status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_file_is_resolved_through_its_directory() {
        let temporary = tempfile::tempdir().unwrap();
        let root = temporary.path().canonicalize().unwrap();
        std::os::unix::fs::symlink(&root, root.join("link")).unwrap();
        assert_eq!(
            real_path(&root.join("link/keys.toml")),
            Some(root.join("keys.toml"))
        );
        assert_eq!(real_path(&root.join("missing/keys.toml")), None);
    }
}
