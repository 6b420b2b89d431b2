//! Paths that were written for another proxy, where they mean something else.

use super::file::File;
use super::redact::quoted;
use super::source::Source;
use super::values::each;
use crate::matching::PathGlob;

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

/// Notes each valid path that matches less than it would in another proxy.
pub(super) fn note(file: &File, source: &Source) {
    let all_paths = || file.routes.iter().flat_map(|route| each(&route.paths));
    let all: std::collections::HashSet<_> = all_paths().map(|path| path.value).collect();
    for path in all_paths() {
        let message = if is_expression(&path) {
            format!("is not read as a regular expression: {NO_EXPRESSIONS}")
        } else if path.contains("/<") {
            "matches < and > themselves: write {name} for any one segment".into()
        } else if path.ends_with('/')
            && !path.ends_with("**/")
            // Beside a route for all that is below it, it is meant to be exact.
            && !all.contains(&format!("{}**", path.value))
        {
            let wider = all_below(&path);
            format!("matches that path alone: for all that is below it, write {wider}")
        } else {
            continue;
        };
        source.note(&path.span, format!("{} {message}", quoted(&path)));
    }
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
