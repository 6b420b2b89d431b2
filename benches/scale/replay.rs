//! How fast `replay` reads each format.

use crate::common::support::*;
use crate::common::*;
use serde_json::{Value, json};
use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Write};
use std::path::Path;

const AGENT: &str = "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 Chrome/131.0.0.0";
const ID: &str = "0c9a51f2-7d3e-4b6a-9f10-5e8d2c47ab36";
const NGINX_TEXT: &str = r#"$host $remote_addr [$time_local] "$request" $status $body_bytes_sent "$http_user_agent" rt=$request_time up=$upstream_addr"#;
const NGINX_JSON: &str = r#"escape=json '{"time":"$msec","ip":"$remote_addr","method":"$request_method","uri":"$request_uri","status":$status,"agent":"$http_user_agent"}'"#;

/// The formats that [`write_log`] has, with the numbers of lines and of callers.
const WRITTEN: [(&str, usize, usize); 5] = [
    ("combined", 1_000_000, 10_000),
    ("combined", 10_000_000, 10_000),
    ("combined", 10_000_000, 5_000_000),
    ("tidegate", 3_000_000, 10_000),
    ("Caddy", 3_000_000, 10_000),
];
/// The formats that [`restate`] has, with their `--log-format`.
const RESTATED: [(&str, Option<&str>); 13] = [
    ("ALB", None),
    ("Classic Load Balancer", None),
    ("Traefik", None),
    ("Traefik JSON", None),
    ("Envoy", None),
    ("Istio", None),
    ("HAProxy", None),
    ("HAProxy in syslog", None),
    ("combined in Docker", None),
    ("combined in Compose", None),
    ("combined in CRI", None),
    ("log_format", Some(NGINX_TEXT)),
    ("log_format in JSON", Some(NGINX_JSON)),
];
const RESTATED_LINES: usize = 2_000_000;

pub fn formats() {
    heading(&[
        "`replay` on conf/tidegate.toml",
        "Million lines a second",
        "Peak MB",
    ]);
    let directory = tempfile::tempdir().unwrap();
    let log = directory.path().join("log");
    for (format, lines, callers) in WRITTEN {
        write_log(&log, format, lines, callers);
        measure(
            &format!("{format}, {lines} lines of {callers} callers"),
            &log,
            None,
            lines,
        );
    }
    let original = directory.path().join("original");
    write_log(&original, "tidegate", RESTATED_LINES, 10_000);
    for (format, log_format) in RESTATED {
        let mut out = BufWriter::new(File::create(&log).unwrap());
        let lines = BufReader::new(File::open(&original).unwrap()).lines();
        for (index, line) in lines.enumerate() {
            let request = serde_json::from_str(&line.unwrap()).unwrap();
            writeln!(out, "{}", restate(format, &request, index)).unwrap();
        }
        out.into_inner().unwrap().sync_all().unwrap();
        let case = format!("{format}, {RESTATED_LINES} lines of 10000 callers");
        measure(&case, &log, log_format, RESTATED_LINES);
    }
}

/// Prints the row for one log, from the median of three runs.
fn measure(case: &str, log: &Path, log_format: Option<&str>, lines: usize) {
    let mut command = tool(&["time", "-f", "%M", binary(), "replay", "--json", "-c"]);
    command.arg(repository("conf/tidegate.toml")).arg(log);
    if let Some(format) = log_format {
        command.args(["--log-format", format]);
    }
    let mut peak_kilobytes = 0;
    let mut run = || {
        let ran = command.output().unwrap();
        let [report, errors] = [&ran.stdout, &ran.stderr].map(|out| String::from_utf8_lossy(out));
        assert!(ran.status.success(), "{case}: {errors}");
        assert_has(&report, &format!("\"requests\": {lines},"));
        peak_kilobytes = errors.lines().last().unwrap().parse::<u64>().unwrap();
    };
    let taken = median((0..3).map(|_| seconds(&mut run)).collect());
    let speed = format!("{:.2}", lines as f64 / taken / 1e6);
    row(&[case, &speed, &(peak_kilobytes / 1000).to_string()]);
}

/// A line of tidegate's own log, in another format.
fn restate(format: &str, logged: &Value, index: usize) -> String {
    let [second, caller, path] =
        ["time", "address", "path"].map(|name| logged[name].as_str().unwrap());
    let millis = index % 500 * 2;
    let second: jiff::Timestamp = second.parse().unwrap();
    let iso = format!("{}.{millis:03}Z", second.strftime("%FT%T"));
    let local = second.strftime("%d/%b/%Y:%T");
    let target = format!("{path}?page={index}");
    let request = format!("\"GET {target} HTTP/1.1\"");
    let combined = || format!(r#"{caller} - - [{local} +0000] {request} 200 512 "-" "{AGENT}""#);
    let haproxy = || {
        format!(
            "{caller}:40000 [{local}.{millis:03}] web~ app/one 0/0/1/2/3 200 512 - - ---- 9/9/1/1/0 0/0 {request}"
        )
    };
    let aws = || {
        format!(
            r#"{caller}:40000 10.0.0.9:80 0.000 0.002 0.000 200 200 300 512 "GET https://api.example.com:443{target} HTTP/1.1" "{AGENT}" TLS_AES_128_GCM_SHA256 TLSv1.3"#
        )
    };
    let envoy =
        || format!(r#"0 512 3 2 "{caller}" "{AGENT}" "{ID}" "api.example.com" "10.0.0.9:80""#);
    match format {
        "ALB" => format!(
            r#"https {iso} app/web/0123456789abcdef {} arn:aws:elasticloadbalancing:eu-west-1:000000000000:targetgroup/web/0123456789abcdef "Root=1-{ID}" "api.example.com" "arn:aws:acm:eu-west-1:000000000000:certificate/{ID}" 0 {iso} "forward" "-" "-" "10.0.0.9:80" "200" "-" "-""#,
            aws()
        ),
        "Classic Load Balancer" => format!("{iso} web {}", aws()),
        "Traefik" => format!(
            r#"{} {index} "web@file" "http://10.0.0.9:80" 3ms"#,
            combined()
        ),
        "Traefik JSON" => format!(
            r#"{{"ClientAddr":"{caller}:40000","ClientHost":"{caller}","ClientPort":"40000","ClientUsername":"-","DownstreamContentSize":512,"DownstreamStatus":200,"Duration":3000000,"OriginContentSize":512,"OriginDuration":2900000,"OriginStatus":200,"Overhead":100000,"RequestAddr":"api.example.com","RequestContentSize":0,"RequestCount":{index},"RequestHost":"api.example.com","RequestMethod":"GET","RequestPath":"{target}","RequestPort":"-","RequestProtocol":"HTTP/1.1","RequestScheme":"http","RetryAttempts":0,"RouterName":"web@file","ServiceAddr":"10.0.0.9:80","ServiceName":"app@file","ServiceURL":"http://10.0.0.9:80","StartLocal":"{iso}","StartUTC":"{iso}","entryPointName":"web","level":"info","msg":"","time":"{second}"}}"#
        ),
        "Envoy" => format!("[{iso}] {request} 200 - {}", envoy()),
        "Istio" => format!(
            r#"[{iso}] {request} 200 - via_upstream - "-" {} outbound|80||app.default.svc.cluster.local 10.0.0.2:50000 10.0.0.2:8080 {caller}:40000 - -"#,
            envoy()
        ),
        "HAProxy" => haproxy(),
        "HAProxy in syslog" => format!(
            "{} edge haproxy[700]: {}",
            second.strftime("%b %e %T"),
            haproxy()
        ),
        "combined in Docker" => {
            json!({ "log": combined() + "\n", "stream": "stdout", "time": iso }).to_string()
        }
        "combined in Compose" => format!("web-1  | {}", combined()),
        "combined in CRI" => format!("{iso} stdout F {}", combined()),
        "log_format" => format!(
            r#"api.example.com {caller} [{local} +0000] {request} 200 512 "{AGENT}" rt=0.003 up=10.0.0.9:80"#
        ),
        "log_format in JSON" => format!(
            r#"{{"time":"{}.{millis:03}","ip":"{caller}","method":"GET","uri":"{target}","status":200,"agent":"{AGENT}"}}"#,
            second.as_second()
        ),
        _ => panic!("no format is called {format}"),
    }
}
