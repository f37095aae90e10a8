# A whole Prometheus config. To use your own, copy the job and name the rules in it.
rule_files:
  - alerts.yml

scrape_configs:
  - job_name: tiled
    scrape_interval: 15s
    static_configs:
      - targets: ["127.0.0.1:9750"]
