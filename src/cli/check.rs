//! `tidegate check`: reports every error in a file, and notes what is valid but may not be meant.

use super::{ReportArgs, print, print_json};
use crate::config::{Files, Policy};
use anyhow::Result;
use serde_json::json;

/// Validates the file. Its errors are returned, so they reach standard error even with `--json`.
pub(super) fn check(args: &ReportArgs) -> Result<()> {
    let policy = match Policy::load(&args.config, &mut Files::default()) {
        Ok(policy) => policy,
        Err(errors) => {
            if args.json {
                print_json(&json!({ "ok": false, "errors": errors.0, "notes": [] }))?;
            }
            return Err(errors.into());
        }
    };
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
    if args.json {
        return print_json(&json!({ "ok": true, "errors": [], "notes": notes }));
    }
    let mut text = format!("{} is valid: {}\n", args.config.display(), policy.summary());
    for note in notes {
        text += &format!("note: {note}\n");
    }
    print(&text)
}
