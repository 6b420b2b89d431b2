//! Takes a request through the gate, whichever protocol brought it.

use super::body::Whole;
use super::{Live, Proxy};
use crate::clock::Clock;
use crate::gate::Ticket;
use crate::message::Request;
use crate::reply::{Problem, Reply};
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};

/// A request that has passed the gate, as an HTTP/1.1 upstream is to get it.
pub struct Admitted {
    pub ticket: Box<Ticket>,
    /// The head and, if it is small, the body.
    pub message: Vec<u8>,
    pub is_head: bool,
    pub is_idempotent: bool,
}

/// The caller's side of a request whose head has been read.
pub trait Inlet {
    /// The body's length, if it is declared.
    fn declared_length(&self) -> Option<u64>;
    /// An error of `None` says that the caller has gone.
    fn read_body(&mut self, whole: &mut Whole) -> impl Future<Output = Result<(), Option<Problem>>> + Send;
    /// Ready once the caller has hung up.
    fn poll_gone(&mut self, cx: &mut Context) -> Poll<()>;
}

/// Gives the body, if the gate had it read. An error is the reply, or `None` if the caller has gone.
/// `live` is replaced if a reload came while the body did.
#[inline]
pub async fn judge(
    proxy: &'static Proxy,
    live: &mut Arc<Live>,
    entrance: usize,
    ticket: &mut Ticket,
    request: &Request<'_>,
    inlet: &mut impl Inlet,
) -> Result<Option<Whole>, Option<Reply>> {
    let clock = &proxy.clock;
    ticket.screen(request, clock).await?;
    if live.entrances[entrance].config.redirect {
        return Err(Some(ticket.redirect(request, live.https_port, clock)));
    }
    let mut body = None;
    if let Some(most) = ticket.wants_body().filter(|_| request.has_body) {
        let whole = Whole::new(proxy, ticket.caller().address, &live.gate.policy.bounds, most, inlet.declared_length());
        let whole = body.insert(whole.map_err(|problem| ticket.reject(&problem, request, clock))?);
        inlet
            .read_body(whole)
            .await
            .map_err(|problem| problem.map(|problem| ticket.reject(&problem, request, clock)))?;
        *live = proxy.live();
        ticket.replan(live.gate.clone(), request, clock);
    }
    // A request that is being held must not be charged after its caller has left.
    let may_be_held = ticket.may_be_held();
    {
        let mut admit = pin!(ticket.admit(request, body.as_ref().map_or(&[], Whole::as_ref), clock));
        poll_fn(|cx| match admit.as_mut().poll(cx) {
            Poll::Pending if may_be_held => inlet.poll_gone(cx).map(|()| Err(None)),
            verdict => verdict.map_err(Some),
        })
        .await?;
    }
    Ok(body)
}

/// Plans a request on the policy in force. The ticket is large, and is handed on several times.
#[inline]
pub fn plan(proxy: &Proxy, live: &Live, request: &Request) -> Box<Ticket> {
    Box::new(Ticket::plan(live.gate.clone(), request, proxy.clock.now(), &proxy.clock))
}
