//! What a refusal says about its limit, in each kind of body and in `tidegate why`.

use crate::mcp::call;
use crate::support::*;

const REST_OF_FILE: &str = "server.state_dir = 'state'
    routes = [{ paths = '/mcp', limits = 'quota', mcp = {} },
    { paths = '/v1/**', limits = 'quota', llm = {} }, { paths = '/**', limits = 'quota' }]";

/// The texts of a default body, a tool error and a model's error.
fn texts(site: &Site) -> [String; 3] {
    let chat = r#"{"model":"m","messages":[]}"#;
    [
        (get("/"), "/detail"),
        (post("/mcp", call("search")), "/result/content/0/text"),
        (post("/v1/chat/completions", chat), "/error/message"),
    ]
    .map(|(request, pointer)| {
        let body = site.send(&request).json();
        body.pointer(pointer).unwrap().as_str().unwrap().to_owned()
    })
}

#[test]
fn a_spent_calendar_quota_states_its_period_and_when_it_renews() {
    for (period, allowance, renewal, lifts_at) in [
        (
            "month",
            "1 a month",
            "2027-02-01T00:00+01:00",
            "2027-01-31T23:00:00Z",
        ),
        (
            "week",
            "1 a week",
            "2027-01-11T00:00+01:00",
            "2027-01-10T23:00:00Z",
        ),
        (
            "day",
            "1 a day",
            "2027-01-09T00:00+01:00",
            "2027-01-08T23:00:00Z",
        ),
        (
            "hour",
            "1 an hour",
            "2027-01-08T14:00+01:00",
            "2027-01-08T13:00:00Z",
        ),
    ] {
        let file = format!(
            "limits.quota = {{ rate = '1/{period}', algorithm = 'calendar', timezone = 'Europe/Berlin' }}
             {REST_OF_FILE}"
        );
        let mut site = Site::prepare(Upstream::start(), &file, &[]);
        site.launch(tidegate_at("2027-01-08 12:10:00"));
        assert_eq!(site.get("/").status, 200);
        let expected = format!("{allowance}, and renews at {renewal}");
        for text in texts(&site) {
            assert_has(&text, &format!("The limit is {expected}. Try again in "));
        }
        let body = site.get("/").json();
        let why = site.ask_json(&["why", body["request_id"].as_str().unwrap()]);
        assert_has(why["reason"].as_str().unwrap(), &expected);
        assert_eq!(why["verdict"], "refused");
        assert_eq!(why["lifts_at"], lifts_at);
    }
}

#[test]
fn a_limits_own_message_reaches_every_kind_of_caller() {
    let site = Site::start(&format!(
        "limits.quota = {{ rate = '1/30d', message = '\"${{policy}}\" is 100% spent. ${{detail}}' }}
         {REST_OF_FILE}"
    ));
    assert_eq!(site.get("/").status, 200);
    let expected = "\"quota\" is 100% spent. The limit is 1 in 30 days. Try again in 30 days.";
    assert_eq!(texts(&site), [expected; 3]);
    let grpc = site.send(&post("/a.B/C", "").header("Content-Type", "application/grpc"));
    assert_eq!(
        grpc.header("grpc-message"),
        Some(&*expected.replace('%', "%25"))
    );
}

#[test]
fn why_says_when_a_ban_or_a_block_lifts() {
    let site = Site::start(&one_limit(
        "rate = '1/min'\nban = { after = 1, for = '2h' }",
    ));
    let minutes_until_it_lifts = || {
        let body = site.get("/").json();
        let why = site.ask_json(&["why", body["request_id"].as_str().unwrap()]);
        let second = |name: &str| {
            let time: jiff::Timestamp = why[name].as_str().unwrap().parse().unwrap();
            time.as_second()
        };
        (second("lifts_at") - second("time") + 30) / 60
    };
    assert_eq!(site.passes(&get("/"), 4), 1);
    assert_eq!(minutes_until_it_lifts(), 120);
    site.ask(&["block", "127.0.0.1", "--for", "5h"]);
    assert_eq!(minutes_until_it_lifts(), 300);
}
