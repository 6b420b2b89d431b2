//! A route's `reply`: tidegate responds itself, and forwards nothing.

use super::Ticket;
use crate::clock::{Clock, SECOND};
use crate::config::Route;
use crate::index::RouteIndex;
use crate::message::Request;
use crate::observe::{Outcome, Reason};
use crate::reply::{CustomReply, Reply};

/// Whether it turns a request away, and does not serve it.
fn is_refusal(reply: &CustomReply) -> bool {
    reply.status_for_route() >= 400
}

impl Ticket {
    /// The route whose `reply` the request gets. One that turns callers away holds for every reading of a path.
    #[inline(always)]
    pub(super) fn replying_route(&self) -> Option<RouteIndex> {
        let policy = &*self.gate.policy;
        if !policy.has_replying_routes {
            return None;
        }
        if self.route().reply.is_some() {
            return Some(self.routing.route);
        }
        let refuses = |route: &Route| route.reply.as_deref().is_some_and(is_refusal);
        self.routing
            .counted_as
            .iter()
            .copied()
            .find(|&route| refuses(&policy.routes[route]))
    }

    /// Call it once the request has passed its limits.
    pub(super) async fn reply_as(
        &mut self,
        route: RouteIndex,
        request: &Request<'_>,
        clock: &impl Clock,
    ) -> Reply {
        let gate = self.gate.clone();
        let custom = gate.policy.routes[route]
            .reply
            .as_deref()
            .expect("`replying_route` found a reply");
        self.context.route = route;
        self.context.origin = self.reply_route().style.position_of_origin(request);
        // A refusal is charged, so that it cannot be had without limit, but it is never billed.
        if is_refusal(custom) {
            self.refund_route_meters();
        }
        self.settle_without_upstream(custom.status_for_route(), clock);
        if is_refusal(custom) {
            self.begin_refusal(Outcome::Refused, SECOND, clock).await;
            self.record_reason(|| Reason::RouteReply);
        } else {
            self.begin_reply(self.outcome_of_passing());
        }
        self.limit_headers(clock).of_route(custom, request.target)
    }
}
