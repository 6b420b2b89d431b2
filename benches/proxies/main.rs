//! The binary beside nginx, HAProxy, a bare Pingora proxy, Traefik and LiteLLM.
//!
//! The proxy under test has one worker and the first core to itself. The load and the upstream share
//! the second. What is compared is the proxy's own CPU time for a request, in alternating rounds.

mod bare;
mod checks;
#[path = "../common/mod.rs"]
mod common;
mod flood;
mod handshakes;
mod instructions;
mod kinds;
mod latency;
mod load;
mod models;
mod peers;
mod servers;
mod streams;

use common::support::{Redis, free_port};
use common::*;
use load::{Cost, Load, compare};
use peers::{Peer, Rig, Work};
use std::time::Duration;

fn main() {
    if let Ok(addresses) = std::env::var(bare::VARIABLE) {
        bare::serve(&addresses);
    }
    // Children inherit it, and those under test are moved.
    rustix::thread::sched_setaffinity(None, &peers::cores(&[1])).unwrap();
    let rig = Rig::new();
    kinds::cpu(&rig);
    beside_bare_pingora(&rig);
    let parts = [
        ("latency", latency::compare as fn(&Rig)),
        ("floods", flood::compare),
        ("siege", |_| common::siege(Duration::from_secs(30))),
        ("memory", kinds::memory),
        ("threads", two_threads),
        ("access log", access_log),
        ("store", store),
        ("models", models::compare_all),
        ("checks", checks::compare_all),
        ("instructions", instructions::compare),
        ("paths in instructions", instructions::compare_paths),
    ];
    parts
        .into_iter()
        .filter(|(name, _)| is_wanted(name))
        .for_each(|(_, part)| part(&rig));
}

fn both(cost: Cost) -> String {
    format!("{:.1} ({:.2})", cost.total, cost.user)
}

fn beside_bare_pingora(rig: &Rig) {
    let cases = [
        ("Pingora's path, HTTP/1.1", Load::Plain),
        ("Pingora's path, a 1 KB POST", Load::Call),
        ("Pingora's path, HTTP/2", Load::Http2),
    ];
    for (index, (case, load)) in cases
        .into_iter()
        .filter(|(case, _)| is_wanted(case))
        .enumerate()
    {
        if index == 0 {
            heading(&[
                "CPU µs a request (in user space)",
                "bare Pingora",
                "with constant headers",
                "tidegate, `express = false`",
                "Ratio to bare",
                "To the other",
            ]);
        }
        let server = "threads = 1\nexpress = false";
        let [bare, adding, ours] = compare(
            rig,
            &[
                rig.bare(false),
                rig.bare(true),
                rig.tidegate(Work::Plain, server, ""),
            ],
            load,
        );
        let [to_bare, to_adding] =
            [bare, adding].map(|peer| format!("{:.2}", peer.total / ours.total));
        row(&[
            case,
            &both(bare),
            &both(adding),
            &both(ours),
            &to_bare,
            &to_adding,
        ]);
    }
}

/// On two cores the second thread shares one with the load, so this shows contention and not scaling.
fn two_threads(rig: &Rig) {
    heading(&[
        "CPU µs a request (in user space)",
        "One thread",
        "Two threads",
    ]);
    for (case, work, load) in [
        ("100,000 callers", Work::Callers, Load::Callers),
        ("one hot caller", Work::Plain, Load::Plain),
        ("one refused caller", Work::Refused, Load::Refused),
    ] {
        let [one, two] = compare(
            rig,
            &[
                rig.tidegate(work, "threads = 1", ""),
                rig.tidegate(work, "threads = 2", "").on_both_cores(),
            ],
            load,
        );
        row(&[case, &both(one), &both(two)]);
    }
}

fn access_log(rig: &Rig) {
    let ours = |server| rig.tidegate(Work::Plain, server, "");
    let peers = [
        rig.nginx(Work::Plain, ""),
        rig.nginx(Work::Plain, "access_log nginx.log;"),
        rig.nginx(Work::Plain, "access_log buffered.log combined buffer=64k;"),
        ours("threads = 1"),
        ours("threads = 1\naccess_log = 'access.log'"),
    ];
    let [
        nginx,
        nginx_logging,
        nginx_buffering,
        tidegate,
        tidegate_logging,
    ] = compare(rig, &peers, Load::Plain);
    heading(&[
        "CPU µs a request (in user space)",
        "With no access log",
        "With one",
        "The log's cost",
    ]);
    for (name, without, with) in [
        ("nginx", nginx, nginx_logging),
        ("nginx, `buffer=64k`", nginx, nginx_buffering),
        ("tidegate", tidegate, tidegate_logging),
    ] {
        row(&[
            name,
            &both(without),
            &both(with),
            &format!("{:.2}", with.total - without.total),
        ]);
    }
}

fn lone_master() -> Redis {
    let redis = Redis::with(&format!(
        "cluster-enabled yes\ncluster-port {}\ncluster-announce-ip 127.0.0.1",
        free_port()
    ));
    redis.ask("CLUSTER ADDSLOTSRANGE 0 16383");
    redis.wait_until("CLUSTER INFO", "cluster_state:ok");
    redis
}

fn store(rig: &Rig) {
    heading(&[
        "CPU µs a request, proxy + store",
        "tidegate alone",
        "With a store",
        "Store commands for 100 requests",
        "Traefik with a store",
        "Ratio",
    ]);
    for (case, work, load, is_cluster) in [
        ("100,000 callers", Work::Callers, Load::Callers, false),
        (
            "the same, on a Cluster of one master",
            Work::Callers,
            Load::Callers,
            true,
        ),
        ("one hot caller", Work::Plain, Load::Plain, false),
        ("a refused flood", Work::Refused, Load::Refused, false),
    ] {
        let with_store = |start: &dyn Fn(&Redis) -> Option<Peer>| {
            let redis = if is_cluster {
                lone_master()
            } else {
                Redis::start()
            };
            start(&redis).map(|peer| Peer {
                store: Some(redis),
                ..peer
            })
        };
        let table = |redis: &Redis| format!("{}cluster = {is_cluster}", redis.table());
        let ours =
            with_store(&|redis| Some(rig.tidegate(work, "threads = 1", &table(redis)))).unwrap();
        let alone = rig.tidegate(work, "threads = 1", "");
        let (alone, shared, traefik) = match with_store(&|redis| rig.traefik(work, redis)) {
            Some(traefik) => {
                let [alone, shared, traefik] = compare(rig, &[alone, ours, traefik], load);
                (alone, shared, Some(traefik))
            }
            None => {
                let [alone, shared] = compare(rig, &[alone, ours], load);
                (alone, shared, None)
            }
        };
        let sum = |cost: Cost| format!("{:.1} + {:.1}", cost.total, cost.store);
        let ratio = |peer: Cost| {
            format!(
                "{:.1}",
                (peer.total + peer.store) / (shared.total + shared.store)
            )
        };
        row(&[
            case,
            &format!("{:.1}", alone.total),
            &sum(shared),
            &format!("{:.2}", 100.0 * shared.commands),
            &traefik.map_or("not installed".into(), sum),
            &traefik.map(ratio).unwrap_or_default(),
        ]);
    }
}
