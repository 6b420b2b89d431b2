//! Requests with several credentials, or with one that signs in a whole connection.

use crate::support::*;
use base64::prelude::{BASE64_STANDARD, Engine};
use std::cell::Cell;

const SOURCES: &str =
    "credentials.from = ['bearer', 'basic', 'header:x-api-key', 'query:api_key', 'cookie:session']";

#[test]
fn a_spent_key_is_served_beside_no_other_credential_and_under_no_spelling() {
    let site = Site::start(&format!(
        "{SOURCES}\n{}",
        one_limit("rate = '1/h'\nper = 'key'\nplans.pro = '99/h'\nanonymous = '99/h'")
    ));
    assert_eq!(site.statuses(&get("/").bearer("bob"), 2), [200, 429]);
    let key = |value: &str| get("/").header("X-Api-Key", value);
    let authorization = |value: &str| get("/").header("Authorization", value);
    let requests = [
        key("cy").header("X-Api-Key", "bob"),
        key("bob").header("X-Api-Key", "cy"),
        key("junk").header("X-Api-Key", "bob"),
        key("bob").bearer("cy"),
        key("cy, bob"),
        key("\"bob\""),
        key("cy").header("X_Api_Key", "bob"),
        get("/").bearer("cy").bearer("bob"),
        get("/").bearer("bob junk"),
        authorization("Token bob"),
        authorization("bob"),
        authorization(&format!(
            "Basic {}",
            BASE64_STANDARD.encode("bob:junk").trim_end_matches('=')
        )),
        get("/?api_key=cy&api_key=bob"),
        get("/?api_key=cy&API.KEY=%62ob"),
        get("/?a=1;api_key=bob"),
        get("/").header("Cookie", "session=cy; session=bob"),
        get("/").header("Cookie", "Session = %62ob"),
    ];
    site.upstream.take();
    for request in requests {
        assert_eq!(
            site.send(&request).status_and_usage(),
            (429, 1, 0),
            "{request:?}"
        );
    }
    assert_eq!(site.upstream.take(), []);
    assert_eq!(
        site.send(&key("cy").bearer("an-unrelated-token"))
            .status_and_usage(),
        (200, 99, 98)
    );
    assert_eq!(
        site.send(&key("cy").header(
            "Authorization",
            "Digest a=1, b=2, c=3, d=4, e=5, f=6, g=7, h=8, i=9"
        ))
        .remaining(),
        97
    );
    assert_eq!(site.send(&key("1 2 3 4 5 6 7 8 9")).status, 400);
}

#[test]
fn each_known_credential_is_charged_once_in_memory_in_the_store_and_in_a_replay() {
    let redis = Redis::start();
    for store in [String::new(), redis.table()] {
        let site = Site::start(&format!(
            "server.access_log = 'log'\n{}{store}",
            one_limit("rate = '3/h'\nper = 'account'")
        ));
        let both = |first: &str, second: &str| get("/").bearer(first).header("X-Api-Key", second);
        assert_eq!(site.send(&both("ann-laptop", "ann-phone")).remaining(), 2);
        assert_eq!(
            site.send(&both("bob", "ann-phone")).header("ratelimit"),
            Some("\"limit\";r=1;t=3600")
        );
        assert_eq!(site.statuses(&both("bob", "ann-phone"), 2), [200, 429]);
        let left = ["ann", "bob"]
            .map(|account| site.ask_json(&["inspect", "limit", account])["remaining"].clone());
        assert_eq!(left, [0, 1]);
        eventually("the log", || {
            (std::fs::read_to_string(site.path("log"))
                .ok()?
                .lines()
                .count()
                == 4)
                .then_some(())
        });
        assert_has(
            &output(site.command(&["replay"]).arg(site.path("log"))),
            "1 (25.00%) would have been refused",
        );
    }
}

#[test]
fn no_made_up_key_is_proven_by_the_response_to_another() {
    let route =
        one_limit("rate = '99/h'\nper = 'key'\nanonymous = '50/h'") + "trust_upstream = true";
    let site = Site::start(&format!("{SOURCES}\n{route}"));
    let key = |value: &str| get("/").header("X-Api-Key", value);
    let requests = [
        key("made-up").header("X-Api-Key", "real"),
        key("made-up").header("X_Api_Key", "real"),
        key("made-up, real"),
        get("/").bearer("real made-up"),
        get("/?api_key=made-up&api_key=real"),
        get("/").header("Cookie", "session=made-up; session=real"),
        key("made-up").header("Connection", "x-api-key"),
        key("made-up").header("Authorization", "Token real"),
    ];
    for request in requests {
        assert_eq!(
            [(); 2].map(|()| site.send(&request).number("ratelimit-limit")),
            [50; 2],
            "{request:?}"
        );
    }
    let spellings =
        ["session=real", "session=%72eal"].map(|cookie| get("/").header("Cookie", cookie));
    assert_eq!(
        spellings.map(|request| site.send(&request).status_and_usage()),
        [(200, 99, 98), (200, 99, 97)]
    );
}

#[test]
fn keys_with_no_app_do_not_share_one_counter() {
    let site = Site::start(&one_limit("rate = '9/h'\nper = 'app'\nanonymous = '5/h'"));
    assert_eq!(
        site.send(&get("/").bearer("bob")).status_and_usage(),
        (200, 9, 8)
    );
    let from = |address| {
        site.send(&get("/").bearer("cy").from(address))
            .status_and_usage()
    };
    assert_eq!(["127.0.0.2", "127.0.0.3"].map(from), [(200, 5, 4); 2]);
}

/// Like IIS: two requests on one connection sign it in, and it then needs no credential.
fn windows_server() -> Upstream {
    thread_local! {
        /// Each connection has a thread.
        static STEP: Cell<u8> = const { Cell::new(0) };
    }
    Upstream::responding(|request, connection| {
        match request
            .header("authorization")
            .and_then(|value| value.split(' ').nth(1))
        {
            Some("hello") => STEP.set(1),
            Some("proof") if STEP.get() == 1 => STEP.set(2),
            _ => {}
        }
        let status = if STEP.get() == 2 { 200 } else { 401 };
        connection.write(format!("HTTP/1.1 {status} \r\nContent-Length: 0\r\n\r\n"));
        true
    })
}

#[test]
fn a_sign_in_keeps_its_connection_while_the_callers_other_requests_take_memory() {
    // A server that may speak HTTP/2 makes each request ask for a wide window. This one is down.
    let file = format!(
        "upstreams.default = {{ servers = ['{{upstream}}', 'h2c://127.0.0.1:{}'], timeouts.reuse = '1min' }}",
        free_port()
    );
    let site = Site::before(windows_server(), &file);
    let mut owner = site.connect();
    let step = |step| get("/").header("Authorization", format!("NTLM {step}"));
    assert_eq!(owner.send(&step("hello")).status, 401);
    let _others = [(); 5].map(|()| site.begin_body(post("/", "ab")));
    eventually("the other requests", || {
        (site.upstream.connections() == 6).then_some(())
    });
    assert_eq!(owner.send(&step("proof")).status, 200);
}

#[test]
fn a_proven_credential_stays_proven_across_a_reload_during_its_body() {
    let file = one_limit("rate = '99/h'\nper = 'key'\nanonymous = '5/h'")
        + "trust_upstream = true\nmcp = {}";
    let site = Site::start(&file);
    let call = post("/", crate::mcp::CALL).bearer("theirs");
    assert_eq!(site.send(&call).status_and_usage(), (200, 99, 98));
    let mut client = site.begin_body(call);
    site.reload(&file);
    let response = client.write(crate::mcp::CALL).response();
    assert_eq!(response.status_and_usage(), (200, 99, 97));
}

#[test]
fn a_connection_that_one_caller_signed_in_serves_no_other() {
    let second = windows_server();
    let file = format!(
        "server = {{ threads = 1, trusted_proxies = '127.0.0.2' }}\nupstreams.default = {{ servers = ['{{upstream}}', '{}'], timeouts.reuse = '1min' }}",
        second.url()
    );
    let site = Site::before(windows_server(), &file);
    let sign_in = |client: &mut Client, scheme: &str| {
        ["hello", "proof"].map(|step| {
            client
                .send(&get("/").header("Authorization", format!("{scheme} {step}")))
                .status
        })
    };
    for scheme in ["NTLM", "negotiate"] {
        let mut owner = site.connect();
        assert_eq!(sign_in(&mut owner, scheme), [401, 200]);
        assert_eq!(site.statuses(&get("/"), 4), [401; 4]);
        assert_eq!(owner.send(&get("/")).status, 200);
    }
    let mut proxy = Client::connect(site.address(), Some([127, 0, 0, 2].into()));
    assert_eq!(sign_in(&mut proxy, "NTLM"), [401, 200]);
    assert_eq!([(); 2].map(|()| proxy.send(&get("/")).status), [401; 2]);
    for other in ["ntlmx", "ntlm", "Kerberos x"] {
        assert_eq!(
            proxy.send(&get("/").header("Authorization", other)).status,
            401,
            "{other}"
        );
    }

    let mut uploader = site.connect();
    uploader.send(&post("/", "").header("Authorization", "NTLM hello"));
    let last_step = post("/", vec![b'x'; 100_000]).header("Authorization", "NTLM proof");
    assert_eq!(uploader.send(&last_step).status, 200);

    let over_http2 = |headers: &[&str]| {
        let mut curl = tool(&[
            "curl",
            "-s",
            "--http2-prior-knowledge",
            "-w",
            "%{http_code}",
            &site.url("/"),
        ]);
        output(curl.args(headers))
    };
    for _ in 0..4 {
        over_http2(&["-H", "Authorization: NTLM hello"]);
    }
    assert_eq!(
        over_http2(&["-H", "Authorization: NTLM proof"]),
        "401",
        "another connection began that sign-in"
    );
}

#[test]
fn a_spent_key_that_the_upstream_proved_is_served_beside_no_other() {
    let site = Site::start(&(one_limit("rate = '3/h'\nper = 'key'") + "trust_upstream = true"));
    assert_eq!(site.passes(&get("/").bearer("real"), 4), 3);
    for other in ["junk", "bob"] {
        assert_eq!(
            site.send(&get("/").bearer("real").header("X-Api-Key", other))
                .status,
            429,
            "{other}"
        );
    }
}

#[test]
fn an_unlimited_caller_stays_so_beside_a_key_that_lacks_what_the_limit_counts_by() {
    let limit = "rate = '9/h'\nper = 'app'\nanonymous = '1/h'\noverrides = [{ app = 'crm', rate = 'unlimited' }]";
    let site = Site::start(&one_limit(limit));
    assert_eq!(
        site.passes(&get("/").bearer("bob").header("X-Api-Key", "cy"), 12),
        12
    );
}
