# The router answers for the whole cluster, so there is one target. See docs/monitoring.md.
rule_files:
  - alerts.yaml
scrape_configs:
  - job_name: moeray # the alerts expect this name
    scrape_interval: 15s
    authorization:
      credentials_file: api-key # beside this file; it is empty if the server has no key
    static_configs:
      - targets: ["127.0.0.1:8000"]
