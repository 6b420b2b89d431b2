//! JWTs and introspection, with tokens from PyJWT and from a real OAuth server.

use crate::support::*;
use serde_json::{Value, json};
use std::sync::{Arc, Mutex};

const LIMIT: &str =
    "rate = '1000/h'\nper = ['account', 'app']\nanonymous = '5000/h'\nplans.pro = '2000/h'";
const KNOWN: u64 = 1000;
const ANONYMOUS: u64 = 5000;

pub fn tokens() -> Value {
    serde_json::from_str(&output(&mut tool(&["tokens.py"]))).unwrap()
}

fn jwt_file(jwks: &str) -> String {
    format!(
        "credentials.jwt = {{ jwks = '{jwks}', issuer = 'https://id.test', audience = 'api' }}\n{}",
        one_limit(LIMIT)
    )
}

fn limit_for(site: &Site, token: &Value) -> u64 {
    let response = site.send(&get("/").bearer(token.as_str().unwrap()));
    assert_eq!(response.status, 200);
    response.number("ratelimit-limit")
}

/// Answers every request with what the test last set. "hang" does just that.
fn identity_server(response: &Arc<Mutex<String>>) -> Upstream {
    let response = response.clone();
    Upstream::responding(move |_, connection| {
        let body = response.lock().unwrap().clone();
        sleep(if body == "hang" { 20_000 } else { 50 });
        connection.write(format!(
            "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        ));
        true
    })
}

/// A node that has accepted a token by a fetched key set, the set's server, and what that publishes.
fn with_fetched_keys(tokens: &Value) -> (Site, Upstream, Arc<Mutex<String>>) {
    let published = Arc::new(Mutex::new(tokens["keys"].to_string()));
    let server = identity_server(&published);
    let site = Site::start(&jwt_file(&server.url()));
    assert_eq!(limit_for(&site, &tokens["good"][0]), KNOWN);
    (site, server, published)
}

#[test]
fn a_token_and_a_key_of_one_connection_share_an_allowance_and_a_forged_token_buys_nothing() {
    let tokens = tokens();
    let site = Site::prepare(
        Upstream::start(),
        &jwt_file("jwks.json"),
        &[("jwks.json", &tokens["keys"].to_string())],
    )
    .started();
    let good = tokens["good"]
        .as_array()
        .unwrap()
        .iter()
        .map(|token| token.as_str().unwrap());
    assert_eq!(
        good.chain(["ann-laptop"])
            .map(|token| site.send(&get("/").bearer(token)).remaining())
            .collect::<Vec<_>>(),
        [999, 998, 997, 996, 995]
    );
    assert_eq!(limit_for(&site, &tokens["pro"]), 2000);
    limit_for(&site, &tokens["brief"]);
    for token in tokens["invalid"]
        .as_array()
        .unwrap()
        .iter()
        .chain([&tokens["expired"]])
    {
        assert_eq!(limit_for(&site, token), ANONYMOUS, "{token}");
    }
    assert_eq!(
        site.metric("credentials_rejected_total{reason=\"invalid\"}"),
        9
    );
    sleep(4000);
    assert_eq!(limit_for(&site, &tokens["brief"]), ANONYMOUS);
}

#[test]
fn a_rotated_key_set_is_fetched_and_the_last_good_one_outlives_an_outage() {
    let tokens = tokens();
    let (site, server, published) = with_fetched_keys(&tokens);
    *published.lock().unwrap() = "<html>".into();
    eventually("a failed fetch", || {
        (limit_for(&site, &tokens["next"]) == ANONYMOUS
            && site.metric("identity_lookups_total{result=\"error\"}") > 0)
            .then_some(())
    });
    assert_eq!(limit_for(&site, &tokens["good"][1]), KNOWN);
    *published.lock().unwrap() = tokens["next_keys"].to_string();
    eventually("the new key", || {
        (limit_for(&site, &tokens["next"]) == KNOWN).then_some(())
    });
    assert_eq!(limit_for(&site, &tokens["good"][0]), ANONYMOUS);
    assert!(server.take().len() <= 6);
}

#[test]
fn an_outage_does_not_bring_back_a_token_whose_key_was_withdrawn() {
    let tokens = tokens();
    let (site, _server, published) = with_fetched_keys(&tokens);
    *published.lock().unwrap() = tokens["next_keys"].to_string();
    eventually("the new key", || {
        (limit_for(&site, &tokens["next"]) == KNOWN).then_some(())
    });
    *published.lock().unwrap() = "<html>".into();
    eventually("a failed fetch", || {
        limit_for(&site, &tokens["good"][1]);
        (site.metric("identity_lookups_total{result=\"error\"}") > 0).then_some(())
    });
    assert_eq!(limit_for(&site, &tokens["good"][0]), ANONYMOUS);
}

#[test]
fn a_reload_during_a_body_keeps_a_token_and_drops_a_revoked_key() {
    let tokens = tokens();
    let file = jwt_file("jwks.json") + "mcp = {}\nrequire_credential = true";
    let jwks = [("jwks.json", &*tokens["keys"].to_string())];
    let site = Site::prepare(Upstream::start(), &file, &jwks).started();
    let clients = [tokens["good"][0].as_str().unwrap(), "bob"]
        .map(|credential| site.begin_body(post("/", crate::mcp::CALL).bearer(credential)));
    site.write("keys.toml", keys_file(&[("other", "account = 'other'")]));
    site.reload(&file);
    let statuses = clients.map(|mut client| client.write(crate::mcp::CALL).response().status);
    assert_eq!(statuses, [200, 401]);
}

#[test]
fn a_flood_of_forged_tokens_stops_being_checked_and_harms_no_one_else() {
    let tokens = tokens();
    let site = Site::prepare(
        Upstream::start(),
        &jwt_file("jwks.json"),
        &[("jwks.json", &tokens["keys"].to_string())],
    )
    .started();
    let (real, mut client) = (tokens["good"][2].as_str().unwrap(), site.connect());
    eventually("checks to stop", || {
        (0..200).for_each(|_| {
            _ = client.send(&get("/").bearer(&format!("{real}{}", rand::random::<u32>())))
        });
        (site.metric("credentials_rejected_total{reason=\"throttled\"}") > 0).then_some(())
    });
    assert_eq!(
        site.send(&get("/").bearer(real).from("127.0.0.2"))
            .status_and_usage(),
        (200, KNOWN, 999)
    );
}

#[test]
fn a_refused_mcp_call_with_an_expired_token_gets_401() {
    let tokens = tokens();
    let file = jwt_file("jwks.json").replace("5000/h", "1/h") + "mcp = {}";
    let site = Site::prepare(
        Upstream::start(),
        &file,
        &[("jwks.json", &tokens["keys"].to_string())],
    )
    .started();
    let call = post("/", crate::mcp::CALL).bearer(tokens["expired"].as_str().unwrap());
    assert_eq!(site.send(&call).text(), "ok");
    let refused = site.send(&call);
    assert_eq!(
        (refused.status, refused.header("www-authenticate")),
        (401, Some("Bearer error=\"invalid_token\""))
    );
    assert_has(&site.send(&post("/", crate::mcp::CALL)).text(), "isError");
    // A new token would be no better.
    assert_has(
        &site
            .send(&post("/", crate::mcp::CALL).bearer(tokens["nameless"].as_str().unwrap()))
            .text(),
        "isError",
    );
}

#[test]
fn a_real_oauth_server_vouches_by_its_key_set_and_by_introspection() {
    let port = free_port();
    let _server = Process::start(&mut tool(&["oauth_server.mjs", &port.to_string()]));
    wait_for_port(port);
    let issuer = format!("http://127.0.0.1:{port}");
    let ask = |path: &str, form: &str| {
        output(&mut tool(&[
            "curl",
            "-sf",
            "-u",
            "app:app-secret",
            "-d",
            form,
            &format!("{issuer}{path}"),
        ]))
    };
    let [jwt, opaque] = ["jwt", "opaque"].map(|kind| {
        serde_json::from_str::<Value>(&ask(
            "/token",
            &format!("grant_type=client_credentials&resource=urn:{kind}"),
        ))
        .unwrap()["access_token"]
            .take()
    });
    let file = format!(
        "credentials.jwt = {{ jwks = '{issuer}/jwks', issuer = '{issuer}', audience = 'api' }}
         credentials.introspect = {{ url = '{issuer}/token/introspection', client_id = 'gate', client_secret.file = 'secret', cache = '1s', timeout = '9s' }}\n{}",
        one_limit(LIMIT)
    );
    let site = Site::prepare(
        Upstream::start(),
        &file,
        &[("secret", "a secret: 100% + more\n")],
    )
    .started();
    eventually("the key set", || {
        (limit_for(&site, &jwt) == KNOWN).then_some(())
    });
    assert_eq!(
        site.send(&get("/").bearer(opaque.as_str().unwrap()))
            .status_and_usage(),
        (200, KNOWN, 998)
    );
    assert_eq!(limit_for(&site, &json!("made-up")), ANONYMOUS);
    ask(
        "/token/revocation",
        &format!("token={}", opaque.as_str().unwrap()),
    );
    eventually("the revocation", || {
        (limit_for(&site, &opaque) == ANONYMOUS).then_some(())
    });
}

#[test]
fn introspection_asks_once_and_keeps_the_last_good_response_through_an_outage() {
    let response = Arc::new(Mutex::new(
        json!({ "active": true, "sub": "ann" }).to_string(),
    ));
    let server = identity_server(&response);
    let site = Site::start(&format!(
        "credentials.introspect = {{ url = '{}', cache = '2s' }}\n{}",
        server.url(),
        one_limit(LIMIT)
    ));
    assert_eq!(
        at_once(20, |_| limit_for(&site, &json!("seen"))),
        [KNOWN; 20]
    );
    assert_eq!(server.take().len(), 1);
    sleep(2000);
    for (index, trouble) in ["{\"active\": \"yes\"}", "<html>", "hang"]
        .into_iter()
        .enumerate()
    {
        *response.lock().unwrap() = trouble.into();
        assert_eq!(
            [json!("seen"), json!(format!("new-{index}"))].map(|token| limit_for(&site, &token)),
            [KNOWN, ANONYMOUS]
        );
    }
    assert_eq!(
        site.metric("credentials_rejected_total{reason=\"unavailable\"}"),
        3
    );
    *response.lock().unwrap() = json!({ "active": false }).to_string();
    eventually("the server to be believed again", || {
        (limit_for(&site, &json!("seen")) == ANONYMOUS).then_some(())
    });
}

#[test]
fn introspection_believes_only_an_access_token_for_this_api_that_names_an_account() {
    let response = Arc::<Mutex<String>>::default();
    let server = identity_server(&response);
    let site = Site::start(&format!(
        "credentials.introspect = {{ url = '{}', audience = 'api' }}\n{}",
        server.url(),
        one_limit(LIMIT)
    ));
    let cases = [
        (
            json!({ "active": true, "sub": "ann", "aud": ["other", "api"], "token_type": "Bearer" }),
            KNOWN,
        ),
        (json!({ "active": true, "sub": "ann", "aud": "api" }), KNOWN),
        (
            json!({ "active": true, "sub": "ann", "aud": "other" }),
            ANONYMOUS,
        ),
        (
            json!({ "active": true, "sub": "ann", "aud": "api", "token_type": "refresh_token" }),
            ANONYMOUS,
        ),
        (json!({ "active": true, "aud": "api" }), ANONYMOUS),
    ];
    for (index, (claims, limit)) in cases.into_iter().enumerate() {
        *response.lock().unwrap() = claims.to_string();
        assert_eq!(
            limit_for(&site, &json!(format!("token-{index}"))),
            limit,
            "{claims}"
        );
    }
    assert_eq!(
        site.metric("credentials_rejected_total{reason=\"nameless\"}"),
        1
    );
}

#[test]
fn a_key_that_is_not_for_signatures_verifies_nothing() {
    let tokens = tokens();
    for (member, value) in [
        ("key_ops", json!(["encrypt"])),
        ("alg", json!("RSA-OAEP")),
        ("use", json!("enc")),
    ] {
        let mut keys = tokens["keys"].clone();
        keys["keys"][2][member] = value;
        let site = Site::prepare(
            Upstream::start(),
            &jwt_file("jwks.json"),
            &[("jwks.json", &keys.to_string())],
        )
        .started();
        assert_eq!(
            [0, 2].map(|index| limit_for(&site, &tokens["good"][index])),
            [ANONYMOUS, KNOWN],
            "{member}"
        );
    }
}

#[test]
fn a_rotation_is_noticed_when_tokens_name_no_key() {
    let tokens = tokens();
    let (site, _server, published) = with_fetched_keys(&tokens);
    *published.lock().unwrap() = tokens["next_keys"].to_string();
    eventually("the new key", || {
        (limit_for(&site, &tokens["next_unnamed"]) == KNOWN).then_some(())
    });
}

#[test]
fn made_up_tokens_cannot_hammer_the_identity_server() {
    let server = identity_server(&Arc::new(Mutex::new(
        json!({ "active": false }).to_string(),
    )));
    let site = Site::start(&format!(
        "credentials.introspect.url = '{}'\n{}",
        server.url(),
        one_limit(LIMIT)
    ));
    let began = std::time::Instant::now();
    at_once(20, |thread| {
        (0..50).for_each(|index| {
            assert_eq!(
                limit_for(&site, &json!(format!("junk-{thread}-{index}"))),
                ANONYMOUS
            )
        })
    });
    // A burst of 20, five a second after it, and the 16 that may be in flight.
    assert!(server.take().len() as u64 <= 20 + 5 * (began.elapsed().as_secs() + 1) + 16);
}
