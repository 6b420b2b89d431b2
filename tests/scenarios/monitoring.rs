//! A real Prometheus, with the shipped rules and dashboard.

use crate::support::*;

#[test]
fn the_alert_rules_stay_quiet_in_health_and_fire_in_trouble() {
    assert_has(
        &output(
            tool(&["promtool", "test", "rules"]).arg(repository("tests/scenarios/alerts.test.yml")),
        ),
        "SUCCESS",
    );
}

#[test]
fn promtool_passes_the_metrics_and_every_dashboard_query_returns_data() {
    let list = ListServer::start("192.0.2.1");
    let file = format!(
        "listeners = [{{ address = '127.0.0.1:0' }},
                      {{ address = '127.0.0.1:0', tls = [{{ cert = 'own.pem', key = 'own.pem' }}] }}]
         server.deny = [{}]
         crawlers.bytespider.user_agent = 'Bytespider'
         limits.api.rate = '1000/s'
         routes = [{{ paths = '/v1/**', llm = {{}} }}, {{ paths = '/**', limits = 'api' }}]",
        list.source()
    );
    let certificate = Authority::new().issue("localhost");
    let site = Site::prepare(Upstream::start(), &file, &[("own.pem", &certificate)]).started();
    let admin = site.admin_address();
    let directory = tempfile::tempdir().unwrap();
    let port = free_port();
    output(&mut tool(&[
        "sh",
        "-c",
        &format!("curl -sf http://{admin}/metrics | promtool check metrics"),
    ]));
    let scrape = format!(
        "scrape_configs: [{{ job_name: tidegate, scrape_interval: 1s, static_configs: [{{ targets: ['{admin}'] }}] }}]"
    );
    std::fs::write(directory.path().join("prometheus.yml"), scrape).unwrap();
    let _prometheus = Process::start(
        tool(&[
            "prometheus",
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            &format!("--web.listen-address=127.0.0.1:{port}"),
        ])
        .current_dir(&directory),
    );
    wait_for_port(port);
    let dashboard: serde_json::Value = serde_json::from_slice(
        &std::fs::read(repository("conf/monitoring/dashboard.json")).unwrap(),
    )
    .unwrap();
    let queries: Vec<_> = dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|panel| panel["targets"].as_array().unwrap())
        .collect();
    assert!(queries.len() > 10);
    for query in queries {
        let query = query["expr"]
            .as_str()
            .unwrap()
            .replace("$instance", ".*")
            .replace("$route", ".*")
            .replace("$__rate_interval", "1m");
        let target = format!(
            "/api/v1/query?query={}",
            form_urlencoded::byte_serialize(query.as_bytes()).collect::<String>()
        );
        eventually(&query, || {
            site.get("/");
            let response =
                Some(Client::connect(([127, 0, 0, 1], port).into(), None).send(&get(&target)))
                    .filter(|response| response.status == 200)?;
            response.json()["data"]["result"][0]["value"][1]
                .as_str()?
                .parse::<f64>()
                .ok()
                .filter(|value| value.is_finite())
        });
    }
}

fn read(path: &str) -> String {
    std::fs::read_to_string(repository(path)).unwrap()
}

#[test]
fn every_metric_is_in_the_manual_and_on_the_dashboard() {
    let manual = read("docs/monitoring.md");
    let dashboard = read("conf/monitoring/dashboard.json");
    let metrics = Site::start("").admin(&get("/metrics")).text();
    let types = metrics
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE tidegate_"));
    for (name, _) in types.filter_map(|rest| rest.split_once(' ')) {
        assert_has(&manual, &format!("| `{name}` |"));
    }
    let (_, table) = manual.split_once("## Prometheus metrics").unwrap();
    let (table, _) = table.split_once("\n## ").unwrap();
    let rows = table.lines().filter_map(|row| row.strip_prefix("| `"));
    let names: Vec<_> = rows.filter_map(|rest| rest.split('`').next()).collect();
    assert!(names.len() > 30);
    for name in names {
        assert!(dashboard.contains(&format!("tidegate_{name}")), "{name}");
    }
}

#[test]
fn every_alert_is_in_the_manual_and_has_a_test() {
    let manual = read("docs/monitoring.md");
    let tests = read("tests/scenarios/alerts.test.yml");
    let rules = read("conf/monitoring/alerts.yml");
    let lines = rules.lines().map(str::trim);
    let alerts: Vec<_> = lines
        .filter_map(|line| line.strip_prefix("- alert: "))
        .collect();
    assert!(alerts.len() > 10);
    for alert in alerts {
        assert_has(&manual, &format!("| `{alert}` |"));
        assert_has(&tests, &format!("alertname=\"{alert}\""));
    }
}

#[test]
fn a_full_table_still_counts_newcomers_and_says_so() {
    let site = Site::start(&format!(
        "server = {{ max_keys = 100, trusted_proxies = ['127.0.0.1'] }}\n{}",
        one_limit("rate = '3/min'")
    ));
    let (mut client, from) = (site.connect(), |index: u32| {
        get("/").header(
            "X-Forwarded-For",
            std::net::Ipv4Addr::from(0x0b00_0000 + index),
        )
    });
    assert_eq!(site.passes(&from(0), 4), 3);
    assert!((1..100).all(|index| client.send(&from(index)).remaining() == 2));
    assert_eq!(
        (site.metric("keys"), site.metric("keys_evicted_total")),
        (100, 0)
    );
    assert!((100..1000).all(|index| client.send(&from(index)).remaining() == 2));
    assert_eq!(
        site.metric("keys") + site.metric("keys_evicted_total"),
        1000
    );
    assert_eq!(
        (site.passes(&from(0), 1), site.passes(&from(5000), 4)),
        (0, 3)
    );
}
