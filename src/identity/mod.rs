//! Checking tokens: against a key set, or by asking an identity server.
//!
//! Only a token that was once good enters the cache, and checks that fail draw on a budget, so a
//! flood of made-up tokens can neither push out real ones, nor burn the CPU, nor reach the server.

mod budget;
mod claims;
mod introspect;
mod jwt;

use crate::address::Address;
use crate::caller::{AnonymousReason, Digest, Identity, digest};
use crate::clock::{Clock, MINUTE, MonoTime, SECOND, Span};
use crate::config::Credentials;
use crate::observe::Metrics;
use crate::sources::Feed;
use claims::Verified;
use introspect::Introspector;
use jwt::Verifier;
use quick_cache::sync::Cache;
use std::path::Path;
use std::sync::Arc;

/// The most that an identity server may send.
const MAX_RESPONSE_BYTES: u64 = 1 << 20;
const MAX_TOKEN_LENGTH: usize = 16 << 10;
const MAX_CACHE_BYTES: u64 = 256 << 20;
const MAX_REJECTIONS: usize = 20_000;
const MAX_REJECTION_TTL: Span = SECOND.times(30);
/// How long a JWT is trusted before its signature is checked again.
const JWT_TTL: Span = MINUTE.times(10);

/// A token that was good when it was last checked.
#[derive(Clone)]
struct Cached {
    verified: Verified,
    /// When it expires or must be checked again.
    fresh_until: MonoTime,
    /// The generation of the key set when it was checked.
    key_generation: u64,
}

/// Weighs a cache entry by its token's length and a fixed overhead.
#[derive(Clone)]
struct TokenWeighter;

impl quick_cache::Weighter<Box<[u8]>, Cached> for TokenWeighter {
    fn weight(&self, token: &Box<[u8]>, _: &Cached) -> u64 {
        token.len() as u64 + 256
    }
}

/// Turns tokens into identities, and caches the verdicts.
pub struct Authority {
    verifier: Option<Arc<Verifier>>,
    introspector: Option<Arc<Introspector>>,
    /// Keyed by the token's own bytes, since hashing a long token with SHA-256 would cost more than
    /// the rest of the gate.
    accepted: Cache<Box<[u8]>, Cached, TokenWeighter, rapidhash::fast::RandomState>,
    /// Why each token was rejected, and until when that holds.
    rejected: Cache<Digest, (AnonymousReason, MonoTime)>,
}

impl Authority {
    /// Returns `None` if the configuration has no way to check tokens. If its settings are those of
    /// `previous`, that is reused with its cache.
    pub(crate) fn new(
        credentials: &Credentials,
        previous: Option<&Arc<Self>>,
        state_dir: Option<&Path>,
        metrics: &Arc<Metrics>,
    ) -> anyhow::Result<Option<Arc<Self>>> {
        let jwt = credentials.jwt.as_ref();
        let introspect = credentials.introspect.as_ref();
        let is_unchanged = |old: &&Arc<Self>| {
            old.verifier.as_ref().map(|verifier| &verifier.config) == jwt
                && old.introspector.as_ref().map(|server| &server.config) == introspect
        };
        if let Some(unchanged) = previous.filter(is_unchanged) {
            return Ok(Some(unchanged.clone()));
        }
        if jwt.is_none() && introspect.is_none() {
            return Ok(None);
        }
        Ok(Some(Arc::new(Self {
            verifier: jwt
                .map(|config| Verifier::new(config.clone(), state_dir, metrics.clone()))
                .transpose()?,
            introspector: introspect
                .map(|config| Introspector::new(config.clone(), metrics.clone()))
                .transpose()?,
            accepted: Cache::with(
                10_000,
                MAX_CACHE_BYTES,
                TokenWeighter,
                Default::default(),
                Default::default(),
            ),
            rejected: Cache::new(MAX_REJECTIONS),
        })))
    }

    /// Fetches the key set if that is due. Call it every second or so.
    pub(crate) fn keep_fresh(&self, clock: &impl Clock) {
        if let Some(verifier) = &self.verifier {
            verifier.keep_fresh(clock);
        }
    }

    /// Where the key set is fetched, if it is.
    pub(crate) fn feed(&self) -> Option<&Arc<Feed>> {
        self.verifier.as_ref()?.feed.as_ref()
    }

    /// The identity of a token whose cached verdict is still fresh. It never waits.
    pub(crate) fn recall(&self, token: &[u8], now: MonoTime) -> Option<Arc<Identity>> {
        self.accepted
            .get(token)
            .filter(|cached| {
                now < cached.fresh_until && cached.key_generation == self.key_generation()
            })
            .map(|cached| cached.verified.identity)
    }

    /// Whether `text` looks like a JWT, or is a token that was good before.
    pub(crate) fn recognises(&self, text: &[u8]) -> bool {
        self.is_jwt(text) || self.accepted.contains_key(text)
    }

    fn is_jwt(&self, text: &[u8]) -> bool {
        self.verifier.is_some() && jwt::is_shaped_like_jwt(text)
    }

    /// Checks a token that [`Self::recall`] does not know, and caches the verdict. It may wait for
    /// the identity server. `from` is the client's address.
    pub(crate) async fn identify(
        &self,
        token: &[u8],
        from: Address,
        clock: &impl Clock,
    ) -> Result<Arc<Identity>, AnonymousReason> {
        if token.len() > MAX_TOKEN_LENGTH {
            return Err(AnonymousReason::Unknown);
        }
        let hash = digest(token);
        let previous = self.accepted.peek(token).map(|cached| cached.verified);
        if let Some((reason, until)) = self.rejected.get(&hash)
            && clock.now() < until
        {
            return Err(reason);
        }
        let is_expired = |verified: &Verified| verified.expires <= clock.wall();
        if previous.as_ref().is_some_and(is_expired) {
            return Err(self.reject(token, hash, AnonymousReason::Expired, clock.now()));
        }

        // A token that was good before is exempt from the failure budget, so that a flood of bad
        // tokens cannot lock its owner out.
        let budgeted_address = previous.is_none().then_some(from);
        let (verdict, ttl) = self.check(token, hash, budgeted_address, clock).await;
        let reason = match verdict {
            Ok(verified) if is_expired(&verified) => AnonymousReason::Expired,
            Ok(verified) => return Ok(self.accept(token, verified, ttl, clock)),
            Err(reason) => reason,
        };
        match (reason, previous) {
            // While the server is down a known token stays good, and is retried every second.
            // A JWT needs the server only if the last good set lacks its key, which was then withdrawn.
            (AnonymousReason::Unavailable, Some(verified)) if !self.is_jwt(token) => {
                Ok(self.accept(token, verified, SECOND, clock))
            }
            // These are no verdict on the token, so they are not cached.
            (
                AnonymousReason::Unavailable
                | AnonymousReason::Throttled
                | AnonymousReason::Unknown,
                _,
            ) => Err(reason),
            _ => {
                let until = clock.now() + ttl.min(MAX_REJECTION_TTL);
                Err(self.reject(token, hash, reason, until))
            }
        }
    }

    /// Caches a good token for `ttl` or until it expires, and returns its identity.
    fn accept(
        &self,
        token: &[u8],
        verified: Verified,
        ttl: Span,
        clock: &impl Clock,
    ) -> Arc<Identity> {
        let identity = verified.identity.clone();
        let expires_in = verified.expires.since(clock.wall());
        let cached = Cached {
            verified,
            fresh_until: clock.now() + ttl.min(expires_in),
            key_generation: self.key_generation(),
        };
        self.accepted.insert(token.into(), cached);
        identity
    }

    /// Forgets that a token was ever good, caches its rejection, and returns the reason.
    fn reject(
        &self,
        token: &[u8],
        hash: Digest,
        reason: AnonymousReason,
        until: MonoTime,
    ) -> AnonymousReason {
        self.accepted.remove(token);
        self.rejected.insert(hash, (reason, until));
        reason
    }

    /// Checks a token as a JWT, or else by introspection. Returns the verdict and how long it
    /// holds. A failure is charged to the budget of `from`, if there is one.
    async fn check(
        &self,
        token: &[u8],
        hash: Digest,
        from: Option<Address>,
        clock: &impl Clock,
    ) -> (Result<Verified, AnonymousReason>, Span) {
        if let Some(verifier) = &self.verifier {
            match verifier.verify(token, from, clock).await {
                Ok(verified) => return (Ok(verified), JWT_TTL),
                // It is not a JWT, but the identity server may know it.
                Err(AnonymousReason::Unknown) => {}
                // The rejection is brief, since a key that was just published may make it good.
                Err(reason) => return (Err(reason), SECOND),
            }
        }
        let Some(introspector) = &self.introspector else {
            return (Err(AnonymousReason::Unknown), Span::ZERO);
        };
        let verdict = introspector.ask(token, hash, from, clock.now()).await;
        (verdict, introspector.config.cache)
    }

    fn key_generation(&self) -> u64 {
        self.verifier
            .as_ref()
            .map_or(0, |verifier| verifier.generation())
    }
}
