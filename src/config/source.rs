//! The text of a configuration or of a list, and the errors found in it so far.
//!
//! Checking goes on after an error, so the methods here record the error with its line and return
//! `None` or a default.

use super::document::{Document, FileLine};
use super::error::{ConfigError, ConfigErrors, closest, unreadable};
use super::file::Named;
use super::files::Files;
use super::redact::{quoted, redacted, without_text};
use super::values::Spanned;
use super::variables;
use indexmap::IndexSet;
use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::fmt::Display;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

const MAX_ERRORS: usize = 100;

/// Why a configuration is loaded.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    /// To decide on requests. Its tests are not read.
    Use,
    /// To check it, with its tests.
    Check,
    /// The same, where its variables and secret files may be missing.
    CheckWithoutSecrets,
}

/// A file that is being checked, with the files that it includes.
pub(super) struct Source {
    pub purpose: Purpose,
    /// The main file comes first.
    documents: Vec<Document>,
    origin: Origin,
    errors: RefCell<Vec<ConfigError>>,
    notes: RefCell<IndexSet<String>>,
    /// The values, by position, whose errors are not reported as they are.
    marks: RefCell<HashMap<usize, Mark>>,
    /// Whether parsing skipped an invalid key or file. A key that seems to be missing may then be that
    /// one, misspelt.
    is_partial: Cell<bool>,
}

#[derive(Clone, Copy, PartialEq)]
enum Origin {
    Configuration,
    ListFile,
    ListUrl,
}

enum Mark {
    /// It comes from a variable, so it may be a secret. A list has several texts.
    Concealed { label: String, texts: Vec<String> },
    /// It is at fault as a whole, so this is its only error.
    Rejected(String),
    /// It stands in for a missing secret, and has no errors.
    Excused,
}

impl Source {
    /// Takes the text of the file at `path`.
    pub fn new(path: &Path, text: &str) -> Self {
        Self::shared(path, Arc::new(text.into()))
    }

    /// The same with no copy, since a text may be large.
    pub fn shared(path: &Path, text: Arc<String>) -> Self {
        Self {
            purpose: Purpose::Use,
            documents: vec![Document::new(path, text, 0)],
            origin: Origin::Configuration,
            errors: RefCell::default(),
            notes: RefCell::default(),
            marks: RefCell::default(),
            is_partial: false.into(),
        }
    }

    /// A part of a list's text, to be checked alone.
    pub fn part(path: &Path, text: &str) -> Self {
        Self {
            origin: Origin::ListFile,
            ..Self::new(path, text)
        }
    }

    /// Whether this is a list that the configuration names, such as the keys.
    pub fn is_list(&self) -> bool {
        self.origin != Origin::Configuration
    }

    /// Whether the text came from a URL.
    pub fn is_fetched(&self) -> bool {
        self.origin == Origin::ListUrl
    }

    pub fn path(&self) -> &Path {
        &self.main().path
    }

    pub fn main(&self) -> &Document {
        &self.documents[0]
    }

    /// The document that was appended last.
    pub fn last(&self) -> &Document {
        &self.documents[self.documents.len() - 1]
    }

    /// Adds an included file.
    pub fn append(&mut self, path: &Path, text: Arc<String>) {
        let start = self.last().next_start();
        self.documents.push(Document::new(path, text, start));
    }

    /// The document in which `span` starts.
    pub fn document_of(&self, span: &Range<usize>) -> &Document {
        let has_begun = |document: &Document| document.start <= span.start;
        &self.documents[self.documents.partition_point(has_begun) - 1]
    }

    /// The line on which `span` starts.
    pub fn line_of(&self, span: &Range<usize>) -> FileLine {
        let document = self.document_of(span);
        FileLine {
            file: document.path.clone(),
            line: document.line_at(span.start),
        }
    }

    /// Says that something was skipped, which [`Self::report_missing`] allows for.
    pub fn set_partial(&self) {
        self.is_partial.set(true);
    }

    /// Records an error on the line where `span` starts.
    pub fn report(&self, span: &Range<usize>, message: impl Display) {
        let errors = &mut *self.errors.borrow_mut();
        if errors.len() >= MAX_ERRORS {
            return;
        }
        let message = match self.marks.borrow().get(&span.start) {
            None => message.to_string(),
            Some(Mark::Concealed { label, texts }) => {
                without_text(message.to_string(), texts, label)
            }
            Some(Mark::Rejected(cause)) => cause.clone(),
            Some(Mark::Excused) => return,
        };
        let FileLine { file, line } = self.line_of(span);
        let error = ConfigError {
            file,
            line: Some(line),
            message,
        };
        if !errors.contains(&error) {
            errors.push(error);
        }
    }

    /// Records an error that takes the place of all further ones about the same value.
    pub fn reject(&self, span: &Range<usize>, message: String) {
        let message = match self.marks.borrow().get(&span.start) {
            Some(Mark::Concealed { label, texts }) => without_text(message, texts, label),
            _ => message,
        };
        self.mark(span, Mark::Rejected(message.clone()));
        self.report(span, message);
    }

    /// Has the errors about a value show `label` in place of its texts.
    pub fn conceal(&self, span: &Range<usize>, label: String, texts: Vec<String>) {
        self.mark(span, Mark::Concealed { label, texts });
    }

    /// Records that a value needs a variable that is not set. Says whether that is excused.
    pub fn report_unset(&self, span: &Range<usize>, name: &str) -> bool {
        let cause = format!("{} is not set", variables::label(name));
        let is_excused = self.purpose == Purpose::CheckWithoutSecrets;
        if is_excused {
            self.excuse(span, &cause);
        } else {
            let remedy = "set this environment variable, or add a `default`; the service reads \
                          /etc/default/tidegate when it starts";
            self.reject(span, format!("{cause}: {remedy}"));
        }
        is_excused
    }

    /// Whether a file that holds a secret is out of reach, and that is no error.
    pub fn excuses_file(&self, path: &Spanned<String>) -> bool {
        let is_excused = self.purpose == Purpose::CheckWithoutSecrets
            && std::fs::File::open(self.path_of(path)).is_err();
        if is_excused && !self.is_stand_in(&path.span) {
            self.excuse(&path.span, "the file cannot be read");
        }
        is_excused
    }

    /// Whether a value is not the one that was meant, since that could not be had.
    pub fn is_stand_in(&self, span: &Range<usize>) -> bool {
        let marks = self.marks.borrow();
        matches!(
            marks.get(&span.start),
            Some(Mark::Rejected(_) | Mark::Excused)
        )
    }

    fn excuse(&self, span: &Range<usize>, cause: &str) {
        self.mark(span, Mark::Excused);
        self.note(span, format!("{cause}, so its value is not checked"));
    }

    fn mark(&self, span: &Range<usize>, mark: Mark) {
        self.marks.borrow_mut().insert(span.start, mark);
    }

    /// Records a remark on something that is valid, but may not be meant.
    pub fn note(&self, span: &Range<usize>, message: impl Display) {
        let note = format!("{}: {message}", self.line_of(span));
        self.notes.borrow_mut().insert(note);
    }

    /// Removes and returns the notes so far.
    pub fn take_notes(&self) -> impl Iterator<Item = String> + use<> {
        self.notes.take().into_iter()
    }

    /// Runs `check`, and moves the errors that it reports to the line of `offset`.
    pub fn report_all_at(&self, offset: usize, check: impl FnOnce()) {
        let earlier = self.errors.borrow().len();
        check();
        for error in &mut self.errors.borrow_mut()[earlier..] {
            error.line = Some(self.main().line_at(offset));
        }
    }

    /// Records an error on the line of a value.
    pub fn report_value<T>(&self, value: &Spanned<T>, message: impl Display) {
        self.report(&value.span, message);
    }

    /// Records an error that comes from something being absent. It is left out if parsing skipped a
    /// key, since that key's own error is then the likely cause.
    pub fn report_missing(&self, span: &Range<usize>, message: impl Display) {
        if !self.is_partial.get() {
            self.report(span, message);
        }
    }

    /// Parses a text value with `read`, whose error says what to write instead. That is reported
    /// after the value, with any secret in the value hidden.
    pub fn read<T, E: Display>(
        &self,
        text: &Spanned<String>,
        read: impl FnOnce(&str) -> Result<T, E>,
    ) -> Option<T> {
        match read(text) {
            Ok(value) => Some(value),
            Err(remedy) => {
                self.report_value(text, format!("{}: {remedy}", quoted(text)));
                None
            }
        }
    }

    /// Like [`Self::read`], but gives `default` if the key is absent or invalid.
    pub fn read_or<T, E: Display>(
        &self,
        text: &Option<Spanned<String>>,
        default: T,
        read: impl FnOnce(&str) -> Result<T, E>,
    ) -> T {
        text.as_ref()
            .and_then(|text| self.read(text, read))
            .unwrap_or(default)
    }

    /// Checks a number against a range. Gives `default` if the key is absent or out of range.
    pub fn number_in(
        &self,
        number: &Option<Spanned<u64>>,
        default: u64,
        range: std::ops::RangeInclusive<u64>,
    ) -> u64 {
        let Some(number) = number else { return default };
        if range.contains(number) {
            return number.value;
        }
        let (min, max) = range.into_inner();
        let message = format!(
            "{} is out of range: write a number from {min} to {max}",
            number.value
        );
        self.report_value(number, message);
        default
    }

    /// The index of the `[tables.NAME]` that a value names. An unknown name is reported.
    pub fn find<T>(&self, name: &Spanned<String>, tables: &str, named: &Named<T>) -> Option<usize> {
        let found = named.get_index_of(name);
        if found.is_none() {
            let remedy = match closest(name, named.keys().map(|known| known.as_str())) {
                Some(known) => format!("did you mean {known:?}?"),
                None => format!("add [{tables}.{}]", redacted(name).escape_debug()),
            };
            self.report_missing(
                &name.span,
                format!(
                    "no table under [{tables}] defines {}: {remedy}",
                    quoted(name)
                ),
            );
        }
        found
    }

    /// Resolves a path against the directory of the file that it is written in.
    pub fn path_of(&self, path: &Spanned<String>) -> PathBuf {
        self.document_of(&path.span).directory().join(&path.value)
    }

    /// The text of the file that a value names. A failure is reported.
    pub fn read_file(&self, path: &Spanned<String>, files: &mut Files) -> Option<Arc<String>> {
        self.read(path, |_| {
            files
                .read(&self.path_of(path))
                .map_err(|error| unreadable(&error))
        })
    }

    /// The same for a file that holds a secret. The error calls it `what`, and does not quote the
    /// value, which may be the secret itself, pasted where its file's name belongs.
    pub fn read_secret_file(
        &self,
        what: &str,
        path: &Spanned<String>,
        files: &mut Files,
    ) -> Option<Arc<String>> {
        let text = files.read(&self.path_of(path));
        text.inspect_err(|error| self.report_value(path, format!("{what}: {}", unreadable(error))))
            .ok()
    }

    /// Passes a list that this file names to `read`, and adds its errors to this file's.
    pub fn read_list<T>(
        &self,
        path: &Spanned<String>,
        files: &mut Files,
        read: impl FnOnce(&Source, &str) -> T,
    ) -> Option<T> {
        let text = self.read_file(path, files)?;
        Some(self.check_list(&self.path_of(path), text, Origin::ListFile, read))
    }

    /// The same for the copy of a URL.
    pub fn read_fetched_list<T>(
        &self,
        name: &str,
        copy: Arc<String>,
        read: impl FnOnce(&Source, &str) -> T,
    ) -> T {
        self.check_list(Path::new(name), copy, Origin::ListUrl, read)
    }

    fn check_list<T>(
        &self,
        path: &Path,
        text: Arc<String>,
        origin: Origin,
        read: impl FnOnce(&Source, &str) -> T,
    ) -> T {
        let list = Self {
            origin,
            ..Self::shared(path, text)
        };
        let value = read(&list, &list.main().text);
        self.errors.borrow_mut().extend(list.errors.take());
        value
    }

    /// Records the errors of a part of this text, which was checked alone and starts at `offset`.
    pub fn adopt_errors(&self, errors: ConfigErrors, offset: usize) {
        let own = &mut *self.errors.borrow_mut();
        for mut error in errors
            .0
            .into_iter()
            .take(MAX_ERRORS.saturating_sub(own.len()))
        {
            error.line = error
                .line
                .map(|line| line + self.main().line_at(offset) - 1);
            own.push(error);
        }
    }

    /// Removes and returns the errors so far, by file and line, with this file's first.
    pub fn take_errors(&self) -> ConfigErrors {
        let mut errors = self.errors.take();
        errors.sort_by_key(|error| (error.file != self.path(), error.file.clone(), error.line));
        errors.dedup();
        ConfigErrors(errors)
    }
}
