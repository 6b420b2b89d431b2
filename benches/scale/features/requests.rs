//! Requests that tidegate must read more of than their path.

use super::Times;
use super::inputs::{Random, SERVER, keys_of, prepare, tables};
use super::timing::*;
use crate::common::support::*;
use serde_json::{Value, json};

const ALLOWANCE: u64 = 1_000_000;
/// How often a request with a large body is repeated.
const LARGE_REQUESTS: usize = 21;

type Fields = [(String, String)];

fn as_json(fields: &Fields) -> Request {
    let object: Value = fields.iter().cloned().collect();
    post("/", object.to_string()).header("Content-Type", "application/json")
}

fn as_form(fields: &Fields) -> Request {
    let body = form_urlencoded::Serializer::new(String::new())
        .extend_pairs(fields)
        .finish();
    post("/", body).header("Content-Type", "application/x-www-form-urlencoded")
}

fn as_multipart(fields: &Fields) -> Request {
    let part = |(name, value): &(String, String)| {
        format!("--0boundary\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n{value}\r\n")
    };
    let body = fields.iter().map(part).collect::<String>() + "--0boundary--\r\n";
    post("/", body).header("Content-Type", "multipart/form-data; boundary=0boundary")
}

pub fn body_values(random: &mut Random, size: usize) -> Times {
    let file = format!(
        "limits.name = {{ rate = '{ALLOWANCE}/h', per = 'body:username', anonymous = '1/h' }}
         limits.address.rate = '1000000000/h'
         routes = [{{ paths = '/**', limits = ['name', 'address'] }}]"
    );
    let site = prepare(&file, &[]).started();
    let formats = [
        ("JSON", as_json as fn(&Fields) -> Request),
        ("a form", as_form),
        ("a multipart form", as_multipart),
    ];
    let time = |(format, encode): (_, fn(&Fields) -> Request)| {
        let mut fields: Vec<_> = (0..size)
            .map(|_| (random.name(), random.text(1..4)))
            .collect();
        fields[random.number(0..size)] = ("username".into(), random.name());
        let request = encode(&fields);
        let mut remaining = ALLOWANCE;
        let time = time_requests(&site, LARGE_REQUESTS, Message::status_and_usage, || {
            remaining -= 1;
            (request.clone(), (200, ALLOWANCE, remaining))
        });
        (format, time)
    };
    formats.map(time).into()
}

/// Each request has four keys, and `others` cookies and query parameters that are none.
pub fn credentials(random: &mut Random, keys: usize, others: usize) -> Times {
    let customers = random.customers(keys);
    let file = format!(
        "credentials.from = ['bearer', 'header:x-api-key', 'query:key', 'cookie:key']\n{}",
        one_limit(&format!("rate = '{ALLOWANCE}/h'\nper = 'key'"))
    );
    let site = prepare(&file, &[("keys.toml", &keys_of(&customers))]).started();
    let mut spent = vec![0; keys];
    let time = time_requests(&site, REQUESTS, Message::remaining, || {
        let quarter = keys / 4;
        let chosen = [0, 1, 2, 3].map(|place| place * quarter + random.number(0..quarter));
        let [bearer, header, query, cookie] = chosen.map(|index| &customers[index].key);
        let mut among_others = |key: &str, separator: &str| {
            let mut pairs: Vec<_> = (0..others)
                .map(|_| format!("{}={}", random.name(), random.name()))
                .collect();
            pairs.insert(random.number(0..others), format!("key={key}"));
            pairs.join(separator)
        };
        let request = get(&format!("/?{}", among_others(query, "&")))
            .bearer(bearer)
            .header("X-Api-Key", header)
            .header("Cookie", among_others(cookie, "; "));
        let mut most_spent = 0;
        for index in chosen {
            spent[index] += 1;
            most_spent = most_spent.max(spent[index]);
        }
        (request, ALLOWANCE - most_spent)
    });
    vec![("a request", time)]
}

/// A streamed chat. The caller does not ask for its usage, so tidegate edits both call and stream.
pub fn model_call(random: &mut Random, messages: usize, events: usize) -> Times {
    let event = |_| {
        let choice = json!({ "index": 0, "delta": { "content": random.text(1..3) } });
        format!(
            "data: {}\n\n",
            json!({ "choices": [choice], "usage": null })
        )
    };
    let mut stream: Vec<_> = (0..events).map(event).collect();
    stream.push("data: [DONE]\n\n".into());
    let expected = stream.concat();
    let usage = json!({ "prompt_tokens": messages, "completion_tokens": events });
    stream.insert(
        events,
        format!("data: {}\n\n", json!({ "choices": [], "usage": usage })),
    );
    let chunks: String = stream
        .iter()
        .map(|event| format!("{:x}\r\n{event}\r\n", event.len()))
        .collect();
    let response = format!(
        "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n{chunks}0\r\n\r\n"
    );
    let model = Upstream::responding(move |_, connection| {
        connection.write(&response);
        true
    });
    let limit = one_limit("rate = '1000000000/h'\nunit = 'tokens'");
    let site = Site::before(model, &format!("{SERVER}{limit}"));

    let message = |index: usize| json!({ "role": (["user", "assistant"][index % 2]), "content": random.text(1..80) });
    let chat: Vec<_> = (0..messages).map(message).collect();
    let call = json!({ "model": "small", "messages": chat, "stream": true });
    let request =
        post("/v1/chat/completions", call.to_string()).header("Content-Type", "application/json");
    let is_whole = |response: &Message| response.body == expected.as_bytes();
    let time = time_requests(&site, LARGE_REQUESTS, is_whole, || (request.clone(), true));
    let tokens = LARGE_REQUESTS * (messages + events);
    time_until(|| site.ask_json(&["inspect", "limit", "127.0.0.1"])["spent"] == tokens);
    vec![("a call, to the end of its stream", time)]
}

pub fn checks(random: &mut Random, size: usize) -> Times {
    let routes = random.routes(size);
    let listener = "listeners = [{ address = '127.0.0.1:0', decide_for = 'nginx' }]";
    let site = prepare(&format!("{listener}\n{}", tables(&routes)), &[]).started();
    let callers = random.networks(REQUESTS);
    let time = time_requests(&site, REQUESTS, allowance, || {
        let route = random.pick(&routes);
        let check = random
            .pick(&callers)
            .request()
            .header("X-Forwarded-Method", "GET")
            .header("X-Forwarded-Host", &route.host)
            .header("X-Forwarded-Uri", &route.path);
        (check, route.allowance)
    });
    vec![("a check", time)]
}
