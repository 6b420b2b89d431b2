//! Varied inputs, which are the same in every run.

use crate::common::support::*;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use std::net::{Ipv4Addr, Ipv6Addr};
use std::ops::Range;

pub struct Random(StdRng);

/// A range that overlaps no other of its batch.
pub struct Network {
    pub range: String,
    pub address: String,
}

/// The one key of an account.
pub struct Customer {
    pub key: String,
    pub account: String,
}

/// A route with a limit of the same name, and a request that only this route matches.
pub struct Route {
    pub name: String,
    /// The limit's count. No other route has the same, so a response shows which one matched.
    pub allowance: u64,
    pub host: String,
    pub path: String,
    /// The keys that say what it matches.
    matcher: String,
}

impl Random {
    pub fn seeded() -> Self {
        Self(StdRng::seed_from_u64(1))
    }

    pub fn number(&mut self, range: Range<usize>) -> usize {
        self.0.random_range(range)
    }

    pub fn pick<'a, T>(&mut self, items: &'a [T]) -> &'a T {
        &items[self.number(0..items.len())]
    }

    /// It is long enough that no two are the same.
    pub fn name(&mut self) -> String {
        let length = self.number(9..20);
        (0..length)
            .map(|_| self.0.random_range('a'..='z'))
            .collect()
    }

    /// Words, some of which JSON and forms must escape.
    pub fn text(&mut self, words: Range<usize>) -> String {
        let separators = [" ", " ", " ", ", ", ".\n", " \"", " & ", " é", "=", "日本"];
        let count = self.number(words);
        (0..count)
            .map(|_| self.name() + self.pick(&separators))
            .collect()
    }

    /// A quarter of them are IPv6.
    pub fn networks(&mut self, count: usize) -> Vec<Network> {
        let slots = rand::seq::index::sample(&mut self.0, 1 << 22, count);
        let network = |slot: usize| {
            let (address, prefix) = if slot.is_multiple_of(4) {
                let first = Ipv6Addr::from((0x2a << 120) + ((slot as u128) << 88));
                (first.to_string(), self.number(40..65))
            } else {
                let first = Ipv4Addr::from((11 << 24) + ((slot as u32) << 8));
                (first.to_string(), self.number(24..33))
            };
            let range = format!("{address}/{prefix}");
            Network { range, address }
        };
        slots.into_iter().map(network).collect()
    }

    pub fn customers(&mut self, count: usize) -> Vec<Customer> {
        let customer = |_| Customer {
            key: self.name() + &self.name(),
            account: self.name(),
        };
        (0..count).map(customer).collect()
    }

    pub fn routes(&mut self, count: usize) -> Vec<Route> {
        let route = |index| {
            let [name, part, id] = [(); 3].map(|()| self.name());
            let mut host = "example.com".to_owned();
            let mut hosts = String::new();
            let (pattern, path) = match self.number(0..6) {
                0 => (format!("/{name}/**"), format!("/{name}/{part}/{id}")),
                1 => (
                    format!("/api/{name}/*/{part}"),
                    format!("/api/{name}/{id}/{part}"),
                ),
                2 => (
                    format!("/orgs/{{org}}/{name}"),
                    format!("/orgs/{id}/{name}"),
                ),
                3 => (
                    format!("/files/{name}/*.csv"),
                    format!("/files/{name}/{id}.csv"),
                ),
                4 => (format!("/v2/{part}/{name}"), format!("/v2/{part}/{name}")),
                _ => {
                    host = format!("{name}.example.com");
                    hosts = format!("hosts = '{host}'");
                    ("/app/**".into(), format!("/app/{id}"))
                }
            };
            Route {
                name,
                allowance: 10_000 + index as u64,
                host,
                path,
                matcher: format!("paths = '{pattern}'\n{hosts}"),
            }
        };
        (0..count).map(route).collect()
    }
}

impl Network {
    /// A request that a trusted proxy has taken from this network.
    pub fn request(&self) -> Request {
        get("/").header("X-Forwarded-For", &self.address)
    }
}

impl Route {
    /// The route's table. More keys may follow it.
    pub fn table(&self, other_limits: &[&str]) -> String {
        let Self { name, matcher, .. } = self;
        let limits = [other_limits, &[name]].concat();
        format!("[[routes]]\nname = '{name}'\n{matcher}\nlimits = {limits:?}\n")
    }

    /// Its limit's table. More keys may follow it.
    pub fn limit(&self) -> String {
        format!("[limits.{}]\nrate = '{}/h'\n", self.name, self.allowance)
    }

    pub fn request(&self) -> Request {
        get(&self.path).header("Host", &self.host)
    }
}

/// The tables of these routes and their limits.
pub fn tables(routes: &[Route]) -> String {
    routes
        .iter()
        .map(|route| route.table(&[]) + &route.limit())
        .collect()
}

pub fn keys_of(customers: &[Customer]) -> String {
    let entry = |Customer { key, account }: &Customer| {
        keys_file(&[(key, &format!("account = '{account}'"))])
    };
    customers.iter().map(entry).collect()
}

/// Top-level keys that every case has. A file goes on with more of them, or with its tables.
pub const SERVER: &str = "
server.trusted_proxies = '127.0.0.1'
server.state_dir = 'state'
server.max_keys = 200000
server.watch = false
";

/// A node that is not started yet.
pub fn prepare(file: &str, others: &[(&str, &str)]) -> Site {
    Site::prepare(Upstream::start(), &format!("{SERVER}{file}"), others)
}
