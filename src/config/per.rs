//! The words of a limit's `per`.

use super::error::closest;
use super::server::Server;
use super::synonyms::{PER, Synonyms};
use std::fmt;

const CHOICES: &str = "`per` takes address, host, key, account, app, tool, model, crawler, asn and \
                       country, or header:, claim:, path:, query:, cookie: or body: and a name";

/// A value that a limit counts by.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Per {
    /// The client IP, or its network for IPv6.
    Address,
    /// The entry of `server.hosts` that covers the request's host.
    Host,
    /// The API key, or a token's account and app.
    Key,
    /// The credential's account.
    Account,
    /// The credential's app.
    App,
    /// The MCP tool that is called.
    Tool,
    /// The entry of the route's `models` that covers the model that is called.
    Model,
    /// The crawler that the caller names, unless it is an impostor.
    Crawler,
    /// The autonomous system of its address.
    Asn,
    /// The country of its address.
    Country,
    /// A header that trusted proxies set, named in lower case.
    Header(String),
    /// A claim of the token.
    Claim(String),
    /// A value in the request that its caller chooses, by where it is and its name in lower case.
    Value(Place, String),
}

/// Where in a request a value is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// The segment that a route's path has as `{NAME}`.
    Path,
    /// A query parameter.
    Query,
    /// A cookie.
    Cookie,
    /// A field of the body, or else of the query. Its name may be a JSON pointer.
    Body,
}

impl Place {
    const ALL: [Self; 4] = [Self::Path, Self::Query, Self::Cookie, Self::Body];

    fn word(self) -> &'static str {
        match self {
            Self::Path => "path",
            Self::Query => "query",
            Self::Cookie => "cookie",
            Self::Body => "body",
        }
    }
}

impl Per {
    const WORDS: [(&str, Self); 10] = [
        ("address", Self::Address),
        ("host", Self::Host),
        ("key", Self::Key),
        ("account", Self::Account),
        ("app", Self::App),
        ("tool", Self::Tool),
        ("model", Self::Model),
        ("crawler", Self::Crawler),
        ("asn", Self::Asn),
        ("country", Self::Country),
    ];

    /// Whether the value comes from a key or a token.
    pub(crate) fn is_credential(&self) -> bool {
        matches!(self, Self::Key | Self::Account | Self::App | Self::Claim(_))
    }

    /// Whether the value is what a request calls, which an anonymous caller's has too.
    pub(crate) fn is_callee(&self) -> bool {
        matches!(self, Self::Tool | Self::Model)
    }

    /// Whether it is a [`Self::Value`].
    pub(crate) fn is_chosen(&self) -> bool {
        matches!(self, Self::Value(..))
    }

    /// Whether the value tells which customer a caller is, as no address and nothing that it chooses does.
    pub(crate) fn names_customer(&self) -> bool {
        self.is_credential() || matches!(self, Self::Header(_))
    }

    /// Whether a caller may have no such value, and so be anonymous.
    pub(crate) fn may_be_absent(&self) -> bool {
        self.names_customer() || self.is_chosen() || self.is_provenance()
    }

    /// Whether the value says where a caller comes from. Strangers share such a counter.
    pub(crate) fn is_provenance(&self) -> bool {
        matches!(self, Self::Crawler | Self::Asn | Self::Country)
    }

    /// Fails if the file gives no way to find the value.
    pub(super) fn check_is_known(&self, server: &Server) -> Result<(), &'static str> {
        Err(match self {
            Self::Host if server.hosts.is_empty() => {
                "a caller could make up hosts: list yours in `hosts` under [server]"
            }
            Self::Crawler if server.crawlers.list.is_empty() => {
                "no crawler is defined: add a table such as [crawlers.googlebot]"
            }
            Self::Asn if server.asns.is_none() => {
                "add networks = { asn = \"FILE.mmdb\" } under [server]"
            }
            Self::Country if server.countries.is_none() => {
                "add networks = { country = \"FILE.mmdb\" } under [server]"
            }
            _ => return Ok(()),
        })
    }

    pub(super) fn parse(text: &str, server: &Server) -> Result<Self, String> {
        if let Some((kind, name)) = text.split_once(':') {
            return Self::parse_named(&kind.trim().to_ascii_lowercase(), name.trim(), server);
        }
        let text = text.trim().to_ascii_lowercase();
        match Self::WORDS.iter().find(|(word, _)| *word == text) {
            Some((_, per)) => {
                per.check_is_known(server)?;
                Ok(per.clone())
            }
            None => {
                let words = Self::WORDS.iter().map(|(word, _)| *word);
                let remedy = match closest(&text, words) {
                    _ if let Some(advice) = Synonyms::advice(PER, &text, |_| true) => advice.into(),
                    Some(word) => format!("did you mean {word:?}?"),
                    None => CHOICES.into(),
                };
                Err(remedy)
            }
        }
    }

    fn parse_named(kind: &str, name: &str, server: &Server) -> Result<Self, String> {
        // A comma would make two lists of words look alike in the limit's identity.
        if name.is_empty() || name.contains(',') {
            return Err(format!(
                "write one name after the colon, as in \"{kind}:user\""
            ));
        }
        let lowercase = name.to_lowercase();
        match kind {
            "claim" => Ok(Self::Claim(name.into())),
            "header" if server.proxies.headers.contains(&lowercase) => Ok(Self::Header(lowercase)),
            "header" => Err(format!(
                "a caller could set it and mint allowances: add {lowercase:?} to `trusted_headers` under [server]"
            )),
            _ => {
                let place = Place::ALL.into_iter().find(|place| place.word() == kind);
                Ok(Self::Value(place.ok_or(CHOICES)?, lowercase))
            }
        }
    }
}

impl fmt::Display for Per {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Header(name) => write!(f, "header:{name}"),
            Self::Claim(name) => write!(f, "claim:{name}"),
            Self::Value(place, name) => write!(f, "{}:{name}", place.word()),
            _ => {
                let entry = Self::WORDS.iter().find(|(_, per)| per == self);
                f.write_str(entry.map_or("", |(word, _)| word))
            }
        }
    }
}
