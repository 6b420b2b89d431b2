//! Checks from another proxy, and the printed snippets in real nginx, Traefik and Caddy.

use crate::models::logged;
use crate::support::front::Front;
use crate::support::*;
use serde_json::json;

const CALLER: &str = "127.0.0.7";

/// A node, and the proxy in front of it.
struct Pair {
    site: Site,
    front: Front,
}

/// `decide_for` is `None` for a hop.
fn node(decide_for: Option<&str>, file: &str) -> Site {
    let mut file: toml::Table = file.parse().unwrap();
    let mut listener = toml::toml! { address = "" };
    listener["address"] = format!("127.0.0.1:{}", free_port()).into();
    listener.extend(decide_for.map(|proxy| ("decide_for".into(), proxy.into())));
    file.insert("listeners".into(), vec![listener].into());
    let server = file.entry("server").or_insert(toml::Table::new().into());
    server.as_table_mut().unwrap().extend(toml::toml! {
        trusted_proxies = "127.0.0.1"
        access_log = "access.log"
    });
    Site::start(&file.to_string())
}

impl Pair {
    fn edited(proxy: &str, site: Site, edit: impl FnOnce(String) -> String) -> Self {
        let origin = site.upstream.url().replace("http://", "");
        let mut snippet = site.command(&["snippet", proxy, "--site", &origin]);
        let front = Front::start(proxy, &mut snippet, edit, &[]);
        site.upstream.take();
        Self { site, front }
    }

    fn deciding(proxy: &str, file: &str) -> Self {
        Self::edited(proxy, node(Some(proxy), file), |text| text)
    }

    fn send(&self, request: &Request) -> Message {
        let source = request.source.or(CALLER.parse().ok());
        Client::connect(self.front.address, source).send(request)
    }
}

/// How many of 160 parallel requests pass. Each tries to be another caller on another route.
fn passes(pairs: &[Pair], target: &str) -> usize {
    let statuses = at_once(8, |thread| {
        let forged = |number| {
            let request = get(target)
                .header("X-Forwarded-For", format!("192.0.{thread}.{number}"))
                .header("X-Forwarded-Uri", "/free")
                .header("X-Forwarded-Method", "PUT")
                .header("X-Forwarded-Host", "other.example")
                .header("X-Tidegate-Reply", "SFRUUC8xLjEgMjAwIE9LDQoNCg==");
            pairs[thread % pairs.len()].send(&request).status
        };
        (0..20).map(forged).collect::<Vec<_>>()
    })
    .concat();
    assert_eq!(
        count(&statuses, 200) + count(&statuses, 429),
        160,
        "{statuses:?}"
    );
    count(&statuses, 200)
}

fn keeps_the_published_policies(proxy: &str) {
    let redis = Redis::start();
    let shipped = crate::policies::shipped("tidegate.toml");
    for (nodes, store) in [(1, String::new()), (2, redis.table())] {
        let start = |_| Pair::deciding(proxy, &format!("{shipped}\n{store}"));
        let pairs: Vec<_> = (0..nodes).map(start).collect();
        pairs
            .iter()
            .for_each(|pair| pair.site.wait_for_metric("store_up", 1));
        assert_eq!(
            [passes(&pairs, "/ask?q=a"), passes(&pairs, "/api/items")],
            [60, 30]
        );

        let pair = &pairs[0];
        let refused = pair.send(&post("/ask", "{}"));
        assert_eq!(refused.status_and_usage(), (429, 60, 0));
        assert_eq!(
            (refused.number("retry-after"), refused.json()),
            (60, json!({ "error": "rate_limited" }))
        );
        assert_eq!(refused.all("content-type"), ["application/json"]);
        let refused = pair.send(&get("/api/items"));
        assert_eq!(
            refused.json()["error"]["request_id"].as_str(),
            refused.header("matchai-request-id")
        );

        let passed = pair.send(&post("/api/items", "a body").bearer("bob"));
        assert_eq!((passed.status, passed.text()), (200, "ok".into()));
        assert_eq!(pair.site.upstream.last().text(), "a body");
        // Traefik gives a caller no header from a check that has passed.
        if proxy != "traefik" {
            assert_eq!(passed.status_and_usage(), (200, 120, 119));
        }
    }
}

const GUARDED: &str = "
    crawlers.bot = { user_agent = 'a-bot', addresses = '192.0.2.1' }
    replies.no = { status = 410 }
    replies.rules = { status = 200, content_type = 'text/plain', body = 'Rules.' }
    limits.strict = { rate = '1/h', ban = { after = 2, within = '1min', for = '2h' } }
    routes = [
        { paths = '/**', name = 'impostors', when.crawler = 'impostor', reply = 'no' },
        { paths = '/rules', reply = 'rules' },
        { paths = '/private', require_credential = true },
        { paths = '/strict', limits = 'strict' },
    ]";

fn guards_and_names_the_caller(proxy: &str) {
    let pair = Pair::deciding(proxy, GUARDED);
    let stranger = pair.send(&get("/a/../PRIVATE"));
    assert_eq!(
        (stranger.status, stranger.header("www-authenticate")),
        (401, Some("Bearer realm=\"api\""))
    );
    let grpc = post("/private", "").header("Content-Type", "application/grpc");
    assert_eq!(pair.send(&grpc).status, 401);
    assert_eq!(
        pair.send(&get("/").header("User-Agent", "a-bot")).status,
        410
    );
    let rules = pair.send(&get("/rules"));
    assert_eq!(
        (rules.status, rules.text()),
        (if proxy == "nginx" { 200 } else { 403 }, "Rules.".into())
    );
    assert!(pair.site.upstream.take().is_empty());

    let accounts_after = |request: Request| {
        pair.send(&request);
        let seen = pair.site.upstream.take();
        let values = seen.iter().flat_map(|request| {
            [
                request.all("x-tidegate-account"),
                request.all("x_tidegate_account"),
            ]
        });
        values.flatten().collect::<String>()
    };
    let known = get("/private")
        .bearer("bob")
        .header("Connection", "X-Tidegate-Account");
    assert_eq!(accounts_after(known), "bob");
    for name in ["X-Tidegate-Account", "X_Tidegate_Account"] {
        assert_eq!(accounts_after(get("/open").header(name, "ann")), "");
    }
    assert_eq!(
        pair.send(&get("/open").header("Test-Status", 403)).text(),
        "ok"
    );

    let [.., last] = [(); 5].map(|()| pair.send(&get("/strict")));
    assert!(last.number("retry-after") > 3600);
    eventually("the ban in the log", || {
        let is_it = |line: &serde_json::Value| {
            line["banned"] == true && line["path"] == "/strict" && line["address"] == CALLER
        };
        logged(&pair.site, 1).iter().any(is_it).then_some(())
    });
}

fn works_as_a_hop(proxy: &str) {
    let pair = Pair::edited(proxy, node(None, &one_limit("rate = '50/h'")), |text| text);
    assert_eq!(
        pair.send(&get("/").from("127.0.0.8")).status_and_usage(),
        (200, 50, 49)
    );
    assert_eq!(
        pair.site.upstream.last().all("x-forwarded-for"),
        ["127.0.0.8"]
    );
    assert_eq!(passes(&[pair], "/"), 50);
}

/// Uncomments the lines that begin with one of these words.
fn uncomment(text: &str, words: &[&str]) -> String {
    words.iter().fold(text.into(), |text: String, word| {
        text.replace(&format!("# {word}"), word)
    })
}

fn fails_closed_or_open(proxy: &str, open: impl Fn(&str) -> String) {
    for is_open in [false, true] {
        let edit = |text: String| if is_open { open(&text) } else { text };
        let mut pair = Pair::edited(proxy, node(Some(proxy), &one_limit("rate = '9/h'")), edit);
        pair.site.stop();
        let status = pair
            .send(&get("/").header("X-Tidegate-Account", "ann"))
            .status;
        assert_eq!(status / 100, if is_open { 2 } else { 5 });
        let seen = pair.site.upstream.take();
        assert!(
            seen.iter()
                .all(|request| request.all("x-tidegate-account").concat().is_empty())
        );
    }
}

#[test]
fn nginx_runs_on_the_snippets() {
    keeps_the_published_policies("nginx");
    guards_and_names_the_caller("nginx");
    works_as_a_hop("nginx");
    fails_closed_or_open("nginx", |text| uncomment(text, &["error_page"]));
}

#[test]
#[ignore = "`make test-proxies` runs it"]
fn traefik_runs_on_the_snippets() {
    keeps_the_published_policies("traefik");
    guards_and_names_the_caller("traefik");
    works_as_a_hop("traefik");
}

#[test]
#[ignore = "`make test-proxies` runs it"]
fn caddy_runs_on_the_snippets() {
    keeps_the_published_policies("caddy");
    guards_and_names_the_caller("caddy");
    works_as_a_hop("caddy");
    let words = ["to 127", "lb_", "fail_", "http://", "\t", "}"];
    fails_closed_or_open("caddy", |text| {
        uncomment(text, &words).replace("8099", &free_port().to_string())
    });
}

#[test]
fn nginx_charges_once_across_internal_redirects_and_keeps_its_own_403() {
    let more = "rewrite ^/_ /third last;
        location /app { try_files /missing @second; }
        location @second { try_files /missing /third; }
        location /closed { deny all; }
        location / {";
    let edit = |text: String| text.replace("    location / {", more);
    let pair = Pair::edited(
        "nginx",
        node(Some("nginx"), &one_limit("rate = '2/h'")),
        edit,
    );
    let request = get("/app").bearer("bob");
    let responses = [(); 3].map(|()| pair.send(&request).status_and_usage());
    assert_eq!(responses, [(200, 2, 1), (200, 2, 0), (429, 2, 0)]);
    assert_eq!(pair.site.upstream.last().all("x-tidegate-account"), ["bob"]);
    let own = pair.send(&get("/closed").from("127.0.0.8"));
    assert_eq!((own.status, own.header("retry-after")), (403, None));
}

#[test]
fn envoy_s_check_is_the_request_itself_and_only_a_pass_has_the_status_200() {
    let site = node(Some("envoy"), GUARDED);
    let check = |request: Request| site.send(&request.header("X-Forwarded-For", "198.51.100.7"));
    let passed = check(post("/private", "").bearer("bob"));
    assert_eq!(
        (passed.status, passed.header("x-tidegate-account")),
        (200, Some("bob"))
    );
    assert_eq!(
        check(get("/private").header("X-Forwarded-Uri", "/")).status,
        401
    );
    assert_eq!(check(get("/rules")).status, 203);
    assert_eq!(site.get("/").status, 403);
    assert_eq!(
        [(); 2].map(|()| check(get("/strict")).status_and_usage()),
        [(200, 1, 0), (429, 1, 0)]
    );
    assert!(site.upstream.take().is_empty());
    let snippet = output(&mut site.command(&["snippet", "envoy"]));
    assert_has(&snippet, &format!("port_value: {}", site.address().port()));
    assert!(!snippet.contains('%'), "{snippet}");
}

#[test]
fn a_check_that_lacks_a_header_or_comes_from_a_stranger_never_passes() {
    let site = node(Some("traefik"), "server.hosts = 'a'");
    let headers = [
        ("X-Forwarded-For", "192.0.2.1"),
        ("X-Forwarded-Method", "GET"),
        ("X-Forwarded-Uri", "/"),
        ("X-Forwarded-Host", "a"),
    ];
    let without = |missing: &str| {
        let others = headers.iter().filter(|(name, _)| *name != missing);
        others.fold(get("/check"), |check, (name, value)| {
            check.header(name, value)
        })
    };
    assert_eq!(site.send(&without("")).status, 200);
    for (name, _) in headers {
        let reply = site.send(&without(name));
        assert_eq!(reply.status, 500);
        assert_has(&reply.text(), name);
    }
    assert_eq!(
        site.send(&without("").header("X-Forwarded-Uri", "/b"))
            .status,
        500
    );
    let latin_1 = [
        b"GET /check HTTP/1.1\r\nX-Forwarded-Uri: /?q=\xe9".as_slice(),
        &without("X-Forwarded-Uri").bytes()["GET /check HTTP/1.1".len()..],
    ];
    assert_eq!(
        site.connect().write(latin_1.concat()).response().status,
        200
    );
    let stranger = Client::connect(site.address(), CALLER.parse().ok()).try_send(&without(""));
    assert!(stranger.is_err());
}

#[test]
fn a_deciding_file_needs_no_upstream_and_check_names_the_keys_that_cannot_work() {
    let site = Site::prepare(Upstream::start(), "", &[]);
    let check = |rest: &str| {
        let head = "server.trusted_proxies = '127.0.0.1'\nlisteners = [{ address = '127.0.0.1:0', decide_for = 'nginx' }]";
        site.write("tidegate.toml", format!("{head}\n{rest}"));
        let checked = site.command(&["check"]).output().unwrap();
        (
            checked.status.success(),
            String::from_utf8([checked.stdout, checked.stderr].concat()).unwrap(),
        )
    };
    let (is_valid, notes) = check(&(one_limit("rate = '1/s'") + "mcp = {}"));
    assert!(is_valid, "{notes}");
    assert_has(&notes, "`mcp` on the route");
    for (key, value) in [
        ("count_status", "401"),
        ("unit", "'tokens'"),
        ("cost_header", "'x-cost'"),
    ] {
        let (is_valid, errors) = check(&one_limit(&format!("rate = '1/s'\n{key} = {value}")));
        assert!(!is_valid);
        assert_has(&errors, &format!("`{key}` on the limit"));
    }
}

#[test]
fn a_held_check_that_a_shutdown_ends_gets_503() {
    let file = format!(
        "server.shutdown.grace = '100ms'\n{}delay = '4min'",
        one_limit("rate = '1/min'")
    );
    let mut site = node(Some("traefik"), &file);
    let check = get("/")
        .header("X-Forwarded-Method", "GET")
        .header("X-Forwarded-Host", "localhost")
        .header("X-Forwarded-Uri", "/a")
        .header("X-Forwarded-For", CALLER);
    let mut client = site.connect();
    assert_eq!(client.send(&check).status, 200);
    client.write(check.bytes());
    site.stop();
    assert_eq!(client.response().status, 503);
}
