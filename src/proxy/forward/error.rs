//! Why a request could not be forwarded, or its response not relayed.

use crate::proxy::deadline::Interrupt;
use crate::proxy::downstream::{BodyError, CallerGone};
use crate::proxy::http1::{BadFraming, BadResponse};
use crate::proxy::upstream::NoServer;
use crate::reply::{Bound, Cause, Problem, UpstreamError};
use std::io;

/// Its text goes to the log, so it quotes nothing from the request.
#[derive(Debug, thiserror::Error)]
pub enum ForwardError {
    #[error(transparent)]
    NoServer(#[from] NoServer),
    #[error("it closed the connection")]
    Closed,
    #[error("its connection broke: {0}")]
    Broken(io::Error),
    #[error("it was silent for too long")]
    TimedOut,
    #[error(transparent)]
    BadResponse(#[from] BadResponse),
    /// Only the kind is kept, since Pingora's messages quote queries and headers.
    #[error("{}", .0.as_str())]
    Pingora(pingora::ErrorType),
    /// No fault of the upstream's, such as a body that stops short, holding too much, or a shutdown.
    #[error("{}", .0.detail)]
    BadRequest(Problem),
    #[error(transparent)]
    CallerGone(#[from] CallerGone),
}

impl ForwardError {
    /// What the caller is told, if it is still there and has no response yet.
    pub fn problem(&self) -> Problem {
        match self {
            Self::BadRequest(problem) => problem.clone(),
            Self::TimedOut | Self::NoServer(NoServer(UpstreamError::ConnectTimeout)) => {
                Problem::UPSTREAM_TIMEOUT
            }
            _ => Problem::BAD_GATEWAY,
        }
    }

    /// What the operator is told. `None` if it is the caller's own doing.
    pub fn cause(&self, has_response: bool) -> Option<Cause> {
        let error = match self {
            Self::CallerGone(_) => return None,
            Self::BadRequest(problem) => return problem.cause,
            Self::TimedOut if has_response => UpstreamError::BodyTimeout,
            _ if has_response => UpstreamError::BodyCut,
            Self::NoServer(NoServer(error)) => *error,
            Self::Closed | Self::Broken(_) => UpstreamError::Closed,
            Self::TimedOut => UpstreamError::ResponseTimeout,
            Self::BadResponse(_) => UpstreamError::BadResponse,
            Self::Pingora(kind) => kind.into(),
        };
        Some(Cause::Upstream(error))
    }
}

impl From<Bound> for ForwardError {
    fn from(bound: Bound) -> Self {
        Self::BadRequest(bound.into())
    }
}

/// An interrupted wait for the upstream.
impl From<Interrupt> for ForwardError {
    fn from(interrupt: Interrupt) -> Self {
        match interrupt {
            Interrupt::TimedOut => Self::TimedOut,
            Interrupt::Blocked => CallerGone::Blocked.into(),
            Interrupt::Evicted(bound) => bound.into(),
        }
    }
}

impl From<BodyError> for ForwardError {
    fn from(error: BodyError) -> Self {
        match error {
            BodyError::Invalid(problem) => Self::BadRequest(problem),
            BodyError::CallerGone(gone) => gone.into(),
        }
    }
}

/// Of a response.
impl From<BadFraming> for ForwardError {
    fn from(cause: BadFraming) -> Self {
        Self::BadResponse(cause.into())
    }
}
