//! What the gate would do with one request, and why.

use crate::address::Address;
use crate::clock::Clock;
use crate::config::{Basis, Policy};
use crate::gate::{Gate, Ticket};
use crate::index::RouteIndex;
use crate::llm::Tokens;
use crate::matching::{HostName, Router, Rule, Spelling};
use crate::message::{Header, Request};
use crate::observe::Outcome;
use crate::proxy::http1::{MAX_HEADER_LINES, RequestHead};
use crate::reply::Problem;
use anyhow::{Result, bail, ensure};
use serde::Serialize;
use std::mem::MaybeUninit;
use std::sync::Arc;

#[derive(Debug, Serialize)]
pub struct Explanation {
    pub route: String,
    pub route_reason: String,
    /// Routes that come earlier and match the path, with what keeps them from matching.
    pub passed_over: Vec<(String, String)>,
    /// The routes of the path's other readings.
    pub also_counted_as: Vec<String>,
    pub upstream: Option<String>,
    pub address: String,
    pub address_reason: String,
    /// Its name, and whether the caller is that crawler.
    pub crawler: Option<String>,
    pub network: Option<String>,
    pub country: Option<String>,
    pub identity: Option<String>,
    pub identity_reason: String,
    /// For a call of a language model, the model that it names.
    pub model: Option<String>,
    /// The tokens that such a call reserves.
    pub reserved: Option<Tokens>,
    pub limits: Vec<Applied>,
    /// For a caller who has spent nothing yet.
    pub verdict: &'static str,
    /// tidegate's own reply, if it would give one.
    pub status: Option<u16>,
    pub reply: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct Applied {
    pub name: String,
    pub rate: String,
    pub reason: String,
    /// The values that name the counter; `None` where the limit does not apply.
    pub caller: Option<Vec<String>>,
    pub cost: u64,
    pub shadow: bool,
}

/// The head that curl would send. `url` may be a path alone.
pub fn head(method: &str, url: &str, headers: &[String], body: usize) -> Result<String> {
    let url = url
        .split_once("://")
        .filter(|(scheme, _)| !scheme.contains(['/', '?']))
        .map_or(url, |(_, rest)| rest);
    let (host, target) = url.split_at(url.find(['/', '?']).unwrap_or(url.len()));
    let mut head = format!(
        "{} {}{target} HTTP/1.1\r\n",
        method.to_ascii_uppercase(),
        if target.starts_with('/') { "" } else { "/" }
    );
    for header in headers {
        ensure!(
            header.contains(':') && !header.contains('\n'),
            "write a header as \"Name: value\""
        );
        head += &format!("{header}\r\n");
    }
    if !head.to_ascii_lowercase().contains("\nhost:") {
        head += &format!(
            "Host: {}\r\n",
            if host.is_empty() { "localhost" } else { host }
        );
    }
    head += &format!("Content-Length: {}\r\n\r\n", body);
    Ok(head)
}

/// Parses a head as the proxy would. `lines` is room for its headers.
pub fn request<'a>(
    head: &'a [u8],
    lines: &'a mut [MaybeUninit<Header<'a>>],
    policy: &Policy,
    peer: Address,
) -> Result<Request<'a>> {
    match RequestHead::parse(head, lines, policy.bounds.head, peer, false) {
        Ok(parsed) => Ok(parsed.request),
        Err(Problem { status, detail, .. }) => {
            bail!("tidegate would respond with {status}: {detail}")
        }
    }
}

/// `head` is the request's head in HTTP/1.1. A token is checked for real; no count is touched.
pub async fn explain(
    policy: Policy,
    head: &[u8],
    body: &[u8],
    peer: Address,
    clock: &impl Clock,
) -> Result<Explanation> {
    let mut lines = Vec::with_capacity(MAX_HEADER_LINES);
    let request = request(head, lines.spare_capacity_mut(), &policy, peer)?;
    let mut gate = Gate::offline(policy)?;
    gate.check_tokens()?;
    let is_check = gate.policy.only_decides();
    let verdict = Arc::new(gate)
        .plan_as(is_check, &request, clock)
        .decide(&request, body, clock)
        .await;
    let ticket: &Ticket = &verdict;
    let reply = verdict.reply();
    let policy = &ticket.gate().policy;
    let route = ticket.route();
    let caller = ticket.caller();
    let provenance = ticket.provenance();
    let own = ticket.route_index();
    let path_of = |index: RouteIndex| matching_path(policy.router.rule(index), &request);
    let passed_over = |index: RouteIndex| {
        path_of(index).map(|_| {
            (
                policy.routes[index].name.clone(),
                match ticket.obstacle_of(&policy.routes[index].filter, &request) {
                    Some(key) => key.into(),
                    None => obstacle(policy.router.rule(index), &request),
                },
            )
        })
    };
    let proxies = &policy.server.proxies;
    Ok(Explanation {
        route: route.name.clone(),
        route_reason: (own < policy.unmatched())
            .then(|| path_of(own))
            .flatten()
            .map_or("no route matches".into(), |glob| {
                format!("the first that matches, by {glob}")
            }),
        passed_over: (0..own.get())
            .map(RouteIndex::new)
            .filter_map(passed_over)
            .collect(),
        also_counted_as: ticket
            .counted_as()
            .filter(|other| !std::ptr::eq(*other, route))
            .map(|other| other.name.clone())
            .collect(),
        upstream: route
            .upstream
            .map(|index| policy.upstreams[index].name.clone()),
        address: caller.address.to_string(),
        address_reason: match (
            caller.via_trusted,
            request.headers.named(&proxies.address_header).next(),
        ) {
            _ if let Some(entry) = policy.server.deny.range_of(caller.address) => {
                format!("`deny` lists {entry}")
            }
            _ if ticket.is_exempt() => "it is exempt, so it is never counted".into(),
            (true, Some(_)) => {
                format!("from {}, since the peer is trusted", proxies.address_header)
            }
            (false, Some(_)) => {
                format!(
                    "the peer's; {} is ignored, since the peer is not in `trusted_proxies`",
                    proxies.address_header
                )
            }
            (_, None) => "the peer's".into(),
        },
        crawler: provenance.crawler.map(|(position, standing)| {
            format!(
                "{} ({})",
                policy.server.crawlers.list[position as usize].name,
                standing.name()
            )
        }),
        network: provenance.asn.map(|asn| policy.server.name_of_asn(asn)),
        country: provenance.country.map(|country| country.as_str().into()),
        identity: caller
            .identity
            .as_ref()
            .ok()
            .map(|identity| identity.label()),
        identity_reason: match &caller.identity {
            Ok(identity) if identity.key.is_some() => "a known key",
            Ok(_) => "a valid token",
            Err(_) if !route.needs_identity && !policy.routes_by_identity => {
                "no limit here looks at credentials"
            }
            Err(reason) => reason.description(),
        }
        .into(),
        model: ticket.model_call().and_then(|call| call.model.clone()),
        reserved: ticket.model_call().map(|call| call.reserved),
        limits: limits(ticket, &request, clock),
        verdict: ticket.outcome().map_or("", Outcome::name),
        status: reply.map(|reply| reply.status),
        reply: reply.map(|reply| String::from_utf8_lossy(&reply.body).trim().into()),
    })
}

fn matches(rule: Rule, request: &Request) -> bool {
    let router = Router::new(vec![rule]);
    // Only the first reading counts, which is the literal one.
    let mut literal = None;
    let host = HostName::new(request.host);
    if let Ok(spelling) = Spelling::of(request.path()) {
        spelling.each_reading(|reading| {
            literal.get_or_insert_with(|| router.find(&host, reading, |_| true).is_some());
        });
    }
    literal == Some(true)
}

fn matching_path<'r>(rule: &'r Rule, request: &Request) -> Option<&'r str> {
    rule.paths
        .iter()
        .find(|&glob| {
            matches(
                Rule {
                    paths: vec![glob.clone()],
                    ..Rule::default()
                },
                request,
            )
        })
        .map(|glob| glob.text.as_str())
}

fn obstacle(rule: &Rule, request: &Request) -> String {
    match &rule.accept {
        _ if !matches(rule.clone(), request) => {
            format!(
                "it takes only {}",
                rule.hosts
                    .iter()
                    .map(|host| host.as_str())
                    .collect::<Vec<_>>()
                    .join(", ")
            )
        }
        Some(media_type) if rule.methods.is_empty() || rule.lists_method(request.method) => {
            format!("the request does not ask for {media_type}")
        }
        _ => format!("it takes only {}", rule.methods.join(", ")),
    }
}

fn limits(ticket: &Ticket, request: &Request, clock: &impl Clock) -> Vec<Applied> {
    let policy = &ticket.gate().policy;
    let mut seen = std::collections::HashSet::new();
    let indexes = policy
        .server
        .limits
        .iter()
        .chain(ticket.counted_as().flat_map(|route| &route.limits));
    let plan = ticket
        .caller()
        .identity
        .as_ref()
        .ok()
        .and_then(|identity| identity.plan.as_deref());
    let mut applied = Vec::new();
    for &index in indexes.filter(|&&index| seen.insert(index)) {
        let limit = &policy.limits[index];
        let (allowance, basis) = ticket.allowance(limit, request, clock);
        let reason = match basis {
            _ if let Some(key) = ticket.obstacle_of(&limit.filter, request) => key.into(),
            _ if !limit
                .covers_model(ticket.model_call().and_then(|call| call.model.as_deref())) =>
            {
                "it is for other models".into()
            }
            Basis::Override(rank) => format!("override {}", rank + 1),
            Basis::Plan => format!("the plan {}", plan.unwrap_or_default()),
            Basis::Rate if let Some(plan) = plan.filter(|_| !limit.allowances.plans.is_empty()) => {
                format!("the ordinary rate, since `plans` has no {plan:?}")
            }
            Basis::Anonymous => "anonymous, so counted by address".into(),
            Basis::Rate if limit.per.is_empty() => "for everyone together".into(),
            Basis::Rate => {
                format!(
                    "per {}",
                    limit
                        .per
                        .iter()
                        .map(ToString::to_string)
                        .collect::<Vec<_>>()
                        .join(" and ")
                )
            }
        };
        let entry = |caller, cost| Applied {
            name: limit.name.clone(),
            rate: limit.rate_text(allowance),
            reason: reason.clone(),
            caller,
            cost,
            shadow: limit.shadow,
        };
        let charges = ticket
            .charges()
            .iter()
            .filter(|charge| charge.limit == index);
        let entries: Vec<_> = charges
            .map(|charge| {
                entry(
                    Some(ticket.counter_label(charge, request).values(limit)),
                    charge.cost,
                )
            })
            .collect();
        applied.extend(if entries.is_empty() {
            vec![entry(None, 0)]
        } else {
            entries
        });
    }
    applied
}
