//! What the gate knows about one request, at any stage.

use super::Gate;
use super::charge::{Charge, Charges, Decision};
use super::counter_key::Subject;
use super::counting::Counting;
use super::identify::Callers;
use super::meter::Meter;
use super::model_call::ModelCall;
use super::record::Record;
use super::reply_context::ReplyContext;
use super::routing::Routing;
use super::trust_upstream::UnprovenCredential;
use crate::caller::{Caller, Provenance};
use crate::clock::MonoTime;
use crate::config::Route;
use crate::index::RouteIndex;
use crate::message::Request;
use crate::observe::Outcome;
use std::sync::Arc;

/// One request's routes, callers and charges. Only the [stages](super#) can change it.
pub struct Ticket {
    /// The policy that admitted the request stays with it to the end, across any reload.
    pub(super) gate: Arc<Gate>,
    pub(super) routing: Routing,
    pub(super) callers: Callers,
    /// Those under `server.limits` come first.
    pub(super) charges: Charges,
    /// Its entries in the books of usage.
    pub(super) meters: Vec<Meter>,
    /// Set if it runs a language model.
    pub(super) model_call: Option<Box<ModelCall>>,
    pub(super) context: ReplyContext,
    pub(super) record: Record,
    /// For `trust_upstream`: the credential that the response will prove or disprove.
    pub(super) unproven: Option<Box<UnprovenCredential>>,
    /// Whether its routes may differ from those that it was screened under.
    pub(super) has_changed_routes: bool,
    /// Whether another proxy asks about it, and will forward it itself.
    pub(super) is_check: bool,
    /// The latest reading of the clock.
    pub(super) now: MonoTime,
}

impl Ticket {
    /// A ticket on no route, for an anonymous caller.
    #[inline(always)]
    pub(super) fn new(gate: Arc<Gate>, callers: Callers, now: MonoTime) -> Box<Self> {
        Box::new(Self {
            routing: Routing::unmatched(&gate.policy),
            context: ReplyContext::new(gate.policy.unmatched()),
            gate,
            callers,
            charges: Charges::new(),
            meters: Vec::new(),
            model_call: None,
            record: Record::new(now),
            unproven: None,
            has_changed_routes: false,
            is_check: false,
            now,
        })
    }

    /// The gate that the request is going through.
    pub fn gate(&self) -> &Arc<Gate> {
        &self.gate
    }

    /// The caller, with the first of its credentials that is known.
    pub fn caller(&self) -> &Caller {
        &self.callers.first
    }

    /// Where the request comes from.
    pub fn provenance(&self) -> &Provenance {
        &self.callers.provenance
    }

    /// Whether the caller's address is in `exempt`.
    pub fn is_exempt(&self) -> bool {
        self.callers.is_exempt
    }

    /// The index of [`Self::route`].
    pub fn route_index(&self) -> RouteIndex {
        self.routing.route
    }

    /// The route that the request matches as it is written. It chooses the upstream.
    pub fn route(&self) -> &Route {
        &self.gate.policy.routes[self.routing.route]
    }

    /// All the routes whose limits apply, one for each way in which an upstream may read the request.
    pub fn counted_as(&self) -> impl Iterator<Item = &Route> {
        self.routing
            .counted_as
            .iter()
            .map(|&route| &self.gate.policy.routes[route])
    }

    /// The route of unmatched requests, if some reading of this one matches no other.
    pub(super) fn unmatched_reading(&self) -> Option<&Route> {
        let policy = &self.gate.policy;
        self.routing
            .may_be_unmatched
            .then(|| &policy.routes[policy.unmatched()])
    }

    /// The request's claim on each counter so far.
    pub fn charges(&self) -> &[Charge] {
        &self.charges
    }

    /// How the metrics count the request, once that is decided.
    pub fn outcome(&self) -> Option<Outcome> {
        self.record.outcome
    }

    /// When the gate last read the clock.
    pub fn now(&self) -> MonoTime {
        self.now
    }

    /// Of the charges that refuse the request, the one with the longest wait.
    pub(super) fn refused_by(&self) -> Option<&Charge> {
        let refusing = self.charges.iter().rev().filter(|charge| charge.refuses());
        refusing.max_by_key(|charge| charge.wait)
    }

    /// Whether a limit that may apply looks at credentials.
    pub(super) fn needs_identity(&self) -> bool {
        let routes = &self.gate.policy.routes;
        self.route().needs_identity
            || self.is_check
            || self.gate.policy.routes_by_identity
            || self.reply_route().needs_identity
            || self.counted_as().any(|route| route.needs_identity)
            || self
                .unmatched_reading()
                .is_some_and(|route| route.requires_credential)
            || self
                .routing
                .form_routes
                .iter()
                .any(|&(_, route)| routes[route].needs_identity)
    }

    /// Gives back its concurrency slots, and stops awaiting a response.
    #[inline(always)]
    pub(super) fn free_slots(&mut self) {
        for charge in &mut self.charges {
            self.gate.stop_awaiting_response(charge, self.now);
            if charge.is_concurrent() && charge.decision == Decision::Taken {
                self.gate.refund(charge, 1, self.now);
                charge.decision = Decision::Read;
            }
        }
    }

    pub(super) fn subject<'a>(&'a self, request: &'a Request) -> Subject<'a> {
        self.callers.subject(request)
    }
}

/// However a request ends, it frees its concurrency slots and is logged. Its other charges stand.
impl Drop for Ticket {
    fn drop(&mut self) {
        self.free_slots();
        if self.record.log.is_some() {
            self.write_log();
        }
        if self.record.failure.is_some() {
            self.record_failure();
        }
    }
}
