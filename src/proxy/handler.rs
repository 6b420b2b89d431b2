//! Takes a request through the gate and on to a forwarder, whichever protocol brought it.

use super::body::{BufferedBody, Wanted};
use super::check;
use super::deadline::is_aborting;
use super::downstream::{BodyError, CallerGone, ConnectionInfo, Downstream, Handler, NotForwarded};
use super::forward::Outbound;
use super::live::{Live, Proxy};
use crate::clock::DAY;
use crate::config::DecideFor;
use crate::gate::{Planned, Replied, Screened, Verdict};
use crate::message::{FORM_PREFIX, Request};
use crate::observe::warn_rarely;
use crate::reply::{Problem, Reply};
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};

#[derive(Clone, Copy)]
pub struct GateHandler(pub &'static Proxy);

impl Handler for GateHandler {
    type Admitted = Outbound;

    async fn admit(
        self,
        connection: &ConnectionInfo,
        request: &Request<'_>,
        downstream: &mut impl Downstream,
    ) -> Result<Outbound, NotForwarded> {
        let proxy = self.0;
        let clock = &proxy.clock;
        let mut live = proxy.live();
        if let Some(asker) = live.listeners[connection.listener].config.decide_for {
            // Boxed, so that it adds nothing to the task of every other connection.
            let reply = Box::pin(self.check(&live, asker, request, downstream)).await?;
            return Err(NotForwarded::Reply(reply));
        }
        let mut planned = live.gate.clone().plan(request, clock);
        begin(&planned, connection, downstream);
        let finding = {
            let screening = pin!(planned.screen(request, clock));
            in_gate(screening, downstream, Waiting::Briefly).await
        };
        let finding = match finding {
            Ok(finding) => finding,
            Err(gone) => planned.interrupt(&problem_of(gone)?, request, clock),
        };
        let mut screened = planned.into_screened(finding)?;
        // A reload may have come while a token was checked.
        if !proxy.is_in_force(&live) {
            live = proxy.live();
            if let Err(problem) = screened.replan(&live.gate, request, clock) {
                return Err(screened.reject(&problem, request, clock).into());
            }
        }
        let redirects = live.listeners[connection.listener].config.redirect;
        if redirects && !request.is_secure(screened.caller().via_trusted) {
            return Err(screened.redirect(request, live.https_port, clock).into());
        }

        let mut body = BufferedBody::default();
        if request.has_body && (screened.wants_body().is_some() || screened.wants_form()) {
            let whole = screened.wants_body().map(Wanted::Whole);
            let wanted = whole.unwrap_or(Wanted::Start(FORM_PREFIX));
            let read = body.read(downstream, wanted).await;
            let is_whole = downstream.is_body_done();
            live = proxy.live();
            let replanned = screened.replan(&live.gate, request, clock);
            let checked = read.and_then(|()| {
                replanned.map_err(|problem| *problem)?;
                Ok(read_form(&mut screened, request, &body, is_whole)?)
            });
            match checked {
                Ok(()) => {}
                Err(BodyError::Invalid(problem)) => {
                    return Err(screened.reject(&problem, request, clock).into());
                }
                Err(BodyError::CallerGone(gone)) => return Err(gone.into()),
            }
        }

        let waiting = if screened.may_be_held() {
            Waiting::ForDelay
        } else {
            Waiting::Briefly
        };
        let finding = {
            let admitting = pin!(screened.admit(request, body.as_ref(), clock));
            in_gate(admitting, downstream, waiting).await
        };
        let finding = match finding {
            Ok(finding) => finding,
            Err(gone) => screened.interrupt(&problem_of(gone)?, request, clock),
        };
        let mut admitted = match screened.into_verdict(finding) {
            Verdict::Forward(admitted) => admitted,
            Verdict::Reply(replied) => return Err(replied.into()),
        };

        if !downstream.is_body_done() {
            match body.read_if_small(downstream).await {
                Ok(()) => {}
                Err(BodyError::Invalid(problem)) => {
                    return Err(admitted.abandon(&problem, false, clock).into());
                }
                Err(BodyError::CallerGone(gone)) => return Err(gone.into()),
            }
        }
        if let Some(edit) = admitted.take_body_edit() {
            body.edit(edit);
        }
        let lane = connection.sign_in.lane(request, admitted.caller());
        Ok(Outbound::new(
            live, admitted, request, body, lane, downstream,
        ))
    }

    fn forward(
        self,
        outbound: Outbound,
        downstream: &mut impl Downstream,
    ) -> impl Future<Output = ()> + Send {
        outbound.forward(downstream)
    }
}

impl GateHandler {
    /// The reply to another proxy that asks about a request.
    async fn check(
        self,
        live: &Live,
        asker: DecideFor,
        request: &Request<'_>,
        downstream: &mut impl Downstream,
    ) -> Result<Reply, CallerGone> {
        let clock = &self.0.clock;
        downstream.begin(clock.roughly_now());
        if let Some(reply) = check::unpack(request, asker) {
            return Ok(reply);
        }
        let mut escaped = String::new();
        let original = match check::original(request, asker, &live.gate.policy, &mut escaped) {
            Ok(original) => original,
            Err(problem) => {
                if problem.status == 500 {
                    warn_rarely!(peer = %request.peer, "a check cannot be decided: {}", problem.detail);
                }
                let reply = live.gate.clone().malformed(&problem, request.peer, clock);
                return Ok(check::for_caller(reply, asker));
            }
        };
        let mut planned = live.gate.clone().plan_as(true, &original, clock);
        let finding = {
            let checking = pin!(planned.screen_and_admit(&original, b"", clock));
            in_gate(checking, downstream, Waiting::ForDelay).await
        };
        let finding = match finding {
            Ok(finding) => finding,
            Err(gone) => planned.interrupt(&problem_of(gone)?, &original, clock),
        };
        Ok(match planned.into_verdict(finding) {
            Verdict::Forward(admitted) => admitted.into_pass(clock).into_reply(),
            Verdict::Reply(replied) => check::for_caller(replied.into_reply(), asker),
        })
    }
}

/// What a caller is told when a bound or a shutdown ends its request. One that has left is told nothing.
#[cold]
fn problem_of(gone: CallerGone) -> Result<Problem, CallerGone> {
    match gone {
        CallerGone::Dropped(bound) => Ok(bound.into()),
        _ if gone.is_shutdown() => Ok(Problem::STOPPING),
        _ => Err(gone),
    }
}

impl From<Replied> for NotForwarded {
    fn from(replied: Replied) -> Self {
        Self::Reply(replied.into_reply())
    }
}

/// Ties the request to its caller, so that a block ends it and what it holds is the caller's.
#[inline(always)]
fn begin(planned: &Planned, connection: &ConnectionInfo, downstream: &mut impl Downstream) {
    let caller = planned.caller().address;
    downstream.deadline().caller = Some(caller);
    if caller != connection.peer {
        downstream.claim().set_holder(Some(caller));
    }
    downstream.begin(planned.now());
}

fn read_form(
    screened: &mut Screened,
    request: &Request,
    body: &BufferedBody,
    is_whole: bool,
) -> Result<(), Problem> {
    if !screened.wants_form() {
        return Ok(());
    }
    screened.read_form(request, body.as_ref(), is_whole)
}

/// For how long a step of the gate may wait.
#[derive(Clone, Copy, PartialEq)]
enum Waiting {
    /// For the store, an identity server or a paced refusal.
    Briefly,
    /// For the route's `delay`. If the caller leaves meanwhile, it is not charged.
    ForDelay,
}

/// Runs a step of the gate. Most never wait, and so never need to claim the request's head.
#[inline(always)]
fn in_gate<T>(
    mut step: Pin<&mut impl Future<Output = T>>,
    downstream: &mut impl Downstream,
    waiting: Waiting,
) -> impl Future<Output = Result<T, CallerGone>> {
    let mut has_waited = false;
    poll_fn(move |cx| {
        // After a wait, the next poll of the gate may charge the request. So the caller is checked first.
        if has_waited {
            check_on_caller(cx, downstream, waiting)?;
        }
        if let Poll::Ready(result) = step.as_mut().poll(cx) {
            return Poll::Ready(Ok(result));
        }
        has_waited = true;
        check_on_caller(cx, downstream, waiting)?;
        Poll::Pending
    })
}

#[inline(never)]
fn check_on_caller(
    cx: &mut Context,
    downstream: &mut impl Downstream,
    waiting: Waiting,
) -> Result<(), CallerGone> {
    if let Some(bound) = downstream.claim().evicted_for() {
        return Err(bound.into());
    }
    if waiting == Waiting::ForDelay
        && let Poll::Ready(gone) = downstream.poll_gone_while_held(cx)
    {
        return Err(gone);
    }
    // The gate times its own waits. This one is only there so that a block or a shutdown wakes the task.
    let deadline = downstream.deadline();
    let far_off = deadline.clock().roughly_now() + DAY;
    deadline.poll_reached(cx, far_off);
    // A block leaves a brief wait alone, since that may be for the 403 that tells of it.
    if is_aborting() || (waiting == Waiting::ForDelay && deadline.is_blocked()) {
        return Err(CallerGone::Blocked);
    }
    Ok(downstream.claim_head()?)
}
