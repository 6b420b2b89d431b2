//! A configuration in several files and for several environments: `include` and `{ env = "NAME" }`.

use crate::support::*;
use std::io::Write;
use std::process::Command;

pub const START: &str = "listeners = [{ address = '127.0.0.1:0' }]
upstreams.default.servers = 'http://127.0.0.1:3000'
";

/// A directory with these files, as they are written.
pub fn folder(files: &[(&str, &str)]) -> Site {
    let site = Site::prepare(Upstream::start(), "", &[]);
    std::fs::create_dir(site.path("teams")).unwrap();
    for (name, text) in files {
        site.write(name, text);
    }
    site
}

/// `check` in the site's directory, so that it prints short paths.
pub fn check(site: &Site) -> Command {
    let mut command = tidegate();
    command.args(["check", "-c", "tidegate.toml"]);
    command.current_dir(site.path(""));
    command
}

/// The lines of standard error, of a command that must fail.
#[track_caller]
pub fn errors(command: &mut Command) -> Vec<String> {
    let ran = command.output().unwrap();
    assert_eq!(ran.status.code(), Some(1), "{ran:?}");
    let text = String::from_utf8(ran.stderr).unwrap();
    text.lines().map(Into::into).collect()
}

fn team(name: &str, rate: &str) -> String {
    format!(
        "[limits.{name}]\nrate = '{rate}'\n[[routes]]\nname = '{name}'\npaths = '/{name}/**'\nlimits = '{name}'\n"
    )
}

fn limit_at(site: &Site, path: &str) -> Option<String> {
    site.get(path).header("ratelimit-limit").map(Into::into)
}

/// Twelve routes, with a test of each.
fn large_team(name: &str) -> String {
    let variable = name.to_uppercase();
    let mut text = format!(
        "[upstreams.{name}]
         servers = {{ env = '{variable}_SERVERS' }}
         [limits.{name}]
         rate = {{ env = '{variable}_RATE', default = '120/min' }}
         shadow = {{ env = 'DRY_RUN', default = false }}\n"
    );
    for number in 1..=12 {
        text += &format!(
            "[[routes]]
             name = '{name}-{number}'
             paths = '/{name}/{number}/**'
             hosts = {{ env = 'HOSTS' }}
             upstream = '{name}'
             limits = '{name}'
             cost = {number}
             [[tests]]
             request = 'GET /{name}/{number}/items'
             headers.Host = {{ env = 'TEST_HOST' }}
             route = '{name}-{number}'
             upstream = '{name}'\n"
        );
    }
    text
}

#[test]
fn sixty_routes_of_five_teams_serve_staging_and_production_from_the_same_files() {
    let names = ["ads", "billing", "maps", "search", "users"];
    let mut site = folder(&[]);
    site.configure("include = 'teams/*.toml'\nserver.threads = { env = 'THREADS' }");
    for name in names {
        site.write(&format!("teams/{name}.toml"), large_team(name));
    }
    let staging = [
        ("HOSTS", "staging.test"),
        ("THREADS", "1"),
        ("ADS_RATE", ""),
        ("DRY_RUN", "true"),
    ];
    let production = [
        ("HOSTS", r#"["www.test", "api.test"]"#),
        ("THREADS", "2\n"),
        ("MAPS_RATE", "24/h"),
    ];
    for (variables, host, passes) in [
        (&staging[..], "staging.test", 12),
        (&production[..], "api.test", 2),
    ] {
        let upstreams = names.map(|_| Upstream::start());
        let with_variables = |mut command: Command| {
            command.envs(variables.iter().copied());
            for (name, upstream) in names.iter().zip(&upstreams) {
                command.env(format!("{}_SERVERS", name.to_uppercase()), upstream.url());
            }
            command
        };
        let said = output(with_variables(check(&site)).env("TEST_HOST", host));
        assert_has(&said, "60 routes, 5 limits, 5 keys; 60 tests passed");

        // The service has no `TEST_HOST`, and the operator's shell has no variable at all.
        site.launch(with_variables(tidegate()));
        let request = get("/maps/12/tiles").header("Host", host);
        assert_eq!(site.passes(&request, 12), passes);
        assert_eq!(upstreams[2].take().len(), passes);
        assert_has(&site.ask(&["top"]), "maps-12");
    }
}

#[test]
fn the_shipped_example_passes_its_tests_and_fits_the_schema() {
    let example = |name: &str| repository("conf/examples/teams").join(name);
    let said = output(
        tidegate()
            .args(["check", "-c"])
            .arg(example("tidegate.toml")),
    );
    assert!(said.ends_with("; 7 tests passed\n"), "{said}");

    let site = folder(&[
        ("schema.json", &output(tidegate().arg("schema"))),
        (
            "good.toml",
            "server = { threads.env = 'A', watch = { env = 'B', default = true }, deny = [{ env = 'C' }] }
             limits.a = { algorithm.env = 'D', plans = { env = '1/s', pro.env = 'E' } }
             store = { url.env = 'F', password = { env = 'G', default = '' } }",
        ),
        ("bad.toml", "server.threads = { env = 'A', defualt = 1 }"),
    ]);
    let verdicts = output(
        tool(&["schema.mjs"])
            .arg(site.path("schema.json"))
            .args(["tidegate.toml", "teams/accounts.toml", "teams/search.toml"].map(example))
            .args(["good.toml", "bad.toml"].map(|name| site.path(name))),
    );
    assert!(verdicts.starts_with(&"valid\n".repeat(4)), "{verdicts}");
    assert_has(&verdicts, "\"additionalProperty\":\"defualt\"");
}

#[test]
fn an_error_names_the_included_file_and_a_clash_names_both_places() {
    let site = folder(&[
        (
            "tidegate.toml",
            &format!("include = 'teams/*.toml'\n{START}"),
        ),
        ("teams/a.toml", &team("a", "1/s")),
        ("teams/b.toml", &format!("\n{}", team("a", "2/s"))),
        ("teams/c.toml", &team("c", "1/mn")),
    ]);
    let said = errors(&mut check(&site));
    let expected = [
        "teams/b.toml:2: the limit \"a\" is also defined at teams/a.toml:1",
        "teams/b.toml:4: the route \"a\" can never match, since \"a\" at teams/a.toml:3",
        "teams/b.toml:5: the name \"a\" is taken by the route at teams/a.toml:4",
        "teams/c.toml:2: \"1/mn\"",
    ];
    assert_eq!(said.len(), expected.len(), "{said:#?}");
    for (line, start) in said.iter().zip(expected) {
        assert!(line.starts_with(start), "{line}");
    }

    site.write("teams/b.toml", "[server]\nthreads = 1");
    site.write("teams/c.toml", "\n\nroutes = [");
    let said = errors(&mut check(&site));
    assert_has(&said[0], "teams/b.toml:1: unknown key `server`");
    assert_has(&said[1], "teams/c.toml:3: this is not valid TOML");

    for (pattern, cause) in [
        ("team/*.toml", "cannot read it"),
        ("absent.toml", "cannot read it"),
        ("teams", "add /*.toml"),
        ("teams/**.toml", "the only wildcard"),
    ] {
        site.write("tidegate.toml", format!("include = '{pattern}'\n{START}"));
        assert_has(&errors(&mut check(&site))[0], cause);
    }
}

#[test]
fn a_path_in_an_included_file_is_relative_to_it_and_its_routes_come_first() {
    let own =
        "[[routes]]\nname = 'office'\npaths = '/**'\nwhen.addresses = { file = 'office.txt' }";
    let site = folder(&[
        ("teams/b.toml", &team("b", "7/min")),
        (
            "teams/a.toml",
            &format!("\u{feff}{own}").replace('\n', "\r\n"),
        ),
        ("teams/office.txt", "127.0.0.9"),
    ]);
    site.configure(&format!(
        "include = 'teams/*'\n{}",
        one_limit("rate = '9/min'")
    ));
    let site = site.started();
    assert_eq!(limit_at(&site, "/b").unwrap(), "7");
    assert_eq!(limit_at(&site, "/").unwrap(), "9");
    let from_office = site.send(&get("/b").from("127.0.0.9"));
    assert_eq!(from_office.header("ratelimit-limit"), None);
}

#[test]
fn an_included_file_applies_when_it_appears_is_edited_or_goes() {
    let site = folder(&[]);
    site.configure("include = 'teams/*.toml'");
    let site = site.started();
    site.process().wait_for("matches no file");

    // A file that is still being written is not applied.
    let mut file = std::fs::File::create(site.path("teams/a.toml")).unwrap();
    file.write_all(team("a", "5/min").as_bytes()).unwrap();
    for copy in [".a.toml", ".#a.toml", "a.toml~", "a.toml.swp", "#a.toml#"] {
        site.write(&format!("teams/{copy}"), "not TOML");
    }
    sleep(1200);
    assert_eq!(limit_at(&site, "/a"), None);
    assert!(site.after(|| drop(file)));
    assert_eq!(limit_at(&site, "/a").unwrap(), "5");

    assert!(!site.after(|| site.write("teams/a.toml", team("a", "6/mn"))));
    site.process().wait_for("teams/a.toml:2: ");
    assert!(site.after(|| site.write("teams/a.toml", team("a", "6/min"))));
    assert_eq!(site.get("/a").status_and_usage(), (200, 6, 4));

    assert!(site.after(|| site.write("teams/b.toml", "")));
    site.process().wait_for("b.toml\" is empty");

    assert!(site.after(|| std::fs::remove_file(site.path("teams/a.toml")).unwrap()));
    assert_eq!(limit_at(&site, "/a"), None);
}

#[test]
fn env_is_still_a_name_where_a_name_belongs_and_means_nothing_in_a_list() {
    let file = "[upstreams.default]\nheaders = { env = 'staging' }\n".to_owned()
        + &one_limit("rate = '5/min'\nper = 'key'\nplans = { env = '8/min' }");
    let keys = keys_file(&[("a", "account = 'a'\nplan = 'env'")]);
    let site = Site::prepare(Upstream::start(), &file, &[("keys.toml", &keys)]).started();
    assert_eq!(
        site.send(&get("/").bearer("a")).status_and_usage(),
        (200, 8, 7)
    );
    assert_eq!(site.upstream.last().header("env"), Some("staging"));

    site.write(
        "keys.toml",
        keys_file(&[("a", "account = { env = 'PATH' }")]),
    );
    assert_has(&errors(&mut check(&site))[0], "`keys.account` takes text");
}

#[test]
fn an_error_about_a_variable_names_it_and_never_shows_its_value() {
    let cases = [
        (
            "server.threads.env = 'X'",
            "`server.threads` takes a whole number, not text (the value comes from $X)",
        ),
        ("limits.a.rate.env = 'X'", "$X: "),
        (
            "limits.a = { rate = '1/s', algorithm.env = 'X' }",
            "unknown value $X",
        ),
        (
            "routes = [{ paths = [{ env = 'X' }] }]",
            "$X: a path starts with a slash",
        ),
        (
            "routes = [{ paths = '/a', limits.env = 'X' }]",
            "defines $X",
        ),
        (
            "routes = [{ paths = '/a', name.env = 'EMPTY' }]",
            "`routes.name` is empty",
        ),
        ("store.url.env = 'UNSET'", "$UNSET is not set"),
        (
            "store.url = { env = 'X', defualt = 'a' }",
            "default = VALUE",
        ),
        ("store.url.env = 'open-sesame'", "is not set"),
        (
            "store = { url = 'redis://a', password.env = 'open-sesame' }",
            "is not set",
        ),
        (
            "store = { url = 'redis://a', password.file = 'open-sesame' }",
            "cannot read it",
        ),
    ];
    let site = folder(&[]);
    for (line, cause) in cases {
        site.write("tidegate.toml", format!("{START}{line}"));
        let said = errors(check(&site).env("X", "open-sesame").env("EMPTY", ""));
        assert_eq!(said.len(), 1, "{said:#?}");
        assert!(said[0].starts_with("tidegate.toml:3: "), "{said:?}");
        assert_has(&said[0], cause);
        assert!(!said[0].contains("sesame"), "{said:?}");
    }
}

#[test]
fn without_secrets_check_still_finds_every_other_error() {
    let file = "
        server = { admin = '127.0.0.1:0', admin_token_file = 'absent', threads.env = 'THREADS' }
        listeners = [{ address.env = 'LISTEN', tls = [{ cert = 'absent', key = 'absent' }] }]
        store = { url.env = 'REDIS_URL', password.file = 'absent' }
        events = { url.env = 'HOOK_URL', secret.env = 'HOOK_SECRET' }
        credentials.keys_file = 'absent'
        credentials.jwt = { jwks.env = 'JWKS', issuer.env = 'ISSUER', audience = 'api' }
        upstreams.default = { servers.env = 'SERVERS', headers.Authorization.env = 'PROVIDER_KEY' }
        limits.api = { rate = '3/min', per = 'account' }
        routes = [{ paths = '/**', limits = 'api', require_credential = true }]
        tests = [
            { request = 'GET /', caller.account = 'ann', passes = 3 },
            { request = 'GET /', headers.Test.env = 'TEST_HEADER', passes = 3 },
            { request = 'GET /', headers.Authorization = 'Bearer a-key', passes = 3 },
        ]";
    let site = folder(&[("tidegate.toml", file)]);
    assert_eq!(errors(&mut check(&site)).len(), 15);
    let said = output(check(&site).arg("--no-secrets"));
    for part in [
        "1 test passed",
        "tidegate.toml:4: $REDIS_URL is not set, so its value is not checked",
        "tidegate.toml:13: this test is not run",
        "tidegate.toml:14: this test is not run",
    ] {
        assert_has(&said, part);
    }
    assert!(!said.contains("unset"), "{said}");

    site.write(
        "tidegate.toml",
        file.replace(", require_credential = true", ""),
    );
    let said = errors(check(&site).arg("--no-secrets"));
    assert_eq!(said.len(), 1);
    assert_has(&said[0], "say who may use it");
}

#[test]
fn an_operators_command_needs_only_the_variable_of_the_admin_address() {
    let site = Site::start("");
    let file =
        site.file("include = 'absent.toml'\nserver.admin.env = 'ADMIN'\nstore.url.env = 'UNSET'");
    site.write("other.toml", file);
    let mut top = tidegate();
    top.args(["top", "--json", "-c"])
        .arg(site.path("other.toml"));
    assert_has(&errors(&mut top)[0], "$ADMIN is not set");
    assert_has(
        &output(top.env("ADMIN", site.admin_address().to_string())),
        "routes",
    );
}
