//! Bans, and the blocks that an operator sets.

use super::Times;
use super::inputs::{Network, Random, prepare};
use super::timing::*;
use crate::common::support::*;
use crate::common::{median, seconds};

const BANNING: &str = "rate = '1/min'\nshared = false\nban = { after = 1, for = '1h' }";

fn ban_all(site: &Site, callers: &[Network]) {
    let requests: Vec<_> = callers
        .iter()
        .flat_map(|caller| vec![caller.request(); 3])
        .collect();
    assert!(send_all(site, &requests) == [200, 429, 429].repeat(callers.len()));
}

/// Without a ban, nobody waits for more than the limit's minute.
fn is_banned(response: &Message) -> bool {
    response.status == 429 && response.number("retry-after") > 60
}

pub fn on_one_node(random: &mut Random, size: usize) -> Times {
    let callers = random.networks(size + REQUESTS);
    let (banned, others) = callers.split_at(size);
    let mut site = prepare(&one_limit(BANNING), &[]).started();
    ban_all(&site, banned);
    let mut others = others.iter();
    let passing = time_requests(&site, REQUESTS, status, || {
        (others.next().unwrap().request(), 200)
    });
    let refused = time_requests(&site, REQUESTS, is_banned, || {
        (random.pick(banned).request(), true)
    });
    let admin = Admin::of(&site);
    let top = admin.time_command(&["top", "--json"], |top| {
        parse(top)["bans_in_force"] == size
    });
    let address = &random.pick(banned).address;
    let find = admin.time_get(&format!("/api/find?text={address}"), |found| {
        parse(found)["counters"][0]["banned_until"].is_string()
    });
    let restart = seconds(|| site.restart());
    assert_eq!(site.metric("banned"), size as u64);
    vec![
        ("a request that passes", passing),
        ("a banned request", refused),
        ("`top`", top),
        ("`/api/find`", find),
        ("a restart", restart),
    ]
}

pub fn in_a_fleet(random: &mut Random, size: usize) -> Times {
    let callers = random.networks(size + ROUNDS);
    let (banned, later) = callers.split_at(size);
    let redis = Redis::start();
    let file = one_limit(BANNING) + &redis.table();
    let first = prepare(&file, &[]).started();
    ban_all(&first, banned);
    redis.wait_until("ZCARD tidegate:bans", &size.to_string());

    let second = prepare(&file, &[]).started();
    let admin = Admin::of(&second);
    let time_until_known = |bans: usize| {
        let line = format!("\ntidegate_banned {bans}\n");
        time_until(|| {
            // A scrape goes through every ban, so it must leave the node time to read them.
            sleep(20);
            admin.send(get("/metrics")).text().contains(&line)
        })
    };
    let all = time_until_known(size);
    let mut times = Vec::new();
    for (index, caller) in later.iter().enumerate() {
        ban_all(&first, std::slice::from_ref(caller));
        times.push(time_until_known(size + index + 1));
        assert!(is_banned(&second.send(&caller.request())));
    }
    vec![
        ("all reach a new node", all),
        ("one more reaches another node", median(times)),
    ]
}

pub fn blocks(random: &mut Random, size: usize, has_store: bool) -> Times {
    let networks = random.networks(2 * size);
    let (blocked, others) = networks.split_at(size);
    let redis = has_store.then(Redis::start);
    let mut site = prepare(&redis.as_ref().map(Redis::table).unwrap_or_default(), &[]).started();
    site.wait_for_metric("store_up", 1);
    let admin = Admin::of(&site);
    let mut times = Vec::new();
    for Network { range, .. } in blocked {
        let target = format!(
            "/api/block?address={range}&for={}min",
            random.number(30..3000)
        );
        times.push(seconds(|| {
            assert_eq!(admin.send(post(&target, "")).json()["complete"], true)
        }));
    }
    let one_more = median(times.split_off(size - 20));
    let passing = time_requests(&site, REQUESTS, status, || {
        (random.pick(others).request(), 200)
    });
    let top = admin.time_command(&["top", "--json"], |top| {
        parse(top)["blocks"].as_array().unwrap().len() == size
    });
    let restart = seconds(|| site.restart());
    time_until(|| site.send(&blocked[size - 1].request()).status == 403);
    vec![
        ("one more, by `/api/block`", one_more),
        ("a request that passes", passing),
        ("`top`", top),
        ("a restart", restart),
    ]
}
