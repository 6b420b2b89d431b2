//! The Prometheus text for one scrape of `/metrics`.
//!
//! Each scrape sums the per-thread tallies of [`Metrics`] into a fresh registry of the `prometheus`
//! crate, which checks, sorts and encodes them.

use super::metrics::{
    BANS, BUCKET_BOUNDS_MS, Decision, Delivery, Metrics, ModelCount, Outcome, STATUS_CLASSES,
    TOTAL_MICROSECONDS, crawler_index, response_index,
};
use crate::caller::{AnonymousReason, Standing};
use crate::lock;
use crate::reply::{Bound, UpstreamError};
use prometheus::core::{Collector, Desc};
use prometheus::process_collector::ProcessCollector;
use prometheus::proto::{self, MetricFamily, MetricType};
use prometheus::{GaugeVec, IntCounterVec, Opts, Registry, Result, TextEncoder};
use std::collections::{BTreeMap, HashMap};

/// The values that are not tallied, but read from the running proxy at each scrape.
#[derive(Default)]
pub(crate) struct Gauges {
    /// Open connections from callers.
    pub connections: usize,
    /// The memory that is held for callers.
    pub held_bytes: usize,
    /// Bans in force, but for those of shadow limits.
    pub banned: usize,
    /// Counters in the table that have not expired.
    pub keys: u64,
    /// Live counters that were dropped to make room, since the start.
    pub keys_evicted: u64,
    /// Whether the configuration file was valid when it was last read.
    pub config_ok: bool,
    /// Whether the store responds, or `None` if there is no store.
    pub store_up: Option<bool>,
    /// For each upstream, how many of its servers are healthy.
    pub healthy_servers: Vec<(String, usize)>,
    /// For each name, the Unix time at which its first certificate expires.
    pub certificate_expiries: BTreeMap<String, u64>,
    /// For each source: its name, the age of its copy in seconds, and whether its latest fetch was good.
    pub sources: Vec<(String, f64, bool)>,
    /// Events that wait to be delivered.
    pub events_waiting: usize,
}

impl Metrics {
    /// Every metric, in the Prometheus text format.
    pub(crate) fn render(&self, gauges: &Gauges) -> Result<String> {
        let scrape = Scrape::default();
        scrape.add_labelled_counters(self)?;
        scrape.add_model_counters(self)?;
        scrape.add_crawler_counters(self)?;
        scrape.add_plain_counters(self, gauges)?;
        scrape.add_gauges(gauges)?;
        scrape.add_upstreams(self)?;
        scrape.register(ProcessCollector::for_self())?;
        scrape.encode()
    }
}

#[derive(Default)]
struct Scrape {
    registry: Registry,
}

impl Scrape {
    fn add_labelled_counters(&self, metrics: &Metrics) -> Result<()> {
        let help = "Requests, by route and outcome.";
        let requests = self.counters("requests_total", help, &["route", "outcome"])?;
        let help = "Responses, by route and the class of their status.";
        let responses = self.counters("responses_total", help, &["route", "status"])?;
        for (route, tally) in lock(&metrics.routes).iter() {
            for (status, class) in (100..).step_by(100).zip(STATUS_CLASSES) {
                let series = responses.with_label_values(&[route, class]);
                series.inc_by(tally.sum(response_index(status)));
            }
            for (index, outcome) in Outcome::NAMES.into_iter().enumerate() {
                let series = requests.with_label_values(&[route, outcome]);
                series.inc_by(tally.sum(index));
            }
        }

        let help = "Decisions, by limit.";
        let decisions = self.counters("limit_decisions_total", help, &["limit", "decision"])?;
        let bans = self.counters(
            "bans_total",
            "Bans begun on this node, by limit.",
            &["limit"],
        )?;
        for (limit, tally) in lock(&metrics.limits).iter() {
            bans.with_label_values(&[limit]).inc_by(tally.sum(BANS));
            for (index, decision) in Decision::NAMES.into_iter().enumerate() {
                let series = decisions.with_label_values(&[limit, decision]);
                series.inc_by(tally.sum(index));
            }
        }

        let help = "Requests with a credential that counted as anonymous.";
        let rejected = self.counters("credentials_rejected_total", help, &["reason"])?;
        for (index, reason) in AnonymousReason::NAMES.into_iter().enumerate() {
            // A request without a credential has had nothing rejected.
            if index != AnonymousReason::Missing.index() {
                let series = rejected.with_label_values(&[reason]);
                series.inc_by(metrics.credentials_rejected.sum(index));
            }
        }

        let help = "Requests and connections that a bound turned away or ended.";
        let reached = self.counters("bounds_reached_total", help, &["bound"])?;
        for (index, bound) in Bound::NAMES.into_iter().enumerate() {
            let series = reached.with_label_values(&[bound]);
            series.inc_by(metrics.bounds_reached.sum(index));
        }

        let events = self.counters("events_total", "Attempts to deliver events.", &["result"])?;
        for (index, result) in Delivery::NAMES.into_iter().enumerate() {
            events
                .with_label_values(&[result])
                .inc_by(metrics.events.sum(index));
        }

        let by_result = [
            (
                "config_reloads_total",
                "Reloads of the file.",
                &metrics.reloads,
            ),
            (
                "identity_lookups_total",
                "Requests to identity servers.",
                &metrics.identity_lookups,
            ),
            (
                "store_calls_total",
                "Round trips to the store.",
                &metrics.store_calls,
            ),
        ];
        for (name, help, tally) in by_result {
            let results = self.counters(name, help, &["result"])?;
            results.with_label_values(&["ok"]).inc_by(tally.sum(0));
            results.with_label_values(&["error"]).inc_by(tally.sum(1));
        }
        Ok(())
    }

    /// The series without an `upstream` label are sums, so that a request is counted only once.
    fn add_upstreams(&self, metrics: &Metrics) -> Result<()> {
        let help = "Forwarded requests that failed, by upstream and cause.";
        let failures = self.counters("upstream_failures_total", help, &["upstream", "cause"])?;
        let help = "Forwarded requests that got no complete response.";
        let incomplete = self.counters("upstream_errors_total", help, &[])?;
        let incomplete = incomplete.with_label_values::<&str>(&[]);
        let help = "The time from admitting a request to the head of its response";
        let mut overall = Histograms::new("upstream_seconds", &format!("{help}."))?;
        let mut by_upstream = Histograms::new(
            "upstream_response_seconds",
            &format!("{help}, by upstream."),
        )?;

        let mut all_times = Times::default();
        for (name, upstream) in lock(&metrics.upstreams).iter() {
            for (index, cause) in UpstreamError::NAMES.into_iter().enumerate() {
                let count = upstream.errors.sum(index);
                failures.with_label_values(&[name, cause]).inc_by(count);
                if index != UpstreamError::Status as usize {
                    incomplete.inc_by(count);
                }
            }
            let times: Times = std::array::from_fn(|index| upstream.times.sum(index));
            for (sum, count) in all_times.iter_mut().zip(times) {
                *sum += count;
            }
            by_upstream.add(Some(name), &times);
        }
        overall.add(None, &all_times);
        self.register(overall)?;
        self.register(by_upstream)
    }

    fn add_crawler_counters(&self, metrics: &Metrics) -> Result<()> {
        let help = "Requests that name a crawler.";
        let requests = self.counters(
            "crawler_requests_total",
            help,
            &["crawler", "standing", "outcome"],
        )?;
        for (crawler, tally) in lock(&metrics.crawlers).iter() {
            for standing in Standing::ALL {
                for (outcome, is_refused) in [("allowed", false), ("refused", true)] {
                    let series = requests.with_label_values(&[crawler, standing.name(), outcome]);
                    series.inc_by(tally.sum(crawler_index(standing, is_refused)));
                }
            }
        }
        Ok(())
    }

    fn add_model_counters(&self, metrics: &Metrics) -> Result<()> {
        let help = "Calls of language models, by whether their usage was reported or estimated.";
        let calls = self.counters("model_calls_total", help, &["route", "model", "usage"])?;
        let help = "Their tokens, without weights. The input includes the cached.";
        let tokens = self.counters("tokens_total", help, &["route", "model", "kind"])?;
        for ([route, model], tally) in lock(&metrics.models).iter() {
            let count = |count: ModelCount| tally.sum(count as usize);
            let estimates = count(ModelCount::Estimates);
            let series = [
                (&calls, "estimated", estimates),
                (
                    &calls,
                    "reported",
                    count(ModelCount::Calls).saturating_sub(estimates),
                ),
                (&tokens, "input", count(ModelCount::Input)),
                (&tokens, "cached", count(ModelCount::Cached)),
                (&tokens, "output", count(ModelCount::Output)),
            ];
            for (counters, label, value) in series {
                counters
                    .with_label_values(&[route, model, label])
                    .inc_by(value);
            }
        }
        Ok(())
    }

    fn add_plain_counters(&self, metrics: &Metrics, gauges: &Gauges) -> Result<()> {
        let counters = [
            (
                "keys_evicted_total",
                "Live counters dropped to make room.",
                gauges.keys_evicted,
            ),
            (
                "untrusted_address_headers_total",
                "Requests in which an untrusted peer sent the address header.",
                metrics.untrusted_address_headers.sum(0),
            ),
            (
                "proxied_as_one_caller_total",
                "Requests from a trusted proxy while nearly all of its requests counted as one caller.",
                metrics.proxied_as_one.sum(0),
            ),
            (
                "connections_refused_total",
                "Connections closed at once, for a bound, or an untrusted, denied or blocked peer.",
                metrics.connections_refused.sum(0),
            ),
            (
                "refusals_paced_total",
                "Refusals that were held back, because their address had too many.",
                metrics.refusals_paced.sum(0),
            ),
            (
                "access_log_dropped_total",
                "Lines that the access log could not take.",
                metrics.log_lines_dropped.sum(0),
            ),
        ];
        for (name, help, value) in counters {
            let counter = prometheus::IntCounter::with_opts(options(name, help))?;
            counter.inc_by(value);
            self.register(counter)?;
        }
        Ok(())
    }

    fn add_gauges(&self, gauges: &Gauges) -> Result<()> {
        let plain = [
            (
                "connections",
                "Open connections from callers.",
                gauges.connections as f64,
            ),
            (
                "held_bytes",
                "The memory that is counted against `bounds.memory`.",
                gauges.held_bytes as f64,
            ),
            ("banned", "Bans in force.", gauges.banned as f64),
            (
                "events_waiting",
                "Events that wait to be delivered.",
                gauges.events_waiting as f64,
            ),
            ("keys", "Live counters.", gauges.keys as f64),
            (
                "config_ok",
                "Whether the file was valid when last read.",
                gauges.config_ok.into(),
            ),
            (
                "store_up",
                "Whether the store responds; 1 where there is none.",
                gauges.store_up.unwrap_or(true).into(),
            ),
        ];
        for (name, help, value) in plain {
            let gauge = prometheus::Gauge::with_opts(options(name, help))?;
            gauge.set(value);
            self.register(gauge)?;
        }

        let help = "When a listener's certificate ends; 0 while there is none.";
        let expiries = self.gauges("certificate_expiry_timestamp_seconds", help, "name")?;
        for (name, &time) in &gauges.certificate_expiries {
            expiries.with_label_values(&[name]).set(time as f64);
        }

        let help = "Servers that are fit for requests.";
        let servers = self.gauges("upstream_healthy_servers", help, "upstream")?;
        for (upstream, healthy) in &gauges.healthy_servers {
            servers.with_label_values(&[upstream]).set(*healthy as f64);
        }

        let help =
            "The time since a source's copy was known to be current; +Inf while it has none.";
        let ages = self.gauges("source_age_seconds", help, "source")?;
        let help = "Whether a source's latest fetch brought a good copy.";
        let results = self.gauges("source_ok", help, "source")?;
        for (source, age, is_ok) in &gauges.sources {
            ages.with_label_values(&[source]).set(*age);
            results.with_label_values(&[source]).set((*is_ok).into());
        }

        let build = self.gauges("build_info", "The version.", "version")?;
        build
            .with_label_values(&[env!("CARGO_PKG_VERSION")])
            .set(1.0);
        Ok(())
    }

    fn counters(&self, name: &str, help: &str, labels: &[&str]) -> Result<IntCounterVec> {
        let counters = IntCounterVec::new(options(name, help), labels)?;
        self.register(counters.clone())?;
        Ok(counters)
    }

    fn gauges(&self, name: &str, help: &str, label: &str) -> Result<GaugeVec> {
        let gauges = GaugeVec::new(options(name, help), &[label])?;
        self.register(gauges.clone())?;
        Ok(gauges)
    }

    fn register(&self, collector: impl Collector + 'static) -> Result<()> {
        self.registry.register(Box::new(collector))
    }

    fn encode(self) -> Result<String> {
        let mut families = self.registry.gather();
        // The crate sorts labels by name. Scripts that match a series as text expect the route, the
        // limit or the upstream first, as in `{route="api",outcome="refused"}`.
        for family in &mut families {
            for series in family.mut_metric() {
                let mut labels = series.take_label();
                labels.sort_by_key(|label| !matches!(label.name(), "route" | "limit" | "upstream"));
                series.set_label(labels);
            }
        }
        TextEncoder::new().encode_to_string(&families)
    }
}

fn options(name: &str, help: &str) -> Opts {
    Opts::new(name, help).namespace("tidegate")
}

/// The sums of a tally of latencies: the count of each bucket, and then the total time.
type Times = [u64; TOTAL_MICROSECONDS + 1];

/// A snapshot of a family of latency histograms. The crate's `Histogram` takes observations one at a
/// time and cannot be given the counts of its buckets, so this is a collector of its own.
struct Histograms {
    description: Desc,
    series: Vec<proto::Metric>,
}

impl Histograms {
    fn new(name: &str, help: &str) -> Result<Self> {
        let name = options(name, help).fq_name();
        Ok(Self {
            description: Desc::new(name, help.into(), Vec::new(), HashMap::new())?,
            series: Vec::new(),
        })
    }

    fn add(&mut self, upstream: Option<&str>, times: &Times) {
        let mut buckets = Vec::new();
        let mut count = 0;
        for (index, bound_ms) in BUCKET_BOUNDS_MS.into_iter().enumerate() {
            count += times[index];
            let mut bucket = proto::Bucket::default();
            bucket.set_upper_bound(bound_ms as f64 / 1e3);
            bucket.set_cumulative_count(count);
            buckets.push(bucket);
        }
        let mut histogram = proto::Histogram::default();
        histogram.set_bucket(buckets);
        histogram.set_sample_count(count + times[BUCKET_BOUNDS_MS.len()]);
        histogram.set_sample_sum(times[TOTAL_MICROSECONDS] as f64 / 1e6);

        let mut series = proto::Metric::default();
        series.set_histogram(histogram);
        if let Some(upstream) = upstream {
            let mut label = proto::LabelPair::default();
            label.set_name("upstream".into());
            label.set_value(upstream.into());
            series.set_label(vec![label]);
        }
        self.series.push(series);
    }
}

impl Collector for Histograms {
    fn desc(&self) -> Vec<&Desc> {
        vec![&self.description]
    }

    fn collect(&self) -> Vec<MetricFamily> {
        let mut family = MetricFamily::default();
        family.set_name(self.description.fq_name.clone());
        family.set_help(self.description.help.clone());
        family.set_field_type(MetricType::HISTOGRAM);
        family.set_metric(self.series.clone());
        vec![family]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::{HOUR, MILLISECOND};
    use crate::observe::claim_stripe;

    #[track_caller]
    fn assert_has_lines(metrics: &Metrics, expected: &[&str]) {
        let text = metrics.render(&Gauges::default()).unwrap();
        for line in expected {
            assert!(
                text.lines().any(|found| found == *line),
                "no {line} in\n{text}"
            );
        }
    }

    #[test]
    fn a_series_sums_all_threads_and_names_its_route_or_limit_first() {
        let metrics = Metrics::new(2);
        for stripe in [0, 1] {
            claim_stripe(stripe);
            metrics.route("api").add(Outcome::Refused as usize, 2);
            metrics
                .limit("trial")
                .add(Decision::ShadowRefused as usize, 3);
        }
        assert_has_lines(
            &metrics,
            &[
                r#"tidegate_requests_total{route="api",outcome="refused"} 4"#,
                r#"tidegate_requests_total{route="api",outcome="allowed"} 0"#,
                r#"tidegate_limit_decisions_total{limit="trial",decision="shadow_refused"} 6"#,
                "tidegate_store_up 1",
            ],
        );
    }

    #[test]
    fn buckets_are_cumulative_and_include_their_bound() {
        let metrics = Metrics::new(1);
        for (upstream, time) in [("a", MILLISECOND), ("b", 3 * MILLISECOND), ("b", HOUR)] {
            metrics.upstream(upstream).record_time(time);
        }
        assert_has_lines(
            &metrics,
            &[
                r#"tidegate_upstream_seconds_bucket{le="0.001"} 1"#,
                r#"tidegate_upstream_seconds_bucket{le="0.005"} 2"#,
                r#"tidegate_upstream_seconds_bucket{le="300"} 2"#,
                r#"tidegate_upstream_seconds_bucket{le="+Inf"} 3"#,
                "tidegate_upstream_seconds_sum 3600.004",
                "tidegate_upstream_seconds_count 3",
                r#"tidegate_upstream_response_seconds_bucket{upstream="b",le="0.005"} 1"#,
                r#"tidegate_upstream_response_seconds_count{upstream="b"} 2"#,
            ],
        );
    }
}
