//! Every parser that tidegate has of its own. The first line names one, and the rest is its input.
//! So a parser is reached only through its files in `seeds`.
#![no_main]

mod config;
mod requests;
mod stored;

use libfuzzer_sys::Corpus;
use std::mem::MaybeUninit;
use std::net::Ipv4Addr;
use std::sync::LazyLock;
use tidegate::caller::Proxies;
use tidegate::config::Policy;
use tidegate::llm::{Api, BodyForm, Call, Endpoint, UsageReader};
use tidegate::matching::Spelling;
use tidegate::message::{Header, Headers};
use tidegate::proxy::http1::{
    Chunk, Framing, MAX_HEADER_LINES, RequestHead, has_whole_head, parse_response,
};
use tidegate::{mcp, replay};

type Parser = fn(&[u8]);

const PARSERS: &[(&str, Parser)] = &[
    ("path", path),
    ("head", head),
    ("response_head", response_head),
    ("chunks", chunks),
    ("mcp_body", mcp_body),
    ("address_header", address_header),
    ("state_file", stored::state_file),
    ("state_journal", stored::state_journal),
    ("usage_journal", stored::usage_journal),
    ("log_lines", log_lines),
    ("log_format", log_format),
    ("model_call", model_call),
    ("model_response", model_response),
    ("model_path", model_path),
    ("check", requests::check),
    ("packed_reply", requests::packed_reply),
    ("body_field", requests::body_field),
    ("method_override", requests::method_override),
    ("database", config::database),
    ("key_list", config::key_list),
    ("override_list", config::override_list),
    ("address_list", config::address_list),
    ("configuration", config::configuration),
];

libfuzzer_sys::fuzz_target!(init: config::set_variables(), |input: &[u8]| -> Corpus {
    for (name, parser) in PARSERS {
        if let Some([b'\n', input @ ..]) = input.strip_prefix(name.as_bytes()) {
            parser(input);
            return Corpus::Keep;
        }
    }
    Corpus::Reject
});

/// What is forwarded has no dot segment left, and is matched just as what was sent.
fn path(input: &[u8]) {
    let readings = |spelling: &Spelling| {
        let mut all = Vec::new();
        spelling.each_reading(|reading| {
            let segments = reading
                .split(|&byte| byte == b'/')
                .filter(|segment| !segment.is_empty());
            all.push(segments.map(<[u8]>::to_vec).collect::<Vec<_>>());
        });
        all
    };
    let path = format!("/{}", String::from_utf8_lossy(input));
    let Ok(sent) = Spelling::of(&path) else {
        return;
    };
    let forwarded = Spelling::of(&sent.forwarded).unwrap();
    assert!(
        sent.forwarded
            .split('/')
            .all(|segment| segment != "." && segment != "..")
    );
    assert_eq!(sent.forwarded, forwarded.forwarded);
    assert_eq!(readings(&sent), readings(&forwarded));
}

fn head(input: &[u8]) {
    let mut lines = [MaybeUninit::uninit(); MAX_HEADER_LINES];
    let Ok(head) = RequestHead::parse(
        input,
        &mut lines,
        1 << 16,
        Ipv4Addr::LOCALHOST.into(),
        false,
    ) else {
        return;
    };
    assert!(has_whole_head(&input[..head.length], 0));
    assert!(head.framing != Framing::UntilClose);
    assert!(
        head.request
            .headers
            .iter()
            .all(|(_, line)| !line.value.iter().any(|byte| b"\r\n\0".contains(byte)))
    );
}

/// No part of an upstream's head can start a line of its own in the caller's, and a head is the same
/// whatever follows it.
fn response_head(input: &[u8]) {
    let is_one_line = |text: &[u8]| !text.iter().any(|byte| b"\r\n\0".contains(byte));
    let parsed = parse_response(input, false, |head| {
        assert!((100..1000).contains(&head.status) && is_one_line(head.reason.as_bytes()));
        for (_, line) in head.headers.iter() {
            assert!(is_one_line(line.name.as_bytes()) && is_one_line(line.value));
        }
    });
    let Ok(Some(parsed)) = parsed else { return };
    assert!(!parsed.keeps_alive || parsed.framing != Framing::UntilClose);
    let alone = parse_response(&input[..parsed.length], false, |_| {})
        .unwrap()
        .unwrap();
    assert_eq!(
        (alone.length, alone.framing),
        (parsed.length, parsed.framing)
    );
}

/// A body reads the same however it is split.
fn chunks(input: &[u8]) {
    let read = |piece: usize| {
        let (mut framing, mut body, mut used) =
            (Framing::Chunked(Chunk::Size), Vec::<u8>::new(), 0);
        for end in (piece..).step_by(piece).take(input.len().div_ceil(piece)) {
            used += framing
                .decode(&input[used..end.min(input.len())], |bytes| {
                    body.extend(bytes)
                })
                .ok()?;
        }
        Some((framing, body, used))
    };
    assert_eq!(read(1), read(input.len() + 1));
}

/// No call that an ordinary JSON parser finds goes uncounted.
fn mcp_body(input: &[u8]) {
    let (Ok(body), Ok(value)) = (
        mcp::parse(input),
        serde_json::from_slice::<serde_json::Value>(input),
    ) else {
        return;
    };
    let messages = value
        .as_array()
        .map_or(std::slice::from_ref(&value), Vec::as_slice);
    let calls = messages
        .iter()
        .filter(|message| message["method"] == mcp::TOOLS_CALL)
        .count();
    assert!(
        body.messages
            .iter()
            .filter(|message| message.is_tool_call())
            .count()
            >= calls
    );
}

/// Nothing that a caller writes before the proxy's own entry changes who it is.
fn address_header(input: &[u8]) {
    let (peer, caller) = (
        Ipv4Addr::LOCALHOST.into(),
        Ipv4Addr::new(192, 0, 2, 1).into(),
    );
    let entries = [
        ("x-forwarded-for", "192.0.2.1"),
        ("forwarded", "for=192.0.2.1"),
        ("cloudfront-viewer-address", "192.0.2.1:1"),
    ];
    for (name, entry) in entries {
        let proxies = Proxies {
            address_header: name.into(),
            ..Proxies::default()
        };
        let behind =
            |value: &[u8]| proxies.caller_behind(peer, &Headers::new(&[Header { name, value }]));
        behind(input);
        assert!(behind(&[input, b", ", entry.as_bytes()].concat()) == caller);
    }
}

fn log_parser(format: Option<replay::LogFormat>) -> replay::Parser {
    static POLICY: LazyLock<Policy> = LazyLock::new(|| {
        let file = "server.trusted_proxies = ['10.0.0.0/8']
            listeners = [{ address = '127.0.0.1:0' }]
            upstreams.default.servers = 'http://a'";
        Policy::parse("".as_ref(), file).unwrap()
    });
    replay::Parser::new(&POLICY, format)
}

/// Whether a line is read, and why not, does not depend on the formats and times that the parser
/// remembers.
fn check_log(fresh: &replay::Parser, log: &str) {
    let mut used = fresh.clone();
    for text in log.split('\n') {
        let line = used.parse(text);
        assert_eq!(
            line.as_ref().err(),
            fresh.clone().parse(text).as_ref().err()
        );
        if let Ok(line) = line {
            assert!(line.request()[1].starts_with(['/', '*']));
        }
    }
}

/// Every built-in format and wrapper.
fn log_lines(input: &[u8]) {
    static PARSER: LazyLock<replay::Parser> = LazyLock::new(|| log_parser(None));
    check_log(&PARSER, &String::from_utf8_lossy(input));
}

/// A `log_format`, a NUL byte, and a log.
fn log_format(input: &[u8]) {
    let input = String::from_utf8_lossy(input);
    let (format, log) = input.split_once('\0').unwrap_or((&input, ""));
    if let Ok(format) = replay::LogFormat::parse(format) {
        check_log(&log_parser(Some(format)), log);
    }
}

/// Each stream that an ordinary JSON parser sees is made to report its usage, and is otherwise unchanged.
fn model_call(input: &[u8]) {
    let parse = serde_json::from_slice::<serde_json::Value>;
    let endpoint = Endpoint::of(b"/v1/chat/completions");
    let (Ok(call), Ok(sent)) = (Call::read(&endpoint, input), parse(input)) else {
        return;
    };
    let mut body = input.to_vec();
    if let Some(edit) = call.edit {
        body.splice(edit.range, edit.text.into_bytes());
    }
    let forwarded = serde_json::from_slice::<serde_json::Value>(&body).unwrap();
    assert!(sent["stream"] != true || forwarded["stream_options"]["include_usage"] == true);
    assert_eq!(sent["model"], forwarded["model"]);
    assert_eq!(Call::read(&endpoint, &body).unwrap().edit, None);
}

/// A path, a line feed, and the body of a call to it. An edit keeps the body readable.
fn model_path(input: &[u8]) {
    let mut parts = input.splitn(2, |&byte| byte == b'\n');
    let endpoint = Endpoint::of(parts.next().unwrap_or_default());
    let mut body = parts.next().unwrap_or_default().to_vec();
    if let Some(edit) = Call::read(&endpoint, &body).ok().and_then(|call| call.edit) {
        body.splice(edit.range, edit.text.into_bytes());
        assert_eq!(Call::read(&endpoint, &body).unwrap().edit, None);
    }
}

/// A response reads the same however it is split. Its first byte picks the API and the form.
fn model_response(input: &[u8]) {
    let Some((&choice, body)) = input.split_first() else {
        return;
    };
    let api = [Api::OpenAi, Api::Anthropic, Api::Gemini, Api::Ollama][usize::from(choice) % 4];
    let form = [
        BodyForm::Whole,
        BodyForm::Lines,
        BodyForm::LinesWithAddedUsage,
    ][usize::from(choice) / 4 % 3];
    let read = |length: usize| {
        let (mut reader, mut passed) = (UsageReader::new(api, form), Vec::new());
        for piece in body.chunks(length) {
            passed.extend_from_slice(&reader.read(piece, false));
        }
        passed.extend_from_slice(&reader.read(&[], true));
        assert!(reader.may_remove() || passed == body);
        (
            reader.reported(),
            reader.is_final(false),
            reader.estimated_output(),
            passed,
        )
    };
    let whole = read(usize::MAX);
    assert_eq!(read(1), whole);
    assert_eq!(read(23), whole);
}
