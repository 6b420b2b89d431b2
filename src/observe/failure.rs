//! What the access log and `tidegate why` say about a request that failed.

use crate::reply::{Cause, UpstreamError};

/// Why a request ended with a 5xx or was cut short, and where it had been sent.
#[derive(Clone, Debug)]
pub struct Failure {
    /// What went wrong last.
    pub cause: Cause,
    /// `None` if forwarding never began.
    pub forwarding: Option<Forwarding>,
}

/// The servers that a failed request was meant for.
#[derive(Clone, Debug)]
pub struct Forwarding {
    /// The upstream's name.
    pub upstream: String,
    /// The address of the last server that was tried.
    pub server: Option<String>,
    /// The servers before that one, which took no connection.
    pub tried: Vec<(String, UpstreamError)>,
    /// Whether all of the upstream's servers were failing their health checks.
    pub is_all_unhealthy: bool,
}

impl From<Cause> for Failure {
    fn from(cause: Cause) -> Self {
        Self {
            cause,
            forwarding: None,
        }
    }
}

impl Failure {
    /// Its JSON members, which the access log and the admin API share.
    pub(crate) fn members(&self) -> Vec<(&'static str, serde_json::Value)> {
        let mut members = vec![("cause", self.cause.name().into())];
        if let Cause::Bound(bound) = self.cause {
            members.push(("bound", bound.name().into()));
        }
        let Some(forwarding) = &self.forwarding else {
            return members;
        };
        members.push(("upstream", forwarding.upstream.as_str().into()));
        if let Some(server) = &forwarding.server {
            members.push(("server", server.as_str().into()));
        }
        if !forwarding.tried.is_empty() {
            let tried = forwarding.tried.iter().map(
                |(server, error)| serde_json::json!({ "server": server, "cause": error.name() }),
            );
            members.push(("tried", tried.collect()));
        }
        if forwarding.is_all_unhealthy {
            members.push(("no_healthy_server", true.into()));
        }
        members
    }
}
