//! `/api/usage`: what each known caller of a calendar limit has spent in a period.

use super::Node;
use super::api::ApiError;
use crate::billing::{BUCKETS, Billing, Period, UsageReport};
use crate::clock::{Clock, SECOND, WallTime};
use crate::config::{Calendar, Policy};
use crate::observe::timestamp;
use crate::store::Store;
use std::ops::Range;

/// The report as JSON. Without a `period`, it is of the present one. With `top`, it lists only that
/// many callers, those who spent the most first.
pub(super) async fn usage(
    node: &Node,
    limit: &str,
    period: Option<&str>,
    top: Option<usize>,
) -> Result<String, ApiError> {
    let gate = node.proxy.live().gate.clone();
    let calendar = calendar_of(&gate.policy, limit)?;
    let now = node.proxy.clock.wall();
    let (period, times) = find_period(limit, calendar, period, now)?;
    let rows = match (&gate.services.billing, &gate.services.store) {
        (Some(billing), Some(store)) => of_fleet(billing, store, &period).await?,
        (Some(billing), None) => of_node(billing, &period),
        (None, _) => Vec::new(),
    };
    // Otherwise a day of a monthly limit would pass for one on which nothing was spent.
    if rows.is_empty() && calendar.name_of(times.start) != period.name {
        return Err(ApiError::bad_request(format!(
            "no usage was kept for {}: this limit has periods such as {}",
            period.name,
            calendar.name_of(now)
        )));
    }
    let mut report = UsageReport {
        limit: period.limit,
        period: period.name,
        from: timestamp(times.start),
        until: timestamp(times.end),
        total: 0,
        caller_count: None,
        callers: Vec::new(),
    };
    let to_json = move || {
        report
            .fill(rows, top)
            .and_then(|()| serde_json::to_string(&report))
    };
    match tokio::task::spawn_blocking(to_json).await {
        Ok(Ok(json)) => Ok(json),
        Ok(Err(error)) => Err(ApiError::new(500, error.to_string())),
        Err(error) => Err(ApiError::new(500, error.to_string())),
    }
}

fn calendar_of<'p>(policy: &'p Policy, name: &str) -> Result<&'p Calendar, ApiError> {
    let metered = || {
        let limits = policy.limits.iter();
        limits.filter_map(|limit| Some((limit.name.as_str(), limit.usage_periods.as_ref()?)))
    };
    if let Some((_, calendar)) = metered().find(|(own, _)| *own == name) {
        return Ok(calendar);
    }
    let names: Vec<_> = metered().map(|(name, _)| name).collect();
    let choices = if names.is_empty() {
        "none".into()
    } else {
        names.join(", ")
    };
    Err(ApiError::bad_request(format!(
        "{name:?} is not a `calendar` limit that counts by key, account, app, claim or header; \
         the file has {choices}"
    )))
}

/// The period that is asked for, and its times. It may be of another unit than the limit now has.
fn find_period(
    limit: &str,
    calendar: &Calendar,
    name: Option<&str>,
    now: WallTime,
) -> Result<(Period, Range<WallTime>), ApiError> {
    let present_and_last = |calendar: &Calendar| {
        let before = calendar.times(now).start.saturating_sub(SECOND);
        [now, before].map(|time| (Period::at(limit, calendar, time), calendar.times(time)))
    };
    let [present, last] = present_and_last(calendar);
    let name = match name.map(str::trim) {
        None => return Ok(present),
        Some("last") => return Ok(last),
        Some(name) => name,
    };
    let calendars = calendar.with_each_unit();
    let mut kept = calendars.iter().flat_map(present_and_last);
    let found = kept.find(|(period, _)| period.name.eq_ignore_ascii_case(name));
    found.ok_or_else(|| {
        ApiError::bad_request(format!(
            "there is no period {name:?}: usage is kept for {}, and for {}, or \"last\"",
            present.0.name, last.0.name
        ))
    })
}

async fn of_fleet(
    billing: &Billing,
    store: &Store,
    period: &Period,
) -> Result<Vec<(String, u64)>, ApiError> {
    let is_down = |_| {
        ApiError::new(
            503,
            "the store does not respond, so the fleet's usage is not known",
        )
    };
    store.send_usage(billing).await.map_err(is_down)?;
    store.read_usage(period).await.map_err(is_down)
}

fn of_node(billing: &Billing, period: &Period) -> Vec<(String, u64)> {
    let book = billing.book(period.clone());
    let rows = (0..BUCKETS).flat_map(|bucket| book.rows(bucket));
    rows.map(|(caller, row)| (caller.into(), row.spent))
        .collect()
}
