//! The command line. Each command reads its arguments, calls the module that does the work, and
//! prints the result.
//!
//! Doc comments on commands and arguments are the text of `--help` and of the man pages.

mod check;
mod demo;
mod explain;
mod key;
mod operator;
mod replay;
mod replay_text;
mod run;
mod sample_model;
mod show;
mod snippet;
mod table;
mod top;
mod usage;

use crate::clock::{MonoTime, SystemClock};
use crate::config::{ConfigErrors, Files, Policy};
use crate::observe::journal_priority;
use crate::server::{Lists, Occasion, PolicySource};
use anyhow::Result;
use clap::{Args, CommandFactory, Parser, Subcommand};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

const DEFAULT_FILE: &str = "/etc/tidegate/tidegate.toml";

/// A rate-limiting reverse proxy that tells every caller where it stands
#[derive(Parser)]
#[command(name = "tidegate", version, after_help = "Start with `tidegate demo`.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the sample file in front of a sample upstream, and print requests to try
    Demo(demo::Demo),
    /// Run the proxy in the foreground, from a file or with one limit per address
    Run(run::Run),
    /// Report every error in a file, with its line and how to fix it, and run its tests
    Check(check::Check),
    /// Make an API key, and print its entry for the keys file
    Key(key::Key),
    /// Show the route, the caller and the limits of a request, and why
    Explain(explain::Explain),
    /// Show whom a file would have refused, from access logs
    Replay(replay::Replay),
    /// Show routes and callers of a running proxy, live
    Top(operator::Top),
    /// Show a caller's usage of a limit
    Inspect(operator::Counter),
    /// Give a caller its whole allowance back
    Reset(operator::Counter),
    /// List what each known caller has spent under a calendar limit
    Usage(usage::Usage),
    /// Show why a recent request was refused, or failed
    Why(operator::Why),
    /// Deny an address or a range at once, and close its streams
    Block(operator::Block),
    /// Lift a block
    Unblock(operator::Unblock),
    /// Print the settings that put tidegate behind nginx, Traefik, Caddy or Envoy
    Snippet(snippet::Snippet),
    /// Print the JSON Schema of the file, for editors
    Schema,
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a directory
    #[command(hide = true)]
    Man { directory: PathBuf },
}

/// The arguments of every command that prints a report.
#[derive(Args)]
struct ReportArgs {
    /// The configuration file
    #[arg(short, long, value_name = "FILE", default_value = DEFAULT_FILE)]
    config: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl ReportArgs {
    /// The file's policy, with each of its lists fetched once. It says which could not be had.
    fn policy(&self) -> Result<Policy> {
        let (policy, source) = load_with_source(&self.config)?;
        if policy.url_sources.is_empty() {
            return Ok(policy);
        }
        let clock = SystemClock::starting_at(MonoTime::ZERO);
        let runtime = runtime()?;
        let completed = Lists::complete(policy, source, None, Occasion::Command, &clock);
        let (policy, lists) = runtime.block_on(completed)?;
        for status in lists.feeds().iter().map(|feed| feed.status()) {
            if let Some(error) = status.error {
                writeln!(
                    io::stderr(),
                    "note: this is without {}: {error}",
                    status.name
                )?;
            }
        }
        Ok(policy)
    }

    /// Prints `value` as JSON if `--json` was given, and as `to_text` formats it otherwise.
    fn print<T: serde::Serialize>(
        &self,
        value: &T,
        to_text: impl FnOnce(&T) -> String,
    ) -> Result<()> {
        if self.json {
            print_json(value)
        } else {
            print(&to_text(value))
        }
    }
}

/// Loads a policy, with the record of its files that reloading needs.
fn load_with_source(path: &Path) -> Result<(Policy, PolicySource)> {
    let mut files = Files::default();
    let policy = Policy::load(path, &mut files)?;
    let source = PolicySource {
        path: path.into(),
        files,
    };
    Ok((policy, source))
}

/// Writes to standard output. Unlike `print!`, it does not panic if the pipe is closed.
fn print(text: &str) -> Result<()> {
    let mut out = io::stdout();
    out.write_all(text.as_bytes())?;
    out.flush()?;
    Ok(())
}

/// Runs a command's asynchronous work on the thread that calls it.
fn runtime() -> io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
}

fn print_json(value: &impl serde::Serialize) -> Result<()> {
    let json = serde_json::to_string_pretty(value)?;
    print(&(json + "\n"))
}

/// Runs the command that the process's arguments name, and returns its exit code.
pub fn main() -> ExitCode {
    let command = Cli::parse().command;
    // Pingora would otherwise install a different crypto provider for the whole process.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    match execute(command) {
        Ok(()) => ExitCode::SUCCESS,
        // The reader of the output, such as `head`, has closed it because it has seen enough.
        Err(error) if is_broken_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            let priority = journal_priority(tracing::Level::ERROR);
            for line in describe_error(&error).lines() {
                // If standard error is closed too, there is nowhere left to report that.
                let _ = writeln!(io::stderr(), "{priority}{line}");
            }
            ExitCode::FAILURE
        }
    }
}

fn is_broken_pipe(error: &anyhow::Error) -> bool {
    let error = error.downcast_ref::<io::Error>();
    error.is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

fn describe_error(error: &anyhow::Error) -> String {
    // Configuration errors start with their file and line, so they get no prefix.
    let Some(ConfigErrors(errors)) = error.downcast_ref() else {
        return format!("tidegate: {error:#}");
    };
    let is_default_file_missing = errors
        .first()
        .is_some_and(|first| first.file == Path::new(DEFAULT_FILE) && !first.file.exists());
    if is_default_file_missing {
        format!("{error:#}; name your file with -c, or try `tidegate demo`")
    } else {
        format!("{error:#}")
    }
}

fn execute(command: Command) -> Result<()> {
    match command {
        Command::Demo(demo) => demo.run(),
        Command::Run(run) => run.run(),
        Command::Check(check) => check.run(),
        Command::Key(key) => key.run(),
        Command::Explain(explain) => explain.run(),
        Command::Replay(replay) => replay.run(),
        Command::Top(top) => top.run(),
        Command::Inspect(counter) => counter.inspect(),
        Command::Reset(counter) => counter.reset(),
        Command::Usage(usage) => usage.run(),
        Command::Why(why) => why.run(),
        Command::Block(block) => block.run(),
        Command::Unblock(unblock) => unblock.run(),
        Command::Snippet(snippet) => snippet.run(),
        Command::Schema => print_json(&crate::config::schema()),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "tidegate", &mut script);
            print(&String::from_utf8(script)?)
        }
        Command::Man { directory } => Ok(clap_mangen::generate_to(Cli::command(), directory)?),
    }
}
