//! Finds the files that an entry of `include` stands for.

use crate::matching::star_matches;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// A path in which `*` is any text within one name.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Pattern {
    /// The part before the first name with a star.
    base: PathBuf,
    /// That name and those after it.
    names: Vec<String>,
}

impl Pattern {
    /// A star in `directory` is no wildcard.
    pub fn parse(directory: &Path, text: &str) -> Result<Self, &'static str> {
        let text = text.trim();
        if text.contains("**") || text.contains(['?', '[', '{']) {
            return Err("the only wildcard is *, within one name, as in \"teams/*.toml\"");
        }
        let star = text.find('*');
        let base_length = match star {
            Some(star) => text[..star].rfind('/').map_or(0, |slash| slash + 1),
            None => text.len(),
        };
        let (base, rest) = text.split_at(base_length);
        let base = directory.join(base);
        if star.is_none() && base.is_dir() {
            return Err("this is a directory: add /*.toml");
        }
        let names = rest.split('/').filter(|name| !name.is_empty());
        Ok(Self {
            base,
            names: names.map(String::from).collect(),
        })
    }

    /// The pattern as a path, in the directory where a new file would appear.
    pub fn to_path(&self) -> PathBuf {
        let mut path = self.base.clone();
        path.extend(&self.names);
        path
    }

    /// The matching files, by name. A path with no star is given even if there is no such file.
    ///
    /// A directory that is missing or unreadable is an error, since to go on without its files would
    /// lift their limits.
    pub fn list(&self) -> io::Result<Vec<PathBuf>> {
        let mut paths = vec![self.base.clone()];
        for (index, pattern) in self.names.iter().enumerate() {
            let is_last = index + 1 == self.names.len();
            let mut inside = Vec::new();
            for directory in &paths {
                // The directory of a file that is named without one is the empty path.
                for entry in Path::new(".").join(directory).read_dir()? {
                    let name = entry?.file_name();
                    let path = directory.join(&name);
                    if is_meant(pattern, &name, is_last) && path.is_dir() != is_last {
                        inside.push(path);
                    }
                }
            }
            paths = inside;
        }
        paths.sort();
        Ok(paths)
    }
}

/// A star matches no hidden name. Editors and package managers name their copies by adding to the
/// end, as in `a.toml~` and `a.toml.dpkg-old`, so a final star matches only `.toml` files.
fn is_meant(pattern: &str, name: &OsStr, is_file: bool) -> bool {
    let name = name.as_bytes();
    let is_hidden = name.starts_with(b".") && !pattern.starts_with('.');
    let is_copy = is_file && pattern.ends_with('*') && !name.ends_with(b".toml");
    star_matches(pattern.as_bytes(), name) && !is_hidden && !is_copy
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_finds_files_by_name_and_no_copies() {
        let root = tempfile::tempdir().unwrap();
        let files = "t/b.toml t/a.toml t/a.toml~ t/.a.toml t/.#a.toml t/#a.toml# t/a.toml.bak \
                     t/d.toml/x.toml t/..data/x.toml t/e/y.toml";
        for file in files.split(' ').map(|name| root.path().join(name)) {
            std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            std::fs::write(file, "").unwrap();
        }
        let list = |text| Pattern::parse(root.path(), text).unwrap().list();
        let both = ["t/a.toml", "t/b.toml"].map(|name| root.path().join(name));
        assert_eq!(list("t/*.toml").unwrap(), both);
        assert_eq!(list("t/*").unwrap(), both);
        assert_eq!(
            list("t/*/x.toml").unwrap(),
            [root.path().join("t/d.toml/x.toml")]
        );
        assert!(list("absent/*.toml").is_err());
    }
}
