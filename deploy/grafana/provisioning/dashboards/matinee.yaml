apiVersion: 1
providers:
  - name: Matinee
    type: file
    options:
      path: /etc/grafana/dashboards
