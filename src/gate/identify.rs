//! From a request's address and credentials to the callers that it is counted as.
//!
//! The upstream may read any one of the credentials, so each that is known is charged.

use super::Gate;
use super::counter_key::Subject;
use super::values::Values;
use crate::address::Address;
use crate::caller::{
    AnonymousReason, Caller, Credential, Identity, Presented, Provenance, TooManyCredentials,
};
use crate::clock::{Clock, MonoTime};
use crate::config::Server;
use crate::message::Request;
use std::sync::Arc;

/// The callers of one request. They all have the same address.
pub(super) struct Callers {
    /// It has the first known credential, or the reason why there is none.
    pub first: Caller,
    /// One for each further known credential.
    pub others: Vec<Arc<Caller>>,
    /// Where they come from.
    pub provenance: Provenance,
    /// Whether the address is in `exempt`.
    pub is_exempt: bool,
    /// Whether a token is waiting for [`Self::look_up`].
    pub needs_lookup: bool,
    /// What they have chosen, as far as that has been read.
    pub values: Values,
    /// Whether those come from an access log, and not from the request.
    pub are_values_assumed: bool,
}

impl Callers {
    /// Finds the address, which a trusted proxy gives in a header. It looks at no credential yet.
    pub fn of(request: &Request, server: &Server) -> Self {
        let via_trusted = server.proxies.trusted.contains(request.peer);
        let address = if via_trusted {
            server.proxies.caller_behind(request.peer, &request.headers)
        } else {
            request.peer
        };
        Self {
            provenance: if server.knows_provenance() {
                server.provenance_of(&request.headers, address)
            } else {
                Provenance::default()
            },
            is_exempt: server.exempt.contains(address),
            ..Self::anonymous(address, via_trusted)
        }
    }

    pub fn anonymous(address: Address, via_trusted: bool) -> Self {
        Self {
            first: Caller {
                address,
                via_trusted,
                identity: Err(AnonymousReason::Missing),
            },
            others: Vec::new(),
            provenance: Provenance::default(),
            is_exempt: false,
            needs_lookup: false,
            values: Values::new(),
            are_values_assumed: false,
        }
    }

    pub fn subject<'a>(&'a self, request: &'a Request) -> Subject<'a> {
        Subject {
            request,
            caller: &self.first,
            values: &self.values,
            provenance: &self.provenance,
        }
    }

    /// Adds the credentials that are known without asking anyone.
    pub fn recall(
        &mut self,
        gate: &Gate,
        request: &Request,
        now: MonoTime,
        clock: &impl Clock,
    ) -> Result<(), TooManyCredentials> {
        for credential in Presented::read(&gate.policy.credentials.from, request)?.iter() {
            if let Some(identity) = gate.recall(credential, now) {
                self.add_unless_expired(identity, clock);
                continue;
            }
            self.needs_lookup |= gate.may_look_up(credential);
            if credential.is_stated {
                self.add_reason(AnonymousReason::Unknown);
            }
        }
        Ok(())
    }

    /// Checks the other credentials as tokens, which may need the identity server.
    pub async fn look_up(&mut self, gate: &Gate, request: &Request<'_>, clock: &impl Clock) {
        self.needs_lookup = false;
        let Some(authority) = &gate.services.authority else {
            return;
        };
        let Ok(presented) = Presented::read(&gate.policy.credentials.from, request) else {
            return;
        };
        for credential in presented
            .iter()
            .filter(|credential| gate.may_look_up(credential))
        {
            let identified = match gate.recall(credential, clock.now()) {
                Some(identity) => Ok(identity),
                None => {
                    authority
                        .identify(&credential.text, self.first.address, clock)
                        .await
                }
            };
            match identified {
                Ok(identity) => self.add_unless_expired(identity, clock),
                Err(reason) if credential.is_stated => self.add_reason(reason),
                Err(_) => {}
            }
        }
    }

    #[inline(always)]
    fn add_unless_expired(&mut self, identity: Arc<Identity>, clock: &impl Clock) {
        match identity.expires {
            Some(expires) if expires <= clock.wall() => self.add_reason(AnonymousReason::Expired),
            _ => self.add(identity),
        }
    }

    /// Adds an identity, unless it is there already.
    pub fn add(&mut self, identity: Arc<Identity>) {
        if self.first.identity.is_err() {
            self.first.identity = Ok(identity);
            return;
        }
        let has_it = |caller: &Caller| caller.identity.as_ref() == Ok(&identity);
        if !has_it(&self.first) && !self.others.iter().any(|other| has_it(other)) {
            self.others.push(Arc::new(Caller {
                identity: Ok(identity),
                ..self.first.clone()
            }));
        }
    }

    /// Adds what was found out about the same request's tokens under an earlier policy. Its keys are
    /// left out, since the new policy may have revoked them.
    pub fn add_tokens_of(&mut self, earlier: &Self) {
        let others = earlier.others.iter().map(|other| &**other);
        for caller in std::iter::once(&earlier.first).chain(others) {
            match &caller.identity {
                Ok(identity) if identity.key.is_none() => self.add(identity.clone()),
                Ok(_) | Err(AnonymousReason::Missing) => {}
                Err(reason) => self.add_reason(*reason),
            }
        }
    }

    /// Keeps the first reason that says more than "not a known key".
    fn add_reason(&mut self, reason: AnonymousReason) {
        if matches!(
            self.first.identity,
            Err(AnonymousReason::Missing | AnonymousReason::Unknown)
        ) {
            self.first.identity = Err(reason);
        }
    }
}

impl Gate {
    /// Finds a token that was checked a short while ago, or a key.
    fn recall(&self, credential: &Credential, now: MonoTime) -> Option<Arc<Identity>> {
        let authority = self.services.authority.as_ref();
        let token = authority.and_then(|authority| authority.recall(&credential.text, now));
        token.or_else(|| {
            self.policy
                .credentials
                .keys
                .get()
                .find(&credential.text)
                .cloned()
        })
    }

    fn may_look_up(&self, credential: &Credential) -> bool {
        let authority = self.services.authority.as_ref();
        authority
            .is_some_and(|authority| credential.is_stated || authority.recognises(&credential.text))
    }
}
