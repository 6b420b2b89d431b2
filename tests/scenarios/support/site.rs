//! The real binary, with a directory of its own, in front of an upstream.

use super::{Client, Message, Process, Request, Upstream, eventually, get, output, tool};
use rustix::process::Signal;
use sha2::{Digest, Sha256};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;
use tempfile::TempDir;
use toml::{Table, Value};

pub const TOKEN: &str = "the-token-of-the-operator";

/// What a scenario's file is laid over.
const BASE: &str = "
server = { threads = 2, admin = '127.0.0.1:0', admin_token_file = 'admin.token', max_keys = 20000 }
listeners = [{ address = '127.0.0.1:0' }]
upstreams.default.servers = '{upstream}'
credentials.keys_file = 'keys.toml'
";

/// Each key's text is its name.
const KEYS: [(&str, &str); 5] = [
    ("ann-laptop", "account = 'ann'\napp = 'crm'"),
    ("ann-phone", "account = 'ann'\napp = 'crm'"),
    ("ann-other-app", "account = 'ann'\napp = 'mail'"),
    ("bob", "account = 'bob'\napp = 'crm'"),
    ("cy", "account = 'cy'\nplan = 'pro'"),
];

/// The one that Cargo built, unless `TEST_BINARY` names another.
pub fn binary() -> &'static str {
    static NAMED: LazyLock<Option<String>> = LazyLock::new(|| std::env::var("TEST_BINARY").ok());
    NAMED.as_deref().unwrap_or(env!("CARGO_BIN_EXE_tidegate"))
}

pub fn tidegate() -> Command {
    let mut command = Command::new(binary());
    command
        .env_remove("STATE_DIRECTORY")
        .env_remove("NOTIFY_SOCKET");
    command
}

/// The binary, with a wall clock that starts at this time in UTC.
pub fn tidegate_at(time: &str) -> Command {
    // The `faketime` command would stand between the test and tidegate, so its library is loaded
    // directly. The dynamic loader expands `$LIB`.
    let mut command = tidegate();
    command
        .env("LD_PRELOAD", "/usr/$LIB/faketime/libfaketimeMT.so.1")
        .env("FAKETIME", format!("@{time}"))
        .env("FAKETIME_DONT_FAKE_MONOTONIC", "1")
        .env("TZ", "UTC");
    command
}

pub fn keys_file(keys: &[(&str, &str)]) -> String {
    keys.iter()
        .map(|(key, members)| {
            format!(
                "[[keys]]\nsha256 = '{}'\nname = '{key}'\n{members}\n",
                hex::encode(Sha256::digest(key))
            )
        })
        .collect()
}

fn lay_over(base: &mut Table, over: Table) {
    for (key, value) in over {
        match (base.get_mut(&key), value) {
            (Some(Value::Table(below)), Value::Table(above)) => lay_over(below, above),
            (_, value) => _ = base.insert(key, value),
        }
    }
}

pub struct Site {
    process: Option<Process>,
    pub upstream: Upstream,
    directory: TempDir,
}

impl Site {
    pub fn start(file: &str) -> Self {
        Self::before(Upstream::start(), file)
    }

    pub fn before(upstream: Upstream, file: &str) -> Self {
        Self::prepare(upstream, file, &[]).started()
    }

    /// Writes the files, and starts nothing.
    pub fn prepare(upstream: Upstream, file: &str, others: &[(&str, &str)]) -> Self {
        let site = Self {
            process: None,
            upstream,
            directory: TempDir::new().unwrap(),
        };
        site.write("admin.token", TOKEN);
        site.write("keys.toml", keys_file(&KEYS));
        others
            .iter()
            .for_each(|(name, text)| site.write(name, text));
        site.configure(file);
        site
    }

    pub fn started(mut self) -> Self {
        self.launch(tidegate());
        self
    }

    /// `program` ends with the binary. Any process that was running is killed.
    pub fn launch(&mut self, mut program: Command) {
        self.process = None;
        self.process
            .insert(Process::start(
                program
                    .args(["run", "-c"])
                    .arg(self.directory.path().join("tidegate.toml")),
            ))
            .wait_for("INFO ready");
    }

    pub fn stop(&mut self) {
        self.process().signal(Signal::TERM);
        self.wait();
    }

    #[track_caller]
    pub fn wait(&mut self) {
        assert!(self.process.as_mut().unwrap().wait().success());
    }

    pub fn restart(&mut self) {
        self.stop();
        self.launch(tidegate());
    }

    pub fn process(&self) -> &Process {
        self.process.as_ref().unwrap()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn write(&self, name: &str, text: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), text).unwrap();
    }

    /// The whole file. With `TEST_EXPRESS=off`, Pingora forwards every request.
    pub fn file(&self, file: &str) -> String {
        let [mut whole, over] = [BASE, file].map(|text| {
            text.replace("{upstream}", &self.upstream.url())
                .parse::<Table>()
                .unwrap()
        });
        whole["server"].as_table_mut().unwrap().insert(
            "express".into(),
            (std::env::var("TEST_EXPRESS").as_deref() != Ok("off")).into(),
        );
        lay_over(&mut whole, over);
        whole.to_string()
    }

    pub fn configure(&self, file: &str) {
        self.write("tidegate.new", self.file(file));
        std::fs::rename(self.path("tidegate.new"), self.path("tidegate.toml")).unwrap();
    }

    /// Makes a change, and waits for the reload that follows. Says whether that succeeded.
    pub fn after(&self, change: impl FnOnce()) -> bool {
        let reloads = || {
            ["ok", "error"]
                .map(|result| self.metric(&format!("config_reloads_total{{result=\"{result}\"}}")))
        };
        let before = reloads();
        change();
        eventually("a reload", || Some(reloads()).filter(|now| *now != before))[0] > before[0]
    }

    #[track_caller]
    pub fn reload(&self, file: &str) {
        assert!(self.after(|| {
            self.configure(file);
            self.process().signal(Signal::HUP);
        }));
    }

    pub fn listener(&self, index: usize) -> SocketAddr {
        self.process()
            .log()
            .lines()
            .filter_map(|line| line.split_once("INFO listening on "))
            .nth(index)
            .unwrap()
            .1
            .parse()
            .unwrap()
    }

    pub fn address(&self) -> SocketAddr {
        self.listener(0)
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address())
    }

    pub fn admin_address(&self) -> SocketAddr {
        self.process()
            .wait_for("admin listening on ")
            .parse()
            .unwrap()
    }

    pub fn connect(&self) -> Client {
        Client::connect(self.address(), None)
    }

    /// On a connection of its own.
    #[track_caller]
    pub fn send(&self, request: &Request) -> Message {
        Client::connect(self.address(), request.source).send(request)
    }

    #[track_caller]
    pub fn get(&self, target: &str) -> Message {
        self.send(&get(target))
    }

    /// The statuses of the same request sent again and again, on one connection.
    pub fn statuses(&self, request: &Request, times: usize) -> Vec<u16> {
        let mut client = Client::connect(self.address(), request.source);
        (0..times).map(|_| client.send(request).status).collect()
    }

    /// How many of that many get 200.
    pub fn passes(&self, request: &Request, times: usize) -> usize {
        super::count(&self.statuses(request, times), 200)
    }

    /// Sends only the head, and waits until tidegate asks for the body.
    pub fn begin_body(&self, request: Request) -> Client {
        let bytes = request.header("Expect", "100-continue").bytes();
        let mut client = self.connect();
        client.write(&bytes[..memchr::memmem::find(&bytes, b"\r\n\r\n").unwrap() + 4]);
        client.expect("HTTP/1.1 100 Continue\r\n\r\n");
        client
    }

    pub fn admin(&self, request: &Request) -> Message {
        Client::connect(self.admin_address(), None).send(request)
    }

    /// A series, without `tidegate_`.
    #[track_caller]
    pub fn metric(&self, series: &str) -> u64 {
        let (text, prefix) = (
            self.admin(&get("/metrics")).text(),
            format!("tidegate_{series} "),
        );
        text.lines()
            .find_map(|line| line.strip_prefix(&prefix))
            .unwrap_or_else(|| panic!("{series} is not in:\n{text}"))
            .parse()
            .unwrap()
    }

    #[track_caller]
    pub fn wait_for_metric(&self, series: &str, value: u64) {
        eventually(&format!("{series} to be {value}"), || {
            (self.metric(series) == value).then_some(())
        });
    }

    /// A command on this site's file.
    pub fn command(&self, words: &[&str]) -> Command {
        let mut command = tidegate();
        command
            .args(words)
            .arg("-c")
            .arg(self.path("tidegate.toml"));
        command
    }

    /// An operator's command, as people read it.
    #[track_caller]
    pub fn ask(&self, words: &[&str]) -> String {
        output(
            self.command(words)
                .args(["--admin", &self.admin_address().to_string()]),
        )
    }

    #[track_caller]
    pub fn ask_json(&self, words: &[&str]) -> serde_json::Value {
        serde_json::from_str(&self.ask(&[words, &["--json"]].concat())).unwrap()
    }
}
