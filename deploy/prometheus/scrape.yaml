# Prometheus settings that scrape one proxy on its default admin address.
scrape_configs:
  - job_name: sandgate
    scrape_interval: 15s
    static_configs:
      - targets: ["127.0.0.1:9128"]
