//! Undoes the backslash escapes of nginx, Apache and JSON, which do not conflict with each other.

use bstr::{ByteSlice, ByteVec};
use std::borrow::Cow;

/// `text` without its escapes.
pub(super) fn unescape(text: &str) -> Cow<'_, str> {
    if memchr::memchr(b'\\', text.as_bytes()).is_none() {
        return text.into();
    }
    let mut bytes = Vec::with_capacity(text.len());
    unescape_into(text, &mut bytes);
    bytes.to_str_lossy().into_owned().into()
}

/// Appends `text` without its escapes. A backslash that starts no known escape is kept.
pub(super) fn unescape_into(text: &str, out: &mut Vec<u8>) {
    let mut rest = text.as_bytes();
    while let Some(at) = memchr::memchr(b'\\', rest) {
        out.extend_from_slice(&rest[..at]);
        rest = &rest[at + 1..];
        match push_escape(rest, out) {
            Some(length) => rest = &rest[length..],
            None => out.push(b'\\'),
        }
    }
    out.extend_from_slice(rest);
}

/// Appends what the escape stands for that starts `text`, and returns its length.
fn push_escape(text: &[u8], out: &mut Vec<u8>) -> Option<usize> {
    let hex = |digits: usize| u32::from_str_radix(text.get(1..=digits)?.to_str().ok()?, 16).ok();
    let byte = match *text.first()? {
        b'x' => {
            out.push(hex(2)? as u8);
            return Some(3);
        }
        b'u' => {
            out.push_char(char::from_u32(hex(4)?)?);
            return Some(5);
        }
        b'n' => b'\n',
        b'r' => b'\r',
        b't' => b'\t',
        byte @ (b'"' | b'\'' | b'\\' | b'/') => byte,
        _ => return None,
    };
    out.push(byte);
    Some(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn known_escapes_are_undone_and_others_are_kept() {
        assert_eq!(unescape(r#"\x22\"\\n\u003c\xC3\xA9"#), "\"\"\\n<é");
        assert_eq!(unescape(r"\q\xZ\u12\"), r"\q\xZ\u12\");
    }
}
