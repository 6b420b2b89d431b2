//! What it costs to decide for another proxy.

use crate::common::support::Redis;
use crate::common::{heading, row};
use crate::load::{Cost, Load, compare};
use crate::peers::{Peer, Rig, Work, nginx_file};

pub fn compare_all(rig: &Rig) {
    one_check(rig);
    behind_traefik(rig);
}

fn decider(rig: &Rig, proxy: &str, tables: &str) -> Peer {
    let command = [crate::common::support::binary(), "run", "-c"];
    let peer = rig.start("tidegate", Work::Plain, &command, "toml", |port| {
        let file = rig.tidegate_file(Work::Plain, "threads = 1", tables, port);
        file.replace(
            &format!(":{port}'"),
            &format!(":{port}'\ndecide_for = '{proxy}'"),
        )
    });
    peer.process.wait_for("INFO ready");
    peer
}

fn one_check(rig: &Rig) {
    let nginx = rig.start(
        "nginx",
        Work::Plain,
        &["nginx", "-p", ".", "-c"],
        "conf",
        |port| {
            nginx_file(&format!(
                "access_log off; server {{ listen 127.0.0.1:{port}; location / {{ return 204; }} }}"
            ))
        },
    );
    let [nginx, ours] = compare(rig, &[nginx, decider(rig, "nginx", "")], Load::Check);
    heading(&[
        "CPU µs a request",
        "nginx, `return 204`",
        "tidegate",
        "Ratio",
    ]);
    row(&[
        "a check that passes",
        &format!("{:.1}", nginx.total),
        &format!("{:.1}", ours.total),
        &format!("{:.2}", nginx.total / ours.total),
    ]);
}

fn behind_traefik(rig: &Rig) {
    let [own_store, our_store] = [Redis::start(), Redis::start()];
    let Some(limiting) = rig.traefik(Work::Plain, &own_store) else {
        println!("Traefik is not installed.");
        return;
    };
    let decider = decider(rig, "traefik", &our_store.table());
    let asking = rig.traefik_with(Work::Plain, &format!("[http.middlewares.limit.forwardAuth]\naddress = 'http://{}/check'\nauthResponseHeaders = ['X-Tidegate-Account']", decider.address));
    let peers = [
        Peer {
            store: Some(own_store),
            ..limiting
        },
        Peer {
            store: Some(our_store),
            decider: Some(decider.process),
            ..asking
        },
    ];
    let [own, ours] = compare(rig, &peers, Load::Plain).map(|cost: Cost| cost.total + cost.store);
    heading(&[
        "CPU µs a request, with Redis's",
        "Traefik's own limiter",
        "Traefik and tidegate",
        "Ratio",
    ]);
    row(&[
        "one caller",
        &format!("{own:.0}"),
        &format!("{ours:.0}"),
        &format!("{:.2}", own / ours),
    ]);
}
