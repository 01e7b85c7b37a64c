# For the Compose file. Elsewhere, name your proxies' admin listeners under `targets`.

global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: sandgate
    static_configs:
      - targets: ["sandgate:9128"]
