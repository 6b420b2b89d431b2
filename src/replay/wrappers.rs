//! What surrounds access log lines when a server writes to syslog or to a container's output: a
//! prefix on each line, and the server's other messages in between.

const MONTHS: [&str; 12] = [
    "Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec",
];
const LEVELS: [&str; 18] = [
    "trace", "debug", "info", "notice", "warn", "warning", "error", "crit", "critical", "alert",
    "emerg", "fatal", "panic", "trc", "dbg", "inf", "wrn", "err",
];
const RESET_COLOUR: &str = "\x1b[0m";
/// A message names its level within this many bytes.
const MAX_LEVEL_OFFSET: usize = 80;

/// The line without its outermost prefix, if it has one.
pub(super) fn strip_prefix(line: &str) -> Option<&str> {
    let (first, rest) = split_word(line);
    let rest = if let Some(tagged) = first.strip_prefix('<') {
        // Syslog's priority comes before the version of RFC 5424, or else before the time.
        let (priority, after) = tagged.split_once('>')?;
        priority.parse::<u8>().ok()?;
        match after {
            "1" => strip_rfc5424_header(rest)?,
            _ => &line[priority.len() + 2..],
        }
    } else if is_timestamp(first) {
        // With neither, the time is all that `docker logs -t` has added.
        strip_cri_tags(rest)
            .or_else(|| strip_syslog_tag(rest))
            .unwrap_or(rest)
    } else if MONTHS.contains(&first) {
        let (_day, rest) = split_word(rest);
        let (_time, rest) = split_word(rest);
        strip_syslog_tag(rest)?
    } else if first.starts_with("[pod/") {
        // `kubectl logs --prefix`
        rest
    } else {
        // Docker Compose writes the container's name and a bar, perhaps in colour.
        let rest = rest.strip_prefix('|')?;
        rest.strip_prefix(RESET_COLOUR).unwrap_or(rest)
    };
    Some(rest.trim_ascii_start())
}

/// Whether a word starts as a time in RFC 3339 does.
pub(super) fn is_timestamp(word: &str) -> bool {
    matches!(
        word.as_bytes().get(4..),
        Some([b'-', _, _, b'-', _, _, b'T', _, _, b':', ..])
    )
}

/// The first word, and what follows the spaces after it.
fn split_word(text: &str) -> (&str, &str) {
    let end = memchr::memchr(b' ', text.as_bytes()).unwrap_or(text.len());
    (&text[..end], text[end..].trim_ascii_start())
}

/// Strips the stream, and the tag for a full or a partial line.
fn strip_cri_tags(text: &str) -> Option<&str> {
    let (stream, rest) = split_word(text);
    matches!(stream, "stdout" | "stderr").then(|| split_word(rest).1)
}

/// Strips `HOST PROGRAM[PID]:`, in which the host may be missing.
fn strip_syslog_tag(text: &str) -> Option<&str> {
    // An address can end in a colon too.
    let is_tag = |word: &str| word.ends_with(':') && !word.ends_with("::") && word != "unix:";
    let (first, rest) = split_word(text);
    if is_tag(first) {
        return Some(rest);
    }
    let (second, rest) = split_word(rest);
    is_tag(second).then_some(rest)
}

/// Strips the time, host, program, process, message id and structured data.
fn strip_rfc5424_header(text: &str) -> Option<&str> {
    let data = text.splitn(6, ' ').nth(5)?;
    let message = match data.strip_prefix('-') {
        Some(message) => message,
        None => data.split_once("] ")?.1,
    };
    Some(message.trim_start_matches([' ', '\u{feff}']))
}

/// Whether a line that fits no format is one of a server's own messages.
pub(super) fn is_message(line: &str) -> bool {
    let start = &line[..line.floor_char_boundary(MAX_LEVEL_OFFSET)];
    // What is quoted may be a caller's text.
    let start = start.split('"').next().unwrap_or_default();
    let is_level = |word| LEVELS.iter().any(|level| level.eq_ignore_ascii_case(word));
    let words = start.split([' ', '\t', '\x1b', '[', ']', ':', '=']);
    words.map(strip_colour).any(is_level)
        || is_haproxy_connection_error(line)
        || is_prose(line)
        // These are the notes of journalctl, and of the start script in nginx's image.
        || line.starts_with("-- ")
        || line.split(' ').next().is_some_and(|word| word.ends_with(".sh:"))
}

/// Whether it continues a message of several lines, as in Traefik's greeting. A request's line has
/// a time, and so has digits.
fn is_prose(line: &str) -> bool {
    line == RESET_COLOUR || line.contains(' ') && !line.bytes().any(|byte| byte.is_ascii_digit())
}

/// Strips what is left of a colour code, such as `32m`, once the line has been split.
fn strip_colour(word: &str) -> &str {
    let rest = word.trim_start_matches(|letter: char| letter.is_ascii_digit() || letter == ';');
    rest.strip_prefix('m').unwrap_or(word)
}

/// `ADDRESS:PORT [TIME] FRONTEND/LISTENER: SSL handshake failure`
fn is_haproxy_connection_error(line: &str) -> bool {
    let (_address, rest) = split_word(line);
    let (time, rest) = split_word(rest);
    let (listener, _) = split_word(rest);
    time.starts_with('[') && listener.contains('/') && listener.ends_with(':')
}
