//! The body of `/api/usage`: what each caller spent under one limit in one period.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

/// What each known caller spent.
#[derive(Deserialize, Serialize)]
pub struct UsageReport {
    /// The limit's name.
    pub limit: String,
    /// The period's name, such as `2027-01`.
    pub period: String,
    /// When the period begins.
    pub from: String,
    /// When the next begins.
    pub until: String,
    /// The sum over all callers.
    pub total: u64,
    /// How many callers spent anything, if only those who spent the most are listed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub caller_count: Option<usize>,
    /// In the order of their names. Those who spent nothing are left out.
    pub callers: Vec<CallerUsage>,
}

/// What one caller spent.
#[derive(Deserialize, Serialize)]
pub struct CallerUsage {
    /// An object with a member for each word of the limit's `per`.
    pub caller: Box<RawValue>,
    /// The units that it spent, after refunds.
    pub used: u64,
}

impl UsageReport {
    /// Adds these callers, each by its text in a book. With `top`, it lists only that many, by what
    /// they spent.
    pub(crate) fn fill(
        &mut self,
        mut rows: Vec<(String, u64)>,
        top: Option<usize>,
    ) -> serde_json::Result<()> {
        rows.retain(|(_, used)| *used > 0);
        rows.sort_unstable();
        self.total = rows
            .iter()
            .map(|(_, used)| *used)
            .fold(0, u64::saturating_add);
        if let Some(top) = top {
            self.caller_count = Some(rows.len());
            rows.sort_by_key(|(_, used)| std::cmp::Reverse(*used));
            rows.truncate(top);
        }
        for (caller, used) in rows {
            let caller = RawValue::from_string(caller)?;
            self.callers.push(CallerUsage { caller, used });
        }
        Ok(())
    }
}
