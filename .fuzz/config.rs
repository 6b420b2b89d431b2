//! The configuration, and the lists and databases that it names. Loading a policy fetches nothing.

use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::{Arc, LazyLock};
use tempfile::{NamedTempFile, TempDir};
use tidegate::clock::WallTime;
use tidegate::config::{Database, Files, Policy, Remote, Subject};
use tidegate::policy_tests;

/// The value of `$SECRET`. It is in no seed, so an error that shows it has leaked it.
const SECRET: &str = "q7Zx-never-shown-93";

/// Sets the variables that the seeds name.
pub fn set_variables() {
    let variables = [
        ("SECRET", SECRET),
        ("RATE", "3/min"),
        ("NUMBER", "2"),
        ("LIST", "['10.0.0.0/8', '::1']"),
        ("EMPTY", ""),
    ];
    for (name, value) in variables {
        // SAFETY: libFuzzer calls this before it starts any thread.
        unsafe { std::env::set_var(name, value) };
    }
}

/// An error shows no variable's value, and the tests in a valid file run to their end.
pub fn configuration(input: &[u8]) {
    static EMPTY: LazyLock<TempDir> = LazyLock::new(|| TempDir::new().unwrap());
    let text = String::from_utf8_lossy(input);
    match Policy::parse(&EMPTY.path().join("tidegate.toml"), &text) {
        Err(errors) => {
            let message = errors.to_string();
            assert!(!errors.0.is_empty());
            assert!(
                !message.contains(SECRET) || text.contains(SECRET),
                "{message}"
            );
        }
        // A test may ask for millions of requests, which would look like a hang.
        Ok(_) if has_long_test(&text) => {}
        Ok(policy) => _ = policy_tests::run(policy, WallTime::from_unix_seconds(1_800_000_000)),
    }
}

fn has_long_test(text: &str) -> bool {
    let mut values = text.split("passes").skip(1);
    values.any(|rest| rest.bytes().take(16).filter(u8::is_ascii_digit).count() > 3)
}

/// A configuration that names one list at a URL.
struct ListUser {
    file: NamedTempFile,
    remote: Remote,
}

impl ListUser {
    /// `{source}` in `keys` stands for the list.
    fn new(keys: &str) -> Self {
        let keys = keys.replace("{source}", "{ url = 'http://127.0.0.1/list' }");
        let text = format!(
            "listeners = [{{ address = '127.0.0.1:0' }}]
             upstreams.default.servers = 'http://127.0.0.1'\n{keys}"
        );
        let mut file = NamedTempFile::new().unwrap();
        file.write_all(text.as_bytes()).unwrap();
        let policy = Policy::parse(file.path(), &text).unwrap();
        let mut remotes = policy.url_sources.into_iter().map(|source| source.remote);
        let remote = remotes.find(|remote| remote.url.path() == "/list").unwrap();
        Self { file, remote }
    }

    /// A list is accepted, or refused with a cause.
    fn load(&self, list: &[u8]) {
        let mut files = Files::default();
        files.set_copy(&self.remote, Arc::new(String::from_utf8_lossy(list).into()));
        if let Err(errors) = Policy::load(self.file.path(), &mut files) {
            assert!(!errors.to_string().is_empty());
        }
    }
}

pub fn key_list(input: &[u8]) {
    static USER: LazyLock<ListUser> =
        LazyLock::new(|| ListUser::new("credentials.keys_file = {source}"));
    USER.load(input);
}

pub fn override_list(input: &[u8]) {
    static USER: LazyLock<ListUser> = LazyLock::new(|| {
        ListUser::new(
            "credentials.keys_file = { url = 'http://127.0.0.1/list-of-keys' }
             routes = [{ paths = '/**', limits = 'a' }]
             [limits.a]
             rate = '5/min'
             algorithm = 'smooth'
             per = ['account', 'app']
             overrides = [{source}]",
        )
    });
    USER.load(input);
}

pub fn address_list(input: &[u8]) {
    static USER: LazyLock<ListUser> =
        LazyLock::new(|| ListUser::new("server.trusted_proxies = [{source}]"));
    USER.load(input);
}

/// A database that loads can be asked about any address.
pub fn database(input: &[u8]) {
    let addresses: [IpAddr; 3] = [
        Ipv4Addr::new(192, 0, 2, 1).into(),
        Ipv4Addr::BROADCAST.into(),
        Ipv6Addr::from_bits(u128::MAX).into(),
    ];
    for subject in [Subject::Asn, Subject::Country] {
        if let Ok(database) = Database::parse(input, subject) {
            for address in addresses {
                database.values.get(address.into());
            }
        }
    }
}
