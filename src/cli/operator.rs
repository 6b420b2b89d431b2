//! The commands that call a running proxy's admin API: `top`, `inspect`, `reset`, `why`, `block`
//! and `unblock`. They find its address and token in the configuration file.

use super::{ReportArgs, print, show, top};
use crate::config::{Endpoint, admin_access};
use anyhow::{Context, Result, anyhow, bail};
use reqwest::Method;
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::io::IsTerminal;
use std::net::SocketAddr;
use std::time::Duration;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

// ANSI escape sequences, for `top`.
const CLEAR_SCREEN: &str = "\x1b[2J";
const CURSOR_HOME: &str = "\x1b[H";
const CLEAR_LINE: &str = "\x1b[K";
const CLEAR_BELOW: &str = "\x1b[J";

#[derive(clap::Args)]
pub(super) struct AdminArgs {
    #[command(flatten)]
    pub report: ReportArgs,
    /// The admin listener, if not the file's
    #[arg(long, value_name = "ADDR")]
    admin: Option<SocketAddr>,
}

impl AdminArgs {
    /// Calls the API. An error in the response's body is returned as an error.
    pub fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        query: &[(&str, &str)],
    ) -> Result<T> {
        let (configured_address, tokens) = admin_access(&self.report.config)?;
        let address = self.admin.map(Endpoint::Tcp).or(configured_address);
        let (Some(address), Some(token)) = (address, tokens.into_iter().next()) else {
            bail!(
                "the operator's API is off: it needs both `admin` and `admin_token_file` under [server] in {}",
                self.report.config.display()
            );
        };
        let client = reqwest::blocking::Client::builder()
            .no_proxy()
            .tls_certs_only([])
            .timeout(REQUEST_TIMEOUT);
        let (client, host) = match &address {
            Endpoint::Tcp(address) => (client, address.to_string()),
            Endpoint::Unix(path) => (client.unix_socket(path.clone()), "localhost".into()),
        };
        let request = client
            .build()?
            .request(method, format!("http://{host}/api/{path}"))
            .query(query)
            .bearer_auth(token.0);
        let response = request.send().map_err(|error| {
            // The outer errors only repeat the URL. The innermost says what went wrong.
            let error = anyhow::Error::new(error);
            let cause = error.root_cause();
            anyhow!("tidegate does not respond on {address}: is it running? ({cause})")
        })?;
        let is_not_tidegate = || format!("what responds on {address} is not tidegate");
        if response.status().is_success() {
            return response.json().with_context(is_not_tidegate);
        }
        let body: Value = response.json().with_context(is_not_tidegate)?;
        let error = body["error"].as_str().with_context(is_not_tidegate)?;
        bail!("{}", error.replace(char::is_control, " "))
    }
}

#[derive(clap::Args)]
pub(super) struct Top {
    #[command(flatten)]
    api: AdminArgs,
    /// List only the routes whose name contains this
    #[arg(long, value_name = "TEXT")]
    route: Option<String>,
}

impl Top {
    /// Redraws the overview every second on a terminal, and prints it once anywhere else.
    pub fn run(self) -> Result<()> {
        let query = [("route", self.route.as_deref().unwrap_or_default())];
        let fetch = || self.api.call(Method::GET, "status", &query);
        let status = fetch()?;
        if self.api.report.json || !std::io::stdout().is_terminal() {
            return self.api.report.print(&status, top::overview);
        }
        // It draws in place and changes no mode, so Ctrl-C leaves the terminal as it was.
        print(CLEAR_SCREEN)?;
        let mut text = top::overview(&status);
        loop {
            redraw(&text)?;
            std::thread::sleep(Duration::from_secs(1));
            // An error is shown and is not fatal, so that `top` outlasts a restart of the proxy.
            text = match fetch() {
                Ok(status) => top::overview(&status),
                Err(error) => format!("{error:#}"),
            };
        }
    }
}

/// Draws `text` over the screen, cut to the terminal's size so that nothing wraps or scrolls.
fn redraw(text: &str) -> Result<()> {
    let (rows, columns) = match rustix::termios::tcgetwinsize(std::io::stdout()) {
        Ok(size) if size.ws_row > 1 => (usize::from(size.ws_row) - 1, size.ws_col.into()),
        _ => (usize::MAX, usize::MAX),
    };
    let mut screen = String::from(CURSOR_HOME);
    let mut lines: Vec<_> = text.lines().collect();
    if lines.len() > rows {
        lines.truncate(rows - 1);
        lines.push("There is more: enlarge the window, or run `tidegate top | less`.");
    }
    for line in lines {
        screen.push_str(CLEAR_LINE);
        screen.extend(line.chars().take(columns));
        screen.push('\n');
    }
    screen.push_str(CLEAR_BELOW);
    print(&screen)
}

#[derive(clap::Args)]
pub(super) struct Counter {
    #[command(flatten)]
    api: AdminArgs,
    /// The limit's name
    limit: String,
    /// One for each word of the limit's `per`, or the address of an anonymous caller
    #[arg(value_name = "VALUE")]
    values: Vec<String>,
    /// Which caller is meant, if the values name several
    #[arg(long = "as", value_name = "KIND")]
    kind: Option<String>,
}

impl Counter {
    /// Prints the caller's usage of the limit.
    pub fn inspect(self) -> Result<()> {
        self.print_usage(Method::GET, "inspect")
    }

    /// Resets the caller's counter, and prints its usage afterwards.
    pub fn reset(self) -> Result<()> {
        self.print_usage(Method::POST, "reset")
    }

    fn print_usage(&self, method: Method, path: &str) -> Result<()> {
        let mut query = vec![("limit", self.limit.as_str())];
        query.extend(self.values.iter().map(|value| ("value", value.as_str())));
        query.extend(self.kind.as_deref().map(|kind| ("as", kind)));
        let usage = self.api.call(method, path, &query)?;
        self.api.report.print(&usage, show::usage)
    }
}

#[derive(clap::Args)]
pub(super) struct Why {
    #[command(flatten)]
    api: AdminArgs,
    /// The id of a request that was refused, or that failed
    request_id: String,
}

impl Why {
    /// Prints why the request was refused.
    pub fn run(self) -> Result<()> {
        let refusal = self
            .api
            .call(Method::GET, "why", &[("id", &self.request_id)])?;
        self.api.report.print(&refusal, show::refusal)
    }
}

#[derive(clap::Args)]
pub(super) struct Unblock {
    #[command(flatten)]
    api: AdminArgs,
    /// An address or a range
    #[arg(value_name = "ADDR")]
    address: String,
}

impl Unblock {
    /// Lifts the block, and prints which nodes that applies to.
    pub fn run(self) -> Result<()> {
        let query = [("address", self.address.as_str())];
        let block = self.api.call(Method::POST, "unblock", &query)?;
        self.api.report.print(&block, show::block)
    }
}

#[derive(clap::Args)]
pub(super) struct Block {
    #[command(flatten)]
    target: Unblock,
    /// How long, such as 10min or 7d
    #[arg(long = "for", value_name = "TIME", default_value = "1h")]
    span: String,
}

impl Block {
    /// Sets the block, and prints until when and on which nodes it applies.
    pub fn run(self) -> Result<()> {
        let Unblock { api, address } = self.target;
        let query = [("address", address.as_str()), ("for", &self.span)];
        let block = api.call(Method::POST, "block", &query)?;
        api.report.print(&block, show::block)
    }
}
