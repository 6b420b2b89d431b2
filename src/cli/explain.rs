//! `tidegate explain`: one request through the gate, with the reasons.

use super::{ReportArgs, show};
use crate::address::AddressRange;
use crate::clock::{MonoTime, SystemClock};
use crate::config::USUAL_PEER;
use crate::explain;
use anyhow::{Context, Result};

#[derive(clap::Args)]
pub(super) struct Explain {
    #[command(flatten)]
    report: ReportArgs,
    /// The request's method, such as GET
    method: String,
    /// A URL, or a path alone
    url: String,
    /// A header, as "Name: value"
    #[arg(short = 'H', long = "header")]
    headers: Vec<String>,
    /// The peer's address
    #[arg(long, value_name = "ADDR", default_value = USUAL_PEER, value_parser = AddressRange::parse)]
    from: AddressRange,
    /// The body, or @FILE
    #[arg(short = 'd', long = "data", value_name = "BODY")]
    body: Option<String>,
}

impl Explain {
    /// Runs one request through the gate, and prints what it decided and why.
    pub fn run(self) -> Result<()> {
        let policy = self.report.policy()?;
        let body_argument = self.body.as_deref().unwrap_or_default();
        let body = match body_argument.strip_prefix('@') {
            Some(path) => std::fs::read(path).with_context(|| format!("cannot read {path}"))?,
            None => body_argument.into(),
        };
        let runtime = super::runtime()?;
        let head = explain::head(&self.method, &self.url, &self.headers, body.len())?;
        let clock = SystemClock::starting_at(MonoTime::ZERO);
        let explanation = runtime.block_on(explain::explain(
            policy,
            head.as_bytes(),
            &body,
            self.from.first(),
            &clock,
        ))?;
        self.report.print(&explanation, show::explanation)
    }
}
