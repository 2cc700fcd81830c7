groups:
  - name: moeray
    rules:
      # It is further than it has lately been at its lowest. A restart takes it back to 0.
      - record: moeray:worker_loading
        expr: moeray_worker_loaded_ratio > min_over_time(moeray_worker_loaded_ratio[5m])

      - alert: MoerayUnreachable
        expr: up{job="moeray"} == 0 or absent(up{job="moeray"})
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: The router is down, or refuses Prometheus's API key.

      - alert: MoerayUnavailable
        # Loading a large model takes a long time, and is no fault while it advances.
        expr: moeray_healthy == 0 unless on (instance) moeray:worker_loading
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: Requests cannot be served, and nothing is loading. /cluster has the errors.

      - alert: MoerayStalled
        expr: >
          moeray_num_requests_running > 0 and increase(moeray_steps_total[5m]) == 0
          unless on (instance) moeray:worker_loading
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.worker }} has requests, and has finished no step in 5 minutes."

      - alert: MoerayRequestsFail
        expr: increase(moeray_request_failure_total{finished_reason!="cancelled"}[5m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "Accepted requests ended as {{ $labels.finished_reason }}. See the server's log."

      - alert: MoerayWorkerDown
        # Attention is not ready before the experts are, and those wait for each other.
        expr: moeray_worker_up == 0 unless on (instance) moeray:worker_loading
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.worker }} is neither ready nor loading. /cluster has its error."

      - alert: MoerayWorkerRestarts
        expr: >
          increase(moeray_worker_restarts_total[30m]) > 2
          or changes(moeray_start_time_seconds[30m]) > 2
        labels: { severity: warning }
        annotations:
          summary: '{{ or $labels.worker "router" }} keeps restarting. Is its host out of memory?'

      - alert: MoerayQueue
        expr: moeray_num_requests_waiting > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Requests have been queuing at {{ $labels.worker }} for 10 minutes."

      - alert: MoerayKVPoolFull
        expr: increase(moeray_num_preemptions_total[10m]) > 3
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.worker }} preempts requests. Raise --kv-tokens, or use --kv-dtype q8."

      - alert: MoerayCacheFaults
        expr: >
          increase(moeray_cache_errors_total[10m]) > 0
          or increase(moeray_cache_damaged_blocks_total[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: The prefix cache fails, so prompts are computed again. Check its disk.

      - alert: MoeraySlowExpertWorker
        # Every layer waits for the slowest worker. Nearly idle ones have no bandwidth recorded.
        expr: >
          moeray:expert_bandwidth:rate5m
          < on (instance) group_left max by (instance) (moeray:expert_bandwidth:rate5m) / 2
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.worker }} reads its weights at under half the best worker's speed."

      - record: moeray:expert_bandwidth:rate5m
        expr: rate(moeray_expert_read_bytes_total[5m]) / (rate(moeray_expert_seconds_total[5m]) > 0.05)
