//! Adding up the rows that several nodes report.

use indexmap::IndexMap;
use serde_json::Value;

/// How the rows of one kind are added up. Any field that is not named keeps the first row's value.
pub(super) struct RowKind {
    /// The fields that say which thing a row is about.
    pub key: &'static [&'static str],
    /// Counts, or lists that have a count for each second.
    pub summed: &'static [&'static str],
    /// Times in RFC 3339, of which the latest is kept.
    pub latest: &'static [&'static str],
}

impl RowKind {
    /// A text that is equal for two rows if they are about the same thing.
    pub fn key_of(&self, row: &Value) -> String {
        let fields: Value = self.key.iter().map(|field| row[field].clone()).collect();
        fields.to_string()
    }

    /// The rows about each thing, in order of first appearance.
    pub fn group<'a>(&self, rows: impl Iterator<Item = &'a Value>) -> Vec<Vec<&'a Value>> {
        let mut groups = IndexMap::<_, Vec<_>>::new();
        for row in rows {
            groups.entry(self.key_of(row)).or_default().push(row);
        }
        groups.into_values().collect()
    }

    /// One row for each thing.
    pub fn merge<'a>(&self, rows: impl Iterator<Item = &'a Value>) -> Vec<Value> {
        let groups = self.group(rows);
        groups.iter().map(|group| self.total(group)).collect()
    }

    /// Adds up rows that are about one thing.
    pub fn total(&self, rows: &[&Value]) -> Value {
        let Some((&first, others)) = rows.split_first() else {
            return Value::Null;
        };
        let mut total = first.clone();
        for row in others {
            for &field in self.summed {
                total[field] = add(&total[field], &row[field]);
            }
            for &field in self.latest {
                if row[field].as_str() > total[field].as_str() {
                    total[field] = row[field].clone();
                }
            }
        }
        total
    }
}

/// A count. Anything else is zero.
pub(super) fn count(value: &Value) -> u64 {
    value.as_u64().unwrap_or(0)
}

/// The items of a list. Anything else has none.
pub(crate) fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Lists end with the present second, so they are lined up at their ends.
fn add(a: &Value, b: &Value) -> Value {
    let (Some(a), Some(b)) = (a.as_array(), b.as_array()) else {
        return count(a).saturating_add(count(b)).into();
    };
    let (longer, shorter) = if a.len() < b.len() { (b, a) } else { (a, b) };
    let mut sums = longer.clone();
    for (sum, other) in sums.iter_mut().rev().zip(shorter.iter().rev()) {
        *sum = add(sum, other);
    }
    sums.into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn rows_about_one_thing_add_up_and_series_line_up_at_their_ends() {
        let kind = RowKind {
            key: &["name"],
            summed: &["count", "seconds"],
            latest: &["time"],
        };
        let rows = [
            json!({ "name": "a", "count": 1, "seconds": [1], "time": null, "other": "first" }),
            json!({ "name": "b", "count": 5 }),
            json!({ "name": "a", "count": 2, "seconds": [7, 2], "time": "2027", "other": "second" }),
        ];
        let sum =
            json!({ "name": "a", "count": 3, "seconds": [7, 3], "time": "2027", "other": "first" });
        assert_eq!(kind.merge(rows.iter()), [sum, rows[1].clone()]);
    }
}
