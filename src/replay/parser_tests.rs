//! Lines of every format, and what is read from them.

use super::*;
use serde_json::json;

const COMMON: &str = r#"- - [02/Jan/2027:10:00:00 +0100] "GET /x?q HTTP/1.1" 404 0 "-" "bot 1""#;
/// What [`read`] gives for a line that has no host, and for one that has.
const REQUEST: &str = "203.0.113.5 GET /x  404 bot 1";
const HOSTED: &str = "203.0.113.5 GET /x a.test 404 bot 1";

fn parser(trusted: &str, format: Option<&str>) -> Parser {
    let file = format!(
        "server.trusted_proxies = [{trusted}]
         listeners = [{{ address = '127.0.0.1:0' }}]
         upstreams.default.servers = 'http://a'
         limits.a = {{ rate = '1/s', when.header = 'user-agent' }}
         routes = [{{ paths = '/**', limits = 'a' }}]"
    );
    let policy = Policy::parse("".as_ref(), &file).unwrap();
    Parser::new(&policy, format.map(|text| LogFormat::parse(text).unwrap()))
}

/// The caller, method, path, host, status and User-Agent. Every request begins in the same second.
fn read(parser: &mut Parser, text: &str) -> Result<String, LineError> {
    let line = parser.parse(text)?;
    assert_eq!(line.time.unix_seconds(), 1_798_880_400, "{text}");
    let mut headers = line.details.iter().flat_map(|details| &details.headers);
    let agent = headers.find(|(name, _)| name.eq_ignore_ascii_case("user-agent"));
    let agent = agent.map_or("-", |(_, value)| value);
    let request = line.request().join(" ");
    Ok(format!(
        "{} {request} {} {agent}",
        line.address, line.status
    ))
}

fn samples() -> Vec<(String, &'static str)> {
    let aws =
        r#"10.0.0.9:80 0.001 3.0 0.0 404 - 30 90 "GET http://a.test/x?q HTTP/1.1" "bot 1" - -"#;
    let alb = r#"arn:tg "Root=1-a" "-" "-" 0 2027-01-02T09:00:00.1Z "forward" "-" "-""#;
    let haproxy = "[02/Jan/2027:09:00:00.250] web~ app/one 0/0/1/2/3";
    let envoy = r#"[2027-01-02T09:00:00.250Z] "GET /x?q HTTP/2" 404 NR"#;
    let caddy = r#""request":{"remote_ip":"203.0.113.5","method":"GET","host":"a.test","uri":"/x?q","headers":{"User-Agent":["bot 1"]}},"status":404"#;
    let traefik = json!({
        "ClientAddr": "10.0.0.1:5", "ClientHost": "203.0.113.5", "DownstreamStatus": 404,
        "RequestHost": "a.test", "RequestMethod": "GET", "RequestPath": "/x?q",
        "StartUTC": "2027-01-02T09:00:00.1Z", "time": "2027-01-02T09:00:09Z",
        "level": "info", "msg": "", "request_User-Agent": "bot 1",
    });
    let own = json!({
        "time": "2027-01-02T09:00:00.1Z", "address": "203.0.113.5", "method": "GET",
        "host": "a.test", "path": "/x", "status": 404, "headers": { "user-agent": "bot 1" },
    });
    vec![
        (format!("203.0.113.5 {COMMON}"), REQUEST),
        (format!("a.test 203.0.113.5 {COMMON}"), HOSTED),
        (
            format!(r#"203.0.113.5 {COMMON} 7 "web@file" "http://10.0.0.9" 3ms"#),
            REQUEST,
        ),
        (
            format!("203.0.113.5 {}", COMMON.replace("- - ", "- a [b] c ")),
            REQUEST,
        ),
        (
            format!(
                "::1 {}",
                COMMON.replace("404", "-").replace("t 1", r#"t \"\x22"#)
            ),
            r#"::1 GET /x  0 bot """#,
        ),
        (
            format!("h2 2027-01-02T09:00:03.1Z app/lb/1 203.0.113.5:4000 {aws} {alb}"),
            HOSTED,
        ),
        (
            format!("h2 2027-01-02T09:00:03.1Z app/lb/1 2001:db8::1:2:4000 {aws} {alb}"),
            "2001:db8::1:2 GET /x a.test 404 bot 1",
        ),
        (
            format!("2027-01-02T09:00:00.1Z lb 203.0.113.5:4000 {aws}"),
            HOSTED,
        ),
        (
            format!(
                r#"203.0.113.5:4000 {haproxy} 404 9 - - ---- 1/1/0/0/0 0/0 {{a b|c}} "GET /x HTTP/1.1""#
            ),
            "203.0.113.5 GET /x  404 -",
        ),
        (
            format!(
                r#"2001:db8::1:4000 {haproxy} -1 0 - - CD-- 1/1/0/0/0 0/0 "GET https://a.test/cut"#
            ),
            "2001:db8::1 GET /cut a.test 0 -",
        ),
        (
            format!(r#"{envoy} 0 0 1 - "203.0.113.5" "bot 1" "id" "a.test" "-""#),
            HOSTED,
        ),
        (
            format!(r#"{envoy} 0 0 1 - "203.0.113.5" "a"b\" "id" "a.test" "-""#),
            r#"203.0.113.5 GET /x a.test 404 a"b\"#,
        ),
        (
            format!(
                r#"{envoy} route_not_found - "-" 0 0 1 - "-" "bot 1" "id" "a.test" "-" - - 10.0.0.9:80 203.0.113.5:4000 - -"#
            ),
            HOSTED,
        ),
        (
            format!(r#"{{"ts":1798880403.5,"duration":3.25,{caddy}}}"#),
            HOSTED,
        ),
        (
            format!(r#"{{"ts":"2027/01/02 09:01:01","duration":"1m1.5s",{caddy}}}"#),
            HOSTED,
        ),
        (
            format!("2027/01/02 09:00:00.100\tINFO\thttp.log.access\thandled request\t{{{caddy}}}"),
            HOSTED,
        ),
        (traefik.to_string(), HOSTED),
        (own.to_string(), HOSTED),
    ]
}

/// The line inside each wrapper.
fn wrapped(line: &str) -> Vec<String> {
    let prefixes = [
        "web-1  | ",
        "\x1b[36mweb-1  |\x1b[0m ",
        "web-1  | 2027-01-03T00:00:00.000000001Z ",
        "2027-01-03T00:00:00.000000001Z ",
        "2027-01-03T00:00:00.000000001Z stdout F ",
        "[pod/web-1/proxy] ",
        "Jan  3 00:00:00 10.0.0.9 proxy[7]: ",
        "<134>Jan  3 00:00:00 proxy[7]: ",
        "2027-01-03T00:00:00+00:00 10.0.0.9 proxy: ",
        "<134>1 2027-01-03T00:00:00Z - proxy 7 - - ",
        "<134>1 2027-01-03T00:00:00Z host proxy 7 - [a b=\"c\"] ",
    ];
    let records = [
        json!({ "log": format!("{line}\n"), "stream": "stdout", "time": "2027-01-03T00:00:00Z" }),
        json!({ "_PID": "7", "MESSAGE": line }),
    ];
    let prefixed = prefixes.map(|prefix| format!("{prefix}{line}"));
    prefixed
        .into_iter()
        .chain(records.map(|record| record.to_string()))
        .collect()
}

#[test]
fn every_format_is_read_in_every_wrapper_whatever_line_came_before() {
    let mut parser = parser("", None);
    for (line, expected) in samples() {
        for text in wrapped(&line).into_iter().chain([line]) {
            for (earlier, _) in samples() {
                parser.parse(&earlier).unwrap();
                assert_eq!(read(&mut parser, &text).as_deref(), Ok(expected), "{text}");
            }
        }
    }
}

#[test]
fn a_line_with_several_addresses_gives_the_right_caller_or_none() {
    let proxies = "'10.0.0.0/24'";
    for (trusted, start, expected) in [
        (proxies, "203.0.113.5, 10.0.0.1", Ok("203.0.113.5")),
        (proxies, "203.0.113.5,10.0.0.2,10.0.0.1", Ok("203.0.113.5")),
        (
            proxies,
            "unknown, 192.0.2.1, 203.0.113.5",
            Ok("203.0.113.5"),
        ),
        (proxies, "a.test 203.0.113.5, 10.0.0.1", Ok("203.0.113.5")),
        (
            proxies,
            "203.0.113.5, 10.9.9.9",
            Err(LineError::AddressList),
        ),
        (
            proxies,
            "203.0.113.5, 10.0.0.1 10.0.0.2",
            Err(LineError::TwoAddresses),
        ),
        ("", "203.0.113.5, 10.0.0.1", Err(LineError::AddressList)),
        (
            "",
            "a.test 203.0.113.5, 192.0.2.1",
            Err(LineError::AddressList),
        ),
        ("", "192.0.2.1:443 203.0.113.5", Ok("203.0.113.5")),
        ("", "192.0.2.1 203.0.113.5", Err(LineError::TwoAddresses)),
        ("", "192.0.2.1 - 203.0.113.5", Err(LineError::TwoAddresses)),
        ("", "192.0.2.1 192.0.2.1", Ok("192.0.2.1")),
        ("", "-", Err(LineError::NoCaller)),
        ("", "crawler.test", Err(LineError::Address)),
    ] {
        let line = parser(trusted, None).parse(&format!("{start} {COMMON}"));
        let caller = line.map(|line| line.address.to_string());
        assert_eq!(caller, expected.map(String::from), "{start}");
    }
}

#[test]
fn the_other_messages_of_servers_are_told_from_unreadable_lines() {
    let request = r#""request":{"remote_ip":"::1","method":"GET","host":"a","uri":"/"}"#;
    let mut parser = parser("", None);
    for line in [
        &format!(r#"{{"level":"error","ts":1.5,"logger":"http.log.error.log0",{request}}}"#),
        &format!(r#"{{"level":"error","ts":1.5,"msg":"connection refused",{request}}}"#),
        r#"{"level":"info","ts":1.5,"logger":"tls","msg":"renewed","status":"valid"}"#,
        r#"{"level":"info","time":"2027-01-02T09:00:00Z","message":"Starting"}"#,
        r#"{"time":"2027-01-02T09:00:00.000Z","address":"::1","route":"unmatched","verdict":"invalid","status":503}"#,
        r#"{"time":"2027-01-02T09:00:00.000Z","address":"::1","route":"unmatched","verdict":"invalid","status":431}"#,
        r#"2027/01/02 09:00:00 [error] 7#7: *1 failed, client: ::1, request: "GET / HTTP/1.1""#,
        "[Sat Jan 02 09:00:00.000001 2027] [mpm_event:notice] [pid 7] resuming",
        "\x1b[90m2027-01-02T09:00:00Z\x1b[0m \x1b[32mINF\x1b[0m Starting",
        "[2027-01-02 09:00:00.000][7][info][main] starting",
        "203.0.113.5:4000 [02/Jan/2027:09:00:00.250] web/1: SSL handshake failure",
        r#"[2027-01-02T09:00:00.250Z] "- - -" 0 - 5 5 1 - "-" "-" "-" "-" "10.0.0.9:5432""#,
        "Jan  2 09:00:00 host systemd[1]: Started the proxy.",
    ] {
        for text in wrapped(line).into_iter().chain([line.into()]) {
            assert_eq!(
                read(&mut parser, &text),
                Err(LineError::OtherMessage),
                "{text}"
            );
        }
    }
}

#[test]
fn an_unreadable_line_has_its_own_cause_in_every_wrapper() {
    let mut parser = parser("", None);
    for (line, cause) in [
        (r#"::1 - - [] "GET / HTTP/1.1" 200 0"#, LineError::Time),
        (
            r#"::1 - - [1970-01-02T00:00:00Z] "\x16\x03 /" 400 0"#,
            LineError::Request,
        ),
        (r#"::1 GET / HTTP/1.1"#, LineError::UnknownFormat),
        (r#"{"ts":1.5,"request":{"#, LineError::Json),
        (
            r#"{"ts":1.5,"request":{"method":"GET"}}"#,
            LineError::Missing("remote_ip"),
        ),
        (
            r#"[2027-01-02T09:00:00Z] "GET / HTTP/2" 200 - 0 0 1 - "-" "a" "b" "c" "d""#,
            LineError::NoCaller,
        ),
    ] {
        for text in wrapped(line).into_iter().chain([line.into()]) {
            assert_eq!(read(&mut parser, &text), Err(cause.clone()), "{text}");
        }
    }
}

#[test]
fn a_log_format_is_followed_where_values_hold_its_separators() {
    for (format, line) in [
        (
            "$time_local $host $http_user_agent $remote_addr:$remote_port $request $status",
            "02/Jan/2027:10:00:00 +0100 a.test bot 1 203.0.113.5:4000 GET /x HTTP/1.1 404",
        ),
        (
            "$upstream_addr $remote_addr $msec $request_time $status $request_method \
             $scheme://$host$uri$is_args$args $http_user_agent",
            "10.0.0.1:80, 10.0.0.2:80 : 10.0.0.3:80 203.0.113.5 1798880403.500 3.250 404 GET \
             https://a.test/x?q bot 1",
        ),
        (
            r"$time_iso8601\t$remote_addr\t${Proxy_Protocol_Addr}\t$http_host\t$request\t$http_user_agent\t$status",
            "2027-01-02T09:00:00+00:00\t10.0.0.1\t203.0.113.5\ta.test\tGET /x HTTP/1.1\tbot 1\t404",
        ),
        (
            r#"{"t":$msec,"for":"$http_x_forwarded_for","r":"$request","h":"$host","s":$status,"a":"$http_user_agent"}"#,
            r#"{"t":1798880400.100,"for":"203.0.113.5","r":"GET /x?\" HTTP/1.1","h":"a.test","s":404,"a":"bot\u00201"}"#,
        ),
    ] {
        let mut parser = parser("", Some(format));
        for text in wrapped(line).into_iter().chain([line.into()]) {
            assert_eq!(read(&mut parser, &text).as_deref(), Ok(HOSTED), "{text}");
        }
    }
}

#[test]
fn a_log_format_is_taken_as_it_is_copied() {
    let bare = r#"$remote_addr - - [$time_local] "$request" $status 0 "-" "$http_user_agent""#;
    let (start, end) = bare.split_at(17);
    let escaped = bare.replace('"', "\\\"");
    for text in [
        format!("{bare}\n"),
        format!("'{start}'\n  '{end}';"),
        format!("\"{escaped}\""),
        format!("main escape=json '{bare}'"),
        format!("\u{feff}# it's ours\r\nlog_format  main  '{start}' # more\r\n\t'{end}';\r\n"),
        format!(
            "http {{ # log_format old '$a';\n log_format a escape=none \"{escaped}\"; gzip on; }}"
        ),
    ] {
        let line = read(
            &mut parser("", Some(&text)),
            &format!("203.0.113.5 {COMMON}"),
        );
        assert_eq!(line.as_deref(), Ok(REQUEST), "{text}");
    }
}

#[test]
fn a_log_format_that_cannot_be_used_says_why() {
    for (text, cause) in [
        (" - [] ", "single quotes"),
        ("$remote_addr $request", "it lacks the time"),
        (
            "$msec $uri",
            "the caller ($remote_addr or $http_x_forwarded_for), and the method",
        ),
        (
            "$remote_addr$msec $request",
            "nothing separates $remote_addr from $msec",
        ),
        ("log_format a '$msec", "a ' is never closed"),
        (
            "log_format a '$msec'; log_format b '$msec';",
            "several formats (a, b)",
        ),
        ("log_format a escape=xml '$msec';", "default, json or none"),
        ("'$msec\n$request'", "line break"),
        (&"$a ".repeat(251), "more than 250"),
    ] {
        let error = LogFormat::parse(text).unwrap_err().to_string();
        assert!(error.contains(cause), "{text}: {error}");
    }
}

#[test]
fn a_line_that_could_be_split_in_countless_ways_is_given_up() {
    let mut parser = parser("", Some("$a $b $c $d $e $f $remote_addr $msec $request"));
    let error = parser.parse(&"x1 ".repeat(100_000)).unwrap_err();
    assert_eq!(error, LineError::Mismatch("` $msec`".into()));
}
