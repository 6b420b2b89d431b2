rule_files: [../../conf/monitoring/alerts.yml]
tests:
  # All is well for 20 minutes, and then everything goes wrong.
  - interval: 1m
    input_series:
      - { series: 'tidegate_config_ok', values: '1x20 0x100' }
      - { series: 'tidegate_store_up', values: '1x20 0x100' }
      - { series: 'tidegate_upstream_healthy_servers', values: '1x20 0x100' }
      - { series: 'tidegate_requests_total{outcome="allowed"}', values: '0+600x120' }
      - { series: 'tidegate_requests_total{outcome="refused"}', values: '0x20 900+900x100' }
      - { series: 'tidegate_keys_evicted_total', values: '0x20 1+1x100' }
      - { series: 'tidegate_untrusted_address_headers_total', values: '0x20 1500+1500x100' }
      - { series: 'tidegate_identity_lookups_total{result="error"}', values: '0x20 1+1x100' }
      - { series: 'tidegate_certificate_expiry_timestamp_seconds', values: '1211400x120' }
      - { series: 'tidegate_proxied_as_one_caller_total', values: '0x20 1500+1500x100' }
      - { series: 'tidegate_bounds_reached_total{bound="memory"}', values: '0x20 1+1x100' }
      - { series: 'tidegate_source_ok', values: '1x20 0x100' }
      - { series: 'tidegate_events_waiting', values: '0x20 1x100' }
      - { series: 'tidegate_events_total{result="ok"}', values: '0+1x20 20x100' }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 20m, exp_samples: [] }
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 100m
        exp_samples:
          - { labels: '{alertname="TidegateFileHasAMistake"}', value: 1 }
          - { labels: '{alertname="TidegateStoreDown"}', value: 1 }
          - { labels: '{alertname="TidegateUpstreamDown"}', value: 1 }
          - { labels: '{alertname="TidegateRefusingMost"}', value: 1 }
          - { labels: '{alertname="TidegateEvictingCounters"}', value: 1 }
          - { labels: '{alertname="TidegateForgottenProxy"}', value: 1 }
          - { labels: '{alertname="TidegateIdentityServerFailing"}', value: 1 }
          - { labels: '{alertname="TidegateCertificateExpiring"}', value: 1 }
          - { labels: '{alertname="TidegateProxyHidesCallers"}', value: 1 }
          - { labels: '{alertname="TidegateFull"}', value: 1 }
          - { labels: '{alertname="TidegateSourceFailing"}', value: 1 }
          - { labels: '{alertname="TidegateEventsNotDelivered"}', value: 1 }
  # After 25 good hours, each alert names what has gone wrong, and nothing that is merely busy.
  - interval: 1m
    input_series:
      - { series: 'tidegate_responses_total{route="ok",status="2xx"}', values: '0+600x1500 900600+600x60' }
      - { series: 'tidegate_responses_total{route="ok",status="5xx"}', values: '0+0x1500 20+20x60' }
      - { series: 'tidegate_responses_total{route="bad",status="2xx"}', values: '0+600x1500 900600+600x60' }
      - { series: 'tidegate_responses_total{route="bad",status="5xx"}', values: '0+0x1500 60+60x60' }
      - { series: 'tidegate_responses_total{route="ok",status="4xx"}', values: '0+0x1500 100+100x60' }
      - { series: 'tidegate_upstream_failures_total{upstream="ok",cause="upstream_status"}', values: '0+0x1500 600+600x60' }
      - { series: 'tidegate_upstream_response_seconds_count{upstream="ok"}', values: '0+600x1500 900600+600x60' }
      - { series: 'tidegate_upstream_failures_total{upstream="bad",cause="closed"}', values: '0+0x1500 60+60x60' }
      - { series: 'tidegate_upstream_response_seconds_count{upstream="bad"}', values: '0+600x1500 900600+600x60' }
      - { series: 'tidegate_upstream_failures_total{upstream="dead",cause="connect_refused"}', values: '0+0x1500 60+60x60' }
      - { series: 'tidegate_upstream_response_seconds_count{upstream="dead"}', values: '0+600x1500 900000+0x60' }
      - { series: 'tidegate_upstream_failures_total{upstream="ok",cause="closed"}', values: '0+0x1500 20+20x60' }
      - { series: 'tidegate_upstream_response_seconds_sum{upstream="ok"}', values: '0+6000x1500 9006000+6000x60' }
      - { series: 'tidegate_upstream_response_seconds_sum{upstream="bad"}', values: '0+60x1500 91200+1200x60' }
      - { series: 'tidegate_events_total{result="dropped"}', values: '0+0x1500 1+1x60' }
      - { series: 'tidegate_source_age_seconds{source="ok"}', values: '90000x1561' }
      - { series: 'tidegate_source_age_seconds{source="bad"}', values: '_x1501 Inf+0x60' }
      - { series: 'tidegate_bounds_reached_total{bound="memory_per_address"}', values: '0+0x1500 1+1x60' }
      - { series: 'tidegate_bounds_reached_total{bound="min_rate"}', values: '0+1x1500 1501+1x60' }
      - { series: 'tidegate_refusals_paced_total', values: '0+0x1500 100+100x60' }
      - { series: 'tidegate_bans_total{limit="ok"}', values: '0+1x1500 1501+1x60' }
      - { series: 'tidegate_bans_total{limit="bad"}', values: '0+0x1500 10+10x60' }
      - { series: 'tidegate_tokens_total{route="ok",kind="output"}', values: '0+60000x1500 90060000+60000x60' }
      - { series: 'tidegate_tokens_total{route="quiet",kind="output"}', values: '0+6x1500 9600+600x60' }
      - { series: 'tidegate_tokens_total{route="bad",kind="output"}', values: '0+6000x1500 9060000+60000x60' }
      - { series: 'tidegate_model_calls_total{route="ok",usage="reported"}', values: '0+10x1500 15010+10x60' }
      - { series: 'tidegate_model_calls_total{route="ok",usage="estimated"}', values: '0+0x1500 1+1x60' }
      - { series: 'tidegate_model_calls_total{route="bad",usage="reported"}', values: '0+10x1500 15010+10x60' }
      - { series: 'tidegate_model_calls_total{route="bad",usage="estimated"}', values: '0+0x1500 30+30x60' }
      - { series: 'tidegate_crawler_requests_total{crawler="ok",standing="verified"}', values: '0+300x1500 450300+300x60' }
      - { series: 'tidegate_crawler_requests_total{crawler="ok",standing="impostor"}', values: '0+0x1500 90+90x60' }
      - { series: 'tidegate_crawler_requests_total{crawler="bad",standing="verified"}', values: '0+300x1500 450300+300x60' }
      - { series: 'tidegate_crawler_requests_total{crawler="bad",standing="impostor"}', values: '0+0x1500 900+900x60' }
      - { series: 'tidegate_access_log_dropped_total', values: '0+0x1500 1+1x60' }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 25h, exp_samples: [] }
      - expr: count by (alertname, route, upstream, source, bound, limit, crawler) (ALERTS{alertstate="firing"})
        eval_time: 25h55m
        exp_samples:
          - { labels: '{alertname="TidegateRouteErrors",route="bad"}', value: 1 }
          - { labels: '{alertname="TidegateUpstreamErrors",upstream="bad"}', value: 1 }
          - { labels: '{alertname="TidegateUpstreamErrors",upstream="dead"}', value: 1 }
          - { labels: '{alertname="TidegateUpstreamSlow",upstream="bad"}', value: 1 }
          - { labels: '{alertname="TidegateEventsDropped"}', value: 1 }
          - { labels: '{alertname="TidegateSourceMissing",source="bad"}', value: 1 }
          - { labels: '{alertname="TidegateCallerAtBound",bound="memory_per_address"}', value: 1 }
          - { labels: '{alertname="TidegateFlood"}', value: 1 }
          - { labels: '{alertname="TidegateBanningMany",limit="bad"}', value: 1 }
          - { labels: '{alertname="TidegateTokensSurging",route="bad"}', value: 1 }
          - { labels: '{alertname="TidegateTokensEstimated",route="bad"}', value: 1 }
          - { labels: '{alertname="TidegateCrawlerImpostors",crawler="bad"}', value: 1 }
          - { labels: '{alertname="TidegateAccessLogDropping"}', value: 1 }
