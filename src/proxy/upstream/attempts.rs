//! The retry rule, and the account of the servers that were tried, for both forwarders.

use super::{Balancer, Lane, ServerAddress};
use crate::clock::MonoTime;
use crate::observe::{Failure, Forwarding, warn_rarely};
use crate::reply::{Cause, UpstreamError};
use std::fmt::Display;

/// The most connections that one request may try.
pub const MAX_ATTEMPTS: usize = 16;

/// One request's tries so far.
#[derive(Default)]
pub struct Attempts {
    /// The server of the attempt that is under way.
    current: Option<ServerAddress>,
    unreachable: Vec<(ServerAddress, UpstreamError)>,
    count: usize,
    was_sent: bool,
    may_resend: bool,
    is_resend: bool,
}

/// No server is left to try. It holds how the last one failed.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("no server took a connection")]
pub struct NoServer(pub UpstreamError);

impl Attempts {
    /// Only an idempotent request is ever sent twice.
    pub fn new(is_idempotent: bool) -> Self {
        Self {
            may_resend: is_idempotent,
            ..Self::default()
        }
    }

    pub fn next_server(
        &mut self,
        upstream: &Balancer,
        lane: Lane,
        now: MonoTime,
    ) -> Result<&ServerAddress, NoServer> {
        self.count += 1;
        self.current = if self.count <= MAX_ATTEMPTS {
            upstream.pick(&self.unreachable, lane, now)
        } else {
            None
        };
        self.current.as_ref().ok_or_else(|| {
            let last = self.unreachable.last();
            NoServer(last.map_or(UpstreamError::NoServer, |(_, error)| *error))
        })
    }

    /// The server that [`Self::next_server`] gave last, unless it could not be reached.
    pub fn server(&self) -> Option<&ServerAddress> {
        self.current.as_ref()
    }

    /// Whether [`Self::next_server`] would still give a server for another try.
    pub fn has_tries_left(&self) -> bool {
        self.count < MAX_ATTEMPTS
    }

    /// Call it once there is a connection, before the request is written to it.
    pub fn connected(&mut self) {
        self.was_sent = true;
    }

    /// Whether a server may have had any of the request.
    pub fn was_sent(&self) -> bool {
        self.was_sent
    }

    /// Nothing was sent, so any request may go on to the next server.
    pub fn failed_to_connect(
        &mut self,
        upstream: &Balancer,
        error: UpstreamError,
        detail: &dyn Display,
        now: MonoTime,
    ) {
        let Some(address) = self.current.take() else {
            return;
        };
        warn_rarely!(upstream = upstream.config.name, server = %address, "cannot connect: {detail}");
        upstream.avoid(&address, now);
        upstream.count_error(&address, error, now);
        self.unreachable.push((address, error));
    }

    /// The account of a request that has failed. The upstream's error counts against the server in use.
    #[cold]
    pub fn fail(&self, upstream: &Balancer, cause: Cause, now: MonoTime) -> Failure {
        let mut tried: Vec<_> = self
            .unreachable
            .iter()
            .map(|(address, error)| (address.to_string(), *error))
            .collect();
        let server = match &self.current {
            Some(address) => Some(address.to_string()),
            None => tried.pop().map(|(address, _)| address),
        };
        if let (Some(address), Cause::Upstream(error)) = (&self.current, cause) {
            upstream.count_error(address, error, now);
        }
        let forwarding = Forwarding {
            upstream: upstream.config.name.clone(),
            server,
            tried,
            is_all_unhealthy: upstream.is_all_unhealthy(),
        };
        Failure {
            cause,
            forwarding: Some(forwarding),
        }
    }

    /// Records which protocol the server in use has chosen.
    pub fn note_protocol(&self, upstream: &Balancer, is_http2: bool) {
        if !upstream.is_plain
            && let Some(server) = self
                .current
                .as_ref()
                .and_then(|address| upstream.servers.at(address))
        {
            server.set_speaks_http1(!is_http2);
        }
    }

    /// Any head, even an interim one, shows that the upstream has taken the request.
    pub fn got_head(&mut self) {
        self.may_resend = false;
    }

    /// Whether [`Self::resend`] could still say yes.
    pub fn may_resend(&self) -> bool {
        self.may_resend
    }

    /// Whether to send the request again, now that the upstream has closed the connection. That is
    /// done once at most, and only after a reused connection (RFC 9110 section 9.2.2).
    pub fn resend(&mut self, was_reused: bool) -> bool {
        self.is_resend = self.may_resend && was_reused;
        self.may_resend = false;
        self.is_resend
    }

    /// A resend takes a new connection, since the other idle ones may have been closed too.
    pub fn is_resend(&self) -> bool {
        self.is_resend
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_idempotent_request_on_a_reused_connection_is_sent_again_and_only_once() {
        assert!(!Attempts::new(false).resend(true));
        assert!(!Attempts::new(true).resend(false));
        let mut attempts = Attempts::new(true);
        assert!(attempts.resend(true));
        assert!(!attempts.resend(true));
    }

    #[test]
    fn nothing_is_sent_again_after_a_head() {
        let mut attempts = Attempts::new(true);
        attempts.got_head();
        assert!(!attempts.resend(true));
    }
}
