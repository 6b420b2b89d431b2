//! What counting tokens costs: for a small call, for each event of a stream, and for each open stream.

use crate::common::support::{post, raise_descriptor_limit, sleep};
use crate::common::{address, heading, key, median, row, seconds};
use crate::instructions::profile;
use crate::load::{Load, compare};
use crate::peers::{Rig, Work};
use crate::streams::{Source, Stream};
use std::net::SocketAddr;

const STREAMS: usize = 5000;
/// The response to a small call.
pub const COMPLETION: &str = r#"{"id":"chatcmpl-B9MBs8CjcvOU2jLn4n570S5qMJKcT","object":"chat.completion","created":1741569952,"model":"small","choices":[{"index":0,"message":{"role":"assistant","content":"It brings in shells, weed and driftwood.","refusal":null},"logprobs":null,"finish_reason":"stop"}],"usage":{"prompt_tokens":24,"completion_tokens":11,"total_tokens":35,"prompt_tokens_details":{"cached_tokens":0},"completion_tokens_details":{"reasoning_tokens":0}}}"#;
/// For each API, its path and one token of its stream.
const EVENTS: [(&str, &str, &str); 4] = [
    (
        "OpenAI chat",
        "/v1/chat/completions",
        concat!(
            r#"data: {"id":"chatcmpl-B9MBs8CjcvOU2jLn4n570S5qMJKcT","object":"chat.completion.chunk","created":1741569952,"model":"small","choices":[{"index":0,"delta":{"content":" shells"},"logprobs":null,"finish_reason":null}],"usage":null}"#,
            "\n\n",
        ),
    ),
    (
        "Anthropic",
        "/v1/messages",
        concat!(
            "event: content_block_delta\n",
            r#"data: {"type":"content_block_delta","index":0,"delta":{"type":"text_delta","text":" shells"}}"#,
            "\n\n",
        ),
    ),
    (
        "Ollama",
        "/api/chat",
        concat!(
            r#"{"model":"small","created_at":"2027-01-08T12:10:02.438194041Z","message":{"role":"assistant","content":" shells"},"done":false}"#,
            "\n",
        ),
    ),
    (
        "Gemini, with usage in each",
        "/v1beta/models/small:streamGenerateContent",
        concat!(
            r#"data: {"candidates":[{"content":{"parts":[{"text":"It brings in shells, weed and"}],"role":"model"},"index":0}],"usageMetadata":{"promptTokenCount":24,"candidatesTokenCount":7,"totalTokenCount":31},"modelVersion":"small"}"#,
            "\r\n\r\n",
        ),
    ),
];

/// Makes the source the default upstream.
fn tables(source: &Source) -> String {
    let address = source.address();
    format!("[defaults]\nupstream = 'source'\n[upstreams.source]\nservers = 'http://{address}'")
}

fn open(source: &Source, proxy: SocketAddr, path: &str, caller_number: usize) -> Stream {
    let body = r#"{"model":"small","stream":true,"messages":[{"role":"user","content":"Go on."}]}"#;
    let call = post(path, body).bearer(&key(0));
    source.open_events(
        proxy,
        &call.header("X-Forwarded-For", address(caller_number)),
    )
}

pub fn compare_all(rig: &Rig) {
    small_calls(rig);
    events(rig);
    open_streams(rig);
}

fn small_calls(rig: &Rig) {
    heading(&[
        "CPU µs a call",
        "Not metered",
        "Metered",
        "Ratio",
        "LiteLLM",
        "Ratio to that",
    ]);
    let [plain, metered] =
        [Work::Keys, Work::Tokens].map(|work| rig.tidegate(work, "threads = 1", ""));
    let (plain, metered, other) = match rig.litellm() {
        Some(litellm) => {
            let [plain, metered, litellm] = compare(rig, &[plain, metered, litellm], Load::Chat);
            (plain.total, metered.total, Some(litellm.total))
        }
        None => {
            let [plain, metered] = compare(rig, &[plain, metered], Load::Chat);
            (plain.total, metered.total, None)
        }
    };
    row(&[
        "a small chat",
        &format!("{plain:.1}"),
        &format!("{metered:.1}"),
        &format!("{:.2}", metered / plain),
        &other.map_or("not installed".into(), |cost| format!("{cost:.0}")),
        &other
            .map(|cost| format!("{:.0}", cost / metered))
            .unwrap_or_default(),
    ]);
}

fn events(rig: &Rig) {
    heading(&[
        "One event",
        "Instructions, not metered",
        "Metered",
        "Difference",
        "Median µs through, not metered",
        "Metered",
    ]);
    for (name, path, event) in EVENTS {
        let source = Source::new();
        let works = [Work::Keys, Work::Tokens];
        let [plain, metered] = works.map(|work| {
            let mut stream = None;
            profile(rig, work, ["", &tables(&source)], 320, |proxy, numbers| {
                let stream = stream.get_or_insert_with(|| open(&source, proxy, path, 0));
                numbers.for_each(|_| stream.pass(event));
            })
        });
        let peers = works.map(|work| rig.tidegate(work, "threads = 1", &tables(&source)));
        let mut streams = peers
            .each_ref()
            .map(|peer| open(&source, peer.address, path, 0));
        let times: Vec<_> = (0..5000)
            .map(|_| {
                streams
                    .each_mut()
                    .map(|stream| seconds(|| stream.pass(event)))
            })
            .collect();
        let delay = |index: usize| {
            format!(
                "{:.1}",
                median(times.iter().map(|pair| pair[index]).collect()) * 1e6
            )
        };
        row(&[
            name,
            &format!("{plain:.0}"),
            &format!("{metered:.0}"),
            &format!("{:.0}", metered - plain),
            &delay(0),
            &delay(1),
        ]);
    }
}

fn open_streams(rig: &Rig) {
    raise_descriptor_limit();
    heading(&[
        "Resident MB",
        "At rest",
        &format!("With {STREAMS} open streams"),
    ]);
    for (name, work) in [("not metered", Work::Keys), ("metered", Work::Tokens)] {
        let source = Source::new();
        let peer = rig.tidegate(work, "threads = 1", &tables(&source));
        let megabytes = || {
            sleep(1500);
            format!("{:.1}", peer.process.memory("VmRSS") as f64 / 1e6)
        };
        let at_rest = megabytes();
        let (_, path, event) = EVENTS[0];
        let mut streams: Vec<_> = (0..STREAMS)
            .map(|number| open(&source, peer.address, path, number))
            .collect();
        streams.iter_mut().for_each(|stream| stream.pass(event));
        row(&[name, &at_rest, &megabytes()]);
    }
}
