//! One table of how each feature's time grows, from its usual size to ten times that.
//!
//! `scale: features: bans` runs only the cases whose names begin with "bans".

mod bans;
mod events;
mod files;
mod inputs;
mod lists;
mod operator;
mod requests;
mod timing;

use crate::common::{heading, is_wanted, row};
use inputs::Random;
use operator::Deployment;

/// Each interface, and the seconds that it took.
type Times = Vec<(&'static str, f64)>;

/// A name, the usual size, what that size counts, and the measurement at a given size.
type Case = (
    &'static str,
    usize,
    &'static str,
    fn(&mut Random, usize) -> Times,
);

#[rustfmt::skip]
const CASES: &[Case] = &[
    ("bans", 3000, "bans", bans::on_one_node),
    ("bans, with a store", 3000, "bans", bans::in_a_fleet),
    ("blocks", 200, "blocks", |random, size| bans::blocks(random, size, false)),
    ("blocks, with a store", 100, "blocks", |random, size| bans::blocks(random, size, true)),
    ("a value in a body", 1000, "fields", requests::body_values),
    ("four credentials", 10_000, "keys", |random, size| requests::credentials(random, size, 10)),
    ("four credentials", 50, "cookies and parameters", |random, size| requests::credentials(random, 1000, size)),
    ("a model", 100, "messages", |random, size| requests::model_call(random, size, 10)),
    ("a model", 1000, "streamed events", |random, size| requests::model_call(random, 2, size)),
    ("deciding for nginx", 1000, "routes", requests::checks),
    ("a denylist from a URL", 10_000, "ranges", |random, size| lists::denylist(random, size, 1)),
    ("a denylist from a URL", 500, "routes", |random, size| lists::denylist(random, 100, size)),
    ("denylists from URLs", 3, "lists of 500", lists::many_lists),
    ("overrides from a URL", 10_000, "overrides", lists::overrides),
    ("events", 500, "events", events::delivery),
    ("crawlers", 100, "crawlers", files::crawlers),
    ("an .mmdb database", 10_000, "ranges", files::database),
    ("`include`", 200, "files", files::includes),
    ("variables", 300, "variables", files::variables),
    ("`[[tests]]`", 100, "tests", |random, size| files::tests(random, size, 20)),
    ("`[[tests]]`", 100, "routes", |random, size| files::tests(random, 20, size)),
    ("`[[tests]]`", 30, "routes, each with a test", |random, size| files::tests(random, size, size)),
    ("metrics", 200, "routes", |random, size| operator::scrape(random, size, 1)),
    ("metrics", 50, "upstreams, each with a route", |random, size| operator::scrape(random, size, size)),
    ("the admin API", 500, "routes", |random, routes| Deployment { routes, ..Deployment::SMALL }.time(random)),
    ("the admin API", 1500, "recent callers", |random, callers| Deployment { callers, keys: 15_000, ..Deployment::SMALL }.time(random)),
    ("the admin API", 10_000, "keys", |random, keys| Deployment { keys, ..Deployment::SMALL }.time(random)),
    ("the admin API", 3, "nodes", |random, nodes| Deployment { nodes, ..Deployment::SMALL }.time(random)),
];

pub fn table() {
    let mut cases = CASES.to_vec();
    cases.retain(|(name, _, unit, _)| is_wanted(&format!("scale: features: {name}, {unit}")));
    if cases.is_empty() {
        return;
    }
    heading(&[
        "Feature and interface",
        "Usual size",
        "Its time, ms",
        "At ten times the size, ms",
        "Ratio",
    ]);
    for (name, size, unit, measure) in cases {
        let [usual, large] = [size, 10 * size].map(|size| measure(&mut Random::seeded(), size));
        for ((interface, usual), (_, large)) in usual.into_iter().zip(large) {
            row(&[
                &format!("{name}: {interface}"),
                &format!("{size} {unit}"),
                &milliseconds(usual),
                &milliseconds(large),
                &format!("{:.1}", large / usual),
            ]);
        }
    }
}

fn milliseconds(seconds: f64) -> String {
    let decimals = match seconds {
        ..0.001 => 3,
        ..0.1 => 1,
        _ => 0,
    };
    format!("{:.decimals$}", seconds * 1e3)
}
