//! What a ticket keeps in order to write headers after the request's head is gone.

use super::Ticket;
use super::model_call::api_of;
use crate::config::Route;
use crate::index::RouteIndex;
use crate::llm::Api;
use crate::message::Request;
use crate::reply::RequestId;

pub(super) struct ReplyContext {
    /// The route whose headers and replies the caller gets: the first of its routes that has limits.
    pub route: RouteIndex,
    pub request_id: RequestId,
    /// The request's path. It is kept only for a route whose `unavailable` reply may show it.
    pub path: String,
    /// The position of the request's `Origin` in the route's `cors_origins`.
    pub origin: Option<usize>,
    pub is_grpc: bool,
    /// On a route for language models, the API whose errors the caller expects.
    pub api: Option<Api>,
}

impl ReplyContext {
    pub fn new(route: RouteIndex) -> Self {
        Self {
            route,
            request_id: RequestId::None,
            path: String::new(),
            origin: None,
            is_grpc: false,
            api: None,
        }
    }

    pub fn ensure_request_id(&mut self) {
        if matches!(self.request_id, RequestId::None) {
            self.request_id = RequestId::fresh();
        }
    }
}

impl Ticket {
    pub(super) fn reply_route(&self) -> &Route {
        &self.gate.policy.routes[self.context.route]
    }

    /// Picks the route whose headers and replies the caller gets, and keeps what those will need.
    pub(super) fn choose_reply_route(&mut self, request: &Request) {
        let policy = &*self.gate.policy;
        let context = &mut self.context;
        let has_limits = |route: &RouteIndex| !policy.routes[*route].limits.is_empty();
        let limited = self.routing.counted_as.iter().copied().find(has_limits);
        context.route = limited.unwrap_or(self.routing.route);
        // gRPC's refusal has the status 200, which a check would take for a pass.
        context.is_grpc = request.is_grpc() && !self.is_check;
        let route = &policy.routes[context.route];
        context.api = route.llm.as_ref().map(|_| api_of(request));
        if let Some(name) = &route.style.request_id_header {
            let is_listed = policy
                .server
                .proxies
                .headers
                .iter()
                .any(|trusted| trusted.eq_ignore_ascii_case(name));
            let is_trusted = is_listed && self.callers.first.via_trusted;
            let given = if is_trusted {
                request.headers.named(name).next_back()
            } else {
                None
            };
            context.request_id = given
                .and_then(RequestId::kept)
                .unwrap_or_else(RequestId::fresh);
        }
        context.origin = route.style.position_of_origin(request);
        if self.gate.keeps_activity {
            self.record.method_and_path.set(request);
        }
        if route.unavailable.is_some() {
            context.path = request.path().into();
        }
    }
}
