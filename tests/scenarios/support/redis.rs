//! A real Redis or Valkey. `TEST_STORE=valkey` picks Valkey.

use super::{Process, eventually, free_port, output, tool};
use tempfile::TempDir;

pub struct Redis {
    pub port: u16,
    process: Option<Process>,
    directory: TempDir,
    is_sentinel: bool,
}

fn program(name: &str) -> String {
    format!("{}-{name}", std::env::var("TEST_STORE").as_deref().unwrap_or("redis"))
}

impl Redis {
    pub fn start() -> Self {
        Self::with("")
    }

    /// `settings` are more lines for its file.
    pub fn with(settings: &str) -> Self {
        let (port, directory) = (free_port(), TempDir::new().unwrap());
        let is_sentinel = settings.starts_with("sentinel");
        let storage = if is_sentinel { "" } else { "save \"\"\nrepl-diskless-sync-delay 0\n" };
        let file = format!("port {port}\nbind 127.0.0.1\ndir {}\n{storage}{settings}\n", directory.path().display());
        std::fs::write(directory.path().join("server.conf"), file).unwrap();
        let mut redis = Self { port, process: None, directory, is_sentinel };
        redis.revive();
        redis
    }

    /// Three masters, and a replica of each if asked for.
    pub fn cluster(has_replicas: bool) -> Vec<Self> {
        let node =
            |_| Self::with(&format!("cluster-enabled yes\ncluster-node-timeout 1000\ncluster-port {}", free_port()));
        let nodes: Vec<_> = (0..if has_replicas { 6 } else { 3 }).map(node).collect();
        let mut create = tool(&[&program("cli"), "--cluster", "create"]);
        create.args(nodes.iter().map(|node| format!("127.0.0.1:{}", node.port)));
        output(create.args(["--cluster-yes", "--cluster-replicas", if has_replicas { "1" } else { "0" }]));
        nodes.iter().for_each(|node| node.wait_until("CLUSTER INFO", "cluster_state:ok"));
        nodes
    }

    /// Starts it again, empty.
    pub fn revive(&mut self) {
        let mut server = tool(&[&program("server")]);
        server.arg(self.directory.path().join("server.conf")).args(self.is_sentinel.then_some("--sentinel"));
        self.process = Some(Process::start(&mut server));
        super::wait_for_port(self.port);
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    pub fn process(&self) -> &Process {
        self.process.as_ref().unwrap()
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// The `[store]` table. The long timeout keeps a busy test machine from looking like an outage.
    pub fn table(&self) -> String {
        format!("[store]\nurl = '{}'\ntimeout = '5s'\n", self.url())
    }

    pub fn ask(&self, command: &str) -> String {
        output(tool(&[&program("cli"), "-p", &self.port.to_string()]).args(command.split(' ')))
    }

    #[track_caller]
    pub fn wait_until(&self, command: &str, holds: &str) {
        eventually(holds, || self.ask(command).contains(holds).then_some(()));
    }

    /// Those inside scripts count too.
    pub fn commands(&self) -> u64 {
        self.ask("INFO stats")
            .lines()
            .find_map(|line| line.strip_prefix("total_commands_processed:"))
            .unwrap()
            .trim()
            .parse()
            .unwrap()
    }
}
