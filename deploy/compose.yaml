# docker compose -f deploy/compose.yaml up                    the dashboard, at http://127.0.0.1:3000
# docker compose -f deploy/compose.yaml --profile train up    the same, and a run that learns Pong
#
# Runs and SSH tunnels serve metrics on the host's loopback, which only the host's network can reach. So every service
# shares that network, and binds loopback itself.
name: matinee

services:
  prometheus:
    image: prom/prometheus:v3.5.0
    network_mode: host
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=127.0.0.1:9090
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:12.1.0
    network_mode: host
    depends_on: [prometheus]
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      # Read-only access for any local user. Login is disabled, so the default admin password is unusable.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/matinee.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro

  train:
    profiles: [train]
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    network_mode: host
    command: [train, PongNoFrameskip-v4, --out, runs/pong, --continue]
    init: true
    shm_size: 1gb # for Ray's object store
    stop_grace_period: 30s # for the last checkpoint
    volumes:
      - runs:/home/matinee/runs

volumes:
  prometheus:
  runs:
