//! Notices what the logs lack, and says where that could change the result of a replay.

use super::context::headers_of_rules;
use super::line::Line;
use crate::address::Address;
use crate::config::{Filter, Limit, Per, Place, Policy};
use crate::counter::Algorithm;
use crate::message::Request;

/// What the lines so far have had or lacked.
#[derive(Default)]
pub(super) struct Caveats {
    /// The lines that came too far out of order to be replayed at their own time.
    pub late: u64,
    has_own_lines: bool,
    /// Whether any line was logged by a server other than tidegate.
    has_foreign_lines: bool,
    has_whole_seconds: bool,
    lacks_zones: bool,
    lacks_hosts: bool,
    has_addresses_from_headers: bool,
    /// Whether any line has a status.
    has_statuses: bool,
    /// The headers that rules look at, and that no line has had so far.
    unseen_headers: Vec<String>,
    /// The requests from private addresses.
    from_private: u64,
    /// Whether any line has a query that a rule may read.
    has_queries: bool,
}

impl Caveats {
    pub fn new(policy: &Policy) -> Self {
        Self {
            unseen_headers: headers_of_rules(policy),
            ..Self::default()
        }
    }

    /// Records a line, the request that was made of it, and the client IP that the gate found.
    pub fn add(&mut self, line: &Line, request: &Request, caller: Address) {
        self.has_own_lines |= line.is_own;
        self.has_queries |= line.has_query;
        self.has_foreign_lines |= !line.is_own;
        self.has_whole_seconds |= line.has_whole_seconds;
        self.lacks_zones |= line.lacks_zone;
        self.has_addresses_from_headers |= line.is_address_from_header;
        self.has_statuses |= line.status != 0;
        if line.details.is_some() {
            self.unseen_headers
                .retain(|name| request.headers.named(name).next().is_none());
        }
        self.from_private += u64::from(caller.is_private());
        self.lacks_hosts |= request.host.is_empty();
    }

    /// The sentences that apply after so many requests. No request gave the limits in
    /// `lacking_values` what they count by.
    pub fn report(&self, policy: &Policy, requests: u64, lacking_values: &[&Limit]) -> Vec<String> {
        let any_limit = |test: &dyn Fn(&Limit) -> bool| policy.limits.iter().any(test);
        let late = format!(
            "{} lines were too far out of order, and were taken as later than they say.",
            self.late
        );
        let unseen_headers = format!(
            "Rules look at headers that no line has: {}.",
            self.unseen_headers.join(", ")
        );
        let has_query_rules = policy.filters().any(Filter::reads_query);
        let has_rules_on_secrets = policy
            .filters()
            .flat_map(Filter::headers)
            .any(|name| policy.credentials.may_be_in(&name.to_ascii_lowercase()));
        let caveats = [
            (
                self.has_foreign_lines,
                "These logs hold no credentials, so every caller counts as anonymous.",
            ),
            (
                self.has_foreign_lines,
                "These logs hold no bodies, so on an MCP route each POST counts as one tool call.",
            ),
            (
                self.has_foreign_lines && any_limit(&|limit| limit.cost_header.is_some()),
                "These logs hold no `cost_header`, so each request has its route's cost.",
            ),
            (
                self.has_foreign_lines && !self.unseen_headers.is_empty(),
                &unseen_headers,
            ),
            (
                self.has_foreign_lines && !self.has_statuses,
                "No line has a status, so `count_status` refunds nothing.",
            ),
            (
                self.has_addresses_from_headers,
                "Some callers are known only from a header such as X-Forwarded-For, which they can forge unless your proxy sets it.",
            ),
            (
                self.lacks_zones,
                "Some times name no time zone, and are taken as UTC.",
            ),
            (
                self.has_whole_seconds && any_limit(&|limit| limit.algorithm == Algorithm::Smooth),
                "The times are whole seconds, so a second's requests come as one burst, which a smooth limit feels.",
            ),
            (
                self.lacks_hosts
                    && (policy.router.has_host_rules()
                        || any_limit(&|limit| limit.per.contains(&Per::Host))),
                "Some lines name no host: they count as one host, and match no route that lists hosts.",
            ),
            (
                any_limit(&|limit| limit.algorithm == Algorithm::Concurrent),
                "Requests are replayed one at a time, so concurrent limits refuse nobody.",
            ),
            (
                self.has_foreign_lines && self.from_private * 2 > requests,
                "Most callers have private addresses. If those are your proxies, log X-Forwarded-For and list them in `trusted_proxies`.",
            ),
            (
                self.has_foreign_lines && policy.has_models,
                "These logs hold no models or tokens, so limits on those refuse nobody.",
            ),
            (
                !self.has_foreign_lines && policy.has_models,
                "A call of a model is charged its logged tokens at once, so no reservation refuses another.",
            ),
            (
                self.has_foreign_lines && policy.counts_by(Place::Body),
                "These logs hold no bodies, so a limit per `body:` finds its field only in the query, and otherwise counts by address.",
            ),
            (
                self.has_foreign_lines && !self.has_queries && has_query_rules,
                "No line has a query, so no request has the `query` of a `when` or an `unless`.",
            ),
            (
                self.has_own_lines && (has_query_rules || has_rules_on_secrets),
                "tidegate logs no query, cookie or credential, so none of its lines fits a `when` or an `unless` on those.",
            ),
            (
                policy.server.knows_provenance(),
                "Crawlers and networks are judged by the addresses that they have now.",
            ),
            (self.late > 0, &late),
            (
                true,
                "A log cannot tell how a refused caller would have acted: each is taken to carry on as it did.",
            ),
        ];
        let general = caveats
            .into_iter()
            .filter(|(applies, _)| *applies)
            .map(|(_, caveat)| caveat.into());
        lacking_values
            .iter()
            .copied()
            .map(counted_by_address)
            .chain(general)
            .collect()
    }
}

fn counted_by_address(limit: &Limit) -> String {
    let words: Vec<_> = limit.per.iter().map(|per| format!("`{per}`")).collect();
    format!(
        "No request under the limit {:?} has {}, so it counts by address.",
        limit.name,
        words.join(" with ")
    )
}
