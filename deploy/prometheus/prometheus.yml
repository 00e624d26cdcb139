# /etc/prometheus/paramd is the directory "monitor" that `paramctl credentials` makes.
global:
  scrape_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: paramd
    scheme: https
    tls_config: { ca_file: /etc/prometheus/paramd/ca.crt }
    authorization: { credentials_file: /etc/prometheus/paramd/token }
    static_configs:
      - targets: ["shard-0.example:7480", "shard-1.example:7480"]
