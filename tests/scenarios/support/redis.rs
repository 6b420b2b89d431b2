//! A real Redis or Valkey. `TEST_STORE=valkey` picks Valkey.

use super::{Process, eventually, free_port, output, repository, tool};
use std::path::Path;
use std::process::Command;
use tempfile::TempDir;

pub struct Redis {
    pub port: u16,
    process: Option<Process>,
    directory: TempDir,
    is_sentinel: bool,
}

fn program(name: &str) -> String {
    format!(
        "{}-{name}",
        std::env::var("TEST_STORE").as_deref().unwrap_or("redis")
    )
}

impl Redis {
    pub fn start() -> Self {
        Self::with("")
    }

    /// It has the user `tidegate`, with the password and the permissions that the manual gives.
    pub fn with_documented_rights() -> Self {
        let manual = std::fs::read_to_string(repository("docs/fleet.md")).unwrap();
        let mut lines = manual.lines();
        Self::with(
            lines
                .find(|line| line.starts_with("user tidegate "))
                .unwrap(),
        )
    }

    /// `settings` are more lines for its file.
    pub fn with(settings: &str) -> Self {
        let (port, directory) = (free_port(), TempDir::new().unwrap());
        let is_sentinel = settings.starts_with("sentinel");
        let storage = if is_sentinel {
            ""
        } else {
            "save \"\"\nrepl-diskless-sync-delay 0\n"
        };
        let file = format!(
            "port {port}\nbind 127.0.0.1\ndir {}\n{storage}{settings}\n",
            directory.path().display()
        );
        std::fs::write(directory.path().join("server.conf"), file).unwrap();
        let mut redis = Self {
            port,
            process: None,
            directory,
            is_sentinel,
        };
        redis.revive();
        redis
    }

    /// Three masters, and a replica of each if asked for.
    pub fn cluster(has_replicas: bool) -> Vec<Self> {
        let nodes: Vec<_> = (0..if has_replicas { 6 } else { 3 })
            .map(|_| Self::member(""))
            .collect();
        let ports: Vec<_> = nodes.iter().map(|node| node.port).collect();
        Self::join(
            &nodes,
            &ports,
            &["--cluster-replicas", if has_replicas { "1" } else { "0" }],
        );
        nodes
    }

    /// Three masters that speak TLS and ask for a client certificate. Gives the TLS port of one too.
    pub fn tls_cluster(authority: &Path, certificate_and_key: &Path) -> (Vec<Self>, u16) {
        let [authority, own] = [authority, certificate_and_key].map(|path| path.to_str().unwrap());
        let files =
            format!("tls-ca-cert-file {authority}\ntls-cert-file {own}\ntls-key-file {own}");
        let ports = [(); 3].map(|()| free_port());
        let nodes =
            ports.map(|port| Self::member(&format!("tls-port {port}\ntls-cluster yes\n{files}")));
        Self::join(
            &nodes,
            &ports,
            &["--tls", "--cacert", authority, "--cert", own, "--key", own],
        );
        (nodes.into(), ports[0])
    }

    fn member(settings: &str) -> Self {
        Self::with(&format!(
            "cluster-enabled yes\ncluster-node-timeout 1000\ncluster-port {}\n{settings}",
            free_port()
        ))
    }

    fn join(nodes: &[Self], ports: &[u16], options: &[&str]) {
        let mut create = tool(&[&program("cli"), "--cluster", "create"]);
        output(
            create
                .args(ports.iter().map(|port| format!("127.0.0.1:{port}")))
                .arg("--cluster-yes")
                .args(options),
        );
        nodes
            .iter()
            .for_each(|node| node.wait_until("CLUSTER INFO", "cluster_state:ok"));
    }

    /// Starts it again, empty.
    pub fn revive(&mut self) {
        let mut server = tool(&[&program("server")]);
        server
            .arg(self.directory.path().join("server.conf"))
            .args(self.is_sentinel.then_some("--sentinel"));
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

    fn client(&self) -> Command {
        tool(&[&program("cli"), "-p", &self.port.to_string()])
    }

    pub fn ask(&self, command: &str) -> String {
        output(self.client().args(command.split(' ')))
    }

    /// Runs a Lua script that gives nothing back.
    #[track_caller]
    pub fn run(&self, script: &str) {
        assert_eq!(output(self.client().args(["EVAL", script, "0"])).trim(), "");
    }

    /// Its log has every command from here on.
    pub fn monitor(&self) -> Process {
        let monitor = Process::start(self.client().arg("MONITOR"));
        monitor.wait_for("OK");
        monitor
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
