# For `promtool test rules`. Each case lists every alert that fires.
rule_files: [../../deploy/monitoring/alerts.yaml]
tests:
  - name: a router that is down, and not one that missed a scrape
    interval: 1m
    input_series:
      - { series: 'up{job="moeray", instance="down"}', values: 0x10 }
      - { series: 'up{job="moeray", instance="blip"}', values: 1x9 0 }
      - { series: 'up{job="other", instance="down"}', values: 0x10 }
    promql_expr_test:
      - expr: &firing count by (alertname, instance, worker) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: [{ labels: '{alertname="MoerayUnreachable", instance="down"}', value: 1 }]

  - name: no target at all, as when the pod is gone
    interval: 1m
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples: [{ labels: '{alertname="MoerayUnreachable"}', value: 1 }]

  - name: an hour's load is no fault, until it stops advancing
    interval: 1m
    input_series:
      - &up { series: 'up{job="moeray", instance="a"}', values: 1x90 }
      - { series: 'moeray_healthy{instance="a"}', values: 0x90 }
      - { series: 'moeray_worker_up{instance="a", worker="w"}', values: 0x90 }
      - { series: 'moeray_worker_loaded_ratio{instance="a", worker="w"}', values: 0+0.01x60 0.6x29 }
    promql_expr_test:
      - { expr: *firing, eval_time: 60m, exp_samples: [] }
      - expr: *firing
        eval_time: 75m
        exp_samples:
          - { labels: '{alertname="MoerayUnavailable", instance="a"}', value: 1 }
          - { labels: '{alertname="MoerayWorkerDown", instance="a", worker="w"}', value: 1 }

  - name: nor is a reload that attention waits for, or the load of an expert host that is up
    interval: 1m
    input_series:
      - *up
      - { series: 'moeray_healthy{instance="a"}', values: 1x9 0x50 }
      - { series: 'moeray_worker_up{instance="a", worker="expert"}', values: 1x9 0x50 }
      - { series: 'moeray_worker_loaded_ratio{instance="a", worker="expert"}', values: 1x9 0+0.01x50 }
      - { series: 'moeray_worker_up{instance="a", worker="attention"}', values: 1x9 0x50 }
      - { series: 'moeray_worker_loaded_ratio{instance="a", worker="attention"}', values: 1x9 0.99x50 }
      - { series: 'moeray_num_requests_running{instance="a", worker="other"}', values: 1x60 }
      - { series: 'moeray_steps_total{instance="a", worker="other"}', values: 0+1x9 9x50 }
      - { series: 'moeray_healthy{instance="b"}', values: 0x60 }
      - { series: 'moeray_worker_up{instance="b", worker="host"}', values: 1x60 }
      - { series: 'moeray_worker_loaded_ratio{instance="b", worker="host"}', values: 1 0+0.01x59 }
    promql_expr_test:
      - { expr: *firing, eval_time: 3m, exp_samples: [] }
      - { expr: *firing, eval_time: 13m, exp_samples: [] }
      - { expr: *firing, eval_time: 50m, exp_samples: [] }

  - name: an engine that is stuck, and not one that is busy or idle
    interval: 1m
    input_series:
      - *up
      - { series: 'moeray_num_requests_running{worker="stuck"}', values: 1x10 }
      - { series: 'moeray_steps_total{worker="stuck"}', values: 7x10 }
      - { series: 'moeray_num_requests_running{worker="busy"}', values: 1x10 }
      - { series: 'moeray_steps_total{worker="busy"}', values: 0+1x10 }
      - { series: 'moeray_num_requests_running{worker="idle"}', values: 0x10 }
      - { series: 'moeray_steps_total{worker="idle"}', values: 7x10 }
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples: [{ labels: '{alertname="MoerayStalled", worker="stuck"}', value: 1 }]

  - name: one failed request, and not clients that hang up
    interval: 1m
    input_series:
      - *up
      - { series: 'moeray_request_failure_total{instance="a", finished_reason="error"}', values: 0x4 1x20 }
      - { series: 'moeray_request_failure_total{instance="b", finished_reason="cancelled"}', values: 0+9x25 }
    promql_expr_test:
      - expr: *firing
        eval_time: 6m
        exp_samples: [{ labels: '{alertname="MoerayRequestsFail", instance="a"}', value: 1 }]
      - { expr: *firing, eval_time: 20m, exp_samples: [] }

  - name: repeated restarts, and not a single one
    interval: 1m
    input_series:
      - *up
      - { series: 'moeray_worker_restarts_total{worker="often"}', values: 0x9 1x4 2x4 3x10 }
      - { series: 'moeray_worker_restarts_total{worker="once"}', values: 0x9 1x20 }
      - { series: 'moeray_start_time_seconds{instance="often"}', values: 1x9 2x4 3x4 4x10 }
      - { series: 'moeray_start_time_seconds{instance="once"}', values: 1x9 2x20 }
    alert_rule_test:
      - alertname: MoerayWorkerRestarts
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, worker: often }
            exp_annotations: { summary: "often keeps restarting. Is its host out of memory?" }
          - exp_labels: { severity: warning, instance: often }
            exp_annotations: { summary: "router keeps restarting. Is its host out of memory?" }

  - name: lasting overload, and not a burst
    interval: 1m
    input_series:
      - *up
      - { series: 'moeray_num_requests_waiting{worker="full"}', values: 3x15 }
      - { series: 'moeray_num_preemptions_total{worker="full"}', values: 0+1x15 }
      - { series: 'moeray_num_requests_waiting{worker="burst"}', values: 0x10 9x4 }
      - { series: 'moeray_num_preemptions_total{worker="burst"}', values: 0x10 2x4 }
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - { labels: '{alertname="MoerayQueue", worker="full"}', value: 1 }
          - { labels: '{alertname="MoerayKVPoolFull", worker="full"}', value: 1 }

  - name: new faults of the cache, and not old ones
    interval: 1m
    input_series:
      - *up
      - { series: 'moeray_cache_errors_total{worker="new"}', values: 0x8 1x1 }
      - { series: 'moeray_cache_errors_total{worker="old"}', values: 5x10 }
      - { series: 'moeray_cache_damaged_blocks_total{worker="cache"}', values: 0x8 1x1 }
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - { labels: '{alertname="MoerayCacheFaults", worker="new"}', value: 1 }
          - { labels: '{alertname="MoerayCacheFaults", worker="cache"}', value: 1 }

  - name: a slow expert worker, and not one with a small share or hardly any work
    interval: 1m
    input_series:
      - *up
      - { series: 'moeray_expert_read_bytes_total{worker="fast"}', values: 0+3000x30 }
      - { series: 'moeray_expert_seconds_total{worker="fast"}', values: 0+30x30 }
      - { series: 'moeray_expert_read_bytes_total{worker="slow"}', values: 0+2000x30 }
      - { series: 'moeray_expert_seconds_total{worker="slow"}', values: 0+50x30 }
      - { series: 'moeray_expert_read_bytes_total{worker="small"}', values: 0+900x30 }
      - { series: 'moeray_expert_seconds_total{worker="small"}', values: 0+10x30 }
      - { series: 'moeray_expert_read_bytes_total{worker="idle"}', values: 0+1x30 }
      - { series: 'moeray_expert_seconds_total{worker="idle"}', values: 0+1x30 }
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples: [{ labels: '{alertname="MoeraySlowExpertWorker", worker="slow"}', value: 1 }]
