//! `tidegate replay`: access logs through the gate.

use super::{ReportArgs, replay_text};
use crate::replay::{Input, LogFormat, replay};
use crate::words::counted;
use anyhow::{Context, Result, ensure};
use std::io::{self, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(clap::Args)]
pub(super) struct Replay {
    #[command(flatten)]
    report: ReportArgs,
    /// The log_format of an nginx log, as it stands in nginx.conf, or @FILE
    #[arg(long, value_name = "FORMAT")]
    log_format: Option<String>,
    /// Logs of nginx, Apache, Caddy, Traefik, HAProxy, Envoy, AWS load balancers or tidegate, plain or gzipped, in any order; - is standard input
    #[arg(value_name = "LOG", default_value = "-")]
    logs: Vec<PathBuf>,
}

impl Replay {
    /// Runs the logs through the gate, and prints whom it would have refused.
    pub fn run(self) -> Result<()> {
        let policy = self.report.policy()?;
        let format = self.log_format.as_deref().map(log_format).transpose()?;
        // All logs are open at once, and an AWS load balancer writes hundreds of them a day.
        crate::server::raise_descriptor_limit();
        let bytes_read = Arc::new(AtomicU64::new(0));
        let mut inputs = Vec::new();
        let mut total_bytes = 0;
        for path in &self.logs {
            inputs.push(open_log(path, &bytes_read)?);
            total_bytes += path.metadata().map_or(0, |metadata| metadata.len());
        }
        let report = replay(policy, inputs, format, |lines| {
            let mut progress = counted(lines, "line");
            if let Some(percent) = (100 * bytes_read.load(Relaxed)).checked_div(total_bytes) {
                progress += &format!(", {}%", percent.min(100));
            }
            show_progress(&progress);
        });
        show_progress("");
        self.report.print(&report?, replay_text::replay)
    }
}

/// Reads the value of `--log-format`.
fn log_format(argument: &str) -> Result<LogFormat> {
    let text = match argument.strip_prefix('@') {
        Some(path) => {
            std::fs::read_to_string(path).with_context(|| format!("cannot read {path}"))?
        }
        None => argument.into(),
    };
    LogFormat::parse(&text).context("cannot use --log-format")
}

/// Opens a log, or standard input for `-`. What is read from a file is added to `bytes_read`.
fn open_log(path: &Path, bytes_read: &Arc<AtomicU64>) -> Result<Input> {
    if path.as_os_str() == "-" {
        ensure!(!io::stdin().is_terminal(), "name a log, or pipe one in");
        return Ok(Input {
            name: "standard input".into(),
            bytes: Box::new(io::stdin()),
        });
    }
    let name = path.display().to_string();
    let file = std::fs::File::open(path).with_context(|| format!("cannot read {name}"))?;
    let bytes = Box::new(CountingReader {
        inner: file,
        bytes_read: bytes_read.clone(),
    });
    Ok(Input { name, bytes })
}

/// Overwrites the current line of standard error, if that is a terminal.
fn show_progress(text: &str) {
    if io::stderr().is_terminal() {
        let _ = write!(io::stderr(), "\r\x1b[K{text}");
    }
}

/// Counts the bytes read, for the progress line.
struct CountingReader<R> {
    inner: R,
    bytes_read: Arc<AtomicU64>,
}

impl<R: Read> Read for CountingReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        self.bytes_read.fetch_add(count as u64, Relaxed);
        Ok(count)
    }
}
