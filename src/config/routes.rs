//! Compiles `[[routes]]`, with `[defaults]` filled in.
//!
//! Each table gives a [`Rule`], which is what the route matches, and a [`Route`], which is what
//! happens to its requests.

use super::bounds::Bounds;
use super::checks;
use super::conditions::Filter;
use super::dialects::dialects;
use super::file::{self, File};
use super::limits::Limit;
use super::llm::{self, Llm};
use super::path_habits;
use super::per::{Per, Place};
use super::replies::Replies;
use super::server::Server;
use super::source::Source;
use super::units::{custom_header_name, duration, origin, size};
use super::upstreams::Upstream;
use super::values::{Scalar, Spanned, Words, each, text};
use crate::clock::{MINUTE, Span};
use crate::counter::MAX_COUNT;
use crate::index::{LimitIndex, RouteIndex, UpstreamIndex};
use crate::matching::{HostPattern, PathParameters, Router, Rule, star_matches};
use crate::mcp::TOOLS_CALL;
use crate::reply::{CustomReply, Escape, ReplyStyle, Template};
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

/// The name of the route for requests that no other matches.
const UNMATCHED: &str = "unmatched";
const MAX_DELAY: Span = MINUTE.times(5);
const DEFAULT_MAX_BODY: usize = 8 << 20;
const DEFAULT_TOOL_ERROR: &str = "Too many tool calls. ${detail}";

/// What happens to the requests that a route matches.
#[derive(Debug)]
pub struct Route {
    /// The name that logs and metrics show.
    pub name: String,
    /// Its `when` and `unless`.
    pub filter: Filter,
    /// What tidegate itself responds with.
    pub reply: Option<Arc<CustomReply>>,
    /// Where requests are forwarded. A route with `usage` or a `reply` has none, and neither have unmatched requests
    /// if no upstream is named `default`, or if that one gets a secret.
    pub upstream: Option<UpstreamIndex>,
    /// The limits that a request is charged to, besides the server's. On a `usage` route, they are
    /// the limits to report.
    pub limits: Vec<LimitIndex>,
    /// What one request or MCP call is charged.
    pub cost: u64,
    /// The longest that a request is held, in place of being refused.
    pub delay: Span,
    /// The reply to a refused request, unless its limit has its own.
    pub refusal: Option<Arc<CustomReply>>,
    /// The reply when the upstream gives no response.
    pub unavailable: Option<Arc<CustomReply>>,
    /// Whether a 2xx or 304 from the upstream proves a credential that tidegate does not know.
    pub trust_upstream: bool,
    /// Whether tidegate itself responds, with the caller's usage.
    pub usage: bool,
    /// The limit, request id and CORS headers to write.
    pub style: ReplyStyle,
    /// Set if the calls in a request's body are counted, in place of the request.
    pub mcp: Option<Mcp>,
    /// Set if its requests are read as calls of language models.
    pub llm: Option<Llm>,
    /// Whether a request with no accepted credential is turned away.
    pub requires_credential: bool,
    /// The reply to such a request.
    pub unauthorized: Option<Arc<CustomReply>>,
    /// Set if a limit counts by one of its `{name}` segments.
    pub path_parameters: Option<PathParameters>,
    /// Set if a limit counts by a field of the body. It is the largest body, in bytes.
    pub max_body_with_fields: Option<usize>,
    /// Whether the route, its upstream's headers, or a limit of its own or of the server looks at credentials.
    pub needs_identity: bool,
}

/// How a route counts and refuses MCP calls.
#[derive(Debug)]
pub struct Mcp {
    /// Patterns of the JSON-RPC methods that are charged.
    count: Vec<String>,
    /// The text of the tool error for a refused call. Without it, the refusal is an HTTP error.
    pub tool_error: Option<Template>,
    /// Patterns of tool names, in lower case, with their costs. Those without a star come first.
    tool_costs: Vec<(String, u64)>,
    /// The largest request body, in bytes.
    pub max_body: usize,
}

impl Route {
    /// The most bytes of a body, if the route holds the whole body before it forwards it.
    pub(crate) fn max_body(&self) -> Option<usize> {
        let of_mcp = self.mcp.as_ref().map(|mcp| mcp.max_body);
        let of_llm = self.llm.as_ref().map(|llm| llm.max_body);
        of_mcp
            .into_iter()
            .chain(of_llm)
            .chain(self.max_body_with_fields)
            .min()
    }

    /// Whether a form that reaches this route through its `_method` field would be charged, or
    /// would need a credential.
    pub(crate) fn limits_forms(&self) -> bool {
        let is_charged = !self.limits.is_empty() && self.mcp.is_none();
        (is_charged || self.requires_credential || self.reply.is_some()) && !self.usage
    }
}

impl Mcp {
    /// Whether calls of a JSON-RPC method are charged.
    pub fn counts(&self, method: &str) -> bool {
        self.count
            .iter()
            .any(|pattern| star_matches(pattern.as_bytes(), method.as_bytes()))
    }

    /// Whether any tool has a cost of its own.
    pub(crate) fn has_tool_costs(&self) -> bool {
        !self.tool_costs.is_empty()
    }

    /// The cost that `tool_costs` gives a tool, whose name must be in lower case.
    pub(crate) fn cost_of(&self, tool: &str) -> Option<u64> {
        self.tool_costs
            .iter()
            .find(|(pattern, _)| star_matches(pattern.as_bytes(), tool.as_bytes()))
            .map(|(_, cost)| *cost)
    }
}

/// The parts of the policy that routes refer to.
struct Context<'a> {
    file: &'a File,
    server: &'a Server,
    bounds: &'a Bounds,
    upstreams: &'a [Upstream],
    limits: &'a [Limit],
    replies: &'a Replies<'a>,
    source: &'a Source,
    /// Two limits whose names differ only in letter case.
    alike_names: Option<(&'a str, &'a str)>,
}

/// Resolves the names in `server.limits`.
pub(super) fn server_limits(file: &File, limits: &[Limit], source: &Source) -> Vec<LimitIndex> {
    let named = find_limits(&file.server.limits, file, source);
    for (name, index) in &named {
        if limits[*index].has_chosen_value() {
            source.report_value(
                name,
                "the server's limits cannot count by a value that callers choose: name this limit on a route",
            );
        }
        if limits[*index].is_about_models() {
            source.report_value(name, "the server's limits are charged before any body is read: name a limit on tokens or models on a route");
        }
        if limits[*index].is_about_tools() {
            source.report_value(
                name,
                "the server's limits are charged before any body is read: name a limit on tools on an MCP route",
            );
        }
    }
    named.into_iter().map(|(_, index)| index).collect()
}

/// Each name in a list, with its limit's index. A repeated name is dropped.
fn find_limits(
    names: &Option<Spanned<Words>>,
    file: &File,
    source: &Source,
) -> Vec<(Spanned<String>, LimitIndex)> {
    let mut seen = HashSet::new();
    let mut found = Vec::new();
    for name in each(names) {
        let Some(index) = source.find(&name, "limits", &file.limits) else {
            continue;
        };
        if seen.insert(index) {
            found.push((name, LimitIndex::new(index)));
        }
    }
    found
}

/// Gives the file's routes followed by the one for unmatched requests, and the router for them. It leaves
/// their filters empty, since those may read files.
pub(super) fn compile(
    file: &File,
    server: &Server,
    bounds: &Bounds,
    upstreams: &[Upstream],
    limits: &[Limit],
    replies: &Replies,
    source: &Source,
) -> (Vec<Route>, Router) {
    let context = Context {
        file,
        server,
        bounds,
        upstreams,
        limits,
        replies,
        source,
        alike_names: alike_names(limits),
    };
    check_defaults(&file.defaults, source);
    let rules = file.routes.iter().enumerate().map(|(index, table)| Rule {
        conditional: (table.when.is_some() || table.unless.is_some())
            .then(|| RouteIndex::new(index)),
        ..rule(table, source)
    });
    let router = Router::new(rules.collect());
    let mut routes: Vec<_> = file
        .routes
        .iter()
        .enumerate()
        .map(|(index, table)| context.route(table, router.rule(RouteIndex::new(index))))
        .collect();
    check_conflicts(&file.routes, &routes, &router, source);
    routes.push(context.unmatched());
    (routes, router)
}

/// The first two limits whose names differ only in letter case.
fn alike_names(limits: &[Limit]) -> Option<(&str, &str)> {
    let mut by_lower_case = HashMap::new();
    for Limit { name, .. } in limits {
        if let Some(earlier) = by_lower_case.insert(name.to_ascii_lowercase(), name) {
            return Some((earlier, name));
        }
    }
    None
}

/// Reports the keys that make sense only on a route.
fn check_defaults(defaults: &file::Route, source: &Source) {
    let spans = [
        defaults.name.as_ref().map(|key| &key.span),
        defaults.accept.as_ref().map(|key| &key.span),
        defaults.paths.as_ref().map(|key| &key.span),
        defaults.methods.as_ref().map(|key| &key.span),
        defaults.hosts.as_ref().map(|key| &key.span),
        defaults.when.as_ref().map(|key| &key.span),
        defaults.unless.as_ref().map(|key| &key.span),
        defaults.reply.as_ref().map(|key| &key.span),
    ];
    for span in spans.into_iter().flatten() {
        source.report(
            span,
            "a route's name, its `reply` and what it matches have no default: move this key to a route",
        );
    }
}

/// Reports each route whose name, or all of whose requests, an earlier route has taken.
fn check_conflicts(
    tables: &[Spanned<file::Route>],
    routes: &[Route],
    router: &Router,
    source: &Source,
) {
    let mut names = HashMap::new();
    for (index, table) in tables.iter().enumerate() {
        if let Some(name) = &table.name {
            let owner = match names.insert(name.as_str(), &name.span) {
                Some(earlier) => Some(format!("the route at {}", source.line_of(earlier))),
                None if name.value == UNMATCHED => Some("requests that match no route".into()),
                None => None,
            };
            if let Some(owner) = owner {
                let message = format!(
                    "the name {:?} is taken by {owner}: give each route its own",
                    name.value
                );
                source.report_value(name, message);
            }
        }
        if let Some(earlier) = router.shadow_of(RouteIndex::new(index)) {
            let own = &routes[index].name;
            let line = source.line_of(&tables[earlier.get()].span);
            let earlier = &routes[earlier].name;
            let message = format!(
                "the route {own:?} can never match, since {earlier:?} at {line} comes first and \
                 takes its requests: move it up, or remove it"
            );
            source.report_missing(&table.span, message);
        }
    }
}

/// The methods in a form's `_method` that may lead to other limits, or to a guard.
pub(super) fn form_methods(routes: &[Route], router: &Router) -> Vec<&'static str> {
    let listed = &routes[..routes.len() - 1];
    let rules =
        || (0..listed.len()).map(|index| (&listed[index], router.rule(RouteIndex::new(index))));
    // Any other method may fall past a route that is open to some.
    let has_opening = routes.iter().any(|route| route.requires_credential)
        && rules().any(|(route, rule)| !route.requires_credential && !rule.methods.is_empty());
    let is_listed_by = |method: &str, is_meant: fn(&Route) -> bool| {
        has_opening || rules().any(|(route, rule)| is_meant(route) && rule.lists_method(method))
    };
    let writing = ["PUT", "PATCH", "DELETE"].into_iter();
    let writing = writing.filter(|method| is_listed_by(method, Route::limits_forms));
    // No form has a use for these, but a stranger would.
    let reading = ["GET", "HEAD", "OPTIONS"].into_iter();
    let reading = reading.filter(|method| is_listed_by(method, |route| route.requires_credential));
    writing.chain(reading).collect()
}

fn rule(table: &Spanned<file::Route>, source: &Source) -> Rule {
    if each(&table.paths).next().is_none() {
        source.report_missing(
            &table.span,
            "this route matches nothing: add paths = [\"/api/**\"], or [\"/**\"] for all",
        );
    }
    for list in [&table.methods, &table.hosts].into_iter().flatten() {
        if list.is_empty() {
            source.report_value(
                list,
                "an empty list matches nothing: remove the key to match all",
            );
        }
    }
    let mut rule = Rule {
        conditional: None,
        paths: each(&table.paths)
            .filter_map(|path| source.read(&path, path_habits::parse))
            .collect(),
        methods: each(&table.methods)
            .filter_map(|text| source.read(&text, method))
            .collect(),
        hosts: each(&table.hosts)
            .filter_map(|host| source.read(&host, HostPattern::parse))
            .collect(),
        accept: table
            .accept
            .as_ref()
            .and_then(|text| source.read(text, media_type)),
    };
    if rule.lists_method("GET") {
        rule.methods.push("HEAD".into());
    }
    rule
}

fn method(text: &str) -> Result<String, &'static str> {
    let name = text.trim();
    let is_allowed = |byte: u8| byte.is_ascii_alphabetic() || byte == b'-';
    if name.is_empty() || !name.bytes().all(is_allowed) {
        return Err("write each method by itself, as in [\"GET\", \"POST\"]");
    }
    Ok(name.to_ascii_uppercase())
}

fn media_type(text: &str) -> Result<String, &'static str> {
    if !text.contains('/') || text.contains(['*', ',', ';']) {
        return Err("write one media type, such as \"text/markdown\"");
    }
    Ok(text.trim().to_ascii_lowercase())
}

fn delay(text: &str) -> Result<Span, String> {
    let delay = duration(text)?;
    if delay > MAX_DELAY {
        return Err("write a delay of up to 5min".into());
    }
    Ok(delay)
}

impl Context<'_> {
    fn route(&self, own: &Spanned<file::Route>, rule: &Rule) -> Route {
        let source = self.source;
        let defaults = &self.file.defaults;
        // The route's own value for a key, or else the one in `[defaults]`.
        macro_rules! key {
            ($key:ident) => {
                if own.$key.is_some() {
                    &own.$key
                } else {
                    &defaults.$key
                }
            };
        }
        let usage = key!(usage).unwrap_or(false);
        let named_limits = find_limits(key!(limits), self.file, source);
        let cost = source.number_in(key!(cost), 1, 0..=MAX_COUNT);
        let allows_tool_limits = usage || key!(mcp).is_some();
        for (name, index) in &named_limits {
            self.check_limit(name, *index, allows_tool_limits);
            self.check_cost(key!(cost).as_ref(), &self.limits[*index]);
        }
        let limits = if usage && key!(limits).is_none() {
            self.limits_not_of_server()
        } else {
            named_limits.into_iter().map(|(_, index)| index).collect()
        };
        if let Some(reply) = own
            .reply
            .as_ref()
            .filter(|_| usage || own.upstream.is_some())
        {
            source.report_missing(
                &reply.span,
                "a route has one of `reply`, `usage` and `upstream`: remove the others",
            );
        }
        let is_served_here = usage || own.reply.is_some();
        let upstream =
            if is_served_here || (checks::only_decides(self.file) && key!(upstream).is_none()) {
                None
            } else {
                let default = own.with("default".into());
                let name = key!(upstream).as_ref().unwrap_or(&default);
                source.find(name, "upstreams", &self.file.upstreams)
            };
        let requires_credential = key!(require_credential)
            .as_ref()
            .is_some_and(|key| key.value);
        let counts_by = |place| {
            let mut words = limits.iter().flat_map(|&limit| &self.limits[limit].per);
            words.any(|per| matches!(per, Per::Value(own, _) if *own == place))
        };
        let reads_fields = counts_by(Place::Body) && !usage;
        let name = own.name.clone().or_else(|| each(&own.paths).next());
        Route {
            name: name.unwrap_or_default().value,
            filter: Filter::default(),
            reply: self.replies.find(&own.reply, source),
            upstream: upstream.map(UpstreamIndex::new),
            cost,
            delay: source.read_or(key!(delay), Span::ZERO, delay),
            refusal: self.replies.find(key!(refusal), source),
            unavailable: self.replies.find(key!(unavailable), source),
            trust_upstream: key!(trust_upstream).unwrap_or(false),
            usage,
            style: self.style(key!(headers), key!(request_id_header), key!(cors_origins)),
            mcp: key!(mcp).as_ref().map(|table| self.mcp(table, &limits)),
            llm: if is_served_here {
                None
            } else {
                self.llm(key!(llm).as_ref(), &limits)
            },
            requires_credential,
            unauthorized: self.replies.find(key!(unauthorized), source),
            path_parameters: counts_by(Place::Path).then(|| PathParameters::new(&rule.paths)),
            max_body_with_fields: reads_fields
                .then(|| self.max_body(key!(max_body), DEFAULT_MAX_BODY)),
            needs_identity: usage || requires_credential || self.needs_identity(&limits, upstream),
            limits,
        }
    }

    /// Reports a limit that a route may not name.
    fn check_limit(&self, name: &Spanned<String>, index: LimitIndex, allows_tool_limits: bool) {
        let limit = &self.limits[index];
        if self.server.limits.contains(&index) {
            let message = format!(
                "{:?} already guards every request, under [server]: remove it here",
                limit.name
            );
            self.source.report_value(name, message);
        }
        if limit.is_about_tools() && !allows_tool_limits {
            let message = format!(
                "{:?} counts tool calls, which only an MCP route sees: add [routes.mcp]",
                limit.name
            );
            self.source.report_missing(&name.span, message);
        }
    }

    /// Every limit that is not in `server.limits`. A `usage` route reports these by default.
    fn limits_not_of_server(&self) -> Vec<LimitIndex> {
        (0..self.limits.len())
            .map(LimitIndex::new)
            .filter(|index| !self.server.limits.contains(index))
            .collect()
    }

    /// The route for requests that no other matches. Only the server's limits apply to it.
    fn unmatched(&self) -> Route {
        let defaults = &self.file.defaults;
        let is_default = |upstream: &Upstream| upstream.name == "default";
        // A secret goes only with the requests of a route that says who may use it.
        let is_open = |&position: &usize| !self.upstreams[position].headers.has_secret;
        let upstream = self.upstreams.iter().position(is_default).filter(is_open);
        let is_required = defaults
            .require_credential
            .as_ref()
            .is_some_and(|key| key.value);
        let requires_credential = is_required && (upstream.is_some() || checks::decides(self.file));
        Route {
            name: UNMATCHED.into(),
            filter: Filter::default(),
            reply: None,
            upstream: upstream.map(UpstreamIndex::new),
            limits: Vec::new(),
            cost: 0,
            delay: Span::ZERO,
            refusal: self.replies.find(&defaults.refusal, self.source),
            unavailable: self.replies.find(&defaults.unavailable, self.source),
            trust_upstream: false,
            usage: false,
            style: self.style(
                &defaults.headers,
                &defaults.request_id_header,
                &defaults.cors_origins,
            ),
            mcp: None,
            llm: None,
            requires_credential,
            unauthorized: self.replies.find(&defaults.unauthorized, self.source),
            path_parameters: None,
            max_body_with_fields: None,
            needs_identity: requires_credential || self.needs_identity(&[], upstream),
        }
    }

    fn needs_identity(&self, limits: &[LimitIndex], upstream: Option<usize>) -> bool {
        let mut limits = limits.iter().chain(&self.server.limits);
        limits.any(|&index| self.limits[index].needs_identity())
            || upstream.is_some_and(|upstream| self.upstreams[upstream].headers.needs_identity)
    }

    /// Reports a route's or a tool's cost that can never fit a limit.
    fn check_cost(&self, cost: Option<&Spanned<u64>>, limit: &Limit) {
        if let (Some(cost), None) = (cost, limit.cost) {
            limit.check_cost(cost, self.source);
        }
    }

    fn style(
        &self,
        headers: &Option<Spanned<Words>>,
        request_id: &Option<Spanned<String>>,
        origins: &Option<Spanned<Words>>,
    ) -> ReplyStyle {
        let source = self.source;
        let dialects = dialects(headers, source);
        if let Some(headers) = headers
            && dialects.draft_12
        {
            self.check_names_differ(headers);
        }
        let request_id = request_id
            .as_ref()
            .and_then(|name| source.read(name, custom_header_name));
        let origins = each(origins)
            .filter_map(|text| source.read(&text, origin))
            .collect();
        ReplyStyle::new(dialects, request_id, origins)
    }

    /// Draft 12 compares names without letter case, and allows none twice.
    fn check_names_differ(&self, headers: &Spanned<Words>) {
        if let Some((first, second)) = self.alike_names {
            let remedy = format!(
                "\"ietf-12\" cannot tell the limits {first:?} and {second:?} apart: rename one"
            );
            self.source.report_value(headers, remedy);
        }
    }

    /// A route needs no table for it if one of its limits is about models.
    fn llm(&self, table: Option<&file::Llm>, limits: &[LimitIndex]) -> Option<Llm> {
        let is_needed = limits
            .iter()
            .any(|&limit| self.limits[limit].is_about_models());
        let usual = file::Llm::default();
        let table = table.or(is_needed.then_some(&usual))?;
        let max_body = self.max_body(&table.max_body, llm::DEFAULT_MAX_BODY);
        Some(llm::compile(table, max_body, self.source))
    }

    fn mcp(&self, table: &file::Mcp, limits: &[LimitIndex]) -> Mcp {
        let source = self.source;
        let message = table.message.clone().unwrap_or(Spanned {
            value: DEFAULT_TOOL_ERROR.into(),
            span: 0..0,
        });
        let message = source.read(&message, |text| Template::parse(text, Escape::None));
        let tool_error = match table.refuse {
            None | Some(file::Refuse::ToolError) => message,
            Some(file::Refuse::Http) => None,
        };
        let count = match &table.count {
            Some(methods) => methods.each().map(|method| method.trim().into()).collect(),
            None => vec![TOOLS_CALL.into()],
        };
        Mcp {
            count,
            tool_error,
            tool_costs: self.tool_costs(table, limits),
            max_body: self.max_body(&table.max_body, DEFAULT_MAX_BODY),
        }
    }

    fn tool_costs(&self, table: &file::Mcp, limits: &[LimitIndex]) -> Vec<(String, u64)> {
        let mut tool_costs = Vec::new();
        for (tool, cost) in &table.tool_costs {
            let tool = tool.trim().to_lowercase();
            for &index in limits {
                let limit = &self.limits[index];
                if limit.covers_tool(&tool) {
                    self.check_cost(Some(cost), limit);
                }
            }
            let cost = self.source.number_in(&Some(cost.clone()), 1, 0..=MAX_COUNT);
            tool_costs.push((tool, cost));
        }
        // The first match is used, and an exact name must win over a pattern.
        tool_costs.sort_by_key(|(tool, _)| tool.contains('*'));
        tool_costs
    }

    fn max_body(&self, key: &Option<Spanned<Scalar>>, default: usize) -> usize {
        let max = self.bounds.inspected.min(self.bounds.inspected_per_address);
        let parse = |text: &str| {
            let size = size(text)?;
            if size > max {
                let remedy =
                    "this is more than one address may hold: raise `inspected` under [bounds]";
                return Err(remedy.to_owned());
            }
            Ok(size)
        };
        self.source.read_or(&text(key), default.min(max), parse)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Policy;

    fn routes(text: &str) -> Vec<Route> {
        let start = "listeners = [{ address = '127.0.0.1:0' }]\nupstreams.default.servers = 'http://127.0.0.1:3000'";
        Policy::parse("".as_ref(), &format!("{start}\n{text}"))
            .unwrap()
            .routes
    }

    #[test]
    fn a_route_takes_the_defaults_that_it_does_not_set() {
        let routes =
            routes("defaults.cost = 5\nroutes = [{ paths = '/a' }, { paths = '/b', cost = 2 }]");
        let costs: Vec<_> = routes
            .iter()
            .map(|route| (route.name.as_str(), route.cost))
            .collect();
        assert_eq!(costs, [("/a", 5), ("/b", 2), (UNMATCHED, 0)]);
    }

    #[test]
    fn a_tools_own_cost_wins_over_an_earlier_pattern() {
        let routes =
            routes("routes = [{ paths = '/', mcp.tool_costs = { 'get*' = 2, GetAll = 9 } }]");
        let mcp = routes[0].mcp.as_ref().unwrap();
        assert_eq!(mcp.cost_of("getall"), Some(9));
        assert_eq!(mcp.cost_of("getone"), Some(2));
        assert_eq!(mcp.cost_of("put"), None);
    }
}
