//! Mixed traffic through two nodes while everything around them fails in turn. It runs for 25 minutes, or for
//! `SOAK_SECONDS`. The first node is never restarted, so that a leak would show in it. Then one node is
//! besieged for a fifth as long.

#[path = "../common/mod.rs"]
mod common;
mod ledger;
mod probes;
mod traffic;

use common::support::*;
use common::*;
use ledger::{ALLOWANCE, Lapse, Scope};
use probes::{BAN_SECONDS, BANS_BEGUN, BANS_MADE, STRIKES, TOKEN_BUDGET};
use rustix::process::Signal;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};
use traffic::Node;

/// A node whose resident memory ever passes this fails the run.
const MEMORY_CAP: u64 = 128 << 20;
/// Counts are saved every 2 s.
const LOST_BY_A_KILL: Duration = Duration::from_secs(3);
const CATCHING_UP: Duration = Duration::from_secs(5);

struct World {
    nodes: [Site; 2],
    listeners: [Node; 2],
    peers: Peers,
    lapses: Vec<Lapse>,
}

/// The servers that the nodes call.
struct Peers {
    upstreams: [Upstream; 2],
    model: Upstream,
    keys: Arc<ListServer>,
    store: Redis,
}

fn file(node: Node, peers: &Peers, is_express: bool) -> String {
    let routes = ["node", "fleet", "open"].map(|name| {
        format!(
            "[[routes]]\nname = '{name}-mcp'\npaths = '/{name}/mcp'\nmcp = {{}}\nlimits = '{name}'\n\
             [[routes]]\nname = '{name}'\npaths = '/{name}'\nlimits = '{name}'\n"
        )
    });
    let model_routes = ["node", "fleet"].map(|name| {
        format!(
            "[[routes]]\npaths = '/{name}/v1/**'\nupstream = 'model'\nlimits = '{name}-tokens'\n"
        )
    });
    format!(
        "listeners = [{{ address = '{proxy}' }}, {{ address = '{checks}', decide_for = 'nginx' }}]
         upstreams.default.servers = {upstreams:?}
         upstreams.model.servers = '{model}'
         store = {{ url = '{store}', timeout = '500ms' }}
         credentials.keys_file = {keys}
         [server]
         state_dir = 'state'
         trusted_proxies = ['127.0.0.1']
         max_keys = 200000
         express = {is_express}
         access_log = '/dev/null'
         watch = false
         [replies.fine]
         status = 200
         [limits]
         node = {{ rate = '{ALLOWANCE}/h', shared = false }}
         fleet = {{ rate = '{ALLOWANCE}/h' }}
         open = {{ rate = '5/s', algorithm = 'smooth', shared = false }}
         node-tokens = {{ rate = '{TOKEN_BUDGET}/h', unit = 'tokens', shared = false }}
         fleet-tokens = {{ rate = '{TOKEN_BUDGET}/h', unit = 'tokens' }}
         strict = {{ rate = '{STRIKES}/h', shared = false, ban = {{ after = {STRIKES}, for = '{BAN_SECONDS}s' }} }}
         [[routes]]
         paths = '/strict'
         limits = 'strict'
         reply = 'fine'
         [[routes]]
         paths = '/keyed'
         require_credential = true
         {routes}{model_routes}",
        proxy = node.proxy,
        checks = node.checks,
        upstreams = peers.upstreams.each_ref().map(Upstream::url),
        model = peers.model.url(),
        store = peers.store.url(),
        keys = peers.keys.source(),
        routes = routes.concat(),
        model_routes = model_routes.concat(),
    )
}

impl World {
    fn new() -> Self {
        let peers = Peers {
            upstreams: [free_port(), free_port()].map(traffic::upstream),
            model: model::model_server(),
            keys: ListServer::start(&probes::key_list(1)).into(),
            store: Redis::with("appendonly yes\nappendfsync no"),
        };
        let free_address = || ([127, 0, 0, 1], free_port()).into();
        let listeners = [(); 2].map(|()| Node {
            proxy: free_address(),
            checks: free_address(),
        });
        let nodes = listeners.map(|node| Site::start(&file(node, &peers, true)));
        nodes
            .iter()
            .for_each(|node| node.wait_for_metric("store_up", 1));
        Self {
            nodes,
            listeners,
            peers,
            lapses: Vec::new(),
        }
    }

    fn reload(&self, is_express: bool) {
        for (node, listeners) in self.nodes.iter().zip(self.listeners) {
            node.reload(&file(listeners, &self.peers, is_express));
        }
    }

    /// Each node's `top` covers both, and counts each ban once. `old_bans` have had time to spread.
    fn check_top(&self, old_bans: usize) {
        for node in &self.nodes {
            // The first node's file may be broken on purpose, and both have the same token.
            let mut command = self.nodes[1].command(&["top", "--json"]);
            command.args(["--admin", &node.admin_address().to_string()]);
            let top: serde_json::Value = serde_json::from_str(&output(&mut command)).unwrap();
            let whole = serde_json::json!({ "nodes": 2, "silent": [], "error": null });
            assert_eq!(top["fleet"], whole);
            let bans = top["bans_in_force"].as_u64().unwrap() as usize;
            let expected = old_bans..=BANS_BEGUN.load(SeqCst);
            assert!(
                expected.contains(&bans),
                "top has {bans} bans, not {expected:?}"
            );
        }
    }

    /// Until a node has reached the store, it counts alone.
    fn away_from_the_store(&mut self, fault: impl FnOnce(&mut Self)) {
        let began = Instant::now();
        fault(self);
        sleep(CATCHING_UP.as_millis() as u64);
        self.lapses.push(Lapse {
            scope: Scope::Fleet,
            during: began..Instant::now(),
        });
    }

    fn fail(&mut self, turn: usize) {
        match turn % 9 {
            0 => self.reload(false),
            1 => self.away_from_the_store(|world| world.nodes[1].restart()),
            2 => self.reload(true),
            3 => {
                let dying = &mut self.peers.upstreams[turn % 2];
                dying.stop();
                sleep(2000);
                *dying = traffic::upstream(dying.address.port());
            }
            4 => self.away_from_the_store(|world| {
                world.peers.store.process().signal(Signal::STOP);
                sleep(2000);
                world.peers.store.process().signal(Signal::CONT);
            }),
            5 => self.away_from_the_store(|world| {
                let began = Instant::now() - LOST_BY_A_KILL;
                world.nodes[1].process().signal(Signal::KILL);
                // Its last responses are read before the lapse ends, and the next process's first ones after.
                sleep(300);
                world.lapses.push(Lapse {
                    scope: Scope::Node(1),
                    during: began..Instant::now(),
                });
                world.nodes[1].launch(tidegate());
            }),
            6 => _ = self.peers.store.ask("SCRIPT FLUSH"),
            7 => self.away_from_the_store(|world| {
                world.peers.store.kill();
                sleep(2000);
                world.peers.store.revive();
            }),
            _ => assert!(!self.nodes[0].after(|| {
                self.nodes[0].write("tidegate.toml", "[[routes");
                self.nodes[0].process().signal(Signal::HUP);
            })),
        }
    }

    /// Gives the first node's resident memory after each turn.
    fn keep_failing(&mut self, until: Instant) -> Vec<f64> {
        let turn = |turn| {
            self.fail(turn);
            let old_bans = BANS_MADE.load(SeqCst);
            sleep(3000);
            self.check_top(old_bans);
            self.peers.model.take();
            for request in self.peers.upstreams.iter().flat_map(Upstream::take) {
                assert!(
                    request.line.ends_with(" HTTP/1.1"),
                    "an upstream got stray bytes: {}",
                    request.line
                );
            }
            self.nodes
                .iter()
                .for_each(|node| assert!(node.process().memory("VmHWM") < MEMORY_CAP));
            self.nodes[0].process().memory("VmRSS") as f64 / 1e6
        };
        (0..)
            .take_while(|_| Instant::now() < until)
            .map(turn)
            .collect()
    }
}

fn main() {
    // In a shorter run the history of callers is still filling, which looks like a leak.
    let length = std::env::var("SOAK_SECONDS").map_or(1500, |seconds| seconds.parse().unwrap());
    let (mut world, until) = (World::new(), Instant::now() + Duration::from_secs(length));
    let nodes = world.listeners;
    let descriptors = world.nodes[0].process().descriptors();
    // A third of the callers reach the first node over HTTP/2, through a tidegate that has no limits.
    let front = Site::start(&format!(
        "server.trusted_proxies = '127.0.0.1'\nupstreams.default.servers = 'h2c://{}'",
        nodes[0].proxy
    ));
    let fronted = Node {
        proxy: front.address(),
        ..nodes[0]
    };
    let ways = [nodes, nodes, [fronted, nodes[1]]];
    let keys = world.peers.keys.clone();
    let (memory, ledgers, findings) = std::thread::scope(|scope| {
        let send =
            |thread| scope.spawn(move || traffic::send(thread, ways[thread % ways.len()], until));
        let callers: Vec<_> = (0..traffic::THREADS).map(send).collect();
        let probes = [
            ("Bans", scope.spawn(|| probes::bans(nodes, until))),
            (
                "Token budgets",
                scope.spawn(|| probes::tokens(nodes, until)),
            ),
            (
                "Keys from a URL",
                scope.spawn(|| probes::keys(nodes, &keys, until)),
            ),
        ];
        (
            world.keep_failing(until),
            callers
                .into_iter()
                .map(|thread| thread.join().unwrap())
                .collect::<Vec<_>>(),
            probes.map(|(name, thread)| (name, thread.join().unwrap())),
        )
    });
    let mut ledger = ledger::Ledger::default();
    for part in ledgers {
        ledger.accounts.extend(part.accounts);
        ledger.checks += part.checks;
    }
    let mut audit = ledger.audit(&world.lapses);
    // Idle upstream connections close meanwhile.
    sleep(5000);
    let left_open = world.nodes[0].process().descriptors();
    let quarters: Vec<_> = memory
        .chunks(memory.len().div_ceil(4))
        .map(|part| median(part.into()))
        .collect();

    heading(&[
        "Failures",
        "Passed",
        "Refused",
        "Unanswered",
        "Excess within the bounds",
        "Faults",
    ]);
    let figures = [
        memory.len(),
        audit.passed,
        audit.refused,
        audit.unanswered,
        audit.excess,
        audit.faults.len(),
    ];
    row(&figures
        .map(|figure| figure.to_string())
        .each_ref()
        .map(String::as_str));
    heading(&["Probe", "Checked", "Excused by a lapse", "Faults"]);
    for (name, findings) in &findings {
        let faults = findings.faults(&world.lapses);
        let figures = [
            findings.checked,
            findings.failed() - faults.len(),
            faults.len(),
        ];
        let [checked, excused, failed] = figures.map(|figure| figure.to_string());
        row(&[name, &checked, &excused, &failed]);
        assert!(findings.checked > findings.failed());
        audit.faults.extend(faults);
    }
    println!(
        "\nChecks for another proxy in the ledger: {}.",
        ledger.checks
    );
    println!(
        "\nResident MB in each quarter: {quarters:.1?}. Descriptors: {descriptors} at first, {left_open} at last."
    );
    assert!(
        audit.faults.is_empty(),
        "{:#?}",
        &audit.faults[..audit.faults.len().min(20)]
    );
    assert!(audit.passed > 0 && audit.refused > 0 && ledger.checks > 0);
    assert!(
        quarters[quarters.len() - 1] < quarters[quarters.len() - 2] * 1.1,
        "memory still grows"
    );
    assert!(left_open <= descriptors + 4, "descriptors leak");
    assert!(
        world
            .nodes
            .iter()
            .all(|node| !node.process().log().contains("panicked"))
    );
    drop(world);
    siege(Duration::from_secs(length / 5));
}
