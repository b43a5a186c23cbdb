global:
  scrape_interval: 5s
  evaluation_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: eyepoint
    static_configs:
      - targets: ["eyepoint:8000"]
