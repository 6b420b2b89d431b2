groups:
  - name: tidegate
    rules:
      - alert: TidegateFileHasAMistake
        expr: tidegate_config_ok == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The last reload failed, and a restart would not start. Run tidegate check.
      - alert: TidegateStoreDown
        expr: tidegate_store_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The store does not respond, so on_failure applies.
      - alert: TidegateUpstreamDown
        expr: tidegate_upstream_healthy_servers == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The upstream {{ $labels.upstream }} has no healthy server."
      # The histogram counts each request that got the head of a response, so the rest are added.
      - alert: TidegateUpstreamErrors
        expr: >
          sum without (cause) (rate(tidegate_upstream_failures_total{cause!="upstream_status"}[5m]))
          > 0.05 * (rate(tidegate_upstream_response_seconds_count[5m])
          + sum without (cause) (rate(tidegate_upstream_failures_total{cause!~"upstream_status|body_.*"}[5m])))
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "More than one request in twenty to {{ $labels.upstream }} gets no complete response."
      # An upstream is compared with itself, since a language model is slow on its best day.
      - alert: TidegateUpstreamSlow
        expr: >
          rate(tidegate_upstream_response_seconds_sum[5m]) / rate(tidegate_upstream_response_seconds_count[5m]) > 1
          > 3 * rate(tidegate_upstream_response_seconds_sum[1d] offset 1h)
          / rate(tidegate_upstream_response_seconds_count[1d] offset 1h)
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The upstream {{ $labels.upstream }} takes three times as long as usual."
      - alert: TidegateRouteErrors
        expr: >
          sum without (status) (rate(tidegate_responses_total{status="5xx"}[5m]))
          > 0.05 * sum without (status) (rate(tidegate_responses_total[5m]))
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "More than one response in twenty on {{ $labels.route }} is a 5xx. The access log has the cause."
      - alert: TidegateRefusingMost
        expr: >
          sum without (outcome) (rate(tidegate_requests_total{outcome="refused"}[5m]))
          > 0.5 * sum without (outcome) (rate(tidegate_requests_total[5m]))
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The route {{ $labels.route }} refuses most of its requests. Run tidegate top."
      - alert: TidegateEvictingCounters
        expr: increase(tidegate_keys_evicted_total[5m]) > 0
        labels: { severity: warning }
        annotations:
          summary: Live counters are being dropped. Raise max_keys.
      - alert: TidegateFull
        expr: >
          rate(tidegate_bounds_reached_total{bound=~"connections|descriptors|memory|inspected"}[5m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Callers together have used up a bound. The log names the address that loses.
      - alert: TidegateForgottenProxy
        expr: >
          rate(tidegate_untrusted_address_headers_total[5m])
          > 0.5 * sum without (route, outcome) (rate(tidegate_requests_total[5m]))
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Most requests come through a proxy that is not in trusted_proxies.
      - alert: TidegateIdentityServerFailing
        expr: rate(tidegate_identity_lookups_total{result="error"}[5m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The identity server fails, so callers with new tokens count as anonymous.
      - alert: TidegateCertificateExpiring
        expr: tidegate_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: A certificate ends within 14 days, or has never been obtained. See the log.
      - alert: TidegateProxyHidesCallers
        expr: >
          rate(tidegate_proxied_as_one_caller_total[15m])
          > 0.5 * sum without (route, outcome) (rate(tidegate_requests_total[15m]))
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: Nearly all the requests of a trusted proxy count as one caller. The log names it.
      - alert: TidegateSourceFailing
        expr: tidegate_source_ok == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.source }} gives no good list, so its last copy stays in force. See the log."
      - alert: TidegateEventsNotDelivered
        expr: >
          tidegate_events_waiting > 0
          unless ignoring (result) rate(tidegate_events_total{result="ok"}[5m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Events wait, and the receiver takes none. See the log.
      - alert: TidegateEventsDropped
        expr: >
          increase(tidegate_events_total{result="dropped"}[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "Events were dropped, and will not be delivered."
      - alert: TidegateSourceMissing
        expr: >
          tidegate_source_age_seconds == +Inf
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.source }} has never given a good list. See the log."
      - alert: TidegateCallerAtBound
        expr: >
          rate(tidegate_bounds_reached_total{bound=~".*_per_.*"}[5m]) > 0
        for: 30m
        labels: { severity: info }
        annotations:
          summary: "A caller keeps reaching {{ $labels.bound }}. The log names it."
      - alert: TidegateFlood
        expr: >
          rate(tidegate_refusals_paced_total[5m]) > 0
        for: 15m
        labels: { severity: info }
        annotations:
          summary: "An address is refused so often that its refusals are held back. Run tidegate top."
      - alert: TidegateBanningMany
        expr: >
          increase(tidegate_bans_total[10m]) > 50
        labels: { severity: warning }
        annotations:
          summary: "The limit {{ $labels.limit }} is banning many callers. Run tidegate top."
      - alert: TidegateTokensSurging
        expr: >
          sum without (kind) (rate(tidegate_tokens_total{kind!="cached"}[5m])) > 100
          > 5 * sum without (kind) (rate(tidegate_tokens_total{kind!="cached"}[1d] offset 1h))
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }} on {{ $labels.route }} uses five times its usual tokens. Run tidegate top."
      - alert: TidegateTokensEstimated
        expr: >
          sum without (usage) (rate(tidegate_model_calls_total{usage="estimated"}[15m]))
          > 0.5 * sum without (usage) (rate(tidegate_model_calls_total[15m]))
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "Most calls of {{ $labels.model }} on {{ $labels.route }} report no usage, so their tokens are a guess."
      - alert: TidegateCrawlerImpostors
        expr: >
          sum without (standing, outcome) (rate(tidegate_crawler_requests_total{standing="impostor"}[15m])) > 1
          > 0.5 * sum without (standing, outcome) (rate(tidegate_crawler_requests_total[15m]))
        for: 30m
        labels: { severity: info }
        annotations:
          summary: "Most requests that name {{ $labels.crawler }} come from other addresses than its own."
      - alert: TidegateAccessLogDropping
        expr: >
          rate(tidegate_access_log_dropped_total[5m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The access log is losing lines."
