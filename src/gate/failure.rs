//! Noting why a request failed, and giving its caller an id to ask about.

use super::Ticket;
use crate::clock::Clock;
use crate::message::HeaderSink;
use crate::observe::Failure;
use crate::reply::{Cause, Problem, Reply};

/// Carries the id of a failed request on a route that has no `request_id_header`. The body may not:
/// it can be the upstream's or the operator's, and HEAD and gRPC have none.
const REQUEST_ID_HEADER: &str = "X-Tidegate-Request-Id";

impl Ticket {
    /// Keeps the failure for the end of the request. A later one replaces it.
    #[cold]
    pub(super) fn note_failure(&mut self, failure: Failure) {
        self.context.ensure_request_id();
        if let Cause::Upstream(error) = failure.cause
            && let Some(upstream) = self.route().upstream
        {
            self.gate.upstreams[upstream].count_error(error);
        }
        self.record.failure = Some(Box::new(failure));
    }

    /// Notes the cause of a 5xx of tidegate's own, unless a fuller account has been noted.
    pub(super) fn note_problem(&mut self, problem: &Problem) {
        if let Some(cause) = problem.cause
            && self.record.failure.is_none()
        {
            self.note_failure(cause.into());
        }
    }

    /// Ends the request with the default reply to a problem.
    pub(super) fn reply_to_problem(&mut self, problem: &Problem, clock: &impl Clock) -> Reply {
        self.note_problem(problem);
        self.limit_headers(clock)
            .problem(problem, problem.retry_after())
    }

    #[inline(always)]
    pub(super) fn add_id_if_failed(&self, out: &mut impl HeaderSink) {
        if self.record.failure.is_some() && self.reply_route().style.request_id_header.is_none() {
            out.add_other(REQUEST_ID_HEADER, self.context.request_id.as_bytes());
        }
    }
}
