//! Compiles `[credentials]` and the keys file: where requests carry credentials, and what keys and
//! tokens are checked against.

use super::file;
use super::files::Files;
use super::keys_file;
use super::location::{self, Need};
use super::releasable::Releasable;
use super::remote::Remote;
use super::source::Source;
use super::units::{header_name, timeout, web_url};
use super::values::{SecretText, Spanned, each};
use crate::caller::{self, Keys};
use crate::clock::{MINUTE, SECOND, Span};
use reqwest::Url;
use std::sync::Arc;

/// How callers are identified.
#[derive(Debug)]
pub struct Credentials {
    /// The parts of a request in which credentials are looked for.
    pub from: Vec<caller::Source>,
    /// The API keys of the keys file.
    pub keys: Releasable<Keys>,
    /// Whether they come from a URL that has had no copy yet.
    pub awaits_keys: bool,
    /// Set if signed tokens are verified.
    pub jwt: Option<Jwt>,
    /// Set if an identity server is asked about tokens.
    pub introspect: Option<Introspect>,
}

/// How signed tokens are verified.
#[derive(Clone, Debug, PartialEq)]
pub struct Jwt {
    /// The issuer's public keys.
    pub keys: KeySet,
    /// A token's `iss` must be one of these.
    pub issuers: Vec<String>,
    /// A token must name one of these.
    pub audiences: Vec<String>,
    /// The claims that make a token's identity.
    pub claims: Claims,
}

/// Where a JSON Web Key Set comes from.
#[derive(Clone, Debug, PartialEq)]
pub enum KeySet {
    /// It is fetched from this URL.
    Url(Remote),
    /// The text of a file that holds at least one usable key.
    Text(Arc<String>),
}

/// How an identity server is asked about tokens (RFC 7662).
#[derive(Clone, Debug, PartialEq)]
pub struct Introspect {
    /// The introspection endpoint.
    pub url: Url,
    /// The client id and secret that tidegate authenticates with.
    pub client: Option<(String, SecretText)>,
    /// A token must name one of these. If there are none, any active token is accepted.
    pub audiences: Vec<String>,
    /// The claims that make a token's identity.
    pub claims: Claims,
    /// How long a response is used before asking again.
    pub cache: Span,
    /// The longest wait for a response.
    pub timeout: Span,
}

/// The names of the claims to read from a token.
#[derive(Clone, Debug, PartialEq)]
pub struct Claims {
    /// The claim that names the account.
    pub account: String,
    /// The claims that may name the app. The first that a token has is used.
    pub app: Vec<String>,
    /// The claim that names the plan.
    pub plan: String,
    /// The claim that is compared with the configured audiences.
    pub audience: String,
    /// The claims that limits and upstreams' headers name.
    pub others: Vec<String>,
}

impl Credentials {
    /// Whether any credential can be accepted.
    pub(super) fn knows_callers(&self) -> bool {
        self.keys.get().iter().len() > 0 || self.awaits_keys || self.checks_tokens()
    }

    pub(super) fn checks_tokens(&self) -> bool {
        self.jwt.is_some() || self.introspect.is_some()
    }

    /// Has these claims kept with each token's identity.
    pub(super) fn keep_claims(&mut self, names: &[String]) {
        let of_jwt = self.jwt.as_mut().map(|jwt| &mut jwt.claims);
        let of_introspection = self.introspect.as_mut().map(|server| &mut server.claims);
        for claims in of_jwt.into_iter().chain(of_introspection) {
            claims.others = names.into();
        }
    }

    /// Whether a header, named in lower case, may hold a credential.
    pub(crate) fn may_be_in(&self, header: &str) -> bool {
        let is_usual = matches!(
            header,
            "authorization" | "proxy-authorization" | "cookie" | "x-api-key"
        );
        let is_listed = |source: &caller::Source| match source {
            caller::Source::Header(name) => name.eq_ignore_ascii_case(header),
            _ => false,
        };
        is_usual || self.from.iter().any(is_listed)
    }
}

pub(super) fn compile(file: &file::Credentials, source: &Source, files: &mut Files) -> Credentials {
    let from = match &file.from {
        Some(listed) => listed
            .each()
            .filter_map(|source_text| source.read(&source_text, credential_source))
            .collect(),
        None => vec![
            caller::Source::Bearer,
            caller::Source::Header("x-api-key".into()),
        ],
    };
    let keys = file.keys_file.as_ref().map(|key| {
        let location = location::of(key);
        if let Some(path) = &location.file {
            if source.excuses_file(path) {
                return None;
            }
            // `files` keeps the text, so it is not read a second time below.
            source.read_secret_file("`keys_file`", path, files)?;
        }
        location::read(
            &location,
            Need::ForReadiness,
            source,
            files,
            keys_file::read,
        )
    });
    Credentials {
        from,
        awaits_keys: matches!(keys, Some(None)),
        keys: Releasable::new(Keys::new(keys.flatten().unwrap_or_default())),
        jwt: file
            .jwt
            .as_ref()
            .and_then(|table| jwt(table, source, files)),
        introspect: file
            .introspect
            .as_ref()
            .and_then(|table| introspect(table, source, files)),
    }
}

fn credential_source(text: &str) -> Result<caller::Source, &'static str> {
    let (kind, name) = text.split_once(':').unwrap_or((text, ""));
    match (kind.trim().to_ascii_lowercase().as_str(), name.trim()) {
        ("bearer", "") => Ok(caller::Source::Bearer),
        ("basic", "") => Ok(caller::Source::Basic),
        ("header", name) => header_name(name).map(caller::Source::Header),
        ("query", name) if !name.is_empty() => Ok(caller::Source::Query(name.into())),
        ("cookie", name) if !name.is_empty() => Ok(caller::Source::Cookie(name.into())),
        _ => Err("write \"bearer\", \"basic\", \"header:NAME\", \"query:NAME\" or \"cookie:NAME\""),
    }
}

fn claims(table: &file::Claims) -> Claims {
    let or = |name: &Option<String>, default: &str| name.clone().unwrap_or_else(|| default.into());
    // `client_id` is from RFC 9068 and Cognito, `azp` from Auth0, Keycloak and Entra, `cid` from
    // Okta, and `appid` from Entra's older tokens.
    let usual_apps = || {
        ["client_id", "azp", "cid", "appid"]
            .map(String::from)
            .into()
    };
    Claims {
        account: or(&table.account, "sub"),
        app: table.app.clone().map_or_else(usual_apps, |name| vec![name]),
        plan: or(&table.plan, "plan"),
        audience: or(&table.audience, "aud"),
        others: Vec::new(),
    }
}

fn jwt(table: &Spanned<file::Jwt>, source: &Source, files: &mut Files) -> Option<Jwt> {
    let audiences: Vec<_> = each(&table.audience)
        .map(|audience| audience.value)
        .collect();
    let issuers: Vec<_> = each(&table.issuer).map(|issuer| issuer.value).collect();
    if table.jwks.is_none() || issuers.is_empty() || audiences.is_empty() {
        source.report_missing(
            &table.span,
            "add `jwks`, `issuer` and `audience`: without all three, a token made for another service would pass",
        );
        return None;
    }
    let jwks = location::of(table.jwks.as_ref()?);
    let keys = match location::path(&jwks, source)? {
        None => KeySet::Url(location::remote(&jwks, 5 * MINUTE, source, files)?),
        Some(path) => {
            let text = source.read_file(path, files)?;
            source.read(path, |_| caller::SigningKeys::parse(text.as_bytes()))?;
            KeySet::Text(text)
        }
    };
    Some(Jwt {
        keys,
        issuers,
        audiences,
        claims: claims(&table.claims),
    })
}

fn introspect(
    table: &Spanned<file::Introspect>,
    source: &Source,
    files: &mut Files,
) -> Option<Introspect> {
    let client = match (&table.client_id, &table.client_secret) {
        (Some(id), Some(secret)) => secret
            .reveal(source, files)
            .map(|secret| (id.value.clone(), secret)),
        (None, None) => None,
        _ => {
            source.report_missing(
                &table.span,
                "give both `client_id` and `client_secret`, or neither",
            );
            None
        }
    };
    let cache = source.read_or(&table.cache, MINUTE, timeout);
    let timeout = source.read_or(&table.timeout, SECOND, timeout);
    let Some(url) = &table.url else {
        source.report_missing(&table.span, "add the `url` of the introspection endpoint");
        return None;
    };
    let audiences = each(&table.audience)
        .map(|audience| audience.value)
        .collect();
    Some(Introspect {
        url: source.read(url, web_url)?,
        client,
        audiences,
        claims: claims(&table.claims),
        cache,
        timeout,
    })
}
