global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: matinee
    static_configs:
      # 9471 is a run's default. The others are for more runs, or tunnels to them: --metrics-port 9472.
      - targets: ["127.0.0.1:9471", "127.0.0.1:9472", "127.0.0.1:9473", "127.0.0.1:9474"]
