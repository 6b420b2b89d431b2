//! `tidegate usage`: what each known caller has spent, as a table, as CSV or as JSON.

use super::operator::AdminArgs;
use super::table::table;
use super::{print, print_json};
use crate::billing::UsageReport;
use crate::words::{counted, grouped};
use anyhow::Result;
use indexmap::IndexMap;
use reqwest::Method;

#[derive(clap::Args)]
pub(super) struct Usage {
    #[command(flatten)]
    api: AdminArgs,
    /// The name of a calendar limit
    limit: String,
    /// Such as 2027-01, or "last" [default: the present period]
    #[arg(long)]
    period: Option<String>,
    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,
}

impl Usage {
    /// Prints the report.
    pub fn run(self) -> Result<()> {
        let mut query = vec![("limit", self.limit.as_str())];
        query.extend(self.period.as_deref().map(|period| ("period", period)));
        let report: UsageReport = self.api.call(Method::GET, "usage", &query)?;
        if self.api.report.json {
            print_json(&report)
        } else if self.csv {
            print(&to_csv(&report)?)
        } else {
            print(&to_table(&report)?)
        }
    }
}

/// The names of the columns, and then a row for each caller. The last column is what it used.
///
/// The columns come from the callers, since a limit's `per` may have changed during the period.
fn rows(report: &UsageReport) -> Result<Vec<Vec<String>>> {
    let mut columns = Vec::new();
    let mut rows = Vec::new();
    for usage in &report.callers {
        let mut caller: IndexMap<String, String> = serde_json::from_str(usage.caller.get())?;
        let known = columns
            .iter()
            .map(|name| caller.shift_remove(name).unwrap_or_default());
        let mut row: Vec<_> = known.collect();
        for (name, value) in caller {
            columns.push(name);
            row.push(value);
        }
        rows.push(row);
    }
    for (row, usage) in rows.iter_mut().zip(&report.callers) {
        row.resize(columns.len(), String::new());
        row.push(usage.used.to_string());
    }
    columns.push("used".into());
    rows.insert(0, columns);
    Ok(rows)
}

fn to_table(report: &UsageReport) -> Result<String> {
    let mut out = format!(
        "{} in {}: {} used by {}\n",
        report.limit,
        report.period,
        grouped(report.total),
        counted(report.callers.len() as u64, "caller")
    );
    if !report.callers.is_empty() {
        let rows = rows(report)?;
        out += &table("  ", &[rows[0].len() - 1], rows);
    }
    Ok(out)
}

fn to_csv(report: &UsageReport) -> Result<String> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    for (index, mut row) in rows(report)?.into_iter().enumerate() {
        let period = if index == 0 { "period" } else { &report.period };
        let used = row.pop();
        let names = row.into_iter().map(as_text);
        let cells: Vec<_> = std::iter::once(period.into())
            .chain(names)
            .chain(used)
            .collect();
        writer.write_record(cells)?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
}

/// Puts `'` before a name that a spreadsheet would run as a formula. A name that begins with `'` gets
/// one too, so that removing the first always gives the name back.
fn as_text(name: String) -> String {
    const FORMULA_STARTS: [char; 9] = ['=', '+', '-', '@', '＝', '＋', '－', '＠', '\''];
    // Where the list separator is `;` or a tab, a spreadsheet begins a new cell there.
    let mut text = String::with_capacity(name.len());
    for part in name.split_inclusive([';', '\t', '\r', '\n']) {
        let start = part.trim_start_matches(|first: char| first.is_whitespace() || first == '"');
        if start.starts_with(FORMULA_STARTS) {
            text.push('\'');
        }
        text.push_str(part);
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_stays_text_and_columns_follow_a_changed_per() {
        let callers = [
            r#"{"account":"=1+1"}"#,
            r#"{"account":"a,\"b\";@SUM(A1)"}"#,
            r#"{"account":"acme-1","app":" -2"}"#,
        ];
        let mut report: UsageReport = serde_json::from_str(
            r#"{"limit":"m","period":"2027-01","from":"","until":"","total":0,"callers":[]}"#,
        )
        .unwrap();
        report
            .fill(callers.map(|caller| (caller.into(), 7)).into(), None)
            .unwrap();
        let expected = "period,account,app,used\n\
                        2027-01,'=1+1,,7\n\
                        2027-01,\"a,\"\"b\"\";'@SUM(A1)\",,7\n\
                        2027-01,acme-1,' -2,7\n";
        assert_eq!(to_csv(&report).unwrap(), expected);
    }
}
