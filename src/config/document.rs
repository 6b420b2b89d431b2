//! The text of one file, and its place among the files of a configuration.
//!
//! The main file and those that it includes share one range of positions, each file after the one
//! before. So the position of a value also says which file it is in.

use std::cell::OnceCell;
use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub(super) struct Document {
    pub path: PathBuf,
    pub text: Arc<String>,
    /// The position of its first byte.
    pub start: usize,
    /// The offset of each line break. A file without errors seldom needs them.
    line_breaks: OnceCell<Vec<usize>>,
}

/// A line of a file. It displays as `FILE:LINE`.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct FileLine {
    /// The file, as the configuration names it.
    pub file: PathBuf,
    /// The line, from 1.
    pub line: usize,
}

impl Document {
    pub fn new(path: &Path, mut text: Arc<String>, start: usize) -> Self {
        // TOML keeps a carriage return inside a multi-line string, where a reply's body would get it.
        if text.contains('\r') {
            text = text.replace("\r\n", "\n").into();
        }
        Self {
            path: path.into(),
            text,
            start,
            line_breaks: OnceCell::new(),
        }
    }

    /// Where a document that follows this one starts. An error may lie just past the last byte.
    pub fn next_start(&self) -> usize {
        self.start + self.text.len() + 1
    }

    /// The positions of a range of bytes in its text.
    pub fn positions(&self, offsets: Range<usize>) -> Range<usize> {
        self.start + offsets.start..self.start + offsets.end
    }

    /// The number, from 1, of the line that holds a position.
    pub fn line_at(&self, position: usize) -> usize {
        let find_all = || memchr::memchr_iter(b'\n', self.text.as_bytes()).collect();
        let breaks = self.line_breaks.get_or_init(find_all);
        1 + breaks.partition_point(|&offset| self.start + offset < position)
    }

    /// What the paths in it are relative to.
    pub fn directory(&self) -> &Path {
        self.path.parent().unwrap_or(Path::new(""))
    }
}

impl fmt::Display for FileLine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file.display(), self.line)
    }
}
