//! Paths that were written for another proxy, where they mean something else.

use super::file::File;
use super::redact::quoted;
use super::source::Source;
use super::values::each;
use crate::matching::PathGlob;
use crate::words::counted;
use std::collections::HashSet;

/// The notes are also logged at each reload, and one habit may be in every route.
const MAX_NOTES: usize = 10;
const NO_EXPRESSIONS: &str = "write * for any text in one segment, or ** for any number of segments, and list each alternative by itself";

/// Parses an entry of `paths`. If it is invalid in the manner of another proxy, the error says so.
pub(super) fn parse(text: &str) -> Result<PathGlob, String> {
    PathGlob::parse(text).map_err(|remedy| {
        let after = |modifier| text.strip_prefix(modifier).map(str::trim);
        if let Some(path) = after("=") {
            format!("a path without a star is exact: write {}", quoted(path))
        } else if let Some(prefix) = after("^~") {
            format!("for a prefix, write {}", all_below(prefix))
        } else if text.starts_with('~') || is_expression(text) {
            format!("a path is not a regular expression: {NO_EXPRESSIONS}")
        } else if text.starts_with("Path") && text.contains('(') {
            "write the path alone, with /** after a prefix".into()
        } else {
            remedy
        }
    })
}

/// Notes the valid paths that match less than they would in another proxy.
pub(super) fn note(file: &File, source: &Source) {
    let paths = || file.routes.iter().flat_map(|route| each(&route.paths));
    let all: HashSet<_> = paths().map(|path| path.value).collect();
    let mut remarks = paths().filter_map(|path| Some((remark(&path, &all)?, path)));
    for (remark, path) in remarks.by_ref().take(MAX_NOTES) {
        source.note(&path.span, format!("{} {remark}", quoted(&path)));
    }
    if let Some((_, path)) = remarks.next() {
        let rest = counted(1 + remarks.count() as u64, "more path");
        source.note(
            &path.span,
            format!("the same goes for {rest}, from here on"),
        );
    }
}

fn remark(path: &str, all: &HashSet<String>) -> Option<String> {
    if is_expression(path) {
        return Some(format!(
            "is not read as a regular expression: {NO_EXPRESSIONS}"
        ));
    }
    if path.contains("/<") {
        return Some("matches < and > themselves: write {name} for any one segment".into());
    }
    let looks_like_prefix = path.ends_with('/') && !path.ends_with("**/");
    // Beside a route for all that is below it, it is meant to be exact.
    (looks_like_prefix && !all.contains(&format!("{path}**"))).then(|| {
        let wider = all_below(path);
        format!("matches that path alone: for all that is below it, write {wider}")
    })
}

fn all_below(prefix: &str) -> String {
    quoted(&format!("{}/**", prefix.trim_end_matches('/')))
}

/// Real paths have `+`, `$` and parentheses, as in `/c++` and OData's `/Items(*)/$count`, and `.*`
/// may be any suffix or any hidden file.
fn is_expression(path: &str) -> bool {
    let signs = ["[", "|", "^", "\\", ".+", "(.", "(/", "(?"];
    signs.iter().any(|sign| path.contains(sign))
        || path.ends_with('$')
        || (path.contains("/.*") && !path.contains("**"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_expression_is_told_from_a_path_with_odd_characters() {
        for path in [
            "/v[0-9]+/**",
            "/api/.*",
            "/(a|b)",
            "/a$",
            "/u/(.+)",
            "/a(/.*)",
        ] {
            assert!(is_expression(path), "{path}");
        }
        for path in ["/c++/**", "/Items(*)/$count", "/index.*", "/**/.*"] {
            assert!(!is_expression(path), "{path}");
        }
    }
}
