//! Each feature through the interface that users call, on a usual input and on one ten times as large.

#[path = "../common/mod.rs"]
mod common;
mod customers;
mod features;
mod replay;

use common::support::*;
use common::*;
use rustix::process::Signal;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

fn site(server: &str, limit: &str, route: &str, keys: &str) -> Site {
    let site = Site::prepare(Upstream::start(), "", &[("keys.toml", keys)]);
    site.write(
        "tidegate.toml",
        open_file(
            &site.upstream.url(),
            &format!("watch = false\nadmin_token_file = 'admin.token'\n{server}"),
            limit,
            route,
        ),
    );
    site
}

fn milliseconds(work: impl FnOnce()) -> String {
    format!("{:.0}", seconds(work) * 1e3)
}

fn loading() {
    heading(&[
        "Milliseconds",
        "`check`",
        "Start",
        "Reload",
        "Slowest request during the reload",
        "Scrape",
        "Peak MB at the start",
        "Peak MB in the reload",
        "Resident MB",
    ]);
    let overrides = |count| {
        format!(
            "per = 'account'\noverrides = [{}]",
            (0..count)
                .map(|index| format!(
                    "{{ account = 'a{index}', rate = '{}/min' }},\n",
                    1 + index % 500
                ))
                .collect::<String>()
        )
    };
    let routes = |count| {
        (0..count).map(|index| format!("[[routes]]\nname = 'r{index}'\npaths = '/v{index}/*/items/**'\nlimits = 'l{index}'\n[limits.l{index}]\nrate = '9/min'\n")).collect::<String>()
    };
    let with_routes = |count| {
        let site = site("", "", &routes(count), "");
        site.write(
            "tidegate.toml",
            std::fs::read_to_string(site.path("tidegate.toml"))
                .unwrap()
                .replace("'/**'", "'/'"),
        );
        site
    };
    let cases: [(&str, &dyn Fn() -> Site); 7] = [
        ("one route", &|| site("", "", "", "")),
        ("1,000 routes and limits", &|| with_routes(1000)),
        ("10,000 routes and limits", &|| with_routes(10_000)),
        ("100,000 keys", &|| site("", "", "", &keys(100_000))),
        ("1,000,000 keys", &|| site("", "", "", &keys(1_000_000))),
        ("100,000 overrides", &|| {
            site("", &overrides(100_000), "", "")
        }),
        ("1,000,000 overrides", &|| {
            site("", &overrides(1_000_000), "", "")
        }),
    ];
    for (case, site) in cases {
        let mut site = site();
        let (check, start) = (
            milliseconds(|| _ = output(&mut site.command(&["check"]))),
            milliseconds(|| site.launch(tidegate())),
        );
        let megabytes = |field| (site.process().memory(field) / 1_000_000).to_string();
        let peak_at_start = megabytes("VmHWM");
        let (is_done, mut client) = (AtomicBool::new(false), site.connect());
        let (reload, slowest) = std::thread::scope(|scope| {
            let traffic = scope.spawn(|| {
                let times = (0..100_000)
                    .take_while(|_| !is_done.load(Relaxed))
                    .inspect(|_| sleep(1))
                    .map(|_| seconds(|| _ = client.send(&get("/"))));
                times.fold(0.0, f64::max)
            });
            site.process().signal(Signal::HUP);
            let reload = milliseconds(|| _ = site.process().wait_for("INFO reloaded"));
            sleep(1500);
            is_done.store(true, Relaxed);
            (reload, traffic.join().unwrap())
        });
        let scrape = milliseconds(|| _ = site.admin(&get("/metrics")));
        row(&[
            case,
            &check,
            &start,
            &reload,
            &format!("{:.0}", slowest * 1e3),
            &scrape,
            &peak_at_start,
            &megabytes("VmHWM"),
            &megabytes("VmRSS"),
        ]);
    }
}

fn callers() {
    heading(&[
        "Live callers",
        "µs a request",
        "Evicted",
        "Scrape, ms",
        "`top`, ms",
        "Stop and save, ms",
        "Start and restore, ms",
        "Resident MB",
    ]);
    for (callers, max_keys) in [
        (100_000, 1_000_000),
        (1_000_000, 1_000_000),
        (10_000_000, 10_000_000),
        (10_000_000, 1_000_000),
    ] {
        // The guard counts each caller, and the route then turns the request away, so no upstream slows the run.
        let mut site = site(
            &format!("state_dir = 'state'\nmax_keys = {max_keys}\nlimits = 'guard'"),
            "rate = '1/h'\nper = []",
            "[limits.guard]\nrate = '9/h'",
            "",
        )
        .started();
        let mut client = site.connect();
        let each = seconds(|| {
            for first in (0..callers).step_by(100) {
                client.write(
                    (first..first + 100)
                        .map(|index| {
                            format!(
                                "HEAD / HTTP/1.1\r\nHost: a\r\nX-Forwarded-For: {}\r\n\r\n",
                                address(index)
                            )
                        })
                        .collect::<String>(),
                );
                (0..100).for_each(|_| _ = client.head());
            }
        });
        client.send(&get("/"));
        let (scrape, top) = (
            milliseconds(|| _ = site.admin(&get("/metrics"))),
            milliseconds(|| _ = site.ask(&["top"])),
        );
        let (evicted, resident) = (
            site.metric("keys_evicted_total"),
            site.process().memory("VmRSS") / 1_000_000,
        );
        drop(client);
        let (stop, start) = (
            milliseconds(|| site.stop()),
            milliseconds(|| site.launch(tidegate())),
        );
        // A table that is full to the last slot evicts a few more as it is restored.
        assert_eq!(
            site.metric("keys") + evicted + site.metric("keys_evicted_total"),
            callers as u64 + 2
        );
        row(&[
            &format!("{callers}, `max_keys = {max_keys}`"),
            &format!("{:.1}", each * 1e6 / callers as f64),
            &evicted.to_string(),
            &scrape,
            &top,
            &stop,
            &start,
            &resident.to_string(),
        ]);
    }
}

fn bodies() {
    heading(&["A refused request, ms", "80 KB", "800 KB", "8 MB"]);
    let site = site("", "rate = '1/h'", "mcp = {}", "").started();
    let call = |arguments: String| {
        format!(r#"{{"id":1,"method":"tools/call","params":{{"arguments":{arguments}}}}}"#)
    };
    let shapes: [(&str, &dyn Fn(usize) -> Request); 4] = [
        ("an MCP call of text", &|size| {
            post("/", call(format!("\"{}\"", "x".repeat(size))))
        }),
        ("the same, chunked", &|size| {
            post("/", call(format!("\"{}\"", "x".repeat(size)))).chunked()
        }),
        ("of small objects", &|size| {
            post("/", call(format!("[{}1]", "{\"a\":1},".repeat(size / 8))))
        }),
        ("of nesting", &|size| {
            post("/", call("[".repeat(size / 2) + &"]".repeat(size / 2)))
        }),
    ];
    let time = |request: &Request| {
        let (bytes, mut client) = (request.bytes(), site.connect());
        format!(
            "{:.2}",
            median(
                (0..9)
                    .map(
                        |_| seconds(|| assert_eq!(client.write(&bytes).response().status, 200))
                            * 1e3
                    )
                    .collect()
            )
        )
    };
    for (case, request) in shapes {
        let [small, medium, large] = [80_000, 800_000, 8_000_000].map(|size| time(&request(size)));
        row(&[case, &small, &medium, &large]);
    }
    heading(&[
        "A request with a doubtful path, ms",
        "600 B",
        "6 KB",
        "60 KB",
    ]);
    let [small, medium, large] =
        [100, 1000, 10_000].map(|times| time(&post(&"/a\\..;".repeat(times), call("1".into()))));
    row(&["read in eight ways", &small, &medium, &large]);
}

fn main() {
    let parts: [(&str, fn()); 6] = [
        ("scale: loading", loading),
        ("scale: live", callers),
        ("scale: sources", customers::sources),
        ("scale: usage", customers::usage),
        ("scale: bodies", bodies),
        ("scale: replay", replay::formats),
    ];
    parts
        .into_iter()
        .filter(|(name, _)| is_wanted(name))
        .for_each(|(_, part)| part());
    features::table();
}
