//! `tidegate check`: reports every error in a file, notes what is valid but may not be meant, and
//! runs the file's tests.

use super::{ReportArgs, print, print_json};
use crate::clock::{Clock, MonoTime, SystemClock};
use crate::config::{ConfigError, ConfigErrors, Files, Policy, Purpose};
use crate::policy_tests::{self, Failure, TestResult};
use crate::words::counted;
use anyhow::Result;
use serde_json::json;

#[derive(clap::Args)]
pub(super) struct Check {
    #[command(flatten)]
    report: ReportArgs,
    /// Accept environment variables and secret files that are missing, as they are in CI
    #[arg(long)]
    no_secrets: bool,
}

impl Check {
    /// Errors and failed tests are returned, so they reach standard error even with `--json`.
    pub fn run(self) -> Result<()> {
        let path = &self.report.config;
        let purpose = if self.no_secrets {
            Purpose::CheckWithoutSecrets
        } else {
            Purpose::Check
        };
        let mut notes = Vec::new();
        let mut tests = Vec::new();
        let mut text = String::new();
        let errors = match Policy::load_for(purpose, path, &mut Files::default()) {
            Ok(policy) => {
                notes = notes_on(&policy);
                let summary = policy.summary();
                let now = SystemClock::starting_at(MonoTime::ZERO).wall();
                tests = policy_tests::run(policy, now)?;
                text = describe(&format!("{}", path.display()), &summary, &notes, &tests);
                ConfigErrors(tests.iter().flat_map(errors_of).collect())
            }
            Err(errors) => errors,
        };
        let ok = errors.is_empty();
        let printed = if self.report.json {
            print_json(&json!({ "ok": ok, "errors": errors, "notes": notes, "tests": tests }))
        } else {
            print(&text)
        };
        // A closed pipe counts as success, so it must not hide the errors.
        if ok { printed } else { Err(errors.into()) }
    }
}

fn notes_on(policy: &Policy) -> Vec<String> {
    let mut notes = Vec::new();
    if let Some(reason) = policy.needs_state_dir() {
        notes.push(format!(
            "outside systemd, `run` will not start, since {reason}"
        ));
    }
    for source in &policy.url_sources {
        notes.push(format!(
            "{} was not fetched, so its list is not checked",
            source.remote.name()
        ));
    }
    notes.extend(policy.notes());
    notes
}

fn describe(path: &str, summary: &str, notes: &[String], tests: &[TestResult]) -> String {
    let failed = tests
        .iter()
        .filter(|test| !test.failures.is_empty())
        .count();
    let all = counted(tests.len() as u64, "test");
    let mut text = match (tests.len(), failed) {
        (0, _) => format!("{path} is valid: {summary}\n"),
        (_, 0) => format!("{path} is valid: {summary}; {all} passed\n"),
        _ => format!("{path}: {failed} of {all} failed\n"),
    };
    for note in notes {
        text += &format!("note: {note}\n");
    }
    text
}

fn errors_of(test: &TestResult) -> impl Iterator<Item = ConfigError> {
    test.failures.iter().map(|failure| {
        let Failure {
            key,
            expected,
            actual,
        } = failure;
        ConfigError {
            file: test.line.file.clone(),
            line: Some(test.line.line),
            message: format!(
                "the test {:?} failed: `{key}` should be {expected}, but is {actual}",
                test.name
            ),
        }
    })
}
