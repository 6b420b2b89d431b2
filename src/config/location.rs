//! Reading a list from its source: `{ file = "PATH" }`, or `{ url = "URL" }`.

use super::file;
use super::files::Files;
use super::remote::{Remote, UrlSource};
use super::source::Source;
use super::units::{at_least_a_second, web_url};
use super::values::{Either, Spanned};
use crate::clock::{MINUTE, Span};

/// Whether a node can serve before it has a copy of a list.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Need {
    ForReadiness,
    None,
}

/// Passes the list's text to `read`. `None` after an error, or for a URL that has no copy yet.
pub(super) fn read<T>(
    location: &Spanned<file::Location>,
    need: Need,
    source: &Source,
    files: &mut Files,
    read: impl FnOnce(&Source, &str) -> T,
) -> Option<T> {
    if let Some(path) = path(location, source)? {
        return source.read_list(path, files, read);
    }
    if location.url.iter().any(|url| source.is_stand_in(&url.span)) {
        return None;
    }
    let remote = remote(location, MINUTE, source, files)?;
    let copy = files.copies.get(&remote.url).cloned();
    let name = remote.name();
    let is_needed = need == Need::ForReadiness;
    let mut known = files.url_sources.iter_mut();
    match known.find(|known| known.remote.url == remote.url) {
        Some(known) => {
            known.remote.every = remote.every.min(known.remote.every);
            known.is_needed |= is_needed;
        }
        None => files.url_sources.push(UrlSource {
            remote,
            is_needed,
            has_copy: copy.is_some(),
        }),
    }
    Some(source.read_fetched_list(&name, copy?, read))
}

/// The path, or `Some(None)` if it is a URL. `None` after an error.
pub(super) fn path<'l>(
    location: &'l Spanned<file::Location>,
    source: &Source,
) -> Option<Option<&'l Spanned<String>>> {
    let has_keys_of_url = location.every.is_some() || location.bearer.is_some();
    let message = match (&location.file, &location.url) {
        // Whoever serves a list must not be able to make tidegate read a file or send a secret.
        _ if source.is_list() => {
            "a list may not name a `file` or a `url`: only the configuration may"
        }
        (Some(_), None) if has_keys_of_url => "`every` and `bearer` belong to a `url`: remove them",
        (Some(path), None) => return Some(Some(path)),
        (None, Some(_)) => return Some(None),
        _ => "write either { file = \"PATH\" } or { url = \"URL\" }",
    };
    source.report_missing(&location.span, message);
    None
}

/// Reads a location that has a `url`.
pub(super) fn remote(
    location: &file::Location,
    usual_interval: Span,
    source: &Source,
    files: &mut Files,
) -> Option<Remote> {
    let bearer = match &location.bearer {
        Some(secret) => Some(secret.reveal_for_header(source, files)?),
        None => None,
    };
    Some(Remote {
        url: source.read(location.url.as_ref()?, web_url)?,
        every: source.read_or(&location.every, usual_interval, at_least_a_second),
        bearer,
    })
}

/// The location that a key names, which may be written as a path or a URL alone.
pub(super) fn of(key: &file::PathOrLocation) -> Spanned<file::Location> {
    key.with(match &key.value {
        Either::Text(url) if url.contains("://") => file::Location {
            url: Some(key.with(url.clone())),
            ..file::Location::default()
        },
        Either::Text(path) => file::Location {
            file: Some(key.with(path.clone())),
            ..file::Location::default()
        },
        Either::Other(location) => location.clone(),
    })
}
