//! `when` and `unless`, on limits and on routes.

use super::addresses;
use super::file;
use super::files::Files;
use super::location::Need;
use super::per::Per;
use super::server::Server;
use super::source::Source;
use super::units::header_name;
use super::values::{Items, Scalar, Spanned, Words};
use crate::address::Ranges;
use crate::caller::{Caller, Country, Provenance, Standing, parse_asn};
use crate::message::{Request, field_values};
use aho_corasick::AhoCorasick;
use std::num::NonZeroU32;

/// Which requests a limit or a route is for.
#[derive(Debug, Default)]
pub struct Filter {
    /// All must hold.
    when: Vec<Condition>,
    /// If there are any, not all may hold.
    unless: Vec<Condition>,
}

/// One key of a table.
#[derive(Debug)]
enum Condition {
    /// A name, and words of which its value must contain one.
    Header(String, Option<AhoCorasick>),
    Query(String, Option<AhoCorasick>),
    Addresses(Ranges),
    Anonymous(bool),
    Crawler(Vec<CrawlerTest>),
    /// In rising order.
    Asn(Vec<NonZeroU32>),
    Country(Vec<Country>),
}

#[derive(Clone, Copy, Debug)]
enum CrawlerTest {
    Standing(Standing),
    /// The crawler at this position, and not its impostors.
    Named(usize),
}

impl Condition {
    fn holds(&self, request: &Request, caller: &Caller, provenance: &Provenance) -> bool {
        let has_word = |words: &Option<AhoCorasick>, value: &[u8]| {
            words.as_ref().is_none_or(|words| words.is_match(value))
        };
        match self {
            Self::Header(name, words) => request
                .headers
                .named(name)
                .any(|value| has_word(words, value)),
            Self::Query(name, words) => field_values(request.query().as_bytes(), name)
                .any(|value| has_word(words, value.as_bytes())),
            Self::Addresses(ranges) => ranges.contains(caller.address),
            Self::Anonymous(wanted) => caller.identity.is_err() == *wanted,
            Self::Crawler(tests) => tests.iter().any(|test| match *test {
                CrawlerTest::Standing(wanted) => provenance
                    .crawler
                    .is_some_and(|(_, standing)| standing == wanted),
                CrawlerTest::Named(position) => provenance.counted_crawler() == Some(position),
            }),
            Self::Asn(numbers) => provenance
                .asn
                .is_some_and(|asn| numbers.binary_search(&asn).is_ok()),
            Self::Country(countries) => provenance
                .country
                .is_some_and(|country| countries.contains(&country)),
        }
    }
}

impl Filter {
    /// Whether it lets every request through.
    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.when.is_empty() && self.unless.is_empty()
    }

    /// `None` if it lets this request through. Otherwise the key that keeps it out.
    pub(crate) fn obstacle(
        &self,
        request: &Request,
        caller: &Caller,
        provenance: &Provenance,
    ) -> Option<&'static str> {
        let holds = |condition: &Condition| condition.holds(request, caller, provenance);
        if !self.when.iter().all(holds) {
            return Some("its `when` does not fit");
        }
        (!self.unless.is_empty() && self.unless.iter().all(holds)).then_some("its `unless` fits")
    }

    /// Whether a credential can change what it does.
    pub(crate) fn needs_identity(&self) -> bool {
        self.conditions()
            .any(|condition| matches!(condition, Condition::Anonymous(_)))
    }

    /// Whether it looks at the query.
    pub(crate) fn reads_query(&self) -> bool {
        self.conditions()
            .any(|condition| matches!(condition, Condition::Query(..)))
    }

    /// The request headers that it looks at.
    pub(crate) fn headers(&self) -> impl Iterator<Item = &str> {
        self.conditions().filter_map(|condition| match condition {
            Condition::Header(name, _) => Some(name.as_str()),
            _ => None,
        })
    }

    fn conditions(&self) -> impl Iterator<Item = &Condition> {
        self.when.iter().chain(&self.unless)
    }
}

/// `tables` are `when` and `unless`.
pub(super) fn compile(
    tables: [&Option<Spanned<file::When>>; 2],
    server: &Server,
    source: &Source,
    files: &mut Files,
) -> Filter {
    let [when, unless] = tables.map(|table| match table {
        Some(table) => conditions(table, server, source, files),
        None => Vec::new(),
    });
    Filter { when, unless }
}

fn conditions(
    table: &Spanned<file::When>,
    server: &Server,
    source: &Source,
    files: &mut Files,
) -> Vec<Condition> {
    let report = |message: &str| source.report_missing(&table.span, message);
    let mut conditions = Vec::new();
    let words = || {
        table
            .contains
            .as_ref()
            .and_then(|words| word_matcher(words, source))
    };
    if let Some(name) = &table.header {
        conditions.push(Condition::Header(
            source.read(name, header_name).unwrap_or_default(),
            words(),
        ));
    }
    if let Some(name) = &table.query {
        if name.trim().is_empty() || name.contains(['=', '?', '&']) {
            source.report_value(
                name,
                "write only the parameter's name, and its value in `contains`",
            );
        }
        conditions.push(Condition::Query(name.trim().into(), words()));
    }
    if table.contains.is_some() && conditions.len() != 1 {
        report(
            "`contains` goes with one `header` or one `query`: write when = { header = \"user-agent\", contains = [\"GPTBot\"] }",
        );
    }
    if let Some(list) = &table.addresses {
        let ranges = addresses::read(list, Need::None, source, files);
        conditions.push(Condition::Addresses(
            ranges.into_iter().map(|range| (range, ())).collect(),
        ));
    }
    conditions.extend(table.anonymous.map(Condition::Anonymous));
    let lists = [
        (&table.crawler, Per::Crawler),
        (&table.asn, Per::Asn),
        (&table.country, Per::Country),
    ];
    for (key, per) in lists {
        let Some(key) = key else { continue };
        if let Err(remedy) = per.check_is_known(server) {
            source.report_missing(&key.span, remedy);
        } else if key.is_empty() {
            source.report_missing(&key.span, "an empty list fits nothing: remove the key");
        } else {
            conditions.push(match per {
                Per::Crawler => {
                    Condition::Crawler(read_each(key, source, |text| crawler_test(text, server)))
                }
                Per::Country => Condition::Country(read_each(key, source, Country::parse)),
                _ => {
                    let mut numbers = read_each(key, source, parse_asn);
                    numbers.sort_unstable();
                    Condition::Asn(numbers)
                }
            });
        }
    }
    let has_list = [&table.crawler, &table.asn, &table.country]
        .iter()
        .any(|key| key.is_some());
    if conditions.is_empty() && !has_list && table.contains.is_none() {
        report(
            "write when = { header = \"user-agent\", contains = [\"GPTBot\"] }, or name a query, addresses, anonymous, crawler, asn or country",
        );
    }
    conditions
}

fn read_each<T, E: std::fmt::Display>(
    key: &Spanned<Items<Scalar>>,
    source: &Source,
    parse: impl Fn(&str) -> Result<T, E>,
) -> Vec<T> {
    let texts = key
        .each()
        .map(|item| item.with(String::from(Box::<str>::from(item.value.clone()))));
    texts
        .filter_map(|text| source.read(&text, &parse))
        .collect()
}

fn crawler_test(text: &str, server: &Server) -> Result<CrawlerTest, &'static str> {
    let word = text.trim().to_ascii_lowercase();
    let standing = Standing::ALL
        .into_iter()
        .find(|standing| standing.name() == word);
    let position = server
        .crawlers
        .list
        .iter()
        .position(|crawler| crawler.name == word);
    let test = standing
        .map(CrawlerTest::Standing)
        .or(position.map(CrawlerTest::Named));
    test.ok_or("write \"verified\", \"unverified\", \"impostor\", or a name under [crawlers]")
}

/// Finds any of the words in one pass over a value, in any letter case.
fn word_matcher(words: &Spanned<Words>, source: &Source) -> Option<AhoCorasick> {
    if words.is_empty() {
        source.note(
            &words.span,
            "`contains` is empty, so no request fits this `when` or `unless`: list a word, or remove the key",
        );
    }
    let patterns = words.each().map(|word| word.value);
    let built = AhoCorasick::builder()
        .ascii_case_insensitive(true)
        .build(patterns);
    built
        .inspect_err(|error| source.report_value(words, format!("shorten this list: {error}")))
        .ok()
}
