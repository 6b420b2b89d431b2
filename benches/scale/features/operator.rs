//! The scrape, and the admin API behind the operator's commands.

use super::Times;
use super::inputs::{Random, Route, keys_of, prepare};
use super::timing::*;
use crate::common::support::*;

const QUOTA: usize = 20;

/// Every route and every upstream has had a request.
pub fn scrape(random: &mut Random, routes: usize, upstreams: usize) -> Times {
    let routes = random.routes(routes);
    let names: Vec<_> = (0..upstreams).map(|_| random.name()).collect();
    let mut file = String::new();
    for name in &names {
        file += &format!("[upstreams.{name}]\nservers = '{{upstream}}'\n");
    }
    for (route, upstream) in routes.iter().zip(names.iter().cycle()) {
        file += &format!(
            "{}upstream = '{upstream}'\n{}",
            route.table(&[]),
            route.limit()
        );
    }
    let site = prepare(&file, &[]).started();
    let requests: Vec<_> = routes.iter().map(Route::request).collect();
    assert_eq!(count(&send_all(&site, &requests), 200), routes.len());
    let time = Admin::of(&site).time_get("/metrics", |text| {
        let above_zero = |name: &str| {
            let series = text.lines().filter(|line| line.starts_with(name));
            series.filter(|line| !line.ends_with(" 0")).count()
        };
        above_zero("tidegate_requests_total{") == routes.len()
            && above_zero("tidegate_upstream_response_seconds_count{") == upstreams
    });
    vec![("a scrape", time)]
}

/// Each route has a limit of its own, and all share a monthly quota. Several nodes share a store.
pub struct Deployment {
    pub routes: usize,
    pub callers: usize,
    pub keys: usize,
    pub nodes: usize,
}

impl Deployment {
    pub const SMALL: Self = Self {
        routes: 20,
        callers: 1000,
        keys: 1000,
        nodes: 1,
    };

    /// Asks the first node about an account that has used up its quota on the last.
    pub fn time(self, random: &mut Random) -> Times {
        let routes = random.routes(self.routes);
        let customers = random.customers(self.keys);
        let redis = (self.nodes > 1).then(Redis::start);
        let mut file = redis.as_ref().map(Redis::table).unwrap_or_default();
        file += &format!(
            "[limits.quota]\nrate = '{QUOTA}/month'\nalgorithm = 'calendar'\nper = 'account'\n"
        );
        for route in &routes {
            file += &format!(
                "{}{}per = 'account'\n",
                route.table(&["quota"]),
                route.limit()
            );
        }
        let keys = keys_of(&customers);
        let start = |_| prepare(&file, &[("keys.toml", &keys)]).started();
        let nodes: Vec<_> = (0..self.nodes).map(start).collect();

        let (heavy, others) = customers[..self.callers].split_first().unwrap();
        for (node, share) in nodes
            .iter()
            .zip(others.chunks(others.len().div_ceil(self.nodes)))
        {
            node.wait_for_metric("store_up", 1);
            let requests: Vec<_> = share
                .iter()
                .map(|caller| random.pick(&routes).request().bearer(&caller.key))
                .collect();
            assert_eq!(count(&send_all(node, &requests), 200), share.len());
        }
        let last = nodes.last().unwrap();
        let request = random.pick(&routes).request().bearer(&heavy.key);
        assert_eq!(last.passes(&request, QUOTA), QUOTA);
        let refusal = last.send(&request).json();

        let account = heavy.account.as_str();
        let admin = Admin::of(&nodes[0]);
        let top = admin.time_command(&["top", "--json"], |top| {
            let top = parse(top);
            top["most_refused"][0]["caller"][0] == account
                && top["nodes"].as_array().unwrap().len() == self.nodes
        });
        let id = refusal["request_id"].as_str().unwrap();
        let why = admin.time_command(&["why", id, "--json"], |why| {
            parse(why)["caller"][0] == account
        });
        let inspect = admin.time_command(&["inspect", "quota", account, "--json"], |usage| {
            parse(usage)["spent"] == QUOTA
        });
        let find = admin.time_get(&format!("/api/find?text={account}"), |found| {
            let first = &parse(found)["counters"][0];
            first["name"] == "quota" && first["caller"][0] == account && first["spent"] == QUOTA
        });
        let usage = admin.time_get("/api/usage?limit=quota&top=10", |report| {
            let report = parse(report);
            report["callers"][0]["caller"]["account"] == account
                && report["total"] == QUOTA + others.len()
        });
        vec![
            ("`top`", top),
            ("`why`", why),
            ("`inspect`", inspect),
            ("`/api/find`", find),
            ("`/api/usage?top=`", usage),
        ]
    }
}
