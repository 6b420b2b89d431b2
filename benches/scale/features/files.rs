//! What makes a configuration large, in `check` and in a reload.

use super::Times;
use super::inputs::{Random, Route, SERVER, prepare, tables};
use super::timing::*;
use crate::common::median;
use crate::common::support::*;
use rustix::process::Signal;
use serde_json::{Map, json};

/// Tells a caller that the file knows from one that it does not.
const KNOWN: u64 = 1_000_000;
const UNKNOWN: u64 = 500_000;

/// A configuration, and what must hold of it.
#[derive(Default)]
struct Loaded<'a> {
    file: String,
    variables: Vec<(String, String)>,
    /// Each of these routes must have its allowance.
    routes: &'a [Route],
    tests: usize,
}

impl Loaded<'_> {
    /// Times `check` and a reload, and leaves the site running.
    fn time(self, site: &mut Site) -> Times {
        // The rate of one more route shows when a reload is in force.
        let configure = |site: &Site, rate: u64| {
            site.configure(&format!(
                "{SERVER}{}\n[[routes]]\npaths = '/version'\nlimits = 'version'\n[limits.version]\nrate = '{rate}/s'",
                self.file
            ));
        };
        configure(site, KNOWN);
        let mut command = site.command(&["check", "--json"]);
        let check = time_command(command.envs(self.variables.clone()), |report| {
            let report = parse(report);
            report["ok"] == true && report["tests"].as_array().unwrap().len() == self.tests
        });
        let mut program = tidegate();
        program.envs(self.variables.clone());
        site.launch(program);
        let mut client = site.connect();
        let reloads = (1..=ROUNDS as u64).map(|round| {
            configure(site, KNOWN + round);
            site.process().signal(Signal::HUP);
            time_until(|| allowance(&client.send(&get("/version"))) == KNOWN + round)
        });
        let reload = median(reloads.collect());
        for route in self.routes {
            assert_eq!(allowance(&client.send(&route.request())), route.allowance);
        }
        vec![("`check`", check), ("a reload", reload)]
    }
}

pub fn includes(random: &mut Random, size: usize) -> Times {
    let routes = &random.routes(2 * size);
    let mut site = prepare("", &[]);
    std::fs::create_dir(site.path("teams")).unwrap();
    for team in routes.chunks(2) {
        site.write(&format!("teams/{}.toml", team[0].name), tables(team));
    }
    let file = "include = ['teams/*.toml']".into();
    Loaded {
        file,
        routes,
        ..Loaded::default()
    }
    .time(&mut site)
}

pub fn variables(random: &mut Random, size: usize) -> Times {
    let routes = &random.routes(size);
    let mut loaded = Loaded {
        routes,
        ..Loaded::default()
    };
    for route in routes {
        let variable = format!("RATE_{}", route.name.to_uppercase());
        loaded.file += &route.table(&[]);
        loaded.file += &format!("[limits.{}]\nrate = {{ env = '{variable}' }}\n", route.name);
        loaded
            .variables
            .push((variable, format!("{}/h", route.allowance)));
    }
    loaded.time(&mut prepare("", &[]))
}

pub fn tests(random: &mut Random, tests: usize, routes: usize) -> Times {
    let routes = &random.routes(routes);
    let mut file = tables(routes);
    for Route {
        name, host, path, ..
    } in routes.iter().cycle().take(tests)
    {
        let query = random.name();
        file += &format!(
            "[[tests]]\nrequest = 'GET https://{host}{path}?{query}'\nroute = '{name}'\nstatus = 200\n"
        );
    }
    Loaded {
        file,
        routes,
        tests,
        ..Loaded::default()
    }
    .time(&mut prepare("", &[]))
}

/// A limit on `/`, whose allowance shows whether the caller has a value for `per`.
fn counting_by(per: &str) -> String {
    format!(
        "[limits.limit]\nrate = '{KNOWN}/h'\nanonymous = '{UNKNOWN}/h'\nper = '{per}'
         [[routes]]\npaths = '/'\nlimits = 'limit'\n"
    )
}

pub fn crawlers(random: &mut Random, size: usize) -> Times {
    let networks = random.networks(20 * size);
    let crawlers: Vec<_> = networks
        .chunks(20)
        .map(|own| (random.name(), own))
        .collect();
    let mut file = counting_by("crawler");
    for (name, own) in &crawlers {
        let ranges: Vec<_> = own.iter().map(|network| &network.range).collect();
        file += &format!("[crawlers.{name}]\nuser_agent = '{name}'\naddresses = {ranges:?}\n");
    }
    let mut site = prepare("", &[]);
    let mut times = Loaded {
        file,
        ..Loaded::default()
    }
    .time(&mut site);
    let each = time_requests(&site, REQUESTS, allowance, || {
        let (name, own) = random.pick(&crawlers);
        let (product, expected) = match random.number(0..2) {
            0 => (name.clone(), KNOWN),
            _ => (random.name(), UNKNOWN),
        };
        let agent = format!(
            "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (compatible; {product}/2.1)"
        );
        (
            random.pick(own).request().header("User-Agent", agent),
            expected,
        )
    });
    times.push(("a request", each));
    times
}

pub fn database(random: &mut Random, size: usize) -> Times {
    let networks = random.networks(size + size / 4);
    let mut records = Map::new();
    for network in &networks[..size] {
        let asn = random.number(1..size / 10);
        let record = json!({ "autonomous_system_number": asn, "autonomous_system_organization": format!("Network {asn}") });
        records.insert(network.range.clone(), record);
    }
    let mut site = prepare("", &[("records.json", &json!(records).to_string())]);
    output(tool(&["mmdb.py"]).args(["asn.mmdb", "records.json"].map(|name| site.path(name))));
    let file = format!("server.networks.asn = 'asn.mmdb'\n{}", counting_by("asn"));
    let mut times = Loaded {
        file,
        ..Loaded::default()
    }
    .time(&mut site);
    let each = time_requests(&site, REQUESTS, allowance, || {
        let index = random.number(0..networks.len());
        (
            networks[index].request(),
            if index < size { KNOWN } else { UNKNOWN },
        )
    });
    times.push(("a request", each));
    times
}
