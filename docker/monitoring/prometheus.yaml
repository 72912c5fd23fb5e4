global: {scrape_interval: 15s, evaluation_interval: 15s}
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: tunerd
    static_configs: [{targets: ["tunerd:9464"]}]
