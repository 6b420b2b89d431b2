//! `tidegate snippet`: the settings for a proxy that asks tidegate, or that forwards to it.

use super::{DEFAULT_FILE, print};
use crate::address::Address;
use crate::config::{DecideFor, Endpoint, Files, Listener, Policy};
use crate::reply::IDENTITY_HEADERS;
use anyhow::{Context, Result, bail, ensure};
use indexmap::IndexSet;
use std::net::Ipv4Addr;
use std::path::PathBuf;

/// How long a proxy waits for a check that is not held.
const TIMEOUT_SECONDS: u64 = 5;

#[derive(clap::Args)]
pub(super) struct Snippet {
    /// The proxy. It asks the listener whose `decide_for` names it, or else forwards to a plain listener
    #[arg(value_enum)]
    proxy: DecideFor,
    /// The configuration file
    #[arg(short, long, value_name = "FILE", default_value = DEFAULT_FILE)]
    config: PathBuf,
    /// The port that nginx or Caddy listens on
    #[arg(long, default_value_t = 80)]
    port: u16,
    /// Where the proxy forwards the requests that have passed
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:3000")]
    site: http::uri::Authority,
}

impl Snippet {
    pub fn run(self) -> Result<()> {
        let policy = Policy::load(&self.config, &mut Files::default())?;
        let proxy = self.proxy;
        let name = format!("{proxy:?}").to_lowercase();
        let (for_checks, for_hop) = match proxy {
            DecideFor::Nginx => (
                include_str!("snippets/nginx-decide.conf"),
                include_str!("snippets/nginx-hop.conf"),
            ),
            DecideFor::Traefik => (
                include_str!("snippets/traefik-decide.yml"),
                include_str!("snippets/traefik-hop.yml"),
            ),
            DecideFor::Caddy => (
                include_str!("snippets/caddy-decide.caddyfile"),
                include_str!("snippets/caddy-hop.caddyfile"),
            ),
            DecideFor::Envoy => (
                concat!(
                    include_str!("snippets/envoy-decide.yml"),
                    include_str!("snippets/envoy-cluster.yml")
                ),
                concat!(
                    include_str!("snippets/envoy-hop.yml"),
                    include_str!("snippets/envoy-cluster.yml")
                ),
            ),
        };
        let is_plain = |listener: &&Listener| {
            listener.tls.is_none() && !listener.proxy_protocol && !listener.redirect
        };
        let find = |mode| {
            policy
                .listeners
                .iter()
                .filter(is_plain)
                .find(|listener| listener.decide_for == mode)
        };
        let listener = find(Some(proxy)).or_else(|| find(None)).with_context(|| {
            format!("no listener suits {name}: add one without TLS, and with decide_for = \"{name}\" if it is to decide")
        })?;
        // Loading checks these only for `decide_for`, since it cannot know that a proxy forwards
        // to a plain listener.
        let proxies = &policy.server.proxies;
        ensure!(
            matches!(listener.address, Endpoint::Tcp(_)) || proxies.trusted.contains(Address::UNIX),
            "add \"unix\" to `trusted_proxies` under [server]"
        );
        ensure!(
            !proxies.trusted.is_empty(),
            "all callers would share one allowance: add the proxy's address to `trusted_proxies` under [server]"
        );
        ensure!(
            proxies.address_header == "x-forwarded-for",
            "the snippet names the caller in X-Forwarded-For: remove `client_address`"
        );

        let (address, host, port) = match (&listener.address, proxy) {
            (&Endpoint::Tcp(mut address), _) => {
                if address.ip().is_unspecified() {
                    address.set_ip(Ipv4Addr::LOCALHOST.into());
                }
                (
                    address.to_string(),
                    address.ip().to_string(),
                    address.port(),
                )
            }
            (Endpoint::Unix(path), DecideFor::Nginx) => {
                (format!("unix:{}", path.display()), String::new(), 0)
            }
            (Endpoint::Unix(path), DecideFor::Caddy) => {
                (format!("unix/{}", path.display()), String::new(), 0)
            }
            _ => bail!("the snippet for {name} needs a listener with an IP address"),
        };
        // A check may be held for a route's `delay`.
        let longest_delay = policy
            .routes
            .iter()
            .map(|route| route.delay.seconds())
            .max();
        let timeout = longest_delay.unwrap_or(0) + TIMEOUT_SECONDS;
        let template = if listener.decide_for.is_some() {
            for_checks
        } else {
            for_hop
        };
        let text = template
            .replace("%tidegate%", &address)
            .replace("%tidegate_host%", &host)
            .replace("%tidegate_port%", &port.to_string())
            .replace("%timeout%", &timeout.to_string())
            .replace("%site%", self.site.as_str())
            .replace("%port%", &self.port.to_string());
        let shown: IndexSet<_> = policy
            .routes
            .iter()
            .flat_map(|route| route.style.names_on_success())
            .collect();
        let text = repeat_lines(&text, "shown", shown);
        let text = repeat_lines(&text, "identity", IDENTITY_HEADERS);
        // The file says that the proxy overwrites these, so none that a caller sent may pass.
        print(&repeat_lines(
            &text,
            "trusted",
            proxies.headers.iter().map(String::as_str),
        ))
    }
}

/// Writes each line that has `%LIST%` once for each header name. `%LIST_variable%` is the name as
/// nginx spells it in a variable.
fn repeat_lines<'a>(
    text: &str,
    list: &str,
    names: impl IntoIterator<Item = &'a str> + Clone,
) -> String {
    let mut out = String::new();
    for line in text.split_inclusive('\n') {
        if !line.contains(&format!("%{list}")) {
            out += line;
            continue;
        }
        for name in names.clone() {
            let variable = name
                .to_ascii_lowercase()
                .replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
            out += &line
                .replace(&format!("%{list}%"), name)
                .replace(&format!("%{list}_variable%"), &variable);
        }
    }
    out
}
