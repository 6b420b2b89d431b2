//! The outcome of checking a credential: the [`Identity`] that it stands for, or the
//! [`AnonymousReason`] why it does not count.

use crate::clock::WallTime;
use sha2::{Digest as _, Sha256};

/// The SHA-256 of a credential.
pub type Digest = [u8; 32];

/// Hashes a credential, so that it can be recognised later without being kept.
pub fn digest(credential: &[u8]) -> Digest {
    Sha256::digest(credential).into()
}

/// Whom a key or a token stands for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Identity {
    /// The hash of a key. A token has none, so `per = "key"` counts it by its account and app.
    pub key: Option<Digest>,
    /// The name that logs and activity show.
    pub name: Box<str>,
    /// The value for `per = "account"`. A credential that only the upstream knows has none.
    pub account: Option<Box<str>>,
    /// The value for `per = "app"`. It is empty if the credential names no app.
    pub app: Box<str>,
    /// The plan, which picks a rate from a limit's `plans`.
    pub plan: Option<Box<str>>,
    /// When a key stops being known.
    pub expires: Option<WallTime>,
    /// The names and values of a token's claims, as far as the policy uses them.
    pub claims: Box<[(Box<str>, Box<str>)]>,
}

impl Identity {
    /// The value of one of its claims.
    pub(crate) fn claim(&self, name: &str) -> Option<&str> {
        let found = self.claims.iter().find(|(own, _)| **own == *name);
        found.map(|(_, value)| &**value)
    }

    /// Whether this is its name or its [label](Self::label).
    pub(crate) fn is_called(&self, text: &str) -> bool {
        let last_part = if self.key.is_some() {
            &self.name
        } else {
            &self.app
        };
        let after_account = self
            .account
            .as_deref()
            .and_then(|account| text.strip_prefix(account));
        *self.name == *text
            || after_account.and_then(|rest| rest.strip_prefix('/')) == Some(last_part)
    }

    /// How people name it: `ACCOUNT/NAME` for a key, `ACCOUNT/APP` for a token.
    pub(crate) fn label(&self) -> String {
        match &self.account {
            Some(account) if self.key.is_some() => format!("{account}/{}", self.name),
            Some(account) => format!("{account}/{}", self.app),
            None => self.name.to_string(),
        }
    }
}

/// Why a caller counts as anonymous.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AnonymousReason {
    /// The request has no credential.
    Missing,
    /// The credential is neither a known key nor a token that can be checked.
    Unknown,
    /// The key or the token has expired.
    Expired,
    /// The token failed a check.
    Invalid(TokenError),
    /// The identity server gave no usable response.
    Unavailable,
    /// The token was not checked, because too many credentials have just failed.
    Throttled,
    /// The token is good, but lacks the claim that names its account.
    Nameless,
}

/// The check that a token failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenError {
    /// It is not a well-formed JWT.
    Form,
    /// Its `alg` is not supported.
    Algorithm,
    /// No key in the key set fits its `kid` and `alg`.
    KeyId,
    /// Its signature is wrong.
    Signature,
    /// Its `iss` is not a configured issuer.
    Issuer,
    /// It names no configured audience.
    Audience,
    /// It has no `exp`.
    NoExpiry,
    /// Its `nbf` is in the future.
    NotYetValid,
    /// The identity server says that it is not active.
    Inactive,
    /// It is a refresh token, and not an access token.
    NotForAccess,
}

impl AnonymousReason {
    /// The name of each reason, as logs and metrics show it.
    pub(crate) const NAMES: [&str; 7] = [
        "missing",
        "unknown",
        "expired",
        "invalid",
        "unavailable",
        "throttled",
        "nameless",
    ];

    /// The reason's index in [`Self::NAMES`].
    pub fn index(self) -> usize {
        match self {
            Self::Missing => 0,
            Self::Unknown => 1,
            Self::Expired => 2,
            Self::Invalid(_) => 3,
            Self::Unavailable => 4,
            Self::Throttled => 5,
            Self::Nameless => 6,
        }
    }

    /// The reason in one word, for logs and metrics.
    pub fn name(self) -> &'static str {
        Self::NAMES[self.index()]
    }

    /// The reason as a clause about the request, for people.
    pub(crate) fn description(self) -> &'static str {
        match self {
            Self::Missing => "the request carried no credential",
            Self::Unknown => "its credential is not a known key",
            Self::Expired => "its key or token has expired",
            Self::Invalid(TokenError::Form) => {
                "its token is not valid: it is not a well-formed JWT"
            }
            Self::Invalid(TokenError::Algorithm) => {
                "its token is not valid: its `alg` is not supported"
            }
            Self::Invalid(TokenError::KeyId) => {
                "its token is not valid: no key in `jwks` fits its `kid` and `alg`"
            }
            Self::Invalid(TokenError::Signature) => {
                "its token is not valid: its signature is wrong"
            }
            Self::Invalid(TokenError::Issuer) => {
                "its token is not valid: its `iss` is not in `issuer`"
            }
            Self::Invalid(TokenError::Audience) => {
                "its token is not valid: its `aud`, or the claim that `claims.audience` names, is not in `audience`"
            }
            Self::Invalid(TokenError::NoExpiry) => "its token is not valid: it has no `exp`",
            Self::Invalid(TokenError::NotYetValid) => {
                "its token is not valid: its `nbf` is in the future"
            }
            Self::Invalid(TokenError::Inactive) => {
                "its token is not valid: the identity server says that it is not active"
            }
            Self::Invalid(TokenError::NotForAccess) => {
                "its token is not valid: it is a refresh token"
            }
            Self::Unavailable => "the identity server could not vouch for its token",
            Self::Throttled => "too many credentials had just failed, so its token was not checked",
            Self::Nameless => "its token lacks the claim that `claims.account` names",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_names_a_key_by_its_name_and_a_token_by_its_app() {
        let mut identity = Identity {
            name: "laptop".into(),
            app: "cli".into(),
            ..Identity::default()
        };
        assert_eq!(identity.label(), "laptop");
        identity.account = Some("acme".into());
        assert_eq!(identity.label(), "acme/cli");
        identity.key = Some(digest(b"secret"));
        assert_eq!(identity.label(), "acme/laptop");
    }
}
