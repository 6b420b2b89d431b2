//! `check`: each error with its file, line and remedy; and every shipped file is valid.

use crate::support::*;
use std::path::PathBuf;
use tidegate::config::Policy;

const START: &str = "[[listeners]]\naddress = '127.0.0.1:0'\n[upstreams.default]\nservers = ['http://127.0.0.1:3000']\n";

/// What `check` says of `START` and these lines, which begin at line 5.
fn check(lines: &str, others: &[(&str, &str)]) -> Vec<String> {
    let site = Site::prepare(Upstream::start(), "", others);
    site.write("tidegate.toml", format!("{START}{lines}"));
    let ran = tidegate()
        .args(["check", "-c", "tidegate.toml"])
        .current_dir(site.path(""))
        .output()
        .unwrap();
    assert_eq!(ran.status.success(), ran.stderr.is_empty());
    String::from_utf8(ran.stderr)
        .unwrap()
        .lines()
        .map(Into::into)
        .collect()
}

#[test]
fn all_the_errors_come_at_once_each_with_its_line_and_remedy() {
    assert_eq!(
        check(
            "[limits.api]\nrate = '60/mn'\n[[routes]]\npaths = ['api/**']\nlimits = ['apj']\n",
            &[]
        ),
        [
            "tidegate.toml:6: \"60/mn\": the period must be s, min, h, day, week or month, as in \"60/min\" or \"60/10s\"",
            "tidegate.toml:8: \"api/**\": a path starts with a slash: write \"/api/**\", or \"/**/api/**\" for any depth",
            "tidegate.toml:9: no table under [limits] defines \"apj\": did you mean \"api\"?",
        ]
    );
    let shapes = check(
        "[server]\nthreds = 2\nexpress = 'yes'\n[limits.api]\nrat = '1/s'\nalgorithm = 'smoth'\nper = 'acount'\n[[routes]]\npaths = 5\n",
        &[],
    );
    let remedies = [
        ":6: unknown key `threds`: did you mean `threads`?",
        ":7: `server.express` takes true or false, not text",
        ":9: unknown key `rat`",
        ":10: unknown value `smoth`",
        ":11: \"acount\": did you mean",
        ":13: `routes.paths` takes text in quotes, not a number",
    ];
    assert_eq!(shapes.len(), remedies.len(), "{shapes:#?}");
    shapes
        .iter()
        .zip(remedies)
        .for_each(|(line, remedy)| assert_has(line, remedy));
}

#[test]
fn check_and_the_log_point_out_unused_keys_and_unknown_plans() {
    let site = Site::start(&one_limit("rate = '5/min'"));
    for said in [output(&mut site.command(&["check"])), site.process().log()] {
        [
            "1 route, 1 limit, 5 keys",
            "look at credentials",
            "`plans` has \"pro\"",
        ]
        .iter()
        .for_each(|part| assert_has(&said, part));
    }
    site.configure(&one_limit(
        "rate = '5/min'\nper = 'key'\nplans.pro = '9/min'",
    ));
    assert!(!output(&mut site.command(&["check"])).contains("note"));
}

#[test]
fn each_kind_of_error_names_its_cause() {
    let limit = |keys: &str| one_limit(&format!("rate = '5/min'\n{keys}"));
    let routes = |first: &str, second: &str| format!("[[routes]]\n{first}\n[[routes]]\n{second}");
    let cases = [
        (one_limit("rate = 60"), "a count and a period"),
        (one_limit("rate = '1,000/min'"), "no commas"),
        (one_limit("rate = '0/min'"), "`deny`"),
        (
            one_limit("rate = '1000000000001/min'"),
            "from 1 to 1000000000000",
        ),
        (one_limit("rate = '1/367day'"), "366 days"),
        (one_limit("rate = '9/month'"), "months differ in length"),
        (one_limit("rate = “5/min”"), "straight quotes"),
        ("```toml".into(), "lines of backticks"),
        (limit("burst = 2"), "algorithm = \"smooth\""),
        (limit("algorithm = 'calendar'"), "hour, day, week or month"),
        (
            one_limit("rate = '1/day'\nalgorithm = 'calendar'\ntimezone = 'Paris'"),
            "IANA",
        ),
        (limit("per = 'host'"), "make up hosts"),
        (limit("per = 'header:x-tenant'"), "`trusted_headers`"),
        (limit("anonymous = '1/min'"), "no caller is anonymous"),
        (limit("tools = 'a'"), "[routes.mcp]"),
        (limit("per = 'app'\nban.after = 5"), "get others banned"),
        (limit("ban.for = '1h'"), "after = 50"),
        (
            limit("ban = { after = 5, for = '2h', up_to = '1h' }"),
            "at least that of `for`",
        ),
        ("[bounds]\nmemory = '64KiB'".into(), "at least 4MiB"),
        ("[bounds]\nmin_rate = '1KiB/min'".into(), "\"1KiB/s\""),
        (
            "[bounds]\nmemory_per_address = '8MiB'\n[[routes]]\npaths = '/'\nmcp = {}".into(),
            "at least \"10MiB\"",
        ),
        (limit("shared = true"), "add [store]"),
        (limit("count_status = [40]"), "such as 401"),
        (limit("count_status = 40"), "such as 401"),
        (
            "[server]\ndeny = '192.0.2.7/8'".into(),
            "or \"192.0.0.0/8\" for the range",
        ),
        ("[server]\ndeny = '10.0.0'".into(), ":6: \"10.0.0\""),
        (
            "[server]\ndeny = { file = 'absent.txt' }".into(),
            "absent.txt",
        ),
        (
            "[store]\nurl = 'redis://127.0.0.1:1'\npassword = '${SECRET}'".into(),
            "{ env = ",
        ),
        (limit("") + "cost = 6", "can never fit"),
        (limit("") + "mcp.tool_costs.big = 6", "can never fit"),
        (limit("") + "headers = ['ietf', 'ietf-12']", "keep one"),
        (limit("") + "upstream = 'other'", "add [upstreams.other]"),
        (
            routes("paths = '/api/**'", "paths = ['/api/v1/*', '/API']"),
            "can never match",
        ),
        (
            routes(
                "paths = '/**/*.md'\nhosts = '*.a.example'",
                "paths = '/docs/**.md'\nhosts = 'b.a.example'\nmethods = 'GET'",
            ),
            "can never match",
        ),
        ("[[routes]]\npaths = '/users/:id'".into(), "write {name}"),
        ("[routes]\npaths = '/a'".into(), "double brackets"),
        (
            "[replies.a]\nbody = '{\"id\": ${request_id}}'".into(),
            "does not give JSON",
        ),
        (
            "[replies.a]\nbody = '\"${wait}\"'".into(),
            "no variable \"wait\"",
        ),
        (
            "[server]\ntrusted_proxies = ['10.0.0.0/33']".into(),
            "a range such as",
        ),
        (
            "[credentials]\nkeys_file = 'none.toml'".into(),
            "cannot read it",
        ),
        (
            "[credentials.jwt]\njwks = 'https://id.example/keys'".into(),
            "`issuer` and `audience`",
        ),
        (
            "[store]\nurl = 'redis://a'\npassword = { env = 'NO_SUCH_VARIABLE' }".into(),
            "set this environment variable",
        ),
        (format!("a = {}", "[".repeat(100_000)), "not valid TOML"),
    ];
    for (lines, cause) in cases {
        let errors = check(&lines, &[]);
        assert!(
            errors.len() == 1 && errors[0].contains(cause),
            "{lines:.200} gave {errors:#?}"
        );
    }
    for (first, second) in [
        ("/api/*", "/api/**"),
        ("/a/*/c", "/a/**/c"),
        ("/**/*.md", "/docs/*"),
    ] {
        assert_eq!(
            check(
                &routes(
                    &format!("paths = '{first}'"),
                    &format!("paths = '{second}'")
                ),
                &[]
            ),
            [""; 0]
        );
    }
}

#[track_caller]
fn assert_one_error(lines: &str, others: &[(&str, &str)], cause: &str) {
    let errors = check(lines, others);
    assert!(
        errors.len() == 1 && errors[0].contains(cause),
        "{lines} gave {errors:#?}"
    );
}

#[test]
fn a_word_from_another_tool_gets_the_word_for_it() {
    let limit = |keys: &str| one_limit(&format!("rate = '5/min'\n{keys}"));
    let route = |keys: &str| format!("[[routes]]\npaths = '/a'\n{keys}");
    for (lines, advice) in [
        (limit("per = 'ip'"), "write \"address\""),
        (limit("per = '$binary_remote_addr'"), "write \"address\""),
        (limit("per = 'consumer'"), "write \"account\""),
        (limit("algorithm = 'token_bucket'"), "write \"smooth\""),
        (limit("algorithm = 'sliding-window'"), "write \"smooth\""),
        (limit("dry_run = true"), "shadow = true"),
        (limit("whitelist = []"), "`exempt` under [server]"),
        (limit("limit_by = 'ip'"), "a limit's `per`"),
        (limit("sourceCriterion = {}"), "a limit's `per`"),
        (limit("max_tokens = 5"), "`burst`"),
        (route("backend = 'a'"), "a route's `upstream`"),
        (route("proxy_pass = 'a'"), "a route's `upstream`"),
        ("backend = 'a'".into(), "an upstream's `servers`"),
        ("[backend.a]".into(), "[upstreams.NAME]"),
        ("[bounds]\nmaxconn = 5".into(), "`connections`"),
        (
            "[[routes]]\npaths = '~ ^/api'".into(),
            "not a regular expression",
        ),
        (
            "[[routes]]\npaths = '/a\\.php$'".into(),
            "not a regular expression",
        ),
        ("[[routes]]\npaths = '^~ /img/'".into(), "write \"/img/**\""),
        ("[[routes]]\npaths = '= /a'".into(), "write \"/a\""),
    ] {
        assert_one_error(&lines, &[], advice);
    }
}

#[test]
fn a_wrong_type_a_repeat_or_an_empty_name_names_its_key() {
    let route = |keys: &str| format!("[[routes]]\npaths = '/a'\n{keys}");
    for (lines, cause) in [
        (
            route("cost = { a = 5 }"),
            "`routes.cost` takes a whole number, not a table",
        ),
        (
            route("cost = -1"),
            "`routes.cost` takes a whole number, from 0 up",
        ),
        (route("usage = 'yes'"), "`routes.usage` takes true or false"),
        (route("methods = [1]"), "`routes.methods` takes text"),
        (
            route("mcp.refuse = true"),
            "`routes.mcp.refuse` takes one word",
        ),
        (route("mcp.refuse = { a = 1 }"), "`routes.mcp.refuse`"),
        (
            one_limit("rate = 1.5"),
            "`limits.limit.rate` takes text or a whole number",
        ),
        (route("paths = '/b'"), ":7: `paths` is given twice"),
        ("[server]\n[server]".into(), ":6: `server` is given twice"),
        (route("name = ''"), "`routes.name` is empty"),
        (route("name = ' '"), "`routes.name` is empty"),
        (route("upstream = ''"), "`routes.upstream` is empty"),
        (route("mcp.count = ['']"), "`routes.mcp.count` is empty"),
        (
            route("mcp.tool_costs.'' = 1"),
            "a name under `routes.mcp.tool_costs` is empty",
        ),
        ("[replies.'']".into(), "a name under `replies` is empty"),
        (
            "[limits.'']\nrate = '1/s'".into(),
            "a name under `limits` is empty",
        ),
        (
            one_limit("rate = '1/s'\nplans.'' = '2/s'"),
            "under `limits.limit.plans` is empty",
        ),
        (
            one_limit("rate = '1/s'\noverrides = [{ account = '', rate = '2/s' }]"),
            "account` is empty",
        ),
    ] {
        assert_one_error(&lines, &[], cause);
    }
    let listed = one_limit("rate = '1/s'\noverrides = [{ file = 'deals.json' }]");
    for (json, cause) in [
        (
            r#"[{"account": "a", "rate": "1/s", "burst": {"a": 1}}]"#,
            "`burst` takes a whole number",
        ),
        (
            r#"[{"account": "a", "rate": "1/s", "rate": "2/s"}]"#,
            "`rate` is given twice",
        ),
        (r#"[{"account": "", "rate": "1/s"}]"#, "is empty"),
    ] {
        assert_one_error(&listed, &[("deals.json", json)], cause);
    }
}

#[test]
fn an_empty_list_that_turns_a_limit_off_loads_with_a_note() {
    for (key, note) in [
        (
            "when = { header = 'user-agent', contains = [] }",
            "`contains` is empty",
        ),
        ("count_status = []", "`count_status` is empty"),
    ] {
        let file = START.to_owned() + &one_limit(&format!("rate = '5/min'\n{key}"));
        let site = crate::teams::folder(&[("tidegate.toml", &file)]);
        assert_has(&output(&mut crate::teams::check(&site)), note);
    }
}

#[test]
fn check_notes_what_would_mean_more_in_another_proxy() {
    let notes = |file: &str| {
        let site = crate::teams::folder(&[("tidegate.toml", &format!("{START}{file}"))]);
        let said = output(&mut crate::teams::check(&site));
        said.lines().skip(1).collect::<String>()
    };
    for (paths, note) in [
        ("'/api/v[0-9]+/**'", "is not read as a regular expression"),
        ("'/api/.*'", "is not read as a regular expression"),
        (
            "'/api/'",
            "tidegate.toml:6: \"/api/\" matches that path alone",
        ),
        ("'/'", "write \"/**\""),
    ] {
        assert_has(&notes(&format!("[[routes]]\npaths = {paths}")), note);
    }
    assert_eq!(
        notes("[[routes]]\npaths = ['/api/', '/api/**', '/c++', '/a.*']"),
        ""
    );
    let many: Vec<_> = (0..25).map(|number| format!("/{number}/")).collect();
    assert_has(
        &notes(&format!("[[routes]]\npaths = {many:?}")),
        "15 more paths",
    );
    let plan = |rate: &str| {
        notes(&one_limit(&format!(
            "rate = '10/min'\nplans.pro = '{rate}'"
        )))
    };
    assert_has(
        &plan("1000/h"),
        "different periods, \"10/min\" and \"1000/h\"",
    );
    assert_eq!(plan("100/60s") + &plan("unlimited"), "");
}

#[test]
fn an_error_in_the_keys_file_has_that_files_line_and_repeats_no_secret() {
    let errors = check(
        "[credentials]\nkeys_file = 'own.toml'",
        &[(
            "own.toml",
            "\n[[keys]]\naccount = 'a'\nsha256 = 'the-key-itself'",
        )],
    );
    assert!(
        errors[0].starts_with("own.toml:4: `sha256` takes")
            && !errors[0].contains("the-key-itself"),
        "{errors:?}"
    );
}

#[test]
fn a_file_means_the_same_however_it_was_saved_or_typed() {
    for rate in [
        "60/min",
        "60 / minute",
        "60/MIN",
        " 60 per Minute",
        "60/60s",
        "60r/m",
        "6_0/1\u{a0}min",
    ] {
        let mut site = Site::prepare(Upstream::start(), "", &[]);
        let reply = "cost = 60\nrefusal = 'a'\n[replies.a]\ncontent_type = 'text/plain'\nbody = '''\n${limit}\n${window}'''";
        site.write(
            "tidegate.toml",
            format!(
                "\u{feff}{START}{}{reply}",
                one_limit(&format!("rate = '{rate}'"))
            )
            .replace("http://127.0.0.1:3000", &site.upstream.url())
            .replace('\n', "\r\n"),
        );
        site.launch(tidegate());
        assert_eq!(
            [(); 2].map(|()| site.get("/").text()),
            ["ok", "60\n60"],
            "{rate}"
        );
    }
}

fn files_under(folder: &str, ending: &str) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(repository(folder))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    paths
        .filter(|path| {
            path.extension().is_some_and(|own| own == ending) && !path.ends_with("keys.toml")
        })
        .collect()
}

#[test]
fn every_shipped_file_passes_check_and_the_schema() {
    let site = Site::prepare(Upstream::start(), "limits.a.rat = '1/s'", &[]);
    site.write("schema.json", output(tidegate().arg("schema")));
    site.write(
        "packaged.toml",
        std::fs::read(repository("packaging/tidegate.toml")).unwrap(),
    );
    let files = [
        files_under("conf", "toml"),
        files_under("conf/examples", "toml"),
        vec![site.path("packaged.toml")],
    ]
    .concat();
    for file in &files {
        // A recipe that names a token file or a keys file is checked beside one.
        let text = std::fs::read_to_string(file).unwrap();
        let beside_token = site.path("recipe.toml");
        std::fs::write(&beside_token, &text).unwrap();
        let file = if text.contains("\nadmin_token_file") || text.contains("\nkeys_file") {
            &beside_token
        } else {
            file
        };
        let mut check = tidegate();
        check
            .envs(crate::events::SECRETS)
            .env("PROVIDER_KEY", "sk-1")
            .args(["check", "-c"])
            .arg(file);
        assert_has(&output(&mut check), "is valid");
    }
    let verdicts = output(
        tool(&["schema.mjs"])
            .arg(site.path("schema.json"))
            .args(&files)
            .arg(site.path("tidegate.toml")),
    );
    assert!(
        files.len() >= 10 && verdicts.starts_with(&"valid\n".repeat(files.len())),
        "{verdicts}"
    );
    assert_has(&verdicts, "\"additionalProperty\":\"rat\"");
}

#[test]
fn every_toml_block_in_the_docs_is_valid() {
    let pair = Authority::new().issue("example.com");
    let site = Site::prepare(
        Upstream::start(),
        "",
        &[
            ("fullchain.pem", &pair),
            ("privkey.pem", &pair),
            ("secret.txt", "a"),
            ("deny.txt", ""),
            ("deals.toml", ""),
            ("hook.secret", crate::events::SECRETS[1].1),
        ],
    );
    let records = serde_json::json!({ "192.0.2.0/24": { "asn": 64500, "country": "DE" } });
    crate::networks::write_database(&site, records);
    for name in ["asn.mmdb", "country.mmdb"] {
        std::fs::copy(site.path("a.mmdb"), site.path(name)).unwrap();
    }
    std::fs::create_dir(site.path("teams")).unwrap();
    let mut blocks = 0;
    for page in [files_under("", "md"), files_under("docs", "md")].concat() {
        for block in std::fs::read_to_string(&page)
            .unwrap()
            .split("```toml\n")
            .skip(1)
            .map(|rest| rest.split("```").next().unwrap())
        {
            let is_keys_file = block.starts_with("[[keys]]");
            site.write("keys.toml", if is_keys_file { block } else { "" });
            let checked = Policy::parse(
                &site.path("tidegate.toml"),
                &site.file(if is_keys_file { "" } else { block }),
            );
            checked.unwrap_or_else(|errors| panic!("{}:\n{block}\n{errors}", page.display()));
            blocks += 1;
        }
    }
    assert!(blocks >= 10);
}

#[test]
fn the_reference_names_every_key() {
    let (schema, page) = (
        serde_json::to_value(tidegate::config::schema()).unwrap(),
        std::fs::read_to_string(repository("docs/configuration.md")).unwrap(),
    );
    let tables = schema["definitions"]
        .as_object()
        .unwrap()
        .values()
        .filter_map(|table| table["properties"].as_object());
    let is_named = |key: &str| {
        [format!("{key}`"), format!("{key} ="), format!("{key}]")]
            .iter()
            .any(|form| page.contains(form))
    };
    assert_eq!(
        tables
            .flat_map(|keys| keys.keys())
            .filter(|key| !is_named(key))
            .collect::<Vec<_>>(),
        [""; 0]
    );
}
