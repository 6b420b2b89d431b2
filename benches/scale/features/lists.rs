//! Addresses and overrides that come from URLs.

use super::Times;
use super::inputs::{Network, Random, keys_of, prepare, tables};
use super::timing::*;
use crate::common::support::*;
use crate::common::{median, seconds};
use serde_json::json;

/// Each waits up to a second for its fetch.
const CHANGES: usize = 3;

/// The seconds from the fetch of a new list until it is in force.
fn time_change(lists: &ListServer, list: &str, mut is_in_force: impl FnMut() -> bool) -> f64 {
    assert!(!is_in_force());
    lists.serve(list);
    lists.server.take();
    time_until(|| !lists.server.take().is_empty());
    time_until(is_in_force)
}

fn lines(networks: &[Network]) -> String {
    networks
        .iter()
        .map(|network| format!("{}\n", network.range))
        .collect()
}

pub fn denylist(random: &mut Random, size: usize, routes: usize) -> Times {
    let networks = random.networks(size + CHANGES + REQUESTS);
    let lists = ListServer::start(&lines(&networks[..size]));
    let file = format!(
        "server.deny = [{}]\n{}",
        lists.source(),
        tables(&random.routes(routes))
    );
    let site = prepare(&file, &[]).started();
    let mut client = site.connect();
    let mut is_denied = |network: &Network| client.send(&network.request()).status == 403;
    time_until(|| is_denied(&networks[0]));
    let changes = (size..size + CHANGES).map(|added| {
        time_change(&lists, &lines(&networks[..=added]), || {
            is_denied(&networks[added])
        })
    });
    let change = median(changes.collect());
    let others = &networks[size + CHANGES..];
    let passing = time_requests(&site, REQUESTS, status, || {
        (random.pick(others).request(), 200)
    });
    vec![
        ("a change is in force", change),
        ("a request that passes", passing),
    ]
}

pub fn many_lists(random: &mut Random, size: usize) -> Times {
    let networks = random.networks(500 * size);
    let lists: Vec<_> = networks.chunks(500).collect();
    let servers: Vec<_> = lists
        .iter()
        .map(|list| ListServer::start(&lines(list)))
        .collect();
    let sources: Vec<_> = servers.iter().map(ListServer::source).collect();
    let mut site = prepare(&format!("server.deny = [{}]", sources.join(", ")), &[]);
    let requests: Vec<_> = lists
        .iter()
        .map(|list| random.pick(list).request())
        .collect();
    let start = seconds(|| {
        site.launch(tidegate());
        time_until(|| count(&send_all(&site, &requests), 403) == size);
    });
    vec![("a start, until all are in force", start)]
}

pub fn overrides(random: &mut Random, size: usize) -> Times {
    let customers = random.customers(size + CHANGES);
    let rates: Vec<_> = customers
        .iter()
        .map(|_| random.number(1000..9000) as u64)
        .collect();
    let list = |length: usize| {
        let entry = |index: usize| json!({ "account": customers[index].account, "rate": format!("{}/h", rates[index]) });
        json!((0..length).map(entry).collect::<Vec<_>>()).to_string()
    };
    let lists = ListServer::start(&list(size));
    let file = one_limit(&format!(
        "rate = '1000000/h'\nper = 'account'\noverrides = [{}]",
        lists.source()
    ));
    // Only the last accounts have keys, so that the keys do not grow with the overrides.
    let with_keys = size - REQUESTS;
    let site = prepare(&file, &[("keys.toml", &keys_of(&customers[with_keys..]))]).started();
    let request = |index: usize| get("/").bearer(&customers[index].key);
    let mut client = site.connect();
    let mut has_its_rate = |index| allowance(&client.send(&request(index))) == rates[index];
    time_until(|| has_its_rate(with_keys));
    let changes = (size..size + CHANGES)
        .map(|added| time_change(&lists, &list(added + 1), || has_its_rate(added)));
    let change = median(changes.collect());
    let each = time_requests(&site, REQUESTS, allowance, || {
        let index = random.number(with_keys..size);
        (request(index), rates[index])
    });
    vec![("a change is in force", change), ("a request", each)]
}
