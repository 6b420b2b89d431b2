//! `include`: adds the tables of other files to those of the main file.

use super::error::unreadable;
use super::file::{File, IncludedFile, Named};
use super::files::Files;
use super::listing::Pattern;
use super::redact::quoted;
use super::source::Source;
use super::values::{Spanned, each};
use indexmap::IndexMap;
use indexmap::map::Entry;
use std::path::{Path, PathBuf};

/// Reads the files that `file` includes. Their routes come before its own.
pub(super) fn merge(file: &mut File, source: &mut Source, files: &mut Files) {
    let mut routes = Vec::new();
    for (path, pattern) in included_paths(file, source, files) {
        let text = match files.read(&path) {
            Ok(text) => text,
            Err(error) => {
                let path = quoted(&path.to_string_lossy());
                source.report_value(&pattern, format!("{path}: {}", unreadable(&error)));
                source.set_partial();
                continue;
            }
        };
        if text.trim().is_empty() {
            let path = quoted(&path.to_string_lossy());
            source.note(&pattern.span, format!("{path} is empty"));
        }
        source.append(&path, text);
        let Some(included) = source.parse_document::<IncludedFile>(source.last()) else {
            continue;
        };
        routes.extend(included.routes);
        file.tests.extend(included.tests);
        add_named(&mut file.limits, included.limits, "limit", source);
        add_named(&mut file.replies, included.replies, "reply", source);
        add_named(&mut file.upstreams, included.upstreams, "upstream", source);
    }
    file.routes.splice(..0, routes);
}

/// Each file once, with the first entry of `include` that names it.
fn included_paths(
    file: &File,
    source: &Source,
    files: &mut Files,
) -> Vec<(PathBuf, Spanned<String>)> {
    let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.into());
    let mut found = IndexMap::new();
    for written in each(&file.include) {
        if source.is_stand_in(&written.span) {
            // The names that the file would have defined are not known.
            source.set_partial();
            continue;
        }
        let listed = source.read(&written, |text| {
            let pattern = Pattern::parse(source.main().directory(), text)?;
            files.list(&pattern).map_err(|error| unreadable(&error))
        });
        let Some(paths) = listed else {
            source.set_partial();
            continue;
        };
        if paths.is_empty() {
            source.note(
                &written.span,
                format!("{} matches no file", quoted(&written)),
            );
        }
        for path in paths {
            found.entry(real(&path)).or_insert((path, written.clone()));
        }
    }
    // A pattern such as "*.toml" also matches the main file.
    found.shift_remove(&real(source.path()));
    found.into_values().collect()
}

fn add_named<T>(all: &mut Named<T>, added: Named<T>, noun: &str, source: &Source) {
    for (name, table) in added {
        match all.entry(name.clone()) {
            Entry::Vacant(entry) => _ = entry.insert(table),
            Entry::Occupied(earlier) => {
                let other = source.line_of(&earlier.key().span);
                let message = format!(
                    "the {noun} {} is also defined at {other}: rename one",
                    quoted(&name)
                );
                source.report_value(&name, message);
            }
        }
    }
}
