//! `require_credential`, and upstream `headers`.

use crate::support::*;

const SECRET: &str = "sk-of-the-provider";

const PRIVATE: &str = "
server.exempt = ['127.0.0.5']
routes = [
  { paths = '/private/**', require_credential = true, cors_origins = 'https://app.test' },
  { paths = '/items/*', methods = 'DELETE', require_credential = true },
  { paths = '/**' },
]";

fn with_secret(routes: &str) -> Site {
    let file = format!(
        "server.access_log = 'stdout'
         credentials.from = ['bearer', 'header:x-api-key', 'query:key', 'cookie:session']
         upstreams.default.headers = {{ Authorization = {{ file = 'secret', prefix = 'Bearer ' }}, X-Account = '${{account}}', X-Plan = '${{plan}}' }}
         {routes}"
    );
    Site::prepare(Upstream::start(), &file, &[("secret", SECRET)]).started()
}

#[test]
fn no_spelling_method_upgrade_or_exemption_lets_a_stranger_through() {
    let site = Site::start(PRIVATE);
    let form = |body: &str| {
        post("/items/7", body).header("Content-Type", "application/x-www-form-urlencoded")
    };
    let targets = [
        "/private",
        "/PRIVATE/a/",
        "/%70rivate/a",
        "//private/a",
        "/public/../private/a",
        "/public/%2e%2e/private/a",
        "/private/../public",
        "/private%2Fa",
        "/private;x/a",
        "/public/..;/private/a",
        "/private\\a",
        "/private.json",
        "http://localhost/private/a",
    ];
    let mut requests: Vec<_> = targets.into_iter().map(get).collect();
    requests.extend(
        ["HEAD", "OPTIONS", "PROPFIND", "get"].map(|method| Request::new(method, "/private")),
    );
    requests.extend([
        get("/private").bearer("made-up"),
        get("/private").header("Authorization", "Bearer"),
        get("/private").from("127.0.0.5"),
        get("/private")
            .header("Connection", "upgrade")
            .header("Upgrade", "websocket"),
        get("/private")
            .header("Origin", "https://app.test")
            .header("Access-Control-Request-Method", "GET"),
        Request::new("DELETE", "/items/7"),
        post("/items/7?_method=delete", ""),
        post("/items/7", "").header("X-HTTP-Method-Override", "DELETE"),
        form("_method=DELETE"),
        form("_method=DELETE").from("127.0.0.5"),
        form(&format!("a={}&_method=DELETE", "a".repeat(40_000))),
    ]);
    for request in &requests {
        let response = site.send(request);
        assert_eq!(response.status, 401, "{}", request.line);
        assert_has(response.header("www-authenticate").unwrap(), "Bearer");
    }
    let over_http2 = [
        "curl",
        "-s",
        "--http2-prior-knowledge",
        "-w",
        "%{http_code}",
        "-o",
        "/dev/null",
    ];
    assert_eq!(output(tool(&over_http2).arg(site.url("/private/a"))), "401");
    assert!(site.upstream.take().is_empty());

    for request in [get("/private/a").bearer("bob"), get("/public"), form("a=1")] {
        assert_eq!(site.send(&request).status, 200, "{}", request.line);
    }
}

#[test]
fn an_open_route_is_no_way_into_what_is_guarded_by_default() {
    let openings = "{ paths = '/public/**', require_credential = false },
                    { paths = '/items/*', methods = 'POST', require_credential = false }";
    for catch_all in ["", "{ paths = '/**' }"] {
        let site = Site::start(&format!(
            "defaults.require_credential = true\nroutes = [{openings}, {catch_all}]"
        ));
        let form = |body: &str| {
            post("/items/7", body).header("Content-Type", "application/x-www-form-urlencoded")
        };
        let requests = [
            get("/other"),
            get("/public/../other"),
            get("/other/../public/a"),
            get("/public/..%2Fother"),
            get("/public/..;/other"),
            get("/public/..\\other"),
            post("/items/7?_method=DELETE", ""),
            form("_method=delete"),
            form("_method=GET"),
        ];
        for request in requests {
            assert_eq!(
                site.send(&request).status,
                401,
                "{} before {catch_all}",
                request.line
            );
            assert!(site.upstream.take().is_empty());
            assert_eq!(site.send(&request.bearer("bob")).status, 200);
            site.upstream.take();
        }
        for request in [get("/public/a.json"), get("/public/a%2Fb"), form("a=1")] {
            assert_eq!(site.send(&request).status, 200, "{}", request.line);
        }
    }
}

#[test]
fn a_preflight_is_answered_by_tidegate_and_only_for_listed_origins() {
    let site = Site::start(PRIVATE);
    let preflight = |origin| {
        let request = Request::new("OPTIONS", "/private/a").header("Origin", origin);
        site.send(
            &request
                .header("Access-Control-Request-Method", "PUT")
                .header("Access-Control-Request-Headers", "authorization"),
        )
    };
    let allowed = preflight("https://app.test");
    assert_eq!(allowed.status, 200);
    assert_eq!(
        allowed.header("access-control-allow-origin"),
        Some("https://app.test")
    );
    assert_eq!(
        allowed.header("access-control-allow-headers"),
        Some("authorization")
    );
    assert_eq!(
        preflight("https://other.test").header("access-control-allow-origin"),
        None
    );
    assert!(site.upstream.take().is_empty());
}

#[test]
fn guessing_is_limited_by_address_and_spends_nothing_that_others_share() {
    let site = Site::start(
        "server.limits = 'everyone'
         limits.everyone = { rate = '4/h', per = [] }
         limits.shared = { rate = '20/h', per = [] }
         limits.own = { rate = '100/h', per = 'key', anonymous = '3/h' }
         routes = [{ paths = '/**', require_credential = true, limits = ['shared', 'own'], cost = 2 }]",
    );
    assert_eq!(
        site.statuses(&get("/").bearer("guess"), 4),
        [401, 401, 401, 429]
    );
    assert_eq!(site.passes(&get("/").bearer("bob"), 5), 4);
    assert_eq!(site.ask_json(&["inspect", "shared"])["remaining"], 12);
    assert_eq!(
        site.metric("requests_total{route=\"/**\",outcome=\"unauthorized\"}"),
        3
    );
}

#[test]
fn an_outage_of_the_identity_server_or_the_store_lets_no_stranger_through() {
    let down = free_port();
    let site = Site::start(&format!(
        "credentials.introspect.url = 'http://127.0.0.1:{down}/'
         store = {{ url = 'redis://127.0.0.1:{down}', on_failure = 'allow' }}
         {}require_credential = true",
        one_limit("rate = '9/h'")
    ));
    assert_eq!(
        [
            site.get("/").status,
            site.send(&get("/").bearer("a-token")).status
        ],
        [401, 503]
    );
    assert!(site.upstream.take().is_empty());
}

#[test]
fn a_reload_guards_a_request_whose_body_is_still_arriving() {
    let file = |is_required| {
        format!("routes = [{{ paths = '/mcp', mcp = {{}}, require_credential = {is_required} }}]")
    };
    let site = Site::start(&file(false));
    let mut client = site.begin_body(post("/mcp", crate::mcp::CALL));
    site.reload(&file(true));
    let response = client.write(crate::mcp::CALL).response();
    assert_eq!(response.status, 401);
    assert_has(
        response.header("www-authenticate").unwrap(),
        "resource_metadata=\"http://localhost/.well-known/oauth-protected-resource/mcp\"",
    );
    assert!(site.upstream.take().is_empty());
}

#[test]
fn a_reply_can_stand_for_the_401_and_have_headers() {
    let site = Site::start(
        "replies.sign-in = { headers = { X-Docs = 'https://example.com/keys' }, body = '{\"id\":\"${path}\"}' }
         routes = [{ paths = '/**', require_credential = true, unauthorized = 'sign-in' }]",
    );
    let response = site.get("/a");
    assert_eq!(
        (response.status, response.text().as_str()),
        (401, r#"{"id":"/a"}"#)
    );
    assert_eq!(response.header("x-docs"), Some("https://example.com/keys"));
    assert!(response.header("www-authenticate").is_some());
}

#[test]
fn the_upstream_gets_its_secret_and_the_true_identity_and_no_credential_of_the_caller() {
    let site = with_secret("routes = [{ paths = '/v1/**', require_credential = true }]");
    let request = get("/v1/a?key=bob&page=2")
        .bearer("bob")
        .header("X-Api-Key", "bob")
        .header("Cookie", "theme=dark; session=bob")
        .header("X-Account", "ann")
        .header("X_Account", "ann")
        .header("X.Account", "ann")
        .header("x_plan", "pro")
        .header("Connection", "X-Account");
    assert_eq!(site.send(&request).status, 200);
    let seen = site.upstream.last();
    assert_eq!(seen.target(), "/v1/a?page=2");
    assert_eq!(seen.all("authorization"), [format!("Bearer {SECRET}")]);
    assert_eq!(
        [seen.all("x-account"), seen.all("cookie")],
        [["bob"], ["theme=dark"]]
    );
    for name in ["x-api-key", "x_account", "x.account", "x-plan", "x_plan"] {
        assert_eq!(seen.header(name), None, "{name}");
    }
}

#[test]
fn a_secret_reaches_no_caller_and_no_log() {
    let mut site = with_secret("routes = [{ paths = '/v1/**', require_credential = true }]");
    let requests = [
        Request::new("TRACE", "/v1/a"),
        post("/v1/a", "").header("X-HTTP-Method-Override", "TRACE"),
        get("/other"),
        get("/v1/..%2Fother"),
    ];
    assert_eq!(
        requests.map(|request| site.send(&request.bearer("bob")).status),
        [405, 405, 404, 400]
    );
    assert!(site.upstream.take().is_empty());
    site.upstream.stop();
    let mut shown = site.send(&get("/v1/a").bearer("bob")).text();
    shown += &site.ask(&["top", "--json"]);
    shown +=
        &output(&mut site.command(&["explain", "--json", "GET", "/v1/a", "-H", "X-Api-Key: bob"]));
    site.stop();
    assert!(!(shown + &site.process().log()).contains(SECRET));
}

#[test]
fn check_refuses_a_file_that_would_leave_a_way_in() {
    let secret = "upstreams.default.headers.Authorization = 'Bearer sk-1'";
    let cases = [
        (
            "upstreams.default.headers.X-Api-Key = 'sk-1:${account}'\nroutes = [{ paths = '/**' }]"
                .into(),
            "require_credential = true or false",
        ),
        (
            format!("{secret}\nroutes = [{{ paths = '/**' }}]"),
            "require_credential = true or false",
        ),
        (
            format!(
                "{secret}\nroutes = [{{ paths = '/**', require_credential = false, trust_upstream = true }}]"
            ),
            "remove `trust_upstream`",
        ),
        (
            "routes = [{ paths = '/**', require_credential = true, trust_upstream = true }]".into(),
            "remove one",
        ),
        (
            "routes = [{ paths = '/**', require_credential = true, accept = 'text/html' }]".into(),
            "another `Accept`",
        ),
        (
            one_limit("rate = '1/s'\nper = 'query:user'"),
            "could mint allowances",
        ),
    ];
    for (file, remedy) in cases {
        let site = Site::prepare(Upstream::start(), &file, &[]);
        let errors = site.command(&["check"]).output().unwrap().stderr;
        assert_has(&String::from_utf8_lossy(&errors), remedy);
    }
}
