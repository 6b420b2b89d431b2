//! `tidegate run`: serves the policy of a configuration file, or a single limit given by flags.

use super::{DEFAULT_FILE, load_with_source};
use crate::config::Policy;
use crate::observe::start_logging;
use crate::proxy::Sockets;
use crate::server;
use anyhow::{Result, anyhow};
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
pub(super) struct Run {
    /// The configuration file
    #[arg(short, long, value_name = "FILE", default_value = DEFAULT_FILE, conflicts_with = "upstream")]
    config: PathBuf,
    /// With no file: where to forward, such as http://127.0.0.1:3000
    #[arg(long, value_name = "URL", requires = "rate")]
    upstream: Option<String>,
    /// With no file: the limit for each address, such as 60/min
    #[arg(long, requires = "upstream")]
    rate: Option<String>,
    /// With no file: where to listen
    #[arg(
        long,
        value_name = "ADDR",
        default_value = "127.0.0.1:8080",
        requires = "upstream"
    )]
    listen: String,
    /// With no file: where to save counts, so that they survive a restart
    #[arg(long, value_name = "DIR", requires = "upstream")]
    state_dir: Option<String>,
}

impl Run {
    /// Serves until the process is told to stop.
    pub fn run(self) -> Result<()> {
        let sockets = Sockets::inherit()?;
        let (policy, source) = match (&self.upstream, &self.rate) {
            (Some(upstream), Some(rate)) => (self.policy_from_flags(upstream, rate)?, None),
            _ => {
                let (policy, source) = load_with_source(&self.config)?;
                (policy, Some(source))
            }
        };
        let _log = start_logging(policy.server.log_level);
        server::run(policy, source, sockets, |_| {})
    }

    /// Writes the flags out as a configuration file, so that they are checked exactly as one is.
    fn policy_from_flags(&self, upstream: &str, rate: &str) -> Result<Policy> {
        // Formatting a TOML value quotes and escapes it.
        let listen = toml::Value::from(self.listen.as_str());
        let upstream = toml::Value::from(upstream);
        let rate = toml::Value::from(rate);
        let mut text = format!(
            "listeners = [{{ address = {listen} }}]\n\
             upstreams.default.servers = {upstream}\n\
             limits.default.rate = {rate}\n\
             routes = [{{ name = 'all', paths = '/**', limits = 'default' }}]\n"
        );
        if let Some(path) = self.state_dir.as_deref() {
            text += &format!("server.state_dir = {}", toml::Value::from(path));
        }
        // The user never sees this text, so the errors' line numbers are left out.
        let policy = Policy::parse(Path::new(""), &text).map_err(|errors| {
            let messages: Vec<_> = errors.0.into_iter().map(|error| error.message).collect();
            anyhow!(messages.join("\n"))
        })?;
        anyhow::ensure!(
            policy.needs_state_dir().is_none(),
            "a restart would refill a window longer than an hour: add --state-dir DIR"
        );
        Ok(policy)
    }
}
