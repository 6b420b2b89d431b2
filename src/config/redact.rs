//! Keeping secrets out of error messages, which reach the log, `systemctl status` and the status API.
//!
//! A secret gets into a message when it is written in the wrong place: in a URL, without its quotes,
//! or where a file's name belongs. Every message has its line number, so it can spare those parts.

/// No word or name has this many letters and digits in a row, and keys and tokens nearly all do.
const MIN_SECRET_LENGTH: usize = 20;
const MIN_PASSWORD_LENGTH: usize = 6;
const HIDDEN: &str = "***";

/// A value from the file, in quotes, without the parts that may be secret.
pub(super) fn quoted(value: &str) -> String {
    format!("{:?}", redacted(value))
}

/// A value without a private key, a URL's user, password and query, or anything that looks like a
/// token.
pub(super) fn redacted(value: &str) -> String {
    if value.contains("PRIVATE KEY") {
        return "a private key".into();
    }
    let scheme_length = value.find("://").map_or(0, |start| start + "://".len());
    let (scheme, mut rest) = value.split_at(scheme_length);
    let is_url = !scheme.is_empty();
    let mut shown = scheme.to_owned();
    // A password may hold any character, so everything before the last `@` is hidden.
    if let Some((user, after_user)) = rest.rsplit_once('@')
        && (is_url || user.contains(':'))
    {
        shown += &format!("{HIDDEN}@");
        rest = after_user;
    }
    match rest.split_once('?') {
        Some((path, _query)) if is_url => format!("{shown}{}?{HIDDEN}", without_tokens(path)),
        _ => format!("{shown}{}", without_tokens(rest)),
    }
}

/// Hides each run of letters and digits that is long enough to be a secret.
fn without_tokens(text: &str) -> String {
    let mut shown = String::new();
    for piece in text.split_inclusive(|character: char| !character.is_ascii_alphanumeric()) {
        let length = piece.bytes().take_while(u8::is_ascii_alphanumeric).count();
        let (run, separator) = piece.split_at(length);
        shown += if length >= MIN_SECRET_LENGTH {
            HIDDEN
        } else {
            run
        };
        shown += separator;
    }
    shown
}

/// A message about a value from a variable, with the variable's `label` in place of its texts.
pub(super) fn without_text(mut message: String, texts: &[String], label: &str) -> String {
    for text in texts.iter().filter(|text| !text.is_empty()) {
        let in_backticks = format!("`{}`", redacted(text).escape_debug());
        for shown in [quoted(text), format!("{text:?}"), in_backticks] {
            message = message.replace(&shown, label);
        }
        // A short text would also be found inside the message's own words.
        if text.len() >= MIN_PASSWORD_LENGTH {
            message = message.replace(text, label);
        }
    }
    if !message.contains(label) {
        message += &format!(" (the value comes from {label})");
    }
    message
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_may_be_secret_is_hidden() {
        let cases = [
            (
                "https://user:p@ss/w@host/a?token=b",
                "https://***@host/a?***",
            ),
            ("user:pw@host:3000", "***@host:3000"),
            ("tg_4fQz81LmT0aXc9Kd4fQz81LmT0aXc9Kd", "tg_***"),
            ("-----BEGIN PRIVATE KEY-----\nabc", "a private key"),
            ("/users/@me?x", "/users/@me?x"),
            ("/etc/tidegate/admin.token", "/etc/tidegate/admin.token"),
        ];
        for (value, shown) in cases {
            assert_eq!(redacted(value), shown);
        }
    }

    #[test]
    fn a_variable_is_named_in_place_of_its_text() {
        let shown = |message: &str, text: &str| without_text(message.into(), &[text.into()], "$X");
        assert_eq!(shown("\"a\": write a rate", "a"), "$X: write a rate");
        assert_eq!(shown("write \"/sesame\"", "sesame"), "write \"/$X\"");
        assert_eq!(shown("no", "a"), "no (the value comes from $X)");
    }
}
