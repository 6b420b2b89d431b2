//! Formats the report of `tidegate replay` as text.

use super::show::{caller_name, section};
use super::table::{escape, table};
use crate::replay::{Banned, LimitReport, Report};
use crate::words::{counted, grouped};
use serde_json::json;
use std::time::Duration;

/// The length of the longest bar in a replay's histogram.
const MAX_BAR_WIDTH: u64 = 40;

/// The output of `tidegate replay`.
pub(super) fn replay(report: &Report) -> String {
    let mut out = format!(
        "{} from {} to {}; {} would have been refused.\n",
        counted(report.requests, "request"),
        report.from,
        report.until,
        with_percentage(report.refused, report.requests)
    );
    if report.skipped > 0 {
        out += &format!(
            "Skipped {} of other messages, such as errors.\n",
            counted(report.skipped, "line")
        );
    }
    if let Some(first) = &report.first_unreadable {
        out += &format!(
            "{} could not be read. The first is {}\n",
            counted(report.unreadable, "line"),
            escape(first)
        );
    }
    let fields = ["model", "calls", "refused", "input_tokens", "output_tokens"];
    out += &section("model", &fields, &[1, 2, 3, 4], &json!(report.models));
    let fields = [
        "crawler",
        "standing",
        "addresses",
        "requests",
        "peak_per_minute",
        "refused",
    ];
    out += &section("crawler", &fields, &[2, 3, 4, 5], &json!(report.crawlers));
    let fields = [
        "network",
        "requests",
        "peak_per_minute",
        "refused",
        "impostors",
    ];
    out += &section(
        "busiest networks",
        &fields,
        &[1, 2, 3, 4],
        &json!(report.networks),
    );
    out.extend(report.limits.iter().map(limit_report));
    out + "\n" + &report.caveats.join("\n") + "\n"
}

fn limit_report(limit: &LimitReport) -> String {
    let shadow = if limit.shadow { ", shadow" } else { "" };
    let mut out = format!("\n{}: {}{shadow}\n", limit.name, limit.rate);
    let (Some(spares_99), Some(spares_99_9)) = (&limit.spares_99, &limit.spares_99_9) else {
        return out + "  No request in the logs is counted.\n";
    };
    let about = if limit.estimated { "about " } else { "" };
    out += &format!(
        "  Refused: {} of {}, from {about}{} of {about}{}\n",
        with_percentage(limit.refused, limit.requests),
        counted(limit.requests, "request"),
        with_percentage(limit.callers_refused, limit.callers),
        counted(limit.callers, "caller")
    );
    out += &format!("  To spare 99% of callers: {spares_99}. To spare 99.9%: {spares_99_9}\n");
    if !limit.most_refused.is_empty() {
        let rows = limit
            .most_refused
            .iter()
            .map(|entry| vec![grouped(entry.refused), caller_name(&entry.caller)]);
        out += "  Most refused:\n";
        out += &table("    ", &[0], rows);
    }
    out += &banned_callers(limit);
    out + "  Callers by peak use:\n" + &peak_histogram(limit)
}

fn banned_callers(limit: &LimitReport) -> String {
    if limit.bans == 0 {
        return String::new();
    }
    let row = |entry: &Banned| {
        let longest = humantime::format_duration(Duration::from_secs(entry.longest));
        let since = format!("first at {}", entry.first);
        vec![
            counted(entry.bans, "ban"),
            caller_name(&entry.caller),
            since,
            format!("longest {longest}"),
        ]
    };
    let title = format!(
        "  Banned: {}, in {}\n",
        counted(limit.callers_banned, "caller"),
        counted(limit.bans, "ban")
    );
    title + &table("    ", &[0], limit.most_banned.iter().map(row))
}

fn peak_histogram(limit: &LimitReport) -> String {
    let max_callers = limit.peaks.iter().map(|bar| bar.callers).max().unwrap_or(1);
    let rows = limit.peaks.iter().map(|bar| {
        let range = if bar.from == bar.to {
            grouped(bar.to)
        } else {
            format!("{}-{}", grouped(bar.from), grouped(bar.to))
        };
        let width = (bar.callers * MAX_BAR_WIDTH).div_ceil(max_callers);
        vec![range, grouped(bar.callers), "#".repeat(width as usize)]
    });
    table("    ", &[0, 1], rows)
}

fn with_percentage(part: u64, total: u64) -> String {
    let percent = 100.0 * part as f64 / total.max(1) as f64;
    format!("{} ({percent:.2}%)", grouped(part))
}
