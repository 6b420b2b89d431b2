//! What each caller was told, checked against its allowance with none of tidegate's own code.

use std::collections::HashMap;
use std::ops::Range;
use std::time::Instant;

pub const ALLOWANCE: usize = 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scope {
    Node(usize),
    Fleet,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Told {
    Passed {
        remaining: usize,
    },
    Refused,
    /// The connection or the upstream failed, so the request may have been charged or not.
    Nothing,
}

#[derive(Debug)]
pub struct Entry {
    pub at: Instant,
    pub node: usize,
    pub told: Told,
}

/// A time in which the docs allow charges to be missed: just before a kill, or while the store is away.
pub struct Lapse {
    pub scope: Scope,
    pub during: Range<Instant>,
}

#[derive(Default)]
pub struct Ledger {
    /// A caller sends one request at a time, so its entries are in the order in which they were charged.
    pub accounts: HashMap<(Scope, usize), Vec<Entry>>,
    /// How many of the entries are checks from another proxy.
    pub checks: usize,
}

#[derive(Default)]
pub struct Audit {
    pub passed: usize,
    pub refused: usize,
    pub unanswered: usize,
    /// Passes beyond an allowance that a lapse accounts for.
    pub excess: usize,
    pub faults: Vec<String>,
}

impl Ledger {
    pub fn audit(&self, lapses: &[Lapse]) -> Audit {
        let mut audit = Audit::default();
        for ((scope, caller), entries) in &self.accounts {
            // The true count lies between these.
            let (mut least, mut most, mut passed) = (0, 0, 0);
            let mut passed_alone = HashMap::new();
            for entry in entries {
                let lapse = lapses
                    .iter()
                    .position(|lapse| lapse.scope == *scope && lapse.during.contains(&entry.at));
                let fault = match entry.told {
                    Told::Nothing => {
                        (most, audit.unanswered) = (most + 1, audit.unanswered + 1);
                        None
                    }
                    Told::Refused => {
                        audit.refused += 1;
                        (most < ALLOWANCE).then_some("was refused with allowance left")
                    }
                    Told::Passed { remaining } => {
                        (least, most, passed) =
                            (least + usize::from(lapse.is_none()), most + 1, passed + 1);
                        let alone = passed_alone.entry((entry.node, lapse)).or_insert(0);
                        *alone += 1;
                        if least > ALLOWANCE || *alone > ALLOWANCE {
                            Some("passed beyond its allowance")
                        } else {
                            let is_true = (least..=most).contains(&(ALLOWANCE - remaining));
                            (lapse.is_none() && !is_true).then_some("was told a wrong Remaining")
                        }
                    }
                };
                let describe = |fault| {
                    format!(
                        "caller {caller} in {scope:?} {fault} at {least} to {most} spent: {entry:?}"
                    )
                };
                audit.faults.extend(fault.map(describe));
            }
            audit.passed += passed;
            audit.excess += passed.saturating_sub(ALLOWANCE);
        }
        audit
    }
}
