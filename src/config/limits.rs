//! Compiles `[limits]`: which requests a limit applies to, whom it counts separately, and which
//! responses stay charged. A limit's rates are in `allowances`.

use super::allowance::{Allowance, Rates, Tier};
use super::allowances::{self, Allowances};
use super::ban::{self, BanRule};
use super::calendar::Calendar;
use super::conditions::{self, Filter};
use super::file::{self, File};
use super::files::Files;
use super::llm;
use super::per::Per;
use super::replies::Replies;
use super::server::Server;
use super::source::Source;
use super::units::header_name;
use super::values::{Items, Scalar, Spanned, each};
use crate::address::Prefixes;
use crate::counter::{Algorithm, MAX_COUNT};
use crate::llm::Unit;
use crate::matching::star_matches;
use crate::message::{Headers, number};
use crate::reply::{CustomReply, Escape, Template};
use std::ops::RangeInclusive;
use std::sync::Arc;

const MAX_NAME_LENGTH: usize = 64;

/// One table of `[limits]`.
#[derive(Debug)]
pub struct Limit {
    /// The table's name, which headers, logs and metrics show.
    pub name: String,
    /// The name, algorithm, `per`, prefixes and unit, as one string. The limit's counters survive a
    /// reload or a restart as long as this stays the same.
    pub identity: String,
    /// The values that tell one counter from another. If there are none, everyone shares one
    /// counter.
    pub per: Vec<Per>,
    /// How it counts.
    pub algorithm: Algorithm,
    /// Its distinct rates: its own, and those of its plans and overrides.
    pub tiers: Vec<Tier>,
    /// Which tier each caller gets.
    pub allowances: Allowances,
    /// The networks that count as one address.
    pub prefixes: Prefixes,
    /// Whether it is a dry run, which counts and reports but refuses nobody.
    pub shadow: bool,
    /// Whether it is counted in the store.
    pub shared: bool,
    /// The response header in which the upstream names the real cost.
    pub cost_header: Option<String>,
    /// The reply to a request that it refuses. It wins over the route's.
    pub refusal: Option<Arc<CustomReply>>,
    /// What each request or call is charged, in place of the route's cost.
    pub cost: Option<u64>,
    /// The text of its refusals, in place of the default or the route's.
    pub message: Option<Template>,
    /// Set if what each known caller spends is kept for billing. It finds the periods.
    pub usage_periods: Option<Calendar>,
    /// The shares of the allowance at which an event is sent, in millionths and in rising order.
    pub warn_at: Vec<u32>,
    /// What it counts.
    pub unit: Unit,
    /// Whether its tokens have the route's `weights`.
    pub is_weighted: bool,
    /// Set if it bans callers who do not wait.
    pub ban: Option<BanRule>,
    /// Which requests it applies to.
    pub filter: Filter,
    /// Patterns of the tools that it applies to, in lower case. If there are none, it applies to
    /// all.
    tools: Vec<String>,
    /// The same for models.
    models: Vec<String>,
    outcomes: Outcomes,
}

/// The response statuses for which a request stays charged. The others are refunded.
#[derive(Debug)]
enum Outcomes {
    All,
    Only(Vec<RangeInclusive<u16>>),
    Except(Vec<RangeInclusive<u16>>),
}

impl Limit {
    /// An allowance's rate as the file has it, with the burst if that differs from the count.
    pub(crate) fn rate_text(&self, allowance: Allowance) -> String {
        let Allowance::Tier(tier) = allowance else {
            return "unlimited".into();
        };
        let Tier { rate, text, .. } = &self.tiers[tier];
        let mut text = text.clone();
        if self.counts_tokens() {
            text = text.replacen('/', &format!(" {}/", self.unit.noun()), 1);
        }
        if rate.burst != rate.count {
            text += &format!(", burst {}", rate.burst);
        }
        text
    }

    /// Whether only tool calls count, and which tool is called matters.
    pub(crate) fn is_about_tools(&self) -> bool {
        !self.tools.is_empty() || self.per.contains(&Per::Tool)
    }

    /// Whether its unit is tokens of any kind.
    pub(crate) fn counts_tokens(&self) -> bool {
        !self.unit.is_requests()
    }

    /// Whether it needs to know a request's model or tokens.
    pub(crate) fn is_about_models(&self) -> bool {
        self.counts_tokens() || self.lists_models() || self.per.contains(&Per::Model)
    }

    /// Whether it applies only to some models.
    pub(crate) fn lists_models(&self) -> bool {
        !self.models.is_empty()
    }

    /// Whether the limit applies to a call of this model. A call that names none may get any.
    pub(crate) fn covers_model(&self, model: Option<&str>) -> bool {
        let is_listed = |model| {
            self.models
                .iter()
                .any(|pattern| llm::covers(pattern, model))
        };
        !self.lists_models() || model.is_none_or(is_listed)
    }

    /// Whether the limit applies to a tool, whose name must be in lower case.
    pub(crate) fn covers_tool(&self, tool: &str) -> bool {
        self.tools.is_empty() || self.listed_tool(tool).is_some()
    }

    /// Whether all the credentials that name no app would share a counter.
    pub(crate) fn counts_by_app_alone(&self) -> bool {
        self.per.iter().all(|per| {
            matches!(per, Per::App | Per::Host | Per::Tool | Per::Model) || per.is_provenance()
        })
    }

    /// Whether a credential can change a caller's counter or rate.
    pub(crate) fn needs_identity(&self) -> bool {
        self.per.iter().any(Per::is_credential)
            || self.allowances.depend_on_identity()
            || self.filter.needs_identity()
    }

    /// Reports a cost that is too large for every one of its rates.
    pub(super) fn check_cost(&self, cost: &Spanned<u64>, source: &Source) {
        if self.algorithm == Algorithm::Concurrent
            || self.counts_tokens()
            || self.allowances.any_is_unlimited()
        {
            return;
        }
        let max_burst = self.tiers.iter().map(|tier| tier.rate.burst).max();
        if let Some(max) = max_burst
            && cost.value > max
        {
            let message = format!(
                "a cost of {} can never fit the limit {:?}, which allows {max}: lower the cost or \
                 raise the limit",
                cost.value, self.name
            );
            source.report_value(cost, message);
        }
    }

    /// Whether it counts by a value that callers choose.
    pub(crate) fn has_chosen_value(&self) -> bool {
        self.per.iter().any(Per::is_chosen)
    }

    /// Whether the response may change the charge.
    pub(crate) fn settles_later(&self) -> bool {
        self.counts_tokens()
            || self.cost_header.is_some()
            || !matches!(self.outcomes, Outcomes::All)
    }

    /// The request headers that decide whether and to whom the limit applies.
    pub fn headers(&self) -> impl Iterator<Item = &str> {
        let counted_by = self.per.iter().filter_map(|per| match per {
            Per::Header(name) => Some(name.as_str()),
            _ => None,
        });
        counted_by.chain(self.filter.headers())
    }

    /// Whether `count_status` is set. Most charges are then refunded, so a refused caller may be
    /// let in again as soon as its other requests get their responses.
    pub(crate) fn has_count_status(&self) -> bool {
        matches!(self.outcomes, Outcomes::Only(_))
    }

    /// The first entry of `tools` that covers a tool. `None` if the limit lists none.
    pub(crate) fn listed_tool(&self, tool: &str) -> Option<&str> {
        let mut patterns = self.tools.iter().map(String::as_str);
        patterns.find(|pattern| star_matches(pattern.as_bytes(), tool.as_bytes()))
    }

    /// The word of `per` for each value that names a caller. An anonymous caller's address stands in for
    /// every value but the tool or the model.
    pub(crate) fn names_of_values(&self, is_anonymous: bool) -> impl Iterator<Item = String> {
        let address = is_anonymous.then_some(&Per::Address);
        let own = self
            .per
            .iter()
            .filter(move |per| !is_anonymous || per.is_callee());
        address.into_iter().chain(own).map(Per::to_string)
    }

    /// What a request that was charged `cost` costs in the end, by its response.
    #[inline(always)]
    pub(crate) fn settled_cost(&self, cost: u64, status: u16, headers: Option<&Headers>) -> u64 {
        if !self.keeps_charge_of(status) {
            return 0;
        }
        let stated = || number(headers?.named(self.cost_header.as_ref()?).next()?);
        stated().map_or(cost, |stated| stated.min(MAX_COUNT))
    }

    /// Whether a request stays charged when its response has this status.
    pub(crate) fn keeps_charge_of(&self, status: u16) -> bool {
        match &self.outcomes {
            Outcomes::All => true,
            Outcomes::Only(statuses) => statuses.iter().any(|range| range.contains(&status)),
            Outcomes::Except(statuses) => !statuses.iter().any(|range| range.contains(&status)),
        }
    }
}

pub(super) fn compile(
    file: &File,
    server: &Server,
    replies: &Replies,
    source: &Source,
    files: &mut Files,
) -> Vec<Limit> {
    let mut limits = Vec::new();
    for (name, table) in &file.limits {
        check_name(name, source);
        let algorithm = algorithm(table, source);
        let per = per(table, server, source);
        let prefixes = Prefixes {
            ipv4: source.number_in(&table.ipv4_prefix, Prefixes::USUAL.ipv4.into(), 1..=32) as u8,
            ipv6: source.number_in(&table.ipv6_prefix, Prefixes::USUAL.ipv6.into(), 1..=128) as u8,
        };
        let mut rates = Rates::new(table, algorithm, source);
        let allowances = allowances::compile(table, name, &mut rates, source, files);
        // Overrides have no say, since they may change with no edit of the file.
        let usage_periods = rates
            .usage_periods(allowances.without_overrides())
            .filter(|_| has_known_callers(&per));
        let unit = llm::unit(table, &per, source);
        let limit = limits.push_mut(Limit {
            unit,
            is_weighted: table.weighted.as_ref().is_none_or(|key| key.value),
            models: llm::patterns(&table.models, source),
            name: name.value.clone(),
            identity: identity(name, algorithm, &per, prefixes, unit),
            ban: table
                .ban
                .as_ref()
                .map(|ban| ban::compile(ban, &per, source)),
            per,
            algorithm,
            tiers: rates.tiers,
            warn_at: warn_at(table, usage_periods.is_some(), source),
            usage_periods,
            cost: table
                .cost
                .as_ref()
                .map(|_| source.number_in(&table.cost, 1, 0..=MAX_COUNT)),
            message: table
                .message
                .as_ref()
                .and_then(|text| source.read(text, |text| Template::parse(text, Escape::None))),
            allowances,
            prefixes,
            shadow: table.shadow,
            shared: is_shared(table, file.store.is_some(), source),
            cost_header: table
                .cost_header
                .as_ref()
                .and_then(|name| source.read(name, header_name)),
            refusal: replies.find(&table.refusal, source),
            filter: conditions::compile([&table.when, &table.unless], server, source, files),
            tools: each(&table.tools)
                .map(|pattern| pattern.trim().to_lowercase())
                .collect(),
            outcomes: outcomes(table, source),
        });
        if let Some(cost) = &table.cost {
            limit.check_cost(cost, source);
        }
    }
    limits
}

/// Whether a limit's counters belong to customers, or are few.
fn has_known_callers(per: &[Per]) -> bool {
    per.iter().any(Per::names_customer)
        || per.iter().all(|per| matches!(per, Per::Host | Per::Model))
}

fn warn_at(table: &file::Limit, has_usage: bool, source: &Source) -> Vec<u32> {
    let Some(shares) = &table.warn_at else {
        return Vec::new();
    };
    if !has_usage {
        source.report_missing(
            &shares.span,
            "`warn_at` needs algorithm = \"calendar\", and a `per` with key, account, app, a claim or a header",
        );
    }
    let mut millionths = Vec::new();
    for share in shares.each() {
        match (share.value * 1e6).round() {
            rounded @ 1.0..=1e6 => millionths.push(rounded as u32),
            _ => source.report_value(
                &share,
                "write a share above 0 and up to 1, such as 0.8 for 80%",
            ),
        }
    }
    millionths.sort_unstable();
    millionths.dedup();
    millionths
}

/// The name goes unescaped into a header's quoted string, a metric's label and the store's keys.
fn check_name(name: &Spanned<String>, source: &Source) {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte);
    if name.is_empty() || name.len() > MAX_NAME_LENGTH || !name.bytes().all(is_allowed) {
        let remedy =
            format!("use up to {MAX_NAME_LENGTH} of the ASCII letters, digits and - _ . :");
        source.report_value(name, format!("a limit's name goes into headers: {remedy}"));
    }
}

/// Saved and shared counters are found by this text, so its form must not change.
fn identity(
    name: &str,
    algorithm: Algorithm,
    per: &[Per],
    prefixes: Prefixes,
    unit: Unit,
) -> String {
    let Prefixes { ipv4, ipv6 } = prefixes;
    let ipv4 = if ipv4 == Prefixes::USUAL.ipv4 {
        String::new()
    } else {
        format!(" and /{ipv4}")
    };
    let unit = if unit.is_requests() {
        String::new()
    } else {
        format!(" in {}", unit.noun())
    };
    let words: Vec<_> = per.iter().map(Per::to_string).collect();
    format!(
        "{name} {} per {} /{ipv6}{ipv4}{unit}",
        algorithm.name(),
        words.join(",")
    )
}

fn is_shared(table: &file::Limit, has_store: bool, source: &Source) -> bool {
    let Some(shared) = &table.shared else {
        return has_store;
    };
    if shared.value && !has_store {
        source.report_missing(&shared.span, "there is nowhere to share it: add [store]");
    }
    shared.value && has_store
}

fn algorithm(table: &file::Limit, source: &Source) -> Algorithm {
    if table.concurrent.is_some() && table.rate.is_none() {
        let statuses = table.count_status.as_ref().or(table.refund_status.as_ref());
        let spans = [
            table.algorithm.as_ref().map(|key| &key.span),
            table.cost_header.as_ref().map(|key| &key.span),
            table.cost.as_ref().map(|key| &key.span),
            statuses.map(|key| &key.span),
        ];
        for span in spans.into_iter().flatten() {
            source.report(
                span,
                "this has no meaning for a `concurrent` limit: remove it",
            );
        }
        return Algorithm::Concurrent;
    }
    match table.algorithm.as_deref() {
        None | Some(file::Algorithm::Fixed) => Algorithm::Fixed,
        Some(file::Algorithm::Smooth) => Algorithm::Smooth,
        Some(file::Algorithm::Calendar) => Algorithm::Calendar,
    }
}

fn per(table: &file::Limit, server: &Server, source: &Source) -> Vec<Per> {
    let per: Vec<_> = match &table.per {
        Some(words) => words
            .each()
            .filter_map(|word| source.read(&word, |word| Per::parse(word, server)))
            .collect(),
        None => vec![Per::Address],
    };
    let can_be_anonymous = per.iter().any(Per::may_be_absent);
    // A word that could not be read may have been meant as one that allows `anonymous`.
    let all_were_read = per.len() >= each(&table.per).count();
    if let Some(anonymous) = &table.anonymous
        && !can_be_anonymous
        && all_were_read
    {
        source.report_missing(
            &anonymous.span,
            "no caller is anonymous to this limit: set `per` to key, account, app or a header, or remove `anonymous`",
        );
    }
    per
}

/// Parses a status such as `401`, or a class such as `5xx`.
fn status_range(text: &str) -> Result<RangeInclusive<u16>, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    let bound = |digits: &str| match text.strip_suffix("xx") {
        Some(class) => format!("{class}{digits}").parse(),
        None => text.parse(),
    };
    match (bound("00"), bound("99")) {
        (Ok(first @ 100..=599), Ok(last)) => Ok(first..=last),
        _ => Err("write a status such as 401, or a class such as \"5xx\""),
    }
}

fn outcomes(table: &file::Limit, source: &Source) -> Outcomes {
    let read = |list: &Spanned<Items<Scalar>>| {
        list.each()
            .filter_map(|item| source.read(&item.text(), status_range))
            .collect()
    };
    match (&table.count_status, &table.refund_status) {
        (Some(_), Some(refunded)) => {
            source.report_value(
                refunded,
                "a limit takes `count_status` or `refund_status`: remove one",
            );
            Outcomes::All
        }
        (Some(counted), None) => {
            if counted.is_empty() {
                source.note(
                    &counted.span,
                    "`count_status` is empty, so every response is refunded: list a status, or remove the key",
                );
            }
            Outcomes::Only(read(counted))
        }
        (None, Some(refunded)) => Outcomes::Except(read(refunded)),
        (None, None) => Outcomes::All,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_status_is_one_code_or_a_whole_class() {
        assert_eq!(status_range("401"), Ok(401..=401));
        assert_eq!(status_range("5XX"), Ok(500..=599));
        assert!(status_range("6xx").is_err());
        assert!(status_range("99").is_err());
    }

    #[test]
    fn the_identity_keeps_its_stored_form() {
        let per = [Per::Account, Per::Header("x-tenant".into())];
        assert_eq!(
            identity(
                "api",
                Algorithm::Fixed,
                &per,
                Prefixes::USUAL,
                Unit::Requests
            ),
            "api fixed per account,header:x-tenant /64"
        );
    }
}
